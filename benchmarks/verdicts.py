"""How often a site's verdict says something false, on synthetic embeddings and on the nine medical sites.

    python benchmarks/verdicts.py --runs 40
    python benchmarks/verdicts.py --runs 10 --out runs/sites --csv results/auto/verdicts.csv    # the medical sites

The user labels in rounds, looks after each, and stops as soon as the verdict is false. results/auto/README.md says
what each rate counts.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import drift
import numpy as np
import pandas as pd
import torch
from new_sites import MEDICAL, Labeller, directions, held_back, patients_of
from scipy.stats import beta
from sklearn.metrics import roc_auc_score
from synthetic import World

from styledg.adapt.profiles import Profile
from styledg.runtime import files
from styledg.site.evidence import Evidence
from styledg.site.fit import Fitter, Policy, fit
from styledg.site.fitted import Answers
from styledg.site.labels.answers import Labels
from styledg.site.monitor.drift import check
from styledg.site.unlabelled.auto import SiteMode
from styledg.site.verdict import Status, assess

MOST_LABELS = 120  # images, or the patients of a table
USEFUL_LABELS = 80
USEFUL = {"accuracy": 0.8}  # which a model of 95% should be shown to meet
FOLDER = 2000  # images
POPULATION = 20000  # later images, which give the truth
ONE_DEVIATION = 0.68
HAIR = 1e-4  # by which a requirement lies beyond the truth

RARE = 0.9, 0.1
MANY = (1 / 31,) * 31
WORLDS = {
    "2 even classes": World(),
    "a class of 10%": World(RARE),
    "a coin": World(accuracy=0.5),
    "31 classes": World(MANY),
    "a class that the model lacks": World(lacking=0.03),
    "cannot tell": World(unsure=True),
    "patients in names": World(patients="names"),
    "patients in a table": World(patients="table"),
    "patients whose images are nearly one": World(patients="names", patient_share=0.95),
    "patients, a class of 10%": World(RARE, patients="names"),
    "patients, 31 classes": World(MANY, patients="names"),
    "patients, cannot tell": World(patients="names", unsure=True),
}

Row = dict


def true_figures(answers: Answers, truth: np.ndarray, classes: list[str]) -> dict[str, float]:
    right = answers.prediction.numpy() == truth
    recalls = {classes[number]: right[truth == number].mean() for number in np.unique(truth[truth >= 0])}
    figures = {"accuracy": right.mean(), "balanced_accuracy": np.mean(list(recalls.values()))}
    if len(classes) == len(recalls) == 2:
        figures["auc"] = roc_auc_score(truth[truth >= 0], answers.probs[truth >= 0, 1])
    last = list(recalls)[-1]
    return figures | {last: recalls[last]}


def plausible(name: str, value: float, truth: np.ndarray, classes: list[str]) -> tuple[float, float]:
    """Where a figure of few images leaves the truth, to one standard error. A recall of 7 in 7 is no 100%."""
    counts = np.bincount(truth[truth >= 0], minlength=len(classes))
    present = counts[counts > 0]
    sizes = {"accuracy": len(truth), "balanced_accuracy": len(present) ** 2 / (1 / present).sum(), "auc": present.min()}
    size = sizes[name] if name in sizes else counts[classes.index(name)]
    low, high = beta.interval(ONE_DEVIATION, size * value + 0.5, size * (1 - value) + 0.5)
    return min(low, value), max(high, value)


def false_statements(fitter: Fitter, labeller: Labeller, later: Evidence, truth: np.ndarray, few: bool = False) -> Row:
    """Whether each was made after any round. Each requirement is the one that makes a false verdict likeliest."""
    made: Row = {}
    for labels in labeller.in_rounds(fitter, MOST_LABELS):
        site = fitter.site(labels)
        verdict = assess(site, fitter.evidence, labels, fitter.profile)
        for name, value in true_figures(site.answer(later), truth, later.classes).items():
            kind = "recall" if name in later.classes else name
            low, high = plausible(name, value, truth, later.classes) if few else (value, value)
            figure = verdict.cases and verdict.cases.figure(name)
            said = {
                "Ready": replace(verdict, requirement={name: high + HAIR}).status is Status.READY,
                "Not good enough": replace(verdict, requirement={name: low - HAIR}).status is Status.NOT_GOOD_ENOUGH,
                "interval": bool(figure and (figure["low"] > high or figure["high"] < low)),
            }
            for statement, is_false in said.items():
                made[f"false {statement}", kind] = made.get((f"false {statement}", kind), False) or is_false
    return made


def becomes_ready(world: World, rng: np.random.Generator) -> bool:
    evidence, truth = replace(world, accuracy=0.95, lacking=0).site(FOLDER, rng)
    fitter = Fitter(evidence, None, Policy(SiteMode(), require=USEFUL))
    rounds = Labeller(evidence, world.told(evidence, truth), 0).in_rounds(fitter, USEFUL_LABELS)
    return any(assess(fitter.site(labels), evidence, labels, None).status is Status.READY for labels in rounds)


def synthetic_statements(world: World, rng: np.random.Generator, population: int = POPULATION) -> Row:
    evidence, truth = world.site(FOLDER, rng)
    labeller = Labeller(evidence, world.told(evidence, truth), 0)
    fitter = Fitter(evidence, None, Policy(SiteMode()))
    made = false_statements(fitter, labeller, *world.site(population, rng))
    window, _ = world.site(drift.NEW * (4 if world.patients else 1), rng)
    return made | {("false alarm", ""): bool(check(fitter.site(Labels()), window).changed)}


def synthetic_run(world: World, seed: int) -> Row:
    rng = np.random.default_rng(seed)
    row = synthetic_statements(world, rng)
    site = fit(world.site(FOLDER // 4, rng)[0], None, Labels(), Policy(SiteMode()))
    row["changed look found", ""] = check(site, world.site(drift.NEW, rng, look=0.75)[0]).kind == "look"
    row["Ready in time", ""] = becomes_ready(world, rng)
    return row


def real_runs(evidence: Evidence, truth: np.ndarray, profile: Profile, runs: int) -> Iterator[Row]:
    """The truth is that of a third of the images, which share no patient with the others."""
    for seed in range(runs):
        unseen, offered = held_back(patients_of(evidence), np.random.default_rng(seed))
        folder = evidence.subset(torch.tensor(offered))
        later = evidence.subset(torch.tensor(unseen))
        labeller = Labeller(folder, truth[offered], seed)
        yield false_statements(Fitter(folder, profile, Policy()), labeller, later, truth[unseen], few=True)


def rates(setting: str, runs: list[Row]) -> pd.DataFrame:
    outcomes = pd.DataFrame([(*key, made) for run in runs for key, made in run.items()], columns=["event", "of", "is"])
    table = outcomes.groupby(["event", "of"], sort=False)["is"].agg(rate="mean", runs="size").round(3).reset_index()
    worst = table.groupby("event", sort=False)["rate"].max()
    print(f"{setting}: {', '.join(f'{event} {rate:.0%}' for event, rate in worst.items())}", flush=True)
    return table.assign(setting=setting)[["setting", *table]]


def medical_rates(out: Path, count: int) -> Iterator[pd.DataFrame]:
    for name in MEDICAL:
        every = list(directions(name, "probe", out))
        for direction in every:
            runs = list(real_runs(*direction.embedded(), direction.model.profile, count))
            runs += drift.trials(direction, [other for other in every if other is not direction], count)
            yield rates(direction.target, runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--csv", type=Path, help="for each figure's rate; only the worst one's is printed")
    parser.add_argument("--out", type=Path, help="take the medical sites, and keep their runs and embeddings here")
    parser.add_argument("--runs", type=int, default=100, help="of each setting or site")
    args = parser.parse_args()
    if args.out:
        tables = list(medical_rates(args.out, args.runs))
    else:
        tables = [rates(name, [synthetic_run(one, seed) for seed in range(args.runs)]) for name, one in WORLDS.items()]
    if args.csv:
        files.write_text(args.csv, pd.concat(tables).to_csv(index=False))


if __name__ == "__main__":
    main()
