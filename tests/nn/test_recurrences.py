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
def backend(request, monkeypatch):
    if request.param == "interpreter":
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("the kernels run on the GPU here")
        for operation in scan, cfc:
            monkeypatch.setattr(operation, "uses_triton", lambda tensor: True)
    return request.param


def make_inputs(name, batch, seq_len, width, backend):
    torch.manual_seed(batch * seq_len + width)
    sequence, initial = torch.randn(batch, seq_len, width), torch.randn(batch, width)
    reset = torch.rand(batch, seq_len) < 0.05
    reset[1::2, 0] = True
    if name == "scan":
        inputs = [2 + 3 * torch.randn(batch, seq_len, width), sequence, reset, initial]
    else:
        inputs = [sequence, 0.7 * torch.randn(width, width) / width**0.5, torch.rand(width) ** 3, reset, initial]
    return [tensor.to("cuda" if backend == "cuda" else "cpu") for tensor in inputs]


def outputs_and_gradients(function, inputs, dtype=torch.float32):
    inputs = [x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x for x in inputs]
    states = function(*inputs)
    # Each sequence gets the same weights, so its gradients can be compared across batches.
    weights = torch.randn(states.shape[1:], generator=torch.Generator().manual_seed(1)).to(states)
    return [states, *torch.autograd.grad((states * weights).sum(), [x for x in inputs if x.requires_grad])]


def assert_matches_reference(name, inputs, tolerance):
    fast, reference = OPERATIONS[name]
    expected = outputs_and_gradients(reference, inputs, torch.float64)
    for got, want in zip(outputs_and_gradients(fast, inputs), expected, strict=True):
        assert (got - want).abs().max() <= tolerance * want.abs().max()


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("size", SMALL + LARGE, ids=str)
def test_outputs_and_gradients_match_the_reference(name, size, backend):
    if backend == "interpreter" and size in LARGE:
        pytest.skip("too slow to interpret")
    assert_matches_reference(name, make_inputs(name, *size, backend), 1e-5)


@pytest.mark.parametrize("size", SMALL + LARGE, ids=str)
def test_cfc_on_tensor_cores_matches_the_reference(size, backend):
    if backend == "native" or (backend == "interpreter" and size in LARGE):
        pytest.skip("not on this back end")
    with matmul_precision(tf32=True):
        assert_matches_reference("cfc", make_inputs("cfc", *size, backend), 3e-3 if backend == "cuda" else 1e-5)


def test_scan_takes_strided_and_expanded_inputs(backend):
    z, v, reset, initial = make_inputs("scan", 3, 9, 12, backend)
    assert_matches_reference("scan", [z[0, 0, :1].expand(3, 9, 6), v[..., 6:], reset, initial[:, ::2]], 1e-5)


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("name", OPERATIONS)
def test_sequence_in_a_batch_equals_that_sequence_alone_to_the_bit(name, backend, tf32):
    if tf32 and backend != "cuda":
        pytest.skip("TF32 is the GPU's")
    inputs = make_inputs(name, *((3, 6, 20) if backend == "interpreter" else (37, 150, 128)), backend)
    shared = (1, 2) if name == "cfc" else ()
    with matmul_precision(tf32=tf32):
        together = outputs_and_gradients(OPERATIONS[name][0], inputs)
        alone = outputs_and_gradients(OPERATIONS[name][0], [x if i in shared else x[2:3] for i, x in enumerate(inputs)])
    for i in (0, 1, -1):  # the states, and the gradients of the first input and of the initial state
        assert torch.equal(together[i][2:3], alone[i])


def test_slow_decay_still_takes_in_its_input(backend):
    z, v, reset, initial = make_inputs("scan", 1, 1, 1, backend)
    state = scan.gated_scan(z * 0 + 20, v * 0 + 1, reset & False, initial * 0)
    assert state.item() == pytest.approx(2.0611536e-9, rel=1e-5)


@pytest.mark.parametrize("name", OPERATIONS)
def test_nan_reaches_the_output_and_stays_in_its_sequence(name, backend):
    inputs = make_inputs(name, 3, 4, 8, backend)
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
