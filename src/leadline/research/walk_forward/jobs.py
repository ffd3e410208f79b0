"""A job trains on one fold and trades its test part, with one seed and one set of settings."""

import gc
import hashlib
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from typing import TypedDict

import numpy as np
import pyarrow as pa

from leadline.agents.config import AgentConfig
from leadline.data.market import Ints, Market
from leadline.forecast.config import ForecastConfig
from leadline.forecast.warm_start import WarmStart
from leadline.research.experiment import Experiment
from leadline.research.walk_forward.folds import Fold
from leadline.runs.folder import RunOutput
from leadline.runs.metrics import AucByHorizon, Baseline
from leadline.runs.settings import READ_PREFIXES
from leadline.runtime.console import silenced
from leadline.runtime.errors import LeadlineError, LeadlineWarning, TrainingError, warn_all
from leadline.runtime.kernels.receipts import KernelUsage, Receipt
from leadline.trading.backtest import BacktestRequest, prepare_backtest, run_prepared
from leadline.trading.builtin_strategies import choose_strategy
from leadline.trading.contract import Reals
from leadline.trading.trained_models import TrainedModel

_OUT_OF_MEMORY = "out of memory", "can't allocate memory", "ALLOC_FAILED"  # PyTorch has no one type of error for it


class _Extras(TypedDict, total=False):
    auc: AucByHorizon  # these two are a forecaster's
    logistic_auc: AucByHorizon
    baselines: dict[str, Baseline]  # of a detailed job


class JobMetrics(_Extras):
    net_pnl: float
    fees: float
    fills: int
    round_trips: int
    costs: dict[str, float | str | None]
    equity: float
    sample: str
    notices: list[str]
    kernels: list[Receipt]


@dataclass(frozen=True)
class FoldResult:
    ts: Ints  # of the return samples
    pnl: Reals  # of each sample, in money
    metrics: JobMetrics
    fills: pa.Table | None
    warm_start: WarmStart | None  # for the next fold


@dataclass(frozen=True)
class FoldFailure:
    reason: str
    is_input_error: bool = False  # rather than training that went wrong


@dataclass(frozen=True)
class FoldJob:
    experiment: Experiment  # with its seed
    fold: Fold
    detailed: bool  # whether to run the baselines and keep the fills, which a study does without
    warm_start: WarmStart | None = field(default=None, repr=False)

    @property
    def key(self) -> str:
        """Names the job's result in the cache, so the same job must keep the same key in every release."""
        ignored = *READ_PREFIXES, "tune."
        settings = {name: value for name, value in self.experiment.settings.items() if not name.startswith(ignored)}
        return hashlib.sha256(json.dumps([settings, asdict(self.fold)], sort_keys=True).encode()).hexdigest()[:24]

    def run(self, market: Market, device: str) -> FoldResult | FoldFailure:
        try:
            return _train_and_trade(self.fold.events_of(market), self, device)
        except LeadlineError as error:
            return FoldFailure(str(error), is_input_error=not isinstance(error, TrainingError))
        except (MemoryError, RuntimeError) as error:
            if not (isinstance(error, MemoryError) or any(text in str(error) for text in _OUT_OF_MEMORY)):
                raise
            return FoldFailure(f"It ran out of memory ({str(error).partition('. ')[0] or type(error).__name__}).")
        finally:
            if device == "cuda":
                gc.collect()  # a captured graph and its learner refer to each other, and hold the GPU's memory


def _train_and_trade(market: Market, job: FoldJob, device: str) -> FoldResult:
    kernels, learns = KernelUsage(), job.experiment.learns
    with silenced(), warnings.catch_warnings(record=True) as caught, _one_thread() if learns else nullcontext():
        warnings.simplefilter("always", LeadlineWarning)
        models, extras, warm_start = _train(market, job, device) if learns else ([], _Extras(), None)
        config = job.experiment.backtest_config()
        request = BacktestRequest(config, choose_strategy(config, models), models, events=job.fold.traded)
        prepared = prepare_backtest(market, request)
        result, traded = run_prepared(prepared, request)
        if job.detailed:
            extras["baselines"] = prepared.account.baselines(result)
    metrics: JobMetrics = {
        **extras,
        "net_pnl": traded["net_pnl"],
        "fees": traded["fees"],
        "fills": traded["fills"],
        "round_trips": traded["round_trips"],
        "costs": traded["costs"],
        "equity": traded["equity"],
        "sample": traded["sample"],
        "notices": [str(item.message) for item in caught if item.category is LeadlineWarning] + traded["notices"],
        "kernels": kernels.receipts(),
    }
    fills = result.fills_table() if job.detailed else None
    return FoldResult(result.curve.ts, np.diff(result.curve.profit, prepend=0), metrics, fills, warm_start)


@contextmanager
def _one_thread() -> Iterator[None]:
    """Limits PyTorch and BLAS to one thread. The order of a sum depends on their number, and a result must not."""
    import threadpoolctl
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpoolctl.threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(before)


def _train(market: Market, job: FoldJob, device: str) -> tuple[list[TrainedModel], _Extras, WarmStart | None]:
    """Returns the model to trade, its scores, and what the next fold of a warm walk starts from."""
    from leadline.agents import job as agent_job
    from leadline.agents.preflight import before_training
    from leadline.forecast import job as forecast_job
    from leadline.runtime.device import choose_device

    experiment, warm = job.experiment, job.experiment.config.walk.warm
    split = job.fold.split_settings(market, experiment.config.split)
    if experiment.kind == "agent":
        agent_config = agent_job.configure(experiment.fold_settings(AgentConfig) | split, RunOutput("agent"))
        warn_all(before_training(market, agent_config, None))
        policy, next_start = agent_job.train_fold(market, agent_config, choose_device(device), job.warm_start)
        return [policy], {}, next_start if warm else None

    settings, output = experiment.fold_settings(ForecastConfig) | split, RunOutput("forecaster")
    if job.warm_start:  # of the default horizons, it keeps only those that fitted the first fold
        settings.setdefault("train.horizons", job.warm_start.horizons)
    config = forecast_job.configure(settings, output)
    model = forecast_job.train_forecaster(market, config, choose_device(device), output, job.warm_start)
    auc, logistic_auc = model.metrics["auc"], model.metrics["baselines"]["logistic"]["auc"]
    return [model], {"auc": auc, "logistic_auc": logistic_auc}, model.warm_start() if warm else None
