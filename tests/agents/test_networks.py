"""The networks' layers and value heads, on worked numbers."""

import pytest
import torch

from leadline.agents.algorithms.dqn import QNetwork
from leadline.agents.components.base import Context
from leadline.agents.config import AgentConfig, DqnConfig
from leadline.agents.networks.policy import NoisyLinear, sample_categorical
from leadline.agents.networks.value_heads import project


def project_evenly(mass, target_atoms, support):
    return project(mass[:, None], target_atoms[:, None], support[None], torch.cat([support[1:], support[-1:]])[None])[
        :, 0
    ]


def test_projection_onto_uneven_atoms_gives_the_first_of_those_that_coincide_all():
    support, next_atoms = torch.tensor([[0.0, 0, 1, 1, 5, 5]]), torch.tensor([[1.0, 1, 5, 5, 5, 5]])
    projected = project(torch.tensor([[[0.1, 0.4, 0.4, 0.1]]]), torch.tensor([[[-1, 0.25, 4, 9]]]), support, next_atoms)
    assert projected.flatten().tolist() == pytest.approx([0.4, 0, 0.2, 0, 0.4, 0], abs=1e-6)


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
    support, target = torch.linspace(-10, 10, atoms, device=device), torch.zeros(1, atoms)
    target[0, list(expected)] = torch.tensor(list(expected.values()), dtype=torch.float32)
    mass = ((support - 4).abs() < 1e-4).float()[None]
    projected = project_evenly(mass, reward + discount * support[None], support)
    torch.testing.assert_close(projected.cpu(), target, atol=1e-5, rtol=0)


def test_projection_keeps_the_mass_and_the_mean():
    torch.manual_seed(0)
    support, mass, returns = torch.linspace(-10, 10, 37), torch.randn(9, 37).softmax(1), torch.randn(9)
    projected = project_evenly(mass, returns[:, None] + 0.6 * support, support)
    torch.testing.assert_close(
        (projected.sum(1), projected @ support), (torch.ones(9), returns + 0.6 * mass @ support), atol=1e-5, rtol=0
    )


def test_each_branch_is_its_value_plus_advantages_with_a_mean_of_zero():
    network = QNetwork(Context(("a", "b", "c"), (4, 2), AgentConfig(dqn=DqnConfig(head="mse"))), {})
    network.head.weight.data.zero_()
    network.head.bias.data = torch.tensor([10.0, 1, 2, 3, 6, -5, -1, -3])
    assert network(torch.zeros(1, 3))[0][0, :, :, 0].tolist() == [[8, 9, 10, 13], [-4, -6, 0, 0]]
    assert network.greedy_actions(torch.zeros(1, 3))[0].tolist() == [[3, 0]]


def test_noise_is_drawn_for_the_batch_or_for_each_row_with_the_same_deviation():
    torch.manual_seed(0)
    layer, x = NoisyLinear(6, 3), torch.randn(1, 6).expand(4000, -1)
    per_row, per_batch = layer(x, "per_row"), torch.cat([layer(x[:2], "per_batch")[None] for _ in range(4000)])
    assert torch.equal(per_batch[:, 0], per_batch[:, 1])
    torch.testing.assert_close(
        (per_row.mean(0), per_row.std(0)), (layer(x)[0], per_batch[:, 0].std(0)), atol=0.04, rtol=0
    )


def test_categorical_samples_follow_their_probabilities():
    torch.manual_seed(0)
    probabilities = torch.tensor([0.1, 0, 0.6, 0.3])
    torch.testing.assert_close(
        sample_categorical(probabilities.log().expand(50_000, -1)).bincount() / 50_000, probabilities, atol=0.01, rtol=0
    )
