"""predict.py with DINOv2-S at 224 px, as whole processes: against timm's warm loop, and its start against torch's.

python benchmarks/throughput.py --images 500
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import plain
import timm
import torch
from common import REPO, SOURCES, print_hardware, process, sample
from torch.utils.data import DataLoader, Subset

from styledg.train import PROBE

TRIAL = 64 if plain.DEVICE.type == "cuda" else 16  # the largest batch that is tried
REPEATS = 5  # of each short command, in turns; the quickest counts


@torch.inference_mode()
def timm_rate(folder: Path) -> float:
    """Warm, at its best batch size."""
    model = timm.create_model(PROBE.backbone, pretrained=True, num_classes=0, img_size=PROBE.image_size)
    model, images = model.to(plain.DEVICE).eval(), plain.image_folder(folder, PROBE.image_size)

    def rate(count: int, batch_size: int) -> float:
        count, start = min(count, len(images)), time.perf_counter()
        for x, _ in DataLoader(Subset(images, range(count)), batch_size, num_workers=plain.WORKERS):
            model(x.to(plain.DEVICE)).cpu()
        return count / (time.perf_counter() - start)

    rate(TRIAL, TRIAL)
    return rate(len(images), max((TRIAL // 8, TRIAL // 4, TRIAL // 2, TRIAL), key=lambda size: rate(2 * TRIAL, size)))


def seconds(command: list, fails: bool) -> float:
    start, done = time.perf_counter(), subprocess.run([sys.executable, *command], capture_output=True)
    assert bool(done.returncode) == fails, done.stderr
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=500)
    count = parser.parse_args().images
    os.environ.pop("STYLEDG_CACHE", None)
    print_hardware()
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "data"), Path(scratch, "runs")
        for domain in SOURCES:
            sample(domain, 21, data)
        flags = ("--dataset", data, "--out", out, "--test-domain", "none")
        process("train.py", *flags, "--set", "views=false")
        process("extract_stats.py", *flags)
        site, kept = sample("sketch", count, Path(scratch, "site")), Path(scratch, "site.pth")
        flags = ("--run", out / "data/probe/baseline/none/seed42", "--csv", Path(scratch, "out.csv"), "--images")
        usual, ours = timm_rate(site), count / process("predict.py", *flags, site, "--mode", "plain").seconds
        print(f"timm {usual:.1f} images/s, predict.py --mode plain {ours:.1f}: {ours / usual:.2f}x", flush=True)
        process("predict.py", *flags, data / SOURCES[0], "--save-site", kept)
        commands = {
            "import torch": ["-c", "import torch"],
            "predict.py --help": [REPO / "predict.py", "--help"],
            "run_all.py --help": [REPO / "run_all.py", "--help"],
            "a mistyped flag": [REPO / "train.py", "--epocs", "1"],
            "one image with --site": [REPO / "predict.py", *flags, next(site.glob("*/*")), "--site", kept],
        }
        rounds = [
            [seconds(command, fails="mistyped" in name) for name, command in commands.items()] for _ in range(REPEATS)
        ]
        for name, own in zip(commands, best := np.min(rounds, 0)):
            print(f"{name}: {own:.2f} s, {own - best[0]:+.2f} s, {own / best[0]:.2f}x")


if __name__ == "__main__":
    main()
