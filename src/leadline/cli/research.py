"""Commands that say whether an edge is real."""

from pathlib import Path
from typing import Annotated

from typer import Option

from leadline.cli.options import (
    COSTS,
    READING,
    SUBJECT,
    TUNING,
    WALKING,
    Device,
    Files,
    Force,
    Given,
    Json,
    with_settings,
)

Components = Annotated[list[str] | None, Option("--with", metavar="NAME,...", help="An agent's components.")]
Steps = Annotated[str | None, Option(metavar="N", help="Optimiser updates in each fold.")]
Seed = Annotated[str | None, Option(metavar="N", help="The first random seed, 0 by default.")]
Warm = Annotated[bool, Option("--warm", help="Start each fold from the weights of the one before.")]
Workers = Annotated[int | None, Option(metavar="N", help="Run jobs in N processes, shared out over the GPUs.")]
Ray = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run jobs on this Ray cluster: HOST:PORT or ray://HOST:PORT.")
]
Resume = Annotated[bool, Option("--resume", help="Go on from the work that is finished.")]


def _with_flags(given: Given, components: list[str] | None, warm: bool) -> Given:
    return (
        given
        | ({"agent.components": ",".join(components)} if components else {})
        | ({"walk.warm": True} if warm else {})
    )


@with_settings(WALKING, SUBJECT, COSTS, READING)
def validate(
    given: Given,
    files: Files,
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="The validation's folder.")],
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
    from leadline.cli.printing import print_json, print_validation
    from leadline.features.cache import read_with_features
    from leadline.research.request import ResearchRequest
    from leadline.research.walk_forward import validate as validation
    from leadline.runs.folder import RunFolder

    folder, given = RunFolder(out), _with_flags(given, components, warm)
    request = ResearchRequest.checked(
        validation.KIND, folder, given, steps, seed, device, workers, ray, resume=resume, force=force
    )
    metrics = validation.validate(read_with_features(files, request.subject.config), request)
    if as_json:
        print_json(metrics)
    else:
        print_validation(metrics, folder.report)


@with_settings(TUNING, SUBJECT, COSTS, READING)
def tune(
    given: Given,
    files: Files,
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="The study's folder.")],
    components: Components = None,
    steps: Steps = None,
    seed: Seed = None,
    warm: Warm = False,
    storage: Annotated[
        str | None, Option(metavar="URL", help="A PostgreSQL database. By default, SQLite in the folder.")
    ] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The study's name there. By default the folder's.")
    ] = None,
    workers: Workers = None,
    ray: Ray = None,
    resume: Resume = False,
    as_json: Json = False,
    force: Force = False,
    device: Device = "auto",
) -> None:
    """Search for the best settings, without looking at the final test part."""
    from leadline.research.request import ResearchRequest, require_tuning

    require_tuning()
    from leadline.cli.printing import print_json, print_study
    from leadline.features.cache import read_with_features
    from leadline.research.tuning import tune as tuning
    from leadline.research.tuning.storage import KIND
    from leadline.runs.folder import RunFolder

    folder, given = RunFolder(out), _with_flags(given, components, warm)
    request = ResearchRequest.checked(
        KIND, folder, given, steps, seed, device, workers, ray, resume=resume, force=force
    )
    home = tuning.checked_home(request, storage, name)
    metrics = tuning.tune(read_with_features(files, request.subject.config), request, home)
    if as_json:
        print_json(metrics)
    else:
        print_study(metrics, folder.report, folder.best)
