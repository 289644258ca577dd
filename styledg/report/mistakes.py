"""What went wrong, class by class and image by image, for the reference pipeline and its best adaptation."""

from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from styledg.data.batches import in_turns
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.report.collect import Results
from styledg.report.render import Cell, Number, Picture, Table, picture
from styledg.runtime import files
from styledg.runtime.errors import some
from styledg.training import class_scores

MOST_CLASSES_IN_RECALL = 40
MOST_CLASSES_IN_MATRIX = 12  # With more classes, the worst pairs are listed instead.
WORST_PAIRS = 15
IMAGES_IN_GALLERY = 18
NEXT_STEPS = (
    "Next, for new images: run train.py with --test-domain none, then extract_stats.py, then predict.py with --sample. "
    "Labels for that sample measure the model there, and correct it."
)


@dataclass(frozen=True)
class Mistakes:
    tables: list[Table] = field(default_factory=list)
    galleries: dict[str, list[Picture]] = field(default_factory=dict)  # by title
    warning: str | None = None  # a sentence for the finding
    notes: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)  # how far to trust the model, where it fails, and what to do next


def find(results: Results, reference: str, adapted: str | None) -> Mistakes:
    """Describe the mistakes of the pipeline `reference`, and what the pipeline `adapted` changes about them."""
    answers = {}
    for pipeline in filter(None, [reference, adapted]):
        rows = _answers(results, pipeline)
        if len(rows):
            answers[pipeline] = rows
    if reference not in answers:
        return Mistakes(notes=["Recall, confusions and mistakes need the tta/*.npz files, which are not here."])

    galleries = _galleries(results, answers, reference, adapted)
    notes = []
    if any(shown.address is None for gallery in galleries.values() for shown in gallery):
        notes.append("Some images are not where they were in training, so the galleries give their names alone.")
    # The advice is about the pipeline that a user would get.
    default = adapted if adapted in answers and adapted.endswith("/auto") else reference
    return Mistakes(
        tables=[_recall(answers), _confusion(reference, answers[reference])],
        galleries=galleries,
        warning=_never_predicted(reference, answers[reference]),
        notes=notes,
        advice=_advice(default, answers[default]),
    )


def _answers(results: Results, pipeline: str) -> pd.DataFrame:
    """Return a row for each image, from each domain's first run that still has its predictions."""
    by_fold: dict[str, pd.DataFrame] = {}
    for row in results.frame[results.frame["pipeline"] == pipeline].itertuples():
        # If plain did not run as a mode, its probabilities are in the file of another mode.
        saved_mode = row.summary.get("mode") or row.summary["taken_from"]
        path = row.run.folder / "tta" / f"{saved_mode}.npz"
        if row.domain in by_fold or not path.exists():
            continue
        arrays = files.read_npz(path)
        probs = arrays["plain_probs" if row.mode == "plain" else "probs"]
        classes = arrays["classes"]
        images = pd.DataFrame(
            {
                "fold": row.domain,
                "run": row.run,
                "path": arrays["paths"],
                "confidence": probs.max(1),
                "label": classes[arrays["labels"]],
                "predicted": classes[probs.argmax(1)],
            }
        )
        by_fold[row.domain] = images.assign(right=images["label"] == images["predicted"])
    if not by_fold:
        return pd.DataFrame()
    return pd.concat(by_fold.values(), ignore_index=True)


def _whole_percent(value: float) -> Number | None:
    return None if pd.isna(value) else Number(value, spec=".0f")


def _recall(answers: dict[str, pd.DataFrame]) -> Table:
    """Make a table with a row for each class, and a column for each fold and pipeline."""
    recalls = {pipeline: images.groupby(["fold", "label"])["right"].mean() for pipeline, images in answers.items()}
    percents = 100 * pd.concat(recalls).unstack(1).unstack(0)
    columns = [(fold, pipeline) for fold in percents.columns.unique(0) for pipeline in answers]
    percents = percents[columns]
    worst_first = percents.mean(axis=1).sort_values(kind="stable").index

    rows = []
    for label, *values in percents.loc[worst_first[:MOST_CLASSES_IN_RECALL]].itertuples():
        rows.append([label, *map(_whole_percent, values)])
    header = ["class"]
    for fold, pipeline in columns:
        mode = pipeline.rpartition("/")[2]
        header.append(fold if len(answers) == 1 else f"{fold}, {mode}")
    is_cut = len(rows) < len(percents)
    shown = f"The {len(rows)} worst of {len(percents)} classes" if is_cut else "The worst class first"
    notes = [f"Percent, for {' and '.join(answers)} with each domain's first seed. {shown}."]
    return Table("recall", "Recall per class", header, rows, notes)


def _confusion(pipeline: str, answers: pd.DataFrame) -> Table:
    """Make the confusion matrix, or with many classes a list of the commonest confusions."""
    pair_counts = answers[["label", "predicted"]].value_counts().to_dict()  # The commonest pair comes first.
    classes = sorted({name for pair in pair_counts for name in pair})
    note = f"{pipeline}, all held-out domains together, with each one's first seed."
    rows: list[list[Cell]] = []
    if len(classes) <= MOST_CLASSES_IN_MATRIX:
        for label in classes:
            counts = [pair_counts.get((label, predicted), 0) for predicted in classes]
            rows.append([label, *counts])
        notes = [f"Rows are true classes, and columns predicted ones. {note}"]
        return Table("confusion", "Confusion matrix", ["true class", *classes], rows, notes, shaded=True)

    class_sizes = answers["label"].value_counts()
    for (label, predicted), count in pair_counts.items():
        if label != predicted:
            rows.append([label, predicted, count, _whole_percent(100 * count / class_sizes[label])])
    header = ["true class", "taken for", "images", "% of the class"]
    return Table("confusion", "The most confused classes", header, rows[:WORST_PAIRS], [note], needs="A mistake")


def _never_predicted(pipeline: str, answers: pd.DataFrame) -> str | None:
    """Return a sentence on the classes that the pipeline never predicts, if there are any."""
    phrases = []
    for fold, images in answers.groupby("fold"):
        true_counts = images["label"].value_counts().to_dict()
        predicted_counts = images["predicted"].value_counts().to_dict()
        classes = class_scores.never_predicted(true_counts, predicted_counts)
        if classes:
            phrases.append(f"{some(classes, 3)} in {fold}")
    if not phrases:
        return None
    listed = "; ".join(phrases[:2])
    if len(phrases) > 2:
        listed += " and more"
    return f"{pipeline} never predicts {listed}."


def _galleries(
    results: Results, answers: dict[str, pd.DataFrame], reference: str, adapted: str | None
) -> dict[str, list[Picture]]:
    """Return, by title, pictures of the reference's mistakes and of what the adaptation fixed and broke."""
    before = answers[reference]
    wrong = before[~before["right"]]
    selections = [(f"Confident mistakes of {reference}", wrong, "{label}, taken for {predicted} ({confidence:.0%})")]
    if adapted in answers:
        both = answers[adapted].merge(before, on=["run", "path"], suffixes=("", "_before"))
        fixed = both[both["right"] & ~both["right_before"]]
        broken = both[~both["right"] & both["right_before"]]
        selections.append((f"{adapted} fixed {len(fixed)} images", fixed, "{label}, no longer {predicted_before}"))
        selections.append((f"{adapted} broke {len(broken)} images", broken, "{label}, now taken for {predicted}"))
    return {title: _pictures(results, images, caption) for title, images, caption in selections if len(images)}


def _pictures(results: Results, answers: pd.DataFrame, caption: str) -> list[Picture]:
    """Take the most confident answer of each domain in turn. `caption` is filled in from the answer's columns."""
    ranked = answers.sort_values("confidence", ascending=False, kind="stable").to_dict("records")
    pictures = []
    for answer in in_turns(ranked, lambda answer: answer["fold"])[:IMAGES_IN_GALLERY]:
        record = results.trained[answer["run"]]
        data = Path(record["data_folder"])
        root = data.parent if data.is_file() else data  # The paths in a table start from its folder.
        pictures.append(picture(root, answer["path"], caption.format_map(answer), Preprocessing.of(record["settings"])))
    return pictures


def _advice(pipeline: str, answers: pd.DataFrame) -> list[str]:
    """Say how far to trust the pipeline, where it fails most, and what to do next."""
    recalls = answers.groupby(["fold", "label"])["right"].mean()
    balanced = recalls.groupby("fold").mean().sort_values()
    worst_and_best = dict.fromkeys([balanced.index[0], balanced.index[-1]])  # They may be the same fold.
    reached = " to ".join(f"{balanced[fold]:.1%} on {fold}" for fold in worst_and_best)
    lines = [
        f"On a domain that it has not seen, {pipeline} has a balanced accuracy of {reached}, with its first seed. "
        "A new domain may be harder."
    ]

    fold, label = recalls.idxmin()
    images = answers[(answers["fold"] == fold) & (answers["label"] == label)]
    wrong = images.loc[~images["right"], "predicted"]
    if len(wrong):
        lines.append(
            f"It fails most on {label} in {fold}, where it finds {recalls[fold, label]:.0%} of {len(images)} images; "
            f"its commonest mistake is {wrong.mode()[0]}."
        )
    return [*lines, NEXT_STEPS]
