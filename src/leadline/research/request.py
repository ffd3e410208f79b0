"""What a validation and a study share: the checks before they start, and those that let them resume."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from leadline.data.market import Market, require_market
from leadline.features.extra import extra_digest
from leadline.features.sets import precompute_features
from leadline.forecast.own_models import estimator_named
from leadline.forecast.provenance import events_digest
from leadline.forecast.tables import with_forecasts
from leadline.research.executors import ExecutorConfig
from leadline.research.experiment import SPACE_PREFIX, Experiment
from leadline.runs.folder import RunFolder, RunKind, RunOutput
from leadline.runs.settings import READ_PREFIXES, Settings, duration_ns
from leadline.runs.versions import Document
from leadline.runtime.installation import require_extra
from leadline.runtime.messages import LeadlineError, note, warn
from leadline.trading.config import reads_forecasts
from leadline.trading.sweep import SweepSpec
from leadline.trading.trained_models import contract_of

_MUST_NOT_CHANGE = {
    "extra_sha256": "other extra features or forecasts",
    "estimator": "other parameters",
    "strategy_sha256": "other code in its strategy",
    "sweep": "another --sweep",
}


class ResearchRequest:
    """What to run, where, and into which folder: all that can be checked before the data is read."""

    def __init__(
        self,
        kind: RunKind,
        folder: RunFolder | None,
        settings: Settings,
        steps: object,
        seed: object,
        device: str,
        workers: object,
        ray: object,
        resume: bool,
        force: bool,
        inputs: Sequence[object] = (),
        forecasts: object = None,
        sweep: SweepSpec | None = None,
    ) -> None:
        self._forecasts, self.notices = forecasts, list[str]()
        self.kind = kind
        self.resume = resume  # a study in a database can resume without a folder
        self.force = force
        if kind == "study":
            require_extra("tune", "Tuning", "optuna", "cmaes", "sqlalchemy", "psycopg")
        self.output = RunOutput(
            kind, folder, resume and bool(folder or kind == "validation"), force, [*inputs, forecasts]
        )
        self.folder = self.output.folder
        settings = {**self.output.stored_settings(), **settings}
        self.space = {name: value for name, value in settings.items() if name.startswith(SPACE_PREFIX)}
        fixed = {name: value for name, value in settings.items() if not name.startswith(SPACE_PREFIX)}
        self.experiment = Experiment.of(fixed, steps, seed, has_table=forecasts is not None).with_sweep(sweep)
        self.executor = ExecutorConfig.checked(device, workers, ray, learns=self.experiment.uses_earlier_data)

    def prepare_market(self, market: Market) -> Market:
        """Returns the market with its features, so that every fold gets the same ones, cached or not."""
        require_market(market)
        contract_of(market, config := self.experiment.backtest_config(), [])
        if self._forecasts is not None:
            latency_ns = duration_ns(config.costs.latency) if reads_forecasts(self.experiment.strategy) else None
            market, self.notices = with_forecasts(market, self._forecasts, latency_ns)
        own = self.experiment.own_strategy
        return (
            precompute_features(market)
            if self.experiment.learns or (own and own.features)
            else market.window(0, len(market))
        )

    def warn_of_unused(self, *prefixes: str) -> None:
        """Warns of the user's settings that have one of these prefixes, or that the experiment never reads."""
        if not self.experiment.uses_earlier_data:
            prefixes += "walk.window", "walk.embargo"
        if unused := [name for name in (*self.experiment.user_settings, *self.space) if name.startswith(prefixes)]:
            warn(f"These settings have no effect on a {self.kind} of {self.experiment.name}: {', '.join(unused)}.")

    @contextmanager
    def advising_resume(self, has_saved_work: Callable[[], bool]) -> Iterator[None]:
        """Tells the user how to go on, if an error or Ctrl-C stops the block after some work was saved."""
        advice = f"Finished work is kept: repeat the command with --resume{', and no --force' if self.force else ''}."
        try:
            yield
        except LeadlineError as error:
            if not has_saved_work():
                raise
            raise LeadlineError(f"{error} {advice}") from None
        except KeyboardInterrupt:
            if has_saved_work():
                note(f"Stopped. {advice}")
            elif (destination := self.output.destination) and destination.metrics.exists():
                note(f"Stopped before any job was done. {destination.path} still holds the earlier run.")
            raise


def fingerprint(market: Market, experiment: Experiment) -> Document:
    """Returns the data's identity and the settings, which are stored to check a resumed run against."""
    instrument, files = market.instrument, [vars(source) for source in market.sources]
    terms = [instrument.tick_nanos, instrument.lot_nanos, instrument.multiplier]
    ignored = *READ_PREFIXES, "tune.trials"
    return {
        "data": {"symbol": market.symbol, "files": files, "events_sha256": events_digest(market), "terms": terms},
        "extra_sha256": extra_digest(market),
        "estimator": repr(estimator_named(str(experiment.settings.get("model.name")))),
        "strategy_sha256": experiment.strategy_sha256,
        "sweep": experiment.sweep or None,
        "settings": {name: value for name, value in experiment.settings.items() if not name.startswith(ignored)},
    }


def require_same_fingerprint(where: str, stored: Document, current: Document, may_differ: tuple[str, ...]) -> None:
    """Raises if the data or a setting has changed, except for settings with a prefix in `may_differ`."""
    if any(stored["data"][name] != current["data"][name] for name in ("events_sha256", "terms")):
        raise LeadlineError(f"{where}: cannot resume, since it began on other data. Give it the same files.")
    for key, what in _MUST_NOT_CHANGE.items():
        if stored.get(key, "None" if key == "estimator" else None) != current[key]:
            raise LeadlineError(f"{where}: cannot resume, since it began with {what}.")
    for name, began in stored["settings"].items():
        if (value := current["settings"].get(name)) != began and not name.startswith(may_differ):
            raise LeadlineError(
                f"{where}: cannot resume with {name} = {value}, since it began with "
                f"{'the default' if began is None else began}. Give the same settings, or start again with --force."
            )
