"""The predictors that `--model` names: networks, whose outputs add to the logistic baseline's logits, and LightGBM."""

import json
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from leadline.data.market import Float32Array, MarketKind
from leadline.features.extra import Extra, extra_of, stored_extra
from leadline.features.labels import Horizon
from leadline.features.sets import FeatureSet
from leadline.forecast.baselines import Baselines
from leadline.forecast.config import ForecastConfig, ModelConfig
from leadline.forecast.dataset import Dataset
from leadline.forecast.estimators import Estimators
from leadline.forecast.models import Network, input_set
from leadline.forecast.models.own import OwnTrunk
from leadline.forecast.own_models import estimator_named
from leadline.forecast.predictor import FitResult, ForecastModel, Predictor, State, as_arrays
from leadline.forecast.provenance import TELEMETRY_PREFIX, WarmStart
from leadline.forecast.stages.chains import NATIVE_NETWORKS, Call, network_chains, trees_chain
from leadline.forecast.stages.python_stages import PythonStage
from leadline.forecast.training.batches import TrainingPlan, make_plan
from leadline.forecast.training.trainer import ForecastTrainer, TrainStep
from leadline.forecast.trees import Trees, fit_trees
from leadline.nn.layers import ForwardOptions
from leadline.runs import versions
from leadline.runs.folder import ESTIMATORS_FILE, TREES_FILE, RunFolder
from leadline.runs.tensors import load_tensors
from leadline.runtime.device import matmul_precision
from leadline.runtime.files import parsing
from leadline.runtime.messages import note

StartPoint = RunFolder | WarmStart | None  # a run to resume, an earlier model, or None for random weights


class NetworkSum(nn.Module, Predictor):
    """A weighted sum of trained networks. Any run of networks loads as one, and `logistic` has no networks."""

    is_residual = True
    shares: Tensor  # [networks, horizons, outputs]: each network's weight, which is 1 except in a blend

    def __init__(
        self, configs: Sequence[ModelConfig], kind: MarketKind, spans: Mapping[Horizon, int], extra: Extra = ()
    ) -> None:
        super().__init__()
        self._extra, self._standard = extra, [logistic_config(config.feature_version) for config in configs[:1]]
        networks = [Network(config, kind, spans, extra) for config in configs if config.name != "logistic"]
        self.set_networks(networks, torch.ones(len(networks), len(spans), 3), kind)

    def set_networks(self, networks: Sequence[Network], shares: Tensor, kind: MarketKind) -> None:
        self.networks = list(networks)
        self._registered = nn.ModuleList(networks)  # so that they move with this module
        self.outputs = max((network.outputs for network in networks), default=2)
        self.register_buffer("shares", shares[..., : self.outputs].contiguous())
        configs = *self._standard, *(network.config for network in networks)  # the first tells the features' version
        self.feature_set = input_set(kind, *configs, extra=self._extra)
        self.is_capturable = all(network.trunk.is_capturable for network in networks)
        floats = [network.trunk.floats_per_event * (1 + network.config.mirror) for network in networks]
        self.floats_per_event = max(floats, default=0)

    def fit(self, data: Dataset, baselines: Baselines, folder: RunFolder | None) -> FitResult:
        return FitResult("logistic", self.parameter_count())

    def initial_state(self, batch_size: int) -> State:
        return tuple(part for network in self.networks for part in network.initial_forecast_state(batch_size))

    def predict(self, features: Tensor, resets: Tensor, state: State, *, bulk: bool = False) -> tuple[Tensor, State]:
        fused = bulk and all(network.supports_fused for network in self.networks)
        options = ForwardOptions(fused_dtype=torch.float32 if fused else None)
        total = features.new_zeros(()).expand(*resets.shape, *self.shares.shape[1:])
        next_state: State = ()
        for network, share in zip(self.networks, self.shares, strict=True):
            network_state = state[len(next_state) :][: len(network.trunk.state_shapes)]
            outputs, network_state = network.forecast(features, resets, network_state, options)
            total = torch.addcmul(total, share, functional.pad(outputs, (0, self.outputs - network.outputs)))
            next_state += network_state
        return total, next_state

    def stream(self, factors: Float32Array) -> list[Call | PythonStage]:
        stages: list[Call | PythonStage] = []
        for network, shares in zip(self.networks, self.shares.cpu().numpy() * factors, strict=True):
            if shares.any() and network.config.name in NATIVE_NETWORKS:
                stages += network_chains(as_arrays(network.state_dict()), network.config, self.feature_set, shares)
            elif shares.any():
                state = network.initial_forecast_state(1)
                stages.append(PythonStage(network.forecast, state, shares[:, : network.outputs]))
        return stages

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
        super().__init__([config.model], data.feature_set.kind, data.spans, extra_of(data.feature_set))
        if isinstance(trunk := self.networks[0].trunk, OwnTrunk):
            trunk.check()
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
            note(f"Stopped early at step {trainer.state.steps:,}, and kept step {trainer.state.best_update:,}.")
        if not trainer.state.best_update:
            note("No update beat the starting weights on validation, so those are kept.")
        return FitResult(config.model.name, self.parameter_count(), trainer.describe(), trainer.best_telemetry)


class LightGbm(nn.Module, Predictor):
    is_residual = False
    trees: Trees

    def __init__(self, features: FeatureSet, config: ForecastConfig) -> None:
        super().__init__()
        self.feature_set, self._config = features, config

    def fit(self, data: Dataset, baselines: Baselines, folder: RunFolder | None) -> FitResult:
        note(f"Fitting up to {self._config.lightgbm.trees:,} trees for each horizon and output.")
        self.trees = fit_trees(data, self._config.lightgbm, self._config.train.seed).to(baselines.device)
        return FitResult("lightgbm", self.trees.heaps.leaves)

    def predict(self, features: Tensor, resets: Tensor, state: State, *, bulk: bool = False) -> tuple[Tensor, State]:
        return self.trees(features), state

    def stream(self, factors: Float32Array) -> list[Call | PythonStage]:
        return [trees_chain(self.trees.heaps, self.feature_set, factors)]

    def save(self) -> dict[str, Tensor]:
        return {}

    def files(self) -> dict[str, bytes]:
        return self.trees.files()


def new_predictor(config: ForecastConfig, data: Dataset, device: torch.device, start: StartPoint) -> Predictor:
    """Returns the predictor that the settings name, not yet fitted. Raises if it cannot train on this data."""
    name, features = config.model.name, data.feature_set
    if name == "logistic":
        return NetworkSum([config.model], features.kind, data.spans, extra_of(features))
    if name == "lightgbm":
        return LightGbm(features, config)
    if (estimator := estimator_named(name)) is not None:
        return Estimators(name, features, data.horizons, estimator, config.train.seed)
    return NetworkPredictor(config, data, device, start)


def logistic_config(feature_version: int) -> ModelConfig:
    return ModelConfig(name="logistic", size_head=False, feature_version=feature_version)


def stored_model(config: ForecastConfig, manifest: versions.Document, files: Mapping[str, bytes]) -> ForecastModel:
    """Returns a model of a stored run's shape, with what its files hold. Its tensors are still to be loaded."""
    spans, kind = dict(zip(manifest["horizons"], manifest["spans"], strict=True)), manifest["features"]["kind"]
    extra, trees = stored_extra(manifest), Trees(json.loads(files[TREES_FILE])) if TREES_FILE in files else None
    configs = [config.model]
    if "blended" in manifest:
        logistic = logistic_config(manifest["features"]["version"])
        configs = [logistic, *(ModelConfig(**fields) for fields in manifest["blended"])]
    predictor: Predictor
    if ESTIMATORS_FILE in files:
        predictor = Estimators(config.model.name, input_set(kind, config.model, extra=extra), tuple(spans), None, 0)
        predictor.restore(files)
    elif trees and config.model.name == "lightgbm":
        predictor = LightGbm(input_set(kind, config.model, extra=extra), config)
        predictor.trees = trees
    else:
        predictor = NetworkSum(configs, kind, spans, extra)
    model = ForecastModel(predictor, spans)
    model.trees = trees
    return model


def _tensors(warm_start: WarmStart, prefix: str) -> dict[str, Tensor]:
    return {name: torch.tensor(array) for name, array in warm_start.under(prefix).items()}
