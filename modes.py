"""The test-time modes by name, and their settings, for tta.py and predict.py. adapt.py holds what they do."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import recipes
from plumbing import arguments
from plumbing.errors import UserError
from plumbing.records import Settings

STYLE = {"strength": 1.0}  # 1: the source's statistics; 0: the image's own
PROTOTYPES = {
    "capacity": 100,  # entries per class, those of lowest entropy
    "entropy_limit": None,  # InPer's beta, in nats: entries above it are not admitted
}
PERTURBATION = {"stage": 0, "lam": 0.5, "patch_ratio": 0.25}
FILTER = {"threshold": 0.2}  # on the HomeoScore: InPer's alpha
FAR = {"stage": 1, "quantile": 0.95}  # an image is far if its style is farther than this share of source validation
SHARES = {"class_shares": None}  # unknown; balanced; source; or by class name
SITE = {"anchors": 4096}  # the images from which a site's adaptation is fitted
NEIGHBOURS = {"neighbours": 10, "smoothing": 0.8}  # the weight of the neighbours against an image's own prediction
# auto_v1's.
AUTO = {
    "probe": 512,  # images that the choice rests on
    "far_share": 0.25,  # of them: above it the style mode is `far`, else `near`
    "near": "single_0",
    "far": "selective_0_1",
    "members": 5,  # the fewest agreed images that every class needs for prototypes to be used
    "sharpness": 15.0,  # turns cosines into logits; it changes no class
}


@dataclass(frozen=True)
class Kind:
    method: str  # a subclass of adapt.Method, by name so that --help needs no torch
    settings: Settings = field(default_factory=dict)  # its arguments
    bank: bool = False  # it reads the style bank


# In the order of the report. "style" stands for any style mode.
KINDS = {
    "plain": Kind("adapt.Method"),
    "style": Kind("adapt.StyleTTA", STYLE, bank=True),
    "nearest": Kind("adapt.Nearest", STYLE | FAR, bank=True),
    "bn": Kind("adapt.BatchStatistics", {"batch_size": 64}),
    "tent": Kind("adapt.Tent", {"batch_size": 64, "lr": 1e-3}),
    "t3a": Kind("adapt.T3A", PROTOTYPES),
    "hoper_unfiltered": Kind("adapt.HoPer", PROTOTYPES | PERTURBATION),
    "hoper": Kind("adapt.HoPer", PROTOTYPES | PERTURBATION | FILTER),
    "style+hoper": Kind("adapt.StylePrototypes", STYLE | PROTOTYPES | FILTER, bank=True),
    "style+t3a": Kind("adapt.StylePrototypes", STYLE | PROTOTYPES, bank=True),
    "blend": Kind("adaptation.site_modes.Blend", SITE | SHARES, bank=True),
    "prototypes": Kind("adaptation.site_modes.SoftPrototypes", SITE | SHARES),
    "smooth": Kind("adaptation.site_modes.Smooth", SITE | SHARES | NEIGHBOURS),
    "auto_v1": Kind("adapt.Auto", FAR | AUTO, bank=True),
    "auto": Kind("adaptation.auto.Auto", SITE | SHARES | NEIGHBOURS, bank=True),
}
SETTINGS = {name: kind.settings for name, kind in KINDS.items()}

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
ONE_SOURCE_NOTE = "with one source domain the variance has no meaning: uncertainty is one minus the top probability"
CHOICES = (
    "all (the thesis's eleven), single_K, selective_I_J[_K...] (rising stages from 0 to 3), average, "
    f"any of these +hoper or +t3a, {', '.join(name for name in SETTINGS if 'style' not in name)}"
)


@dataclass(frozen=True)
class Mode:
    name: str  # of its files: the base name, then the settings that were changed
    kind: str  # its key in SETTINGS
    style: str | None  # single_1, average, ...
    settings: Mapping[str, Any]

    @property
    def needs_bank(self) -> bool:
        return self.style is not None or (self.kind in KINDS and KINDS[self.kind].bank)

    @property
    def arguments(self) -> Settings:
        """For its class. The batch size is the stream's."""
        own = {name: value for name, value in self.settings.items() if name != "batch_size"}
        return own | {"style": self.style} if self.style else own

    @property
    def constant(self) -> bool:
        return self.style is not None and 3 in stages_of(self.style) and self.settings["strength"] == 1


def stages_of(style: str) -> tuple[int, ...]:
    """Empty for what is no style mode."""
    if style == "average":
        return (0, 1, 2, 3)
    if not re.fullmatch(r"single_[0-3]|selective(_[0-3]){2,4}", style):
        return ()
    stages = tuple(int(stage) for stage in style.split("_")[1:])
    return stages if list(stages) == sorted(set(stages)) else ()


def parse(text: str, shorthand: Mapping[str, Any] | None = None) -> Mode:
    """`shorthand` holds settings given as flags; a mode takes those that it has."""
    base, changes = recipes.split_variant(text)
    first = base.partition("+")[0]
    style = first if stages_of(first) else None
    kind = base.replace(first, "style", 1) if style else base
    if kind not in SETTINGS or first == "style":
        raise UserError(f"there is no mode '{base}'. Choose from: {CHOICES}.")
    if kind == "auto" and changes.keys() & SETTINGS["auto_v1"].keys():  # as it was written for that rule
        kind = "auto_v1"
    defaults = SETTINGS[kind]
    changes = {k: v for k, v in (shorthand or {}).items() if k in defaults and v != defaults[k]} | changes
    if "batch_size" in changes:  # any mode can be pinned to one, for the ablation
        defaults = {"batch_size": changes["batch_size"]} | defaults
    settings = recipes.overlay(defaults, changes, base)
    if kind == "auto_v1" and not all(stages_of(str(settings[name])) for name in ("near", "far")):
        raise UserError("near and far of auto_v1 must be style modes, such as single_0.")
    return Mode(recipes.variant_name(base, changes), kind, style, settings)


def add_settings_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--strength", type=float, help="of restyling: 0 keeps the image's statistics, 1 (default) takes the source's")
    add("--patch-ratio", type=float, help="the side of HoPer's patches as a share of the map's (default: 0.25)")
    add("--class-shares", nargs="+", metavar="SHARES", help="balanced, source, or NAME=SHARE ... (default: unknown)")


def add_flags(parser: ArgumentParser) -> None:
    add_settings_flags(parser)
    add = parser.add_argument
    add("--batch-size", type=arguments.positive, help="changes the result of tent and bn only (default for them: 64)")
    arguments.add_precision(parser)


def parse_shares(words: Sequence[str] | None) -> str | dict[str, float] | None:
    if not words or (len(words) == 1 and words[0] in ("balanced", "source")):
        return words[0] if words else None
    shares = {}
    for word in words:
        name, _, text = word.rpartition("=")
        if not name or name in shares or not re.fullmatch(r"(\d{1,9}\.?\d*|\.\d+)%?", text):
            raise UserError(
                f"--class-shares cannot use '{word}'. Pass balanced, source, or each class once as dog=0.9."
            )
        shares[name] = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    return shares


def saved_name(name: str, settings: Mapping[str, Any]) -> str:
    """What a saved result is called now. The first release's `auto` is known by its settings."""
    base, at, changes = name.partition("@")
    return f"auto_v1{at}{changes}" if base == "auto" and "probe" in settings else name


def expand_all(text: str) -> list[str]:
    """`all` stands for each of the eleven, with whatever follows it: all+t3a, all@strength=0.5."""
    if match := re.fullmatch(r"all([+@].*)?", text):
        return [style + (match[1] or "") for style in ELEVEN]
    return [text]


def from_flags(names: Sequence[str], args: Namespace) -> list[Mode]:
    given = {name: getattr(args, name, None) for name in ("strength", "patch_ratio", "batch_size")}
    given["class_shares"] = parse_shares(getattr(args, "class_shares", None))
    given = {name: value for name, value in given.items() if value is not None}
    parsed = [parse(text, given) for name in names for text in expand_all(name)]
    modes = list({mode.name: mode for mode in parsed}.values())  # each once, however it was spelled
    for name in given.keys() - {"batch_size"}:
        if not any(name in mode.settings for mode in modes):
            raise UserError(
                f"--{name.replace('_', '-')} has no effect on {', '.join(names)}. Drop it, or change --mode."
            )
    return modes


def one_from_flags(name: str, args: Namespace) -> Mode:
    mode, *others = from_flags([name], args)
    if others:
        raise UserError("this takes one mode, and `all` is eleven. Name one, such as single_1.")
    return mode
