"""Damaged files give one clear error. Files cut off at their end give their whole records."""

import gzip

import numpy as np
import pytest
import zstandard
from sample_data import PACKERS, assert_same_events, csv_text, cut, dbn_bytes, record, ticking, write

import leadline
from leadline import LeadlineError, LeadlineWarning

RECORDS = ticking(2000)
DBN, CSV = dbn_bytes(RECORDS), csv_text(RECORDS).encode()


def spliced(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def with_line(number, change):
    lines = CSV.split(b"\n")
    lines[number - 1] = change(lines[number - 1])
    return b"\n".join(lines)


REFUSED = {
    "empty": (b"", "is empty"),
    "empty gzip": (gzip.compress(b""), "is empty"),
    "prose": (b"Dear trader,\nhere is no data.\n", "unknown format"),
    "noise": (np.random.default_rng(0).bytes(5000), "unknown format"),
    "other table": (b"name,age\nA,3\n", "unknown format"),
    "header only": (CSV[: CSV.index(b"\n") + 1], "no records"),
    "dbn header only": (dbn_bytes([]), "no records"),
    "cut dbn header": (DBN[:60], "header is corrupt or cut off"),
    "future dbn": (spliced(DBN, 3, b"\x09"), "cannot read the DBN header"),
    "no book": (dbn_bytes([], "status"), "holds only status"),
    "corrupt record": (spliced(DBN, len(DBN) - 3680, b"\xff" * 40), f"byte {len(DBN) - 3680:,} is corrupt"),
    "corrupt gzip": (spliced(gzip.compress(CSV), -8, b"1234"), "compressed data is corrupt"),
    "corrupt zstd": (spliced(zstandard.compress(DBN), 9, b"\xff" * 99), "corrupt"),
    "word for a price": (
        with_line(7, lambda line: line.replace(b"100.25", b"oops")),
        "line 7, column ask_price 1: 'oops",
    ),
    "negative size": (with_line(9, lambda line: line.replace(b",7,", b",-7,")), "line 9, column ask_size 1: '-7'"),
    "bad time": (with_line(1500, lambda line: b"noon" + line[4:]), "line 1,500, column time"),
    "bad action": (with_line(3, lambda line: line.replace(b",A,", b",Z,")), "line 3, column action"),
    "short row": (with_line(5, lambda line: line[:80]), "line 5: .* cells"),
    "missing column": (CSV.replace(b"ask_sz_03", b"other"), "ask size of level 3 is missing"),
    "endless line": (b"x" * (17 << 20), "longer than the limit"),
    "too many columns": (b"time," + b",".join(b"c%d" % i for i in range(10_001)) + b"\n", "limit of 10,000"),
    "too many levels": (b"time," + b",".join(b"bid%d" % i for i in range(1001)) + b"\n", "limit of 1,000"),
    "corrupt xz": (spliced(PACKERS[".xz"](CSV), 200, b"1234"), "corrupt"),
    "corrupt bzip2": (spliced(PACKERS[".bz2"](CSV), 200, b"1234"), "corrupt"),
    "cut parquet": (b"PAR1" + bytes(100), "corrupt, cut off"),
    "never two-sided": (dbn_bytes([record(0, asks=())]), "1 one.sided"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusal_names_the_file_and_the_cause(tmp_path, case):
    content, cause = REFUSED[case]
    with pytest.raises(LeadlineError, match=f"sample.*{cause}"):
        leadline.read(write(tmp_path / "sample", content))


def test_missing_file_and_wrong_argument_are_refused(tmp_path):
    for source, cause in (
        (tmp_path / "nope", "no such file"),
        (tmp_path, "no files"),
        (5, "Cannot read a"),
        ([], "No files"),
    ):
        with pytest.raises(LeadlineError, match=cause):
            leadline.read(source)
    with pytest.raises(LeadlineError, match="not in the format lobster"):
        leadline.read(write(tmp_path / "a.dbn", DBN), format="lobster")


@pytest.mark.parametrize("suffix", ["", *PACKERS])
@pytest.mark.parametrize("content", [DBN, CSV], ids=["dbn", "csv"])
def test_cut_off_file_gives_its_whole_records_with_one_warning(tmp_path, content, suffix):
    path = write(tmp_path / f"sample{suffix}", content)
    whole = leadline.read(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 4 // 5 + 3])
    with pytest.warns(LeadlineWarning, match="cut off") as caught:
        part = leadline.read(path)
    assert len(caught) == 1
    assert 500 < len(part) < len(whole)
    assert_same_events(part, cut(whole, 0, len(part)))


def test_cut_inside_the_last_cell_makes_no_second_instrument(tmp_path):
    with pytest.warns(LeadlineWarning, match="cut off"):
        assert len(leadline.read(write(tmp_path / "a.csv", CSV[:-2]))) == len(RECORDS) - 1
