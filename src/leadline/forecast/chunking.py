"""Cutting a market into sequences that a predictor runs side by side, a chunk of steps at a time.

A sequence holds whole segments where it can. One that starts within a segment first runs from a blank state. It then
runs again from the state that the sequence before it ended in, until it reaches a state of its earlier run.
"""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import compress, pairwise

import numpy as np
import torch
from torch import Tensor

from leadline.data.market import Float32Array, Mask
from leadline.forecast.predictor import Predictor, State
from leadline.runtime.device import gpu_memory_bytes
from leadline.runtime.transfers import PendingUpload, record_event, upload_batch

Chunk = tuple[list[range], Tensor, Tensor]  # each sequence's events, features and outputs

PREFETCH_CHUNKS = 2  # threads copy while the device works
_CHUNK_EVENTS = {"cpu": 2048, "cuda": 65_536}  # what stays in cache; what fits a small card
_CARD_BYTES_PER_CHUNK, _FREE_BYTES_PER_CHUNK, _MAX_MERGED_CHUNKS = 4 << 30, 1 << 30, 16
_DEFAULT_FLOATS_PER_EVENT = 4096  # a predictor that needs more gets shorter chunks
_MAX_BATCH_SIZE = {"cpu": 1, "cuda": 128}
_MIN_BULK_EVENTS = 1 << 22  # fewer are over before the fused kernels would be compiled
_MIN_CUT_EVENTS = 1 << 16  # a shorter sequence would end before the default model forgets its start
_MAX_CHECKPOINTS = 32  # states that are kept of each sequence
_STATE_TOLERANCE = 1e-5  # float32's rounding alone keeps two runs of a slow average about a fifth of this apart


def predict_chunks(
    predictor: Predictor, device: torch.device, features: Float32Array, resets: Mask, first: int
) -> Iterator[Chunk]:
    """Yields each chunk, from the segment that holds `first` on. Steps past a sequence's end are padding.

    Events may come again, and then the later outputs hold.
    """
    whole = _share_segments(resets, first, _MAX_BATCH_SIZE[device.type])
    sequences = _cut_long(whole, _MAX_BATCH_SIZE[device.type] // 2)
    runner = _Runner.plan(predictor, device, features, resets, sequences)
    state = predictor.initial_state(len(sequences))
    row_ending_at = {events.stop: row for row, events in enumerate(sequences)}
    predecessors = {
        row: row_ending_at[events.start] for row, events in enumerate(sequences) if state and not resets[events.start]
    }

    last, checkpoints = len(runner.spans) - 1, dict[int, State]()
    for index, (chunk, after) in enumerate(runner.run(sequences, state)):
        yield chunk
        if predecessors and (last - index) % (last // _MAX_CHECKPOINTS + 1) == 0:
            checkpoints[index] = tuple(part.clone() for part in after)

    rows = stale = sorted(predecessors)
    while rows:
        starts = tuple(part[[predecessors[row] for row in rows]] for part in checkpoints[last])
        changed = yield from _repeat(runner, sequences, rows, starts, checkpoints)
        stale = [row for row, before in predecessors.items() if before in changed or (row in stale and row not in rows)]
        # A model that never forgets would repeat them all each time, so only those whose start is now certain go on.
        rows = [row for row in stale if predecessors[row] not in stale]


@dataclass(frozen=True)
class _Runner:
    predictor: Predictor
    device: torch.device
    arrays: tuple[Float32Array, Mask]  # the features and the resets
    spans: list[slice]  # each chunk's steps
    bulk: bool

    @staticmethod
    def plan(
        predictor: Predictor, device: torch.device, features: Float32Array, resets: Mask, sequences: list[range]
    ) -> "_Runner":
        floats = max(_DEFAULT_FLOATS_PER_EVENT, predictor.floats_per_event)
        steps = max(_chunk_events(device) * _DEFAULT_FLOATS_PER_EVENT // floats // len(sequences), 1)
        if steps > 16:
            steps -= steps % 16  # Triton builds each kernel again for lengths that 16 does not divide
        bulk = device.type == "cuda" and sum(map(len, sequences)) >= _MIN_BULK_EVENTS
        length = _round_up(len(sequences[0])) if bulk else len(sequences[0])
        first_steps = steps // 64 * 32 if bulk else 0  # the device waits for the first chunk, so that is half as long
        cuts = sorted({0, *range(first_steps, len(sequences[0]), steps), length})
        spans = [slice(start, min(stop, start + steps)) for start, stop in pairwise(cuts)]
        return _Runner(predictor, device, (features, resets), spans, bulk)

    def run(self, sequences: list[range], state: State) -> Generator[tuple[Chunk, State], None, None]:
        """Yields each chunk, and the states after it. The sequences come longest first, and drop out as they end."""
        spans = [span for span in self.spans if span.start < len(sequences[0])]

        def upload(span: slice) -> tuple[list[range], PendingUpload]:
            running = [events[span] for events in sequences if span.start < len(events)]
            return running, upload_batch([*self.arrays], running, span.stop - span.start, self.device)

        queued = deque[torch.cuda.Event | None]()
        with ThreadPoolExecutor(1) as thread:
            uploads = deque(thread.submit(upload, span) for span in spans[:PREFETCH_CHUNKS])
            for index in range(len(spans)):
                running, pending = uploads.popleft().result()
                inputs, resets = pending.received()
                if index + PREFETCH_CHUNKS < len(spans):
                    uploads.append(thread.submit(upload, spans[index + PREFETCH_CHUNKS]))
                state = tuple(part[: len(running)] for part in state)
                outputs, state = self.predictor.predict(inputs, resets, state, bulk=self.bulk)
                yield (running, inputs, outputs), state
                queued.append(record_event(self.device))
                if len(queued) > PREFETCH_CHUNKS and (oldest := queued.popleft()):
                    oldest.synchronize()  # or uploads would pile up on the device


def _repeat(
    runner: _Runner, sequences: list[range], rows: list[int], starts: State, checkpoints: dict[int, State]
) -> Generator[Chunk, None, set[int]]:
    """Runs some sequences again and updates their checkpoints. Returns the rows whose last state has changed.

    A row that agrees keeps its earlier outputs from there on, so that no later event sways even their rounding.
    """
    changed = set(rows)
    with closing(runner.run([sequences[row] for row in rows], starts)) as chunks:
        for index, ((events, inputs, outputs), after) in enumerate(chunks):
            running = rows[: len(events)]
            yield (
                [own if row in changed else own[:0] for row, own in zip(running, events, strict=True)],
                inputs,
                outputs,
            )
            if index not in checkpoints:
                continue
            places = [place for place, row in enumerate(running) if row in changed]
            open_rows = [running[place] for place in places]
            differs = torch.zeros(len(places), dtype=torch.bool, device=runner.device)
            for part, kept in zip(after, checkpoints[index], strict=True):
                close = part[places].isclose(kept[open_rows], _STATE_TOLERANCE, _STATE_TOLERANCE, equal_nan=True)
                differs |= ~close[..., None].flatten(1).all(1)
                kept[open_rows] = part[places]
            if not (changed := set(compress(open_rows, differs.tolist()))):
                break
    return changed


def _round_up(steps: int) -> int:
    return -(-steps // 16) * 16


def _cut_long(sequences: list[range], count: int) -> list[range]:
    """Cuts sequences into about `count` of one length and their shorter ends, if one is over twice that long."""
    if not count:
        return sequences
    length = _round_up(max(-(-sum(map(len, sequences)) // count), _MIN_CUT_EVENTS))
    if len(sequences[0]) <= 2 * length:
        return sequences
    pieces = [events[start : start + length] for events in sequences for start in range(0, len(events), length)]
    return sorted(pieces, key=len, reverse=True)


def _chunk_events(device: torch.device) -> int:
    """Returns a chunk's size. A large card takes more, or it would wait for Python, unless its memory is short."""
    if device.type != "cuda":
        return _CHUNK_EVENTS[device.type]
    share, free = gpu_memory_bytes(device)
    free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)  # emptying that cache is slow
    merged = min(share // _CARD_BYTES_PER_CHUNK, free // _FREE_BYTES_PER_CHUNK, _MAX_MERGED_CHUNKS)
    return _CHUNK_EVENTS["cuda"] * max(merged, 1)


def _share_segments(resets: Mask, first: int, max_sequences: int) -> list[range]:
    """Returns sequences of whole segments and of about equal lengths, longest first."""
    segments = np.flatnonzero(resets)
    segments = segments[np.searchsorted(segments, first, "right") - 1 :]
    even = np.linspace(segments[0], len(resets), max_sequences, endpoint=False)
    starts = np.unique(segments[np.searchsorted(segments, even, "right") - 1])
    return sorted(map(range, starts, [*starts[1:], len(resets)]), key=len, reverse=True)
