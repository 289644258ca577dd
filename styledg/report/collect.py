"""Gather an experiment's saved summaries into one data frame."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from styledg import hooks
from styledg.adapt import modes
from styledg.data.listing import catalog
from styledg.report.caveats import find_caveats
from styledg.runtime import files, migrate, runs
from styledg.runtime.errors import some
from styledg.runtime.runs import Record, Run, TrainRecord
from styledg.training import class_scores

ABLATED = ("patch_ratio", "batch_size")  # InPer varies these, so often that they are left out of the main tables.
SETTING = re.compile(r"@(\w+)=([^@/]*)")  # in a pipeline's name
NOT_PICKED = ("tuned", "class_shares", *modes.OF_THE_ORDER)  # They say what a mode was given, and have no best value.
# By its name in a summary's settings, each file that a result rests on, and the stage that makes it.
INPUTS = {
    "checkpoint": ("model.pth", "train"),
    "bank": ("bank.pth", "extract_stats"),
    "profile": (runs.PROFILE, "extract_stats"),
}


class Row(NamedTuple):
    """The result of one run in one test-time mode."""

    run: Run
    method: str
    mode: str
    pipeline: str  # method/mode
    domain: str  # the name of the fold
    seed: int
    accuracy: float
    summary: Record  # the mode's JSON file
    constant: bool  # Each source predicts one class whatever the image; see modes.CONSTANT_NOTE.
    ablation: bool


@dataclass(frozen=True)
class Results:
    """The results of several runs. `frame` has the columns of `Row`, and `trained` holds each run's train.json."""

    frame: pd.DataFrame
    trained: dict[Run, TrainRecord]
    caveats: list[str]

    @property
    def domains(self) -> list[str]:
        return sorted(self.frame["domain"].unique())

    @property
    def first_record(self) -> TrainRecord:
        """The train.json of the first run, for what all the runs share."""
        return next(iter(self.trained.values()))

    @property
    def known(self) -> catalog.Known | None:
        """The named data set that has these domains, if there is one."""
        return catalog.recognise(list(self.first_record["counts"]))

    @property
    def of_a_papers_data_set(self) -> bool:
        return bool(self.known and self.known.sources)

    @property
    def chosen_sources(self) -> bool:
        """Whether any run was trained with --source-domain."""
        return any(run.sources for run in self.trained)

    @property
    def every_fold(self) -> bool:
        """Whether each domain of a named data set was held out, with all the others as its sources."""
        if self.known is None or self.chosen_sources:
            return False
        return len(self.domains) == len(self.known.counts)

    @property
    def led_by_balance(self) -> bool:
        """Whether balanced accuracy is the main measure.

        It is where a target's classes are uneven, except that the papers' data sets keep the papers' measure.
        """
        all_scores = [summary["by_class"] for summary in self.frame["summary"]]
        if not all(all_scores):
            return False
        for by_class in all_scores:
            if class_scores.uneven(score["images"] for score in by_class.values()):
                return not self.of_a_papers_data_set
        return False

    @property
    def main(self) -> pd.DataFrame:
        """The rows without the ablations, which have tables of their own, unless there is nothing else."""
        if self.frame["ablation"].all():
            return self.frame
        return self.frame[~self.frame["ablation"]]

    @property
    def rivals(self) -> pd.DataFrame:
        """The rows that are compared with each other: the main ones, without the constant modes."""
        return self.main[~self.main["constant"]]

    @property
    def varied_settings(self) -> list[str]:
        """Those that a pipeline's name changes."""
        named = {name for pipeline in self.frame["pipeline"] for name, _ in SETTING.findall(pipeline)}
        return sorted(named.difference(NOT_PICKED))

    @property
    def unpicked(self) -> list[str]:
        """The pipelines that may be the headline. Among variants of one, only the target's accuracy could choose."""
        variants = defaultdict(list)
        for pipeline in self.frame["pipeline"].unique():
            variants[SETTING.sub(lambda found: found[0] * (found[1] in NOT_PICKED), pipeline)].append(pipeline)
        return [name for bare, names in variants.items() for name in names if name == bare or len(names) == 1]

    @property
    def style_method(self) -> str | None:
        """The training method that the thesis's tables are about: the baseline, if it was restyled."""
        methods = list(self.frame.loc[self.frame["mode"].isin(modes.ELEVEN), "method"])
        if "baseline" in methods:
            return "baseline"
        return methods[0] if methods else None

    def comparable(self) -> "Results":
        """Leave out the folds with chosen sources, so that they are not averaged with those that have all."""
        with_all_sources = [run for run in self.trained if not run.sources]
        if not with_all_sources or len(with_all_sources) == len(self.trained):
            return self
        kept = load(with_all_sources)
        note = "Runs with --source-domain stand in the table of sources by targets alone; that flag selects them."
        return Results(kept.frame, kept.trained, [*kept.caveats, note])


def _nested_value(summary: Record, keys: Sequence[str]) -> Any:
    """Return summary[keys[0]][keys[1]]..., or None where a key is missing."""
    value: Any = summary
    for key in keys:
        if not value:
            return None
        value = value.get(key)
    return value


def measure(rows: pd.DataFrame, *keys: str) -> pd.DataFrame:
    """Keep the rows whose summary has a figure under these nested keys, and put it in place of their accuracy."""
    values = np.array([_nested_value(summary, keys) for summary in rows["summary"]], float)
    return rows.assign(accuracy=values)[~np.isnan(values)]


def load(selected: Sequence[Run]) -> Results:
    """Read the current summaries of these runs. A run that has none is left out."""
    rows: list[Row] = []
    trained = {}
    caveats = []
    for run in selected:
        record = run.record()
        summaries, stale = _read_summaries(run, record)
        caveats += [f"Left out, as made {cause}: {some(names)} of {run.name}." for cause, names in stale.items()]
        if not summaries:
            continue
        trained[run] = record
        if "plain" not in summaries:
            # Every mode also records the plain prediction.
            lender = next(iter(summaries.values()))
            summaries["plain"] = {"accuracy": lender["plain_accuracy"], "taken_from": lender["mode"]}
            summaries["plain"] |= _by_class(run, lender["mode"], "plain_probs")
        rows.extend(_row(run, mode, summary) for mode, summary in summaries.items())

    rows.sort(key=_report_order)
    frame = pd.DataFrame(rows, columns=list(Row._fields))
    if rows:
        caveats += find_caveats(frame, trained)
    return Results(frame, trained, caveats)


def _row(run: Run, mode: str, summary: Record) -> Row:
    pipeline = f"{run.method}/{mode}"
    return Row(
        run=run,
        method=run.method,
        mode=mode,
        pipeline=pipeline,
        domain=run.fold,
        seed=run.seed,
        accuracy=summary["accuracy"],
        summary=summary,
        constant=summary.get("constant", False),
        ablation=any(f"@{name}=" in pipeline for name in (*ABLATED, *modes.OF_THE_ORDER)),
    )


def _registered_modes() -> list[str]:
    names: list[str] = []
    for kind in modes.registered():
        names.extend(modes.ELEVEN if kind == "style" else [kind])
    return names


def _rank(name: str, registered: list[str]) -> int:
    """Return the position of a name, without its @settings, in a registry. Unknown names come last."""
    bare_name = name.split("@")[0]
    return registered.index(bare_name) if bare_name in registered else len(registered)


def _report_order(row: Row) -> tuple[Any, ...]:
    """Sort methods and modes as they are registered, but with auto after a method's other modes."""
    method_rank = _rank(row.method, list(hooks.METHODS))
    mode_rank = _rank(row.mode, _registered_modes())
    return method_rank, row.method, row.mode.startswith("auto"), mode_rank, row.mode, row.domain, row.seed


def _input_digests(run: Run, record: TrainRecord) -> dict[str, str]:
    """Return the digests of a run's checkpoint, bank and profile. A copy without the weights is taken on trust."""
    digests = {"checkpoint": record["checkpoint"]}
    for name, (file_name, script) in INPUTS.items():
        path = run.folder / file_name
        if path.exists():
            files.need_whole(path, f"Copy it again, or run: {run.command(script, '--overwrite')}")
            digests[name] = files.file_digest(path)
    return digests


def _read_summaries(run: Run, record: TrainRecord) -> tuple[dict[str, Record], dict[str, list[str]]]:
    """Return a run's current summaries by mode, and the stale modes by what has made them so."""
    digests = _input_digests(run, record)
    bank = run.folder / "bank.json"
    training_edits = runs.edits(record)
    fix = f"Run: {run.command('extract_stats', '--overwrite')}"
    extraction_edits = runs.edits(runs.read_marker(bank, fix)) if bank.exists() else []
    current = {}
    stale = defaultdict(list)
    for path in sorted(run.folder.glob("tta/*.json")):
        summary = runs.read_summary(path)
        settings = summary["settings"]
        mode = migrate.mode_name(summary["mode"], settings)
        reads_extracted = "bank" in settings or "profile" in settings
        edited = training_edits or (reads_extracted and extraction_edits) or runs.edits(summary)
        if any(name in settings and settings[name] != digest for name, digest in digests.items()):
            stale["with another checkpoint or bank"].append(mode)
        elif edited:
            stale[f"before an edit of {some(edited)}"].append(mode)
        else:
            current[mode] = summary if summary["by_class"] else summary | _by_class(run, summary["mode"], "probs")
    return current, stale


def _by_class(run: Run, mode: str, key: str) -> Record:
    """Return the scores by class of the probabilities that a mode saved under `key`, if its arrays are at hand."""
    path = run.result(mode, ".npz")
    if not path.exists():
        return {"by_class": {}}
    arrays = files.read_npz(path)
    return {
        "by_class": class_scores.by_class(arrays[key].argmax(1), arrays["labels"], arrays["classes"].tolist()),
        "balanced_accuracy": class_scores.balanced_accuracy(arrays[key], arrays["labels"]),
    }
