"""Wide tables of levels, in files and in memory, under their common names or the user's mapping."""

import io
import zipfile

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from sample_data import PACKERS, T0, assert_same_events, csv_text, dbn_bytes, record, ticking, write

import leadline
from leadline import LeadlineError, LeadlineWarning
from leadline.data.market import iso

ROWS = [(T0 + i * 1000, 9.29, 1 + i, 9.31, 0.5, 9.28, 3, 9.35, 4) for i in range(5)]
NAMES = {
    "databento": "{side}_{px}_0{zero}",
    "tardis": "{side}s[{zero}].{price}",
    "snake": "{side}_{price}_{one}",
    "camel": "{Side}{Price}{one}",
    "words": "{Side} {Price} L{one}",
    "level first": "L{one}_{side}_{px}",
    "index in the middle": "{side}{one}_{price}",
}


def header(style="snake"):
    words = [("px", "price"), ("sz", "amount")]
    fields = [
        {
            "side": side,
            "Side": side.title(),
            "px": short,
            "price": long,
            "Price": long.title(),
            "zero": level,
            "one": level + 1,
        }
        for level in range(2)
        for side in ("bid", "ask")
        for short, long in words
    ]
    return ["timestamp", *(NAMES[style].format(**field) for field in fields)]


def text(names, rows=ROWS):
    return "".join(",".join(map(str, row)) + "\n" for row in ([names] if names else []) + rows)


@pytest.fixture
def clean(tmp_path):
    return leadline.read(write(tmp_path / "clean.csv", text(header())))


def arrow_table():
    return pa.table(dict(zip(header(), zip(*ROWS, strict=True), strict=True)))


@pytest.mark.parametrize("style", NAMES)
def test_common_names_are_recognised(tmp_path, style):
    market = leadline.read(write(tmp_path / "a", text(header(style))))
    assert market.values[1, :, :3].tolist() == [[929, 928, 0], [20, 30, 0], [931, 935, 0], [5, 40, 0]]


def test_mapping_takes_names_or_numbers_with_or_without_a_header(tmp_path, clean):
    names, parts = list("tabcdefgh"), ("bid_price", "bid_size", "ask_price", "ask_size")
    by_name = {"time": "t"} | {part: [names[1 + i], names[5 + i]] for i, part in enumerate(parts)}
    by_number = {"time": 1} | {part: f"{2 + i},{6 + i}" for i, part in enumerate(parts)}
    for first_row, mapping in (names, by_name), (names, by_number), (None, by_number):
        path = write(tmp_path / "a", text(first_row))
        assert_same_events(leadline.read(path, settings={"columns": mapping}), clean)
        with pytest.raises(LeadlineError, match=r"Map them under \[columns\]"):
            leadline.read(path)
    with pytest.raises(LeadlineError, match=r"columns\.time names 'when'"):
        leadline.read(write(tmp_path / "a", text(names)), settings={"columns": by_name | {"time": "when"}})


@pytest.mark.parametrize("suffix", ["", *PACKERS])
def test_parquet_and_text_read_in_any_compression(tmp_path, clean, suffix):
    pyarrow.parquet.write_table(arrow_table(), packed := io.BytesIO(), row_group_size=2)
    for content in (packed.getvalue(), text(header())):
        path = write(tmp_path / f"a{suffix}", content).rename(tmp_path / "no suffix")
        assert_same_events(leadline.read(path), clean)


@pytest.mark.parametrize("kind", [pa.float32(), pa.decimal128(12, 4), pa.string(), pa.large_string()], ids=str)
def test_arrow_numbers_of_any_type_read_the_same(clean, kind):
    table = arrow_table()
    typed = [
        table[0].cast(pa.timestamp("ns", "Asia/Tokyo")),
        *(column.cast(pa.string()).cast(kind) for column in table.columns[1:]),
    ]
    assert_same_events(leadline.read(pa.table(typed, table.column_names)), clean)


def test_pandas_frame_may_have_its_time_in_the_index(clean):
    pandas = pytest.importorskip("pandas")
    frame = arrow_table().to_pandas()
    frame.index = pandas.to_datetime(frame.pop("timestamp").to_numpy())
    assert_same_events(leadline.read(frame.assign(symbol=pandas.Categorical(["X"] * 5))), clean)


def test_polars_frame_reads_eager_or_lazy(clean):
    polars = pytest.importorskip("polars")
    frame = polars.from_arrow(arrow_table()).with_columns(symbol=polars.lit("X").cast(polars.Categorical))
    assert_same_events(leadline.read(frame), clean)
    assert leadline.read(frame.lazy()).symbol == "X"


def test_databento_table_in_memory_keeps_its_trades(tmp_path):
    records = [*ticking(3), record(9000, action="T", side="B", price=100.25, size=2)]
    table = pyarrow.csv.read_csv(io.BytesIO(csv_text(records).encode()))
    assert_same_events(leadline.read(table), leadline.read(write(tmp_path / "a", dbn_bytes(records))))


def test_archive_of_a_batch_download_is_a_folder(tmp_path):
    with zipfile.ZipFile(tmp_path / "job.zip", "w") as archive:
        archive.writestr("metadata.json", "{}")
        for start in (5000, 0):
            archive.writestr(f"job/{start}.dbn.zst", PACKERS[".zst"](dbn_bytes(ticking(5, start))))
    assert len(leadline.read(tmp_path / "job.zip")) == 10


def test_huge_sizes_and_large_prices_stay_exact(tmp_path):
    market = leadline.read(
        write(tmp_path / "a", text(header()[:5], [(T0, 95_000_000, 123_456_789_012_345, 95_001_000, 1)]))
    )
    assert (market.tick_size, market.lot_size, market.values[0, :, 0].tolist()) == (
        1000,
        1,
        [95_000, 123_456_789_012_345, 95_001, 1],
    )


def time_read(tmp_path, *cells, names=("time",), **settings):
    rows = [(cell, 1, 1 + i, 2, 1) for i, cell in enumerate(cells)]
    return iso(
        leadline.read(write(tmp_path / "a", text([*names, *header()[1:5]], rows)), settings={"data": settings}).ts[0]
    )


@pytest.mark.parametrize(
    ("cell", "settings"),
    [
        ("2024/03/01 14:30", {}),
        ("2024-03-01 14:30:00 UTC", {}),
        ("2024-03-01T15:30:00+0100", {}),
        ("20240301 143000", {}),
        ("202403011430", {}),
        ("1.7093034e9", {}),
        ("01.03.2024 14:30", {"day_first": True}),
        ("3/1/2024 2:30:00 PM", {"day_first": False}),
        ("2024-03-01 09:30", {"timezone": "America/New_York"}),
    ],
)
def test_spellings_of_one_time_read_the_same(tmp_path, cell, settings):
    assert time_read(tmp_path, cell, **settings) == "2024-03-01T14:30:00.000000000Z"


def test_date_and_time_may_be_two_columns_and_a_day_over_12_settles_their_order(tmp_path):
    assert time_read(tmp_path, "01/03/2024,14:30:00.5", "13/03/2024,14:30:00", names=("Date", "Time")).startswith(
        "2024-03-01T14:30:00.5"
    )


@pytest.mark.parametrize(
    ("cell", "settings", "cause"),
    [
        ("01/03/2024 14:30", {}, r"data\.day_first"),
        ("31/02/2024 14:30", {}, "not a valid time"),
        ("34200.5", {}, r"data\.time_unit"),
        ("1.70930E+18", {}, "lost digits"),
        ("2024-11-03 01:30", {"timezone": "America/New_York"}, "change of the clocks"),
    ],
)
def test_time_that_is_ambiguous_is_never_guessed(tmp_path, cell, settings, cause):
    with pytest.raises(LeadlineError, match=cause):
        time_read(tmp_path, cell, **settings)


def test_times_too_coarse_to_tell_rows_apart_are_flagged(tmp_path):
    with pytest.warns(LeadlineWarning, match="50 rows share only 1 times"):
        time_read(tmp_path, *["2024-03-01"] * 50)


def test_clock_beside_a_date_needs_no_colons(tmp_path):
    assert time_read(tmp_path, "20240301,93000", names=("<DATE>", "<TIME>")).startswith("2024-03-01T09:30:00")


def test_pandas_time_index_wins_over_a_date_and_a_series_is_refused(clean):
    pandas = pytest.importorskip("pandas")
    frame = arrow_table().to_pandas()
    frame.index = pandas.to_datetime(frame.pop("timestamp").to_numpy())
    assert_same_events(leadline.read(frame.assign(date=frame.index.date)), clean)
    with pytest.raises(LeadlineError, match="ask price of level 1 is missing"):
        leadline.read(frame["bid_price_1"])
