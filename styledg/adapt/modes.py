"""The test-time modes as users name them: `single_1`, `hoper@stage=1`, and the flags that stand for settings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from styledg import models
from styledg.adapt import MODES, protocol, restyling
from styledg.adapt.views import Restyling
from styledg.runtime import code_versions
from styledg.runtime.errors import UserError
from styledg.runtime.settings import Count, Settings, checked, resolve, split_variant, variant_name

# The thesis's modes, in the order of its Table 1.
ELEVEN = [
    "single_0",
    "single_1",
    "single_2",
    "single_3",
    "selective_0_1",
    "selective_0_2",
    "selective_0_3",
    "selective_1_2",
    "selective_1_3",
    "selective_2_3",
    "average",
]
CONSTANT_NOTE = (
    "Restyling stage 3 and pooling returns the source's mean for every image, "
    "so each source predicts one class whatever the image."
)


def choices() -> str:
    """What --mode takes, in words."""
    without_style = [name for name in MODES if "style" not in name]
    return (
        "all (the thesis's eleven), single_K, selective_I_J[_K...] (rising stages from 0 to 3), average, "
        f"any of these +hoper or +t3a, {', '.join(without_style)}"
    )


@dataclass(frozen=True)
class Mode:
    """A test-time method with its settings, as a user asked for it."""

    name: str  # Its files have this name: the base name, then the settings that were changed.
    kind: type[protocol.Method]
    style: str | None  # Such as single_1 or average, if the name starts with one.
    settings: Settings

    @property
    def recorded(self) -> Settings:
        """The settings that a job saves, with the version of the method's code."""
        return self.settings | {"code": code_versions.version(self.kind)}

    def method(self, model: models.Backbone) -> protocol.Method:
        """Make a fresh method, and check that it suits the model."""
        # A pinned batch size is among the settings even where the class has no such field.
        fields = {name: value for name, value in self.settings.items() if hasattr(self.kind, name)}
        method = self.kind(**fields)
        if isinstance(method, restyling.Restyles):
            method.style = self.style or ""
        method.check(model, self.name)
        return method

    def is_constant(self, model: models.Classifier) -> bool:
        """Whether restyling gives every image the same prediction, as CONSTANT_NOTE explains."""
        strength = self.settings.get("strength", 1)
        return Restyling.named(self.style or "", strength).is_constant(model)


def parse(text: str, shorthand: Mapping[str, Any] | None = None) -> Mode:
    """Read NAME or NAME@SETTING=VALUE. `shorthand` holds settings given as flags; a mode takes those that it has."""
    base, written_changes = split_variant(text)
    kind, style = _kind_and_style(base)
    changes = _changes_by_flags(kind, shorthand or {}) | written_changes

    # Any mode can be pinned to a batch size, for the ablation, so that is checked apart from the class's fields.
    field_changes = {name: value for name, value in changes.items() if name != "batch_size"}
    settings = resolve(kind, field_changes, base)
    if "batch_size" in changes:
        settings["batch_size"] = checked("batch_size", changes["batch_size"], Count, base)
    return Mode(variant_name(base, changes), kind, style, settings)


def _kind_and_style(base: str) -> tuple[type[protocol.Method], str | None]:
    """Look up a mode's class. For single_1+t3a, the style is single_1 and the key in MODES is style+t3a."""
    start, plus, rest = base.partition("+")
    if Restyling.named(start).stages:
        style = start
        key = f"style{plus}{rest}"
    else:
        style = None
        key = base
    if start == "style" or key not in MODES:  # The word "style" itself only stands in for one.
        raise UserError(f"there is no mode '{base}'. Choose from: {choices()}.")
    return MODES[key], style


def _changes_by_flags(kind: type[protocol.Method], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that name one of this class's settings, and differ from its default."""
    changes = {}
    for name, value in flags.items():
        default = getattr(kind, name, value)
        if value != default:
            changes[name] = value
    return changes


def expand_all(text: str) -> list[str]:
    """`all` stands for each of the eleven, with whatever follows it: all+t3a, all@strength=0.5."""
    match = re.fullmatch(r"all([+@].*)?", text)
    if not match:
        return [text]
    suffix = match[1] or ""
    return [style + suffix for style in ELEVEN]
