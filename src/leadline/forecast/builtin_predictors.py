"""The predictors that `--model` names. Each adds the outputs of some networks to the logistic baseline's logits."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from leadline.data.market import MarketKind
from leadline.features.labels import Horizon
from leadline.forecast.baselines import Baselines
from leadline.forecast.config import ForecastConfig, ModelConfig
from leadline.forecast.dataset import Dataset
from leadline.forecast.live.chains import network_stage
from leadline.forecast.models import TRUNKS, Network, input_set
from leadline.forecast.predictor import FitResult, Predictor, PythonStage, State
from leadline.forecast.provenance import TELEMETRY_PREFIX, WarmStart
from leadline.forecast.training.batches import TrainingPlan, make_plan
from leadline.forecast.training.trainer import ForecastTrainer, TrainStep
from leadline.native import _core
from leadline.nn.layers import ForwardOptions
from leadline.runs import versions
from leadline.runs.folder import RunFolder
from leadline.runs.tensors import load_tensors
from leadline.runtime.device import matmul_precision
from leadline.runtime.files import parsing
from leadline.runtime.messages import note

StartPoint = RunFolder | WarmStart | None  # a run to resume, an earlier model, or None for random weights


class NetworkSum(nn.Module):
    """A weighted sum of trained networks. Every built-in run loads as one, and `logistic` has no networks."""

    is_residual = True
    shares: Tensor  # [networks, horizons, 2]: each network's weight, which is 1 except in a blend

    def __init__(self, configs: Sequence[ModelConfig], kind: MarketKind, spans: Mapping[Horizon, int]) -> None:
        super().__init__()
        networks = [Network(config, kind, spans) for config in configs if config.name in TRUNKS]
        self.set_networks(networks, torch.ones(len(networks), len(spans), 2), kind)

    def set_networks(self, networks: Sequence[Network], shares: Tensor, kind: MarketKind) -> None:
        self.networks = list(networks)
        self._registered = nn.ModuleList(networks)  # so that they move with this module
        self.register_buffer("shares", shares)
        self.feature_set = input_set(kind, *(network.config for network in networks))
        self.floats_per_event = max((network.trunk.floats_per_event for network in networks), default=0)

    def fit(self, data: Dataset, baselines: Baselines, folder: RunFolder | None) -> FitResult:
        return FitResult("logistic", self.parameter_count())

    def initial_state(self, batch_size: int) -> State:
        return tuple(part for network in self.networks for part in network.initial_state(batch_size))

    def predict(self, features: Tensor, resets: Tensor, state: State, *, bulk: bool = False) -> tuple[Tensor, State]:
        fused = bulk and all(network.supports_fused for network in self.networks)
        options = ForwardOptions(fused_dtype=torch.float32 if fused else None)
        total = features.new_zeros(()).expand(*resets.shape, *self.shares.shape[1:])
        next_state: State = ()
        for network, share in zip(self.networks, self.shares, strict=True):
            network_state = state[len(next_state) :][: len(network.trunk.state_shapes)]
            residual_logits, network_state = network(features, resets, network_state, options)
            total = torch.addcmul(total, share, residual_logits)
            next_state += network_state
        return total, next_state

    def stream(self, factors: Tensor) -> list[_core.Chain | PythonStage]:
        pairs = zip(self.networks, self.shares * factors, strict=True)
        return [network_stage(network, len(self.feature_set), weights) for network, weights in pairs if weights.any()]

    def save(self) -> dict[str, Tensor]:
        return {"shares": self.shares, **self._registered.state_dict(prefix="networks.")}

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())


class NetworkPredictor(NetworkSum):
    """One network, which `fit` trains from a checkpoint, from a warm start, or from random weights."""

    def __init__(self, config: ForecastConfig, data: Dataset, device: torch.device, start: StartPoint) -> None:
        checkpoint = load_tensors(start.checkpoint, versions.CHECKPOINT) if isinstance(start, RunFolder) else None
        if checkpoint:
            with parsing(checkpoint.path):
                plan = TrainingPlan(**checkpoint.metadata["plan"])
        else:
            plan = make_plan(data, config, device)  # first, since it refuses a network that would not fit in memory
        super().__init__([config.model], data.feature_set.kind, data.spans)
        self._config, self._plan = config, plan
        self._checkpoint, self._start = checkpoint, start
        if isinstance(start, WarmStart):  # its network keeps the scaling that it learned with
            self.networks[0].load_state_dict(_tensors(start, "networks.0."))
        else:
            self.networks[0].scaler.fit(data)

    def fit(self, data: Dataset, baselines: Baselines, folder: RunFolder | None) -> FitResult:
        plan, config = self._plan, self._config
        note(f"Training for up to {plan.steps:,} steps, on batches of {plan.lanes} windows of {plan.window} events.")
        trainer = ForecastTrainer(TrainStep(self.networks[0], baselines, data, plan, config), folder)
        with matmul_precision(tf32=config.train.precision != "float32"):
            if self._checkpoint:
                trainer.resume(self._checkpoint)
            elif isinstance(self._start, WarmStart):
                trainer.warm_start(_tensors(self._start, TELEMETRY_PREFIX))
            self._checkpoint = self._start = None  # the fitted model is kept and copied, and needs neither
            trainer.run()
        if trainer.state.steps < plan.steps:
            note(f"Stopped early at update {trainer.state.steps:,}; the best was {trainer.state.best_update:,}.")
        if not trainer.state.best_update:
            note("No update beat the starting weights on validation, so those are kept.")
        return FitResult(config.model.name, self.parameter_count(), trainer.describe(), trainer.best_telemetry)


def new_predictor(config: ForecastConfig, data: Dataset, device: torch.device, start: StartPoint) -> Predictor:
    """Returns the predictor that the settings name, not yet fitted. Raises if it cannot train on this data."""
    if config.model.name == "logistic":
        return NetworkSum([], data.feature_set.kind, data.spans)
    return NetworkPredictor(config, data, device, start)


def stored_predictor(config: ForecastConfig, manifest: versions.Document, spans: Mapping[Horizon, int]) -> Predictor:
    """Returns a predictor of a stored run's shape, whose `save` gives the tensors to load the weights into."""
    configs = [ModelConfig(**fields) for fields in manifest["blended"]] if "blended" in manifest else [config.model]
    return NetworkSum(configs, manifest["features"]["kind"], spans)


def _tensors(warm_start: WarmStart, prefix: str) -> dict[str, Tensor]:
    return {name: torch.tensor(array) for name, array in warm_start.under(prefix).items()}
