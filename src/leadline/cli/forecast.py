"""Commands that train, blend and use forecasters."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from leadline.cli import options
from leadline.cli.options import CommandSettings, Device, Files, Force, Json, Resume, Run, out_option
from leadline.cli.own_inputs import OwnInputs, with_own_inputs
from leadline.cli.printing import print_json, print_run, print_scores
from leadline.cli.runs import require_report_file, write_report
from leadline.runs.ownership import require_replaceable
from leadline.runtime.files import atomic_write
from leadline.runtime.messages import LeadlineError, print_lines

_EVALUATE_HELP = "A run, models:/NAME@ALIAS or a table of forecasts, and then data files."
_BLEND_HELP = "The runs, and the files that they were trained on."


@options.with_settings(options.READING, options.FORECASTER)
@with_own_inputs
def train(
    settings: CommandSettings,
    own: OwnInputs,
    context: Context,
    files: Files,
    out: Annotated[Path, out_option(metavar="RUN", help="The run's folder.")],
    symbols: Annotated[str | None, Option(metavar="A,B,C|all", help="Train one model on all of these.")] = None,
    resume: Resume = False,
    init: Annotated[Path | None, Option(metavar="RUN", help="Start from this run's weights and settings.")] = None,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also write the telemetry for TensorBoard.")] = False,
    force: Force = False,
    device: Device = "auto",
) -> None:
    """Train a forecaster, and score it beside the baselines on data that it never saw."""
    from leadline.features.reading import read_symbols, read_with_features
    from leadline.forecast.job import forecast_config, train_forecaster
    from leadline.forecast.run import book_key_of
    from leadline.runs.folder import RunFolder, RunOutput
    from leadline.runtime.device import choose_device

    folder = RunFolder(out)
    settings = options.with_flags(settings, {"train.init": init and str(init), "train.tensorboard": tensorboard})
    output = RunOutput("forecaster", folder, resume, force, [context.params["config"]])
    config, torch_device = forecast_config(settings, output), choose_device(device)
    book = None
    if config.train.init:
        book = book_key_of(output.resume_from or RunFolder(Path(config.train.init).expanduser()))
    if symbols is None:
        model = train_forecaster(own.add_to(read_with_features(files, config, book)), config, torch_device, output)
    else:
        model = train_forecaster([*map(own.add_to, read_symbols(files, config, symbols))], config, torch_device, output)
    print_run(model.metrics, folder.report)


@options.with_settings({"split.test_from": ("TIME", "Score a table from this date or time on.")}, options.READING)
@with_own_inputs
def evaluate(
    settings: CommandSettings,
    own: OwnInputs,
    paths: Annotated[list[Path], options.positional(metavar="RUN FILE...", help=_EVALUATE_HELP)],
    forecasts: options.Forecasts = None,
    out: Annotated[Path | None, out_option(metavar="FILE.html", help="Also write a report.")] = None,
    as_json: Json = False,
    device: Device = "auto",
) -> None:
    """Score a run, or a table of forecasts, on files. Events that a run learned from are left out."""
    from leadline.api.arguments import is_table_of_forecasts
    from leadline.features.reading import read_with_features
    from leadline.forecast.config import ForecastConfig
    from leadline.forecast.forecaster import load_and_read
    from leadline.forecast.table_scores import evaluate_table
    from leadline.report.forecast import scores_report
    from leadline.runs.folder import RunFolder
    from leadline.runs.settings import build_config
    from leadline.runtime.device import choose_device

    require_report_file(out)
    source, *files = [forecasts, *paths] if forecasts else paths
    if not files:
        raise LeadlineError("After the run or the table of forecasts, give the files to score it on.")
    if is_table := bool(forecasts) or is_table_of_forecasts(source):
        config = build_config(ForecastConfig, settings)
        scores = evaluate_table(own.add_to(read_with_features(files, config)), source, config, choose_device(device))
    else:
        model, market = load_and_read(
            RunFolder(options.resolve_addresses(source)), files, choose_device(device), settings
        )
        scores = model.evaluate(own.add_to(market))
    if out:
        write_report(out, scores_report(scores))
    if as_json:
        print_json(scores)
    else:
        print_scores(scores, is_table=is_table)


@options.with_settings(options.READING)
@with_own_inputs
def predict(
    settings: CommandSettings,
    own: OwnInputs,
    run: Run,
    files: Files,
    out: Annotated[Path, out_option(metavar="OUT.parquet", help="The file to write.")],
    device: Device = "auto",
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a run's forecasts for every event, as Parquet."""
    if out.suffix.lower() not in (".parquet", ".pq"):
        raise LeadlineError(f"{out}: forecasts are written as Parquet. Give a name that ends in .parquet.")
    require_replaceable(out, force=force, inputs=[*files, *own.files])
    import pyarrow.parquet

    from leadline.forecast.forecaster import load_and_read
    from leadline.runs.folder import RunFolder
    from leadline.runtime.device import choose_device

    model, market = load_and_read(RunFolder(run), files, choose_device(device), settings)
    table = model.predict(own.add_to(market))
    require_replaceable(out, force=force, sources=market.sources)
    with atomic_write(out) as file:
        pyarrow.parquet.write_table(table, file)
    subject = "synthetic data" if market.synthetic else market.symbol
    print_lines(f"Wrote {len(table):,} forecasts for {subject} to {out}")


def export(
    run: Run,
    out: Annotated[Path, out_option(metavar="DIR", help="The folder to write the sources into.")],
    name: Annotated[str, Option(help="The library's name, which starts each of its C names.")] = "leadline",
    symbol: Annotated[str | None, Option(metavar="NAME", help="The instrument, for a run on several.")] = None,
    tick_size: Annotated[float | None, Option(metavar="NUMBER", help="The price step. By default the run's.")] = None,
    force: Annotated[bool, Option("--force", help="Replace the files of an earlier export.")] = False,
) -> None:
    """Write a run as a C library that goes from a raw book to forecasts, with no Python."""
    from leadline.api.arguments import load_models
    from leadline.data.io.file_names import listed
    from leadline.forecast.forecaster import Forecaster
    from leadline.forecast.live.export import export_library

    (model,) = load_models(run, "cpu")
    if not isinstance(model, Forecaster):
        raise LeadlineError(f"{run}: this run is an agent's, and only a forecaster can be exported.")
    if symbol and symbol not in (known := model.provenance.symbols) and not tick_size:
        raise LeadlineError(f"The run learned from {listed(known)}, not {symbol}. Give that one's --tick-size too.")
    export_library(model.stream_spec(symbol, tick_size, None), out, name, force=force)
    print_lines(f"Wrote the library to {out}. Its interface is include/{name}.h, and CMakeLists.txt builds it.")


@options.with_settings(options.READING)
@with_own_inputs
def blend(
    settings: CommandSettings,
    own: OwnInputs,
    context: Context,
    paths: Annotated[list[Path], Argument(metavar="RUN... FILE...", help=_BLEND_HELP)],
    out: Annotated[Path, out_option(metavar="RUN", help="The blend's folder.")],
    force: Force = False,
    device: Device = "auto",
) -> None:
    """Blend runs into one forecaster, with weights from their validation part."""
    from leadline.features.reading import read_with_features
    from leadline.forecast.blend import blend_runs, data_settings, read_members
    from leadline.forecast.config import ForecastConfig
    from leadline.forecast.run import book_key_of
    from leadline.runs.folder import RunFolder, RunOutput
    from leadline.runs.settings import READ_PREFIXES, TunedName, build_config
    from leadline.runtime.device import choose_device

    # A vendor's download may hold a manifest.json too, so the settings tell a run apart.
    runs = [run for run in map(RunFolder, paths) if run.config.is_file() and run.manifest.is_file()]
    files = [path for path in paths if path not in [run.path for run in runs]]
    for_reading = {name: value for name, value in settings.items() if name.startswith(READ_PREFIXES)}
    if fixed := [name for name in settings if name not in for_reading and not isinstance(name, TunedName)]:
        raise LeadlineError(f"A blend takes {fixed[0]} from its runs. Leave it out.")
    if missing := [path for path in files if not path.exists() and not set("*?[") & set(str(path))]:
        raise LeadlineError(f"{missing[0]}: no such run or file.")
    folder = RunFolder(out)
    members = read_members(runs, folder)
    output = RunOutput("forecaster", folder, force=force, inputs=[context.params["config"]])
    if not files:
        raise LeadlineError("After the runs, give the files that they were trained on.")
    torch_device = choose_device(device)
    config = build_config(ForecastConfig, data_settings(runs[0]), for_reading)
    market = own.add_to(read_with_features(files, config, book_key_of(runs[0])))
    print_run(blend_runs(runs, members, market, torch_device, output).metrics, folder.report)
