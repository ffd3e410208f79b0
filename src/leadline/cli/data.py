"""Commands that only read data."""

from leadline.cli.options import (
    Assignments,
    ConfigFile,
    Files,
    Format,
    Json,
    LotSize,
    MaxEvents,
    Symbol,
    TickSize,
    given_settings,
)  # fmt: skip


def inspect(
    files: Files,
    as_json: Json = False,
    symbol: Symbol = None,
    format: Format = None,
    tick_size: TickSize = None,
    lot_size: LotSize = None,
    max_events: MaxEvents = None,
    config: ConfigFile = None,
    assignments: Assignments = None,
) -> None:
    """Show what was read from the files, and what was dropped."""
    given = given_settings(locals())
    from leadline.api import read
    from leadline.cli.printing import print_json, print_market

    (print_json if as_json else print_market)(read(files, settings=given).summary())
