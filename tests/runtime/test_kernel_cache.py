import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from leadline import LeadlineError, LeadlineWarning
from leadline.native import cuda_kernels
from leadline.native.cuda_kernels import ALL_KERNELS, ENVIRONMENT, PLASTICITY, SIMULATOR, KernelSpec
from leadline.runtime.kernels import cache as kernel_cache
from leadline.runtime.kernels.cache import CUBIN, LOG, RECEIPT, InvalidEntry, KernelCache, read_entry

pytest.importorskip("cuda.core")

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
    monkeypatch.setattr(kernel_cache, "NATIVE", tmp_path)
    return tmp_path


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(kernel_cache.KernelBuild, "compile", lambda build: pytest.fail(f"{build.inputs} was compiled"))


def overwrite(path, content):
    path.chmod(0o644)
    path.write_bytes(content)


def flip_bit(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    ("spec", "arch"),
    [
        (SIMULATOR.variant(VIEW="Bar", NUMBER="int64_t", HAS_TABLE=1, HAS_MEMBERS=0, ONLY_STRATEGY=-1), "sm_80"),
        (SIMULATOR.variant(VIEW="Book", NUMBER="int32_t", HAS_TABLE=0, HAS_MEMBERS=0, ONLY_STRATEGY="kMaker"), "sm_90"),
        (ENVIRONMENT.variant(VIEW="Book", NUMBER="int32_t"), "sm_86"),
        (PLASTICITY, "sm_90"),
    ],
    ids=str,
)
def test_kernel_compiles_without_a_gpu(cache, spec, arch):
    built = cache.fetch(spec, arch)
    assert built.cubin.startswith(b"\x7fELF")
    assert {"--fmad=false", "--ftz=false"} <= set(built.receipt["inputs"]["options"])


def test_every_cuda_source_is_declared():
    on_disk = {path.relative_to(kernel_cache.NATIVE).as_posix() for path in kernel_cache.NATIVE.rglob("*.cu")}
    assert on_disk == {spec.source for spec in ALL_KERNELS}


def test_key_covers_the_source_its_headers_the_options_the_compiler_and_the_architecture(cache, sources, monkeypatch):
    built = [cache.fetch(SMALL, "sm_80"), cache.fetch(SMALL, "sm_90")]
    for change in {"fuses_multiply_add": True}, {"flushes_subnormals": True}, {"macros": (("UNUSED", "1"),)}:
        built.append(cache.fetch(replace(SMALL, **change), "sm_80"))
    assert len({kernel.cubin for kernel in built[:4]}) == 4
    for name in "small.cu", "outer.hpp", "inner.hpp":
        (sources / name).write_text((sources / name).read_text() + "\n")
        built.append(cache.fetch(SMALL, "sm_80"))
    patched = kernel_cache.identity() | {"sha256": "0" * 64}
    monkeypatch.setattr(kernel_cache, "identity", lambda: patched)
    built.append(cache.fetch(SMALL, "sm_80"))
    assert all(kernel.is_new for kernel in built)
    forbid_compiling(monkeypatch)
    assert cache.fetch(SMALL, "sm_80").cubin == built[-1].cubin


def test_any_flipped_byte_of_an_entry_is_detected(cache, sources):
    entry = cache.folder / cache.fetch(SMALL, "sm_80").receipt["key"]
    for name in CUBIN, LOG, RECEIPT:
        content = (entry / name).read_bytes()
        assert not (entry / name).stat().st_mode & 0o222
        for at in range(0, len(content), 37 if name == CUBIN else 1):
            overwrite(entry / name, flip_bit(content, at))
            with pytest.raises(InvalidEntry):
                read_entry(entry)
        overwrite(entry / name, content)
    assert read_entry(entry).receipt["key"] == entry.name


def replace_with_link(path, elsewhere):
    path.symlink_to(path.rename(elsewhere))


def replace_with_other_entry(entry, elsewhere):
    shutil.rmtree(entry)
    (entry.parent / KernelCache().fetch(SMALL, "sm_90").receipt["key"]).rename(entry)


def replace_cubin_with_pipe(entry, elsewhere):
    (entry / CUBIN).unlink()
    os.mkfifo(entry / CUBIN)


DAMAGE = {
    "does not match its receipt": lambda entry, _: overwrite(entry / CUBIN, flip_bit((entry / CUBIN).read_bytes(), 99)),
    "kernel.cubin is missing": lambda entry, _: (entry / CUBIN).unlink(),
    "receipt.json is missing": lambda entry, _: (entry / RECEIPT).unlink(),
    "its receipt is damaged": lambda entry, _: overwrite(entry / RECEIPT, b""),
    "does not belong": lambda entry, _: (entry / "other").touch(),
    "kernel.cubin is a symbolic link": lambda entry, elsewhere: replace_with_link(entry / CUBIN, elsewhere),
    "it is a symbolic link": replace_with_link,
    "another entry's": replace_with_other_entry,
    "not a regular file": replace_cubin_with_pipe,
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_invalid_entry_is_reported_set_aside_and_built_again(cache, sources, cli, problem):
    first = cache.fetch(SMALL, "sm_80")
    DAMAGE[problem](cache.folder / first.receipt["key"], sources / "elsewhere")
    status, out, _ = cli("kernels", "verify")
    assert (status, problem in out) == (1, True)
    with pytest.warns(LeadlineWarning, match=problem):
        second = cache.fetch(SMALL, "sm_80")
    assert (second.is_new, second.cubin) == (True, first.cubin)
    assert len(list((cache.folder / "set-aside").iterdir())) == 1
    assert cli("kernels", "verify")[0] == 0


def test_failed_build_names_its_log_and_leaves_no_entry(cache, sources):
    (sources / "inner.hpp").write_text("")
    with pytest.raises(LeadlineError, match=r"Cannot build the GPU kernel small.cu for sm_80: .*stepped") as raised:
        cache.fetch(SMALL, "sm_80")
    (log,) = (cache.folder / "failed").iterdir()
    assert str(log) in str(raised.value)
    assert "undefined" in log.read_text()
    assert not list(cache.verify())


def test_error_names_the_header_and_its_line_and_a_header_is_included_once(cache, sources):
    (sources / "outer.hpp").write_text('#pragma once\n\n#include "inner.hpp"\n#include "inner.hpp"\nint x = absent;\n')
    with pytest.raises(LeadlineError, match=r"sm_80: outer.hpp\(5\): error: .*absent"):
        cache.fetch(SMALL, "sm_80")


def test_parallel_builders_make_one_entry_whatever_their_environment(cache, tmp_path, monkeypatch):
    program = (
        "from leadline.native.cuda_kernels import PLASTICITY\n"
        "from leadline.runtime.kernels.cache import KernelCache\n"
        "built = KernelCache().fetch(PLASTICITY, 'sm_80')\n"
        "print(built.is_new, built.receipt['files']['kernel.cubin'])"
    )
    names = "NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS", "NVRTC_APPEND_FLAGS", "CUDAFLAGS", "PTXAS_FLAGS", "CXXFLAGS"
    fast_math_env = os.environ | dict.fromkeys(names, "--use_fast_math --fmad=true --ftz=true")
    builders = [
        subprocess.Popen([sys.executable, "-c", program], env=fast_math_env, stdout=subprocess.PIPE, text=True)
        for _ in range(4)
    ]
    outputs = sorted(builder.communicate()[0].strip() for builder in builders)
    monkeypatch.setenv("LEADLINE_CACHE_DIR", str(tmp_path / "clean"))
    digest = KernelCache().fetch(PLASTICITY, "sm_80").receipt["files"][CUBIN]
    assert outputs == [f"{is_new} {digest}" for is_new in (False, False, False, True)]


def test_command_builds_ahead_of_time_so_that_nothing_compiles_later(cache, sources, cli, monkeypatch):
    monkeypatch.setattr(cuda_kernels, "ALL_KERNELS", (SMALL, replace(SMALL, fuses_multiply_add=True)))
    assert "holds no kernels" in cli("kernels", "verify")[2]
    assert "6 were built now" in cli("kernels", "build", "--arch", "sm_80,sm_86,sm_90")[1]
    forbid_compiling(monkeypatch)
    assert not cache.fetch(SMALL, "sm_86").is_new
    assert "0 were built now" in cli("kernels", "build", "--arch", "sm_90")[1]
    report = json.loads(cli("kernels", "verify", "--json")[1])
    assert (len(report["sound"]), report["unsound"]) == (6, {})
    status, _, error = cli("kernels", "build", "--arch", "sm_90,hopper")
    assert (status, "builds for sm_" in error) == (2, True)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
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
    for name, spec in ("agent", ENVIRONMENT), ("walk", ENVIRONMENT), ("cuda", SIMULATOR):
        assert any(receipt["inputs"]["kernel"].startswith(spec.source) for receipt in recorded(name))
        assert all(receipt == read_entry(KernelCache().folder / receipt["key"]).receipt for receipt in recorded(name))
    assert recorded("cpu") == []
