"""What the benchmarks share: samples of PACS, and timing of whole processes."""

import csv
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

REPO = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(REPO))
PACS = Path(os.environ.get("DATA_ROOT", "data")).absolute() / "PACS"
SOURCES = ["art_painting", "cartoon", "photo"]


def sample(domain: str, count: int, folder: Path) -> Path:
    """Copy `count` images of a domain, spread over its classes and repeated if it has fewer. Return folder/domain."""
    paths = sorted(PACS.glob(f"{domain}/*/*"))
    if not paths:
        sys.exit(f"error: there is no {PACS / domain}. Set $DATA_ROOT to the folder that holds PACS.")
    for index in range(count):
        path = paths[index * len(paths) // count]
        class_folder = folder / domain / path.parent.name
        class_folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, class_folder / f"{index}{path.suffix}")
    return folder / domain


def generate_pacs(data_root: Path, count: int) -> Path:
    """A stand-in with PACS's domains and image size, and `count` images of seven classes in each."""
    import numpy as np
    from PIL import Image

    rng = np.random.default_rng(0)
    patterns = rng.uniform(0, 120, (7, 4, 4, 1))
    for domain in [*SOURCES, "sketch"]:
        tint = rng.uniform(0, 60, 3)
        for index in range(count):
            coarse = patterns[index % 7].repeat(4, 0).repeat(4, 1) + tint + rng.uniform(0, 70, (16, 16, 3))
            folder = data_root / "PACS" / domain / f"class{index % 7}"
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(coarse.astype(np.uint8)).resize((227, 227)).save(folder / f"{index}.jpg")
    return data_root / "PACS"


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory
    cpu_seconds: float


def run_script(script: str, *flags: Any, quiet: bool = True, repo: Path = REPO) -> Cost:
    """Run one of a checkout's scripts as a process of its own, and measure it."""
    output = subprocess.DEVNULL if quiet else None
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, repo / script, *map(str, flags)], stdout=output)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"error: {script} failed")
    return Cost(
        seconds=time.perf_counter() - start,
        megabytes=usage.ru_maxrss / 1024,
        cpu_seconds=usage.ru_utime + usage.ru_stime,
    )


def precisions() -> list[str]:
    """Return float32, and 16 bits where the hardware has them. Where they are emulated, they are only slower."""
    from styledg.runtime import devices

    native = devices.precision("auto", devices.pick(None))
    return ["fp32"] if native == "fp32" else ["fp32", native]


def hardware() -> str:
    import torch

    from styledg.runtime import devices

    units = torch.backends.cpu.get_cpu_capability()
    return f"{devices.describe(devices.pick(None))}, {units}, torch {torch.__version__}"


def print_hardware() -> None:
    print(hardware(), flush=True)


def report(what: str, value: float, against: str, other_value: float, unit: str = "s") -> None:
    """Print a measurement beside its yardstick. If $SPEED_CSV names a file, add it there too."""
    ratio = value / other_value
    print(f"{what}: {value:.4g} {unit}; {against}: {other_value:.4g} {unit}; ratio {ratio:.2f}", flush=True)
    if "SPEED_CSV" not in os.environ:
        return
    row = {
        "script": Path(sys.argv[0]).name,
        "what": what,
        "value": f"{value:.4g}",
        "against": against,
        "other_value": f"{other_value:.4g}",
        "unit": unit,
        "ratio": f"{ratio:.3f}",
        "hardware": hardware(),
    }
    with Path(os.environ["SPEED_CSV"]).open("a", newline="") as file:
        writer = csv.DictWriter(file, row, lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        writer.writerow(row)
