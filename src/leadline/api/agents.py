"""Training agents, and their environment."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leadline.api.arguments import Models, Moment, PathLike, folder_of, user_settings, warn_of_reading
from leadline.data.market import Market
from leadline.research.addresses import fetched
from leadline.runs.folder import RunOutput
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
    test_from: Moment | None = None,
    device: str = "auto",
    resume: bool = False,
    force: bool = False,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "Agent":
    """Train a trading agent, backtest it on the test part, and save the run in the folder `out`, if one is given.

    `run` is the folder of a forecaster whose outputs it sees.

        agent = leadline.train_agent(market, "runs/agent", algo="ppo", settings={"costs.taker_fee": 1.25})
    """
    from leadline.agents import job
    from leadline.runtime.device import choose_device

    folder, forecaster = folder_of("out", out), folder_of("run", fetched(run))
    paths = [logs] if isinstance(logs, str | os.PathLike) else logs
    if paths is not None and not (
        isinstance(paths, list | tuple) and all(isinstance(own, str | os.PathLike) for own in paths)
    ):
        raise LeadlineError("`logs` is the path of a log, or a list of them.")
    named = {"algo": algo, "components": components, "steps": steps, "seed": seed}
    given = user_settings(
        config,
        settings,
        {"agent": named, "split.test_from": test_from, "offline.logs": paths and list(map(os.fspath, paths))},
    )
    output = RunOutput("agent", folder, resume, force)
    chosen = job.configure(given, output, forecaster)
    warn_of_reading(market, given)
    return job.train_agent(market, chosen, forecaster, choose_device(device), output)


def log_actions(
    market: Market,
    run: Models = None,
    *,
    out: PathLike | None = None,
    strategy: str | None = None,
    orders: Any = None,
    positions: Any = None,
    device: str = "auto",
    force: bool = False,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "pyarrow.Table":
    """What a strategy or an agent does over a whole market, saved in the file `out` if one is given.

    leadline.log_actions(market, out="momentum.parquet", strategy="momentum")
    agent = leadline.train_agent(market, algo="iql", logs="momentum.parquet")
    """
    from leadline.agents.action_logs import make_log, require_writable_log
    from leadline.api.loading import load_models
    from leadline.trading.backtest import BacktestRequest
    from leadline.trading.trained_models import configure

    if path := None if out is None else Path(out).expanduser():
        require_writable_log(path, force=force)
    models = load_models(fetched(run), device)
    given = user_settings(config, settings, {"strategy.name": strategy})
    request = BacktestRequest.checked(
        configure(models, given), models, orders=orders, positions=positions, device=device
    )
    if orders is None and positions is None:  # those are read now
        warn_of_reading(market, given, trading=True)
    return make_log(market, request, path)


def gym_env(
    market: Market,
    part: str = "training",
    *,
    run: PathLike | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "GymEnv":
    """The agents' environment for Gymnasium, on the training, validation or test part of a market.

    env = leadline.gym_env(market, settings={"costs.taker_fee": 1.25})
    stable_baselines3.PPO("MlpPolicy", env).learn(100_000)
    """
    from leadline.agents.env.factory import make_env_factory
    from leadline.agents.job import configure
    from leadline.forecast.forecaster import load_forecaster
    from leadline.runtime.device import choose_device, default_precision

    forecaster, given = folder_of("run", fetched(run)), user_settings(config, settings)
    chosen = configure(given, RunOutput("agent"), forecaster)
    warn_of_reading(market, given, trading=True)
    with default_precision():
        return make_env_factory(
            market, chosen, load_forecaster(forecaster, choose_device("cpu"), {}) if forecaster else None
        ).gym_env(part)
