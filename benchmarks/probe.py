"""The preset probe against script.py, as whole processes from an empty cache: time, memory and accuracy.

python benchmarks/probe.py $DATA_ROOT/PACS --out runs/benchmark
"""

import argparse
import json
import os
import sys
from pathlib import Path
from statistics import mean

from common import print_hardware, run_script


def measure_probe(folder: Path, out: Path) -> None:
    flags = ("--dataset", folder, "--out", out, "--preset", "probe", "--seed", 42, 7, 0)
    training = run_script("train.py", *flags)
    scoring = run_script("tta.py", *flags, "--mode", "plain")
    seconds = training.seconds + scoring.seconds
    cpu_seconds = training.cpu_seconds + scoring.cpu_seconds
    peak = max(training.megabytes, scoring.megabytes)
    summaries = [json.loads(path.read_text()) for path in out.glob("*/probe/*/*/*/tta/plain.json")]
    accuracy = mean(summary["accuracy"] for summary in summaries)
    print(f"probe, three seeds: {seconds:.0f} s, {cpu_seconds:.0f} s of CPU, {peak:.0f} MB; {accuracy:.2%}", flush=True)


def measure_script(folder: Path) -> None:
    cost = run_script("benchmarks/script.py", folder, quiet=False)
    print(f"script: {cost.seconds:.0f} s, {cost.cpu_seconds:.0f} s of CPU, {cost.megabytes:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="a new folder, which keeps the runs and their cache")
    args = parser.parse_args()
    if args.out.exists():
        sys.exit(f"error: {args.out} exists, and its cache would flatter the time. Pass a new folder.")
    os.environ.pop("STYLEDG_CACHE", None)
    print_hardware()
    measure_probe(args.folder, args.out)
    measure_script(args.folder)


if __name__ == "__main__":
    main()
