"""A verdict in plain sentences. Only `next_command` names flags, so that a clinician can read the rest."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from styledg.runtime.errors import some
from styledg.runtime.runs import Record
from styledg.site import fitted
from styledg.site.labels.requirements import OVERALL, Standing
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
    fitted.DISAGREEING: "of a patient or other group whose images disagree",
}


def percent(share: Record | None) -> str | None:
    """The ends are rounded outward, so that one never seems to reach a requirement which it misses."""
    if not share:
        return None
    return f"{share['value']:.0%} ({math.floor(100 * share['low'])}% to {math.ceil(100 * share['high'])}%)"


def accuracy_of(measured: Record) -> Record:
    return {"value": measured["accuracy"], "low": measured["low"], "high": measured["high"]}


def headline(verdict: Verdict) -> str:
    unanswered = f" {verdict.unanswered} of the {verdict.images + verdict.unanswered} images have no answer."
    return _finding(verdict) + (unanswered if verdict.unanswered else "")


def _finding(verdict: Verdict) -> str:
    measured = verdict.in_force
    status = verdict.status
    if status is Status.CHANGED:
        assert verdict.drift
        since = "fitting" if verdict.in_service else "the sample was drawn"
        return f"Changed since {since}: {verdict.drift.what}. What was measured then no longer holds."
    if measured is None and verdict.measured_at_site:
        return "Needs labels: it could not be checked that these images are like those on which the site was measured."
    if measured is None:
        return "Needs labels: the accuracy is unknown, and only a random sample of labels can tell it."
    if status is Status.CHANCE:
        balanced = percent(verdict.without_threshold)
        return f"No better than chance: the balanced accuracy is {balanced}, and guessing gets {verdict.chance:.0%}."
    if status is Status.MEASURED:
        balanced = percent(measured["balanced_accuracy"])
        return f"Measured: the accuracy is {percent(accuracy_of(measured))}, and the balanced accuracy is {balanced}."
    if not verdict.standings:
        return "Needs labels: this site file is of an earlier release, whose figures cannot show what is required."
    outcome = {Status.READY: "met", Status.NOT_GOOD_ENOUGH: "missed", Status.NEEDS_LABELS: "open"}[status]
    deciding = [_standing(standing) for standing in verdict.standings if standing.outcome == outcome]
    return f"{status.value.capitalize()}: {'; '.join(deciding[:LISTED])}{'; and more' if deciding[LISTED:] else ''}."


def _standing(standing: Standing) -> str:
    name = (
        standing.name.replace("_", " ").replace("auc", "AUC")
        if standing.name in OVERALL
        else f"recall of {standing.name}"
    )
    return f"the {name} is {percent(standing.figure) or 'unknown'}, and {100 * standing.needed:g}% is required"


def next_step(verdict: Verdict) -> str:
    status = verdict.status
    if status is Status.CHANGED:
        return "Find out what has changed, and label a sample of the new images to measure the answers again."
    if status in (Status.CHANCE, Status.NOT_GOOD_ENOUGH):
        return "Do not use these answers. Label more images to correct the model, or train it again with this site."
    if status is Status.NEEDS_LABELS:
        return _labels_needed(verdict) if verdict.cases else "Label a random sample of about 40 images."
    if verdict.certificate and not verdict.certificate["accepted"]:
        return "Label more of the random sample, or review every image."
    if status is Status.READY:
        return "Review the marked images, and use the other answers."
    return (
        "Nobody has said what is good enough. Judge by the lower ends of the intervals, and review the marked images."
    )


def _labels_needed(verdict: Verdict) -> str:
    assert verdict.in_force
    if verdict.more_labels is None:
        if verdict.in_force["missing_classes"]:
            return f"Label more of the random sample, which has no {some(verdict.in_force['missing_classes'])} so far."
        return "More labels are unlikely to settle it, unless they raise the figures or fill the gaps named below."
    settling = f"About {verdict.more_labels} more random labels would settle it, if the figures stay as they are."
    if verdict.needs_more_images:
        return f"{settling} This folder has too few unrelated images for that, so add those of further patients."
    return settling


def next_command(verdict: Verdict, sample: Path | None, saved: bool) -> str:
    """`sample` is the file that this call wrote for labelling, and `saved` says whether it wrote a site file."""
    if sample:
        classes = some(list(verdict.class_counts), LISTED)
        return f"Next: fill in the column `label` of {sample} ({classes}), and pass it as --labels."
    if verdict.status in (Status.CHANCE, Status.NOT_GOOD_ENOUGH):
        return "Next: train again with train.py --add-site NAME=FOLDER --add-labels FILE, or label more with label.py."
    if verdict.in_force is None:
        return "Next: pass --sample FILE, label its images and pass it as --labels; label.py does that in a browser."
    larger = "pass --sample with a new name beside --labels, and label the rows that it adds"
    if verdict.status is Status.NEEDS_LABELS or (verdict.certificate and not verdict.certificate["accepted"]):
        return f"Next: {larger}." if verdict.measured else "Next: pass --sample FILE, and label it for --labels."
    if verdict.in_service:
        return (
            "Next: review the marked images. Now and then, pass --sample FILE and label it, to measure the site again."
        )
    serve = "pass the site file as --site for later images" if saved else "keep this fit with --save-site"
    if verdict.status is Status.READY:
        return f"Next: {serve}."
    return f"Next: say with --require what is good enough, as in --require accuracy=0.9, and {serve}."


def text(verdict: Verdict) -> str:
    return "\n".join([headline(verdict), next_step(verdict), *details(verdict)])


def details(verdict: Verdict) -> Iterator[str]:
    if verdict.drift:
        yield verdict.drift.sentence
    if verdict.unanswered:
        yield f"{verdict.unanswered} images cannot be read. They need review, and the intervals allow for errors there."
    if verdict.in_force:
        yield from _measured(
            verdict.in_force, "Measured" if verdict.measured else "Measured when the site file was fitted:"
        )
        if verdict.without_threshold and verdict.without_threshold["low"] <= verdict.chance:
            yield f"These labels do not yet show a balanced accuracy above the {verdict.chance:.0%} of guessing."
    if verdict.measured and verdict.in_service and verdict.may_know_its_labels:
        yield "This site file does not say which images taught it. These figures hold only if none of them is here."
    if verdict.not_measuring:
        yield f"{verdict.not_measuring} labelled images, or their groups, were learnt from, and measure nothing."
    if verdict.labels and not verdict.measured:
        yield "The labels measure nothing: they are too few, or not those of a random sample."
    if verdict.in_service and not verdict.in_force and (verdict.certificate or verdict.threshold):
        yield "The site file's thresholds are still applied, but what they promised does not hold for these images."
    else:
        yield from _certificate(verdict)
        yield from _operating_point(verdict)
    yield from _predictions(verdict)
    yield from _distance(verdict)
    for reason, count in verdict.marks.items():
        yield f"{count} {'image is' if count == 1 else 'images are'} {REASONS[reason]}, and marked for review."


def _measured(measured: Record, opening: str) -> Iterator[str]:
    figures = (
        f"accuracy {percent(accuracy_of(measured))} and balanced accuracy {percent(measured['balanced_accuracy'])}"
    )
    sample = (
        f"{measured['labels']} {'' if measured['on_users_word'] else 'random '}images, each predicted without its label"
    )
    yield f"{opening} {figures}, on {sample}. The brackets hold {100 * measured['confidence']:g}% intervals."
    if measured["on_users_word"]:
        yield "These images were not drawn at random. The figures rest on the user's word that they are a fair sample."
    if measured["groups"] < measured["labels"]:
        yield f"They come from {measured['groups']} groups, such as patients, which widens the intervals."
    if measured["missing_classes"]:
        yield f"The sample has no {some(measured['missing_classes'])}. The balanced accuracy allows for any recall."
    if measured["folder_changed"]:
        yield (
            f"The sample was drawn when the folder held {measured['drawn_from']} {measured['unit']}. It speaks for "
            "those, and the intervals allow for any answer on the others."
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
        yield f"{measured['unknown_class']} of the sample are of a class that the model lacks, and lower the accuracy."
    if measured["unlabelled"]:
        yield f"{measured['unlabelled']} of the sample have no class. The intervals allow for any answer there."


def _certificate(verdict: Verdict) -> Iterator[str]:
    certificate = verdict.certificate
    if not certificate:
        return
    aim = f"{100 * certificate['max_error']:g}% errors at {100 * certificate['confidence']:g}% confidence"
    if verdict.in_service:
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


def _operating_point(verdict: Verdict) -> Iterator[str]:
    if not verdict.threshold:
        return
    name, threshold = verdict.threshold
    point = verdict.operating_point
    aim = f", to find {point['sensitivity']:.0%} of it" if point else ""
    yield f"The class {name} is named from a probability of {threshold:.3g}{aim}."
    if verdict.cases:
        for words, cases in {"With that threshold": verdict.cases, "Without it": verdict.cases.by_default()}.items():
            found = percent(cases.recall(cases.positive))
            cleared = percent(cases.specificity())
            if found and cleared:
                yield f"{words}, {found} of {name} are found, and {cleared} of the other images are cleared."
    if not point:
        return
    if point["proven"] is None:
        yield f"The threshold rests on {point['n']} images of source validation, which prove nothing for this site."
    elif not verdict.measured or not verdict.in_service:
        yield f"The threshold was set to find the sample's {name}, so judge what it finds by the interval's lower end."
    if point["more_for_proof"]:
        more = f"{point['more_for_proof']} more unrelated random images of {name}"
        yield f"To prove {point['sensitivity']:.0%} takes at least {more}."


def _listed(counts: Mapping[str, int]) -> str:
    names = sorted(counts, key=lambda name: -counts[name])
    listed = ", ".join(f"{name} {counts[name]} ({counts[name] / sum(counts.values()):.0%})" for name in names[:LISTED])
    return listed if len(names) <= LISTED else f"{listed}, and {len(names) - LISTED} rarer classes"


def _predictions(verdict: Verdict) -> Iterator[str]:
    if sum(verdict.predicted_counts.values()):
        yield f"Predicted{' for the unlabelled images' if verdict.labels else ''}: {_listed(verdict.predicted_counts)}."
    if verdict.collapsed and verdict.threshold:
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
    if verdict.images < FEWEST or verdict.in_service:
        return
    for aspect, share in {"style": verdict.far_share, "content": verdict.unlike_share}.items():
        if share is not None and share > NOTEWORTHY_SHARE:
            yield f"In {aspect}, {share:.0%} of the images are unusual, against {USUAL_SHARE:.0%} at the sources."
