"""The test-time modes as users name them: `single_1`, `hoper@stage=1`, and the flags that stand for settings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from styledg import models
from styledg.adapt import MODES, protocol, restyling
from styledg.adapt.orders import Order
from styledg.adapt.views import Restyling
from styledg.runtime import files, runs, tracing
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
# These are fitted to a whole site, and join MODES when styledg.site.unlabelled.auto is imported.
OF_A_SITE = ["blend", "prototypes", "smooth", "auto"]
OF_THE_ORDER = [field.name for field in fields(Order)]
CONSTANT_NOTE = (
    "Restyling stage 3 and pooling returns the source's mean for every image, "
    "so each source predicts one class whatever the image."
)


def registered() -> list[str]:
    return list(dict.fromkeys([*MODES, *OF_A_SITE]))


def choices() -> str:
    """What --mode takes, in words."""
    without_style = [name for name in registered() if "style" not in name]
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
    order: Order = Order()
    is_tuned: bool = False  # Its settings are those that tune.py has chosen for each fold.

    def in_fold(self, experiment: Path, fold: str) -> "Mode":
        if not self.is_tuned:
            return self
        base = split_variant(self.name)[0]
        path = tuned_file(experiment, base)
        folds = files.read_json(path)["folds"] if path.exists() else {}
        if fold not in folds:
            raise UserError(f"{base} has not been tuned for the fold {fold}. Run tune.py --mode {base} first.")
        runs.refuse_edits(path, folds[fold], f"Run tune.py --mode {base} with --overwrite, or name the settings.")
        return replace(self, settings=parse(folds[fold]["choice"]).settings)

    @property
    def recorded(self) -> Settings:
        """The settings that a job saves, with the name of the method's class."""
        return self.settings | {"code": tracing.name_of(self.kind)}

    def method(self, model: models.Backbone) -> protocol.Method:
        """Make a fresh method, and check that it suits the model."""
        # A pinned batch size is among the settings even where the class has no such field.
        tracing.include_class(self.kind)
        own = {name: value for name, value in self.settings.items() if hasattr(self.kind, name)}
        method = self.kind(**own)
        if isinstance(method, restyling.Restyles):
            method.style = self.style or ""
        method.check(model, self.name)
        return method

    def is_constant(self, model: models.Classifier) -> bool:
        """Whether restyling gives every image the same prediction, as CONSTANT_NOTE explains."""
        strength = self.settings.get("strength", 1)
        return Restyling.named(self.style or "", strength).is_constant(model)


def parse(text: str, shorthand: Mapping[str, Any] | None = None, for_tta: bool = False) -> Mode:
    """Read NAME or NAME@SETTING=VALUE. `shorthand` holds settings given as flags; a mode takes those that it has."""
    base, written_changes = split_variant(text)
    kind, style = _kind_and_style(base)
    changes = _changes_by_flags(kind, shorthand or {}) | written_changes

    if not for_tta and changes.keys() & {"tuned", *OF_THE_ORDER}:
        raise UserError("`tuned` and streams are for tta.py, which has folds and labels. Name the settings themselves.")

    # Any mode takes a batch size, a stream and `tuned`, so those are checked apart from the class's fields.
    order = Order(**resolve(Order, {name: value for name, value in changes.items() if name in OF_THE_ORDER}, base))
    if "concentration" in changes and order.stream != "skewed":
        raise UserError("the concentration is that of a skewed stream. Pass --stream skewed, or drop it.")
    is_tuned = checked("tuned", changes.get("tuned", False), bool, base)
    if is_tuned and changes.keys() - {"tuned", *OF_THE_ORDER}:
        raise UserError(f"tuned=true takes all of {base}'s settings from tune.py. Drop it, or the other settings.")
    field_changes = {
        name: value for name, value in changes.items() if name not in ("batch_size", "tuned", *OF_THE_ORDER)
    }
    settings = resolve(kind, field_changes, base)
    if "batch_size" in changes:
        settings["batch_size"] = checked("batch_size", changes["batch_size"], Count, base)
    return Mode(variant_name(base, changes), kind, style, settings, order, is_tuned)


def tuned_file(experiment: Path, base: str) -> Path:
    return experiment / "tune" / "modes" / f"{base}.json"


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


def _is_ours(kind: type) -> bool:
    """The manual has users add their modes to adapt/__init__.py, where none of ours is defined."""
    return kind.__module__.startswith("styledg.") and kind.__module__ != "styledg.adapt"


def _changes_by_flags(kind: type[protocol.Method], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that name one of this class's settings, and differ from its default."""
    changes = {}
    for name, value in flags.items():
        default = getattr(kind, name, value)
        # Nobody has said that a user's own mode is the same in batches of any size.
        may_depend = name == "batch_size" and not hasattr(kind, name) and not _is_ours(kind)
        if value != default or may_depend:
            changes[name] = value
    return changes


def expand_all(text: str) -> list[str]:
    """`all` stands for each of the eleven, with whatever follows it: all+t3a, all@strength=0.5."""
    match = re.fullmatch(r"all([+@].*)?", text)
    if not match:
        return [text]
    suffix = match[1] or ""
    return [style + suffix for style in ELEVEN]
