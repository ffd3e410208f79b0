import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from sample_data import bars_text, cut, random_bars, write
from streaming import assert_agree, untrained, updates

import leadline
from leadline import LeadlineError, LeadlineWarning
from leadline.data.market import BOOK_GAP_NS
from leadline.forecast.models import TRUNKS


def instruments(market, ticks):
    parts = [cut(market, 1000 * index, 1000 * index + 60) for index in range(len(ticks))]
    return [
        replace(part, instrument=replace(part.instrument, tick_nanos=round(tick * 1e9)))
        for part, tick in zip(parts, ticks, strict=True)
    ]


@pytest.mark.parametrize("names", [*TRUNKS, "logistic", "gru deeplob"])
def test_each_instrument_equals_a_stream_of_its_own_whatever_the_others_get(market, device, names):
    ticks, rng = [0.25, 0.01, 5], np.random.default_rng(0)
    model, markets = untrained(market, *names.split(), device=device), instruments(market, ticks)
    batch, alone = model.stream_batch(3, tick_size=ticks), [model.stream(tick_size=tick) for tick in ticks]
    want, statuses = np.full((3, 2), np.nan), set()
    batch.warm_up(1, cut(markets[1], 0, 10)), alone[1].warm_up(cut(markets[1], 0, 10))

    for event, rows in enumerate(zip(*(updates(cut(part, 10, 60)) for part in markets), strict=True)):
        columns = [np.array(column) for column in zip(*rows, strict=True)]
        columns[0][2] += 2 * BOOK_GAP_NS * (event >= 30)
        columns[1][rng.random(3) < 0.1, 0] = np.nan
        if event == 20:
            batch.reset(0), alone[0].reset()
        for update in (columns, columns[:5]) if event % 7 == 0 else (columns,):  # the second is unchanged
            active = (rng.random(3) < 0.8) | (event in (0, 20))
            got = batch.step(*update, active=active)
            for index in np.flatnonzero(active):
                want[index] = alone[index].step(*(column[index] for column in update))
            assert got.device.type == batch.p_move.device.type == device
            assert_agree(got.cpu(), want)
            assert_agree(batch.p_move.cpu(), [live.p_move for live in alone])
            assert batch.status == [live.status for live in alone]
            statuses |= set(batch.status)
    assert statuses == {"first", "new", "unchanged", "bad_number"}


def test_results_of_calls_that_were_never_waited_for_are_all_right(market, device):
    model, short = untrained(market, "ssm-cfc", device=device, sizes={}), cut(market, 0, 100)
    batch, alone = model.stream_batch(300), model.stream()
    rows = [(ts, *(np.tile(side, (300, 1)) for side in rest[:4]), *rest[4:]) for ts, *rest in updates(short)]
    got = torch.stack([batch.step(*row) for row in rows]).cpu()
    want = np.array([alone.step(*update) for update in updates(short)])
    assert_agree(got, np.broadcast_to(want[:, None], got.shape))


def test_bars_go_through_a_batch(tmp_path, device):
    market = leadline.read(write(tmp_path / "bars.csv", bars_text(random_bars(3000))))
    model = untrained(market, "ssm-cfc", device=device)
    batch, alone = model.stream_batch(2), model.stream()
    for update in updates(cut(market, 0, 20)):
        assert_agree(batch.step_bar(*update).cpu(), [alone.step_bar(*update)] * 2)


def test_mistakes_are_named(market):
    model, book = untrained(market, "gru"), [np.full((2, 1), value) for value in (1.0, 5, 2, 5)]
    batch = model.stream_batch(2)
    for call, message in [
        (lambda: model.stream_batch(0), "how many"),
        (lambda: model.stream_batch(2, tick_size=[1, 2, 3]), "one for each of the 2"),
        (lambda: model.stream_batch(2, lot_size=[1, -1]), "positive number"),
        (lambda: batch.step(1.5, *book), "whole number of nanoseconds"),
        (lambda: batch.step(1, book[0][0], *book[1:]), r"shape \[2, levels\]"),
        (lambda: batch.step(1, np.ones((2, 3)), *book[1:]), "number of levels"),
        (lambda: batch.step(1, *book, active=[0, 1]), "boolean"),
        (lambda: batch.step_bar(1, 1, 1, 1, 1), "from books"),
        (lambda: batch.reset(2), "from 0 to 1"),
    ]:
        with pytest.raises(LeadlineError, match=message):
            call()
    assert batch.status == ["waiting"] * 2
    with pytest.warns(LeadlineWarning, match="instrument 0 got a price between"):
        batch.step(1, book[0] + 0.1, *book[1:])


def test_batch_made_in_inference_mode_works_outside_it_and_is_freed_at_once(market, device):
    model = untrained(market, "gru", device=device)
    with torch.inference_mode():
        batch = model.stream_batch(1)
    assert batch.step(1, [[1]], [[1]], [[2]], [[1]]).isfinite().all()
    alive = weakref.ref(batch._device_step)
    del batch
    assert alive() is None


def test_forecast_that_stops_being_finite_is_an_error_until_a_reset(market, device):
    model = untrained(market, "ssm-cfc", device=device)
    batch, rows = model.stream_batch(1), [[np.array([cell]) for cell in row] for row in updates(cut(market, 0, 9))]
    batch.step(*rows[0])
    weight = model.run.model.baselines.weight
    good = weight.clone()
    weight.fill_(torch.nan)
    with pytest.raises(LeadlineError, match="not finite"):
        [batch.step(*row) for row in rows[1:4]]
    weight.copy_(good), batch.reset()
    assert all(batch.step(*row).isfinite().all() for row in rows[4:])
