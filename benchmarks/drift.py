"""How often the check for drift raises its alarm on 50 new images, on the development sets.

    python benchmarks/drift.py --out runs/sites --csv results/auto/drift.csv

A site is fitted on a random half of a target in the mode `plain`, and the new images come from the other half.
results/auto/README.md describes the changes.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from new_sites import DATA, MEDICAL, Direction, directions
from PIL import Image, ImageFilter

from styledg.runtime import files
from styledg.site.embed import embed
from styledg.site.evidence import Evidence
from styledg.site.fit import Policy, fit
from styledg.site.labels.answers import Labels
from styledg.site.monitor import drift

NEW = 50  # images
DRAWS = 20
MOST_FITTED = 300  # images
OTHER_SITES_IMAGES = 100
SHARE_CHANGE = 0.4  # the total variation between the fitted and the new class shares, as far as the images last


def gamma(power: float):
    return lambda image: image.point(lambda value: round(255 * (value / 255) ** power))


def blur(radius: float):
    return lambda image: image.filter(ImageFilter.GaussianBlur(radius))


def cast(strength: float):
    gains = np.array([1 + strength, 1, 1 - strength])
    return lambda image: Image.fromarray((np.asarray(image) * gains).clip(0, 255).astype(np.uint8))


LOOKS = {
    "gamma 0.7": gamma(0.7),
    "gamma 1.8": gamma(1.8),
    "blur 1": blur(1),
    "blur 2": blur(2),
    "cast 0.1": cast(0.1),
    "cast 0.25": cast(0.25),
}


def other_shares(truth: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One class gains SHARE_CHANGE of the folder, or loses it if it is common already."""
    present, counts = np.unique(truth[rows], return_counts=True)
    shares = counts / counts.sum()
    wanted = np.where(shares + SHARE_CHANGE <= 1, shares + SHARE_CHANGE, shares - SHARE_CHANGE)
    possible = np.flatnonzero((wanted * NEW <= counts) & ((1 - wanted) * NEW <= counts.sum() - counts))
    chosen = rng.choice(possible) if len(possible) else counts.argmax()
    count = min(round(wanted[chosen] * NEW), counts[chosen])
    of_class = truth[rows] == present[chosen]
    return np.concatenate([rows[of_class][:count], rows[~of_class][: NEW - count]])


def trials(direction: Direction, others: list[Direction]) -> Iterator[dict]:
    model = direction.model
    evidence, truth = direction.embedded()
    policy = Policy(model.methods()[0])

    def row(case: str, site, new: Evidence) -> dict:
        found = drift.check(site, new)
        return {
            "case": case,
            "alarm": bool(found.changed),
            "look": found.kind == "look",
            "shares": found.kind == "class shares",
        }

    # The changed looks take passes through the network, so the same 50 images get them in every draw.
    first = [Image.open(direction.paths[position]).convert("RGB") for position in evidence.positions[:NEW]]
    changed = {name: embed(model, [change(image) for image in first]) for name, change in LOOKS.items()}
    before = evidence.arrays["plain"][:NEW].argmax(1)
    elsewhere = []
    for other in others:
        spread = np.random.default_rng(0).permutation(len(other.paths))[:OTHER_SITES_IMAGES]
        elsewhere.append(embed(model, [other.paths[position] for position in spread]))

    for seed in range(DRAWS):
        rng = np.random.default_rng(seed)
        shuffled = NEW + rng.permutation(len(truth) - NEW)
        fitted, rest = np.split(shuffled, [min(MOST_FITTED, len(truth) // 2)])
        rest = rng.permutation(np.concatenate([rest, np.arange(NEW)]))
        site = fit(evidence.subset(torch.tensor(fitted)), model.profile, Labels(), policy)
        yield row("unchanged", site, evidence.subset(torch.tensor(rest[:NEW])))
        yield row("other shares", site, evidence.subset(torch.tensor(other_shares(truth, rest, rng))))
        one_class = rest[truth[rest] == np.unique(truth)[seed % len(np.unique(truth))]]
        if len(one_class) >= drift.FEWEST:
            yield row("one class", site, evidence.subset(torch.tensor(one_class[:NEW])))
        for new in elsewhere:
            yield row("another site", site, new.subset(torch.tensor(rng.permutation(len(new))[:NEW])))
        for name, new in changed.items():
            flipped = float((new.arrays["plain"].argmax(1) != before[new.positions]).float().mean())
            yield row(name, site, new) | {"predictions_changed": flipped}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="keeps the runs and their embeddings")
    parser.add_argument("--csv", type=Path, required=True)
    parser.add_argument("--data", nargs="+", choices=DATA, default=[*MEDICAL, "Office31", "PACS-3"])
    args = parser.parse_args()
    rows = []
    for name in args.data:
        every = list(directions(name, "probe", args.out, mode="plain"))
        for direction in every:
            others = [other for other in every if other is not direction]
            rows += [{"data": name, "target": direction.target, **row} for row in trials(direction, others)]
        means = pd.DataFrame(rows).groupby(["data", "target", "case"], sort=False).mean().round(4).reset_index()
        files.write_text(args.csv, means.to_csv(index=False))
    print(means.to_string(index=False, na_rep=""))


if __name__ == "__main__":
    main()
