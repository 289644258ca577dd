"""What a training recipe holds, and how settings given as text or JSON are checked. The values are in the scripts."""

import inspect
import math
import re
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, asdict, dataclass, fields, replace
from typing import Any, TypeVar

from backbones.names import BACKBONES, OWN_WEIGHTS, split_prefix
from loading.images import Reading, Size, sides, size_of
from plumbing import files
from plumbing.errors import UserError, warn
from plumbing.records import Settings

LARGEST_IMAGE = 4096
SMALLEST_FOR_MASK = 65  # the image size that gives a last map of 3 x 3


@dataclass(frozen=True)
class Recipe:
    """A field added after a release needs a default, which gives that release's behaviour; see `recorded`."""

    backbone: str
    weights: str
    image_size: int
    freeze: int | None
    dropout: float
    epochs: int
    batch_size: int
    checkpoint: str
    precision: str
    split: str
    flip: float
    crop: float
    optimizer: str
    lr: float
    head_lr_scale: float
    weight_decay: float
    momentum: float
    nesterov: bool
    beta1: float
    beta2: float
    eps: float
    schedule: str
    step_size: int
    step_factor: float
    min_lr: float
    plateau_factor: float
    plateau_patience: int
    linear_probe: bool = False
    probe_penalty: float | None = None
    average: float = 0.0
    layer_decay: float = 1.0
    decay_norms: bool = True
    token_drop: float = 0.0
    intensity: str | None = None
    resize: str = "stretch"
    balance: str = "off"
    deterministic: bool = False
    batches: str = "shuffled"
    triplet: float = 0.0
    running_bank: bool = False
    width: int | None = None

    @property
    def size(self) -> Size:
        return size_of(vars(self))

    @property
    def reading(self) -> Reading:
        return Reading(self.intensity, self.resize)

    def changed(self, changes: Mapping[str, Any]) -> "Recipe":
        recipe = with_changes(self, changes)
        if not recipe.epochs and not recipe.linear_probe:
            raise UserError(f"epochs of the recipe must be {RULES['epochs'][1]}, not 0.")
        if recipe.optimizer == "sgd" and recipe.nesterov and not recipe.momentum:
            raise UserError("nesterov needs a momentum above 0. Set one, or set nesterov=false.")
        if recipe.probe_penalty is not None and not recipe.linear_probe:
            raise UserError("probe_penalty has no effect alone. Set linear_probe=true, or probe_penalty=none.")
        if recipe.token_drop and recipe.freeze == 3:
            raise UserError("token_drop is for training the last stage, which is frozen. Set token_drop=0.")
        if recipe.running_bank and (recipe.token_drop or not recipe.epochs):
            raise UserError("running_bank needs epochs over whole maps. Pass --epochs, and set token_drop=0.")
        if recipe.triplet and recipe.freeze == 3:
            raise UserError("triplet trains the embedding, which is frozen. Set triplet=0, or freeze less.")
        if not recipe.epochs and recipe.freeze != 3:
            raise UserError("with 0 epochs only the head is fitted. Pass --epochs, or set freeze=3.")
        return recipe


@dataclass(frozen=True)
class SegmentRecipe:
    backbone: str
    weights: str
    output_stride: int
    aspp_rates: list[int]
    freeze_batch_norm: bool
    train_size: list[int]
    test_size: list[int]
    iterations: int
    batch_size: int
    optimizer: str
    lr: float
    head_lr_scale: float
    momentum: float
    weight_decay: float
    poly_power: float
    poly_horizon: float
    precision: str
    accumulate: int = 1


# What only the epochs use.
LOOP_SETTINGS = (
    "batches dropout checkpoint average optimizer lr head_lr_scale layer_decay weight_decay decay_norms momentum "
    "nesterov beta1 beta2 eps schedule step_size step_factor min_lr plateau_factor plateau_patience"
).split()

AnyRecipe = TypeVar("AnyRecipe", Recipe, SegmentRecipe)
Rule = tuple[Callable[[Any], bool], str]  # a test, and its words


def _number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _one_of(*choices: Any) -> Rule:
    words = ", ".join(str(choice).lower() for choice in choices)
    return lambda value: any(value == c and type(value) is type(c) for c in choices), f"one of {words}"


def _whole(least: int) -> Rule:
    return lambda value: type(value) is int and value >= least, f"a whole number from {least} up"


def _stages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(v) is int and -1 <= v <= 3 for v in value)


def _positive_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(v) is int and v > 0 for v in value)


def _intensity(value: Any) -> bool:
    ends = [parse_value("", end) for end in str(value).split(",")]
    return value in (None, "image") or (len(ends) == 2 and all(map(_number, ends)) and ends[0] < ends[1])


POSITIVE: Rule = (lambda value: _number(value) and value > 0, "a number above 0")
NOT_NEGATIVE: Rule = (lambda value: _number(value) and value >= 0, "a number from 0 up")
SHARE: Rule = (lambda value: _number(value) and 0 <= value <= 1, "a number from 0 to 1")
BELOW_ONE: Rule = (lambda value: _number(value) and 0 <= value < 1, "a number from 0 to below 1")

# By name, for recipes, training methods and test-time modes alike.
RULES: dict[str, Rule] = {
    "backbone": (lambda value: isinstance(value, str) and bool(value), "a name"),
    "probe_penalty": (lambda value: value is None or POSITIVE[0](value), "none, or a number above 0"),
    "layer_decay": (lambda value: _number(value) and 0 < value <= 1, "a number above 0, up to 1"),
    "epochs": (lambda value: type(value) is int and value >= 0, "a whole number from 1 up (or 0 with linear_probe)"),
    "weights": (lambda value: isinstance(value, str) and bool(value), "a name or a path"),
    "freeze": _one_of(None, -1, 0, 1, 2, 3),
    "checkpoint": _one_of("best", "balanced", "last"),
    "precision": _one_of("auto", "fp32", "bf16", "fp16"),
    "split": _one_of("stratified", "grouped", "official", "given"),
    "batches": _one_of("shuffled", "domains", "classes"),
    "width": (lambda value: value is None or RULES["image_size"][0](value), f"none, or 8 to {LARGEST_IMAGE}"),
    "resize": _one_of("stretch", "pad", "crop"),
    "balance": _one_of("off", "auto", "on"),
    "intensity": (_intensity, "image, or LOW,HIGH with LOW below HIGH, such as 0,4095"),
    "optimizer": _one_of("sgd", "adam", "adamw"),
    "schedule": _one_of("step", "cosine", "plateau", "onecycle"),
    "stage": _one_of(0, 1, 2, 3),
    "sites": (_stages, "stages from -1 (the stem) to 3, such as 0,1"),
    "patch_ratio": (lambda v: _number(v) and 0 < v <= 1 and abs(1 / v - round(1 / v)) < 0.05, "1/n, such as 0.25"),
    "image_size": (lambda v: type(v) is int and 8 <= v <= LARGEST_IMAGE, f"a whole number from 8 to {LARGEST_IMAGE}"),
    "output_stride": _one_of(8, 16, 32),
    "aspp_rates": (_positive_list, "rates such as 6,12,18,24"),
    "poly_horizon": (lambda value: _number(value) and value >= 1, "a number from 1 up"),
    **dict.fromkeys(("train_size", "test_size"), (lambda v: _positive_list(v) and len(v) == 2, "WIDTH,HEIGHT")),
    "plateau_patience": _whole(0),
    **dict.fromkeys(
        (
            "batch_size",
            "step_size",
            "capacity",
            "iterations",
            "probe",
            "members",
            "anchors",
            "neighbours",
            "accumulate",
        ),
        _whole(1),
    ),
    **dict.fromkeys(
        ("nesterov", "mask_term", "freeze_batch_norm", "linear_probe", "decay_norms", "deterministic", "running_bank"),
        _one_of(True, False),
    ),
    **dict.fromkeys(("lr", "head_lr_scale", "eps", "alpha", "sharpness"), POSITIVE),
    **dict.fromkeys(("weight_decay", "min_lr", "threshold", "poly_power", "triplet", "weight"), NOT_NEGATIVE),
    **dict.fromkeys(("flip", "crop", "p", "upper_share", "strength", "lam", "quantile"), SHARE),
    **dict.fromkeys(("far_share", "step_factor", "average", "channel_share", "image_share"), SHARE),
    **dict.fromkeys(("dropout", "token_drop", "momentum", "beta1", "beta2", "plateau_factor", "smoothing"), BELOW_ONE),
    "class_shares": (lambda v: isinstance(v, dict) or v in (None, "balanced", "source"), "balanced or source"),
    "entropy_limit": (lambda value: value is None or NOT_NEGATIVE[0](value), "none, or a number from 0 up"),
}


def parse_value(name: str, text: str) -> Any:
    words = {"true": True, "false": False, "none": None}
    if name in ("weights", "backbone"):
        return text
    if name in ("sites", "aspp_rates", "train_size", "test_size"):
        return [parse_value("", part) for part in text.split(",")]
    if name == "intensity" and "," in text:  # in one spelling
        return ",".join(str(parse_value("", end.strip())).removesuffix(".0") for end in text.split(","))
    if re.fullmatch(r"-?\d{1,99}", text):
        return int(text)
    try:
        return float(text)
    except ValueError:
        return words.get(text.lower(), text.lower())


def overlay(defaults: Mapping[str, Any], changes: Mapping[str, Any], owner: str) -> Settings:
    """`defaults` with `changes`, every value checked: the defaults too, since users edit them."""
    if unknown := [name for name in changes if name not in defaults]:
        raise UserError(f"{owner} has no setting '{unknown[0]}'. Its settings: {', '.join(defaults) or 'none'}.")
    settings = {**defaults, **changes}
    for name, value in settings.items():
        if name in RULES and not RULES[name][0](value):
            raise UserError(f"{name} of {owner} must be {RULES[name][1]}, not {value!r}.")
    return settings


def with_changes(recipe: AnyRecipe, changes: Mapping[str, Any]) -> AnyRecipe:
    recipe = replace(recipe, **overlay(asdict(recipe), changes, "the recipe"))
    weights = recipe.weights
    if recipe.backbone not in BACKBONES and "backbone" in changes and "weights" not in changes:
        weights = OWN_WEIGHTS  # the preset's are another network's
    elif recipe.backbone in BACKBONES and weights == OWN_WEIGHTS:
        weights = "timm/{backbone}.a1_in1k"
    return replace(recipe, weights=weights.replace("{backbone}", recipe.backbone))


def recorded(recipe: AnyRecipe) -> Settings:
    """What a run saves and is compared by. A field at its default is left out, as in runs from before the field."""
    defaults = {field.name: field.default for field in fields(recipe)}
    return {name: value for name, value in asdict(recipe).items() if value != defaults[name]}


def in_full(settings: Mapping[str, Any]) -> Settings:
    """A classification run's saved settings, with those that `recorded` left out."""
    return {field.name: field.default for field in fields(Recipe) if field.default is not MISSING} | dict(settings)


def assignments(texts: list[str]) -> Settings:
    pairs = [text.partition("=") for text in texts]
    if wrong := [name for name, _, value in pairs if not value]:
        raise UserError(f"'{wrong[0]}' sets nothing. Write NAME=VALUE.")
    named = {name.replace("-", "_"): value for name, _, value in pairs}
    return {name: parse_value(name, value) for name, value in named.items()}


def check_intensity(intensity: str | None) -> None:
    overlay({"intensity": intensity}, {}, "the images")


def split_variant(text: str) -> tuple[str, Settings]:
    """`enin@patch_ratio=0.5@p=1` to its base name and its changes."""
    base, *changes = text.split("@")
    return base.lower(), assignments(changes)


def variant_name(base: str, changes: Mapping[str, Any]) -> str:
    """One spelling per variant: the name of its folder or file."""

    def spell(value: Any) -> str:
        if isinstance(value, list):
            return ",".join(map(str, value))
        if isinstance(value, dict):  # of users' names, which may not suit a file's
            return files.digest(value)[:8]
        return str(value).lower().removesuffix(".0")

    return "@".join([base, *(f"{name}={spell(changes[name])}" for name in sorted(changes))])


def check_fit(kind: Callable[..., Any], arguments: Mapping[str, Any], owner: str) -> None:
    """Refuse a class that would fail on its settings, or ignore its own."""
    if isinstance(kind, type) and inspect.get_annotations(kind) and "__init__" not in vars(kind):
        raise UserError(f"the class of {owner} has fields but is no dataclass. Put @dataclass(eq=False) above it.")
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError as error:
        raise UserError(f"the settings of {owner} do not fit its class ({error}). Give both the same names.") from None


class MethodTable(UserDict[str, Settings]):
    """Each training method's settings: the defaults of its class in hooks.py, with a script's changes.

    Filled on demand, because hooks.py imports torch.
    """

    def __init__(self, changes: Mapping[str, Settings]) -> None:
        super().__init__()
        self.changes = changes

    @staticmethod
    def _classes() -> Mapping[str, Callable[..., Any]]:
        import hooks

        return hooks.METHODS

    def __missing__(self, name: str) -> Settings:
        parameters = inspect.signature(self._classes()[name]).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        defaults = {key: list(value) if isinstance(value, tuple) else value for key, value in defaults.items()}
        return self.data.setdefault(name, defaults | self.changes.get(name, {}))

    def __iter__(self) -> Iterator[str]:
        if unknown := [name for name in self.changes if name not in self._classes()]:
            raise UserError(f"METHODS has changes for '{unknown[0]}', but hooks.METHODS lacks it. Correct the name.")
        return iter(self._classes())

    def __len__(self) -> int:
        return len(self._classes())

    def __contains__(self, name: object) -> bool:
        return name in list(self)


def make_method(name: str, settings: Mapping[str, Any]) -> Any:
    """The hooks.Method of a name or variant."""
    import hooks

    return hooks.METHODS[split_variant(name)[0]](**settings)


def reads_embeddings(name: str) -> bool:
    import hooks

    kind = hooks.METHODS[split_variant(name)[0]]
    return isinstance(kind, type) and issubclass(kind, hooks.EmbeddingMethod)


def method_settings(name: str, methods: Mapping[str, Mapping[str, Any]]) -> Settings:
    import hooks

    base, changes = split_variant(name)
    if base not in methods:
        raise UserError(f"there is no method '{base}'. Choose from: {', '.join(methods)}.")
    if base not in hooks.METHODS:
        raise UserError(f"the method {base} has settings but no class. Add it to METHODS in hooks.py.")
    check_fit(hooks.METHODS[base], methods[base], f"the method {base}")
    return overlay(methods[base], changes, base)


def recorded_method_settings(name: str, methods: Mapping[str, Mapping[str, Any]]) -> Settings:
    """Under names that cannot clash with a recipe's."""
    return {f"method.{setting}": value for setting, value in method_settings(name, methods).items()}


def review_mask(image_size: Size, user: str) -> None:
    if max(sides(image_size)) < SMALLEST_FOR_MASK:
        warn(f"under {SMALLEST_FOR_MASK} px the entropy mask is 2 x 2 or flat, too coarse for {user}; train larger")


def weights_identity(weights: str) -> str:
    """A file is known by its content, so moving it is no change and replacing it is one."""
    path, prefix = split_prefix(weights)
    return f"file {files.file_digest(path)}{'#' + prefix if prefix else ''}" if path.is_file() else weights
