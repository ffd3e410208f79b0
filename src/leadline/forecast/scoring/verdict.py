"""Whether the model beats the baselines, as a word per horizon and as one plain sentence."""

from collections.abc import Mapping
from typing import Final

from leadline.data.clock import parse_time_ns
from leadline.data.config import TunedConfig
from leadline.features.splits import tuned_notice
from leadline.forecast.scoring.bootstrap import Estimate
from leadline.runs.metrics import BaselineComparison, ByHorizon, ForecastScores, Verdict
from leadline.runtime.errors import warn

BETTER: Final = "better"
SAME: Final = "no clear difference"
WORSE: Final = "worse"
UNKNOWN: Final = "too little data"

Aucs = Mapping[str, Estimate | None]  # of "model" and of each baseline


def compare(aucs: Aucs, late_aucs: Aucs, horizons: int) -> BaselineComparison:
    """Compares the model with the baselines at one horizon, acting at once and acting after the latency."""
    level = 1 - 0.05 / horizons  # Bonferroni's correction, or enough horizons would show a win by luck
    return {
        "result": _verdict(aucs, level),
        "auc_gain": {name: gain.value for name, gain in _gains(aucs).items()},
        "auc_gain_interval": _gain_intervals(aucs, level),
        "result_late": _verdict(late_aucs, level),
    }


def _verdict(aucs: Aucs, level: float) -> Verdict:
    """Better means above every baseline and above chance, and worse means below any baseline."""
    interval = model.interval(level) if (model := aucs["model"]) else None
    if interval is None:
        return UNKNOWN
    gains = _gain_intervals(aucs, level).values()
    if any(high < 0 for _, high in gains):
        return WORSE
    return BETTER if interval[0] > 0.5 and all(low > 0 for low, _ in gains) else SAME


def _gains(aucs: Aucs) -> dict[str, Estimate]:
    model = aucs["model"]
    return {name: model - baseline for name, baseline in aucs.items() if name != "model" and model and baseline}


def _gain_intervals(aucs: Aucs, level: float) -> dict[str, list[float]]:
    return {name: list(interval) for name, gain in _gains(aucs).items() if (interval := gain.interval(level))}


def sentence(comparison: ByHorizon[BaselineComparison], synthetic: bool) -> str:
    better, same, worse, unknown = (
        [key for key, row in comparison.items() if row["result"] == result] for result in (BETTER, SAME, WORSE, UNKNOWN)
    )
    if len(unknown) == len(comparison):
        text = "there is too little data to tell whether the model beats the baselines"
    else:
        if not better:
            text = "the model does not clearly beat the baselines at any horizon"
        elif len(better) == len(comparison) > 1:
            text = "the model beats both baselines at every horizon"
        else:
            text = f"the model beats both baselines at {_listed(better)}"
            text += f", but not clearly at {_listed(same)}" if same else ""
        text += f"; a baseline beats it at {_listed(worse)}" if worse else ""
        text += f"; there is too little data to tell at {_listed(unknown)}" if unknown else ""
    return f"On synthetic data, {text}." if synthetic else f"{text[0].upper()}{text[1:]}."


def late_caveat(comparison: ByHorizon[BaselineComparison], latency: str) -> str:
    """Returns a second sentence if a win may lie wholly in moves that are over before an order could arrive."""
    lost = [key for key, row in comparison.items() if row["result"] == BETTER and row["result_late"] != BETTER]
    return f" Acting {latency} late, it has no clear lead at {_listed(lost)}." if lost else ""


def _listed(keys: list[str]) -> str:
    return f"horizon {keys[0]}" if len(keys) == 1 else f"horizons {', '.join(keys[:-1])} and {keys[-1]}"


def mark_in_sample(scores: ForecastScores, tuned: TunedConfig) -> None:
    """Warns, and says so in the scores, if they include events from before the end of the settings' study."""
    if notice := tuned_notice(tuned, parse_time_ns(scores["start"])):
        warn(notice)
        scores["tuned_until"] = tuned.until
        scores["summary"] += (
            " These scores are in-sample: they include events from before the end of the study that tuned the settings."
        )
