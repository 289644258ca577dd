"""How often the fast path gives plain.py's class, with a fully trained run on a whole PACS domain.

python benchmarks/agreement.py runs/PACS/cpu/baseline/cartoon/seed42
"""

import csv
import sys
import tempfile
from pathlib import Path

import plain
from common import PACS, print_hardware, process

from styledg import files

MODE = "single_1"


def main() -> None:
    run = Path(sys.argv[1])
    record = files.read_json(run / "train.json")
    target = PACS / record["test_domain"]
    print_hardware()
    saved = plain.evaluate(run, target, [MODE])
    expected = {path: record["classes"][k] for path, k in zip(saved["paths"], saved[MODE].argmax(1))}
    for precision in ("fp32", "bf16"):
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch, "ours.csv")
            flags = ("--run", run, "--images", target, "--csv", output, "--mode", MODE, "--precision", precision)
            process("predict.py", *flags)
            rows = list(csv.DictReader(output.read_text().splitlines()))
        same = sum(row["prediction"] == expected[f"{target.name}/{row['path']}"] for row in rows)
        print(f"{precision}: same class for {same} of {len(rows)} images ({same / len(rows):.2%})", flush=True)


if __name__ == "__main__":
    main()
