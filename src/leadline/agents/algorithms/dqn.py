"""The branching dueling DQN: distributional double Q-learning from prioritised n-step replay."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from leadline.agents.algorithms.learner import Learner
from leadline.agents.components import base
from leadline.agents.components.base import Component, Context, Lesson, gather_actions
from leadline.agents.components.extra_losses import ImplicitQuantiles
from leadline.agents.config import AgentConfig
from leadline.agents.env.vector import VectorEnv
from leadline.agents.experience.replay import NStepBuffer, ReplayBuffer
from leadline.agents.networks.policy import Linear, Network, Noise, NoisyLinear, State, Trunk, sample_categorical
from leadline.agents.networks.value_heads import C51Head, CategoricalHead, ValueHead
from leadline.training.capture import SideBranch

_LEARNING_STARTS = 8  # steps that fill the replay buffer before the first update
_EXPLORATION_FRACTION = 0.3  # of the run, over which epsilon falls from 1
_SCHEDULE_STEPS = 1000  # in a run


class QNetwork(Network):
    """Has a dueling head for each branch. `returns` says how its outputs represent a return."""

    def __init__(self, context: Context, components: Mapping[str, Component]) -> None:
        super().__init__(context, components)
        config, branches = context.config.dqn, context.branches
        self._components = list(components.values())
        self.trunk = Trunk(context, self._components)
        default_head = C51Head(config) if config.head == "c51" else ValueHead()
        self.returns = next((head for head in self._components if isinstance(head, ValueHead)), default_head)
        # Q = V + A - mean(A) for every branch, as one matrix.
        blocks = [torch.cat([torch.ones(n, 1), torch.eye(n) - 1 / n], 1) for n in branches]
        padded = [functional.pad(block, (0, 0, 0, max(branches) - len(block))) for block in blocks]
        self.dueling = nn.Buffer(torch.block_diag(*padded), persistent=False)  # type: ignore[no-untyped-call]
        sizes = context.width, self.dueling.shape[1] * self.returns.num_atoms
        is_steered = context.has_controller("noise")
        is_noisy = is_steered or config.explore == "noisy"
        self.head = NoisyLinear(*sizes, learns_sigma=not is_steered) if is_noisy else Linear(*sizes)

    def forward(self, obs: Tensor, noise: Noise = "none") -> tuple[Tensor, Tensor]:
        """Returns the outputs, as [batch, branches, choices, atoms], and the trunk's features."""
        features = self.trunk(obs)
        streams = self.head(features, noise) if isinstance(self.head, NoisyLinear) else self.head(features)
        outputs = torch.bmm(self.dueling.expand(len(obs), -1, -1), streams.unflatten(1, (-1, self.returns.num_atoms)))
        return self.returns.mask_atoms(outputs.unflatten(1, self.log_action_mask.shape)), features

    def greedy_actions(self, obs: Tensor, state: State = ()) -> tuple[Tensor, State]:
        outputs, features = self(obs)
        return self.argmax(self.returns.expected_value(outputs), features, obs, exploring=False), state

    def argmax(self, scores: Tensor, features: Tensor, obs: Tensor, *, exploring: bool) -> Tensor:
        """Returns each branch's best valid choice, once the components have adjusted the scores."""
        for component in self._components:
            scores = component.adjust_scores(scores, features, obs, exploring=exploring)
        return (scores + self.log_action_mask).argmax(-1)


class DQN(Learner[QNetwork]):
    """A round steps every env once. On a GPU, that runs on side streams while the updates are made."""

    metric_names = "loss", "q_value", "reward"
    schedule_names = "tau", "epsilon", "scripted_share", "importance", "progress"
    max_grad_norm = 10.0
    network_class = QNetwork

    def __init__(self, env: VectorEnv, config: AgentConfig) -> None:
        super().__init__(env, config, config.dqn.updates_per_step)
        config, device, branches = self.config, self.device, len(env.branches)
        self._target_network, self._target_weights = self._make_target_network()
        self._target_copies = dict(zip(self.network.parts.values(), self._target_network.parts.values(), strict=True))
        self.n_step_buffer = NStepBuffer(self.env.observation, branches, config.dqn.n_step, config.agent.discount)
        self.replay = ReplayBuffer(self.env.observation, branches, config.capacity(self.num_envs), config.dqn.priority)
        self._algorithm_state |= {f"replay.{name}": tensor for name, tensor in self.replay.state().items()}
        self._algorithm_state |= {"window": self.n_step_buffer.rows, "growing": self.n_step_buffer.accumulating}

        self._batch_size = config.batch_size(device.type)
        self._num_choices = torch.tensor(env.branches, device=device)
        # An env follows its script while its rank is under `scripted_share`.
        self._env_ranks = torch.arange(self.num_envs, device=device)[:, None] / self.num_envs
        self._schedules = self._make_schedules().to(device)
        rows = torch.arange(1, _SCHEDULE_STEPS + 1, device=device)
        self._schedule_starts = -(-rows * self.num_rounds // _SCHEDULE_STEPS)  # the round at which each row begins
        self._act_stream, self._env_stream = SideBranch(device), SideBranch(device)
        self._side_stream, self._target_stream = SideBranch(device), SideBranch(device)

        self._view = base.LearnerView(
            self.telemetry, self.network, self.optimizer, self.components, self.unwrapped_env, self.n_step_buffer,
            self.replay, self.rounds, self._extra_state,
        )  # fmt: skip
        for component in self.components.values():
            component.attach(self._view)

    def _make_schedules(self) -> Tensor:
        """Returns a table with a column for each of `schedule_names`, and rows from the run's start to its end."""
        config = self.config.dqn
        progress = torch.arange(_SCHEDULE_STEPS + 1) / _SCHEDULE_STEPS
        tau = config.final_tau + (config.tau - config.final_tau) * (1 + torch.cos(math.pi * progress)) / 2
        epsilon = scripted_share = torch.zeros_like(progress)
        if config.explore != "noisy":
            epsilon = (1 - progress / _EXPLORATION_FRACTION).clamp(min=config.epsilon)
        if config.warm_start > 0 and self.env.scripted_actions() is not None:
            scripted_share = (1 - progress / config.warm_start).clamp(min=0)
        beta = config.importance + (1 - config.importance) * progress
        return torch.stack([tau, epsilon, scripted_share, beta, progress], 1)

    def prepare(self) -> None:
        self.telemetry.span(self.schedule_names).copy_(self._schedules[0])
        for step in range(1 - self.config.dqn.n_step, _LEARNING_STARTS):
            rows, _ = self._step_envs(self._select_actions())
            if step >= 0:
                self.replay.add(rows)

    def _round(self) -> Sequence[Tensor]:
        row = torch.searchsorted(self._schedule_starts, self.rounds[None], right=True)
        torch.index_select(self._schedules, 0, row, out=self.telemetry.span(self.schedule_names)[None])
        with torch.no_grad():
            for component in self.components.values():
                component.on_round_start(self._view)
        with self._act_stream.fork():
            actions = self._select_actions()
            with self._env_stream.fork():
                new_rows, reward = self._step_envs(actions)
        for _ in range(self.updates_per_round - 1):
            self._update()
        return *self._update(new_rows), reward

    @torch.no_grad()
    def _select_actions(self) -> Tensor:
        network, obs, epsilon = self.network, self.env.observation, self.telemetry["epsilon"]
        outputs, features = network(obs, "per_row")
        scores = network.returns.expected_value(outputs)
        if self.config.dqn.explore == "thompson":
            # A return's spread is mostly the market's noise, which never fades. So the samples anneal to the mean.
            scores = scores.lerp(self._sample_returns(outputs, features), epsilon)
        actions = network.argmax(scores, features, obs, exploring=True)
        scripted, scripted_share = self.env.scripted_actions(), self.telemetry["scripted_share"]
        if self.config.dqn.explore == "epsilon":
            if actions.is_cuda and scripted is not None:
                from leadline.agents.networks.kernels import epsilon_greedy

                return epsilon_greedy(actions, self._num_choices, epsilon, scripted, self._env_ranks, scripted_share)
            random_actions = network.random_actions(self.num_envs)
            actions = torch.where(torch.rand(actions.shape, device=self.device) < epsilon, random_actions, actions)
        if scripted is not None:
            actions = torch.where((self._env_ranks < scripted_share) & (scripted >= 0), scripted, actions)
        return actions

    def _sample_returns(self, outputs: Tensor, features: Tensor) -> Tensor:
        """Draws a return for each choice from C51, and with `iqn` takes the mean of that and a draw from it."""
        head, iqn = self.network.returns, self.components.get("iqn")
        assert isinstance(head, CategoricalHead)
        draws = head.support[:, None].expand_as(outputs).gather(-1, sample_categorical(outputs)[..., None])[..., 0]
        return (draws + iqn.sample(features)) / 2 if isinstance(iqn, ImplicitQuantiles) else draws

    def _step_envs(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the n-step rows that the step completes, and its mean reward."""
        obs = self.env.observation.clone()
        transition = self.env.step(actions)
        return self.n_step_buffer.add(obs, actions, transition), transition.reward.mean()

    def _sample_lesson(self) -> Lesson:
        """Computes a batch's TD errors. The online network selects the next actions, and the target evaluates them."""
        network, value_head = self.network, self.network.returns
        with torch.no_grad():
            batch, importance_weights = self.replay.sample(self._batch_size, self.telemetry["importance"])
            for component in self._transforms:
                batch = component.transform(batch)
            with self._side_stream.fork():
                next_actions, _ = network.greedy_actions(batch.later)
            with self._target_stream.fork():
                next_outputs, next_features = self._target_network(batch.later)
        outputs, features = network(batch.observation, "per_batch")
        taken_outputs = gather_actions(outputs, batch.actions)
        self._side_stream.join()
        self._target_stream.join()
        with torch.no_grad():
            td_target = value_head.td_target(gather_actions(next_outputs, next_actions), batch.returns, batch.discounts)
        td_errors = value_head.td_errors(taken_outputs, td_target)
        return Lesson(
            batch, features, importance_weights, outputs, taken_outputs, td_target, td_errors, next_features,
            next_actions, value_head.expected_value, self._target_copies,
        )  # fmt: skip

    def _update(self, new_rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the loss and the mean Q-value. The round's last update also stores the rows of the round's step."""
        lesson = self._sample_lesson()
        loss = lesson.losses["Q"] = (lesson.td_errors * lesson.importance_weights[:, None]).mean()
        for name, extra_loss in self._losses.items():
            lesson.losses[name] = extra_loss.loss(lesson)
            loss = loss + lesson.losses[name]
        self._act_stream.join()  # it reads the weights
        with self._side_stream.fork(), torch.no_grad():
            self.replay.update_priorities(lesson.batch.indices, lesson.td_errors.mean(1))
            q_value = lesson.expected_value(lesson.taken_outputs[:, :, None]).mean()
            for component in self.components.values():
                component.on_update(lesson)
            if new_rows is not None:
                self._env_stream.join()
                self.replay.add(new_rows)
        self.optimizer.minimize(loss)
        self._target_weights.lerp_(self.optimizer.weights, self.telemetry["tau"])
        self._side_stream.join()
        return loss.detach(), q_value

    @torch.no_grad()
    def health(self) -> dict[str, Tensor]:
        lesson, value_head, branches = self._sample_lesson(), self.network.returns, self.env.branches
        target_q = value_head.expected_value(self._target_network(lesson.batch.observation)[0])
        q_scale = lesson.batch.returns.square().mean().sqrt().maximum(lesson.taken_values.abs().mean()).clamp(min=1e-9)
        gradients = value_head.td_error_gradients(lesson.taken_outputs, lesson.td_target)
        branch_norms = gradients.square().sum((0, 2)).sqrt().clamp(min=1e-12)
        action_probs = functional.one_hot(lesson.batch.actions, max(branches)).float().mean(0)
        metrics = super().health() | value_head.support_health(lesson.td_target)
        metrics |= {
            "q_level": lesson.taken_values.mean(),
            "q_scale": q_scale,
            "target_drift": (lesson.values - target_q).abs().mean() / q_scale,
            "action_entropy": (-action_probs.xlogy(action_probs).sum(1)).sum() / math.log(math.prod(branches)),
            "gradient_balance": branch_norms.max() / branch_norms.min(),
        }
        for component in self.components.values():
            metrics |= component.health(lesson)
        return metrics
