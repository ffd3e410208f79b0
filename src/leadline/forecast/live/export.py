"""Writing a forecaster as a C library: the live stream's own native code, and its chains and weights as C++."""

import re
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

import leadline.native
from leadline.features.extra import LIMIT
from leadline.forecast.live.stream import WARNINGS, StreamSpec
from leadline.forecast.stages.chains import NATIVE_NETWORKS, Call
from leadline.native import _core
from leadline.runtime.files import write_errors, write_text
from leadline.runtime.messages import LeadlineError

_NATIVE = Path(leadline.native.__file__).parent
_HEADERS = "data/feed.hpp", "nn/forecast.hpp", "nn/trees.hpp"  # and those that they include
# C's headers, and those that they and the C++ library include. The library's own would hide one of its name.
_SYSTEM_HEADER = (
    r"std[a-z]+|alloca|assert|complex|ctype|endian|errno|features|fenv|float|inttypes|iso646|libintl|limits|locale|math"
    r"|pthread|sched|semaphore|setjmp|signal|strings?|syscall|tgmath|threads|time|uchar|unistd|wchar|wctype"
)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def export_library(spec: StreamSpec, folder: Path, name: str, *, force: bool) -> None:
    """Writes the library's sources. `name` starts each of its C names."""
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise LeadlineError(f"--name starts C names, so it is lower-case letters, digits and _, unlike {name!r}.")
    if re.fullmatch(_SYSTEM_HEADER, name):
        raise LeadlineError(
            f"--name {name} would hide the system's header {name}.h. Choose another, such as my_{name}."
        )
    if not spec.model.streams_natively:
        raise LeadlineError(
            f"Only {', '.join(NATIVE_NETWORKS)}, logistic, lightgbm and their blends can be exported. This run's "
            "model needs Python."
        )
    files = _model_files(spec, name) | {f"src/leadline/{path}": text for path, text in _native_headers().items()}
    if not force and (existing := [path for path in files if (folder / path).exists()]):
        raise LeadlineError(f"{folder / existing[0]} already exists. Choose another folder, or give --force.")
    for path, text in files.items():
        with write_errors(folder):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
        write_text(folder / path, text)


def _native_headers() -> dict[str, str]:
    texts, wanted = dict[str, str](), [_NATIVE / path for path in _HEADERS]
    for path in wanted:
        if (key := path.relative_to(_NATIVE).as_posix()) not in texts:
            texts[key] = path.read_text()
            included = re.findall(r'#include "(.+)"', texts[key])
            wanted += [_NATIVE / own if (_NATIVE / own).exists() else path.with_name(own) for own in included]
    return texts


def _model_files(spec: StreamSpec, name: str) -> dict[str, str]:
    model, features, source = spec.model.live_model(), spec.features, _Source()
    scaling = (np.array(own, np.float64) for own in (features.centres, features.inverse_scales))
    extra = len(features.extra), features.place.start, list(map(int, features.sources)), *scaling, float(LIMIT)
    context = {
        "name": name,
        "NAME": name.upper(),
        "takes_bars": features.kind == "bars",
        "horizons": [_c_text(str(horizon)) for horizon in spec.model.horizons],
        "features": [_c_text(column.name) for column in features.extra],
        "symbol": _c_text(spec.provenance.symbol),
        "units": spec.units,
        "statuses": _core.STATUSES,
        "warnings": WARNINGS,
        "feed": list(map(source.expression, spec.feed_arguments)),
        "extra": ", ".join(map(source.expression, extra)),
        "expected_move": ", ".join(map(source.expression, spec.expected_move_arguments(model))),
        "chains": [source.expression(chain) for chain in model.chains],
    }
    templates = {f"include/{name}.h": "header.h", f"src/{name}.cpp": "library.cpp", "CMakeLists.txt": "CMakeLists.txt"}
    files = {path: _TEMPLATES.get_template(f"{template}.jinja").render(context) for path, template in templates.items()}
    return files | {f"src/{name}_weights.inc": "".join(source.definitions)}


def _c_text(text: str) -> str:
    """Returns a string literal. Any byte that could end it, or a comment, is escaped."""
    return '"' + re.sub(rb"[^\w .:+-]", lambda match: b"\\%03o" % match[0][0], text.encode()).decode() + '"'


class _Source:
    """Writes calls as C++ expressions, and defines each distinct array once."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self._names: dict[tuple[str, bytes], str] = {}

    def expression(self, value: Any) -> str:
        match value:
            case Call(function="Dense", arguments=(weight, bias)):
                return f"Dense({self._array(weight)}, {self._array(bias)}, {weight.shape[0]}, {weight.shape[1]})"
            case Call(function="Trees", arguments=(inputs, features, values, starts)):
                arrays = f"{self._array(features)}, {self._array(values)}"
                return f"Trees({inputs}, {arrays}, {features.shape[1]}, {self.expression(starts)}).stage()"
            case Call():
                return f"{value.function}({', '.join(map(self.expression, value.arguments))})"
            case list():
                separator = ",\n             " if value and isinstance(value[0], Call) else ", "
                return "{" + separator.join(map(self.expression, value)) + "}"
            case np.ndarray():
                return f"{{{self._array(value)}, {self._array(value)} + {value.size}}}" if value.size else "{}"
        return repr(value).lower()

    def _array(self, array: Any) -> str:
        kind = {"float32": "float", "float64": "double", "int32": "int32_t"}[array.dtype.name]
        if (key := (kind, array.tobytes())) not in self._names:
            name = self._names[key] = f"kArray{len(self._names)}"
            # The shortest digits that give the same bits. A float's suffix keeps them from being rounded twice.
            cells = [f"{cell}f" if kind == "float" else cell for cell in array.ravel().astype(str).tolist()]
            lines = (", ".join(cells[start : start + 8]) for start in range(0, len(cells), 8))
            self.definitions.append(f"const {kind} {name}[] = {{\n    " + ",\n    ".join(lines) + "};\n")
        return self._names[key]
