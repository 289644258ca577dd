"""What a labelled sample shows about the choice of a threshold: the ROC curve, a table, and errors against review."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from styledg.report.render import Cell, Table
from styledg.site.fitted import NEVER, Site
from styledg.site.labels.answers import LACKING
from styledg.site.labels.measure import Cases
from styledg.site.output.wording import percent
from styledg.site.steps import Rule

THRESHOLDS = 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9
REVIEWED_SHARES = 0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7
ROC_POINTS = 100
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


def named_from(cases: Cases, threshold: float) -> Cases:
    """With the answers that --threshold would give."""
    site = Site(Rule(), positive_class=cases.positive, threshold=threshold)
    return replace(cases, predicted=site.decide(torch.from_numpy(cases.probs)).numpy())


def roc(cases: Cases) -> Chart:
    """The band joins the corners of each threshold's intervals of sensitivity and of false alarms."""
    scores = np.unique(np.quantile(cases.probs[:, cases.positive], np.linspace(0, 1, ROC_POINTS), method="lower"))
    line, upper, lower = [], [], []
    for decided in [cases, *(named_from(cases, threshold) for threshold in [NEVER, *scores[::-1].tolist()])]:
        found = decided.recall(cases.positive)
        cleared = decided.specificity()
        assert found and cleared
        line.append((1 - cleared["value"], found["value"]))
        upper.append((1 - cleared["high"], found["high"]))
        lower.append((1 - cleared["low"], found["low"]))
    title = f"ROC curve for {cases.classes[cases.positive]}"
    note = "The dot is the threshold in use, the shade holds the intervals, and the dashes are chance."
    band = [(0.0, 0.0), *upper[1:], (1.0, 1.0), *lower[:0:-1]]
    return Chart(title, "false alarms (1 - specificity)", "sensitivity", line[1:], band, line[0], note, diagonal=True)


def thresholds(cases: Cases, site: Site) -> Table:
    choices = {f"{threshold:g}": named_from(cases, threshold) for threshold in THRESHOLDS}
    in_use = "the likeliest class" if site.positive_class is None else f"{site.threshold:.3g}"
    choices[f"in use: {in_use}"] = cases
    rows: list[list[Cell]] = []
    for label, decided in choices.items():
        figures = decided.recall(cases.positive), decided.specificity(), decided.precision(cases.positive)
        rows.append([label, *map(percent, figures), percent(decided.negative_predictive_value())])
    header = [
        "from a probability of",
        "sensitivity",
        "specificity",
        "positive predictive value",
        "negative predictive value",
    ]
    note = (
        "The predictive values hold at the sample's share of the class. A threshold that is picked from this table "
        "will do a little worse on new images than it does here. --threshold CLASS=P puts a row into effect."
    )
    return Table(
        "thresholds", f"If {cases.classes[cases.positive]} were named from another threshold", header, rows, [note]
    )


def errors_against_review(cases: Cases, site: Site) -> Chart:
    uncertainty = site.uncertainty_of(torch.tensor(cases.probs)).numpy()
    ranks = uncertainty.argsort(stable=True).argsort()  # from the most certain up
    line, upper, lower = [], [], []
    for reviewed in REVIEWED_SHARES:
        if right := cases.accuracy(ranks < round((1 - reviewed) * len(ranks))):
            line.append((reviewed, 1 - right["value"]))
            upper.append((reviewed, 1 - right["low"]))
            lower.append((reviewed, 1 - right["high"]))
    note = "What remains wrong if a person reviews the least certain images first."
    return Chart(
        "Errors against review", "share reviewed", "errors among the others", line, upper + lower[::-1], None, note
    )


def confusion(cases: Cases) -> Table:
    """With many classes, only those that the sample has most of, and what they were taken for."""
    present, counts = np.unique(cases.truth[cases.known], return_counts=True)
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
