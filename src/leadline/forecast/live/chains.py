"""Copying a model's weights into the native stages of `native/nn/stages.hpp`, which a stream runs as chains."""

from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from leadline.forecast.baselines import CLIP, Scaler
from leadline.forecast.models import Network
from leadline.forecast.models.base import Gru
from leadline.forecast.models.ssm_cfc import SsmCfc
from leadline.forecast.predictor import ForecastModel, PythonStage
from leadline.native import _core
from leadline.nn.layers import GatedHeads


def baseline_chain(model: ForecastModel) -> _core.Chain:
    """Returns the logistic baseline, with no weight unless the predictor adds to it. The model must be on the CPU."""
    logistic, predictor = model.baselines, model.predictor
    linear = _core.linear_stage(_dense(logistic.weight.flatten(0, 1), logistic.bias))
    weights = torch.full_like(model.factors, predictor.is_residual)
    return _core.Chain([_scale(logistic.scaler, len(predictor.feature_set)), linear], _flat(weights))


def network_stages(network: Network, inputs: int, weights: Tensor) -> list[_core.Chain | PythonStage]:
    """Returns the network, in native code if its trunk has any. Its outputs are multiplied by `weights`."""
    if not isinstance(trunk := network.trunk, SsmCfc | Gru):
        return [PythonStage(network.forecast, network.initial_forecast_state(1), weights)]
    images: list[tuple[Tensor | float, Tensor]] = [(1.0, weights)]
    if network.config.mirror:  # a signed feature is not centred, so its sign can change with its scale
        images = [(1.0, weights / 2), (network.input_signs, weights * network.output_signs / 2)]
    return [
        _core.Chain([_scale(network.scaler, inputs, signs), *_trunk(trunk), _heads(network.heads)], _flat(shares))
        for signs, shares in images
    ]


def _flat(tensor: Tensor) -> NDArray[Any]:
    return tensor.detach().flatten().contiguous().numpy()


def _dense(weight: Tensor, bias: Tensor | None = None) -> _core.Dense:
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    return _core.Dense(_flat(weight).reshape(weight.shape), _flat(bias))


def _linear(layer: nn.Linear) -> _core.Dense:
    return _dense(layer.weight, layer.bias)


def _scale(scaler: Scaler, width: int, signs: Tensor | float = 1.0) -> _core.Stage:
    centre, inverse_scale = _flat(scaler.centre), _flat(scaler.inverse_scale * signs)
    return _core.scale_stage(width, scaler.columns.start, centre, inverse_scale, CLIP)


def _trunk(trunk: SsmCfc | Gru) -> list[_core.Stage]:
    stages = [_core.embedding_stage(_linear(trunk.embedding))] if trunk.embedding else []
    if isinstance(trunk, Gru):
        cell = trunk.recurrent.cell
        stages.append(_core.gru_stage(_dense(cell.weight_ih, cell.bias_ih), _dense(cell.weight_hh, cell.bias_hh)))
    else:
        stages = [_core.gate_stage(_linear(trunk.gate.score)), *stages, *_state_space_and_cfc(trunk)]
    return [*stages[:-1], _core.skip_stage(stages[-1])] if trunk.has_skip else stages


def _state_space_and_cfc(trunk: SsmCfc) -> Iterator[_core.Stage]:
    if trunk.has_ssm:
        for layer, norm in (trunk.first, trunk.first_norm), (trunk.second, trunk.second_norm):
            yield _core.state_space_stage(_linear(layer.w_in), _dense(*layer.gates()), _linear(layer.w_c))
            yield _core.norm_stage(_flat(norm.weight), _flat(norm.bias), norm.eps)
    if trunk.pool:
        yield _core.pool_stage(_flat(trunk.pool.query), trunk.pool.decay_logit.item())
    if cfc := trunk.cfc:
        yield _core.cfc_stage(_linear(cfc.w), _dense(cfc.r), _flat(cfc.rate()))


def _heads(heads: GatedHeads) -> _core.Stage:
    weights = heads.folded_weights().transpose(0, 1).flatten(1, 2)  # [heads, gates and then main values, width]
    biases = torch.cat([bias.view(len(weights), -1) for bias in (heads.gate_bias, heads.main_bias)], 1)
    readouts = [_dense(weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    return _core.heads_stage(_linear(heads.w1), readouts, _linear(heads.skip))
