"""Settings: the fields of a dataclass, changed by text or JSON, checked by their types, and recorded with a run.

A field's type is its check. `Annotated[type, test, description]` adds a rule, as in `hooks.Share`.
"""

import inspect
import re
from argparse import ArgumentTypeError
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from styledg import hooks
from styledg.runtime import files, tracing
from styledg.runtime.errors import UserError

Settings = dict[str, Any]
Kind = TypeVar("Kind")

Count = Annotated[int, lambda value: value >= 1, "a whole number from 1 up"]
Natural = Annotated[int, lambda value: value >= 0, "a whole number from 0 up"]
BelowOne = Annotated[float, lambda value: 0 <= value < 1, "a number from 0 to below 1"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]

KEYWORDS = {"true": True, "false": False, "none": None}


def natural(text: str) -> int:
    """The type of a flag that takes a whole number from 0 up."""
    if not text.isdecimal():
        raise ArgumentTypeError(f"'{text}' is not a whole number from 0 up")
    if int(text) >= 2**64:
        raise ArgumentTypeError(f"{text} is over PyTorch's limit; pass a number of at most 19 digits")
    return int(text)


def positive(text: str) -> int:
    """The type of a flag that takes a whole number from 1 up."""
    if not text.isdecimal() or int(text) == 0:
        raise ArgumentTypeError(f"'{text}' is not a whole number from 1 up")
    return int(text)


def parse_value(text: str) -> Any:
    """Read typed text as a list, an integer, a float or a keyword. Anything else stays text."""
    if "," in text:
        return [parse_value(part.strip()) for part in text.split(",")]
    if re.fullmatch(r"-?\d{1,99}", text):
        return int(text)
    try:
        return float(text)
    except ValueError:
        return KEYWORDS.get(text.lower(), text)


def assignments(texts: Sequence[str]) -> Settings:
    """Read texts of the form NAME=VALUE."""
    changes = {}
    for text in texts:
        name, _, value = text.partition("=")
        if not value:
            raise UserError(f"'{name}' sets nothing. Write NAME=VALUE.")
        changes[name.replace("-", "_")] = parse_value(value)
    return changes


def spell(value: Any) -> str:
    """A value as it is written in the name of a variant."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return ",".join(spell(entry) for entry in value)
    if isinstance(value, dict):  # its keys are the user's names, which may not suit a file name
        return files.digest(value)[:8]
    return str(value).lower().removesuffix(".0")


def split_variant(text: str) -> tuple[str, Settings]:
    """Split a variant such as `enin@patch_ratio=0.5@p=1` into its base name and its changes."""
    base, *changes = text.lower().split("@")
    return base, assignments(changes)


def variant_name(base: str, changes: Mapping[str, Any]) -> str:
    """The one spelling of a variant, which names its folder or file."""
    spelled = [f"{name}={spell(changes[name])}" for name in sorted(changes)]
    return "@".join([base, *spelled])


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(strict=True, allow_inf_nan=False))


def _has_type(value: Any, kind: Any) -> bool:
    try:
        _adapter(kind).validate_python(value)
    except ValidationError:
        return False
    return True


def _readings(value: Any) -> list[Any]:
    """What a value may mean: itself, a list of one, or a name. Text cannot tell these apart."""
    itself = list(value) if isinstance(value, tuple) else value
    return [itself, [value], spell(value).lower()]


def checked(name: str, value: Any, hint: Any, owner: str) -> Any:
    """The first reading of a value that has the setting's type. It must also pass the type's test, if there is one."""
    kind = hint
    test = None
    description = None
    if get_origin(hint) is Annotated:
        kind, test, description = get_args(hint)

    for reading in _readings(value):
        if _has_type(reading, kind):
            if test is None or test(reading):
                return reading
            break

    if get_origin(kind) is Literal:
        description = "one of " + ", ".join(spell(choice) for choice in get_args(kind))
    elif not description:
        description = getattr(kind, "__name__", kind)
    raise UserError(f"{name} of {owner} must be {description}, not {value!r}.")


def _lacks_dataclass_decorator(kind: Any) -> bool:
    """Whether a class declares fields, but has no constructor of its own to take them."""
    annotations = inspect.get_annotations(kind)
    declares_fields = any("ClassVar" not in str(hint) for hint in annotations.values())
    return declares_fields and "__init__" not in vars(kind)


def resolve(kind: Any, changes: Mapping[str, Any], owner: str) -> Settings:
    """A class's settings with `changes` applied. Every value is checked, the defaults too, since users edit them."""
    if _lacks_dataclass_decorator(kind):
        raise UserError(f"the class of {owner} has fields but is no dataclass. Put @dataclass(eq=False) above it.")
    defaults = {}
    if is_dataclass(kind):
        defaults = {field.name: field.default for field in fields(kind)}
    for name in changes:
        if name not in defaults:
            raise UserError(f"{owner} has no setting '{name}'. Its settings: {', '.join(defaults) or 'none'}.")
    hints = get_type_hints(kind, include_extras=True)
    values = defaults | dict(changes)
    return {name: checked(name, value, hints[name], owner) for name, value in values.items()}


def changed(recipe: Kind, changes: Mapping[str, Any]) -> Kind:
    """A checked copy of a recipe with `changes` applied."""
    kind: Any = type(recipe)
    values = resolve(kind, {**vars(recipe), **changes}, "the recipe")
    return kind(**values)


def make_method(name: str, changes: Mapping[str, Settings]) -> hooks.Method:
    """Build a training method from its name or variant. `changes` holds a script's settings for each method."""
    base, variant_changes = split_variant(name)
    for method_name in (base, *changes):
        if method_name not in hooks.METHODS:
            raise UserError(f"there is no method '{method_name}'. Choose from: {', '.join(hooks.METHODS)}.")
    kind = hooks.METHODS[base]
    values = resolve(kind, changes.get(base, {}) | variant_changes, base)
    return kind(**values)


def of_method(method: hooks.Method) -> Settings:
    """What a run records of a method, which must not be attached yet. The prefix avoids the names of a recipe."""
    recorded = {f"method.{name}": value for name, value in vars(method).items()}
    recorded["code"] = tracing.name_of(type(method))
    return recorded


def method_of(settings: Settings) -> hooks.Method:
    """The method that a job's settings describe."""
    kind: Any = hooks.METHODS[split_variant(settings["method"])[0]]
    tracing.include_class(kind)
    names = [field.name for field in fields(kind)] if is_dataclass(kind) else []
    return kind(**{name: settings[f"method.{name}"] for name in names})
