"""tta.py against plain.py, as whole processes from an empty image cache, and how often they agree.

python benchmarks/sweep.py --images 96    # ResNet-50 at 224 px
python benchmarks/sweep.py --images 256 --mode single_1
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
from common import SOURCES, precisions, print_hardware, process, sample

from modes import ELEVEN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backbone", default="resnet50")
    parser.add_argument("--image-size", default="224")
    parser.add_argument("--images", type=int, default=96, help="of the target, sketch")
    parser.add_argument("--mode", nargs="+", default=ELEVEN)
    args = parser.parse_args()
    print_hardware()
    with tempfile.TemporaryDirectory() as scratch:
        data, out, saved = Path(scratch, "data"), Path(scratch, "runs"), Path(scratch, "plain.npz")
        for domain in SOURCES:
            sample(domain, 35, data)
        target, run = sample("sketch", args.images, data), out / "data/cpu/baseline/sketch/seed42"
        fold = ("--dataset", data, "--out", out, "--preset", "cpu", "--test-domain", "sketch")
        recipe = ("--backbone", args.backbone, "--image-size", args.image_size, "--batch-size", 8, "--set", "freeze=3")
        process("train.py", *fold, *recipe)  # a head on pretrained stages: enough for real classes and statistics
        process("extract_stats.py", *fold)
        plain = process("benchmarks/plain.py", run, target, saved, *args.mode).seconds
        print(f"{' '.join(args.mode)}; {args.backbone}, {args.images} images: plain {plain:.1f} s", flush=True)
        expected = np.load(saved)
        for precision in precisions():
            shutil.rmtree(out / ".cache")
            ours = process("tta.py", *fold, "--mode", *args.mode, "--precision", precision, "--overwrite").seconds
            same = []
            for mode in args.mode:
                arrays = np.load(run / "tta" / f"{mode}.npz")
                classes = dict(zip(arrays["paths"], arrays["probs"].argmax(1)))
                same += [classes[path] == k for path, k in zip(expected["paths"], expected[mode].argmax(1))]
            print(f"{precision}: {ours:.1f} s, {plain / ours:.2f}x; same class {sum(same)} of {len(same)}", flush=True)


if __name__ == "__main__":
    main()
