"""Seeded damage to a file of every format gives a valid market or a LeadlineError, and nothing else."""

import io
import json

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from sample_data import (
    PACKERS,
    T0,
    bars_text,
    binance_line,
    csv_text,
    dbn_bytes,
    random_bars,
    record,
    tardis_text,
    ticking,
    write,
)

import leadline
from leadline import LeadlineError

ORDERS = [
    record(i, action="ACM"[i % 5 % 3], side="BA"[i % 2], price=100.0 + i % 2, size=3, order_id=i % 7) for i in range(30)
]
BYBIT = {
    "topic": "orderbook.1.X",
    "type": "snapshot",
    "ts": T0 // 10**6,
    "data": {"s": "X", "b": [["1", "2"]], "a": [["2", "2"]], "u": 1},
}


def parquet(text):
    pyarrow.parquet.write_table(
        pyarrow.csv.read_csv(io.BytesIO(text.encode())), packed := io.BytesIO(), compression="none"
    )
    return packed.getvalue()


SAMPLES = {
    "dbn mbp-10": dbn_bytes(ticking(8)),
    "dbn mbo": dbn_bytes(ORDERS, "mbo"),
    "csv mbp-1": csv_text(ticking(12), "mbp-1"),
    "csv mbo": csv_text(ORDERS, "mbo", pretty=False),
    "bars": bars_text(random_bars(20)),
    "parquet": parquet(bars_text(random_bars(200))),
    "tardis": tardis_text(
        "is_snapshot,side,price,amount", [(i // 2, i < 2, ["bid", "ask"][i % 2], 5 + i % 2, 1 + i) for i in range(20)]
    ),
    "binance": binance_line(0, "snapshot", 1, bids=[(1, 1)], asks=[(2, 1)])
    + "".join(
        binance_line(i, "change", i, i + 1, i, bids=[(1, 1 + i)]) + binance_line(i, "trade", bids=[(2, 1)])
        for i in range(1, 4)
    ),
    "bybit": (json.dumps(BYBIT) + "\n") * 4,
    "lobster": "".join(f"3420{i}.5,1,{i},10,1000000,1\n" for i in range(9)),
    **{suffix: pack(csv_text(ticking(12), "mbp-1").encode()) for suffix, pack in PACKERS.items()},
}


def mangled(content, rng):
    data, at = bytearray(content), int(rng.integers(len(content)))
    match rng.integers(5):
        case 0:
            data[at] = rng.integers(256)
        case 1:
            data[at : at + 8] = rng.choice([b"\xff" * 8, b"\x7f" * 8, b"99999999", rng.bytes(8)])
        case 2:
            del data[at : at + int(rng.choice([1, 30, len(data)]))]
        case 3:
            data[at:at] = rng.choice([b"-", b"9" * 12, b",", b'"', b"\n", b"e99", b".", b"[", b"null"])
        case 4:
            data[at:at] = data[rng.integers(len(data)) :][:60]
    return bytes(data)


@pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("name", SAMPLES)
def test_mangled_bytes_give_a_market_or_an_error(tmp_path, name, request):
    content = SAMPLES[name].encode() if isinstance(SAMPLES[name], str) else SAMPLES[name]
    write(tmp_path / "A_orderbook", "1000100,20,1000000,10\n" * 9)
    rng, outcomes = np.random.default_rng(0), set()
    for data in [content, *(mangled(content, rng) for _ in range(request.config.getoption("mangles")))]:
        try:
            market = leadline.read(write(tmp_path / "A_message", data), settings={"cache.enabled": False})
            assert (np.diff(market.ts) >= 0).all() and np.isfinite(market.cached_features).all()
            outcomes.add("read")
        except LeadlineError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
