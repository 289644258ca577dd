"""The order of an epoch's images."""

import torch
from torch import Tensor

PER_CLASS = 4  # images of one class that stand together


def _members(groups: Tensor) -> list[Tensor]:
    return list(groups.argsort(stable=True).split(groups.unique(return_counts=True)[1].tolist()))


def _drawn(members: Tensor, count: int) -> Tensor:
    """One shuffle after another, so that none repeats before all have had their turn."""
    return torch.cat([members[torch.randperm(len(members))] for _ in range(-(-count // len(members)))])[:count]


def by_domain(domains: Tensor) -> Tensor:
    """The sources take turns. An epoch keeps its length, so small ones repeat and large ones are cut short."""
    members = _members(domains)
    turns = -(-len(domains) // len(members))
    return torch.stack([_drawn(own, turns) for own in members], 1).flatten()[: len(domains)]


def by_class(labels: Tensor) -> Tensor:
    """Shuffled runs of one class, so that every image has positives in its batch (Hermans et al., 2017)."""
    runs = torch.cat([_drawn(own, -(-len(own) // PER_CLASS) * PER_CLASS) for own in _members(labels)]).view(
        -1, PER_CLASS
    )
    return runs[torch.randperm(len(runs))].flatten()[: len(labels)]


def order(kind: str, labels: Tensor, domains: Tensor) -> Tensor:
    if kind == "domains":
        return by_domain(domains)
    return by_class(labels.cpu()) if kind == "classes" else torch.randperm(len(labels))
