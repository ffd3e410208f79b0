"""The networks that `--model` names. Each is a trunk under the same heads."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from leadline.data.market import MarketKind
from leadline.features.extra import Extra, with_extra
from leadline.features.labels import Horizon
from leadline.features.sets import BOOK, BOOK_AND_LEVELS, FEATURE_SETS, FeatureSet
from leadline.forecast.baselines import Scaler
from leadline.forecast.config import ModelConfig, TrainConfig
from leadline.forecast.models.base import Gru, Trunk
from leadline.forecast.models.deeplob import DeepLob
from leadline.forecast.models.own import OwnTrunk
from leadline.forecast.models.ssm_cfc import SsmCfc
from leadline.forecast.models.tft import TemporalFusion
from leadline.forecast.models.tlob import Tlob
from leadline.forecast.predictor import State
from leadline.nn.fused import MAX_OUTPUTS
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


def input_set(kind: MarketKind, *configs: ModelConfig, extra: Extra = ()) -> FeatureSet:
    """Returns the feature set that holds all that these models read."""
    readers = [config.name for config in configs if config.name in TRUNKS and TRUNKS[config.name].reads_levels]
    if readers and kind != "book":
        raise LeadlineError(f"The model {readers[0]} reads the levels of a book, and bars have none. Choose another.")
    return with_extra(BOOK_AND_LEVELS if readers else FEATURE_SETS[kind], extra)


class Network(nn.Module):
    """A scaler, a trunk and the heads. `(inputs, reset, state)` gives residual logits and the next state."""

    def __init__(self, config: ModelConfig, kind: MarketKind, spans: Mapping[Horizon, int], extra: Extra = ()) -> None:
        super().__init__()
        self.config = config
        trunk, inputs = TRUNKS.get(config.name, OwnTrunk), len(input_set(kind, config, extra=extra))
        self.scaler = Scaler(slice(len(BOOK) if trunk.reads_levels else 0, inputs))
        # A trunk that reads levels has no place for extra features, so those go straight to the heads.
        self._bypass = inputs - len(BOOK_AND_LEVELS) if trunk.reads_levels else 0
        self.trunk = trunk(config, len(self.scaler.centre) - self._bypass, max(spans.values()))
        self.heads = GatedHeads(self.trunk.width + self._bypass, config.head, len(spans), outputs=2)

    @property
    def supports_fused(self) -> bool:
        """Whether the kernels of `nn.fused` can run this network."""
        outputs = self.heads.skip.out_features
        return isinstance(self.trunk, SsmCfc) and self.trunk.supports_fused and outputs <= MAX_OUTPUTS

    def initial_state(self, batch_size: int) -> State:
        return tuple(self.scaler.centre.new_zeros(batch_size, *shape) for shape in self.trunk.state_shapes)

    def forward(
        self, inputs: Tensor, reset: Tensor, state: State, options: ForwardOptions = DEFAULT_OPTIONS
    ) -> tuple[Tensor, State]:
        if options.fused_dtype:
            from leadline.nn.fused.heads import head_logits

            assert isinstance(self.trunk, SsmCfc)
            hidden, state = self.trunk.fused(self.scaler(inputs), reset.contiguous(), state, options.fused_dtype)
            return head_logits(self.heads, hidden, options).unflatten(0, reset.shape), state
        scaled = self.scaler(inputs)
        hidden, state = self.trunk(scaled[..., self._bypass :], reset, state)
        if self._bypass:
            hidden = torch.cat([scaled[..., : self._bypass], hidden], -1)
        return self.heads(hidden, options), state

    def parameter_groups(self, config: TrainConfig) -> list[ParamGroup]:
        taus = [self.trunk.cfc.log_tau] if self.trunk.cfc else []
        cell_and_heads = [*self.trunk.cell_parameters(), *self.heads.parameters()]
        grouped = {id(parameter) for parameter in cell_and_heads + taus}
        others = [weight for weight in self.parameters() if id(weight) not in grouped and weight.requires_grad]
        return [
            ParamGroup(others, config.ssm_learning_rate, config.weight_decay),
            ParamGroup(cell_and_heads, config.learning_rate, config.weight_decay),
            ParamGroup(taus, config.learning_rate / 10),
        ]
