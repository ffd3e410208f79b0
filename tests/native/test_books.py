"""The native book builders against books made of dictionaries, and the checks at the extension's boundary."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leadline.data.market import MISSING
from leadline.native import _core

SEEDED = settings(derandomize=True, deadline=None, max_examples=200)
PRICES, SIZES, RARELY = st.integers(-5, 25), st.integers(0, 9), st.integers(0, 40).map(lambda draw: draw == 40)


def top_ten(bids, asks):
    rows = []
    for side, best_first in (bids, sorted(bids, reverse=True)), (asks, sorted(asks)):
        prices = best_first[:10]
        rows += [[*column, *[0] * (10 - len(prices))] for column in (prices, [side[price] for price in prices])]
    return rows


def replayed(book, columns, types):
    out = np.empty((len(columns[0]), 4, 10), np.int64)
    arrays = [
        *(np.array(column, kind) for column, kind in zip(columns, types, strict=True)),
        np.ones(len(out), bool),
        out,
    ]
    if isinstance(book, _core.OrderBook):
        arrays = [np.arange(len(out)), *arrays, np.empty(len(out), np.int64)]
    book.replay(*arrays)
    return out.tolist()


ORDERS = st.tuples(
    st.sampled_from(b"AAAAAAAAAACCCCCMMMMTFN" * 3 + b"R"),
    st.sampled_from(b"AAABBBN"),
    st.one_of(PRICES, PRICES, PRICES, st.just(MISSING)),
    SIZES,
    st.integers(0, 40),
    RARELY.map(lambda top_of_book: 64 * top_of_book),
    RARELY,
)


@SEEDED
@given(st.lists(ORDERS, min_size=60, max_size=200))
def test_order_book_equals_a_dictionary_of_orders(records):
    orders, expected = {}, []
    for action, side, price, size, order_id, flags, wipe in records:
        action, side = chr(action), chr(side)
        if wipe or action == "R":
            orders = {}
        if action in "ACM" and flags:
            orders = {key: order for key, order in orders.items() if order[0] != side}
            if action != "C":
                orders[side] = [side, price, size]
        elif action in "AM":
            orders[order_id] = [side, price, size]
        elif action == "C" and order_id in orders:
            orders[order_id][2] -= size
        sides = {"B": Counter(), "A": Counter(), "N": Counter()}
        for order_side, order_price, left in orders.values():
            if left > 0 and order_price != MISSING:
                sides[order_side][order_price] += left
        expected.append(top_ten(sides["B"], sides["A"]))
    types = np.uint8, np.uint8, np.int64, np.int64, np.int64, np.uint8, bool
    assert replayed(_core.OrderBook(), list(zip(*records, strict=True)), types) == expected


@SEEDED
@given(st.lists(st.tuples(st.sampled_from([1, -1, 0]), st.integers(-3, 14), SIZES, RARELY), min_size=60, max_size=200))
def test_level_book_equals_a_dictionary_of_levels(changes):
    changes = [(side, -side * depth, size, wipe) for side, depth, size, wipe in changes]
    sides, expected = {1: {}, -1: {}}, []
    for side, price, size, wipe in changes:
        if wipe:
            sides = {1: {}, -1: {}}
        if side and size:
            sides[side][price] = size
            sides[-side] = {other: left for other, left in sides[-side].items() if side * (other - price) > 0}
        elif side:
            sides[side].pop(price, None)
        expected.append(top_ten(sides[1], sides[-1]))
    assert (
        replayed(_core.LevelBook(), list(zip(*changes, strict=True)), (np.int8, np.int64, np.int64, bool)) == expected
    )


@SEEDED
@given(
    st.lists(st.tuples(*[st.integers(-(2**63) + 1, 2**63 - 1) | st.integers(-9, 9)] * 2), min_size=1),
    st.integers(1, 10**9),
)
def test_divisors_and_division_are_exact_over_the_whole_range(rows, unit):
    values, (divisor, largest) = np.array(rows * 2, np.int64), np.zeros((2, 2), np.uint64)
    _core.measure_columns(values, divisor, largest)
    assert (divisor.tolist(), largest.tolist()) == (np.gcd.reduce(values).tolist(), np.abs(values).max(axis=0).tolist())
    multiples, units = values - np.fmod(values, unit), np.full(2, unit, np.uint64)
    _core.divide_columns(multiples, units, out := np.empty_like(values))
    assert np.array_equal(out, multiples // unit)
    if (values % unit).any():
        with pytest.raises(ValueError, match="not multiples"):
            _core.divide_columns(values, units, out)


def test_level_that_would_overflow_is_refused():
    columns = [b"AA", b"BB", [1, 1], [2**62, 2**62], [1, 2], [0, 0], [0, 0]]
    with pytest.raises(OverflowError):
        replayed(
            _core.OrderBook(),
            list(map(list, columns)),
            (np.uint8, np.uint8, np.int64, np.int64, np.int64, np.uint8, bool),
        )


def test_boundary_refuses_wrong_shapes_bounds_and_output_types():
    text, out = np.frombuffer(b"12", np.uint8), np.empty(1, np.int64)
    with pytest.raises(ValueError, match="outside the text"):
        _core.parse_decimals(np.int32([0, 3]), text, 0, ".", out)
    with pytest.raises(ValueError, match="offsets: axis 0"):
        _core.parse_decimals(np.int32([0]), text, 0, ".", out)
    with pytest.raises(TypeError):
        _core.parse_decimals(np.int32([0, 2]), text, 0, ".", out.astype(np.int32))
    with pytest.raises(ValueError, match="too short"):
        _core.unpack_levels(np.zeros((1, 80), np.uint8), 48, 2, 1, np.empty((1, 4, 10), np.int64))
