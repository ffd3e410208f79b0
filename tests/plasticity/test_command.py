import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from spiking import ARRAYS, events, run_small_trial, synapses


@pytest.fixture
def trial(tmp_path):
    def write(without=None, **changes):
        arrays = {name: array for name, array in (events() | synapses(**changes)).items() if name != without}
        np.savez(tmp_path / "trial.npz", **arrays)
        return tmp_path / "trial.npz"

    return write


def test_command_writes_what_run_gives_and_replaces_it_only_if_told(cli, trial, tmp_path, device):
    arguments = "plasticity", trial(decay=0.5, frozen=False), "-o", tmp_path / "result.npz", "--device", device
    assert cli(*arguments)[0] == 0
    with np.load(tmp_path / "result.npz", allow_pickle=False) as stored:
        assert all(stored[name].tobytes() == getattr(run_small_trial(decay=0.5), name).tobytes() for name in ARRAYS)
        assert (stored["format_version"], json.loads(stored["audit"].item())["kcs"]) == (1, 3)
    assert "--force" in cli(*arguments)[2]
    assert cli(*arguments, "--force")[0] == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"without": "kc"}, "lacks kc"),
        ({"eta": 0.1}, "'eta' is no argument"),
        ({"d": True}, "d must be an integer"),
        ({"candidate_compartments": np.array(["a1"] * 4, object)}, "candidate_compartments: not plain arrays"),
        ({"format_version": 2}, "Upgrade Leadline"),
    ],
)
def test_bad_trial_exits_with_2_and_writes_nothing(cli, trial, tmp_path, changes, message):
    status, _, error = cli("plasticity", trial(**changes), "-o", tmp_path / "result.npz")
    assert (status, message in error, "trial.npz" in error) == (2, True, True)
    assert not (tmp_path / "result.npz").exists()


def test_file_that_is_cut_short_is_an_error(cli, trial, tmp_path):
    (path := trial()).write_bytes(path.read_bytes()[:500])
    assert "not plain arrays" in cli("plasticity", path, "-o", tmp_path / "result.npz")[2]


def test_cpu_path_does_not_import_pytorch(trial, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "leadline", "plasticity", trial(), "-o", tmp_path / "out.npz"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert ("leadline.plasticity.trials" in imported, "torch" in imported) == (True, False)


def test_example_weakens_the_paired_odour_far_more_than_the_unpaired(tmp_path):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "conditioning.py")
    responses = example["main"](tmp_path / "plot.html")
    assert responses["paired"][-1] < 0.3 < 0.8 < responses["unpaired"][-1]
    assert "unpaired" in (tmp_path / "plot.html").read_text()
