"""Settings: the fields of a dataclass, changed by text or JSON, checked by their types, and recorded with a run.

A field's type is its check. `Annotated[type, test, words]` adds a rule, as in `hooks.Share`.
"""

import re
from argparse import ArgumentTypeError
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from styledg import hooks
from styledg.runtime import code_versions, files
from styledg.runtime.errors import UserError

Settings = dict[str, Any]
Kind = TypeVar("Kind")

Count = Annotated[int, lambda value: value >= 1, "a whole number from 1 up"]
Natural = Annotated[int, lambda value: value >= 0, "a whole number from 0 up"]
BelowOne = Annotated[float, lambda value: 0 <= value < 1, "a number from 0 to below 1"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


def natural(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"'{text}' is not a whole number from 0 up")
    if int(text) >= 2**64:
        raise ArgumentTypeError(f"{text} is over PyTorch's limit; pass a number of at most 19 digits")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"'{text}' is not a whole number from 1 up")
    return int(text)


def parse_value(text: str) -> Any:
    if "," in text:
        return [parse_value(part.strip()) for part in text.split(",")]
    if re.fullmatch(r"-?\d{1,99}", text):
        return int(text)
    try:
        return float(text)
    except ValueError:
        return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def assignments(texts: Sequence[str]) -> Settings:
    pairs = [text.partition("=") for text in texts]
    if wrong := [name for name, _, value in pairs if not value]:
        raise UserError(f"'{wrong[0]}' sets nothing. Write NAME=VALUE.")
    return {name.replace("-", "_"): parse_value(value) for name, _, value in pairs}


def spell(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(spell, value))
    if isinstance(value, dict):  # of users' names, which may not suit a file's
        return files.digest(value)[:8]
    return value if isinstance(value, str) else str(value).lower().removesuffix(".0")


def split_variant(text: str) -> tuple[str, Settings]:
    """`enin@patch_ratio=0.5@p=1` to its base name and its changes."""
    base, *changes = text.lower().split("@")
    return base, assignments(changes)


def variant_name(base: str, changes: Mapping[str, Any]) -> str:
    """One spelling per variant: the name of its folder or file."""
    return "@".join([base, *(f"{name}={spell(changes[name])}" for name in sorted(changes))])


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(strict=True, allow_inf_nan=False))


def checked(name: str, value: Any, hint: Any, owner: str) -> Any:
    """Text cannot tell a list of one from its entry, nor a name from a number, so the type decides."""
    kind, test, words = get_args(hint) if get_origin(hint) is Annotated else (hint, lambda value: True, None)
    for reading in (list(value) if isinstance(value, tuple) else value, [value], spell(value).lower()):
        try:
            _adapter(kind).validate_python(reading)
        except ValidationError:
            continue
        if test(reading):
            return reading
        break
    if get_origin(kind) is Literal:
        words = f"one of {', '.join(map(spell, get_args(kind)))}"
    raise UserError(f"{name} of {owner} must be {words or getattr(kind, '__name__', kind)}, not {value!r}.")


def resolve(kind: Any, changes: Mapping[str, Any], owner: str) -> Settings:
    """A class's settings with `changes`, every value checked: the defaults too, since users edit them."""
    own = vars(kind).get("__annotations__", {})
    if "__init__" not in vars(kind) and any("ClassVar" not in str(hint) for hint in own.values()):
        raise UserError(f"the class of {owner} has fields but is no dataclass. Put @dataclass(eq=False) above it.")
    defaults = {field.name: field.default for field in fields(kind)} if is_dataclass(kind) else {}
    if unknown := [name for name in changes if name not in defaults]:
        raise UserError(f"{owner} has no setting '{unknown[0]}'. Its settings: {', '.join(defaults) or 'none'}.")
    hints = get_type_hints(kind, include_extras=True)
    return {name: checked(name, value, hints[name], owner) for name, value in (defaults | dict(changes)).items()}


def changed(recipe: Kind, changes: Mapping[str, Any]) -> Kind:
    kind: Any = type(recipe)
    return kind(**resolve(kind, {**vars(recipe), **changes}, "the recipe"))


def make_method(name: str, changes: Mapping[str, Settings]) -> hooks.Method:
    """The training method of a name or variant. `changes` are a script's, by method."""
    base, own = split_variant(name)
    if unknown := [name for name in (base, *changes) if name not in hooks.METHODS]:
        raise UserError(f"there is no method '{unknown[0]}'. Choose from: {', '.join(hooks.METHODS)}.")
    return hooks.METHODS[base](**resolve(hooks.METHODS[base], changes.get(base, {}) | own, base))


def of_method(method: hooks.Method) -> Settings:
    """What a run records of one that is not attached, under names that cannot clash with a recipe's."""
    return {f"method.{name}": value for name, value in vars(method).items()} | {
        "code": code_versions.version(type(method))
    }
