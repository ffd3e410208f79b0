"""Reading vendor files: find them, recognise them by content, choose an instrument, and form its events."""

import glob
import hashlib
import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from leadline.data.config import DataConfig
from leadline.data.events import EventBuilder, Tally
from leadline.data.market import Market, Source
from leadline.data.readers import databento_csv, dbn, lobster
from leadline.data.readers.choice import choose
from leadline.data.readers.compression import Decompressed
from leadline.data.readers.reader import Reader
from leadline.data.readers.text import TextFile
from leadline.runtime.errors import LeadlineError

PathLike = str | os.PathLike[str]

# What a Databento batch download puts beside the data.
_SIDE_FILES = {"condition.json", "manifest.json", "metadata.json", "symbology.csv", "symbology.json"}


def read_market(source: PathLike | Iterable[PathLike], config: DataConfig, prefer: str | None = None) -> Market:
    """`prefer` names the instrument to take if there are several and the settings choose none."""
    choice = choose(_open_all(_expand(source), config), config, prefer)
    tally = Tally()
    tally.dropped["other_instrument"] = choice.other_records
    builder = EventBuilder(config, tally)
    with closing(choice.readers[0].updates(choice.readers, choice.books, tally)) as batches:
        for updates in batches:
            builder.add(updates)
            if builder.full:
                break
    sources = (Source(path.name, reader.format, _sha256(path)) for reader in choice.readers for path in reader.paths)
    return builder.finish(choice.symbol, tuple(sources))


def _expand(source: PathLike | Iterable[PathLike]) -> list[Path]:
    names = [source] if isinstance(source, str | os.PathLike) or not isinstance(source, Iterable) else source
    paths: dict[Path, Path] = {}
    for name in names:
        if not isinstance(name, str | os.PathLike):
            raise LeadlineError(f"Cannot read a {type(name).__name__}. Give a path, a glob, a folder or a list.")
        path = Path(name).expanduser()
        if path.is_dir():
            found = [file for file in path.iterdir() if file.name[0] != "." and file.name not in _SIDE_FILES]
        else:
            found = [path] if path.exists() else [Path(match) for match in glob.glob(str(path))]  # noqa: PTH207
        if not (found := [file for file in found if file.is_file()]):
            raise LeadlineError(f"{path}: {'the folder holds no files' if path.is_dir() else 'no such file'}.")
        paths |= {file.resolve(): file for file in sorted(found)}
    if not paths:
        raise LeadlineError("No files were given.")
    return list(paths.values())


def _open_all(paths: Sequence[Path], config: DataConfig) -> list[Reader]:
    readers: list[Reader] = []
    halves = []
    for path in paths:
        head = Decompressed(path).head()
        if not head.strip():
            raise LeadlineError(f"{path}: the file is empty.")
        if config.format in (None, "dbn") and dbn.recognises(head):
            readers.append(dbn.DbnReader(path))
        elif config.format in (None, "csv") and (table := TextFile.open(path, head, databento_csv.is_header, config)):
            readers.append(databento_csv.CsvReader(table, config))
        elif config.format in (None, "lobster") and (half := lobster.open_half(path, head, config)):
            halves.append(half)
        else:
            raise LeadlineError(
                f"{path}: {f'not in the format {config.format}' if config.format else 'unknown format'}. "
                "Leadline reads Databento DBN, Databento CSV (a time column with bid_px_00, bid_sz_00 and so on, "
                "or with order_id), and LOBSTER's message and orderbook files."
            )
    return [*readers, *lobster.pair_up(halves, config)]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
