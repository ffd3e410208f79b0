"""Commands that trade."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from leadline.cli.options import COSTS, READING, STRATEGY, Device, Files, Force, Given, Json, fetch, with_settings

if TYPE_CHECKING:
    from leadline.data.market import Market
    from leadline.trading.backtest import BacktestRequest

Runs = Annotated[
    list[Path] | None,
    Option(
        "--run", metavar="RUN", help="A forecaster's or an agent's run. The ensemble takes several.", callback=fetch
    ),
]
Orders = Annotated[Path | None, Option(metavar="FILE", help="Replay your own orders.")]
Positions = Annotated[Path | None, Option(metavar="FILE", help="Follow your own target positions.")]


def market_and_request(
    given: Given,
    files: Files,
    runs: list[Path] | None,
    tables: dict[str, Path | None],
    sweep: list[str] | None,
    device: str,
) -> tuple["Market", "BacktestRequest"]:
    from leadline.api.loading import load_models
    from leadline.features.cache import read_with_features
    from leadline.runs.folder import RunFolder
    from leadline.trading.backtest import BacktestRequest
    from leadline.trading.trained_models import configure

    models, prefer = load_models(runs or None, device), None
    if runs:
        from leadline.forecast.reading import book_key_of, inherited_read_settings

        given, prefer = inherited_read_settings(RunFolder(runs[0]), given) | given, book_key_of(RunFolder(runs[0]))
    request = BacktestRequest.checked(config := configure(models, given), models, **tables, sweep=sweep, device=device)
    return read_with_features(files, config, prefer), request


@with_settings(STRATEGY, COSTS, READING)
def backtest(
    given: Given,
    files: Files,
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="The backtest's folder.")],
    runs: Runs = None,
    orders: Orders = None,
    positions: Positions = None,
    sweep: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=A:B:N", help="Choose among N values of a setting, on the validation part. May be repeated."
        ),
    ] = None,
    include_seen: Annotated[
        bool, Option("--include-seen", help="Also trade the events that the run learned from.")
    ] = False,
    as_json: Json = False,
    force: Force = False,
    device: Device = "auto",
) -> None:
    """Trade a strategy over the files, with queues, latency and fees."""
    from leadline.cli.printing import print_backtest, print_json
    from leadline.runs.folder import RunFolder, RunOutput
    from leadline.trading.backtest import run_backtest

    folder, tables = RunFolder(out), {"orders": orders, "positions": positions}
    output = RunOutput("backtest", folder, force=force)
    given = given | ({"backtest.include_seen": True} if include_seen else {})
    metrics = run_backtest(*market_and_request(given, files, runs, tables, sweep, device), output).metrics
    if as_json:
        print_json(metrics)
    else:
        print_backtest(metrics, folder.report)
