"""The flags that the stages share. loading/selection.py says what they select."""

import argparse
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import modes
import recipes
from plumbing import renamed
from plumbing.arguments import seed
from plumbing.records import Settings

__getattr__ = renamed.former_names(__name__)

PRESETS = ("thesis", "inper18", "inper18_short", "inper50", "cpu", "demo", "probe", "dino")


class Parser(ArgumentParser):
    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that --intensity -1000,400 is a value

    def error(self, message: str) -> Any:
        self.exit(2, f"error: {message}. See --help.\n")


def add_data(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--dataset", default="PACS", help=f"PACS (default), VLCS, OfficeHome, demo, a {datasets.LAYOUT} folder or a CSV"
    )
    add("--data-root", type=Path, help="where named data sets live (default: $DATA_ROOT, else data)")
    add("--out", type=Path, default=Path("runs"), help="where runs go (default: runs)")


def add_selection(
    parser: ArgumentParser, methods: str = "baseline", seeds: str = "the trained ones", presets: str = ""
) -> None:
    add_data(parser)
    add = parser.add_argument
    usual = f"{', '.join(PRESETS)} (default: demo for the demo set, thesis with a GPU, else cpu)"
    add("--preset", help=presets or usual)
    add("--test-domain", nargs="+", metavar="NAME", help="held-out domains, or none (default: every domain)")
    add("--source-domain", nargs="+", metavar="NAME", help="train on these only (default: every other domain)")
    add("--method", nargs="+", metavar="NAME", help=f"training methods or their variants (default: {methods})")
    add("--seed", nargs="+", type=seed, help=f"(default: {seeds})")
    add_device(parser)


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="a torch device (default: the best present)")


def add_exclude(parser: ArgumentParser, default: str = "none") -> None:
    what = f"leave out the files and folders that fit, such as '*_mask.png' or masks (default: {default})"
    parser.add_argument("--exclude", nargs="+", action="extend", metavar="PATTERN", help=what)


def add_intensity(parser: Any, default: str = "") -> None:
    what = f"black and white in pixels deeper than 8 bits: image (each one's own range) or LOW,HIGH {default}"
    parser.add_argument("--intensity", type=lambda text: recipes.parse_value("intensity", text), help=what)


def add_model(parser: Any, script: str) -> None:
    add = parser.add_argument
    add("--backbone", help=f"{', '.join(recipes.BACKBONES)}, or a timm name, which brings its own weights")
    add("--weights", help="a torchvision weights name, a Hugging Face repository, a file, pretrained, or none")
    what = f"any other setting at the top of {script}"
    add("--set", nargs="+", action="extend", default=[], metavar="NAME=VALUE", help=what)


def recipe_changes(args: Namespace, names: Sequence[str]) -> Settings:
    """What `add_model`'s flags and the named ones change."""
    named = {name: getattr(args, name, None) for name in [*names, "backbone", "weights"]}
    return recipes.assignments(args.set) | {name: value for name, value in named.items() if value is not None}


def add_estimator(parser: ArgumentParser) -> None:
    what = "exact (default); ema: a moving average afterwards; training: the one that running_bank=true kept"
    parser.add_argument("--estimator", choices=("exact", "ema", "training"), default="exact", help=what)
    parser.add_argument("--mixed-source", action="store_true", help="add MixStyle's mean mixture as a further source")


class PlanParser(Parser):
    """With --plan it also takes the flags of the stages after training, and puts them into `later`."""

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        known, rest = self.parse_known_args(args, namespace)
        later = Parser(None)
        if known.plan:
            later.add_argument("--mode", nargs="+", default=[])
            later.add_argument("--reference")
            modes.add_flags(later)
            add_estimator(later)
        known.later = later.parse_args(rest)
        return known
