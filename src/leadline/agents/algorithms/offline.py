"""The learners that train on a fixed dataset: implicit Q-learning and the Decision Transformer."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from leadline.agents.algorithms.learner import Learner, NetworkT
from leadline.agents.components.base import Component, Context
from leadline.agents.components.extra_losses import expectile_losses
from leadline.agents.config import AgentConfig
from leadline.agents.env.vector import VectorEnv
from leadline.agents.experience.replay import Batch, NStepBuffer, ReplayBuffer
from leadline.agents.networks.policy import Network, State, Trunk
from leadline.nn.layers import SlidingAttention
from leadline.runtime.messages import LeadlineError

_TAU = 0.02  # the rate of IQL's target network
_MAX_WEIGHT = 100  # of a sample in IQL's advantage-weighted regression
_NUM_BLOCKS, _NUM_HEADS = 2, 4  # the transformer's
_TARGET_QUANTILE = 0.95  # of the dataset's returns, which is the transformer's default target


class OfflineLearner(Learner[NetworkT]):
    """Learns from a dataset of n-step transitions, which it collects once from scripted or logged actions."""

    is_online = False

    def __init__(self, env: VectorEnv, config: AgentConfig) -> None:
        super().__init__(env, config)
        n_step = config.offline.horizon if config.agent.algo == "transformer" else 1
        self._n_step_buffer = NStepBuffer(self.env.observation, len(env.branches), n_step, config.agent.discount)
        self.dataset = ReplayBuffer(self.env.observation, len(env.branches), config.capacity(self.num_envs), alpha=0)
        self._batch_size = config.batch_size(self.device.type)
        self.num_transitions = self.dataset.capacity
        self._algorithm_state["data"] = self.dataset.rows

    def prepare(self) -> None:
        # A log is followed as it is. Scripts get some random choices, or most choices would never be seen.
        epsilon = 0 if self.config.offline.logs else self.config.offline.noise
        for step in range(1 - len(self._n_step_buffer.rows), self.dataset.capacity // self.num_envs):
            if (scripted := self.env.scripted_actions()) is None:
                raise LeadlineError("An offline learner needs a task with scripted or logged actions.")
            random_actions = self.network.random_actions(self.num_envs)
            explore = torch.rand_like(random_actions, dtype=torch.float32) < epsilon
            actions = torch.where(explore | (scripted < 0), random_actions, scripted)
            obs = self.env.observation.clone()
            rows = self._n_step_buffer.add(obs, actions, self.env.step(actions))
            if step >= 0:
                self.dataset.add(rows)

    def _sample(self) -> Batch:
        return self.dataset.gather(torch.randint(self.dataset.capacity, (self._batch_size,), device=self.device))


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
    """Implicit Q-learning (Kostrikov and others, 2021). It evaluates only the actions that are in its dataset.

    The high expectile of Q stands in for the best action's value. Its spread over the low one is how much the choice
    of action matters, so advantages are measured in that.
    """

    metric_names = "loss", "q_value", "value_spread"
    max_grad_norm = 10.0
    network_class = IQLNetwork

    def __init__(self, env: VectorEnv, config: AgentConfig) -> None:
        super().__init__(env, config)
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


class _TransformerBlock(nn.Module):
    def __init__(self, width: int, history: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), SlidingAttention(width, _NUM_HEADS, history)
        hidden = 2 * width
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, x: Tensor, age: Tensor) -> Tensor:
        x = x + self.attention(self.norm(x), age, x.new_zeros(len(x), *self.attention.state_shape))[0]
        result: Tensor = x + self.mlp(x)
        return result


class TransformerNetwork(Network):
    def __init__(self, context: Context, components: Mapping[str, Component]) -> None:
        super().__init__(context, components)
        width = context.width
        self._window_shape = context.history, context.inputs
        self.embed, self.embed_return = nn.Linear(context.inputs, width), nn.Linear(1, width, bias=False)
        self.blocks = nn.ModuleList(_TransformerBlock(width, context.history) for _ in range(_NUM_BLOCKS))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, self.log_action_mask.numel()))
        self.target = nn.Buffer(torch.zeros(()))  # the return that the trained agent asks for
        self.scale = nn.Buffer(torch.ones(()))  # the root mean square of the dataset's returns

    def forward(self, obs: Tensor, returns_to_go: Tensor) -> Tensor:
        """Returns the log-probabilities of the latest step's action."""
        window = obs.reshape(-1, *self._window_shape)
        age = (window.any(-1).cumsum(1) - 1).clamp(min=0)
        x = self.embed(window) + self.embed_return((returns_to_go / self.scale).clamp(-5, 5)[:, None, None])
        for block in self.blocks:
            x = block(x, age)
        return self.log_probs(self.head(x[:, -1]))

    def greedy_actions(self, obs: Tensor, state: State = ()) -> tuple[Tensor, State]:
        return self(obs, self.target[None]).argmax(-1), state


class DecisionTransformer(OfflineLearner[TransformerNetwork]):
    """The Decision Transformer (Chen and others, 2021), which learns the actions that led to a given return.

    A market has no end for a return-to-go to count down to. So the return is that of the next few decisions, and each
    decision asks for the same target. Earlier actions and rewards are no tokens: the account's inputs hold the effects.
    """

    metric_names = ("loss",)
    network_class = TransformerNetwork

    def prepare(self) -> None:
        super().prepare()
        returns, target_return = self.dataset.returns, self.config.offline.target_return
        default_target = returns.sort().values[int(_TARGET_QUANTILE * len(returns))]
        self.network.target.fill_(default_target if target_return is None else target_return)
        self.network.scale.copy_(returns.square().mean().sqrt().clamp(min=1e-9))

    def _round(self) -> Sequence[Tensor]:
        batch = self._sample()
        loss = -self.network(batch.observation, batch.returns).gather(2, batch.actions[..., None]).mean()
        self.optimizer.minimize(loss)
        return [loss.detach()]
