"""The installed command: `styledg <stage> ...` runs that stage's script."""

import runpy
import sys

STAGES = {
    "run-all": "the whole experiment on a data set",
    "download": "fetch or unpack a data set",
    "tune": "search hyperparameters",
    "train": "train source models",
    "extract-stats": "extract style banks",
    "tta": "evaluate on held-out domains",
    "analyze": "tables, statistics, figures and the report",
    "predict": "classify unlabelled images",
    "label": "label a new site in the browser",
    "export": "write a run as an ONNX or torch.export file",
    "segment": "the segmentation experiment",
    "retrieve": "the retrieval experiment, or a search of a folder",
}


def print_usage() -> None:
    print("usage: styledg <stage> [flags]; styledg <stage> --help lists them\n")
    for stage, purpose in STAGES.items():
        print(f"  {stage:<15}{purpose}")


def main() -> None:
    # The stage's name is taken out of sys.argv, so that its script sees only its own flags.
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in ("-h", "--help"):
        print_usage()
    elif name.replace("_", "-") in STAGES:
        module = name.replace("-", "_")
        runpy.run_module(f"styledg.{module}", run_name="__main__", alter_sys=True)
    else:
        sys.exit(f"error: there is no stage '{name}'. Choose from: {', '.join(STAGES)}.")
