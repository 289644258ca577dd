"""What went wrong, class by class and image by image, for the reference pipeline and its best adaptation."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loading.images import UnreadableImage, decode
from plumbing import files
from plumbing.errors import some
from plumbing.runs import Run
from reporting import diagnosis
from reporting.collect import Results
from reporting.render import Cell, Number, Table
from reporting.site_page import thumbnail

MOST_RECALLS = 40  # classes in the table
MOST_IN_MATRIX = 12  # classes; with more, the worst pairs are listed
WORST_PAIRS = 15
GALLERY = 18  # images


class Answer(NamedTuple):
    run: Run
    path: str
    label: str
    predicted: str
    confidence: float

    @property
    def right(self) -> bool:
        return self.label == self.predicted


class Picture(NamedTuple):
    path: str
    caption: str
    address: str | None  # None where the file is not at hand


@dataclass(frozen=True)
class Mistakes:
    tables: list[Table]
    galleries: dict[str, list[Picture]]
    warning: str | None  # a sentence for the finding
    notes: list[str]


def _answers(results: Results, pipeline: str) -> list[Answer]:
    """Of each domain's first run that still has its predictions."""
    found: dict[str, list[Answer]] = {}
    rows = results.frame[results.frame["pipeline"] == pipeline]
    for run, domain, mode, summary in zip(rows["run"], rows["domain"], rows["mode"], rows["summary"]):
        plain = mode == "plain"  # every mode's file holds that too
        path = run.folder / "tta" / f"{summary.get('mode') or summary['taken_from']}.npz"
        if domain not in found and path.exists():
            saved = files.read_npz(path)
            probs, classes = saved["plain_probs" if plain else "probs"], saved["classes"]
            columns = saved["paths"], classes[saved["labels"]], classes[probs.argmax(1)], probs.max(1)
            found[domain] = [Answer(run, *cells) for cells in zip(*(column.tolist() for column in columns))]
    return [answer for own in found.values() for answer in own]


def _by_fold(answers: list[Answer]) -> dict[str, list[Answer]]:
    found = defaultdict(list)
    for answer in answers:
        found[answer.run.fold].append(answer)
    return found


def _recall(answers: dict[str, list[Answer]]) -> Table:
    columns = {}
    for pipeline, own in answers.items():
        for fold, part in _by_fold(own).items():
            images, right = Counter(a.label for a in part), Counter(a.label for a in part if a.right)
            name = fold if len(answers) == 1 else f"{fold}, {pipeline.rpartition('/')[2]}"
            columns[fold, name] = {label: 100 * right[label] / count for label, count in images.items()}
    ordered = dict(sorted(columns.items(), key=lambda item: item[0][0]))
    labels = sorted({label for recalls in ordered.values() for label in recalls})
    labels.sort(key=lambda label: float(np.mean([own[label] for own in ordered.values() if label in own])))
    rows: list[list[Cell]] = [
        [label, *(Number(own[label], spec=".0f") if label in own else None for own in ordered.values())]
        for label in labels[:MOST_RECALLS]
    ]
    shown = f"The {len(rows)} worst of {len(labels)} classes" if len(rows) < len(labels) else "The worst class first"
    notes = [f"Percent, for {' and '.join(answers)} with each domain's first seed. {shown}."]
    return Table("recall", "Recall per class", ["class", *(name for _, name in ordered)], rows, notes)


def _confusion(pipeline: str, answers: list[Answer]) -> Table:
    pairs, images = Counter((a.label, a.predicted) for a in answers), Counter(a.label for a in answers)
    classes = sorted({name for pair in pairs for name in pair})
    note = f"{pipeline}, all held-out domains together, with each one's first seed."
    if len(classes) <= MOST_IN_MATRIX:
        rows: list[list[Cell]] = [[label, *(pairs[label, other] for other in classes)] for label in classes]
        notes = [f"Rows are true classes, and columns predicted ones. {note}"]
        return Table("confusion", "Confusion matrix", ["true class", *classes], rows, notes, shaded=True)
    rows = [
        [label, other, count, Number(100 * count / images[label], spec=".0f")]
        for (label, other), count in pairs.most_common()
        if label != other
    ]
    header = ["true class", "taken for", "images", "% of the class"]
    return Table("confusion", "The most confused classes", header, rows[:WORST_PAIRS], [note], needs="A mistake")


def _never_predicted(pipeline: str, answers: list[Answer]) -> str | None:
    found = []
    for fold, own in _by_fold(answers).items():
        images, given = Counter(a.label for a in own), Counter(a.predicted for a in own)
        if never := diagnosis.never_predicted(images, given):
            found.append(f"{some(never, 3)} in {fold}")
    return f"{pipeline} never predicts {'; '.join(found[:2])}{' and more' * (len(found) > 2)}." if found else None


def _pictures(results: Results, captioned: list[tuple[Answer, str]]) -> list[Picture]:
    """The first of each domain in turn."""
    turns: Counter[str] = Counter()
    ranked = []
    for position, (answer, _) in enumerate(captioned):
        turns[answer.run.fold] += 1
        ranked.append((turns[answer.run.fold], position))
    pictures = []
    for answer, caption in (captioned[position] for _, position in sorted(ranked)[:GALLERY]):
        record = results.trained[answer.run]
        root = Path(record.get("data_folder", ""))
        try:
            path = (root.parent if root.is_file() else root) / answer.path
            address = thumbnail(decode(path, record["settings"]["intensity"])[0])
        except UnreadableImage:
            address = None
        pictures.append(Picture(answer.path, caption, address))
    return pictures


def find(results: Results, reference: str, adapted: str | None) -> Mistakes:
    answers = {name: own for name in (reference, adapted) if name and (own := _answers(results, name))}
    if reference not in answers:
        return Mistakes([], {}, None, ["Recall, confusions and mistakes need the tta/*.npz files, which are not here."])
    before = answers[reference]
    wrong = sorted((answer for answer in before if not answer.right), key=lambda answer: -answer.confidence)
    captioned = {
        f"Confident mistakes of {reference}": [
            (a, f"{a.label}, taken for {a.predicted} ({a.confidence:.0%})") for a in wrong
        ]
    }
    if adapted in answers:
        earlier = {(answer.run, answer.path): answer for answer in before}
        later = sorted(answers[adapted], key=lambda answer: -answer.confidence)
        changed = [(a, old) for a in later if (old := earlier.get((a.run, a.path))) and old.right != a.right]
        fixed = [(a, f"{a.label}, no longer {old.predicted}") for a, old in changed if a.right]
        broken = [(a, f"{a.label}, now taken for {a.predicted}") for a, _ in changed if not a.right]
        captioned |= {f"{adapted} fixed {len(fixed)} images": fixed, f"{adapted} broke {len(broken)} images": broken}
    galleries = {title: _pictures(results, own) for title, own in captioned.items() if own}
    absent = any(picture.address is None for own in galleries.values() for picture in own)
    notes = ["Some images are not where they were in training, so the galleries give their names alone."] * absent
    tables = [_recall(answers), _confusion(reference, before)]
    return Mistakes(tables, galleries, _never_predicted(reference, before), notes)
