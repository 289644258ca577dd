"""The verdict on a site, in a few plain lines."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from styledg import auto, evidence, metrics
from styledg.adapt import Method
from styledg.banks import Profile
from styledg.labels import LabelFit, certify, interval, labels_for_fitting, labels_in_all
from styledg.predictor import Survey
from styledg.runs import Record

# By how much the estimated accuracy missed, over the whole targets of results/auto.
MEAN_ERROR, WORST_ERROR = 0.04, 0.16

FEWEST_FOR_COLLAPSE = 10  # images
COLLAPSED_SHARE = 0.9
EXPECTED_IMAGES = 3  # in a class, by the sources' shares, before its absence says anything
LISTED = 6  # classes
NEAR, FAR = 0.25, 0.75  # shares of the images that lie beyond 95% of source validation


def _shares(counts: Mapping[str, int]) -> dict[str, float]:
    total = sum(counts.values())
    return {name: count / total for name, count in counts.items()}


def collapsed(found: Record) -> bool:
    """One class takes nearly all, which it did not in training; or half of the expected classes never come."""
    counts = found["class_counts"]
    total, here, there = (
        sum(counts.values()),
        _shares(counts),
        _shares(found["source_class_counts"] or dict.fromkeys(counts, 1)),
    )
    top = max(here, key=lambda name: here[name])
    expected = [name for name in counts if total * there[name] >= EXPECTED_IMAGES]
    absent = [name for name in expected if not counts[name]]
    taken_over = here[top] == 1 or there[top] < COLLAPSED_SHARE - 0.1 < COLLAPSED_SHARE <= here[top]
    return total >= FEWEST_FOR_COLLAPSE and (taken_over or 0 < len(expected) <= 2 * len(absent))


def _distance(found: Record) -> str | None:
    def words(share: float, what: str) -> str:
        how = "near the sources" if share <= NEAR else "some way off" if share <= FAR else "far from the sources"
        return f"{how} in {what} ({share:.0%})"

    shares = {"style": found["far_share"], "content": found["unlike_share"]}
    parts = [words(share, what) for what, share in shares.items() if share is not None]
    return f"Site: {', '.join(parts)}. That many images lie where 5% of source validation do." if parts else None


def _classes(found: Record) -> str:
    counts, there = found["class_counts"], found["source_class_counts"]
    here, names = _shares(counts), sorted(counts, key=lambda name: -counts[name])
    before = {name: f"; {share:.0%} in training" for name, share in _shares(there).items()} if there else {}
    listed = ", ".join(f"{name} {counts[name]} ({here[name]:.0%}{before.get(name, '')})" for name in names[:LISTED])
    return f"Predicted: {listed}" + (f", and {len(names) - LISTED} rarer classes." if len(names) > LISTED else ".")


def _promise(found: Record, marked: int) -> str:
    aim = f"{100 * found['max_error']:g}% errors at {100 * found['confidence']:g}% confidence"
    if found["accepted"]:
        return f"After a review of {marked} images, the rest has at most {aim}, if the labelled sample was random."
    advice = (
        f"About {found['more_labels']} more labels may do"
        if found["more_labels"]
        else "More labels are unlikely to help"
    )
    return f"At most {aim} is not achievable on {found['labels']} labels, so all is marked for review. {advice}."


def lines(found: Record, marked: int) -> Iterator[str]:
    if distance := _distance(found):
        yield distance
    yield _classes(found)
    if found["collapsed"]:
        yield (
            "Warning: the predictions have collapsed onto few classes. Either the folder holds just those, or the "
            "model fails here. Check a --sample; if you know better, pass --class-shares."
        )
    if found["unfamiliar"]:
        yield f"{found['unfamiliar']} images are unlike the training data: they are marked, and not sampled."
    but = ", unfamiliar ones aside" if found["unfamiliar"] else ""
    if measured := found.get("measured"):
        scope = " A --sample holds no unfamiliar images, and says nothing of them." if found["unfamiliar"] else ""
        yield (
            f"Measured accuracy: {measured['accuracy']:.0%} ({100 * measured['confidence']:g}% interval "
            f"{measured['low']:.0%} to {measured['high']:.0%}) on {measured['labels']} labelled images, "
            f"each predicted without its label. Used: {measured['choice']}.{scope}"
        )
    elif (estimate := found["estimated_accuracy"]) is not None:
        doubt = " Do not trust it after a collapse." if found["collapsed"] else ""
        yield (
            f"Estimated accuracy: {estimate:.0%}, without labels{but}. For auto on whole test sites this was off by "
            f"{100 * MEAN_ERROR:.0f} points on average and by up to {100 * WORST_ERROR:.0f}.{doubt}"
        )
    if found["unfamiliar"] is None:
        yield "No estimate and no unfamiliar images: the run has no profile. extract_stats.py --overwrite adds one."
    if certificate := found.get("certificate"):
        yield _promise(certificate, marked)


@dataclass(frozen=True)
class Assessment:
    """By image, in the order of the survey."""

    probs: np.ndarray
    uncertainty: np.ndarray
    review: np.ndarray
    labelled: np.ndarray
    unfamiliar: np.ndarray | None  # None: the run has no profile to tell by
    familiarity_order: np.ndarray  # the least familiar first
    verdict: Record


def estimate_accuracy(method: Method, survey: Survey, profile: Profile, familiar: Tensor) -> float:
    """The mean calibrated probability of the predicted class. Other modes than auto borrow the plain prediction's."""
    probs = torch.from_numpy(survey.probs)
    calibrated, plain = probs, survey.evidence["plain"]
    if not isinstance(method, auto.Auto):
        calibrated = auto.Temper.fit(profile.validation["plain"], profile.labels)(plain, plain)
    return float(calibrated.gather(1, probs.argmax(1, keepdim=True))[familiar].mean())


def _against_sources(method: Method, survey: Survey) -> tuple[Record, Tensor, Tensor]:
    """Also each image's likeness to the training images, and whether it is unfamiliar."""
    engine, seen, count = method.engine, survey.evidence, len(survey.probs)
    found: Record = {"far_share": None, "unlike_share": None, "unfamiliar": None, "source_class_counts": None}
    found |= {"estimated_accuracy": None, "estimated_accuracy_error": None}
    if engine.bank:
        found["far_share"] = auto.far_share(seen, engine.bank)
    if (profile := engine.profile) is None:
        return found, torch.zeros(count), torch.zeros(count, dtype=torch.bool)
    likeness = evidence.likeness(seen, profile)
    limits = evidence.limits(likeness, profile)
    marked = likeness < min(limits)
    found |= {
        "unlike_share": float((likeness < limits[0]).float().mean()),
        "unfamiliar": int(marked.sum()),
        "source_class_counts": dict(zip(engine.classes, profile.class_counts.tolist())),
        "estimated_accuracy": estimate_accuracy(method, survey, profile, ~marked | marked.all()),
        "estimated_accuracy_error": MEAN_ERROR,
    }
    return found, likeness, marked


def _with_labels(
    method: Method,
    survey: Survey,
    marked: Tensor,
    labels: Mapping[int, int],
    max_error: float | None,
    confidence: float,
) -> tuple[np.ndarray, np.ndarray, Record]:
    """The probabilities, which images a promise leaves to review, and what was measured."""
    rows = torch.tensor(list(labels))
    truth = torch.tensor([labels[row] for row in rows.tolist()])
    fitted = len(rows) if max_error is None else labels_for_fitting(len(rows), max_error, confidence)
    fitting = LabelFit(method, survey.evidence, torch.from_numpy(survey.probs), marked)
    rule = fitting.fit(rows[:fitted], truth[:fitted])
    probs, doubtful = rule(fitting.seen), np.zeros(len(marked), bool)
    right = fitting.cross_validated(rows, truth) if max_error is None else (probs.argmax(1)[rows] == truth)[fitted:]
    low, high = interval(int(right.sum()), len(right), confidence)
    choice = rule.name if fitting.auto else "the mode" + " + labels" * bool(fitted)
    accuracy = int(right.sum()) / len(right)
    measured = {
        "accuracy": accuracy,
        "low": low,
        "high": high,
        "confidence": confidence,
        "labels": len(right),
        "fitted": fitted,
        "choice": choice,
    }
    found: Record = {"measured": measured}
    if max_error is not None:
        open_rows = np.flatnonzero(~marked.numpy() & ~np.isin(np.arange(len(marked)), rows[:fitted].numpy()))
        ranked = open_rows[np.argsort(metrics.one_minus_top(probs.numpy())[open_rows], kind="stable")]
        rank = np.full(len(marked), -1)
        rank[ranked] = np.arange(len(ranked))
        sample = rank[rows[fitted:].numpy()]
        found["certificate"] = certify(
            sample[sample >= 0], ~right.numpy()[sample >= 0], len(ranked), max_error, confidence
        )
        if more := found["certificate"]["more_labels"]:
            found["certificate"]["more_labels"] = labels_in_all(len(right) + more, max_error, confidence) - len(rows)
        doubtful[ranked[found["certificate"]["accepted"] :]] = True
    probs[rows] = F.one_hot(truth, probs.shape[1]).to(probs)
    return probs.numpy(), doubtful, found


def assess(
    method: Method, survey: Survey, labels: Mapping[int, int], max_error: float | None, confidence: float
) -> Assessment:
    """`labels` gives a class for some of the survey's rows, in a random order. They get it, and need no review."""
    verdict, likeness, marked = _against_sources(method, survey)
    probs, uncertainty, doubtful = survey.probs, survey.uncertainty, marked.numpy()
    labelled = np.isin(np.arange(len(probs)), list(labels))
    if labels:
        probs, uncertified, measured = _with_labels(method, survey, marked, labels, max_error, confidence)
        uncertainty = np.where(doubtful & ~labelled, 1, metrics.one_minus_top(probs))
        doubtful = (doubtful | uncertified) & ~labelled
        verdict |= measured
    classes = method.engine.classes
    verdict["class_counts"] = dict(zip(classes, np.bincount(probs.argmax(1), minlength=len(classes)).tolist()))
    verdict["collapsed"] = collapsed(verdict)
    verdict["verdict"] = "\n".join(lines(verdict, int(doubtful.sum())))
    unfamiliar = None if verdict["unfamiliar"] is None else marked.numpy()
    return Assessment(
        probs, uncertainty, doubtful, labelled, unfamiliar, likeness.argsort(stable=True).numpy(), verdict
    )
