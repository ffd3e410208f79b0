"""Settings for reading, caching and splitting data. docs/settings.md explains each."""

import datetime
import re
from decimal import Decimal
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, model_validator

from leadline.data.clock import MIN_EPOCH_COUNT, Hours, parse_time_ns, time_zone
from leadline.runs.settings import Config, Duration, PositiveDuration, Section, Size, as_list, parsed_by

DEFAULT_LATENCY = "1ms"  # of scores and of orders


def _as_iso(value: Any) -> Any:
    if isinstance(value, Integral) and MIN_EPOCH_COUNT["ns"] <= int(value) < 2**63:  # as in `market.ts`
        return str(np.datetime_as_string(np.datetime64(int(value), "ns"), timezone="UTC"))
    return value.isoformat() if isinstance(value, datetime.date) else value


def _as_columns(value: Any) -> Any:
    """Expands a range such as `4-13` into column numbers."""
    if isinstance(value, str) and (match := re.fullmatch(r"\s*(\d{1,4})\s*-\s*(\d{1,4})\s*", value)):
        first, last = int(match[1]), int(match[2])
        return list(range(first, last + 1) if first <= last else range(first, last - 1, -1))
    return as_list(value)


Step = Annotated[Decimal, Field(ge=Decimal("1e-9"), le=10**9)]
Multiplier = Annotated[float, Field(ge=1e-12, le=1e12)]
Moment = Annotated[str, BeforeValidator(_as_iso), parsed_by(parse_time_ns)]
Format = Literal[
    "dbn",
    "json",
    "csv",
    "parquet",
    "feather",
    "tardis",
    "lobster",
    "binance",
    "bybit",
    "okx",
    "coinbase",
    "kraken",
    "hftbacktest",
]
TimeUnit = Literal["s", "ms", "us", "ns"]
Columns = Annotated[tuple[str, ...], BeforeValidator(_as_columns)]


class DataConfig(Section):
    symbol: str | None = None
    default_symbol: str | None = None
    publisher: str | None = None
    format: Format | None = None
    tick_size: Step | None = None
    lot_size: Step | None = None
    multiplier: Multiplier | None = None
    max_events: int | None = Field(default=None, ge=1)
    start: Moment | None = None
    end: Moment | None = None
    hours: Annotated[str, parsed_by(Hours.parse)] | None = None
    max_gap: PositiveDuration | None = None
    date: datetime.date | None = None
    fixed_point: bool | None = None
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None
    year_first: bool | None = None
    clock: Annotated[str, Field(pattern=r"^HHMM(SS[a-z]{0,9})?$")] | None = None
    time_unit: TimeUnit | None = None
    timezone: Annotated[str, parsed_by(time_zone)] | None = None
    bar_stamp: Literal["open", "close"] | None = None
    bar_interval: Duration | None = None
    merge_quotes: bool = True
    order_counts: bool = False
    max_dropped: float = Field(default=0.25, ge=0, le=1)
    workers: int | None = Field(default=None, ge=1, le=256)

    @model_validator(mode="after")
    def _start_before_end(self) -> Self:
        if self.start and self.end and parse_time_ns(self.start) >= parse_time_ns(self.end):
            raise ValueError("start must be before end, which is itself left out")
        return self


class ColumnsConfig(Section):
    """Which column of a table holds each field: by name, or by number from 1."""

    time: str | None = None
    date: str | None = None
    time_offset: str | None = None
    time_offset_unit: TimeUnit | None = None
    symbol: str | None = None
    exchange: str | None = None
    bid_price: Columns | None = None
    bid_size: Columns | None = None
    ask_price: Columns | None = None
    ask_size: Columns | None = None
    open: str | None = None
    high: str | None = None
    low: str | None = None
    close: str | None = None
    volume: str | None = None

    def mapped(self) -> list[tuple[str, str]]:
        """Returns each column that is mapped, after its role."""
        given = {role: value for role, value in self if value and role != "time_offset_unit"}
        return [(role, column) for role, value in given.items() for column in np.atleast_1d(value).tolist()]


class CacheConfig(Section):
    enabled: bool = True
    dir: Path | None = None
    max_size: Size | None = None


class ReadConfig(Section):
    data: DataConfig = DataConfig()
    columns: ColumnsConfig = ColumnsConfig()
    cache: CacheConfig = CacheConfig()


class SplitConfig(Section):
    validation: float = Field(default=0.15, gt=0, lt=1)
    test: float = Field(default=0.25, gt=0, lt=1)
    test_from: Moment | None = None

    @model_validator(mode="after")
    def _leave_training_data(self) -> Self:
        if self.validation + self.test >= 1:
            raise ValueError("validation and test must add up to less than 1")
        return self


class TunedConfig(Section):
    """The record of the study that chose these settings."""

    until: Moment | None = None  # it saw the events before this
    passages: str | None = Field(default=None, pattern=r"^([0-9a-f]{16}:[0-8]?\d{1,18}( |$))*$")  # to know a copy
    trials: int | None = Field(default=None, ge=1, le=10**12)
    correlation: float | None = Field(default=None, ge=0, le=1)  # the mean correlation of the trials' returns
    overfitting: float | None = Field(default=None, ge=0, le=1)

    @property
    def until_ns(self) -> int:
        return parse_time_ns(self.until) if self.until else 0


def with_latest_tuning(config: Config, *others: TunedConfig) -> Config:
    """Returns the config with the latest tuning: what builds on tuned runs has seen all that their studies saw."""
    latest = max([dict(config)["tuned"], *others], key=lambda tuned: tuned.until_ns)
    return config.model_copy(update={"tuned": latest})


class Period:
    def __init__(self, config: DataConfig) -> None:
        self.start_ns = parse_time_ns(config.start) if config.start else -1
        self.end_ns = parse_time_ns(config.end) if config.end else 2**63 - 1
        self._hours = Hours.parse(config.hours) if config.hours else None

    def outside(self, ts: NDArray[np.int64]) -> dict[str, NDArray[np.bool_]]:
        """Returns which times are left out, for each reason."""
        reasons = {"outside_dates": (ts < self.start_ns) | (ts >= self.end_ns)}
        return reasons | {"outside_hours": ~self._hours.contain(ts)} if self._hours else reasons
