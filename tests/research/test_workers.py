import os
import signal
import socket
import threading
from pathlib import Path

import pytest
from researching import AGENT, MOMENTUM, NETWORK, flags, read_metrics, start
from servers import RayCluster, descendants, wait_for

import leadline
from leadline.research.executors import cluster as clusters
from leadline.research.executors.child import Child

pytestmark = pytest.mark.filterwarnings("ignore::leadline.runtime.errors.LeadlineWarning")


@pytest.mark.parametrize("settings", [NETWORK, AGENT], ids=["forecaster", "agent"])
def test_validation_with_two_workers_equals_one_in_this_process(bars, settings, device):
    options = {"folds": 2, "seeds": 2, "device": device, "settings": settings | {"walk.warm": True}}
    assert leadline.validate(bars, workers=2, **options) == leadline.validate(bars, **options)


@pytest.mark.parametrize("sampler", ["tpe", "cma-es", "swarm"])
def test_study_with_two_workers_equals_that_with_one(bars, sampler):
    options = {"trials": 24, "sampler": sampler, "settings": MOMENTUM}
    assert (
        leadline.tune(bars, workers=2, **options)
        == leadline.tune(bars, workers=1, **options)
        == leadline.tune(bars, **options)
    )


def kill_on_send(monkeypatch, dooms):
    """Each worker that `dooms` a job is stopped first, so that it dies with the job in hand."""
    send, killed = Child.send, []

    def sending(self, job):
        if doomed := dooms(job, len(killed)):
            self.process.send_signal(signal.SIGSTOP)
        send(self, job)
        if doomed:
            self.process.kill()
            killed.append(job)

    monkeypatch.setattr(Child, "send", sending)
    return killed


def test_worker_killed_mid_job_loses_no_trial(bars, monkeypatch):
    whole = leadline.tune(bars, trials=12, settings=MOMENTUM)
    victim = whole["history"][6]["settings"]["strategy.band"]
    killed = kill_on_send(monkeypatch, lambda job, count: job.subject.settings["strategy.band"] == victim and not count)
    assert leadline.tune(bars, trials=12, workers=2, settings=MOMENTUM) == whole
    assert len(killed) == 1


def test_job_that_kills_its_worker_twice_fails_its_trial_alone(bars, monkeypatch):
    kill_on_send(monkeypatch, lambda job, count: job.subject.settings["strategy.band"] == 1.5 and job.fold.number == 2)
    history = leadline.tune(bars, trials=4, workers=2, settings=MOMENTUM)["history"]
    assert [own["state"] for own in history] == ["failed", "complete", "complete", "complete"]
    assert "Fold 2: Its worker was killed twice" in history[0]["failure"]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_workers_end_with_their_parent(bars_file, tmp_path, stop):
    log = tmp_path / "log"
    process = start(
        log, "tune", bars_file, "-o", tmp_path / "study", "--trials", 5000, "--workers", 2, *flags(MOMENTUM)
    )
    try:
        wait_for(lambda: "Trial 5" in log.read_text())
        workers = descendants(process.pid)
    finally:
        process.send_signal(stop)
    process.wait()
    assert len(workers) == 2
    wait_for(lambda: not any(map(is_running, workers)))
    assert "Traceback" not in log.read_text()
    assert ("--resume" in log.read_text()) == (stop == signal.SIGINT)


def is_running(pid):
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_text())
    except OSError:
        return False


def test_ray_gives_the_same_results_outlives_a_killed_worker_and_its_loss_keeps_the_work(
    cli, bars, bars_file, cluster, tmp_path
):
    def kill_a_worker():
        os.kill(wait_for(cluster.workers)[0], signal.SIGKILL)

    options = {"folds": 2, "seeds": 2, "device": "cpu", "settings": NETWORK}
    (killer := threading.Thread(target=kill_a_worker)).start()
    assert leadline.validate(bars, ray=cluster.address, **options) == leadline.validate(bars, **options)
    killer.join()
    assert leadline.validate(bars, ray=cluster.client_address, settings=MOMENTUM) == leadline.validate(
        bars, settings=MOMENTUM
    )
    with pytest.raises(leadline.LeadlineError, match="it has no GPU"):
        leadline.validate(bars, ray=cluster.address, **options | {"device": "cuda"})

    out, log = tmp_path / "study", tmp_path / "log"
    process = start(log, "tune", bars_file, "-o", out, "--trials", 5000, "--ray", cluster.address, *flags(MOMENTUM))
    try:
        wait_for(lambda: "Trial 13" in log.read_text())
        cluster.stop()
        assert process.wait(30) == 2
    finally:
        process.kill()
    assert "Lost the Ray cluster" in log.read_text()
    status, _, notes = cli("tune", bars_file, "-o", out, "--resume", "--trials", 16)
    assert (status, "Trial 11:" in notes) == (0, False)
    assert cli("tune", bars_file, "-o", tmp_path / "here", "--trials", 16, *flags(MOMENTUM))[0] == 0
    assert read_metrics(out)["history"][:16] == read_metrics(tmp_path / "here")["history"]


def test_port_that_is_not_rays_is_given_up(bars, tmp_path, monkeypatch):
    for name, value in RayCluster.private_variables(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(clusters, "_JOIN_SECONDS", 1)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(leadline.LeadlineError, match="Could not join"),
    ):
        leadline.validate(bars, ray=f"127.0.0.1:{silent.getsockname()[1]}", settings=MOMENTUM)
