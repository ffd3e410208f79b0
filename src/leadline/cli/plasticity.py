"""The command for eligibility-trace plasticity."""

from pathlib import Path
from typing import Annotated

from typer import Option

from leadline.cli.options import out_option, positional
from leadline.runs.ownership import require_replaceable
from leadline.runtime.messages import LeadlineError, print_lines


def plasticity(
    trial: Annotated[Path, positional(metavar="TRIAL.npz", help="Arrays named as the arguments.")],
    out: Annotated[Path, out_option(metavar="RESULT.npz", help="The file to write.")],
    force: Annotated[bool, Option("--force", help="Replace the file.")] = False,
    device: Annotated[str, Option(metavar="cpu|cuda|auto|reference", help="All give the same bits.")] = "cpu",
) -> None:
    """Run one trial of eligibility-trace plasticity."""
    from leadline.plasticity.files import run_file, save_result

    if out.suffix.lower() != ".npz" or out.resolve() == trial.resolve():
        raise LeadlineError(f"{out}: give the result a new name that ends in .npz.")
    require_replaceable(out, force=force, inputs=[trial])
    if device not in ("cpu", "cuda", "auto", "reference"):
        raise LeadlineError(f"Unknown device {device!r}. Use cpu, cuda, auto or reference.")
    if device == "auto":
        from leadline.runtime.device import choose_device

        device = choose_device(device).type
    result = run_file(trial, device)
    save_result(result, out)
    audit = result.audit
    counts = ", ".join(f"{name} {audit[name]:,}" for name in ("steps", "kcs", "commands", "synapses"))
    print_lines(f"Wrote {out}, by the back end {audit['backend']}: {counts}.")
