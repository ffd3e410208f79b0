"""What the offline learners share: a set of trajectories that is gathered once."""

import torch
from torch import Tensor

from leadline.agents.algorithms.learner import Learner, Own
from leadline.agents.config import AgentConfig
from leadline.agents.env.vector import VectorEnv
from leadline.agents.networks.policy import draw
from leadline.agents.replay import Batch, NStep, Replay
from leadline.runtime.errors import LeadlineError


class Offline(Learner[Own]):
    acts = False

    def __init__(self, env: VectorEnv, config: AgentConfig, steps: int) -> None:
        """A return sums the rewards of `steps` decisions."""
        super().__init__(env, config)
        observation, branches = self.env.observation, len(env.branches)
        self._window = NStep(observation, branches, steps, config.agent.discount)
        self.data = Replay(observation, branches, self.config.capacity, 0)
        self._batch = config.batch(observation.device.type)

    @property
    def decisions(self) -> int:
        return self.data.capacity

    def prepare(self) -> None:
        """A log is followed as it is. Scripts get some random choices, or most would never be seen."""
        env, config, lanes = self.env, self.config.offline, len(self.env.observation)
        for step in range(1 - len(self._window.rows), self.data.capacity // lanes):
            if (wanted := env.scripted_actions()) is None:
                raise LeadlineError("An offline learner needs a task with scripted or logged actions.")
            anything = draw(self.network.absent.expand(lanes, -1, -1))
            noisy = torch.rand_like(anything, dtype=torch.float32) < (0 if config.logs else config.noise)
            observation, actions = env.observation.clone(), torch.where(noisy | (wanted < 0), anything, wanted)
            rows = self._window.add(observation, actions, env.step(actions))
            if step >= 0:
                self.data.add(rows)

    def _draw(self) -> Batch:
        return self.data.at(torch.randint(self.data.capacity, (self._batch,), device=self.rounds.device))

    def _own_state(self) -> dict[str, Tensor]:
        return {"data": self.data.rows}
