"""Does this code still compute what the revisions did that made the older published runs?

    python benchmarks/older_runs.py runs/older results/older_runs.csv

Each study's commands run briefly on a small sample, in float32, with its revision and with this one. It needs the git
history, and PACS and CamVid in $DATA_ROOT.
"""

import argparse
import io
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from common import PACS, REPO, SOURCES, sample

PACS_IMAGES = 28  # of each domain
CAMVID_FRAMES = 8  # of each domain


class Study(NamedTuple):
    revision: str
    selection: str  # flags for every script
    training: str = ""  # further flags for training
    settings: str = ""  # what today's presets need for the recipe of that time
    modes: str = "plain"


AS_PAPERS = "balance=off checkpoint=best"
OLD_CPU_RECIPE = f"{AS_PAPERS} split=stratified"
MAIN_METHODS = "--method baseline mixstyle enin"
READINGS = "--method enin@mask_term=false enin@sites=0,1,2 enin@upper_share=1 enin_weighted"
CPU_MODES = "plain single_0 single_1 single_2 t3a hoper hoper_unfiltered tent"
STUDIES = {
    "cpu": Study("6c726ce", f"--preset cpu {MAIN_METHODS}", settings=OLD_CPU_RECIPE, modes=CPU_MODES),
    "readings": Study("f18aea7", f"--preset cpu {READINGS}", settings=OLD_CPU_RECIPE),
    "inper18_short": Study(
        "d31fa40", f"--preset inper18_short {MAIN_METHODS}", training="--epochs 2", modes="plain hoper"
    ),
    "dino": Study("85f4e67", "--preset dino", settings=AS_PAPERS),
    "CamVid": Study("2092249", "--preset cpu --method baseline mixstyle dsu enin", training="--iterations 8"),
}


def make_data(root: Path) -> None:
    """Copy the small samples of PACS and CamVid."""
    for domain in [*SOURCES, "sketch"]:
        sample(domain, PACS_IMAGES, root / "PACS")
    camvid = PACS.parent / "CamVid"
    for part in ("day/images", "day/labels", "dusk/images", "dusk/labels"):
        (root / part).mkdir(parents=True, exist_ok=True)
        for path in sorted((camvid / part).iterdir())[:CAMVID_FRAMES]:
            shutil.copyfile(path, root / part / path.name)


def check_out(revision: str, folder: Path) -> Path:
    """Unpack a revision of the repository into `folder`, and return that."""
    archive = subprocess.run(["git", "archive", revision], cwd=REPO, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
    return folder


def run_study(name: str, code: Path, settings: str, data: Path, out: Path) -> None:
    """Run a study's commands with the scripts in the folder `code`."""
    study = STUDIES[name]

    def run(script: str, *flags: str | Path) -> None:
        command = [sys.executable, code / script, *study.selection.split(), "--device", "cpu", "--out", out, *flags]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)

    training = [*study.training.split(), "--set", "precision=fp32", *settings.split()]
    if name == "CamVid":
        run("segment.py", "--source", data / "day", "--target", data / "dusk", "--classes", "camvid", *training)
        return
    fold = ("--data-root", data, "--test-domain", "sketch")
    run("train.py", *fold, *training)
    if "single" in study.modes:
        run("extract_stats.py", *fold)
    run("tta.py", *fold, "--mode", *study.modes.split())


def largest_weight_gap(old_checkpoint: Path, new_checkpoint: Path) -> float:
    old = torch.load(old_checkpoint, weights_only=True)["model"]
    new = torch.load(new_checkpoint, weights_only=True)["model"]
    return max(float((old[key] - new[key]).abs().max()) for key in old)


def compare(old_runs: Path, new_runs: Path) -> dict[str, float]:
    """Return the largest difference of any weight and of any probability, and the share of answers that are equal."""
    weight_gaps = []
    for path in old_runs.rglob("model.pth"):
        weight_gaps.append(largest_weight_gap(path, new_runs / path.relative_to(old_runs)))

    probability_gaps = []
    equal_shares = []
    for path in old_runs.rglob("*.npz"):
        old = np.load(path)
        new = np.load(new_runs / path.relative_to(old_runs))
        if "probs" in old:
            probability_gaps.append(np.abs(old["probs"] - new["probs"]).max())
            equal_shares.append(np.mean(old["probs"].argmax(1) == new["probs"].argmax(1)))
        else:  # The file holds the class maps of segment.py's examples.
            equal_shares += [np.mean(old[key] == new[key]) for key in old]
    return {
        "runs": len(weight_gaps),
        "weight_gap": max(weight_gaps),
        "probability_gap": max(probability_gaps, default=np.nan),
        "equal_answers": np.mean(equal_shares),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="keeps the sample, the revisions and the runs")
    parser.add_argument("csv", type=Path)
    args = parser.parse_args()
    data = args.out / "data"
    make_data(data)
    rows = []
    for name, study in STUDIES.items():
        old_code = check_out(study.revision, args.out / study.revision)
        old_runs = args.out / name / "then"
        new_runs = args.out / name / "now"
        run_study(name, old_code, settings="", data=data, out=old_runs)
        run_study(name, REPO, settings=study.settings, data=data, out=new_runs)
        row = {"study": name, "revision": study.revision, **compare(old_runs, new_runs)}
        print(row, flush=True)
        rows.append(row)
    pd.DataFrame(rows).to_csv(args.csv, index=False, float_format="%.3g")


if __name__ == "__main__":
    main()
