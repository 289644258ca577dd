"""Keeping the model that a site file needs, when its run is trained or extracted again."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from styledg.runtime import files, migrate
from styledg.runtime.errors import UserError, warn

BOUND_FILES = "model.pth", "bank.pth", "profile.pth"  # what a site's answers rest on
RECORDS = "train.json", "bank.json"
MARKER = "served.txt"
KEPT = "kept_for_site_files"


def digests(run: Path) -> dict[str, str]:
    return {name: files.file_digest(run / name) for name in BOUND_FILES if (run / name).exists()}


def find(run: Path, wanted: Mapping[str, str]) -> Path | None:
    for folder in [run, *sorted(run.glob(f"{KEPT}/[!.]*"))]:
        if wanted.items() <= digests(folder).items():
            return folder
    return None


def mark_as_served(run: Path) -> None:
    try:
        files.write_text(run / MARKER, f"A site file needs this model. --overwrite keeps a copy of it in {KEPT}/.\n")
    except OSError as error:
        warn(
            f"cannot note in {run} that a site file needs it ({error.strerror}). Keep a copy before you train it again."
        )


def may_be_served(run: Path) -> bool:
    """Any run that a release before the marker trained may have a site file, and so may one of unknown age."""
    if (run / MARKER).exists():
        return True
    try:
        return not migrate.train_record(files.read_json(run / "train.json"))["marks_site_files"]
    except FileNotFoundError:
        return False
    except UserError:
        return True


def keep_before_overwriting(run: Path) -> None:
    """Copy the run's files to where `find` looks for them."""
    if not (run / "model.pth").exists() or not may_be_served(run):
        return
    kept = run / KEPT / files.digest(digests(run))
    if not kept.exists():
        partial = kept.with_name(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        for name in (*BOUND_FILES, *RECORDS):
            if (run / name).exists():
                shutil.copyfile(run / name, partial / name)
        partial.rename(kept)
        print(f"  Site files of the earlier model still work: it is kept in {kept}. Delete that if none is in use.")
    (run / MARKER).unlink(missing_ok=True)
