"""A scikit-learn estimator as a predictor. It gives `p_up`, and the logistic baseline gives `p_move`."""

import importlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from leadline.features.extra import columns_by_feature
from leadline.features.labels import Horizon
from leadline.features.sets import FeatureSet
from leadline.forecast.baselines import Baselines, outcome_masks, subsample
from leadline.forecast.dataset import Dataset
from leadline.forecast.outputs import MOVE_OUTPUT, UP_OUTPUT
from leadline.forecast.predictor import FitResult, Predictor, State
from leadline.runs.folder import ESTIMATORS_FILE, RunFolder
from leadline.runtime.messages import LeadlineError, note

_MAX_FITTED_EVENTS = 1_000_000
_MIN_SLOPE = 1e-2  # in logits for each standard deviation, so that a forecast that is no use still keeps its order
_TRUSTED = (
    "sklearn.",
    "lightgbm.basic.",
    "lightgbm.sklearn.",
    "collections.",
    "numpy.dtype",
    "numpy.random.",
    "scipy.interpolate.",
)
_SCORE_FUNCTIONS = (
    "sklearn.feature_selection.",
    *(f"sklearn.metrics._{kind}." for kind in ("regression", "classification", "ranking")),
)


class Estimators(nn.Module, Predictor):
    """A clone of the estimator for each horizon. A regressor learns the move in ticks, and a classifier a rise."""

    is_residual = is_capturable = False
    slopes: Tensor  # from each clone's score to the logit of a rise

    def __init__(self, name: str, features: FeatureSet, horizons: Sequence[Horizon], template: Any, seed: int) -> None:
        super().__init__()
        self.feature_set, self._name, self._template, self._seed = features, name, template, seed
        self._columns = [columns[0] for columns in columns_by_feature(features).values()]
        self._fitted: list[Any] = []
        self._stored = b""
        self.logistic = Baselines(features, len(horizons))
        self.register_buffer("slopes", torch.ones(len(horizons)))

    def fit(self, data: Dataset, baselines: Baselines, folder: RunFolder | None) -> FitResult:
        from sklearn.base import clone, is_classifier

        self.logistic.load_state_dict(baselines.state_dict())
        train, validation = (subsample(part, _MAX_FITTED_EVENTS) for part in (data.split.train, data.split.validation))
        if train.step > 1:
            note(f"{self._name} learns from one training event in {train.step}.")
        x, valid_x = (self._inputs(self.slopes.new_tensor(data.features[part])) for part in (train, validation))
        for h, horizon in enumerate(data.horizons):
            estimator = clone(self._template)
            unseeded = [
                key for key, value in estimator.get_params().items() if key.endswith("random_state") and value is None
            ]
            estimator.set_params(**dict.fromkeys(unseeded, self._seed % 2**31))
            if is_classifier(estimator):
                known, rose = outcome_masks(data.labels[train, h], UP_OUTPUT)
                targets = rose[known].astype(np.int64)
            else:
                targets, known = data.moves(train, horizon)
            try:
                estimator.fit(x[known], targets)
            except ValueError as error:
                raise LeadlineError(
                    f"{self._name} could not be fitted: {str(error).strip().rstrip('.')}. It gets `fit(X, y)` alone, "
                    "with X an array in the order of market.features(), less `ts`."
                ) from error
            self._fitted.append(estimator)
            known, rose = outcome_masks(data.labels[validation, h], UP_OUTPUT)
            self.slopes[h] = _calibrated_slope(_score(estimator, valid_x[known]), rose[known])
        self._stored = _dump(self._fitted, self._name) if folder else b""
        return FitResult(self._name, 0)

    def predict(self, features: Tensor, resets: Tensor, state: State, *, bulk: bool = False) -> tuple[Tensor, State]:
        x = self._inputs(features)
        scores = features.new_tensor(np.stack([_score(estimator, x) for estimator in self._fitted], 1))
        up = scores.view(*resets.shape, -1) * self.slopes
        return torch.stack([up, self.logistic(features)[..., MOVE_OUTPUT]], -1), state

    def save(self) -> dict[str, Tensor]:
        return self.state_dict(prefix="estimators.")

    def files(self) -> dict[str, bytes]:
        return {ESTIMATORS_FILE: self._stored}

    def restore(self, files: Mapping[str, bytes]) -> None:
        import skops.io

        self._stored = files[ESTIMATORS_FILE]
        self._fitted = skops.io.loads(self._stored, trusted=_trusted_types(self._stored, self._name))

    def require_storable(self) -> None:
        _dump([self._template], self._name)

    def _inputs(self, features: Tensor) -> NDArray[np.float64]:
        """Returns [events, features], standardised."""
        return np.asarray(self.logistic.scaler(features).flatten(0, -2)[:, self._columns].cpu().double())


def _score(estimator: Any, x: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns a number for each row that is positive where a rise is expected."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")  # LightGBM makes up its own
        if hasattr(estimator, "predict_proba"):
            rise = estimator.predict_proba(x)[:, -1].clip(1e-7, 1 - 1e-7)
            return np.asarray(np.log(rise / (1 - rise)))
        return np.asarray(getattr(estimator, "decision_function", estimator.predict)(x), np.float64).ravel()


def _calibrated_slope(scores: NDArray[np.float64], rose: NDArray[np.bool_]) -> float:
    from scipy.optimize import minimize_scalar

    size = float(np.sqrt(np.square(scores).mean())) or 1.0
    margins = np.where(rose, scores, -scores) / size
    fit = minimize_scalar(lambda slope: np.logaddexp(0, -slope * margins).mean(), bounds=(_MIN_SLOPE, 20))
    return float(fit.x) / size


def _dump(estimators: Sequence[Any], name: str) -> bytes:
    import skops.io

    try:
        content: bytes = skops.io.dumps(list(estimators), compression=8)
    except Exception as error:  # skops passes on whatever an object's own methods raise
        raise _unstorable(name, str(error)) from error
    _trusted_types(content, name)
    return content


def _trusted_types(content: bytes, name: str) -> list[str]:
    """Returns the types that skops does not trust by itself. Nothing is imported that is not listed here."""
    import skops.io

    types: list[str] = skops.io.get_untrusted_types(data=content)
    for path in types:
        module, _, member = path.rpartition(".")
        is_trusted = path.startswith(_TRUSTED)
        kind = getattr(importlib.import_module(module), member, None) if is_trusted else None
        own_path = f"{getattr(kind, '__module__', '')}.{member}"
        if not own_path.startswith(_TRUSTED if isinstance(kind, type) else _SCORE_FUNCTIONS):
            raise _unstorable(name, f"it holds {path}")
    return types


def _unstorable(name: str, reason: str) -> LeadlineError:
    return LeadlineError(
        f"{name} cannot be stored, since opening its run would need more than scikit-learn's and LightGBM's code "
        f"({reason}). Train it without a folder, and save the table from predict()."
    )
