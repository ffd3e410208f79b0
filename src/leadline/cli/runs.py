"""Commands that work on finished runs."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from leadline.cli.options import READING, CommandSettings, Device, Force, Json, with_settings
from leadline.runtime.errors import LeadlineError


def report(
    run: Annotated[Path, Argument(metavar="RUN", help="A finished folder of any kind.", show_default=False)],
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="FILE.html", help="By default, the run's report.html.")
    ] = None,
) -> None:
    """Write the report of a run, a backtest, a validation or a study again."""
    import json

    from leadline.report.backtest import backtest_report
    from leadline.report.forecast import forecast_report
    from leadline.report.study import study_report
    from leadline.report.validation import validation_report
    from leadline.runs.folder import RunFolder
    from leadline.runtime.files import parsing, write_text

    _require_html(out)
    folder = RunFolder(run)
    folder.require_finished()
    metrics: Any = folder.read_metrics()  # its layout depends on the kind of run
    if folder.kind in ("backtest", "agent", "validation"):
        with parsing(folder.charts):
            charts = json.loads(folder.charts.read_bytes())
    with parsing(folder.metrics):
        match folder.kind:
            case "backtest" | "agent":
                page = backtest_report(metrics, charts)
            case "validation":
                page = validation_report(metrics, charts)
            case "study":
                page = study_report(metrics)
            case _:
                page = forecast_report(metrics, folder.read_telemetry())
        summary = metrics["summary"]
    write_text(out or folder.report, page)
    print(f"{summary}\nReport: {out or folder.report}")


def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Finished runs.", show_default=False)],
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="FILE.html", help="By default compare.html, or none with --json.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print and plot runs side by side."""
    from leadline.cli.printing import print_comparison, print_json
    from leadline.forecast.scoring.comparison import compare_runs
    from leadline.report.comparison import comparison_report
    from leadline.runs.folder import RunFolder
    from leadline.runtime.files import write_text

    _require_html(out)
    comparison = compare_runs([RunFolder(run) for run in runs])
    if out or not as_json:
        out = out or Path("compare.html")
        write_text(out, comparison_report(comparison))
    if as_json:
        print_json(comparison)
    else:
        print_comparison(comparison)
        print(f"Charts: {out}")


@with_settings(READING)
def blend(
    settings: CommandSettings,
    paths: Annotated[
        list[Path], Argument(metavar="RUN... FILE...", help="The runs, and the files that they were trained on.")
    ],
    out: Annotated[Path, Option("--out", "-o", metavar="RUN", help="The blend's folder.")],
    force: Force = False,
    device: Device = "auto",
) -> None:
    """Blend runs into one forecaster, with weights from their validation part."""
    from leadline.cli.printing import print_run
    from leadline.features.cache import read_with_features
    from leadline.forecast.blend import blend_runs, data_settings, read_members
    from leadline.forecast.config import ForecastConfig
    from leadline.forecast.inherited_settings import book_key_of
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
    output = RunOutput("forecaster", folder, force=force)
    if not files:
        raise LeadlineError("After the runs, give the files that they were trained on.")
    torch_device = choose_device(device)
    config = build_config(ForecastConfig, data_settings(runs[0]), for_reading)
    market = read_with_features(files, config, book_key_of(runs[0]))
    print_run(blend_runs(runs, members, market, torch_device, output).metrics, folder.report)


def _require_html(out: Path | None) -> None:
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise LeadlineError(f"{out}: give the report a name that ends in .html.")
