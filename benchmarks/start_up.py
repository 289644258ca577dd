"""Short commands as whole processes, against `import torch`. They take turns, and the quickest of each counts.

python benchmarks/start_up.py RUN_DIR SITE_FILE IMAGE
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import REPO

ROUNDS = 4


def seconds(command: list, fails: bool) -> float:
    start, done = time.perf_counter(), subprocess.run([sys.executable, *command], capture_output=True)
    assert bool(done.returncode) == fails, done.stderr
    return time.perf_counter() - start


if __name__ == "__main__":
    run, site, image = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        served = "--run", run, "--site", site, "--images", image, "--csv", Path(scratch, "out.csv")
        commands = {
            "import torch": ["-c", "import torch"],
            "run_all.py --help": [REPO / "run_all.py", "--help"],
            "a mistyped flag": [REPO / "train.py", "--epocs", "1"],
            "one image with --site": [REPO / "predict.py", *served],
        }
        rounds = [[seconds(own, "mistyped" in name) for name, own in commands.items()] for _ in range(ROUNDS)]
    for name, own in zip(commands, best := np.min(rounds, 0)):
        print(f"{name}: {own:.2f} s, {own - best[0]:+.2f} s, {own / best[0]:.2f}x")
