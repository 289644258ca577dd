"""What a few labels from the new site are used for: choosing among auto's candidates, correcting, and measuring."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count as count_from
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from styledg import auto, evidence, files, manifest
from styledg.adapt import T3A, Method
from styledg.auto import Auto, Rule
from styledg.cache import Stream
from styledg.errors import UserError, some, warn
from styledg.evidence import Evidence
from styledg.runs import Record

MARGIN = 1.0  # standard deviations by which a candidate has to beat auto's own choice on the labelled images
FOLDS = 5
UNLABELLED = 4096  # images that take part beside the labelled ones


class LabelFit:
    """`seen` is a site's evidence, and `probs` what its mode predicted without labels."""

    def __init__(self, method: Method, seen: Evidence, probs: Tensor, unfamiliar: Tensor) -> None:
        self.auto = method if isinstance(method, Auto) else None
        self.flat = isinstance(method, T3A)  # a softmax of bare cosines
        self.seen = seen if self.auto else seen | {"plain": probs}  # any other mode is taken as it is
        self.familiar = torch.arange(len(probs))[~unfamiliar][: self.auto.anchors if self.auto else UNLABELLED]
        self.candidates: list[tuple[Rule, int]] = [(Rule(), 0)]
        if self.auto:
            anchors = self.auto.fitted_on(seen)
            self.candidates = self.auto.candidates(anchors)
            finished = (self.auto.finished(rule, anchors, count) for rule, count in self.candidates)
            self.answers = torch.stack([rule(seen).argmax(1) for rule in finished])

    def choose(self, rows: Tensor, labels: Tensor) -> tuple[Rule, int]:
        """By a sign test on the images where a candidate and the first differ."""
        if not self.auto:
            return self.candidates[0]
        lead = (self.answers[:, rows] == labels).float() - (self.answers[0, rows] == labels).float()
        clear = lead.sum(1) - MARGIN * lead.abs().sum(1).sqrt()
        return self.candidates[int(clear.argmax())]

    def fit(self, rows: Tensor, labels: Tensor) -> Rule:
        if not len(rows):
            return self.auto.rule if self.auto else Rule()
        rule, count = self.choose(rows, labels)
        seen = evidence.rows(self.seen, torch.cat([rows, self.familiar[~torch.isin(self.familiar, rows)]]))
        if self.flat:
            rule = rule.then("calibration", auto.Temper(auto.PROTOTYPE_SHARPNESS))
        rule = rule.then("labels", auto.Correct.fit(rule(seen), rule.directions(seen), labels))
        return self.auto.finished(rule, seen, count, labels) if self.auto else rule

    def cross_validated(self, rows: Tensor, labels: Tensor) -> Tensor:
        """Whether each labelled image is right when choice and correction are made without its fold's labels."""
        right, fold = torch.empty(len(rows), dtype=torch.bool), torch.arange(len(rows)) % FOLDS
        for held_out in (fold == number for number in fold.unique()):
            rule = self.fit(rows[~held_out], labels[~held_out])
            right[held_out] = rule(evidence.rows(self.seen, rows[held_out])).argmax(1) == labels[held_out]
        return right


STEPS = 20
GROWTH = 1.1  # from one sample to the next, of those that are tried for the advice


def upper_bound(errors: float, count: float, confidence: float) -> float:
    """Clopper-Pearson, one-sided."""
    from scipy.special import betaincinv

    return float(betaincinv(errors + 1, count - errors, confidence)) if errors < count else 1.0


def interval(right: int, count: int, confidence: float) -> tuple[float, float]:
    """Clopper-Pearson, two-sided."""
    each = (1 + confidence) / 2
    return 1 - upper_bound(count - right, count, each), upper_bound(right, count, each)


def labels_needed(max_error: float, confidence: float) -> int:
    """About the fewest that can certify anything in a large folder: all of them have to be right."""
    return math.ceil(math.log(1 - confidence) / math.log(1 - max_error))


def labels_for_fitting(count: int, max_error: float, confidence: float) -> int:
    """How many can be spared from certifying."""
    return max(0, count - 2 * labels_needed(max_error, confidence)) // 3


def labels_in_all(certifying: int, max_error: float, confidence: float) -> int:
    """How many it takes for so many to be left for certifying."""
    return next(n for n in count_from(certifying) if n - labels_for_fitting(n, max_error, confidence) >= certifying)


def _accepted(sizes: np.ndarray, counts: np.ndarray, errors: np.ndarray, max_error: float, confidence: float) -> int:
    """The start depends on the counts alone. It leaves room for an error or two, where there are labels enough."""
    from scipy.stats import hypergeom

    too_many = np.floor(max_error * (sizes - counts) + 1e-9) + 1
    passed, could = (
        (counts == sizes) | (hypergeom.cdf(found, sizes, too_many, counts) <= 1 - confidence) for found in (errors, 0)
    )
    roomy = counts >= 2 * labels_needed(max_error, confidence)
    start = int(np.argmax(roomy if roomy.any() else could & (counts > 0)))
    last = start + int(np.cumprod(passed[start:]).sum()) - 1
    saves_review = counts[last] < sizes[last] or last == STEPS - 1  # labelled images need none in any case
    return int(sizes[last]) if last >= start and saves_review else 0


def certify(ranks: np.ndarray, wrong: np.ndarray, images: int, max_error: float, confidence: float) -> Record:
    """`ranks` are the sample's places among `images`, the most certain first. `accepted` images need no review."""
    sizes = np.arange(1, STEPS + 1) * images // STEPS
    inside = ranks[None] < sizes[:, None]
    counts, errors = inside.sum(1), (inside & wrong).sum(1)
    accepted = _accepted(sizes, counts, errors, max_error, confidence)
    found = {
        "max_error": max_error,
        "confidence": confidence,
        "labels": len(ranks),
        "accepted": accepted,
        "more_labels": None,
    }
    total = max(len(ranks), 1)
    while not accepted and (total := math.ceil(total * GROWTH)) < images / 2:  # beyond that, review is no more work
        scale = total / max(len(ranks), 1)
        more = np.minimum(np.round(counts * scale), sizes) if len(ranks) else sizes * total // images
        if _accepted(sizes, more, np.round(errors * scale), max_error, confidence) > more[-1]:
            found["more_labels"] = total - len(ranks)
            break
    return found


def sample_order(stream: Stream, seed: int) -> list[int]:
    """The readable images, shuffled by their names: the stream's own order keeps copies together, and picks anchors."""
    return sorted(stream.readable, key=lambda index: files.digest([seed, "sample", stream.names[index]]))


def read_labels(table: Path, stream: Stream, classes: Sequence[str]) -> dict[int, int]:
    """The class of each labelled image, both by their numbers. A row without a label is passed over."""
    rows = manifest.labelled_files(table, stream.folder, ())
    number = {name: index for index, name in enumerate(stream.names)}
    if outside := [f"line {line} ({path})" for path, (line, _) in rows.items() if path not in number]:
        raise UserError(f"{table} names files that are not among the images to predict: {some(outside)}. Remove them.")
    fitting = defaultdict(list)
    for index, name in enumerate(classes):
        fitting[manifest.spelling(name)].append(index)
    labels, unknown = {}, []
    for path, (line, cells) in rows.items():
        if text := cells["label"]:
            found = [classes.index(text)] if text in classes else fitting[manifest.spelling(text)]
            if len(found) == 1:
                labels[number[path]] = found[0]
            else:
                unknown.append(f"'{text}' (line {line})")
    if unknown:
        raise UserError(
            f"{table} has classes that the model lacks: {some(unknown)}.\n"
            f"Choose from {some(list(classes), 40)}, or leave the label empty."
        )
    if not labels:
        raise UserError(f"{table} has no labels. Fill in its column `label`.")
    if empty := len(rows) - len(labels):
        warn(f"{empty} rows of {table} have no label; if they are the hard images, the measured accuracy is too high")
    return labels


def write_sample(table: Path, names: Sequence[str], known: Mapping[str, str]) -> None:
    """Predictions are not shown, so that they cannot sway the labels."""
    files.write_csv(table, [("path", "label"), *((name, known.get(name, "")) for name in names)])
