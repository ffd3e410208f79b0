"""The DQN's Triton kernels against their plain forms, in the interpreter or on a GPU."""

import pytest
import torch

from leadline.agents.config import DqnConfig
from leadline.agents.env.vector import Transition
from leadline.agents.networks.value_heads import FixedAtoms
from leadline.agents.replay import NStep, Replay

kernels = pytest.importorskip("leadline.agents.kernels")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def there(*tensors):
    return [own.to(DEVICE) for own in tensors]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, check_device=False, rtol=1e-4, atol=1e-5, equal_nan=True)


def test_means_goals_errors_and_their_gradient():
    torch.manual_seed(0)
    atoms, outputs, sums = FixedAtoms(DqnConfig(atoms=21)), 3 * torch.randn(7, 3, 2, 21), torch.rand(7, 4)
    sums[:, 0] = torch.tensor([-30, 30, 0, 0.3, -4, 2, torch.nan])
    sums[2, 1], later, chosen = 0, outputs[:, :, 0], outputs[:, :, 1].clone().requires_grad_()
    goal, own_sums = atoms.goal(later, sums[:, 0], sums[:, 1]), sums.to(DEVICE)
    assert_close(kernels.goal(later.to(DEVICE), own_sums[:, 0], own_sums[:, 1], atoms.support.to(DEVICE), 1.0), goal)

    for own in goal, torch.randn(7, 3, 21).softmax(-1):
        pull, pairs = torch.randn(7, 3), (kernels.errors(*there(chosen, own)).cpu(), atoms.errors(chosen, own))
        assert_close(*([errors, *torch.autograd.grad((errors * pull).sum(), chosen)] for errors in pairs))
    for support in atoms.support, torch.randn(3, 21):
        atoms.support = support
        assert_close(kernels.mean(*there(outputs, atoms.support)), atoms.mean(outputs))


def test_draws_follow_the_priorities_and_never_land_on_an_empty_place():
    torch.manual_seed(0)
    replay, draws = Replay(torch.zeros(5, 2), 1, 100, 1.0), torch.rand(2, 40, 1)
    replay.priorities[:73] = torch.randint(0, 3, (73,))
    draws[:, 0], draws[:, 1] = 0, 1 - 2**-20
    assert_close(kernels.drawn(*there(replay._square, draws, torch.tensor(0.4))), replay._drawn(draws, 0.4))
    places, _ = kernels.drawn(*there(replay._square, torch.ones(2, 1, 1), torch.tensor(0.4)))
    assert places == replay.priorities.nonzero().max()


@pytest.mark.parametrize("count", [4, 21])
def test_choice_by_weight_stays_within_range(count):
    torch.manual_seed(0)
    weights, waits = torch.randn(37, 3, count), torch.empty(37, 3, count).exponential_()
    weights[:, 1, -1], waits[0, 0, 2], weights[-1] = -torch.inf, 0, torch.nan
    found = kernels.choice(*there(weights, waits)).cpu()
    assert torch.equal(found[:-1], (weights - waits.clamp(min=1e-20).log()).argmax(-1)[:-1])
    assert not found[-1].any()


def test_exploring_is_even_and_leaves_the_scripts_their_lanes():
    torch.manual_seed(0)
    best, scripted, ranks = torch.full((8000, 2), 9), torch.tensor([[7, -1]] * 8000), torch.arange(8000) / 8000
    given = best, torch.tensor([4, 3]), torch.tensor(0.3), scripted, ranks, torch.tensor(0.25)
    actions = kernels.explored(*there(*given)).cpu()
    assert (actions[:2000, 0] == 7).all()
    for own, count in (actions[2000:, 0], 4), (actions[:, 1], 3):
        shares = own.bincount() / len(own)
        assert not shares[count:9].any()
        torch.testing.assert_close(shares[:count], torch.full((count,), 0.3 / count), rtol=0, atol=0.015)


@pytest.mark.parametrize("steps", [1, 3])
def test_window_of_steps(steps):
    torch.manual_seed(0)
    window = NStep(torch.zeros(4, 5), 2, steps, 0.8)
    rows, growing = there(window.rows.clone(), window.growing.clone())
    for _ in range(8):
        (observation, later), actions, outcome = torch.randn(2, 4, 5), torch.randint(0, 3, (4, 2)), torch.randn(4, 4)
        outcome[:, 1:3] = torch.eye(5)[torch.randint(0, 5, (4,)), :2]
        reward, terminal, truncated, move = outcome.T
        window.add(observation, actions, Transition(reward, terminal, truncated, later, move))
        *flags, move = outcome.to(DEVICE).T
        kernels.add_to_window(rows, growing, *there(observation, actions), Transition(*flags, *there(later), move), 0.8)
        assert_close((rows, growing), (window.rows, window.growing))


@pytest.mark.parametrize("rows", [1, 600])
def test_linear_and_its_gradients(rows):
    given, pull = (
        [torch.randn(*shape, requires_grad=True) for shape in ((rows, 1, 5), (11, 5), (11,))],
        torch.randn(rows, 1, 11),
    )
    pairs = kernels.linear(*there(*given)).cpu(), torch.nn.functional.linear(*given)
    torch.testing.assert_close(
        *([own, *torch.autograd.grad((own * pull).sum(), given)] for own in pairs), rtol=1e-4, atol=1e-4
    )
