"""The networks that `--model` names. Each is a trunk under the same heads."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from leadline.data.market import MarketKind
from leadline.features.extra import Extra, with_extra
from leadline.features.labels import Horizon
from leadline.features.sets import LATEST_VERSION, FeatureSet, book_and_levels, standard_set
from leadline.forecast.baselines import Scaler
from leadline.forecast.config import ModelConfig, TrainConfig
from leadline.forecast.models.base import Gru, Trunk
from leadline.forecast.models.deeplob import DeepLob
from leadline.forecast.models.own import OwnTrunk
from leadline.forecast.models.ssm_cfc import SsmCfc
from leadline.forecast.models.tft import TemporalFusion
from leadline.forecast.models.tlob import Tlob
from leadline.forecast.outputs import OUTPUT_SIGNS
from leadline.forecast.predictor import State
from leadline.nn.fused import MAX_OUTPUTS, MAX_WIDTH
from leadline.nn.layers import DEFAULT_OPTIONS, ForwardOptions, GatedHeads
from leadline.runtime.messages import LeadlineError
from leadline.training.optimizer import ParamGroup

TRUNKS: dict[str, type[Trunk]] = {
    "ssm-cfc": SsmCfc,
    "ssm": SsmCfc,
    "cfc": SsmCfc,
    "gru": Gru,
    "tft": TemporalFusion,
    "deeplob": DeepLob,
    "tlob": Tlob,
}
_AUXILIARY_UP_TO = 10  # events. At longer horizons, the auxiliary heads cost a sixth of a step and gain nothing.


def input_set(kind: MarketKind, *configs: ModelConfig, extra: Extra = ()) -> FeatureSet:
    """Returns the feature set that holds all that these models read."""
    readers = [config.name for config in configs if config.name in TRUNKS and TRUNKS[config.name].reads_levels]
    if readers and kind != "book":
        raise LeadlineError(f"The model {readers[0]} reads the levels of a book, and bars have none. Choose another.")
    version = configs[0].feature_version if configs else LATEST_VERSION
    return with_extra(book_and_levels(version) if readers else standard_set(kind, version), extra)


class Network(nn.Module):
    """A scaler, a trunk and the heads. `(inputs, reset, state)` gives its outputs and the next state.

    For each horizon they are two residual logits, and with a size head the move's size. Training calls the module, on
    the market and on its mirror image in turn. Everything else calls `forecast`.
    """

    input_signs: Tensor  # what the mirror image multiplies each input by
    output_signs: Tensor

    def __init__(self, config: ModelConfig, kind: MarketKind, spans: Mapping[Horizon, int], extra: Extra = ()) -> None:
        super().__init__()
        self.config = config
        trunk, inputs = TRUNKS.get(config.name, OwnTrunk), input_set(kind, config, extra=extra)
        standard = len(standard_set(kind, config.feature_version))
        self.scaler = Scaler(slice(standard if trunk.reads_levels else 0, len(inputs)))
        # A trunk that reads levels has no place for extra features, so those go straight to the heads.
        self._bypass = len(inputs) - len(input_set(kind, config)) if trunk.reads_levels else 0
        self.trunk = trunk(config, len(self.scaler.centre) - self._bypass, max(spans.values()))
        self.outputs = 2 + config.size_head
        self.heads = GatedHeads(self.trunk.width + self._bypass, config.head, len(spans), self.outputs)
        # By default they go by the horizons in events alone, so that a run and its refresh have the same layers.
        is_short = any(isinstance(horizon, int) and horizon <= _AUXILIARY_UP_TO for horizon in spans)
        wants_auxiliary = is_short if config.auxiliary is None else config.auxiliary
        has_auxiliary = wants_auxiliary and kind == "book" and min(spans.values()) > 2
        self.auxiliary = GatedHeads(self.heads.w1.in_features, config.head, 2, self.outputs) if has_auxiliary else None
        self.register_buffer("input_signs", torch.tensor(inputs.signs), persistent=False)
        self.register_buffer("output_signs", torch.tensor(OUTPUT_SIGNS[: self.outputs]), persistent=False)

    @property
    def supports_fused(self) -> bool:
        """Whether the kernels of `nn.fused` can run this network's trunk."""
        return isinstance(self.trunk, SsmCfc) and self.trunk.supports_fused

    def initial_forecast_state(self, batch_size: int) -> State:
        images = (2,) * self.config.mirror
        return tuple(self.scaler.centre.new_zeros(batch_size, *images, *shape) for shape in self.trunk.state_shapes)

    def forecast(
        self, inputs: Tensor, reset: Tensor, state: State, options: ForwardOptions = DEFAULT_OPTIONS
    ) -> tuple[Tensor, State]:
        """Returns the mean of the outputs for the market and, mirrored back, of those for its mirror image."""
        if not self.config.mirror:
            return self.forward(inputs, reset, state, options)
        inputs = inputs[..., : self.scaler.columns.stop]  # a blend's may go on with levels
        both = torch.stack([inputs, inputs * self.input_signs], 1).flatten(0, 1)
        resets, state = torch.stack([reset, reset], 1).flatten(0, 1), tuple(part.flatten(0, 1) for part in state)
        outputs, state = self.forward(both, resets, state, options)
        mean = torch.addcmul(outputs[::2], outputs[1::2], self.output_signs) / 2
        return mean, tuple(part.unflatten(0, (-1, 2)) for part in state)

    def initial_state(self, batch_size: int) -> State:
        return tuple(self.scaler.centre.new_zeros(batch_size, *shape) for shape in self.trunk.state_shapes)

    def forward(
        self, inputs: Tensor, reset: Tensor, state: State, options: ForwardOptions = DEFAULT_OPTIONS
    ) -> tuple[Tensor, State]:
        scaled = self.scaler(inputs)
        if options.fused_dtype:
            assert isinstance(self.trunk, SsmCfc)
            hidden, state = self.trunk.fused(scaled, reset.contiguous(), state, options.fused_dtype)
            hidden = hidden.unflatten(0, reset.shape)
        else:
            hidden, state = self.trunk(scaled[..., self._bypass :], reset, state)
        if self._bypass:
            hidden = torch.cat([scaled[..., : self._bypass], hidden], -1)
        outputs = _apply_heads(self.heads, hidden, options)
        if options.with_auxiliary and self.auxiliary:
            auxiliary = _apply_heads(self.auxiliary, hidden, ForwardOptions(fused_dtype=options.fused_dtype))
            outputs = torch.cat([outputs, auxiliary], -2)
        return outputs, state

    def parameter_groups(self, config: TrainConfig) -> list[ParamGroup]:
        taus = [self.trunk.cfc.log_tau] if self.trunk.cfc else []
        cell_and_heads = [*self.trunk.cell_parameters(), *self.heads.parameters()]
        cell_and_heads += self.auxiliary.parameters() if self.auxiliary else ()
        grouped = {id(parameter) for parameter in cell_and_heads + taus}
        others = [weight for weight in self.parameters() if id(weight) not in grouped and weight.requires_grad]
        return [
            ParamGroup(others, config.ssm_learning_rate, config.weight_decay),
            ParamGroup(cell_and_heads, config.learning_rate, config.weight_decay),
            ParamGroup(taus, config.learning_rate / 10),
        ]


def _apply_heads(heads: GatedHeads, hidden: Tensor, options: ForwardOptions) -> Tensor:
    if not options.fused_dtype:
        return heads.forward(hidden, options)
    if hidden.shape[-1] > MAX_WIDTH or heads.skip.out_features > MAX_OUTPUTS:
        return heads.forward(hidden.float(), options)
    from leadline.nn.fused.heads import head_logits

    outputs: Tensor = head_logits(heads, hidden.flatten(0, 1), options).unflatten(0, hidden.shape[:2])
    return outputs
