import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from leadline import LeadlineError, LeadlineWarning
from leadline.native import cuda_kernels as recipes
from leadline.native.cuda_kernels import ALL_KERNELS, ENVIRONMENT, PLASTICITY, SIMULATOR, KernelSpec
from leadline.runtime.kernels import compiler
from leadline.runtime.kernels.cache import CODE, LOG, RECEIPT, KernelCache, Unsound, read_entry

pytest.importorskip("cuda.bindings.nvrtc")

SMALL = KernelSpec("small.cu", fuses_multiply_add=False, flushes_subnormals=False)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LEADLINE_CACHE_DIR", str(tmp_path / "cache"))
    return KernelCache()


@pytest.fixture
def sources(tmp_path, monkeypatch):
    (tmp_path / "small.cu").write_text(
        '#include "outer.hpp"\nextern "C" __global__ void step(float* x) { x[0] = stepped(x[0], x[1], x[2]); }\n'
    )
    (tmp_path / "outer.hpp").write_text('#include "inner.hpp"\n')
    (tmp_path / "inner.hpp").write_text("inline float stepped(float a, float b, float c) { return a * b + c; }\n")
    monkeypatch.setattr(compiler, "NATIVE", tmp_path)
    return tmp_path


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(compiler, "compile_cubin", lambda inputs: pytest.fail(f"{inputs.name} was compiled"))


def overwrite(path, content):
    path.chmod(0o644)
    path.write_bytes(content)


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    ("recipe", "arch"),
    [
        (SIMULATOR.variant(VIEW="Bar", NUMBER="int64_t", HAS_FILE=1, HAS_MEMBERS=0, ONLY_STRATEGY=-1), "sm_80"),
        (SIMULATOR.variant(VIEW="Book", NUMBER="int32_t", HAS_FILE=0, HAS_MEMBERS=0, ONLY_STRATEGY="kMaker"), "sm_90"),
        (ENVIRONMENT.variant(VIEW="Book", NUMBER="int32_t"), "sm_86"),
        (PLASTICITY, "sm_90"),
    ],
    ids=str,
)
def test_kernel_compiles_without_a_gpu(cache, recipe, arch):
    built = cache.fetch(recipe, arch)
    assert built.code.startswith(b"\x7fELF")
    assert {"--fmad=false", "--ftz=false"} <= set(built.receipt["inputs"]["options"])


def test_every_cuda_source_has_a_recipe():
    found = {own.relative_to(compiler.NATIVE).as_posix() for own in compiler.NATIVE.rglob("*.cu")}
    assert found == {own.source for own in ALL_KERNELS}


def test_key_covers_the_source_its_headers_the_options_the_compiler_and_the_architecture(cache, sources, monkeypatch):
    built = [cache.fetch(SMALL, "sm_80"), cache.fetch(SMALL, "sm_90")]
    for change in {"fuses_multiply_add": True}, {"flushes_subnormals": True}, {"macros": (("UNUSED", "1"),)}:
        built.append(cache.fetch(replace(SMALL, **change), "sm_80"))
    assert len({own.code for own in built[:4]}) == 4
    for name in "small.cu", "outer.hpp", "inner.hpp":
        (sources / name).write_text((sources / name).read_text() + "\n")
        built.append(cache.fetch(SMALL, "sm_80"))
    patched = compiler.identity() | {"sha256": "0" * 64}
    monkeypatch.setattr(compiler, "identity", lambda: patched)
    built.append(cache.fetch(SMALL, "sm_80"))
    assert all(own.is_new for own in built)
    forbid_compiling(monkeypatch)
    assert cache.fetch(SMALL, "sm_80").code == built[-1].code


def test_any_flipped_byte_of_an_entry_is_detected(cache, sources):
    entry = cache.folder / cache.fetch(SMALL, "sm_80").receipt["key"]
    for name in CODE, LOG, RECEIPT:
        content = (entry / name).read_bytes()
        assert not (entry / name).stat().st_mode & 0o222
        for at in range(0, len(content), 37 if name == CODE else 1):
            overwrite(entry / name, flipped(content, at))
            with pytest.raises(Unsound):
                read_entry(entry)
        overwrite(entry / name, content)
    assert read_entry(entry).receipt["key"] == entry.name


def linked(path, elsewhere):
    path.symlink_to(path.rename(elsewhere))


def swapped(entry, elsewhere):
    shutil.rmtree(entry)
    (entry.parent / KernelCache().fetch(SMALL, "sm_90").receipt["key"]).rename(entry)


def piped(entry, elsewhere):
    (entry / CODE).unlink()
    os.mkfifo(entry / CODE)


DAMAGE = {
    "does not match its receipt": lambda entry, _: overwrite(entry / CODE, flipped((entry / CODE).read_bytes(), 99)),
    "kernel.cubin is missing": lambda entry, _: (entry / CODE).unlink(),
    "receipt.json is missing": lambda entry, _: (entry / RECEIPT).unlink(),
    "its receipt is damaged": lambda entry, _: overwrite(entry / RECEIPT, b""),
    "does not belong": lambda entry, _: (entry / "other").touch(),
    "kernel.cubin is a symbolic link": lambda entry, elsewhere: linked(entry / CODE, elsewhere),
    "it is a symbolic link": linked,
    "another entry's": swapped,
    "no plain file": piped,
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_unsound_entry_is_reported_set_aside_and_built_again(cache, sources, cli, problem):
    first = cache.fetch(SMALL, "sm_80")
    DAMAGE[problem](cache.folder / first.receipt["key"], sources / "elsewhere")
    status, out, _ = cli("kernels", "verify")
    assert (status, problem in out) == (1, True)
    with pytest.warns(LeadlineWarning, match=problem):
        second = cache.fetch(SMALL, "sm_80")
    assert (second.is_new, second.code) == (True, first.code)
    assert len(list((cache.folder / "set-aside").iterdir())) == 1
    assert cli("kernels", "verify")[0] == 0


def test_failed_build_names_its_log_and_leaves_no_entry(cache, sources):
    (sources / "inner.hpp").write_text("")
    with pytest.raises(LeadlineError, match=r"Cannot build the GPU kernel small.cu for sm_80: .*stepped") as raised:
        cache.fetch(SMALL, "sm_80")
    (log,) = (cache.folder / "failed").iterdir()
    assert str(log) in str(raised.value)
    assert "undefined" in log.read_text()
    assert not list(cache.check())


def test_parallel_builders_make_one_entry_whatever_their_environment(cache, tmp_path, monkeypatch):
    program = (
        "from leadline.runtime.kernels import cache, recipes\n"
        "built = cache.KernelCache().fetch(recipes.PLASTICITY, 'sm_80')\n"
        "print(built.is_new, built.receipt['files']['kernel.cubin'])"
    )
    names = "NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS", "NVRTC_APPEND_FLAGS", "CUDAFLAGS", "PTXAS_FLAGS", "CXXFLAGS"
    loose = os.environ | dict.fromkeys(names, "--use_fast_math --fmad=true --ftz=true")
    builders = [
        subprocess.Popen([sys.executable, "-c", program], env=loose, stdout=subprocess.PIPE, text=True)
        for _ in range(4)
    ]
    told = sorted(own.communicate()[0].strip() for own in builders)
    monkeypatch.setenv("LEADLINE_CACHE_DIR", str(tmp_path / "clean"))
    digest = KernelCache().fetch(PLASTICITY, "sm_80").receipt["files"][CODE]
    assert told == [f"{is_new} {digest}" for is_new in (False, False, False, True)]


def test_command_builds_ahead_of_time_so_that_nothing_compiles_later(cache, sources, cli, monkeypatch):
    monkeypatch.setattr(recipes, "ALL_KERNELS", (SMALL, replace(SMALL, fuses_multiply_add=True)))
    assert "holds no kernels" in cli("kernels", "verify")[2]
    assert "6 were built now" in cli("kernels", "build", "--arch", "sm_80,sm_86,sm_90")[1]
    forbid_compiling(monkeypatch)
    assert not cache.fetch(SMALL, "sm_86").is_new
    assert "0 were built now" in cli("kernels", "build", "--arch", "sm_90")[1]
    found = json.loads(cli("kernels", "verify", "--json")[1])
    assert (len(found["sound"]), found["unsound"]) == (6, {})
    status, _, error = cli("kernels", "build", "--arch", "sm_90,hopper")
    assert (status, "builds for sm_" in error) == (2, True)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::leadline.runtime.errors.LeadlineWarning")
def test_runs_record_the_receipts_of_their_kernels(tmp_path):
    from planted import drifting_bars
    from researching import AGENT, MOMENTUM

    import leadline

    def recorded(name):
        return json.loads((tmp_path / name / "manifest.json").read_text())["kernels"]

    bars = drifting_bars(6000, 0.08)[0]
    leadline.train_agent(bars, tmp_path / "agent", device="cuda", settings=AGENT)
    leadline.validate(bars, tmp_path / "walk", folds=1, seeds=1, workers=2, device="cuda", settings=AGENT)
    for device in "cuda", "cpu":
        leadline.backtest(bars, out=tmp_path / device, device=device, sweep={"lookback": [5, 9]}, settings=MOMENTUM)
    for name, recipe in ("agent", ENVIRONMENT), ("walk", ENVIRONMENT), ("cuda", SIMULATOR):
        assert any(own["inputs"]["kernel"].startswith(recipe.source) for own in recorded(name))
        assert all(own == read_entry(KernelCache().folder / own["key"]).receipt for own in recorded(name))
    assert recorded("cpu") == []
