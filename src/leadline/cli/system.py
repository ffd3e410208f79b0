"""Commands about this machine: its hardware and libraries, and its cache of GPU kernels."""

import platform
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Annotated

from typer import Exit, Option, Typer

from leadline.cli.options import Json
from leadline.cli.printing import print_json, print_pairs
from leadline.runtime.messages import LeadlineError, print_lines, progress
from leadline.runtime.threads import core_count

kernels_app = Typer(no_args_is_help=True, help="Build and check the CUDA C++ kernels.")


def doctor(as_json: Json = False) -> None:
    """Show the hardware and libraries, and check the fast kernels against their references."""
    import torch

    from leadline.forecast.self_test import fused_problem
    from leadline.native import _core
    from leadline.nn.self_test import kernel_problem
    from leadline.runtime.device import gpu_problem
    from leadline.runtime.installation import library_versions
    from leadline.trading.simulator.gpu import simulator_problem

    no_gpu = gpu_problem()
    gpus = [] if no_gpu else [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    problems = {name: kernel_problem(torch.device(name)) for name in (["cpu"] if no_gpu else ["cpu", "cuda"])}
    if not no_gpu:
        gpu = torch.device("cuda", torch.cuda.current_device())
        problems["cuda"] = problems["cuda"] or fused_problem(gpu) or simulator_problem(gpu)
    report: dict[str, str | None] = {
        "system": platform.platform(),
        "cpu": f"{core_count()} cores, {torch.get_num_threads()} threads in use, {_core.instruction_set()}",
        "gpu": "; ".join(f"{c.name}, {c.total_memory / 1e9:.0f} GB, sm_{c.major}{c.minor}" for c in gpus)
        or f"none: {no_gpu}",
        "cuda": torch.version.cuda,
        **{f"{name}_kernels": f"FAILED: {problem}" if problem else "ok" for name, problem in problems.items()},
        **library_versions(),
    }
    if as_json:
        print_json(report)
    else:
        print_pairs([(name.replace("_", " "), value or "not installed") for name, value in report.items()])
    if any(problems.values()):
        raise Exit(1)


@kernels_app.command()
def build(
    arch: Annotated[str | None, Option(metavar="sm_80,sm_90", help="By default, those of this machine's GPUs.")] = None,
) -> None:
    """Build every kernel ahead of time, so that no later run compiles one."""
    from leadline.native.cuda_kernels import ALL_KERNELS
    from leadline.runtime.kernels.cache import KernelCache, supported_architectures

    archs = list(dict.fromkeys(_local_architectures() if arch is None else map(str.strip, arch.split(","))))
    if unknown := [name for name in archs if name not in supported_architectures()]:
        raise LeadlineError(f"--arch {unknown[0]!r}: this NVRTC builds for {', '.join(supported_architectures())}.")
    cache = KernelCache()
    targets = list(product(ALL_KERNELS, archs))
    built = 0
    with ThreadPoolExecutor(core_count()) as pool, progress("Building", len(targets)) as show:
        for done, kernel in enumerate(pool.map(lambda target: cache.fetch(*target), targets), 1):
            built += kernel.is_new
            show(done, f"{done} of {len(targets)}")
    kernels = f"{len(targets)} kernels for {', '.join(archs)}"
    print_lines(f"{cache.folder}: {kernels}, of which {built} were built now.")


@kernels_app.command()
def verify(as_json: Json = False) -> None:
    """Check every cached kernel against its receipt. Exits with 1 if one fails."""
    from leadline.runtime.kernels.cache import CachedKernel, KernelCache

    cache = KernelCache()
    if not (entries := dict(cache.verify())):
        advice = "Check LEADLINE_CACHE_DIR, or run `leadline kernels build`."
        raise LeadlineError(f"{cache.folder} holds no kernels. {advice}")
    valid = [entry.receipt for entry in entries.values() if isinstance(entry, CachedKernel)]
    invalid = {str(path): str(entry) for path, entry in entries.items() if not isinstance(entry, CachedKernel)}
    if as_json:
        print_json({"dir": str(cache.folder), "sound": valid, "unsound": invalid})
    else:
        print_lines(f"{cache.folder}: {len(valid)} valid, {len(invalid)} invalid")
        builds = Counter((receipt["inputs"]["arch"], receipt["inputs"]["compiler"]["version"]) for receipt in valid)
        for (arch, compiler), count in sorted(builds.items()):
            print_lines(f"{count} for {arch}, by {compiler}")
        for path, problem in invalid.items():
            print_lines(f"FAILED {path}: {problem}")
        if invalid:
            print_lines("Those are never loaded. A run or `leadline kernels build` replaces the ones that it needs.")
    if invalid:
        raise Exit(1)


def _local_architectures() -> list[str]:
    import torch

    from leadline.runtime.device import gpu_problem

    if problem := gpu_problem():
        raise LeadlineError(f"There is no GPU here to ask: {problem}. Name the cards, as in --arch sm_80,sm_86,sm_90.")
    return ["sm_{}{}".format(*torch.cuda.get_device_capability(index)) for index in range(torch.cuda.device_count())]
