"""Backtests and paper accounts."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from leadline.api.arguments import Models, PathLike, folder_of, load_models, user_settings, warn_of_unused_read_settings
from leadline.data.market import Market
from leadline.research.registry import fetch_runs
from leadline.runs.folder import RunOutput
from leadline.runs.settings import Settings

if TYPE_CHECKING:
    from leadline.trading.backtest import Backtest
    from leadline.trading.paper import Paper


def backtest(
    market: Market,
    run: Models = None,
    *,
    out: PathLike | None = None,
    strategy: str | None = None,
    orders: object = None,
    positions: object = None,
    sweep: Mapping[str, object] | Sequence[str] | None = None,
    latency: str | None = None,
    queue: str | None = None,
    maker_fee: float | None = None,
    taker_fee: float | None = None,
    maker_rate: float | None = None,
    taker_rate: float | None = None,
    multiplier: float | None = None,
    include_seen: bool = False,
    device: str = "auto",
    force: bool = False,
    config: PathLike | None = None,
    settings: Settings | None = None,
) -> "Backtest":
    """Trades a strategy over a market, with queues, latency and fees.

    Args:
        market: What `read` returned.
        run: A forecaster, an agent, a run's folder or a registry address; for the ensemble, a list. Events that it
            learned from are left out.
        out: The folder to save the backtest in. Without one, nothing is saved.
        strategy: `taker` (the default with a run), `maker`, `ensemble`, `random`, `momentum`, `mean-reversion`
            or `vwap`.
        orders: Your own orders: a file or a data frame of `ts`, `side`, `qty`, `type`, `price` and `cancel_ts`.
        positions: Your own target positions, in the instrument's units: one for each event, a table of `ts` and
            `position`, or a pandas series over time.
        sweep: Settings to choose among on the validation part, as in `{"threshold": "0:1:11", "horizon": [30, 100]}`.
            `A:B:N` means N evenly spaced values.
        latency: From an event's receipt until an order reaches the exchange. By default the run's, or `1ms`.
        queue: The queue model: `conservative` (the default) or `probabilistic`.
        maker_fee: Money per contract, share or coin for a resting order's fill, 0 by default. A rebate is negative.
        taker_fee: The same for a fill that crosses the spread.
        maker_rate: A maker's fee as a share of the traded value, 0 by default: 0.0002 is 2 basis points.
        taker_rate: The same for a taker.
        multiplier: Money per point of price, for one contract. By default the data's or the run's, or else 1.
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
    from leadline.trading.backtest import BacktestRequest, run_backtest
    from leadline.trading.trained_models import configure

    output = RunOutput("backtest", folder_of("out", out), force=force)
    fees = {"maker_fee": maker_fee, "taker_fee": taker_fee, "maker_rate": maker_rate, "taker_rate": taker_rate}
    costs = {"latency": latency, "queue": queue, "multiplier": multiplier, **fees}
    named = {"costs": costs, "strategy.name": strategy, "backtest.include_seen": include_seen or None}
    models = load_models(fetch_runs(run), device)
    settings = user_settings(config, settings, named)
    request = BacktestRequest.checked(
        configure(models, settings), models, orders=orders, positions=positions, sweep=sweep, device=device
    )
    if orders is None and positions is None:  # otherwise, the settings for reading apply to those tables
        warn_of_unused_read_settings(market, settings, trading=True)
    return run_backtest(market, request, output)


def paper(
    run: Models = None,
    strategy: str | None = None,
    *,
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
    config: PathLike | None = None,
    settings: Settings | None = None,
) -> "Paper":
    """Opens a paper account, which trades live updates by the backtest's rules and sends no order anywhere.

    Args:
        run: A forecaster, its folder or a registry address; for the ensemble, a list. None for a strategy that needs
            no forecasts.
        strategy: A built-in strategy's name, as for `backtest`.
        tick_size: The price step. By default the run's, and needed without a run.
        lot_size: The size step. By default the run's, and needed without a run.
        bars: Whether an account without a run trades bars rather than a book.
        latency: From an update's receipt until an order reaches the exchange. By default the run's, or `1ms`.
        queue: The queue model: `conservative` (the default) or `probabilistic`.
        maker_fee: Money per contract, share or coin for a resting order's fill, 0 by default. A rebate is negative.
        taker_fee: The same for a fill that crosses the spread.
        maker_rate: A maker's fee as a share of the traded value, 0 by default: 0.0002 is 2 basis points.
        taker_rate: The same for a taker.
        multiplier: Money per point of price, for one contract. By default the run's, or else 1.
        config: The path of a TOML file of settings.
        settings: Values by `section.key`, which win over `config`. Named arguments win over both.

    Returns:
        The account, with no position.

    Examples:
        >>> account = leadline.paper("runs/es", "taker", taker_fee=1.25, multiplier=50)
        >>> orders, fills = account.step(ts, bid_px, bid_sz, ask_px, ask_sz, trades=[(4800.25, 3, "buy")])
    """
    from leadline.trading.paper import open_paper
    from leadline.trading.trained_models import configure

    fees = {"maker_fee": maker_fee, "taker_fee": taker_fee, "maker_rate": maker_rate, "taker_rate": taker_rate}
    costs = {"latency": latency, "queue": queue, "multiplier": multiplier, **fees}
    named = {"costs": costs, "strategy.name": strategy, "data": {"tick_size": tick_size, "lot_size": lot_size}}
    models = load_models(fetch_runs(run), "cpu")
    return open_paper(models, configure(models, user_settings(config, settings, named)), bars=bars)
