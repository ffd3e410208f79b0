"""A finished backtest, in memory and in its folder."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from leadline.report.backtest import backtest_report
from leadline.runs.folder import RunFolder
from leadline.runtime.files import atomic_write, write_text

KIND = "backtest"


@dataclass(frozen=True, eq=False, repr=False)
class Backtest:
    """What `leadline.backtest` returns.

    result = leadline.backtest(market, model, taker_fee=1.25)
    result.metrics["net_pnl"], result.fills.to_pandas()
    """

    _metrics: dict[str, Any]
    fills: pa.Table
    equity: pa.Table
    sweep: pa.Table | None
    _charts: dict[str, Any]

    def __repr__(self) -> str:
        return f"<Backtest: {self._metrics['summary']}>"

    @property
    def metrics(self) -> dict[str, Any]:
        """The folder's `metrics.json`."""
        return copy.deepcopy(self._metrics)


def save(result: Backtest, folder: RunFolder, manifest: Mapping[str, Any], config_toml: str, *, force: bool) -> None:
    with folder.locked():
        folder.require_free(resume=False, force=force, kind=KIND)
        folder.start({"kind": KIND, **manifest}, config_toml)
        write_result(result, folder)


def write_result(result: Backtest, folder: RunFolder) -> None:
    report = backtest_report(result._metrics, result._charts)
    folder.take_over()
    for path, table in (folder.fills, result.fills), (folder.equity, result.equity), (folder.sweep, result.sweep):
        if table is not None:
            with atomic_write(path) as file:
                pyarrow.parquet.write_table(table, file)
    write_text(folder.charts, json.dumps(result._charts))
    folder.finish(report, result._metrics)
