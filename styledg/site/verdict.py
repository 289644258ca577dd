"""How far to trust a site's predictions: the figures for predict.py's JSON, and the same in a few plain lines."""

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from styledg.report.render import Cell, Table
from styledg.runtime.errors import some
from styledg.runtime.runs import Record
from styledg.site import auto, evidence, labels
from styledg.site.sites import Fit
from styledg.training import class_scores

FEWEST_FOR_COLLAPSE = 10  # images
COLLAPSED_SHARE = 0.9
EXPECTED_IMAGES = 3  # in a class, by the sources' shares, before its absence says anything
LISTED = 6  # classes in a line
NEAR, FAR = 0.25, 0.75  # shares of the images that lie beyond 95% of source validation
SLACK = 0.25, 0.5  # more and fewer of the estimated errors, as a familiar site may have harder or cleaner images
WIDEST = 0.5  # a wider interval says nothing


def _shares(counts: Mapping[str, int]) -> dict[str, float]:
    return {name: count / sum(counts.values()) for name, count in counts.items()}


def collapsed(counts: Mapping[str, int], in_training: Mapping[str, int] | None) -> bool:
    """One class takes nearly all, which it did not in training; or a class that was to be expected never comes."""
    total, here, there = sum(counts.values()), _shares(counts), _shares(in_training or dict.fromkeys(counts, 1))
    top = max(here, key=lambda name: here[name])
    expected = [name for name in counts if total * there[name] >= EXPECTED_IMAGES]
    absent = [name for name in expected if not counts[name]]
    taken_over = here[top] == 1 or there[top] < COLLAPSED_SHARE - 0.1 < COLLAPSED_SHARE <= here[top]
    return total >= FEWEST_FOR_COLLAPSE and (taken_over or 0 < len(expected) <= 4 * len(absent))


def estimate(fit: Fit, predicted: Tensor, unlike: Tensor) -> tuple[float, list[float]] | tuple[None, None]:
    """The mean calibrated probability of the predicted class, and how far the accuracy may be from it.

    Calibration holds only for images like the sources', so any more unlike ones than validation has may be all wrong,
    or all right. Beside that come the errors of two samples, this one and source validation, and `SLACK`.
    """
    profile, share = fit.engine.profile, float(unlike.float().mean())
    if profile is None or not profile.unseen or len(predicted) < labels.FEWEST:
        return None, None
    start = fit.rule.start if fit.rule.start in profile.validation else "plain"
    power = auto.Affine(auto.calibrating_power(profile.validation[start], profile.labels))
    mean = float(power(fit.seen[start]).gather(1, predicted[:, None]).mean())
    count, excess = 1 / (1 / len(predicted) + 1 / len(profile.labels)), max(0, share - evidence.TAIL)
    sampled = labels.share(round(mean * math.ceil(count)), math.ceil(count), fit.wishes.confidence) or {}
    low = max(0, min(mean, sampled["low"]) - excess - SLACK[0] * (1 - mean))
    high = min(1, max(mean, sampled["high"]) + (excess + SLACK[1]) * (1 - mean))
    whole = [math.floor(100 * low) / 100, math.ceil(100 * high) / 100]
    return (mean, whole) if high - low <= WIDEST else (None, None)


def figures(fit: Fit, predicted: Tensor) -> Record:
    engine, familiarity, profile = fit.engine, fit.familiarity, fit.engine.profile
    unlike = familiarity.likeness < familiarity.unlike_below
    here = dict(zip(engine.classes, torch.bincount(predicted, minlength=len(engine.classes)).tolist()))
    there = dict(zip(engine.classes, profile.class_counts.tolist())) if profile else None
    fell = collapsed(here, there)
    written = Counter(fit.known.get(row, k) for row, k in enumerate(predicted.tolist()))  # labels replace predictions
    guess = (None, None) if fell or fit.known else estimate(fit, predicted, unlike)
    return {
        "class_counts": {name: written[k] for k, name in enumerate(engine.classes)},
        "source_class_counts": there,
        "collapsed": fell,
        "far_share": evidence.far_share(fit.seen, engine),
        "unlike_share": profile and float(unlike.float().mean()),
        "unfamiliar": profile and int(familiarity.unfamiliar.sum()),
        **dict(zip(("estimated_accuracy", "accuracy_interval"), guess)),
        "labels": len(fit.known),
        **fit.found,
    }


def _spelt(share: Record | None) -> str | None:
    return share and f"{share['value']:.0%} ({share['low']:.0%} to {share['high']:.0%})"  # type: ignore[return-value]


def _measured(found: Record, when: str = "") -> Iterator[str]:
    recalls = {name: own["recall"] for name, own in found["by_class"].items() if own["recall"]}
    both = [
        f"accuracy {_spelt(found | {'value': found['accuracy']})}",
        f"balanced accuracy {_spelt(found['balanced_accuracy'])}",
    ]
    first, second = both[::-1] if class_scores.uneven(recall["n"] for recall in recalls.values()) else both
    how = f"{found['labels']} random {found['unit']}, each predicted without its label"
    yield f"Measured{when} {first}, and {second}, on {how}. In brackets: {100 * found['confidence']:g}% intervals."
    if found["missing_classes"]:
        yield f"The sample has no {some(found['missing_classes'])}, whose recall is unknown. Label a larger --sample."
    elif "positive" in found:
        named = {"sensitivity": "sensitivity", "specificity": "specificity"} | ({"AUC": "auc"} if found["auc"] else {})
        yield f"For {found['positive']}: {', '.join(f'{name} {_spelt(found[key])}' for name, key in named.items())}."
    if recalls:
        worst = min(recalls, key=lambda name: recalls[name]["value"])
        yield f"The weakest class is {worst}, with a recall of {_spelt(recalls[worst])}."
    if found["unknown_class"]:
        yield f"{found['unknown_class']} of the sample are of a class that the model lacks, and count as errors."
    if found["unlabelled"]:
        yield f"{found['unlabelled']} of the sample have no label: they were left empty, or added to the folder since."
        yield "They widen the intervals, and count against a bound. A new --sample beside --labels lists them."


def lines(found: Record, marked: int, unit: str = "images") -> Iterator[str]:
    """The first says whether to trust the predictions."""
    if "measured" in found:
        yield from _measured(found["measured"])
    elif found["measured_at_site"]:
        yield from _measured(found["measured_at_site"], " when the site file was fitted:")
        yield "Those figures hold only for images like the ones that it was fitted on."
    elif found["labels"]:
        yield "The accuracy is unknown: the labels correct the predictions, but are not the random ones of a --sample."
    elif found["accuracy_interval"]:
        low, high = found["accuracy_interval"]
        yield f"Estimated accuracy: {low:.0%} to {high:.0%}, without labels."
    elif found["unfamiliar"] is None:
        yield "The accuracy is unknown, and no image is called unfamiliar: the run has no profile of labelled sources."
    else:
        cause = "few classes are predicted" if found["collapsed"] else "the sources cannot speak for these images"
        yield f"The accuracy is unknown: {cause}. Only labels can tell."
    if promise := found.get("certificate"):
        aim = f"{100 * promise['max_error']:g}% errors at {100 * promise['confidence']:g}% confidence"
        if promise["accepted"]:
            yield f"After a review of {marked} images, the other {unit} have at most {aim}."
            yield f"For that, {promise['fitted'] or 'none'} of the labels correct the model, and the others test it."
        elif marked:
            yield f"At most {aim} is not achievable on {promise['labels']} random labels, so all is marked for review."
            yield f"They correct the model instead. The next test takes {promise['more_labels']} more: add --sample."
    if point := found.get("operating_point"):
        doubt = "" if point["rests_on"] == "labels" else " A new site may give another sensitivity: label a --sample."
        yield f"To find {point['sensitivity']:.0%} of {point['class']}, it is named from p = {point['threshold']:.3f}."
        yield f"That rests on {point['n']} of its images in the {point['rests_on']}.{doubt}"
    counts, there = found["class_counts"], _shares(found["source_class_counts"] or {})
    names, here = sorted(counts, key=lambda name: -counts[name]), _shares(counts)
    before = {name: f"; {share:.0%} in training" for name, share in there.items()}
    listed = ", ".join(f"{name} {counts[name]} ({here[name]:.0%}{before.get(name, '')})" for name in names[:LISTED])
    yield f"Predicted: {listed}" + (f", and {len(names) - LISTED} rarer classes." if len(names) > LISTED else ".")
    if found["collapsed"]:
        yield "Warning: the predictions have collapsed onto few classes. If you know the shares, pass --class-shares."
    for what, key in {"style": "far_share", "content": "unlike_share"}.items():
        if (share := found[key]) is not None and found["n"] >= labels.FEWEST:
            how = "near the sources" if share <= NEAR else "some way off" if share <= FAR else "far from the sources"
            yield f"In {what} the site is {how}: {share:.0%} of its images are unusual, against 5% at the sources."
    if found["unfamiliar"]:
        yield f"Unlike both the training data and the site, and so marked unless labelled: {found['unfamiliar']}."


def next_step(found: Record, args: Namespace) -> str:
    """`args` are predict.py's."""
    if args.sample:
        classes = some(list(found["class_counts"]), LISTED)
        return f"Next: fill in the column `label` of {args.sample} ({classes}), and pass it as --labels."
    if found["measured_at_site"]:
        return "Next: review the marked images. If the site's images change, fit it again with a new --sample."
    if "measured" not in found:
        sample = "fit the site again with" if args.site else "pass"
        return f"Next: {sample} --sample FILE, label its images and pass it as --labels. That measures the accuracy."
    larger = "pass --sample with a new name beside --labels, and label the rows that it adds"
    if found["measured"]["missing_classes"] or found.get("certificate", {}).get("accepted") == 0:
        return f"Next: {larger}."
    serve = "pass the site file as --site for later images" if args.save_site else "keep this fit with --save-site"
    return f"Next: if the lower ends of these intervals are good enough, {serve}. If not, {larger}."


def class_table(found: Record) -> Table:
    counts, measured = found["class_counts"], found.get("measured", {}).get("by_class", {})
    columns: dict[str, Mapping[str, Cell]] = {"predicted": counts, "in training": found["source_class_counts"] or {}}
    columns |= {key: {name: _spelt(own[key]) for name, own in measured.items()} for key in ("recall", "precision")}
    rows = [[name, *(own.get(name) for own in columns.values())] for name in sorted(counts, key=lambda k: -counts[k])]
    return Table("classes", "Classes", ["class", *columns], rows, needs="Labels for a --sample")
