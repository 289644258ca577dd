"""The flags with which predict.py and label.py say what a site has to do."""

import contextlib
import re
from argparse import ArgumentTypeError, Namespace
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from styledg.runtime.errors import UserError


def share(text: str) -> Fraction:
    """Exact, so that 0.29 of 100 images is 29."""
    huge_exponent = re.search(r"e[-+]?\d{3}", text, re.IGNORECASE)  # Fraction would take minutes over 1e999999999
    with contextlib.suppress(ValueError, ZeroDivisionError):
        if not huge_exponent and 0 <= Fraction(text) <= 1:
            return Fraction(text)
    raise ArgumentTypeError(f"{text} is not a share from 0 to 1, such as 0.2")


def open_share(text: str) -> float:
    if not 1e-6 <= share(text) <= 1 - 1e-6:
        raise ArgumentTypeError(f"{text} is not a share between 0 and 1")
    return float(share(text))


def class_and_share(text: str) -> tuple[str, float]:
    name, _, wanted = text.rpartition("=")
    return name, open_share(wanted)


def add_requirements(parser: Any) -> None:
    parser.add_argument(
        "--require",
        type=class_and_share,
        nargs="+",
        action="extend",
        metavar="NAME=SHARE",
        help="what is good enough: accuracy, balanced_accuracy, auc, or a class for its recall, as in accuracy=0.9",
    )
    parser.add_argument(
        "--threshold", type=class_and_share, metavar="CLASS=P", help="name a class from this probability on"
    )


def requirement(args: Namespace) -> dict[str, float]:
    wanted = dict(args.require or ())
    if len(wanted) < len(args.require or ()):
        raise UserError("--require names a figure twice. Keep one.")
    return wanted


def refuse_what_a_site_has_fixed(args: Namespace, names: Sequence[str]) -> None:
    for name in names if args.site else ():
        if vars(args)[name] is not None:
            raise UserError(f"--site has fixed what --{name.replace('_', '-')} would change. Drop one of the two.")
