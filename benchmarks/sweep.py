"""tta.py's whole process, from an empty image cache, against the warm loop of plain.py at its best batch size.

python benchmarks/sweep.py --images 168    # ResNet-50 at 224 px
python benchmarks/sweep.py --images 256 --mode single_1
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import plain
from common import SOURCES, precisions, print_hardware, run_script, sample

from styledg.adapt.modes import ELEVEN

BATCH_SIZES = (32, 128, 256) if plain.DEVICE.type == "cuda" else (2, 4, 8, 16)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backbone", default="resnet50")
    parser.add_argument("--weights", default="timm/{backbone}.tv_in1k")
    parser.add_argument("--image-size", default="224")
    parser.add_argument("--images", type=int, default=168, help="of the target, sketch")
    parser.add_argument("--plain-share", type=int, default=1, metavar="N", help="time the plain loop on one image in N")
    parser.add_argument("--mode", nargs="+", default=ELEVEN)
    return parser.parse_args()


def train_head(args: argparse.Namespace, fold: tuple) -> None:
    """Make a run and its bank. A head on pretrained stages is enough for real classes and statistics."""
    recipe = ("--backbone", args.backbone, "--image-size", args.image_size, "--batch-size", 8, "--set", "freeze=3")
    run_script("train.py", *fold, *recipe, "--weights", args.weights.format(backbone=args.backbone))
    run_script("extract_stats.py", *fold)


def thinned_copy(target: Path, folder: Path, step: int) -> Path:
    """Copy one image in `step` of the target into `folder`, under the same names."""
    copy = Path(shutil.copytree(target, folder / target.name))
    for number, path in enumerate(sorted(copy.glob("*/*"))):
        if number % step:
            path.unlink()
    return copy


def best_batch_size(run: Path, folder: Path) -> int:
    """Time the plain loop at each batch size, on a sample that is put into `folder`."""
    trial = sample("sketch", max(BATCH_SIZES), folder)
    plain.evaluate(run, trial, ["single_1"])  # This warms it up.
    seconds = {size: float(plain.evaluate(run, trial, ["single_1"], size)["loop_seconds"]) for size in BATCH_SIZES}
    print("plain by batch size: " + ", ".join(f"{size}: {value:.1f} s" for size, value in seconds.items()))
    return min(seconds, key=seconds.get)


def agreements(run: Path, expected: dict[str, np.ndarray], modes: list[str]) -> list[bool]:
    """Say for each mode and each image of the plain loop whether tta.py predicted the same class."""
    agrees = []
    for mode in modes:
        arrays = np.load(run / "tta" / f"{mode}.npz")
        our_classes = dict(zip(arrays["paths"], arrays["probs"].argmax(1)))
        for path, expected_class in zip(expected["paths"], expected[mode].argmax(1)):
            agrees.append(our_classes[path] == expected_class)
    return agrees


def main() -> None:
    args = parse_args()
    os.environ.pop("STYLEDG_CACHE", None)
    print_hardware()
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        out = Path(scratch, "runs")
        for domain in SOURCES:
            sample(domain, 35, data)
        target = sample("sketch", args.images, data)
        fold = ("--dataset", data, "--out", out, "--preset", "cpu", "--test-domain", "sketch")
        train_head(args, fold)
        run = out / "data/cpu/baseline/sketch/seed42"

        thinned = thinned_copy(target, Path(scratch, "part"), args.plain_share)
        batch_size = best_batch_size(run, Path(scratch, "trial"))
        expected = plain.evaluate(run, thinned, args.mode, batch_size)
        yardstick = float(expected["loop_seconds"]) / len(expected["paths"])
        print(f"{' '.join(args.mode)}; {args.backbone}: plain {yardstick:.3g} s an image", flush=True)

        for precision in precisions():
            shutil.rmtree(out / ".cache")
            cost = run_script("tta.py", *fold, "--mode", *args.mode, "--precision", precision, "--overwrite")
            ours = cost.seconds / args.images
            agrees = agreements(run, expected, args.mode)
            speed = f"{ours:.3g} s an image, {yardstick / ours:.2f}x"
            print(f"{precision}: {speed}; same class {sum(agrees)} of {len(agrees)}", flush=True)


if __name__ == "__main__":
    main()
