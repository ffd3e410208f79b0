"""Typed settings in sections, layered from TOML files, `--set` and flags. Each package declares its own sections."""

import difflib
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import tomli_w
from pydantic import AfterValidator, BaseModel, ByteSize, ConfigDict, TypeAdapter, ValidationError

from leadline.runs import versions
from leadline.runtime.messages import LeadlineError

Settings = Mapping[str, object]  # unchecked values by `section.key`; `build_config` gives them their types
READ_PREFIXES = "data.", "columns.", "cache."  # the settings that say how files are read

_UNIT_NS = {
    "ns": 1,
    "us": 10**3,
    "µs": 10**3,
    "ms": 10**6,
    "s": 10**9,
    "min": 60 * 10**9,
    "h": 3600 * 10**9,
    "d": 86_400 * 10**9,
}


class Section(BaseModel):
    """A group of settings, or a command's whole configuration as a group of such groups. Unknown names are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def for_settings(cls, settings: Settings) -> type[Self]:
        """Returns the type that checks these settings, where one of them decides which others there are."""
        return cls


Config = TypeVar("Config", bound=Section)


class TunedName(str):
    """The name of a setting from a study's result. That serves several commands, so each skips the others' sections."""


def duration_ns(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(\w+)\s*", text)
    if not match or match[2] not in _UNIT_NS:
        raise ValueError("a duration needs a number and a unit (ns, us, ms, s, min, h or d), such as 500ms")
    length_ns = int(Decimal(match[1]) * _UNIT_NS[match[2]])
    if length_ns > 10**18:
        raise ValueError("a duration must be under 30 years")
    return length_ns


def _require_positive_duration(text: str) -> None:
    if not duration_ns(text):
        raise ValueError("the duration must be above 0")


def duration_text(length_ns: int) -> str:
    """Inverts `duration_ns`, in the largest unit up to seconds that the length reaches."""
    unit = next(unit for unit in ("s", "ms", "us", "ns") if length_ns >= _UNIT_NS[unit] or unit == "ns")
    return f"{(Decimal(length_ns) / _UNIT_NS[unit]).normalize():f}{unit}"


def size_bytes(text: str) -> int:
    # Alone, ByteSize would read both "50" and "50,5GB" as 50 bytes.
    if not re.fullmatch(r"(?i)\s*\d+(\.\d+)?\s*([KMGT]i?)?B\s*", text):
        raise ValueError("a size needs a number and a unit (B, kB, MB, GB or TB), such as 50GB")
    return int(TypeAdapter(ByteSize).validate_python(text))


def parsed_by(parse: Callable[[str], object]) -> AfterValidator:
    """Returns a validator that keeps a setting as the user wrote it, but refuses what `parse` refuses."""

    def check(text: str) -> str:
        parse(text)
        return text.strip()

    return AfterValidator(check)


def as_list(value: object) -> object:
    """Lets a list be written as `a,b`, or as its one item."""
    if isinstance(value, str):
        return value.split(",")
    return [value] if isinstance(value, int) else value


Duration = Annotated[str, parsed_by(duration_ns)]
PositiveDuration = Annotated[str, parsed_by(_require_positive_duration)]
Size = Annotated[str, parsed_by(size_bytes)]


def read_toml(path: Path) -> dict[str, object]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise LeadlineError(f"{path}: cannot read the settings: {error.strerror}.") from error
    except ValueError as error:
        raise LeadlineError(f"{path}: not valid TOML: {error}.") from error
    document = versions.SETTINGS.upgrade({"format_version": versions.SETTINGS.version} | document, path)
    del document["format_version"]
    return _flatten(document)


def toml_text(settings: Settings) -> str:
    """Returns the settings as a TOML document, without those that are None or list it: TOML has no such value."""
    sections: dict[str, dict[str, object]] = {}
    for name, value in settings.items():
        section, key = name.split(".", 1)
        if None not in (value if isinstance(value, list | tuple) else [value]):
            sections.setdefault(section, {})[key] = value
    return tomli_w.dumps({"format_version": versions.SETTINGS.version, **sections})


def as_toml(config: Section, without: Iterable[str] = ()) -> str:
    """Returns a configuration as TOML, without the named sections or `section.key` settings."""
    settings, left_out = as_mapping(config), set(without)
    return toml_text({name: value for name, value in settings.items() if not {name, name.split(".")[0]} & left_out})


def parse_assignments(assignments: Iterable[str]) -> dict[str, object]:
    """Reads `section.key=value` pairs. Values stay text for their setting to convert, except TOML lists."""
    settings = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise LeadlineError(f"--set {assignment}: write it as section.key=value.")
        try:
            settings[name] = tomllib.loads(f"v = {text}")["v"] if text.startswith(("[", '"', "'")) else text
        except tomllib.TOMLDecodeError as error:
            raise LeadlineError(f"--set {assignment}: the list or the quotes are not closed.") from error
    return settings


def merge_settings(file: str | os.PathLike[str] | None, *layers: Settings | None) -> dict[str, object]:
    """Returns a TOML file's settings with each layer over them. Layers may nest, and None means not given."""
    is_path = isinstance(file, str | os.PathLike | None)
    if not (is_path and all(isinstance(layer, Mapping | None) for layer in layers)):
        raise LeadlineError(
            '`config` is the path of a TOML file, and `settings` a mapping such as {"model.width": 64}.'
        )
    merged: dict[str, object] = {}
    for layer in {} if file is None else read_toml(Path(file)), *(_flatten(layer or {}) for layer in layers):
        is_tuned = any(name == "tuned.until" and not isinstance(name, TunedName) for name in layer)
        merged |= {TunedName(name) if is_tuned else name: value for name, value in layer.items() if value is not None}
    return merged


def build_config(config_type: type[Config], *layers: Settings) -> Config:
    """Checks settings and returns them as a typed configuration. Later layers win."""
    config_type = config_type.for_settings({name: value for layer in layers for name, value in layer.items()})
    known = _flatten(config_type().model_dump())
    sections: dict[str, dict[str, object]] = {}
    for layer in layers:
        for name, value in layer.items():
            if isinstance(name, TunedName) and name.split(".")[0] not in config_type.model_fields:
                continue
            if name not in known:
                raise LeadlineError(f"Unknown setting {name!r}. {_suggestion(name, list(known))}")
            section, key = name.split(".")
            sections.setdefault(section, {})[key] = value
    return _validated(config_type, sections)


def override(config: Config, settings: Settings) -> Config:
    """Returns a copy of the configuration with other values for some of its settings."""
    for name, value in settings.items():
        section, key = name.split(".")
        old = getattr(config, section)
        values = {field: getattr(old, field) for field in old.model_fields_set} | {key: value}
        config = config.model_copy(update={section: _validated(type(old), values, section)})
    return config


def as_mapping(config: Section) -> dict[str, Any]:
    """Returns every setting of a configuration by `section.key`, as a JSON value."""
    return _flatten(config.model_dump(mode="json"))


def full_name(key: str, known: list[str], problem: str) -> str:
    """Returns `section.key`, given that or the key alone. `problem` says what is wrong with any other.

    A user may name a strategy's parameter as any other setting, such as `spread`, and then means that parameter.
    """
    if matches := [name for name in known if key in (name, name.split(".")[1])]:
        return min(matches, key=lambda name: not name.startswith("strategy."))
    raise LeadlineError(f"The setting {key!r} {problem}. {_suggestion(key, known)}")


def _validated(config_type: type[Config], values: Mapping[str, object], *section: str) -> Config:
    try:
        return config_type.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(str(part) for part in (*section, *first["loc"])[:2])
        value = f" = {first['input']!r}" if "." in name else ""
        raise LeadlineError(f"Setting {name}{value}: {first['msg'].removeprefix('Value error, ')}.") from error


def _flatten(nested: Mapping[str, object]) -> dict[str, object]:
    flat: dict[str, object] = {}
    for name, value in nested.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{key}": inner for key, inner in _flatten(value).items()}
        else:
            flat[name] = value
    return flat


def _suggestion(name: str, known: list[str]) -> str:
    same_key = [other for other in known if other.split(".")[1] == name.split(".")[-1]]
    by_spelling = {other if "." in name else other.split(".")[1]: other for other in known}
    close = same_key or [by_spelling[match] for match in difflib.get_close_matches(name, list(by_spelling), n=1)]
    return f"Did you mean {close[0]!r}?" if close else f"The settings are: {', '.join(known)}."
