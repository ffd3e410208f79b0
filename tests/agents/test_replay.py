"""The n-step and replay buffers, on worked numbers."""

import pytest
import torch

from leadline.agents.env.vector import Transition
from leadline.agents.experience.replay import NStepBuffer, ReplayBuffer


@pytest.mark.parametrize(
    ("end", "expected"),
    [  # each is (observation, return, next observation, discount), for rewards 1, 10, 100, ...
        (None, [(0, 1 + 5 + 25, 3, 0.125), (1, 10 + 50 + 250, 4, 0.125), (2, 100 + 500 + 2500, 5, 0.125)]),
        ("truncated", [(0, 1 + 5, 2, 0.25), (1, 10, 2, 0.5), (2, 100 + 500 + 2500, 5, 0.125)]),
        ("terminal", [(0, 1 + 5, 2, 0), (1, 10, 2, 0), (2, 100 + 500 + 2500, 5, 0.125)]),
    ],
)
def test_n_step_returns_stop_at_an_episodes_end_and_bootstrap_unless_it_is_terminal(end, expected):
    buffer, rows = NStepBuffer(torch.zeros(1, 1), 1, 3, 0.5), []
    for t in range(5):
        flags = [torch.tensor([float(t == 1 and end == name)]) for name in ("terminal", "truncated")]
        transition = Transition(torch.tensor([10.0**t]), *flags, torch.tensor([[t + 1.0]]), torch.tensor([2.0]))
        (row,) = buffer.add(torch.tensor([[float(t)]]), torch.tensor([[t]]), transition).tolist()
        obs, next_obs, action, total, discount, *moves = row
        rows.append((obs, total, next_obs, discount))
        assert t < 2 or (action == obs and moves == [2 * (next_obs - obs), 4 * (next_obs - obs)])
    assert rows[2:] == expected


def test_replay_samples_in_proportion_to_updated_priorities_and_weighs_against_them(device):
    torch.manual_seed(0)
    replay = ReplayBuffer(torch.zeros(5, 1, device=device), 1, 14, 0.5)  # holds 15, in a grid of 16
    for start in 0, 5:
        replay.add(torch.arange(start, start + 5.0, device=device)[:, None].expand(-1, 7))
    assert replay.sample(5000, 1.0)[0].indices.unique().tolist() == list(range(10))

    errors = torch.tensor([1.0, 4, 9, 16, 25, 36, 49, 64, 81, 100], device=device)
    replay.update_priorities(torch.arange(10, device=device), errors)
    batch, weights = replay.sample(200_000, 0.5)
    indices = batch.indices
    torch.testing.assert_close(indices.bincount() / 200_000, errors.sqrt() / 55, atol=0.004, rtol=0)
    torch.testing.assert_close((batch.returns, weights), (indices.float(), (indices + 1.0) ** -0.5))

    for _ in range(2):
        replay.add(torch.full((5, 7), 77.0, device=device))
    assert replay.rows[:, 0].tolist() == [77] * 5 + [5, 6, 7, 8, 9] + [77] * 5 and replay.priorities[0] == 10
