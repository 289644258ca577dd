"""Which images to label next. Random ones measure and teach; chosen ones only teach, but teach more."""

import torch

from styledg.data.batches import in_turns
from styledg.site.fit import Fitter
from styledg.site.labels import requirements
from styledg.site.labels.answers import CHOSEN, Draw, Labels
from styledg.site.labels.measure import Cases
from styledg.site.labels.sample import Sampler

ROUND = 10  # images
FIRST_RANDOM = 20  # labels; before those, the model cannot know what it is unsure of at this site
RANDOM_SHARE = 1 / 2  # of all labels, at least
SCARCITY = 0.6  # the weight of a class's lack of labels against the margin


def most_instructive(fitter: Fitter, labels: Labels, count: int, taken: set[int] | None = None) -> list[int]:
    """The unlabelled units whose two likeliest classes lie closest together, from one group after another.

    Those that are likely of a class with few labels come sooner.
    """
    evidence = fitter.evidence
    classes = labels.numbers(evidence.classes)
    probs = evidence.mean_by_group(fitter.corrector.corrected(classes)[1])
    likeliest = probs.topk(2, dim=1).values
    counts = torch.tensor([list(classes.values()).count(number) for number in range(probs.shape[1])]).float()
    scarcity = probs @ (counts.mean() / (counts + 2))
    by_margin = (likeliest[:, 0] - likeliest[:, 1] - SCARCITY * scarcity).argsort(stable=True)
    usable = (evidence.units == torch.arange(len(evidence))) & ~evidence.arrays["empty"]
    passed_over = set(evidence.units[list(labels.answers)].tolist()) | (taken or set())
    ranked = [row for row in by_margin[usable[by_margin]].tolist() if row not in passed_over]
    groups = evidence.group_numbers.tolist()
    return in_turns(ranked, groups.__getitem__)[:count]


def _lacks_only_proof(fitter: Fitter, labels: Labels) -> bool:
    """Where only the lower ends miss what is required, measuring is worth more than teaching."""
    measured = fitter.site(labels).measured if fitter.policy.require else None
    if measured is None:
        return False
    standings = requirements.standings(Cases.of(measured), fitter.policy.require)
    reached = all(standing.figure and standing.figure["value"] >= standing.needed for standing in standings)
    return reached and not requirements.is_settled(standings)


def next_round(
    fitter: Fitter | None, sampler: Sampler, labels: Labels, size: int | None = None
) -> dict[int, Draw | str]:
    """The random sample so far and the next images, each with its cell for the column `draw`.

    Without a `fitter` the labels teach nothing, so all of the next images are random.
    """
    answered = {int(sampler.evidence.units[row]) for row in labels.answers}
    size = size or max(ROUND, FIRST_RANDOM - len(answered))
    wanted = max(FIRST_RANDOM, RANDOM_SHARE * (len(answered) + size))
    if fitter and _lacks_only_proof(fitter, labels):
        fitter = None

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
