import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sample_data import cut, dbn_bytes, ticking, write
from streaming import assert_agree, predicted, untrained

import leadline
from leadline.data.synthetic import write_dbn

EXAMPLE = Path(__file__).parents[3] / "examples/live_databento.py"


def listened(model, path, **ids):
    example, rows = runpy.run_path(str(EXAMPLE)), []
    listener = example["Listener"](model.stream(), lambda ts, p_up: rows.append((ts, p_up.copy())), **ids)
    for record in example["records_of"](path):
        listener.on_record(record)
    return [np.array(column) for column in zip(*rows, strict=True)]


def test_example_turns_records_into_the_forecasts_of_the_file(market, run, tmp_path):
    model = untrained(market, "ssm-cfc")
    write_dbn(short := cut(market, 0, 3000), path := tmp_path / "data.dbn.zst")
    ts, p_up = listened(model, path)
    np.testing.assert_array_equal(ts, short.ts)
    assert_agree(p_up, predicted(model, short)[:, :2])
    printed = subprocess.run([sys.executable, EXAMPLE, run, path], capture_output=True, text=True, check=True)
    assert "2000-01-03" in printed.stdout and not printed.stderr
    with pytest.raises(SystemExit, match="not tbbo"):
        listened(model, write(tmp_path / "trades.dbn", dbn_bytes(ticking(3), "tbbo")))


def test_example_agrees_with_the_reader_on_a_real_file(real):
    path = real("databento-dbn/dbeq-basic-20240703.mbp-10.dbn.zst")
    market = leadline.read(path, symbol="RIOT")
    model = untrained(market, "ssm-cfc")
    metadata = next(runpy.run_path(str(EXAMPLE))["records_of"](path))
    ids = {
        "instrument_id": int(metadata.mappings["RIOT"][0]["symbol"]),
        "publisher_id": int(market.instrument.publisher),
    }
    ts, p_up = listened(model, path, **ids)
    np.testing.assert_array_equal(ts, market.ts)
    np.testing.assert_allclose(p_up, predicted(model, market)[:, :2], atol=5e-6)
