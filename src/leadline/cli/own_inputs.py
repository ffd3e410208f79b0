"""The flags by which a command takes a user's own features, other markets and plug-ins."""

import functools
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

from typer import Option

from leadline.cli.options import Command, CommandSettings
from leadline.runtime.messages import LeadlineError
from leadline.runtime.plugins import import_plugin

if TYPE_CHECKING:
    from leadline.data.market import Market

_Option = functools.partial(Option, rich_help_panel="Your own features and code")
_OF_ONE_INSTRUMENT = "symbol", "default_symbol", "format", "tick_size", "lot_size", "multiplier", "max_events"
_FEATURES_HELP = "A table of your own features. A row is known from its ts on. May be repeated."
_MARKET_HELP = "Another instrument's files, whose features are added as NAME.<feature>. May be repeated."


@dataclass(frozen=True)
class OwnInputs:
    features: Annotated[list[Path] | None, _Option(metavar="FILE", help=_FEATURES_HELP)]
    feature_columns: Annotated[str | None, _Option(metavar="A,B", help="Take only these columns of those tables.")]
    signed: Annotated[str | None, _Option(metavar="A,B", help="Features that change sign when bids and asks swap.")]
    unsigned: Annotated[str | None, _Option(metavar="A,B", help="Features that then stay the same.")]
    with_market: Annotated[list[str] | None, _Option(metavar="NAME=FILE", help=_MARKET_HELP)]
    delay: Annotated[str | None, _Option(metavar="2ms", help="How much later those instruments' events are known.")]
    plugin: Annotated[
        list[Path] | None, _Option(metavar="FILE.py", help="Import your models, components and strategies.")
    ]

    def __post_init__(self) -> None:
        if not self.features and (self.feature_columns or self.signed or self.unsigned):
            raise LeadlineError("--feature-columns, --signed and --unsigned go with --features.")
        if self.delay and not self.with_market:
            raise LeadlineError("--delay goes with --with-market.")
        if unnamed := [text for text in self.with_market or () if not all(text.partition("="))]:
            raise LeadlineError(f"--with-market {unnamed[0]}: write it as NAME=FILE.")

    @property
    def files(self) -> list[object]:
        return [*(self.features or ()), *(text.partition("=")[2] for text in self.with_market or ())]

    def add_to(self, market: "Market") -> "Market":
        """Other markets are read with this one's settings, except for those that describe an instrument."""
        from leadline.api.market import length_ns
        from leadline.data.config import ReadConfig
        from leadline.data.market import BookKey
        from leadline.features.extra import declared, features_of_other, join_features
        from leadline.features.reading import read_with_features

        config, files = market.read_with or ReadConfig(), dict[str, list[Path]]()
        config = config.model_copy(
            update={"data": config.data.model_copy(update=dict.fromkeys(_OF_ONE_INSTRUMENT) | {"order_counts": False})}
        )
        for name, _, file in (text.partition("=") for text in self.with_market or ()):
            files.setdefault(name, []).append(Path(file))
        for name, paths in files.items():
            other = read_with_features(paths, config, BookKey(name))
            market = market.with_extra(features_of_other(market, other, name, length_ns("--delay", self.delay)))
        wanted, signed, unsigned = (_names(text) for text in (self.feature_columns, self.signed, self.unsigned))
        for path in self.features or ():
            columns = join_features(path, market, wanted)
            market = market.with_extra(declared(market, columns, signed & columns.keys(), unsigned & columns.keys()))
        if missing := sorted((wanted | signed | unsigned) - market.extra.keys()):
            raise LeadlineError(f"No table of --features has the column {missing[0]!r}.")
        return market


def _names(text: str | None) -> set[str]:
    return {name.strip() for name in text.split(",")} if text else set()


def with_own_inputs(command: Command) -> Command:
    """Gives a command the flags of `OwnInputs`, which it gets as its second argument. Plug-ins are imported first."""
    hints = get_type_hints(OwnInputs, include_extras=True)

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def run(settings: CommandSettings, **arguments: Any) -> None:
        own = OwnInputs(**{name: arguments.pop(name) for name in hints})
        for path in own.plugin or ():
            import_plugin(path, settings)
        command(settings, own, **arguments)

    first, _, *others = inspect.signature(command).parameters.values()
    flags = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hints[name]) for name in hints
    ]
    run.__signature__ = inspect.Signature([first, *others, *flags])  # type: ignore[attr-defined]
    return run
