"""Judge auto, the second reading and the use of labels on the development sets.

    python benchmarks/sites.py --out runs/sites --csv results/auto/cases.csv
    python benchmarks/sites.py --out runs/sites --data BloodCells --preset cpu --csv cases.csv

It trains what is missing, and each image passes through the network once. Rows replace those of the same data and
preset in the file. results/auto/README.md describes the cases.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from new_sites import DATA, MEDICAL, Labeller, directions, held_back, patients_of

from styledg.adapt.profiles import Profile
from styledg.runtime import files
from styledg.site.evidence import Evidence
from styledg.site.fit import Fitter, Policy
from styledg.site.labels.answers import Labels
from styledg.site.steps import Rule
from styledg.site.unlabelled import shares

MEDICAL_DRAWS = 20
OTHER_DRAWS = 5  # Those sets are larger, and their draws differ less.
BUDGETS = 40, 80  # labels in all
SHORT = 30  # images
SKEWED = 300  # images at most, with shares from a Dirichlet distribution of this concentration:
CONCENTRATION = 0.5
MAX_ERROR = 0.1
BOUND_SIZES = 40, 80, 160, 320  # through which a sample grows until its bound is met
KEYS = ["data", "preset", "target", "case", "mode"]

Row = dict


def scores(predicted: torch.Tensor, truth: np.ndarray) -> Row:
    right = predicted.numpy() == truth
    recalls = [right[truth == number].mean() for number in np.unique(truth)]
    return {"accuracy": right.mean(), "balanced": np.mean(recalls), "worst": min(recalls)}


def folders(truth: np.ndarray, draws: int, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Each case, and the rows that its folder holds."""
    members = [np.flatnonzero(truth == number) for number in np.unique(truth)]
    yield "whole", np.arange(len(truth))
    for _ in range(draws):
        counts = rng.multinomial(SKEWED, rng.dirichlet([CONCENTRATION] * len(members)))
        drawn = [rng.permutation(rows)[:count] for rows, count in zip(members, counts)]
        yield "skewed", rng.permutation(np.concatenate(drawn))
        yield "short", rng.permutation(len(truth))[:SHORT]
    for rows in members:
        yield "one_class", rows


def without_labels(evidence: Evidence, profile: Profile, truth: np.ndarray) -> Iterator[Row]:
    fitter = Fitter(evidence, profile, Policy())
    site = fitter.site(Labels())
    answers = site.answer(evidence)
    wrong = answers.prediction.numpy() != truth
    marked = {"marked": float(answers.review.float().mean()), "unfamiliar": float(answers.unfamiliar.float().mean())}
    if wrong.any():
        marked["errors_marked"] = answers.review.numpy()[wrong].mean()
    yield {"mode": "auto", **scores(answers.prediction, truth), **marked}

    true_shares = torch.tensor(np.bincount(truth, minlength=len(evidence.classes)) / len(truth))
    rules = {"plain": Rule(), "shares": site.rule.then("shares", shares.to_shares(answers.probs, true_shares))}
    shifted = fitter.corrector.shifted
    rules["mixed"] = site.rule.then("shifted", shifted) if shifted else site.rule
    for step in ("same counts", "smooth", "small classes kept"):
        rules[f"no {step}"] = replace(
            site.rule, steps={name: kept for name, kept in site.rule.steps.items() if name != step}
        )
    for name, rule in rules.items():
        yield {"mode": name, **scores(rule(evidence.arrays).argmax(1), truth)}


def with_labels(
    evidence: Evidence, profile: Profile, truth: np.ndarray, seed: int, budgets: tuple[int, ...]
) -> Iterator[Row]:
    """A site is fitted on two thirds of the images, and scored on the third that shares no patient with those."""
    unseen, offered = held_back(patients_of(evidence), np.random.default_rng(seed))
    pool = evidence.subset(torch.tensor(offered))
    later = evidence.subset(torch.tensor(unseen))
    fitter = Fitter(pool, profile, Policy())

    def judged(mode: str, labels: Labels) -> Row:
        site = fitter.site(labels)
        answers = site.answer(later)
        marked = float(answers.review.float().mean())
        return {"mode": mode, **scores(answers.prediction, truth[unseen]), "marked": marked}

    yield {"mode": "plain, held back", **scores(later.arrays["plain"].argmax(1), truth[unseen])}
    yield judged("auto, held back", Labels())
    yield judged(f"{budgets[0]} random labels", Labeller(pool, truth[offered], seed).at_random(budgets[0]))
    for labels in Labeller(pool, truth[offered], seed).in_rounds(fitter, budgets[-1]):
        if len(labels.answers) in budgets:
            yield judged(f"{len(labels.answers)} labels", labels)


def error_bound(fitter: Fitter, truth: np.ndarray, seed: int) -> Row:
    """Labels are added until the bound is certified, or until most of the site would be labelled."""
    labeller = Labeller(fitter.evidence, truth, seed)
    for size in (size for size in BOUND_SIZES if size < 0.7 * len(truth)):
        labels = labeller.at_random(size)
        site = fitter.site(labels)
        if site.certificate["accepted"]:
            answers = site.answer(fitter.evidence)
            unreviewed = ~answers.review.numpy() & ~np.isin(np.arange(len(truth)), list(labels.answers))
            errors = (answers.prediction.numpy() != truth)[unreviewed].mean()
            return {"mode": "bound", "given": True, "covered": errors <= MAX_ERROR}
    return {"mode": "bound", "given": False, "covered": True}


def judge(evidence: Evidence, profile: Profile, truth: np.ndarray, draws: int) -> Iterator[Row]:
    bounded = Fitter(evidence, profile, Policy(max_error=MAX_ERROR))
    for number, (case, rows) in enumerate(folders(truth, draws, np.random.default_rng(0))):
        folder = evidence.subset(torch.tensor(rows))
        found = list(without_labels(folder, profile, truth[rows]))
        if case == "whole":
            for seed in range(draws):
                found += with_labels(folder, profile, truth, seed, BUDGETS)
                found.append(error_bound(bounded, truth, seed))
        elif case == "skewed" and len(rows) >= 2 * BUDGETS[0]:
            found += with_labels(folder, profile, truth[rows], number, BUDGETS[:1])
        yield from ({"case": case, **row} for row in found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="keeps the runs and their embeddings")
    parser.add_argument("--csv", type=Path, required=True)
    parser.add_argument("--data", nargs="+", choices=DATA, default=list(DATA))
    parser.add_argument("--preset", nargs="+", default=["probe"])
    args = parser.parse_args()
    for preset in args.preset:
        for name in args.data:
            rows = []
            for direction in directions(name, preset, args.out):
                evidence, truth = direction.embedded()
                judged = judge(
                    evidence, direction.model.profile, truth, MEDICAL_DRAWS if name in MEDICAL else OTHER_DRAWS
                )
                rows += [{"target": direction.target, **row} for row in judged]
            draws = (
                pd.DataFrame(rows)
                .assign(data=name, preset=preset)
                .set_index(KEYS)
                .astype(float)
                .groupby(KEYS, sort=False)
            )
            means = draws.mean().assign(draws=draws.size()).round(4).reset_index()
            print(means.drop(columns=KEYS[:2]).to_string(index=False, na_rep=""), flush=True)
            if args.csv.exists():
                means = pd.concat([pd.read_csv(args.csv).query("data != @name or preset != @preset"), means])
            files.write_text(args.csv, means.to_csv(index=False))


if __name__ == "__main__":
    main()
