"""The branching distributional DQN: double Q-learning from prioritised n-step replay."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from leadline.agents.algorithms.learner import Learner
from leadline.agents.components.base import ExtraLoss, Lesson, ReplayTransform
from leadline.agents.config import AgentConfig
from leadline.agents.env.vector import VectorEnv
from leadline.agents.health import of_lesson
from leadline.agents.networks.policy import draw
from leadline.agents.networks.q_network import QNetwork, chosen
from leadline.agents.networks.value_heads import Atoms
from leadline.agents.replay import NStep, Replay
from leadline.training.capture import SideBranch

_FIRST_STEPS = 8  # that fill the replay before the first update
_EXPLORING_SHARE = 0.3  # of the run, over which epsilon falls from 1


class Dqn(Learner[QNetwork]):
    signals = "loss", "q_value", "reward"
    knobs = "tau", "epsilon", "scripted_share", "importance", "progress"
    clip_norm = 10.0
    make_network = staticmethod(QNetwork)

    def __init__(self, env: VectorEnv, config: AgentConfig, divergence: float = 0.0) -> None:
        super().__init__(env, config, divergence, config.dqn.updates_per_step)
        config, observation, branches = self.config, self.env.observation, len(env.branches)
        lanes, device = len(observation), observation.device
        self._target, self._target_weights = self._trailing_copy()
        self._twins = dict(zip(self.network.parts.values(), self._target.parts.values(), strict=True))
        self._losses = {name: own for name, own in self.parts.items() if isinstance(own, ExtraLoss)}
        self._transforms = [own for own in self.parts.values() if isinstance(own, ReplayTransform)]
        self.window = NStep(observation, branches, config.dqn.n_step, config.agent.discount)
        self.replay = Replay(observation, branches, config.capacity, config.dqn.priority)
        self._ranks, self._batch = torch.arange(lanes, device=device)[:, None] / lanes, config.batch(device.type)
        self._schedules, self._counts = self._tabulate().to(device), torch.tensor(self.env.branches, device=device)
        self._thousandths = -(-torch.arange(1, 1001, device=device) * self.last_round // 1000)  # each one's first round
        self._choosing, self._stepping, self._aside, self._judging = (SideBranch(device) for _ in range(4))
        for part in self.parts.values():
            part.attach(self)

    def _tabulate(self) -> Tensor:
        """The knobs, for each thousandth of the run."""
        own, done = self.config.dqn, torch.arange(1001) / 1000
        tau = own.final_tau + (own.tau - own.final_tau) * (1 + torch.cos(math.pi * done)) / 2
        epsilon = (1 - done / _EXPLORING_SHARE).clamp(min=own.epsilon) * (own.explore != "noisy")
        warm = own.warm_start > 0 and self.env.scripted_actions() is not None
        scripted = (1 - done / own.warm_start).clamp(min=0) if warm else torch.zeros_like(done)
        return torch.stack([tau, epsilon, scripted, own.importance + (1 - own.importance) * done, done], 1)

    def prepare(self) -> None:
        self.telemetry.span(self.knobs).copy_(self._schedules[0])
        for step in range(self.config.dqn.n_step - 1 + _FIRST_STEPS):
            rows, _ = self._step(self._choose())
            if step >= self.config.dqn.n_step - 1:
                self.replay.add(rows)

    @torch.no_grad()
    def health(self) -> dict[str, Tensor]:
        lesson = self._lesson()
        of_parts = {name: own for part in self.parts.values() for name, own in part.health(lesson).items()}
        trailing = self.network.returns.mean(self._target(lesson.batch.observation)[0])
        return super().health() | of_lesson(lesson, trailing, self.context) | of_parts

    def _own_state(self) -> dict[str, Tensor]:
        replay = {f"replay.{name}": tensor for name, tensor in self.replay.state().items()}
        return replay | {"target": self._target_weights, "window": self.window.rows, "growing": self.window.growing}

    def _round(self) -> Sequence[Tensor]:
        thousandth = torch.searchsorted(self._thousandths, self.rounds[None], right=True)
        torch.index_select(self._schedules, 0, thousandth, out=self.telemetry.span(self.knobs)[None])
        with torch.no_grad():
            for part in self.parts.values():
                part.steer()
        with self._choosing.fork():
            actions = self._choose()
            with self._stepping.fork():
                rows, reward = self._step(actions)
        for _ in range(self.updates_a_round - 1):
            self._update()
        return *self._update(rows), reward

    @torch.no_grad()
    def _choose(self) -> Tensor:
        network, observation, epsilon = self.network, self.env.observation, self.telemetry["epsilon"]
        outputs, features = network(observation, "each")
        scores = network.returns.mean(outputs)
        if self.config.dqn.explore == "thompson":
            assert isinstance(network.returns, Atoms)
            # A return's spread is mostly the market's noise, which never fades. So the draws close in on the mean.
            support = network.returns.support[:, None].expand_as(outputs)
            scores = scores.lerp(support.gather(-1, draw(outputs)[..., None])[..., 0], epsilon)
        actions = network.pick(scores, features, observation, exploring=True)
        scripted, share = self.env.scripted_actions(), self.telemetry["scripted_share"]
        if self.config.dqn.explore == "epsilon":
            if actions.is_cuda and scripted is not None:
                from leadline.agents import kernels

                return kernels.explored(actions, self._counts, epsilon, scripted, self._ranks, share)
            anything = draw(network.absent.expand(len(actions), -1, -1))
            actions = torch.where(torch.rand(actions.shape, device=actions.device) < epsilon, anything, actions)
        if scripted is not None:
            actions = torch.where((self._ranks < share) & (scripted >= 0), scripted, actions)
        return actions

    def _step(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        observation = self.env.observation.clone()
        step = self.env.step(actions)
        return self.window.add(observation, actions, step), step.reward.mean()

    def _lesson(self) -> Lesson:
        """The online network picks the later actions, and the target network judges them."""
        network, returns = self.network, self.network.returns
        with torch.no_grad():
            batch, weights = self.replay.sample(self._batch, self.telemetry["importance"])
            for own in self._transforms:
                batch = own.transform(batch)
            with self._aside.fork():
                later_actions, _ = network.best(batch.later)
            with self._judging.fork():
                later, later_features = self._target(batch.later)
        outputs, features = network(batch.observation, "shared")
        taken = chosen(outputs, batch.actions)
        self._aside.join()
        self._judging.join()
        with torch.no_grad():
            goal = returns.goal(chosen(later, later_actions), batch.returns, batch.discounts)
        errors = returns.errors(taken, goal)
        return Lesson(
            batch, weights, features, outputs, taken, goal, errors, later_features, later_actions, returns, self._twins
        )

    def _update(self, stepped: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The round's last one also stores the rows that the step has made meanwhile."""
        lesson = self._lesson()
        loss = lesson.losses["Q"] = (lesson.errors * lesson.weights[:, None]).mean()
        for name, own in self._losses.items():
            lesson.losses[name] = own.loss(lesson)
            loss = loss + lesson.losses[name]
        self._choosing.join()  # it reads the weights
        with self._aside.fork(), torch.no_grad():
            self.replay.update(lesson.batch.places, lesson.errors.mean(1))
            q_value = lesson.returns.mean(lesson.chosen[:, :, None]).mean()
            for part in self.parts.values():
                part.watch(lesson)
            if stepped is not None:
                self._stepping.join()
                self.replay.add(stepped)
        self.optimizer.minimize(loss)
        self._target_weights.lerp_(self.optimizer.weights, self.telemetry["tau"])
        self._aside.join()
        return loss.detach(), q_value
