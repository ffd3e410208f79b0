"""Noise on the scores while exploring, which keeps each branch's actions varied."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from leadline.agents.components.base import Component, Context
from leadline.training.telemetry import Gauge

if TYPE_CHECKING:
    from leadline.agents.algorithms.dqn import Dqn

_WANTED, _GAIN, _LEVELS = 0.7, 0.005, (1e-3, 1.0)
_ACTIONS = 128  # that the entropy is measured over. Fewer lanes take several steps.


def steered_level(level: Tensor, entropy: Tensor, choices: Tensor) -> Tensor:
    return (level + _GAIN * (_WANTED * choices.log() - entropy)).clamp(*_LEVELS)


class Noise(Component):
    choices: Tensor
    numbers: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.register_buffer("choices", torch.tensor(context.branches).float(), persistent=False)
        self.register_buffer("numbers", torch.arange(max(context.branches)), persistent=False)
        shape = self.choices.shape
        self.gauges = [
            Gauge("action_shares", "noise", context.exists().shape, logged=False),
            Gauge("noise_level", "noise", shape, logged=False),
            Gauge("noise_scale", "noise", shape),
        ]

    def attach(self, learner: "Dqn") -> None:
        super().attach(learner)
        self._window = learner.window

    def steer(self) -> None:
        telemetry, actions = self.telemetry, self._window.latest()[0]
        counts = telemetry["action_shares"].lerp_(
            (actions[..., None] == self.numbers).float().mean(0), min(len(actions) / _ACTIONS, 1)
        )
        shares = counts / counts.sum(1, keepdim=True)
        entropy = -shares.xlogy(shares).sum(1)
        level = telemetry["noise_level"].copy_(steered_level(telemetry["noise_level"], entropy, self.choices))
        telemetry["noise_scale"].copy_(level * telemetry["atom_half_width"].clamp(min=1))

    def advise(self, scores: Tensor, features: Tensor, stacked: Tensor, *, exploring: bool) -> Tensor:
        return (
            torch.addcmul(scores, torch.randn_like(scores), self.telemetry["noise_scale"][:, None])
            if exploring
            else scores
        )
