"""Commands that only read data, or manage its cache."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from leadline.cli.options import READING, CommandSettings, Files, Json, out_option, with_settings
from leadline.cli.own_inputs import OwnInputs, with_own_inputs
from leadline.cli.printing import print_cache, print_json, print_market
from leadline.runs.ownership import require_replaceable
from leadline.runtime.messages import LeadlineError, print_lines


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


@with_settings(READING)
@with_own_inputs
def table(
    settings: CommandSettings,
    own: OwnInputs,
    files: Files,
    out: Annotated[Path, out_option(metavar="OUT.parquet", help="The file to write.")],
    horizons: Annotated[str, Option(metavar="30,500ms", help="The labels' horizons.")] = "30,100,300,1000,6000",
    latency: Annotated[str | None, Option(metavar="1ms", help="Start each label so much later.")] = None,
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write the book, its features and its labels as Parquet, with a row for each event."""
    if out.suffix.lower() not in (".parquet", ".pq"):
        raise LeadlineError(f"{out}: the table is written as Parquet. Give a name that ends in .parquet.")
    require_replaceable(out, force=force, inputs=[*files, *own.files])
    from leadline.api.forecast import read
    from leadline.api.market import checked_horizons, length_ns
    from leadline.features.export import write_table

    labels = checked_horizons(horizons), length_ns("--latency", latency)
    market = own.add_to(read(files, settings=settings))
    require_replaceable(out, force=force, sources=market.sources)
    write_table(out, market, *labels)
    print_lines(f"Wrote {len(market):,} events of {'synthetic data' if market.synthetic else market.symbol} to {out}")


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
