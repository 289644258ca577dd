"""A data set as it is listed, and listing a folder of images in the layouts that labs and archives use."""

import os
import re
import shlex
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from styledg.data import catalog
from styledg.data.catalog import Known, plain_name
from styledg.data.finding import (
    IMAGE_FOLDERS,
    describe_suffixes,
    holds_masks,
    images_below,
    images_in,
    others_below,
    subfolders,
)
from styledg.runtime.errors import UserError, some, warn

NO_DOMAIN = "none"  # as a test domain: train on every domain
LAYOUT = "<domain>/<class>/<image>"
# The names of a user's own split, and the part that each means. Dassl's `full` is its `train` and `crossval`.
PART_WORDS = {
    **dict.fromkeys(("train", "training", "full"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "crossval", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
PART_ENDINGS = (
    "",
    *(gap + word for gap in ("", "_", "-", " ") for word in ("set", "data", "dataset", "images", "split")),
)
PARTS = {word + ending: part for word, part in PART_WORDS.items() for ending in PART_ENDINGS}


def name_a_split(names: Iterable[str]) -> bool:
    """Whether a training part and another stand among them, as in seg_train and seg_test."""
    found = {PART_WORDS.get(word) for name in names for word in re.findall("[a-z]+", name.lower()) if word != "full"}
    return "train" in found and bool(found & {"val", "test"})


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

    @property
    def domains_are_parts(self) -> bool:
        """One site, whose train, val and test are listed as domains."""
        return bool(self.parts) and all(name.lower() in PARTS for name in self.domains)

    def honours_parts(self, split: str) -> bool:
        return split == "given" or self.domains_are_parts or bool(self.manifest and self.parts)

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


UNKNOWN_FIX = "Convert them to PNG or TIFF, or pass --exclude."


def read_folders(folder: Path, known: Known | None, exclude: Sequence[str] = (), quiet: bool = False) -> Dataset:
    return _Reader(_unwrap(folder, known), known, exclude, quiet).dataset(folder)


def read_unlabelled(folder: Path, exclude: Sequence[str]) -> Dataset:
    """Each folder in it is a domain, unless it holds images itself."""
    own = {"site": folder} if images_in(folder) else {child.name: child for child in _with_images(folder)}
    listed = {name: [path.relative_to(folder).as_posix() for path in images_below(own[name])] for name in own}
    return Dataset(
        folder, {name: [Sample(path, "") for path in listed[name] if not excluded(path, exclude)] for name in own}, None
    )


def wider_data_set(dataset: Dataset) -> Path | None:
    """The folder above, if this single site is one of its domains."""
    site = Path(os.path.abspath(dataset.root))  # noqa: PTH100 (a link keeps its place)
    with suppress(UserError, OSError):
        classes = {child.name for child in subfolders(site)}
        siblings = (other for other in subfolders(site.parent) if other != site)
        if any(classes == {child.name for child in subfolders(other)} for other in siblings):  # before a long scan
            read_folders(site.parent, None, quiet=True)
            return site.parent
    return None


def _with_images(folder: Path) -> list[Path]:
    return [child for child in subfolders(folder) if next(images_below(child), None)]


def _unwrap(folder: Path, known: Known | None) -> Path:
    """Step into the wrappers of DomainBed's (`kfold/`) and Dassl's (`images/`) archives."""
    wrappers = {plain_name(name) for name in ("kfold", "images", *((known.name, *known.folders) if known else ()))}
    while len(children := _with_images(folder)) == 1 and plain_name(children[0].name) in wrappers:
        if any(images_in(grandchild) for grandchild in subfolders(children[0])):
            break  # a single domain that happens to be called so
        folder = children[0]
    return folder


class _Reader:
    def __init__(self, root: Path, known: Known | None, exclude: Sequence[str], quiet: bool) -> None:
        self.root, self.known, self.exclude = root, known, exclude
        self.warn = (lambda message: None) if quiet else warn
        self.groups: dict[str, str] = {}
        self.parts: dict[str, str] = {}
        self.nested = False  # some class has no image of its own
        self.class_parents: list[Path] = []

    def relative(self, path: Path) -> str:
        return "/".join(path.parts[len(self.root.parts) :])

    def wanted(self, path: Path) -> bool:
        return not excluded(self.relative(path), self.exclude)

    def children(self, folder: Path) -> list[Path]:
        """Without a folder of masks, and without an images/ that is all that a class holds."""
        found = [own for own in subfolders(folder) if not holds_masks(own) and any(map(self.wanted, images_below(own)))]
        return [] if len(found) == 1 and found[0].name.lower() in IMAGE_FOLDERS and images_in(found[0]) else found

    def direct(self, folder: Path) -> list[Path]:
        return list(filter(self.wanted, images_in(folder) if self.children(folder) else images_below(folder)))

    def dataset(self, given: Path) -> Dataset:
        folders = self.children(self.root)
        if not folders:
            found = (
                "holds images but no domain folders or class folders" if self.direct(self.root) else "holds no images"
            )
            others = [path for path in others_below(self.root) if self.wanted(path)]
            fix = (
                f"It has {describe_suffixes(others)}. {UNKNOWN_FIX}"
                if others
                else f"Point --dataset at a {LAYOUT} folder."
            )
            raise UserError(f"{given} {found}. {fix}")
        domains: dict[str, list[Sample]] = {}
        if all(map(self.direct, folders)) and not all(map(self.children, folders)):  # <class>/<image>
            name = Path(os.path.abspath(given)).name  # noqa: PTH100 (a link keeps its name)
            domains["site" if plain_name(name) == NO_DOMAIN else name] = self.domain(self.root)
            if len(folders) < 2 or name_a_split(child.name for child in folders):
                raise UserError(
                    f"the images in {some([str(f) for f in folders])} are in no class folders. "
                    f"Sort them into {LAYOUT}, or list them in a manifest."
                )
        else:
            self.known = self.known or catalog.recognise([child.name for child in folders])
            for child in folders:
                name = (self.known and self.known.domain(child.name)) or child.name
                if plain_name(name) in map(plain_name, [*domains, NO_DOMAIN]):
                    raise UserError(
                        f"the name of {child} is taken by another domain or by '{NO_DOMAIN}'. Rename the folder."
                    )
                domains[name] = self.domain(child)
            if len(folders) == 1 and self.nested:
                self.refuse_if_too_high(folders[0])
        labels = {sample.label for own in domains.values() for sample in own}
        if name_a_split(labels) and all(label.lower() in PARTS for label in labels):
            raise UserError(f"{given} has its split below the classes. Arrange it as <part>/<class>/<image>.")
        if not self.parts and all(name.lower() in PARTS for name in domains):
            self.groups = {path: group.partition("/")[2] for path, group in self.groups.items()}  # one site's patients
            self.parts = {sample.path: PARTS[name.lower()] for name, own in domains.items() for sample in own}
        check_classes(domains)
        self.review_others(folders, labels)
        return Dataset(self.root, dict(sorted(domains.items())), self.known, self.groups, self.parts)

    def refuse_if_too_high(self, only: Path) -> None:
        """One site with folders below its classes, or a data set one level down? The latter, if that reads."""
        try:
            read_folders(only, None, self.exclude, quiet=True)
        except UserError:
            return
        raise UserError(
            f"the images in {only} lie too deep, so {self.root} is one level too high for {LAYOUT}. "
            f"Try --dataset {only}\nIf it is one site with groups below its classes, list it in a manifest."
        )

    def domain(self, folder: Path) -> list[Sample]:
        classes = self.children(folder)
        if not classes:
            raise UserError(
                f"{folder} holds images but no class folders. Sort them into {LAYOUT}, or if they have no labels, "
                f"pass --exclude {shlex.quote(folder.name)}"
            )
        if loose := self.direct(folder):
            listed = some([path.name for path in loose])
            self.warn(f"{len(loose)} images in {folder} are in no class folder and are not used: {listed}")
        parents, names = [folder], {child.name.lower() for child in classes}
        if names == {"images"} and not self.direct(classes[0]):  # Office-31 as it is downloaded
            return self.domain(classes[0])
        if names <= set(PARTS) and not any(map(self.direct, classes)):
            repeated = {"train", "crossval", "val"} if "full" in names else set()
            parents = [part for part in classes if part.name.lower() not in repeated]
            classes = [child for part in parents for child in self.children(part)]
        self.class_parents += parents
        self.nested |= not any(map(self.direct, classes))
        numbered = {str(index): name for index, name in enumerate(self.known.numbered_classes)} if self.known else {}
        if not {child.name for child in classes} <= set(numbered):
            numbered = {}
        samples = []
        for child in classes:
            label = numbered.get(child.name, unicodedata.normalize("NFC", child.name))
            for path in filter(self.wanted, images_below(child)):
                samples.append(sample := Sample(self.relative(path), label))
                below = [name for name in path.parts[len(child.parts) : -1] if name.lower() not in IMAGE_FOLDERS]
                if below:  # one name under two classes is one group
                    self.groups[sample.path] = f"{self.relative(folder)}/{below[0]}"
                if child.parent != folder:
                    self.parts[sample.path] = PARTS[child.parent.name.lower()]
        return in_order(samples)

    def review_others(self, domains: list[Path], classes: set[str]) -> None:
        """Name the files that are no images, and stop where a class or a domain has nothing else."""
        others = [path for path in others_below(self.root) if self.wanted(path)]
        by_folder: dict[Path, list[Path]] = {}
        for path in others:
            top = self.root / path.parts[len(self.root.parts)]
            if top not in domains and classes & set(path.parts[len(self.root.parts) : -1]):
                by_folder.setdefault(top, []).append(path)
            for folder in path.parents:
                if folder.parent in self.class_parents:
                    by_folder.setdefault(folder, []).append(path)
        for folder, own in by_folder.items():
            if not next(images_below(folder), None):
                raise UserError(f"{folder} would be left empty: it has only {describe_suffixes(own)}. {UNKNOWN_FIX}")
        if others:
            self.warn(f"passed over {describe_suffixes(others)}, such as {self.relative(others[0])}")
