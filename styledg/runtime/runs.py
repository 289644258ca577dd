"""Run folders: where they are, whether their jobs are done, and what made them."""

import json
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote

from pydantic import Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from styledg import hooks
from styledg.runtime import files, migrate
from styledg.runtime.errors import UserError, some, warn
from styledg.runtime.settings import Settings

HERE = Path(hooks.__file__).resolve().parent  # holds the scripts

RESUME = "resume.pth"
PROFILE = "profile.pth"
TUNED = {"tuned-per-fold": "best_per_fold.json", "tuned-pooled": "best.json"}  # in tune/, by the word of --config
FROM = "@from="  # in the name of a fold with chosen sources

Record = dict[str, Any]  # a part of a JSON file; docs/formats.md describes them


class TrainRecord(TypedDict):
    """What later stages read of a run's train.json."""

    settings: Settings
    checkpoint: str  # model.pth's digest
    hardware: str
    precision: str
    git_revision: str | None
    history: list[Record]
    val_accuracy: float | None
    val_by_class: dict[str, Record]
    data_folder: str
    exclude: list[str]
    columns: list[str]
    counts: dict[str, int]  # images per domain
    sources: list[str]
    classes: list[str]
    unlabelled: bool  # the sources of an adopted model may be
    train_files: list[str]
    val_files: list[str]
    leaks: list[str]  # warnings about the split
    tuning: str | None  # pooled or per_fold
    tuned: list[str]  # the settings that tuning chose
    changed: list[str]  # those that differ from the preset


class Summary(TypedDict):
    """What every tta/<mode>.json holds. Its other figures depend on the mode."""

    mode: str
    settings: Settings
    n: int
    accuracy: Annotated[float, Field(ge=0, le=1)]
    plain_accuracy: float
    balanced_accuracy: float
    uncertainty: dict[str, Record]
    skipped: dict[str, str]
    unseen_classes: list[str]
    copies_of_source_files: list[str]


class Marker(TypedDict):
    """Any JSON file that marks a job done."""

    settings: Settings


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
            target, sources = split_fold(fold)
            runs += [Run(self, method, target, int(seed[4:]), sources)] if seed[4:].isdigit() else []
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
        path, fix = self.folder / "train.json", f"Copy it again, or run: {self.command('train', '--overwrite')}"
        return _validated(path, migrate.train_record(files.read_json(path, fix)), TrainRecord, fix)

    def checkpoint_digest(self) -> str:
        if not (self.folder / "model.pth").exists() or not (self.folder / "train.json").exists():
            raise UserError(f"there is no checkpoint in {self.folder}. Run: {self.command('train')}")
        files.need_whole(self.folder / "model.pth", f"Copy it again, or run: {self.command('train', '--overwrite')}")
        return files.file_digest(self.folder / "model.pth")

    def bank_digest(self) -> str:
        extract = self.command("extract_stats")
        if not (self.folder / "bank.pth").exists() or not (self.folder / "bank.json").exists():
            raise UserError(f"there is no style bank in {self.folder}. Run: {extract}")
        files.need_whole(self.folder / "bank.pth", again := f"Run: {extract} --overwrite")
        if saved_settings(self.folder / "bank.json", again).get("checkpoint") != self.checkpoint_digest():
            raise UserError(f"the bank in {self.folder} comes from another checkpoint. {again}")
        return files.file_digest(self.folder / "bank.pth")


def fold_name(test_domain: str, sources: Sequence[str]) -> str:
    listed = ",".join(name.replace("%", "%25").replace(",", "%2C") for name in sources)
    return f"{test_domain}{FROM}{listed}" if sources else test_domain


def split_fold(name: str) -> tuple[str, tuple[str, ...]]:
    target, _, listed = name.partition(FROM)
    return target, tuple(map(unquote, filter(None, listed.split(","))))


_adapter = cache(TypeAdapter)


def _validated(path: Path, content: Record, kind: Any, fix: str) -> Any:
    try:
        _adapter(kind).validate_python(content, strict=True)
    except ValidationError as error:
        wrong = some([str(one["loc"][0]) for one in error.errors()], 3)
        raise UserError(f"{path} is damaged, or another kind of file: it lacks {wrong}. {fix}") from None
    return content


def saved_settings(marker: Path, fix: str) -> Settings:
    return migrate.settings(_validated(marker, files.read_json(marker, fix), Marker, fix)["settings"])


def read_summary(path: Path) -> Record:
    fix = "If tta.py wrote it, run that again with --overwrite; if not, move it out of the folder."
    summary = _validated(path, migrate.summary(files.read_json(path, fix)), Summary, fix)
    summary["settings"] = migrate.settings(summary["settings"])
    if summary["mode"] != path.stem:
        raise UserError(f"{path} is not the summary of a mode called {path.stem}. {fix}")
    return summary


def command(stage: str, *flags: str) -> str:
    """A stage's command, as this user would type it."""
    script = HERE / f"{stage}.py"
    if not (HERE / "pyproject.toml").exists():
        return shlex.join(["styledg", stage.replace("_", "-"), *flags])
    return shlex.join(["python", script.name if Path.cwd() == HERE else str(script), *flags])


def differences(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    saved, wanted = json.loads(json.dumps([migrate.settings(dict(saved)), wanted]))
    names = [k for k in wanted | saved if saved.get(k) != wanted.get(k) and (k != "code" or k in saved)]
    return [f"{name}: {saved.get(name)} -> {wanted.get(name)}" for name in names]


def refuse_changes(path: Path, saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    if changed := differences(saved, wanted):
        fix = "Pass --overwrite to replace it, or another --out to keep both."
        raise UserError(f"{path} was made with other settings or inputs ({some(changed, 8)}).\n{fix}")


def needs_work(marker: Path, settings: Mapping[str, Any], overwrite: bool, *outputs: Path) -> bool:
    """False for a finished job with these settings; an error for one with others."""
    if overwrite or not marker.exists():
        return True
    refuse_changes(marker, saved_settings(marker, "Pass --overwrite to make it again."), settings)
    for output in outputs:
        if output.suffix in (".pth", ".npz") and output.exists():
            files.need_whole(output, "Pass --overwrite to make it again.")
    return not all(output.exists() for output in outputs)


def untrained(folder: Path, settings: Settings, overwrite: bool) -> bool:
    return needs_work(folder / "train.json", settings, overwrite, folder / "model.pth")


def kept_epoch(history: list[Record], rule: str) -> Record:
    score = "val_balanced_accuracy" if rule == "balanced" else "val_accuracy"
    return history[-1] if rule == "last" else max(history, key=lambda entry: (entry[score], -entry["val_loss"]))


def as_released(
    marker: Path, settings: Settings, asked: Sequence[str], stored: Callable[[], Settings] = dict
) -> Settings:
    """What to compare a finished job with. An earlier release's keeps its defaults, and its `stored` images."""
    if not marker.exists() or "code" in (saved := saved_settings(marker, "Pass --overwrite to make it again.")):
        return settings
    then = settings | migrate.moved_defaults(saved, settings, asked) | stored()
    if moved := differences(then, settings):
        warn(f"{marker.parent} stays as an earlier release made it; --overwrite takes today's defaults ({some(moved)})")
    return then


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
    run, fix = run.absolute(), "Copy it again, or delete it: model.pth is enough to predict."
    record = files.read_json(run / "train.json", fix) if (run / "train.json").exists() else {}
    if len(run.parents) < 6 or not re.fullmatch(r"seed\d+", run.name) or not record.get("data_folder"):
        return command("extract_stats")
    out, data, (name, preset, method, fold, seed) = run.parents[4], Path(record["data_folder"]), run.parts[-5:]
    folder = data if data.is_file() else next((folder for folder in [data, *data.parents] if folder.name == name), name)
    experiment = Experiment(out, name, preset, ("--dataset", str(folder), "--out", str(out), "--preset", preset))
    target, sources = split_fold(fold)
    return Run(experiment, method, target, int(seed[4:]), sources).command("extract_stats")


def read_bound(path: Path, keys: Sequence[str], extract: str) -> Record:
    """A file that was made from the model.pth beside it, by the command `extract`."""
    content = files.read_pth(path, [*keys, "settings"], again := f"Run: {extract} --overwrite")
    if content["settings"]["checkpoint"] != files.file_digest(path.with_name("model.pth")):
        raise UserError(f"{path} comes from another checkpoint than the model.pth beside it. {again}")
    return content
