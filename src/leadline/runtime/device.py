"""Choosing the device, and the precision of its matrix products."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from leadline.runtime.messages import LeadlineError, note

_MIN_CAPABILITY = 8, 0  # older cards have neither bf16 nor TF32, and Triton does not support them
_GPU_RESERVE_BYTES = 400 << 20  # library workspaces, and the allocator's rounding


def gpu_problem() -> str | None:
    """Returns why the GPU cannot be used, or None if it can."""
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return "PyTorch finds no CUDA device or driver"
    if (capability := torch.cuda.get_device_capability()) < _MIN_CAPABILITY:
        found, needed = ("{}.{}".format(*own) for own in (capability, _MIN_CAPABILITY))
        return (
            f"the {torch.cuda.get_device_name()} has compute capability {found}, and the kernels need {needed} (Ampere)"
        )
    if importlib.util.find_spec("triton") is None:
        return "Triton, which builds the GPU kernels, is not installed"
    return None


def choose_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise LeadlineError(f"Unknown device {name!r}. Use auto, cpu or cuda.")
    if name == "cpu":
        return torch.device("cpu")
    problem = gpu_problem()
    if problem and name == "cuda":
        raise LeadlineError(f"Cannot use the device cuda: {problem}. Try `leadline doctor`, or --device cpu.")
    if name == "auto":
        note(f"Device: cpu ({problem})" if problem else f"Device: cuda ({torch.cuda.get_device_name()})")
    return torch.device("cpu") if problem else torch.device("cuda", torch.cuda.current_device())


def gpu_memory_bytes(device: torch.device) -> tuple[int, int]:
    """Returns this process's share of a GPU's memory, and how much of it is free, not counting PyTorch's cache."""
    free, total = torch.cuda.mem_get_info(device)
    share = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return share, min(free, share - torch.cuda.memory_reserved(device))


def usable_bytes(device: torch.device) -> int:
    """Returns what is free on a GPU, or half of the host's memory."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return gpu_memory_bytes(device)[1] - _GPU_RESERVE_BYTES
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


@contextmanager
def matmul_precision(*, tf32: bool) -> Iterator[None]:
    """Sets how the GPU multiplies float32 matrices, in PyTorch and in our kernels alike."""
    switches: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.rnn]
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "tf32" if tf32 else "ieee"
    try:
        yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


@contextmanager
def default_precision() -> Iterator[None]:
    """Runs the block in float32 with gradients on, whatever the caller's default dtype, autocast and `no_grad`."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.enable_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds PyTorch for the block, and gives the caller's random state back afterwards."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield


def random_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def set_random_state(state: torch.Tensor, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_rng_state(state, device)
    else:
        torch.set_rng_state(state)
