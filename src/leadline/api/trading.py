"""Backtests, paper accounts and trading agents: all that trades in the simulator."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import pyarrow

from leadline.api import arguments
from leadline.api.arguments import (
    Models,
    PathLike,
    Timestamp,
    cost_settings,
    folder_of,
    user_settings,
    warn_of_unused_read_settings,
)
from leadline.data.market import Market
from leadline.research.registry import fetching
from leadline.runs.folder import RunOutput
from leadline.runs.settings import Settings
from leadline.runtime.messages import LeadlineError
from leadline.trading.backtest import Backtest, BacktestRequest, run_backtest
from leadline.trading.own_strategy.definition import UserStrategy, naming_strategy
from leadline.trading.paper import Paper, open_paper
from leadline.trading.portfolio import run_portfolio
from leadline.trading.trained_models import backtest_config

if TYPE_CHECKING:
    from leadline.agents.agent import Agent
    from leadline.agents.env.gym_env import GymEnv


def backtest(
    market: Market | Sequence[Market],
    run: Models = None,
    *,
    out: PathLike | None = None,
    strategy: str | UserStrategy | None = None,
    orders: object = None,
    positions: object = None,
    forecasts: object = None,
    sweep: Mapping[str, object] | Sequence[str] | None = None,
    objective: str | None = None,
    markouts: Sequence[str | int] | None = None,
    latency: str | None = None,
    queue: str | None = None,
    maker_fee: float | None = None,
    taker_fee: float | None = None,
    maker_rate: float | None = None,
    taker_rate: float | None = None,
    multiplier: float | None = None,
    contract: str | None = None,
    include_seen: bool = False,
    device: str = "auto",
    force: bool = False,
    config: PathLike | None = None,
    settings: Settings | None = None,
) -> Backtest:
    """Trades a strategy over a market, with queues, latency and fees.

    Args:
        market: What `read` returned, or a list of those: each then gets an account, and the result is their sum.
        run: A forecaster, an agent, a run's folder or a registry address; for the ensemble, a list. Events that it
            learned from are left out.
        out: The folder to save the backtest in. Without one, nothing is saved.
        strategy: `taker` (the default with a run), `maker`, `ensemble`, `random`, `momentum`, `mean-reversion`
            or `vwap`; or your own function, under `@leadline.strategy`.
        orders: Your own orders: a file, a data frame or a dict of `ts`, `side`, `qty`, `type`, `price` and `cancel_ts`.
        positions: Your own target positions, in the instrument's units: one for each event, a table of `ts` and
            `position`, or a pandas series over time.
        forecasts: A table of forecasts, as for `evaluate`, in place of a run or for an agent that learned from one.
            Only the events that it covers are traded.
        sweep: Settings to choose among on the validation part, as in `{"threshold": "0:1:11", "horizon": [30, 100]}`.
            `A:B:N` means N evenly spaced values.
        objective: What a sweep maximises: `sharpe` (the default), `net_pnl`, or `calmar`, which is the net P&L over
            the drawdown. Only settings with `backtest.min_round_trips` count, 30 by default.
        markouts: The lags at which each fill is set against the mid: durations, or counts of events or bars.
        latency: From an event's receipt until an order reaches the exchange. By default the run's, or `1ms`.
        queue: The queue model: `order-level` (the default, and `conservative` where the data has only levels),
            `conservative` or `probabilistic`.
        maker_fee: Money per contract, share or coin for a resting order's fill, 0 by default. A rebate is negative.
        taker_fee: The same for a fill that crosses the spread.
        maker_rate: A maker's fee as a share of the traded value, 0 by default: 0.0002 is 2 basis points.
        taker_rate: The same for a taker.
        multiplier: Money per point of price, for one contract. By default the data's or the run's, or else 1.
            For an inverse contract it is the size in the quote currency.
        contract: `linear` or `inverse`, where the symbol and the venue do not show it. An inverse contract's money,
            fees included, is in the coin.
        include_seen: Also trade the events that the run learned from. The result is then in-sample.
        device: `auto`, `cpu` or `cuda`.
        force: Replace a backtest that is already in `out`.
        config: The path of a TOML file of settings.
        settings: Values by `section.key`, which win over `config`. Named arguments win over both.

    Returns:
        The metrics, the fills and the equity curve.

    Examples:
        >>> result = leadline.backtest(market, model, taker_fee=1.25, multiplier=50, sweep={"threshold": "0:1:11"})
        >>> print(result.metrics["summary"])
    """
    output = RunOutput("backtest", folder_of("out", out), force=force, inputs=[config, orders, positions, forecasts])
    costs = cost_settings(locals())
    scope = {"include_seen": include_seen or None, "objective": objective, "markouts": markouts}
    with naming_strategy(strategy) as chosen:
        models = arguments.load_models(run, device)
        settings = user_settings(config, settings, costs, chosen, {"backtest": scope})
        request = BacktestRequest.checked(
            settings, models, orders=orders, positions=positions, forecasts=forecasts, sweep=sweep, device=device
        )
        if orders is None and positions is None:  # otherwise, the settings for reading apply to those tables
            warn_of_unused_read_settings(market, settings, trading=True)
        if isinstance(market, list | tuple):
            return run_portfolio(market, request, output)
        return run_backtest(cast(Market, market), request, output)


def paper(
    run: Models = None,
    strategy: str | UserStrategy | None = None,
    *,
    symbol: str | None = None,
    tick_size: float | None = None,
    lot_size: float | None = None,
    bars: bool = False,
    latency: str | None = None,
    queue: str | None = None,
    maker_fee: float | None = None,
    taker_fee: float | None = None,
    maker_rate: float | None = None,
    taker_rate: float | None = None,
    multiplier: float | None = None,
    contract: str | None = None,
    config: PathLike | None = None,
    settings: Settings | None = None,
) -> Paper:
    """Opens a paper account, which trades live updates by the backtest's rules and sends no order anywhere.

    Args:
        run: A forecaster, an agent, a run's folder or a registry address; for the ensemble, a list. None for a
            strategy that needs no forecasts.
        strategy: A built-in strategy's name or your own function, as for `backtest`.
        symbol: Which instrument it is, for a run that learned from several.
        tick_size: The price step. By default the run's, and needed without a run.
        lot_size: The size step. By default the run's, and needed without a run.
        bars: Whether an account without a run trades bars rather than a book.
        latency: From an update's receipt until an order reaches the exchange. By default the run's, or `1ms`.
        queue: The queue model: `order-level` (the default, and `conservative` where the data has only levels),
            `conservative` or `probabilistic`.
        maker_fee: Money per contract, share or coin for a resting order's fill, 0 by default. A rebate is negative.
        taker_fee: The same for a fill that crosses the spread.
        maker_rate: A maker's fee as a share of the traded value, 0 by default: 0.0002 is 2 basis points.
        taker_rate: The same for a taker.
        multiplier: Money per point of price, for one contract. By default the run's, or else 1.
            For an inverse contract it is the size in the quote currency.
        contract: `linear` or `inverse`, where the symbol and the venue do not show it. An inverse contract's money,
            fees included, is in the coin.
        config: The path of a TOML file of settings.
        settings: Values by `section.key`, which win over `config`. Named arguments win over both.

    Returns:
        The account, with no position.

    Examples:
        >>> account = leadline.paper("runs/es", "taker", taker_fee=1.25, multiplier=50)
        >>> orders, fills = account.step(ts, bid_px, bid_sz, ask_px, ask_sz, trades=[(4800.25, 3, "buy")])
    """
    costs = cost_settings(locals())
    with naming_strategy(strategy) as chosen:
        models = arguments.load_models(run, "cpu")
        settings = user_settings(
            config, settings, costs, chosen, {"data": {"symbol": symbol, "tick_size": tick_size, "lot_size": lot_size}}
        )
        return open_paper(models, backtest_config(models, settings), bars=bars)


def train_agent(
    market: Market,
    out: PathLike | None = None,
    *,
    algo: str | None = None,
    components: str | Sequence[str] | None = None,
    actions: str | None = None,
    strategy: str | UserStrategy | None = None,
    logs: PathLike | Sequence[PathLike] | None = None,
    run: PathLike | None = None,
    forecasts: object = None,
    steps: int | None = None,
    seed: int | None = None,
    test_from: Timestamp | None = None,
    latency: str | None = None,
    queue: str | None = None,
    maker_fee: float | None = None,
    taker_fee: float | None = None,
    maker_rate: float | None = None,
    taker_rate: float | None = None,
    multiplier: float | None = None,
    contract: str | None = None,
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
        actions: `positions`, or `quotes` to make a market. By default the first, unless `strategy` rests orders.
        strategy: A built-in strategy's name or your own function, which the agent imitates and then tries to improve.
        logs: The files of `log_actions` that an offline learner learns from. Without any, it gets scripted actions.
        run: The folder or registry address of a forecaster whose outputs the agent observes.
        forecasts: A table of forecasts for the agent to observe, as for `evaluate`.
        steps: The number of optimiser updates, 3,000 by default.
        seed: The random seed, 0 by default.
        test_from: Start the test part at this time, written as for `read`. By default it is the last 25%.
        latency: As for `backtest`.
        queue: As for `backtest`.
        maker_fee: As for `backtest`.
        taker_fee: As for `backtest`.
        maker_rate: As for `backtest`.
        taker_rate: As for `backtest`.
        multiplier: As for `backtest`.
        contract: As for `backtest`.
        device: `auto`, `cpu` or `cuda`.
        resume: Continue from the checkpoint in `out`.
        force: Replace a run that is already in `out`.
        config: The path of a TOML file of settings.
        settings: Values by `section.key`, which win over `config`. Named arguments win over both.

    Returns:
        The agent, with its backtest in `metrics`.

    Examples:
        >>> agent = leadline.train_agent(market, "runs/agent", algo="ppo", taker_fee=1.25)
    """
    from leadline.agents import job
    from leadline.runtime.device import choose_device

    paths = [logs] if isinstance(logs, str | os.PathLike) else logs
    if not isinstance(paths, list | tuple | None) or not all(isinstance(p, str | os.PathLike) for p in paths or ()):
        raise LeadlineError("`logs` is the path of a log, or a list of them.")
    agent = {"algo": algo, "components": components, "actions": actions, "steps": steps, "seed": seed}
    named = {"agent": agent, "split.test_from": test_from, "offline.logs": paths and list(map(os.fspath, paths))}
    costs = cost_settings(locals())
    output = RunOutput("agent", folder_of("out", out), resume, force, [config])
    with fetching(run) as fetched, naming_strategy(strategy) as chosen:
        settings = user_settings(config, settings, named, costs, chosen)
        forecaster = folder_of("run", fetched)
        agent_config = job.agent_config(settings, output, forecaster)
        warn_of_unused_read_settings(market, settings)
        return job.train_agent(
            job.observing(market, forecasts), agent_config, forecaster, choose_device(device), output
        )


def log_actions(
    market: Market,
    run: Models = None,
    *,
    out: PathLike | None = None,
    strategy: str | UserStrategy | None = None,
    orders: object = None,
    positions: object = None,
    forecasts: object = None,
    latency: str | None = None,
    queue: str | None = None,
    maker_fee: float | None = None,
    taker_fee: float | None = None,
    maker_rate: float | None = None,
    taker_rate: float | None = None,
    multiplier: float | None = None,
    contract: str | None = None,
    device: str = "auto",
    force: bool = False,
    config: PathLike | None = None,
    settings: Settings | None = None,
) -> pyarrow.Table:
    """Records what a strategy or an agent does over a whole market, for an offline learner.

    Args:
        market: What `read` returned. All of it is traded, even events that `run` learned from.
        run: A forecaster, an agent or a run's folder, as for `backtest`.
        out: The Parquet file to write. Without one, nothing is saved.
        strategy: A built-in strategy's name or your own function, as for `backtest`.
        orders: Your own orders, as for `backtest`.
        positions: Your own target positions, as for `backtest`.
        forecasts: A table of forecasts, as for `backtest`.
        latency: As for `backtest`.
        queue: As for `backtest`.
        maker_fee: As for `backtest`.
        taker_fee: As for `backtest`.
        maker_rate: As for `backtest`.
        taker_rate: As for `backtest`.
        multiplier: As for `backtest`.
        contract: As for `backtest`.
        device: `auto`, `cpu` or `cuda`.
        force: Replace the file `out` if it exists.
        config: The path of a TOML file of settings.
        settings: Values by `section.key`, which win over `config`. Named arguments win over both.

    Returns:
        A row at each change of action, with the columns `ts`, `direction`, `size`, `type` and `urgency`.

    Examples:
        >>> leadline.log_actions(market, out="momentum.parquet", strategy="momentum")
        >>> agent = leadline.train_agent(market, algo="iql", logs="momentum.parquet")
    """
    from leadline.agents.action_logs import make_log, require_writable_log

    costs = cost_settings(locals())
    if path := None if out is None else Path(out).expanduser():
        require_writable_log(path, force=force, inputs=[orders, positions, forecasts, *arguments.files_of_runs(run)])
    models = arguments.load_models(run, device)
    with naming_strategy(strategy) as chosen:
        settings = user_settings(config, settings, costs, chosen)
        request = BacktestRequest.checked(
            settings, models, orders=orders, positions=positions, forecasts=forecasts, device=device
        )
        if orders is None and positions is None:  # otherwise, the settings for reading apply to those tables
            warn_of_unused_read_settings(market, settings, trading=True)
        return make_log(market, request, path)


def gym_env(
    market: Market,
    part: str = "training",
    *,
    actions: str | None = None,
    run: PathLike | None = None,
    forecasts: object = None,
    latency: str | None = None,
    queue: str | None = None,
    maker_fee: float | None = None,
    taker_fee: float | None = None,
    maker_rate: float | None = None,
    taker_rate: float | None = None,
    multiplier: float | None = None,
    contract: str | None = None,
    config: PathLike | None = None,
    settings: Settings | None = None,
) -> "GymEnv":
    """Makes the agents' trading environment for Gymnasium, on the CPU, for learners of your own.

    Args:
        market: What `read` returned.
        part: `training` gives random episodes. `validation` and `test` are one episode each.
        actions: `positions` (the default), or `quotes` to make a market.
        run: The folder or registry address of a forecaster whose outputs join the observations.
        forecasts: A table of forecasts to observe, as for `evaluate`.
        latency: As for `backtest`.
        queue: As for `backtest`.
        maker_fee: As for `backtest`.
        taker_fee: As for `backtest`.
        maker_rate: As for `backtest`.
        taker_rate: As for `backtest`.
        multiplier: As for `backtest`.
        contract: As for `backtest`.
        config: The path of a TOML file of settings.
        settings: Values by `section.key`, which win over `config`. Named arguments win over both.

    Returns:
        The environment. An action is four choices, each counted from 0: direction, size, order type and urgency;
        or for quotes, the distances of the bid and the ask, and then their sizes.

    Examples:
        >>> env = leadline.gym_env(market, taker_fee=1.25)
        >>> observation, info = env.reset(seed=0)
        >>> observation, reward, terminated, truncated, info = env.step(env.action_space.sample())
    """
    from leadline.agents import job
    from leadline.agents.env.factory import make_env_factory
    from leadline.forecast.forecaster import load_forecaster
    from leadline.runtime.device import choose_device, default_precision

    settings = user_settings(config, settings, cost_settings(locals()), {"agent.actions": actions})
    with fetching(run) as fetched, default_precision():
        folder = folder_of("run", fetched)
        agent_config = job.agent_config(settings, RunOutput("agent"), folder)
        warn_of_unused_read_settings(market, settings, trading=True)
        forecaster = load_forecaster(folder, choose_device("cpu"), {}) if folder else None
        return make_env_factory(job.observing(market, forecasts), agent_config, forecaster).gym_env(part)
