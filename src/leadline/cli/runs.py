"""Commands that work on finished runs: their reports, and the model registry."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, Typer

from leadline.cli.options import CommandSettings, Force, Json, out_option, positional, with_settings
from leadline.cli.own_inputs import OwnInputs, with_own_inputs
from leadline.cli.printing import print_comparison, print_json, print_models, print_trading_comparison
from leadline.runs.ownership import require_replaceable
from leadline.runtime.files import parsing, write_text
from leadline.runtime.messages import LeadlineError, print_lines

if TYPE_CHECKING:
    from leadline.runs.folder import RunFolder
    from leadline.runs.schemas import ForecastScores

models_app = Typer(no_args_is_help=True, help="Versions and aliases of trained models, in MLflow's registry.")

_CHARTS_HELP = "By default compare.html, or none with --json."
_DATA_HELP = "The files to score any tables on. May be repeated."
_LOCATION_HELP = "A SQLite file or a PostgreSQL URL. By default LEADLINE_REGISTRY, or your own file."
Location = Annotated[str | None, Option("--registry", metavar="URL", help=_LOCATION_HELP)]


def report(
    run: Annotated[Path, positional(metavar="RUN", help="A finished folder of any kind.")],
    out: Annotated[Path | None, out_option(metavar="FILE.html", help="By default, the run's report.html.")] = None,
) -> None:
    """Write the report of a run, a backtest, a validation or a study again."""
    from leadline.report import backtest, forecast, research
    from leadline.runs.folder import RunFolder

    require_report_file(out)
    folder = RunFolder(run)
    folder.require_finished()
    metrics: Any = folder.read_metrics()  # its layout depends on the kind of run
    if folder.kind in ("backtest", "agent", "validation"):
        with parsing(folder.charts):
            charts = json.loads(folder.charts.read_bytes())
    with parsing(folder.metrics):
        match folder.kind:
            case "backtest" | "agent":
                page = backtest.backtest_report(metrics, charts)
            case "validation":
                page = research.validation_report(metrics, charts)
            case "study":
                page = research.study_report(metrics)
            case _:
                page = forecast.forecast_report(metrics, folder.read_telemetry())
        summary = metrics["summary"]
    write_report(out or folder.report, page)
    print_lines(summary, f"Report: {out or folder.report}")


@with_settings()
@with_own_inputs
def compare(
    settings: CommandSettings,
    own: OwnInputs,
    runs: Annotated[
        list[Path], positional(metavar="RUN...", help="Forecasters and tables of forecasts, or agents and backtests.")
    ],
    data: Annotated[list[Path] | None, Option(metavar="FILE", help=_DATA_HELP)] = None,
    out: Annotated[Path | None, out_option(metavar="FILE.html", help=_CHARTS_HELP)] = None,
    as_json: Json = False,
) -> None:
    """Print and plot runs side by side."""
    from leadline.forecast.scoring.comparison import compare_runs
    from leadline.report.forecast import comparison_report
    from leadline.runs.folder import RunFolder

    require_report_file(out)
    folders, tables = [RunFolder(run) for run in runs if not run.is_file()], [run for run in runs if run.is_file()]
    if bool(tables) != bool(data):
        raise LeadlineError("A table of forecasts is scored on the files of --data, and runs alone need none.")
    out = out or (None if as_json else Path("compare.html"))
    if not tables and all(folder.manifest.exists() and folder.kind in ("agent", "backtest") for folder in folders):
        return _compare_trading(folders, out, as_json=as_json)
    comparison = compare_runs(folders, _table_scores(tables, data, folders[:1], settings, own) if data else None)
    if out:
        write_report(out, comparison_report(comparison))
    if as_json:
        print_json(comparison)
    else:
        print_comparison(comparison)
        print_lines(f"Charts: {out}")


def _compare_trading(folders: list["RunFolder"], out: Path | None, *, as_json: bool) -> None:
    from leadline.report.trading_comparison import trading_comparison_report
    from leadline.trading.comparison import compare_trading

    comparison, charts = compare_trading(folders)
    if out:
        write_report(out, trading_comparison_report(comparison, charts))
    if as_json:
        print_json(comparison)
    else:
        print_trading_comparison(comparison)
        print_lines(f"Charts: {out}")


def _table_scores(
    tables: list[Path], files: list[Path], runs: list["RunFolder"], settings: CommandSettings, own: OwnInputs
) -> dict[str, "ForecastScores"]:
    """Beside a run, the files are read as it read its own, and the tables are scored on its test part."""
    from leadline.data.market import iso
    from leadline.features.reading import read_with_features
    from leadline.forecast.blend import data_settings
    from leadline.forecast.config import ForecastConfig
    from leadline.forecast.run import book_key_of, checked_manifest
    from leadline.forecast.table_scores import evaluate_table
    from leadline.runs.settings import build_config
    from leadline.runtime.device import choose_device

    config, book = build_config(ForecastConfig, settings), None
    for run in runs:
        run.require_finished()
        test_from = {"split.test_from": iso(checked_manifest(run)["data"]["test_from_ts"])}
        config, book = build_config(ForecastConfig, data_settings(run), test_from, settings), book_key_of(run)
    market = own.add_to(read_with_features(files, config, book))
    return {str(table): evaluate_table(market, table, config, choose_device("cpu")) for table in tables}


def write_report(path: Path, page: str) -> None:
    require_replaceable(path, force=True)
    write_text(path, page)


def require_report_file(out: Path | None) -> None:
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise LeadlineError(f"{out}: give the report a name that ends in .html.")


@models_app.command()
def register(
    run: Annotated[Path, positional(metavar="RUN", help="A forecaster's or an agent's folder.")],
    name: Annotated[str | None, Option("--name", metavar="NAME", help="By default the folder's.")] = None,
    alias: Annotated[str | None, Option("--alias", metavar="ALIAS", help="Also promote it to this.")] = None,
    location: Location = None,
) -> None:
    """Store a finished run as a model's next version."""
    from leadline.research.registry import open_registry, require_valid_names
    from leadline.runs.folder import RunFolder

    folder = RunFolder(run)
    folder.require_finished()
    if folder.kind not in ("forecaster", "agent"):
        raise LeadlineError(f"{run} holds a {folder.kind}, and no model. Give what `train` or `agent train` wrote.")
    name = run.resolve().name if name is None else name
    require_valid_names(name, alias)
    with open_registry(location, create=True) as registry:
        version, is_new = registry.register(folder, name)
        address = f"models:/{name}/{version['version']}"
        print_lines(f"{run} is {'now' if is_new else 'already'} {address}, in {registry.location}")
        if alias:
            print_lines(registry.promote(version, alias))


@models_app.command("list")
def list_(
    name: Annotated[str | None, positional(metavar="[NAME]", help="By default all.")] = None,
    as_json: Json = False,
    location: Location = None,
) -> None:
    """List versions with their aliases and scores. With --json, also their settings and data hashes."""
    from leadline.research.registry import list_models

    (print_json if as_json else print_models)(list_models(location, name))


@models_app.command()
def promote(
    name: Annotated[str, positional(metavar="NAME")],
    version: Annotated[str, positional(metavar="VERSION", help="A number, or latest.")],
    alias: Annotated[str, Option("--alias", metavar="ALIAS")] = "champion",
    location: Location = None,
) -> None:
    """Point an alias at a version."""
    from leadline.research.registry import open_registry, require_valid_names

    require_valid_names(name, alias)
    with open_registry(location) as registry:
        print_lines(registry.promote(registry.find(f"{name}/{version}"), alias))


@models_app.command()
def pull(
    model: Annotated[str, positional(metavar="models:/NAME@ALIAS", help="Or models:/NAME/VERSION.")],
    out: Annotated[Path, out_option(metavar="RUN", help="The folder to write.")],
    force: Force = False,
    location: Location = None,
) -> None:
    """Write a registered version out as a run's folder."""
    from leadline.research.registry import open_registry
    from leadline.runs.folder import RunFolder, RunOutput

    with open_registry(location) as registry:
        version = registry.find(model)
        bundle = registry.read_bundle(version)
    output = RunOutput(version["kind"], RunFolder(out), force=force)
    with output.locked(sources=()):
        assert output.folder
        output.folder.remove_run(version["kind"])
        output.folder.unzip(bundle)
    print_lines(f"Wrote models:/{version['name']}/{version['version']} to {out}")
