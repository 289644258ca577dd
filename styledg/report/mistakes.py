"""What went wrong, class by class and image by image, for the reference pipeline and its best adaptation."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from styledg.data.batches import in_turns
from styledg.data.images import Reading
from styledg.report.collect import Results
from styledg.report.render import Number, Picture, Table, picture
from styledg.runtime import files
from styledg.runtime.errors import some
from styledg.training import class_scores

MOST_RECALLS = 40  # classes in the table
MOST_IN_MATRIX = 12  # classes; with more, the worst pairs are listed
WORST_PAIRS = 15
GALLERY = 18  # images
NEXT = (
    "Next, for new images: run train.py with --test-domain none, then extract_stats.py, then predict.py with --sample. "
    "Labels for that sample measure the model there, and correct it."
)


@dataclass(frozen=True)
class Mistakes:
    tables: list[Table]
    galleries: dict[str, list[Picture]]
    warning: str | None  # a sentence for the finding
    notes: list[str]
    advice: list[str]  # how far to trust the model, where it fails, and what to do next


def _answers(results: Results, pipeline: str) -> pd.DataFrame:
    """A row for each image, of each domain's first run that still has its predictions."""
    found: dict[str, pd.DataFrame] = {}
    rows = results.frame[results.frame["pipeline"] == pipeline]
    for run, fold, mode, summary in zip(rows["run"], rows["domain"], rows["mode"], rows["summary"]):
        path = run.folder / "tta" / f"{summary.get('mode') or summary['taken_from']}.npz"
        if fold not in found and path.exists():
            saved = files.read_npz(path)
            probs, classes = saved["plain_probs" if mode == "plain" else "probs"], saved["classes"]
            named = {"label": classes[saved["labels"]], "predicted": classes[probs.argmax(1)]}
            own = pd.DataFrame({"fold": fold, "run": run, "path": saved["paths"], "confidence": probs.max(1), **named})
            found[fold] = own.assign(right=own["label"] == own["predicted"])
    return pd.concat(found.values(), ignore_index=True) if found else pd.DataFrame()


def _recall(answers: dict[str, pd.DataFrame]) -> Table:
    recalls = pd.concat({name: own.groupby(["fold", "label"])["right"].mean() for name, own in answers.items()})
    wide = 100 * recalls.unstack(1).unstack(0)
    wide = wide[[(fold, name) for fold in wide.columns.unique(0) for name in answers]]
    worst = wide.loc[wide.mean(axis=1).sort_values(kind="stable").index[:MOST_RECALLS]]
    rows = [[k, *(None if pd.isna(v) else Number(v, spec=".0f") for v in own)] for k, *own in worst.itertuples()]
    header = [fold if len(answers) == 1 else f"{fold}, {name.rpartition('/')[2]}" for fold, name in wide.columns]
    shown = f"The {len(rows)} worst of {len(wide)} classes" if len(rows) < len(wide) else "The worst class first"
    notes = [f"Percent, for {' and '.join(answers)} with each domain's first seed. {shown}."]
    return Table("recall", "Recall per class", ["class", *header], rows, notes)


def _confusion(pipeline: str, answers: pd.DataFrame) -> Table:
    pairs, images = answers[["label", "predicted"]].value_counts().to_dict(), answers["label"].value_counts()
    classes = sorted({name for pair in pairs for name in pair})
    note = f"{pipeline}, all held-out domains together, with each one's first seed."
    if len(classes) <= MOST_IN_MATRIX:
        rows = [[label, *(pairs.get((label, other), 0) for other in classes)] for label in classes]
        notes = [f"Rows are true classes, and columns predicted ones. {note}"]
        return Table("confusion", "Confusion matrix", ["true class", *classes], rows, notes, shaded=True)
    rows = [[a, b, n, Number(100 * n / images[a], spec=".0f")] for (a, b), n in pairs.items() if a != b]
    header = ["true class", "taken for", "images", "% of the class"]
    return Table("confusion", "The most confused classes", header, rows[:WORST_PAIRS], [note], needs="A mistake")


def _never_predicted(pipeline: str, answers: pd.DataFrame) -> str | None:
    found = []
    for fold, own in answers.groupby("fold"):
        if never := class_scores.never_predicted(
            *(own[key].value_counts().to_dict() for key in ("label", "predicted"))
        ):
            found.append(f"{some(never, 3)} in {fold}")
    return f"{pipeline} never predicts {'; '.join(found[:2])}{' and more' * (len(found) > 2)}." if found else None


def _pictures(results: Results, answers: pd.DataFrame, caption: str) -> list[Picture]:
    """The most confident of each domain in turn."""
    pictures, ranked = [], answers.sort_values("confidence", ascending=False, kind="stable").to_dict("records")
    for answer in in_turns(ranked, lambda answer: answer["fold"])[:GALLERY]:
        record = results.trained[answer["run"]]
        root = data.parent if (data := Path(record["data_folder"])).is_file() else data
        pictures.append(picture(root, answer["path"], caption.format_map(answer), Reading.of(record["settings"])))
    return pictures


def _advice(pipeline: str, answers: pd.DataFrame) -> list[str]:
    recalls = answers.groupby(["fold", "label"])["right"].agg(["mean", "size"])
    means = recalls["mean"].groupby("fold").mean().sort_values()
    reached = " to ".join(f"{means[fold]:.1%} on {fold}" for fold in dict.fromkeys(means.index[[0, -1]]))
    trust = f"On a domain that it has not seen, {pipeline} has a balanced accuracy of {reached}, with its first seed."
    lines = [f"{trust} A new domain may be harder."]
    fold, label = recalls["mean"].idxmin()
    if len(wrong := answers.query("fold == @fold and label == @label and not right")["predicted"]):
        found = f"finds {recalls.loc[(fold, label), 'mean']:.0%} of {recalls.loc[(fold, label), 'size']} images"
        lines.append(
            f"It fails most on {label} in {fold}, where it {found}; its commonest mistake is {wrong.mode()[0]}."
        )
    return [*lines, NEXT]


def find(results: Results, reference: str, adapted: str | None) -> Mistakes:
    answers = {name: own for name in (reference, adapted) if name and len(own := _answers(results, name))}
    if reference not in answers:
        return Mistakes(
            [], {}, None, ["Recall, confusions and mistakes need the tta/*.npz files, which are not here."], []
        )
    before = answers[reference]
    caption = "{label}, taken for {predicted} ({confidence:.0%})"
    chosen = {f"Confident mistakes of {reference}": (before[~before["right"]], caption)}
    if adapted in answers:
        both = answers[adapted].merge(before, on=["run", "path"], suffixes=("", "_before"))
        fixed, broken = both[both["right"] > both["right_before"]], both[both["right"] < both["right_before"]]
        chosen[f"{adapted} fixed {len(fixed)} images"] = fixed, "{label}, no longer {predicted_before}"
        chosen[f"{adapted} broke {len(broken)} images"] = broken, "{label}, now taken for {predicted}"
    galleries = {title: _pictures(results, own, caption) for title, (own, caption) in chosen.items() if len(own)}
    absent = any(one.address is None for own in galleries.values() for one in own)
    notes = ["Some images are not where they were in training, so the galleries give their names alone."] * absent
    usual = adapted if adapted in answers and adapted.endswith("/auto") else reference  # what a user would get
    shown = [_recall(answers), _confusion(reference, before)]
    return Mistakes(shown, galleries, _never_predicted(reference, before), notes, _advice(usual, answers[usual]))
