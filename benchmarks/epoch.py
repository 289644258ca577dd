"""An epoch of train.py, with its validation, against plain.py's with the same recipe. The first of each warms up.

python benchmarks/epoch.py --preset cpu --images 320
python benchmarks/epoch.py --preset thesis --images 32
"""

import argparse
import tempfile
import timeit
from pathlib import Path
from statistics import median

import plain
from common import SOURCES, precisions, print_hardware, run_script, sample

from styledg import train
from styledg.runtime import files


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", choices=("cpu", "thesis", "inper18"), default="cpu")
    parser.add_argument("--images", type=int, default=320, help="per source domain")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--compile", action="store_true")
    return parser.parse_args()


def plain_rate(args: argparse.Namespace, folders: list[Path]) -> float:
    """Return the images a second of the plain loop."""
    train_epoch = plain.trainer(folders, train.PRESETS[args.preset])
    seconds = timeit.repeat(train_epoch, number=1, repeat=args.epochs)
    return len(folders) * args.images / median(seconds[1:])


def our_rate(args: argparse.Namespace, data: Path, out: Path, precision: str) -> float:
    """Return the images a second of train.py."""
    flags = ["--dataset", data, "--preset", args.preset, "--test-domain", "none", "--seed", 1]
    flags += ["--weights", "none", "--lr", 1e-5, "--epochs", args.epochs]
    if args.compile:
        flags.append("--compile")
    run_script("train.py", *flags, "--out", out, "--set", f"precision={precision}")
    record = files.read_json(out / data.name / args.preset / "baseline/none/seed1/train.json")
    seconds = [epoch["seconds"] for epoch in record["history"]]
    return len(record["train_files"]) / median(seconds[1:])


def main() -> None:
    args = parse_args()
    print_hardware()
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        folders = [sample(domain, args.images, data) for domain in SOURCES]
        yardstick = plain_rate(args, folders)
        print(f"{args.preset}, plain: {yardstick:.1f} images/s", flush=True)
        for precision in precisions():
            ours = our_rate(args, data, Path(scratch, precision), precision)
            print(f"{args.preset}, {precision}: {ours:.1f} images/s, {ours / yardstick:.2f}x", flush=True)


if __name__ == "__main__":
    main()
