"""From whatever the user points at to a `Market`, through the cache."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from leadline.data.cache import Cache, make_key, without_cache
from leadline.data.config import ReadConfig
from leadline.data.convert import convert, worker_count
from leadline.data.market import BookKey, Market
from leadline.data.vendors import open_readers
from leadline.runs.settings import Config


def read_market(source: object, config: ReadConfig, prefer: BookKey | None = None, *, announce: bool = False) -> Market:
    """`prefer` names the book to take if there are several and the settings choose none."""
    market = _fetch(source, config, prefer, announce)
    object.__setattr__(market, "read_with", config)
    return market


def _fetch(source: object, config: ReadConfig, prefer: BookKey | None, announce: bool) -> Market:
    readers = open_readers(source, config)
    inputs = [own for reader in readers for own in reader.inputs]
    with ThreadPoolExecutor(worker_count(config.data)) as pool:
        # Names count too: they can give a symbol or a date.
        contents = sorted(pool.map(lambda own: (own.name, own.sha256), inputs))

    def build(folder: Path, reserve: Callable[[int], None]) -> None:
        convert(readers, config.data, prefer, folder, reserve)

    if not (config.cache.enabled and inputs):
        return without_cache(build)
    cache, options = Cache(config.cache), (config.data.model_dump(exclude={"workers"}), config.columns)
    # The entry made with no preference serves if it holds the preferred book.
    plain = make_key(contents, options, None)
    held = cache.instrument_of(plain)
    suits = prefer is None or held == (prefer.symbol, prefer.publisher)
    return cache.fetch(plain if suits else make_key(contents, options, prefer), build, announce=announce)


def with_read_settings(config: Config, market: Market) -> Config:
    """With the settings that the market was read with, which a run stores."""
    read = market.read_with
    return config.model_copy(update={"data": read.data, "columns": read.columns}) if read else config
