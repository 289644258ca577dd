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

IMAGES, FRAMES = 28, 8  # of each domain


class Study(NamedTuple):
    revision: str
    selection: str
    training: str
    settings: str = ""  # what today's presets need for the recipe of that time
    modes: str = "plain"


AS_PAPERS = "balance=off checkpoint=best"
THREE = "--method baseline mixstyle enin"
READINGS = "--method enin@mask_term=false enin@sites=0,1,2 enin@upper_share=1 enin_weighted"
CPU_MODES = "plain single_0 single_1 single_2 t3a hoper hoper_unfiltered tent"
STUDIES = {
    "cpu": Study("6c726ce", f"--preset cpu {THREE}", "", f"{AS_PAPERS} split=stratified", CPU_MODES),
    "readings": Study("f18aea7", f"--preset cpu {READINGS}", "", f"{AS_PAPERS} split=stratified"),
    "inper18_short": Study("d31fa40", f"--preset inper18_short {THREE}", "--epochs 2", modes="plain hoper"),
    "dino": Study("85f4e67", "--preset dino", "", AS_PAPERS),
    "CamVid": Study("2092249", "--preset cpu --method baseline mixstyle dsu enin", "--iterations 8"),
}


def make_data(root: Path) -> None:
    for domain in [*SOURCES, "sketch"]:
        sample(domain, IMAGES, root / "PACS")
    for part in ("day/images", "day/labels", "dusk/images", "dusk/labels"):
        (root / part).mkdir(parents=True, exist_ok=True)
        for path in sorted((PACS.parent / "CamVid" / part).iterdir())[:FRAMES]:
            shutil.copyfile(path, root / part / path.name)


def checked_out(revision: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", revision], cwd=REPO, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
    return folder


def run(name: str, tree: Path, settings: str, data: Path, out: Path) -> None:
    study = STUDIES[name]

    def stage(script: str, *flags: str | Path) -> None:
        command = [sys.executable, tree / script, *study.selection.split(), "--device", "cpu", "--out", out, *flags]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)

    training = [*study.training.split(), "--set", "precision=fp32", *settings.split()]
    if name == "CamVid":
        stage("segment.py", "--source", data / "day", "--target", data / "dusk", "--classes", "camvid", *training)
        return
    fold = "--data-root", data, "--test-domain", "sketch"
    stage("train.py", *fold, *training)
    if "single" in study.modes:
        stage("extract_stats.py", *fold)
    stage("tta.py", *fold, "--mode", *study.modes.split())


def compare(then: Path, now: Path) -> dict[str, float]:
    """The largest difference of any weight and any probability, and the share of answers that are equal."""
    weights, probabilities, equal = [], [], []
    for path in then.rglob("model.pth"):
        old, new = (torch.load(own, weights_only=True)["model"] for own in (path, now / path.relative_to(then)))
        weights.append(max(float((value - new[key]).abs().max()) for key, value in old.items()))
    for path in then.rglob("*.npz"):
        old, new = np.load(path), np.load(now / path.relative_to(then))
        if "probs" in old:
            probabilities.append(np.abs(old["probs"] - new["probs"]).max())
            equal.append(np.mean(old["probs"].argmax(1) == new["probs"].argmax(1)))
        else:  # the class maps of segment.py's examples
            equal += [np.mean(old[key] == new[key]) for key in old]
    gaps = {"weight_gap": max(weights), "probability_gap": max(probabilities, default=np.nan)}
    return {"runs": len(weights), **gaps, "equal_answers": np.mean(equal)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="keeps the sample, the revisions and the runs")
    parser.add_argument("csv", type=Path)
    args, rows = parser.parse_args(), []
    make_data(data := args.out / "data")
    for name, study in STUDIES.items():
        then, now = args.out / name / "then", args.out / name / "now"
        run(name, checked_out(study.revision, args.out / study.revision), "", data, then)
        run(name, REPO, study.settings, data, now)
        rows.append({"study": name, "revision": study.revision, **compare(then, now)})
        print(rows[-1], flush=True)
    pd.DataFrame(rows).to_csv(args.csv, index=False, float_format="%.3g")


if __name__ == "__main__":
    main()
