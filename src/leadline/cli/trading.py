"""Commands that trade."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from leadline.cli.options import (
    COSTS,
    READING,
    STRATEGY,
    CommandSettings,
    Device,
    Files,
    Force,
    Json,
    resolve_addresses,
    with_settings,
)

if TYPE_CHECKING:
    from leadline.data.market import Market
    from leadline.trading.backtest import BacktestRequest

Runs = Annotated[
    list[Path] | None,
    Option(
        "--run", metavar="RUN", help="A forecaster or an agent. The ensemble takes several.", callback=resolve_addresses
    ),
]
Orders = Annotated[Path | None, Option(metavar="FILE", help="Replay your own orders.")]
Positions = Annotated[Path | None, Option(metavar="FILE", help="Follow your own target positions.")]


def market_and_request(
    settings: CommandSettings,
    files: Files,
    runs: Runs,
    orders: Orders,
    positions: Positions,
    device: str,
    sweep: list[str] | None = None,
) -> tuple["Market", "BacktestRequest"]:
    """Checks what is to be traded, and only then reads the files, as the first run read its own."""
    from leadline.api.arguments import load_models
    from leadline.features.cache import read_with_features
    from leadline.runs.folder import RunFolder
    from leadline.trading.backtest import BacktestRequest
    from leadline.trading.trained_models import configure

    models = load_models(runs or None, device)
    book = None
    if runs:
        from leadline.forecast.inherited_settings import book_key_of, inherited_read_settings

        settings = inherited_read_settings(RunFolder(runs[0]), settings) | settings
        book = book_key_of(RunFolder(runs[0]))
    config = configure(models, settings)
    request = BacktestRequest.checked(config, models, orders=orders, positions=positions, sweep=sweep, device=device)
    return read_with_features(files, config, book), request


@with_settings(STRATEGY, COSTS, READING)
def backtest(
    settings: CommandSettings,
    files: Files,
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="The backtest's folder.")],
    runs: Runs = None,
    orders: Orders = None,
    positions: Positions = None,
    sweep: Annotated[
        list[str] | None,
        Option(metavar="KEY=A:B:N", help="Choose among N values of a setting, on validation data. May be repeated."),
    ] = None,
    include_seen: Annotated[bool, Option("--include-seen", help="Also trade the run's in-sample events.")] = False,
    as_json: Json = False,
    force: Force = False,
    device: Device = "auto",
) -> None:
    """Trade a strategy over the files, with queues, latency and fees."""
    from leadline.cli.printing import print_backtest, print_json
    from leadline.runs.folder import RunFolder, RunOutput
    from leadline.trading.backtest import run_backtest

    folder = RunFolder(out)
    output = RunOutput("backtest", folder, force=force)
    if include_seen:
        settings["backtest.include_seen"] = True
    market, request = market_and_request(settings, files, runs, orders, positions, device, sweep)
    metrics = run_backtest(market, request, output).metrics
    if as_json:
        print_json(metrics)
    else:
        print_backtest(metrics, folder.report)
