"""The layers against their equations, written out the slow way."""

import torch
from torch.nn import functional

from leadline.nn.layers import AttentionPool, CfC, FeatureGate, GatedHeads, StateSpace

NO_RESET = torch.zeros(1, 6, dtype=torch.bool)


def randomized(layer):
    torch.manual_seed(0)
    for parameter in layer.parameters():
        parameter.data = 0.5 * torch.randn_like(parameter)
    return layer, torch.randn(1, 6, 4)


def test_feature_gate_starts_neutral_and_keeps_a_mean_weight_of_one():
    gate, x = randomized(FeatureGate(4))
    torch.testing.assert_close(FeatureGate(4)(x), x)
    torch.testing.assert_close((gate(x) / x).mean(-1), torch.ones(1, 6))


def test_state_space_follows_its_recurrence():
    layer, x = randomized(StateSpace(4, 5, 3))
    s = torch.zeros(3)
    for u, got in zip(layer.w_in(x[0]), layer(x, NO_RESET, torch.zeros(1, 3))[0][0], strict=True):
        a = torch.sigmoid(layer.w_a(u))
        s = a * s + (1 - a) * layer.w_b(u)
        torch.testing.assert_close(got, u + layer.w_c(s))


def test_pool_is_a_weighted_mean_of_the_past_alone():
    pool, x = randomized(AttentionPool(4))
    for t, got in enumerate(pool(x, NO_RESET, torch.zeros(1, 5))[0][0]):
        past = x[0, : t + 1]
        decays = pool.decay_logit.sigmoid() ** torch.arange(t, -1, -1)
        weights = torch.exp(5 * torch.tanh(past @ pool.query / 2)) * decays
        torch.testing.assert_close(got, weights @ past / weights.sum())


def test_cfc_follows_its_recurrence():
    cell, x = randomized(CfC(4, 3, longest_tau=10))
    h, d = torch.zeros(3), torch.exp(-1 / cell.log_tau.exp())
    for now, got in zip(x[0], cell(x, NO_RESET, torch.zeros(1, 3))[0][0], strict=True):
        h = d * h + (1 - d) * torch.tanh(cell.w(now) + cell.r @ h)
        torch.testing.assert_close(got, h)


def test_folded_heads_equal_separate_networks():
    heads, x = randomized(GatedHeads(4, 5, heads=3, outputs=2))
    for i in range(3):
        outputs = slice(2 * i, 2 * i + 2)
        z = functional.gelu(heads.w1(x)[..., 5 * i : 5 * i + 5]) @ heads.w2[i].T
        gate, main = z @ heads.gate[i].T + heads.gate_bias[outputs], z @ heads.main[i].T + heads.main_bias[outputs]
        torch.testing.assert_close(heads(x)[:, :, i], heads.skip(x)[..., outputs] + gate.sigmoid() * main)
