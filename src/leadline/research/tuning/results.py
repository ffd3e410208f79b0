"""What a finished study found, as its metrics hold it."""

import warnings
from collections import Counter
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from leadline.research import statistics
from leadline.research.experiment import Experiment
from leadline.runtime.errors import LeadlineError

OBJECTIVES = {"sharpe": "t-statistic", "net_pnl": "net P&L", "auc": "mean AUC"}
_STATES = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}
_MIN_FOR_IMPORTANCE = 5


def findings(study: optuna.Study, subject: Experiment, *, synthetic: bool) -> dict[str, Any]:
    trials = [own for own in study.get_trials(deepcopy=False) if own.state in _STATES]
    complete = [own for own in trials if own.state == TrialState.COMPLETE]
    if not complete:
        raise LeadlineError(f"All {len(trials)} trials failed. The first: {trials[0].user_attrs.get('failure')}")
    best, objective = max(complete, key=lambda own: own.value or 0), subject.config.tune.objective
    counts, result, first = Counter(_STATES[own.state] for own in trials), best.user_attrs["result"], _row(trials[0])
    start = "failed" if first["value"] is None else f"have {first['value']:,.3f}"
    summary = (
        f"{'On synthetic data, the' if synthetic else 'The'} best of {len(trials):,} trials of {subject.name} has a "
        f"{OBJECTIVES[objective]} of {best.value:,.3f} on the tuning folds, where the starting settings {start}."
    )
    notices = list(result["notices"])
    if not result["fills"] and objective != "auc":
        notices.append("The best trial never trades. Not trading is what wins when every other setting loses.")
    blocks = [own.user_attrs["result"]["blocks"] for own in complete]
    traded = [own.user_attrs["first_fold"] for own in trials if own.state != TrialState.FAIL]
    correlation = statistics.mean_correlation(traded, len(trials))
    return {
        "summary": summary,
        "objective": objective,
        "objective_name": OBJECTIVES[objective],
        "trials": len(trials),
        **{state: counts[state] for state in _STATES.values()},
        "best": _row(best),
        "trial_correlation": correlation,
        "luckiest_t_statistic": statistics.luckiest(len(trials), correlation),
        "overfitting": statistics.overfitting(blocks) if objective != "auc" else None,
        "importance": _importance(study, complete),
        "history": list(map(_row, trials)),
        "notices": notices,
    }


def _row(trial: FrozenTrial) -> dict[str, Any]:
    """A pruned trial's value is of its first folds alone."""
    result = trial.user_attrs.get("result", {})
    return {
        "trial": trial.number,
        "state": _STATES[trial.state],
        "value": trial.value,
        **{name: result.get(name) for name in ("net_pnl", "fills")},
        "failure": trial.user_attrs.get("failure"),
        "settings": dict(sorted(trial.params.items())),
    }


def _importance(study: optuna.Study, complete: list[FrozenTrial]) -> dict[str, float] | None:
    if len(complete) < _MIN_FOR_IMPORTANCE or len({own.value for own in complete}) == 1:
        return None
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        shares = optuna.importance.get_param_importances(
            study, evaluator=optuna.importance.PedAnovaImportanceEvaluator()
        )
    return {name: round(float(share), 4) for name, share in shares.items()}
