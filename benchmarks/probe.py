"""The preset probe against script.py, as whole processes from an empty cache: time, memory and accuracy.

python benchmarks/probe.py $DATA_ROOT/PACS --out runs/benchmark
"""

import argparse
import json
import os
import sys
from pathlib import Path
from statistics import mean

from common import print_hardware, process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="a new folder, which keeps the runs and their cache")
    args = parser.parse_args()
    if args.out.exists():
        sys.exit(f"error: {args.out} exists, and its cache would flatter the time. Pass a new folder.")
    os.environ.pop("STYLEDG_CACHE", None)
    print_hardware()
    flags = ("--dataset", args.folder, "--out", args.out, "--preset", "probe", "--seed", 42, 7, 0)
    ours = [process("train.py", *flags), process("tta.py", *flags, "--mode", "plain")]
    seconds, cpu = sum(cost.seconds for cost in ours), sum(cost.cpu_seconds for cost in ours)
    accuracy = mean(json.loads(path.read_text())["accuracy"] for path in args.out.glob("*/probe/*/*/*/tta/plain.json"))
    peak = max(cost.megabytes for cost in ours)
    print(f"probe, three seeds: {seconds:.0f} s, {cpu:.0f} s of CPU, {peak:.0f} MB; {accuracy:.2%}", flush=True)
    script = process("benchmarks/script.py", args.folder, quiet=False)
    print(f"script: {script.seconds:.0f} s, {script.cpu_seconds:.0f} s of CPU, {script.megabytes:.0f} MB")


if __name__ == "__main__":
    main()
