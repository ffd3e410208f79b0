import optuna
import pytest

from leadline.research.experiment import Experiment
from leadline.research.tuning.samplers import CmaEs, Swarm, suggest_all
from leadline.research.tuning.space import make_space, starting_point
from leadline.runs.settings import merge_settings
from leadline.runtime.messages import LeadlineError

PLANE = {name: {"low": -2.048, "high": 2.048, "log": False} for name in "xy"}


def rosenbrock(sampler, seed, trials=2000):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=sampler(PLANE, {"x": -1.2, "y": 1.0}, 16, seed))

    def valley(trial):
        x, y = (trial.suggest_float(name, -2.048, 2.048) for name in "xy")
        return 100 * (y - x * x) ** 2 + (1 - x) ** 2

    study.optimize(valley, trials)
    return study


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("sampler", "trials"), [(Swarm, 2000), (CmaEs, 800)])
def test_population_finds_rosenbrocks_minimum(sampler, trials, seed):
    study = rosenbrock(sampler, seed, trials)
    assert study.best_value < 1e-3
    assert study.best_params == pytest.approx({"x": 1, "y": 1}, abs=0.05)


@pytest.mark.parametrize("sampler", [Swarm, CmaEs])
def test_same_seed_repeats_every_trial_and_another_does_not(sampler):
    first, again, other = ([trial.params for trial in rosenbrock(sampler, seed, 200).trials] for seed in (0, 0, 1))
    assert first == again != other
    assert first[0] == pytest.approx({"x": -1.2, "y": 1.0})


def space_of(settings, user_space=None, kind="bars"):
    return make_space(Experiment.of(settings), merge_settings(None, {"space": user_space or {}}), kind)


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"agent.algo": "dqn"}, 20),
        ({"agent.algo": "ppo"}, 14),
        ({"agent.algo": "iql"}, 8),
        ({"agent.algo": "transformer"}, 7),
        ({}, 9),
        ({"tune.objective": "auc"}, 6),
        ({"model.name": "logistic", "strategy.name": "maker", "train.horizons": "5,30"}, 5),
        ({"strategy.name": "vwap"}, 3),
    ],
)
def test_each_learner_has_a_default_space_that_holds_its_default_settings(settings, count):
    experiment, space = Experiment.of(settings), space_of(settings)
    assert len(space) == count
    start = starting_point(experiment, space)
    assert all(experiment.settings[name] in (value, None) for name, value in start.items())


def test_toml_changes_adds_and_fixes_ranges(tmp_path):
    (path := tmp_path / "space.toml").write_text(
        """
        [space]
        "dqn.tau" = {high = 0.5}
        dqn.low = [-5, -20]
        agent.lanes = {low = 8, high = 64, log = true}
        agent.components = ["none", "grn,aux"]
        """
    )
    user_space = {name.removeprefix("space."): value for name, value in merge_settings(path).items()}
    space = space_of({"agent.algo": "dqn", "dqn.n_step": 3}, user_space)
    assert space["dqn.tau"] == {"low": 0.01, "high": 0.5, "log": True}
    assert (space["dqn.low"], space["agent.components"]) == ([-5, -20], ["none", "aux,grn"])
    suggest_all(trial := optuna.create_study().ask(), space)
    assert isinstance(trial.distributions["agent.lanes"], optuna.distributions.IntDistribution)
    assert "dqn.n_step" not in space
    assert len(space_of({"agent.algo": "dqn", "tune.default_space": False}, user_space)) == 4


def test_default_range_that_other_settings_rule_out_is_left_out():
    assert "dqn.explore" not in space_of({"dqn.head": "mse"})


@pytest.mark.parametrize(
    ("user_space", "message"),
    [
        ({"costs.taker_fee": [0, 1]}, "cannot be searched"),
        ({"strategy.threshold": [0, 1]}, "cannot be searched"),
        ({"strategy.lookbak": [5]}, "Did you mean 'strategy.lookback'"),
        ({"strategy.lookback": 5}, "give a list of choices, or a range"),
        ({"strategy.lookback": []}, "give a list of choices, or a range"),
        ({"strategy.size": {"low": 1}}, "give a list of choices, or a range"),
        ({"strategy.lookback": {"low": 1}}, "greater than or equal to 2"),
        ({"strategy.band": {"low": 4}}, "low must be under high"),
        ({"strategy.band": {"log": True}}, "low must be above 0"),
        ({"risk.max_hold": {"low": "1s", "high": "1h"}}, "is not a number"),
    ],
)
def test_bad_range_is_refused(user_space, message):
    with pytest.raises(LeadlineError, match=message):
        space_of({"strategy.name": "momentum"}, user_space)
