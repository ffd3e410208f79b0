"""Monitoring training's health metrics, which are measured between rounds, and the warning for each."""

import math
from collections.abc import Mapping
from typing import NamedTuple

_EMA_RATE = 0.3
WARN_AFTER = 0.3  # the fraction of the run before which Q-values climb and actions are random


class Range(NamedTuple):
    min: float
    max: float
    warning: str


RANGES = {
    "q_drift": Range(0, 1, "The values keep drifting, and may be diverging. Lower agent.learning_rate or dqn.tau."),
    "target_drift": Range(0, 1, "The target network is far from the online one. Lower agent.learning_rate."),
    "atoms_in_use": Range(1.5, math.inf, "The returns fall on hardly more than one atom. Narrow the atoms' range."),
    "edge_mass": Range(0, 0.1, "Many returns lie beyond the atoms, and are cut off. Widen the atoms' range."),
    "action_entropy": Range(0.02, 1.01, "The agent has stopped exploring. Raise dqn.epsilon or ppo.entropy."),
    "gradient_balance": Range(0, 10, "One branch's gradient drowns another's. Lower agent.learning_rate."),
    "expert_use": Range(0.1, math.inf, "An expert is hardly ever chosen. Lower components.experts."),
    "penalty_share": Range(0, 0.5, "The penalties outweigh the P&L in the reward. Lower the reward's weights."),
    "flat_share": Range(
        0,
        0.999,
        "The agent has stopped trading. That is right where no edge covers the costs, but a short run may also have "
        "missed one.",
    ),
}


def update_means(means: dict[str, float], measured: Mapping[str, float]) -> dict[str, float]:
    """Updates the running `means`, and returns the health metrics among the measurements, rounded for the log."""
    values = {name: value for name, value in measured.items() if math.isfinite(value)}
    if {"q_level", "q_scale"} <= values.keys():
        values["q_drift"] = abs(values["q_level"] - means.get("q_level", values["q_level"])) / values["q_scale"]
    for name, value in values.items():
        means[name] = value if name == "flat_share" else value + (1 - _EMA_RATE) * (means.get(name, value) - value)
    return {name: float(f"{value:.4g}") for name, value in values.items() if name in RANGES}


def out_of_range(means: Mapping[str, float]) -> list[str]:
    return [name for name, (low, high, _) in RANGES.items() if name in means and not low <= means[name] <= high]
