"""A job trains on one fold and trades its test part, with one seed and one set of settings.

`FoldRunner` runs candidates' jobs on an executor. Finished jobs are cached, so a run that is resumed repeats none.
"""

import gc
import hashlib
import json
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import safetensors.numpy
from numpy.typing import NDArray

from leadline.agents.config import AgentConfig
from leadline.data.config import SplitConfig
from leadline.data.market import Ints, Market
from leadline.features.extra import ExtraColumn
from leadline.forecast.config import ForecastConfig
from leadline.forecast.provenance import Provenance, WarmStart
from leadline.research.executors import Executor
from leadline.research.executors.local import Outcome
from leadline.research.experiment import SEED_SETTINGS, Experiment
from leadline.research.walk_forward.folds import Fold
from leadline.runs import versions
from leadline.runs.checksum import read_checked, write_checked
from leadline.runs.folder import RunFolder, RunOutput
from leadline.runs.schemas import AucByHorizon, Baseline, ForecastScores, HeatMap, SweepSummary
from leadline.runs.settings import READ_PREFIXES, Settings
from leadline.runtime.kernels.receipts import KernelUsage, Receipt, record_used
from leadline.runtime.messages import LeadlineError, LeadlineWarning, TrainingError, note, silenced, warn_all
from leadline.runtime.plugins import registered
from leadline.trading.backtest import BacktestRequest, prepare_backtest, run_prepared
from leadline.trading.builtin_strategies import choose_strategy
from leadline.trading.contract import Float64Array
from leadline.trading.trained_models import TrainedModel

if TYPE_CHECKING:
    from leadline.forecast.forecaster import Forecaster

_OUT_OF_MEMORY = "out of memory", "can't allocate memory", "ALLOC_FAILED"  # PyTorch has no one type of error for it


class _Extras(TypedDict, total=False):
    auc: AucByHorizon  # these two are a forecaster's
    logistic_auc: AucByHorizon
    baselines: dict[str, Baseline]  # of a detailed job
    sweep: SweepSummary
    heat_map: HeatMap


Trained = tuple[list[TrainedModel], _Extras, WarmStart | None]  # what trades, its scores, and where a warm walk goes on


class JobMetrics(_Extras):
    net_pnl: float
    fees: float
    funding: NotRequired[float]  # not in format 1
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
    pnl: Float64Array  # of each sample, in money
    metrics: JobMetrics
    fills: pa.Table | None
    warm_start: WarmStart | None  # for the next fold


@dataclass(frozen=True)
class FoldFailure:
    reason: str
    is_input_error: bool = False  # rather than training that went wrong


KILLED = FoldFailure("Its worker was killed twice, most likely for lack of memory.")


@dataclass(frozen=True)
class FoldJob:
    experiment: Experiment  # with its seed
    fold: Fold
    detailed: bool  # whether to run the baselines and keep the fills, which a study does without
    warm_start: WarmStart | None = field(default=None, repr=False)
    plugins: Sequence[tuple[str, str, object]] = ()  # which a worker has not registered

    @property
    def key(self) -> str:
        """Names the job's result in the cache, so the same job must keep the same key in every release."""
        ignored = *READ_PREFIXES, "tune.", "tuned.passages", "risk.enabled"  # the rules' values say what that does
        settings = {name: value for name, value in self.experiment.settings.items() if not name.startswith(ignored)}
        own = filter(None, [self.experiment.sweep, self.experiment.strategy_sha256, self.experiment.instrument])
        return hashlib.sha256(
            json.dumps([versions.as_in_job_keys(settings), asdict(self.fold), *own], sort_keys=True).encode()
        ).hexdigest()[:24]

    def run(self, market: Market, device: str) -> FoldResult | FoldFailure:
        return attempt(self, device, lambda: _train_and_trade(self.fold.events_of(market), self, device))


def attempt(job: FoldJob, device: str, work: Callable[[], Outcome]) -> Outcome | FoldFailure:
    """Does a job's work with its plug-ins registered, and turns what may go wrong in a fold into a failure."""
    try:
        with ExitStack() as stack:
            for plugin in job.plugins:
                stack.enter_context(registered(*plugin))
            return work()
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
    return trade(market, job, device, lambda: _train(market, job, device) if job.experiment.learns else ([], {}, None))


def trade(market: Market, job: FoldJob, device: str, train: Callable[[], Trained]) -> FoldResult:
    """Trades a fold's events with the models that `train` gives. Its warnings become the result's notices."""
    kernels, learns = KernelUsage(), job.experiment.learns
    with silenced(), warnings.catch_warnings(record=True) as caught, _one_thread() if learns else nullcontext():
        warnings.simplefilter("always", LeadlineWarning)
        models, extras, warm_start = train()
        config = job.experiment.backtest_config()
        strategy = choose_strategy(config, models, has_table=job.experiment.has_table)
        request = BacktestRequest(config, strategy, models, job.experiment.sweep, events=job.fold.traded)
        if request.axes:  # a model's own validation part serves, where there is one
            earlier = None if learns else slice(0, job.fold.embargo_start - job.fold.start)
            request = replace(request, sweep_events=earlier, device="auto" if device == "cuda" else device)
        prepared = prepare_backtest(market, request)
        if prepared.sweep and (summary := prepared.sweep_summary):
            extras |= {"sweep": summary, "heat_map": prepared.sweep.heat_map()}
        result, traded = run_prepared(prepared, request)
        if job.detailed:
            extras["baselines"] = prepared.account.baselines(result)
    metrics: JobMetrics = {
        **extras,
        "net_pnl": traded["net_pnl"],
        "fees": traded["fees"],
        "funding": traded["funding"],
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


def _train(market: Market, job: FoldJob, device: str) -> Trained:
    from leadline.agents import job as agent_job
    from leadline.agents.preflight import before_training
    from leadline.runtime.device import choose_device

    experiment, warm = job.experiment, job.experiment.config.walk.warm
    split = job.fold.split_settings(market, experiment.config.split)
    if experiment.kind == "agent":
        agent_config = agent_job.agent_config(experiment.fold_settings(AgentConfig) | split, RunOutput("agent"))
        seen = _train_agents_forecaster(market, job, split, device) if experiment.has_forecaster else None
        warn_all(before_training(market, agent_config, seen))
        policy, next_start = agent_job.train_fold(market, agent_config, seen, choose_device(device), job.warm_start)
        return [policy], auc_of(seen.run.metrics) if seen else {}, next_start if warm else None

    model = train_fold_forecaster(market, job, split, device)
    return [model], auc_of(model.run.metrics), model.warm_start() if warm else None


def _train_agents_forecaster(market: Market, job: FoldJob, split: Settings, device: str) -> "Forecaster":
    """It starts anew on the first half of what the fold learns from, since the agent learns only from later events."""
    settings = {"train.seed": job.experiment.first_seed, **job.experiment.user_settings}
    if job.warm_start:  # the agent's weights need the same inputs
        settings["train.horizons"] = job.warm_start.horizons
    job = replace(job, experiment=job.experiment.with_settings(settings), warm_start=None)
    return train_fold_forecaster(market, job, {**split, "split.validation": (1 - SplitConfig().test) / 2}, device)


def train_fold_forecaster(
    market: Market | Sequence[Market], job: FoldJob, split: Settings, device: str
) -> "Forecaster":
    from leadline.forecast.job import forecast_config, train_forecaster
    from leadline.runtime.device import choose_device

    settings, output = {**job.experiment.fold_settings(ForecastConfig), **split}, RunOutput("forecaster")
    if job.warm_start:  # of the default horizons, it keeps only those that fitted the first fold
        settings.setdefault("train.horizons", job.warm_start.horizons)
    config = forecast_config(settings, output)
    return train_forecaster(market, config, choose_device(device), output, job.warm_start, is_fold=True)


def auc_of(scores: ForecastScores) -> _Extras:
    return {"auc": scores["auc"], "logistic_auc": scores["baselines"]["logistic"]["auc"]}


@dataclass(eq=False)
class Candidate:
    """One experiment, with its results so far."""

    experiment: Experiment
    seeds: range
    results: dict[tuple[int, int], FoldResult] = field(default_factory=dict)  # by fold number and seed
    failure: str | None = None

    def job(self, fold: Fold, seed: int, *, detailed: bool) -> FoldJob:
        experiment, previous = self.experiment, self.results.get((fold.number - 1, seed))
        if experiment.is_stochastic:
            experiment = experiment.with_settings({SEED_SETTINGS[experiment.kind]: seed})
        return FoldJob(experiment, fold, detailed, previous.warm_start if previous else None, experiment.plugins)

    @property
    def ordered_results(self) -> list[FoldResult]:
        """The results by fold, and within a fold by seed."""
        return [self.results[key] for key in sorted(self.results)]

    def of_fold(self, number: int) -> list[FoldResult]:
        return [self.results[number, seed] for seed in self.seeds]

    def of_seed(self, seed: int) -> list[FoldResult]:
        return [self.results[key] for key in sorted(self.results) if key[1] == seed]

    def sample_times(self) -> Ints:
        return np.concatenate([result.ts for result in self.of_seed(self.seeds[0])])

    def pnl_by_seed(self) -> Float64Array:
        """Returns each sample's P&L over the folds so far, as [seeds, samples]."""
        return np.stack([np.concatenate([result.pnl for result in self.of_seed(seed)]) for seed in self.seeds])

    def notices(self) -> list[str]:
        """Returns the jobs' notices. Those that differ only in their numbers are told once, by the first fold."""
        groups: dict[str, list[tuple[int, str]]] = {}
        for (fold, _), result in sorted(self.results.items()):
            for text in dict.fromkeys(result.metrics["notices"]):
                groups.setdefault(re.sub(r"-?\d[\d,.:T-]*", "", text), []).append((fold, text))
        notices = []
        for group in groups.values():
            folds, texts = zip(*group, strict=True)
            in_every_job = len(texts) == len(self.results) and len(set(texts)) == 1
            others = f", and {len(set(folds)) - 1} more alike" if len(set(folds)) > 1 else ""
            notices.append(texts[0] if in_every_job else f"Fold {folds[0]}{others}: {texts[0]}")
        return notices


class JobCache:
    """Keeps each finished job in a file of the run's folder, or in memory if there is no folder."""

    def __init__(self, folder: RunFolder | None) -> None:
        self._folder = folder
        self._in_memory: dict[str, FoldResult] = {}

    def get(self, job: FoldJob) -> FoldResult | None:
        if not self._folder:
            return self._in_memory.get(job.key)
        path = self._folder.jobs / f"{job.key}.safetensors"
        if self._folder.start_is_pending or not path.exists():
            return None
        try:
            return _load_result(path)
        except (OSError, ValueError, LookupError, TypeError):
            note(f"{path} is damaged, so that job runs again.")
            return None

    def put(self, job: FoldJob, result: FoldResult) -> None:
        if not self._folder:
            self._in_memory[job.key] = result
            return
        self._folder.commit_start()
        record_used(result.metrics["kernels"])  # they may have run in a worker
        self._folder.record_kernels()
        _save_result(self._folder.jobs / f"{job.key}.safetensors", result)

    def clear(self) -> None:
        self._in_memory.clear()
        if self._folder:
            self._folder.remove_jobs()


@dataclass(frozen=True)
class FoldRunner:
    folds: Sequence[Fold]
    executor: Executor
    cache: JobCache
    detailed: bool  # as in `FoldJob`
    progress: Callable[[int], None] = lambda done: None  # is told how many results a candidate has

    def stages(self, *, sequential: bool) -> list[Sequence[Fold]]:
        """Returns the folds in groups that may run at once."""
        return [[fold] for fold in self.folds] if sequential else [self.folds]

    def run(self, candidates: Sequence[Candidate], folds: Sequence[Fold]) -> Iterator[Candidate]:
        """Yields each candidate once it has all its results for these folds, or a failure."""
        work = [(candidate, fold, seed) for candidate in candidates for fold in folds for seed in candidate.seeds]
        jobs = [candidate.job(fold, seed, detailed=self.detailed) for candidate, fold, seed in work]
        remaining = {candidate: len(folds) * len(candidate.seeds) for candidate in candidates}
        for index, outcome in self._outcomes(jobs, is_needed=lambda index: work[index][0].failure is None):
            candidate, fold, seed = work[index]
            if candidate.failure:
                continue
            if isinstance(outcome, FoldFailure):
                where = f"Fold {fold.number}, seed {seed}" if len(candidate.seeds) > 1 else f"Fold {fold.number}"
                candidate.failure = f"{where}: {outcome.reason}"
            else:
                candidate.results[fold.number, seed] = outcome
                remaining[candidate] -= 1
                self.progress(len(candidate.results))
            if candidate.failure or not remaining[candidate]:
                yield candidate

    def _outcomes(
        self, jobs: Sequence[FoldJob], is_needed: Callable[[int], bool]
    ) -> Iterator[tuple[int, FoldResult | FoldFailure]]:
        missing = []
        for index, job in enumerate(jobs):
            if cached := self.cache.get(job):
                yield index, cached
            else:
                missing.append(index)
        for index, outcome in self.executor.run((index, jobs[index]) for index in missing if is_needed(index)):
            if isinstance(outcome, FoldResult):
                self.cache.put(jobs[index], outcome)
            yield index, outcome or KILLED


def _save_result(path: Path, result: FoldResult) -> None:
    fills = pa.BufferOutputStream()
    if result.fills is not None:
        with pa.ipc.new_stream(fills, result.fills.schema) as writer:
            writer.write_table(result.fills)
    arrays: dict[str, NDArray[np.generic]] = {"ts": result.ts, "changes": result.pnl}
    arrays["fills"] = np.frombuffer(fills.getvalue().to_pybytes(), np.uint8)
    header: dict[str, object] = {"facts": result.metrics, "warm_start": None}
    if start := result.warm_start:
        arrays |= {f"warm_start.{name}": array for name, array in start.tensors.items()}
        provenance = start.provenance and start.provenance.to_json()
        header["warm_start"] = {"horizons": start.horizons, "provenance": provenance, "extra": start.extra}
    write_checked(path, versions.FOLD_RESULT, header, partial(safetensors.numpy.save, arrays))


def _load_result(path: Path) -> FoldResult:
    header = read_checked(path, versions.FOLD_RESULT)
    stored = versions.FOLD_RESULT.upgrade(header | {"arrays": safetensors.numpy.load_file(path)}, path)
    ts, pnl, fills = (stored["arrays"].pop(name) for name in ("ts", "changes", "fills"))
    warm_start = None
    if start := stored["warm_start"]:
        tensors = {name.removeprefix("warm_start."): array for name, array in stored["arrays"].items()}
        provenance = start["provenance"] and Provenance.from_json(start["provenance"])
        warm_start = WarmStart(
            tensors, tuple(start["horizons"]), provenance, tuple(map(ExtraColumn._make, start.get("extra", ())))
        )
    fills_table = pa.ipc.open_stream(fills.tobytes()).read_all() if len(fills) else None
    return FoldResult(ts, pnl, stored["facts"], fills_table, warm_start)
