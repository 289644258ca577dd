"""Gather an experiment's saved summaries, and what a reader must know before trusting them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from styledg import catalog, files, hooks, metrics, migrate, modes, runs
from styledg.errors import some
from styledg.runs import Record, Run, TrainRecord
from styledg.settings import Settings

DEVELOPMENT_SETS = {"amazon", "dslr", "webcam"}, {"barcelona", "bccd"}, {"cairo", "poland"}
OWN_SETTINGS = "method", "seed", "precision", "code"  # prefixes of those in which comparable runs may differ
ABLATED = ("patch_ratio", "batch_size")
POOLED_NOTE = (
    "Hyperparameters were tuned on source validation and pooled over folds, so each target domain had a say "
    "as a source of the other folds. Without --pooled, tune.py gives them none."
)
AUTO_NOTE = (
    "The rule of auto was developed on Office-31, BloodCells, BreastUltrasound and PACS without sketch. "
    "Of their domains only sketch is an untouched test of it."
)
INPER_NOTE = (
    "Our readings of InPer (HoPer's stage and query, EnIn's mask term) were compared once on the target accuracy of "
    "cartoon and sketch."
)
CPU_NOTE = "The cpu recipe was chosen on validation images of art_painting, cartoon and photo, as sources of sketch."
PRESET_NOTES = {  # for PACS
    "cpu": CPU_NOTE,
    "inper18_short": "The rate and batch of inper18_short were chosen on validation images of art_painting, cartoon "
    "and photo, as sources of sketch. The search began from a pilot that scored sketch.",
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
        uneven = any(metrics.uneven(one["images"] for one in own) for own in scored)
        return uneven and len(scored) == len(self.frame) and not (self.known and self.known.sources)

    @property
    def chosen_sources(self) -> bool:
        return any(run.sources for run in self.trained)

    @property
    def main(self) -> pd.DataFrame:
        """Without the ablations, which have tables of their own."""
        return self.frame[~self.frame["ablation"]] if not self.frame["ablation"].all() else self.frame

    def comparable(self) -> "Results":
        """Folds with chosen sources are not averaged with those that have all."""
        whole = [run for run in self.trained if not run.sources]
        if not whole or len(whole) == len(self.trained):
            return self
        found = load(whole)
        note = "Runs with --source-domain stand in the table of sources by targets alone; that flag selects them."
        return Results(found.frame, found.trained, [*found.caveats, note])

    def style_method(self) -> str | None:
        """The training method that the thesis's tables are about: the baseline, if it was restyled."""
        methods = list(self.frame.loc[self.frame["mode"].isin(modes.ELEVEN), "method"])
        return "baseline" if "baseline" in methods else next(iter(methods), None)

    def select(self, method: str | None, mode: str) -> pd.DataFrame:
        return self.frame[(self.frame["method"] == method) & (self.frame["mode"] == mode)]


def figure(rows: pd.DataFrame, *keys: str) -> pd.DataFrame:
    """The rows whose summary has this nested figure, with it in the column `value`."""

    def look_up(summary: Any) -> Any:
        for key in keys:
            summary = summary.get(key) if summary else None
        return summary

    values = np.array([look_up(summary) for summary in rows["summary"]], float)
    return rows.assign(value=values)[~np.isnan(values)]


def measure(rows: pd.DataFrame, *keys: str) -> pd.DataFrame:
    """The rows judged by another of their accuracies, such as the mean per source."""
    return figure(rows, *keys).drop(columns="accuracy", errors="ignore").rename(columns={"value": "accuracy"})


def _position(name: str, order: Sequence[str]) -> tuple[int, str]:
    base = name.partition("@")[0]
    return order.index(base) if base in order else len(order), name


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
    mode_order = [name for kind in modes.MODES for name in (modes.ELEVEN if kind == "style" else [kind])]

    def place_in_report(row: tuple[Any, ...]) -> tuple[Any, ...]:
        _, method, mode, _, domain, seed, *_ = row
        return (
            _position(method, list(hooks.METHODS)),
            mode.startswith("auto"),
            _position(mode, mode_order),
            domain,
            seed,
        )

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


def _disagreements(settings: Sequence[Settings], compared: Callable[[str], bool]) -> list[str]:
    values = defaultdict(set)
    for one in settings:
        for name, value in one.items():
            values[name].add(str(value))
    return [f"{name} ({some(sorted(found), 3)})" for name, found in values.items() if len(found) > 1 and compared(name)]


def _unpaired_precisions(frame: pd.DataFrame, trained: dict[Run, TrainRecord]) -> list[str]:
    """By the precision that was used, since `auto` depends on the machine. Only the runs of one pair must share it."""
    unequal = []
    for _, rows in frame.groupby(["domain", "seed"]):
        used = [{"training precision": trained[run]["precision"]} for run in rows["run"]]
        used += [{"inference precision": one["precision"]} for one in rows["summary"] if "precision" in one]
        unequal += _disagreements(used, lambda name: True)
    return unequal


def _caveats(frame: pd.DataFrame, trained: dict[Run, TrainRecord]) -> list[str]:
    caveats, records = [], list(trained.values())
    tuning = {record["tuning"] for record in records}
    if "pooled" in tuning:
        caveats.append(POOLED_NOTE)
    if "per_fold" in tuning:
        caveats.append("Hyperparameters were tuned for each fold on its own sources alone.")
    by_fold = {name for record in records if record["tuning"] == "per_fold" for name in record["tuned"]}
    unequal = _disagreements(
        [record["settings"] for record in records],
        lambda name: not (name.startswith(OWN_SETTINGS) or name.endswith("images") or name in by_fold),
    )
    unequal += _unpaired_precisions(frame, trained)
    banks = [
        runs.saved_settings(path, f"Run: {run.command('extract_stats', '--overwrite')}")
        for run in trained
        if (path := run.folder / "bank.json").exists()
    ]
    unequal += _disagreements(banks, lambda name: name != "checkpoint")
    if any(bank.get("mixed_source") for bank in banks):
        caveats.append("Style banks hold MixStyle's mean mixture as a further source.")
    if any(bank.get("estimator") != "exact" for bank in banks):
        caveats.append("Style banks were estimated by a moving average, not exactly.")
    for _, rows in frame.groupby("domain"):
        fold = [trained[run]["settings"] for run in rows["run"]]
        unequal += _disagreements(fold, lambda name: not name.startswith(OWN_SETTINGS))
        evaluated = [summary.get("settings", {}) for summary in rows["summary"]]
        unequal += _disagreements(evaluated, lambda name: name == "target images")
    for _, rows in frame.groupby("pipeline"):
        own = [trained[run]["settings"] for run in rows["run"]]
        unequal += _disagreements(own, lambda name: name.startswith(("method.", "code")))
        evaluated = [summary.get("settings", {}) for summary in rows["summary"]]
        unequal += _disagreements(
            evaluated, lambda name: name not in ("checkpoint", "bank", "profile", "target images", "precision")
        )
    if unequal:
        caveats.append(f"These runs are not comparable, because they differ in: {some(list(dict.fromkeys(unequal)))}.")
    for domain, rows in frame.groupby("domain"):
        summary = next(summary for summary in rows["summary"] if "n" in summary)
        if summary["unseen_classes"]:
            caveats.append(f"Only {domain} has the classes {some(summary['unseen_classes'])}; they count as errors.")
        if summary["skipped"]:
            caveats.append(f"{len(summary['skipped'])} unreadable images of {domain} were not scored.")
        if copies := summary["copies_of_source_files"]:
            caveats.append(f"{len(copies)} files of {domain} are also in its source domains.")
        if left_out := summary.get("left_out"):
            caveats.append(f"{len(left_out)} images of {domain} have a copy or their group in the sources: not scored.")
        if shared := summary.get("in_source_groups"):
            caveats.append(f"{shared} images of {domain} belong to groups that are also in its source domains.")
    caveats += dict.fromkeys(f"{run.fold} held out: {leak}." for run in trained for leak in trained[run]["leaks"])
    known = catalog.recognise(list(records[0]["counts"]))
    if known and records[0]["counts"] != known.counts:
        caveats.append(f"The image counts are not those published for {known.name}.")
    developed_on = (known and known.name == "PACS") or set(records[0]["counts"]) in DEVELOPMENT_SETS
    if developed_on and frame["mode"].str.startswith("auto").any():
        caveats.append(AUTO_NOTE)
    if frame["mode"].str.contains("class_shares").any():
        caveats.append("Modes with class_shares were told the target's class shares, which the others do not know.")
    if known and known.name == "PACS" and frame["pipeline"].str.contains("^enin|/hoper").any():
        caveats.append(INPER_NOTE)
    if known and known.name == "PACS" and (note := PRESET_NOTES.get(next(iter(trained)).experiment.preset)):
        caveats.append(note)
    return caveats
