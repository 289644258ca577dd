"""Gather an experiment's saved summaries, and what a reader must know before trusting them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from styledg import hooks
from styledg.adapt import modes
from styledg.data import catalog
from styledg.runtime import files, migrate, runs
from styledg.runtime.errors import some
from styledg.runtime.runs import Record, Run, TrainRecord
from styledg.runtime.settings import Settings
from styledg.training import class_scores

DEVELOPMENT_SETS = {"amazon", "dslr", "webcam"}, {"barcelona", "bccd"}, {"cairo", "poland"}
SHARED = "(?!method|seed|precision|code)"  # the settings that comparable runs share
ABLATED = ("patch_ratio", "batch_size")
POOLED_NOTE = (
    "Hyperparameters were tuned on source validation and pooled over folds, so each target domain had a say "
    "as a source of the other folds. Without --pooled, tune.py gives them none."
)
AUTO_NOTE = (
    "The rule of auto was developed on Office-31, BloodCells, BreastUltrasound and PACS without sketch. "
    "Pilots that suggested some of its steps also scored sketch."
)
INPER_NOTE = (
    "Our readings of InPer (HoPer's stage and query, EnIn's mask term) were compared once on the target accuracy of "
    "cartoon and sketch."
)
OF_A_TARGET = {  # by a summary's key
    "unseen_classes": "Only {domain} has the classes {classes}; they count as errors.",
    "skipped": "{count} unreadable images of {domain} were not scored.",
    "copies_of_source_files": "{count} files of {domain} are also in its source domains.",
    "left_out": "{count} images of {domain} have a copy or their group in the sources: not scored.",
    "in_source_groups": "{count} images of {domain} belong to groups that are also in its source domains.",
}
CHOSEN = "chosen on validation images of art_painting, cartoon and photo, as sources of sketch"
PRESET_NOTES = {  # for PACS
    "cpu": f"The cpu recipe was {CHOSEN}.",
    "inper18_short": f"The rate and batch of inper18_short were {CHOSEN}, starting from a pilot that scored sketch.",
}


@dataclass(frozen=True)
class Results:
    """`frame` has a row per run and mode: run, method, mode, pipeline, domain, seed, accuracy, summary, and flags."""

    frame: pd.DataFrame
    trained: dict[Run, TrainRecord]  # train.json
    caveats: list[str]

    @property
    def domains(self) -> list[str]:
        return sorted(self.frame["domain"].unique())

    @property
    def known(self) -> catalog.Known | None:
        return catalog.recognise(list(next(iter(self.trained.values()))["counts"]))

    @property
    def every_fold(self) -> bool:
        return self.known is not None and not self.chosen_sources and len(self.domains) == len(self.known.counts)

    @property
    def led_by_balance(self) -> bool:
        """Where a target's classes are uneven; but the papers' data sets keep the papers' measure."""
        scored = [summary["by_class"].values() for summary in self.frame["summary"] if summary.get("by_class")]
        uneven = any(class_scores.uneven(one["images"] for one in own) for own in scored)
        return uneven and len(scored) == len(self.frame) and not (self.known and self.known.sources)

    @property
    def chosen_sources(self) -> bool:
        return any(run.sources for run in self.trained)

    @property
    def main(self) -> pd.DataFrame:
        """Without the ablations, which have tables of their own."""
        return self.frame[~self.frame["ablation"]] if not self.frame["ablation"].all() else self.frame

    @property
    def rivals(self) -> pd.DataFrame:
        return self.main[~self.main["constant"]]

    def comparable(self) -> "Results":
        """Folds with chosen sources are not averaged with those that have all."""
        whole = [run for run in self.trained if not run.sources]
        if not whole or len(whole) == len(self.trained):
            return self
        found = load(whole)
        note = "Runs with --source-domain stand in the table of sources by targets alone; that flag selects them."
        return Results(found.frame, found.trained, [*found.caveats, note])

    @property
    def style_method(self) -> str | None:
        """The training method that the thesis's tables are about: the baseline, if it was restyled."""
        methods = list(self.frame.loc[self.frame["mode"].isin(modes.ELEVEN), "method"])
        return "baseline" if "baseline" in methods else next(iter(methods), None)


def measure(rows: pd.DataFrame, *keys: str) -> pd.DataFrame:
    """The rows whose summary has this nested figure, with it in place of their accuracy."""
    values = np.array([reduce(lambda own, key: (own or {}).get(key), keys, own) for own in rows["summary"]], float)
    return rows.assign(accuracy=values)[~np.isnan(values)]


def load(selected: Sequence[Run]) -> Results:
    rows, trained, caveats = [], {}, []
    for run in selected:
        record = run.record()
        summaries, stale = _summaries(run, record)
        if stale:
            caveats.append(f"Left out, as made with another checkpoint or bank: {some(stale)} of {run.name}.")
        if summaries:
            trained[run] = record
            other = next(iter(summaries.values()))
            summaries.setdefault("plain", {"accuracy": other["plain_accuracy"], "taken_from": other["mode"]})
        for mode, summary in summaries.items():
            pipeline = f"{run.method}/{mode}"
            ablation = any(f"@{name}=" in pipeline for name in ABLATED)
            place = run, run.method, mode, pipeline, run.fold, run.seed
            rows.append((*place, summary["accuracy"], summary, summary.get("constant", False), ablation))
    order = [*hooks.METHODS], [name for kind in modes.MODES for name in (modes.ELEVEN if kind == "style" else [kind])]

    def place_in_report(row: tuple[Any, ...]) -> tuple[Any, ...]:
        _, method, mode, _, domain, seed, *_ = row
        places = [[*own, base].index(base) for own, base in zip(order, (method.split("@")[0], mode.split("@")[0]))]
        return places[0], method, mode.startswith("auto"), places[1], mode, domain, seed

    rows.sort(key=place_in_report)
    columns = ["run", "method", "mode", "pipeline", "domain", "seed", "accuracy", "summary", "constant", "ablation"]
    frame = pd.DataFrame(rows, columns=columns)
    return Results(frame, trained, caveats + (_caveats(frame, trained) if rows else []))


def _summaries(run: Run, record: TrainRecord) -> tuple[dict[str, Record], list[str]]:
    """A run's current summaries by mode, and the modes that are stale. A copy without weights is taken on trust."""
    inputs = {"checkpoint": record["checkpoint"]}
    for name, path in {"checkpoint": run.folder / "model.pth", "bank": run.folder / "bank.pth"}.items():
        if path.exists():
            stage = "train" if name == "checkpoint" else "extract_stats"
            files.need_whole(path, f"Copy it again, or run: {run.command(stage, '--overwrite')}")
            inputs[name] = files.file_digest(path)
    read = (runs.read_summary(path) for path in sorted(run.folder.glob("tta/*.json")))
    summaries = {migrate.mode_name(summary["mode"], summary["settings"]): summary for summary in read}
    stale = [mode for mode, s in summaries.items() if any(s["settings"].get(k, v) != v for k, v in inputs.items())]
    return {mode: summary for mode, summary in summaries.items() if mode not in stale}, stale


def _disagreements(settings: Iterable[Settings], compared: str = "", spared: Collection[str] = ()) -> list[str]:
    """Among the names that match the pattern `compared`."""
    values: dict[str, set[str]] = defaultdict(set)
    for name, value in (pair for own in settings for pair in own.items()):
        values[name] |= {str(value)} if re.match(compared, name) and name not in spared else set()
    return [f"{name} ({some(sorted(found), 3)})" for name, found in values.items() if len(found) > 1]


def _unequal(frame: pd.DataFrame, trained: dict[Run, TrainRecord], banks: list[Settings]) -> Iterator[str]:
    """The settings in which runs differ that are compared."""

    def of(rows: pd.DataFrame) -> tuple[list[Settings], list[Settings]]:
        return [trained[run]["settings"] for run in rows["run"]], [own.get("settings", {}) for own in rows["summary"]]

    by_fold = {name for record in trained.values() if record["tuning"] == "per_fold" for name in record["tuned"]}
    yield from _disagreements(of(frame)[0], f"{SHARED}(?!.*images$)", by_fold)
    for _, rows in frame.groupby(["domain", "seed"]):  # the precision that was used, since auto depends on the machine
        yield from _disagreements({"training precision": trained[run]["precision"]} for run in rows["run"])
        yield from _disagreements({"inference precision": one["precision"]} for one in rows["summary"] if "n" in one)
    yield from _disagreements(banks, spared=["checkpoint"])
    for training, scoring in (of(rows) for _, rows in frame.groupby("domain")):
        yield from _disagreements(training, SHARED) + _disagreements(scoring, "target images")
    for training, scoring in (of(rows) for _, rows in frame.groupby("pipeline")):
        yield from _disagreements(training, r"method\.|code")
        yield from _disagreements(scoring, spared=("checkpoint", "bank", "profile", "target images", "precision"))


def _caveats(frame: pd.DataFrame, trained: dict[Run, TrainRecord]) -> list[str]:
    tuning, (first, record) = {record["tuning"] for record in trained.values()}, next(iter(trained.items()))
    paths = {path: run for run in trained if (path := run.folder / "bank.json").exists()}
    banks = [
        runs.saved_settings(at, f"Run: {run.command('extract_stats', '--overwrite')}") for at, run in paths.items()
    ]
    unequal, known = list(dict.fromkeys(_unequal(frame, trained, banks))), catalog.recognise(list(record["counts"]))
    applies: dict[str, Any] = {
        POOLED_NOTE: "pooled" in tuning,
        "Hyperparameters were tuned for each fold on its own sources alone.": "per_fold" in tuning,
        "Style banks hold MixStyle's mean mixture as a further source.": any(own["mixed_source"] for own in banks),
        "Style banks were estimated by a moving average, not exactly.": {own["estimator"] for own in banks} - {"exact"},
        f"These runs are not comparable, because they differ in: {some(unequal)}.": unequal,
    }
    for domain, rows in frame.groupby("domain"):
        summary = next(summary for summary in rows["summary"] if "n" in summary)
        for key, note in OF_A_TARGET.items():
            count = len(own) if isinstance(own := summary.get(key, 0), list | dict) else own
            applies[note.format(domain=domain, count=count, classes=some(summary["unseen_classes"]))] = count
    applies |= {f"{run.fold} held out: {leak}.": True for run in trained for leak in trained[run]["leaks"]}
    caveats = [note for note, holds in applies.items() if holds]
    pacs = known is not None and known.name == "PACS"
    if known and record["counts"] != known.counts:
        caveats.append(f"The image counts are not those published for {known.name}.")
    if (pacs or set(record["counts"]) in DEVELOPMENT_SETS) and frame["mode"].str.startswith("auto").any():
        caveats.append(AUTO_NOTE)
    if frame["mode"].str.contains("class_shares").any():
        caveats.append("Modes with class_shares were told the target's class shares, which the others do not know.")
    if pacs and frame["pipeline"].str.contains("^enin|/hoper").any():
        caveats.append(INPER_NOTE)
    if pacs and first.experiment.preset in PRESET_NOTES:
        caveats.append(PRESET_NOTES[first.experiment.preset])
    return caveats
