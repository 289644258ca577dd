"""Whether a site's new images differ from those that a figure was measured on, and in what.

The look is judged by the style of the first stage, and the class shares by the predictions and the embeddings' main
directions. Each test counts one image of a group. Since no sign finds every group, a change must also be large.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.adapt.profiles import log
from styledg.adapt.site_evidence import STYLES
from styledg.runtime.runs import Record
from styledg.site.evidence import Evidence
from styledg.site.fitted import Site

Window = Mapping[str, Tensor]  # some images' probs, embedding, first style, and the group of each as `units`

MOST_IMAGES = 500  # of each window
FEWEST = 10  # groups in each window, from which finding no change means something
FEWEST_FOR_ALARM = 3
PERMUTATIONS = 1000

# Directions that vary less than the ridge count little. It is in mean eigenvalues of the Gram matrix.
FINE_RIDGE = 0.3
COARSE_RIDGE = 20.0

# The look has changed if a test says so at this risk, and new images can be told from earlier ones with this AUC,
LOOK_RISK = 0.01
SEPARABLE = 0.8
# or if this share of the new images is foreign: this many times as novel as that quantile of the earlier images.
FOREIGN_SHARE = 0.1
FOREIGN_FACTOR = 1.5
NOVEL_QUANTILE = 0.95

# The class shares have changed if a test says so at this risk, and the predicted ones have moved by this much in all.
SHARES_RISK = 0.02
MOVED = 0.1


@dataclass(frozen=True)
class Drift:
    changed: bool | None  # None where it cannot be tested
    sentence: str
    kind: Literal["look", "class shares"] | None = None
    new_images: int = 0  # unrelated ones, that were compared
    fitted_images: int = 0
    p_fine: float | None = None  # of the look
    p_coarse: float | None = None  # of the class shares
    separation: float | None = None  # the AUC of telling new images from fitted ones of the same predicted class
    foreign_share: float | None = None  # of the new images
    shares_when_fitted: Mapping[str, float] | None = None
    shares_now: Mapping[str, float] | None = None

    @property
    def what(self) -> str:
        return "the images look different" if self.kind == "look" else "the class shares are different"

    def record(self) -> Record:
        return asdict(self)


def window_of(evidence: Evidence, start: str, rows: Tensor | None = None) -> Window:
    """One image of each group, and then further ones. A large group is no likelier to be in it than a small one.

    The probabilities are those before any step, since the steps have been fitted on these very images.
    """
    rows = torch.arange(len(evidence)) if rows is None else rows
    groups = evidence.group_numbers[rows]
    turn = torch.rand(len(evidence), generator=torch.Generator().manual_seed(0))[groups]
    is_further = torch.ones(len(rows)).index_fill(0, _first_of_each(groups), 0)
    rows = rows[(is_further + turn).argsort(stable=True)[:MOST_IMAGES]]
    window = {"probs": evidence.arrays[start][rows], "units": evidence.group_numbers[rows]}
    window["embedding"] = F.normalize(evidence.arrays["embedding"][rows], dim=1).half()
    if STYLES[0] in evidence.arrays:
        window["style"] = evidence.arrays[STYLES[0]][rows]
    return window


def check(site: Site, evidence: Evidence) -> Drift:
    if site.folder_id == evidence.folder_id:
        return Drift(False, "These are the very images that the site was fitted on.")
    if site.reference is None:
        return Drift(None, "This site file is of an earlier release. It must be fitted again to check for drift.")
    new = window_of(evidence, site.rule.start)
    return _compare(site.reference, new, evidence.classes, "that the site was fitted on")


def since_the_draw(evidence: Evidence, sampled: Sequence[int], start: str) -> Drift | None:
    """A change of look between an earlier sample and the rest of the folder as it is now."""
    is_sampled = torch.zeros(len(evidence), dtype=torch.bool).index_fill(0, torch.tensor(sampled), True)
    if is_sampled.all():
        return None
    then = window_of(evidence, start, is_sampled.nonzero()[:, 0])
    now = window_of(evidence, start, (~is_sampled).nonzero()[:, 0])
    found = _compare(then, now, evidence.classes, "of the sample")
    return found if found.kind == "look" else None


def _compare(then: Window, now: Window, classes: list[str], earlier: str) -> Drift:
    rows_then = _first_of_each(then["units"])
    rows_now = _first_of_each(now["units"])
    too_few = f"There are too few images to check for drift, which takes {FEWEST} unrelated ones, new and earlier."
    if len(rows_then) < FEWEST_FOR_ALARM or len(now["units"]) < FEWEST_FOR_ALARM:
        return Drift(None, too_few, new_images=len(rows_now), fitted_images=len(rows_then))

    def unrelated(of_then: Tensor, of_now: Tensor) -> Tensor:
        return torch.cat([of_then[rows_then], of_now[rows_now]]).double()

    looks_then, looks_now = _looks(then, now)
    probs = unrelated(then["probs"], now["probs"])
    is_new = torch.arange(len(probs)) >= len(rows_then)
    fine = _hat_matrix(unrelated(looks_then, looks_now), FINE_RIDGE)
    p_fine = _p_value(fine, is_new)
    separation = _separation(fine, is_new, probs.argmax(1))
    foreign = _foreign(looks_then, then["units"], looks_now)
    foreign_share = float(foreign.double().mean())

    logits = log(probs) - log(probs).mean(1, keepdim=True)
    coarse = _hat_matrix(unrelated(then["embedding"], now["embedding"]), COARSE_RIDGE)
    p_coarse = _p_value(coarse + _hat_matrix(logits, FINE_RIDGE), is_new)
    shares_then = _shares(probs[~is_new], classes)
    shares_now = _shares(probs[is_new], classes)
    moves = {name: abs(shares_now[name] - shares_then[name]) for name in classes}

    kind: Literal["look", "class shares"] | None = "look"
    changed: bool | None = True
    compared = f"{len(rows_now)} unrelated new images and {len(rows_then)} {earlier}"
    cause = f"as with another scanner, stain or setting. This compares {compared}."
    if p_fine <= LOOK_RISK and separation >= SEPARABLE:
        sentence = f"The look of the images has changed, {cause}"
    elif foreign_share >= FOREIGN_SHARE and foreign.sum() >= FEWEST_FOR_ALARM:
        sentence = f"At least {foreign_share:.0%} of the images have another look than any before, {cause}"
    elif p_coarse <= SHARES_RISK and sum(moves.values()) / 2 >= MOVED:
        kind = "class shares"
        name = max(moves, key=moves.__getitem__)
        sentence = (
            f"The share that looks like {name} has gone from {shares_then[name]:.0%} to {shares_now[name]:.0%}. Other "
            f"class shares would explain that, and so would a slight change of look. This compares {compared}."
        )
    elif min(len(rows_then), len(rows_now)) >= FEWEST:
        kind, changed, sentence = None, False, f"No change was found between {compared}."
    else:
        kind, changed, sentence = None, None, too_few
    figures = p_fine, p_coarse, separation, foreign_share
    return Drift(changed, sentence, kind, len(rows_now), len(rows_then), *figures, shares_then, shares_now)


def _first_of_each(groups: Tensor) -> Tensor:
    first_rows: dict[int, int] = {}
    for row, group in enumerate(groups.tolist()):
        first_rows.setdefault(group, row)
    return torch.tensor(list(first_rows.values()))


def _looks(then: Window, now: Window) -> tuple[Tensor, Tensor]:
    """The styles, in deviations from the earlier images. Where those came without styles, the embeddings."""
    name = "style" if "style" in then else "embedding"
    earlier = then[name].double()
    centre = earlier.mean(0)
    deviations = earlier.std(0)
    deviations = deviations.clamp_min(deviations.median() / 10 + 1e-9)  # a dead channel has none
    return (earlier - centre) / deviations, (now[name] - centre) / deviations


def _foreign(then: Tensor, groups: Tensor, now: Tensor) -> Tensor:
    """An image is as novel as the part of its look that earlier images of other groups cannot express."""
    gram = then @ then.T
    ridge = FINE_RIDGE * gram.diag().mean() + 1e-9
    inverse = torch.linalg.inv(gram + ridge * torch.eye(len(gram)))
    usual = []
    for group in groups.unique():
        members = groups == group
        usual.append(torch.linalg.inv(inverse[members][:, members]).diag() - ridge)
    products = now @ then.T
    novelty = now.square().sum(1) - ((products @ inverse) * products).sum(1)
    return novelty > FOREIGN_FACTOR * torch.cat(usual).quantile(NOVEL_QUANTILE)


def _hat_matrix(values: Tensor, ridge: float) -> Tensor:
    """The (N, N) matrix that turns targets into a ridge regression's fit of them on `values`."""
    centred = values - values.mean(0)
    gram = centred @ centred.T
    return torch.linalg.solve(gram + (ridge * gram.diag().mean() + 1e-12) * torch.eye(len(gram)), gram)


def _p_value(hat: Tensor, is_new: Tensor) -> float:
    """Hotelling's test with a ridge, by permutation: does the regression explain which images are new?"""
    side = is_new.double() - is_new.double().mean()
    orders = torch.rand(PERMUTATIONS, len(side), generator=torch.Generator().manual_seed(0)).argsort(1)
    sides = torch.cat([side[None], side[orders]])
    explained = ((sides @ (hat - hat.diag().diag())) * sides).sum(1)
    return float((explained >= explained[0] - 1e-12).double().mean())


def _separation(hat: Tensor, is_new: Tensor, predicted: Tensor) -> float:
    """The AUC with which the regression tells a new image, unseen, from fitted ones of the same predicted class."""
    side = is_new.double() - is_new.double().mean()
    scores = (hat - hat.diag().diag()) @ side / (1 - hat.diag())
    higher = scores[is_new][:, None] > scores[~is_new]
    same_class = predicted[is_new][:, None] == predicted[~is_new]
    comparable = same_class.any(1)
    if not comparable.any():
        return float(higher.double().mean())
    return float(((higher & same_class).sum(1)[comparable] / same_class.sum(1)[comparable]).mean())


def _shares(probs: Tensor, classes: list[str]) -> dict[str, float]:
    counts = probs.argmax(1).bincount(minlength=len(classes))
    return dict(zip(classes, (counts / len(probs)).tolist()))
