"""What the labelling page shows of the figures so far."""

from styledg.runtime.runs import Record
from styledg.site.fit import Fitter
from styledg.site.labels.answers import LACKING, Labels
from styledg.site.labels.sample import FEWEST
from styledg.site.output import wording
from styledg.site.output.page import key_figures
from styledg.site.verdict import Verdict

NOTICEABLE = 0.01  # in the mean probability of the true class


def figures(verdict: Verdict, labels: Labels, fitter: Fitter | None) -> Record:
    """It names no single image's prediction, which could sway a label."""
    measured = verdict.measured
    if not measured:
        return {"headline": f"The figures appear after {FEWEST} labels.", "figures": [], "classes": [], "advice": ""}
    return {
        "headline": wording.headline(verdict),
        "figures": [[name, wording.percent(figure)] for name, figure in key_figures(measured).items()],
        "classes": [
            [name, scores["recall"]["n"] if scores["recall"] else 0, wording.percent(scores["recall"]) or "unknown"]
            for name, scores in measured["by_class"].items()
        ],
        "basis": f"Measured on the {measured['labels']} random ones of your answers. The brackets hold 95% intervals.",
        "advice": still_helping(fitter, labels)
        if fitter
        else "More labels narrow the intervals. They change no answer.",
    }


def still_helping(fitter: Fitter, labels: Labels) -> str:
    """Compares what all labels teach with what half of them do, by the probability that goes to the true class."""
    classes = labels.numbers(fitter.evidence.classes)
    judged = [row for row in labels.sampled(fitter.evidence) if classes.get(row, LACKING) != LACKING]
    if not judged:
        return ""
    truth = [classes[row] for row in judged]
    units = fitter.evidence.units.tolist()
    halved = set(sorted({units[row] for row in classes})[::2])
    half = {row: number for row, number in classes.items() if units[row] in halved}
    with_none = float(fitter.corrector.probs[judged, truth].mean())
    with_half = float(fitter.corrector.cross_validated(half, judged)[range(len(judged)), truth].mean())
    with_all = float(fitter.corrector.cross_validated(classes, judged)[range(len(judged)), truth].mean())
    course = (
        f"On average, the true class gets a probability of {with_none:.0%} without labels, "
        f"{with_half:.0%} with half of yours, and {with_all:.0%} with all."
    )
    if with_all - with_half > NOTICEABLE:
        return f"More labels are still helping. {course}"
    return f"More labels now do little but narrow the intervals. {course}"
