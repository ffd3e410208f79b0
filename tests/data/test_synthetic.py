import numpy as np
import pytest
from resting_orders import ticks_a_lot
from sample_data import assert_same_events

import leadline
from leadline.data.synthetic import synthetic_market, write_dbn


def test_seed_determines_the_market():
    assert_same_events(synthetic_market(500, seed=3), synthetic_market(500, seed=3))
    assert not np.array_equal(synthetic_market(500, seed=3).values, synthetic_market(500, seed=4).values)


def test_every_event_survives_a_reader_and_still_says_synthetic(tmp_path):
    market = synthetic_market(20_000)
    write_dbn(market, tmp_path / "a.dbn.zst")
    again = leadline.read(tmp_path / "a.dbn.zst")
    assert_same_events(market, again)
    assert again.summary()["synthetic"]
    assert not again.dropped


@pytest.mark.parametrize("edge", [0, 0.5, 1])
def test_moves_drift_by_the_edge_that_was_set(edge):
    from scipy.signal import lfilter

    market = synthetic_market(400_000, edge=edge)
    moves, trades = np.diff(market.mid_half_ticks(), prepend=market.mid_half_ticks()[0]), market.tape
    prints, sides = (np.bincount(trades.event, weights, len(market)) for weights in (None, trades.side))
    pushes = np.sign(sides) * np.where(prints > 1, 1, -0.6) * (moves == 0)
    drift = np.tanh(lfilter([1], [1, -0.99], pushes) / 2)[moves != 0]
    assert set(np.abs(moves)) == {0, 1, 2}
    assert np.sign(moves[moves != 0]) @ drift / (drift @ drift) == pytest.approx(edge, abs=0.04)


@pytest.mark.parametrize("behind", [None, 0, 1, 2], ids=["the maker", "at the touch", "a tick back", "two back"])
@pytest.mark.parametrize(("queue", "latency", "size"), [("conservative", "1ms", 5), ("probabilistic", "0ms", 1)])
def test_resting_orders_earn_nothing_without_an_edge(behind, queue, latency, size):
    net_pnl, markouts = ticks_a_lot(range(4), 200_000, behind=behind, size=size, queue=queue, latency=latency)
    # The maker moves with the touch, so it is filled almost only by jumps, each of which costs it half a tick.
    assert (-0.55 if behind is None else -0.25) < markouts.mean() < 0
    assert behind is not None or net_pnl.mean() < 0  # an order table holds a position, whose P&L is mostly noise
