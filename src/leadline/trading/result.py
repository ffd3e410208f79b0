"""A finished backtest, in memory and in its folder."""

import copy
import json
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet

from leadline.report.backtest import backtest_report
from leadline.runs.folder import RunFolder
from leadline.runs.metrics.backtest import BacktestCharts, BacktestMetrics
from leadline.runtime.files import atomic_write, write_text


@dataclass(frozen=True, eq=False, repr=False)
class Backtest:
    """The result of `leadline.backtest`.

    Attributes:
        fills: One row a fill: `ts`, `side`, `price`, `qty`, `fee`, `liquidity`, `order` and `reason`.
        equity: One row a sample of the account: `ts`, `equity` and `position`.
        sweep: One row a swept setting, with its `net_pnl` and `fills` on the validation part; None without a sweep.

    Example:
        ```python
        result = leadline.backtest(market, model, taker_fee=1.25)
        result.metrics["net_pnl"], result.fills.to_pandas()
        ```
    """

    _metrics: BacktestMetrics
    fills: pa.Table
    equity: pa.Table
    sweep: pa.Table | None
    charts: BacktestCharts

    def __repr__(self) -> str:
        return f"<Backtest: {self._metrics['summary']}>"

    @property
    def metrics(self) -> BacktestMetrics:
        """A copy of the folder's `metrics.json`, as a dict."""
        return copy.deepcopy(self._metrics)

    def save(self, folder: RunFolder) -> None:
        """Writes the tables, the report and the metrics into a folder whose run has been started."""
        report = backtest_report(self._metrics, self.charts)
        folder.replace_earlier_run()
        for path, table in (folder.fills, self.fills), (folder.equity, self.equity), (folder.sweep, self.sweep):
            if table is not None:
                with atomic_write(path) as file:
                    pyarrow.parquet.write_table(table, file)
        write_text(folder.charts, json.dumps(self.charts))
        folder.finish(report, self._metrics)
