"""The health metrics, and when they warn."""

import math

import torch
from tasks import learner_on_book

from leadline.agents.trainer import out_of_range, update_health


def test_health_warns_only_once_a_running_mean_is_out_of_range():
    means = {}
    for level in 1, 1, 3.5:
        metrics = update_health(means, {"q_level": level, "q_scale": 1, "edge_mass": math.nan})
    assert metrics == {"q_drift": 2.5} and not out_of_range(means)
    update_health(means, {"q_level": 9, "q_scale": 1})
    assert out_of_range(means) == ["q_drift"]


def test_health_metrics_detect_the_faults_that_they_name():
    torch.manual_seed(0)
    learner = learner_on_book({"agent.components": "moe"})
    learner()
    assert not out_of_range({name: value.item() for name, value in learner.health().items()})
    learner.components["moe"].gate.bias.data[0] = -30
    learner.replay.rows[:, 2 * learner.context.inputs :][:, :4] = 0
    learner.state()["target"].zero_()
    learner.network.head.bias.data.view(17, 51)[:, -5] = 30
    learner()
    learner.replay.priorities[72:] = 0
    metrics = {name: value.item() for name, value in learner.health().items()}
    assert metrics["target_drift"] > 0.5 and {"expert_use", "action_entropy"} <= set(out_of_range(metrics))
