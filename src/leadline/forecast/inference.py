"""Running a model over a market as live use would: every segment from its first event, in float32."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from leadline.data.market import Float32Array, Ints, Mask
from leadline.forecast.chunking import PREFETCH_CHUNKS, predict_chunks
from leadline.forecast.expected_move import sized_move
from leadline.forecast.outputs import MOVE_OUTPUT, SIZE_OUTPUT, UP_OUTPUT, require_finite
from leadline.forecast.predictor import ForecastModel
from leadline.runtime.device import default_precision, matmul_precision, usable_bytes
from leadline.runtime.messages import note
from leadline.runtime.transfers import copy_ranges, record_event

Columns = Callable[[Tensor, Tensor], Tensor]  # from features and outputs to [batch, steps, columns]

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


@default_precision()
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
        for sequences, inputs, outputs in predict_chunks(model.predictor, model.device, features, resets, first):
            results = columns(inputs, outputs).transpose(1, 2)
            if on_gpu:
                for row, step, index, length in placements(sequences):
                    out[:, index : index + length] = results[row, :, step : step + length]
                continue
            arriving = results.contiguous().to("cpu", non_blocking=True).numpy()
            copies.append(thread.submit(scatter, sequences, arriving, record_event(model.device)))
            if len(copies) > PREFETCH_CHUNKS:
                copies.popleft().result()
    for copy in copies:
        copy.result()
    return require_finite(out)
