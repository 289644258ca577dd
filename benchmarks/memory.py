"""predict.py's peak memory with auto, on sites of made-up images.

    python benchmarks/memory.py 5000 50000

The network is DINOv2-S on a single patch, which is quick, and whose embeddings are as wide as at 224 px.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import SOURCES, print_hardware, report, run_script, sample
from PIL import Image

PATCH_SIZE = 14


def train_run(scratch: Path) -> Path:
    """Train a probe on a few images of PACS, and return its folder."""
    data = scratch / "data"
    out = scratch / "runs"
    for domain in SOURCES:
        sample(domain, 70, data)
    flags = ("--dataset", data, "--out", out, "--test-domain", "none")
    run_script("train.py", *flags, "--image-size", PATCH_SIZE, "--set", "views=false")
    run_script("extract_stats.py", *flags)
    return out / "data/probe/baseline/none/seed42"


def fill_with_noise(site: Path, count: int, rng: np.random.Generator) -> None:
    """Add random images until the folder holds `count`."""
    present = len(list(site.iterdir()))
    for number in range(present, count):
        pixels = rng.integers(0, 256, (PATCH_SIZE, PATCH_SIZE, 3), np.uint8)
        Image.fromarray(pixels).save(site / f"{number}.bmp")


def main() -> None:
    print_hardware()
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        run = train_run(Path(scratch))
        site = Path(scratch, "site")
        site.mkdir()
        megabytes = {}
        for count in sorted(map(int, sys.argv[1:])):
            fill_with_noise(site, count, rng)
            cost = run_script("predict.py", "--run", run, "--csv", Path(scratch, "out.csv"), "--images", site)
            megabytes[count] = cost.megabytes
        fewest, *others = megabytes
        for count in others:
            report(f"peak memory, {count} images", megabytes[count], f"{fewest} images", megabytes[fewest], "MB")


if __name__ == "__main__":
    main()
