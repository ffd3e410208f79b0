"""Front months and instrument definitions."""

import pytest
from sample_data import T0, bars_text, record, ticking

from leadline import LeadlineError, LeadlineWarning
from leadline.data.market import DAY_NS

DAY_MINUTES = 1440
# By day, each contract's volume. ESM4 overtakes on day 2, so it is the front month from day 3.
VOLUMES = [{"ESH4": 9, "ESM4": 1}, {"ESH4": 9, "ESM4": 2}, {"ESH4": 3, "ESM4": 8}, {"ESH4": 1, "ESM4": 9}]
PRICES = {"ESH4": 100, "ESM4": 200, "ESH4-ESM4": 1, "NQH4": 900}


def test_bars_follow_the_front_month_by_the_previous_days_volume(read):
    rows = [
        (day * DAY_MINUTES, *[PRICES[symbol]] * 4, volume, symbol)
        for day, volumes in enumerate(VOLUMES)
        for symbol, volume in (volumes | {"ESH4-ESM4": 99}).items()
    ]
    text = bars_text(rows, "time,open,high,low,close,volume,symbol")
    market = read(text)
    assert (market.symbol, market.mid.tolist(), market.segment_starts.tolist()) == ("ES", [100, 100, 200], [0, 2])
    assert market.dropped == {"spread": 4, "first_day": 2, "back_month": 3}
    assert read(text, symbol="ESM4").mid.tolist() == [200] * 4
    with pytest.raises(LeadlineError, match="two days of data"):
        read("\n".join(text.splitlines()[:4]))


def test_books_follow_the_front_month_and_a_root_must_be_chosen_among_several(read):
    days = [
        [
            record(
                day * DAY_NS + number,
                [(PRICES[symbol], 1)],
                [(PRICES[symbol] + 2, 1)],
                "T",
                "B",
                1.0,
                volume,
                symbol=symbol,
                instrument_id=number,
            )
            for number, (symbol, volume) in enumerate((volumes | {"NQH4": 50}).items())
        ]
        for day, volumes in enumerate(VOLUMES)
    ]
    with pytest.raises(LeadlineError, match=r"root follows its front month: ES \(8 records\), NQ"):
        read(*days)
    market = read(*days[::-1], symbol="ES", settings={"data.max_gap": "9d"})
    assert (market.mid.tolist(), market.segment_starts.tolist()) == ([101, 101, 201], [0, 2])
    assert read(*days, symbol="ES.FUT", start="2024-03-04").mid.tolist() == [201]


@pytest.mark.parametrize("numbers", ["0.05,50.0", "50000000,50000000000"], ids=["decimal", "fixed point"])
def test_definition_supplies_tick_and_multiplier_unless_a_setting_does(read, numbers):
    definitions = (
        f"ts_recv,raw_symbol,contract_multiplier,min_price_increment,unit_of_measure_qty\n{T0},ABC,7,{numbers}\n"
    )
    summary = read(definitions, ticking(3)).summary()
    assert (summary["tick_size"], summary["multiplier"], summary["origins"]["multiplier"]) == (
        0.05,
        50,
        "from the definition",
    )
    assert read(definitions, ticking(3), tick_size=0.25).tick_size == 0.25
    with pytest.warns(LeadlineWarning, match="nothing on ABC"):
        assert read(definitions.replace("ABC", "XYZ"), ticking(3)).tick_size == 0.25
