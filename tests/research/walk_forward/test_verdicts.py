"""How often a tuned strategy is called an edge, on markets where the truth is known."""

import numpy as np
import pytest
from planted import PULL, tuned_verdicts

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")


def test_no_edge_is_called_one_at_most_three_times_in_twenty():
    results, _ = zip(*tuned_verdicts(0, range(20)), strict=True)
    assert sum(metrics["verdict"] == "edge" for metrics in results) <= 3
    assert abs(np.mean([metrics["t_statistic"] for metrics in results])) < 0.7


@pytest.mark.slow
def test_planted_edge_is_found_at_least_sixteen_times_in_twenty():
    results, ideal_t_statistics = zip(*tuned_verdicts(PULL, range(20)), strict=True)
    assert np.mean(ideal_t_statistics) == pytest.approx(5, abs=0.4)
    assert {metrics["trials"] for metrics in results} == {40}
    assert sum(metrics["verdict"] == "edge" for metrics in results) >= 16
