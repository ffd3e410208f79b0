"""Validation and tuning."""

from collections.abc import Mapping
from typing import Any

from leadline.api.arguments import Moment, PathLike, folder_of, user_settings, warn_of_reading
from leadline.data.market import Market


def validate(
    market: Market,
    out: PathLike | None = None,
    *,
    strategy: str | None = None,
    model: str | None = None,
    algo: str | None = None,
    folds: int | None = None,
    seeds: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    test_from: Moment | None = None,
    workers: int | None = None,
    ray: str | None = None,
    device: str = "auto",
    resume: bool = False,
    force: bool = False,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Walk a strategy or an agent forward through a market. Returns the metrics, and saves them if given `out`.

    found = leadline.validate(market, "checks/es", algo="ppo", folds=5, settings={"costs.taker_fee": 1.25})
    print(found["verdict"], found["deflated_sharpe"])
    """
    from leadline.research.request import ResearchRequest
    from leadline.research.walk_forward import validate as validation

    named = {"strategy.name": strategy, "model.name": model, "agent.algo": algo, "split.test_from": test_from}
    given, folder = (
        user_settings(config, settings, named, {"walk": {"folds": folds, "seeds": seeds}}),
        folder_of("out", out),
    )
    request = ResearchRequest.checked(
        validation.KIND, folder, given, steps, seed, device, workers, ray, resume=resume, force=force
    )
    warn_of_reading(market, given, trading=True)
    return validation.validate(market, request)


def tune(
    market: Market,
    out: PathLike | None = None,
    *,
    trials: int | None = None,
    sampler: str | None = None,
    storage: PathLike | None = None,
    name: str | None = None,
    strategy: str | None = None,
    model: str | None = None,
    algo: str | None = None,
    folds: int | None = None,
    seeds: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    test_from: Moment | None = None,
    workers: int | None = None,
    ray: str | None = None,
    device: str = "auto",
    resume: bool = False,
    force: bool = False,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Search for the best settings, without the final test part. Returns the metrics, and saves them if given `out`.

    study = leadline.tune(market, "studies/momentum", strategy="momentum", trials=50)
    found = leadline.validate(market, settings=study["best_settings"])
    """
    from leadline.research.request import ResearchRequest, require_tuning

    require_tuning()
    from leadline.research.tuning import storage as home
    from leadline.research.tuning import tune as tuning

    named = {"strategy.name": strategy, "model.name": model, "agent.algo": algo, "split.test_from": test_from}
    own = {"trials": trials, "sampler": sampler, "folds": folds, "seeds": seeds}
    given, folder = user_settings(config, settings, named, {"tune": own}), folder_of("out", out)
    request = ResearchRequest.checked(
        home.KIND, folder, given, steps, seed, device, workers, ray, resume=resume, force=force
    )
    warn_of_reading(market, given, trading=True)
    return tuning.tune(market, request, tuning.checked_home(request, storage, name))
