"""Training agents, logging actions for offline learners, and the agents' Gymnasium environment."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from leadline.api.arguments import (
    Models,
    PathLike,
    Timestamp,
    folder_of,
    load_models,
    user_settings,
    warn_of_unused_read_settings,
)
from leadline.data.market import Market
from leadline.research.registry import fetch_runs
from leadline.runs.folder import RunOutput
from leadline.runs.settings import Settings
from leadline.runtime.errors import LeadlineError

if TYPE_CHECKING:
    import pyarrow

    from leadline.agents.agent import Agent
    from leadline.agents.env.gym_env import GymEnv


def train_agent(
    market: Market,
    out: PathLike | None = None,
    *,
    algo: str | None = None,
    components: str | Sequence[str] | None = None,
    logs: PathLike | Sequence[PathLike] | None = None,
    run: PathLike | None = None,
    steps: int | None = None,
    seed: int | None = None,
    test_from: Timestamp | None = None,
    device: str = "auto",
    resume: bool = False,
    force: bool = False,
    config: PathLike | None = None,
    settings: Settings | None = None,
) -> "Agent":
    """Trains a trading agent in the simulator, and backtests it beside simple strategies on the test part.

    Args:
        market: What `read` returned.
        out: The folder to save the run in. Without one, nothing is saved.
        algo: `dqn` (the default) or `ppo`, or offline `iql` or `transformer`.
        components: The names of built-in or registered components, as a list or as `iqn,aux`. None by default.
        logs: The files of `log_actions` that an offline learner learns from. Without any, it gets scripted actions.
        run: The folder or registry address of a forecaster whose outputs the agent observes.
        steps: The number of optimiser updates, 3,000 by default.
        seed: The random seed, 0 by default.
        test_from: Start the test part at this time, written as for `read`. By default it is the last 25%.
        device: `auto`, `cpu` or `cuda`.
        resume: Continue from the checkpoint in `out`.
        force: Replace a run that is already in `out`.
        config: The path of a TOML file of settings.
        settings: Values by `section.key`, costs included, which win over `config`. Named arguments win over both.

    Returns:
        The agent, with its backtest in `metrics`.

    Examples:
        >>> agent = leadline.train_agent(market, "runs/agent", algo="ppo", settings={"costs.taker_fee": 1.25})
    """
    from leadline.agents import job
    from leadline.runtime.device import choose_device

    folder, forecaster = folder_of("out", out), folder_of("run", fetch_runs(run))
    paths = [logs] if isinstance(logs, str | os.PathLike) else logs
    if not isinstance(paths, list | tuple | None) or not all(isinstance(p, str | os.PathLike) for p in paths or ()):
        raise LeadlineError("`logs` is the path of a log, or a list of them.")
    agent = {"algo": algo, "components": components, "steps": steps, "seed": seed}
    named = {"agent": agent, "split.test_from": test_from, "offline.logs": paths and list(map(os.fspath, paths))}
    settings = user_settings(config, settings, named)
    output = RunOutput("agent", folder, resume, force)
    agent_config = job.configure(settings, output, forecaster)
    warn_of_unused_read_settings(market, settings)
    return job.train_agent(market, agent_config, forecaster, choose_device(device), output)


def log_actions(
    market: Market,
    run: Models = None,
    *,
    out: PathLike | None = None,
    strategy: str | None = None,
    orders: object = None,
    positions: object = None,
    device: str = "auto",
    force: bool = False,
    config: PathLike | None = None,
    settings: Settings | None = None,
) -> "pyarrow.Table":
    """Records what a strategy or an agent does over a whole market, for an offline learner.

    Args:
        market: What `read` returned. All of it is traded, even events that `run` learned from.
        run: A forecaster, an agent or a run's folder, as for `backtest`.
        out: The Parquet file to write. Without one, nothing is saved.
        strategy: A built-in strategy's name, as for `backtest`.
        orders: Your own orders, as for `backtest`.
        positions: Your own target positions, as for `backtest`.
        device: `auto`, `cpu` or `cuda`.
        force: Replace the file `out` if it exists.
        config: The path of a TOML file of settings.
        settings: Values by `section.key`, costs included, which win over `config`. Named arguments win over both.

    Returns:
        A row at each change of action, with the columns `ts`, `direction`, `size`, `type` and `urgency`.

    Examples:
        >>> leadline.log_actions(market, out="momentum.parquet", strategy="momentum")
        >>> agent = leadline.train_agent(market, algo="iql", logs="momentum.parquet")
    """
    from leadline.agents.action_logs import make_log, require_writable_log
    from leadline.trading.backtest import BacktestRequest
    from leadline.trading.trained_models import configure

    if path := None if out is None else Path(out).expanduser():
        require_writable_log(path, force=force)
    models = load_models(fetch_runs(run), device)
    settings = user_settings(config, settings, {"strategy.name": strategy})
    backtest_config = configure(models, settings)
    request = BacktestRequest.checked(backtest_config, models, orders=orders, positions=positions, device=device)
    if orders is None and positions is None:  # otherwise, the settings for reading apply to those tables
        warn_of_unused_read_settings(market, settings, trading=True)
    return make_log(market, request, path)


def gym_env(
    market: Market,
    part: str = "training",
    *,
    run: PathLike | None = None,
    config: PathLike | None = None,
    settings: Settings | None = None,
) -> "GymEnv":
    """Makes the agents' trading environment for Gymnasium, on the CPU, for learners of your own.

    Args:
        market: What `read` returned.
        part: `training` gives random episodes. `validation` and `test` are one episode each.
        run: The folder or registry address of a forecaster whose outputs join the observations.
        config: The path of a TOML file of settings.
        settings: Values by `section.key`, costs included, which win over `config`.

    Returns:
        The environment. An action is four choices, each counted from 0: direction, size, order type and urgency.

    Examples:
        >>> env = leadline.gym_env(market, settings={"costs.taker_fee": 1.25})
        >>> observation, info = env.reset(seed=0)
        >>> observation, reward, terminated, truncated, info = env.step(env.action_space.sample())
    """
    from leadline.agents.env.factory import make_env_factory
    from leadline.agents.job import configure
    from leadline.forecast.forecaster import load_forecaster
    from leadline.runtime.device import choose_device, default_precision

    folder = folder_of("run", fetch_runs(run))
    settings = user_settings(config, settings)
    agent_config = configure(settings, RunOutput("agent"), folder)
    warn_of_unused_read_settings(market, settings, trading=True)
    with default_precision():
        forecaster = load_forecaster(folder, choose_device("cpu"), {}) if folder else None
        return make_env_factory(market, agent_config, forecaster).gym_env(part)
