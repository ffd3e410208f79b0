"""Training a forecaster, from a market to a finished run."""

from pathlib import Path

import torch
from torch import Tensor

from leadline.data.market import Market, require_market
from leadline.data.reading import with_read_settings
from leadline.forecast.config import ControllerConfig, ForecastConfig
from leadline.forecast.dataset import Dataset, prepare
from leadline.forecast.forecaster import Forecaster, load_forecaster
from leadline.forecast.model import ForecastModel
from leadline.forecast.models import TRUNKS, input_set
from leadline.forecast.plan import TrainingPlan, make_plan
from leadline.forecast.provenance import Provenance
from leadline.forecast.refresh import refresh_config, require_unseen_test
from leadline.forecast.results import blank_facts, describe_training, final_scores, save_run
from leadline.forecast.stored import TELEMETRY_PREFIX, ForecastRun, checked_manifest, make_manifest, read_run
from leadline.forecast.suitability import require_kind
from leadline.forecast.trainer import ForecastTrainer
from leadline.forecast.verdict import with_tuning
from leadline.forecast.warm_start import WarmStart
from leadline.runs import formats
from leadline.runs.folder import RunFolder, RunOutput
from leadline.runs.settings import Settings, as_toml, build_config
from leadline.runs.tensors import load_tensors
from leadline.runtime.console import note
from leadline.runtime.device import default_precision, matmul_precision, seeded
from leadline.runtime.errors import LeadlineError
from leadline.runtime.files import parsing
from leadline.training.telemetry_log import require_tensorboard


def configure(settings: Settings, output: RunOutput) -> ForecastConfig:
    """Returns the checked configuration. A resumed run keeps its own."""
    if not (config := output.resumed_config(ForecastConfig, settings)):
        settings = {**_kept_settings(output.stored_settings(), settings), **settings}
        refreshes = settings.get("train.init")
        config = refresh_config(settings, output.folder) if refreshes else build_config(ForecastConfig, settings)
    if config.model.name not in TRUNKS and (config.controllers != ControllerConfig() or config.train.tensorboard):
        raise LeadlineError("The model logistic trains no network, so it takes no controllers and no --tensorboard.")
    if config.train.tensorboard:
        require_tensorboard(output.folder)
    return config


def _kept_settings(stored: Settings, settings: Settings) -> Settings:
    """Returns what a run that starts afresh keeps of its stored settings. Another model or parent brings its own."""
    if settings.get("train.init", stored.get("train.init")) != stored.get("train.init"):
        return {name: value for name, value in stored.items() if name.startswith(("data.", "columns.", "split."))}
    if settings.get("model.name", stored.get("model.name")) != stored.get("model.name"):
        return {name: value for name, value in stored.items() if not name.startswith("model.")}
    return stored


@default_precision()
def train_forecaster(
    market: Market, config: ForecastConfig, device: torch.device, output: RunOutput, warm_start: WarmStart | None = None
) -> Forecaster:
    """Trains, scores the test part and saves the run. Nothing is written until every check has passed.

    Training starts from `warm_start`, or from the run that `train.init` names.
    """
    require_market(market)
    config = with_read_settings(config, market)
    if config.train.init and not output.resumed:
        parent = read_run(RunFolder(Path(config.train.init).expanduser()))
        require_kind(parent.model, market)
        warm_start = parent.warm_start()
    data, provenance = _prepare(market, config, output.resumed, warm_start)
    if finished := output.finished_run():
        return load_forecaster(finished, device, {})

    plan, checkpoint = None, None
    if output.resumed:
        checkpoint = load_tensors(output.resumed.checkpoint, formats.CHECKPOINT)
        with parsing(checkpoint.path):
            plan = TrainingPlan(**checkpoint.metadata["plan"])
    elif config.model.name in TRUNKS:
        plan = make_plan(data, config, device)
    steps = f"; up to {plan.steps:,} steps of {plan.lanes} lanes by {plan.window} events" if plan else ""
    note(
        f"{market.symbol}{' (synthetic data)' if market.synthetic else ''}: {len(market):,} events, horizons "
        f"{', '.join(map(str, data.horizons))}{steps}."
    )

    with seeded(config.train.seed, device):
        model = ForecastModel([config.model], market.kind, data.spans)
        if not checkpoint:
            model.fit_start(data)
        if warm_start:  # its network keeps the scaling that it learned with
            model.networks[0].load_state_dict(_tensors(warm_start, "networks.0."))
        with output.writing(make_manifest(model, provenance), as_toml(config, without=["cache"])):
            model.to(device)
            training, telemetry = {}, {}
            if plan:
                trainer = ForecastTrainer(model, data, plan, config, output.folder)
                with matmul_precision(tf32=config.train.precision != "float32"):
                    if checkpoint:
                        trainer.resume(checkpoint)
                    elif warm_start:
                        trainer.warm_start(_tensors(warm_start, TELEMETRY_PREFIX))
                    trainer.run()
                state, telemetry = trainer.state, trainer.best_telemetry
                if state.steps < plan.steps:
                    note(f"Stopped early at update {state.steps:,}; the best was {state.best_update:,}.")
                if not state.best_update:
                    note("No update beat the starting weights on validation, so those are kept.")
                training = describe_training(model, data, plan, config, state, telemetry)
            metrics, expected_move = final_scores(
                model, market, data, provenance, config.score.latency, fit_factors=True
            )
            metrics = with_tuning(metrics, config.tuned) | blank_facts()
            metrics |= {"model": config.model.name, "init": config.train.init} | training
            run = ForecastRun(model, config, provenance, expected_move, metrics, telemetry)
            if output.folder:
                save_run(output.folder, run)
    return Forecaster(run)


def _prepare(
    market: Market, config: ForecastConfig, resumed: RunFolder | None, warm_start: WarmStart | None
) -> tuple[Dataset, Provenance]:
    inputs = input_set(market.kind, config.model)
    if resumed:
        checked_manifest(resumed)
        provenance = Provenance.read(resumed)
        provenance.require_same_events(market, resumed.path)
        return prepare(market, config, inputs, provenance.tick_nanos), provenance
    if not (warm_start and (parent := warm_start.provenance)):
        data = prepare(market, config, inputs)
        return data, Provenance.of(market, data.split, data.tick_nanos)
    data = prepare(market, config, inputs, parent.tick_nanos_for(market))
    source = config.train.init or "the fold before"
    if data.horizons != warm_start.horizons:
        raise LeadlineError(
            f"From short to long, the horizons are {list(warm_start.horizons)} in {source} and "
            f"{list(data.horizons)} on this data, so its heads do not fit. Train without --init."
        )
    note(f"Starting from the run {source}.")
    require_unseen_test(parent, market, data.split)
    return data, Provenance.of(market, data.split, data.tick_nanos, parent)


def _tensors(warm_start: WarmStart, prefix: str) -> dict[str, Tensor]:
    return {name: torch.tensor(array) for name, array in warm_start.under(prefix).items()}
