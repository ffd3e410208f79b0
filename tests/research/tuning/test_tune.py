import importlib.util
import json
import signal
import tomllib
from dataclasses import replace

import optuna
import pytest
from researching import AGENT, FEES, MOMENTUM, NETWORK, count_jobs, flags, read_metrics, start
from servers import PASSWORD, free_port, wait_for

import leadline
from leadline.api.arguments import user_settings
from leadline.data.market import iso
from leadline.research.database import Database
from leadline.research.tuning.storage import open_session
from leadline.research.walk_forward import jobs
from leadline.runs.settings import build_config
from leadline.trading.config import BacktestConfig

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")


def test_study_writes_settings_that_validate_counts_and_tests_on_later_events(cli, bars_file, tmp_path):
    study, checked = tmp_path / "study", tmp_path / "checked"
    status, out, _ = cli("tune", bars_file, "-o", study, "--trials", 24, "--json", *flags(MOMENTUM))
    metrics, best = json.loads(out), tomllib.loads((study / "best.toml").read_text())
    assert (status, metrics) == (0, read_metrics(study))
    assert metrics["complete"] + metrics["pruned"] == 24 > metrics["complete"]
    assert metrics["history"][0]["settings"] == {
        "risk.trailing_stop": 0,
        "strategy.band": 1.5,
        "strategy.lookback": 100,
    }
    assert metrics["best"]["value"] > metrics["history"][0]["value"]
    assert sum(metrics["importance"].values()) == pytest.approx(1, abs=1e-3)
    assert best["strategy"]["lookback"] == metrics["best"]["settings"]["strategy.lookback"]
    assert (
        optuna.load_study(study_name="study", storage=f"sqlite:///{study}/study.db").best_value
        == metrics["best"]["value"]
    )
    page = (study / "report.html").read_text()
    assert all(f'id="{name}"' in page for name in ("history", "importance"))
    assert cli("report", study)[0] == 0
    assert (study / "report.html").read_text() == page

    assert cli("validate", bars_file, "-o", checked, "--config", study / "best.toml", "--tried", 6)[0] == 0
    validated = read_metrics(checked)
    assert (validated["trials"], validated["start"]) == (30, metrics["final_test"]["start"])
    assert (validated["overfitting"], validated["overfitting_among"]) == (metrics["overfitting"], "trials")
    assert cli("backtest", bars_file, "-o", tmp_path / "all", "--config", study / "best.toml")[0] == 0
    assert "were tuned on events" in read_metrics(tmp_path / "all")["notices"][0]


def test_best_settings_of_a_forecaster_serve_train_and_backtest_too(cli, bars_file, tmp_path):
    network = flags(NETWORK | {"costs.latency": "5ms"})
    assert cli("tune", bars_file, "-o", tmp_path / "study", "--trials", 2, "--folds", 1, *network)[0] == 0
    best = "--config", tmp_path / "study" / "best.toml"
    status, _, notes = cli("train", bars_file, "-o", tmp_path / "run", *best)
    assert (status, "were tuned" in notes) == (0, False)
    assert "were tuned" in cli("train", bars_file, "-o", tmp_path / "early", *best, "--set", "split.test=0.4")[2]
    assert "Unknown setting" in cli("train", bars_file, "-o", tmp_path / "typo", *best, "--set", "modle.width=4")[2]
    assert cli("backtest", bars_file, "-o", tmp_path / "traded", "--run", tmp_path / "run", *best)[0] == 0
    assert read_metrics(tmp_path / "traded")["costs"]["taker_fee"] == 0.01
    stored = tomllib.loads((tmp_path / "run" / "config.toml").read_text())
    assert (stored["tuned"]["trials"], stored["score"]["latency"]) == (2, "5ms")
    best[1].write_text(best[1].read_text().replace("[model]", "[modle]"))
    assert "Unknown setting" in cli("train", bars_file, "-o", tmp_path / "typo", *best)[2]


def test_tuned_settings_skip_other_commands_sections_but_not_a_misspelt_one():
    tuned = {"tuned.until": "2024-01-01", "train.steps": 5, "costs.taker_fee": 2}
    assert build_config(BacktestConfig, user_settings(None, tuned)).costs.taker_fee == 2
    with pytest.raises(leadline.LeadlineError, match=r"Unknown setting 'cost\.maker_fee'"):
        build_config(BacktestConfig, user_settings(None, tuned | {"cost.maker_fee": 1}))


@pytest.mark.parametrize(
    "settings", [MOMENTUM, NETWORK | {"tune.objective": "auc"}, AGENT], ids=["script", "auc", "agent"]
)
def test_objective_never_sees_the_final_test_part(bars, settings, monkeypatch):
    values, seen = bars.values.copy(), count_jobs(monkeypatch)
    values[4500:, :4] = 2 * values[4499, 3] - values[4500:, [0, 2, 1, 3]]
    options = {"trials": 2, "folds": 2, "device": "cpu", "test_from": iso(bars.ts[4500]), "settings": settings}
    first, second = (leadline.tune(market, **options) for market in (bars, replace(bars, values=values)))
    assert first["history"] == second["history"]
    assert first["complete"] == 2
    assert max(events.ts[-1] for events, _ in seen) == bars.ts[4499]


@pytest.mark.parametrize("sampler", ["tpe", "cma-es", "swarm"])
def test_study_that_is_stopped_again_and_again_equals_one_that_never_was(bars, tmp_path, sampler, monkeypatch):
    options = {"trials": 20, "sampler": sampler, "settings": MOMENTUM | {"tune.batch": 4}}
    needed = count_jobs(monkeypatch)
    whole, total, ran = leadline.tune(bars, **options), len(needed), 0
    while True:
        monkeypatch.undo()
        seen = count_jobs(monkeypatch, stop_after=7)
        try:
            resumed = leadline.tune(bars, tmp_path, resume=True, **options)
            break
        except KeyboardInterrupt:
            assert not (tmp_path / "best.toml").exists()
        finally:
            ran += len(seen)
    assert (resumed, ran) == (whole, total)
    assert whole["pruned"]


@pytest.mark.slow
def test_study_resumes_after_a_kill_and_grows_on_request(bars_file, tmp_path, cli):
    out, log, arguments = tmp_path / "study", tmp_path / "log", ["--trials", 32, *flags(MOMENTUM)]
    process = start(log, "tune", bars_file, "-o", out, *arguments)
    wait_for(lambda: "Trial 13" in log.read_text())
    process.send_signal(signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    assert "continue it with --resume" in cli("tune", bars_file, "-o", out, *arguments)[2]
    status, _, notes = cli("tune", bars_file, "-o", out, "--resume")
    assert (status, "Trial 7:" in notes) == (0, False)
    assert cli("tune", bars_file, "-o", tmp_path / "whole", *arguments)[0] == 0
    assert read_metrics(out)["history"][:12] == read_metrics(tmp_path / "whole")["history"][:12]
    assert read_metrics(out)["trials"] == 32

    assert cli("tune", bars_file, "-o", out, "--resume", "--trials", 36)[0] == 0
    assert read_metrics(out)["best_settings"]["tuned.trials"] == 36
    for change, message in (
        ("costs.taker_fee=0", "cannot resume with costs"),
        ("space.strategy.band.high=9", "another search space"),
        ("tune.trials=35", "already begun 36 trials"),
    ):
        assert message in cli("tune", bars_file, "-o", out, "--resume", "--set", change)[2]
    assert read_metrics(out)["trials"] == 36


def test_trials_that_diverge_or_do_not_fit_in_memory_fail_and_the_study_goes_on(bars):
    space = {"agent.learning_rate": [1e30, 1e-3], "dqn.capacity": [500, 2**39], "agent.width": [16]}
    settings = AGENT | {"agent.learning_rate": 1e30, "agent.steps": 60, "tune.default_space": False, "space": space}
    metrics = leadline.tune(bars, trials=10, folds=1, device="cpu", settings=settings)
    reasons = " ".join(trial["failure"] or "" for trial in metrics["history"])
    assert "Training stopped" in reasons
    assert "would need about" in reasons
    assert (metrics["history"][0]["state"], metrics["failed"] + metrics["complete"]) == ("failed", 10)
    assert metrics["best"]["settings"] == {"agent.learning_rate": 1e-3, "dqn.capacity": 500, "agent.width": 16}
    assert metrics["best_settings"]["tuned.trials"] == 10


def test_allocation_that_fails_fails_one_trial(bars, device, monkeypatch):
    import torch

    run = jobs._train_and_trade

    def greedy(events, job, job_device):
        if job.experiment.settings["strategy.lookback"] == 100:
            torch.empty(2**50, device=device)
        return run(events, job, job_device)

    monkeypatch.setattr(jobs, "_train_and_trade", greedy)
    history = leadline.tune(bars, trials=3, settings=MOMENTUM)["history"]
    assert [trial["state"] for trial in history] == ["failed", "complete", "complete"]
    assert "ran out of memory" in history[0]["failure"]


def test_mistake_in_the_starting_settings_stops_the_study_and_leaves_the_folder_free(bars, tmp_path):
    with pytest.raises(leadline.LeadlineError, match="too few events"):
        leadline.tune(bars, tmp_path, device="cpu", settings=NETWORK | {"train.horizons": 5000})
    assert leadline.tune(bars, tmp_path, trials=1, settings=MOMENTUM)["complete"] == 1


@pytest.mark.parametrize("named", [False, True])
def test_force_keeps_a_finished_study_until_a_job_is_done(bars, tmp_path, named):
    options = {"trials": 2, "device": "cpu", "storage": tmp_path / "all.db" if named else None}
    first = leadline.tune(bars, out := tmp_path / "study", settings=MOMENTUM, **options)
    with pytest.raises(leadline.LeadlineError, match="too few events"):
        leadline.tune(bars, out, force=True, settings=NETWORK | {"train.horizons": 5000}, **options)
    assert read_metrics(out) == first == leadline.tune(bars, out, resume=True, **options)


def test_trial_0_has_the_given_list_and_a_choice_that_is_refused_fails_only_its_trial(bars):
    def first(**changes):
        settings = FEES | {"model.name": "logistic", "tune.default_space": False, "train.horizons": 3} | changes
        return leadline.tune(bars, trials=4, folds=1, device="cpu", settings=settings)["history"][0]

    assert first(space={"train.horizons": ["2", "3"]})["settings"] == {"train.horizons": "3"}
    assert "too few events" in first(space={"train.horizons": ["5000", "2"]})["failure"]


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"agent.algo": "ppo"}, "dqn.atoms"),
        ({"model.name": "logistic"}, "model.width"),
        ({"tune.objective": "auc"}, "strategy.threshold"),
    ],
)
def test_setting_that_cannot_change_the_objective_is_not_searched(bars, settings, name):
    with pytest.raises(leadline.LeadlineError, match="cannot be searched"):
        leadline.tune(bars, device="cpu", settings=FEES | settings | {"space": {name: [8, 16]}})


def test_study_killed_between_two_values_of_a_trial_draws_the_same(bars, tmp_path, monkeypatch):
    options, stopped = {"trials": 16, "folds": 1, "settings": MOMENTUM}, set()
    whole, suggest = leadline.tune(bars, **options), optuna.Trial.suggest_int

    def stopping(trial, *args, **kwargs):
        if trial.number in {2, 13} - stopped:
            stopped.add(trial.number)
            raise KeyboardInterrupt
        return suggest(trial, *args, **kwargs)

    monkeypatch.setattr(optuna.Trial, "suggest_int", stopping)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            leadline.tune(bars, tmp_path, resume=True, **options)
    assert leadline.tune(bars, tmp_path, resume=True, **options) == whole


def test_study_in_postgres_equals_sqlites_moves_between_folders_and_hides_the_password(
    cli, bars_file, tmp_path, postgres
):
    def tune(folder, *more):
        status, *texts = cli("tune", bars_file, "-o", tmp_path / folder, *flags(MOMENTUM), *more)
        assert PASSWORD not in "".join(texts)
        return status, texts[1]

    assert tune("first", "--trials", 8, "--storage", postgres)[0] == 0
    assert "Give its URL with --storage" in tune("first", "--resume")[1]
    elsewhere = "--trials", 16, "--storage", postgres, "--name", "first"
    assert "already has a study" in tune("second", *elsewhere)[1]
    assert "already has a study" in tune("second", *elsewhere, "--force")[1]
    with open_session(Database.named("--storage", postgres), "first"):
        assert "another process runs the study" in tune("second", *elsewhere, "--resume")[1]
    assert "Trial 7:" not in tune("second", *elsewhere, "--resume")[1]
    assert tune("plain", "--trials", 16)[0] == 0
    assert read_metrics(tmp_path / "second")["history"] == read_metrics(tmp_path / "plain")["history"]
    assert tune("first", "--trials", 2, "--storage", postgres, "--force")[0] == 0
    assert read_metrics(tmp_path / "first")["trials"] == 2
    assert "does not hold this folder's study" in tune("second", *elsewhere, "--resume")[1]
    assert "authentication failed" in tune("third", "--storage", postgres.replace(PASSWORD, f"x@{PASSWORD}/:y"))[1]
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and PASSWORD.encode() in file.read_bytes()]


def test_database_that_goes_away_is_an_error_and_finished_jobs_are_kept(
    bars, tmp_path, postgres, postgres_server, monkeypatch
):
    options, run, ran = {"trials": 12, "settings": MOMENTUM}, jobs._train_and_trade, []

    def stopping(events, job, device):
        ran.append(job.key)
        if len(ran) == 15:
            postgres_server.stop()
        return run(events, job, device)

    whole = leadline.tune(bars, **options)
    monkeypatch.setattr(jobs, "_train_and_trade", stopping)
    try:
        with pytest.raises(leadline.LeadlineError, match=r"Cannot use the database postgresql://quant@.*--resume"):
            leadline.tune(bars, tmp_path, storage=postgres, **options)
    finally:
        postgres_server.start()
    assert leadline.tune(bars, tmp_path, storage=postgres, resume=True, **options)["history"] == whole["history"]
    assert len(ran) == len(set(ran))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            f"--storage postgresql://me:{PASSWORD}@127.0.0.1:PORT/db",
            "Cannot use the database postgresql://me@127.0.0.1",
        ),
        (f"--storage postgresql://127.0.0.1:PORT/db?password={PASSWORD}", "Cannot use the database"),
        (f"--storage postgresql://me:{PASSWORD}@127.0.0.1:port/db", "cannot make sense of the URL"),
        (f"--storage mysql://me:{PASSWORD}@127.0.0.1/db", "--storage takes a file"),
        (f"postgresql://me:{PASSWORD}@127.0.0.1/db", "me:***@"),
        (f"--storage postgresql://127.0.0.1:PORT/db?Password={PASSWORD}", "Cannot use the database"),
        ("--storage postgresql://127.0.0.1:PORT/db?application_name=me@127.0.0.1", "Write @ as %40"),
        ("--storage postgresql://127.0.0.1/db?port=abc", "cannot make sense of the URL"),
        ("--storage OUT/study.db", "the folder's own files"),
        ("--set risk.flat_at_end=false", "must pay for closing"),
        ("--name mine", "--storage"),
        ("--objective auc", "makes none"),
        ("--sampler swarm --set tune.batch=2", "the population"),
        ("--set tune.default_space=false", "Nothing is left to search"),
        ("--ray 127.0.0.1:PORT", "Cannot reach the Ray cluster"),
    ],
)
def test_mistake_exits_with_2_and_writes_nothing(cli, bars_file, tmp_path, arguments, message):
    words = arguments.replace("PORT", str(free_port())).replace("OUT", str(tmp_path)).split()
    status, _, error = cli("tune", bars_file, "-o", tmp_path, "--strategy", "momentum", *words)
    assert (status, message in error, PASSWORD in error) == (2, True, False), error
    assert not list(tmp_path.iterdir())


def test_url_in_the_wrong_place_is_repeated_without_its_password(cli):
    status, _, error = cli("doctor", f"postgresql://me:{PASSWORD}@127.0.0.1/db")
    assert (status, "me:***@" in error, PASSWORD in error) == (2, True, False)


@pytest.mark.parametrize(
    ("command", "module", "extra"),
    [
        ("tune x -o y", "optuna", "tune"),
        ("validate x -o y --ray 127.0.0.1:1", "ray", "cluster"),
        ("models list", "mlflow", "registry"),
    ],
)
def test_missing_extra_gives_the_install_command(cli, monkeypatch, command, module, extra):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: None if name == module else find(name, *more))
    status, _, error = cli(*command.split())
    assert (status, f"pip install '.[{extra}]'" in error) == (2, True)
