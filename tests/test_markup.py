"""Symbols and names of files and runs stay text, in the pages, in their charts and on the terminal."""

import html
import json
import re
from html.parser import HTMLParser

from planted import drifting_bars
from researching import AGENT, FEES, MOMENTUM, flags, write_bars

NAME = "<img src=x onerror=y><b>[red]{{7*7}}&amp;"
SYMBOL = f"</title></script>{NAME}"


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names = set()
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.names.add(tag)


def chart_texts(page):
    """Returns the strings that the page passes to Plotly, which interprets tags in them."""
    calls = "".join(re.findall(r'Plotly\.newPlot\(\s+"[^\n]*', page))
    return [json.loads(text) for text in re.findall(r'"(?:[^"\\]|\\.)*"', calls)]


def test_markup_stays_text(cli, tmp_path):
    header, *rows = write_bars(drifting_bars(2000, 0.1)[0], tmp_path / "plain.csv").read_text().splitlines()
    (file := tmp_path / f"{NAME}.csv").write_text("\n".join([f"{header},symbol", *(f"{row},{SYMBOL}" for row in rows)]))
    first, second = tmp_path / f"{NAME}1", tmp_path / f"{NAME}2"
    training = "--horizons", 3, "--steps", 2, "--set", "model.width=8"
    commands = {
        first: ["train", file, *training],
        second: ["train", file, *training, "--init", first],
        tmp_path / "blend": ["blend", first, second, file],
        tmp_path / "backtest": ["backtest", file, "--run", first, *flags(FEES)],
        tmp_path / "agent": ["agent", "train", file, *flags(AGENT)],
        tmp_path / "validation": ["validate", file, *flags(MOMENTUM)],
        tmp_path / "study": ["tune", file, "--trials", 2, *flags(MOMENTUM)],
        tmp_path / "compare.html": ["compare", first, second],
    }
    for out, command in commands.items():
        status, printed, error = cli(*command, "-o", out)
        assert status == 0, error
        page = (out / "report.html" if out.is_dir() else out).read_text()
        assert "img" not in Tags(page).names
        assert html.escape(NAME) in page
        assert not [text for text in chart_texts(page) if "<img" in text]
    assert "[red]" in printed
    assert SYMBOL in cli("inspect", file)[1]
