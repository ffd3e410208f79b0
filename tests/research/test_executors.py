import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from researching import AGENT, MOMENTUM, NETWORK, flags, read_metrics, start
from servers import RayCluster, descendants, wait_for

import leadline
from leadline.research.executors import ExecutorConfig, local
from leadline.research.executors import cluster as clusters
from leadline.research.executors.local import Worker, share_market

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")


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


def kill_on_submit(monkeypatch, should_kill):
    """Kills the worker of each job that `should_kill` picks. It is stopped first, so that it dies with the job."""
    submit, killed = Worker.submit, []

    def submit_and_kill(self, function, job, *arguments):
        if not should_kill(job, len(killed)):
            return submit(self, function, job, *arguments)
        os.kill(pid := submit(self, os.getpid).result(), signal.SIGSTOP)
        future = submit(self, function, job, *arguments)
        os.kill(pid, signal.SIGKILL)
        killed.append(job)
        return future

    monkeypatch.setattr(Worker, "submit", submit_and_kill)
    return killed


def as_job(function):
    return SimpleNamespace(run=lambda market, device: function(market))


def call_all(executor, *functions):
    """Returns what each function gives for the market, as a job."""
    outcomes = dict(executor.run(enumerate(map(as_job, functions))))
    return [outcomes[index] for index in range(len(functions))]


def test_worker_killed_mid_job_loses_no_trial(bars, monkeypatch):
    whole = leadline.tune(bars, trials=12, settings=MOMENTUM)
    victim = whole["history"][6]["settings"]["strategy.band"]
    killed = kill_on_submit(
        monkeypatch, lambda job, count: job.experiment.settings["strategy.band"] == victim and not count
    )
    assert leadline.tune(bars, trials=12, workers=2, settings=MOMENTUM) == whole
    assert len(killed) == 1


def test_job_that_kills_its_worker_twice_fails_its_trial_alone(bars, monkeypatch):
    kill_on_submit(
        monkeypatch, lambda job, count: job.experiment.settings["strategy.band"] == 1.5 and job.fold.number == 2
    )
    history = leadline.tune(bars, trials=4, workers=2, settings=MOMENTUM)["history"]
    assert [trial["state"] for trial in history] == ["failed", "complete", "complete", "complete"]
    assert "Fold 2: Its worker was killed twice" in history[0]["failure"]


def test_workers_map_the_market_use_one_thread_and_print_nothing(bars, capfd, monkeypatch):
    def inspect(market):
        print("not a result", flush=True)
        return os.getpid(), os.environ["OMP_NUM_THREADS"], market.values.flags.writeable, int(market.values.sum())

    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    with ExecutorConfig("cpu", 2, None).open(bars) as executor:
        (first_pid, *first), (second_pid, *second) = call_all(executor, inspect, inspect)
    assert first == second == ["1", False, bars.values.sum()]
    assert len({first_pid, second_pid, os.getpid()}) == 3
    assert not any(map(is_running, (first_pid, second_pid)))
    assert capfd.readouterr() == ("", "")


def test_job_is_drawn_only_when_a_worker_is_free(bars):
    jobs = enumerate([as_job(len)] * 5)
    with ExecutorConfig("cpu", 2, None).open(bars) as executor:
        next(executor.run(jobs))
    assert len(list(jobs)) == 3


def test_workers_are_dealt_out_over_the_gpus_and_divide_their_memory(bars, monkeypatch):
    monkeypatch.setattr(local, "_visible_gpus", lambda: ["5", "7"])
    monkeypatch.setattr(local, "_run_in_worker", lambda job, device, share: (os.environ["CUDA_VISIBLE_DEVICES"], share))
    with ExecutorConfig("cuda", 3, None).open(bars) as executor:
        assert call_all(executor, len, len, len) == [("5", 0.45), ("7", 1.0), ("5", 0.45)]


def test_worker_that_grows_is_not_restarted(bars):
    def grow(market):
        sys.ballast = np.ones(50_000_000)
        time.sleep(1.1)  # loky measures a worker once a second
        return os.getpid()

    with ExecutorConfig("cpu", 1, None).open(bars) as executor:
        assert len(set(call_all(executor, lambda _: os.getpid(), grow, lambda _: os.getpid()))) == 1


def test_worker_killed_between_jobs_is_replaced_and_one_that_exits_is_an_error(bars, capsys):
    with ExecutorConfig("cpu", 1, None).open(bars) as executor:
        [pid] = call_all(executor, lambda _: os.getpid())
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: not Path(f"/proc/{pid}").exists())
        assert call_all(executor, len) == [len(bars)]
        assert "killed by SIGKILL" in capsys.readouterr().err
        with pytest.raises(leadline.LeadlineError, match="ended with the status 3"):
            call_all(executor, lambda _: os._exit(3))


def test_killed_worker_of_a_warm_fold_changes_nothing(bars, monkeypatch):
    """Such a job, with its weights, is larger than a pipe holds."""
    options = {"folds": 2, "seeds": 1, "device": "cpu", "settings": AGENT | {"walk.warm": True, "agent.width": 256}}
    killed = kill_on_submit(monkeypatch, lambda job, count: job.warm_start and not count)
    assert leadline.validate(bars, workers=1, **options) == leadline.validate(bars, **options)
    assert sum(array.nbytes for array in killed[0].warm_start.tensors.values()) > 2**16


@pytest.mark.parametrize("source", ["file", "interactive"])
def test_workers_need_no_main_guard_and_import_nothing_from_the_working_folder(bars_file, tmp_path, source):
    code = f"""
import leadline
print("began")
market = leadline.read({str(bars_file)!r})
print(len(leadline.validate(market, workers=2, folds=2, settings={MOMENTUM!r})["folds"]))
"""
    (script := tmp_path / "script.py").write_text(code)
    (folder := tmp_path / "work").mkdir()
    (folder / "signal.py").write_text("raise SystemExit('the wrong signal.py')")
    arguments = [script] if source == "file" else ["-c", f"import sys; del sys.path[0]\n{code}"]
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "began\n2\n"), done.stderr
    assert "signal.py" not in done.stderr


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_workers_end_with_their_parent_and_leave_no_file(bars_file, tmp_path, stop, monkeypatch):
    log, scratch = tmp_path / "log", tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    process = start(
        log, "tune", bars_file, "-o", tmp_path / "study", "--trials", 5000, "--workers", 2, *flags(MOMENTUM)
    )
    try:
        wait_for(lambda: "Trial 5" in log.read_text())
        children, semaphores = descendants(process.pid), list(Path("/dev/shm").glob(f"sem.loky-{process.pid}-*"))
        for pid in children if stop == signal.SIGINT else ():  # as a terminal does
            os.kill(pid, stop)
    finally:
        process.send_signal(stop)
    process.wait()
    assert sum("resource_tracker" not in command for command in children.values()) == 2
    wait_for(lambda: not any(map(is_running, children)))
    assert semaphores
    assert not [*scratch.iterdir(), *filter(Path.exists, semaphores)]
    assert "Traceback" not in log.read_text()
    assert "was killed" not in log.read_text()
    assert ("--resume" in log.read_text()) == (stop == signal.SIGINT)


def test_ctrl_c_does_not_reach_a_worker_that_is_still_starting(bars):
    others = set(multiprocessing.active_children())  # joblib may keep some
    with share_market(bars) as shared, closing(Worker(shared, {})) as worker:
        [process] = set(multiprocessing.active_children()) - others
        os.kill(process.pid, signal.SIGINT)
        assert worker.submit(os.getpid).result() == process.pid
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def is_running(pid):
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_text())
    except OSError:
        return False


@pytest.mark.slow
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
