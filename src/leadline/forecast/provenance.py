"""What a run was trained on, so that those events are never scored, and what it hands to a run that starts from it.

File hashes alone would miss a file that was unpacked, converted or cut. So a run also keeps digests of some of its
events, each a time with the best bid and ask or the bar, from which no price can be read back. Its passages' digests
hold no times, and so find a copy with other dates.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from leadline.data.grid import is_tick_uncertain
from leadline.data.io.file_names import listed
from leadline.data.market import SYNTHETIC_SYMBOL, Market, SourceFile, iso
from leadline.features.extra import Extra, ExtraColumn
from leadline.features.labels import Horizon
from leadline.features.splits import Split
from leadline.forecast.passages import Passages, choose_passages, common_shift_ns, find_copies, top_units
from leadline.runs.folder import RunFolder
from leadline.runs.versions import Document
from leadline.runtime.files import parsing
from leadline.runtime.messages import LeadlineError, note, warn
from leadline.runtime.threads import chunks, thread_map

_LANDMARKS = 512
_MIN_SHIFTED_LANDMARKS = 8
_DIGEST_CHUNK_ROWS = 1 << 18  # stored digests depend on it


@dataclass(frozen=True)
class Provenance:
    """The data behind a run's weights. The manifest stores it under `data`, by these field names."""

    symbol: str
    publisher: str
    tick_nanos: int  # the tick that the features count in
    lot_nanos: int
    multiplier: float | None
    venue: str
    depth: int  # levels of the book
    trading: float  # trades per event
    gap_ns: int
    files: tuple[SourceFile, ...]
    events: int
    events_sha256: str
    first_ts: int
    validation_from_ts: int
    test_from_ts: int
    landmarks: dict[str, str]  # digests of evenly spread events, by their time
    earlier: tuple["Provenance", ...] = ()  # the runs that this one was built on, oldest first
    # Runs of format version 1 lack the rest.
    passages: Passages = field(default_factory=dict, compare=False)
    validation_from: int = field(default=0, compare=False)  # the events at `validation_from_ts` and `test_from_ts`
    test_from: int = field(default=0, compare=False)
    spread_nanos: int | None = field(default=None, compare=False)  # the least real spread; 0 if prices lay on no grid
    has_sizes: bool = True
    widens_locked: bool = False
    sample_ns: int = field(default=0, compare=False)
    is_inverse: bool = False
    has_merged_quotes: bool = False
    # Of a run on several instruments: the others, and how this one's extra features are scaled.
    peers: tuple["Provenance", ...] = ()
    extra: Extra = ()

    @classmethod
    def of(cls, market: Market, split: Split, tick_nanos: int, parent: "Provenance | None" = None) -> Self:
        """Describes a new run on this market. `parent` is the run whose weights or forecasts it starts from."""
        test_start, instrument = split.test.start, market.instrument
        landmarks = np.unique(np.linspace(0, test_start - 1, _LANDMARKS).astype(np.int64))
        return cls(
            symbol=market.symbol,
            publisher=instrument.publisher,
            tick_nanos=tick_nanos,
            lot_nanos=instrument.lot_nanos,
            multiplier=instrument.multiplier if instrument.has_multiplier else None,
            venue=market.venue,
            depth=market.depth(test_start),
            trading=int(np.searchsorted(market.tape.event, test_start)) / test_start,
            gap_ns=market.gap_ns,
            files=market.sources,
            events=len(market),
            events_sha256=events_digest(market),
            first_ts=int(market.ts[0]),
            validation_from_ts=int(market.ts[split.validation.start]),
            test_from_ts=int(market.ts[test_start]),
            landmarks={str(market.ts[event]): _event_digest(market, event, market.ts[event]) for event in landmarks},
            earlier=parent.lineage if parent else (),
            passages=choose_passages(market, test_start),
            validation_from=int(split.validation.start),
            test_from=int(test_start),
            spread_nanos=instrument.spread_ticks * instrument.tick_nanos,
            has_sizes=instrument.has_sizes,
            widens_locked=instrument.widens_locked,
            sample_ns=market.sample_ns,
            is_inverse=instrument.is_inverse,
            has_merged_quotes="best_quotes_merged" in market.counts,
        )

    @classmethod
    def from_json(cls, stored: Document) -> Self:
        fields = dict(stored)
        fields["files"] = tuple(SourceFile(**file) for file in stored["files"])
        fields["earlier"] = tuple(map(cls.from_json, stored["earlier"]))
        fields["peers"] = tuple(map(cls.from_json, stored.get("peers", ())))
        fields["extra"] = tuple(map(ExtraColumn._make, stored.get("extra", ())))
        return cls(**fields)

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        with parsing(folder.manifest):
            return cls.from_json(folder.read_manifest()["data"])

    def to_json(self) -> Document:
        return asdict(self)

    @property
    def lineage(self) -> tuple["Provenance", ...]:
        """Every run that the weights have learned from, oldest first and this one last."""
        return *self.earlier, replace(self, earlier=())

    @property
    def instruments(self) -> tuple["Provenance", ...]:
        return replace(self, peers=()), *self.peers

    @property
    def symbols(self) -> list[str]:
        return [run.symbol for run in self.instruments]

    @property
    def learned_until_ts(self) -> int:
        return max(min(member.test_from_ts for member in run.instruments) for run in self.lineage)

    def of_symbol(self, symbol: str) -> "Provenance":
        """Returns the record of this instrument, or the first's if the run did not learn from it."""
        return next((peer for peer in self.peers if peer.symbol == symbol), self)

    def extra_of(self, symbol: str) -> Extra:
        """Returns how a run on several instruments scaled this one's extra features, if it learned from it."""
        return self.of_symbol(symbol).extra if symbol in self.symbols else ()

    def for_live(self, symbol: str | None, tick_size: object, lot_size: object) -> "Provenance":
        """Returns the record of the one instrument that a stream or a paper account is for."""
        if not self.peers or symbol in self.symbols:
            return replace(self.of_symbol(symbol or ""), peers=())
        known = f"The run learned from {listed(self.symbols)}"
        if symbol is None and self.extra:
            raise LeadlineError(f"{known}, each with its own scale for your features. Name one: --symbol or symbol=.")
        for name, given in ("tick", tick_size), ("lot", lot_size):
            if not given and (symbol or len({getattr(run, f"{name}_nanos") for run in self.instruments}) > 1):
                raise LeadlineError(
                    f"{known}. Name one of them (--symbol or symbol=), or give the "
                    f"instrument's {name} size (--{name}-size or {name}_size=)."
                )
        return replace(self, symbol=symbol or "The instrument", multiplier=None, is_inverse=False, peers=(), extra=())

    def tick_nanos_for(self, market: Market) -> int | None:
        """Returns the run's tick where it overrules the market's: a short file can show too coarse a tick."""
        run = self.of_symbol(market.symbol)
        inherits = market.symbol == run.symbol and (is_tick_uncertain(market) or run.spread_nanos == 0)
        return run.tick_nanos if inherits else None

    def seen_events(self, market: Market) -> slice:
        """Returns the range of the market that spans the lineage's training and validation parts."""
        return span_of(
            [run._learned_from(market, lambda own: (own.test_from_ts, own.test_from)) for run in self.lineage]
        )

    def training_events(self, market: Market) -> slice:
        """Returns the range of the market that spans the lineage's training parts alone."""
        return span_of(
            [
                run._learned_from(market, lambda own: (own.validation_from_ts, own.validation_from))
                for run in self.lineage
            ]
        )

    def leave_out_seen(self, market: Market) -> slice:
        """Returns `seen_events`, and tells the user how many those are. Raises if no other event is left."""
        seen = self.seen_events(market)
        count = seen.stop - seen.start
        by_others = (
            ", or from other instruments at the time" if self.peers and market.symbol not in self.symbols else ""
        )
        if count == len(market):
            raise LeadlineError(
                f"The run learned from all of these events{by_others}, so their scores would mean nothing. "
                f"Give data from {iso(self.learned_until_ts)} on."
            )
        if count:
            others = ", or its earlier runs did, or that lie between those" if self.earlier else ""
            note(f"Leaving out {count:,} events that the run learned from{by_others or others}.")
        return seen

    def look_ahead_notice(self, market: Market) -> str | None:
        """Returns a warning if some of the market's unseen events are older than what the run learned from."""
        seen, until_ts = self.seen_events(market), self.learned_until_ts
        count = seen.stop - seen.start
        # The run's own data may have been given another date, so there an event's position counts and not its time.
        older = seen.start if count and not self.earlier else np.searchsorted(market.ts, until_ts) - count
        if older <= 0 or market.synthetic or self.symbol == SYNTHETIC_SYMBOL:
            return None
        return (
            f"{older:,} of the scored events lie before {iso(until_ts)}, up to which the run learned. Live use could "
            "not have had its weights then, so the scores may flatter it."
        )

    def require_same_events(self, markets: Sequence[Market], run: Path) -> None:
        if list(map(events_digest, markets)) != [member.events_sha256 for member in self.instruments]:
            raise LeadlineError(f"{run}: cannot resume, since the run began on other data. Give it the same files.")

    def check_quotes_alike(self, market: Market) -> None:
        if "best_quotes_merged" in market.counts and not self.of_symbol(market.symbol).has_merged_quotes:
            warn(
                "The run learned from data with no best quotes merged in, and these have them, so its horizons in "
                "events are shorter here. Read them with data.merge_quotes=false, or train again."
            )
        if market.instrument.has_sizes != self.has_sizes:
            learned, given = ("with", "none") if self.has_sizes else ("without", "them")
            raise LeadlineError(
                f"The run learned from quotes {learned} sizes, and these of {market.symbol} have {given}, so its "
                "features would mean something else. Train a run on this kind of data."
            )

    def require_unseen_test(self, market: Market, split: Split) -> None:
        """Raises if this run, whose weights a new one is to start from, learned from the new run's test part."""
        seen, test_ts = self.seen_events(market), market.ts[split.test.start]
        if seen.stop > split.test.start:
            raise LeadlineError(
                f"The run to start from learned from events up to {iso(market.ts[seen.stop - 1])}, and the test part "
                f"starts at {iso(test_ts)}, so its scores would mean nothing. Give later data, or a later --test-from."
            )
        if self.training_events(market).stop > split.validation.start:
            warn("The run to start from was trained on some of this validation part, which will favour its weights.")
        if self.learned_until_ts > test_ts and not market.synthetic:
            warn(f"The run to start from learned up to {iso(self.learned_until_ts)}, later than this test part starts.")

    def _learned_from(self, market: Market, end_of: Callable[["Provenance"], tuple[int, int]]) -> slice:
        """Returns the events up to a cut, given as its time and its event. A run on several instruments has learned
        what moved them all in its period, so that is left out of any market.
        """
        if not self.peers:
            return self._locate(market, *end_of(self))
        runs = self.instruments
        times = min(run.first_ts for run in runs), min(end_of(run)[0] for run in runs)
        located = [run for run in runs if run.symbol == market.symbol] or runs
        period = slice(*np.searchsorted(market.ts, times).tolist())
        return span_of([period, *(run._locate(market, *end_of(run)) for run in located)])

    def _locate(self, market: Market, until_ts: int, until: int) -> slice:
        """Returns where this run's own events before a time, which is that of the event `until`, lie in the market."""
        by_time = known = slice(0, 0)
        if (shift_ns := self._shift_ns(market)) is not None:
            times = np.array([self.first_ts, until_ts, self.test_from_ts]) + shift_ns
            start, stop, test_start = np.searchsorted(market.ts, times).tolist()
            by_time, known = slice(start, stop), slice(start, test_start)
        return span_of([by_time, find_copies(self.passages, until, market, known)]) if self.passages else by_time

    def _shift_ns(self, market: Market) -> int | None:
        """Returns how much later the market's times are than this run's, if it is known as a copy."""
        first_ts = {file.sha256: file.first_ts for file in self.files}
        # The same file may have been given another date or time zone.
        shifts = [file.first_ts - first_ts[file.sha256] for file in market.sources if file.sha256 in first_ts]
        if shifts and market.symbol == self.symbol:
            return shifts[0]
        if (matches := self._landmarks_match(market, 0)) and np.mean(matches) >= 0.5:
            return 0
        if self.passages:
            return common_shift_ns(self.passages, market)
        # Without passages, a copy with other dates is known if it starts with the run's first event.
        matches = self._landmarks_match(market, int(market.ts[0]) - self.first_ts)
        is_copy = len(matches) >= _MIN_SHIFTED_LANDMARKS and np.mean(matches) >= 0.9
        return int(market.ts[0]) - self.first_ts if is_copy else None

    def _landmarks_match(self, market: Market, shift_ns: int) -> list[bool]:
        """Returns, for each landmark at whose shifted time the market has events, whether one of them matches it."""
        matches = []
        for ts, digest in self.landmarks.items():
            if same_time := range(*np.searchsorted(market.ts, [int(ts) + shift_ns, int(ts) + shift_ns + 1])):
                matches.append(any(_event_digest(market, event, int(ts)) == digest for event in same_time))
        return matches


def span_of(ranges: Sequence[slice]) -> slice:
    """Returns the smallest range of events that covers all of these, ignoring the empty ones."""
    filled = [part for part in ranges if part.start < part.stop]
    return slice(min(part.start for part in filled), max(part.stop for part in filled)) if filled else slice(0, 0)


def events_digest(market: Market) -> str:
    """Returns the SHA-256 of the SHA-256s of each column's chunks, which lets all cores share the work."""
    trades = market.tape
    columns = (
        market.ts,
        market.values,
        market.segment_starts,
        trades.event,
        trades.price_nanos,
        trades.size,
        trades.side,
    )
    blocks = [column[rows] for column in columns for rows in chunks(len(column), _DIGEST_CHUNK_ROWS)]
    digests = thread_map(lambda block: hashlib.sha256(np.ascontiguousarray(block).data).digest(), blocks)
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _event_digest(market: Market, event: int, ts: int) -> str:
    values = market.values[event, :, 0] if market.kind == "book" else market.values[event]
    top = [int(value) * unit for value, unit in zip(values, top_units(market), strict=True)]
    return hashlib.sha256(repr((int(ts), top)).encode()).hexdigest()[:4]


TELEMETRY_PREFIX = "signals."  # before the gauges' names among a forecaster's stored tensors


@dataclass(frozen=True)
class WarmStart:
    """A model's weights as NumPy arrays, so that a process can pass them on without importing PyTorch."""

    tensors: Mapping[str, NDArray[Any]]  # weights and telemetry, by the names under which the model stores them
    horizons: tuple[Horizon, ...] = ()  # a forecaster's
    provenance: Provenance | None = None  # a forecaster's
    extra: Extra = ()

    def under(self, prefix: str) -> dict[str, NDArray[Any]]:
        """Returns the tensors whose names start with the prefix, without it."""
        return {name.removeprefix(prefix): array for name, array in self.tensors.items() if name.startswith(prefix)}
