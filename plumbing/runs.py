"""Run folders: where they are, whether their jobs are done, and what made them."""

import json
import platform
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, cast
from urllib.parse import unquote

from plumbing import files
from plumbing.errors import UserError, some
from plumbing.records import Provenance, Settings, Summary, TrainRecord

HERE = Path(__file__).resolve().parent.parent  # holds the scripts

PROFILE = "profile.pth"
FROM = "@from="  # in the name of a fold with chosen sources

# What every release has written, and later stages rely on.
TRAIN_FIELDS = {
    **dict.fromkeys(("settings", "counts"), dict),
    **dict.fromkeys(("checkpoint", "hardware", "precision"), str),
    **dict.fromkeys(("classes", "sources", "tuned", "changed"), list),
    **dict.fromkeys(("tuning", "git_revision"), str | None),
    "val_accuracy": float,
}
TRAIN_SETTINGS = {
    **dict.fromkeys(("backbone", "weights", "split", "training images", "validation images"), str),
    **dict.fromkeys(("image_size", "epochs"), int),
}
SUMMARY_FIELDS = {
    **dict.fromkeys(("settings", "skipped", "uncertainty"), dict),
    **dict.fromkeys(("accuracy", "plain_accuracy", "balanced_accuracy"), float | int),
    **dict.fromkeys(("unseen_classes", "copies_of_source_files"), list),
    "mode": str,
    "n": int,
}


@dataclass(frozen=True)
class Experiment:
    """One data set under one preset: `<out>/<dataset name>/<preset>/`."""

    out: Path
    name: str
    preset: str
    flags: tuple[str, ...]  # that select it, for the commands in messages

    @property
    def folder(self) -> Path:
        return self.out / self.name / self.preset

    def trained(self) -> list["Run"]:
        found = (marker.parts[-4:-1] for marker in self.folder.glob("*/*/seed*/train.json"))
        runs = []
        for method, fold, seed in found:
            target, _, listed = fold.partition(FROM)
            if seed[4:].isdigit():
                runs.append(
                    Run(self, method, target, int(seed[4:]), tuple(map(unquote, filter(None, listed.split(",")))))
                )
        return sorted(runs, key=lambda run: (run.method, run.test_domain, run.sources, run.seed))


@dataclass(frozen=True)
class Run:
    experiment: Experiment
    method: str
    test_domain: str
    seed: int
    sources: tuple[str, ...] = ()  # none: every other domain

    @property
    def fold(self) -> str:
        return fold_name(self.test_domain, self.sources)

    @property
    def name(self) -> str:
        return f"{self.method}/{self.fold}/seed{self.seed}"

    @property
    def folder(self) -> Path:
        return self.experiment.folder / self.name

    def command(self, stage: str, *more: str) -> str:
        selection = ("--method", self.method, "--test-domain", self.test_domain, "--seed", str(self.seed))
        sources = ("--source-domain", *self.sources) if self.sources else ()
        return command(stage, *self.experiment.flags, *selection, *sources, *more)

    def record(self) -> TrainRecord:
        return read_record(self.folder, f"Copy it again, or run: {self.command('train', '--overwrite')}")

    def checkpoint_digest(self) -> str:
        if not (self.folder / "model.pth").exists() or not (self.folder / "train.json").exists():
            raise UserError(f"there is no checkpoint in {self.folder}. Run: {self.command('train')}")
        files.need_whole(self.folder / "model.pth", f"Copy it again, or run: {self.command('train', '--overwrite')}")
        return _checkpoint_digest(self.folder / "model.pth", files.stamp(self.folder / "model.pth"))

    def bank_digest(self) -> str:
        extract = self.command("extract_stats")
        if not (self.folder / "bank.pth").exists() or not (self.folder / "bank.json").exists():
            raise UserError(f"there is no style bank in {self.folder}. Run: {extract}")
        files.need_whole(self.folder / "bank.pth", f"Run: {extract} --overwrite")
        if (
            saved_settings(self.folder / "bank.json", f"Run: {extract} --overwrite").get("checkpoint")
            != self.checkpoint_digest()
        ):
            raise UserError(f"the bank in {self.folder} comes from another checkpoint. Run: {extract} --overwrite")
        return files.file_digest(self.folder / "bank.pth")


def fold_name(test_domain: str, sources: Sequence[str]) -> str:
    listed = ",".join(name.replace("%", "%25").replace(",", "%2C") for name in sources)
    return f"{test_domain}{FROM}{listed}" if sources else test_domain


def read_record(folder: Path, fix: str) -> TrainRecord:
    record = files.read_json(path := folder / "train.json", fix)
    files.need_fields(path, record, TRAIN_FIELDS, fix)
    files.need_fields(path, record["settings"], TRAIN_SETTINGS, fix)
    return cast(TrainRecord, record)


def saved_settings(marker: Path, fix: str) -> Settings:
    files.need_fields(marker, saved := files.read_json(marker, fix), {"settings": dict}, fix)
    return saved["settings"]


def read_summary(path: Path) -> Summary:
    fix = "If tta.py wrote it, run that again with --overwrite; if not, move it out of the folder."
    files.need_fields(path, summary := files.read_json(path, fix), SUMMARY_FIELDS, fix)
    if summary["mode"] != path.stem or not 0 <= summary["accuracy"] <= 1:
        raise UserError(f"{path} is not the summary of a mode called {path.stem}. {fix}")
    return cast(Summary, summary)


@cache
def _checkpoint_digest(path: Path, stamp: tuple[int, ...]) -> str:
    """A stage asks several times; the file is read again only once its stamp has changed."""
    return files.file_digest(path)


def command(stage: str, *flags: str) -> str:
    """A stage's command, as this user would type it."""
    script = HERE / f"{stage}.py"
    if not (HERE / "pyproject.toml").exists():
        return shlex.join(["styledg", stage.replace("_", "-"), *flags])
    return shlex.join(["python", script.name if Path.cwd() == HERE else str(script), *flags])


def differences(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    saved, wanted = json.loads(json.dumps([saved, wanted]))
    names = [name for name in wanted | saved if saved.get(name) != wanted.get(name)]
    return [f"{name}: {saved.get(name)} -> {wanted.get(name)}" for name in names]


def refuse_changes(path: Path, saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    if changed := differences(saved, wanted):
        raise UserError(
            f"{path} was made with other settings or inputs ({some(changed, 8)}).\n"
            "Pass --overwrite to replace it, or another --out to keep both."
        )


def needs_work(marker: Path, settings: Mapping[str, Any], overwrite: bool, *outputs: Path) -> bool:
    """False for a finished job with these settings; an error for one with others."""
    if overwrite or not marker.exists():
        return True
    refuse_changes(marker, saved_settings(marker, "Pass --overwrite to make it again."), settings)
    for output in outputs:
        if output.suffix in (".pth", ".npz") and output.exists():
            files.need_whole(output, "Pass --overwrite to make it again.")
    return not all(output.exists() for output in outputs)


def provenance(hardware: str, packages: Sequence[str] = ("torch", "torchvision", "numpy", "pillow")) -> Provenance:
    return {
        "hardware": hardware,
        "git_revision": _git_revision(),
        "versions": {"python": platform.python_version(), **{name: metadata.version(name) for name in packages}},
        "stage": Path(sys.argv[0]).name,
        "arithmetic": {},
    }


def _git_revision() -> str | None:
    if not (HERE / ".git").exists():  # an installed copy may lie inside someone else's repository
        return None
    try:
        describe = ["git", "-C", str(HERE), "describe", "--always", "--dirty", "--abbrev=12"]
        return subprocess.run(describe, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def derived_seed(*parts: Any) -> int:
    """An independent seed for one use, such as (seed, "epoch", 3)."""
    return int(files.digest(parts)[:8], 16)


def need_model(run: Path) -> None:
    if not (run / "model.pth").is_file():
        below = next(run.rglob("train.json"), None)
        fix = f"Try --run {below.parent}" if below else "Point --run at a folder that train.py wrote."
        raise UserError(f"there is no model.pth in {run}. {fix}")


def extract_command(run: Path) -> str:
    """As whole as the run's place allows: a copied folder has to get its bank where it was trained."""
    run = run.absolute()
    if len(run.parents) < 6 or not run.name.startswith("seed") or not (run / "train.json").exists():
        return command("extract_stats")
    out, (name, preset, method, domain, seed) = run.parents[4], run.parts[-5:]
    record = files.read_json(run / "train.json", "Copy it again, or delete it: model.pth is enough to predict.")
    if not isinstance(record.get("data_folder"), str):
        return command("extract_stats")
    data = Path(record["data_folder"])
    domain, _, sources = domain.partition(FROM)
    chosen = ["--preset", preset, "--method", method, "--test-domain", domain, "--seed", seed.removeprefix("seed")]
    chosen += ["--source-domain", *map(unquote, sources.split(","))] if sources else []
    folder = data if data.is_file() else next((folder for folder in [data, *data.parents] if folder.name == name), name)
    return command("extract_stats", "--dataset", str(folder), "--out", str(out), *chosen)
