"""The Triton kernels build for Ampere and Hopper. No GPU is needed for that."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import leadline

SM86_SHARED_BYTES = 99 * 1024  # what sm_86 gives a block
SM90_SHARED_BYTES = 227 * 1024


@pytest.mark.parametrize(
    ("architecture", "max_bytes"),
    [("80", SM86_SHARED_BYTES), pytest.param("90", SM90_SHARED_BYTES, marks=pytest.mark.slow)],
)
def test_kernels_compile_fit_and_have_no_forbidden_instruction(architecture, max_bytes):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = sys.executable, Path(__file__).parents[1] / "helpers/launches.py", architecture
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    built = [line.split() for line in process.stdout.splitlines()]
    assert not [name for name, shared_bytes, forbidden in built if int(shared_bytes) > max_bytes or int(forbidden)]
    sources = "".join(path.read_text() for path in Path(leadline.__file__).parent.rglob("*.py"))
    assert len({name for name, *_ in built}) == len(re.findall(r"@triton.jit\ndef \w+_kernel", sources))
