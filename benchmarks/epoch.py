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
from common import SOURCES, precisions, print_hardware, process, sample

from styledg import train
from styledg.runtime import files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", choices=("cpu", "thesis", "inper18"), default="cpu")
    parser.add_argument("--images", type=int, default=320, help="per source domain")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    print_hardware()
    with tempfile.TemporaryDirectory() as scratch:
        folders = [sample(domain, args.images, Path(scratch, "data")) for domain in SOURCES]
        seconds = timeit.repeat(plain.trainer(folders, train.PRESETS[args.preset]), number=1, repeat=args.epochs)
        usual = len(SOURCES) * args.images / median(seconds[1:])
        print(f"{args.preset}, plain: {usual:.1f} images/s", flush=True)
        flags = ["--dataset", Path(scratch, "data"), "--preset", args.preset, "--test-domain", "none", "--seed", 1]
        flags += ["--weights", "none", "--lr", 1e-5, "--epochs", args.epochs, *["--compile"] * args.compile]
        for precision in precisions():
            process("train.py", *flags, "--out", out := Path(scratch, precision), "--set", f"precision={precision}")
            record = files.read_json(out / "data" / args.preset / "baseline/none/seed1/train.json")
            ours = len(record["train_files"]) / median(epoch["seconds"] for epoch in record["history"][1:])
            print(f"{args.preset}, {precision}: {ours:.1f} images/s, {ours / usual:.2f}x", flush=True)


if __name__ == "__main__":
    main()
