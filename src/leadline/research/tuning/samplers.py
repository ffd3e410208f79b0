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
from optuna import Study, Trial
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from leadline.runs.schemas import Choice, Range, SearchSpace
from leadline.trading.contract import Float64Array

Distributions = dict[str, BaseDistribution]

_INERTIA, _ACCELERATION = 0.7298, 1.49618  # Clerc and Kennedy's constriction coefficients
_CMA_SIGMA = 0.25  # the first step size, as a share of each range


def suggest_all(trial: Trial, space: SearchSpace) -> None:
    """Draws each value that the trial does not have yet."""
    for name, domain in space.items():
        if isinstance(domain, list):
            trial.suggest_categorical(name, domain)
        elif isinstance(domain["low"], int):
            trial.suggest_int(name, domain["low"], int(domain["high"]), log=domain["log"])
        else:
            trial.suggest_float(name, **domain)


class Tpe(TPESampler):
    """Samples one trial, away from those that are still running.

    Each draw has its own seed, so a trial that was killed with half of its values drawn gets the same other half.
    """

    def __init__(self, seed: int, number: int) -> None:
        super().__init__(constant_liar=True)
        self._entropy = seed, number

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: Distributions) -> dict[str, Any]:
        return self._seeded("").sample_relative(study, trial, search_space)

    def sample_independent(self, study: Study, trial: FrozenTrial, name: str, distribution: BaseDistribution) -> Any:
        return self._seeded(name).sample_independent(study, trial, name, distribution)

    def _seeded(self, name: str) -> TPESampler:
        seed = np.random.SeedSequence([*self._entropy, *name.encode()]).generate_state(1)[0]
        return TPESampler(seed=int(seed), constant_liar=True)


class PopulationSampler(BaseSampler):
    """Samples the unit cube a generation at a time. Trial n is member n % size, and trial 0 is at `start`."""

    def __init__(self, space: SearchSpace, start: Mapping[str, Choice], size: int, seed: int) -> None:
        self._space, self._size, self._rng = space, size, np.random.default_rng(seed)
        self._start = np.array([_to_unit(domain, start[name]) for name, domain in space.items()])
        self._generation, self._points = 0, self._first_generation()
        self._points[0] = self._start

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> Distributions:
        return {name: _distribution(domain) for name, domain in self._space.items()}

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: Distributions) -> dict[str, Any]:
        generation, index = divmod(trial.number, self._size)
        while self._generation < generation:
            last = study.get_trials(deepcopy=False)[self._generation * self._size :][: self._size]
            sign = -1 if study.direction.name == "MAXIMIZE" else 1
            losses = [sign * (past.value or 0) if past.state == TrialState.COMPLETE else math.inf for past in last]
            self._generation, self._points = self._generation + 1, self._next_generation(np.array(losses))
        point = zip(self._space, self._points[index], strict=True)
        return {name: _from_unit(self._space[name], coordinate) for name, coordinate in point}

    def sample_independent(self, study: Study, trial: FrozenTrial, name: str, distribution: BaseDistribution) -> Any:
        raise ValueError(f"{name} is not in the sampler's space")

    @abstractmethod
    def _first_generation(self) -> Float64Array:
        """Returns the first points, as [size, settings]."""

    @abstractmethod
    def _next_generation(self, losses: Float64Array) -> Float64Array:
        """Returns the next points, given the last ones' losses. That of a pruned or failed trial is infinite."""


class Swarm(PopulationSampler):
    """Accelerates each particle towards its best point and the swarm's. One that reaches a bound stops there."""

    def _first_generation(self) -> Float64Array:
        points: Float64Array = self._rng.random((self._size, len(self._space)))
        self._velocities = (self._rng.random(points.shape) - points) / 2
        self._bests, self._best_losses = points, np.full(self._size, math.inf)
        return points

    def _next_generation(self, losses: Float64Array) -> Float64Array:
        self._bests = np.where((losses <= self._best_losses)[:, None], self._points, self._bests)
        self._best_losses = np.minimum(losses, self._best_losses)
        swarm_best = self._bests[self._best_losses.argmin()]
        cognitive, social = _ACCELERATION * self._rng.random((2, *self._points.shape))
        acceleration = cognitive * (self._bests - self._points) + social * (swarm_best - self._points)
        moved = self._points + _INERTIA * self._velocities + acceleration
        points: Float64Array = moved.clip(0, 1)
        self._velocities = (points - self._points) * (points == moved)
        return points


class CmaEs(PopulationSampler):
    def _first_generation(self) -> Float64Array:
        bounds, seed = np.tile([0.0, 1.0], (len(self._space), 1)), int(self._rng.integers(2**31))
        self._optimizer = cmaes.CMA(self._start.copy(), _CMA_SIGMA, bounds, seed=seed, population_size=self._size)
        return self._ask()

    def _next_generation(self, losses: Float64Array) -> Float64Array:
        ranks = losses.argsort(kind="stable").argsort()
        self._optimizer.tell(list(zip(self._points, ranks.tolist(), strict=True)))
        return self._ask()

    def _ask(self) -> Float64Array:
        return np.array([self._optimizer.ask() for _ in range(self._size)])


def _distribution(domain: Range | list[Choice]) -> BaseDistribution:
    if isinstance(domain, list):
        return CategoricalDistribution(domain)
    if isinstance(domain["low"], int):
        return IntDistribution(domain["low"], int(domain["high"]), domain["log"])
    return FloatDistribution(**domain)


def _bounds(domain: Range) -> tuple[float, float]:
    """Returns the range's ends on the scale that is searched. Each integer gets an interval of width 1."""
    margin = 0.5 if isinstance(domain["low"], int) else 0.0
    low, high = domain["low"] - margin, domain["high"] + margin
    return (math.log(low), math.log(high)) if domain["log"] else (low, high)


def _to_unit(domain: Range | list[Choice], value: Any) -> float:
    if isinstance(domain, list):
        return (domain.index(value) + 0.5) / len(domain)
    low, high = _bounds(domain)
    return float(((math.log(value) if domain["log"] else value) - low) / (high - low))


def _from_unit(domain: Range | list[Choice], coordinate: float) -> Choice:
    if isinstance(domain, list):
        return domain[min(int(coordinate * len(domain)), len(domain) - 1)]
    low, high = _bounds(domain)
    value = low + float(coordinate) * (high - low)
    value = math.exp(value) if domain["log"] else value
    return min(max(round(value) if isinstance(domain["low"], int) else value, domain["low"]), domain["high"])
