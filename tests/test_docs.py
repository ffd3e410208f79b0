"""The reference is complete, and all code in the docs and the docstrings runs: on small files, for a few steps."""

import doctest
import functools
import json
import re
import shlex
import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import griffe
import numpy as np
import pytest
import torch
from planted import drifting_bars
from researching import write_bars

import leadline
from leadline.data.market import DAY_NS
from leadline.data.synthetic import synthetic_market, write_dbn
from leadline.native import cuda_kernels
from leadline.research.experiment import Experiment
from leadline.runs.settings import merge_settings

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(r"```(sh|python|toml)\n(.*?)```", re.DOTALL)
# Each object that a reference page shows, with the members that it lists
REFERENCE = {
    path: re.findall(r"\w+", members)
    for page in PAGES
    for path, members in re.findall(r"(?m)^::: (\S+)(?:\n +options:\n +members: \[(.*)\])?", page.read_text())
}
FIRST_DAY = "ESH4.mbp-10.dbn.zst"
# Arguments that replace those of an example, so that it ends soon
SHORT_TRAINING = {"steps": 2, "force": True}
SHORT_WALK = {"folds": 1, "seeds": 1, "force": True}
OVERRIDES = {
    "train": SHORT_TRAINING,
    "train_agent": SHORT_TRAINING,
    "validate": SHORT_WALK,
    "tune": SHORT_WALK | {"trials": 1},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The files and runs that the pages and the docstrings take for granted."""
    folder, market = tmp_path_factory.mktemp("docs"), synthetic_market(8000)
    (folder / "es-march").mkdir()
    for day, name in enumerate((FIRST_DAY, "next-day.dbn.zst", "es-march/1.dbn.zst")):
        one_day = synthetic_market(8000, seed=day)
        write_dbn(replace(one_day, ts=one_day.ts + day * DAY_NS), folder / name)
    (folder / "stocks").mkdir()
    for seed, symbol in enumerate(("AAA", "BBB")):
        stock = leadline.Market.of(synthetic_market(8000, seed=10 + seed)).to_pandas()
        stock.assign(symbol=symbol).to_parquet(folder / f"stocks/{symbol}.parquet")
    bars = drifting_bars(4000, 0.08)[0]
    write_bars(replace(bars, values=bars.values - np.int32([980_000] * 4 + [0])), folder / "NQ-2024.csv.gz")
    (folder / "orders.csv").write_text(f"ts,side,qty,type\n{market.ts[7000]},buy,1,market\n")
    leadline.train(leadline.read(folder / FIRST_DAY), folder / "runs/es", steps=2, device="cpu")
    leadline.train(leadline.read(folder / "NQ-2024.csv.gz"), folder / "runs/bars", model="logistic", device="cpu")
    leadline.train_agent(leadline.read(folder / FIRST_DAY), folder / "runs/agent", steps=2, device="cpu")
    leadline.tune(market, folder / "studies/es", strategy="momentum", trials=1)
    return folder


@pytest.fixture
def names(files, tmp_path, monkeypatch):
    """Enters a copy of the files, and returns the variables that examples use without defining them."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    monkeypatch.setenv("LEADLINE_REGISTRY", "registry.db")
    monkeypatch.setenv("LEADLINE_CACHE_DIR", str(tmp_path / "cache"))
    for name, overrides in OVERRIDES.items():
        monkeypatch.setattr(leadline, name, with_overrides(getattr(leadline, name), overrides))
    market = leadline.read(FIRST_DAY)
    bid_px, bid_sz, ask_px, ask_sz = market.values[-1] * np.array([[market.tick_size], [1]] * 2)
    return {
        **{"leadline": leadline, "np": np, "torch": torch, "Path": Path, "market": market, "earlier_today": market},
        **{name: getattr(leadline.plasticity, name) for name in leadline.plasticity.__all__},
        **{"ts": int(market.ts[-1]) + 1, "bid_px": bid_px, "bid_sz": bid_sz, "ask_px": ask_px, "ask_sz": ask_sz},
        **{"model": leadline.load("runs/es", device="cpu"), "buy_volume": 0, "sell_volume": 0, "trade_count": 0},
    }


def with_overrides(function, overrides):
    return lambda *arguments, **keywords: function(*arguments, **keywords | overrides)


def shortened(line):
    """Returns a documented command's arguments, with flags that make it end soon. A repeated flag's last value wins."""
    line = re.sub(r"FILE\.\.\.|ESH4\.mbo\.dbn\.zst", FIRST_DAY, re.sub(r" --symbol \w+", "", line))
    words = []
    for word in shlex.split(line, comments=True)[1:]:
        words += map(str, sorted(Path().glob(word))) if "*" in word else [word]
    scripted = "momentum" in words or "checks/tuned" in words
    if {"demo", "train", "validate", "tune"} & set(words[:2]) and not scripted:
        words += ["--steps", "2"]
    if "-o" in words and words[0] not in ("models", "evaluate"):
        words += ["--force"]
    if words[0] == "demo":
        words += ["--set", "data.max_events=8000"]
    if words[0] in ("validate", "tune"):
        words += ["--folds", "1", "--seeds", "1"]
    if words[0] == "tune":
        words += ["--trials", "1"]
    if "--workers" in words:
        words += ["--workers", "1"]
    return words


def run_python(code, names):
    code = re.sub(r"today-so-far.dbn.zst|runs/demo/synthetic.mbp-10.dbn.zst", FIRST_DAY, code)
    if "stream_batch(500" in code:
        code = code if torch.cuda.is_available() else code.replace('"cuda"', '"cpu"')
        many = {name: np.repeat([names[name]], 500, 0) for name in ("ts", "bid_px", "bid_sz", "ask_px", "ask_sz")}
        names = names | many | {"ticks": [names["market"].tick_size] * 500, "changed": np.ones(500, bool)}
    exec(code, names)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE_BLOCK.search(page.read_text())], ids=lambda page: page.stem
)
def test_code_on_the_page_runs(page, names, cli, monkeypatch):
    if page.stem == "kernels":
        monkeypatch.setattr(cuda_kernels, "ALL_KERNELS", (cuda_kernels.PLASTICITY,))
    for language, code in CODE_BLOCK.findall(page.read_text()):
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
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles], page.name


@functools.cache
def package():
    """Reads the source without importing it, as mkdocstrings does."""
    return griffe.load("leadline", search_paths=[ROOT / "src"], allow_inspection=False, docstring_parser="google")


def documented(path):
    """Returns a reference entry's object, and then its listed members."""
    parent = package()[path.removeprefix("leadline.")]
    return [parent, *(parent.all_members[name] for name in REFERENCE[path])]


def section(item, kind):
    """Returns the entries of a docstring's section, such as its `parameters`."""
    sections = item.docstring.parsed if item.docstring else []
    return [entry for part in sections if part.kind.value == kind for entry in part.value]


def examples(item):
    return [example.source for example in doctest.DocTestParser().get_examples(item.docstring.value)]


def is_importable(path):
    return path.rpartition(".")[0] in ("leadline", "leadline.plasticity")


def test_reference_lists_exactly_the_public_names():
    listed = set(filter(is_importable, REFERENCE))
    for path, members in REFERENCE.items():
        item = documented(path)[0]
        listed |= {f"{item.name}.{name}" for name in (*members, *(field.name for field in section(item, "attributes")))}
    pinned = json.loads((ROOT / "tests/public.json").read_text())["python"]
    assert listed == {signature.partition("(")[0] for signature in pinned}


@pytest.mark.parametrize("path", REFERENCE)
def test_docstring_has_every_argument_the_result_and_an_example(path):
    items = documented(path)
    # A record that is only ever handed to the user, such as a fill, has its fields described and needs no example.
    is_record = not is_importable(path) and not any(item.is_function for item in items)
    for item in items:
        assert item.docstring, item.path
        if item.is_function:
            arguments = [parameter.name for parameter in item.parameters if parameter.name != "self"]
            assert [entry.name for entry in section(item, "parameters")] == arguments, item.path
            assert bool(section(item, "returns")) == (str(item.returns) != "None"), item.path
        assert examples(item) or item.is_attribute or is_record, item.path


@pytest.mark.parametrize("path", REFERENCE)
def test_docstring_examples_run(path, request):
    """A member's example goes on from its class's, and from those of the members before it."""
    for item in documented(path):
        for code in examples(item):
            run_python(code, request.getfixturevalue("names"))
