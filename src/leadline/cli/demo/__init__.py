"""The command that shows the whole job on a synthetic market."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from leadline.cli import options
from leadline.cli.options import CommandSettings, Device, Force, out_option
from leadline.cli.printing import print_backtest, print_run, print_validation
from leadline.runs.ownership import require_replaceable
from leadline.runtime.files import write_text
from leadline.runtime.messages import note, print_lines

if TYPE_CHECKING:
    from leadline.data.market import Market
    from leadline.forecast.forecaster import Forecaster

_EVENTS = 200_000
_COSTS = {"costs": {"multiplier": 50, "maker_fee": 0.5, "taker_fee": 1.25}}  # a tick is then worth 12.50
_SWEEP = {"entry_ticks": "0.75:1.75:5", "exit_ticks": "-0.5:0.5:3"}
_DATA_FILE, _STRATEGY_FILE = "synthetic.mbp-10.dbn.zst", "strategy.py"


@options.with_settings(options.FORECASTER)
def demo(
    settings: CommandSettings,
    context: Context,
    out: Annotated[Path, out_option(metavar="DIR", help="The run's folder.")] = Path("runs/demo"),
    edge: Annotated[float, Option(help="The planted edge, from 0 (a random walk) to 1.")] = 1.0,
    force: Force = False,
    device: Device = "auto",
) -> None:
    """Train, backtest, sweep a strategy written in Python, and walk it forward, on a synthetic market."""
    from leadline.api.trading import backtest
    from leadline.data.market import DAY_NS
    from leadline.data.synthetic import synthetic_market, write_dbn
    from leadline.forecast.job import forecast_config, train_forecaster
    from leadline.runs.folder import RunFolder, RunOutput
    from leadline.runtime.device import choose_device

    folder, backtest_folder = RunFolder(out), RunFolder(out / "backtest")
    output = RunOutput("forecaster", folder, force=force, inputs=[context.params["config"]])
    config = forecast_config(settings, output)
    # Making these checks that their folders are free.
    RunOutput("backtest", backtest_folder, force=force)
    RunOutput("backtest", RunFolder(out / "sweep"), force=force)
    RunOutput("validation", RunFolder(out / "validation"), force=force)
    require_replaceable(out / _DATA_FILE, force=True)
    market = synthetic_market(config.data.max_events or _EVENTS, edge=edge, seed=config.train.seed)

    note("Step 1 of 4: train a forecaster.")
    model = train_forecaster(market, config, choose_device(device), output)
    write_dbn(market, out / _DATA_FILE)
    print_run(model.metrics, folder.report)

    note("Step 2 of 4: backtest the built-in taker on the test part.")
    result = backtest(market, model, out=backtest_folder.path, device=device, force=force, settings=_COSTS)
    print_backtest(result.metrics, backtest_folder.report)

    next_day = synthetic_market(2 * len(market), edge=edge, seed=config.train.seed + 1)
    _try_own_strategy(replace(next_day, ts=next_day.ts + DAY_NS), model, out, force=force)
    print_lines(f"Synthetic data, to try the other commands on: {out / _DATA_FILE}")


def _try_own_strategy(market: "Market", model: "Forecaster", out: Path, *, force: bool) -> None:
    from leadline.api.research import validate
    from leadline.api.trading import backtest
    from leadline.cli.demo import strategy
    from leadline.runs.folder import RunFolder

    if not (path := out / _STRATEGY_FILE).exists():  # one that is there may hold the user's changes
        write_text(path, Path(strategy.__file__).read_text())
    note(f"Step 3 of 4: sweep a strategy written in Python, on a later day. {path} is yours to start from.")
    trial = {"strategy": strategy.taker, "forecasts": model.predict(market), "sweep": _SWEEP}
    shared: dict[str, Any] = trial | {"device": "cpu", "force": force, "settings": _COSTS}
    swept = backtest(market, out=out / "sweep", **shared)
    print_lines("", swept.metrics["summary"], "", f"Report: {RunFolder(out / 'sweep').report}")

    note("Step 4 of 4: walk it forward, for a verdict that allows for every setting. The model never saw this day.")
    print_validation(validate(market, out / "validation", **shared), RunFolder(out / "validation").report)
