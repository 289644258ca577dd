"""What the benchmarks share: samples of PACS, and timing of whole processes and of steps."""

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
    """`count` images spread over the domain's classes, repeated if it has fewer."""
    paths = sorted(PACS.glob(f"{domain}/*/*"))
    if not paths:
        sys.exit(f"error: there is no {PACS / domain}. Set $DATA_ROOT to the folder that holds PACS.")
    for index in range(count):
        path = paths[index * len(paths) // count]
        (folder / domain / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / domain / path.parent.name / f"{index}{path.suffix}")
    return folder / domain


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory
    cpu_seconds: float


def process(script: str, *flags: Any, quiet: bool = True) -> Cost:
    start, output = time.perf_counter(), subprocess.DEVNULL if quiet else None
    child = subprocess.Popen([sys.executable, REPO / script, *map(str, flags)], stdout=output)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"error: {script} failed")
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime)


def precisions() -> list[str]:
    """float32, and 16 bits where the hardware has them: emulated, they are only slower."""
    from styledg.runtime import devices

    return list(dict.fromkeys(["fp32", devices.precision("auto", devices.pick(None), training=True)]))


def print_hardware() -> None:
    import torch

    from styledg.runtime import devices

    print(f"{devices.describe(devices.pick(None))}, torch {torch.__version__}", flush=True)
