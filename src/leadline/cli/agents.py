"""Commands for trading agents."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from leadline.cli.options import AGENT, COSTS, READING, Device, Files, Force, Given, with_settings

app = Typer(no_args_is_help=True, help="Trading agents, which learn inside the simulator.")


@app.command()
@with_settings(AGENT, COSTS, READING)
def train(
    given: Given,
    files: Files,
    out: Annotated[Path, Option("--out", "-o", metavar="RUN", help="The run's folder.")],
    run: Annotated[
        Path | None, Option("--run", metavar="RUN", help="A forecaster whose outputs the agent sees.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue from the folder's checkpoint.")] = False,
    force: Force = False,
    device: Device = "auto",
) -> None:
    """Train an agent, and backtest it beside simple strategies on data that it never saw."""
    from leadline.agents.job import configure, train_agent
    from leadline.cli.printing import print_backtest
    from leadline.data.reading import read_market
    from leadline.forecast.reading import book_of, read_alike
    from leadline.runtime.device import choose_device
    from leadline.runtime.run_folder import RunFolder

    folder, forecaster = RunFolder(out), RunFolder(run) if run else None
    if forecaster:
        forecaster.require_finished()
        given = read_alike(forecaster, given) | given
    config, hardware = configure(folder, given, forecaster, resume=resume, force=force), choose_device(device)
    known = folder if resume and folder.manifest.exists() else forecaster
    market = read_market(files, config, book_of(known) if known else None)
    print_backtest(
        train_agent(market, config, forecaster, hardware, folder, resume=resume, force=force).metrics, folder.report
    )
