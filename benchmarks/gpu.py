"""All that needs a GPU, in pieces of limited length. What each step finds is printed, and added to OUT/summary.txt.

    python benchmarks/gpu.py --out runs/gpu --part offline  # needs no data, no weights and no network
    python benchmarks/gpu.py --out runs/gpu                 # again and again, until it exits with 0
    python benchmarks/gpu.py --out runs/trial --rehearse    # the same steps in miniature, also on a CPU

The part `offline` compares every method and mode with the CPU, and times an epoch and the sweep beside plain PyTorch.
The others are the tests, the speed of predict.py and full inper18 folds on PACS.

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
from typing import NamedTuple

from common import REPO, SOURCES, generate_pacs, sample

PARTS = ("offline", "tests", "speed", "inper18")
METHODS = ("baseline", "mixstyle", "enin")
MODES = ("plain", "single_0", "single_1", "selective_0_1", "hoper", "hoper_unfiltered", "t3a", "auto")
CHAIN = ("train", "extract_stats", "tta", "analyze")  # Each of these steps needs the one before.
GENERATED = 640  # images of each domain
SHOWN_LINES = 12  # of a step's log
HAS_GPU = "import torch; exit(not torch.cuda.is_available())"

# These are the exit statuses.
DONE = 0
FAILED = 1
UNFINISHED = 3

Steps = dict[str, list[str]]  # the arguments for Python, by the step's name


class Benchmark(NamedTuple):
    script: str
    flags: str
    rehearsal_flags: str


BENCHMARKS = {  # by part and step
    "offline": {
        "agreement": Benchmark("agreement.py", "", ""),
        "epoch": Benchmark("epoch.py --preset inper18", "--images 640", "--images 14 --epochs 2"),
        "sweep": Benchmark(
            "sweep.py --weights none",
            "--images 2000 --plain-share 8",
            "--images 14 --backbone resnet18 --image-size 64",
        ),
    },
    "speed": {
        "throughput": Benchmark("throughput.py", "--images 1500", "--images 63"),
        "epoch_thesis": Benchmark("epoch.py --preset thesis", "--images 160", "--images 14 --epochs 2"),
    },
}


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=lambda text: Path(text).absolute(), required=True, help="for runs and logs")
    parser.add_argument("--minutes", type=float, default=9.5, help="of this piece (default: 9.5)")
    parser.add_argument("--part", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seed", nargs="+", default=["1"])
    parser.add_argument("--workers", type=int, default=1, help="inper18 jobs that share the GPU (default: 1)")
    parser.add_argument("--rehearse", action="store_true")
    return parser.parse_args()


def inper18_steps(args: argparse.Namespace) -> Steps:
    if args.rehearse:
        dataset = args.out / "data/sample"
        for domain in [*SOURCES, "sketch"]:
            if not (dataset / domain).exists():
                sample(domain, 70, dataset)
        recipe = ["--weights", "none", "--epochs", "2", "--image-size", "64"]
    else:
        dataset = "PACS"
        # These are torchvision's IMAGENET1K_V1, from the hub that the other presets use.
        recipe = ["--weights", "timm/resnet18.tv_in1k"]
    experiment = ["--dataset", str(dataset), "--out", str(args.out), "--preset", "inper18"]
    runs = [*experiment, "--method", *METHODS, "--seed", *args.seed]
    if args.workers > 1:
        runs.append("--gpus")
        runs.extend("0" for _ in range(args.workers))  # Every worker gets the same GPU.
    return {
        "train": ["train.py", *runs, *recipe],
        "extract_stats": ["extract_stats.py", *runs],
        "tta": ["tta.py", *runs, "--mode", *MODES],
        "analyze": ["analyze.py", *experiment],
    }


def benchmark_steps(part: str, rehearse: bool) -> Steps:
    return {
        name: shlex.split(f"benchmarks/{one.script} {one.rehearsal_flags if rehearse else one.flags}")
        for name, one in BENCHMARKS[part].items()
    }


def all_steps(args: argparse.Namespace) -> Steps:
    steps = {}
    if "offline" in args.part:
        steps |= benchmark_steps("offline", args.rehearse)
    if "tests" in args.part:
        steps["tests"] = ["-m", "pytest", "-q", "-n", "auto", "tests/runtime/test_gpu.py"]
    if "speed" in args.part:
        steps |= benchmark_steps("speed", args.rehearse)
    if "inper18" in args.part:
        steps |= inper18_steps(args)
    return steps


def environment_for(name: str, out: Path) -> dict[str, str]:
    if name not in BENCHMARKS["offline"]:
        return dict(os.environ)
    if len(list(out.glob("generated/PACS/*/*/*"))) < 4 * GENERATED:
        generate_pacs(out / "generated", GENERATED)
    return os.environ | {"DATA_ROOT": str(out / "generated"), "HF_HUB_OFFLINE": "1"}


def attempt(command: list[str], log: Path, seconds: float) -> int | None:
    """Return the exit status, or None if time ran out. Training then goes on from its last epoch."""
    environment = environment_for(log.stem, log.parents[1])
    with log.open("w") as output:
        child = subprocess.Popen(
            [sys.executable, "-u", *command],
            cwd=REPO,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            return child.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # This ends its workers too.
            child.wait()


def run_steps(steps: Steps, logs: Path, deadline: float) -> int:
    """Run the steps that are not done yet, until the deadline. Return the exit status of this piece."""
    is_first = True
    any_failed = False
    for name, command in steps.items():
        marker = logs / f"{name}.done"
        if marker.exists() and marker.read_text() == shlex.join(command):
            continue
        log = logs / f"{name}.log"
        status = attempt(command, log, deadline - time.monotonic())
        if status is None:
            if is_first and name not in CHAIN:  # Such a step would start from nothing in every piece.
                sys.exit(f"error: {name} needs more than a whole piece. Raise --minutes, or leave its --part out.")
            print(f"{name}: not finished. Run the same command to go on.")
            return FAILED if any_failed else UNFINISHED

        # The warnings about generated images would crowd out the figures.
        lines = [line for line in log.read_text().splitlines() if not line.startswith("warning: ")]
        found = "\n  ".join([f"{name}: {'failed' if status else 'done'}", *lines[-SHOWN_LINES:]])
        print(found, flush=True)
        with logs.with_name("summary.txt").open("a") as summary:
            print(found, file=summary)
        is_first = False
        if status:
            any_failed = True
            if name in CHAIN:
                break
        elif name != "analyze":  # Its command is the same whichever seeds have run, so it always runs again.
            marker.write_text(shlex.join(command))
    return FAILED if any_failed else DONE


def main() -> None:
    args = parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    if not args.rehearse and subprocess.run([sys.executable, "-c", HAS_GPU]).returncode:
        sys.exit("error: torch finds no CUDA GPU. Pass --rehearse to try the steps without one.")
    logs = args.out / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    sys.exit(run_steps(all_steps(args), logs, deadline))


if __name__ == "__main__":
    main()
