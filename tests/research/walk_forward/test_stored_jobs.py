"""format-1/ holds two warm validations that Leadline 0.1.0 wrote, each stopped after the first of its two folds."""

import io
import json
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.numpy
from researching import count_jobs
from stored import BARS

import leadline
from leadline.research.walk_forward import jobs

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
HERE = Path(__file__).parent


@pytest.mark.parametrize("kind", ["forecaster", "agent"])
def test_stopped_warm_walk_of_format_1_resumes_from_its_weights_without_repeating_a_fold(kind, tmp_path, monkeypatch):
    market = leadline.read(HERE.parents[1] / "fixtures" / "format-1" / BARS)
    folder = shutil.copytree(HERE / "format-1" / kind, tmp_path / kind)
    [path] = (folder / "jobs").iterdir()
    with safetensors.safe_open(path, "numpy") as file:
        blob, first_fold = file.get_tensor("lasting").tobytes(), json.loads(file.metadata()["leadline"])["facts"]
    if kind == "forecaster":
        blob = zipfile.ZipFile(io.BytesIO(blob)).read("model.safetensors")
    weights = safetensors.numpy.load(blob)

    seen = count_jobs(monkeypatch)
    resumed = leadline.validate(market, folder, resume=True, device="cpu")
    [(_, resumed_job)] = seen
    assert resumed_job.fold.number == 2
    assert resumed["folds"][0]["net_pnl"] == first_fold["net_pnl"] != 0
    assert resumed_job.warm_start.tensors.keys() == weights.keys()
    assert all((array == weights[name]).all() for name, array in resumed_job.warm_start.tensors.items())

    # Training rounds differently on another CPU, so the walk to compare with takes on the stored weights too.
    train = jobs._train

    def train_to_stored_weights(*arguments):
        models, extras, warm_start = train(*arguments)
        return models, extras, replace(warm_start, tensors={name: weights[name] for name in warm_start.tensors})

    monkeypatch.setattr(jobs, "_train", train_to_stored_weights)
    whole = leadline.validate(market, config=folder / "config.toml", device="cpu")
    fresh_start, stored_start = seen[-1][1].warm_start, resumed_job.warm_start
    assert (stored_start.horizons, stored_start.provenance) == (fresh_start.horizons, fresh_start.provenance)
    assert resumed["folds"][1] == whole["folds"][1]
