"""The stretch of time that the user asked for."""

from leadline.data.clock import Hours, moment_ns
from leadline.data.config import DataConfig
from leadline.data.market import MISSING, Ints, Mask


class Period:
    def __init__(self, config: DataConfig) -> None:
        self.start_ns = moment_ns(config.start) if config.start else -1
        self.end_ns = moment_ns(config.end) if config.end else MISSING
        self._hours = Hours.parse(config.hours) if config.hours else None

    def outside(self, ts: Ints) -> dict[str, Mask]:
        """By reason."""
        reasons = {"outside_dates": (ts < self.start_ns) | (ts >= self.end_ns)}
        return reasons | {"outside_hours": ~self._hours.contain(ts)} if self._hours else reasons
