"""The Triton kernels build for Ampere and Hopper. No GPU is needed for that."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import leadline

SMALLEST_SHARED_MEMORY = 99 * 1024  # what sm_86 gives a block
HOPPERS_SHARED_MEMORY = 227 * 1024


@pytest.mark.parametrize(("architecture", "room"), [("80", SMALLEST_SHARED_MEMORY), ("90", HOPPERS_SHARED_MEMORY)])
def test_kernels_compile_fit_and_have_no_forbidden_instruction(architecture, room):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = sys.executable, Path(__file__).parents[1] / "helpers/launches.py", architecture
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    built = [line.split() for line in done.stdout.splitlines()]
    assert not [own for own in built if int(own[1]) > room or int(own[2])]
    sources = "".join(own.read_text() for own in Path(leadline.__file__).parent.rglob("*.py"))
    assert len({own[0] for own in built}) == len(re.findall(r"@triton.jit\ndef \w+_kernel", sources))
