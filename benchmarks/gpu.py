"""All that needs a GPU, in pieces of limited length: its tests, the speed benchmarks and full inper18 folds on PACS.

    python benchmarks/gpu.py --out runs/gpu                 # again and again, until it exits with 0
    python benchmarks/gpu.py --out runs/trial --rehearse    # the same steps in miniature, also on a CPU

Each piece goes on where the last one ended. It exits with 3 while steps are left, and with 1 if one failed.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from common import REPO, SOURCES, sample

PARTS = ("tests", "speed", "inper18")
METHODS = "baseline mixstyle enin"
MODES = "plain single_0 single_1 selective_0_1 hoper hoper_unfiltered t3a auto"
CHAIN = ("train", "extract_stats", "tta", "analyze")  # each needs the one before
UNFINISHED = 3
HAS_GPU = "import torch; exit(not torch.cuda.is_available())"

# By step: the script, its flags, and its flags in a rehearsal.
SPEED = {
    "epoch": ("epoch.py --preset inper18", "--images 640", "--images 14 --epochs 2"),
    "sweep": (
        "sweep.py",
        "--images 3929 --plain-share 8",
        "--images 14 --backbone resnet18 --image-size 64 --weights none",
    ),
    "throughput": ("throughput.py", "--images 1500", "--images 63"),
    "epoch_thesis": ("epoch.py --preset thesis", "--images 160", "--images 14 --epochs 2"),
}


def inper18_steps(args: argparse.Namespace) -> dict[str, list[str]]:
    """The weights are torchvision's IMAGENET1K_V1, from the hub that the other presets use."""
    dataset, recipe = "PACS", ["--weights", "timm/resnet18.tv_in1k"]
    if args.rehearse:
        dataset, recipe = str(args.out / "data/sample"), ["--weights", "none", "--epochs", "2", "--image-size", "64"]
        for domain in [*SOURCES, "sketch"]:
            if not Path(dataset, domain).exists():
                sample(domain, 70, Path(dataset))
    place = ["--dataset", dataset, "--out", str(args.out), "--preset", "inper18"]
    runs = [*place, "--method", *METHODS.split(), "--seed", *args.seed]
    runs += ["--gpus", *["0"] * args.workers] if args.workers > 1 else []
    return {
        "train": ["train.py", *runs, *recipe],
        "extract_stats": ["extract_stats.py", *runs],
        "tta": ["tta.py", *runs, "--mode", *MODES.split()],
        "analyze": ["analyze.py", *place],
    }


def steps(args: argparse.Namespace) -> dict[str, list[str]]:
    found = {"tests": ["-m", "pytest", "-q", "-n", "auto", "tests/test_gpu.py"]} if "tests" in args.part else {}
    if "speed" in args.part:
        for name, (script, full, small) in SPEED.items():
            found[name] = shlex.split(f"benchmarks/{script} {small if args.rehearse else full}")
    return found | (inper18_steps(args) if "inper18" in args.part else {})


def attempt(command: list[str], log: Path, seconds: float) -> int | None:
    """The exit status; None if time ran out. Training then goes on from its last epoch."""
    with log.open("a") as output:
        child = subprocess.Popen(
            [sys.executable, "-u", *command], cwd=REPO, stdout=output, stderr=output, start_new_session=True
        )
        try:
            return child.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with its workers
            child.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=lambda text: Path(text).absolute(), required=True, help="for runs and logs")
    parser.add_argument("--minutes", type=float, default=9.5, help="of this piece (default: 9.5)")
    parser.add_argument("--part", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seed", nargs="+", default=["1"])
    parser.add_argument("--workers", type=int, default=1, help="inper18 jobs that share the GPU (default: 1)")
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    deadline, failed = time.monotonic() + 60 * args.minutes, False
    if not args.rehearse and subprocess.run([sys.executable, "-c", HAS_GPU]).returncode:
        sys.exit("error: torch finds no CUDA GPU. Pass --rehearse to try the steps without one.")
    (logs := args.out / "logs").mkdir(parents=True, exist_ok=True)
    first = True
    for name, command in steps(args).items():
        done, log = logs / f"{name}.done", logs / f"{name}.log"
        if done.exists() and done.read_text() == shlex.join(command):
            continue
        if (status := attempt(command, log, deadline - time.monotonic())) is None:
            if first and name not in CHAIN:  # it would start from nothing in every piece
                sys.exit(f"error: {name} needs more than a whole piece. Raise --minutes, or leave its --part out.")
            print(f"{name}: not finished. Run the same command to go on.")
            sys.exit(1 if failed else UNFINISHED)
        print(f"{name}: {'failed' if status else 'done'}, see {log}", flush=True)
        first, failed = False, failed or bool(status)
        if status and name in CHAIN:
            break
        if not status and name != "analyze":  # its command is the same whichever seeds have run
            done.write_text(shlex.join(command))
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
