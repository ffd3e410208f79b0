"""Telling the user which of a table's columns were not read, since one of them may be a feature of their own."""

import re

from leadline.data.io.file_names import listed
from leadline.data.io.text import normalise_name
from leadline.data.vendors.columns import Layout, match_level

_ROLES_NOT_READ = {
    "levels": {"open", "high", "low", "close", "last", "adj_close", "volume", "price", "size", "mark_price"},
    "bars": {"price", "size", "mark_price", "side"},
}
# Databento's own bookkeeping, a row's number, and what Leadline's tables derive from the book.
_NO_FEATURE = r"tsevent|tsindelta|tsout|depth|channelid|(bid|ask)(ct|pb)\d+|row|unnamed0|mid|"


def unread_note(layout: Layout) -> list[str]:
    unused = {"funding_rate"} | (set() if "rtype" in layout.columns else _ROLES_NOT_READ.get(layout.content, set()))
    read = {index for role, index in layout.columns.items() if role not in unused}
    names = [(name, normalise_name(name)) for index, name in enumerate(layout.header) if index not in read]
    unread = [name for name, plain in names if not (match_level(plain) or re.fullmatch(f"{_NO_FEATURE}|other", plain))]
    advice = "To learn from them, use market.with_features(table, columns=[...]), or --features and --feature-columns."
    return [f"Columns that were not read: {listed(unread, 8)}. {advice}"] if unread else []
