"""Command-line values that both scripts and modules declare."""

import argparse


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 0 up")
    return int(text)


def seed(text: str) -> int:
    if natural(text) >= 2**64:
        raise argparse.ArgumentTypeError(f"{text} is over PyTorch's limit; pass a seed of at most 19 digits")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 1 up")
    return int(text)


def add_precision(parser: argparse.ArgumentParser) -> None:
    choices = ("auto", "fp32", "bf16", "fp16")
    parser.add_argument("--precision", choices=choices, default="auto", help="auto: 16 bits on a GPU, fp32 on a CPU")
