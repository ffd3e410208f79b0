"""Several runs as one forecaster: a weighted mean of their logits, with weights from the validation part.

Runs on the same events share their logistic baseline, so the mean is that baseline plus a share of each network.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from leadline.data.config import with_latest_tuning
from leadline.data.market import Float32Array, Market, MarketKind, Mask, require_market
from leadline.features.extra import extra_of
from leadline.features.labels import Horizon
from leadline.forecast.baselines import Baselines, outcome_masks, subsample, total_log_loss
from leadline.forecast.builtin_predictors import NetworkSum, logistic_config
from leadline.forecast.config import ForecastConfig
from leadline.forecast.dataset import Dataset, prepare
from leadline.forecast.forecaster import Forecaster
from leadline.forecast.holdout import by_output, score_holdout
from leadline.forecast.inference import predict_logits
from leadline.forecast.outputs import MOVE_OUTPUT, SIZE_OUTPUT, UP_OUTPUT
from leadline.forecast.predictor import FitResult, ForecastModel
from leadline.forecast.provenance import events_digest
from leadline.forecast.run import ForecastRun, make_manifest, read_run, save_run
from leadline.forecast.trees import BASELINE, fit_trees
from leadline.runs.folder import RunFolder, RunOutput
from leadline.runs.schemas import BlendMember, FitDetails
from leadline.runs.settings import Settings, as_toml, build_config, read_toml
from leadline.runtime.device import default_precision
from leadline.runtime.messages import LeadlineError

_MAX_FITTED_EVENTS = 500_000  # evenly spread


class Blend(NetworkSum):
    """The networks of finished runs, whose shares `fit` chooses. `members` is keyed by the runs' folders."""

    def __init__(self, members: Mapping[str, ForecastRun], kind: MarketKind, spans: Mapping[Horizon, int]) -> None:
        features = next(iter(members.values())).model.predictor.feature_set
        super().__init__([logistic_config(features.version)], kind, spans, extra_of(features))
        self._members = members
        networks, self._member_shares = [], []
        for member in members.values():
            assert isinstance(member.model.predictor, NetworkSum)  # as `read_members` has checked
            networks += copy.deepcopy(member.model.predictor.networks)
            shares = member.model.predictor.shares * torch.from_numpy(member.model.output_factors())
            self._member_shares.append(functional.pad(shares, (0, 3 - shares.shape[-1])))
        self.set_networks(networks, torch.cat(self._member_shares), kind)

    def fit(self, data: Dataset, baselines: Baselines, folder: RunFolder | None) -> FitResult:
        runs, keys = list(self._members.values()), list(map(str, data.horizons))
        weights = _member_weights(runs, data, baselines.device)
        by_output_weights = weights[..., [UP_OUTPUT, MOVE_OUTPUT, UP_OUTPUT]]  # a size counts as its direction does
        shares = torch.cat([own * weight for own, weight in zip(self._member_shares, by_output_weights, strict=True)])
        used = shares.flatten(1).any(1)  # the others would only cost time
        networks = list(compress(self.networks, used.tolist()))
        self.set_networks(networks, shares[used].to(baselines.device), self.feature_set.kind)
        members = [
            BlendMember(run=path, model=run.metrics["model"], weights=by_output(weight, keys))
            for (path, run), weight in zip(self._members.items(), weights, strict=True)
        ]
        degraded = [key for key in keys if all(key in run.metrics["degraded"] for run in runs)]
        self._members = {}  # or every stream would copy them
        details = FitDetails(members=members, degraded=degraded)
        # The members' own factors are in the shares.
        return FitResult("blend", self.parameter_count(), details, factors=self.shares.sum(0)[:, :SIZE_OUTPUT] > 0)


def read_members(runs: Sequence[RunFolder], out: RunFolder | None) -> list[ForecastRun]:
    """Returns the runs to blend, after every check that needs no data."""
    paths = [run.path.resolve() for run in runs]
    if len(set(paths)) < max(len(paths), 2):
        raise LeadlineError("A blend needs two runs or more, each named once.")
    if out and out.path.resolve() in paths:
        raise LeadlineError(f"{out.path}: a blend needs a folder of its own, so that this run is kept.")
    members = [read_run(run, lambda: torch.device("cpu")) for run in runs]
    for run, member in zip(runs, members, strict=True):
        if not isinstance(member.model.predictor, NetworkSum):
            advice = "To mix it with others, average their tables from predict, which go wherever a run does."
            raise LeadlineError(f"{run.path}: a blend takes networks, and this is {member.metrics['model']}. {advice}")
        if member.provenance.peers:
            advice = "Average their tables from predict, which go wherever a run does."
            raise LeadlineError(f"{run.path}: a blend takes runs on one instrument, and this has several. {advice}")
        for what, value in _must_match(member).items():
            if value != _must_match(members[0])[what]:
                raise LeadlineError(f"{run.path} and {runs[0].path} differ in their {what}, so they cannot be blended.")
    return members


def _must_match(run: ForecastRun) -> dict[str, object]:
    return {
        "data": run.provenance.events_sha256,
        "split": run.metrics["parts"],
        "horizons": run.model.horizons,
        "extra features": extra_of(run.model.predictor.feature_set),
        "version of the features": run.model.predictor.feature_set.version,
        "tick size": run.provenance.tick_nanos,
    }


@default_precision()
def blend_runs(
    runs: Sequence[RunFolder], members: Sequence[ForecastRun], market: Market, device: torch.device, output: RunOutput
) -> Forecaster:
    """Fits the blend of the members, which `read_members` gave, then scores the test part and saves the run."""
    require_market(market)
    first = members[0]
    if events_digest(market) != first.provenance.events_sha256:
        raise LeadlineError(
            f"These are not the events that {runs[0].path} was trained on. A blend's weights come from the runs' "
            "validation part, so give the same files, read in the same way."
        )
    config = build_config(ForecastConfig, {"train.horizons": first.model.horizons}, data_settings(runs[0]))
    config = with_latest_tuning(config, *(member.config.tuned for member in members))
    provenance = replace(first.provenance, earlier=sum((member.provenance.earlier for member in members), ()))
    blend = Blend(dict(zip((str(run.path) for run in runs), members, strict=True)), market.kind, first.model.spans)
    data = prepare(market, config, blend.feature_set, provenance.tick_nanos)

    model = ForecastModel(blend, first.model.spans).to(device)
    model.baselines.load_state_dict(first.model.baselines.state_dict())
    model.trees = (first.model.trees or fit_trees(data.without_test(), BASELINE, 0)).to(device)
    fit = blend.fit(data.without_test(), model.baselines, None)
    run = score_holdout(model, fit, data, config, provenance)
    if output.folder:
        manifest = make_manifest(model, provenance)
        manifest["blended"] = [network.config.model_dump() for network in blend.networks]
        toml = as_toml(config, without=["cache", "model", "train", "lightgbm", "controllers"])
        with output.writing(market.sources, manifest, toml):
            save_run(output.folder, run)
    return Forecaster(run)


def data_settings(run: RunFolder) -> Settings:
    """Returns the settings by which the run read, split and scored its files."""
    stored = read_toml(run.config)
    return {name: value for name, value in stored.items() if name.startswith(("data.", "columns.", "split.", "score."))}


def _member_weights(members: Sequence[ForecastRun], data: Dataset, device: torch.device) -> Tensor:
    """Returns [members, horizons, 2], fitted on the validation part. A degraded horizon gets no weight."""
    part = data.split.validation
    rows = subsample(slice(0, part.stop - part.start), _MAX_FITTED_EVENTS)
    residuals = []
    for member in members:
        logits = predict_logits(copy.deepcopy(member.model).to(device), data.features, data.resets, part.start)[rows]
        residuals.append(logits.outputs[:, :SIZE_OUTPUT].cpu().numpy() * member.model.factors.numpy()[..., None])
    baseline, labels = logits.logistic.cpu().numpy(), data.labels[part][rows]

    weights = np.zeros((len(members), *baseline.shape[:2]), np.float32)
    for h, horizon in enumerate(data.horizons):
        usable = [index for index, member in enumerate(members) if str(horizon) not in member.metrics["degraded"]]
        for output in (UP_OUTPUT, MOVE_OUTPUT) if usable else ():
            known, happened = outcome_masks(labels[:, h], output)
            candidates = np.stack([residuals[index][h, output, known] for index in usable], axis=1)
            weights[usable, h, output] = simplex_weights(baseline[h, output, known], candidates, happened[known])
    return torch.from_numpy(weights)


def simplex_weights(baseline: Float32Array, residuals: Float32Array, happened: Mask) -> NDArray[np.float64]:
    """Returns the weights of the columns of `residuals`, none negative and summing to 1, with the lowest log loss."""
    from scipy.optimize import minimize
    from scipy.special import expit

    count, columns = residuals.shape[1], residuals.astype(np.float64)
    scale = 1000 / max(len(baseline), 1)  # the gains are thousandths

    def loss_and_gradient(weights: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        logits = baseline + columns @ weights
        return scale * total_log_loss(logits, happened), scale * (expit(logits) - happened) @ columns

    sums_to_one = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
    start, bounds = np.full(count, 1 / count), [(0, 1)] * count
    fit = minimize(loss_and_gradient, start, method="SLSQP", jac=True, bounds=bounds, constraints=sums_to_one)
    weights: NDArray[np.float64] = fit.x.clip(0) / fit.x.clip(0).sum()
    return weights
