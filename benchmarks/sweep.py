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
from common import SOURCES, precisions, print_hardware, process, sample

from styledg.adapt.modes import ELEVEN

BATCH_SIZES = (32, 128, 256) if plain.DEVICE.type == "cuda" else (2, 4, 8, 16)


def best_batch_size(run: Path, folder: Path) -> int:
    trial = sample("sketch", max(BATCH_SIZES), folder)
    plain.evaluate(run, trial, ["single_1"])  # warms up
    seconds = {size: plain.evaluate(run, trial, ["single_1"], size)["loop_seconds"] for size in BATCH_SIZES}
    print("plain by batch size: " + ", ".join(f"{size}: {value:.1f} s" for size, value in seconds.items()))
    return min(seconds, key=lambda size: float(seconds[size]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backbone", default="resnet50")
    parser.add_argument("--weights", default="timm/{backbone}.tv_in1k")
    parser.add_argument("--image-size", default="224")
    parser.add_argument("--images", type=int, default=168, help="of the target, sketch")
    parser.add_argument("--plain-share", type=int, default=1, metavar="N", help="time the plain loop on one image in N")
    parser.add_argument("--mode", nargs="+", default=ELEVEN)
    args = parser.parse_args()
    os.environ.pop("STYLEDG_CACHE", None)
    print_hardware()
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "data"), Path(scratch, "runs")
        for domain in SOURCES:
            sample(domain, 35, data)
        target, run = sample("sketch", args.images, data), out / "data/cpu/baseline/sketch/seed42"
        fold = ("--dataset", data, "--out", out, "--preset", "cpu", "--test-domain", "sketch")
        recipe = ("--backbone", args.backbone, "--image-size", args.image_size, "--batch-size", 8, "--set", "freeze=3")
        # A head on pretrained stages is enough for real classes and statistics.
        process("train.py", *fold, *recipe, "--weights", args.weights.format(backbone=args.backbone))
        process("extract_stats.py", *fold)
        part = Path(shutil.copytree(target, Path(scratch, "part", target.name)))
        for number, path in enumerate(sorted(part.glob("*/*"))):
            if number % args.plain_share:
                path.unlink()
        expected = plain.evaluate(run, part, args.mode, best_batch_size(run, Path(scratch, "trial")))
        loop = float(expected["loop_seconds"]) / len(expected["paths"])
        print(f"{' '.join(args.mode)}; {args.backbone}: plain {loop:.3g} s an image", flush=True)
        for precision in precisions():
            shutil.rmtree(out / ".cache")
            ours = process("tta.py", *fold, "--mode", *args.mode, "--precision", precision, "--overwrite").seconds
            ours /= args.images
            same = []
            for mode in args.mode:
                arrays = np.load(run / "tta" / f"{mode}.npz")
                classes = dict(zip(arrays["paths"], arrays["probs"].argmax(1)))
                same += [classes[path] == k for path, k in zip(expected["paths"], expected[mode].argmax(1))]
            print(
                f"{precision}: {ours:.3g} s an image, {loop / ours:.2f}x; same class {sum(same)} of {len(same)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
