"""Which images to label next. Random ones measure and teach; chosen ones only teach, but teach more."""

import torch

from styledg.site.fit import Fitter
from styledg.site.labels.answers import Labels
from styledg.site.labels.label_files import CHOSEN
from styledg.site.labels.sample import Draw, Sampler

ROUND = 10  # images
FIRST_RANDOM = 20  # labels; before those, the model cannot know what it is unsure of at this site
RANDOM_SHARE = 1 / 2  # of all labels, at least


def most_instructive(fitter: Fitter, labels: Labels, count: int, taken: set[int] | None = None) -> list[int]:
    """The unlabelled units whose two likeliest classes lie closest together."""
    evidence = fitter.evidence
    _, probs = fitter.corrector.taught(labels.numbers(evidence.classes))
    likeliest = evidence.mean_by_group(probs).topk(2, dim=1).values
    by_margin = (likeliest[:, 0] - likeliest[:, 1]).argsort(stable=True)
    usable = (evidence.units == torch.arange(len(evidence))) & ~evidence.arrays["empty"]
    passed_over = set(labels.answers) | (taken or set())
    return [row for row in by_margin[usable[by_margin]].tolist() if row not in passed_over][:count]


def next_round(
    fitter: Fitter | None, sampler: Sampler, labels: Labels, size: int | None = None
) -> dict[int, Draw | str]:
    """The random sample so far and the next images, each with its cell for the column `draw`.

    Without a `fitter` the labels teach nothing, so all of the next images are random.
    """
    answered = {int(sampler.evidence.units[row]) for row in labels.answers}
    size = size or max(ROUND, FIRST_RANDOM - len(answered))
    wanted = max(FIRST_RANDOM, RANDOM_SHARE * (len(answered) + size))

    # An image that was labelled as a chosen one joins the sample when its turn in the random order comes.
    drawn: list[int] = []
    new = 0
    for unit in sampler.draw(len(answered) + size, labels.sample):
        has_enough = new == size or (fitter is not None and len(drawn) >= wanted)
        if has_enough and unit not in answered:
            break
        drawn.append(unit)
        new += unit not in answered
    asked: dict[int, Draw | str] = dict(sampler.cells(drawn))
    if fitter:
        asked |= dict.fromkeys(most_instructive(fitter, labels, size - new, set(drawn)), CHOSEN)
    return asked
