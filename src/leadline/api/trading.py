"""Backtests and paper accounts."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from leadline.api.arguments import Models, PathLike, folder_of, user_settings, warn_of_reading
from leadline.data.market import Market
from leadline.research.addresses import fetched
from leadline.runs.folder import RunOutput

if TYPE_CHECKING:
    from leadline.trading.paper import Paper
    from leadline.trading.result import Backtest


def backtest(
    market: Market,
    run: Models = None,
    *,
    out: PathLike | None = None,
    strategy: str | None = None,
    orders: object = None,
    positions: object = None,
    sweep: Mapping[str, Any] | Sequence[str] | None = None,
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
    settings: Mapping[str, Any] | None = None,
) -> "Backtest":
    """Trade a strategy over a market, with queues, latency and fees, and save it in the folder `out`, if one is given.

    `run` is a forecaster, an agent or a run's folder, or for the ensemble a list of them.

        result = leadline.backtest(market, model, taker_fee=1.25, multiplier=50, sweep={"threshold": "0:1:11"})
        print(result.metrics["summary"])
    """
    from leadline.api.loading import load_models
    from leadline.trading.backtest import BacktestRequest, run_backtest
    from leadline.trading.trained_models import configure

    output = RunOutput("backtest", folder_of("out", out), force=force)
    fees = {"maker_fee": maker_fee, "taker_fee": taker_fee, "maker_rate": maker_rate, "taker_rate": taker_rate}
    costs = {"latency": latency, "queue": queue, "multiplier": multiplier, **fees}
    named = {"costs": costs, "strategy.name": strategy, "backtest.include_seen": include_seen or None}
    models = load_models(fetched(run), device)
    given = user_settings(config, settings, named)
    request = BacktestRequest.checked(
        configure(models, given), models, orders=orders, positions=positions, sweep=sweep, device=device
    )
    if orders is None and positions is None:  # those are read now
        warn_of_reading(market, given, trading=True)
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
    settings: Mapping[str, Any] | None = None,
) -> "Paper":
    """Open a paper account, which trades live updates by the backtest's rules.

    account = leadline.paper("runs/es", "taker", taker_fee=1.25, multiplier=50)
    orders, fills = account.step(ts, bid_px, bid_sz, ask_px, ask_sz, trades=[(4800.25, 3, "buy")])
    """
    from leadline.api.loading import load_models
    from leadline.trading.paper import open_paper
    from leadline.trading.trained_models import configure

    fees = {"maker_fee": maker_fee, "taker_fee": taker_fee, "maker_rate": maker_rate, "taker_rate": taker_rate}
    costs = {"latency": latency, "queue": queue, "multiplier": multiplier, **fees}
    named = {"costs": costs, "strategy.name": strategy, "data": {"tick_size": tick_size, "lot_size": lot_size}}
    models = load_models(fetched(run), "cpu")
    return open_paper(models, configure(models, user_settings(config, settings, named)), bars=bars)
