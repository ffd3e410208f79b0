"""A decision transformer (Chen and others, 2021): which actions led to a given return?

A market has no end for a return-to-go to count down to. So the return is that of the next few decisions, and the same
target is asked for at each. Earlier actions and rewards are not tokens: the account's inputs hold what came
of them.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from leadline.agents.algorithms.offline import Offline
from leadline.agents.components.base import Component, Context
from leadline.agents.config import AgentConfig
from leadline.agents.env.vector import VectorEnv
from leadline.agents.networks.policy import Network, State
from leadline.nn.windows import SlidingAttention

_BLOCKS, _HEADS = 2, 4
_TARGET_RANK = 0.95


class _Block(nn.Module):
    def __init__(self, width: int, history: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), SlidingAttention(width, _HEADS, history)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, age: Tensor) -> Tensor:
        x = x + self.attention(self.norm(x), age, x.new_zeros(len(x), *self.attention.state_shape))[0]
        result: Tensor = x + self.mlp(x)
        return result


class DecisionTransformer(Network):
    target: Tensor
    scale: Tensor

    def __init__(self, context: Context, parts: Mapping[str, Component]) -> None:
        super().__init__(context, parts)
        width, self._shape = context.width, (context.history, context.inputs)
        self.embed, self.embed_return = nn.Linear(context.inputs, width), nn.Linear(1, width, bias=False)
        self.blocks = nn.ModuleList(_Block(width, context.history) for _ in range(_BLOCKS))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, self.absent.numel()))
        self.register_buffer("target", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, stacked: Tensor, returns: Tensor) -> Tensor:
        """The log-probabilities of the newest step's action."""
        window = stacked.reshape(-1, *self._shape)
        age = (window.any(-1).cumsum(1) - 1).clamp(min=0)
        x = self.embed(window) + self.embed_return((returns / self.scale).clamp(-5, 5)[:, None, None])
        for block in self.blocks:
            x = block(x, age)
        return self.log_probabilities(self.head(x[:, -1]))

    def best(self, observation: Tensor, state: State = ()) -> tuple[Tensor, State]:
        return self(observation, self.target[None]).argmax(-1), state


class Transformer(Offline[DecisionTransformer]):
    signals = ("loss",)
    make_network = staticmethod(DecisionTransformer)

    def __init__(self, env: VectorEnv, config: AgentConfig, divergence: float = 0.0) -> None:
        super().__init__(env, config, config.offline.horizon)

    def prepare(self) -> None:
        super().prepare()
        returns, wanted = self.data.returns, self.config.offline.target_return
        usual = returns.sort().values[int(_TARGET_RANK * len(returns))]
        self.network.target.fill_(usual if wanted is None else wanted)
        self.network.scale.copy_(returns.square().mean().sqrt().clamp(min=1e-9))

    def _round(self) -> Sequence[Tensor]:
        batch = self._draw()
        loss = -self.network(batch.observation, batch.returns).gather(2, batch.actions[..., None]).mean()
        self.optimizer.minimize(loss)
        return [loss.detach()]
