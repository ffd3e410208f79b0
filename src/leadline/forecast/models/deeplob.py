"""DeepLOB (Zhang, Zohren and Roberts, 2019), with every convolution and the pool looking only back in time."""

import torch
from torch import Tensor, nn

from leadline.data.market import LEVELS
from leadline.forecast.config import ModelConfig
from leadline.forecast.models.base import Trunk, level_sides
from leadline.forecast.predictor import State
from leadline.nn.layers import Recurrent, lagged_inputs, segment_ages

_TAPS = 4
_JOINED = 2, 2, LEVELS  # columns that each block joins: price with size, then ask with bid, then all levels
_INCEPTION_TAPS, _POOL_TAPS = (3, 5), 3


def _filters(inputs: int, outputs: int) -> nn.Sequential:
    linear = nn.Linear(inputs, outputs)
    # With the default initialisation, the activations fade away over eleven layers.
    nn.init.kaiming_normal_(linear.weight, 0.01)
    nn.init.zeros_(linear.bias)
    return nn.Sequential(linear, nn.LeakyReLU(0.01))


def _over_time(taps: int, filters: int) -> nn.Module:
    """Returns a convolution that starts near the identity. Seven random ones would smear the current event away."""
    layer = _filters(taps * filters, filters)
    weight = next(layer.parameters()).data.mul_(0.1)
    weight[:, :filters] += torch.eye(filters)
    return layer


class DeepLob(Trunk):
    reads_levels = True

    def __init__(self, config: ModelConfig, inputs: int, longest_span: int) -> None:
        super().__init__(config, inputs, longest_span)
        filters, wide = config.width, 2 * config.width
        self.across = nn.ModuleList(_filters(n * (filters if i else 1), filters) for i, n in enumerate(_JOINED))
        self.along = nn.ModuleList(_over_time(_TAPS, filters) for _ in range(2 * len(_JOINED)))
        self.narrow = nn.ModuleList(_filters(filters, wide) for _ in _INCEPTION_TAPS)
        self.inception = nn.ModuleList(_over_time(taps, wide) for taps in _INCEPTION_TAPS)
        self.after_pool = _filters(filters, wide)
        self.recurrent = Recurrent(nn.LSTMCell, 3 * wide, config.cell)
        self.width, self.floats_per_event = config.cell, 600 * filters + 20 * config.cell
        self.state_shapes = [
            (1,),
            *((_TAPS - 1, columns, filters) for columns in (2 * LEVELS, LEVELS, 1) for _ in range(2)),
            *((taps - 1, wide) for taps in _INCEPTION_TAPS),
            (_POOL_TAPS - 1, filters),
            *self.recurrent.state_shapes,
        ]

    def forward(self, x: Tensor, reset: Tensor, state: State) -> tuple[Tensor, State]:
        age, count = segment_ages(reset, state[0], max(_INCEPTION_TAPS))
        next_state = [count]

        def taps(x: Tensor) -> list[Tensor]:
            lags, history = lagged_inputs(x, age, state[len(next_state)])
            next_state.append(history)
            return lags

        x = level_sides(x).flatten(2)[..., None]  # [batch, steps, columns, filters]
        for block, joined in enumerate(_JOINED):
            x = self.across[block](x.unflatten(2, (-1, joined)).flatten(3))
            for convolution in self.along[2 * block : 2 * block + 2]:
                x = convolution(torch.cat(taps(x), -1))
        x = x[:, :, 0]
        pairs = zip(self.narrow, self.inception, strict=True)
        branches = [convolution(torch.cat(taps(narrow(x)), -1)) for narrow, convolution in pairs]
        branches.append(self.after_pool(torch.stack(taps(x)).amax(0)))
        hidden, cell = self.recurrent(torch.cat(branches, -1), reset, state[-2:])
        return hidden, (*next_state, *cell)
