"""The command that shows the hardware and libraries, and checks the kernels."""

import platform

import typer

from leadline.cli.options import Json


def doctor(as_json: Json = False) -> None:
    """Show the hardware and libraries, and check the fast kernels against their references."""
    import torch

    from leadline.cli.printing import print_json, print_pairs
    from leadline.native import _core
    from leadline.nn.self_test import kernel_problem
    from leadline.runtime.device import gpu_problem
    from leadline.runtime.installation import library_versions
    from leadline.runtime.threads import core_count
    from leadline.trading.simulator.gpu import simulator_problem

    no_gpu = gpu_problem()
    gpus = [] if no_gpu else [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    problems = {name: kernel_problem(torch.device(name)) for name in (["cpu"] if no_gpu else ["cpu", "cuda"])}
    if not no_gpu:
        problems["cuda"] = problems["cuda"] or simulator_problem(torch.device("cuda", torch.cuda.current_device()))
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
        raise typer.Exit(1)
