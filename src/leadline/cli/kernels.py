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
    from leadline.runtime.kernels.cache import KernelCache
    from leadline.runtime.kernels.compiler import architectures
    from leadline.runtime.threads import core_count

    names = list(dict.fromkeys(_own_architectures() if arch is None else (own.strip() for own in arch.split(","))))
    if unknown := [name for name in names if name not in architectures()]:
        raise LeadlineError(f"--arch {unknown[0]!r}: this NVRTC builds for {', '.join(architectures())}.")
    cache, wanted, new, pool = KernelCache(), list(product(ALL_KERNELS, names)), 0, ThreadPoolExecutor(core_count())
    try:
        with progress("Building", len(wanted)) as show:
            for done, built in enumerate(pool.map(lambda own: cache.fetch(*own), wanted), 1):
                new += built.is_new
                show(done, f"{done} of {len(wanted)}")
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"{cache.folder}: {len(wanted)} kernels for {', '.join(names)}, of which {new} were built now.")


@app.command()
def verify(as_json: Json = False) -> None:
    """Check every cached kernel against its receipt. Exits with 1 if one fails."""
    from collections import Counter

    from leadline.cli.printing import print_json
    from leadline.runtime.kernels.cache import Built, KernelCache

    cache = KernelCache()
    if not (found := dict(cache.check())):
        raise LeadlineError(
            f"{cache.folder} holds no kernels. Check LEADLINE_CACHE_DIR, or run `leadline kernels build`."
        )
    sound = [own.receipt for own in found.values() if isinstance(own, Built)]
    unsound = {str(entry): str(own) for entry, own in found.items() if not isinstance(own, Built)}
    if as_json:
        print_json({"dir": str(cache.folder), "sound": sound, "unsound": unsound})
    else:
        print(f"{cache.folder}: {len(sound)} sound, {len(unsound)} not")
        kinds = Counter(f"{own['inputs']['arch']}, by {own['inputs']['compiler']['version']}" for own in sound)
        for kind, count in sorted(kinds.items()):
            print(f"{count} for {kind}")
        for entry, problem in unsound.items():
            print(f"FAILED {entry}: {problem}")
        if unsound:
            print("Those are never loaded. A run or `leadline kernels build` replaces the ones that it needs.")
    if unsound:
        raise Exit(1)


def _own_architectures() -> list[str]:
    import torch

    from leadline.runtime.device import gpu_problem

    if problem := gpu_problem():
        raise LeadlineError(f"There is no GPU here to ask: {problem}. Name the cards, as in --arch sm_80,sm_86,sm_90.")
    return ["sm_{}{}".format(*torch.cuda.get_device_capability(own)) for own in range(torch.cuda.device_count())]
