"""Health signals, which are measured between rounds, and a plain warning when one leaves its range."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from leadline.agents.components.base import Context, Lesson

_PACE = 0.3
SETTLED_AFTER = 0.3  # of the run. Before that, values climb and actions are random.


class Range(NamedTuple):
    least: float
    most: float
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


def entropies(actions: Tensor, choices: int) -> Tensor:
    """Of how often each branch took each choice."""
    shares = (actions[..., None] == torch.arange(choices, device=actions.device)).float().mean(0)
    return -shares.xlogy(shares).sum(1)


def of_lesson(lesson: Lesson, trailing_values: Tensor, context: Context) -> dict[str, Tensor]:
    batch, returns = lesson.batch, lesson.returns
    scale = batch.returns.square().mean().sqrt().maximum(lesson.taken_values.abs().mean()).clamp(min=1e-9)
    slopes = returns.slopes(lesson.chosen, lesson.goal).square().sum((0, 2)).sqrt().clamp(min=1e-12)
    return returns.use(lesson.goal) | {
        "q_level": lesson.taken_values.mean(),
        "q_scale": scale,
        "target_drift": (lesson.values - trailing_values).abs().mean() / scale,
        "action_entropy": entropies(batch.actions, max(context.branches)).sum() / math.log(math.prod(context.branches)),
        "gradient_balance": slopes.max() / slopes.min(),
    }


def follow(means: dict[str, float], measured: Mapping[str, float]) -> dict[str, float]:
    """Take measures into their running means. Returns the health signals among them."""
    found = {name: value for name, value in measured.items() if math.isfinite(value)}
    if {"q_level", "q_scale"} <= found.keys():
        found["q_drift"] = abs(found["q_level"] - means.get("q_level", found["q_level"])) / found["q_scale"]
    for name, value in found.items():
        means[name] = value if name == "flat_share" else value + (1 - _PACE) * (means.get(name, value) - value)
    return {name: float(f"{value:.4g}") for name, value in found.items() if name in RANGES}


def out_of_range(means: Mapping[str, float]) -> list[str]:
    return [name for name, own in RANGES.items() if name in means and not own.least <= means[name] <= own.most]
