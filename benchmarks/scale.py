"""Time and peak memory at 1,000 and 10,000 images, and the time of --help.

The demo's small network keeps the arithmetic from hiding what grows with the number of images.
"""

import tempfile
from pathlib import Path

from common import SOURCES, print_hardware, process, sample

from styledg.cli import STAGES

COUNTS = (1000, 10_000)


def main() -> None:
    print_hardware()
    scripts = [f"{stage.replace('-', '_')}.py" for stage in STAGES if stage != "run-all"]
    print(f"slowest --help: {max(process(script, '--help').seconds for script in scripts):.2f} s")
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as scratch:
            data, out = Path(scratch, "data"), Path(scratch, "runs")
            for domain in SOURCES:
                sample(domain, count // len(SOURCES), data)
            target, run = sample("sketch", count, data), out / "data/demo/baseline/sketch/seed42"
            fold = ("--dataset", data, "--out", out, "--preset", "demo", "--test-domain", "sketch")
            commands = {
                "train.py": (*fold, "--epochs", 1),
                "extract_stats.py": fold,
                "tta.py": (*fold, "--mode", "single_1", "hoper"),
                "predict.py": ("--run", run, "--images", target, "--csv", Path(scratch, "out.csv")),
            }
            for script, flags in commands.items():
                cost = process(script, *flags)
                print(f"{count} images, {script}: {cost.seconds:.1f} s, {cost.megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
