"""Frame stacking by the trained policy."""

import torch
from torch import Tensor
from torch.nn import functional

from leadline.agents.components.base import Context
from leadline.agents.networks.policy import Network, Policy, State


class FrameStackPolicy(Policy):
    """Gives a network the inputs that wrappers gave it in training: earlier observations, and zeros for goals."""

    def __init__(self, network: Network, context: Context) -> None:
        super().__init__()
        self.network = network
        self._inputs, self._history = context.inputs, context.history

    def initial_state(self, num_envs: int) -> State:
        earlier = self.network.log_action_mask.new_zeros(num_envs, (self._history - 1) * self._inputs)
        return earlier, *self.network.initial_state(num_envs)

    def best(self, obs: Tensor, state: State) -> tuple[Tensor, State]:
        stacked_obs = torch.cat([state[0], functional.pad(obs, (0, self._inputs - obs.shape[1]))], 1)
        actions, network_state = self.network.best(stacked_obs, state[1:])
        return actions, (stacked_obs[:, self._inputs :], *network_state)


def policy_of(network: Network, context: Context, env_inputs: int) -> Policy:
    """Returns a policy that takes the unwrapped environment's observations, which have `env_inputs` inputs."""
    return network if context.history * context.inputs == env_inputs else FrameStackPolicy(network, context)
