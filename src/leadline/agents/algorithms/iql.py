"""Implicit Q-learning (Kostrikov and others, 2021). It evaluates only the actions that are in its dataset."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from leadline.agents.algorithms.learner import OfflineLearner
from leadline.agents.components.base import Component, Context
from leadline.agents.config import AgentConfig
from leadline.agents.env.vector import VectorEnv
from leadline.agents.networks.layers import Trunk
from leadline.agents.networks.policy import Network, State

_TAU = 0.02  # the target network's rate
_MAX_WEIGHT = 100  # of a sample in the actor's advantage-weighted regression


def expectile_losses(errors: Tensor, expectiles: Tensor) -> Tensor:
    return (expectiles - (errors < 0).float()).abs() * errors.square()


class IQLNetwork(Network):
    def __init__(self, context: Context, components: Mapping[str, Component]) -> None:
        super().__init__(context, components)
        width, num_logits = context.width, self.log_action_mask.numel()
        self.trunk = Trunk(context, components.values())
        self.actor = nn.Linear(width, num_logits)
        self.value = nn.Linear(width, 2)  # the high and the low expectile of Q
        self.critic = nn.Sequential(nn.Linear(width + num_logits, width), nn.ReLU(), nn.Linear(width, 1))
        self.choices = nn.Buffer(torch.arange(max(context.branches)), persistent=False)

    def q(self, features: Tensor, actions: Tensor) -> Tensor:
        """Returns the Q-value of the whole action, since a size is worth nothing without its direction."""
        values: Tensor = self.critic(torch.cat([features, (actions[..., None] == self.choices).flatten(1)], 1))
        return values[:, 0]

    def greedy_actions(self, obs: Tensor, state: State = ()) -> tuple[Tensor, State]:
        return self.log_probs(self.actor(self.trunk(obs))).argmax(-1), state


class IQL(OfflineLearner[IQLNetwork]):
    """The high expectile of Q stands in for the best action's value.

    Its spread over the low one is how much the choice of action matters, so advantages are measured in that.
    """

    metric_names = "loss", "q_value", "value_spread"
    max_grad_norm = 10.0
    make_network = staticmethod(IQLNetwork)

    def __init__(self, env: VectorEnv, config: AgentConfig, divergence: float = 0.0) -> None:
        super().__init__(env, config, n_step=1)
        self._target_network, self._target_weights = self._make_target_network()
        self._expectiles = env.observation.new_tensor([config.offline.expectile, 1 - config.offline.expectile])

    def _round(self) -> Sequence[Tensor]:
        network, target_network = self.network, self._target_network
        batch = self._sample()
        features = network.trunk(batch.observation)
        values = network.value(features)
        with torch.no_grad():
            target_q = target_network.q(target_network.trunk(batch.observation), batch.actions)
            td_target = batch.returns + batch.discounts * network.value(network.trunk(batch.later))[:, 0]
            spread = (values[:, 0] - values[:, 1]).abs().mean() + 1e-6
            weights = (self.config.offline.greed * (target_q - values[:, 0]) / spread).exp().clamp(1e-9, _MAX_WEIGHT)
        log_prob = network.log_probs(network.actor(features)).gather(2, batch.actions[..., None]).sum((1, 2))
        q_loss = (network.q(features, batch.actions) - td_target).square().mean()
        value_loss = expectile_losses(target_q[:, None] - values, self._expectiles).sum(1).mean()
        loss = q_loss + value_loss - (log_prob * (weights / weights.sum())).sum() / len(self.env.branches)
        self.optimizer.minimize(loss)
        self._target_weights.lerp_(self.optimizer.weights, _TAU)
        return loss.detach(), target_q.mean(), spread

    def _algorithm_state(self) -> dict[str, Tensor]:
        return super()._algorithm_state() | {"target": self._target_weights}
