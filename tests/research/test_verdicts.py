"""How often a tuned strategy is called an edge, on markets where the truth is known."""

import numpy as np
import pytest
from planted import PULL, tuned_verdicts

pytestmark = pytest.mark.filterwarnings("ignore::leadline.runtime.errors.LeadlineWarning")


def test_no_edge_is_called_one_at_most_three_times_in_twenty():
    found, _ = zip(*tuned_verdicts(0, range(20)), strict=True)
    assert sum(own["verdict"] == "edge" for own in found) <= 3
    assert abs(np.mean([own["t_statistic"] for own in found])) < 0.7


def test_planted_edge_is_found_at_least_sixteen_times_in_twenty():
    found, bests = zip(*tuned_verdicts(PULL, range(20)), strict=True)
    assert np.mean(bests) == pytest.approx(5, abs=0.4)
    assert {own["trials"] for own in found} == {40}
    assert sum(own["verdict"] == "edge" for own in found) >= 16
