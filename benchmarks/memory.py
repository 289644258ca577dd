"""predict.py's peak memory with auto, on sites of made-up images.

    python benchmarks/memory.py 5000 50000

The network is DINOv2-S on a single patch, which is quick, and whose embeddings are as wide as at 224 px.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import SOURCES, print_hardware, process, sample
from PIL import Image

if __name__ == "__main__":
    print_hardware()
    with tempfile.TemporaryDirectory() as scratch:
        data, out, site, rng = (
            Path(scratch, "data"),
            Path(scratch, "runs"),
            Path(scratch, "site"),
            np.random.default_rng(0),
        )
        for domain in SOURCES:
            sample(domain, 70, data)
        flags = ("--dataset", data, "--out", out, "--test-domain", "none")
        process("train.py", *flags, "--image-size", 14, "--set", "views=false")
        process("extract_stats.py", *flags)
        site.mkdir()
        flags = ("--run", out / "data/probe/baseline/none/seed42", "--csv", Path(scratch, "out.csv"), "--images", site)
        for count in sorted(map(int, sys.argv[1:])):
            for number in range(len(list(site.iterdir())), count):
                Image.fromarray(rng.integers(0, 256, (14, 14, 3), np.uint8)).save(site / f"{number}.bmp")
            print(f"{count} images: {process('predict.py', *flags).megabytes:.0f} MB", flush=True)
