"""The agents' training loop: replay the round, validate, keep the best weights, and keep a checkpoint."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leadline.agents.arena import Arena
from leadline.agents.learner import Learner
from leadline.agents.playing import Playthrough
from leadline.report.numbers import money
from leadline.runtime.capture import capture
from leadline.runtime.console import progress
from leadline.runtime.device import random_state, set_random_state
from leadline.runtime.errors import LeadlineError
from leadline.runtime.optimizer import BAD_STEPS, MOST_BAD_STEPS
from leadline.runtime.ring import Row
from leadline.runtime.run_folder import RunFolder, restore, save_tensors
from leadline.runtime.signal_log import SignalLog
from leadline.sim.terms import net_pnl

_CHECKPOINT_SECONDS = 30
_ROUNDS_BETWEEN_LOOKS = {"cpu": 1, "cuda": 20}
_MOST_STRETCHES, _LEAST_STRETCHES = 256, 8
_STRETCH_DECISIONS = 200, 1000  # the shortest that is wanted, and the longest


@dataclass
class History:
    rounds: int = 0
    skipped: int = 0
    best_round: int = 0
    best_score: float | None = None
    best_net_pnl: float = 0.0
    log_bytes: int = 0


class Validation:
    """Stretches of the validation part, side by side, each with a new account."""

    def __init__(self, arena: Arena, learner: Learner, device: torch.device) -> None:
        course, every = arena.course(arena.split.validation, device), arena.setup.decide_every
        count = int(np.clip(len(course) // (_STRETCH_DECISIONS[0] * every), _LEAST_STRETCHES, _MOST_STRETCHES))
        edges = np.linspace(0, len(course), count + 1).astype(np.int64).tolist()
        spans = [own[: _STRETCH_DECISIONS[1] * every] for own in map(range, edges[:-1], edges[1:])]
        self._terms, self._contract = arena.terms.repeat(count), arena.setup.contract
        self._play = Playthrough(learner.policy, course, self._terms, spans, arena.unit)

    def __call__(self) -> tuple[float, float]:
        """The net P&L; and that less twice its standard error, so that a lucky bet does not beat staying flat."""
        nets = net_pnl(self._terms, self._play.run(), self._contract)
        return float(nets.sum()), float(nets.sum() - 2 * nets.std(ddof=1) * np.sqrt(len(nets)))


class Trainer:
    def __init__(self, arena: Arena, learner: Learner, folder: RunFolder | None) -> None:
        self._learner, self._folder, self._config = learner, folder, arena.config.agent
        self._device = learner.rounds.device
        self._validation = Validation(arena, learner, self._device)
        self._best_weights, self._history = learner.optimizer.weights.clone(), History()
        self._rows: list[Row] = []  # not yet in the log
        self._log: SignalLog | None = None
        self._saved_at = time.monotonic()

    def resume(self, folder: RunFolder, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
        restore(folder.checkpoint, self._tensors(), tensors)
        self._history = History(**facts["history"])
        self._learner.ring.drained = self._history.rounds
        if facts["device"] == self._device.type:
            set_random_state(tensors["random"], self._device)

    def run(self) -> History:
        """Train, and leave the policy with the weights that did best on validation."""
        learner = self._learner
        if not self._history.rounds:
            learner.prepare()
        try:
            self._loop(capture(learner, learner.state().values()))
        finally:
            if self._log:
                self._log.close()
        learner.optimizer.weights.copy_(self._best_weights)
        return self._history

    def _loop(self, play_round: Callable[[], None]) -> None:
        history, last, each = self._history, self._learner.last_round, self._learner.updates_a_round
        every, queued = -(-last // self._config.validations), history.rounds
        with progress("Training", last * each, queued * each) as show:
            while queued < last:
                due = min((queued // every + 1) * every, last)
                for _ in range(min(due - queued, _ROUNDS_BETWEEN_LOOKS[self._device.type])):
                    play_round()
                    queued += 1
                saving = time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS or queued == every
                self._look(wait=saving or queued == due)
                if queued == due:
                    self._validate()
                if saving or queued == last:
                    self._save()
                best = "" if history.best_score is None else f"kept validation P&L {money(history.best_net_pnl)}"
                show(history.rounds * each, best)

    def _look(self, *, wait: bool) -> None:
        learner = self._learner
        if seen := learner.ring.drain(wait=wait):
            rows, (self._history.skipped, longest_streak) = seen
            self._rows += [row | {"step": row["step"] * learner.updates_a_round} for row in rows]
            self._history.rounds = learner.ring.drained
            if longest_streak >= MOST_BAD_STEPS:
                raise LeadlineError(
                    f"Training stopped at update {self._history.rounds * learner.updates_a_round:,}: {BAD_STEPS}. "
                    "Lower agent.learning_rate, and start again with --force."
                )

    def _validate(self) -> None:
        history, (net, score) = self._history, self._validation()
        self._rows[-1] |= {"validation_net_pnl": net}
        if history.best_score is None or score >= history.best_score:
            history.best_round, history.best_score, history.best_net_pnl = history.rounds, score, net
            self._best_weights.copy_(self._learner.optimizer.weights)

    def _tensors(self) -> dict[str, Tensor]:
        return self._learner.state() | {"best_weights": self._best_weights}

    def _save(self) -> None:
        folder, history, self._saved_at = self._folder, self._history, time.monotonic()
        rows, self._rows = self._rows, []
        if folder:
            folder.take_over()
            self._log = self._log or SignalLog(folder, history.log_bytes, rows[0]["step"], (), self._config.tensorboard)
            self._log.append(rows)
            history.log_bytes = self._log.size
            facts = {"history": asdict(history), "device": self._device.type}
            save_tensors(folder.checkpoint, {**self._tensors(), "random": random_state(self._device)}, facts)
