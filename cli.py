"""The installed command: `styledg <stage> ...` runs that stage's script as a script.

So the flat modules find each other, and our datasets.py is seen by no other program.
"""

import os
import sys
from pathlib import Path

if not __package__:  # installed, this is styledg.cli, which sees none of the flat modules
    import plumbing  # noqa: F401 (makes the released names of moved modules resolve)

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
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print("usage: styledg <stage> [flags]; styledg <stage> --help lists them\n")
        print("\n".join(f"  {stage:<15}{purpose}" for stage, purpose in STAGES.items()))
        return
    if name.replace("_", "-") not in STAGES:
        sys.exit(f"error: there is no stage '{name}'. Choose from: {', '.join(STAGES)}.")
    script = Path(__file__).resolve().parent / name.replace("-", "_")
    command = ["bash", f"{script}.sh"] if script.name == "run_all" else [sys.executable, f"{script}.py"]
    os.execvpe(command[0], command + arguments, {**os.environ, "PYTHON": sys.executable})


if __name__ == "__main__":
    main()
