"""Implicit Q-learning (Kostrikov and others, 2021). It values only the actions that are in its data."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from leadline.agents.algorithms.offline import Offline
from leadline.agents.components.base import Component, Context
from leadline.agents.config import AgentConfig
from leadline.agents.env.vector import VectorEnv
from leadline.agents.networks.policy import Network, State
from leadline.agents.networks.trunk import Trunk

_TAU = 0.02
_MAX_WEIGHT = 100


def expectile_losses(misses: Tensor, expectiles: Tensor) -> Tensor:
    return (expectiles - (misses < 0).float()).abs() * misses.square()


class IqlNetwork(Network):
    """Q takes the whole action, since a size is worth nothing without its direction."""

    choices: Tensor

    def __init__(self, context: Context, parts: Mapping[str, Component]) -> None:
        super().__init__(context, parts)
        width, count = context.width, self.absent.numel()
        self.trunk = Trunk(context, parts.values())
        self.actor, self.value = nn.Linear(width, count), nn.Linear(width, 2)
        self.critic = nn.Sequential(nn.Linear(width + count, width), nn.ReLU(), nn.Linear(width, 1))
        self.register_buffer("choices", torch.arange(self.absent.shape[1]), persistent=False)

    def q(self, features: Tensor, actions: Tensor) -> Tensor:
        values: Tensor = self.critic(torch.cat([features, (actions[..., None] == self.choices).flatten(1)], 1))
        return values[:, 0]

    def best(self, observation: Tensor, state: State = ()) -> tuple[Tensor, State]:
        return self.log_probabilities(self.actor(self.trunk(observation))).argmax(-1), state


class Iql(Offline[IqlNetwork]):
    """The high expectile of Q stands in for the best action's value. Its distance from the low one is how much the
    choice of action matters, so advantages are measured in that.
    """

    signals = "loss", "q_value", "value_spread"
    clip_norm = 10.0
    make_network = staticmethod(IqlNetwork)

    def __init__(self, env: VectorEnv, config: AgentConfig, divergence: float = 0.0) -> None:
        super().__init__(env, config, 1)
        self._target, self._target_weights = self._trailing_copy()
        self._expectiles = env.observation.new_tensor([config.offline.expectile, 1 - config.offline.expectile])

    def _own_state(self) -> dict[str, Tensor]:
        return super()._own_state() | {"target": self._target_weights}

    def _round(self) -> Sequence[Tensor]:
        network, target, batch = self.network, self._target, self._draw()
        features = network.trunk(batch.observation)
        values = network.value(features)
        with torch.no_grad():
            judged = target.q(target.trunk(batch.observation), batch.actions)
            goal = batch.returns + batch.discounts * network.value(network.trunk(batch.later))[:, 0]
            spread = (values[:, 0] - values[:, 1]).abs().mean() + 1e-6
            weights = (self.config.offline.greed * (judged - values[:, 0]) / spread).exp().clamp(1e-9, _MAX_WEIGHT)
        likelihood = network.log_probabilities(network.actor(features)).gather(2, batch.actions[..., None]).sum((1, 2))
        loss = (
            (network.q(features, batch.actions) - goal).square().mean()
            + expectile_losses(judged[:, None] - values, self._expectiles).sum(1).mean()
            - (likelihood * (weights / weights.sum())).sum() / len(self.env.branches)
        )
        self.optimizer.minimize(loss)
        self._target_weights.lerp_(self.optimizer.weights, _TAU)
        return loss.detach(), judged.mean(), spread
