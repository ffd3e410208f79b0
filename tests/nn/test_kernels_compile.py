"""The Triton kernels build for Ampere and Hopper. No GPU is needed for that."""

import os
import subprocess
import sys

import pytest

SMALLEST_SHARED_MEMORY = 99 * 1024  # what sm_86 gives a block


def compile_all(architecture):
    import triton
    from triton.backends.compiler import GPUTarget

    from leadline.nn.cfc import kernels as cfc
    from leadline.nn.scan import kernels as scan

    jobs = [
        (kernel, scan.tiling(width), {}) for kernel in (scan.forward_kernel, scan.backward_kernel) for width in (1, 128)
    ]
    for tf32 in (False, True):
        jobs += [(kernel, cfc.tiling(128, tf32), cfc.LAUNCH) for kernel in (cfc.forward_kernel, cfc.backward_kernel)]
        jobs += [
            (kernel, cfc.tiling(300, tf32), cfc.LAUNCH)
            for kernel in (cfc.wide_forward_kernel, cfc.wide_backward_kernel)
        ]
    for kernel, constants, options in jobs:
        kinds = kernel.fn.__annotations__
        signature = {name: "i32" if kinds[name] is int else "*fp32" for name in kernel.arg_names}
        signature |= {"reset": "*i1"} | dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(kernel, signature, constants)
        built = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
        assert built.asm["cubin"]
        assert built.metadata.shared <= SMALLEST_SHARED_MEMORY
        assert "atom." not in built.asm["ptx"]  # atomics would make sums depend on timing
    print(len(jobs))


@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile(architecture):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, __file__, str(architecture)], env=environment, capture_output=True, text=True
    )
    assert done.stdout.strip() == "12", done.stderr[-3000:]


if __name__ == "__main__":
    compile_all(int(sys.argv[1]))
