"""Commands for the model registry."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from leadline.cli.options import Force, Json
from leadline.runtime.errors import LeadlineError

app = Typer(no_args_is_help=True, help="Versions and aliases of trained models, in MLflow's registry.")

_LOCATION_HELP = "A SQLite file or a PostgreSQL URL. By default LEADLINE_REGISTRY, or your own file."
Location = Annotated[str | None, Option("--registry", metavar="URL", help=_LOCATION_HELP)]


@app.command()
def register(
    run: Annotated[Path, Argument(metavar="RUN", help="A forecaster's or an agent's folder.", show_default=False)],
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
        print(f"{run} is {'now' if is_new else 'already'} models:/{name}/{version['version']}, in {registry.location}")
        if alias:
            print(registry.promote(version, alias))


@app.command("list")
def list_(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="By default all.", show_default=False)] = None,
    as_json: Json = False,
    location: Location = None,
) -> None:
    """List versions with their aliases and scores. With --json, also their settings and data hashes."""
    from leadline.cli.printing import print_json, print_models
    from leadline.research.registry import NoRegistry, open_registry

    try:
        with open_registry(location) as registry:
            if name is not None:
                registry.find(f"{name}/latest")
            listing = {"registry": registry.location, "versions": registry.versions(name)}
    except NoRegistry as error:
        if name is not None:
            raise
        listing = {"registry": error.location, "versions": []}
    (print_json if as_json else print_models)(listing)


@app.command()
def promote(
    name: Annotated[str, Argument(metavar="NAME", show_default=False)],
    version: Annotated[str, Argument(metavar="VERSION", help="A number, or latest.", show_default=False)],
    alias: Annotated[str, Option("--alias", metavar="ALIAS")] = "champion",
    location: Location = None,
) -> None:
    """Point an alias at a version."""
    from leadline.research.registry import open_registry, require_valid_names

    require_valid_names(name, alias)
    with open_registry(location) as registry:
        print(registry.promote(registry.find(f"{name}/{version}"), alias))


@app.command()
def pull(
    model: Annotated[str, Argument(metavar="models:/NAME@ALIAS", help="Or models:/NAME/VERSION.", show_default=False)],
    out: Annotated[Path, Option("--out", "-o", metavar="RUN", help="The folder to write.")],
    force: Force = False,
    location: Location = None,
) -> None:
    """Write a registered version out as a run's folder."""
    from leadline.research.registry import open_registry
    from leadline.runs.folder import RunFolder

    with open_registry(location) as registry:
        version = registry.find(model)
        bundle = registry.read_bundle(version)
    folder = RunFolder(out)
    folder.require_writable(version["kind"], resume=False, force=force)
    with folder.locked():
        for file in folder.files(version["kind"]):
            file.unlink(missing_ok=True)
        folder.unzip(bundle)
    print(f"Wrote models:/{version['name']}/{version['version']} to {out}")
