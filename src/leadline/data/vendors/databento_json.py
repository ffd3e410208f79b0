"""Databento's JSON export, as the table that its CSV export is."""

import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from leadline.data.io.files import InputFile
from leadline.data.io.row_block import ArrowTable
from leadline.data.io.text import MAX_LINE_CHARS, first_lines, line_blocks
from leadline.runtime.messages import LeadlineError

_CONTROL_TYPES = 0x15, 0x16, 0x17  # a live session's errors, symbol mappings and heartbeats
# The object that holds a column ("hd", "levels", or "" for the record itself), its key there, and its level.
_Place = tuple[str, str, int]


def json_table(source: InputFile, head: bytes) -> ArrowTable | None:
    """Returns the table, or None if the file is not such an export."""
    if (first := _first_record(head)) is None:
        return None
    places: dict[str, _Place] = {key: ("hd", key, 0) for key in first["hd"]}
    places |= {key: ("", key, 0) for key in first if key not in ("hd", "levels")}
    for level, fields in enumerate(first.get("levels", ())):
        places |= {f"{key}_{level:02}": ("levels", key, level) for key in fields}
    header = list(places)

    def batches(indices: list[int]) -> Iterator[pa.RecordBatch]:
        names = [header[index] for index in indices]
        schema = _schema(first, [places[name] for name in (*names, "rtype")])
        options = pyarrow.json.ParseOptions(schema, newlines_in_values=True, unexpected_field_behavior="ignore")
        line = 1
        for text in _whole_records(source):
            try:
                table = pyarrow.json.read_json(pa.BufferReader(text), _one_block(text), options)
                is_control = pc.is_in(_column(table, places["rtype"]), pa.array(_CONTROL_TYPES))
                table = table.filter(pc.invert(is_control)) if pc.any(is_control).as_py() else table
                yield from pa.table([_column(table, places[name]) for name in names], names).to_batches()
            except pa.ArrowException as error:
                raise LeadlineError(
                    f"{source}: after line {line:,}, a record is corrupt or unlike the first ({str(error)[:200]}). "
                    "Give one schema a file."
                ) from error
            line += text.count(b"\n")

    return ArrowTable(str(source), "JSON", (source,), batches, header)


def _first_record(head: bytes) -> dict[str, Any] | None:
    """Returns the first record of market data. If it is indented, only its first line starts with a brace."""
    if b'"hd"' not in head.replace(b"\0", b""):  # in any UTF
        return None
    for text in re.split(r"(?m)^(?=\{)", "\n".join(first_lines(head, len(head))).lstrip()):
        try:
            record: dict[str, Any] = json.loads(text) if text else {}
            if record and record["hd"]["rtype"] not in _CONTROL_TYPES:
                return record if all(isinstance(level, dict) for level in record.get("levels", ())) else None
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
    return None


def _schema(first: dict[str, Any], places: list[_Place]) -> pa.Schema:
    """Returns the types of the wanted fields. Databento quotes its times, prices and other 64-bit numbers."""

    def fields(parent: str, values: dict[str, Any]) -> list[tuple[str, pa.DataType]]:
        types = {int: pa.int64(), float: pa.decimal128(38, 18)}
        wanted = {key for holder, key, _ in places if holder == parent}
        return [(key, types.get(type(value), pa.string())) for key, value in values.items() if key in wanted]

    schema = [("hd", pa.struct(fields("hd", first["hd"]))), *fields("", first)]
    if first.get("levels") and (level := fields("levels", first["levels"][0])):
        schema.append(("levels", pa.list_(pa.struct(level))))
    return pa.schema(schema)


def _column(table: pa.Table, place: _Place) -> pa.ChunkedArray:
    parent, key, level = place
    if parent == "levels":
        return pc.struct_field(pc.list_element(table[parent], level), key)
    return pc.struct_field(table[parent], key) if parent else table[key]


def _one_block(text: bytes) -> pyarrow.json.ReadOptions:
    return pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1)


def _whole_records(source: InputFile) -> Iterator[bytes]:
    rest = b""
    for lines in line_blocks(source, lambda line, line_before: False):
        text = rest + lines
        last_start = text.rfind(b"\n{") + 1
        rest = text[last_start:]
        if len(rest) > MAX_LINE_CHARS:
            raise LeadlineError(f"{source}: a record is longer than the limit of {MAX_LINE_CHARS >> 20} MiB.")
        if last_start:
            yield text[:last_start]
    if rest.count(b"{") > rest.count(b"}"):
        source.truncated = True
    elif rest.strip():
        yield rest
