"""What must hold for every strategy, on rough random markets with random settings."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from sample_data import cut
from simulating import (
    NO_RULES,
    as_inverse,
    builder_for,
    params_for,
    rough_inputs,
    rough_market,
    rough_settings,
    simulate,
    with_calm_spells,
)

from leadline.data.market import PRICES
from leadline.trading.simulator import replay
from leadline.trading.simulator.accounts import Accounts, CpuEngine
from leadline.trading.simulator.structs import FILL, REASONS, SENT, STRATEGIES, fees_paid, fill_fees, net_pnl

SEEDS = st.integers(0, 10**9)
SOME = settings(max_examples=12, deadline=None, derandomize=True, phases=[Phase.generate])  # a seed does not shrink
pytestmark = pytest.mark.parametrize("kind", ["book", "bars"])


@pytest.fixture(scope="module", params=STRATEGIES)
def strategy(request):
    return request.param


def case(seed, kind):
    market = rough_market(seed, kind)
    return market, rough_inputs(market, seed), [rough_settings(seed + i) for i in range(6)]


@SOME
@given(seed=SEEDS)
def test_cash_fees_and_position_reconcile_with_the_fills_and_the_orders(seed, kind, strategy):
    market, inputs, chosen = case(seed, kind)
    outcome, params = simulate(market, strategy, *chosen, orders=True, **inputs), params_for(market, strategy, *chosen)
    contract = builder_for(market, strategy).contract
    for i, (account, journal) in enumerate(zip(outcome.accounts, outcome.journals, strict=True)):
        fills, orders, exchange = (
            journal[journal["kind"] == FILL],
            journal[journal["kind"] == SENT],
            account["exchange"],
        )
        signed = fills["side"] * fills["lots"]
        assert (exchange["position"], exchange["cash"]) == (signed.sum(), -(signed * fills["price"]).sum())
        fees, funding = fees_paid(params, outcome.accounts, contract)[i], journal["funding"].sum()
        assert (fees, exchange["funding"]) == pytest.approx((fill_fees(params[[i]], fills, contract).sum(), funding))
        assert account["local"]["paid"] == pytest.approx(fees + funding)
        assert (account["local"]["position"], account["local"]["cash"]) == (exchange["position"], exchange["cash"])
        assert (fills["lots"] > 0).all() and (np.diff(fills["ts"]) >= 0).all() and not account["working"]

        if strategy == "orders":
            assert len(orders) + account["counts"]["outside_segments"] == account["next_table_row"]
            orders = inputs["order_table"]
        parents = orders[fills["order"] - 1]
        assert (np.bincount(fills["order"] - 1, fills["lots"], len(orders)) <= orders["lots"]).all()
        kinds, limits = (
            (parents["type"], 2 * parents["price"]) if strategy == "orders" else (parents["subtype"], parents["price"])
        )
        assert (fills["side"] * (limits - fills["price"]) >= 0)[kinds != 0].all()
        at_once = fills["reason"] == REASONS.index("segment_end")
        assert (fills["ts"] >= parents["ts"] + params["latency_ns"][i])[~at_once].all()


@SOME
@given(seed=SEEDS)
def test_limits_hold(seed, kind, strategy):
    market, inputs, chosen = case(seed, kind)
    outcome = simulate(market, strategy, *chosen, **inputs)
    for params, account, fills in zip(
        params_for(market, strategy, *chosen), outcome.accounts, outcome.journals, strict=True
    ):
        fills = fills[fills["kind"] == FILL]
        positions = np.append(0, np.cumsum(fills["side"] * fills["lots"]))
        assert np.abs(positions).max() <= (params["position_limit"] or np.inf)
        ends = np.searchsorted(fills["event"], [*market.segment_starts[1:2], len(market)])  # those foreseen
        assert not (params["flat_at_end"] and positions[ends].any())
        if stopped := account["risk"]["stopped_ts"]:
            late = fills["ts"] > stopped + params["latency_ns"]
            assert (fills["reason"][late] != 0).all()


@pytest.mark.parametrize(
    "strategy", [name for name in STRATEGIES if name not in ("random", "buy-and-hold", "agent", "user")]
)
@SOME
@given(seed=SEEDS)
def test_mirroring_the_market_mirrors_the_result(seed, kind, strategy):
    """Negating every price keeps margins and fees on value as they were."""
    market, inputs, chosen = case(seed, kind)
    values = market.values[:, [2, 3, 0, 1]] if kind == "book" else market.values[:, [0, 2, 1, 3, 4]]
    values[:, PRICES if kind == "book" else slice(4)] *= -1
    trades, order_table = (
        replace(market.tape, price_nanos=-market.tape.price_nanos, side=-market.tape.side),
        inputs["order_table"].copy(),
    )
    order_table["side"], order_table["price"] = -order_table["side"], -order_table["price"]
    flipped = {"moves": -inputs["moves"], "targets": -inputs["targets"], "order_table": order_table}
    plain = simulate(market, strategy, *chosen, **inputs)
    funding = replace(market.funding, rate=-market.funding.rate)
    mirror = simulate(replace(market, values=values, tape=trades, funding=funding), strategy, *chosen, **flipped)
    for journal, other in zip(plain.journals, mirror.journals, strict=True):
        seen = [
            sorted(zip(a["ts"], s * a["side"], s * a["price"], a["lots"], a["reason"], strict=True))
            for a, s in ((journal, 1), (other, -1))
        ]
        assert seen[0] == seen[1]


@SOME
@given(seed=SEEDS, stop=st.integers(20, 380))
def test_later_events_never_change_earlier_fills(seed, stop, kind, strategy):
    market, inputs, chosen = case(seed, kind)
    early = inputs | {name: inputs[name][:stop] for name in ("moves", "targets")}
    whole, part = (
        simulate(market, strategy, *chosen, **inputs),
        simulate(cut(market, 0, stop), strategy, *chosen, **early),
    )
    for pair in zip(whole.journals, part.journals, strict=True):
        first, second = (journal[journal["ts"] < market.ts[stop - 1]].tolist() for journal in pair)
        assert first == second


def test_chunks_threads_and_neighbours_change_nothing(kind, strategy, monkeypatch):
    market, inputs, chosen = case(3, kind)
    chosen.append(chosen[0] | NO_RULES | {"risk.flat_at_end": True})  # its segments may run side by side
    market = replace(market, segment_starts=np.array([0, 50, 51, 200, 390]))
    together = simulate(market, strategy, *chosen, **inputs)
    assert sum(map(len, together.journals))
    monkeypatch.setattr(replay, "_MAX_CHUNK_EVENTS", 7)
    for values, account, journal in zip(chosen, together.accounts, together.journals, strict=True):
        alone = simulate(market, strategy, values, engine=CpuEngine(3), **inputs)
        assert alone.journals[0].tolist() == journal.tolist()
        assert all(alone.accounts[0][part] == account[part] for part in ("exchange", "counts", "last_mid"))


def test_skipping_what_an_event_cannot_affect_changes_nothing(kind, strategy, monkeypatch):
    market = rough_market(4, kind, events=600)
    market = with_calm_spells(market, np.random.default_rng(4)) if kind == "book" else market
    inputs = rough_inputs(market, 4) | {"orders": True}
    chosen = [rough_settings(i) | {"risk.atr_interval": "1h" if i % 2 else "200ms"} for i in range(40)]
    skipping = simulate(market, strategy, *chosen, **inputs)
    monkeypatch.setattr(replay, "_CACHED_CHUNK_EVENTS", 1)  # so that no shortcut lasts to the next event
    monkeypatch.setattr(Accounts, "_book_changes", lambda *_: np.zeros(0, np.int32))
    plain = simulate(market, strategy, *chosen, **inputs)
    assert plain.accounts["exchange"]["fills"].any() and skipping.accounts.tobytes() == plain.accounts.tobytes()
    assert [journal.tobytes() for journal in skipping.journals] == [journal.tobytes() for journal in plain.journals]


@pytest.mark.parametrize("strategy", ["orders"])
@pytest.mark.parametrize("room", [0, 2])
@SOME
@given(seed=SEEDS)
def test_parking_far_orders_changes_no_fill(seed, room, kind, strategy):
    market, inputs, chosen = case(seed, kind)
    parked = simulate(market, strategy, *chosen, **inputs)
    with mock.patch.object(replay.SimOptions, "parked_slots", room):
        plain = simulate(market, strategy, *chosen, **inputs)
    for first, second in zip(parked.journals, plain.journals, strict=True):
        assert len(first) and sorted(first.tolist()) == sorted(second.tolist())


@SOME
@given(seed=SEEDS)
def test_inverse_account_equals_the_sum_of_its_fills(seed, kind, strategy):
    market, inputs, chosen = case(seed, kind)
    market = as_inverse(market)
    outcome, params = simulate(market, strategy, *chosen, **inputs), params_for(market, strategy, *chosen)
    contract = builder_for(market, strategy).contract
    for i, (account, journal) in enumerate(zip(outcome.accounts, outcome.journals, strict=True)):
        fills, funding = journal[journal["kind"] == FILL], journal["funding"].sum()
        gross = (fills["side"] * fills["lots"] * (1 / fills["price"] - 1 / account["last_mid"])).sum()
        net = gross - fill_fees(params[[i]], fills, contract).sum() - funding
        known = -account["local"]["position"] / account["last_mid"] - account["local"]["paid"]
        assert [net_pnl(params, outcome.accounts, contract)[i], contract.money(known)] == pytest.approx(
            [contract.money(net)] * 2, abs=1e-9
        )


@pytest.mark.gpu
@pytest.mark.parametrize("is_inverse", [False, True])
def test_gpu_equals_cpu_to_the_bit(kind, strategy, is_inverse, monkeypatch):
    import torch

    from leadline.trading.simulator.gpu import GpuEngine

    monkeypatch.setattr(replay, "_MAX_CHUNK_EVENTS", 1111)
    market = rough_market(5, kind, events=3000)
    market = as_inverse(market) if is_inverse else market
    if kind == "book" and not is_inverse:
        market = with_calm_spells(market, np.random.default_rng(5))
    if strategy == "vwap":
        market = replace(market, values=market.values.astype(np.int64))
    inputs, chosen = rough_inputs(market, 5) | {"ranks": True}, [rough_settings(i) for i in range(150)]
    on_cpu, on_gpu = (
        simulate(market, strategy, *chosen, engine=engine, orders=True, **inputs)
        for engine in (CpuEngine(), GpuEngine(torch.device("cuda", 0)))
    )
    assert on_cpu.accounts["exchange"]["fills"].any() and on_cpu.accounts.tobytes() == on_gpu.accounts.tobytes()
    assert [journal.tobytes() for journal in on_cpu.journals] == [journal.tobytes() for journal in on_gpu.journals]
    swept = simulate(market, strategy, *chosen, engine=GpuEngine(torch.device("cuda", 0)), journal=False, **inputs)
    assert swept.accounts.tobytes() == on_cpu.accounts.tobytes()  # a sweep has a kernel of its own
    assert swept.performance.tobytes() == on_gpu.performance.tobytes() == on_cpu.performance.tobytes()
