"""The flags that the stages share."""

import argparse
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from styledg import datasets
from styledg.adapt.modes import Mode, expand_all, parse
from styledg.backbones.family import RESNETS
from styledg.data.images import Intensity
from styledg.data.layouts import LAYOUT
from styledg.runtime import files, runs, settings
from styledg.runtime.errors import UserError, some
from styledg.runtime.runs import Experiment
from styledg.runtime.settings import (
    Precision,
    Settings,
    natural,
    positive,
)
from styledg.site import auto  # noqa: F401 (it adds the modes of a site to those that --mode takes)

PRESETS = ("thesis", "inper18", "inper18_short", "inper50", "cpu", "demo", "probe", "dino")


class Parser(ArgumentParser):
    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that --intensity -1000,400 is a value

    def error(self, message: str) -> Any:
        self.exit(2, f"error: {message}. See --help.\n")


def add_data(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--dataset", default="PACS", help=f"PACS (default), VLCS, OfficeHome, demo, a {LAYOUT} folder or a table")
    add("--columns", nargs="+", metavar="ROLE=HEADING", help="of a table: path=id_code label=diagnosis")
    add("--data-root", type=Path, help="where named data sets live (default: $DATA_ROOT, else data)")
    add("--out", type=Path, default=Path("runs"), help="where runs go (default: runs)")


def add_selection(
    parser: ArgumentParser, methods: str = "baseline", seeds: str = "the trained ones", presets: str = ""
) -> None:
    add_data(parser)
    add = parser.add_argument
    usual = f"{', '.join(PRESETS)} (default: probe; for the papers' data sets thesis with a GPU, else cpu)"
    add("--preset", help=presets or usual)
    add("--test-domain", nargs="+", metavar="NAME", help="held-out domains, or none (default: every domain)")
    add("--source-domain", nargs="+", metavar="NAME", help="train on these only (default: every other domain)")
    add("--method", nargs="+", metavar="NAME", help=f"training methods or their variants (default: {methods})")
    add("--seed", nargs="+", type=natural, help=f"(default: {seeds})")
    add_device(parser)


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="a torch device (default: the best present)")


def add_exclude(parser: ArgumentParser, default: str = "none") -> None:
    what = f"leave out the files and folders that fit, such as '*_mask.png' or masks (default: {default})"
    parser.add_argument("--exclude", nargs="+", action="extend", metavar="PATTERN", help=what)


def add_intensity(parser: Any, default: str = "") -> None:
    what = f"black and white in deep pixels: image (each one's own range) or LOW,HIGH {default}"
    parser.add_argument(
        "--intensity",
        type=lambda text: settings.checked("intensity", settings.parse_value(text), Intensity, "the images"),
        help=what,
    )


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument("--config", help="a JSON file of settings; tuned for what tune.py chose, or tuned-pooled")


def add_watching(parser: ArgumentParser) -> None:
    parser.add_argument("--watch-target", action="store_true", help="record its accuracy by epoch; it chooses nothing")


def add_site(parser: ArgumentParser, mode: str) -> None:
    """What predict.py and export.py share."""
    add = parser.add_argument
    add("--run", type=Path, required=True, help="a run folder: the one that holds model.pth")
    add("--mode", help=f"any one mode of tta.py (default: {mode})")
    add("--site", type=Path, metavar="FILE", help="what predict.py --save-site kept; each image is then answered alone")
    add("--seed", type=natural, default=0, help="of the images' order, and of the sample")
    add_exclude(parser)
    add_intensity(parser, "(default: the run's, else as the images show it)")


def add_model(parser: ArgumentParser, script: str) -> Any:
    group = parser.add_argument_group("recipe (default: the preset's)")
    add = group.add_argument
    add("--backbone", help=f"{', '.join(RESNETS)}, or a timm name, which brings its own weights")
    add("--weights", help="a torchvision weights name, a Hugging Face repository, a file, pretrained, or none")
    add("--batch-size", type=int)
    add("--lr", type=float)
    add("--set", nargs="+", action="extend", default=[], metavar="NAME=VALUE", help=f"any setting atop {script}")
    return group


def add_recipe(parser: ArgumentParser, script: str) -> None:
    add = (group := add_model(parser, script)).add_argument
    add("--epochs", type=int)
    add("--image-size", type=int, help="the height; --set width=N gives another width")
    add("--compile", action="store_true", help="use torch.compile, with CUDA graphs on a GPU; needs a C++ compiler")
    add_intensity(group)


def recipe_changes(args: Namespace) -> Settings:
    names = "backbone", "weights", "batch_size", "lr", "epochs", "image_size", "intensity", "iterations"
    return settings.assignments(args.set) | {
        name: value for name in names if (value := vars(args).get(name)) is not None
    }


def read_config(name: str | None, experiment: Experiment, fold: str) -> tuple[Settings, str | None, Settings]:
    """The changes to the preset for one fold; how tune.py selected them, if it did; and what it was `tuned_on`."""
    if name is None:
        return {}, None, {}
    tuned = {word: experiment.folder / "tune" / file for word, file in runs.TUNED.items()}
    tuned["tuned"] = next((path for path in tuned.values() if path.exists()), tuned["tuned-per-fold"])
    path = tuned.get(name, Path(name))
    tune = runs.command("tune", *experiment.flags, *["--pooled"] * ("pooled" in name))
    if not path.is_file():
        raise UserError(f"there is no configuration {path}. Check --config, or run: {tune}")
    config = files.read_json(path, "Correct it, or drop --config.")
    if not config.get("selection"):  # written by hand, or there was nothing to search
        return {} if "selection" in config else config, None, {}
    # Another fold's recipe alone was chosen on this fold's target. Training on every domain has no target.
    if fold not in config["folds"] and (config["selection"], fold) != ("pooled", datasets.NO_DOMAIN):
        raise UserError(f"{path} was tuned for {', '.join(config['folds'])}, not for {fold}. Run: {tune}")
    chosen = config["folds"][fold] if config["selection"] == "per_fold" else config
    return chosen["recipe"], config["selection"], config.get("tuned_on", {}).get(fold, {})


def add_search(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--per-fold", action="store_true", default=True, help="choose for each fold from its own sources (default)")
    add("--pooled", action="store_false", dest="per_fold", help="as the thesis: one choice, where targets have a say")
    add("--trials", type=positive, help="per fold (default: the preset's budget)")
    add("--trial-epochs", type=positive, help="(default: the preset's budget, at most --epochs)")


def add_precision(parser: ArgumentParser) -> None:
    parser.add_argument("--precision", choices=get_args(Precision), default="auto", help="auto: 16 bits only on a GPU")


def add_estimator(parser: ArgumentParser) -> None:
    what = "exact (default); ema: a moving average afterwards; training: the one that running_bank=true kept"
    parser.add_argument("--estimator", choices=("exact", "ema", "training"), default="exact", help=what)
    parser.add_argument("--mixed-source", action="store_true", help="add MixStyle's mean mixture as a further source")


def add_mode_settings(parser: ArgumentParser, batch_size: bool = True) -> None:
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


def chosen_modes(names: Sequence[str], args: Namespace) -> list[Mode]:
    given = {name: vars(args).get(name) for name in ("strength", "patch_ratio", "batch_size")}
    given["class_shares"] = parse_shares(vars(args).get("class_shares"))
    given = {name: value for name, value in given.items() if value is not None}
    modes = {mode.name: mode for name in names for text in expand_all(name) for mode in [parse(text, given)]}
    for name in given.keys() - {"batch_size"}:
        if not any(name in mode.settings for mode in modes.values()):
            raise UserError(f"--{name.replace('_', '-')} has no effect on {some(list(names))}. Drop it, or add a mode.")
    return list(modes.values())


def chosen_mode(name: str, args: Namespace) -> Mode:
    mode, *others = chosen_modes([name], args)
    if others:
        raise UserError("this takes one mode, and `all` is eleven. Name one, such as single_1.")
    return mode
