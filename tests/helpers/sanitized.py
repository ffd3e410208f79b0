"""Run pytest on the copy of the package in a given folder, not on the editable install. `make sanitize` uses it."""

import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    sys.meta_path[:] = [finder for finder in sys.meta_path if "ScikitBuild" not in type(finder).__name__]
    sys.path.insert(0, str(folder))
    from leadline.native import _core

    built = Path(_core.__file__)
    assert built.is_relative_to(folder) and b"__asan_" in built.read_bytes() and b"__ubsan_" in built.read_bytes()
    sys.exit(pytest.main(["--capture=sys", *sys.argv[2:]]))  # a sanitizer reports straight to the descriptor
