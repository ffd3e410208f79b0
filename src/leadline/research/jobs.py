"""One fold of one seed of one setting: the unit of work, and all that a worker runs."""

import gc
import hashlib
import json
import warnings
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from leadline.data.market import Ints, Market
from leadline.forecast.warm_start import WarmStart
from leadline.research.experiment import Experiment
from leadline.research.walk_forward.folds import Fold
from leadline.runs.settings import READ_PREFIXES
from leadline.runtime.console import silenced
from leadline.runtime.errors import LeadlineError, LeadlineWarning, TrainingError
from leadline.runtime.kernels.usage import KernelUsage
from leadline.trading.backtest import BacktestRequest, prepare_backtest, run_prepared
from leadline.trading.builtin_strategies import choose_strategy
from leadline.trading.config import BacktestConfig
from leadline.trading.contract import Reals

_KEPT = "net_pnl", "fees", "fills", "round_trips", "costs", "equity", "sample"
_OUT_OF_MEMORY = "out of memory", "can't allocate memory", "ALLOC_FAILED"  # PyTorch has no one kind of error for it


@dataclass(frozen=True)
class FoldJob:
    subject: Experiment  # with its seed
    fold: Fold
    in_full: bool  # with baselines and fills, which a trial does without
    warm_start: WarmStart | None = field(default=None, repr=False)  # from the fold before, in a warm walk

    @property
    def key(self) -> str:
        own = {
            name: value
            for name, value in self.subject.settings.items()
            if not name.startswith((*READ_PREFIXES, "tune."))
        }
        return hashlib.sha256(json.dumps([own, asdict(self.fold)], sort_keys=True).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class FoldResult:
    ts: Ints  # of the return samples
    changes: Reals  # in money
    facts: dict[str, Any]
    fills: pa.Table | None
    warm_start: WarmStart | None


@dataclass(frozen=True)
class FoldFailure:
    reason: str
    is_mistake: bool = False  # in the input, rather than training that went wrong


FoldOutcome = FoldResult | FoldFailure
KILLED = FoldFailure("Its worker was killed twice, most likely for lack of memory.")


def attempt(market: Market, job: FoldJob, device: str) -> FoldOutcome:
    try:
        return _run(job.fold.view(market), job, device)
    except LeadlineError as error:
        return FoldFailure(str(error), is_mistake=not isinstance(error, TrainingError))
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY)):
            raise
        return FoldFailure(f"It ran out of memory ({str(error).partition('. ')[0] or type(error).__name__}).")
    finally:
        if device == "cuda":
            gc.collect()  # a captured graph and its learner hold each other, and with them the GPU's memory


def _run(view: Market, job: FoldJob, device: str) -> FoldResult:
    subject, models, facts, warm_start = job.subject, [], dict[str, Any](), None
    usage = KernelUsage()
    with ExitStack() as stack:
        stack.enter_context(silenced())
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always", LeadlineWarning)
        if subject.kind != "script":
            from leadline.research.learning import learn, one_thread

            stack.enter_context(one_thread())
            model, facts, warm_start = learn(view, subject, job.fold, device, job.warm_start)
            models.append(model)
        config = subject.part(BacktestConfig)
        request = BacktestRequest(config, choose_strategy(config, models), models, events=job.fold.traded)
        prepared = prepare_backtest(view, request)
        played, metrics = run_prepared(prepared, request)
        facts |= {name: value for name, value in metrics.items() if name in _KEPT}
        if job.in_full:
            facts["baselines"] = prepared.account.baselines(played)
    facts["notices"] = [str(own.message) for own in caught if own.category is LeadlineWarning] + metrics["notices"]
    facts["kernels"] = usage.receipts()
    fills = played.fills_table() if job.in_full else None
    return FoldResult(played.curve.ts, np.diff(played.curve.profit, prepend=0), facts, fills, warm_start)
