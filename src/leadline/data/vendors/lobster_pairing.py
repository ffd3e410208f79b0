"""Checking that LOBSTER's two files are in step: each message must explain the change in the book beside it."""

import numpy as np

from leadline.data.market import ASK_PX, BID_PX, Ints, Mask
from leadline.data.vendors.reader import Rows
from leadline.runtime.messages import LeadlineError

ADD, EXECUTION, HIDDEN, CROSS, HALT = 1, 4, 5, 6, 7
_MAX_SHIFT = 8  # in rows; a larger one shows in the files' lengths
_HASH = 1_000_003


class PairCheck:
    """Refuses a pair that is out of step. Files that were thinned alike pass, though their changes do not add up."""

    def __init__(self, where: str, depth: int) -> None:
        self._where, self._depth = where, depth
        self._last_book = np.zeros((0, 4, depth), np.int64)
        # The changes that the last messages told of, and those of the last books that none explained
        self._recent = np.zeros((2, _MAX_SHIFT), np.int64)
        self._explained = self._unexplained = self._adds = self._missing_adds = 0
        self._shifted = np.zeros((2, _MAX_SHIFT), np.int64)  # unexplained changes that an earlier or later message fits
        self._first_unexplained = self._first_skipped = ""

    def add(self, rows: Rows, message_lines: Ints, book_lines: Ints) -> None:
        def first(mask: Mask) -> str:
            row = mask.argmax()
            return f"line {message_lines[row]:,} of the messages and {book_lines[row]:,} of the book" * bool(mask[row])

        levels = rows["levels"][:, :, : self._depth]
        before = np.concatenate([self._last_book if len(self._last_book) else levels[:1], levels[:-1]])
        self._last_book, shown = levels[-1:], _book_changes(before, levels)
        told = rows["price"] * _HASH + np.where(rows["type"] == ADD, rows["size"], -rows["size"])
        is_checked = (shown != 0) & (rows["type"] < CROSS)
        unexplained = is_checked & (shown != told)
        self._explained += int(np.count_nonzero(is_checked & ~unexplained))
        self._unexplained += int(np.count_nonzero(unexplained))
        self._first_unexplained = self._first_unexplained or first(unexplained)
        self._first_skipped = self._first_skipped or first(message_lines != book_lines)

        changes = np.concatenate([self._recent, np.stack([told, shown * unexplained])], axis=1)
        self._recent, now = changes[:, -_MAX_SHIFT:], changes[::-1, _MAX_SHIFT:]
        if changes[1].any():
            for shift in range(1, _MAX_SHIFT + 1):
                earlier = changes[:, _MAX_SHIFT - shift : -shift]
                self._shifted[:, shift - 1] += np.count_nonzero((now == earlier) & (now != 0), axis=1)
        if self._shifted.max() >= max(3, self._unexplained / 2):
            raise self._out_of_step(self._first_unexplained, "the messages fit other rows of the book than their own")

        in_book = _adds_in_book(rows, self._depth)
        self._adds += len(in_book)
        self._missing_adds += int(np.count_nonzero(~in_book))
        if self._adds >= 1000:  # reading may stop before the end
            self._require_adds()

    def finish(self, extra_rows: int) -> None:
        """Checks the whole pair. One file may be `extra_rows` longer only if the other was cut off at its end."""
        place = self._first_unexplained if self._explained or self._shifted.any() else ""
        if extra_rows and (place := place or self._first_skipped):
            raise self._out_of_step(place, f"one has {extra_rows:,} more rows than the other")
        self._require_adds()

    def _require_adds(self) -> None:
        if self._missing_adds > self._adds / 20:
            raise LeadlineError(
                f"{self._where} are not a pair: {self._missing_adds:,} of {self._adds:,} new orders do not show in the "
                "book beside them. Give the two files of one download."
            )

    def _out_of_step(self, place: str, cause: str) -> LeadlineError:
        return LeadlineError(
            f"{self._where} are out of step by {place}: {cause}. A row is missing, blank or commented out in one of "
            "them. Restore it, or remove it from the other too."
        )


def _book_changes(before: Ints, after: Ints) -> Ints:
    """Returns a hash of the price and the change in size at the best level that differs, or 0 where none does."""
    rows, differs, depth = np.arange(len(after)), before != after, after.shape[2]
    side, level = np.divmod((differs[:, ::2] | differs[:, 1::2]).reshape(len(after), -1).argmax(axis=1), depth)
    old_price, old_size, price, size = (
        book[rows, 2 * side + part, level] for book in (before, after) for part in (0, 1)
    )
    is_new_level = (size > 0) & ((old_size == 0) | np.where(side == 0, price > old_price, price < old_price))
    changed = np.where(price == old_price, size - old_size, np.where(is_new_level, size, -old_size))
    return np.asarray((np.where(is_new_level, price, old_price) * _HASH + changed) * (changed != 0))


def _adds_in_book(rows: Rows, depth: int) -> Mask:
    """Returns whether each new order shows in the book, leaving out those deeper than the levels read."""
    adds = np.flatnonzero(rows["type"] == ADD)
    buys, price = rows["direction"][adds] > 0, rows["price"][adds]
    side = rows["levels"][adds, np.where(buys, BID_PX, ASK_PX)]
    worst = side[:, depth - 1]
    is_deeper = (worst != 0) & np.where(buys, price < worst, price > worst)
    return np.asarray((side == price[:, None]).any(axis=1)[~is_deeper])
