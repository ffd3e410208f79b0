"""Scores per horizon, for the model and in the same way for each baseline, and the verdict on whether it wins.

Standard errors and intervals come from blocks of time. Neighbouring labels share most of their
future, so events are far from independent. Blocks several horizons long nearly are.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from leadline.data.clock import parse_time_ns
from leadline.data.market import DAY_NS, NANO, Ints, Market, Mask, iso
from leadline.features.labels import Labeller
from leadline.features.leaks import leak_notices
from leadline.features.splits import tuned_notice
from leadline.forecast.baselines import outcome_masks
from leadline.forecast.config import ForecastConfig
from leadline.forecast.inference import Logits
from leadline.forecast.outputs import MOVE_OUTPUT, UP_OUTPUT
from leadline.forecast.passages import tuning_in
from leadline.forecast.scoring import ic
from leadline.runs import schemas
from leadline.runs.schemas import BaselineComparison, ByHorizon, CalibrationBin, ForecastScores, ValidationScores
from leadline.runs.settings import duration_ns
from leadline.runtime.messages import warn
from leadline.runtime.threads import thread_map
from leadline.runtime.transfers import to_device

FORMAT_VERSION = 1
_CALIBRATION_BINS = 10
_MIN_EVENTS_PER_DAY = 100
_HORIZONS_PER_BLOCK = 3
_MAX_BLOCKS, _MIN_BLOCKS = 100, 5
_SCORE_BINS = 2048


class Outcomes:
    """The events that have an outcome for one output at one horizon, whether it happened, and their blocks."""

    def __init__(self, labels: Tensor, output: int, span: int) -> None:
        known, happened = outcome_masks(labels, output)
        self.output = output
        self.events = known.nonzero()[:, 0]
        self.happened = happened[self.events]
        self.block = block_of_event(self.events, len(labels), span)

    def losses(self, logits: Tensor) -> Tensor:
        """Returns the log loss of each of `events`, given their logits."""
        return functional.binary_cross_entropy_with_logits(logits, self.happened.float(), reduction="none")

    def log_loss(self, logits: Tensor) -> float:
        return float(self.losses(logits).mean(dtype=torch.float64))


def block_of_event(known: Tensor, events: int, span: int) -> Tensor:
    """Returns the block of each of these ascending event indices, skipping empty blocks. `span` is in events."""
    blocks = min(max(events // (_HORIZONS_PER_BLOCK * span), 1), _MAX_BLOCKS)
    numbers: Tensor = torch.unique_consecutive(known * blocks // events, return_inverse=True)[1]
    return numbers


def standard_error(values: Tensor, block: Tensor) -> float:
    """Returns the standard error of the mean of `values`, or infinity if there are too few blocks to tell."""
    sizes = torch.bincount(block)
    if len(sizes) < _MIN_BLOCKS:
        return float("inf")
    sums = _group_sums(values, sizes)
    variance = (sums - sizes * sums.sum() / len(values)).square().sum() * len(sizes) / (len(sizes) - 1)
    return float(variance.sqrt()) / len(values)


def shrunk_slope(signed: NDArray[np.float64], moves: NDArray[np.float64], known: Mask, span: int) -> float:
    """Returns the moves' slope on the forecasts, times 1 - 1 / t², so that one within its standard error is 0."""
    mean_square = float(np.mean(signed * signed)) if len(signed) else 0.0
    slope = float(np.mean(signed * moves)) / mean_square if mean_square else 0.0
    if slope <= 0:
        return 0.0
    block = block_of_event(torch.from_numpy(np.flatnonzero(known)), len(known), span)
    error = standard_error(torch.from_numpy(signed * (moves - slope * signed)), block) / mean_square
    return slope * max(1 - (error / slope) ** 2, 0)


def _group_sums(values: Tensor, sizes: Tensor) -> Tensor:
    """Sums consecutive groups in float64 and in a fixed order, which a GPU's weighted `bincount` does not keep."""
    return torch.stack([group.sum(dtype=torch.float64) for group in values.split_with_sizes(sizes.tolist())])


def _sorted(scores: Tensor) -> Tensor:
    # On a CPU, NumPy sorts far faster than PyTorch.
    return torch.from_numpy(np.sort(scores.numpy())) if scores.is_cpu else scores.sort().values


def _bin_edges(ordered: Tensor, bins: int) -> Tensor:
    """Returns the upper edges of all but the last of so many bins of about equal size."""
    return ordered[torch.arange(1, bins, device=ordered.device) * (len(ordered) - 1) // bins]


@dataclass(frozen=True)
class Estimate:
    """An AUC with its block-jackknife resamples. Estimates over the same events can be subtracted."""

    value: float
    resamples: NDArray[np.float64]  # a row for each jackknife, scaled to lie one standard error from `value`
    blocks: int
    bias: float = 0

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.resamples - other.resamples, self.blocks, self.bias - other.bias)

    def interval(self, level: float = 0.95) -> tuple[float, float] | None:
        """Returns Student's t interval on the larger standard error, stretched to hold the bias-corrected one too.

        Scores that follow past returns bias the AUC of a short sample, as a lagged regressor biases a slope.
        """
        from scipy import stats

        if self.blocks < _MIN_BLOCKS:
            return None
        error = np.sqrt(np.nanmean(np.square(self.resamples - self.value), -1).max())
        half_width = float(stats.t.ppf((1 + level) / 2, self.blocks - 1) * error)
        return self.value - half_width - max(self.bias, 0), self.value + half_width - min(self.bias, 0)


def auc(scores: Tensor, happened: Tensor) -> float | None:
    """Returns the probability that a positive outscores a negative, with ties as half."""
    # By sorting alone: scikit-learn's whole curve takes ten times the memory, which a month of events lacks.
    positives, negatives = _sorted(scores[happened]), _sorted(scores[~happened])
    if not (len(positives) and len(negatives)):
        return None
    wins = sum(int(torch.searchsorted(negatives, positives, right=right).sum()) for right in (False, True))
    return wins / (2 * len(positives) * len(negatives))


def auc_estimate(scores: Tensor, happened: Tensor, block: Tensor) -> Estimate | None:
    if (value := auc(scores, happened)) is None:
        return None
    # Count once how often each block's positives beat each block's negatives. A resample is then a quadratic form.
    count = int(block[-1]) + 1
    edges = _bin_edges(_sorted(scores[:: len(scores) // 100_000 + 1]), _SCORE_BINS)
    cell = torch.searchsorted(edges, scores).add_(block, alpha=_SCORE_BINS).add_(happened, alpha=count * _SCORE_BINS)
    negatives, positives = torch.bincount(cell, minlength=2 * count * _SCORE_BINS).view(2, count, -1).double()
    wins = positives @ (negatives.cumsum(1) - negatives / 2).T
    # Leave out each block, and each with the next: labels reach over a block's end, so neighbours are correlated.
    whole, one = wins.new_ones(count, count), torch.eye(count, dtype=wins.dtype, device=wins.device)
    kept = torch.stack([whole, whole - one, whole - one - one.roll(1, 1)])
    aucs = ((kept @ wins) * kept).sum(-1) / ((kept @ positives.sum(1)) * (kept @ negatives.sum(1)))  # NaN with no pair
    shifts = (aucs[1:] - aucs[0]).cpu()
    inflation = np.maximum(count / np.array([[1], [2]]) - 1, 0)  # the blocks kept, over those left out
    bias = float(shifts[1].nanmean()) * inflation[1].item()
    return Estimate(value, value + np.sqrt(inflation) * shifts.numpy(), count, bias)


class _OutputScores(NamedTuple):
    """The scores of one output at one horizon."""

    events: int  # that have an outcome
    auc: Estimate | None
    auc_interval: list[float] | None
    log_loss: float | None
    calibration_error: float | None
    calibration: list[CalibrationBin]
    auc_by_day: dict[str, float | None]


Aucs = Mapping[str, Estimate | None]  # of "model" and of each baseline
_ScoreTable = ByHorizon[dict[str, _OutputScores]]  # by horizon, then by "model" or a baseline's name


def score(
    logits: Logits, market: Market, first: int, skipped: slice, config: ForecastConfig, *, with_ic: bool = True
) -> ForecastScores:
    """Scores the events from `first` on, which `logits` covers, except for the range `skipped`."""
    market, horizons, latency = market.window(first, len(market)), logits.model.horizons, config.score.latency
    start, stop = max(skipped.start - first, 0), max(skipped.stop - first, 0)
    scored: Ints | slice = np.r_[:start, stop : len(market)] if start else slice(stop, None)
    events = range(len(market))[scored] if isinstance(scored, slice) else scored
    logits, labeller = logits[scored], Labeller(market, (start, stop))
    labels = to_device(labeller.labels(events, horizons), logits.outputs.device)
    late_labels = to_device(labeller.labels(events, horizons, duration_ns(latency)), logits.outputs.device)
    spans = [labeller.span(events, horizon) for horizon in horizons]
    scores = probability_scores(logits, market.ts[scored], labels, late_labels, spans, latency, market.synthetic)
    scores["symbol"], scores["kind"] = market.symbol, market.kind
    for horizon in horizons:
        median_ns = labeller.median_duration_ns(events, horizon)
        scores["median_seconds"][str(horizon)] = None if median_ns is None else median_ns / NANO
    if with_ic:
        rows = slice(None, None, -(-len(events) // ic.MAX_EVENTS))
        ranked = np.array(events[rows])

        def later(h: int) -> ic.LaterMoves:
            return ic.LaterMoves.of(market, labeller, ranked, horizons[h], duration_ns(latency))

        add_rank_scores(scores, logits[rows], market.ts[ranked], later)
    if not market.instrument.has_sizes:
        scores["summary"] += " The quotes have no sizes, so size features and the imbalance baseline are constant."
    if notice := tuned_notice(tuned := tuning_in(market, config.tuned), parse_time_ns(scores["start"])):
        warn(notice)
        scores["tuned_until"] = tuned.until
        scores["summary"] += (
            " These scores are in-sample: they include events from before the end of the study that tuned the settings."
        )
    return scores


def probability_scores(
    logits: Logits, ts: Ints, labels: Tensor, late_labels: Tensor, spans: Sequence[int], latency: str, synthetic: bool
) -> ForecastScores:
    """Returns the scores of the probabilities. The caller fills in `symbol`, `kind` and `median_seconds`."""
    horizons, days = logits.model.horizons, _day_bounds(ts)
    up, late, move, comparison = {}, {}, {}, {}
    for h, (key, span) in enumerate(zip(map(str, horizons), spans, strict=True)):
        # One set of outcomes at a time, since each is as large as four logits.
        up[key] = _score_output(logits, h, Outcomes(labels[:, h], UP_OUTPUT, span), days)
        late[key] = _auc_estimates(logits, h, Outcomes(late_labels[:, h], UP_OUTPUT, span))
        move[key] = _score_output(logits, h, Outcomes(labels[:, h], MOVE_OUTPUT, span), {})
        rivals = [name for name in up[key] if not (name == "lightgbm" and logits.model.is_own_baseline)]
        aucs, late_aucs = {name: up[key][name].auc for name in rivals}, {name: late[key][name] for name in rivals}
        comparison[key] = compare(aucs, late_aucs, len(horizons))
    return {
        "format_version": FORMAT_VERSION,
        "symbol": "",
        "kind": "",
        "synthetic": synthetic,
        "summary": sentence(comparison, synthetic) + late_caveat(comparison, latency),
        "events": len(ts),
        "start": iso(ts[0]),
        "end": iso(ts[-1]),
        "horizons": list(horizons),
        "latency": latency,
        "median_seconds": {},
        "moves": {key: up[key]["model"].events for key in up},
        **_tabulate("model", up, late, move),
        "baselines": {name: _tabulate(name, up, late, move) for name in logits.baselines},
        "comparison": comparison,
        "tuned_until": None,
        "deciles": {},
        "by_latency": {},
        "by_day": {},
        "leaks": [],
    }


def add_rank_scores(scores: ForecastScores, logits: Logits, ts: Ints, later_at: Callable[[int], ic.LaterMoves]) -> None:
    """Adds the scores in ticks. `later_at` gives the moves after these events, by the index of a horizon."""
    days, by_name = _day_bounds(ts), {"model": scores, **scores["baselines"]}
    keys = list(map(str, scores["horizons"]))
    for own in by_name.values():
        own["ic"], own["ic_interval"], own["ic_late"] = (dict.fromkeys(keys) for _ in range(3))

    def score_horizon(h: int) -> tuple[list[schemas.Decile], dict[str, schemas.Decay], dict[str, schemas.Decay]]:
        later, key = later_at(h), keys[h]
        signals = {name: logits.signal(name, h).cpu().double().numpy() for name in by_name}
        for name, own in by_name.items():
            own["ic"][key], own["ic_interval"][key] = later.ic_with_interval(signals[name])
            own["ic_late"][key] = later.late_ic(signals[name])
        return later.deciles(signals["model"]), later.by_latency(signals["model"]), later.by_day(signals["model"], days)

    for key, tables in zip(keys, thread_map(score_horizon, range(len(keys))), strict=True):
        scores["deciles"][key], scores["by_latency"][key], scores["by_day"][key] = tables


def add_leaks(scores: ForecastScores, leaks: list[schemas.Leak]) -> None:
    scores["leaks"] = leaks
    scores["summary"] = " ".join([scores["summary"], *leak_notices(leaks)])


def validation_scores(logits: Logits, name: str, labels: Tensor) -> ValidationScores:
    """Returns the main scores of the model or a baseline, with no intervals."""
    scores: ValidationScores = {"auc": {}, "log_loss": {}, "move_log_loss": {}}
    for h, (horizon, span) in enumerate(logits.model.spans.items()):
        for losses, output in (scores["log_loss"], UP_OUTPUT), (scores["move_log_loss"], MOVE_OUTPUT):
            outcomes = Outcomes(labels[:, h], output, span)
            known = logits.of(name, h, output)[outcomes.events]
            losses[str(horizon)] = outcomes.log_loss(known)
            if output == UP_OUTPUT:
                scores["auc"][str(horizon)] = auc(known, outcomes.happened)
    return scores


def _tabulate(name: str, up: _ScoreTable, late: Mapping[str, Aucs], move: _ScoreTable) -> schemas.ModelScores:
    """Returns the scores of the model or a baseline, keyed first by score and then by horizon."""
    return {
        "auc": {key: _value(up[key][name].auc) for key in up},
        "auc_interval": {key: up[key][name].auc_interval for key in up},
        "log_loss": {key: up[key][name].log_loss for key in up},
        "calibration_error": {key: up[key][name].calibration_error for key in up},
        "calibration": {key: up[key][name].calibration for key in up},
        "auc_by_day": {key: up[key][name].auc_by_day for key in up},
        "auc_late": {key: _value(late[key][name]) for key in late},
        "move_auc": {key: _value(move[key][name].auc) for key in move},
        "move_auc_interval": {key: move[key][name].auc_interval for key in move},
        "move_log_loss": {key: move[key][name].log_loss for key in move},
        "move_calibration_error": {key: move[key][name].calibration_error for key in move},
        "move_calibration": {key: move[key][name].calibration for key in move},
    }


def _value(estimate: Estimate | None) -> float | None:
    return estimate.value if estimate else None


def _auc_estimates(logits: Logits, h: int, outcomes: Outcomes) -> Aucs:
    return {
        name: auc_estimate(logits.of(name, h, outcomes.output)[outcomes.events], outcomes.happened, outcomes.block)
        for name in ("model", *logits.baselines)
    }


def _score_output(logits: Logits, h: int, outcomes: Outcomes, days: dict[str, list[int]]) -> dict[str, _OutputScores]:
    day_bounds = torch.searchsorted(outcomes.events, outcomes.events.new_tensor(list(days.values()))).tolist()
    scores = {}
    for name in ("model", *logits.baselines):
        known, happened = logits.of(name, h, outcomes.output)[outcomes.events], outcomes.happened
        estimate = auc_estimate(known, happened, outcomes.block)
        interval = estimate.interval() if estimate else None
        bins = _calibration(known, happened)
        errors = [row["events"] * abs(row["forecast"] - row["observed"]) for row in bins]
        scores[name] = _OutputScores(
            events=len(known),
            auc=estimate,
            auc_interval=np.clip(interval, 0, 1).tolist() if interval else None,
            log_loss=outcomes.log_loss(known) if bins else None,
            calibration_error=sum(errors) / len(known) if bins else None,
            calibration=bins,
            auc_by_day={day: auc(known[a:b], happened[a:b]) for day, (a, b) in zip(days, day_bounds, strict=True)},
        )
    return scores


def _day_bounds(ts: Ints) -> dict[str, list[int]]:
    """Returns where each UTC day that has enough events for a score starts and stops."""
    numbers = np.arange(ts[0] // DAY_NS, ts[-1] // DAY_NS + 2)
    bounds = np.searchsorted(ts, numbers * DAY_NS)
    enough = np.flatnonzero(np.diff(bounds) >= _MIN_EVENTS_PER_DAY)
    return {str(np.datetime64(int(numbers[day]), "D")): bounds[day : day + 2].tolist() for day in enough}


def _calibration(logits: Tensor, happened: Tensor) -> list[CalibrationBin]:
    """Returns the mean forecast and the observed frequency, in bins of about equal size."""
    if not len(logits):
        return []
    ordered = _sorted(logits)
    edges = torch.cat([_bin_edges(ordered, _CALIBRATION_BINS), ordered[-1:]])
    sizes, positives = (
        torch.searchsorted(values, edges, right=True).diff(prepend=edges.new_zeros(1, dtype=torch.int64))
        for values in (ordered, _sorted(logits[happened]))
    )
    forecasts = _group_sums(ordered.sigmoid(), sizes)
    totals = zip(sizes.tolist(), forecasts.tolist(), positives.tolist(), strict=True)
    return [{"events": n, "forecast": forecast / n, "observed": hits / n} for n, forecast, hits in totals if n]


def compare(aucs: Aucs, late_aucs: Aucs, horizons: int) -> BaselineComparison:
    """Compares the model with the baselines at one horizon, acting at once and acting after the latency."""
    level = 1 - 0.05 / horizons  # Bonferroni's correction, or enough horizons would show a win by luck
    return {
        "result": _verdict(aucs, level),
        "auc_gain": {name: gain.value for name, gain in _gains(aucs).items()},
        "auc_gain_interval": _gain_intervals(aucs, level),
        "result_late": _verdict(late_aucs, level),
    }


def _verdict(aucs: Aucs, level: float) -> schemas.Verdict:
    """Better means above every baseline and above chance, and worse means below any baseline."""
    interval = model.interval(level) if (model := aucs["model"]) else None
    if interval is None:
        return "too little data"
    gains = _gain_intervals(aucs, level).values()
    if any(high < 0 for _, high in gains):
        return "worse"
    return "better" if interval[0] > 0.5 and all(low > 0 for low, _ in gains) else "no clear difference"


def _gains(aucs: Aucs) -> dict[str, Estimate]:
    model = aucs["model"]
    return {name: model - baseline for name, baseline in aucs.items() if name != "model" and model and baseline}


def _gain_intervals(aucs: Aucs, level: float) -> dict[str, list[float]]:
    return {name: list(interval) for name, gain in _gains(aucs).items() if (interval := gain.interval(level))}


def sentence(comparison: ByHorizon[BaselineComparison], synthetic: bool) -> str:
    words = "better", "no clear difference", "worse", "too little data"
    better, same, worse, unknown = ([key for key in comparison if comparison[key]["result"] == word] for word in words)
    if len(unknown) == len(comparison):
        text = "there is too little data to tell whether the model beats the baselines"
    else:
        if not better:
            text = "the model does not clearly beat the baselines at any horizon"
        elif len(better) == len(comparison) > 1:
            text = "the model beats the baselines at every horizon"
        else:
            text = f"the model beats the baselines at {_listed(better)}"
            text += f", but not clearly at {_listed(same)}" if same else ""
        text += f"; a baseline beats it at {_listed(worse)}" if worse else ""
        text += f"; there is too little data to tell at {_listed(unknown)}" if unknown else ""
    return f"On synthetic data, {text}." if synthetic else f"{text[0].upper()}{text[1:]}."


def late_caveat(comparison: ByHorizon[BaselineComparison], latency: str) -> str:
    """Returns a second sentence if a win may lie wholly in moves that are over before an order could arrive."""
    lost = [key for key, row in comparison.items() if row["result"] == "better" and row["result_late"] != "better"]
    return f" With {latency} of latency, it has no clear lead at {_listed(lost)}." if lost else ""


def _listed(keys: list[str]) -> str:
    return f"horizon {keys[0]}" if len(keys) == 1 else f"horizons {', '.join(keys[:-1])} and {keys[-1]}"
