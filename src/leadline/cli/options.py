"""Arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

_READING, _SETTINGS = "Reading", "Settings"

Files = Annotated[list[Path], Argument(metavar="FILE...", help="Data files, folders or globs.", show_default=False)]
Run = Annotated[Path, Argument(metavar="RUN", help="The folder that `leadline train` wrote.", show_default=False)]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on stdout.")]
Force = Annotated[bool, Option("--force", help="Replace a run that is already in the folder.")]
Steps = Annotated[int | None, Option(help="The most optimiser updates. By default it follows the data's size.")]
Seed = Annotated[int | None, Option(help="The random seed, 0 by default.")]

Symbol = Annotated[
    str | None, Option(help="The instrument's name or id, if there are several.", rich_help_panel=_READING)
]
Format = Annotated[str | None, Option("--format", help="Insist on one format.", rich_help_panel=_READING)]
TickSize = Annotated[
    str | None, Option(metavar="NUMBER", help="The price step. By default it is inferred.", rich_help_panel=_READING)
]
LotSize = Annotated[
    str | None, Option(metavar="NUMBER", help="The size step. By default it is inferred.", rich_help_panel=_READING)
]
MaxEvents = Annotated[int | None, Option(help="Stop after this many events.", rich_help_panel=_READING)]

Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where to compute.", rich_help_panel=_SETTINGS)]
ConfigFile = Annotated[
    Path | None, Option("--config", metavar="FILE.toml", help="A file of settings.", rich_help_panel=_SETTINGS)
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="SECTION.KEY=VALUE", help="One setting; may be repeated.", rich_help_panel=_SETTINGS),
]

_FLAG_SECTIONS = {
    "data": ("symbol", "format", "tick_size", "lot_size", "max_events"),
    "train": ("horizons", "steps", "seed"),
}


def given_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Merge a command's `--config`, then its `--set`s, then its flags. Pass it the command's `locals()`."""
    from leadline.runtime.settings import merge, parse_assignments

    named = {section: {key: flags.get(key) for key in keys} for section, keys in _FLAG_SECTIONS.items()}
    return merge(flags["config"], parse_assignments(flags["assignments"] or ()), named)
