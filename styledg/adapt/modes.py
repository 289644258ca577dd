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
from styledg.runtime.settings import (
    Count,
    Settings,
    checked,
    resolve,
    split_variant,
    variant_name,
)

# The thesis's, in the order of its Table 1.
ELEVEN = [
    *(f"single_{stage}" for stage in range(4)),
    *(f"selective_{first}_{second}" for first in range(4) for second in range(first + 1, 4)),
    "average",
]
CONSTANT_NOTE = (
    "Restyling stage 3 and pooling returns the source's mean for every image, "
    "so each source predicts one class whatever the image."
)


def choices() -> str:
    return (
        "all (the thesis's eleven), single_K, selective_I_J[_K...] (rising stages from 0 to 3), average, "
        f"any of these +hoper or +t3a, {', '.join(name for name in MODES if 'style' not in name)}"
    )


@dataclass(frozen=True)
class Mode:
    name: str  # of its files: the base name, then the settings that were changed
    kind: type[protocol.Method]
    style: str | None  # single_1, average, ...
    settings: Settings

    @property
    def recorded(self) -> Settings:
        return self.settings | {"code": code_versions.version(self.kind)}

    def method(self, model: models.Backbone) -> protocol.Method:
        """A fresh one, if it suits the model."""
        method = self.kind(**{name: value for name, value in self.settings.items() if hasattr(self.kind, name)})
        if isinstance(method, restyling.Restyles):
            method.style = self.style or ""
        method.check(model, self.name)
        return method

    def is_constant(self, model: models.Classifier) -> bool:
        return Restyling.named(self.style or "", self.settings.get("strength", 1)).is_constant(model)


def parse(text: str, shorthand: Mapping[str, Any] | None = None) -> Mode:
    """`shorthand` holds settings given as flags; a mode takes those that it has."""
    base, changes = split_variant(text)
    first = base.partition("+")[0]
    style = first if Restyling.named(first).stages else None
    if first == "style" or not (kind := MODES.get(base.replace(first, "style", 1) if style else base)):
        raise UserError(f"there is no mode '{base}'. Choose from: {choices()}.")
    changes = {k: value for k, value in (shorthand or {}).items() if getattr(kind, k, value) != value} | changes
    settings = resolve(kind, {name: value for name, value in changes.items() if name != "batch_size"}, base)
    if "batch_size" in changes:  # any mode can be pinned to one, for the ablation
        settings["batch_size"] = checked("batch_size", changes["batch_size"], Count, base)
    return Mode(variant_name(base, changes), kind, style, settings)


def expand_all(text: str) -> list[str]:
    """`all` stands for each of the eleven, with whatever follows it: all+t3a, all@strength=0.5."""
    if match := re.fullmatch(r"all([+@].*)?", text):
        return [style + (match[1] or "") for style in ELEVEN]
    return [text]
