"""The whole training job, from a market to a finished agent's run."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from leadline.agents import health
from leadline.agents.agent import KIND, Agent, load_agent, make_manifest, stored_observer, stored_tensors
from leadline.agents.algorithms.learner import Learner
from leadline.agents.algorithms.registry import make_learner
from leadline.agents.components.registry import settled
from leadline.agents.config import AgentConfig
from leadline.agents.env.factory import EnvFactory, make_env_factory
from leadline.agents.memory import require_memory
from leadline.agents.notices import before_training
from leadline.agents.trainer import History, Trainer
from leadline.data.config import DEFAULT_LATENCY, with_latest_tuning
from leadline.data.market import Market, require_market
from leadline.data.reading import with_read_settings
from leadline.forecast.forecaster import load_forecaster
from leadline.forecast.provenance import require_same_events
from leadline.forecast.stored import checked_manifest, tuning_of
from leadline.report.agent import learning_curves
from leadline.report.numbers import money
from leadline.runs import settings
from leadline.runs.folder import RunFolder, load_tensors, save_tensors
from leadline.runtime.console import note
from leadline.runtime.device import default_precision, matmul_precision, seeded
from leadline.runtime.errors import LeadlineError
from leadline.trading.backtest import BacktestRequest, trade
from leadline.trading.choices import warn_all
from leadline.trading.result import write_result
from leadline.training.resuming import has_progress, note_fresh_start, resumed_config
from leadline.training.telemetry_log import require_tensorboard


def configure(
    folder: RunFolder | None, given: Mapping[str, Any], forecaster: RunFolder | None, *, resume: bool, force: bool
) -> AgentConfig:
    """Check that the folder may be used, and settle the settings. A resumed run keeps its own."""
    if folder:
        folder.require_free(resume=resume, force=force, kind=KIND)
    elif resume:
        raise LeadlineError("To resume a run, give its folder as `out`.")
    if folder and resume and has_progress(folder):
        return resumed_config(AgentConfig, folder, given)
    inherited = settings.read_toml(folder.config) if folder and resume and folder.config.exists() else {}
    if forecaster:
        forecaster.require_finished()
        checked_manifest(forecaster)
        inherited = {
            "costs.latency": settings.read_toml(forecaster.config).get("score.latency", DEFAULT_LATENCY)
        } | inherited
    config = settled(settings.build_config(AgentConfig, inherited, given))
    if forecaster:
        config = with_latest_tuning(config, tuning_of(forecaster))
    if config.offline.logs and not config.is_offline:
        raise LeadlineError(f"Logs are for --algo iql and transformer. {config.agent.algo.upper()} learns by acting.")
    if config.agent.tensorboard:
        require_tensorboard(folder)
    return config


@default_precision()
def train_agent(
    market: Market,
    config: AgentConfig,
    forecaster: RunFolder | None,
    device: torch.device,
    folder: RunFolder | None,
    *,
    resume: bool,
    force: bool,
) -> Agent:
    """Nothing is written until the market and the settings have passed every check."""
    require_market(market)
    resumed = folder if folder and resume and has_progress(folder) else None
    if resumed:
        observer, trained_on = stored_observer(resumed, device)
        require_same_events(resumed.path, trained_on, market)
        if forecaster:
            _require_same_forecaster(resumed, forecaster)
        if resumed.metrics.exists():
            note(f"{resumed.path} is already finished.")
            return load_agent(resumed, device)
        model = observer.forecaster
    else:
        if folder and resume and not forecaster and RunFolder(folder.forecaster).metrics.exists():
            forecaster = RunFolder(folder.forecaster)
        model = load_forecaster(forecaster, device, {}) if forecaster else None
    # Written out, these let the run resume on another kind of device.
    lanes, chosen = config.lanes(device.type), config
    sizes = {"agent.lanes": lanes, f"{'offline' if config.is_offline else 'dqn'}.batch": config.batch(device.type)}
    factory = make_env_factory(market, config := settings.override(with_read_settings(config, market), sizes), model)
    if resumed:
        _require_same_terms(resumed, trained_on, factory.trained_on)
    require_memory(factory, device)

    with seeded(config.agent.seed, device), matmul_precision(tf32=True):
        env = (
            factory.logged_env(lanes, device)
            if config.offline.logs and not resumed
            else factory.training_env(lanes, device)
        )
        learner = make_learner(env, config, factory.divergence)
        warn_all(early := before_training(market, config if resumed else chosen, model))
        trainer = Trainer(factory, learner, folder)
        note(
            f"{market.symbol}{' (synthetic data)' if market.synthetic else ''}: {config.agent.algo} in "
            f"{config.agent.lanes:,} lanes, for {learner.last_round * learner.updates_a_round:,} updates."
        )
        with folder.locked() if folder else nullcontext():
            if resumed:
                trainer.resume(resumed, *load_tensors(resumed.checkpoint))
                note(f"Resuming from update {int(learner.rounds) * learner.updates_a_round:,}.")
            elif folder:
                if resume:
                    note_fresh_start(folder)
                _begin(folder, factory, forecaster, resume=resume, force=force)
            return _finish(factory, learner, trainer.run(), folder, early)


def _begin(folder: RunFolder, factory: EnvFactory, forecaster: RunFolder | None, *, resume: bool, force: bool) -> None:
    folder.require_free(resume=resume and not has_progress(folder), force=force, kind=KIND)
    copies = {folder.forecaster / own.name: own.read_bytes() for own in forecaster.essentials} if forecaster else {}
    toml = settings.as_toml(factory.config, without=["cache", *factory.config.costs.fees_not_given])
    folder.start(make_manifest(factory.observer, factory.trained_on), toml, copies)


def _require_same_forecaster(folder: RunFolder, given: RunFolder) -> None:
    given.require_finished()
    copy = RunFolder(folder.forecaster).model
    if not copy.exists() or copy.read_bytes() != given.model.read_bytes():
        raise LeadlineError(
            f"{folder.path}: cannot resume, since the run did not begin with the forecaster {given.path}."
        )


def _require_same_terms(folder: RunFolder, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for name in "multiplier", "tick_nanos", "lot_nanos":
        if before[name] != now[name]:
            raise LeadlineError(
                f"{folder.path}: cannot resume, since the run began with another {name.removesuffix('_nanos')}. "
                "Read the files with the [data] settings of its config.toml."
            )


def _finish(
    factory: EnvFactory, learner: Learner[Any], history: History, folder: RunFolder | None, warned: list[str]
) -> Agent:
    """Only now is the test part looked at."""
    market, config, each, metrics = factory.market, factory.config, learner.updates_a_round, dict[str, Any]()
    agent = Agent(learner.policy, factory.observer, config, factory.trained_on, metrics)
    result, _ = trade(market, BacktestRequest(config.trading, [agent], {}, "agent", {}, "cpu"))
    metrics |= result._metrics
    metrics["training"] = {
        "algo": config.agent.algo,
        "device": learner.rounds.device.type,
        "updates": history.rounds * each,
        "components": list(config.agent.components),
        "decisions": learner.decisions,
        "skipped_steps": history.skipped,
        "best_update": history.best_round * each,
        "validation_net_pnl": round(history.best_net_pnl, 9),
    }
    metrics["training"]["health"] = {
        name: float(f"{own:.4g}") for name, own in history.health.items() if name in health.RANGES
    }
    ailing = [name for name in health.out_of_range(history.health) if name != "flat_share" or not metrics["fills"]]
    metrics["notices"] += [own for own in warned if own not in metrics["notices"]]
    metrics["notices"] += [health.RANGES[name].warning for name in ailing]
    if history.best_net_pnl < 0:
        metrics["notices"].append(
            f"Even the kept weights lost {money(-history.best_net_pnl)} on validation. Staying flat did better."
        )
    metrics["parts"] = factory.split.described(market.ts)
    if folder:
        save_tensors(folder.model, stored_tensors(learner.policy, factory.observer), {})
        charts = result._charts | {
            "learning": learning_curves(folder.read_signals(), {name: own[:2] for name, own in health.RANGES.items()})
        }
        write_result(replace(result, _metrics=metrics, _charts=charts), folder)
    warn_all([own for own in metrics["notices"] if own not in warned])
    return agent
