"""Arguments and flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from leadline.runtime.plugins import import_strategy

Command = Callable[..., None]
CommandSettings = dict[str, object]  # unchecked values by `section.key`


def resolve_addresses(runs: Any) -> Any:
    """Replaces each registry address by the folder that its run is fetched into."""
    from leadline.research.registry import fetch_runs

    return fetch_runs(runs)


positional = functools.partial(Argument, show_default=False)
out_option = functools.partial(Option, "--out", "-o")
run_option = functools.partial(Option, "--run", metavar="RUN", callback=resolve_addresses)

Files = Annotated[list[Path], positional(metavar="FILE...", help="Data files, folders or globs.")]
_RUN_HELP = "A run's folder, or models:/NAME@ALIAS."
Run = Annotated[Path, positional(metavar="RUN", help=_RUN_HELP, callback=resolve_addresses)]
_FORECASTS_HELP = "A table of forecasts: ts, and expected_move_<h> or p_up_<h>."
Forecasts = Annotated[Path | None, Option(metavar="FILE", help=_FORECASTS_HELP)]
_SWEEP_HELP = "Choose among N values of a setting, on earlier data than is traded. May be repeated."
Sweep = Annotated[list[str] | None, Option(metavar="KEY=A:B:N", help=_SWEEP_HELP)]
Symbols = Annotated[str | None, Option(metavar="A,B,C|all", help="Trade each of these with an account of its own.")]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on stdout.")]
Force = Annotated[bool, Option("--force", help="Replace a run that is already in the folder.")]
Resume = Annotated[bool, Option("--resume", help="Continue from the folder's checkpoint.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where to compute.")]

# Flags that stand for a setting. Each has a placeholder and a help text, and is named after its key,
# or after its section if the key is `name`.
READING = {
    "data.symbol": ("NAME", "The instrument's name or id, or a futures root, if there are several."),
    "data.default_symbol": ("NAME", "The symbol for files that name no instrument. They are then read as one."),
    "data.format": ("NAME", "Insist on one format."),
    "data.tick_size": ("NUMBER", "The price step. By default it is defined or inferred."),
    "data.lot_size": ("NUMBER", "The size step. By default it is inferred."),
    "data.max_events": ("N", "Stop after this many events."),
    "data.start": ("TIME", "Read from this date or time on, in UTC."),
    "data.end": ("TIME", "Read up to this date or time, which is itself left out."),
    "data.hours": ("HOURS", "Keep these hours of each day, as in 09:30-16:00@America/New_York."),
}
FORECASTER = {
    "model.name": (
        "NAME",
        "ssm-cfc (the default), ssm, cfc, logistic, lightgbm, gru, tft, deeplob, tlob, or a --plugin's.",
    ),
    "train.horizons": ("30,500ms", "How far ahead to forecast, in events or as durations."),
    "train.steps": ("N", "The maximum number of optimiser updates. By default it follows the data's size."),
    "train.seed": ("N", "The random seed, 0 by default."),
    "split.test_from": ("TIME", "Start the test part at this date or time."),
}
_STRATEGIES = (
    "taker (the default with a run), maker, ensemble, random, momentum, mean-reversion, vwap, or yours: FILE.py:NAME."
)
STRATEGY = {"strategy.name": ("NAME", _STRATEGIES)}
SWEEPING = {"backtest.objective": ("NAME", "What a sweep maximises: sharpe (the default), net_pnl or calmar.")}
MARKOUTS = {"backtest.markouts": ("1s,10s", "The lags of the fills' markouts: durations, or counts of events.")}
COSTS = {
    "costs.latency": ("1ms", "From an event's receipt until an order reaches the exchange, the feed's delay included."),
    "costs.queue": ("NAME", "order-level (the default, where the data has orders), conservative or probabilistic."),
    "costs.maker_fee": ("X", "Money per contract for a resting order's fill. A rebate is negative."),
    "costs.taker_fee": ("X", "Money per contract for a fill that crosses the spread."),
    "costs.maker_rate": ("X", "A maker's fee as a share of the value: 0.0002 is 2 basis points."),
    "costs.taker_rate": ("X", "A taker's fee as a share of the value."),
    "costs.multiplier": ("X", "Money per point of price, for one contract. For an inverse one, its size."),
    "costs.contract": ("NAME", "linear or inverse. By default the symbol and the venue tell."),
}
AGENT = {
    "agent.algo": ("NAME", "dqn (the default), ppo, or offline: iql or transformer."),
    "agent.actions": ("NAME", "positions, or quotes to make a market. By default as --strategy trades, or positions."),
    "strategy.name": ("NAME", "Start by imitating this strategy: a built-in one, or yours as FILE.py:NAME."),
    "agent.steps": ("N", "How many optimiser updates to make, 3,000 by default."),
    "agent.seed": FORECASTER["train.seed"],
    "split.test_from": FORECASTER["split.test_from"],
}
_TESTABLE = "taker (the default), maker, ensemble, momentum, mean-reversion, vwap, random, or yours: FILE.py:NAME."
EXPERIMENT = {
    "model.name": FORECASTER["model.name"],
    "train.horizons": FORECASTER["train.horizons"],
    "strategy.name": ("NAME", _TESTABLE),
    "agent.algo": (
        "NAME",
        "An agent: dqn, ppo, iql or transformer. It sees any --model, and starts from any --strategy.",
    ),
    "agent.actions": AGENT["agent.actions"],
    "walk.window": ("NAME", "expanding (the default), or rolling, which keeps the first fold's length."),
    "walk.embargo": ("N|30min", "Left out before each test fold. By default 1% of the events before the first."),
}
WALK_FORWARD = {
    "walk.folds": ("N", "How many test folds, 5 by default."),
    "walk.seeds": ("N", "How many seeds, by default 3 for a network."),
    "walk.tried": ("N", "How many other settings you have tried on this data, besides a study's trials."),
    "split.test_from": ("TIME", "Start the first test fold here. By default half of the events are tested."),
}
TUNING = {
    "tune.trials": ("N", "How many trials in all, 40 by default."),
    "tune.sampler": ("NAME", "tpe (the default), cma-es or swarm."),
    "tune.objective": ("NAME", "sharpe (the default), net_pnl, or a forecaster's auc."),
    "tune.folds": ("N", "Folds for each trial, 3 by default."),
    "tune.seeds": ("N", "Seeds for each trial, 1 by default."),
    "split.test_from": ("TIME", "Hold out the events from here on. By default, the last quarter."),
}
ConfigFile = Annotated[Path | None, Option("--config", metavar="FILE.toml", help="A file of settings.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="SECTION.KEY=VALUE", help="One setting; may be repeated.")
]


def with_settings(*groups: dict[str, tuple[str, str]]) -> Callable[[Command], Command]:
    """Gives a command `--config`, `--set` and the flags of `groups`. It gets them merged, as its first argument."""
    setting_names: dict[str, str] = {}  # by parameter
    annotations: dict[str, Any] = {}
    for group in groups:
        for name, (placeholder, text) in group.items():
            key = name.removesuffix(".name").split(".")[-1]
            setting_names[key] = name
            flag = f"--{key.replace('_', '-')}"
            annotations[key] = Annotated[str | None, Option(flag, metavar=placeholder, help=text)]
    annotations |= {"config": ConfigFile, "assignments": Assignments}

    def decorate(command: Command) -> Command:
        @functools.wraps(command, assigned=("__name__", "__doc__"))
        def run(config: ConfigFile, assignments: Assignments, **arguments: Any) -> None:
            from leadline.api.arguments import user_settings
            from leadline.runs.settings import parse_assignments

            named = {name: arguments.pop(key) for key, name in setting_names.items()}
            if "strategy.name" in named:  # only the flag imports a file, and never a stored setting
                named["strategy.name"] = import_strategy(named["strategy.name"])
            command(user_settings(config, parse_assignments(assignments or ()), named), **arguments)

        _, *parameters = inspect.signature(command).parameters.values()
        for name, hint in annotations.items():
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint))
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def with_flags(settings: CommandSettings, flags: dict[str, object]) -> CommandSettings:
    """Adds the settings that a command's own flags stand for. A flag that is off or empty changes nothing."""
    return settings | {name: value for name, value in flags.items() if value}
