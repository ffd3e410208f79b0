"""Cells that hold lists, as Arrow's lists or as the text that Python, NumPy or JSON writes for them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leadline.data.io.row_block import RowBlock
from leadline.runtime.messages import LeadlineError

_PRICE_KEYS = "price", "px", "p"


def holds_lists(block: RowBlock, name: str) -> bool:
    kind = block.columns[name].type
    if pa.types.is_nested(kind):
        return True
    is_text = not (pa.types.is_floating(kind) or pa.types.is_integer(kind))
    return is_text and bool(pc.any(pc.match_substring_regex(block.text(name)[:100], r"^[\[({]")).as_py())


def list_items(block: RowBlock, name: str, count: int, *, backwards: bool = False) -> list[list[pa.Array]]:
    """Returns `count` items from one end of each row's list, or nulls past it. Each is [number] or [price, size]."""
    indices = range(-1, -1 - count, -1) if backwards else range(count)
    cells = block.cells(name)
    try:
        if pa.types.is_nested(cells.type):
            return [_fields(_item(cells, index)) for index in indices]
        return _text_items(block, name, indices)
    except (pa.ArrowException, KeyError) as error:
        raise LeadlineError(
            f"{block.location} {block.lines[0]:,}: column {name} holds {cells.type}, not a list of levels."
        ) from error


def _fields(items: pa.Array) -> list[pa.Array]:
    if pa.types.is_struct(items.type):
        names = [field.name for field in items.type]
        price = next((name for name in names if name.lower() in _PRICE_KEYS), "price")
        size = next((name for name in names if name.lower()[0] in "sqav"), "size")  # size, qty, amount or volume
        return [pc.struct_field(items, price), pc.struct_field(items, size)]
    return [_item(items, 0), _item(items, 1)] if pa.types.is_nested(items.type) else [items]


def _text_items(block: RowBlock, name: str, indices: range) -> list[list[pa.Array]]:
    text = pc.replace_substring_regex(block.text(name), r"""np\.\w+\(([^()]*)\)|Decimal\('([^']*)'\)|['"]""", r"\1\2")
    has_pairs = pc.any(pc.match_substring_regex(text, r"^[\[(]\s*[\[({]")).as_py()
    # Of a level written as a dict, the keys are dropped, so they must be in the usual order.
    misordered = pc.match_substring_regex(text, r"(?i)\{\s*[^p\s]|\{[^,}]*,\s*[^sqav\s]")
    block.reject(name, misordered.to_numpy(zero_copy_only=False) & bool(has_pairs), "does not list price, then size")
    text = pc.utf8_trim(pc.replace_substring_regex(text, r"\w+:\s*", ""), "[](){} ")
    separator = r"[\])}][\s,]*[\[({]\s*" if has_pairs else r"[\s,]+"
    items = pc.split_pattern_regex(text, separator, max_splits=len(indices) if indices.step > 0 else None)
    levels = (_item(items, index) for index in indices)
    return [_fields(pc.split_pattern_regex(level, r"[\s,]+") if has_pairs else level) for level in levels]


def _item(lists: pa.Array, index: int) -> pa.Array:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    at = lengths + index if index < 0 else index
    return pc.list_flatten(lists).take(pa.array(np.cumsum(lengths) - lengths + at, mask=(at < 0) | (lengths <= at)))
