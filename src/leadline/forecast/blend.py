"""Several runs as one forecaster: a weighted mean of their logits, with weights from the validation part.

Runs on the same events share their logistic path, so the mean is that path plus a share of each network's term.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from leadline.data.config import with_latest_tuning
from leadline.data.market import Market, Mask, require_market
from leadline.forecast.baselines import MOVE, RISE, outcomes, thinned, total_log_loss
from leadline.forecast.config import ForecastConfig
from leadline.forecast.dataset import Dataset, prepare
from leadline.forecast.forecaster import Forecaster
from leadline.forecast.inference import Floats
from leadline.forecast.logits import run_logits
from leadline.forecast.model import ForecastModel
from leadline.forecast.models import input_set
from leadline.forecast.provenance import events_digest
from leadline.forecast.results import blank_facts, by_output, final_scores, save_run
from leadline.forecast.stored import ForecastRun, make_manifest, read_run, tuning_of
from leadline.forecast.verdict import with_tuning
from leadline.runs import settings
from leadline.runs.folder import RunFolder, RunOutput
from leadline.runtime.device import default_precision, seeded
from leadline.runtime.errors import LeadlineError

_MAX_FITTED_EVENTS = 500_000  # evenly spread


def read_members(runs: Sequence[RunFolder], out: RunFolder | None) -> list[ForecastRun]:
    """Check all that can be checked without the data."""
    paths = [run.path.resolve() for run in runs]
    if len(set(paths)) < max(len(paths), 2):
        raise LeadlineError("A blend needs two runs or more, each named once.")
    if out and out.path.resolve() in paths:
        raise LeadlineError(f"{out.path}: a blend needs a folder of its own, so that this run is kept.")
    members = [read_run(run) for run in runs]
    for run, member in zip(runs, members, strict=True):
        for what, value in _must_match(member).items():
            if value != _must_match(members[0])[what]:
                raise LeadlineError(f"{run.path} and {runs[0].path} differ in their {what}, so they cannot be blended.")
    return members


def _must_match(run: ForecastRun) -> dict[str, Any]:
    return {
        "data": run.provenance.events_sha256,
        "split": run.metrics["parts"],
        "horizons": run.model.horizons,
        "tick size": run.provenance.tick_nanos,
    }


@default_precision()
def blend_runs(
    runs: Sequence[RunFolder],
    members: Sequence[ForecastRun],
    market: Market,
    device: torch.device,
    output: RunOutput,
) -> Forecaster:
    require_market(market)
    first = members[0]
    if events_digest(market) != first.provenance.events_sha256:
        raise LeadlineError(
            f"These are not the events that {runs[0].path} was trained on. A blend's weights come from the runs' "
            "validation part, so give the same files, read in the same way."
        )
    config = settings.build_config(ForecastConfig, {"train.horizons": first.model.horizons}, data_settings(runs[0]))
    config = with_latest_tuning(config, *map(tuning_of, runs))
    networks = [network for member in members for network in member.model.networks]
    inputs = input_set(market.kind, *(network.config for network in networks))
    data = prepare(market, config, inputs, first.provenance.tick_nanos)
    weights = _weights(members, data, device)
    shares = torch.cat([run.model.strengths * own for run, own in zip(members, weights, strict=True)])
    used = shares.flatten(1).any(1)  # the others would only cost time
    networks = list(compress(networks, used.tolist()))

    with seeded(0, torch.device("cpu")):
        model = ForecastModel([network.config for network in networks], market.kind, first.model.spans)
    model.linear.load_state_dict(first.model.linear.state_dict())
    for own, network in zip(model.networks, networks, strict=True):
        own.load_state_dict(network.state_dict())
    model.shares.copy_(shares[used])
    model.factors.copy_(model.shares.sum(0) > 0)

    keys = [str(horizon) for horizon in model.horizons]
    earlier = tuple(own for member in members for own in member.provenance.earlier)
    provenance = replace(first.provenance, earlier=earlier)
    metrics, expected_move = final_scores(
        model.to(device), market, data, provenance, config.score.latency, fit_factors=False
    )
    metrics = with_tuning(metrics, config.tuned) | blank_facts() | {"model": "blend"}
    metrics["degraded"] = [key for key in keys if all(key in member.metrics["degraded"] for member in members)]
    metrics["members"] = [
        {"run": str(run.path), "model": member.metrics["model"], "weights": by_output(own.numpy(), keys)}
        for run, member, own in zip(runs, members, weights, strict=True)
    ]
    run = ForecastRun(model, config, provenance, expected_move, metrics, {})
    if output.folder:
        manifest = make_manifest(model, provenance) | {"blended": [own.config.model_dump() for own in networks]}
        with output.writing(manifest, settings.as_toml(config, without=["cache", "model", "train", "controllers"])):
            save_run(output.folder, run)
    return Forecaster(run)


def data_settings(run: RunFolder) -> dict[str, Any]:
    """How the run read, split and scored its files."""
    stored = settings.read_toml(run.config)
    return {name: value for name, value in stored.items() if name.startswith(("data.", "columns.", "split.", "score."))}


def _weights(members: Sequence[ForecastRun], data: Dataset, device: torch.device) -> torch.Tensor:
    """[members, horizons, 2]. Nothing after the validation part is looked at."""
    part = data.split.validation
    rows = thinned(slice(0, part.stop - part.start), _MAX_FITTED_EVENTS)
    terms = []
    for member in members:
        model = copy.deepcopy(member.model).to(device)
        found = run_logits(model, data.features[: part.stop], data.resets[: part.stop], part.start)[rows]
        terms.append(found.terms.cpu().numpy() * member.model.factors.numpy()[..., None])
    linear, labels = found.linear.cpu().numpy(), data.labels[part][rows]

    weights = np.zeros((len(members), *linear.shape[:2]), np.float32)
    for h, horizon in enumerate(data.horizons):
        sound = [index for index, member in enumerate(members) if str(horizon) not in member.metrics["degraded"]]
        for output in (RISE, MOVE) if sound else ():
            known, happened = outcomes(labels[:, h], output)
            candidates = np.stack([terms[index][h, output, known] for index in sound], axis=1)
            weights[sound, h, output] = simplex_weights(linear[h, output, known], candidates, happened)
    return torch.from_numpy(weights)


def simplex_weights(base: Floats, terms: Floats, happened: Mask) -> NDArray[np.float64]:
    """The weights of the columns of `terms`, none negative and summing to 1, with the least log loss."""
    from scipy.optimize import minimize
    from scipy.special import expit

    count, wide = terms.shape[1], terms.astype(np.float64)

    def loss_and_gradient(weights: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        logits, scale = base + wide @ weights, 1000 / max(len(base), 1)  # the gains are thousandths
        return scale * total_log_loss(logits, happened), scale * (expit(logits) - happened) @ wide

    sums_to_one = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
    start, bounds = np.full(count, 1 / count), [(0, 1)] * count
    fit = minimize(loss_and_gradient, start, method="SLSQP", jac=True, bounds=bounds, constraints=sums_to_one)
    weights: NDArray[np.float64] = fit.x.clip(0) / fit.x.clip(0).sum()
    return weights
