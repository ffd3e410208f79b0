import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
import zstandard
from sample_data import TINY_FLAGS, csv_text, dbn_bytes, record, ticking, write

from leadline.cli import main
from leadline.data.synthetic import synthetic_market
from leadline.runtime.device import choose_device

QUICK = ["--steps", "10", *TINY_FLAGS]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    run = tmp_path_factory.mktemp("demo")
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["demo", "-o", str(run), "--set", "data.max_events=8000", *QUICK])
    return run, run / "synthetic.mbp-10.dbn.zst"


def test_every_output_on_the_demo_says_synthetic(cli, demo, tmp_path):
    run, data = demo
    commands = [
        ["inspect", data],
        ["evaluate", run, data],
        ["predict", run, data, "-o", tmp_path / "p.parquet"],
        ["report", run],
        ["report", run / "backtest"],
        ["backtest", data, "-o", tmp_path / "traded", "--run", run],
    ]
    for command in [*commands, ["train", data, "-o", tmp_path / "again", *QUICK]]:
        status, output, _ = cli(*command)
        assert (status, "synthetic data" in output) == (0, True)
    assert pyarrow.parquet.read_table(tmp_path / "p.parquet").schema.metadata[b"synthetic"] == b"true"
    assert "This market is synthetic" in (run / "report.html").read_text()


def test_json_output_is_only_json(cli, demo):
    run, data = demo
    summary = json.loads(cli("inspect", data, "--json", "--max-events", 500)[1])
    assert {"symbol", "mid_changes", "tick_size", "segments", "dropped"} < summary.keys()
    assert (summary["kind"], summary["events"]) == ("book", 500)
    scores = json.loads(cli("evaluate", run, data, "--json")[1])
    for row in (scores, scores["baselines"]["logistic"], scores["baselines"]["imbalance"]):
        assert row["auc_interval"]["30"][0] < row["auc"]["30"] < row["auc_interval"]["30"][1]
        assert row["log_loss"]["30"] > 0 and row["calibration"]["30"]


def test_unpacked_copy_of_a_training_file_is_still_seen(cli, demo, tmp_path):
    run, data = demo
    copy = write(tmp_path / "copy", zstandard.ZstdDecompressor().stream_reader(data.read_bytes()).read())
    assert json.loads(cli("evaluate", run, copy, "--json")[1])["events"] == 2000


def test_report_opens_with_the_verdict_and_loads_nothing(cli, demo, tmp_path):
    assert cli("report", demo[0], "-o", tmp_path / "r.html")[0] == 0
    page = (tmp_path / "r.html").read_text()
    assert page == (demo[0] / "report.html").read_text()
    markup = re.sub(r"(?s)(<script[^>]*>).*?</script>", r"\1", page)
    assert re.search(r"<body>\s*<h1>On synthetic data, .*baselines", markup)
    assert not re.search(r'src=|href="(?!data:)|url\(', markup)


def test_run_is_replaced_only_with_force_and_only_by_good_input(cli, demo, tmp_path):
    command = ["train", demo[1], "-o", tmp_path, *QUICK]
    (tmp_path / "notes.txt").write_text("mine")
    assert cli(*command)[0] == 0
    first = (tmp_path / "model.safetensors").read_bytes()
    assert "--force" in cli(*command, "--seed", 1)[2]
    assert cli(*command, "--force", "--max-events", 50)[0] == 2
    assert (tmp_path / "model.safetensors").read_bytes() == first
    assert cli(*command, "--seed", 1, "--force")[0] == 0
    assert (tmp_path / "model.safetensors").read_bytes() != first
    assert (tmp_path / "notes.txt").read_text() == "mine"


MISTAKES = {
    "unknown format": (lambda: b"hello\n", [], "unknown format"),
    "empty": (lambda: b"", [], "is empty"),
    "corrupt": (lambda: dbn_bytes(ticking(9))[:-368] + b"\0" * 368, [], "corrupt"),
    "several instruments": (lambda: dbn_bytes(ticking(2) + ticking(2, symbol="X", instrument_id=2)), [], "--symbol"),
    "misspelt setting": (lambda: dbn_bytes(ticking(9)), ["--set", "train.stpes=3"], "train.steps"),
    "too few events": (lambda: dbn_bytes(ticking(900)), [], "too few events"),
    "constant mid": (lambda: dbn_bytes(ticking(5000)), [], "mid never moves"),
    "long horizon": (lambda: dbn_bytes(ticking(5000)), ["--horizons", "30,4000"], "horizon 4000"),
    "unknown device": (lambda: dbn_bytes(ticking(9)), ["--device", "tpu"], "Unknown device"),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_mistake_gets_one_message_and_leaves_no_run(cli, tmp_path, case):
    content, flags, cause = MISTAKES[case]
    status, output, errors = cli(
        "train", write(tmp_path / "data", content()), "-o", tmp_path / "run", "--device", "cpu", *flags
    )
    assert (status, output) == (2, "")
    assert re.fullmatch(f"Error: .*{cause}.*\n", errors)
    assert not (tmp_path / "run").exists()


def test_constant_mid_is_no_mistake_outside_training(cli, demo, tmp_path):
    data = write(tmp_path / "data", dbn_bytes(ticking(50))[:-9])
    for command in (["inspect"], ["evaluate", demo[0]], ["predict", "-o", tmp_path / "p.parquet", demo[0]]):
        status, _, errors = cli(*command, data)
        assert (status, errors.count("Warning: "), "cut off" in errors) == (0, 1, True)


def test_wrong_folders_settings_and_outputs_are_refused(cli, demo, tmp_path):
    run, data = demo
    assert "no run here" in cli("evaluate", tmp_path, data)[2]
    assert "was fixed when" in cli("evaluate", run, data, "--set", "model.width=8")[2]
    assert ".parquet" in cli("predict", run, data, "-o", data)[2]
    (taken := tmp_path / "taken.parquet").write_text("mine")
    assert "--force" in cli("predict", run, data, "-o", taken)[2] and taken.read_text() == "mine"
    assert ".html" in cli("report", run, "-o", run / "model.safetensors")[2]
    assert "from 0 to 1" in cli("demo", "-o", tmp_path, "--edge", 3)[2]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_an_error_and_auto_says_what_it_chose(cli, demo):
    status, _, errors = cli("evaluate", *demo, "--device", "cuda")
    assert (status, "Cannot use the device cuda" in errors) == (2, True)
    assert "Device: cpu" in cli("evaluate", *demo)[2]


def test_demo_ends_in_a_verdict_and_its_strategy_runs_as_its_text_says(cli, demo, tmp_path, monkeypatch):
    sweep, validation = (json.loads((demo[0] / name / "metrics.json").read_text()) for name in ("sweep", "validation"))
    assert (sweep["sweep"]["tried"], validation["trials"], validation["verdict"]) == (15, 15, "too little data")
    monkeypatch.chdir(demo[0])
    command = re.search(r"(?m)^leadline (.*)", Path("strategy.py").read_text())[1].split()
    status, _, said = cli(*command, "-o", tmp_path / "own", "--set", "strategy.entry_ticks=99")
    assert status == 0 and "sent no order. The largest forecasts, in ticks, were: expected_move[0] (horizon 30)" in said
    said = cli("backtest", demo[1], "-o", tmp_path / "taker", "--run", ".", "--taker-fee", 1.25)[2]
    assert "At a multiplier of 1, the taker's fee is 5.00 ticks." in said


def test_symbol_that_the_locale_cannot_spell_is_printed_with_escapes(tmp_path):
    file = write(tmp_path / "book.csv", csv_text(ticking(5, symbol="Zoë"), "mbp-1"))
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "leadline", "inspect", file]
    assert b"Zo\\xeb" in subprocess.run(command, env=environment, capture_output=True, check=True).stdout


def test_doctor_checks_the_kernels(cli, device):
    status, output, _ = cli("doctor", "--json")
    assert (status, json.loads(output)[f"{device}_kernels"]) == (0, "ok")
    assert "torch" in cli("doctor")[1]


def test_card_older_than_ampere_is_refused_by_name_or_left_for_the_cpu(cli, demo, monkeypatch):
    monkeypatch.setattr("torch.version.cuda", "13.0")
    for name, value in {"is_available": True, "get_device_capability": (7, 5), "get_device_name": "Tesla T4"}.items():
        monkeypatch.setattr(f"torch.cuda.{name}", lambda value=value: value)
    cause = "the Tesla T4 has compute capability 7.5, and the kernels need 8.0"
    status, _, error = cli("evaluate", *demo, "--device", "cuda")
    assert status and cause in error
    assert cause in json.loads(cli("doctor", "--json")[1])["gpu"]
    assert choose_device("auto").type == "cpu"


def test_help_and_reading_import_no_heavy_library(demo):
    def imported(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "leadline", *arguments]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return set(re.findall(r"\| +(\w+)\n", log))

    assert not imported("--help") & {"numpy", "torch", "pyarrow", "pydantic"}
    assert imported("inspect", demo[1]) & {"numpy", "torch", "sklearn", "plotly"} == {"numpy"}


def test_period_and_test_part_follow_their_flags(cli, demo, tmp_path):
    period = ["--start", "2000-01-03T00:00:10", "--end", "2000-01-03T00:02:30", "--hours", "00:00-01:00"]
    assert (
        cli("train", demo[1], "-o", tmp_path, *period, "--test-from", "2000-01-03T00:02", "--horizons", "1s", *QUICK)[0]
        == 0
    )
    parts = json.loads((tmp_path / "metrics.json").read_text())["parts"]
    times = [parts["training"]["start"], parts["test"]["start"], parts["test"]["end"]]
    assert [time[11:19] for time in times] == ["00:00:10", "00:02:00", "00:02:29"]


def test_evaluate_reads_the_runs_venue_and_knows_its_file_under_another_date(cli, tmp_path):
    mids = 400 + synthetic_market(5000).mid_half_ticks() % 1000
    quotes = [(i * 10**6, ((float(mid), 1 + i % 9),), ((mid + 1.0, 1),)) for i, mid in enumerate(mids)]
    venues = [record(*quote, publisher_id=1 + n % 3 // 2) for quote in quotes for n in range(3)]
    data = write(tmp_path / "venues", dbn_bytes(venues, "mbp-1"))
    assert cli("train", data, "-o", tmp_path / "a", "--set", "data.publisher=2", *QUICK)[0] == 0
    _, output, notes = cli("evaluate", tmp_path / "a", data, "--json")
    assert (json.loads(output)["events"], "busiest" in notes) == (1250, False)

    write(tmp_path / "X_orderbook", "".join(f"{mid + 1}00,1,{mid}00,{1 + i % 9}\n" for i, mid in enumerate(mids)))
    data = write(tmp_path / "X_message", "".join(f"{i},2,1,1,100,1\n" for i in range(5000)))
    assert cli("train", data, "-o", tmp_path / "b", "--set", "data.date=2012-06-21", *QUICK)[0] == 0
    assert json.loads(cli("evaluate", tmp_path / "b", data, "--json")[1])["events"] == 1250
