"""What a command may replace: only files that Leadline wrote, and never one that the command reads."""

import glob
import hashlib
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Protocol

from leadline.runtime.messages import LeadlineError

_HEAD_BYTES = 4096
_PARQUET = ".parquet", ".pq"
_MANIFEST = re.compile(rb'\{\s*"format_version": \d+,\s*"kind": "(forecaster|agent|backtest|validation|study)"')
_REPORT = re.compile(rb"(?s)<!doctype html>.*<link rel=\"icon\" href=\"data:,\">.*<style>\s+body \{[^}]*#1c2630;")
# The columns of forecasts, a market's table, a log of actions, fills, orders, an equity curve and a sweep
_TABLES = re.compile(
    r"ts mid( (p_up|p_move|expected_move)_\S+)+( in_sample)?|ts segment mid .*"
    r"|ts direction size type urgency"
    r"|(symbol )?ts side price qty fee liquidity order reason( fold seed)?"
    r"( slot level mid signal queue_ahead resting_ns( markout_\S+)+)?( fold seed)?"
    r"|(symbol )?order slot side type price qty sent_ts .* reason"
    r"|ts equity( position)?|ts( fold)? equity( equity_seed_\d+)+"
    r"|(symbol )?(\w+\.\w+ )+net_pnl fills( sharpe max_drawdown volume round_trips max_position)?"
)


class Source(Protocol):
    """A file that a market was read from."""

    @property
    def sha256(self) -> str: ...


def require_replaceable(
    path: Path, *, force: bool, inputs: Iterable[object] = (), sources: Sequence[Source] = ()
) -> None:
    """Raises unless a command may write its one file of results there."""
    require_unread([path], inputs, sources)
    if os.path.lexists(path) and not is_leadlines(path):
        raise not_leadlines(path)
    # A run's own tables have no metadata, and are known by columns that anyone's table may have.
    if path.suffix in _PARQUET and path.exists() and path.stat().st_size and not _metadata_keys(path):
        raise not_leadlines(path)
    if path.exists() and not force:
        raise LeadlineError(f"{path} exists. Choose another name, or replace it with --force.")


def require_unread(outputs: Iterable[Path], inputs: Iterable[object], sources: Sequence[Source] = ()) -> None:
    """Raises if an output is, under any name, one of the paths among `inputs`, or a table among a market's sources."""
    names = [str(Path(item).expanduser()) for item in inputs if isinstance(item, str | os.PathLike)]
    paths = [Path(match) for name in names for match in (name, *glob.glob(name, recursive=True))]  # noqa: PTH207
    digests = {source.sha256 for source in sources}
    for output in filter(Path.is_file, outputs):
        is_named = any(path.exists() and path.samefile(output) for path in paths)
        if is_named or (digests and output.suffix in _PARQUET and _sha256(output) in digests):
            raise LeadlineError(f"{output} is one of the files to read, so it cannot be replaced. Choose another -o.")


def not_leadlines(path: Path) -> LeadlineError:
    return LeadlineError(
        f"{path}: Leadline did not write this file, or it has been damaged since, so even --force does not replace it. "
        "Move or delete it, or choose another -o."
    )


def is_leadlines(path: Path) -> bool:
    """Tells by its content whether Leadline wrote a file."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        return not head or _RECOGNISERS[path.suffix.lower()](path, head)
    except (OSError, ValueError, zipfile.BadZipFile):
        return False


def _metadata_keys(path: Path) -> set[bytes]:
    import pyarrow.parquet

    return set(pyarrow.parquet.read_schema(path).metadata or ())


def _is_table(path: Path, head: bytes) -> bool:
    import pyarrow.parquet

    schema = pyarrow.parquet.read_schema(path)
    metadata, names = set(schema.metadata or ()), " ".join(schema.names)
    # Users write logs of their own too, and only Leadline's have its metadata.
    expected = {b"symbol", b"synthetic"} if "p_up" in names else set()
    if "urgency" in names or names.startswith("ts segment"):
        expected = {b"leadline"}
    return metadata - {b"seen_until"} == expected and bool(_TABLES.fullmatch(names))


def _is_plasticity_result(path: Path, head: bytes) -> bool:
    with zipfile.ZipFile(path) as arrays:
        return {"format_version.npy", "audit.npy", "timing.npy"} <= set(arrays.namelist())


def _is_synthetic_market(path: Path, head: bytes) -> bool:
    import pyarrow

    with pyarrow.input_stream(path, "zstd") as stream:
        return bool(re.match(rb"(?s)DBN.{5}LEADLINE\0", stream.read(32)))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


_RECOGNISERS: dict[str, Callable[[Path, bytes], bool]] = {
    ".json": lambda path, head: bool(_MANIFEST.match(head)),
    ".toml": lambda path, head: bool(re.search(rb"(?m)^format_version = \d", head)),
    **dict.fromkeys((".html", ".htm"), lambda path, head: bool(_REPORT.match(head))),
    **dict.fromkeys(_PARQUET, _is_table),
    ".safetensors": lambda path, head: b'{"__metadata__":{"leadline":' in head,
    ".db": lambda path, head: head.startswith(b"SQLite") and b"leadline" in path.read_bytes(),
    ".npz": _is_plasticity_result,
    ".zst": _is_synthetic_market,
}
