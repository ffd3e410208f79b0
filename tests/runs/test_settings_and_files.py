import pytest

from leadline import LeadlineError
from leadline.forecast.config import ForecastConfig
from leadline.runs.folder import RunFolder
from leadline.runs.settings import as_toml, build_config, duration_ns, merge_settings, parse_assignments, read_toml
from leadline.runtime.files import atomic_write


def test_flags_win_over_assignments_which_win_over_the_file(tmp_path):
    (tmp_path / "a.toml").write_text("[train]\nsteps = 1\nseed = 1\nlanes = 1\n")
    given = merge_settings(
        tmp_path / "a.toml",
        parse_assignments(["train.seed=2", "train.lanes = 2"]),
        {"train": {"lanes": 3, "seed": None}},
    )
    train = build_config(ForecastConfig, given).train
    assert (train.steps, train.seed, train.lanes) == (1, 2, 3)


def test_settings_survive_toml(tmp_path):
    assignments = [
        'data.symbol=é "x"',
        "data.tick_size=1e-8",
        "data.date=2020-01-02",
        "train.horizons=[5, 7]",
        "data.fixed_point=true",
    ]
    config = build_config(ForecastConfig, parse_assignments(assignments))
    (tmp_path / "a.toml").write_text(as_toml(config), encoding="utf-8")
    assert build_config(ForecastConfig, read_toml(tmp_path / "a.toml")) == config


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("model.widht=3", "Did you mean 'model.width'"),
        ("steps=3", "Did you mean 'train.steps'"),
        ("train.steps", "section.key=value"),
        ("train.steps=0", "train.steps = '0'"),
        ("train.learning_rate=nan", "finite"),
        ("train.horizons=30,x", "train.horizons"),
        ("train.horizons=30,30", "listed twice"),
        ("train.horizon_weights=1,2", "one weight for each"),
        ("score.latency=5", "needs a number and a unit"),
        ("split.test=0.9", "less than 1"),
    ],
)
def test_bad_setting_is_refused_by_name(assignment, message):
    with pytest.raises(LeadlineError, match=message):
        build_config(ForecastConfig, parse_assignments([assignment]))


def test_durations():
    assert [duration_ns(text) for text in ("1ms", "0.5 s", "30min", "7ns")] == [10**6, 5 * 10**8, 18 * 10**11, 7]


def test_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(LeadlineError, match="No space"), atomic_write(tmp_path / "a") as file:
        file.write(b"new")
        raise OSError(28, "No space left on device")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_two_trainers_cannot_share_a_folder(tmp_path):
    with (
        RunFolder(tmp_path).locked(),
        pytest.raises(LeadlineError, match="another process"),
        RunFolder(tmp_path).locked(),
    ):
        pass
