"""`leadline export`: a program in C that links the library gives `predict`'s forecasts."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from streaming import assert_agree, predicted, streamed, untrained, updates

import leadline
from leadline.data.synthetic import synthetic_market
from leadline.forecast.live.export import export_library
from leadline.native import _core

FIXTURES = Path(__file__).parents[2] / "fixtures" / "format-5"
CMAKE = sys.executable, "-m", "cmake"


def built(export):
    source, build = Path(__file__).with_name("c_program"), export.with_name("build")
    subprocess.run([*CMAKE, "-S", source, "-B", build, f"-DEXPORT={export}"], check=True, capture_output=True)
    subprocess.run([*CMAKE, "--build", build], check=True)
    return build / "program"


def run_program(program, rows):
    """Returns the forecasts and the statuses for rows of a time and the other fields of an update."""
    given = b"".join(np.int64(ts).tobytes() + np.hstack(fields).astype(np.float64).tobytes() for ts, *fields in rows)
    done = subprocess.run([program], input=given, capture_output=True, check=True)
    results = np.frombuffer(done.stdout, np.float32).reshape(len(rows), -1)
    return results[:, :-1], [_core.STATUSES[int(code)] for code in results[:, -1]], done.stderr.decode()


def test_blend_of_every_native_network_equals_predict_and_flags_bad_books(tmp_path):
    market = synthetic_market(2500)
    model = untrained(market, "ssm-cfc", "gru", "ssm", "cfc")
    export_library(model.stream_spec(None, None, None), tmp_path / "export", "mine", force=False)
    program, rows = built(tmp_path / "export"), list(updates(market))
    forecasts, statuses, said = run_program(program, rows)
    assert_agree(forecasts, predicted(model, market))
    assert np.array_equal(forecasts, streamed(model.stream(), market))
    assert (statuses[0], set(statuses[1:]), said) == ("first", {"new"}, "3 0")

    ts, bid_px, bid_sz, ask_px, ask_sz, *_ = rows[0]
    quiet, crossed = (ts, bid_px, bid_sz, ask_px, ask_sz, 0, 0, 0), (ts, bid_px + 99, bid_sz, ask_px, ask_sz, 0, 0, 0)
    forecasts, statuses, _ = run_program(program, [quiet, crossed, quiet, rows[1], (-1, *quiet[1:]), quiet])
    assert statuses == ["first", "crossed", "unchanged", "new", "bad_number", "first"]
    assert np.isnan(forecasts[[1, 4]]).all() and (forecasts[[2, 5]] == forecasts[0]).all()


@pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
def test_command_exports_trees_on_bars_with_features_of_any_name(cli, tmp_path):
    bars = leadline.read(FIXTURES / "synthetic-bars.csv.gz")
    own = np.where(np.arange(len(bars)) % 9, np.sin(np.arange(len(bars))), np.nan)
    market = bars.with_features({'a "b" */ \\ é': own})
    model = leadline.train(market, tmp_path / "run", model="lightgbm", horizons=[2], device="cpu")
    assert cli("export", tmp_path / "run", "-o", tmp_path / "export", "--name", "mine")[0] == 0
    rows = [(*update, value) for update, value in zip(updates(market), own, strict=True)]
    forecasts, _, _ = run_program(built(tmp_path / "export"), rows)
    assert_agree(forecasts, predicted(model, market))
    assert np.ptp(forecasts[:, 0]) > 0.01


@pytest.mark.parametrize(
    ("run", "flags", "message"),
    [
        ("estimator", [], "needs Python"),
        ("agent", [], "only a forecaster"),
        ("pooled", [], "symbol"),
        ("gru", ["--name", "My model"], "lower-case"),
        ("gru", ["--name", "features"], "would hide"),
        ("gru", ["--symbol", "OTHER"], "not OTHER"),
        ("gru", ["--tick-size", "-1"], "positive"),
        ("gru", [], "CMakeLists.txt already exists"),
    ],
)
def test_refusal_writes_nothing(cli, tmp_path, run, flags, message):
    (tmp_path / "CMakeLists.txt").write_text("mine")
    code, _, error = cli("export", FIXTURES / run, "-o", tmp_path, *flags)
    assert code and message in error
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
