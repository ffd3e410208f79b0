"""Commands that say whether an edge is real."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from leadline.cli import options
from leadline.cli.options import CommandSettings, Device, Files, Force, Forecasts, Json, out_option
from leadline.cli.own_inputs import OwnInputs, with_own_inputs
from leadline.cli.printing import print_json, print_study, print_validation

Components = Annotated[list[str] | None, Option("--with", metavar="NAME,...", help="An agent's components.")]
Steps = Annotated[str | None, Option(metavar="N", help="Optimiser updates in each fold.")]
Seed = Annotated[str | None, Option(metavar="N", help="The first random seed, 0 by default.")]
Warm = Annotated[bool, Option("--warm", help="Start each fold from the weights of the one before.")]
Workers = Annotated[int | None, Option(metavar="N", help="Run jobs in N processes, shared out over the GPUs.")]
_RAY_HELP = "Run jobs on this Ray cluster: HOST:PORT or ray://HOST:PORT."
Ray = Annotated[str | None, Option(metavar="ADDRESS", help=_RAY_HELP)]
Storage = Annotated[str | None, Option(metavar="URL", help="A PostgreSQL database. By default, SQLite in the folder.")]
Name = Annotated[str | None, Option("--name", metavar="NAME", help="The study's name there. By default the folder's.")]
Resume = Annotated[bool, Option("--resume", help="Go on from the work that is finished.")]


@options.with_settings(options.WALK_FORWARD, options.EXPERIMENT, options.SWEEPING, options.COSTS, options.READING)
@with_own_inputs
def validate(
    settings: CommandSettings,
    own: OwnInputs,
    context: Context,
    files: Files,
    out: Annotated[Path, out_option(metavar="DIR", help="The validation's folder.")],
    forecasts: Forecasts = None,
    sweep: options.Sweep = None,
    symbols: options.Symbols = None,
    pooled: Annotated[bool, Option("--pooled", help="With --symbols, train one forecaster on them all.")] = False,
    components: Components = None,
    steps: Steps = None,
    seed: Seed = None,
    warm: Warm = False,
    workers: Workers = None,
    ray: Ray = None,
    resume: Resume = False,
    as_json: Json = False,
    force: Force = False,
    device: Device = "auto",
) -> None:
    """Walk a strategy or an agent forward through the files, and say whether its edge is real."""
    from leadline.features.reading import read_symbols, read_with_features
    from leadline.research.request import ResearchRequest
    from leadline.research.walk_forward.portfolio import validate_portfolio
    from leadline.research.walk_forward.validate import run_validation
    from leadline.runs.folder import RunFolder

    folder, inputs = RunFolder(out), [context.params["config"], *own.files]
    settings = options.with_flags(
        settings, {"agent.components": ",".join(components or ()), "walk.warm": warm, "walk.pooled": pooled}
    )
    request = ResearchRequest(
        "validation", folder, settings, steps, seed, device, workers, ray, resume, force, inputs, forecasts, sweep
    )
    if symbols is None:
        metrics = run_validation(own.add_to(read_with_features(files, request.experiment.config)), request)
    else:
        metrics = validate_portfolio(
            [*map(own.add_to, read_symbols(files, request.experiment.config, symbols))], request
        )
    if as_json:
        print_json(metrics)
    else:
        print_validation(metrics, folder.report)


@options.with_settings(options.TUNING, options.EXPERIMENT, options.COSTS, options.READING)
@with_own_inputs
def tune(
    settings: CommandSettings,
    own: OwnInputs,
    context: Context,
    files: Files,
    out: Annotated[Path, out_option(metavar="DIR", help="The study's folder.")],
    forecasts: Forecasts = None,
    components: Components = None,
    steps: Steps = None,
    seed: Seed = None,
    warm: Warm = False,
    storage: Storage = None,
    name: Name = None,
    workers: Workers = None,
    ray: Ray = None,
    resume: Resume = False,
    as_json: Json = False,
    force: Force = False,
    device: Device = "auto",
) -> None:
    """Search for the best settings, without looking at the final test part."""
    from leadline.features.reading import read_with_features
    from leadline.research.request import ResearchRequest
    from leadline.runs.folder import RunFolder

    folder, inputs = RunFolder(out), [context.params["config"], *own.files]
    settings = options.with_flags(settings, {"agent.components": ",".join(components or ()), "walk.warm": warm})
    request = ResearchRequest(
        "study", folder, settings, steps, seed, device, workers, ray, resume, force, inputs, forecasts
    )
    from leadline.research.tuning.tune import check_study, run_study

    study_storage = check_study(request, storage, name)
    metrics = run_study(own.add_to(read_with_features(files, request.experiment.config)), request, study_storage)
    if as_json:
        print_json(metrics)
    else:
        print_study(metrics, folder.report, folder.best)
