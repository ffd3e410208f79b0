"""Copying a model's weights into the native stages of `native/stages.hpp`."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from leadline.forecast.baselines import CLIP, Scaler
from leadline.forecast.model import ForecastModel
from leadline.forecast.models import Network
from leadline.forecast.models.gru import Gru
from leadline.forecast.models.ssm_cfc import SsmCfc
from leadline.native import _core
from leadline.nn.heads import GatedHeads
from leadline.nn.layers import StateSpace


def is_native(network: Network) -> bool:
    return isinstance(network.trunk, SsmCfc | Gru)


def native_chains(model: ForecastModel) -> list[_core.Chain]:
    """The linear path, and each network that counts and has native stages. The model must be on the CPU."""
    linear, width = model.linear, len(model.features)
    path = [_scale(linear.scaler, width), _core.linear_stage(_dense(linear.weight.flatten(0, 1), linear.bias))]
    chains = [_core.Chain(path, _flat(torch.ones_like(model.factors)))]
    for network, strength in zip(model.networks, model.strengths, strict=True):
        if is_native(network) and strength.any():
            stages = [_scale(network.scaler, width), *_trunk(network), _heads(network.heads)]
            chains.append(_core.Chain(stages, _flat(strength)))
    return chains


def _flat(tensor: Tensor) -> NDArray[Any]:
    return tensor.detach().flatten().contiguous().numpy()


def _dense(weight: Tensor, bias: Tensor | None = None) -> _core.Dense:
    return _core.Dense(
        _flat(weight).reshape(weight.shape), _flat(weight.new_zeros(len(weight)) if bias is None else bias)
    )


def _linear(layer: nn.Linear) -> _core.Dense:
    return _dense(layer.weight, layer.bias)


def _scale(scaler: Scaler, width: int) -> _core.Stage:
    return _core.scale_stage(width, scaler.columns.start, _flat(scaler.centre), _flat(scaler.inverse_scale), CLIP)


def _trunk(network: Network) -> list[_core.Stage]:
    trunk = network.trunk
    if isinstance(trunk, Gru):
        cell = trunk.recurrent.cell
        return [_core.gru_stage(_dense(cell.weight_ih, cell.bias_ih), _dense(cell.weight_hh, cell.bias_hh))]
    assert isinstance(trunk, SsmCfc)
    stages = [_core.gate_stage(_linear(trunk.gate.score))]
    if trunk.has_ssm:
        for layer, norm in (trunk.first, trunk.first_norm), (trunk.second, trunk.second_norm):
            stages += [_state_space(layer), _core.norm_stage(_flat(norm.weight), _flat(norm.bias), norm.eps)]
        stages.append(_core.pool_stage(_flat(trunk.pool.query), trunk.pool.decay_logit.item()))
    if cfc := trunk.cfc:
        stages.append(_core.cfc_stage(_linear(cfc.w), _dense(cfc.r), _flat(cfc.rate())))
    return stages


def _state_space(layer: StateSpace) -> _core.Stage:
    return _core.state_space_stage(_linear(layer.w_in), _dense(*layer.gates()), _linear(layer.w_c))


def _heads(heads: GatedHeads) -> _core.Stage:
    weights = heads.folded().transpose(0, 1).flatten(1, 2)  # [heads, gates and then main values, width]
    biases = torch.cat([own.view(len(weights), -1) for own in (heads.gate_bias, heads.main_bias)], 1)
    readouts = [_dense(weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    return _core.heads_stage(_linear(heads.w1), readouts, _linear(heads.skip))
