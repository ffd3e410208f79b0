"""Proximal policy optimisation over branched actions, with an MLP or an LSTM. The rollout stays on the device."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from leadline.agents.algorithms.learner import Learner
from leadline.agents.components.base import Component, Context
from leadline.agents.config import AgentConfig
from leadline.agents.env.vector import VectorEnv
from leadline.agents.networks.policy import Network, State, draw
from leadline.agents.networks.trunk import Linear, Trunk
from leadline.nn.recurrent import Recurrent
from leadline.runtime.errors import LeadlineError


class ActorCritic(Network):
    def __init__(self, context: Context, parts: Mapping[str, Component]) -> None:
        super().__init__(context, parts)
        config, width = context.config, context.width
        self.trunk = Trunk(context, parts.values())
        self.memory = Recurrent(nn.LSTMCell, width, width) if config.ppo.policy == "lstm" else None
        self.head = Linear(width, self.absent.numel() + 1)
        # About the size of a return, so that the critic's error does not drown the actor's.
        self.value_scale = (1 - config.agent.discount**2) ** -0.5
        self.head.weight.data[:-1] *= 0.01
        nn.init.zeros_(self.head.bias)

    def initial_state(self, lanes: int) -> State:
        return tuple(
            self.absent.new_zeros(lanes, *shape) for shape in (self.memory.state_shapes if self.memory else ())
        )

    def forward(self, observations: Tensor, reset: Tensor | None, state: State) -> tuple[Tensor, Tensor, State]:
        """From [lanes, steps, inputs]: log-probabilities as [lanes, steps, branches, choices], and values."""
        features = self.trunk(observations)
        if self.memory:
            reset = torch.zeros_like(features[..., 0], dtype=torch.bool) if reset is None else reset
            remembered, state = self.memory.in_steps(features, reset, state)
            features = features + remembered
        outputs = self.head(features)
        return self.log_probabilities(outputs[..., :-1]), outputs[..., -1] * self.value_scale, state

    def best(self, observation: Tensor, state: State) -> tuple[Tensor, State]:
        probabilities, _, state = self(observation[:, None], None, state)
        return probabilities[:, 0].argmax(-1), state


class Rollout(NamedTuple):
    """Each is [lanes, steps, ...]."""

    observations: Tensor
    resets: Tensor
    actions: Tensor
    log_probabilities: Tensor
    advantages: Tensor
    returns: Tensor


def advantages(
    rewards: Tensor, values: Tensor, later: Tensor, terminal: Tensor, ended: Tensor, discount: float, trace: float
) -> Tensor:
    """Generalised advantage estimation. `later` is the value of where each step ended, before any restart."""
    errors, keeps = rewards + discount * (1 - terminal) * later - values, discount * trace * (1 - ended)
    sums = [errors[:, -1]]
    for step in reversed(range(rewards.shape[1] - 1)):
        sums.append(torch.addcmul(errors[:, step], keeps[:, step], sums[-1]))
    return torch.stack(sums[::-1], 1)


class Ppo(Learner[ActorCritic]):
    signals = "loss", "value_loss", "entropy", "clipped_share", "reward"
    make_network = staticmethod(ActorCritic)

    def __init__(self, env: VectorEnv, config: AgentConfig, divergence: float = 0.0) -> None:
        lanes, own = len(env.observation), config.ppo
        if lanes % own.minibatches:
            raise LeadlineError(f"agent.lanes, {lanes:,}, must be a multiple of ppo.minibatches, {own.minibatches:,}.")
        super().__init__(env, config, divergence, own.epochs * own.minibatches)
        self._config, self._discount, self._carried = own, config.agent.discount, self.network.initial_state(lanes)
        self._ended = torch.zeros_like(env.observation[:, 0], dtype=torch.bool)

    @property
    def decisions(self) -> int:
        return super().decisions * self._config.rollout

    def health(self) -> dict[str, Tensor]:
        return super().health() | {"action_entropy": self.telemetry["entropy"] / math.log(math.prod(self.env.branches))}

    def _own_state(self) -> dict[str, Tensor]:
        return {"ended": self._ended} | {f"memory.{index}": own for index, own in enumerate(self._carried)}

    def _round(self) -> Sequence[Tensor]:
        first = tuple(own.clone() for own in self._carried)
        rollout, rewards = self._roll_out()
        for _ in range(self._config.epochs):
            shuffled = torch.rand(len(rewards), device=rewards.device).argsort(stable=True)
            for lanes in shuffled.chunk(self._config.minibatches):
                measured = self._update(Rollout(*(own[lanes] for own in rollout)), tuple(own[lanes] for own in first))
        *losses, ratio = measured
        return *losses, ((ratio - 1).abs() > self._config.clip).float().mean(), rewards.mean()

    @torch.no_grad()
    def _roll_out(self) -> tuple[Rollout, Tensor]:
        """The loop holds only what the next step waits for. The rest is done for all steps at once."""
        rows, state, reset = [], self._carried, self._ended
        for _ in range(self._config.rollout):
            observation = self.env.observation.clone()
            probabilities, value, state = self.network(observation[:, None], reset[:, None], state)
            step = self.env.step(actions := draw(probabilities[:, 0]))
            terminal, reset = step.terminal.clone(), torch.logical_or(step.terminal, step.truncated)
            outcome = step.reward, terminal, reset, step.observation.clone()
            rows.append((observation, actions, probabilities[:, 0], value[:, 0], *outcome, *state))
        observations, actions, probabilities, values, rewards, terminal, ended, *after = (
            torch.stack(own, 1) for own in zip(*rows, strict=True)
        )
        resets = torch.cat([self._ended[:, None], ended[:, :-1]], 1)
        # A minibatch at a time, which is known to fit.
        pieces = zip(*(own.flatten(0, 1).chunk(self._config.minibatches) for own in after), strict=True)
        later = torch.cat([self.network(seen[:, None], None, tuple(held))[1] for seen, *held in pieces]).view_as(values)
        taken = probabilities.gather(-1, actions[..., None]).sum((2, 3))
        for old, new in zip((*self._carried, self._ended), (*state, reset), strict=True):
            old.copy_(new)
        gains = advantages(rewards, values, later, terminal, ended.float(), self._discount, self._config.trace)
        scaled = (gains - gains.mean()) / (gains.std() + 1e-8)
        return Rollout(observations, resets, actions, taken, scaled, gains + values), rewards

    def _update(self, batch: Rollout, state: State) -> tuple[Tensor, ...]:
        own = self._config
        probabilities, values, _ = self.network(batch.observations, batch.resets, state)
        ratio = (probabilities.gather(-1, batch.actions[..., None]).sum((2, 3)) - batch.log_probabilities).exp()
        gain = torch.minimum(ratio * batch.advantages, ratio.clamp(1 - own.clip, 1 + own.clip) * batch.advantages)
        value_loss = ((values - batch.returns) / self.network.value_scale).square().mean()
        entropy = -(probabilities.exp() * probabilities).sum((2, 3)).mean()
        loss = own.value_weight * value_loss - gain.mean() - own.entropy * entropy
        self.optimizer.minimize(loss)
        return loss.detach(), value_loss.detach(), entropy.detach(), ratio.detach()
