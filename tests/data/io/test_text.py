"""Tables as people save them read the same as the vendor's."""

import re
from decimal import ROUND_HALF_UP, Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_data import T0, assert_same_events, csv_text, read_in_small_blocks, ticking, write

import leadline
from leadline import LeadlineError
from leadline.data.config import ReadConfig
from leadline.data.io.files import HEAD_BYTES, InputFile
from leadline.data.io.row_block import RowBlock
from leadline.data.io.text import line_blocks
from leadline.data.io.times import TimeParser
from leadline.data.market import MISSING

CLEAN = csv_text(ticking(20))
HEADER, BODY = CLEAN.split("\n", 1)


def each_cell(change):
    return "".join(",".join(map(change, line.split(","))) + "\n" for line in CLEAN.splitlines())


FORMS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-be"),
    "little-endian utf-16 without a bom": CLEAN.encode("utf-16-le"),
    "utf-16 with half a character at its end": CLEAN.encode("utf-16") + b"\n",
    "windows-1252": f"Société Générale, in €\n{CLEAN}".encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": re.sub(r"(?<=;)(\d+)\.", r"\1,", CLEAN.replace(",", ";")),
    "quoted": each_cell('"{}"'.format),
    "padded": each_cell(" {} ".format),
    "upper case": f"{HEADER.upper()}\n{BODY}",
    "index column": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "title": f"My export\n\n{CLEAN}",
    "blank rows": CLEAN.replace("\n", "\n\n", 3) + "," * HEADER.count(",") + "\n  \n",
    "joined with cat": "\ufeff".join(f"{HEADER}\n{rows}" for rows in re.findall(r"(?:.*\n){10}", BODY)),
    "delimiter after rows only": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "delimiter after the header only": f"{HEADER},\n{BODY}",
    "day and month's name": CLEAN.replace("2024-03-01T", "01-Mar-2024 "),
    "month's name and day": CLEAN.replace("2024-03-01T", "March 1 2024 "),
    "offset times": CLEAN.replace("T14:", " 09:").replace("Z,", "-05:00,"),
    "times with no zone": CLEAN.replace("Z,", ","),
}


@pytest.mark.parametrize("form", FORMS)
def test_saved_form_reads_the_same(tmp_path, form):
    assert_same_events(leadline.read(write(tmp_path / "a", FORMS[form])), leadline.read(write(tmp_path / "b", CLEAN)))


def decoded(path):
    return b"".join(line_blocks(InputFile(path), lambda line, line_before: False)).decode()


@pytest.mark.parametrize("offset", [0, 1, HEAD_BYTES - 2, HEAD_BYTES - 1, 5 << 20])
def test_utf_8_is_read_wherever_its_first_non_ascii_character_lies(tmp_path, offset):
    text = ("12,345\n" * offset)[:offset] + "€é平\n"
    assert decoded(write(tmp_path / "a", text)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_block_may_end_within_a_character_or_a_line_ending(tmp_path, monkeypatch, encoding):
    read_in_small_blocks(monkeypatch, 5)
    assert decoded(write(tmp_path / "a", ("a,é€\r\n" * 9).encode(encoding))) == "a,é€\n" * 9


def test_comma_that_may_mark_thousands_is_not_guessed(tmp_path):
    path = write(tmp_path / "a", f"ts_recv;bid_px_00;ask_px_00;bid_sz_00;ask_sz_00\n{T0};1,250;1,375;1;1\n")
    with pytest.raises(LeadlineError, match=r"data\.decimal"):
        leadline.read(path)
    assert leadline.read(path, settings={"data.decimal": ","}).mid[0] == 1.3125


def test_data_frame_may_have_columns_of_mixed_types(tmp_path):
    path = write(tmp_path / "a", CLEAN)
    frame = pd.read_csv(path).astype({"bid_px_00": object}).assign(remark=[1, "late"] * 10)
    frame.loc[3, "bid_px_00"] = "100.0"
    assert_same_events(leadline.read(frame), leadline.read(path))


def block(*cells):
    return RowBlock({"x": pa.array(cells), "time": pa.array(cells)}, "file", np.arange(len(cells)))


@pytest.mark.parametrize("cell", ["1709303400.5", "1709303400500", "1709303400500000", "1709303400500000000"])
def test_epoch_unit_is_told_by_size(cell):
    assert TimeParser(ReadConfig())(block(cell)).tolist() == [T0 + 500_000_000]


@settings(derandomize=True, deadline=None)
@given(st.decimals(-(10**9), 10**9, places=12), st.sampled_from(["f", "e"]))
def test_decimals_are_exact(value, style):
    exact = value.scaleb(9).quantize(Decimal(1), ROUND_HALF_UP)
    assert block(format(value, style), "").numbers("x", 9).tolist() == [exact, MISSING]


@pytest.mark.parametrize("cell", ["1.2.3", "-", "1e", "1 2", "0x10", "inf", "1e30", "9223372037"])
def test_what_is_not_a_number_is_refused(cell):
    with pytest.raises(LeadlineError, match="not a number"):
        block(cell).numbers("x", 9)


def test_point_between_semicolons_that_may_mark_thousands_is_asked_about(tmp_path):
    rows = "".join(f"2024-03-01T14:3{minute}:00;5.000;5.003;4.999;5.001;82\n" for minute in range(3))
    path = write(tmp_path / "bars.csv", "time;open;high;low;close;volume\n" + rows)
    with pytest.raises(LeadlineError, match="the point may mark decimals or thousands"):
        leadline.read(path)
    assert [leadline.read(path, settings={"data.decimal": mark}).mid[0] for mark in ",."] == [5001, 5.001]
