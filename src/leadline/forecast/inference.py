"""Running a model over a market as live use would: every segment from its first event, in float32.

Whole segments are shared among sequences that run side by side as a batch, a chunk of steps at a time.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from leadline.data.market import Float32Array, Ints, Mask
from leadline.forecast.baselines import MOVE_OUTPUT, SIZE_OUTPUT, UP_OUTPUT
from leadline.forecast.expected_move import sized_move
from leadline.forecast.predictor import ForecastModel
from leadline.runtime.device import gpu_memory_bytes, matmul_precision, usable_bytes
from leadline.runtime.messages import TrainingError, note
from leadline.runtime.transfers import PendingUpload, copy_ranges, record_event, upload_batch

Chunk = tuple[list[range], Tensor, Tensor]  # each sequence's events, features and outputs
Columns = Callable[[Tensor, Tensor], Tensor]  # from features and outputs to [batch, steps, columns]

_CHUNK_EVENTS = {"cpu": 2048, "cuda": 65_536}  # what stays in cache; what fits a small card
_CARD_BYTES_PER_CHUNK, _FREE_BYTES_PER_CHUNK, _MAX_MERGED_CHUNKS = 4 << 30, 1 << 30, 16
_DEFAULT_FLOATS_PER_EVENT = 4096  # a predictor that needs more gets shorter chunks
_MAX_BATCH_SIZE = {"cpu": 1, "cuda": 128}
_PREFETCH_CHUNKS = 2  # threads copy while the device works
_MIN_BULK_EVENTS = 1 << 22  # fewer are over before the fused kernels would be compiled
_SCORING_BYTES_PER_EVENT = 120  # for the sorts and outcomes of one horizon


@dataclass(frozen=True)
class Logits:
    """What the logits of a model and of its baselines are made from, held on the device where they are scored."""

    model: ForecastModel
    outputs: Tensor  # [horizons, outputs, events]: the predictor's, before the factors
    logistic: Tensor  # [horizons, 2, events]
    imbalance: Tensor  # [events]: the feature that the imbalance baseline reads
    lightgbm: Tensor | None  # [horizons, 2, events]
    log_volatility: Tensor | None = None  # [events], if the features have it
    # A table's own forecasts stand in for the model's: its two logits and its expected move, as [horizons, 3, events].
    table: Tensor | None = None

    @property
    def _parts(self) -> tuple[Tensor | None, ...]:
        return self.outputs, self.logistic, self.imbalance, self.lightgbm, self.log_volatility, self.table

    def __getitem__(self, events: slice | Ints) -> "Logits":
        return Logits(self.model, *(None if part is None else part[..., events] for part in self._parts))  # type: ignore[arg-type]

    @staticmethod
    def joined(pieces: Sequence["Logits"]) -> "Logits":
        """Returns one model's logits of several sets of events, end to end, on the CPU."""
        parts = [
            [part.cpu() for part in own if part is not None] for own in zip(*(p._parts for p in pieces), strict=True)
        ]
        return Logits(pieces[0].model, *(torch.cat(own, -1) if own else None for own in parts))  # type: ignore[arg-type]

    @property
    def baselines(self) -> tuple[str, ...]:
        return "logistic", "imbalance", *(() if self.lightgbm is None else ("lightgbm",))

    def of(self, name: str, h: int, output: int) -> Tensor:
        """Returns one logit for each event, from "model" or from a baseline."""
        if name == "imbalance":
            return self.model.baselines.imbalance_logit(self.imbalance, h, output)
        if (own := {"logistic": self.logistic, "lightgbm": self.lightgbm, "model": self.table}[name]) is not None:
            return own[h, output]
        if not self.model.predictor.is_residual:
            return self.outputs[h, output]
        return self.logistic[h, output] + float(self.model.factors[h, output]) * self.outputs[h, output]

    def signed_probability(self, name: str, h: int) -> Tensor:
        return self.of(name, h, MOVE_OUTPUT).sigmoid() * (self.of(name, h, UP_OUTPUT) / 2).tanh()

    def sized_move(self, h: int) -> Tensor:
        assert self.log_volatility is not None
        size = self.outputs[h, SIZE_OUTPUT] if self.outputs.shape[1] > SIZE_OUTPUT else None
        return sized_move(self.signed_probability("model", h), size, self.log_volatility)

    def signal(self, name: str, h: int) -> Tensor:
        """Returns what ranks the events as their expected moves do."""
        if name == "model" and self.table is not None:
            return self.table[h, -1]
        slope, size_weight = self.model.expected_move.coefficients(self.model.horizons)[:, h].tolist()
        signed = self.signed_probability(name, h)
        return signed * slope + self.sized_move(h) * size_weight if name == "model" and size_weight else signed


def predict_logits(model: ForecastModel, features: Float32Array, resets: Mask, first: int) -> Logits:
    """Returns the logits of each event from `first` on. They stay on the model's device if it has room to score."""
    trees, horizons = None if model.is_own_baseline else model.trees, len(model.horizons)

    def columns(inputs: Tensor, outputs: Tensor) -> Tensor:
        logits = [outputs, model.baselines(inputs), *([trees(inputs)] if trees else [])]
        singles = model.baselines.imbalance_feature(inputs), inputs[..., model.volatility_column or 0]
        return torch.cat([*(part.flatten(2) for part in logits), torch.stack(singles, 2)], 2)

    widths = [horizons * outputs for outputs in (model.predictor.outputs, 2, *([2] if trees else []))]
    on_gpu, width = model.device.type == "cuda", sum(widths) + 2
    needed_bytes = (len(features) - first) * (8 * width + _SCORING_BYTES_PER_EVENT)
    if on_gpu and needed_bytes > usable_bytes(model.device):
        note("The forecasts do not fit on the GPU, so they are scored on the CPU.")
        on_gpu = False
    table = predict_columns(model, features, resets, first, columns, width, on_gpu)
    outputs, logistic, *boosted = (part.unflatten(0, (horizons, -1)) for part in table[:-2].split_with_sizes(widths))
    lightgbm = outputs if model.is_own_baseline else next(iter(boosted), None)
    return Logits(model, outputs, logistic, table[-2], lightgbm, None if model.volatility_column is None else table[-1])


def predict_forecasts(model: ForecastModel, features: Float32Array, resets: Mask, ticks: float) -> Float32Array:
    """Returns `p_up`, `p_move` and the expected move, as [3, horizons, events]. The features' tick is `ticks` long."""
    coefficients, horizons = model.coefficients() * ticks, len(model.horizons)

    def columns(inputs: Tensor, outputs: Tensor) -> Tensor:
        return model.forecasts(inputs, outputs, coefficients).mT.flatten(2)

    table = predict_columns(model, features, resets, 0, columns, 3 * horizons, on_gpu=False)
    return table.numpy().reshape(3, horizons, -1)


@torch.no_grad()
def predict_columns(
    model: ForecastModel, features: Float32Array, resets: Mask, first: int, columns: Columns, width: int, on_gpu: bool
) -> Tensor:
    """Returns the `width` columns of every chunk as [width, events from `first` on]."""
    count = len(features) - first
    if on_gpu:
        out = torch.empty(width, count, device=model.device)
    else:  # NumPy asks for huge pages, which fill faster
        out = torch.as_tensor(np.empty((width, count), np.float32))

    def placements(sequences: list[range]) -> list[tuple[int, int, int, int]]:
        """Returns each sequence's row, the step of its first wanted event, its index in `out`, and their number."""
        wanted = [range(max(events.start, first), events.stop) for events in sequences]
        return [
            (row, events.start - sequences[row].start, events.start - first, len(events))
            for row, events in enumerate(wanted)
            if events
        ]

    def scatter(sequences: list[range], results: Float32Array, arrived: torch.cuda.Event | None) -> None:
        row, step, index, length = np.array(placements(sequences), np.int64).reshape(-1, 4).T
        column = np.arange(width)[:, None]
        source, target = (row * width + column) * results.shape[2] + step, column * count + index
        runs = np.dstack(np.broadcast_arrays(source, target, length))
        if arrived:
            arrived.synchronize()
        copy_ranges(results.reshape(-1), out.numpy().reshape(-1), runs)

    copies = deque[Future[None]]()
    with matmul_precision(tf32=False), ThreadPoolExecutor(1) as thread:
        for sequences, inputs, outputs in _predict_chunks(model, features, resets, first):
            results = columns(inputs, outputs).transpose(1, 2)
            if on_gpu:
                for row, step, index, length in placements(sequences):
                    out[:, index : index + length] = results[row, :, step : step + length]
                continue
            arriving = results.contiguous().to("cpu", non_blocking=True).numpy()
            copies.append(thread.submit(scatter, sequences, arriving, record_event(model.device)))
            if len(copies) > _PREFETCH_CHUNKS:
                copies.popleft().result()
    for copy in copies:
        copy.result()
    return require_finite(out)


def require_finite(forecasts: Tensor) -> Tensor:
    """Returns the forecasts, or raises if one is NaN or infinite: scores and strategies would take it for a number."""
    if not forecasts.sum().isfinite():
        raise TrainingError(
            "The model's forecasts are not finite, so its weights are damaged or its training diverged. Restore the "
            "run's model.safetensors, or train again."
        )
    return forecasts


def _predict_chunks(model: ForecastModel, features: Float32Array, resets: Mask, first: int) -> Iterator[Chunk]:
    """Yields each chunk, from the segment that holds `first` on. Steps past a sequence's end are padding."""
    device, predictor = model.device, model.predictor
    batch = _share_segments(resets, first, _MAX_BATCH_SIZE[device.type])
    floats = max(_DEFAULT_FLOATS_PER_EVENT, predictor.floats_per_event)
    steps = max(_chunk_events(device) * _DEFAULT_FLOATS_PER_EVENT // floats // len(batch), 1)
    if steps > 16:
        steps -= steps % 16  # Triton builds each kernel again for lengths that 16 does not divide
    bulk = device.type == "cuda" and sum(map(len, batch)) >= _MIN_BULK_EVENTS

    def upload(span: slice) -> tuple[list[range], PendingUpload]:
        sequences = [events[span] for events in batch if span.start < len(events)]
        length = min(-(-len(sequences[0]) // 16) * 16, steps) if bulk else len(sequences[0])
        return sequences, upload_batch([features, resets], sequences, length, device)

    first_steps = steps // 64 * 32 if bulk else 0  # the device waits for the first chunk, so that is half as long
    cuts = sorted({0, *range(first_steps, len(batch[0]), steps), len(batch[0])})
    spans = [slice(start, stop) for start, stop in pairwise(cuts)]
    state = predictor.initial_state(len(batch))
    queued = deque[torch.cuda.Event | None]()
    with ThreadPoolExecutor(1) as thread:
        uploads = deque(thread.submit(upload, span) for span in spans[:_PREFETCH_CHUNKS])
        for index in range(len(spans)):
            sequences, pending = uploads.popleft().result()
            inputs, chunk_resets = pending.received()
            if index + _PREFETCH_CHUNKS < len(spans):
                uploads.append(thread.submit(upload, spans[index + _PREFETCH_CHUNKS]))
            state = tuple(part[: len(sequences)] for part in state)
            outputs, state = predictor.predict(inputs, chunk_resets, state, bulk=bulk)
            yield sequences, inputs, outputs
            queued.append(record_event(device))
            if len(queued) > _PREFETCH_CHUNKS and (oldest := queued.popleft()):
                oldest.synchronize()  # or uploads would pile up on the device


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
