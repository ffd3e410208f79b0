"""The learners' arithmetic, on worked numbers."""

import pytest
import torch

from leadline.agents.algorithms.ppo import advantages
from leadline.agents.components.base import Context
from leadline.agents.config import AgentConfig, DqnConfig
from leadline.agents.env.vector import Transition
from leadline.agents.networks.policy import draw
from leadline.agents.networks.q_network import NoisyLinear, QNetwork
from leadline.agents.networks.value_heads import project
from leadline.agents.replay import NStep, Replay


@pytest.mark.parametrize(
    ("atoms", "reward", "discount", "expected"),
    [  # all the mass is at 4, on a support from -10 to 10
        (11, 0.5, 0.5, {6: 0.75, 7: 0.25}),
        (51, 0.5, 0.5, {31: 0.75, 32: 0.25}),
        (101, 0.5, 0.5, {62: 0.5, 63: 0.5}),
        (11, 2, 1, {8: 1}),
        (51, 99, 1, {50: 1}),
        (101, -99, 1, {0: 1}),
        (51, -1, 0, {22: 0.5, 23: 0.5}),
    ],
)
def test_projection_shares_each_atoms_mass_between_its_neighbours(atoms, reward, discount, expected, device):
    support, wanted = torch.linspace(-10, 10, atoms, device=device), torch.zeros(1, atoms)
    wanted[0, list(expected)] = torch.tensor(list(expected.values()), dtype=torch.float32)
    mass = ((support - 4).abs() < 1e-4).float()[None]
    got = project(mass, reward + discount * support[None], support, 20 / (atoms - 1))
    torch.testing.assert_close(got.cpu(), wanted, atol=1e-5, rtol=0)


def test_projection_keeps_the_mass_and_the_mean():
    torch.manual_seed(0)
    support, mass, returns = torch.linspace(-10, 10, 37), torch.randn(9, 37).softmax(1), torch.randn(9)
    got = project(mass, returns[:, None] + 0.6 * support, support, 20 / 36)
    torch.testing.assert_close(
        (got.sum(1), got @ support), (torch.ones(9), returns + 0.6 * mass @ support), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("end", "expected"),
    [  # each is (first observation, return, later observation, discount), for rewards 1, 10, 100, ...
        (None, [(0, 1 + 5 + 25, 3, 0.125), (1, 10 + 50 + 250, 4, 0.125), (2, 100 + 500 + 2500, 5, 0.125)]),
        ("truncated", [(0, 1 + 5, 2, 0.25), (1, 10, 2, 0.5), (2, 100 + 500 + 2500, 5, 0.125)]),
        ("terminal", [(0, 1 + 5, 2, 0), (1, 10, 2, 0), (2, 100 + 500 + 2500, 5, 0.125)]),
    ],
)
def test_n_step_returns_stop_at_an_episodes_end_and_bootstrap_unless_it_is_terminal(end, expected):
    window, found = NStep(torch.zeros(1, 1), 1, 3, 0.5), []
    for t in range(5):
        flags = [torch.tensor([float(t == 1 and end == name)]) for name in ("terminal", "truncated")]
        step = Transition(torch.tensor([10.0**t]), *flags, torch.tensor([[t + 1.0]]), torch.tensor([2.0]))
        (row,) = window.add(torch.tensor([[float(t)]]), torch.tensor([[t]]), step).tolist()
        first, later, action, total, discount, *moves = row
        found.append((first, total, later, discount))
        assert t < 2 or (action == first and moves == [2 * (later - first), 4 * (later - first)])
    assert found[2:] == expected


def test_advantages_bootstrap_at_a_truncation_and_not_at_a_terminal():
    rewards, values, later = (torch.tensor([own] * 3) for own in ([1.0, 2, 3], [4.0, 6, 8], [6.0, 8, 2]))
    terminal, ended = torch.zeros(3, 3), torch.zeros(3, 3)
    terminal[2, 1] = ended[1:, 1] = 1
    # The errors are 0, 0 (or -4 at the terminal) and -4, and each step back keeps 0.5 * 0.5 of the sum.
    assert advantages(rewards, values, later, terminal, ended, 0.5, 0.5).tolist() == [
        [-0.25, -1, -4],
        [0, 0, -4],
        [-1, -4, -4],
    ]


def test_replay_draws_in_proportion_to_updated_priorities_and_weighs_against_them(device):
    torch.manual_seed(0)
    replay = Replay(torch.zeros(5, 1, device=device), 1, 14, 0.5)  # holds 15, in a square of 16
    for start in 0, 5:
        replay.add(torch.arange(start, start + 5.0, device=device)[:, None].expand(-1, 7))
    assert replay.sample(5000, 1.0)[0].places.unique().tolist() == list(range(10))

    errors = torch.tensor([1.0, 4, 9, 16, 25, 36, 49, 64, 81, 100], device=device)
    replay.update(torch.arange(10, device=device), errors)
    batch, weights = replay.sample(200_000, 0.5)
    places = batch.places
    torch.testing.assert_close(places.bincount() / 200_000, errors.sqrt() / 55, atol=0.004, rtol=0)
    torch.testing.assert_close((batch.returns, weights), (places.float(), (places + 1.0) ** -0.5))

    for _ in range(2):
        replay.add(torch.full((5, 7), 77.0, device=device))
    assert replay.rows[:, 0].tolist() == [77] * 5 + [5, 6, 7, 8, 9] + [77] * 5 and replay.priorities[0] == 10


def test_each_branch_is_its_value_plus_advantages_with_a_mean_of_zero():
    network = QNetwork(Context(("a", "b", "c"), (4, 2), AgentConfig(dqn=DqnConfig(head="mse"))), {})
    network.head.weight.data.zero_()
    network.head.bias.data = torch.tensor([10.0, 1, 2, 3, 6, -5, -1, -3])
    assert network(torch.zeros(1, 3))[0][0, :, :, 0].tolist() == [[8, 9, 10, 13], [-4, -6, 0, 0]]
    assert network.best(torch.zeros(1, 3))[0].tolist() == [[3, 0]]


def test_noise_is_drawn_for_the_batch_or_for_each_row_with_the_same_spread():
    torch.manual_seed(0)
    layer, x = NoisyLinear(6, 3), torch.randn(1, 6).expand(4000, -1)
    each, shared = layer(x, "each"), torch.cat([layer(x[:2], "shared")[None] for _ in range(4000)])
    assert torch.equal(shared[:, 0], shared[:, 1])
    torch.testing.assert_close((each.mean(0), each.std(0)), (layer(x)[0], shared[:, 0].std(0)), atol=0.04, rtol=0)


def test_draws_follow_their_weights():
    torch.manual_seed(0)
    probabilities = torch.tensor([0.1, 0, 0.6, 0.3])
    torch.testing.assert_close(
        draw(probabilities.log().expand(50_000, -1)).bincount() / 50_000, probabilities, atol=0.01, rtol=0
    )
