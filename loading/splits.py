"""Dividing a fold's source images into training and validation, and what would leak across that line."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol

import datasets
from datasets import Dataset, Sample
from plumbing.errors import UserError, some


class Listed(Protocol):
    @property
    def path(self) -> str: ...
    @property
    def label(self) -> str: ...
    @property
    def domain(self) -> str: ...


def divide(
    dataset: Dataset, images: Sequence[Listed], split: str, pictures: Mapping[str, str]
) -> tuple[str, dict[str, str]]:
    """The split that applies, and each path's part: train, val, or test for one that is not used."""
    domains = list(dict.fromkeys(image.domain for image in images))

    def grouped(own: Sequence[Listed], *ties: Mapping[str, str]) -> set[str]:
        return datasets.grouped_validation({image.path: (image.domain, image.label) for image in own}, ties)

    parts = {image.path: "train" for image in images}
    lists = [datasets.official_validation(dataset, name) if split == "official" else None for name in domains]
    if dataset.honours_parts(split):
        if not dataset.parts:
            raise UserError("split=given needs train, val and test folders, or a split column. Add them, or drop it.")
        split, parts, chosen = "given", {path: dataset.parts.get(path, "train") for path in parts}, set()
        if "val" not in parts.values():
            chosen = grouped([image for image in images if parts[image.path] == "train"], dataset.groups, pictures)
    elif all(listed is not None for listed in lists):
        chosen = set().union(*filter(None, lists)) & parts.keys()
    elif split == "grouped" or (dataset.groups and dataset.groups_bind):
        split, chosen = "grouped", grouped(images, dataset.groups, pictures)
    else:
        split, chosen = "stratified", set()
        for name in domains:
            chosen |= datasets.stratified_validation(Sample(i.path, i.label) for i in images if i.domain == name)
    return split, parts | dict.fromkeys(chosen, "val")


def shared(first: Sequence[Listed], second: Sequence[Listed], values: Mapping[str, str]) -> list[str]:
    """The paths of `second` whose group or picture is also in `first`."""
    seen = {values[image.path] for image in first if image.path in values}
    return [image.path for image in second if values.get(image.path) in seen]


def leaks(
    dataset: Dataset, train: Sequence[Listed], val: Sequence[Listed], split: str, pictures: Mapping[str, str]
) -> list[str]:
    """What makes source validation look better than it is, or a label doubtful."""
    found = []
    fix = "move them to one side" if split == "given" else "--set split=grouped keeps them together"
    for what, values in {"a copy": pictures, "their group": dataset.groups}.items():
        if paths := shared(train, val, values):
            found.append(
                f"{len(paths)} of {len(val)} validation images have {what} in training, which flatters source "
                f"validation ({some(paths, 2)}); {fix}"
            )
    by_picture: dict[str, dict[str, str]] = defaultdict(dict)
    for image in [*train, *val]:
        by_picture[pictures[image.path]].setdefault(image.label, image.path)
    if conflicts := [" = ".join(paths.values()) for paths in by_picture.values() if len(paths) > 1]:
        found.append(
            f"{len(conflicts)} pictures have copies with different labels ({some(conflicts, 2)}); correct them"
        )
    return found
