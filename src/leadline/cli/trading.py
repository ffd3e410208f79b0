"""Commands that trade in the simulator: backtests, and agents."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option, Typer

from leadline.cli import options
from leadline.cli.options import CommandSettings, Device, Files, Force, Forecasts, Json, Resume, out_option, run_option
from leadline.cli.own_inputs import OwnInputs, with_own_inputs
from leadline.cli.printing import print_backtest, print_json
from leadline.runtime.messages import print_lines

if TYPE_CHECKING:
    from leadline.data.market import Market
    from leadline.trading.backtest import BacktestRequest

agent_app = Typer(no_args_is_help=True, help="Trading agents, which learn inside the simulator.")

Runs = Annotated[list[Path] | None, run_option(help="A forecaster or an agent. The ensemble takes several.")]
Orders = Annotated[Path | None, Option(metavar="FILE", help="Replay your own orders.")]
Positions = Annotated[Path | None, Option(metavar="FILE", help="Follow your own target positions.")]
_LOGS_HELP = "Actions for iql or transformer to learn from. May be repeated."
_COMPONENTS_HELP = (
    "Components: iqn, ensemble, cql, iql, curiosity, her, moe, regime-gate, aux, vsn, grn, "
    "attention, ssm, adaptive; or none."
)


def _markets_and_request(
    settings: CommandSettings,
    files: Files,
    runs: Runs,
    orders: Orders,
    positions: Positions,
    forecasts: Forecasts,
    device: str,
    sweep: list[str] | None = None,
    symbols: str | None = None,
) -> tuple[list["Market"], "BacktestRequest"]:
    """Checks what is to be traded, and only then reads the files, as the first run read its own."""
    from leadline.api.arguments import load_models
    from leadline.features.reading import read_symbols, read_with_features
    from leadline.runs.folder import RunFolder
    from leadline.trading.backtest import BacktestRequest

    models = load_models(runs or None, device)
    book = None
    if runs:
        from leadline.forecast.run import book_key_of, inherited_read_settings

        settings = inherited_read_settings(RunFolder(runs[0]), settings) | settings
        book = book_key_of(RunFolder(runs[0]))
    request = BacktestRequest.checked(
        settings, models, orders=orders, positions=positions, forecasts=forecasts, sweep=sweep, device=device
    )
    if symbols is None:
        return [read_with_features(files, request.config, book)], request
    return read_symbols(files, request.config, symbols), request


@options.with_settings(options.STRATEGY, options.SWEEPING, options.MARKOUTS, options.COSTS, options.READING)
@with_own_inputs
def backtest(
    settings: CommandSettings,
    own: OwnInputs,
    context: Context,
    files: Files,
    out: Annotated[Path, out_option(metavar="DIR", help="The backtest's folder.")],
    runs: Runs = None,
    orders: Orders = None,
    positions: Positions = None,
    forecasts: Forecasts = None,
    sweep: options.Sweep = None,
    symbols: options.Symbols = None,
    include_seen: Annotated[bool, Option("--include-seen", help="Also trade the run's in-sample events.")] = False,
    as_json: Json = False,
    force: Force = False,
    device: Device = "auto",
) -> None:
    """Trade a strategy over the files, with queues, latency and fees."""
    from leadline.runs.folder import RunFolder, RunOutput
    from leadline.trading.backtest import run_backtest
    from leadline.trading.portfolio import run_portfolio

    folder = RunFolder(out)
    output = RunOutput(
        "backtest",
        folder,
        force=force,
        inputs=[context.params["config"], orders, positions, forecasts, *own.files, *files],
    )
    settings = options.with_flags(settings, {"backtest.include_seen": include_seen})
    markets, request = _markets_and_request(settings, files, runs, orders, positions, forecasts, device, sweep, symbols)
    markets = list(map(own.add_to, markets))
    metrics = (
        run_backtest(markets[0], request, output) if symbols is None else run_portfolio(markets, request, output)
    ).metrics
    if as_json:
        print_json(metrics)
    else:
        print_backtest(metrics, folder.report)


@agent_app.command()
@options.with_settings(options.AGENT, options.COSTS, options.READING)
@with_own_inputs
def train(
    settings: CommandSettings,
    own: OwnInputs,
    context: Context,
    files: Files,
    out: Annotated[Path, out_option(metavar="RUN", help="The run's folder.")],
    run: Annotated[Path | None, run_option(help="A forecaster whose outputs the agent sees.")] = None,
    forecasts: Forecasts = None,
    components: Annotated[list[str] | None, Option("--with", metavar="NAME,...", help=_COMPONENTS_HELP)] = None,
    logs: Annotated[list[Path] | None, Option("--log", metavar="FILE", help=_LOGS_HELP)] = None,
    resume: Resume = False,
    force: Force = False,
    device: Device = "auto",
) -> None:
    """Train an agent, and backtest it beside simple strategies on data that it never saw."""
    from leadline.agents.job import agent_config, observing, train_agent
    from leadline.features.reading import read_with_features
    from leadline.forecast.run import book_key_of, inherited_read_settings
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
    output = RunOutput("agent", folder, resume, force, [context.params["config"]])
    config, torch_device = agent_config(settings, output, forecaster), choose_device(device)
    earlier_run = output.folder if resume and folder.manifest.exists() else forecaster
    market = read_with_features(files, config, book_key_of(earlier_run) if earlier_run else None)
    market = observing(own.add_to(market), forecasts)
    print_backtest(train_agent(market, config, forecaster, torch_device, output).metrics, folder.report)


@agent_app.command()
@options.with_settings(options.STRATEGY, options.COSTS, options.READING)
@with_own_inputs
def log(
    settings: CommandSettings,
    own: OwnInputs,
    files: Files,
    out: Annotated[Path, out_option(metavar="LOG.parquet", help="Where to write it.")],
    runs: Runs = None,
    orders: Orders = None,
    positions: Positions = None,
    forecasts: Forecasts = None,
    force: Annotated[bool, Option("--force", help="Replace the file.")] = False,
    device: Device = "auto",
) -> None:
    """Log what a strategy or an agent does, for an offline learner."""
    from leadline.agents.action_logs import make_log, require_writable_log
    from leadline.api.arguments import files_of_runs

    require_writable_log(
        out, force=force, inputs=[orders, positions, forecasts, *own.files, *files, *files_of_runs(runs)]
    )
    (market,), request = _markets_and_request(settings, files, runs, orders, positions, forecasts, device)
    table = make_log(own.add_to(market), request, out)
    print_lines(f"Wrote {out} (rows: {len(table):,}). Learn from it with: agent train --algo iql --log {out}")
