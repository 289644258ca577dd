"""The test-time modes as users name them: `single_1`, `hoper@stage=1`, and the flags that stand for settings."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from styledg import adapt, auto, models  # noqa: F401 (auto adds its modes)
from styledg.adapt import MODES
from styledg.errors import UserError, some
from styledg.settings import Count, Settings, checked, code_digest, positive, resolve, split_variant, variant_name
from styledg.views import Restyling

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
    kind: type[adapt.Method]
    style: str | None  # single_1, average, ...
    settings: Settings

    @property
    def recorded(self) -> Settings:
        return self.settings | {"code": code_digest(self.kind)}

    def method(self, model: models.Backbone) -> adapt.Method:
        """A fresh one, if it suits the model."""
        method = self.kind(**{name: value for name, value in self.settings.items() if hasattr(self.kind, name)})
        if isinstance(method, adapt.Restyles):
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


def add_flags(parser: ArgumentParser, batch_size: bool = True) -> None:
    add = parser.add_argument
    add("--strength", type=float, help="of restyling: 0 keeps the image's statistics, 1 (default) takes the source's")
    add("--patch-ratio", type=float, help="the side of HoPer's patches as a share of the map's (default: 0.25)")
    add("--class-shares", nargs="+", metavar="SHARES", help="balanced, source, or NAME=SHARE ... (default: unknown)")
    if batch_size:
        add("--batch-size", type=positive, help="only tent, bn and t3a_original depend on it (their default: 64)")


def parse_shares(words: Sequence[str] | None) -> str | dict[str, float] | None:
    if not words or (len(words) == 1 and words[0] in ("balanced", "source")):
        return words[0] if words else None
    shares = {}
    for word in words:
        name, _, text = word.rpartition("=")
        if not name or name in shares or not re.fullmatch(r"(\d{1,9}\.?\d*|\.\d+)%?", text):
            raise UserError(f"--class-shares cannot use '{word}'. Pass balanced, source, or each class once: dog=0.9")
        shares[name] = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    return shares


def expand_all(text: str) -> list[str]:
    """`all` stands for each of the eleven, with whatever follows it: all+t3a, all@strength=0.5."""
    if match := re.fullmatch(r"all([+@].*)?", text):
        return [style + (match[1] or "") for style in ELEVEN]
    return [text]


def from_flags(names: Sequence[str], args: Namespace) -> list[Mode]:
    given = {name: vars(args).get(name) for name in ("strength", "patch_ratio", "batch_size")}
    given["class_shares"] = parse_shares(vars(args).get("class_shares"))
    given = {name: value for name, value in given.items() if value is not None}
    modes = {mode.name: mode for name in names for text in expand_all(name) for mode in [parse(text, given)]}
    for name in given.keys() - {"batch_size"}:
        if not any(name in mode.settings for mode in modes.values()):
            raise UserError(f"--{name.replace('_', '-')} has no effect on {some(list(names))}. Drop it, or add a mode.")
    return list(modes.values())


def one_from_flags(name: str, args: Namespace) -> Mode:
    mode, *others = from_flags([name], args)
    if others:
        raise UserError("this takes one mode, and `all` is eleven. Name one, such as single_1.")
    return mode
