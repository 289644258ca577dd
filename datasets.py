"""A data set as a listing: its domains, classes and files in any of the usual layouts, and its splits."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from loading import catalog
from loading.catalog import Known, plain_name
from loading.images import images_below, images_in, subfolders
from plumbing.errors import UserError, some, warn
from plumbing.files import digest

VALIDATION_SHARE = 0.2
NO_DOMAIN = "none"  # as a test domain: train on every domain
SPLIT_FOLDERS = {"train", "val", "crossval", "test", "full"}  # Dassl puts them between domain and class
LAYOUT = "<domain>/<class>/<image>"


class Sample(NamedTuple):
    path: str  # relative to the data set
    label: str


@dataclass(frozen=True)
class Dataset:
    root: Path  # the folder that holds the domains
    domains: dict[str, list[Sample]]
    known: Known | None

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


def match_domain(spelling: str, domains: Sequence[str], known: Known | None = None) -> str:
    wanted = (known and known.domain(spelling)) or spelling
    for name in [*domains, NO_DOMAIN]:
        if plain_name(name) == plain_name(wanted):
            return name
    raise UserError(f"there is no domain '{spelling}'. Choose from: {', '.join(domains)}.")


def class_list(labels: Iterable[str]) -> list[str]:
    """Case is ignored, so that Office-Home's TV has the same index in every layout."""
    return sorted(set(labels), key=lambda name: (name.casefold(), name))


def find(known: Known, data_root: Path) -> Path | None:
    """The folder of a named data set, under any name that its distributions unpack to."""
    present = subfolders(data_root) if data_root.is_dir() else []
    for name in (known.name, *known.folders):
        for folder in present:
            if plain_name(folder.name) == plain_name(name) and next(images_below(folder), None):
                return folder
    return None


def scan(folder: Path, known: Known | None = None) -> Dataset:
    if not folder.is_dir():
        names = ", ".join(entry.name for entry in catalog.DATASETS.values())
        raise UserError(f"{folder} is not a folder. --dataset takes {names} or a {LAYOUT} folder.")
    root = _unwrap(folder, known)
    folders = _folders_with_images(root)
    if not folders:
        found = "holds images but no domain folders" if images_in(root) else "holds no images"
        raise UserError(f"{folder} {found}. Point --dataset at a {LAYOUT} folder.")
    known = known or catalog.recognise([child.name for child in folders])
    domains: dict[str, list[Sample]] = {}
    for child in folders:
        name = (known and known.domain(child.name)) or child.name
        if plain_name(name) in map(plain_name, [*domains, NO_DOMAIN]):
            raise UserError(f"the name of {child} is taken by another domain or by '{NO_DOMAIN}'. Rename the folder.")
        domains[name] = _scan_domain(root, child, known)
    _check_classes(domains)
    return Dataset(root, dict(sorted(domains.items())), known)


def _folders_with_images(folder: Path) -> list[Path]:
    return [child for child in subfolders(folder) if next(images_below(child), None)]


def _unwrap(folder: Path, known: Known | None) -> Path:
    """Step into the wrappers of DomainBed's (`kfold/`) and Dassl's (`images/`) archives."""
    wrappers = {plain_name(name) for name in ("kfold", "images", *((known.name, *known.folders) if known else ()))}
    while len(children := _folders_with_images(folder)) == 1 and plain_name(children[0].name) in wrappers:
        if any(images_in(grandchild) for grandchild in subfolders(children[0])):
            break  # a single domain that happens to be called so
        folder = children[0]
    return folder


def _scan_domain(root: Path, domain: Path, known: Known | None) -> list[Sample]:
    classes = _folders_with_images(domain)
    if not classes:
        raise UserError(
            f"{domain} holds images but no class folders, so {root} is one level too low for {LAYOUT}. "
            f"Try --dataset {root.absolute().parent}, and keep unlabelled images outside it."
        )
    names = {child.name.lower() for child in classes}
    if names <= SPLIT_FOLDERS and not any(map(images_in, classes)):
        repeated = {"train", "crossval", "val"} if "full" in names else set()
        classes = [c for part in classes if part.name.lower() not in repeated for c in _folders_with_images(part)]
    if not any(map(images_in, classes)):
        raise UserError(
            f"the images in {domain} lie too deep, so {root} is one level too high for {LAYOUT}. Try --dataset {domain}"
        )
    if loose := images_in(domain):
        warn(
            f"{len(loose)} images in {domain} are in no class folder and are not used: {some([p.name for p in loose])}"
        )
    numbered = {str(index): name for index, name in enumerate(known.numbered_classes)} if known else {}
    if not {child.name for child in classes} <= set(numbered):
        numbered = {}
    depth = len(root.parts)
    samples = [
        Sample("/".join(path.parts[depth:]), numbered.get(child.name, unicodedata.normalize("NFC", child.name)))
        for child in classes
        for path in images_below(child)
    ]
    # By class and file name, not by path, so that every layout gives the same order.
    return sorted(samples, key=lambda sample: (sample.label.casefold(), _file_name(sample.path), sample.path))


def _check_classes(domains: dict[str, list[Sample]]) -> None:
    classes = {name: {sample.label for sample in samples} for name, samples in domains.items()}
    for name, own in classes.items():
        others = set().union(*(labels for other, labels in classes.items() if other != name))
        respelled = {label for label in own - others if plain_name(label) in map(plain_name, others - own)}
        if others and (respelled or 2 * len(own & others) < min(len(own), len(others))):
            raise UserError(
                f"the class names of {name} do not match the other domains'. Only in {name}: "
                f"{some(sorted(own - others))}; only elsewhere: {some(sorted(others - own))}.\n"
                "Give each class the same folder name in every domain."
            )


def _file_name(path: str) -> str:
    return unicodedata.normalize("NFC", path.rpartition("/")[2])


def stratified_validation(samples: Iterable[Sample]) -> set[str]:
    """A fifth of each class of one domain, chosen by file name: no seed, fold or other domain has a say."""
    by_class = defaultdict(list)
    for sample in samples:
        by_class[sample.label].append(sample.path)
    chosen = set()
    for paths in by_class.values():
        count = max(1, round(VALIDATION_SHARE * len(paths))) if len(paths) > 1 else 0
        chosen.update(sorted(paths, key=lambda path: digest(_file_name(path)))[:count])
    return chosen


def official_validation(dataset: Dataset, domain: str) -> set[str] | None:
    """PACS's own validation list, if it lies beside the data. Its 1-based labels are not read."""
    root = dataset.root.absolute()
    for folder in (root.parent / "PACS_splits", root.parent / "splits", root / "splits"):
        if (listing := folder / f"{domain}_crossval_kfold.txt").is_file():
            lines = listing.read_text(encoding="utf-8-sig").splitlines()
            listed = {PurePosixPath(line.rsplit(maxsplit=1)[0]).parts[-2:] for line in lines if line.strip()}
            chosen = {s.path for s in dataset.domains[domain] if (s.label, _file_name(s.path)) in listed}
            if len(chosen) < len(listed):
                warn(f"{len(listed) - len(chosen)} of the {len(listed)} files in {listing} are not in the data set")
            return chosen
    return None
