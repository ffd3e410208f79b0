"""Hindsight (Andrychowicz and others, 2017): a step is also learned as if its goal had been what came of it.

An input `goal_x` is the wanted value of the input `x`, and a step that ends at all its goals earns 1.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from leadline.agents.components.base import Context, ReplayTransform
from leadline.agents.env.vector import Transition, VectorEnv, Wrapper
from leadline.agents.replay import Batch
from leadline.runtime.errors import LeadlineError

if TYPE_CHECKING:
    from leadline.agents.algorithms.dqn import Dqn

_GOALS = {"inventory": ("position", (-1.0, 0.0, 1.0)), "return": ("open_profit", (0.25, 0.5))}
_IS_SET = "has_goal"
_TOLERANCE = 0.125
_RELABELLED, _STEPS_AHEAD = 0.6, 6
_LANES_A_GOAL = 4


class Goals(Wrapper):
    """One lane in four gets a goal for each episode. The others trade plainly, as the trained agent does."""

    def __init__(self, env: VectorEnv, name: str, choices: Sequence[float]) -> None:
        lanes, self._column = len(env.observation), env.names.index(name)
        super().__init__(env, torch.cat([env.observation, env.observation.new_zeros(lanes, 2)], 1))
        self._choices, (self._goal, self._is_set) = env.observation.new_tensor(choices), self.observation[:, -2:].T
        self._is_set[::_LANES_A_GOAL] = 1
        self._goal.copy_(self._drawn())

    def _drawn(self) -> Tensor:
        goals: Tensor = (
            self._choices[torch.randint_like(self._goal, len(self._choices), dtype=torch.int64)] * self._is_set
        )
        return goals

    def step(self, actions: Tensor) -> Transition:
        step = self.env.step(actions)
        last = torch.cat([step.observation, self.observation[:, -2:]], 1)
        reward = step.reward + self._is_set * ((last[:, self._column] - self._goal).abs() <= _TOLERANCE)
        self.observation[:, :-2] = self.env.observation
        self._goal.copy_(torch.where(step.terminal + step.truncated > 0, self._drawn(), self._goal))
        return step._replace(reward=reward, observation=last)


class Hindsight(ReplayTransform):
    rank = -2  # it works on rewards before they are scaled
    needs: ClassVar = {"dqn.n_step": (1, "a goal's reward can be worked out anew only for a single step")}
    wanted: Tensor
    achieved: Tensor

    @classmethod
    def added_names(cls, context: Context) -> Sequence[str]:
        if any(name.startswith("goal_") for name in context.names):
            return ()
        if not context.trades:
            raise LeadlineError("her needs a goal, and this task has none.")
        return f"goal_{_GOALS[context.config.components.goal][0]}", _IS_SET

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        goals = [name.removeprefix("goal_") for name in context.names if name.startswith("goal_")]
        for buffer, prefix in ("wanted", "goal_"), ("achieved", ""):
            columns = [context.names.index(prefix + name) for name in goals]
            self.register_buffer(buffer, torch.tensor(columns), persistent=False)

    def wrap(self, env: VectorEnv) -> VectorEnv:
        return Goals(env, *_GOALS[self.context.config.components.goal]) if _IS_SET in self.context.names else env

    def attach(self, learner: "Dqn") -> None:
        super().attach(learner)
        self._replay = learner.replay

    def transform(self, batch: Batch) -> Batch:
        """The new goal is what the lane reached within a few steps. Any goal is sound, so episodes need not match."""
        context, later = self.context, self.context.newest(batch.later)
        future = self._replay.at(self._replay.ahead(batch.places, torch.randint_like(batch.places, _STEPS_AHEAD)))
        is_set = context.column(later, _IS_SET) if _IS_SET in context.names else 1
        relabelled = torch.rand_like(batch.returns) < _RELABELLED * is_set
        old, reached = later[:, self.wanted], later[:, self.achieved]
        new = torch.where(relabelled[:, None], context.newest(future.later)[:, self.achieved], old)
        was, now = ((torch.stack([old, new]) - reached).abs() <= _TOLERANCE).all(-1).float()

        windows = torch.stack([batch.observation, batch.later]).unflatten(-1, (context.history, -1))
        windows.index_copy_(-1, self.wanted, new[:, None] * windows.any(-1, keepdim=True))
        first, last = windows.flatten(-2)
        return batch._replace(observation=first, later=last, returns=batch.returns + (now - was))
