import pytest
import torch
from torch import nn

from leadline.nn.layers import ForwardOptions, GatedHeads, Recurrent, SlidingAttention, lagged_inputs, segment_ages
from leadline.runtime.device import matmul_precision


def test_age_counts_from_the_segments_start_over_chunks():
    age, count = segment_ages(torch.tensor([[False, False, True, False]]), torch.tensor([[3.0]]), 4)
    assert (age.tolist(), count.tolist()) == ([[3, 4, 0, 1]], [[2]])


def test_lags_are_zero_before_the_segment():
    x, history = torch.tensor([[3.0, 4, 5]])[..., None], torch.tensor([[1.0, 2]])[..., None]
    lags, history = lagged_inputs(x, torch.tensor([[2, 0, 1]]), history)
    assert [tensor.flatten().tolist() for tensor in (*lags, history)] == [[3, 4, 5], [2, 0, 4], [1, 0, 0], [4, 5]]


@pytest.mark.parametrize("heads", [1, 3])
def test_sliding_attention_equals_a_loop_over_events(heads):
    torch.manual_seed(0)
    layer, x, reset = SlidingAttention(6, heads, 9), torch.randn(1, 140, 6), torch.rand(1, 140) < 0.05
    age = segment_ages(reset, torch.zeros(1, 1), 9)[0]
    got = layer(x, age, torch.zeros(1, *layer.state_shape))[0][0]
    queries, keys_and_value = (linear(x[0]).view(140, -1, 6 // heads) for linear in (layer.query, layer.keys_and_value))
    for t in range(140):
        window = keys_and_value[t - min(int(age[0, t]), 8) : t + 1]
        scores = (window[:, :-1] * queries[t]).sum(-1).T / (6 // heads) ** 0.5
        weights = (scores + layer.lag_bias.view(heads, 9)[:, -len(window) :]).softmax(-1).mean(0)
        torch.testing.assert_close(got[t], layer.out(weights @ window[:, -1]))


@pytest.mark.parametrize("cell_type", [nn.GRUCell, nn.LSTMCell])
def test_whole_sequence_kernel_between_resets_equals_the_cell_stepped(cell_type, device):
    torch.manual_seed(0)
    layer, x, reset = Recurrent(cell_type, 5, 7), torch.randn(3, 40, 5), torch.rand(3, 40) < 0.1
    layer, x, reset = layer.double().to(device), x.double().to(device), reset.to(device)
    state = tuple(torch.randn(3, 7).to(x) for _ in layer.state_shapes)

    def run(method):
        hidden, last = method(x, reset, state)
        return hidden, last, torch.autograd.grad(hidden.square().sum(), list(layer.parameters()))

    torch.testing.assert_close(run(layer.chunk_by_chunk), run(layer.step_by_step), atol=1e-10, rtol=1e-10)


def test_a_sequence_may_be_longer_than_cudnn_allows(device):
    torch.manual_seed(0)
    layer, x = Recurrent(nn.GRUCell, 2, 3).to(device), torch.randn(1, 70_000, 2).to(device)
    reset, state = torch.zeros(1, 70_000, dtype=torch.bool, device=device), (torch.zeros(1, 3, device=device),)
    with torch.no_grad(), matmul_precision(tf32=False):
        whole, _ = layer(x, reset, state)
        stepped, _ = layer.step_by_step(x[:, 65_530:65_540], reset[:, :10], (whole[:, 65_529],))
    torch.testing.assert_close(whole[:, 65_530:65_540], stepped, atol=1e-5, rtol=1e-4)


def test_gain_scales_what_a_head_sends_to_the_trunk_and_not_its_own_gradient():
    torch.manual_seed(0)
    heads, h, gain = GatedHeads(6, 5, 3, 2), torch.randn(2, 4, 6, requires_grad=True), torch.tensor([1, 1.5, 2])
    nn.init.normal_(heads.skip.weight)

    def gradients(logits):
        return torch.autograd.grad(logits.sum(), [h, *heads.parameters()])

    scaled = gradients(heads(h, ForwardOptions(trunk_gain=gain)))
    torch.testing.assert_close(scaled[0], gradients(heads(h) * gain[:, None])[0])
    torch.testing.assert_close(scaled[1:], gradients(heads(h))[1:])
