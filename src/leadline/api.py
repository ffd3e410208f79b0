"""The public functions. Reading never imports PyTorch."""

import datetime
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from leadline.data.market import Market
from leadline.data.reading import read_market
from leadline.forecast.config import ForecastConfig
from leadline.runtime.errors import LeadlineError
from leadline.runtime.run_folder import RunFolder
from leadline.runtime.settings import build, merge

if TYPE_CHECKING:
    import pyarrow

    from leadline.agents.agent import Agent
    from leadline.agents.gym_env import GymEnv
    from leadline.forecast.forecaster import Forecaster
    from leadline.trading.paper import Paper
    from leadline.trading.result import Backtest

PathLike = str | os.PathLike[str]
Moment = str | datetime.date
Models: TypeAlias = "Forecaster | Agent | PathLike | Sequence[Forecaster | PathLike] | None"


def read(
    source: object,
    *,
    symbol: str | None = None,
    format: str | None = None,
    tick_size: float | None = None,
    lot_size: float | None = None,
    max_events: int | None = None,
    start: Moment | None = None,
    end: Moment | None = None,
    hours: str | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Market:
    """Read one instrument from a file, a glob, a folder, a list of them, or a pandas, Polars or Arrow table.

    `config` is a TOML file, and `settings` maps `section.key` to a value. Named arguments win over both.

        market = leadline.read("dbeq-basic-20240703.mbp-10.dbn.zst", symbol="RIOT")
    """
    named = {"symbol": symbol, "format": format, "tick_size": tick_size, "lot_size": lot_size, "max_events": max_events}
    period = {"start": start, "end": end, "hours": hours}
    return read_market(source, build(ForecastConfig, merge(config, settings, {"data": named}, {"data": period})))


def train(
    market: Market,
    out: PathLike | None = None,
    *,
    model: str | None = None,
    init: PathLike | None = None,
    horizons: Sequence[int | str] | None = None,
    test_from: Moment | None = None,
    steps: int | None = None,
    seed: int | None = None,
    device: str = "auto",
    resume: bool = False,
    force: bool = False,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "Forecaster":
    """Train a forecaster, score it on the test part, and save the run in the folder `out`, if one is given.

    model = leadline.train(market, out="runs/es", horizons=[30, 100], settings={"model.width": 64})
    print(model.metrics["summary"])
    """
    from leadline.forecast.job import configure, train_forecaster
    from leadline.runtime.device import choose_device

    folder = _folder("out", out)
    if not isinstance(init, str | os.PathLike | None):
        raise LeadlineError(f"`init` is the folder of a run, not a {type(init).__name__}.")
    named = {"horizons": horizons, "steps": steps, "seed": seed, "init": init and os.fspath(init)}
    given = merge(config, settings, {"train": named, "model.name": model, "split.test_from": test_from})
    chosen = configure(folder, given, resume=resume, force=force)
    return train_forecaster(market, chosen, choose_device(device), folder, resume=resume, force=force)


def load(run: PathLike, *, device: str = "auto") -> "Forecaster | Agent":
    """Load a forecaster's or an agent's finished run, wherever it was trained.

    model = leadline.load("runs/es", device="cpu")
    """
    from leadline.agents.loading import load_run
    from leadline.runtime.device import choose_device

    return load_run(RunFolder(Path(run).expanduser()), choose_device(device))


def blend(
    runs: Sequence[PathLike], market: Market, out: PathLike | None = None, *, device: str = "auto", force: bool = False
) -> "Forecaster":
    """Blend finished runs into one forecaster, with weights from their validation part. All were trained on `market`.

    model = leadline.blend(["runs/es", "runs/es-gru"], market, out="runs/es-blend")
    """
    from leadline.forecast.blend import blend_runs, read_members
    from leadline.runtime.device import choose_device

    if not isinstance(runs, list | tuple) or not all(isinstance(run, str | os.PathLike) for run in runs):
        raise LeadlineError("`runs` is a list of the folders of finished runs.")
    folders = [RunFolder(Path(run).expanduser()) for run in runs]
    folder = _folder("out", out)
    members = read_members(folders, folder, force=force)
    return blend_runs(folders, members, market, choose_device(device), folder, force=force)


def backtest(
    market: Market,
    model: Models = None,
    out: PathLike | None = None,
    *,
    strategy: str | None = None,
    orders: object = None,
    positions: object = None,
    sweep: Mapping[str, Any] | Sequence[str] | None = None,
    latency: str | None = None,
    queue: str | None = None,
    maker_fee: float | None = None,
    taker_fee: float | None = None,
    multiplier: float | None = None,
    include_seen: bool = False,
    device: str = "auto",
    force: bool = False,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "Backtest":
    """Trade a strategy over a market, with queues, latency and fees, and save it in the folder `out`, if one is given.

    `model` is a forecaster, an agent or a run's folder, or for the ensemble a list of them.

        result = leadline.backtest(market, model, taker_fee=1.25, multiplier=50, sweep={"threshold": "0:1:11"})
        print(result.metrics["summary"])
    """
    from leadline.agents.loading import load_models
    from leadline.trading.backtest import Request, run_backtest
    from leadline.trading.choices import configure
    from leadline.trading.result import KIND

    folder = _folder("out", out)
    if folder:
        folder.require_free(resume=False, force=force, kind=KIND)
    costs = {
        "latency": latency,
        "queue": queue,
        "maker_fee": maker_fee,
        "taker_fee": taker_fee,
        "multiplier": multiplier,
    }
    named = {"costs": costs, "strategy.name": strategy, "backtest.include_seen": include_seen or None}
    models, tables = load_models(model, device), {"orders": orders, "positions": positions}
    request = Request.checked(configure(models, merge(config, settings, named)), models, tables, sweep, device)
    return run_backtest(market, request, folder, force=force)


def paper(
    run: Models,
    strategy: str | None = None,
    *,
    tick_size: float | None = None,
    lot_size: float | None = None,
    bars: bool = False,
    latency: str | None = None,
    queue: str | None = None,
    maker_fee: float | None = None,
    taker_fee: float | None = None,
    multiplier: float | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "Paper":
    """Open a paper account, which trades live updates by the backtest's rules.

    account = leadline.paper("runs/es", "taker", taker_fee=1.25, multiplier=50)
    orders, fills = account.step(ts, bid_px, bid_sz, ask_px, ask_sz, trades=[(4800.25, 3, "buy")])
    """
    from leadline.agents.loading import load_models
    from leadline.trading.choices import configure
    from leadline.trading.opening import open_paper

    costs = {
        "latency": latency,
        "queue": queue,
        "maker_fee": maker_fee,
        "taker_fee": taker_fee,
        "multiplier": multiplier,
    }
    named = {"costs": costs, "strategy.name": strategy, "data": {"tick_size": tick_size, "lot_size": lot_size}}
    models = load_models(run, "cpu")
    return open_paper(models, configure(models, merge(config, settings, named)), bars=bars)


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

    folder, forecaster = _folder("out", out), _folder("run", run)
    paths = [logs] if isinstance(logs, str | os.PathLike) else logs
    if paths is not None and not (
        isinstance(paths, list | tuple) and all(isinstance(own, str | os.PathLike) for own in paths)
    ):
        raise LeadlineError("`logs` is the path of a log, or a list of them.")
    named = {"algo": algo, "components": components, "steps": steps, "seed": seed}
    given = merge(
        config,
        settings,
        {"agent": named, "split.test_from": test_from, "offline.logs": paths and list(map(os.fspath, paths))},
    )
    chosen = job.configure(folder, given, forecaster, resume=resume, force=force)
    return job.train_agent(market, chosen, forecaster, choose_device(device), folder, resume=resume, force=force)


def log_actions(
    market: Market,
    model: Models = None,
    out: PathLike | None = None,
    *,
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
    from leadline.agents.loading import load_models
    from leadline.agents.offline.logs import make_log, require_free
    from leadline.trading.backtest import Request
    from leadline.trading.choices import configure

    if path := None if out is None else Path(out).expanduser():
        require_free(path, force=force)
    models = load_models(model, device)
    chosen = configure(models, merge(config, settings, {"strategy.name": strategy}))
    return make_log(
        market, Request.checked(chosen, models, {"orders": orders, "positions": positions}, None, device), path
    )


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
    from leadline.agents.arena import make_arena
    from leadline.agents.job import configure
    from leadline.forecast.forecaster import load_forecaster
    from leadline.runtime.device import choose_device, float32

    forecaster = _folder("run", run)
    chosen = configure(None, merge(config, settings), forecaster, resume=False, force=False)
    with float32():
        return make_arena(
            market, chosen, load_forecaster(forecaster, choose_device("cpu"), {}) if forecaster else None
        ).gym_env(part)


def _folder(name: str, path: PathLike | None) -> RunFolder | None:
    if not isinstance(path, str | os.PathLike | None):
        raise LeadlineError(f"`{name}` is a run's folder, not a {type(path).__name__}.")
    return None if path is None else RunFolder(Path(path).expanduser())
