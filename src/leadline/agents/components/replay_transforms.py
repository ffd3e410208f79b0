"""The built-in replay transforms: `curiosity` and `her`."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from leadline.agents.components.base import Context, ExtraLoss, LearnerView, ReplayTransform, Samples
from leadline.agents.env.vector import Transition, VectorEnv, Wrapper
from leadline.agents.experience.replay import Batch
from leadline.runtime.messages import LeadlineError
from leadline.training.telemetry import Gauge

_MAX_SURPRISE = 10  # times the batch's mean
# By `components.goal`: the input that a goal is set for, and the values that it may ask for.
_GOALS = {"inventory": ("position", (-1.0, 0.0, 1.0)), "return": ("open_profit", (0.25, 0.5))}
HAS_GOAL = "has_goal"
_GOAL_TOLERANCE = 0.125
_RELABEL_PROBABILITY, _FUTURE_STEPS = 0.6, 6
_ENVS_PER_GOAL = 4


class Curiosity(ReplayTransform, ExtraLoss):
    """`curiosity` adds an intrinsic reward: the error of a forward model, which predicts the next observation.

    The reward is computed each time that a transition is sampled, so it fades as the model learns the transition.
    """

    on_policy, biased_until = True, 0.7

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        inputs, width = context.inputs + context.action_mask().numel(), context.width
        self.model = nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, context.inputs))
        self.choices = nn.Buffer(torch.arange(max(context.branches)), persistent=False)
        self.gauges = [Gauge("surprise", "curiosity")]

    def prediction_errors(self, batch: Batch) -> Tensor:
        one_hot_actions = (batch.actions[..., None] == self.choices).flatten(1)
        predicted: Tensor = self.model(torch.cat([self.context.latest_obs(batch.observation), one_hot_actions], 1))
        return (predicted - self.context.latest_obs(batch.later)).square().mean(1)

    def transform(self, batch: Batch) -> Batch:
        errors = self.prediction_errors(batch)
        annealing = (1 - self.telemetry["progress"] / self.biased_until).clamp(min=0)
        weight = self.context.config.components.curiosity * annealing
        surprise = (errors / (errors.mean() + 1e-12)).clamp_(max=_MAX_SURPRISE)
        return batch._replace(returns=torch.addcmul(batch.returns, surprise, weight))

    def loss(self, lesson: Samples) -> Tensor:
        return self.prediction_errors(lesson.batch).mean()

    def on_update(self, lesson: Samples) -> None:
        self.telemetry["surprise"].copy_(lesson.losses["curiosity"])


class GoalEnv(Wrapper):
    """Gives one env in four a goal for each episode. The others trade without one, as the trained agent does."""

    def __init__(self, env: VectorEnv, input_name: str, goal_values: Sequence[float]) -> None:
        goal_inputs = env.observation.new_zeros(len(env.observation), 2)
        super().__init__(env, torch.cat([env.observation, goal_inputs], 1), state_key="goals")
        self._column = env.names.index(input_name)
        self._goal_values = env.observation.new_tensor(goal_values)
        self._goal, self._has_goal = self.observation[:, -2:].T
        self._has_goal[::_ENVS_PER_GOAL] = 1
        self._goal.copy_(self._sample_goals())

    def _sample_goals(self) -> Tensor:
        indices = torch.randint_like(self._goal, len(self._goal_values), dtype=torch.int64)
        return torch.mul(self._goal_values[indices], self._has_goal)

    def step(self, actions: Tensor) -> Transition:
        transition = self.env.step(actions)
        next_obs = torch.cat([transition.next_obs, self.observation[:, -2:]], 1)
        reached = (next_obs[:, self._column] - self._goal).abs() <= _GOAL_TOLERANCE
        reward = transition.reward + self._has_goal * reached
        self.observation[:, :-2] = self.env.observation
        done = transition.terminated + transition.truncated > 0
        self._goal.copy_(torch.where(done, self._sample_goals(), self._goal))
        return transition._replace(reward=reward, next_obs=next_obs)


class HindsightReplay(ReplayTransform):
    """`her` relabels a transition's goal with what its env achieved soon afterwards (Andrychowicz and others, 2017).

    An input `goal_x` is the desired value of the input `x`, and a step that ends at all its goals earns 1.
    """

    run_order = -2  # it works on rewards before they are scaled
    required_settings: ClassVar = {"dqn.n_step": (1, "a goal's reward can be recomputed only for a single step")}

    @classmethod
    def extra_input_names(cls, context: Context) -> Sequence[str]:
        if any(name.startswith("goal_") for name in context.names):
            return ()
        if not context.is_trading:
            raise LeadlineError("her needs a goal, and this task has none.")
        return f"goal_{_GOALS[context.config.components.goal][0]}", HAS_GOAL

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        goals = [name.removeprefix("goal_") for name in context.names if name.startswith("goal_")]
        desired, achieved = ([context.names.index(prefix + name) for name in goals] for prefix in ("goal_", ""))
        self.desired_columns = nn.Buffer(torch.tensor(desired), persistent=False)
        self.achieved_columns = nn.Buffer(torch.tensor(achieved), persistent=False)

    def wrap_env(self, env: VectorEnv) -> VectorEnv:
        return GoalEnv(env, *_GOALS[self.context.config.components.goal]) if HAS_GOAL in self.context.names else env

    def attach(self, learner: LearnerView) -> None:
        self._replay = learner.replay

    def transform(self, batch: Batch) -> Batch:
        context, replay = self.context, self._replay
        next_obs = context.latest_obs(batch.later)
        # Any goal is valid, so the future step need not be of the same episode.
        future = replay.gather(replay.future_indices(batch.indices, torch.randint_like(batch.indices, _FUTURE_STEPS)))
        has_goal = context.latest_input(next_obs, HAS_GOAL) if HAS_GOAL in context.names else 1
        relabel = torch.rand_like(batch.returns) < _RELABEL_PROBABILITY * has_goal
        old_goal, achieved = next_obs[:, self.desired_columns], next_obs[:, self.achieved_columns]
        new_goal = torch.where(relabel[:, None], context.latest_obs(future.later)[:, self.achieved_columns], old_goal)
        distances = (torch.stack([old_goal, new_goal]) - achieved).abs()
        old_reward, new_reward = (distances <= _GOAL_TOLERANCE).all(-1).float()

        windows = torch.stack([batch.observation, batch.later]).unflatten(-1, (context.history, -1))
        # Steps from before the episode are all zeros, and stay so.
        windows.index_copy_(-1, self.desired_columns, new_goal[:, None] * windows.any(-1, keepdim=True))
        observation, later = windows.flatten(-2)
        return batch._replace(observation=observation, later=later, returns=batch.returns + (new_reward - old_reward))
