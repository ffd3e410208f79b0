"""Stacking each lane's last observations: by the environment in training, and by the policy afterwards."""

import torch
from torch import Tensor
from torch.nn import functional

from leadline.agents.components.base import Context
from leadline.agents.env.vector import Transition, VectorEnv, Wrapper
from leadline.agents.networks.policy import Network, Policy, State


class Stacked(Wrapper):
    """Observations from before the episode are zeros."""

    def __init__(self, env: VectorEnv, history: int) -> None:
        self._inputs = env.observation.shape[1]
        super().__init__(env, functional.pad(env.observation, ((history - 1) * self._inputs, 0)))

    def step(self, actions: Tensor) -> Transition:
        step, earlier = self.env.step(actions), self.observation[:, self._inputs :]
        last = torch.cat([earlier, step.observation], 1)
        kept = earlier * (1 - step.terminal - step.truncated)[:, None]
        torch.cat([kept, self.env.observation], 1, out=self.observation)
        return step._replace(observation=last)


class Stacking(Policy):
    """Takes the task's own observations, one at a time."""

    def __init__(self, network: Network, context: Context) -> None:
        super().__init__()
        self.network, self._inputs, self._history = network, context.inputs, context.history

    def initial_state(self, lanes: int) -> State:
        earlier = self.network.absent.new_zeros(lanes, (self._history - 1) * self._inputs)
        return earlier, *self.network.initial_state(lanes)

    def best(self, observation: Tensor, state: State) -> tuple[Tensor, State]:
        stacked = torch.cat([state[0], functional.pad(observation, (0, self._inputs - observation.shape[1]))], 1)
        actions, memory = self.network.best(stacked, state[1:])
        return actions, (stacked[:, self._inputs :], *memory)


def policy_of(network: Network, context: Context, task_inputs: int) -> Policy:
    return network if context.history * context.inputs == task_inputs else Stacking(network, context)
