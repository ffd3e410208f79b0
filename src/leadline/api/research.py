"""Validation and tuning."""

from collections.abc import Mapping, Sequence

from leadline.api.arguments import (
    PathLike,
    Timestamp,
    cost_settings,
    folder_of,
    user_settings,
    warn_of_unused_read_settings,
)
from leadline.data.market import Market
from leadline.forecast.own_models import naming
from leadline.research.request import ResearchRequest
from leadline.research.walk_forward.portfolio import validate_portfolio
from leadline.research.walk_forward.validate import run_validation
from leadline.runs.schemas import StudyMetrics, ValidationMetrics
from leadline.runs.settings import Settings
from leadline.trading.own_strategy.definition import UserStrategy, naming_strategy


def validate(
    market: Market | Sequence[Market],
    out: PathLike | None = None,
    *,
    strategy: str | UserStrategy | None = None,
    model: object = None,
    forecasts: object = None,
    algo: str | None = None,
    pooled: bool | None = None,
    sweep: Mapping[str, object] | Sequence[str] | None = None,
    objective: str | None = None,
    folds: int | None = None,
    seeds: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    test_from: Timestamp | None = None,
    latency: str | None = None,
    queue: str | None = None,
    maker_fee: float | None = None,
    taker_fee: float | None = None,
    maker_rate: float | None = None,
    taker_rate: float | None = None,
    multiplier: float | None = None,
    contract: str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    device: str = "auto",
    resume: bool = False,
    force: bool = False,
    config: PathLike | None = None,
    settings: Settings | None = None,
) -> ValidationMetrics:
    """Trains and trades a strategy or an agent fold by fold through a market, and says whether it has an edge.

    Args:
        market: What `read` returned, or a list of those: each then walks forward, and the verdict is on their sum.
        out: The folder to save the validation in. Without one, nothing is saved.
        strategy: `taker` (the default) or `maker`, on a forecaster; or one that learns nothing, such as `momentum`.
            Your own function gets a forecaster if it reads forecasts.
        model: The forecaster's model, as for `train`.
        forecasts: A table of forecasts, as for `evaluate`, in place of a model or for an agent to observe.
        algo: An agent's algorithm, to validate that instead: `dqn`, `ppo`, `iql` or `transformer`. With `model`, each
            fold trains a forecaster for it to observe. With `strategy`, it starts by imitating that.
        pooled: For a list of markets, train one forecaster on them all in each fold, and not one for each.
        sweep: Settings to choose among, as for `backtest`. Each fold chooses again, from earlier events alone.
        objective: As for `backtest`.
        folds: How many consecutive test parts there are, 5 by default.
        seeds: How many seeds each figure is the mean of. By default 3 for a network, and otherwise 1.
        steps: Optimiser updates in each fold.
        seed: The first seed, 0 by default.
        test_from: When the first test part starts. By default halfway, or at once if nothing is learned.
        latency: As for `backtest`.
        queue: As for `backtest`.
        maker_fee: As for `backtest`.
        taker_fee: As for `backtest`.
        maker_rate: As for `backtest`.
        taker_rate: As for `backtest`.
        multiplier: As for `backtest`.
        contract: As for `backtest`.
        workers: How many processes run the jobs, shared out over the GPUs. By default this process runs them.
        ray: A running Ray cluster to run the jobs on: `HOST:PORT` or `ray://HOST:PORT`.
        device: `auto`, `cpu` or `cuda`.
        resume: Run only the jobs that `out` does not hold yet.
        force: Replace a validation that is already in `out`.
        config: The path of a TOML file of settings, such as a study's `best.toml`.
        settings: Values by `section.key`, which win over `config`. Named arguments win over both.

    Returns:
        The content of `metrics.json`, with `verdict`, `net_pnl`, `deflated_sharpe` and `folds`.

    Examples:
        >>> metrics = leadline.validate(market, strategy="momentum", folds=3, taker_fee=1.25)
        >>> print(metrics["verdict"], metrics["deflated_sharpe"])
    """
    costs = cost_settings(locals())
    with naming(model) as model_name, naming_strategy(strategy) as chosen:
        named = {**chosen, "model.name": model_name, "agent.algo": algo, "split.test_from": test_from}
        settings = user_settings(
            config,
            settings,
            named,
            costs,
            {"walk": {"folds": folds, "seeds": seeds, "pooled": pooled}, "backtest.objective": objective},
        )
        folder = folder_of("out", out)
        request = ResearchRequest(
            "validation", folder, settings, steps, seed, device, workers, ray, resume, force, [config], forecasts, sweep
        )
        warn_of_unused_read_settings(market, settings, trading=True)
        return run_validation(market, request) if isinstance(market, Market) else validate_portfolio(market, request)


def tune(
    market: Market,
    out: PathLike | None = None,
    *,
    trials: int | None = None,
    sampler: str | None = None,
    storage: PathLike | None = None,
    name: str | None = None,
    strategy: str | UserStrategy | None = None,
    model: object = None,
    forecasts: object = None,
    algo: str | None = None,
    folds: int | None = None,
    seeds: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    test_from: Timestamp | None = None,
    latency: str | None = None,
    queue: str | None = None,
    maker_fee: float | None = None,
    taker_fee: float | None = None,
    maker_rate: float | None = None,
    taker_rate: float | None = None,
    multiplier: float | None = None,
    contract: str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    device: str = "auto",
    resume: bool = False,
    force: bool = False,
    config: PathLike | None = None,
    settings: Settings | None = None,
) -> StudyMetrics:
    """Searches for the best settings by walking each trial forward, without ever seeing the final test part.

    Args:
        market: What `read` returned.
        out: The folder to save the study in, with `best.toml`. Without one or `storage`, nothing is saved.
        trials: How many trials the study has in all, 40 by default.
        sampler: `tpe` (the default), `cma-es` or `swarm`.
        storage: A SQLite file or a PostgreSQL URL that holds the study. By default `study.db` in `out`.
        name: The study's name in `storage`. By default that of the folder.
        strategy: `taker` (the default) or `maker`, on a forecaster; or one that learns nothing, such as `momentum`.
            Your own function gets a forecaster if it reads forecasts.
        model: The forecaster's model, as for `train`.
        forecasts: A table of forecasts, as for `evaluate`, in place of a model or for an agent to observe.
        algo: An agent's algorithm, to tune that instead: `dqn`, `ppo`, `iql` or `transformer`.
        folds: How many folds each trial walks through, 3 by default.
        seeds: How many seeds each trial runs with, 1 by default.
        steps: Optimiser updates in each fold.
        seed: The seed of the sampler, and each trial's first. It is 0 by default.
        test_from: When the final test part starts. By default it is the last quarter of the events.
        latency: As for `backtest`.
        queue: As for `backtest`.
        maker_fee: As for `backtest`.
        taker_fee: As for `backtest`.
        maker_rate: As for `backtest`.
        taker_rate: As for `backtest`.
        multiplier: As for `backtest`.
        contract: As for `backtest`.
        workers: How many processes run the jobs, shared out over the GPUs. By default this process runs them.
        ray: A running Ray cluster to run the jobs on: `HOST:PORT` or `ray://HOST:PORT`.
        device: `auto`, `cpu` or `cuda`.
        resume: Go on with the study in `out` or `storage`, which may be given more `trials`.
        force: Replace a study that is already in `out`.
        config: The path of a TOML file of settings. Its `[space]` section changes the search space.
        settings: Values by `section.key`, which win over `config`. A setting that is given is not searched.

    Returns:
        The content of `metrics.json`, with `best`, `history`, and the `best_settings` to give to `validate`.

    Examples:
        >>> study = leadline.tune(market, strategy="momentum", trials=8)
        >>> metrics = leadline.validate(market, settings=study["best_settings"])
    """
    costs = cost_settings(locals())
    with naming(model) as model_name, naming_strategy(strategy) as chosen:
        named = {**chosen, "model.name": model_name, "agent.algo": algo, "split.test_from": test_from}
        tuning = {"trials": trials, "sampler": sampler, "folds": folds, "seeds": seeds}
        settings = user_settings(config, settings, named, costs, {"tune": tuning})
        folder = folder_of("out", out)
        request = ResearchRequest(
            "study", folder, settings, steps, seed, device, workers, ray, resume, force, [config], forecasts
        )
        from leadline.research.tuning.tune import check_study, run_study

        warn_of_unused_read_settings(market, settings, trading=True)
        return run_study(market, request, check_study(request, storage, name))
