"""What the stages print, and the log for TensorBoard."""

from pathlib import Path
from typing import Any

from tqdm import tqdm

from styledg.adapt import metrics, modes
from styledg.adapt.modes import Mode
from styledg.data.listing.layouts import Dataset
from styledg.report import data_page
from styledg.runtime import migrate, runs
from styledg.runtime.errors import warn
from styledg.runtime.runs import Record, Run
from styledg.training import class_scores
from styledg.training.class_scores import problems, recall_line

INDENT = " " * 26  # of the further lines that are printed under a mode's accuracy


def epoch_line(entry: Record, epochs: int) -> str:
    by_source = ", ".join(f"{name} {value:.1%}" for name, value in entry["val_accuracy_by_domain"].items())
    time_left = tqdm.format_interval(entry["seconds"] * (epochs - entry["epoch"]))
    return (
        f"  epoch {entry['epoch']}/{epochs}: loss {entry['train_loss']:.3f}, "
        f"source validation {entry['val_accuracy']:.1%} ({by_source}), {time_left} left"
    )


def log_to_tensorboard(folder: Path, history: list[Record]) -> None:
    from torch.utils.tensorboard import SummaryWriter

    entry = history[-1]
    with SummaryWriter(str(folder / "tensorboard"), purge_step=entry["epoch"]) as writer:
        for name in ("lr", "train_loss", "val_loss", "val_accuracy"):
            writer.add_scalar(name, entry[name], entry["epoch"])
        for source, accuracy in entry["val_accuracy_by_domain"].items():
            writer.add_scalar(f"val_accuracy/{source}", accuracy, entry["epoch"])


def print_validation(run: Run, watch_target: bool) -> None:
    """Print how the run did on the sources, and warn of what its accuracy hides."""
    record = run.record()
    if watch_target and not all("target_accuracy" in entry for entry in record["history"]):
        warn(f"{run.name} was trained without --watch-target, wholly or in part; --overwrite trains it again")
    accuracy = record["val_accuracy"]
    if accuracy is None:
        print(f"{run.folder}: not scored")
    elif "adopted" in record["settings"]:
        print(f"{run.folder}: on source images, which it may know, {accuracy:.1%}")
    else:
        print(f"{run.folder}: source validation {accuracy:.1%}")
    scores = record["val_by_class"]
    if scores:
        print(f"  {recall_line(scores)}")
        for problem in problems(scores):
            warn(f"in source validation, {run.name} {problem}")


def print_data(run: Run, dataset: Dataset) -> None:
    """Print what the checks found in a fold's sources, and write the page about them."""
    record = run.record()
    if not record["data_checks"]:
        return
    page = run.experiment.folder / "data" / f"{run.fold}.html"  # not in the run's folder, which holds no pixels
    data_page.write(page, dataset, record)
    print(f"\nThe data of the fold {run.fold}, with pictures: {page}")
    print_findings(record)
    print(f"  {data_page.verdict(record)}")


def print_findings(record: Any) -> None:
    for line in data_page.groups_found(record):
        print(f"  {line}")
    for finding in data_page.findings(record):
        warn(finding.text)


def accuracy_line(result: Record) -> str:
    line = f"  {result['mode']:<22} {result['accuracy']:6.1%} (plain {result['plain_accuracy']:.1%})"
    if "source_accuracy" in result:
        sources = ", ".join(f"{name} {value:.1%}" for name, value in result["source_accuracy"].items())
        line += f"  restyled only {result['restyled_accuracy']:.1%}"
        line += f"  per source {result['mean_source_accuracy']:.1%} ({sources})"
    if "admitted_share" in result:
        line += f"  admitted {result['admitted_share']:.1%}"
        if result["admitted_accuracy"] is not None:
            line += f", {result['admitted_accuracy']:.1%} of them right"
    if "auto" in result:
        line += f"  chose {result['auto']['choice']}: {result['auto']['reason']}"
    if result["constant"]:
        line += "  constant*"
    return line


def auroc_line(result: Record) -> str:
    """How well each uncertainty score tells the errors from the right answers."""
    parts = []
    for name, score in result["uncertainty"].items():
        if name == metrics.THESIS_SCORE:
            continue
        auroc = "undefined" if score["auroc"] is None else f"{score['auroc']:.2f}"
        parts.append(f"{name} {auroc}")
    return f"AUROC for errors: {', '.join(parts)}"


def print_results(scored: list[Run], wanted: list[Mode]) -> None:
    any_constant = False
    for run in scored:
        heading = str(run.folder / "tta")
        if run.record()["tuning"] == "pooled":
            heading += " (tuned on pooled folds: the target had a say)"
        print(heading)
        for mode in wanted:
            result = runs.read_summary(run.result(mode.name, ".json"))
            if (reported_as := migrate.mode_name(mode.name, result["settings"])) != mode.name:
                warn(f"{mode.name} is of an earlier rule, and is reported as {reported_as}; --overwrite takes today's")
            print(accuracy_line(result))
            if result["constant"]:
                any_constant = True
                continue
            print(INDENT + auroc_line(result))
            if result["by_class"]:
                print(INDENT + class_scores.recall_line(result["by_class"]))
                for problem in class_scores.problems(result["by_class"]):
                    warn(f"{run.name} with {mode.name} {problem}")
    if any_constant:
        print(f"* {modes.CONSTANT_NOTE}")
