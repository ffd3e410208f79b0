"""Commands for the cache of GPU kernels. Neither needs a GPU."""

from typing import Annotated

from typer import Exit, Option, Typer

from leadline.cli.options import Json
from leadline.runtime.errors import LeadlineError

app = Typer(no_args_is_help=True, help="Build and check the CUDA C++ kernels.")


@app.command()
def build(
    arch: Annotated[str | None, Option(metavar="sm_80,sm_90", help="By default, those of this machine's GPUs.")] = None,
) -> None:
    """Build every kernel ahead of time, so that no later run compiles one."""
    from concurrent.futures import ThreadPoolExecutor
    from itertools import product

    from leadline.native.cuda_kernels import ALL_KERNELS
    from leadline.runtime.console import progress
    from leadline.runtime.kernels.cache import KernelCache, supported_architectures
    from leadline.runtime.threads import core_count

    archs = list(dict.fromkeys(_local_architectures() if arch is None else map(str.strip, arch.split(","))))
    if unknown := [name for name in archs if name not in supported_architectures()]:
        raise LeadlineError(f"--arch {unknown[0]!r}: this NVRTC builds for {', '.join(supported_architectures())}.")
    cache = KernelCache()
    targets = list(product(ALL_KERNELS, archs))
    built = 0
    pool = ThreadPoolExecutor(core_count())
    try:
        with progress("Building", len(targets)) as show:
            for done, kernel in enumerate(pool.map(lambda target: cache.fetch(*target), targets), 1):
                built += kernel.is_new
                show(done, f"{done} of {len(targets)}")
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"{cache.folder}: {len(targets)} kernels for {', '.join(archs)}, of which {built} were built now.")


@app.command()
def verify(as_json: Json = False) -> None:
    """Check every cached kernel against its receipt. Exits with 1 if one fails."""
    from collections import Counter

    from leadline.cli.printing import print_json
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
        print(f"{cache.folder}: {len(valid)} valid, {len(invalid)} invalid")
        builds = Counter((receipt["inputs"]["arch"], receipt["inputs"]["compiler"]["version"]) for receipt in valid)
        for (arch, compiler), count in sorted(builds.items()):
            print(f"{count} for {arch}, by {compiler}")
        for path, problem in invalid.items():
            print(f"FAILED {path}: {problem}")
        if invalid:
            print("Those are never loaded. A run or `leadline kernels build` replaces the ones that it needs.")
    if invalid:
        raise Exit(1)


def _local_architectures() -> list[str]:
    import torch

    from leadline.runtime.device import gpu_problem

    if problem := gpu_problem():
        raise LeadlineError(f"There is no GPU here to ask: {problem}. Name the cards, as in --arch sm_80,sm_86,sm_90.")
    return ["sm_{}{}".format(*torch.cuda.get_device_capability(index)) for index in range(torch.cuda.device_count())]
