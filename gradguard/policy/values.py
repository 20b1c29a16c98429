"""How a policy's values may be spelled, and what is said about a bad one."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated, Any, TypeAlias, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

KeyPath: TypeAlias = tuple[str | int, ...]
"""The keys and list indices that lead to a setting."""
_SHOWN_PROBLEMS = 10


@dataclass(frozen=True)
class SettingProblem:
    """What is wrong or doubtful about one setting."""

    path: KeyPath
    message: str


class PolicyError(ValueError):
    """A policy that cannot be read, or holds a bad setting."""

    problems: Sequence[SettingProblem] = ()

    def __init__(self, message: str) -> None:
        # It quotes the user's file, which must not move the cursor.
        escaped = (char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in message)
        super().__init__("".join(escaped))

    @classmethod
    def listing(
        cls, problems: Sequence[SettingProblem], place_of: Callable[[KeyPath], str] | None = None
    ) -> PolicyError:
        """One error with a line for each of the first problems. `place_of` gives a key's `file:line`."""
        shown = problems[:_SHOWN_PROBLEMS]
        lines = [f"{place_of(problem.path)}: {problem.message}" if place_of else problem.message for problem in shown]
        if len(problems) > len(shown):
            lines.append(f"and {len(problems) - len(shown)} more")
        error = cls("\n".join(lines))
        error.problems = problems
        return error


class Section(BaseModel):
    """A group of settings. Keys match in any letter case. A heading with nothing under it keeps its defaults."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _with_plain_keys(cls, given: Any) -> Any:
        if given is None:
            return {}
        if not isinstance(given, Mapping):
            return given
        settings: dict[str, Any] = {}
        for spelling, value in given.items():
            key = str(spelling).strip().lower()
            if key in settings:
                raise PydanticCustomError("repeated_key", "repeated", {"key": str(spelling)})
            field = cls.model_fields.get(key)
            default = field.get_default(call_default_factory=True) if field else None
            # A bare key is an empty list or mapping only where that is the default. A bare `actions:` is refused.
            is_left_empty = value is None and default in ((), {})
            settings[key] = default if is_left_empty else value
        return settings


def as_switch(value: Any, on: Any, off: Any) -> Any:
    """Read `yes` or `no` in place of a section, as `on` or `off`. Any other value stays as it is."""
    word = str(value).lower() if isinstance(value, str | bool) else None
    if word in ("yes", "true", "on"):
        return on
    if word in ("no", "false", "off", "none"):
        return off
    return value


def _lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    """Read a single value as a list of one, and a set in a fixed order."""
    if isinstance(value, Set):
        return sorted(value, key=str)
    return [value] if isinstance(value, str | int | Mapping | BaseModel) else value


def _number(value: Any) -> Any:
    """Refuse a boolean as a number, and read text with an exponent."""
    if isinstance(value, bool):
        raise ValueError(f"should be a number, got {value}")
    if isinstance(value, str) and "e" in value.lower():  # pydantic reads `1e3` as a float, but not as an integer
        with suppress(ValueError):
            return float(value)
    return value


def _text(value: Any) -> Any:
    """Read an integer as text, since the children of a `Sequential` are named by numbers."""
    return str(value) if type(value) is int else value


def _import_path(path: str) -> str:
    parts = path.replace(":", ".", 1).split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise ValueError(f"should be an import path such as `package.module.name`, got {reprlib.repr(path)}")
    return path


AnyCase = BeforeValidator(_lowered)
OneOrMany = BeforeValidator(_listed)
FromText = BeforeValidator(_number)
Text: TypeAlias = Annotated[str, BeforeValidator(_text)]
ImportPath: TypeAlias = Annotated[str, AfterValidator(_import_path)]


def problems_in(error: ValidationError, root: type[BaseModel]) -> list[SettingProblem]:
    """Pydantic's errors in the policy's own words. `root` is the model that was validated."""
    return [_problem(details, root) for details in error.errors()]


def nearest(word: str, names: Iterable[str]) -> str:
    """A question to append to a message; empty if no name is close."""
    return "".join(f". Did you mean `{name}`?" for name in get_close_matches(word.lower(), list(names), n=1))


def _problem(details: ErrorDetails, root: type[BaseModel]) -> SettingProblem:
    path = details["loc"]
    kind = details["type"]
    context = details.get("ctx", {})
    key = ".".join(map(str, path))
    if kind == "repeated_key":
        return SettingProblem((*path, context["key"]), f"the key `{context['key']}` is repeated")
    if kind == "extra_forbidden":
        return SettingProblem(path, f"unknown key `{key}`{_instead_of_key(path, root)}")
    if kind == "missing":
        return SettingProblem(path, f"`{key}` is missing")
    if kind == "value_error":
        return SettingProblem(path, f"`{key}`: {context['error']}")
    value = details["input"]
    shown = "nothing" if value is None else reprlib.repr(value)
    return SettingProblem(path, f"`{key}`: {_expectation(details, root)}, got {shown}{_instead_of_value(details)}")


def _expectation(details: ErrorDetails, root: type[BaseModel]) -> str:
    """What the value should have been, in terms of YAML where pydantic would name a Python type."""
    kind = details["type"]
    if kind == "tuple_type":
        return "should be a list, or [] for none"
    if kind == "model_type":
        return f"should hold the keys {', '.join(_keys_at(details['loc'], root))}"
    if kind == "dict_type":
        return "should hold `glob: settings` pairs"
    return details["msg"].removeprefix("Input ")


def _instead_of_value(details: ErrorDetails) -> str:
    """A hint to append for a word that is not among the choices; empty for any other error."""
    value = details["input"]
    if details["type"] != "literal_error" or not isinstance(value, str):
        return ""
    if "," in value and isinstance(details["loc"][-1], int):
        return ". A list goes in brackets"
    choices = re.findall(r"\w+(?=')", details["ctx"]["expected"])
    return nearest(value, choices)


def _instead_of_key(path: KeyPath, root: type[BaseModel]) -> str:
    """A hint to append for an unknown key: where it belongs, or what may have been meant."""
    word = str(path[-1])
    siblings = _keys_at(path[:-1], root)
    # A key that is valid elsewhere is usually indented wrongly.
    if word in root.model_fields:
        return ". It belongs at the top level"
    homes = [f"under `{name}`" for name in root.model_fields if word in _keys_at((name,), root)]
    if homes:
        return f". It belongs {' or '.join(homes)}"
    return nearest(word, siblings) or f". The keys here are {', '.join(siblings)}"


def _keys_at(path: KeyPath, root: type[BaseModel]) -> list[str]:
    """The keys of the section at this path; empty if there is no section."""
    section = root
    steps = iter(path)
    for step in steps:
        annotation = section.model_fields[str(step)].annotation
        inner = [candidate for candidate in (annotation, *get_args(annotation)) if hasattr(candidate, "model_fields")]
        if not inner:
            return []
        section = inner[0]  # type: ignore[assignment]
        if getattr(annotation, "__origin__", None) in (tuple, dict):
            next(steps, None)  # a list index or a glob: the field's type has already named the section
    return list(section.model_fields)
