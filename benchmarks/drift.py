"""What the check for drift says of 50 new images at a real site. verdicts.py runs it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from new_sites import Direction, by_patient, held_back, patients_of
from PIL import Image, ImageFilter

from styledg.site.embed import embed
from styledg.site.evidence import Evidence
from styledg.site.fit import Policy, fit
from styledg.site.labels.answers import Labels
from styledg.site.monitor.drift import FEWEST, check

NEW = 50  # images
SECOND_SCANNER = 8, 16, 25  # of them


def gamma(power: float):
    return lambda image: image.point(lambda value: round(255 * (value / 255) ** power))


def blur(radius: float):
    return lambda image: image.filter(ImageFilter.GaussianBlur(radius))


def cast(strength: float):
    gains = np.array([1 + strength, 1, 1 - strength])
    return lambda image: Image.fromarray((np.asarray(image) * gains).clip(0, 255).astype(np.uint8))


LOOKS = {
    "gamma 0.7": gamma(0.7),
    "blur 1": blur(1),
    "cast 0.1": cast(0.1),
}


def joined(first: Evidence, second: Evidence) -> Evidence:
    arrays = {name: torch.cat([values, second.arrays[name]]) for name, values in first.arrays.items()}
    both = replace(first, arrays=arrays, names=first.names + second.names, pixel_ids=first.pixel_ids + second.pixel_ids)
    return both.subset(torch.randperm(len(both), generator=torch.Generator().manual_seed(0)))


def window(evidence: Evidence, rows: np.ndarray, count: int, rng: np.random.Generator) -> Evidence:
    """Of these rows, whole patients as they come."""
    chosen = rows[by_patient(patients_of(evidence)[rows], rng)[:count]]
    return evidence.subset(torch.tensor(np.sort(chosen)))


def trials(direction: Direction, others: list[Direction], draws: int) -> Iterator[dict]:
    """The site is fitted on two thirds of the images, and the new ones are of other patients."""
    model = direction.model
    evidence, truth = direction.embedded()
    elsewhere = [replace(other, model=model).embedded()[0] for other in others]
    # The changed looks take passes through the network, so the same images get them in every draw.
    first = [Image.open(direction.paths[position]).convert("RGB") for position in evidence.positions[:NEW]]
    changed = {name: embed(model, list(map(change, first)), evidence.names[:NEW]) for name, change in LOOKS.items()}

    for seed in range(draws):
        rng = np.random.default_rng(seed)
        later, fitted = held_back(patients_of(evidence), rng)
        site = fit(evidence.subset(torch.tensor(fitted[fitted >= NEW])), model.profile, Labels(), Policy())
        other = elsewhere[seed % len(elsewhere)]
        anywhere = np.arange(len(other))
        row = {("false alarm", ""): bool(check(site, window(evidence, later, NEW, rng)).changed)}
        row["another site found", ""] = check(site, window(other, anywhere, NEW, rng)).kind == "look"
        for name, new in changed.items():
            row["changed look found", name] = check(site, new).kind == "look"
        for count in SECOND_SCANNER:
            mixed = joined(window(evidence, later, NEW - count, rng), window(other, anywhere, count, rng))
            kind = check(site, mixed).kind
            row["second scanner found", f"{count} of {NEW}"] = kind == "look"
            row["second scanner called class shares", f"{count} of {NEW}"] = kind == "class shares"
        one_class = later[truth[later] == seed % len(evidence.classes)]
        if len(one_class) >= FEWEST:
            kind = check(site, window(evidence, one_class, NEW, rng)).kind
            row["one class found", ""] = kind is not None
            row["one class called a look", ""] = kind == "look"
        yield row
