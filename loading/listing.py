"""A data set as it is listed, whatever it was read from."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from loading.catalog import Known, plain_name
from plumbing.errors import UserError, some

NO_DOMAIN = "none"  # as a test domain: train on every domain
LAYOUT = "<domain>/<class>/<image>"
# The names of a user's own split, and the part that each means. Dassl's `full` is its `train` and `crossval`.
PARTS = {
    **dict.fromkeys(("train", "training", "full"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "crossval", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Sample(NamedTuple):
    path: str  # relative to the data set
    label: str


@dataclass(frozen=True)
class Dataset:
    root: Path  # the folder that holds the domains
    domains: dict[str, list[Sample]]
    known: Known | None
    groups: dict[str, str] = field(default_factory=dict)  # by path: the patient, slide or video
    parts: dict[str, str] = field(default_factory=dict)  # by path: train, val or test, in the user's own split
    manifest: Path | None = None
    groups_bind: bool = True  # False where released versions split these folders image by image

    @property
    def domains_are_parts(self) -> bool:
        """One site, whose train, val and test are listed as domains."""
        return bool(self.parts) and all(name.lower() in PARTS for name in self.domains)

    def honours_parts(self, split: str) -> bool:
        return split == "given" or bool(self.manifest and self.parts)

    def sources(self, test_domain: str) -> list[str]:
        sources = [name for name in self.domains if name != test_domain]
        if not sources:
            raise UserError(f"{test_domain} is the only domain, so none is left to train on. Pass --test-domain none.")
        return sources

    def counts(self) -> dict[str, int]:
        return {name: len(samples) for name, samples in self.domains.items()}

    def count_mismatch(self, known: Known) -> str:
        counts = self.counts()
        return ", ".join(
            f"{name} has {counts.get(name, 0)} (published: {known.counts.get(name, 0)})"
            for name in known.counts | counts
            if counts.get(name) != known.counts.get(name)
        )


def file_name(path: str) -> str:
    return unicodedata.normalize("NFC", path.rpartition("/")[2])


def in_order(samples: list[Sample]) -> list[Sample]:
    """By class and file name, not by path, so that every layout gives the same order."""
    return sorted(samples, key=lambda sample: (sample.label.casefold(), file_name(sample.path), sample.path))


def excluded(path: str, patterns: Sequence[str]) -> bool:
    """A pattern may fit the whole relative path, or any tail of it. Letter case is ignored."""
    path = unicodedata.normalize("NFC", path).casefold()
    wanted = (unicodedata.normalize("NFC", pattern).casefold().replace("\\", "/").rstrip("/") for pattern in patterns)
    return any(fnmatchcase(f"/{path}/", f"*/{pattern}/*") for pattern in wanted)


def check_classes(domains: dict[str, list[Sample]]) -> None:
    classes = {name: {sample.label for sample in samples} for name, samples in domains.items()}
    for name, own in classes.items():
        others = set().union(*(labels for other, labels in classes.items() if other != name))
        respelled = {label for label in own - others if plain_name(label) in map(plain_name, others - own)}
        if others and (respelled or 2 * len(own & others) < min(len(own), len(others))):
            raise UserError(
                f"the class names of {name} do not match the other domains'. Only in {name}: "
                f"{some(sorted(own - others))}; only elsewhere: {some(sorted(others - own))}.\n"
                "Give each class the same name in every domain. If these are one site's classes, use a manifest."
            )
