"""The manual reads native docstrings from the stub, and `help()` from the extension."""

import ast
from pathlib import Path

import pytest

from leadline import native
from leadline.native import _core


@pytest.mark.parametrize("name", ["step", "step_bar", "p_move"])
def test_stream_has_the_docstrings_of_its_stub(name):
    def find(parent, name):
        return next(node for node in parent.body if getattr(node, "name", None) == name)

    stub = ast.parse(Path(native.__file__).with_name("_core.pyi").read_text())
    assert getattr(_core.Stream, name).__doc__.endswith(ast.get_docstring(find(find(stub, "Stream"), name)))
