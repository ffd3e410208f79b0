"""Every model's step, with every controller, is one CUDA graph."""

import pytest
import torch
from forecasting import ALL_CONTROLLERS, assert_replay_equals_eager, make_step
from sample_data import TINY
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from leadline.features.sets import book_and_levels
from leadline.forecast.config import ForecastConfig
from leadline.forecast.dataset import prepare
from leadline.forecast.models import TRUNKS, tlob
from leadline.nn import layers
from leadline.nn.cfc.reference import cfc_scan
from leadline.nn.scan.reference import gated_scan
from leadline.training.capture import capture


@pytest.fixture(scope="module")
def data(market):
    return prepare(market, ForecastConfig(train={"horizons": (5, 30, 100)}), book_and_levels())


def settings_of(name):
    routing = {"controllers.route_at": 4} if "cfc" in name else {"controllers.routing": False}
    return TINY | ALL_CONTROLLERS | routing | {"model.name": name}


class NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        tensors = [leaf for leaf in tree_leaves([arguments, options, result]) if isinstance(leaf, torch.Tensor)]
        assert all(leaf.is_meta for leaf in tensors), operation
        return result


@pytest.mark.parametrize("name", TRUNKS)
def test_step_never_reads_a_value_on_the_host_or_sends_one_from_it(data, name, monkeypatch):
    """Tensors on the meta device have no values, so whatever would break a capture fails here, with no GPU."""
    monkeypatch.setattr(layers, "cfc_scan", cfc_scan)
    for module in layers, tlob:
        monkeypatch.setattr(module, "gated_scan", gated_scan)
    step = make_step(data, "meta", window=3, settings=settings_of(name))[0]
    with NoHostTensors():
        step()
    with pytest.raises(RuntimeError, match="meta"):
        bool(step.telemetry["train_loss"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", TRUNKS)
def test_graph_replay_equals_the_eager_step(data, name):
    assert_replay_equals_eager(data, 37, 65, tf32=True, settings=settings_of(name))


@pytest.mark.gpu
def test_graph_replay_equals_the_eager_step_with_the_fused_kernels(data):
    settings = ALL_CONTROLLERS | {"controllers.route_at": 4}
    assert make_step(data, "cuda", 128, 256, settings=settings)[0].fused_dtype == torch.bfloat16
    assert_replay_equals_eager(data, 128, 256, tf32=True, settings=settings)


def test_step_that_is_not_finite_leaves_the_telemetry_and_the_buckets_alone(data, device):
    step, _ = make_step(data, device, settings=settings_of("ssm-cfc"))
    run, features = capture(step, step.state().values()), step.sampler.resident[0]
    for _ in range(6):  # before, at and after the routing
        run()
        before, kept = {name: tensor.clone() for name, tensor in step.state().items()}, features.clone()
        features[:, 3] = torch.nan
        run()
        features.copy_(kept)
        changed = {name for name, tensor in step.state().items() if not torch.equal(tensor, before[name])}
        assert changed <= {"optimizer.skipped", "optimizer.streak", "optimizer.longest_streak", "lanes.taken"}
    rows, (skipped, _) = step.telemetry_buffer.drain(wait=True)
    assert ([row["routed"] for row in rows], skipped) == ([0, 0, 0, 1, 1, 1], 6)
