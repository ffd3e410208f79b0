"""The Decision Transformer (Chen and others, 2021), which learns the actions that led to a given return.

A market has no end for a return-to-go to count down to. So the return is that of the next few decisions, and every
decision asks for the same target. Earlier actions and rewards are not tokens: the account's inputs hold their effects.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from leadline.agents.algorithms.learner import OfflineLearner
from leadline.agents.components.base import Component, Context
from leadline.agents.config import AgentConfig
from leadline.agents.env.vector import VectorEnv
from leadline.agents.networks.policy import Network, State
from leadline.nn.windows import SlidingAttention

_NUM_BLOCKS, _NUM_HEADS = 2, 4
_TARGET_QUANTILE = 0.95  # of the dataset's returns, which is the default target


class _Block(nn.Module):
    def __init__(self, width: int, history: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), SlidingAttention(width, _NUM_HEADS, history)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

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
        self.blocks = nn.ModuleList(_Block(width, context.history) for _ in range(_NUM_BLOCKS))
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
    metric_names = ("loss",)
    make_network = staticmethod(TransformerNetwork)

    def __init__(self, env: VectorEnv, config: AgentConfig, divergence: float = 0.0) -> None:
        super().__init__(env, config, n_step=config.offline.horizon)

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
