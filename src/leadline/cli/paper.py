"""The command that trades a live feed on paper."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

from typer import Option

from leadline.cli import options
from leadline.cli.options import CommandSettings, positional, run_option
from leadline.runtime.messages import LeadlineError, note
from leadline.runtime.plugins import import_plugin

_GRID = {
    "data.symbol": ("NAME", "Which instrument it is, for a run that learned from several."),
    "data.tick_size": ("NUMBER", "The price step. By default the run's."),
    "data.lot_size": ("NUMBER", "The size step. By default the run's."),
}
_FEED_HELP = "JSON lines or CSV, which may still be growing. By default, or as -, standard input."
_STATE_HELP = "Keep the account in this file, and go on from it if it is there."
_EDITED_HELP = "Go on from --state though your strategy's code or parameters have changed."
_END_HELP = "Stop at the file's end, and do not wait for more."


@options.with_settings(options.STRATEGY, options.COSTS, _GRID)
def paper(
    settings: CommandSettings,
    feed: Annotated[Path, positional(metavar="FEED", help=_FEED_HELP)] = Path("-"),
    runs: Annotated[list[Path] | None, run_option(help="A forecaster or an agent. The ensemble takes several.")] = None,
    state: Annotated[Path | None, Option(metavar="FILE", help=_STATE_HELP)] = None,
    edited: Annotated[bool, Option("--edited", help=_EDITED_HELP)] = False,
    warm_up: Annotated[list[Path] | None, Option(metavar="FILE", help="Data for a new account's model to see.")] = None,
    bars: Annotated[bool, Option("--bars", help="Without a run, trade bars rather than a book.")] = False,
    to_end: Annotated[bool, Option("--to-end", help=_END_HELP)] = False,
    plugin: Annotated[list[Path] | None, Option(metavar="FILE.py", help="Import your models and strategies.")] = None,
) -> None:
    """Trade a growing file or standard input on paper, and print the orders and fills as JSON lines."""
    import filelock

    from leadline.api.arguments import load_models
    from leadline.features.reading import read_with_features
    from leadline.report.formatting import money
    from leadline.trading.paper import open_paper
    from leadline.trading.paper_feed import PaperFeed
    from leadline.trading.trained_models import backtest_config

    for path in plugin or ():
        import_plugin(path, settings)
    models = load_models(runs or None, "cpu")
    account = open_paper(models, config := backtest_config(models, settings), bars=bars)
    with ExitStack() as stack:
        is_pipe = feed == Path("-")
        file = sys.stdin if is_pipe else stack.enter_context(feed.open("rb"))
        try:
            if state:
                stack.enter_context(filelock.FileLock(state.with_name(f".{state.name}.lock"), blocking=False))
        except filelock.Timeout as error:
            raise LeadlineError(f"{state}: another paper account is running on this state.") from error
        if warm_up and not (state and state.exists()):
            account.warm_up(read_with_features(warm_up, config))
        following = PaperFeed(account, state, lambda lines: print(lines, flush=True), edited=edited)
        name, waits = "standard input" if is_pipe else str(feed), not (is_pipe or to_end) and feed.is_file()
        with _stopping_between_updates() as stops:
            following.follow(file.fileno(), name, waits_at_end=waits, stops=stops)
    note(f"Position {account.position:g}, net P&L {money(account.net_pnl)}.")


@contextmanager
def _stopping_between_updates() -> Iterator[Callable[[], bool]]:
    """Ctrl-C and SIGTERM wait for the update in hand, so that what was printed and what is saved agree."""
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
