"""Run folders: where they are, whether their jobs are done, and what made them."""

import json
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote

from pydantic import Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from styledg import hooks
from styledg.runtime import files, migrate, tracing
from styledg.runtime.errors import UserError, some
from styledg.runtime.settings import Settings

HERE = Path(hooks.__file__).resolve().parent  # the folder that holds the scripts

RESUME = "resume.pth"
PROFILE = "profile.pth"
# The file in tune/ that each of these values of --config stands for.
TUNED = {"tuned-per-fold": "best_per_fold.json", "tuned-pooled": "best.json"}
FROM = "@from="  # in a fold's name, it stands between the target and the chosen sources
OVERWRITE_FIX = "Pass --overwrite to make it again."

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
    unlabelled: bool  # the sources of an adopted model may have no labels
    train_files: list[str]
    val_files: list[str]
    leaks: list[str]  # warnings about the split
    data_checks: Record | None  # None if nothing looked for related images and shortcuts
    tuning: str | None  # pooled or per_fold
    tuned: list[str]  # the settings that tuning chose
    changed: list[str]  # the settings that differ from the preset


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
    flags: tuple[str, ...]  # the flags that select it, for the commands in messages

    @property
    def folder(self) -> Path:
        return self.out / self.name / self.preset

    def trained(self) -> list["Run"]:
        """The runs whose training has finished."""
        runs = []
        for marker in self.folder.glob("*/*/seed*/train.json"):
            method, fold, seed_folder = marker.parent.parts[-3:]
            seed = seed_folder.removeprefix("seed")
            if seed.isdigit():
                target, sources = split_fold(fold)
                runs.append(Run(self, method, target, int(seed), sources))
        return sorted(runs, key=lambda run: (run.method, run.test_domain, run.sources, run.seed))


@dataclass(frozen=True)
class Run:
    """One method, fold and seed of an experiment."""

    experiment: Experiment
    method: str
    test_domain: str
    seed: int
    sources: tuple[str, ...] = ()  # empty means every other domain

    @property
    def fold(self) -> str:
        return fold_name(self.test_domain, self.sources)

    @property
    def name(self) -> str:
        return f"{self.method}/{self.fold}/seed{self.seed}"

    @property
    def folder(self) -> Path:
        return self.experiment.folder / self.name

    def result(self, mode: str, suffix: str) -> Path:
        return self.folder / "tta" / f"{mode}{suffix}"

    def command(self, stage: str, *extra_flags: str) -> str:
        """The command that runs a stage on this run alone."""
        selection = ["--method", self.method, "--test-domain", self.test_domain, "--seed", str(self.seed)]
        if self.sources:
            selection += ["--source-domain", *self.sources]
        return command(stage, *self.experiment.flags, *selection, *extra_flags)

    def _retrain_fix(self) -> str:
        return f"Copy it again, or run: {self.command('train', '--overwrite')}"

    def record(self) -> TrainRecord:
        path = self.folder / "train.json"
        fix = self._retrain_fix()
        content = migrate.train_record(files.read_json(path, fix))
        return _validated(path, content, TrainRecord, fix)

    def checkpoint_digest(self) -> str:
        """The digest of model.pth. A missing, damaged or stale checkpoint is refused."""
        checkpoint = self.folder / "model.pth"
        if not checkpoint.exists() or not (self.folder / "train.json").exists():
            raise UserError(f"there is no checkpoint in {self.folder}. Run: {self.command('train')}")
        files.need_whole(checkpoint, self._retrain_fix())
        refuse_edits(checkpoint, self.record(), f"Undo the edit, or run: {self.command('train', '--overwrite')}")
        return files.file_digest(checkpoint)

    def extracted_digest(self, name: str) -> str:
        """The digest of bank.pth or of profile.pth, which one job makes. A missing, damaged or stale one is refused."""
        path = self.folder / name
        marker = self.folder / "bank.json"
        extract = self.command("extract_stats")
        if not path.exists() or not marker.exists():
            raise UserError(f"there is no style bank in {self.folder}. Run: {extract}")
        fix = f"Run: {extract} --overwrite"
        files.need_whole(path, fix)
        record = read_marker(marker, fix)
        if record["settings"].get("checkpoint") != self.checkpoint_digest():
            raise UserError(f"the bank in {self.folder} comes from another checkpoint. {fix}")
        refuse_edits(path, record, fix)
        return files.file_digest(path)


def fold_name(test_domain: str, sources: Sequence[str]) -> str:
    """A fold's folder, such as `sketch` or `sketch@from=cartoon,photo`. Commas in a source's name are escaped."""
    if not sources:
        return test_domain
    escaped = [name.replace("%", "%25").replace(",", "%2C") for name in sources]
    return f"{test_domain}{FROM}{','.join(escaped)}"


def split_fold(name: str) -> tuple[str, tuple[str, ...]]:
    """The target and the chosen sources that `fold_name` joined."""
    target, _, listed = name.partition(FROM)
    sources = tuple(unquote(source) for source in listed.split(",") if source)
    return target, sources


_adapter = cache(TypeAdapter)


def _validated(path: Path, content: Record, kind: Any, fix: str) -> Any:
    """Return a file's content, once it is known to fit the TypedDict `kind`."""
    try:
        _adapter(kind).validate_python(content, strict=True)
    except ValidationError as error:
        bad_keys = [str(problem["loc"][0]) for problem in error.errors()]
        raise UserError(f"{path} is damaged, or another kind of file: it lacks {some(bad_keys, 3)}. {fix}") from None
    return content


def read_marker(marker: Path, fix: str = OVERWRITE_FIX) -> Record:
    """The JSON file that marks a job done."""
    content = _validated(marker, files.read_json(marker, fix), Marker, fix)
    return content | {"settings": migrate.settings(content["settings"])}


def read_summary(path: Path) -> Record:
    fix = "If tta.py wrote it, run that again with --overwrite; if not, move it out of the folder."
    content = migrate.summary(files.read_json(path, fix))
    summary = _validated(path, content, Summary, fix)
    summary["settings"] = migrate.settings(summary["settings"])
    if summary["mode"] != path.stem:
        raise UserError(f"{path} is not the summary of a mode called {path.stem}. {fix}")
    return summary


def command(stage: str, *flags: str) -> str:
    """A stage's command, as this user would type it."""
    is_clone = (HERE / "pyproject.toml").exists()
    if not is_clone:
        return shlex.join(["styledg", stage.replace("_", "-"), *flags])
    script = HERE / f"{stage}.py"
    typed = script.name if Path.cwd() == HERE else str(script)
    return shlex.join(["python", typed, *flags])


def _as_json(value: Any) -> Any:
    """A value as it comes back from a JSON file, where a tuple turns into a list."""
    return json.loads(json.dumps(value))


def differences(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, str]:
    """For each setting that differs, a line such as "lr: 0.01 -> 0.001"."""
    old = _as_json(saved)
    new = _as_json(wanted)
    return {name: f"{name}: {old.get(name)} -> {new.get(name)}" for name in new | old if old.get(name) != new.get(name)}


def current_code(record: Mapping[str, Any]) -> tracing.Code:
    """The code that made a record. That of another release counts as unknown, so no edit makes its jobs stale."""
    return {} if migrate.other_release(dict(record)) else record.get("code", {})


def edits(record: Mapping[str, Any]) -> list[str]:
    return tracing.edits(current_code(record))


def refuse_edits(path: Path, record: Mapping[str, Any], fix: str) -> None:
    if edited := edits(record):
        raise UserError(f"{path} was made before an edit of {some(edited, 8)}.\n{fix}")


def changes(record: Record, wanted: Settings, asked: Collection[str] = ()) -> list[str]:
    """The settings and inputs in which a job's record differs from the wanted job. The user `asked` for some."""
    saved = migrate.settings(record["settings"])
    compared = migrate.comparable(saved, wanted, asked) if migrate.other_release(record) else saved | wanted
    return [line for name, line in differences(saved, wanted).items() if name in compared]


def refuse_changes(path: Path, record: Record, wanted: Settings, asked: Collection[str] = ()) -> None:
    """Refuse to take what a job left for the wanted result, if its settings, its inputs or its code were others."""
    fix = "Pass --overwrite to replace it, or another --out to keep both."
    if changed := changes(record, wanted, asked):
        raise UserError(f"{path} was made with other settings or inputs ({some(changed, 8)}).\n{fix}")
    refuse_edits(path, record, fix)


def provenance() -> Record:
    """How a job's record starts. Call it inside the job's recording."""
    return {**files.header(), "code": tracing.record()}


def needs_work(marker: Path, settings: Settings, overwrite: bool, *outputs: Path, asked: Collection[str] = ()) -> bool:
    """Whether a job still has to run. One that is stale, or has a damaged output, is refused."""
    if overwrite or not marker.exists():
        return True
    refuse_changes(marker, read_marker(marker), settings, asked)
    for output in outputs:
        if output.suffix in (".pth", ".npz") and output.exists():
            files.need_whole(output, OVERWRITE_FIX)
    return not all(output.exists() for output in outputs)


def untrained(folder: Path, settings: Settings, overwrite: bool, asked: Collection[str] = ()) -> bool:
    return needs_work(folder / "train.json", settings, overwrite, folder / "model.pth", asked=asked)


def need_model(run: Path) -> None:
    """Refuse a --run without a model. If a run lies below it, the message suggests that one."""
    if (run / "model.pth").is_file():
        return
    below = next(run.rglob("train.json"), None)
    fix = f"Try --run {below.parent}" if below else "Point --run at a folder that train.py wrote."
    raise UserError(f"there is no model.pth in {run}. {fix}")


def extract_command(run: Path) -> str:
    """The command that extracts a run folder's bank.

    Its flags are read from the path `<out>/<data set>/<preset>/<method>/<fold>/seed<N>`. A folder that was copied
    elsewhere gets the bare command, and has to get its bank where it was trained.
    """
    run = run.absolute()
    record = {}
    if (run / "train.json").exists():
        record = files.read_json(run / "train.json", "Copy it again, or delete it: model.pth is enough to predict.")
    in_place = len(run.parents) >= 6 and re.fullmatch(r"seed\d+", run.name)
    if not in_place or not record.get("data_folder"):
        return command("extract_stats")

    out = run.parents[4]
    name, preset, method, fold, seed_folder = run.parts[-5:]
    dataset = _dataset_flag(Path(record["data_folder"]), name)
    experiment = Experiment(out, name, preset, ("--dataset", dataset, "--out", str(out), "--preset", preset))
    target, sources = split_fold(fold)
    seed = int(seed_folder.removeprefix("seed"))
    return Run(experiment, method, target, seed, sources).command("extract_stats")


def _dataset_flag(data: Path, name: str) -> str:
    """The value of --dataset that leads to these data and gives the experiment this name."""
    if data.is_file():
        return str(data)
    for folder in [data, *data.parents]:
        if folder.name == name:
            return str(folder)
    return name


def read_bound(path: Path, keys: Sequence[str], extract: str) -> Record:
    """Read a file that must have been made from the model.pth beside it. `extract` is the command that makes it."""
    fix = f"Run: {extract} --overwrite"
    content = files.read_pth(path, [*keys, "settings"], fix)
    if content["settings"]["checkpoint"] != files.file_digest(path.with_name("model.pth")):
        raise UserError(f"{path} comes from another checkpoint than the model.pth beside it. {fix}")
    return content
