"""The agents' Triton kernels against their references, in the interpreter or on a GPU."""

import pytest
import torch

from leadline.agents.config import DqnConfig
from leadline.agents.env.vector import Transition
from leadline.agents.experience.replay import NStepBuffer, ReplayBuffer
from leadline.agents.networks.value_heads import C51Head

pytest.importorskip("triton")

from leadline.agents.experience.kernels import add_n_step, sample_prioritized
from leadline.agents.networks import kernels

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def on_device(*tensors):
    return [tensor.to(DEVICE) for tensor in tensors]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-4, atol=1e-5, equal_nan=True)


def test_c51_kernels_equal_the_references_in_values_and_gradients():
    torch.manual_seed(0)
    head, outputs = C51Head(DqnConfig(atoms=21)), 3 * torch.randn(7, 3, 2, 21)
    rows = torch.rand(7, 4)  # so that the returns and the discounts are strided, as in a batch
    rows[:, 0] = torch.tensor([-30, 30, 0, 0.3, -4, 2, torch.nan])
    rows[2, 1] = 0
    next_logits, logits = outputs[:, :, 0], outputs[:, :, 1].clone().requires_grad_()
    td_target = head.td_target(next_logits, rows[:, 0], rows[:, 1])
    returns, discounts = rows.to(DEVICE).T[:2]
    assert_close(kernels.td_target(next_logits.to(DEVICE), returns, discounts, head.support.to(DEVICE), 1.0), td_target)

    for target in td_target, torch.randn(7, 3, 21).softmax(-1):
        d_errors = torch.randn(7, 3)
        results = kernels.kl_divergence(*on_device(logits, target)).cpu(), head.td_errors(logits, target)
        assert_close(*([errors, *torch.autograd.grad(errors, logits, d_errors)] for errors in results))
    for support in head.support, torch.randn(3, 21):
        head.support = support
        assert_close(kernels.expected_value(*on_device(outputs, head.support)), head.expected_value(outputs))


def test_samples_follow_the_priorities_and_never_land_on_an_empty_row():
    torch.manual_seed(0)
    replay, uniforms = ReplayBuffer(torch.zeros(5, 2), 1, 100, 1.0), torch.rand(2, 40, 1)
    replay.priorities[:73] = torch.randint(0, 3, (73,))
    uniforms[:, 0], uniforms[:, 1] = 0, 1 - 2**-20
    assert_close(
        sample_prioritized(*on_device(replay._grid, uniforms, torch.tensor(0.4))), replay._sample_indices(uniforms, 0.4)
    )
    indices, _ = sample_prioritized(*on_device(replay._grid, torch.ones(2, 1, 1), torch.tensor(0.4)))
    assert indices == replay.priorities.nonzero().max()


@pytest.mark.parametrize("count", [4, 21])
def test_gumbel_argmax_equals_the_reference_and_stays_in_range_on_nan(count):
    torch.manual_seed(0)
    logits, exponentials = torch.randn(37, 3, count), torch.empty(37, 3, count).exponential_()
    logits[:, 1, -1], exponentials[0, 0, 2], logits[-1] = -torch.inf, 0, torch.nan
    actual = kernels.gumbel_argmax(*on_device(logits, exponentials)).cpu()
    assert torch.equal(actual[:-1], (logits - exponentials.clamp(min=1e-20).log()).argmax(-1)[:-1])
    assert not actual[-1].any()


def test_epsilon_greedy_explores_uniformly_and_follows_the_scripts_in_their_envs():
    torch.manual_seed(0)
    greedy, scripted, ranks = torch.full((8000, 2), 9), torch.tensor([[7, -1]] * 8000), torch.arange(8000) / 8000
    arguments = greedy, torch.tensor([4, 3]), torch.tensor(0.3), scripted, ranks, torch.tensor(0.25)
    actions = kernels.epsilon_greedy(*on_device(*arguments)).cpu()
    assert (actions[:2000, 0] == 7).all()
    for branch, count in (actions[2000:, 0], 4), (actions[:, 1], 3):
        frequencies = branch.bincount() / len(branch)
        assert not frequencies[count:9].any()
        torch.testing.assert_close(frequencies[:count], torch.full((count,), 0.3 / count), rtol=0, atol=0.015)


@pytest.mark.parametrize("n_step", [1, 3])
def test_n_step_kernel_equals_the_reference(n_step):
    torch.manual_seed(0)
    buffer = NStepBuffer(torch.zeros(4, 5), 2, n_step, 0.8)
    rows, accumulating = on_device(buffer.rows.clone(), buffer.accumulating.clone())
    for _ in range(8):
        (obs, next_obs), actions, outcome = torch.randn(2, 4, 5), torch.randint(0, 3, (4, 2)), torch.randn(4, 4)
        outcome[:, 1:3] = torch.eye(5)[torch.randint(0, 5, (4,)), :2]
        reward, terminal, truncated, move = outcome.T
        buffer.add(obs, actions, Transition(reward, terminal, truncated, next_obs, move))
        *flags, move = outcome.to(DEVICE).T
        add_n_step(rows, accumulating, *on_device(obs, actions), Transition(*flags, *on_device(next_obs), move), 0.8)
        assert_close((rows, accumulating), (buffer.rows, buffer.accumulating))


@pytest.mark.parametrize("rows", [1, 600])
def test_linear_equals_the_reference_in_values_and_gradients(rows):
    torch.manual_seed(0)
    arguments = [torch.randn(*shape, requires_grad=True) for shape in ((rows, 1, 5), (11, 5), (11,))]
    d_out = torch.randn(rows, 1, 11)
    results = kernels.linear(*on_device(*arguments)).cpu(), torch.nn.functional.linear(*arguments)
    actual, expected = ([out, *torch.autograd.grad(out, arguments, d_out)] for out in results)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
