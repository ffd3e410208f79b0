"""How markets, runs and results show themselves in a notebook."""

from collections.abc import Sequence
from html import escape

from leadline.report.tables import score_table, tick_tables
from leadline.runs.schemas import ForecastScores


def table_html(
    title: str, rows: Sequence[Sequence[str]], *, has_header: bool = False, notices: Sequence[str] = ()
) -> str:
    def row_html(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align: left">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    body = "".join(row_html(row, "th" if has_header and not index else "td") for index, row in enumerate(rows))
    warnings = "".join(f"<p>Warning: {escape(notice)}</p>" for notice in notices)
    return f"<p><b>{escape(title)}</b></p>{warnings}<table>{body}</table>"


def scores_html(metrics: ForecastScores) -> str:
    tables = {f"{metrics['symbol']}: {metrics['summary']}": score_table(metrics), **tick_tables(metrics)}
    return "".join(table_html(title, rows, has_header=True) for title, rows in tables.items())
