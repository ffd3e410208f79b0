"""Reading a market together with its features, which the cache then holds too."""

from leadline.data.config import ReadConfig
from leadline.data.market import BookKey, Market
from leadline.data.reading import read_market


def read_with_features(
    source: object, config: ReadConfig, prefer: BookKey | None = None, *, announce: bool = False
) -> Market:
    """`prefer` names the book to take if there are several and the settings choose none."""
    return read_market(source, config, prefer, announce=announce)
