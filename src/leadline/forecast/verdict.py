"""Whether the model beats the baselines, as a word per horizon and as one plain sentence."""

from collections.abc import Mapping
from typing import Any

from leadline.data.clock import parse_time_ns
from leadline.data.config import TunedConfig
from leadline.features.splits import tuned_notice
from leadline.forecast.bootstrap import Estimate
from leadline.runtime.errors import warn

BETTER, SAME, WORSE, UNKNOWN = "better", "no clear difference", "worse", "too little data"


def compare(estimates: Mapping[str, Estimate | None], horizons: int) -> dict[str, Any]:
    """Better means above every baseline and above chance; worse means below either baseline.

    The intervals are widened for the number of horizons, or enough horizons would show a win by luck.
    """
    level = 1 - 0.05 / horizons
    model = estimates["model"]
    gains = {name: model - own for name, own in estimates.items() if name != "model" and model and own}
    intervals = {name: interval for name, gain in gains.items() if (interval := gain.interval(level))}
    alone = model.interval(level) if model else None
    if alone is None:
        result = UNKNOWN
    elif any(high < 0 for _, high in intervals.values()):
        result = WORSE
    else:
        result = BETTER if alone[0] > 0.5 and all(low > 0 for low, _ in intervals.values()) else SAME
    return {
        "result": result,
        "auc_gain": {name: gain.value for name, gain in gains.items()},
        "auc_gain_interval": {name: list(interval) for name, interval in intervals.items()},
    }


def sentence(comparison: Mapping[str, Mapping[str, Any]], synthetic: bool) -> str:
    at = {
        result: [key for key, row in comparison.items() if row["result"] == result]
        for result in (BETTER, SAME, WORSE, UNKNOWN)
    }
    if len(at[UNKNOWN]) == len(comparison):
        text = "there is too little data to tell whether the model beats the baselines"
    else:
        if not at[BETTER]:
            text = "the model does not clearly beat the baselines at any horizon"
        elif len(at[BETTER]) == len(comparison) > 1:
            text = "the model beats both baselines at every horizon"
        else:
            text = f"the model beats both baselines at {_listed(at[BETTER])}"
            text += f", but not clearly at {_listed(at[SAME])}" if at[SAME] else ""
        text += f"; a baseline beats it at {_listed(at[WORSE])}" if at[WORSE] else ""
        text += f"; there is too little data to tell at {_listed(at[UNKNOWN])}" if at[UNKNOWN] else ""
    return f"On synthetic data, {text}." if synthetic else f"{text[0].upper()}{text[1:]}."


def late_caveat(comparison: Mapping[str, Mapping[str, Any]], latency: str) -> str:
    """A second sentence, if a win may lie wholly in moves that are over before an order could arrive."""
    lost = [key for key, row in comparison.items() if row["result"] == BETTER and row["result_late"] != BETTER]
    return f" Acting {latency} late, it has no clear lead at {_listed(lost)}." if lost else ""


def _listed(keys: list[str]) -> str:
    return f"horizon {keys[0]}" if len(keys) == 1 else f"horizons {', '.join(keys[:-1])} and {keys[-1]}"


def with_tuning(metrics: Mapping[str, Any], tuned: TunedConfig) -> dict[str, Any]:
    """Scores that include events from before the end of the settings' study say so."""
    if not (notice := tuned_notice(tuned, parse_time_ns(metrics["start"]))):
        return {**metrics, "tuned_until": None}
    warn(notice)
    caveat = (
        " These scores are in-sample: they include events from before the end of the study that tuned the settings."
    )
    return {**metrics, "tuned_until": tuned.until, "summary": metrics["summary"] + caveat}
