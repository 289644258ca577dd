"""Short commands as whole processes, against `import torch`. They take turns, and the quickest of each counts.

python benchmarks/start_up.py RUN_DIR SITE_FILE IMAGE
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import REPO

ROUNDS = 4
YARDSTICK = "import torch"
MISTYPED = "a mistyped flag"


def time_command(arguments: list, should_fail: bool) -> float:
    """Return the seconds that Python takes with these arguments."""
    start = time.perf_counter()
    finished = subprocess.run([sys.executable, *arguments], capture_output=True)
    assert bool(finished.returncode) == should_fail, finished.stderr
    return time.perf_counter() - start


def main() -> None:
    run, site, image = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        predict_flags = ("--run", run, "--site", site, "--images", image, "--csv", Path(scratch, "out.csv"))
        commands = {
            YARDSTICK: ["-c", "import torch"],
            "run_all.py --help": [REPO / "run_all.py", "--help"],
            MISTYPED: [REPO / "train.py", "--epocs", "1"],
            "one image with --site": [REPO / "predict.py", *predict_flags],
        }
        timings = {name: [] for name in commands}
        for _ in range(ROUNDS):
            for name, arguments in commands.items():
                timings[name].append(time_command(arguments, should_fail=name == MISTYPED))
    yardstick = min(timings[YARDSTICK])
    for name in commands:
        seconds = min(timings[name])
        print(f"{name}: {seconds:.2f} s, {seconds - yardstick:+.2f} s, {seconds / yardstick:.2f}x")


if __name__ == "__main__":
    main()
