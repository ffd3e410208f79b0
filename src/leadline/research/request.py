"""What a validation and a study both settle first, and how both know their own work when they resume."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from leadline.data.market import Market, require_market
from leadline.features.sets import precompute_features
from leadline.forecast.provenance import events_digest
from leadline.research.executors import ExecutorConfig
from leadline.research.experiment import Experiment
from leadline.runs import settings
from leadline.runs.folder import RunFolder, RunKind
from leadline.runs.settings import READ_PREFIXES
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError, warn
from leadline.runtime.installation import require_extra
from leadline.trading.config import BacktestConfig
from leadline.trading.trained_models import contract_of

SPACE = "space."


@dataclass(frozen=True)
class ResearchRequest:
    """All that can be checked before the data is read."""

    subject: Experiment
    space: Mapping[str, Any]  # what the user said of it, without `space.`
    place: ExecutorConfig
    folder: RunFolder | None
    resume: bool
    force: bool

    @classmethod
    def checked(
        cls,
        kind: RunKind,
        folder: RunFolder | None,
        given: Mapping[str, Any],
        steps: object,
        seed: object,
        device: str,
        workers: object,
        ray: object,
        *,
        resume: bool,
        force: bool,
    ) -> "ResearchRequest":
        if folder:
            folder.require_writable(kind, resume=resume, force=force)
            if resume and folder.config.exists():
                given = settings.read_toml(folder.config) | dict(given)
        subject = Experiment.of({name: own for name, own in given.items() if not name.startswith(SPACE)}, steps, seed)
        space = {name.removeprefix(SPACE): own for name, own in given.items() if name.startswith(SPACE)}
        return cls(
            subject,
            space,
            ExecutorConfig.checked(device, workers, ray, learns=subject.kind != "script"),
            folder,
            resume,
            force,
        )

    def warn_of_idle(self, work: str, *starts: str) -> None:
        """Of given settings whose names start with one of `starts`, or that the subject never reads."""
        unread = starts + ("walk.window", "walk.embargo") * (self.subject.kind == "script")
        given = *self.subject.given, *(SPACE + name for name in self.space)
        if idle := [name for name in given if name.startswith(unread)]:
            warn(f"These settings have no effect on a {work} of {self.subject.name}: {', '.join(idle)}.")


def require_tuning() -> None:
    require_extra("tune", "Tuning", "optuna", "cmaes", "sqlalchemy", "psycopg")


def prepared(market: Market, subject: Experiment) -> Market:
    """With its features, so that every fold meets the same ones, whether or not they came from the cache."""
    require_market(market)
    contract_of(market, subject.part(BacktestConfig), [])
    return market.window(0, len(market)) if subject.kind == "script" else precompute_features(market)


def identity(market: Market, subject: Experiment) -> dict[str, Any]:
    """What must stay the same for finished work to count."""
    instrument, files = market.instrument, [vars(source) for source in market.sources]
    terms = [instrument.tick_nanos, instrument.lot_nanos, instrument.multiplier]
    return {
        "data": {"symbol": market.symbol, "files": files, "events_sha256": events_digest(market), "terms": terms},
        "settings": {
            name: own for name, own in subject.settings.items() if not name.startswith((*READ_PREFIXES, "tune.trials"))
        },
    }


def require_same(where: str, before: Mapping[str, Any], now: Mapping[str, Any], free: tuple[str, ...]) -> None:
    """Settings whose names start with one of `free` may differ."""
    if any(before["data"][name] != now["data"][name] for name in ("events_sha256", "terms")):
        raise LeadlineError(f"{where}: cannot resume, since it began on other data. Give it the same files.")
    for name, began in before["settings"].items():
        if (value := now["settings"].get(name)) != began and not name.startswith(free):
            raise LeadlineError(
                f"{where}: cannot resume with {name} = {value}, since it began with "
                f"{'the default' if began is None else began}. Give the same settings, or start again with --force."
            )


@contextmanager
def resumable(folder: RunFolder | None, is_kept: Callable[[], bool]) -> Iterator[None]:
    """If the work stops, and `is_kept()` says that some is finished, tell the user."""
    advice = "Finished work is kept: repeat the command with --resume."
    try:
        yield
    except LeadlineError as error:
        if not is_kept():
            raise
        raise LeadlineError(f"{error} {advice}") from None
    except KeyboardInterrupt:
        if is_kept():
            note(f"Stopped. {advice}")
        elif folder and folder.metrics.exists():
            note(f"Stopped before any job was done. {folder.path} still holds the earlier run.")
        raise
