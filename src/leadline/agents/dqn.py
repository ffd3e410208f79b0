"""The branching distributional DQN: double Q-learning from prioritised n-step replay."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from leadline.agents.components import Sizes, choose
from leadline.agents.config import AgentConfig
from leadline.agents.learner import Learner
from leadline.agents.policy import draw
from leadline.agents.q_network import QNetwork
from leadline.agents.replay import NStep, Replay
from leadline.agents.vector import VectorEnv
from leadline.runtime.capture import SideBranch

_CLIP_NORM = 10.0
_FIRST_STEPS = 8  # that fill the replay before the first update
_EXPLORING_SHARE = 0.3  # of the run, over which epsilon falls from 1


class Dqn(Learner):
    def __init__(self, env: VectorEnv, config: AgentConfig) -> None:
        (lanes, inputs), device, own = env.observation.shape, env.observation.device, config.dqn
        sizes = Sizes(inputs, config.agent.width, env.branches)
        chosen = choose(config.agent.components, sizes)
        self._network = QNetwork(chosen.encoder, sizes, own).to(device)
        self._target = copy.deepcopy(self._network).requires_grad_(False)
        self._config, self._batch = own, config.batch(device.type)
        self._losses, self._transforms = chosen.losses, [transform.to(device) for transform in chosen.transforms]
        signals = "loss", "q_value", "tau", "epsilon", "scripted_share"
        super().__init__(env, self._network, chosen.losses, config.agent, own.updates_per_step, signals, _CLIP_NORM)
        self._target_weights = self.optimizer.weights.clone()
        self._share(self._network, self._target)
        self._window = NStep(env.observation, len(env.branches), own.n_step, config.agent.discount)
        self.replay = Replay(env.observation, len(env.branches), own.capacity, own.priority)
        self._ranks = torch.arange(lanes, device=device)[:, None] / lanes
        self._schedules = self._tabulate().to(device)
        self._choosing, self._stepping = SideBranch(device), SideBranch(device)

    def _share(self, online: nn.Module, target: nn.Module) -> None:
        for source, parameter in zip(online.parameters(), target.parameters(), strict=True):
            parameter.data = self.optimizer.part(self._target_weights, source)

    def _tabulate(self) -> Tensor:
        """For each thousandth of the run: tau, epsilon, the share of scripted lanes, and the importance exponent."""
        own, done = self._config, torch.arange(1001) / 1000
        tau = own.final_tau + (own.tau - own.final_tau) * (1 + torch.cos(math.pi * done)) / 2
        epsilon = (1 - done / _EXPLORING_SHARE).clamp(min=own.epsilon) * (own.explore != "noisy")
        warm = own.warm_start > 0 and self.env.scripted_actions() is not None
        scripted = (1 - done / own.warm_start).clamp(min=0) if warm else torch.zeros_like(done)
        return torch.stack([tau, epsilon, scripted, own.importance + (1 - own.importance) * done], 1)

    def prepare(self) -> None:
        for step in range(self._config.n_step - 1 + _FIRST_STEPS):
            rows, _ = self._step(self._choose(*self._schedules[0, 1:3]))
            if step >= self._config.n_step - 1:
                self.replay.add(rows)

    def _own_state(self) -> dict[str, Tensor]:
        replay = {f"replay.{name}": tensor for name, tensor in self.replay.state().items()}
        return replay | {"target": self._target_weights, "window": self._window.rows, "growing": self._window.growing}

    def _round(self) -> tuple[Tensor, Sequence[Tensor]]:
        thousandth = (self.rounds[None] * 1000 // self.last_round).clamp_(max=1000)
        tau, epsilon, scripted, importance = self._schedules.index_select(0, thousandth)[0]
        with self._choosing.fork():
            actions = self._choose(epsilon, scripted)
            with self._stepping.fork():
                rows, reward = self._step(actions)
        for _ in range(self.updates_a_round):
            loss, chosen = self._update(tau, importance)
        self._stepping.join()
        self.replay.add(rows)
        return reward, (loss, self._network.values(chosen).mean(), tau, epsilon, scripted)

    @torch.no_grad()
    def _choose(self, epsilon: Tensor, scripted_share: Tensor) -> Tensor:
        network, observation = self._network, self.env.observation
        if self._config.explore == "thompson":
            # A return's spread is mostly the market's noise, which never fades. So the draws close in on the mean.
            outputs = network(observation)[0]
            actions = (network.values(outputs).lerp(network.support[draw(outputs)], epsilon) + network.absent).argmax(
                -1
            )
        else:
            actions, _ = network.best(observation, noise="each")
        if self._config.explore == "epsilon":
            anything = draw(network.absent.expand(len(actions), -1, -1))
            actions = torch.where(torch.rand(actions.shape, device=actions.device) < epsilon, anything, actions)
        if (scripted := self.env.scripted_actions()) is not None:
            actions = torch.where((self._ranks < scripted_share) & (scripted >= 0), scripted, actions)
        return actions

    def _step(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        observation = self.env.observation.clone()
        step = self.env.step(actions)
        return self._window.add(observation, actions, step), step.reward

    def _update(self, tau: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
        network = self._network
        with torch.no_grad():
            batch, places, weights = self.replay.sample(self._batch, importance)
            for transform in self._transforms:
                batch = transform(batch)
            # The online network picks the later actions, and the target network judges them.
            later = network.chosen(self._target(batch.later)[0], network.best(batch.later)[0])
            goal = network.goal(later, batch.returns, batch.discounts)
        outputs, features = network(batch.observation, "shared")
        chosen = network.chosen(outputs, batch.actions)
        losses = network.losses(chosen, goal)
        loss = (losses * weights).mean()
        for extra in self._losses:
            loss = loss + extra(batch, features, network.values(outputs))
        self._choosing.join()  # it reads the weights
        self.optimizer.minimize(loss)
        self.replay.update(places, losses.detach())
        self._target_weights.lerp_(self.optimizer.weights, tau)
        return loss.detach(), chosen.detach()
