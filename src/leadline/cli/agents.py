"""Commands for trading agents."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from leadline.cli.options import AGENT, COSTS, READING, STRATEGY, Device, Files, Force, Given, fetch, with_settings
from leadline.cli.trading import Orders, Positions, Runs, market_and_request

app = Typer(no_args_is_help=True, help="Trading agents, which learn inside the simulator.")


@app.command()
@with_settings(AGENT, COSTS, READING)
def train(
    given: Given,
    files: Files,
    out: Annotated[Path, Option("--out", "-o", metavar="RUN", help="The run's folder.")],
    run: Annotated[
        Path | None, Option("--run", metavar="RUN", help="A forecaster whose outputs the agent sees.", callback=fetch)
    ] = None,
    components: Annotated[
        list[str] | None,
        Option(
            "--with",
            metavar="NAME,...",
            help="Components: iqn, ensemble, cql, curiosity, her, moe, regime-gate, aux, vsn, grn, attention, ssm, "
            "adaptive; or none.",
        ),
    ] = None,
    logs: Annotated[
        list[Path] | None,
        Option("--log", metavar="FILE", help="Actions for iql or transformer to learn from. May be repeated."),
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue from the folder's checkpoint.")] = False,
    force: Force = False,
    device: Device = "auto",
) -> None:
    """Train an agent, and backtest it beside simple strategies on data that it never saw."""
    from leadline.agents.job import configure, train_agent
    from leadline.cli.printing import print_backtest
    from leadline.features.cache import read_with_features
    from leadline.forecast.reading import book_key_of, inherited_read_settings
    from leadline.runs.folder import RunFolder, RunOutput
    from leadline.runs.settings import merge_settings
    from leadline.runtime.device import choose_device

    folder, forecaster = RunFolder(out), RunFolder(run) if run else None
    given = merge_settings(
        None,
        given,
        {
            "agent.components": ",".join(components) if components else None,
            "offline.logs": list(map(str, logs)) if logs else None,
        },
    )
    if forecaster:
        forecaster.require_finished()
        given = inherited_read_settings(forecaster, given) | given
    output = RunOutput("agent", folder, resume, force)
    config, hardware = configure(given, output, forecaster), choose_device(device)
    known = folder if resume and folder.manifest.exists() else forecaster
    market = read_with_features(files, config, book_key_of(known) if known else None)
    print_backtest(train_agent(market, config, forecaster, hardware, output).metrics, folder.report)


@app.command()
@with_settings(STRATEGY, COSTS, READING)
def log(
    given: Given,
    files: Files,
    out: Annotated[Path, Option("--out", "-o", metavar="LOG.parquet", help="Where to write it.")],
    runs: Runs = None,
    orders: Orders = None,
    positions: Positions = None,
    force: Annotated[bool, Option("--force", help="Replace the file.")] = False,
    device: Device = "auto",
) -> None:
    """Write down what a strategy or an agent does, for an offline learner."""
    from leadline.agents.action_logs import make_log, require_writable_log

    require_writable_log(out, force=force)
    table = make_log(
        *market_and_request(given, files, runs, {"orders": orders, "positions": positions}, None, device), out
    )
    print(f"Wrote {out} (rows: {len(table):,}). Learn from it with: agent train --algo iql --log {out}")
