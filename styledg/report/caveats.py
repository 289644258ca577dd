"""What a reader must know before trusting an experiment's results."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

import pandas as pd

from styledg.data.listing import catalog
from styledg.runtime import migrate, runs
from styledg.runtime.errors import some
from styledg.runtime.runs import Run, TrainRecord
from styledg.runtime.settings import Settings

# The domains of the data sets besides PACS on which the rule of auto was developed.
DEVELOPMENT_SETS = (
    {"amazon", "dslr", "webcam"},
    {"barcelona", "bccd"},
    {"cairo", "poland"},
    {"ebhi", "glas", "polito"},
    {"cric", "herlev"},
)

# Patterns for the names of the training settings that comparable runs have in common.
SHARED_IN_A_FOLD = "(?!method|seed|precision|code)"
SHARED_BY_ALL_FOLDS = SHARED_IN_A_FOLD + "(?!.*images$)"
SHARED_IN_A_PIPELINE = r"method\."
# The settings of a test-time mode that may differ between its runs.
SCORING_INPUTS = ("checkpoint", "bank", "profile", "target images", "precision", "code")

POOLED_NOTE = (
    "Hyperparameters were tuned on source validation and pooled over folds, so each target domain had a say "
    "as a source of the other folds. Without --pooled, tune.py gives them none."
)
AUTO_NOTE = (
    "The rule of auto was developed on Office-31, PACS without sketch, and the four medical sets of the manual. "
    "Pilots that suggested some of its steps also scored sketch."
)
INPER_NOTE = (
    "Our readings of InPer (HoPer's stage and query, EnIn's mask term) were compared once on the target accuracy of "
    "cartoon and sketch."
)
# Each key names a count or a collection in a summary. Its note applies unless that is zero or empty.
TARGET_NOTES = {
    "unseen_classes": "Only {domain} has the classes {classes}; they count as errors.",
    "skipped": "{count} unreadable images of {domain} were not scored.",
    "copies_of_source_files": "{count} files of {domain} are also in its source domains.",
    "left_out": "{count} images of {domain} have a copy or their group in the sources: not scored.",
    "in_source_groups": "{count} images of {domain} belong to groups that are also in its source domains.",
}
HOW_CHOSEN = "chosen on validation images of art_painting, cartoon and photo, as sources of sketch"
PACS_PRESET_NOTES = {
    "cpu": f"The cpu recipe was {HOW_CHOSEN}.",
    "inper18_short": (
        f"The rate and batch of inper18_short were {HOW_CHOSEN}, starting from a pilot that scored sketch."
    ),
}


def find_caveats(frame: pd.DataFrame, trained: dict[Run, TrainRecord]) -> list[str]:
    """Return the sentences that apply to these results, each once. The arguments are those of `collect.Results`."""
    banks = _bank_settings(trained)
    notes = [*_tuning_notes(trained), *_bank_notes(banks)]
    unequal = list(dict.fromkeys(_unequal_settings(frame, trained, banks)))
    if unequal:
        notes.append(f"These runs are not comparable, because they differ in: {some(unequal)}.")
    releases = {
        migrate.other_release(dict(record)) for record in [*trained.values(), *frame["summary"]] if "settings" in record
    }
    if releases - {None}:
        listed = ", ".join(sorted(filter(None, releases)))
        notes.append(f"Some results are of the release {listed}, and show no later change of the code.")
    notes.extend(_target_notes(frame))
    for run, record in trained.items():
        notes.extend(f"{run.fold} held out: {leak}." for leak in record["leaks"])
    notes.extend(_data_set_notes(frame, trained))
    return list(dict.fromkeys(notes))


def _bank_settings(trained: Iterable[Run]) -> list[Settings]:
    banks = []
    for run in trained:
        path = run.folder / "bank.json"
        if path.exists():
            fix = f"Run: {run.command('extract_stats', '--overwrite')}"
            banks.append(runs.read_marker(path, fix)["settings"])
    return banks


def _tuning_notes(trained: dict[Run, TrainRecord]) -> Iterator[str]:
    tuning = {record["tuning"] for record in trained.values()}
    if "pooled" in tuning:
        yield POOLED_NOTE
    if "per_fold" in tuning:
        yield "Hyperparameters were tuned for each fold on its own sources alone."


def _bank_notes(banks: list[Settings]) -> Iterator[str]:
    if any(bank["mixed_source"] for bank in banks):
        yield "Style banks hold MixStyle's mean mixture as a further source."
    if any(bank["estimator"] != "exact" for bank in banks):
        yield "Style banks were estimated by a moving average, not exactly."


def _disagreements(all_settings: Iterable[Settings], pattern: str = "", ignored: Collection[str] = ()) -> list[str]:
    """List, as "name (values)", the settings that match `pattern` and have more than one value."""
    values_by_name: dict[str, set[str]] = defaultdict(set)
    for settings in all_settings:
        for name, value in settings.items():
            if re.match(pattern, name) and name not in ignored:
                values_by_name[name].add(str(value))
    return [f"{name} ({some(sorted(values), 3)})" for name, values in values_by_name.items() if len(values) > 1]


def _unequal_settings(frame: pd.DataFrame, trained: dict[Run, TrainRecord], banks: list[Settings]) -> Iterator[str]:
    """Yield the settings that differ between runs which the report compares."""

    def training(rows: pd.DataFrame) -> list[Settings]:
        return [trained[run]["settings"] for run in rows["run"]]

    def scoring(rows: pd.DataFrame) -> list[Settings]:
        return [summary.get("settings", {}) for summary in rows["summary"]]

    tuned_per_fold: set[str] = set()
    for record in trained.values():
        if record["tuning"] == "per_fold":
            tuned_per_fold.update(record["tuned"])
    yield from _disagreements(training(frame), SHARED_BY_ALL_FOLDS, ignored=tuned_per_fold)

    # The precision that was used is compared, because the setting auto depends on the machine.
    for _, rows in frame.groupby(["domain", "seed"]):
        evaluated = [summary for summary in rows["summary"] if "n" in summary]
        yield from _disagreements({"training precision": trained[run]["precision"]} for run in rows["run"])
        yield from _disagreements({"inference precision": summary["precision"]} for summary in evaluated)

    yield from _disagreements(banks, ignored=["checkpoint"])
    for _, rows in frame.groupby("domain"):
        yield from _disagreements(training(rows), SHARED_IN_A_FOLD)
        yield from _disagreements(scoring(rows), "target images")
    for pipeline, rows in frame.groupby("pipeline"):
        yield from _disagreements(training(rows), SHARED_IN_A_PIPELINE)
        is_tuned = "@tuned=true" in pipeline  # Each fold then has its own settings.
        for _, alike in rows.groupby("domain" if is_tuned else "pipeline"):
            yield from _disagreements(scoring(alike), ignored=SCORING_INPUTS)


def _target_notes(frame: pd.DataFrame) -> Iterator[str]:
    """Say what was wrong with the images of each held-out domain."""
    for domain, rows in frame.groupby("domain"):
        # A plain accuracy that was borrowed from another mode has no counts.
        summary = next(summary for summary in rows["summary"] if "n" in summary)
        unseen_classes = some(summary["unseen_classes"])
        for key, note in TARGET_NOTES.items():
            affected = summary.get(key, 0)
            count = len(affected) if isinstance(affected, list | dict) else affected
            if count:
                yield note.format(domain=domain, count=count, classes=unseen_classes)


def _data_set_notes(frame: pd.DataFrame, trained: dict[Run, TrainRecord]) -> Iterator[str]:
    """Say where the data set is not the published one, and what the methods had learnt of it beforehand."""
    first_run, record = next(iter(trained.items()))
    domains = list(record["counts"])
    known = catalog.recognise(domains)
    is_pacs = known is not None and known.name == "PACS"
    used_in_development = is_pacs or set(domains) in DEVELOPMENT_SETS
    if known and record["counts"] != known.counts:
        yield f"The image counts are not those published for {known.name}."
    if used_in_development and frame["mode"].str.startswith("auto").any():
        yield AUTO_NOTE
    if frame["mode"].str.contains("class_shares").any():
        yield "Modes with class_shares were told the target's class shares, which the others do not know."
    if is_pacs and frame["pipeline"].str.contains("^enin|/hoper").any():
        yield INPER_NOTE
    if is_pacs and first_run.experiment.preset in PACS_PRESET_NOTES:
        yield PACS_PRESET_NOTES[first_run.experiment.preset]
