"""A user's own features: adding them to a market, and the feature set that gives them to a model.

Training also sees the market's mirror image. A column whose mirror image is undeclared therefore enters twice, once
as signed and once as unsigned, so that a model can learn a direction from it, a state of the market, or both.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from leadline.data import order_counts
from leadline.data.io.file_names import listed
from leadline.data.joining import Floats, as_of, join
from leadline.data.market import SIGNED, UNDECLARED, UNSIGNED, ExtraFeature, Float32Array, Market, iso
from leadline.features.resampled import require_bins_stamped_at_ends
from leadline.features.sets import CHUNK_EVENTS, FEATURE_SETS, FeatureSet, compute_features, feature_spec, standard_set
from leadline.runs.versions import Document
from leadline.runtime.messages import LeadlineError, note, warn
from leadline.runtime.threads import chunks, thread_map

FORECAST_PREFIX = "forecast."  # of the extra features that hold a table of forecasts
LIMIT = 50.0  # in units of a column's scale
_MAX_FITTED_EVENTS = 200_000
_TAIL = 0.001  # the share at each end that does not sway a column's centre and scale


def join_features(source: object, market: Market, wanted: Collection[str]) -> dict[str, Floats]:
    """Returns these columns of a table, or all, with a value for each event."""
    joined = join(source, market, "features", lambda name: name in wanted or not wanted)
    if len(steps := np.diff(ts := joined.ts)):
        held = int(np.count_nonzero(market.ts > ts[-1] + 10 * steps.max()))
        if held > len(market) / 10:
            warn(f"The table of features ends at {iso(ts[-1])}, so its last row holds for the last {held:,} events.")
    require_bins_stamped_at_ends(joined, market)
    return joined.columns


def declared(
    market: Market, columns: Mapping[str, Floats], signed: Collection[str] = (), unsigned: Collection[str] = ()
) -> dict[str, ExtraFeature]:
    """Returns the columns as features to add to the market, or raises if a name cannot be."""
    if unknown := [name for name in (*signed, *unsigned) if name not in columns]:
        raise LeadlineError(f"{unknown[0]!r} is none of the table's features: {listed(list(columns))}.")
    if both := sorted({*signed} & {*unsigned}):
        raise LeadlineError(f"{both[0]!r} is named as both signed and unsigned. Leave it out of one, or of both.")
    for name in columns:
        if name.startswith(FORECAST_PREFIX):
            raise LeadlineError(f"Names such as {name!r} are kept for a table of forecasts. Give the column another.")
        if name in market.extra or name in FEATURE_SETS[market.kind].names:
            owner = "an extra feature" if name in market.extra else "one of Leadline's features"
            raise LeadlineError(f"The market has {name!r} already, as {owner}. Give the column another name.")
    signs = dict.fromkeys(signed, SIGNED) | dict.fromkeys(unsigned, UNSIGNED)
    return {name: ExtraFeature(values, signs.get(name, UNDECLARED)) for name, values in columns.items()}


def features_of_other(market: Market, other: Market, name: str, delay_ns: int) -> dict[str, ExtraFeature]:
    """Returns the other market's features as last known at each event. After a gap's silence they are missing."""
    has_later_twin = np.append(np.diff(market.ts) == 0, False)  # of events at one time, only the last surely knows
    rows = np.searchsorted(other.ts, market.ts - delay_ns - has_later_twin, "right") - 1
    rows[market.ts - delay_ns - other.ts[rows] > other.gap_ns] = -1
    waits_ns = np.diff(other.ts)[~other.resets()[1:]]
    rows[is_over := market.ts - delay_ns > other.ts[-1] + waits_ns.max(initial=0)] = -1
    if rows.max() < 0:
        raise LeadlineError(
            f"{other.symbol} runs from {iso(other.ts[0])} to {iso(other.ts[-1])}, and {market.symbol} from "
            f"{iso(market.ts[0])} to {iso(market.ts[-1])}, so one says nothing of the other."
        )
    if (count := np.count_nonzero(is_over)) > len(market) / 10:
        warn(f"{other.symbol} ends at {iso(other.ts[-1])}, so its features are missing for the last {count:,} events.")
    standard, signs = compute_features(other), FEATURE_SETS[other.kind].sign_by_name
    own = {feature: ExtraFeature(standard[:, at], sign) for at, (feature, sign) in enumerate(signs.items())}
    known = {
        feature: ExtraFeature(as_of(values, rows), sign) for feature, (values, sign) in (own | {**other.extra}).items()
    }
    known["basis"] = ExtraFeature(as_of(other.mid, rows) - market.mid, UNDECLARED)  # it seldom centres on 0
    if (
        "basis" in other.extra
        or f"{name}." == FORECAST_PREFIX
        or any(f"{name}.{feature}" in market.extra for feature in known)
    ):
        raise LeadlineError(f"The features of {name!r} would clash with others of that name. Give another name.")
    return {f"{name}.{feature}": column for feature, column in known.items()}


def extra_digest(*markets: Market) -> str | None:
    digest = hashlib.sha256()
    for market in markets:
        for name, (values, sign) in market.extra.items():
            digest.update(repr((name, sign)).encode())
            digest.update(np.ascontiguousarray(values).data)
    return digest.hexdigest() if markets[0].extra else None


def require_same_extra(manifest: Document, run: object, *markets: Market) -> None:
    if manifest.get("extra_sha256") != extra_digest(*markets):
        raise LeadlineError(f"{run}: cannot resume, since it began with other extra features or forecasts.")


class ExtraColumn(NamedTuple):
    """How a run takes one extra feature. Its manifest stores these fields."""

    name: str
    sign: int
    centre: float
    scale: float


Extra = tuple[ExtraColumn, ...]


def fit_columns(market: Market, train: slice) -> Extra:
    """Centres and scales the market's extra features on the training part, so that their units do not matter."""
    columns = []
    for name, (values, sign) in market.extra.items():
        known = values[train][~np.isnan(values[train])]
        if not len(known):
            raise LeadlineError(
                f"The feature {name!r} has no value in the training part, which ends at "
                f"{iso(market.ts[train.stop - 1])}. Give earlier rows of it, or start the market later."
            )
        known = known[:: len(known) // _MAX_FITTED_EVENTS + 1].astype(np.float64)
        low, high = np.quantile(known, [_TAIL, 1 - _TAIL])
        known = known.clip(low, high) if low < high else known
        centre = 0.0 if sign == SIGNED else float(known.mean())
        scale = float(np.sqrt(np.square(known - centre).mean())) if np.ptp(known) else 0.0
        if not scale and "." not in name:  # another market's features may well be constant
            note(f"The feature {name!r} never varies in the training part, so nothing can be learned from it.")
        columns.append(ExtraColumn(name, sign, centre, scale))
    return tuple(columns)


class WithExtra(FeatureSet):
    """A built-in set with a user's features, which follow the standard ones and come before any levels."""

    def __init__(self, built_in: FeatureSet, extra: Extra) -> None:
        self.built_in, self.extra = built_in, extra
        self.kind, self.version, self.baseline_feature = built_in.kind, built_in.version, built_in.baseline_feature
        inputs = []
        for index, (name, sign, _, _) in enumerate(extra):
            inputs += [(index, name, sign)] if sign else [(index, name, UNSIGNED), (index, f"{name} (signed)", SIGNED)]
        start, own = len(standard_set(self.kind, self.version)), list(built_in.sign_by_name.items())
        self.place = slice(start, start + len(inputs))  # of these inputs among the columns
        self.sign_by_name = dict(own[:start] + [(name, sign) for _, name, sign in inputs] + own[start:])
        if len(self) < len(own) + len(inputs):
            raise LeadlineError("An extra feature has the name of one that this model reads already. Rename it.")
        self.sources = [index for index, _, _ in inputs]  # of each input, in `extra`
        self.centres = [extra[index].centre for index in self.sources]
        self.inverse_scales = [extra[index].scale and 1 / extra[index].scale for index in self.sources]

    def values_of(self, market: Market, rows: slice) -> NDArray[np.float64]:
        """Returns [events, extra features], or raises if the market lacks one."""
        require_extra_features(market, self.extra)
        return np.stack([market.extra[column.name].values[rows] for column in self.extra], 1, dtype=np.float64)

    def merged(self, built_in: Float32Array, values: NDArray[np.float64]) -> Float32Array:
        """Returns the model's inputs. A missing value becomes its centre. A live stream does the same natively."""
        scaled = (values[:, self.sources] - self.centres) * self.inverse_scales
        scaled = np.nan_to_num(scaled.clip(-LIMIT, LIMIT), copy=False)
        start = self.place.start
        return np.concatenate([built_in[:, :start], scaled, built_in[:, start:]], 1, dtype=np.float32)

    def compute(self, market: Market, tick_nanos: int | None = None) -> Float32Array:
        built_in, out = self.built_in.compute(market, tick_nanos), np.empty((len(market), len(self)), np.float32)

        def fill(rows: slice) -> None:
            out[rows] = self.merged(built_in[rows], self.values_of(market, rows))

        thread_map(fill, chunks(len(market), CHUNK_EVENTS))
        return out


def with_extra(built_in: FeatureSet, extra: Extra) -> FeatureSet:
    return WithExtra(built_in, extra) if extra else built_in


def extra_of(features: FeatureSet) -> Extra:
    return features.extra if isinstance(features, WithExtra) else ()


def scaled_as(features: FeatureSet, extra: Extra) -> FeatureSet:
    """Returns the set with one instrument's own centres and scales for its extra features, if there are any."""
    return WithExtra(features.built_in, extra) if extra and isinstance(features, WithExtra) else features


def without_levels(features: FeatureSet) -> FeatureSet:
    """Returns the leading columns, which the baselines read."""
    return with_extra(standard_set(features.kind, features.version), extra_of(features))


def feature_manifest(features: FeatureSet) -> Document:
    built_in = features.built_in if isinstance(features, WithExtra) else features
    return {"features": feature_spec(built_in), "extra_features": [column._asdict() for column in extra_of(features)]}


def stored_extra(manifest: Document) -> Extra:
    return tuple(ExtraColumn(**fields) for fields in manifest.get("extra_features", ()))


def columns_by_feature(features: FeatureSet) -> dict[str, list[int]]:
    """Returns where each feature lies among the inputs. One whose mirror image is undeclared has two places."""
    names = list(features.names)
    if isinstance(features, WithExtra):
        names[features.place] = [features.extra[index].name for index in features.sources]
    return {name: [at for at, other in enumerate(names) if other == name] for name in names}


def require_extra_features(market: Market, extra: Extra) -> None:
    if missing := [column.name for column in extra if column.name not in market.extra]:
        advice = "market.with_features(...) or --features"
        if missing[0].startswith(FORECAST_PREFIX):
            advice = "forecasts= or --forecasts"
        elif missing == list(order_counts.SIGN_BY_NAME):
            advice = "the setting data.order_counts=true"
        elif (other := missing[0].partition(".")[0]) and f"{other}.basis" in missing:
            advice = f'market.with_market(..., name="{other}") or --with-market {other}=FILE'
        raise LeadlineError(
            f"The run learned from extra features that {market.symbol} lacks here: {listed(missing)}. Add them with "
            f"{advice}."
        )


def checked_values(features: ArrayLike | None, names: Sequence[str], *rows: int) -> NDArray[np.float64]:
    """Returns the `features` of a live call, as [*rows, features]."""
    if names and {*names} <= {*getattr(features, "columns", ())}:
        features = features[list(names)]  # type: ignore[index, call-overload]
    with suppress(TypeError, ValueError):
        values = np.zeros((*rows, 0)) if features is None else np.asarray(features, np.float64)
        if values.shape == (*rows, len(names)) and not np.isinf(values).any():
            return values
    if not names:
        raise LeadlineError("The run learned from no extra features. Leave `features` out.")
    each = f", for each of {rows[0]:,} instruments" if rows else ""
    raise LeadlineError(f"`features` must be a number or NaN for each of {', '.join(names)}{each}.")
