"""Databento's downloads and live captures: symbols, consolidated feeds, statuses, exports and the scale of prices."""

import datetime
import io
import json
import struct
import zipfile
from types import SimpleNamespace

import databento_dbn as dbn
import numpy as np
import pandas as pd
import pytest
from sample_data import T0, assert_same_events, read_in_small_blocks, write

import leadline
from leadline import LeadlineError, LeadlineWarning
from leadline.data.market import DAY_NS, NANO

RTYPES = {
    "mbp-1": 1,
    "tbbo": 1,
    "mbp-10": 10,
    "cmbp-1": 177,
    "tcbbo": 194,
    "cbbo-1s": 192,
    "bbo-1s": 195,
    "bbo-1m": 196,
}
DAY = DAY_NS // NANO
EXPORTS = ["csv", "raw.csv", "json", "raw.json", "parquet", "raw.parquet"]


def header(second, rtype, size, instrument_id, publisher):
    return struct.pack("<BBHIQ", size // 4, rtype, publisher, instrument_id, T0 + second * NANO - 500)


def quote(second, price=100, action="A", schema="mbp-1", instrument_id=7, publisher=1, sequence=None):
    """Returns a record whose bid size is one more than its second of the day's trading."""
    bid, depth = round(price * NANO), 10 if schema == "mbp-10" else 1
    sequence = second + 1 if sequence is None else sequence
    fields = struct.pack("<qIccBBQiI", bid, 2, action.encode(), b"A", 128, 0, T0 + second * NANO, 0, sequence)
    levels = [(bid - level * bid // 100, bid + (level + 1) * bid // 100) for level in range(depth)]
    book = b"".join(struct.pack("<qqIIII", *prices, second % DAY + 1, 5, 1, 1) for prices in levels)
    return header(second, RTYPES[schema], 48 + len(book), instrument_id, publisher) + fields + book


def trade(second, publisher=1):
    fields = struct.pack("<qIccBBQiI", 100 * NANO, 2, b"T", b"A", 128, 0, T0 + second * NANO, 0, second)
    return header(second, 0, 48, 7, publisher) + fields


def bar(second):
    return header(second, 0x22, 56, 7, 1) + struct.pack("<4qQ", *(np.array([100, 102, 99, 101]) * NANO), 9)


def status(second, is_trading, action=None, instrument_id=7, publisher=1):
    action = (7 if is_trading == "Y" else 8) if action is None else action
    fields = struct.pack("<QHHH3s7x", T0 + second * NANO, action, 0, 0, f"{is_trading}~~".encode())
    return header(second, 18, 40, instrument_id, publisher) + fields


def mapping(symbol, instrument_id=7, version=3, start=2**64 - 1, end=2**64 - 1):
    layout = "<22s22s4xQQ" if version == 1 else "<x71sx71sQQ"
    fields = struct.pack(layout, b"ALL_SYMBOLS", symbol.encode(), start, end)
    return header(0, 22, 16 + len(fields), instrument_id, 0) + fields


def dbn_file(records, schema="mbp-1", symbols=(("ABC", 7),), version=3):
    first = datetime.date(2024, 3, 1)
    span = {"start_date": first, "end_date": first + datetime.timedelta(9)}
    mappings = [
        SimpleNamespace(raw_symbol=name, intervals=[SimpleNamespace(symbol=str(number), **span)])
        for name, number in symbols
    ]
    stypes = dbn.SType.RAW_SYMBOL, dbn.SType.INSTRUMENT_ID
    metadata = dbn.Metadata("TEST", T0, *stypes, schema and dbn.Schema(schema), mappings=mappings, version=version)
    return metadata.encode() + b"".join(records)


def exported(content, encoding, symbols=True):
    """Returns a DBN file as the vendor's library exports it. Parquet has the types of its `to_df`."""
    if encoding == "dbn":
        return content
    pretty, out = not encoding.startswith("raw"), io.BytesIO()
    kind = dbn.Encoding.JSON if encoding.endswith("json") else dbn.Encoding.CSV
    pretty_times = pretty or "parquet" in encoding
    transcoder = dbn.Transcoder(out, kind, dbn.Compression.NONE, pretty, pretty_times, symbols)
    transcoder.write(content)
    transcoder.flush()
    if "parquet" not in encoding:
        return out.getvalue()
    frame = pd.read_csv(io.BytesIO(out.getvalue()), index_col=0, parse_dates=[0])
    return frame.to_parquet()


@pytest.fixture
def read(tmp_path):
    def read(*contents, **options):
        return leadline.read([write(tmp_path / str(i), file) for i, file in enumerate(contents)], **options)

    return read


def seconds(market):
    return ((market.ts - T0) // NANO).tolist()


@pytest.mark.parametrize("schema", [*RTYPES, "ohlcv-1h"])
def test_export_equals_its_dbn_file(read, schema):
    if schema == "ohlcv-1h":
        records = [bar(second) for second in (0, 7200, 14400)]
    else:
        actions = "T" if schema.startswith("t") else "AAT"
        records = [quote(second, 100 + second, actions[second % len(actions)], schema) for second in range(7)]
    content = dbn_file(records, schema)
    expected = read(content)
    for encoding in "csv", "raw.json", "parquet":
        market = read(exported(content, encoding))
        assert_same_events(market, expected)
        assert (market.symbol, market.dropped, market.feed_delay_ns) == (
            "ABC",
            expected.dropped,
            expected.feed_delay_ns,
        )
        assert market.sources[0].format.split()[::2] == ["Databento", "bars" if schema == "ohlcv-1h" else schema]
    assert (market.feed_delay_ns is None) == ("bbo-" in schema or schema == "ohlcv-1h")


def test_json_may_be_indented_cut_into_blocks_or_cut_off(read, monkeypatch):
    content = dbn_file([quote(second, schema="mbp-10") for second in range(9)], "mbp-10")
    expected, lines = read(content), exported(content, "json", symbols=False).decode().splitlines()
    heartbeat = '{"hd":{"ts_event":"1","rtype":23,"publisher_id":0,"instrument_id":0},"msg":"Heartbeat"}'
    indented = "\n".join(json.dumps(json.loads(line), indent=4) for line in lines)
    read_in_small_blocks(monkeypatch)
    for text in indented, "\r\n".join([heartbeat, *lines[:4], heartbeat, "", *lines[4:]]):
        assert_same_events(read(text), expected)
        with pytest.warns(LeadlineWarning, match="cut off"):
            assert len(read(text[:-50])) == 8
    with pytest.raises(LeadlineError, match="a record is corrupt"):
        read("\n".join([*lines[:4], lines[4][:-9], *lines[5:]]))


def test_export_of_two_schemas_is_refused(read):
    sampled = [exported(dbn_file([quote(0, schema=schema)], schema), "csv") for schema in ("bbo-1s", "bbo-1m")]
    with pytest.raises(LeadlineError, match=r"line 4, column rtype: '196'.*one schema a file"):
        read(b"".join(sampled))


@pytest.mark.parametrize("encoding", ["dbn", "csv", "raw.json", "parquet"])
def test_consolidated_book_keeps_the_trades_of_every_venue(read, encoding):
    def consolidated(schema, kinds):
        records = [quote(second, 5, action, schema, publisher=venue) for second, (action, venue) in enumerate(kinds)]
        return exported(dbn_file(records, schema), encoding)

    trades = [("T", 22), ("T", 35), ("T", 26), ("T", 29)]
    assert len(read(consolidated("cmbp-1", [("A", 30)] * 6 + trades)).tape.event) == 4
    assert read(consolidated("tcbbo", trades)).counts["records"] == 4
    separate = exported(dbn_file([trade(1, 22), trade(2, 35)], "trades"), encoding)
    market = read(consolidated("cbbo-1s", trades), separate)
    assert (len(market), len(market.tape.event)) == (4, 2)


def test_trades_keep_their_times_where_every_sequence_is_zero(read):
    market = read(dbn_file([quote(second, action=action, sequence=0) for second, action in enumerate("ATTAT")]))
    assert (market.ts[market.tape.event] - T0).tolist() == [NANO, 2 * NANO, 4 * NANO]


SYMBOLOGIES = {
    "symbology.json": json.dumps(
        {
            "result": {
                "AAPL": [{"d0": "2024-03-01", "d1": "2024-03-02", "s": "7"}],
                "MSFT": [{"d0": "2024-03-04", "d1": "2024-03-05", "s": "7"}],
            },
            "stype_in": "raw_symbol",
        }
    ),
    "symbology.csv": "raw_symbol,instrument_id,date\nAAPL,7,2024-03-01\nMSFT,7,2024-03-04\n",
}


def two_days(encoding, publisher=2):
    days = [quote(0, 180, publisher=publisher)], [quote(3 * DAY, 410, publisher=publisher)]
    return [exported(dbn_file(records, symbols=()), encoding, symbols=False) for records in days]


@pytest.mark.parametrize("encoding", ["dbn", "csv", "raw.json"])
@pytest.mark.parametrize("name", SYMBOLOGIES)
def test_symbology_beside_the_files_or_in_their_archive_tells_an_ids_meanings_apart(tmp_path, name, encoding):
    (folder := tmp_path / "download").mkdir()
    files = [write(folder / f"{day}.zst", content) for day, content in enumerate(two_days(encoding))]
    write(folder / name, SYMBOLOGIES[name])
    with zipfile.ZipFile(tmp_path / "download.zip", "w") as archive:
        for file in folder.iterdir():
            archive.write(file, f"job/{file.name}")
    for source in folder, files, tmp_path / "download.zip":
        with pytest.raises(LeadlineError, match=r"several instruments: AAPL \(1 records\), MSFT"):
            leadline.read(source)
    market = leadline.read(files, symbol="MSFT")
    assert (seconds(market), [source.name for source in market.sources]) == ([3 * DAY], ["1.zst"])


def test_changed_symbology_is_not_served_from_the_cache(tmp_path):
    path = write(tmp_path / "day.csv", two_days("csv")[0])
    assert leadline.read(path).symbol == "7"
    for symbol in "AAPL", "TSLA":
        write(tmp_path / "symbology.json", SYMBOLOGIES["symbology.json"].replace("AAPL", symbol))
        assert leadline.read(path).symbol == symbol
    write(tmp_path / "symbology.json", "{")
    with pytest.raises(LeadlineError, match=r"symbology\.json: this is not Databento's symbology"):
        leadline.read(path)


@pytest.mark.parametrize("encoding", ["dbn", "csv"])
def test_bare_id_is_not_joined_across_days_unless_the_venue_keeps_its_ids(read, encoding):
    with pytest.raises(LeadlineError, match=r"only the id 7, on 2 days.*default.symbol"):
        read(*two_days(encoding))
    market = read(*two_days(encoding), default_symbol="ABC")
    assert (market.symbol, len(market)) == ("ABC", 2)
    assert len(read(*two_days(encoding, publisher=1))) == 2


@pytest.mark.parametrize("version", [1, 2, 3])
def test_live_mapping_holds_from_where_it_stands_in_the_file(read, monkeypatch, version):
    records = [mapping("AAPL", 7, version), quote(0), quote(1), mapping("MSFT", 7, version), quote(2)]
    capture = dbn_file([*records, mapping("AAPL", 8, version), quote(3, instrument_id=8)], None, (), version)
    assert seconds(read(capture, symbol="AAPL")) == [0, 1, 3]
    read_in_small_blocks(monkeypatch, 97)
    assert seconds(read(capture, symbol="MSFT")) == [2]


def test_live_mappings_with_dates_hold_on_their_days(read):
    midnight = (T0 // DAY_NS + 1) * DAY_NS
    records = [mapping("AAPL", start=T0, end=midnight), mapping("MSFT", start=midnight), quote(0), quote(DAY)]
    assert seconds(read(dbn_file(records, None, ()), symbol="AAPL")) == [0]


@pytest.mark.parametrize(("schema", "action"), [("bbo-1s", "A"), ("cbbo-1s", "A"), ("tbbo", "T"), ("mbp-1", "A")])
def test_live_capture_has_the_schema_of_its_richest_records(read, schema, action):
    records = [record for second in range(3) for record in (trade(second), quote(second, 100, action, schema))]
    market = read(dbn_file([mapping("ABC"), *records], None, ()))
    assert (market.sources[0].format, len(market)) == (f"Databento DBN {schema}", 3)


BOOK = dbn_file(map(quote, range(10)))


@pytest.mark.parametrize("encoding", ["dbn", "csv", "raw.json", "parquet"])
def test_books_are_halted_from_when_the_status_is_received(read, encoding):
    records = [status(2, "N"), status(3, "~", 14), status(4, "Y"), status(6, "N", instrument_id=8)]
    records += [status(7, "N", publisher=2), status(8, "~", 9)]
    market = read(BOOK, exported(dbn_file(records, "status", [("ABC", 7), ("XYZ", 8)]), encoding))
    assert (seconds(market), market.segment_starts.tolist()) == ([0, 1, 4, 5, 6, 7], [0, 2])
    assert market.dropped == {"halted": 4}


def test_halt_with_no_book_in_it_breaks_the_segment_also_within_a_live_capture(read, monkeypatch):
    read_in_small_blocks(monkeypatch, 97)
    halt, books = [status(2, "N"), status(3, "Y")], [quote(second) for second in (0, 1, 5, 6)]
    capture = dbn_file([mapping("ABC"), *books[:2], *halt, *books[2:]], None, ())
    by_id = dbn_file(books, symbols=[("ES.c.0", 7)]), dbn_file(halt, "status", [("ESH4", 7)])
    for market in read(capture), read(*by_id):
        assert (len(market), market.segment_starts.tolist()) == (4, [0, 2])


def test_halt_lasts_overnight_but_a_close_does_not_outlast_the_status_files(read):
    book = dbn_file([quote(0), quote(DAY)])
    assert seconds(read(book, dbn_file([status(5, "N")], "status"))) == [0]
    with pytest.warns(LeadlineWarning, match="nothing of ABC on 2024-03-02"):
        assert seconds(read(book, dbn_file([status(5, "N", 12)], "status"))) == [0, DAY]


def test_front_month_is_halted_only_by_its_own_status(read):
    symbols = [("ESH4", 7), ("ESM4", 8)]
    books = [quote(0, action="T"), quote(1, instrument_id=8), quote(DAY), quote(DAY + 1, action="T", instrument_id=8)]
    books += [quote(DAY + 3), quote(2 * DAY), quote(2 * DAY + 1, instrument_id=8)]
    statuses = [status(DAY - 1, "N", instrument_id=8), status(DAY + 2, "N"), status(DAY + 9, "Y", instrument_id=8)]
    market = read(dbn_file(books, symbols=symbols), dbn_file(statuses, "status", symbols), symbol="ES")
    assert seconds(market) == [DAY, 2 * DAY + 1]


def test_consolidated_book_is_halted_only_while_every_venue_is(read):
    book = dbn_file([quote(second, schema="cmbp-1", publisher=30) for second in range(4)], "cmbp-1")
    changes = [(0, "Y", 22), (0, "Y", 35), (1, "N", 22), (2, "N", 35), (3, "Y", 22)]
    statuses = dbn_file([status(second, state, publisher=venue) for second, state, venue in changes], "status")
    assert seconds(read(book, statuses)) == [0, 1, 3]


@pytest.mark.parametrize("encoding", ["dbn", "csv", "raw.json", "parquet"])
@pytest.mark.parametrize(("schema", "rtype", "size"), [("statistics", 24, 80), ("imbalance", 20, 112)])
def test_schema_with_no_book_is_passed_over_by_name(read, capsys, encoding, schema, rtype, size):
    record = (header(0, rtype, size, 7, 1) + struct.pack("<Q", T0)).ljust(size, b"N")
    other = exported(dbn_file([record], schema), encoding)
    assert len(read(BOOK, other)) == 10
    assert f"Passed over as Databento {schema}" in capsys.readouterr().err
    with pytest.raises(LeadlineError, match=f"only Databento {schema}"):
        read(other)


@pytest.mark.parametrize("encoding", EXPORTS)
@pytest.mark.parametrize("price", [0.00002, 90_000_000])
def test_exports_scale_does_not_depend_on_the_size_of_its_prices(read, encoding, price):
    assert read(exported(dbn_file([quote(0, price)]), encoding)).mid[0] == pytest.approx(price * 1.005)


@pytest.mark.parametrize("encoding", ["csv", "raw.csv", "json", "raw.parquet"])
@pytest.mark.parametrize(("tick", "multiplier"), [(0.0000005, 0.1), (1000, 2e9)])
def test_definitions_scale_does_not_depend_on_the_size_of_its_numbers(read, encoding, tick, multiplier):
    definition = bytearray(header(0, 19, 520, 7, 1) + struct.pack("<Qq", T0, round(tick * NANO))).ljust(520, b"\0")
    struct.pack_into("<q", definition, 80, round(multiplier * NANO))
    definition[238:241] = b"ABC"
    market = read(dbn_file([quote(0, 100_000)]), exported(dbn_file([definition], "definition"), encoding))
    assert (market.tick_size, market.instrument.multiplier) == (tick, multiplier)


def test_plain_table_with_databentos_name_for_time_is_not_scaled(read):
    market = read(f"ts_event,bid,bid_size,ask,ask_size\n{T0},90000000,1,90001000,1\n")
    assert (market.mid[0], market.tick_size) == (90_000_500, 1000)


@pytest.mark.parametrize("kind", ["saved by a spreadsheet", "columns left out"])
def test_whole_prices_that_may_be_either_ask_for_the_setting(read, kind):
    if kind == "columns left out":
        text, fixed_point, mid = (
            f"ts_recv,bid_px_00,ask_px_00,bid_sz_00,ask_sz_00\n{T0},{4 * NANO},{5 * NANO},1,1\n",
            True,
            4.5,
        )
    else:
        text, fixed_point, mid = (
            exported(dbn_file([quote(0, 38_000)]), "csv").replace(b".000000000,", b","),
            False,
            38_190,
        )
    with pytest.raises(LeadlineError, match=r"every price is a whole number.*data\.fixed_point"):
        read(text)
    assert read(text, settings={"data.fixed_point": fixed_point}).mid[0] == mid
