"""Builders of small vendor files and markets for tests."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import databento_dbn as dbn
import numpy as np
import torch
import zstandard
from scipy.signal import lfilter

from leadline.data import cache
from leadline.data.io import text
from leadline.data.io.files import HEAD_BYTES, InputFile
from leadline.data.market import NANO, BookOutages, Trades
from leadline.data.vendors import databento

T0 = 1_709_303_400 * NANO  # 2024-03-01 14:30:00 UTC
LAST, TOB, SNAPSHOT, BAD_BOOK = 128, 64, 32, 4
TINY = {"model.width": 16, "model.state": 4, "model.cell": 16, "model.head": 8, "train.lanes": 8, "train.window": 32}
TINY["model.embedding"] = 16
TINY_FLAGS = [flag for name, value in TINY.items() for flag in ("--set", f"{name}={value}")]


def record(ts, bids=((100.0, 5),), asks=((100.25, 7),), action="A", side="N", price=None, size=0, flags=LAST, **more):
    """Return one Databento record, `ts` nanoseconds after T0."""
    fields = {"sequence": ts % 2**32, "instrument_id": 1, "publisher_id": 1, "order_id": 0, "symbol": "ABC"} | more
    return SimpleNamespace(
        ts=T0 + ts, bids=bids, asks=asks, action=action, side=side, price=price, size=size, flags=flags, **fields
    )


def ticking(count, start=0, **fields):
    """Return records that each change the best bid's size."""
    return [record(start + i * 1000, bids=((100.0, 1 + i % 97),), **fields) for i in range(count)]


def _fixed(price):
    return dbn.UNDEF_PRICE if price is None else round(price * NANO)


def _levels(row, depth):
    """Return the bid price, ask price, bid size and ask size of each level."""
    bids, asks = ([*side, *[(None, 0)] * depth][:depth] for side in (row.bids, row.asks))
    return [(bid[0], ask[0], bid[1], ask[1]) for bid, ask in zip(bids, asks, strict=True)]


def dbn_bytes(records, schema="mbp-10", mappings=None):
    """Encode records with the vendor's library. `mappings` lists (symbol, id, first day after T0, days)."""
    day = datetime.date(2024, 3, 1)
    spans = {}
    for symbol, number, first, days in mappings or {(r.symbol, r.instrument_id, 0, 30) for r in records}:
        start = day + datetime.timedelta(first)
        spans.setdefault(symbol, []).append(
            SimpleNamespace(start_date=start, end_date=start + datetime.timedelta(days), symbol=str(number))
        )
    parts = [
        dbn.Metadata(
            dataset="TEST",
            start=T0,
            stype_in=dbn.SType.RAW_SYMBOL,
            stype_out=dbn.SType.INSTRUMENT_ID,
            schema=dbn.Schema(schema),
            symbols=list(spans),
            mappings=[SimpleNamespace(raw_symbol=symbol, intervals=intervals) for symbol, intervals in spans.items()],
        ).encode()
    ]
    for r in records:
        common = {name: getattr(r, name) for name in ("publisher_id", "instrument_id", "size", "flags", "sequence")}
        common |= {"ts_event": r.ts - 500, "ts_recv": r.ts, "price": _fixed(r.price)}
        common |= {"action": dbn.Action(r.action), "side": dbn.Side(r.side)}
        pairs = [dbn.BidAskPair(_fixed(bid), _fixed(ask), *sizes) for bid, ask, *sizes in _levels(r, 10)]
        if schema == "mbo":
            parts.append(bytes(dbn.MBOMsg(order_id=r.order_id, **common)))
        elif schema == "mbp-10":
            parts.append(bytes(dbn.MBP10Msg(depth=0, levels=pairs, **common)))
        else:
            parts.append(bytes(dbn.MBP1Msg(depth=0, levels=pairs[0], **common)))
    return b"".join(parts)


def csv_text(records, schema="mbp-10", pretty=True):
    def price(value):
        return ("" if value is None else f"{value:.9f}") if pretty else _fixed(value)

    def time(ts):
        return f"{np.datetime64(ts, 'ns')}Z" if pretty else ts

    depth = {"mbp-10": 10, "mbo": 0}.get(schema, 1)
    plain = ["publisher_id", "instrument_id", "action", "side", "size", "flags", "sequence"]
    if schema == "mbo":
        plain.append("order_id")
    levels = [f"{name}_{i:02}" for i in range(depth) for name in ("bid_px", "ask_px", "bid_sz", "ask_sz")]
    rows = [["ts_recv", "ts_event", "price", *plain, *levels, "symbol"]]
    for r in records:
        cells = [cell for bid, ask, *sizes in _levels(r, depth) for cell in (price(bid), price(ask), *sizes)]
        rows.append(
            [time(r.ts), time(r.ts - 500), price(r.price), *(getattr(r, name) for name in plain), *cells, r.symbol]
        )
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def _zipped(content):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("member", content)
    return packed.getvalue()


PACKERS = {".gz": gzip.compress, ".zst": zstandard.compress, ".xz": lzma.compress, ".zip": _zipped}
PACKERS[".bz2"] = lambda content: bz2.compress(content, 1)


def write(path, content):
    """Write `content`, compressed as the path's suffix says."""
    content = content.encode() if isinstance(content, str) else content
    path.write_bytes(PACKERS.get(path.suffix, bytes)(content))
    return path


def assert_same_events(first, second):
    assert (first.tick_size, first.lot_size) == (second.tick_size, second.lot_size)
    for name in ("ts", "values", "segment_starts"):
        np.testing.assert_array_equal(getattr(first, name), getattr(second, name))
    for name, column in vars(first.tape).items():
        np.testing.assert_array_equal(column, getattr(second.tape, name))


def cut(market, start, stop):
    """Return the events from `start` up to `stop` as a market."""
    inside = (market.tape.event >= start) & (market.tape.event < stop)
    trades = Trades(*(column[inside] for column in vars(market.tape).values()))
    outages = (market.outages.event > start) & (market.outages.event < stop)
    starts = market.segment_starts[(market.segment_starts > start) & (market.segment_starts < stop)]
    return replace(
        market,
        ts=market.ts[start:stop],
        values=market.values[start:stop],
        tape=replace(trades, event=trades.event - start),
        segment_starts=np.r_[0, starts - start],
        outages=BookOutages(market.outages.event[outages] - start, market.outages.ts[outages]),
    )


def with_other_future(market, other, first):
    """Return `market` up to the event `first`, and `other` from there on."""
    early, late = market.tape.event < first, other.tape.event >= first
    pairs = zip(vars(market.tape).values(), vars(other.tape).values(), strict=True)
    return replace(
        market,
        ts=np.r_[market.ts[:first], other.ts[first:] - other.ts[first] + market.ts[first]],
        values=np.r_[market.values[:first], other.values[first:]],
        tape=Trades(*(np.r_[before[early], after[late]] for before, after in pairs)),
    )


def mirrored(market):
    """Return the market with bids and asks swapped, and prices reflected."""
    levels = market.values[:, [2, 3, 0, 1]].copy()
    levels[:, ::2] = np.where(levels[:, 1::2] > 0, 10**6 - levels[:, ::2], 0)
    return replace(market, values=levels, tape=replace(market.tape, side=-market.tape.side))


def read_in_small_blocks(monkeypatch, size=977):
    """Cut every input at awkward places, and bypass what the cache holds."""
    blocks = InputFile.blocks

    def small(self, wanted):
        data = b"".join(blocks(self, wanted))
        step = wanted if wanted in (1 << 16, HEAD_BYTES) else size  # recognising a file takes its head whole
        return (data[i : i + step] for i in range(0, len(data), step))

    monkeypatch.setattr(InputFile, "blocks", small)
    monkeypatch.setattr(databento, "_BLOCK_RECORDS", 1)  # which grows to hold a block
    monkeypatch.setattr(text, "_BLOCK_CHARS", size)
    monkeypatch.setattr(cache, "code_fingerprint", lambda: f"blocks of {size}")


def binance_line(ms, kind, *ids, bids=(), asks=(), futures=True):
    """Return a line received `ms` after T0. A change takes the ids U, u and pu, and a snapshot its one id."""
    bids, asks = ([[str(cell) for cell in level] for level in side] for side in (bids, asks))
    common = {"E": T0 // 10**6 + ms - 5, "s": "BTCUSDT"}
    if kind == "snapshot":
        message = {"lastUpdateId": ids[0], "bids": bids, "asks": asks}
    elif kind == "change":
        data = common | {"e": "depthUpdate", "U": ids[0], "u": ids[1], "b": bids, "a": asks}
        message = {"stream": "btcusdt@depth", "data": data | ({"pu": ids[2]} if futures else {})}
    else:
        price, size = (bids or asks)[0]
        message = {"stream": f"btcusdt@{kind}", "data": common | {"e": kind, "p": price, "q": size, "m": not bids}}
    return f"{T0 + ms * 10**6} {json.dumps(message)}\n"


def tardis_text(columns, rows):
    """Return a Tardis CSV file. Each row starts with its microseconds after T0."""
    lines = [f"x,BTC,{T0 // 1000 + us - 7},{T0 // 1000 + us},{','.join(map(str, cells))}\n" for us, *cells in rows]
    return f"exchange,symbol,timestamp,local_timestamp,{columns}\n" + "".join(lines)


def bars_text(rows, header="time,open,high,low,close,volume"):
    """Return a CSV file of bars. Each row starts with its minutes after T0."""
    lines = [f"{np.datetime64(T0 // NANO + 60 * minute, 's')},{','.join(map(str, cells))}\n" for minute, *cells in rows]
    return header + "\n" + "".join(lines)


def random_bars(count, seed=0, autocorrelation=0.0):
    """Return rows of bars whose price changes are an AR(1) process with the coefficient `autocorrelation`."""
    rng = np.random.default_rng(seed)
    close = 5000 + np.round(lfilter([1], [1, -autocorrelation], rng.normal(0, 4, count))).cumsum()
    opened = np.r_[5000, close[:-1]]
    high, low = (
        np.maximum(opened, close) + rng.integers(3, size=count),
        np.minimum(opened, close) - rng.integers(3, size=count),
    )
    return [
        (minute, *map(int, bar))
        for minute, bar in enumerate(zip(opened, high, low, close, rng.integers(1, 99, count), strict=True))
    ]


def with_noisy_weights(model, seed=0):
    """Add noise to every weight, so that each layer shows in the output."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn(parameter.shape, generator=generator).to(parameter.device)
        model.factors.fill_(1)
    return model
