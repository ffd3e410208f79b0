"""Copying a model's weights into the native stages of `native/nn/stages.hpp`, which a stream runs as chains."""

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


def network_stage(network: Network, inputs: int, weights: Tensor) -> _core.Chain | PythonStage:
    """Returns the network, in native code if its trunk has any. Its residual logits are multiplied by `weights`."""
    if not isinstance(network.trunk, SsmCfc | Gru):
        return PythonStage(network, network.initial_state(1), weights)
    return _core.Chain([_scale(network.scaler, inputs), *_trunk(network.trunk), _heads(network.heads)], _flat(weights))


def _flat(tensor: Tensor) -> NDArray[Any]:
    return tensor.detach().flatten().contiguous().numpy()


def _dense(weight: Tensor, bias: Tensor | None = None) -> _core.Dense:
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    return _core.Dense(_flat(weight).reshape(weight.shape), _flat(bias))


def _linear(layer: nn.Linear) -> _core.Dense:
    return _dense(layer.weight, layer.bias)


def _scale(scaler: Scaler, width: int) -> _core.Stage:
    return _core.scale_stage(width, scaler.columns.start, _flat(scaler.centre), _flat(scaler.inverse_scale), CLIP)


def _trunk(trunk: SsmCfc | Gru) -> list[_core.Stage]:
    if isinstance(trunk, Gru):
        cell = trunk.recurrent.cell
        return [_core.gru_stage(_dense(cell.weight_ih, cell.bias_ih), _dense(cell.weight_hh, cell.bias_hh))]
    stages = [_core.gate_stage(_linear(trunk.gate.score))]
    if trunk.has_ssm:
        for layer, norm in (trunk.first, trunk.first_norm), (trunk.second, trunk.second_norm):
            stages.append(_core.state_space_stage(_linear(layer.w_in), _dense(*layer.gates()), _linear(layer.w_c)))
            stages.append(_core.norm_stage(_flat(norm.weight), _flat(norm.bias), norm.eps))
        stages.append(_core.pool_stage(_flat(trunk.pool.query), trunk.pool.decay_logit.item()))
    if cfc := trunk.cfc:
        stages.append(_core.cfc_stage(_linear(cfc.w), _dense(cfc.r), _flat(cfc.rate())))
    return stages


def _heads(heads: GatedHeads) -> _core.Stage:
    weights = heads.folded_weights().transpose(0, 1).flatten(1, 2)  # [heads, gates and then main values, width]
    biases = torch.cat([bias.view(len(weights), -1) for bias in (heads.gate_bias, heads.main_bias)], 1)
    readouts = [_dense(weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    return _core.heads_stage(_linear(heads.w1), readouts, _linear(heads.skip))
