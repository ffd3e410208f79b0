"""Proximal policy optimisation over branched actions, with an MLP or an LSTM. The rollout stays on the device."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from leadline.agents.algorithms.learner import Learner
from leadline.agents.components.base import Component, Context, Lesson, Samples
from leadline.agents.config import AgentConfig
from leadline.agents.env.vector import VectorEnv
from leadline.agents.experience.replay import Batch
from leadline.agents.networks.policy import Linear, Network, State, Trunk, sample_categorical
from leadline.nn.layers import Recurrent
from leadline.runtime.messages import LeadlineError


class ActorCritic(Network):
    def __init__(self, context: Context, components: Mapping[str, Component]) -> None:
        super().__init__(context, components)
        config, width = context.config, context.width
        self._components = list(components.values())
        self.trunk = Trunk(context, self._components)
        self.memory = Recurrent(nn.LSTMCell, width, width) if config.ppo.policy == "lstm" else None
        self.head = Linear(width, self.log_action_mask.numel() + 1)  # the logits, and then the value
        # About the size of a return, so that the critic's error does not drown the actor's.
        self.value_scale = (1 - config.agent.discount**2) ** -0.5
        self.head.weight.data[:-1] *= 0.01
        nn.init.zeros_(self.head.bias)

    def initial_state(self, num_envs: int) -> State:
        shapes = self.memory.state_shapes if self.memory else ()
        return tuple(self.log_action_mask.new_zeros(num_envs, *shape) for shape in shapes)

    def forward(self, obs: Tensor, resets: Tensor | None, state: State) -> tuple[Tensor, Tensor, State]:
        """Maps [num_envs, steps, inputs] to log-probabilities, [num_envs, steps, branches, choices], and values."""
        return self.from_features(self.trunk(obs), obs, resets, state)

    def from_features(
        self, features: Tensor, obs: Tensor, resets: Tensor | None, state: State
    ) -> tuple[Tensor, Tensor, State]:
        if self.memory:
            resets = torch.zeros_like(features[..., 0], dtype=torch.bool) if resets is None else resets
            hidden, state = self.memory.step_by_step(features, resets, state)
            features = features + hidden
        outputs = self.head(features)
        logits = outputs[..., :-1].unflatten(-1, self.log_action_mask.shape)
        for component in self._components:
            logits = component.adjust_scores(logits, features, obs, exploring=False)
        return self.log_probs(logits.flatten(-2)), outputs[..., -1] * self.value_scale, state

    def greedy_actions(self, obs: Tensor, state: State) -> tuple[Tensor, State]:
        log_probs, _, state = self(obs[:, None], None, state)
        return log_probs[:, 0].argmax(-1), state


class Rollout(NamedTuple):
    """Each field is [num_envs, steps, ...]."""

    obs: Tensor
    resets: Tensor
    actions: Tensor
    log_prob: Tensor  # of the whole action
    advantages: Tensor
    returns: Tensor
    next_obs: Tensor
    rewards: Tensor
    moves: Tensor  # of the market, and their squares

    def as_batch(self) -> Batch:
        """Returns the steps as transitions of their own, for the components, which need no discounts or indices."""
        fields = self.obs, self.next_obs, self.actions, self.rewards, self.moves
        obs, next_obs, actions, rewards, moves = (tensor.flatten(0, 1) for tensor in fields)
        return Batch(obs, next_obs, actions, rewards, discounts=rewards[:0], moves=moves, indices=rewards[:0])


def gae(
    rewards: Tensor, values: Tensor, next_values: Tensor, terminal: Tensor, done: Tensor, gamma: float, lam: float
) -> Tensor:
    """Returns generalised advantage estimates. `next_values` are of where each step ended, before any auto-reset."""
    deltas = rewards + gamma * (1 - terminal) * next_values - values
    decays = gamma * lam * (1 - done)
    advantages = [deltas[:, -1]]
    for step in reversed(range(rewards.shape[1] - 1)):
        advantages.append(torch.addcmul(deltas[:, step], decays[:, step], advantages[-1]))
    return torch.stack(advantages[::-1], 1)


class PPO(Learner[ActorCritic]):
    """A round collects a rollout, and then makes `ppo.epochs` passes over it in minibatches of whole envs."""

    metric_names = "loss", "value_loss", "entropy", "clipped_share", "reward"
    schedule_names = ("progress",)
    network_class = ActorCritic

    def __init__(self, env: VectorEnv, config: AgentConfig) -> None:
        num_envs, minibatches = len(env.observation), config.ppo.minibatches
        if num_envs % minibatches:
            raise LeadlineError(f"agent.lanes, {num_envs:,}, must be a multiple of ppo.minibatches, {minibatches:,}.")
        super().__init__(env, config, config.ppo.epochs * minibatches)
        self.num_transitions *= config.ppo.rollout
        # These two carry over from one rollout to the next.
        self._lstm_state = self.network.initial_state(num_envs)
        self._done = torch.zeros(num_envs, dtype=torch.bool, device=self.device)
        self._algorithm_state["ended"] = self._done
        self._algorithm_state |= {f"memory.{index}": tensor for index, tensor in enumerate(self._lstm_state)}

    def _round(self) -> Sequence[Tensor]:
        config = self.config.ppo
        self.telemetry["progress"].copy_(self.rounds / self.num_rounds)
        initial_state = tuple(tensor.clone() for tensor in self._lstm_state)
        rollout, rewards = self._collect_rollout()
        for _ in range(config.epochs):
            permutation = torch.rand(self.num_envs, device=self.device).argsort(stable=True)
            for envs in permutation.chunk(config.minibatches):
                minibatch = Rollout(*(tensor[envs] for tensor in rollout))
                *losses, ratio = self._update(minibatch, tuple(tensor[envs] for tensor in initial_state))
        return *losses, ((ratio - 1).abs() > config.clip).float().mean(), rewards.mean()

    @torch.no_grad()
    def _collect_rollout(self) -> tuple[Rollout, Tensor]:
        """Returns the rollout and its rewards."""
        config, state, done = self.config.ppo, self._lstm_state, self._done
        steps = []
        for _ in range(config.rollout):  # only what the next step waits for; the rest is done for all steps at once
            obs = self.env.observation.clone()
            log_probs, value, state = self.network(obs[:, None], done[:, None], state)
            actions = sample_categorical(log_probs[:, 0])
            transition = self.env.step(actions)
            terminal = transition.terminated.clone()
            done = torch.logical_or(transition.terminated, transition.truncated)
            reward, move, next_obs = transition.reward, transition.move.clone(), transition.next_obs.clone()
            steps.append((obs, actions, log_probs[:, 0], value[:, 0], reward, move, terminal, done, next_obs, *state))
        columns = [torch.stack(column, 1) for column in zip(*steps, strict=True)]
        obs, actions, log_probs, values, rewards, moves, terminal, dones, *next_obs_and_state = columns
        resets = torch.cat([self._done[:, None], dones[:, :-1]], 1)
        # A minibatch at a time, which is known to fit in memory.
        chunks = zip(*(tensor.flatten(0, 1).chunk(config.minibatches) for tensor in next_obs_and_state), strict=True)
        next_values = torch.cat([self.network(chunk[0][:, None], None, chunk[1:])[1] for chunk in chunks])
        log_prob = log_probs.gather(-1, actions[..., None]).sum((2, 3))
        for old, new in zip((*self._lstm_state, self._done), (*state, done), strict=True):
            old.copy_(new)
        gamma, gae_lambda = self.config.agent.discount, config.trace
        moves = torch.stack([moves, moves.square()], -1)
        rollout = Rollout(obs, resets, actions, log_prob, values, values, next_obs_and_state[0], rewards, moves)
        batch = rollout.as_batch()
        for component in self._transforms:
            batch = component.transform(batch)
        shaped = batch.returns.view_as(rewards)
        advantages = gae(shaped, values, next_values.view_as(values), terminal, dones.float(), gamma, gae_lambda)
        normalized = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        return rollout._replace(advantages=normalized, returns=advantages + values), rewards

    def _update(self, batch: Rollout, state: State) -> tuple[Tensor, ...]:
        config = self.config.ppo
        features = self.network.trunk(batch.obs)
        log_probs, values, _ = self.network.from_features(features, batch.obs, batch.resets, state)
        ratio = (log_probs.gather(-1, batch.actions[..., None]).sum((2, 3)) - batch.log_prob).exp()
        unclipped = ratio * batch.advantages
        surrogate = torch.minimum(unclipped, ratio.clamp(1 - config.clip, 1 + config.clip) * batch.advantages)
        value_loss = ((values - batch.returns) / self.network.value_scale).square().mean()
        entropy = -(log_probs.exp() * log_probs).sum((2, 3)).mean()
        loss = config.value_weight * value_loss - surrogate.mean() - config.entropy * entropy
        samples = cast(Lesson, Samples(batch.as_batch(), features.flatten(0, 1)))
        for name, component in self._losses.items():
            samples.losses[name] = component.loss(samples)
            loss = loss + samples.losses[name]
        self.optimizer.minimize(loss)
        with torch.no_grad():
            for component in self._losses.values():
                component.on_update(samples)
        return loss.detach(), value_loss.detach(), entropy.detach(), ratio.detach()

    def health(self) -> dict[str, Tensor]:
        return super().health() | {"action_entropy": self.telemetry["entropy"] / math.log(math.prod(self.env.branches))}
