import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from sample_data import assert_same_events, dbn_bytes, record, ticking, write

import leadline
from leadline import LeadlineError, LeadlineWarning
from leadline.data import cache, reading, store, writer
from leadline.data.synthetic import synthetic_market, write_dbn
from leadline.features import sets


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LEADLINE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def conversions(folder, monkeypatch):
    calls, convert = [], reading.convert
    monkeypatch.setattr(reading, "convert", lambda *arguments: (calls.append(1), convert(*arguments)))
    return calls


@pytest.fixture
def data(tmp_path):
    write_dbn(synthetic_market(500), tmp_path / "data")
    return tmp_path / "data"


def entries(folder):
    return sorted(folder.glob("market-*"))


def test_second_read_maps_the_first_ones_events_and_features(data, conversions):
    first, second = leadline.read(data), leadline.read(data)
    assert len(conversions) == 1
    assert_same_events(first, second)
    address, maps = second.cached_features.ctypes.data, psutil.Process().memory_maps(grouped=False)
    assert any(int(own.addr.split("-")[0], 16) == address and Path(own.path).is_file() for own in maps)
    np.testing.assert_array_equal(second.cached_features, sets.compute_features(synthetic_market(500)))


def test_content_options_and_code_each_change_the_key(tmp_path, conversions, monkeypatch):
    path = write(tmp_path / "data", dbn_bytes(ticking(5)))
    before = leadline.read(path), path.stat()
    write(path, dbn_bytes(ticking(5, start=1)))
    os.utime(path, ns=(before[1].st_atime_ns, before[1].st_mtime_ns))
    assert leadline.read(path).ts[0] == before[0].ts[0] + 1
    assert len(leadline.read(path, max_events=2)) == 2
    monkeypatch.setattr(cache, "code_fingerprint", lambda: "other code")
    leadline.read(path)
    leadline.read(path, settings={"data.workers": 3})
    assert len(conversions) == 4
    monkeypatch.setattr("leadline.features.reading._FEATURE_CODE", "other features")
    leadline.read(path)
    assert len(conversions) == 5


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage", [flip, os.remove, lambda path: os.truncate(path, 4)], ids=["flipped", "missing", "short"]
)
@pytest.mark.parametrize("name", ["market.json", "ts", "values", "features", "trade_size", "segment_starts"])
def test_damaged_entry_is_rebuilt(data, folder, conversions, name, damage):
    leadline.read(data)
    damage(entries(folder)[0] / name)
    assert_same_events(leadline.read(data), synthetic_market(500))
    assert len(conversions) == 2


def test_very_large_column_is_checked_only_once_it_has_been_touched(data, folder, conversions, monkeypatch):
    monkeypatch.setattr(store, "_ALWAYS_CHECKED_BYTES", 0)
    leadline.read(data)
    column = entries(folder)[0] / "values"
    written = column.stat()
    flip(column)
    os.utime(column, ns=(written.st_atime_ns, written.st_mtime_ns))
    leadline.read(data)
    assert len(conversions) == 1
    os.utime(column, ns=(1, 1))
    leadline.read(data)
    assert len(conversions) == 2


def test_warnings_are_repeated_from_the_cache(tmp_path, conversions):
    path = write(tmp_path / "data", dbn_bytes(ticking(5))[:-1])
    for _ in range(2):
        with pytest.warns(LeadlineWarning, match="cut off"):
            leadline.read(path)
    assert len(conversions) == 1


def test_least_recently_used_entry_goes_and_open_markets_stay_readable(data, folder, conversions, monkeypatch):
    monkeypatch.setenv("LEADLINE_CACHE_SIZE", "400kB")  # room for two
    markets = [leadline.read(data, max_events=count) for count in (490, 491, 490, 492, 490)]
    assert (len(entries(folder)), len(conversions)) == (2, 3)
    np.testing.assert_array_equal(markets[1].cached_features[:490], markets[0].cached_features)
    with pytest.warns(LeadlineWarning, match="not kept"):
        assert len(leadline.read(data, settings={"cache.max_size": "1kB"})) == 500
    assert not entries(folder)


def test_processes_fill_one_cache_at_once(tmp_path, folder):
    write_dbn(synthetic_market(100_000), tmp_path / "data")
    command = [sys.executable, "-m", "leadline", "prepare", tmp_path / "data", "--json", "--max-events"]
    counts = [99_999, 99_999, 99_998]
    processes = [
        subprocess.Popen([*command, str(count)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        for count in counts
    ]
    outputs = [process.communicate() for process in processes]
    assert [json.loads(output)["events"] for output, _ in outputs] == counts
    assert (sum("Converting into" in notes for _, notes in outputs), len(entries(folder))) == (2, 2)


@pytest.mark.parametrize(
    "stage", [(writer.MarketWriter, "finish"), (sets, "feature_chunks")], ids=["events", "features"]
)
def test_failed_build_leaves_nothing_and_a_killed_ones_remains_are_swept(data, folder, monkeypatch, stage):
    def no_space(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(LeadlineError, match="No space left"):
        patch.setattr(*stage, no_space)
        leadline.read(data)
    assert not entries(folder)
    (folder / f"market-{'0' * 32}.partial").mkdir()
    leadline.read(data)
    assert [path.suffix for path in entries(folder)] == [""]


def test_cache_can_be_off_and_an_unwritable_folder_is_an_error(data, folder):
    assert len(leadline.read(data, settings={"cache.enabled": False})) == 500
    assert not folder.exists()
    with pytest.raises(LeadlineError, match="cannot keep the cache there"):
        leadline.read(data, settings={"cache.dir": data / "inside a file"})


def test_unwritable_default_folder_gives_a_warning_and_the_market(data, monkeypatch):
    monkeypatch.delenv("LEADLINE_CACHE_DIR", raising=False)
    monkeypatch.setattr(cache, "cache_folder", lambda: data / "inside a file")
    with pytest.warns(LeadlineWarning, match="converted anew each time"):
        assert leadline.read(data).cached_features.shape == (500, 46)


def test_prepare_says_what_it_needs_and_cache_lists_and_clears_only_its_entries(cli, data, folder, conversions):
    assert "needs up to" in cli("prepare", data)[2]
    assert cli("inspect", data)[0] == 0
    (folder / "market-notes").mkdir()
    (entry,) = json.loads(cli("cache", "--json")[1])["entries"]
    assert (entry["symbol"], entry["events"], entry["files"], len(conversions)) == ("SYNTHETIC", 500, ["data"], 1)
    assert "SYNTHETIC" in cli("cache", "list")[1]
    assert cli("cache", "clear")[0] == 0
    assert [path.name for path in entries(folder)] == ["market-notes"]


def test_market_from_the_cache_keeps_no_file_open(tmp_path):
    path = write(
        tmp_path / "book.dbn", dbn_bytes([*ticking(50), record(10**6, action="T", side="B", price=100.25, size=1)])
    )
    leadline.read(path)
    before = psutil.Process().num_fds()
    markets = [leadline.read(path) for _ in range(20)]
    assert psutil.Process().num_fds() <= before and markets[-1].mid[0] == 100.125
