"""From whatever the user points at to a stored market, through the cache."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

from leadline.data.cache import Cache, make_key, without_cache
from leadline.data.config import ReadConfig
from leadline.data.ingest.convert import convert, worker_count
from leadline.data.market import BookKey, Market
from leadline.data.store import StoredMarket
from leadline.data.vendors import open_readers
from leadline.runs.settings import Config


def open_market(
    source: object, config: ReadConfig, prefer: BookKey | None, caller_fingerprint: str, *, announce: bool
) -> AbstractContextManager[StoredMarket]:
    """Opens the source's cache entry for a `with` block, and converts the files first if there is none.

    The block may add columns to a new entry, which nobody else sees until the block ends. `caller_fingerprint` stands
    for the code that computes them, and is part of the entry's key.
    """
    readers = open_readers(source, config)
    inputs = [file for reader in readers for file in reader.inputs]
    with ThreadPoolExecutor(worker_count(config.data)) as pool:
        # Names count too: they can give a symbol or a date.
        contents = sorted(pool.map(lambda file: (file.name, file.sha256), inputs))

    def build(folder: Path, reserve: Callable[[int], None]) -> None:
        convert(readers, config.data, prefer, folder, reserve)

    if not (config.cache.enabled and inputs and (cache := Cache(config.cache)).is_writable(required=announce)):
        return without_cache(build)
    parts = caller_fingerprint, contents, config.data.model_dump(exclude={"workers"}), config.columns
    key = make_key(*parts)
    # The entry made with no preference serves if it holds the preferred book.
    if prefer and cache.instrument_of(key) != (prefer.symbol, prefer.publisher):
        key = make_key(*parts, prefer)
    return cache.open(key, build, announce=announce)


def with_read_settings(config: Config, market: Market) -> Config:
    """Returns the config with the settings that the market was read with, which a run stores."""
    read = market.read_with
    return config.model_copy(update={"data": read.data, "columns": read.columns}) if read else config
