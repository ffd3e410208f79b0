"""Commands that trade."""

from pathlib import Path
from typing import Annotated

from typer import Option

from leadline.cli.options import COSTS, READING, STRATEGY, Device, Files, Force, Given, Json, with_settings


@with_settings(STRATEGY, COSTS, READING)
def backtest(
    given: Given,
    files: Files,
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="The backtest's folder.")],
    runs: Annotated[
        list[Path] | None,
        Option("--run", metavar="RUN", help="A forecaster's or an agent's run. The ensemble takes several."),
    ] = None,
    orders: Annotated[Path | None, Option(metavar="FILE", help="Replay your own orders.")] = None,
    positions: Annotated[Path | None, Option(metavar="FILE", help="Follow your own target positions.")] = None,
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
    from leadline.agents.loading import load_models
    from leadline.cli.printing import print_backtest, print_json
    from leadline.data.reading import read_market
    from leadline.runtime.run_folder import RunFolder
    from leadline.trading.backtest import Request, run_backtest
    from leadline.trading.choices import configure
    from leadline.trading.result import KIND

    folder, prefer = RunFolder(out), None
    folder.require_free(resume=False, force=force, kind=KIND)
    models = load_models(runs or None, device)
    if runs:
        from leadline.forecast.reading import book_of, read_alike

        given, prefer = read_alike(RunFolder(runs[0]), given) | given, book_of(RunFolder(runs[0]))
    config = configure(models, given | ({"backtest.include_seen": True} if include_seen else {}))
    request = Request.checked(config, models, {"orders": orders, "positions": positions}, sweep, device)
    metrics = run_backtest(read_market(files, config, prefer), request, folder, force=force).metrics
    if as_json:
        print_json(metrics)
    else:
        print_backtest(metrics, folder.report)
