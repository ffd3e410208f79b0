"""A trained forecaster, and loading one from its run."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from leadline.data.features import FEATURE_SETS, compute_features
from leadline.data.grid import INFERRED
from leadline.data.labels import Horizon
from leadline.data.market import Market, iso
from leadline.forecast.config import ForecastConfig
from leadline.forecast.inference import Floats, network_terms, per_event
from leadline.forecast.linear import MOVE, RISE
from leadline.forecast.model import Model
from leadline.forecast.scores import score
from leadline.forecast.seen import seen_events
from leadline.runtime import settings
from leadline.runtime.console import note
from leadline.runtime.device import float32, seeded
from leadline.runtime.errors import LeadlineError, warn
from leadline.runtime.run_folder import RunFolder, load_tensors, reading, restore

KIND = "forecaster"


class Forecaster:
    """What `leadline.train` and `leadline.load` return.

    model = leadline.load("runs/es")
    table = model.predict(market)
    scores = model.evaluate(market)
    """

    def __init__(
        self, model: Model, config: ForecastConfig, trained_on: Mapping[str, Any], metrics: dict[str, Any]
    ) -> None:
        self._model, self._config, self._trained_on, self._metrics = model, config, trained_on, metrics

    def __repr__(self) -> str:
        return f"<Forecaster of {self._trained_on['symbol']} at horizons {list(self.horizons)}>"

    @property
    def horizons(self) -> tuple[Horizon, ...]:
        """Shortest first: counts of events, or durations such as "500ms"."""
        return self._model.horizons

    @property
    def metrics(self) -> dict[str, Any]:
        """The run's `metrics.json`: its scores on the test part."""
        return copy.deepcopy(self._metrics)

    @float32()
    def predict(self, market: Market) -> pa.Table:
        """One row per event: `ts`, `mid`, and `p_up_<h>` and `p_move_<h>` for each horizon.

        `p_up` is the chance of a rise given that the mid moves, and `p_move` the chance that it moves.

            table = model.predict(market)
            lean = table["p_move_30"].to_numpy() * (2 * table["p_up_30"].to_numpy() - 1)
        """
        model, features = self._model, self._features(market)
        terms = network_terms(model, features, market.resets())
        chances = per_event(lambda x, term: model.combine(x, term).sigmoid(), model.device, features, terms)
        columns = {"ts": pa.array(market.ts), "mid": pa.array(market.mid)}
        for name, output in ("p_up", RISE), ("p_move", MOVE):
            columns |= {f"{name}_{horizon}": pa.array(chances[:, h, output]) for h, horizon in enumerate(self.horizons)}
        return pa.table(columns, metadata={"symbol": market.symbol, "synthetic": str(market.synthetic).lower()})

    @float32()
    def evaluate(self, market: Market) -> dict[str, Any]:
        """Scores beside the baselines', on every event that the run did not learn from.

        scores = model.evaluate(leadline.read("next-day.dbn.zst"))
        scores["auc"]["30"], scores["baselines"]["logistic"]["auc"]["30"]
        """
        features = self._features(market)
        seen = seen_events(self._trained_on, market)
        skipped = seen.stop - seen.start
        test_from = self._trained_on["test_from_ts"]
        if skipped == len(market):
            raise LeadlineError(
                f"The run learned from all of these events, so their scores would mean nothing. "
                f"Give data from {iso(test_from)} on."
            )
        if skipped:
            note(f"Leaving out {skipped:,} events that the run learned from.")
        elif market.symbol == self._trained_on["symbol"] and not market.synthetic:
            start, stop = np.searchsorted(market.ts, [self._trained_on["first_ts"], test_from])
            if start < stop:
                warn(
                    f"These events are not the run's own, but {stop - start:,} of them fall within the time that "
                    f"it learned {market.symbol} from, so the scores may flatter it."
                )
        first = seen.stop if seen.start == 0 else 0
        terms = network_terms(self._model, features, market.resets(), first)
        scores = score(self._model, market, features, terms, first, seen, self._config.score.latency)
        return scores | {"seen_events": skipped}

    def _features(self, market: Market) -> Floats:
        require_market(market)
        if market.kind != self._model.features.kind:
            raise LeadlineError(
                f"The run learned from the kind of market {self._model.features.kind!r}, and {market.symbol} is of the "
                f"kind {market.kind!r}. Each kind has its own features, so train a run on this one."
            )
        # A short file can show too coarse a tick. For the run's own instrument, trust the run's.
        inherit = market.symbol == self._trained_on["symbol"] and market.instrument.origins.get("tick_size") == INFERRED
        return compute_features(market, self._trained_on["tick_nanos"] if inherit else None)


def require_market(market: object) -> None:
    if not isinstance(market, Market):
        raise LeadlineError(f"A market is needed, not a {type(market).__name__}. Get one from leadline.read(...).")


def checked_manifest(folder: RunFolder) -> dict[str, Any]:
    manifest = folder.read_manifest()
    with reading(folder.manifest):
        if manifest["kind"] != KIND:
            raise LeadlineError(f"{folder.path}: this is a run of the kind {manifest['kind']!r}, not a forecaster's.")
        current = FEATURE_SETS[manifest["features"]["kind"]]
        if manifest["features"]["fingerprint"] != current.fingerprint:
            raise LeadlineError(
                f"{folder.path}: the run learned from other features (version {manifest['features']['version']}) "
                f"than this Leadline computes (version {current.version}). Upgrade Leadline, or train again."
            )
    return manifest


@float32()
def load_forecaster(folder: RunFolder, device: torch.device, overrides: Mapping[str, Any]) -> Forecaster:
    folder.require_finished()
    manifest = checked_manifest(folder)
    config = settings.build(ForecastConfig, settings.read_toml(folder.config), overrides)
    with reading(folder.manifest), seeded(0, torch.device("cpu")):
        spans = dict(zip(manifest["horizons"], manifest["spans"], strict=True))
        model, trained_on = Model(config.model, FEATURE_SETS[manifest["features"]["kind"]], spans), manifest["data"]
    restore(folder.model, model.state_dict(), load_tensors(folder.model)[0])
    return Forecaster(model.to(device), config, trained_on, folder.read_metrics())
