"""What a labelled sample shows about the choice of a threshold: the ROC curve, a table, and errors against review."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from styledg.report.render import Cell, Table
from styledg.runtime.runs import Record
from styledg.site.fitted import Site
from styledg.site.labels.answers import LACKING
from styledg.site.labels.measure import share
from styledg.site.output.wording import percent

THRESHOLDS = 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9
REVIEWED_SHARES = 0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7
MOST_CLASSES = 12  # in a confusion matrix

Points = list[tuple[float, float]]  # (x, y), each from 0 to 1


class Chart(NamedTuple):
    title: str
    x_label: str
    y_label: str
    line: Points
    band: Points  # the outline of the interval around it
    marker: tuple[float, float] | None
    note: str
    diagonal: bool = False


@dataclass(frozen=True)
class Cases:
    """The measured sample. No prediction here has had its own label."""

    classes: list[str]
    truth: np.ndarray
    predicted: np.ndarray
    probs: np.ndarray
    positive: int
    confidence: float

    @staticmethod
    def of(measured: Record) -> "Cases":
        cases = measured["cases"]
        arrays = (np.array(cases[name]) for name in ("truth", "predicted", "probs"))
        return Cases(list(measured["by_class"]), *arrays, cases["positive"], measured["confidence"])  # type: ignore[call-arg, arg-type]

    @property
    def is_positive(self) -> np.ndarray:
        return self.truth == self.positive

    @property
    def has_both(self) -> bool:
        return bool(self.is_positive.any() and not self.is_positive.all())

    def share_of(self, hits: np.ndarray) -> Record | None:
        return share(int(hits.sum()), len(hits), self.confidence)

    def named_from(self, threshold: float) -> np.ndarray:
        return self.probs[:, self.positive] >= threshold


def roc(cases: Cases) -> Chart:
    """The band joins the corners of each threshold's exact intervals of sensitivity and of false alarms."""
    line, upper, lower = [], [], []
    for threshold in [np.inf, *np.unique(cases.probs[:, cases.positive])[::-1]]:
        named = cases.named_from(threshold)
        found = cases.share_of(named[cases.is_positive])
        false_alarms = cases.share_of(named[~cases.is_positive])
        assert found and false_alarms
        line.append((false_alarms["value"], found["value"]))
        upper.append((false_alarms["low"], found["high"]))
        lower.append((false_alarms["high"], found["low"]))
    in_use = cases.predicted == cases.positive
    marker = float(in_use[~cases.is_positive].mean()), float(in_use[cases.is_positive].mean())
    title = f"ROC curve for {cases.classes[cases.positive]}"
    note = "The dot is the threshold in use, the shade holds the intervals, and the dashes are chance."
    band = [(0.0, 0.0), *upper, (1.0, 1.0), *lower[::-1]]
    return Chart(title, "false alarms (1 - specificity)", "sensitivity", line, band, marker, note, diagonal=True)


def thresholds(cases: Cases, site: Site) -> Table:
    in_use = site.favoured[1] if site.favoured else 0.5 if len(cases.classes) == 2 else None
    rows: list[list[Cell]] = []
    for threshold in sorted({*THRESHOLDS, in_use or THRESHOLDS[0]}):
        named = cases.named_from(threshold)
        right = named == cases.is_positive
        among = cases.is_positive, ~cases.is_positive, named, ~named
        label = f"{threshold:.3g} (in use)" if threshold == in_use else f"{threshold:g}"
        rows.append([label, *(percent(cases.share_of(right[chosen])) for chosen in among)])
    header = [
        "from a probability of",
        "sensitivity",
        "specificity",
        "positive predictive value",
        "negative predictive value",
    ]
    note = (
        "The predictive values hold at the sample's share of the class. A threshold that is picked from this table "
        "will do a little worse on new images than it does here."
    )
    return Table(
        "thresholds", f"If {cases.classes[cases.positive]} were named from another threshold", header, rows, [note]
    )


def errors_against_review(cases: Cases, site: Site) -> Chart:
    uncertainty = site.uncertainty_of(torch.tensor(cases.probs)).numpy()
    wrong = (cases.predicted != cases.truth)[uncertainty.argsort(stable=True)]  # from the most certain up
    line, upper, lower = [], [], []
    for reviewed in REVIEWED_SHARES:
        errors = cases.share_of(wrong[: max(1, round((1 - reviewed) * len(wrong)))])
        assert errors
        line.append((reviewed, errors["value"]))
        upper.append((reviewed, errors["high"]))
        lower.append((reviewed, errors["low"]))
    note = "What remains wrong if a person reviews the least certain images first."
    return Chart(
        "Errors against review", "share reviewed", "errors among the others", line, upper + lower[::-1], None, note
    )


def confusion(cases: Cases) -> Table:
    """With many classes, only those that the sample has most of, and what they were taken for."""
    present, counts = np.unique(cases.truth, return_counts=True)
    true_classes = sorted(present[np.argsort(-counts, stable=True)][:MOST_CLASSES].tolist())
    columns = range(len(cases.classes))
    if len(columns) > MOST_CLASSES:
        columns = np.unique(cases.predicted[np.isin(cases.truth, true_classes)]).tolist()
    rows: list[list[Cell]] = []
    for true in true_classes:
        name = "another class" if true == LACKING else cases.classes[true]
        rows.append([name, *(int(((cases.truth == true) & (cases.predicted == column)).sum()) for column in columns)])
    header = ["label \\ prediction", *(cases.classes[column] for column in columns)]
    return Table("confusion", "Confusion matrix of the sample", header, rows, shaded=True)
