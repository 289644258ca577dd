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
    "export": "write a run as an ONNX or torch.export file",
    "segment": "the segmentation experiment",
    "retrieve": "the retrieval experiment, or a search of a folder",
}


def main() -> None:
    name = sys.argv.pop(1) if sys.argv[1:] else "--help"
    if name in ("-h", "--help"):
        print("usage: styledg <stage> [flags]; styledg <stage> --help lists them\n")
        print("\n".join(f"  {stage:<15}{purpose}" for stage, purpose in STAGES.items()))
    elif name.replace("_", "-") in STAGES:
        runpy.run_module(f"styledg.{name.replace('-', '_')}", run_name="__main__", alter_sys=True)
    else:
        sys.exit(f"error: there is no stage '{name}'. Choose from: {', '.join(STAGES)}.")
