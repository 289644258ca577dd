"""A verdict in plain sentences. Only `next_command` names flags, so that a clinician can read the rest."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from styledg.runtime.errors import some
from styledg.runtime.runs import Record
from styledg.site import fitted
from styledg.site.labels.measure import beats_chance
from styledg.site.labels.sample import FEWEST
from styledg.site.verdict import Status, Verdict

LISTED = 6  # classes in a sentence
USUAL_SHARE = 0.05  # of source validation counts as unusual, by the way in which that is defined
NOTEWORTHY_SHARE = 0.25

REASONS = {
    fitted.EMPTY: "blank or noise",
    fitted.CLIPPED: "beyond the site's range of pixel values, as from a scanner with more bits",
    fitted.TOO_DIM: "far under the site's range of pixel values, as from a scanner with fewer bits",
    fitted.UNFAMILIAR: "unlike the training images and the rest of the site",
    fitted.DISPUTED: "classified differently by the two readings",
    fitted.BORDERLINE: "so near a threshold that another processor might answer otherwise",
    fitted.UNCERTAIN: "too uncertain",
}


def percent(share: Record | None) -> str | None:
    return f"{share['value']:.0%} ({share['low']:.0%} to {share['high']:.0%})" if share else None


def accuracy_of(measured: Record) -> Record:
    return {"value": measured["accuracy"], "low": measured["low"], "high": measured["high"]}


def headline(verdict: Verdict) -> str:
    measured = verdict.in_force
    if verdict.status is Status.CHANGED:
        assert verdict.drift
        return f"Changed since fitting: {verdict.drift.what}. What was measured then no longer holds."
    if measured is None:
        return "Needs labels: the accuracy is unknown, and only a random sample of labels can tell it."
    balanced = percent(measured["balanced_accuracy"])
    chance = f"guessing gets {1 / len(measured['by_class']):.0%}"
    if verdict.status is Status.CHANCE:
        return f"No better than chance: the balanced accuracy is {balanced}, and {chance}. Do not use these answers."
    if measured["missing_classes"]:
        return f"Needs labels: the sample has no {some(measured['missing_classes'])}, whose recall is unknown."
    if not beats_chance(measured):
        return f"Needs labels: a balanced accuracy of {balanced} may be no better than chance, since {chance}."
    return f"Ready, if a balanced accuracy of {balanced} is good enough for your use."


def next_step(verdict: Verdict) -> str:
    if verdict.status is Status.CHANGED:
        return "Find out what has changed, and label a sample of the new images to measure the answers again."
    if verdict.status is Status.CHANCE:
        return "Train the model again with labelled images from this site."
    if verdict.status is Status.NEEDS_LABELS:
        return "Label more of the random sample." if verdict.in_force else "Label a random sample of about 40 images."
    if verdict.certificate and not verdict.certificate["accepted"]:
        return "Label more of the random sample, or review every image."
    return "Judge the answers by the lower ends of the intervals, and review the marked images."


def next_command(verdict: Verdict, sample: Path | None, saved: bool) -> str:
    """`sample` is the file that this call wrote for labelling, and `saved` says whether it wrote a site file."""
    if sample:
        classes = some(list(verdict.class_counts), LISTED)
        return f"Next: fill in the column `label` of {sample} ({classes}), and pass it as --labels."
    if verdict.status is Status.CHANCE:
        return "Next: train again with train.py --add-site NAME=FOLDER --add-labels FILE, or label more with label.py."
    if verdict.in_force is None:
        return "Next: pass --sample FILE, label its images and pass it as --labels; label.py does that in a browser."
    larger = "pass --sample with a new name beside --labels, and label the rows that it adds"
    if verdict.status is Status.NEEDS_LABELS or (verdict.certificate and not verdict.certificate["accepted"]):
        return f"Next: {larger}." if verdict.measured else "Next: pass --sample FILE, and label it for --labels."
    if verdict.drift:
        return (
            "Next: review the marked images. Now and then, pass --sample FILE and label it, to measure the site again."
        )
    serve = "pass the site file as --site for later images" if saved else "keep this fit with --save-site"
    return f"Next: if the lower ends of these intervals are good enough, {serve}. If not, {larger}."


def text(verdict: Verdict) -> str:
    return "\n".join([headline(verdict), *details(verdict)])


def details(verdict: Verdict) -> Iterator[str]:
    if verdict.drift:
        yield verdict.drift.sentence
    if verdict.measured:
        yield from _measured(verdict.measured, "Measured")
        if verdict.drift and verdict.may_know_its_labels:
            yield "This site file does not say which images taught it. These figures hold only if none of them is here."
    elif verdict.measured_at_site and not verdict.changed:
        yield from _measured(verdict.measured_at_site, "Measured when the site file was fitted:")
    if verdict.not_measuring:
        yield f"{verdict.not_measuring} labelled images, or copies of them, were learnt from, and measure nothing."
    if verdict.labels and not verdict.measured:
        yield "The labels measure nothing: they are too few, or not those of a random sample."
    if verdict.changed and (verdict.certificate or verdict.operating_point):
        yield "The site file's thresholds are still applied, but what they promised no longer holds."
    else:
        yield from _certificate(verdict)
        yield from _operating_point(verdict.operating_point)
    yield from _predictions(verdict)
    yield from _distance(verdict)
    for reason, count in verdict.marks.items():
        yield f"{count} {'image is' if count == 1 else 'images are'} {REASONS[reason]}, and marked for review."


def _measured(measured: Record, opening: str) -> Iterator[str]:
    figures = (
        f"accuracy {percent(accuracy_of(measured))} and balanced accuracy {percent(measured['balanced_accuracy'])}"
    )
    sample = f"{measured['labels']} random {measured['unit']}, each predicted without its label"
    yield f"{opening} {figures}, on {sample}. The brackets hold {100 * measured['confidence']:g}% intervals."
    if measured.get("folder_changed"):
        yield (
            f"The sample was drawn when the folder held {measured['drawn_from']} {measured['unit']}. It speaks for "
            "those, and says nothing of any that have come since."
        )
    if "positive" in measured and not measured["missing_classes"]:
        keys = {"sensitivity": "sensitivity", "specificity": "specificity", "AUC": "auc"}
        figures = ", ".join(f"{name} {percent(measured[key])}" for name, key in keys.items() if measured[key])
        yield f"For {measured['positive']}: {figures}."
    recalls = {name: scores["recall"] for name, scores in measured["by_class"].items() if scores["recall"]}
    if recalls:
        weakest = min(recalls, key=lambda name: recalls[name]["value"])
        yield f"The weakest class is {weakest}, with a recall of {percent(recalls[weakest])}."
    if measured["unknown_class"]:
        yield f"{measured['unknown_class']} of the sample are of a class that the model lacks, and count as errors."
    if measured["unlabelled"]:
        yield f"{measured['unlabelled']} of the sample have no class. The intervals allow for any answer there."


def _certificate(verdict: Verdict) -> Iterator[str]:
    certificate = verdict.certificate
    if not certificate:
        return
    aim = f"{100 * certificate['max_error']:g}% errors at {100 * certificate['confidence']:g}% confidence"
    if verdict.drift:
        if certificate["accepted"]:
            yield f"The threshold for review gave at most {aim} in the fitted folder, but not in others."
    elif certificate["accepted"]:
        yield f"After a review of the {verdict.marked} marked images, the other {verdict.unit} have at most {aim}."
        yield f"For that, {certificate['fitted'] or 'none'} of the labels correct the model, and the others test it."
    elif verdict.marked:
        yield (
            f"At most {aim} is not achievable on {certificate['labels']} labels that were drawn at random from this "
            "folder as it is now, so every image is marked for review. "
            f"The next test takes {certificate['more_labels']} more."
        )


def _operating_point(point: Record | None) -> Iterator[str]:
    if not point:
        return
    name = point["class"]
    yield f"To find {point['sensitivity']:.0%} of {name}, it is named from a probability of {point['threshold']:.3f}."
    proof = f"{point['more_for_proof']} more random images of {name} would prove {point['sensitivity']:.0%}."
    if point["proven"] is None:
        yield f"That rests on {point['n']} images of source validation, which prove nothing for this site. {proof}"
        return
    proven = f"a sensitivity of at least {int(100 * point['proven'])}% at {100 * point['confidence']:g}% confidence"
    yield f"The sample's {point['n']} images of {name} support {proven}."
    if point["more_for_proof"]:
        yield proof


def _listed(counts: Mapping[str, int]) -> str:
    names = sorted(counts, key=lambda name: -counts[name])
    listed = ", ".join(f"{name} {counts[name]} ({counts[name] / sum(counts.values()):.0%})" for name in names[:LISTED])
    return listed if len(names) <= LISTED else f"{listed}, and {len(names) - LISTED} rarer classes"


def _predictions(verdict: Verdict) -> Iterator[str]:
    if sum(verdict.predicted_counts.values()):
        yield f"Predicted{' for the unlabelled images' if verdict.labels else ''}: {_listed(verdict.predicted_counts)}."
    if verdict.collapsed and verdict.operating_point:
        yield "Nearly all images get one class, so this threshold hardly tells the classes apart."
    elif verdict.collapsed:
        yield "The predictions have collapsed onto few classes. That is right only if the folder really holds few."
    if verdict.second_counts and fitted.DISPUTED in verdict.marks:
        yield (
            "There are two readings of this site, and its pixels cannot say which is right. The predictions trust the "
            "model's boundary between the classes. If the folder holds several classes and that boundary has shifted, "
            f"they would be: {_listed(verdict.second_counts)}. A few labels settle it."
        )


def _distance(verdict: Verdict) -> Iterator[str]:
    """Only a distance is worth saying. A site that looks near the sources can still be classified badly."""
    if verdict.images < FEWEST or verdict.drift:
        return
    for aspect, share in {"style": verdict.far_share, "content": verdict.unlike_share}.items():
        if share is not None and share > NOTEWORTHY_SHARE:
            yield f"In {aspect}, {share:.0%} of the images are unusual, against {USUAL_SHARE:.0%} at the sources."
