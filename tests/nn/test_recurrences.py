"""Every fast path of both recurrences against its reference, run in float64."""

import pytest
import torch

from leadline.nn import cfc, scan
from leadline.nn.cfc import reference as cfc_reference
from leadline.nn.scan import reference as scan_reference
from leadline.runtime.device import matmul_precision

OPERATIONS = {"scan": (scan.gated_scan, scan_reference.gated_scan), "cfc": (cfc.cfc_scan, cfc_reference.cfc_scan)}
SMALL = [(1, 1, 1), (3, 7, 5), (2, 37, 33), (17, 3, 16), (2, 4, 128), (2, 3, 131)]
LARGE = [(33, 257, 128), (5, 1000, 17), (19, 65, 300), (1, 5001, 1), (130, 31, 100)]


@pytest.fixture(params=["native", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def path(request, monkeypatch):
    if request.param == "interpreter":
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("the kernels run on the GPU here")
        from leadline.nn.cfc import kernels as cfc_kernels
        from leadline.nn.scan import kernels as scan_kernels

        monkeypatch.setattr(scan, "_backend", lambda like: scan_kernels)
        monkeypatch.setattr(cfc, "_backend", lambda like: cfc_kernels)
    return request.param


def make_inputs(name, lanes, steps, width, path):
    torch.manual_seed(lanes * steps + width)
    sequence, initial = torch.randn(lanes, steps, width), torch.randn(lanes, width)
    reset = torch.rand(lanes, steps) < 0.05
    reset[1::2, 0] = True
    if name == "scan":
        inputs = [2 + 3 * torch.randn(lanes, steps, width), sequence, reset, initial]
    else:
        inputs = [sequence, 0.7 * torch.randn(width, width) / width**0.5, torch.rand(width) ** 3, reset, initial]
    return [tensor.to("cuda" if path == "cuda" else "cpu") for tensor in inputs]


def outputs_and_gradients(function, inputs, dtype=torch.float32):
    inputs = [x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x for x in inputs]
    states = function(*inputs)
    # Each lane gets the same weights, so a lane's gradients can be compared across batches.
    weights = torch.randn(states.shape[1:], generator=torch.Generator().manual_seed(1)).to(states)
    return [states, *torch.autograd.grad((states * weights).sum(), [x for x in inputs if x.requires_grad])]


def assert_matches_reference(name, inputs, tolerance):
    fast, plain = OPERATIONS[name]
    expected = outputs_and_gradients(plain, inputs, torch.float64)
    for got, want in zip(outputs_and_gradients(fast, inputs), expected, strict=True):
        assert (got - want).abs().max() <= tolerance * want.abs().max()


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("size", SMALL + LARGE, ids=str)
def test_outputs_and_gradients_match_the_reference(name, size, path):
    if path == "interpreter" and size in LARGE:
        pytest.skip("too slow to interpret")
    assert_matches_reference(name, make_inputs(name, *size, path), 1e-5)


@pytest.mark.parametrize("size", SMALL + LARGE, ids=str)
def test_cfc_on_tensor_cores_matches_the_reference(size, path):
    if path == "native" or (path == "interpreter" and size in LARGE):
        pytest.skip("not on this path")
    with matmul_precision(tf32=True):
        assert_matches_reference("cfc", make_inputs("cfc", *size, path), 3e-3 if path == "cuda" else 1e-5)


def test_scan_takes_strided_and_expanded_inputs(path):
    z, v, reset, initial = make_inputs("scan", 3, 9, 12, path)
    assert_matches_reference("scan", [z[0, 0, :1].expand(3, 9, 6), v[..., 6:], reset, initial[:, ::2]], 1e-5)


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("name", OPERATIONS)
def test_lane_in_a_batch_equals_that_lane_alone_to_the_bit(name, path, tf32):
    if tf32 and path != "cuda":
        pytest.skip("TF32 is the GPU's")
    inputs = make_inputs(name, *((3, 6, 20) if path == "interpreter" else (37, 150, 128)), path)
    shared = (1, 2) if name == "cfc" else ()
    with matmul_precision(tf32=tf32):
        batch = outputs_and_gradients(OPERATIONS[name][0], inputs)
        alone = outputs_and_gradients(OPERATIONS[name][0], [x if i in shared else x[2:3] for i, x in enumerate(inputs)])
    for i in (0, 1, -1):  # the states, and the gradients of the first input and of the initial state
        assert torch.equal(batch[i][2:3], alone[i])


def test_slow_decay_still_takes_in_its_input(path):
    z, v, reset, initial = make_inputs("scan", 1, 1, 1, path)
    state = scan.gated_scan(z * 0 + 20, v * 0 + 1, reset & False, initial * 0)
    assert state.item() == pytest.approx(2.0611536e-9, rel=1e-5)


@pytest.mark.parametrize("name", OPERATIONS)
def test_nan_reaches_the_output_and_stays_in_its_lane(name, path):
    inputs = make_inputs(name, 3, 4, 8, path)
    inputs[0][0, 1, 2] = torch.nan
    states = OPERATIONS[name][0](*inputs)
    assert states[0, 1, 2].isnan()
    assert states[1:].isfinite().all()


@pytest.mark.parametrize("name", OPERATIONS)
def test_wrong_shape_or_type_is_refused(name):
    inputs = make_inputs(name, 2, 3, 4, "native")
    with pytest.raises(ValueError, match="initial must be"):
        OPERATIONS[name][0](*inputs[:-1], inputs[-1][:1])
    with pytest.raises(ValueError, match=r"must be torch\.float32"):
        OPERATIONS[name][0](inputs[0].double(), *inputs[1:])
