"""The flags that the stages share."""

import argparse
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

from styledg import datasets
from styledg.adapt.modes import Mode, expand_all, parse
from styledg.backbones.family import RESNETS
from styledg.data.decoding.preprocessing import Intensity
from styledg.data.listing.layouts import LAYOUT
from styledg.runtime import files, runs, settings
from styledg.runtime.errors import UserError, some
from styledg.runtime.runs import Experiment
from styledg.runtime.settings import Precision, Settings, natural, positive

PRESETS = ("thesis", "inper18", "inper18_short", "inper50", "cpu", "demo", "probe", "dino")
# These flags set the recipe's setting of the same name. No script has them all.
RECIPE_FLAGS = ("backbone", "weights", "batch_size", "lr", "epochs", "image_size", "intensity", "iterations")


class Parser(ArgumentParser):
    """A parser that keeps its description's layout, and reports a mistake in one line."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that --intensity -1000,400 is a value

    def error(self, message: str) -> Any:
        self.exit(2, f"error: {message}. See --help.\n")


def add_data(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--dataset",
        default="PACS",
        help=f"the data set: PACS (default), VLCS, OfficeHome, demo, a {LAYOUT} folder or a table",
    )
    add(
        "--columns",
        nargs="+",
        metavar="ROLE=HEADING",
        help="which columns of a table to read, such as path=id_code label=diagnosis",
    )
    add("--data-root", type=Path, help="where named data sets live (default: $DATA_ROOT, else data)")
    add("--out", type=Path, default=Path("runs"), help="where runs go (default: runs)")


def add_selection(
    parser: ArgumentParser, methods: str = "baseline", seeds: str = "the trained ones", presets: str = ""
) -> None:
    """Add the flags that select runs. `methods`, `seeds` and `presets` describe the script's defaults for --help."""
    if not presets:
        presets = f"{', '.join(PRESETS)} (default: probe; for the papers' data sets, thesis with a GPU and else cpu)"
    add_data(parser)
    add = parser.add_argument
    add("--preset", help=presets)
    add("--test-domain", nargs="+", metavar="NAME", help="the domains to hold out, or none (default: each in turn)")
    add("--source-domain", nargs="+", metavar="NAME", help="train on these domains only (default: every other domain)")
    add("--method", nargs="+", metavar="NAME", help=f"training methods or their variants (default: {methods})")
    add("--seed", nargs="+", type=natural, help=f"the seeds of the runs (default: {seeds})")
    add_device(parser)


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="the torch device to run on (default: the best one present)")


def add_exclude(parser: ArgumentParser, default: str = "none") -> None:
    parser.add_argument(
        "--exclude",
        nargs="+",
        action="extend",
        metavar="PATTERN",
        help=f"leave out the files and folders that match, such as '*_mask.png' or masks (default: {default})",
    )


def _parse_intensity(text: str) -> Any:
    return settings.checked("intensity", settings.parse_value(text), Intensity, "the images")


def add_intensity(parser: Any, default: str = "") -> None:
    parser.add_argument(
        "--intensity",
        type=_parse_intensity,
        help="the values that become black and white in images of over 8 bits: "
        f"LOW,HIGH, or the word image for each image's own range {default}",
    )


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config", help="a JSON file of settings, or the word tuned or tuned-pooled for what tune.py chose"
    )


def add_watching(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--watch-target",
        action="store_true",
        help="record the target's accuracy after each epoch; no choice depends on it",
    )


def add_site(parser: ArgumentParser, mode: str) -> None:
    """Add the flags that predict.py and export.py share."""
    add = parser.add_argument
    add("--run", type=Path, required=True, help="the run folder, which holds model.pth")
    add("--mode", help=f"any one mode of tta.py (default: {mode})")
    add(
        "--site",
        type=Path,
        metavar="FILE",
        help="a file from predict.py --save-site; each image is then answered alone",
    )
    add("--seed", type=natural, default=0, help="the seed of the images' order and of the sample")
    add_exclude(parser)
    add_intensity(parser, "(default: the run's, else as the images show it)")


def add_model(parser: ArgumentParser, script: str) -> Any:
    group = parser.add_argument_group("recipe (default: the preset's)")
    add = group.add_argument
    add("--backbone", help=f"the network: {', '.join(RESNETS)}, or a timm name, which brings its own weights")
    add(
        "--weights",
        help="the starting weights: a torchvision name, a Hugging Face repository, a file, pretrained, or none",
    )
    add("--batch-size", type=int, help="images per training step")
    add("--lr", type=float, help="the learning rate")
    add(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUE",
        help=f"change any setting at the top of {script}",
    )
    return group


def add_recipe(parser: ArgumentParser, script: str) -> None:
    group = add_model(parser, script)
    add = group.add_argument
    add("--epochs", type=int, help="passes over the training images")
    add("--image-size", type=int, help="the side of the input in pixels; --set width=N gives it another width")
    add("--compile", action="store_true", help="use torch.compile, with CUDA graphs on a GPU; needs a C++ compiler")
    add_intensity(group)


def recipe_changes(args: Namespace) -> Settings:
    """The settings that the user gave. A flag of its own, such as --lr, wins over --set."""
    changes = settings.assignments(args.set)
    for name in RECIPE_FLAGS:
        value = getattr(args, name, None)
        if value is not None:
            changes[name] = value
    return changes


def _config_path(name: str, experiment: Experiment) -> Path:
    """The file that --config stands for. The word `tuned` takes whichever of tune.py's files exists."""
    tuned = {word: experiment.folder / "tune" / file for word, file in runs.TUNED.items()}
    if name == "tuned":
        existing = [path for path in tuned.values() if path.exists()]
        return existing[0] if existing else tuned["tuned-per-fold"]
    return tuned.get(name, Path(name))


def read_config(name: str | None, experiment: Experiment, fold: str) -> tuple[Settings, str | None, Settings]:
    """Read --config for one fold.

    Returns the changes to the preset, how tune.py selected them (per_fold or pooled, or None if it did not), and what
    they were tuned on.
    """
    if name is None:
        return {}, None, {}
    path = _config_path(name, experiment)
    tune_flags = list(experiment.flags)
    if name == "tuned-pooled":
        tune_flags.append("--pooled")
    tune = runs.command("tune", *tune_flags)
    if not path.is_file():
        raise UserError(f"there is no configuration {path}. Check --config, or run: {tune}")

    config = files.read_json(path, "Correct it, or drop --config.")
    if "selection" not in config:  # the file was written by hand
        return config, None, {}
    selection = config["selection"]
    if not selection:  # tune.py had nothing to search
        return {}, None, {}

    # Another fold's recipe was chosen on this fold's target, so it may not be used here. A pooled recipe may still
    # train on every domain, since that run has no target.
    pooled_without_target = selection == "pooled" and fold == datasets.NO_DOMAIN
    if fold not in config["folds"] and not pooled_without_target:
        raise UserError(f"{path} was tuned for {', '.join(config['folds'])}, not for {fold}. Run: {tune}")
    for searched in config["folds"] if selection == "pooled" else [fold]:
        search = path.parent / searched / "search.json"
        if search.exists():
            fix = f"Run: {tune} --overwrite. To keep its choice, pass --config a copy of {path} in another folder."
            runs.refuse_edits(search, files.read_json(search), fix)

    chosen = config["folds"][fold] if selection == "per_fold" else config
    tuned_on = config.get("tuned_on", {}).get(fold, {})
    return chosen["recipe"], selection, tuned_on


def add_search(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--pooled",
        action="store_true",
        help="make one choice for all folds, as the thesis does; the targets influence it",
    )
    add("--trials", type=positive, help="trials per fold (default: the preset's budget)")
    add("--trial-epochs", type=positive, help="epochs per trial (default: the preset's budget, at most --epochs)")


def add_precision(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        choices=get_args(Precision),
        default="auto",
        help="the precision of inference (default: auto, 16 bits on a GPU, and for a probe on a CPU that has them)",
    )


def add_estimator(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--estimator",
        choices=("exact", "ema", "training"),
        default="exact",
        help="how the style bank is estimated: exact (default), ema for a moving average after training, "
        "or training for the bank that running_bank=true kept",
    )
    add("--mixed-source", action="store_true", help="add MixStyle's mean mixture as a further source")


def add_mode_settings(parser: ArgumentParser, batch_size: bool = True) -> None:
    add = parser.add_argument
    add(
        "--strength",
        type=float,
        help="how far to restyle: 0 keeps the image's statistics, and 1 (default) takes the source's",
    )
    add("--patch-ratio", type=float, help="the side of HoPer's patches as a share of the map's (default: 0.25)")
    add(
        "--class-shares",
        nargs="+",
        metavar="SHARES",
        help="balanced, source, NAME=SHARE ..., or mixed for several classes in unknown shares",
    )
    if batch_size:
        add(
            "--batch-size",
            type=positive,
            help="images per batch; the modes that depend on it, such as tent, take 64 by default",
        )


def parse_shares(words: Sequence[str] | None) -> str | dict[str, float] | None:
    """Read --class-shares: `balanced`, `source`, `mixed`, or a share for each class, such as dog=0.9 or dog=90%."""
    if not words:
        return None
    if len(words) == 1 and words[0] in ("balanced", "source", "mixed"):
        return words[0]
    shares = {}
    for word in words:
        name, _, text = word.rpartition("=")
        is_share = re.fullmatch(r"(\d{1,9}\.?\d*|\.\d+)%?", text)
        if not name or name in shares or not is_share:
            raise UserError(
                f"--class-shares cannot use '{word}'. Pass balanced, source, mixed, or each class once: dog=0.9"
            )
        if text.endswith("%"):
            shares[name] = float(text.removesuffix("%")) / 100
        else:
            shares[name] = float(text)
    return shares


def _mode_changes(args: Namespace) -> Settings:
    """The settings of modes that the user gave as flags."""
    values = {
        "strength": getattr(args, "strength", None),
        "patch_ratio": getattr(args, "patch_ratio", None),
        "batch_size": getattr(args, "batch_size", None),
        "class_shares": parse_shares(getattr(args, "class_shares", None)),
    }
    return {name: value for name, value in values.items() if value is not None}


def chosen_modes(names: Sequence[str], args: Namespace, for_tta: bool = False) -> list[Mode]:
    """The named modes, each once, with the flags' settings. A flag that changes none of them is refused."""
    changes = _mode_changes(args)
    modes = {}
    for name in names:
        for text in expand_all(name):
            mode = parse(text, changes, for_tta)
            modes[mode.name] = mode
    for setting in changes:
        if setting == "batch_size":  # every mode runs in batches, even if its result does not depend on their size
            continue
        if not any(setting in mode.settings for mode in modes.values()):
            flag = "--" + setting.replace("_", "-")
            raise UserError(f"{flag} has no effect on {some(list(names))}. Drop it, or add a mode.")
    return list(modes.values())


def chosen_mode(name: str, args: Namespace) -> Mode:
    modes = chosen_modes([name], args)
    if len(modes) > 1:
        raise UserError("this takes one mode, and `all` is eleven. Name one, such as single_1.")
    return modes[0]


def run_stage(script: ModuleType, args: Namespace, withheld: Sequence[str] = (), **overrides: Any) -> Any:
    """Run a stage with those of our flags that it has. The `withheld` ones keep the stage's defaults."""
    defaults = vars(script.get_parser().parse_args([]))
    shared = {name: value for name, value in vars(args).items() if name in defaults and name not in withheld}
    return script.main(Namespace(**defaults | shared | overrides))
