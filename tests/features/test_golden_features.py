"""A version's feature values never change. If this fails, raise the version, and keep the old one loadable."""

import json
from pathlib import Path

import numpy as np
import pytest

from leadline.data.market import NANO, Instrument, Market, Trades
from leadline.features.sets import book_and_levels, standard_set

EVENTS, KEPT_ROWS = 1500, [0, 1, 7, 300, 1199, 1200, 1499]
SETS = {f"{kind}-{version}": standard_set(kind, version) for kind in ("book", "bars") for version in (1, 2)}
SETS |= {f"levels-{version}": book_and_levels(version) for version in (1, 2)}


def fixed_market(kind):
    """Plain arithmetic, which no library's random numbers can change."""
    i = np.arange(EVENTS)

    def noise(salt, below):
        return (i * i * (2 * salt + 31) + i * 17 + salt) % 1009 % below

    mid = 5000 + np.cumsum(noise(1, 3) - 1)
    ts = 19_000 * 86_400 * NANO + np.cumsum(1 + noise(2, 200)) * (NANO if kind == "bars" else 1000)
    if kind == "bars":
        close = mid + noise(3, 5) - 2
        values = np.stack(
            [mid, np.maximum(mid, close) + noise(4, 3), np.minimum(mid, close) - noise(5, 3), close, noise(6, 50)], 1
        )
        trades = Trades.none()
    else:
        values = np.zeros((EVENTS, 4, 10), np.int64)
        for row, sign in (0, -1), (2, 1):
            values[:, row] = (
                mid[:, None] + sign * np.cumsum([1 + noise(row + level, 2) for level in range(10)], axis=0).T
            )
            values[:, row + 1] = np.stack([1 + noise(20 * row + level, 40) for level in range(10)], 1)
            values[:, row : row + 2] *= (np.arange(10) <= noise(row + 9, 14)[:, None])[:, None]
        event = np.repeat(i, noise(7, 3))
        trades = Trades(event, mid[event] * NANO, 1 + noise(8, 9)[event], (noise(9, 3)[event] - 1).astype(np.int8))
    return Market(Instrument("X", NANO, NANO), ts, values, trades, np.array([0, 1200]))


def digest(name):
    inputs = SETS[name]
    values = inputs.compute(fixed_market(inputs.kind)).astype(float)
    rows = np.vstack([values[KEPT_ROWS], values.mean(axis=0), values.std(axis=0)])
    columns = list(zip(inputs.names, rows.T.round(6).tolist(), strict=True))
    return dict(columns[-40:] if name.startswith("levels") else columns)


@pytest.mark.parametrize("name", SETS)
def test_values_of_this_version_have_not_changed(name):
    golden = json.loads((Path(__file__).parent / "golden" / f"{name}.json").read_text())
    assert golden.pop("fingerprint") == SETS[name].fingerprint
    assert list(golden) == list(digest(name))
    np.testing.assert_allclose(list(digest(name).values()), list(golden.values()), atol=5e-6)
