"""The scores of several instruments together, from a sample of each one's events in the common order of time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from leadline.data.io.file_names import listed
from leadline.data.market import Ints, Market
from leadline.features.labels import Labeller, labels_of
from leadline.forecast.inference import Logits
from leadline.forecast.scoring.ic import LaterMoves
from leadline.forecast.scoring.scores import add_leaks, add_rank_scores, probability_scores
from leadline.runs.schemas import ForecastScores
from leadline.runtime.transfers import to_device

MAX_EVENTS = 500_000  # of all instruments together


@dataclass(frozen=True)
class ScoredSample:
    logits: Logits
    ts: Ints
    later: list[LaterMoves]  # by horizon
    spans: list[float]  # how many of these events each horizon covers

    @classmethod
    def of(cls, logits: Logits, market: Market, latency_ns: int, max_events: int) -> Self:
        """`logits` cover the whole market. The sample holds copies, so that they can be freed."""
        step, labeller, horizons = -(-len(market) // max_events), Labeller(market), logits.model.horizons
        events = np.arange(0, len(market), step)
        later = [LaterMoves.of(market, labeller, events, horizon, latency_ns) for horizon in horizons]
        return cls(logits[events], market.ts[events], later, [labeller.span(events, h) / step for h in horizons])


def pooled_scores(samples: Sequence[ScoredSample], parts: Mapping[str, ForecastScores]) -> ForecastScores:
    """Blocks of time hold all instruments, so the intervals allow for what those have in common."""
    ts, each = np.concatenate([sample.ts for sample in samples]), list(parts.values())
    order, first = np.argsort(ts, kind="stable"), each[0]
    logits, keys = Logits.joined([sample.logits for sample in samples])[order], list(first["moves"])
    later = [LaterMoves.joined([sample.later[h] for sample in samples], order) for h in range(len(keys))]
    labels, late_labels = (
        to_device(labels_of(np.stack(moves, 1)), logits.outputs.device)
        for moves in zip(*((own.now, own.late) for own in later), strict=True)
    )
    spans = np.ceil(np.sum([sample.spans for sample in samples], 0)).astype(int).tolist()
    seconds = {key: [own for part in each if (own := part["median_seconds"][key]) is not None] for key in keys}
    synthetic = any(part["synthetic"] for part in each)
    scores = probability_scores(logits, ts[order], labels, late_labels, spans, first["latency"], synthetic)
    scores["symbol"], scores["kind"] = listed(list(parts), 6), first["kind"]
    scores["events"] = sum(part["events"] for part in each)
    scores["start"], scores["end"] = min(part["start"] for part in each), max(part["end"] for part in each)
    scores["moves"] = {key: sum(part["moves"][key] for part in each) for key in keys}
    scores["median_seconds"] = {key: float(np.median(own)) if own else None for key, own in seconds.items()}
    scores["tuned_until"] = next(filter(None, (part["tuned_until"] for part in each)), None)
    if "ic" in first:
        add_rank_scores(scores, logits, ts[order], later.__getitem__)
    add_leaks(scores, list({leak["feature"]: leak for part in each for leak in part.get("leaks", ())}.values()))
    return scores
