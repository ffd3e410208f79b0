import copy

import pytest
import torch

from leadline.runtime.device import seeded
from leadline.training.capture import capture
from leadline.training.optimizer import AdamW, ParamGroup


def test_updates_equal_pytorchs_adamw_with_groups_decay_and_clipping(device):
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1)).to(device)
    theirs, x = copy.deepcopy(ours), torch.randn(7, 3).to(device)
    groups = [ParamGroup(list(ours[0].parameters()), 0.01, 0.3), ParamGroup(list(ours[1].parameters()), 0.03)]
    optimizer = AdamW(groups, steps=20, warm_up_steps=4, clip_norm=0.05)
    rates = 0.01, 0.01, 0.03, 0.03
    settings = zip(theirs.parameters(), (0.3, 0, 0, 0), strict=True)
    plain = torch.optim.AdamW([{"params": [p], "weight_decay": decay} for p, decay in settings], betas=(0.9, 0.99))
    for _ in range(20):
        for group, rate in zip(plain.param_groups, rates, strict=True):
            group["lr"] = rate * float(optimizer.schedule())
        plain.zero_grad()
        (theirs(x) - 3).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs[0].parameters(), 0.05)
        plain.step()
        optimizer.minimize((ours(x) - 3).square().mean())
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter computes with NumPy
def test_kernels_take_the_same_steps_and_skip_the_same():
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def make_optimizer(device):
        weights = [torch.nn.Parameter(torch.linspace(-1, 1, size, device=device).view(3, -1)) for size in (1500, 900)]
        groups = [ParamGroup(weights[:1], 0.01, 0.3), ParamGroup(weights[1:], 0.03)]
        return AdamW(groups, steps=8, warm_up_steps=2, clip_norm=5), weights

    plain, parameters = make_optimizer("cpu")
    fused, _ = make_optimizer(device)
    for scale, offset in (1, 0), (0.01, 0), (torch.nan, 0), (1, torch.inf), (0, 0), (1, 0), (1e30, 0), (1, 0):
        gradient = scale * torch.randn(2400, generator=torch.Generator().manual_seed(int(plain.updates)))
        loss = torch.cat([parameter.flatten() for parameter in parameters]) @ gradient + offset
        finite = fused.fused_step(gradient.to(device), loss.detach().to(device))
        assert bool(finite) == bool(plain.minimize(loss))
        torch.testing.assert_close(fused.state(), plain.state(), check_device=False)
    assert (plain.skipped, plain.longest_streak) == (3, 2)


def test_rate_warms_up_then_follows_a_cosine():
    optimizer = AdamW([ParamGroup([torch.nn.Parameter(torch.ones(1))], 1)], steps=104, warm_up_steps=4)
    for updates, multiplier in (0, 0.25), (3, 1), (54, 0.5), (104, 0):
        optimizer.updates.fill_(updates)
        assert float(optimizer.schedule()) == pytest.approx(multiplier, abs=1e-6)


def test_capture_neither_loses_nor_repeats_a_step_or_a_random_draw(device):
    def total(captured):
        with seeded(0, torch.device(device)):
            state = torch.zeros(3, device=device)

            def step():
                state.mul_(2).add_(torch.rand_like(state))

            run = capture(step, [state]) if captured else step
            assert not state.any()
            run()
            run()
            return state

    assert torch.equal(total(True), total(False))
