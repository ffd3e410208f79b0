"""Commands for trading agents."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from leadline.cli.options import (
    AGENT,
    COSTS,
    READING,
    STRATEGY,
    CommandSettings,
    Device,
    Files,
    Force,
    resolve_addresses,
    with_settings,
)
from leadline.cli.trading import Orders, Positions, Runs, market_and_request

app = Typer(no_args_is_help=True, help="Trading agents, which learn inside the simulator.")


@app.command()
@with_settings(AGENT, COSTS, READING)
def train(
    settings: CommandSettings,
    files: Files,
    out: Annotated[Path, Option("--out", "-o", metavar="RUN", help="The run's folder.")],
    run: Annotated[
        Path | None,
        Option("--run", metavar="RUN", help="A forecaster whose outputs the agent sees.", callback=resolve_addresses),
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
    from leadline.forecast.inherited_settings import book_key_of, inherited_read_settings
    from leadline.runs.folder import RunFolder, RunOutput
    from leadline.runtime.device import choose_device

    folder, forecaster = RunFolder(out), RunFolder(run) if run else None
    if components:
        settings["agent.components"] = ",".join(components)
    if logs:
        settings["offline.logs"] = list(map(str, logs))
    if forecaster:
        forecaster.require_finished()
        settings = inherited_read_settings(forecaster, settings) | settings
    output = RunOutput("agent", folder, resume, force)
    config, torch_device = configure(settings, output, forecaster), choose_device(device)
    earlier_run = folder if resume and folder.manifest.exists() else forecaster
    market = read_with_features(files, config, book_key_of(earlier_run) if earlier_run else None)
    print_backtest(train_agent(market, config, forecaster, torch_device, output).metrics, folder.report)


@app.command()
@with_settings(STRATEGY, COSTS, READING)
def log(
    settings: CommandSettings,
    files: Files,
    out: Annotated[Path, Option("--out", "-o", metavar="LOG.parquet", help="Where to write it.")],
    runs: Runs = None,
    orders: Orders = None,
    positions: Positions = None,
    force: Annotated[bool, Option("--force", help="Replace the file.")] = False,
    device: Device = "auto",
) -> None:
    """Log what a strategy or an agent does, for an offline learner."""
    from leadline.agents.action_logs import make_log, require_writable_log

    require_writable_log(out, force=force)
    market, request = market_and_request(settings, files, runs, orders, positions, device)
    table = make_log(market, request, out)
    print(f"Wrote {out} (rows: {len(table):,}). Learn from it with: agent train --algo iql --log {out}")
