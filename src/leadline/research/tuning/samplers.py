"""The samplers. Each depends only on the seed and on the trials before, so a resumed study goes on as it would have.

Optuna's own CMA-ES sampler keeps its state as a pickle in the database. This one drives the same library, and
replays the trials instead.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import cmaes
import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from leadline.trading.contract import Reals

# Clerc and Kennedy's constriction
_INERTIA, _PULL = 0.7298, 1.49618
_FIRST_STEP = 0.25  # CMA-ES's, as a share of each range


class Tpe(TPESampler):
    """For one trial. It steers clear of those that are still running.

    Each draw starts from a seed of its own, so a trial that was killed with half of its values gets the same others.
    """

    def __init__(self, seed: int, number: int) -> None:
        super().__init__(constant_liar=True)
        self._entropy = seed, number

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return self._seeded("").sample_relative(study, trial, search_space)

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._seeded(param_name).sample_independent(study, trial, param_name, param_distribution)

    def _seeded(self, name: str) -> TPESampler:
        seed = np.random.SeedSequence([*self._entropy, *name.encode()]).generate_state(1)[0]
        return TPESampler(seed=int(seed), constant_liar=True)


class Population(BaseSampler):
    """Points in the unit cube, a generation at a time. Trial n is member n % size, and the first is at `start`."""

    def __init__(self, space: Mapping[str, BaseDistribution], start: Mapping[str, Any], size: int, seed: int) -> None:
        self._space, self._size, self._random = dict(space), size, np.random.default_rng(seed)
        self._start = np.array([_share(own, start[name]) for name, own in space.items()])
        self._generation, self._points = 0, self._first()
        self._points[0] = self._start

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._space

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        generation, member = divmod(trial.number, self._size)
        while self._generation < generation:
            trials = study.get_trials(deepcopy=False)[self._generation * self._size :][: self._size]
            sign = -1 if study.direction.name == "MAXIMIZE" else 1
            losses = [sign * (own.value or 0) if own.state == TrialState.COMPLETE else math.inf for own in trials]
            self._generation, self._points = self._generation + 1, self._next(np.array(losses))
        return {
            name: _value(own, at) for (name, own), at in zip(self._space.items(), self._points[member], strict=True)
        }

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise ValueError(f"{param_name} is not in the sampler's space")

    @abstractmethod
    def _first(self) -> Reals:
        """[size, settings]"""

    @abstractmethod
    def _next(self, losses: Reals) -> Reals:
        """Lower is better, and a trial that was pruned or failed is infinitely bad."""


class Swarm(Population):
    """Each particle is drawn to its own best point and to the swarm's. One that meets a wall stops there."""

    def _first(self) -> Reals:
        points, aims = self._random.random((2, self._size, len(self._space)))
        self._velocities, self._bests, self._least = (aims - points) / 2, points, np.full(self._size, math.inf)
        first: Reals = points
        return first

    def _next(self, losses: Reals) -> Reals:
        self._bests = np.where((losses <= self._least)[:, None], self._points, self._bests)
        self._least = np.minimum(losses, self._least)
        own, shared = _PULL * self._random.random((2, *self._points.shape))
        pulls = own * (self._bests - self._points) + shared * (self._bests[self._least.argmin()] - self._points)
        moved = self._points + _INERTIA * self._velocities + pulls
        points: Reals = moved.clip(0, 1)
        self._velocities = (points - self._points) * (points == moved)
        return points


class CmaEs(Population):
    def _first(self) -> Reals:
        bounds, seed = np.tile([0.0, 1.0], (len(self._space), 1)), int(self._random.integers(2**31))
        self._strategy = cmaes.CMA(self._start.copy(), _FIRST_STEP, bounds, seed=seed, population_size=self._size)
        return self._asked()

    def _next(self, losses: Reals) -> Reals:
        ranks = losses.argsort(kind="stable").argsort()
        self._strategy.tell(list(zip(self._points, ranks.tolist(), strict=True)))
        return self._asked()

    def _asked(self) -> Reals:
        return np.array([self._strategy.ask() for _ in range(self._size)])


def _ends(distribution: Any) -> tuple[float, float]:
    """On the scale that is searched. Each whole number gets a stretch of its own."""
    margin = 0.5 * isinstance(distribution, IntDistribution)
    low, high = distribution.low - margin, distribution.high + margin
    return (math.log(low), math.log(high)) if distribution.log else (low, high)


def _share(distribution: Any, value: Any) -> float:
    if isinstance(distribution, CategoricalDistribution):
        return (distribution.choices.index(value) + 0.5) / len(distribution.choices)
    low, high = _ends(distribution)
    return float(((math.log(value) if distribution.log else value) - low) / (high - low))


def _value(distribution: Any, share: float) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[min(int(share * len(distribution.choices)), len(distribution.choices) - 1)]
    low, high = _ends(distribution)
    value = low + float(share) * (high - low)
    value = math.exp(value) if distribution.log else value
    return min(
        max(round(value) if isinstance(distribution, IntDistribution) else value, distribution.low), distribution.high
    )
