"""predict.py with DINOv2-S at 224 px, as a whole process with an empty cache, against timm's warm loop.

    python benchmarks/throughput.py --images 500

To hide all but AVX2 from both, set ATEN_CPU_CAPABILITY=avx2, ONEDNN_MAX_CPU_ISA=AVX2 and MKL_ENABLE_INSTRUCTIONS=AVX2.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import plain
import timm
import torch
from common import precisions, print_hardware, report, run_script, sample
from torch.utils.data import DataLoader, Subset

from styledg.runtime import devices, files
from styledg.train import PROBE

BATCH_SIZES = (8, 16, 32, 64) if plain.DEVICE.type == "cuda" else (2, 4, 8, 16)
ROUNDS = 2  # The contenders take turns, and the quickest of each counts.


@torch.inference_mode()
def timm_rate(folder: Path, precision: str) -> float:
    """Return the images a second of timm's loop, when it is warm and has its best batch size."""
    model = timm.create_model(PROBE.backbone, pretrained=True, num_classes=0, img_size=PROBE.image_size)
    model.to(plain.DEVICE).eval()
    images = plain.image_folder(folder, PROBE.image_size)

    def rate(count: int, batch_size: int) -> float:
        count = min(count, len(images))
        start = time.perf_counter()
        for x, _ in DataLoader(Subset(images, range(count)), batch_size, num_workers=plain.WORKERS):
            with devices.autocast(plain.DEVICE, precision):
                model(x.to(plain.DEVICE)).cpu()
        return count / (time.perf_counter() - start)

    largest = max(BATCH_SIZES)
    rate(largest, largest)  # This warms it up.
    best_size = max(BATCH_SIZES, key=lambda size: rate(2 * largest, size))
    return rate(len(images), best_size)


def train_run(scratch: Path) -> Path:
    """Train a probe on a few images of PACS, and return its folder. With one source, auto averages the views."""
    data = scratch / "data"
    out = scratch / "runs"
    sample("photo", 70, data)
    flags = ("--dataset", data, "--out", out, "--test-domain", "none")
    run_script("train.py", *flags)
    run_script("extract_stats.py", *flags)
    return out / "data/probe/baseline/none/seed42"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument("--plain-only", action="store_true")
    args = parser.parse_args()
    os.environ.pop("STYLEDG_CACHE", None)
    print_hardware()
    with tempfile.TemporaryDirectory() as scratch:
        run = train_run(Path(scratch))
        site = sample("sketch", args.images, Path(scratch, "site"))

        def seconds(mode: str) -> float:
            empty = Path(tempfile.mkdtemp(dir=scratch))
            os.environ["STYLEDG_CACHE"] = str(empty / "cache")
            flags = ("--run", run, "--csv", empty / "predictions.csv", "--images", site, "--mode", mode)
            return run_script("predict.py", *flags).seconds

        rates = {precision: [] for precision in precisions()}
        timings = {"plain": []} if args.plain_only else {"plain": [], "auto": []}
        for _ in range(ROUNDS):
            for precision, measured in rates.items():
                measured.append(timm_rate(site, precision))
            for mode, measured in timings.items():
                measured.append(seconds(mode))
        plain_seconds = min(timings["plain"])
        for precision, measured in rates.items():
            ours = args.images / plain_seconds
            report("predict.py --mode plain", ours, f"timm in {precision}, warm", max(measured), "images/s")
        if not args.plain_only:
            views = files.read_json(run / "train.json")["probe"]["averaged_views"]
            report(f"auto with the views {' '.join(views)}", min(timings["auto"]), "plain", plain_seconds)


if __name__ == "__main__":
    main()
