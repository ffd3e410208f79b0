"""Training an agent: from a market to a finished run, or on one fold of a walk-forward."""

from typing import Any

import numpy as np
import torch

from leadline.agents.action_logs import logged_env
from leadline.agents.agent import Agent, TrainedPolicy, load_agent, load_observer, make_manifest, model_tensors
from leadline.agents.algorithms import make_learner
from leadline.agents.algorithms.learner import Learner
from leadline.agents.component_registry import resolve_config
from leadline.agents.components.imitation import Imitation
from leadline.agents.config import AgentConfig
from leadline.agents.env.factory import EnvFactory, imitated_request, make_env_factory
from leadline.agents.preflight import before_training, require_memory
from leadline.agents.trainer import HEALTH_RANGES, AgentTrainer, AgentTrainerState, out_of_range
from leadline.data.config import DEFAULT_LATENCY, with_latest_tuning
from leadline.data.market import Market, require_market
from leadline.data.reading import with_read_settings
from leadline.features.extra import extra_digest, extra_of, require_same_extra
from leadline.forecast.forecaster import Forecaster, load_forecaster
from leadline.forecast.provenance import Provenance, WarmStart
from leadline.forecast.run import checked_manifest, tuning_of
from leadline.forecast.tables import with_forecasts
from leadline.report.backtest import learning_curves
from leadline.report.formatting import money
from leadline.runs import versions
from leadline.runs.folder import RunFolder, RunOutput
from leadline.runs.ownership import require_unread
from leadline.runs.schemas import AgentMetrics, AgentTraining, Baseline
from leadline.runs.settings import Settings, as_toml, build_config, override, read_toml
from leadline.runs.tensors import load_tensors, save_tensors
from leadline.runtime.device import default_precision, matmul_precision, seeded
from leadline.runtime.messages import LeadlineError, note, warn_all
from leadline.trading.backtest import BacktestRequest, compute_backtest, prepare_backtest
from leadline.training.telemetry import require_tensorboard

_OBSERVER_PREFIX = "observer."


def agent_config(settings: Settings, output: RunOutput, forecaster: RunFolder | None = None) -> AgentConfig:
    """Returns the checked configuration. A resumed run keeps its own."""
    if resume_from := output.resumed_config(AgentConfig, settings):
        return resume_from
    inherited = {}
    if forecaster:
        forecaster.require_finished()
        checked_manifest(forecaster)
        inherited["costs.latency"] = read_toml(forecaster.config).get("score.latency", DEFAULT_LATENCY)
    config = resolve_config(build_config(AgentConfig, inherited, output.stored_settings(), settings))
    if forecaster:
        config = with_latest_tuning(config, tuning_of(forecaster))
    if "imitation" in config.enabled and not config.strategy.name:
        raise LeadlineError("The component imitation comes with a strategy to start from. Give one with --strategy.")
    if config.offline.logs and not config.is_offline:
        raise LeadlineError(f"Logs are for --algo iql and transformer. {config.agent.algo.upper()} learns by acting.")
    if output.destination:
        run_files = forecaster.files_to_load if forecaster and not output.resume else []
        require_unread(output.destination.files("agent"), [*config.offline.logs, *run_files])
    if config.agent.tensorboard:
        require_tensorboard(output.folder)
    return config


def observing(market: Market, forecasts: object) -> Market:
    """Returns the events that a table of forecasts covers, with those as features; or the market, with no table."""
    if forecasts is not None:
        market, notices = with_forecasts(market, forecasts, None)
        warn_all(notices)
    return market


@default_precision()
def train_agent(
    market: Market, config: AgentConfig, forecaster: RunFolder | None, device: torch.device, output: RunOutput
) -> Agent:
    """Trains, backtests the test part and saves the run. Nothing is written until every check has passed."""
    require_market(market)
    folder, resume_from, resumed = output.folder, output.resume_from, None
    if resume_from:
        model = (resumed := load_observer(resume_from, device)).forecaster
        Provenance.read(resume_from).require_same_events([market], resume_from.path)
        require_same_extra(resume_from.read_manifest(), resume_from.path, market)
        if forecaster:
            _require_same_forecaster(resume_from, forecaster)
        if output.finished_run():
            return load_agent(resume_from, device)
    else:
        if folder and output.resume and not forecaster and RunFolder(folder.forecaster).metrics.exists():
            forecaster = RunFolder(folder.forecaster)
        model = load_forecaster(forecaster, device, {}) if forecaster else None

    # Stored in the run's settings, these sizes let it resume on another kind of device.
    num_envs, batch_setting = config.num_envs(device.type), "offline.batch" if config.is_offline else "dqn.batch"
    sizes = {"agent.lanes": num_envs, batch_setting: config.batch_size(device.type)}
    stored_config = override(with_read_settings(config, market), sizes)
    factory = make_env_factory(market, stored_config, model, resumed=resumed)
    if resume_from:
        _require_same_contract(resume_from, factory.provenance)
    require_memory(factory, device)

    with seeded(config.agent.seed, device), matmul_precision(tf32=True):
        learner = _make_learner(factory, device, use_logs=not resume_from)  # a checkpoint holds what they taught
        if not resume_from:
            _imitate(factory, learner)
        warn_all(warned := before_training(market, stored_config if resume_from else config, model))
        trainer = AgentTrainer(factory, learner, folder)
        note(
            f"{market.symbol}{' (synthetic data)' if market.synthetic else ''}: {config.agent.algo} in "
            f"{num_envs:,} environments, for {learner.num_rounds * learner.updates_per_round:,} updates."
        )
        copied = forecaster.files_to_load if forecaster else []
        copies = {folder.forecaster / file.name: file.read_bytes() for file in copied} if folder else {}
        toml = as_toml(factory.config, without=["cache", *config.not_given, *["strategy"] * (not config.strategy.name)])
        manifest = make_manifest(factory.observer, factory.provenance) | {"extra_sha256": extra_digest(market)}
        with output.writing(market.sources, manifest, toml, copies):
            if resume_from:
                trainer.resume(load_tensors(resume_from.checkpoint, versions.CHECKPOINT))
            trainer.run()
            return _finish(factory, learner, trainer.state, folder, warned)


@default_precision()
def train_fold(
    market: Market,
    config: AgentConfig,
    forecaster: Forecaster | None,
    device: torch.device,
    warm_start: WarmStart | None,
) -> tuple[TrainedPolicy, WarmStart]:
    """Returns the policy, and what the next fold may start from. Warm weights keep the scaling that they know."""
    previous = warm_start or WarmStart({})
    scaling = {name: torch.tensor(array) for name, array in previous.under(_OBSERVER_PREFIX).items()}
    factory = make_env_factory(market, config, forecaster, scaling, previous.extra)
    require_memory(factory, device)
    with seeded(config.agent.seed, device), matmul_precision(tf32=True):
        learner = _make_learner(factory, device, use_logs=True)
        if previous.tensors:
            learner.start_fold({name: torch.tensor(array, device=device) for name, array in previous.tensors.items()})
        _imitate(factory, learner)
        AgentTrainer(factory, learner, None).run()
    tensors = learner.warm_start_state() | factory.observer.state_dict(prefix=_OBSERVER_PREFIX)
    arrays = {name: tensor.detach().to("cpu", copy=True).numpy() for name, tensor in tensors.items()}
    return TrainedPolicy(learner.policy, factory.observer, config, factory.provenance), WarmStart(
        arrays, forecaster.horizons if forecaster else (), extra=extra_of(factory.observer.features)
    )


def _make_learner(factory: EnvFactory, device: torch.device, *, use_logs: bool) -> Learner[Any]:
    config = factory.config
    make_env = logged_env if use_logs and config.offline.logs else EnvFactory.training_env
    return make_learner(make_env(factory, config.num_envs(device.type), device), config)


def _imitate(factory: EnvFactory, learner: Learner[Any]) -> None:
    if isinstance(imitation := learner.components.get("imitation"), Imitation):
        imitation.fit(*(tensor.to(learner.device) for tensor in factory.imitated_actions()))


def _imitated_baseline(factory: EnvFactory) -> Baseline:
    request = imitated_request(factory.market, factory.config, factory.observer.forecaster, factory.split.test)
    account = prepare_backtest(factory.market, request).account
    result = account.run()
    size = account.contract.quantities(np.array(result.max_position_lots))
    return Baseline(net_pnl=result.metrics["net_pnl"], size=float(size))


def _require_same_forecaster(folder: RunFolder, forecaster: RunFolder) -> None:
    forecaster.require_finished()
    copy = RunFolder(folder.forecaster).model
    if not copy.exists() or copy.read_bytes() != forecaster.model.read_bytes():
        reason = f"the run did not begin with the forecaster {forecaster.path}"
        raise LeadlineError(f"{folder.path}: cannot resume, since {reason}.")


def _require_same_contract(folder: RunFolder, now: Provenance) -> None:
    before = Provenance.read(folder)
    for name in "multiplier", "tick_nanos", "lot_nanos":
        if getattr(before, name) != getattr(now, name):
            raise LeadlineError(
                f"{folder.path}: cannot resume, since the run began with another {name.removesuffix('_nanos')}. "
                "Read the files with the [data] settings of its config.toml."
            )


def _finish(
    factory: EnvFactory, learner: Learner[Any], state: AgentTrainerState, folder: RunFolder | None, warned: list[str]
) -> Agent:
    """Backtests the kept weights, which is the first look at the test part, and saves the run."""
    market, config = factory.market, factory.config
    trained = TrainedPolicy(learner.policy, factory.observer, config, factory.provenance)
    result, _ = compute_backtest(market, BacktestRequest(config.trading, trained.strategy, [trained]))
    training: AgentTraining = {
        "algo": config.agent.algo,
        "device": learner.device.type,
        "updates": state.steps * learner.updates_per_round,
        "components": list(config.enabled),
        "decisions": learner.num_transitions,
        "skipped_steps": state.skipped,
        "best_update": state.best_round * learner.updates_per_round,
        "validation_net_pnl": round(state.best_net_pnl, 9),
        "health": {name: float(f"{value:.4g}") for name, value in state.health.items() if name in HEALTH_RANGES},
    }
    metrics: AgentMetrics = {**result.metrics, "training": training, "parts": factory.split.described(market.ts)}
    if factory.demonstration:
        metrics["baselines"]["imitated"] = _imitated_baseline(factory)
    unhealthy = [name for name in out_of_range(state.health) if name != "flat_share" or not metrics["fills"]]
    metrics["notices"] += [notice for notice in warned if notice not in metrics["notices"]]
    metrics["notices"] += [HEALTH_RANGES[name].warning for name in unhealthy]
    if state.best_net_pnl < 0:
        loss = money(-state.best_net_pnl)
        metrics["notices"].append(f"Even the kept weights lost {loss} on validation. Staying flat did better.")
    if folder:
        save_tensors(folder.model, versions.MODEL, model_tensors(learner.policy, factory.observer), {})
        bounds = {name: healthy[:2] for name, healthy in HEALTH_RANGES.items()}
        result.charts["learning"] = learning_curves(folder.read_telemetry(), bounds)
        result.with_metrics(metrics).save(folder)
    warn_all(notice for notice in metrics["notices"] if notice not in warned)
    return Agent(trained, metrics)
