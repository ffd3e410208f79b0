"""Settings for reading and splitting data."""

import datetime
from decimal import Decimal
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from leadline.runtime.settings import Duration, Section

Step = Annotated[Decimal, Field(ge=Decimal("1e-9"), le=10**9)]


class DataConfig(Section):
    symbol: str | None = None
    publisher: int | None = None
    format: Literal["dbn", "csv", "lobster"] | None = None
    tick_size: Step | None = None
    lot_size: Step | None = None
    max_events: int | None = Field(default=None, ge=1)
    max_gap: Duration = "30min"
    date: datetime.date | None = None
    fixed_point: bool | None = None
    decimal: Literal[".", ","] | None = None


class SplitConfig(Section):
    validation: float = Field(default=0.15, gt=0, lt=1)
    test: float = Field(default=0.25, gt=0, lt=1)

    @model_validator(mode="after")
    def _leave_some_to_train_on(self) -> Self:
        if self.validation + self.test >= 1:
            raise ValueError("validation and test must add up to less than 1")
        return self
