"""Commands that only read data, or manage its cache."""

from enum import StrEnum
from typing import Annotated

from typer import Argument

from leadline.cli.options import READING, CommandSettings, Files, Json, with_settings
from leadline.cli.printing import print_cache, print_json, print_market


class CacheAction(StrEnum):
    list = "list"
    clear = "clear"


@with_settings(READING)
def inspect(settings: CommandSettings, files: Files, as_json: Json = False) -> None:
    """Show what was read from the files, and what was dropped."""
    from leadline.api.forecast import read

    (print_json if as_json else print_market)(read(files, settings=settings).summary())


@with_settings(READING)
def prepare(settings: CommandSettings, files: Files, as_json: Json = False) -> None:
    """Convert files into the cache ahead of time. Every command that reads them then starts at once."""
    from leadline.api.arguments import reading_config
    from leadline.features.reading import read_with_features

    config = reading_config({**settings, "cache.enabled": True})
    (print_json if as_json else print_market)(read_with_features(files, config, announce=True).summary())


@with_settings()
def cache(
    settings: CommandSettings,
    action: Annotated[CacheAction, Argument(help="Clearing spares entries that are being built.")] = CacheAction.list,
    as_json: Json = False,
) -> None:
    """List or clear the cache of converted files."""
    from leadline.api.arguments import reading_config
    from leadline.data.cache import Cache
    from leadline.runtime.messages import format_bytes, note

    store = Cache(reading_config(settings).cache)
    if action == CacheAction.clear:
        removed = store.shrink_to(0)
        note(f"Entries removed: {len(removed)}, which frees {format_bytes(sum(entry.size for entry in removed))}.")
    (print_json if as_json else print_cache)(store.summary())
