"""Settings of a validation and of a study. docs/settings.md explains each."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from leadline.data.config import ReadConfig, SplitConfig, TunedConfig
from leadline.runs.settings import Section, duration_ns

Few = Annotated[int, Field(ge=1, le=1000)]


def _as_embargo(value: Any) -> int | str:
    if (text := str(value).strip()).isdecimal():
        return int(text)
    try:
        duration_ns(text)
    except ValueError:
        raise ValueError("give a count of events, or a duration such as 30min") from None
    return text


class WalkConfig(Section):
    folds: Few = 5
    seeds: Few | None = None
    window: Literal["expanding", "rolling"] = "expanding"
    embargo: Annotated[int | str, BeforeValidator(_as_embargo)] | None = None
    warm: bool = False
    tried: int = Field(default=0, ge=0, le=10**12)


class TuneConfig(Section):
    trials: int = Field(default=40, ge=1, le=10**6)
    sampler: Literal["tpe", "cma-es", "swarm"] = "tpe"
    batch: Few | None = None
    folds: Few = 3
    seeds: Few = 1
    objective: Literal["sharpe", "net_pnl", "auc"] = "sharpe"
    prune: bool = True
    default_space: bool = True

    @property
    def batch_size(self) -> int:
        return self.batch or (4 if self.sampler == "tpe" else 8)


class ResearchConfig(ReadConfig):
    split: SplitConfig = SplitConfig()
    tuned: TunedConfig = TunedConfig()
    walk: WalkConfig = WalkConfig()
    tune: TuneConfig = TuneConfig()
