"""Images per second of DINOv2-S at 224 px: timm's own loop, training probe, and predict.py. Each reads the files.

python benchmarks/throughput.py --images 420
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
FEW = 7  # images of a process that is nearly all start-up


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
    parser.add_argument("--images", type=int, default=420)
    count = parser.parse_args().images
    os.environ.pop("STYLEDG_CACHE", None)
    print_hardware()
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "data"), Path(scratch, "runs")
        for domain in SOURCES:
            sample(domain, count // len(SOURCES), data)
        site, few = sample("sketch", count, Path(scratch, "site")), sample("sketch", FEW, Path(scratch, "few"))
        print(f"timm: {timm_rate(site):.1f} images/s", flush=True)
        flags = ("--dataset", data, "--out", out, "--preset", "probe", "--test-domain", "none")
        print(f"train.py, whole process: {count / process('train.py', *flags).seconds:.1f} images/s", flush=True)
        process("extract_stats.py", *flags)
        flags = ("--run", out / "data/probe/baseline/none/seed42", "--csv", Path(scratch, "out.csv"))
        whole, start_up = (process("predict.py", *flags, "--images", folder).seconds for folder in (site, few))
        rates = count / whole, (count - FEW) / (whole - start_up)
        print(f"predict.py with auto, whole process: {rates[0]:.1f} images/s; past its start-up: {rates[1]:.1f}")


if __name__ == "__main__":
    main()
