"""predict.py --mode plain with DINOv2-S at 224 px, as a whole process, against timm's warm loop.

python benchmarks/throughput.py --images 500
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import plain
import timm
import torch
from common import SOURCES, print_hardware, process, sample
from torch.utils.data import DataLoader, Subset

from styledg.train import PROBE

TRIAL = 64 if plain.DEVICE.type == "cuda" else 16  # the largest batch that is tried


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
        site = sample("sketch", count, Path(scratch, "site"))
        flags = ("--run", out / "data/probe/baseline/none/seed42", "--csv", Path(scratch, "out.csv"), "--images")
        usual, ours = timm_rate(site), count / process("predict.py", *flags, site, "--mode", "plain").seconds
        print(f"timm {usual:.1f} images/s, predict.py --mode plain {ours:.1f}: {ours / usual:.2f}x", flush=True)


if __name__ == "__main__":
    main()
