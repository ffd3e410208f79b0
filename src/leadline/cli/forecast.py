"""Commands that train and use the forecaster."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from leadline.cli.options import FORECASTER, READING, CommandSettings, Device, Files, Force, Json, Run, with_settings
from leadline.runtime.errors import LeadlineError

if TYPE_CHECKING:
    from leadline.data.market import Market
    from leadline.forecast.forecaster import Forecaster

_DEMO_EVENTS = 200_000
_DEMO_COSTS = {"costs": {"multiplier": 50, "maker_fee": 0.5, "taker_fee": 1.25}}  # a tick is then worth 12.50
_DEMO_FILE = "synthetic.mbp-10.dbn.zst"


@with_settings(FORECASTER)
def demo(
    settings: CommandSettings,
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="The run's folder.")] = Path("runs/demo"),
    edge: Annotated[float, Option(help="The planted edge, from 0 (a random walk) to 1.")] = 1.0,
    force: Force = False,
    device: Device = "auto",
) -> None:
    """Train and backtest on a built-in synthetic market."""
    from leadline.api.trading import backtest
    from leadline.cli.printing import print_backtest, print_run
    from leadline.data.synthetic import synthetic_market, write_dbn
    from leadline.forecast.job import configure, train_forecaster
    from leadline.runs.folder import RunFolder, RunOutput
    from leadline.runtime.device import choose_device

    folder, backtest_folder = RunFolder(out), RunFolder(out / "backtest")
    output = RunOutput("forecaster", folder, force=force)
    config = configure(settings, output)
    backtest_folder.require_writable("backtest", resume=False, force=force)
    market = synthetic_market(config.data.max_events or _DEMO_EVENTS, edge=edge, seed=config.train.seed)
    model = train_forecaster(market, config, choose_device(device), output)
    write_dbn(market, out / _DEMO_FILE)
    print_run(model.metrics, folder.report)
    result = backtest(market, model, out=backtest_folder.path, device=device, force=force, settings=_DEMO_COSTS)
    print_backtest(result.metrics, backtest_folder.report)
    print(f"Synthetic data, to try the other commands on: {out / _DEMO_FILE}")


@with_settings(READING, FORECASTER)
def train(
    settings: CommandSettings,
    files: Files,
    out: Annotated[Path, Option("--out", "-o", metavar="RUN", help="The run's folder.")],
    resume: Annotated[bool, Option("--resume", help="Continue from the folder's checkpoint.")] = False,
    init: Annotated[Path | None, Option(metavar="RUN", help="Start from this run's weights and settings.")] = None,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also write the telemetry for TensorBoard.")] = False,
    force: Force = False,
    device: Device = "auto",
) -> None:
    """Train a forecaster, and score it beside the baselines on data that it never saw."""
    from leadline.cli.printing import print_run
    from leadline.features.cache import read_with_features
    from leadline.forecast.inherited_settings import book_key_of
    from leadline.forecast.job import configure, train_forecaster
    from leadline.runs.folder import RunFolder, RunOutput
    from leadline.runtime.device import choose_device

    folder = RunFolder(out)
    if init:
        settings["train.init"] = str(init)
    if tensorboard:
        settings["train.tensorboard"] = True
    output = RunOutput("forecaster", folder, resume, force)
    config, torch_device = configure(settings, output), choose_device(device)
    book = None
    if config.train.init:
        resuming = resume and folder.checkpoint.exists()
        book = book_key_of(folder if resuming else RunFolder(Path(config.train.init).expanduser()))
    model = train_forecaster(read_with_features(files, config, book), config, torch_device, output)
    print_run(model.metrics, folder.report)


@with_settings(READING)
def evaluate(settings: CommandSettings, run: Run, files: Files, as_json: Json = False, device: Device = "auto") -> None:
    """Score a run on files. Events that it learned from are left out."""
    from leadline.cli.printing import print_json, print_scores

    model, market = _load_and_read(run, files, device, settings)
    (print_json if as_json else print_scores)(model.evaluate(market))


@with_settings(READING)
def predict(
    settings: CommandSettings,
    run: Run,
    files: Files,
    out: Annotated[Path, Option("--out", "-o", metavar="OUT.parquet", help="The file to write.")],
    device: Device = "auto",
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a run's forecasts for every event, as Parquet."""
    import pyarrow.parquet

    from leadline.runtime.files import atomic_write, require_absent

    if out.suffix.lower() not in (".parquet", ".pq"):
        raise LeadlineError(f"{out}: forecasts are written as Parquet. Give a name that ends in .parquet.")
    if out.resolve() in [file.resolve() for file in files]:
        raise LeadlineError(f"{out} is one of the files to read. Write the forecasts to another.")
    require_absent(out, force=force)
    model, market = _load_and_read(run, files, device, settings)
    table = model.predict(market)
    with atomic_write(out) as file:
        pyarrow.parquet.write_table(table, file)
    print(f"Wrote {len(table):,} forecasts for {'synthetic data' if market.synthetic else market.symbol} to {out}")


def _load_and_read(
    run: Path, files: list[Path], device: str, settings: CommandSettings
) -> tuple["Forecaster", "Market"]:
    from leadline.forecast.inherited_settings import load_and_read
    from leadline.runs.folder import RunFolder
    from leadline.runtime.device import choose_device

    return load_and_read(RunFolder(run), files, choose_device(device), settings)
