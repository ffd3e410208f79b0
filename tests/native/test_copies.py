import numpy as np
import pytest

from leadline.runtime.transfers import copy_runs


def test_runs_land_where_they_are_sent_and_nowhere_else():
    source = np.random.default_rng(0).random((1_500_000, 3), np.float32)
    source.flags.writeable = False
    target, expected = np.zeros((2, *source.shape), np.float32)
    runs = [(7, 100, 1_400_001), (1_499_999, 0, 1), (5, 1_500_000, 0)]
    for start, place, rows in runs:
        expected[place : place + rows] = source[start : start + rows]
    copy_runs(source, target, runs)
    assert np.array_equal(target, expected)


@pytest.mark.parametrize("run", [(-1, 0, 1), (0, -1, 1), (0, 0, -1), (3, 0, 2), (0, 5, 2)])
def test_run_outside_an_array_is_refused(run):
    with pytest.raises(ValueError, match="outside"):
        copy_runs(np.ones(4, bool), np.zeros(6, bool), [run])
