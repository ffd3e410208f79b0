"""The `Predictor` protocol that every model implements, and the `ForecastModel` that joins one to its baselines."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from leadline.data.market import Float32Array
from leadline.features.extra import without_levels
from leadline.features.labels import Horizon
from leadline.features.sets import FeatureSet
from leadline.forecast.baselines import Baselines
from leadline.forecast.dataset import Dataset
from leadline.forecast.expected_move import forecasts
from leadline.forecast.outputs import SIZE_OUTPUT, ExpectedMoveFit
from leadline.forecast.stages import chains
from leadline.forecast.stages.chains import Call, LiveModel
from leadline.forecast.stages.python_stages import PythonStage, PythonStages
from leadline.forecast.trees import Trees
from leadline.runs.folder import RunFolder
from leadline.runs.schemas import FitDetails

State = tuple[Tensor, ...]  # all that a model remembers of earlier events; each part is [batch, ...]


@dataclass(frozen=True)
class FitResult:
    name: str  # `model` in metrics.json
    parameters: int
    details: FitDetails = field(default_factory=FitDetails)
    telemetry: Mapping[str, Tensor] = field(default_factory=dict)  # stored with the weights, for a warm start
    factors: Tensor | None = None  # [horizons, 2], if the predictor chose the `ForecastModel`'s factors itself


class Predictor(Protocol):
    """A model from features to logits. Splits, baselines, scores, live streams and trading are the same for all.

    Its tensors arrive on the run's device. A predictor that is an `nn.Module` is moved there with the run.
    """

    feature_set: FeatureSet
    # If true, its outputs are residual logits: validation chooses how much of them to add to the logistic baseline's.
    is_residual: bool
    outputs: int = 2  # for each horizon. A third is the size of the move, as `Dataset.sizes` defines it.
    is_capturable: bool = True  # if so, `predict` never waits for the host, and so runs in a CUDA graph
    floats_per_event: int = 0  # of working memory; a predictor that needs many gets shorter chunks

    def fit(self, data: Dataset, baselines: Baselines, folder: RunFolder | None) -> FitResult:
        """Learns from data that ends where the test part starts. Checkpoints and logs may go into the folder."""

    def initial_state(self, batch_size: int) -> State:
        return ()

    def predict(self, features: Tensor, resets: Tensor, state: State, *, bulk: bool = False) -> tuple[Tensor, State]:
        """Returns the outputs [batch, steps, horizons, outputs] for unscaled features [batch, steps, features].

        `resets` marks each segment's first event. Where a sequence is cut into calls must not change its outputs.
        `bulk` says that enough events will follow to repay compiling kernels.
        """

    def stream(self, factors: Float32Array) -> Sequence[Call | PythonStage]:
        """Returns the stages whose sum is the outputs times `factors`, computed on the CPU an event at a time."""
        return [PythonStage(self.predict, self.initial_state(1), factors)]

    def save(self) -> Mapping[str, Tensor]:
        """Returns the tensors for the run's model.safetensors. Loading copies the stored values back into them."""

    def files(self) -> Mapping[str, bytes]:
        """Returns what is no tensor, by the name of its file in the run's folder."""
        return {}


class ForecastModel(nn.Module):
    """A predictor with its baselines. Calling it gives the final logits, and the predictor's next state."""

    trees: Trees | None  # the LightGBM baseline, which a fold and a run of format 1 lack
    factors: Tensor  # [horizons, 2]: what the predictor's logits are multiplied by

    def __init__(self, predictor: Predictor, spans: Mapping[Horizon, int]) -> None:
        """`spans` gives each horizon's length in events."""
        super().__init__()
        self.predictor, self.spans = predictor, dict(spans)
        self.horizons = tuple(spans)
        self.baselines = Baselines(without_levels(predictor.feature_set), len(spans))
        self.trees, self.expected_move = None, ExpectedMoveFit()
        self.volatility_column = predictor.feature_set.volatility_column
        self.register_buffer("factors", torch.ones(len(spans), 2))

    @property
    def device(self) -> torch.device:
        return self.factors.device

    @property
    def feature_set(self) -> FeatureSet:
        return self.predictor.feature_set

    @property
    def is_own_baseline(self) -> bool:
        return self.trees is not None and self.trees is getattr(self.predictor, "trees", None)

    def forward(self, features: Tensor, resets: Tensor, state: State) -> tuple[Tensor, State]:
        outputs, state = self.predictor.predict(features, resets, state)
        return self.logits(features, outputs), state

    def logits(self, features: Tensor, outputs: Tensor) -> Tensor:
        """Returns the final logits, given the predictor's outputs for these features."""
        if not self.predictor.is_residual:
            return outputs[..., :SIZE_OUTPUT]
        return torch.addcmul(self.baselines(features), self.factors, outputs[..., :SIZE_OUTPUT])

    def coefficients(self) -> Tensor:
        return torch.tensor(self.expected_move.coefficients(self.horizons), device=self.device)

    def forecasts(self, features: Tensor, outputs: Tensor, coefficients: Tensor) -> Tensor:
        """Returns `p_up`, `p_move` and the expected move in the features' ticks, as [..., horizons, 3]."""
        log_volatility = None if self.volatility_column is None else features[..., self.volatility_column]
        return forecasts(self.logits(features, outputs).sigmoid(), outputs, log_volatility, coefficients)

    def output_factors(self) -> Float32Array:
        return chains.output_factors(
            self.factors.cpu().numpy(), self.expected_move, self.horizons, self.predictor.outputs
        )

    def tensors(self) -> dict[str, Tensor]:
        """Returns the weights by their stored names."""
        return {"factors": self.factors, **self.baselines.state_dict(prefix="linear."), **self.predictor.save()}

    def files(self) -> dict[str, bytes]:
        return {**(self.trees.files() if self.trees else {}), **self.predictor.files()}

    @property
    def streams_natively(self) -> bool:
        """Whether every stage is native, even those that the factors switch off."""
        stages = self.predictor.stream(np.ones((len(self.horizons), self.predictor.outputs), np.float32))
        return all(isinstance(stage, Call) for stage in stages)

    def live_model(self) -> LiveModel:
        """Returns what a stream runs, which later changes to this model leave alone."""
        model = copy.deepcopy(self).cpu()
        predictor, weights = model.predictor, as_arrays(model.tensors())
        stages = predictor.stream(self.output_factors())
        baseline = chains.baseline_chain(weights, self.feature_set, is_added=predictor.is_residual)
        in_python = [stage for stage in stages if isinstance(stage, PythonStage)]
        return LiveModel(
            [baseline, *(stage for stage in stages if isinstance(stage, Call))],
            PythonStages(in_python) if in_python else None,
            self.expected_move.coefficients(self.horizons),
            predictor.outputs > SIZE_OUTPUT,
            chains.digest_of(weights, predictor.files().values()),
        )


def as_arrays(tensors: Mapping[str, Tensor]) -> chains.Weights:
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
