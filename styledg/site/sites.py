"""All that is fitted to a site, with or without labels, and the file that keeps it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from styledg.adapt.engine import Engine
from styledg.adapt.profiles import Profile
from styledg.runtime import files
from styledg.runtime.errors import UserError, some
from styledg.runtime.runs import Record
from styledg.site import auto, evidence, labels
from styledg.site.auto import Affine, Rule, Spread
from styledg.site.evidence import Evidence
from styledg.site.labels import UNKNOWN

FOLDS = 10  # of the labels, so that each is predicted without itself
RUN_FILES = "model.pth", "bank.pth", "profile.pth"
NEVER = 2.0  # no uncertainty is above it


def doubt(probs: Tensor) -> Tensor:
    """One minus the top probability, as the sum of the others, which still ranks images whose top rounds to 1."""
    return probs.topk(probs.shape[1], dim=1).values[:, 1:].sum(1)


@dataclass(frozen=True)
class Site:
    """Answers for one image at a time."""

    rule: Rule
    unfamiliar_below: float = -1.0  # in likeness
    review_above: float = NEVER  # in doubt
    favoured: tuple[int, float] | None = None  # a class, and the probability from which it is named
    of_groups: bool = False  # those two thresholds hold for the mean of a group's images
    measured: Record | None = None  # on a random sample, when it was fitted

    def decide(self, probs: Tensor) -> Tensor:
        if self.favoured is None:
            return probs.argmax(1)
        own = torch.arange(probs.shape[1]) == self.favoured[0]
        return torch.where(own, torch.where(probs >= self.favoured[1], 2.0, -1.0), probs).argmax(1)

    def answers(self, probs: Tensor, likeness: Tensor) -> dict[str, Tensor]:
        unfamiliar = likeness < self.unfamiliar_below
        review = unfamiliar | (doubt(probs) > self.review_above)
        return {"probs": probs, "prediction": self.decide(probs), "unfamiliar": unfamiliar, "review": review}

    def need_single_images(self) -> None:
        if self.of_groups:
            raise UserError(
                "this site's --max-error or --sensitivity holds for whole groups. Give predict.py a table of path and "
                "group, or fit the site without groups."
            )

    def save(self, path: Path, about: Record) -> None:
        rule = self.rule.start, {name: vars(step) for name, step in self.rule.steps.items()}
        files.write_pth(path, {"format": files.FORMAT, **about, "site": vars(self) | {"rule": rule}})


def digests(run: Path) -> Record:
    """Of what a site's answers rest on."""
    return {path.name: files.file_digest(path) for name in RUN_FILES if (path := run / name).exists()}


def load(path: Path, run: Path) -> tuple[Site, Record]:
    content = files.read_pth(path, ["site", "mode", "run"], "Pass a file that predict.py --save-site wrote.")
    if not content["run"].items() <= digests(run).items():
        raise UserError(f"{path} was fitted with another run, bank or profile than {run}. Pass that, or fit it again.")
    start, saved = content["site"]["rule"]
    steps = {name: Spread(**own) if "anchors" in own else Affine(**own) for name, own in saved.items()}
    return Site(**content["site"] | {"rule": Rule(start, steps)}), content


@dataclass(frozen=True)
class Wishes:
    """What a user asks of a site's fit."""

    shares: Tensor | None = None
    max_error: float | None = None
    confidence: float = 0.95
    sensitivity: tuple[str, float] | None = None

    def __post_init__(self) -> None:
        if self.sensitivity and (self.max_error or self.shares is not None):
            raise UserError("--sensitivity would undo --max-error and --class-shares, or they it. Pass one of them.")


@dataclass
class Fit:
    """`rule` is what a mode made of the evidence. `known` are labels by row; `sample` are the rows drawn at random."""

    engine: Engine
    seen: Evidence
    rule: Rule
    wishes: Wishes = Wishes()
    known: Mapping[int, int] = field(default_factory=dict)
    sample: Sequence[int] = ()
    groups: Tensor | None = None  # each row's unit: the first row of its group, which is drawn and judged as one

    def __post_init__(self) -> None:
        self.familiarity = evidence.familiarity(self.seen, self.engine.profile)
        self.probs, self.z = self.rule(self.seen), partial(self.rule.directions, self.seen)
        self.units = torch.arange(len(self.probs)) if self.groups is None else self.groups
        own = self.familiarity.likeness  # a group is as unfamiliar as its least familiar image
        self.unit_likeness = own.scatter_reduce(0, self.units, own, "amin")[self.units]
        self.found: Record = {}

    @property
    def unit_name(self) -> str:
        return "images" if self.groups is None else "groups"

    def by_group(self, values: Tensor) -> Tensor:
        """Each row gets its group's mean."""
        if self.groups is None:
            return values
        totals = torch.zeros_like(values).index_add_(0, self.units, values)
        return totals[self.units] / self.units.bincount()[self.units, None]

    def taught(self, rows: Sequence[int]) -> tuple[Rule, Tensor]:
        """The rule after these rows' labels and the given shares, and its probabilities."""
        rule, probs = self.rule, self.probs
        if rows := [row for row in rows if self.known[row] != UNKNOWN]:
            step = auto.correction(probs, self.z, rows, torch.tensor([self.known[row] for row in rows]))
            rule = rule.then("labels", step)
            probs = evidence.in_chunks(lambda at: step(self.probs[at], self.z(at)), len(probs))
        if self.wishes.shares is not None:
            step = auto.to_shares(probs, self.wishes.shares)
            rule, probs = rule.then("shares", step), step(probs)
        return rule, probs

    def cross_validated(self) -> Tensor:
        """Probabilities in which no labelled image has had its own label, or its group's."""
        probs, units = self.probs.clone(), sorted({int(self.units[row]) for row in self.known})
        for fold in range(min(FOLDS, len(units))):
            left = torch.isin(self.units, torch.tensor(units[fold::FOLDS]))
            probs[left] = self.taught([row for row in self.known if not left[row]])[1][left]
        return self.by_group(probs)

    def operating_point(self, unseen: Tensor, profile: Profile | None) -> list[tuple[int, float] | None]:
        """The threshold that a new image of the class passes that often: an order statistic of random ones.

        Then the one that each of the sample's own would have had to pass, had it been left out.
        """
        if self.wishes.sensitivity is None:
            return [None, None]
        name, wanted = self.wishes.sensitivity
        if name not in self.engine.classes:
            raise UserError(f"--sensitivity names {name}, which is none of {some(self.engine.classes, 40)}. Pass one.")
        k, needed = self.engine.classes.index(name), math.ceil(wanted / (1 - wanted) - 1e-9)
        scores, basis = unseen[[row for row in self.sample if self.known.get(row) == k], k], "labels"
        if len(scores) < needed and profile and profile.unseen and self.rule.start in profile.validation:
            validation = self.taught(list(self.known))[0](profile.validation)
            scores, basis = validation[profile.labels == k, k], "source validation"
        if len(scores) < needed:
            raise UserError(f"a sensitivity of {wanted:g} needs {needed} images of {name}. Label a larger --sample.")
        place, ranked = math.floor((1 - wanted) * (len(scores) + 1) + 1e-9) - 1, scores.sort().values.tolist()
        found = {"class": name, "sensitivity": wanted, "threshold": ranked[place], "rests_on": basis, "n": len(scores)}
        self.found["operating_point"] = found
        return [(k, ranked[place]), (k, [*ranked, NEVER][place + (basis == "labels")])]

    def certified(self, site: Site, max_error: float) -> Site:
        """The look that spares most unlabelled images their review. If none does, all labels correct `site`."""
        best, accepted, used = replace(site, review_above=-1.0), 0, 0
        for size, fitted, risk in labels.looks(max_error, self.wishes.confidence):
            if size > len(self.sample):
                break
            first = torch.isin(self.units, torch.tensor(self.sample[:fitted], dtype=torch.long))
            rule, probs = self.taught([row for row in self.known if first[row]])
            familiar = self.unit_likeness >= site.unfamiliar_below
            open_to_test = ~first & familiar & (self.units == torch.arange(len(probs)))
            uncertainty, predicted = doubt(self.by_group(probs)), site.decide(self.by_group(probs)).tolist()
            ranked = uncertainty.argsort(stable=True)
            rank = {row: place for place, row in enumerate(ranked[open_to_test[ranked]].tolist())}
            tested = [row for row in self.sample[fitted:size] if row in rank]
            wrong = np.array([predicted[row] != self.known.get(row) for row in tested], bool)  # an empty row is wrong
            count = labels.certify(np.array([rank[row] for row in tested]), wrong, len(rank), max_error, risk)
            if (spared := len(set(list(rank)[:count]).difference(self.sample, self.known))) > accepted:
                limit = NEVER if count == len(rank) else float(uncertainty[list(rank)[count - 1 : count + 1]].mean())
                best, accepted, used = replace(site, rule=rule, review_above=limit), spared, fitted
        more = min(size, len(self.units.unique())) - len(self.sample)
        counts = {"accepted": accepted, "labels": len(self.sample), "fitted": used, "more_labels": more}
        self.found["certificate"] = {"max_error": max_error, "confidence": self.wishes.confidence, **counts}
        return best

    def site(self) -> Site:
        """Also fills `found` with what was measured and promised."""
        wishes, rule, unseen = self.wishes, self.taught(list(self.known))[0], self.cross_validated()
        favoured, if_left_out = self.operating_point(unseen, self.engine.profile)
        of_groups = self.groups is not None and bool(wishes.max_error or favoured)
        site = Site(rule, self.familiarity.unfamiliar_below, favoured=favoured, of_groups=of_groups)
        judged = [row for row in self.sample if row in self.known]
        if wishes.max_error:
            site = self.certified(site, wishes.max_error)
        if self.found.get("certificate", {}).get("accepted"):  # its rule has seen only the first labels
            unseen = self.by_group(site.rule(self.seen))
            judged = [row for row in self.sample[self.found["certificate"]["fitted"] :] if row in self.known]
        if judged:
            truth = np.array([self.known[row] for row in judged])
            empty = sum(row not in self.known for row in self.sample)
            counts = self.engine.profile.class_counts if self.engine.profile else torch.tensor([1, 0])
            positive = favoured[0] if favoured else len(counts) - 1 - int(counts.flip(0).argmin())  # the rarer
            decided = (own.decide(unseen[judged]).numpy() for own in (replace(site, favoured=if_left_out), site))
            answers = unseen[judged].numpy(), np.where(truth == positive, *decided), truth
            measured = labels.measure(*answers, self.engine.classes, positive, empty, wishes.confidence)
            self.found["measured"] = measured | {"unit": self.unit_name}
        return replace(site, measured=self.found.get("measured"))
