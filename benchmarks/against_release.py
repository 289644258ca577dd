"""Training, and short commands, as whole processes against another checkout of styledg. Each starts without a cache.

git worktree add ../released a6e2373
python benchmarks/against_release.py ../released
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import PACS, REPO, print_hardware, report, run_script

COLON = PACS.with_name("Colon")
TARGET = "glas"
RUN = Path("Colon/probe/baseline", TARGET, "seed42")
ROUNDS = 5  # of the short commands, which take turns; the quickest of each counts
YARDSTICK = "import torch"


def training_seconds(repo: Path, out: Path) -> float:
    flags = ("--dataset", COLON, "--test-domain", TARGET, "--out", out)
    return sum(run_script(script, *flags, repo=repo).seconds for script in ("train.py", "extract_stats.py"))


def one_image_command(repo: Path, out: Path) -> list:
    """Fit a site file on a few images, and return the arguments that classify one more with it."""
    site = out / "site.pth"
    fitting = ("--images", COLON / TARGET / "adenoma", "--csv", out / "fit.csv", "--save-site", site)
    run_script("predict.py", "--run", out / RUN, *fitting, repo=repo)
    image = min((COLON / TARGET / "normal").iterdir())
    return [repo / "predict.py", "--run", out / RUN, "--site", site, "--images", image, "--csv", out / "one.csv"]


def quickest_seconds(commands: dict[str, list]) -> dict[str, float]:
    timings = {name: [] for name in commands}
    for _ in range(ROUNDS):
        for name, arguments in commands.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, *arguments], capture_output=True, check=True)
            timings[name].append(time.perf_counter() - start)
    return {name: min(seconds) for name, seconds in timings.items()}


def main() -> None:
    release = Path(sys.argv[1]).absolute()
    os.environ.pop("STYLEDG_CACHE", None)
    print_hardware()
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        released_seconds = training_seconds(release, Path(theirs))
        report("train.py and extract_stats.py", training_seconds(REPO, Path(ours)), "the release", released_seconds)
        commands = {
            YARDSTICK: ["-c", YARDSTICK],
            "run_all.py --help": [REPO / "run_all.py", "--help"],
            "one image with --site": one_image_command(REPO, Path(ours)),
            "one image with --site, the release": one_image_command(release, Path(theirs)),
        }
        seconds = quickest_seconds(commands)
    yardstick = seconds.pop(YARDSTICK)
    for name, value in seconds.items():
        report(name, value, YARDSTICK, yardstick)


if __name__ == "__main__":
    main()
