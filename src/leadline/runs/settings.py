"""Typed settings in sections, layered from TOML files, `--set` and flags."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from leadline.runtime.errors import LeadlineError

FORMAT_VERSION = 1
SECTIONS = {  # of all commands
    *("data", "columns", "cache", "split", "tuned", "model", "train", "controllers", "score", "costs", "strategy"),
    *("risk", "backtest", "agent", "reward", "dqn", "ppo", "components", "offline", "walk", "tune"),
}
READ_PREFIXES = "data.", "columns.", "cache."  # how the names of the settings for reading begin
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
    """A group of settings. Unknown names are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


Config = TypeVar("Config", bound=Section)


class _Shared(str):
    """A name among tuned settings. Those serve several commands, and each takes its own sections."""


def is_shared(name: str) -> bool:
    return isinstance(name, _Shared)


def duration_ns(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(\w+)\s*", text)
    if not match or match[2] not in _UNIT_NS:
        raise ValueError("a duration needs a number and a unit (ns, us, ms, s, min, h or d), such as 500ms")
    length = int(Decimal(match[1]) * _UNIT_NS[match[2]])
    if length > 10**18:
        raise ValueError("a duration must be under 30 years")
    return length


def _period_ns(text: str) -> None:
    if not duration_ns(text):
        raise ValueError("the duration must be above 0")


def duration_text(length_ns: int) -> str:
    """The inverse of `duration_ns`, in the largest unit up to seconds that it reaches."""
    unit = next(unit for unit in ("s", "ms", "us", "ns") if length_ns >= _UNIT_NS[unit] or unit == "ns")
    return f"{(Decimal(length_ns) / _UNIT_NS[unit]).normalize():f}{unit}"


def size_bytes(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([KMGT]?)B\s*", text.upper())
    if not match:
        raise ValueError("a size needs a number and a unit (B, kB, MB, GB or TB), such as 50GB")
    return int(Decimal(match[1]) * 1000 ** " KMGT".index(match[2] or " "))


def parsed_by(parse: Callable[[str], object]) -> AfterValidator:
    """Keep a setting as the user wrote it, but refuse it unless `parse` takes it."""

    def check(text: str) -> str:
        parse(text)
        return text.strip()

    return AfterValidator(check)


def as_list(value: Any) -> Any:
    """Lets a list be written as `a,b`, or as its one item."""
    return value.split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value


Duration = Annotated[str, parsed_by(duration_ns)]
PositiveDuration = Annotated[str, parsed_by(_period_ns)]
Size = Annotated[str, parsed_by(size_bytes)]


def read_toml(path: Path) -> dict[str, Any]:
    """The file's settings, keyed as `section.key`."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise LeadlineError(f"{path}: cannot read the settings: {error.strerror}.") from error
    except ValueError as error:
        raise LeadlineError(f"{path}: not valid TOML: {error}.") from error
    if (version := document.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise LeadlineError(f"{path}: settings format {version} is not known here. Upgrade Leadline.")
    return _flatten(document)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Read `section.key=value` pairs. Values stay text for their setting to convert, except TOML lists."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise LeadlineError(f"--set {assignment}: write it as section.key=value.")
        try:
            values[name] = tomllib.loads(f"v = {text}")["v"] if text.startswith(("[", '"', "'")) else text
        except tomllib.TOMLDecodeError as error:
            raise LeadlineError(f"--set {assignment}: the list or the quotes are not closed.") from error
    return values


def merge_settings(file: str | os.PathLike[str] | None, *layers: Mapping[str, Any] | None) -> dict[str, Any]:
    """What the user gave, keyed as `section.key`: a TOML file, then each layer over it. None means not given."""
    if not (isinstance(file, str | os.PathLike | None) and all(isinstance(own, Mapping | None) for own in layers)):
        raise LeadlineError(
            '`config` is the path of a TOML file, and `settings` a mapping such as {"model.width": 64}.'
        )
    merged: dict[str, Any] = {}
    for layer in {} if file is None else read_toml(Path(file)), *(_flatten(own or {}) for own in layers):
        is_tuned = any(name == "tuned.until" and not is_shared(name) for name in layer)
        merged |= {_Shared(name) if is_tuned else name: value for name, value in layer.items() if value is not None}
    return merged


def build_config(kind: type[Config], *layers: Mapping[str, Any]) -> Config:
    """Make a configuration from `section.key` mappings. Later layers win."""
    known = _flatten(kind().model_dump())
    sections: dict[str, dict[str, Any]] = {}
    for layer in layers:
        for name, value in layer.items():
            if is_shared(name) and name.split(".")[0] in SECTIONS - set(kind.model_fields):
                continue
            if name not in known:
                raise LeadlineError(f"Unknown setting {name!r}. {_suggestion(name, list(known))}")
            section, key = name.split(".")
            sections.setdefault(section, {})[key] = value
    return _validated(kind, sections)


def override(config: Config, values: Mapping[str, Any]) -> Config:
    """A copy with other values for some known settings."""
    for name, value in values.items():
        section, key = name.split(".")
        old = getattr(config, section)
        given = {own: getattr(old, own) for own in old.model_fields_set} | {key: value}
        config = config.model_copy(update={section: _validated(type(old), given, section)})
    return config


def full_name(key: str, known: list[str], problem: str) -> str:
    """`section.key`, from that or from the key alone."""
    if found := [name for name in known if key in (name, name.split(".")[1])]:
        return found[0]
    raise LeadlineError(f"The setting {key!r} {problem}. {_suggestion(key, known)}")


def _validated(kind: type[Config], values: Mapping[str, Any], *section: str) -> Config:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(str(part) for part in (*section, *first["loc"])[:2])
        given = f" = {first['input']!r}" if "." in name else ""
        raise LeadlineError(f"Setting {name}{given}: {first['msg'].removeprefix('Value error, ')}.") from error


def as_mapping(config: Section) -> dict[str, Any]:
    return _flatten(config.model_dump(mode="json"))


def as_toml(config: Section, without: Iterable[str] = ()) -> str:
    """`without` names sections, or settings as `section.key`."""
    values, left_out = as_mapping(config), set(without)
    return toml_text({name: value for name, value in values.items() if not {name, name.split(".")[0]} & left_out})


def toml_text(values: Mapping[str, Any]) -> str:
    """From `section.key` names. None is left out."""
    sections: dict[str, list[str]] = {}
    for name, value in values.items():
        section, key = name.split(".", 1)
        if value is not None:  # JSON spells numbers, booleans, strings and lists of them as TOML does
            sections.setdefault(section, [f"[{section}]"]).append(f"{key} = {json.dumps(value, ensure_ascii=False)}")
    return "\n\n".join([f"format_version = {FORMAT_VERSION}", *map("\n".join, sections.values())]) + "\n"


def _flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{key}": inner for key, inner in _flatten(value).items()}
        else:
            flat[name] = value
    return flat


def _suggestion(name: str, known: list[str]) -> str:
    same_key = [other for other in known if other.split(".")[1] == name.split(".")[-1]]
    spelt = {other if "." in name else other.split(".")[1]: other for other in known}
    close = same_key or [spelt[own] for own in difflib.get_close_matches(name, list(spelt), n=1)]
    return f"Did you mean {close[0]!r}?" if close else f"The settings are: {', '.join(known)}."
