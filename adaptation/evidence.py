"""What one pass tells of each image, and the profile that keeps the same for a run's sources."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from banks import Bank
from models import Backbone
from plumbing import files
from plumbing.errors import UserError
from plumbing.records import Settings
from plumbing.runs import PROFILE
from views import Restyling, Views

STYLES = {"single_0": Restyling((0,)), "single_1": Restyling((1,))}
DISTANCE_STAGE = 1
REFERENCES = 4000  # training images that a profile keeps, shared evenly by domains and classes
VALIDATION_IMAGES = 1000

# "embedding" (N, C) and "plain" (N, K); with a bank "distance" (N,); if restyled, "restyled_embedding" (N, C) and for
# each of STYLES the mean probabilities over the sources (N, K).
Evidence = dict[str, Tensor]


def restyles(model: Backbone, bank: Bank | None) -> bool:
    """Restyling a transformer's tokens gains nothing, and takes several passes."""
    return bank is not None and model.family.pools_first


def look(views: Views, banked: bool, restyled: bool) -> Evidence:
    seen = {"embedding": views.features(), "plain": views.probs()}
    if banked:
        seen["distance"] = views.bank.distances(DISTANCE_STAGE, views.style(DISTANCE_STAGE)).amin(1)
    if restyled:
        features = {name: views.restyled_features(how) for name, how in STYLES.items()}
        seen |= {name: views.probs(own).mean(1) for name, own in features.items()}
        seen["restyled_embedding"] = torch.cat(list(features.values()), 1).mean(1)
    return {name: values.float().cpu() for name, values in seen.items()}


def joined(parts: Iterable[Evidence]) -> Evidence:
    listed = list(parts)
    return {name: torch.cat([part[name] for part in listed]) for name in listed[0]}


def rows(evidence: Mapping[str, Tensor], chosen: Tensor | slice) -> Evidence:
    return {name: values[chosen] for name, values in evidence.items()}


@dataclass(frozen=True, eq=False)
class Profile:
    class_counts: Tensor  # (K,), of the training images
    references: Tensor  # (M, C): embeddings of training images
    validation: Evidence
    labels: Tensor  # of the validation images


def spread_evenly(groups: Sequence[object], most: int) -> list[int]:
    """Up to `most` positions, taking turns among the groups, but one of each in any case."""
    turns: dict[object, int] = {}
    ranked = []
    for position, group in enumerate(groups):
        turns[group] = turns.get(group, -1) + 1
        ranked.append((turns[group], position))
    return sorted(position for _, position in sorted(ranked)[: max(most, len(turns))])


def save(profile: Profile, folder: Path, settings: Settings) -> None:
    files.write_pth(folder / PROFILE, {"format": files.FORMAT, "settings": settings, **vars(profile)})


def load(folder: Path, extract: str) -> Profile | None:
    """Nothing for a run whose bank was extracted before there were profiles. `extract` is the command."""
    path, again = folder / PROFILE, f"Run: {extract} --overwrite"
    if not path.exists():
        return None
    content = files.read_pth(path, [*Profile.__annotations__, "settings"], again)
    if content["settings"]["checkpoint"] != files.file_digest(folder / "model.pth"):
        raise UserError(f"{path} comes from another checkpoint than the model.pth beside it. {again}")
    return Profile(**{name: content[name] for name in Profile.__annotations__})
