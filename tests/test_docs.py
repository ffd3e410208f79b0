"""Every command, piece of Python and file of settings in the docs runs: on small synthetic files, for a few steps."""

import functools
import re
import shlex
import shutil
import tomllib
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from planted import drifting_bars
from researching import write_bars

import leadline
from leadline.data.market import DAY_NS
from leadline.data.synthetic import synthetic_market, write_dbn
from leadline.native import cuda_kernels as recipes
from leadline.research.experiment import Experiment
from leadline.runs.settings import merge_settings

pytestmark = pytest.mark.filterwarnings("ignore::leadline.runtime.errors.LeadlineWarning")

ROOT = Path(__file__).parents[1]
PAGES = {own.stem: own for own in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
BLOCKS = {name: re.findall(r"```(sh|python|toml)\n(.*?)```", own.read_text(), re.DOTALL) for name, own in PAGES.items()}
FIRST_DAY = "ESH4.mbp-10.dbn.zst"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the pages take for granted."""
    folder, market = tmp_path_factory.mktemp("docs"), synthetic_market(8000)
    (folder / "es-march").mkdir()
    for day, name in enumerate((FIRST_DAY, "next-day.dbn.zst", "es-march/1.dbn.zst")):
        own = synthetic_market(8000, seed=day)
        write_dbn(replace(own, ts=own.ts + day * DAY_NS), folder / name)
    bars = drifting_bars(4000, 0.08)[0]
    write_bars(replace(bars, values=bars.values - np.int32([980_000] * 4 + [0])), folder / "NQ-2024.csv.gz")
    (folder / "orders.csv").write_text(f"ts,side,qty,type\n{market.ts[7000]},buy,1,market\n")
    leadline.train(leadline.read(folder / FIRST_DAY), folder / "runs/es", steps=2, device="cpu")
    leadline.tune(market, folder / "studies/es", strategy="momentum", trials=1)
    return folder


def shortened(line):
    line = re.sub(r"FILE\.\.\.|ESH4\.mbo\.dbn\.zst", FIRST_DAY, re.sub(r" --symbol \w+", "", line))
    words = [
        str(own)
        for word in shlex.split(line, comments=True)[1:]
        for own in (sorted(Path().glob(word)) if "*" in word else [word])
    ]
    learns = {"train", "validate", "tune"} & set(words[:2]) and "momentum" not in words and "checks/tuned" not in words
    words += ["--steps", "2"] * bool(learns) + ["--force"] * ("-o" in words and words[0] != "models")
    words += ["--folds", "1", "--seeds", "1"] * (words[0] in ("validate", "tune")) + ["--trials", "1"] * (
        words[0] == "tune"
    )
    return [own if before != "--workers" else "1" for before, own in pairwise(["", *words])]


def names_in_use():
    market = leadline.read(FIRST_DAY)
    sides = market.values[-1] * np.array([[market.tick_size], [1]] * 2)
    book = dict(zip(("bid_px", "bid_sz", "ask_px", "ask_sz"), sides, strict=True))
    return book | {
        **{"leadline": leadline, "Path": Path, "market": market, "earlier_today": market, "ts": int(market.ts[-1]) + 1},
        **{"model": leadline.load("runs/es", device="cpu"), "buy_volume": 0, "sell_volume": 0, "trade_count": 0},
    }


def run_python(code, names):
    code = code.replace("today-so-far.dbn.zst", FIRST_DAY)
    if "stream_batch" in code:
        code = code if torch.cuda.is_available() else code.replace('"cuda"', '"cpu"')
        many = {name: np.repeat([names[name]], 500, 0) for name in ("ts", "bid_px", "bid_sz", "ask_px", "ask_sz")}
        names = names | many | {"ticks": [names["market"].tick_size] * 500, "changed": np.ones(500, bool)}
    exec(code, names)


@pytest.mark.parametrize("page", [name for name, blocks in BLOCKS.items() if blocks])
def test_page(page, files, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    monkeypatch.setenv("LEADLINE_REGISTRY", "registry.db")
    monkeypatch.setenv("LEADLINE_CACHE_DIR", str(tmp_path / "cache"))
    if page == "kernels":
        monkeypatch.setattr(recipes, "ALL_KERNELS", (recipes.PLASTICITY,))
    for name in "train", "train_agent":
        monkeypatch.setattr(leadline, name, functools.partial(getattr(leadline, name), steps=2, force=True))
    names = names_in_use()
    for language, code in BLOCKS[page]:
        if language == "python":
            run_python(code, names)
        elif language == "toml":
            Experiment.of(merge_settings(None, tomllib.loads(code) | {"space": None}))
        else:
            for line in code.replace("\\\n", " ").splitlines():
                if line.startswith("make "):
                    assert f"\n{line.split()[1]}:" in (ROOT / "Makefile").read_text()
                else:
                    status, _, error = cli(*shortened(line))
                    assert status == 0, f"{line}\n{error}"


def test_links_lead_somewhere():
    for page in PAGES.values():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w-]", "", own.lower().replace(" ", "-")) for own in titles], page.name
