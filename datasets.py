"""A data set as a listing: its domains, classes and files in any of the usual layouts, and its splits."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Protocol

from styledg.data import catalog, layouts, manifest, table_files
from styledg.data.catalog import Known, plain_name
from styledg.data.finding import images_below, subfolders
from styledg.data.layouts import LAYOUT, NO_DOMAIN, Dataset, Sample, file_name
from styledg.runtime.errors import UserError, some, warn
from styledg.runtime.files import digest

VALIDATION_SHARE = 0.2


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


def scan(folder: Path, known: Known | None = None, exclude: Sequence[str] = (), columns: Sequence[str] = ()) -> Dataset:
    """`folder` may also be a manifest. Files that fit a pattern of `exclude` are left out."""
    if folder.is_file() and folder.suffix.lower() in table_files.SUFFIXES:
        return manifest.read([folder], folder, exclude, columns)
    if not folder.is_dir():
        names = ", ".join(entry.name for entry in catalog.DATASETS.values())
        raise UserError(f"{folder} is not a folder. --dataset takes {names}, a {LAYOUT} folder, or a table.")
    if tables := manifest.shipped_with(folder):
        return manifest.read(tables, folder, exclude, columns)
    if columns:
        raise UserError(f"--columns is for a table, and {folder} is a folder. Pass the table as --dataset.")
    dataset = layouts.read_folders(folder, known, exclude)
    return replace(dataset, groups=dataset.groups | manifest.groups_beside(dataset))


def _quota(count: int) -> int:
    return max(1, round(VALIDATION_SHARE * count)) if count > 1 else 0


def stratified_validation(samples: Iterable[Sample]) -> set[str]:
    """A fifth of each class of one domain, chosen by file name: no seed, fold or other domain has a say."""
    by_class = defaultdict(list)
    for sample in samples:
        by_class[sample.label].append(sample.path)
    chosen = set()
    for paths in by_class.values():
        chosen.update(sorted(paths, key=lambda path: digest(file_name(path)))[: _quota(len(paths))])
    return chosen


def _units(paths: Iterable[str], ties: Sequence[Mapping[str, str]]) -> list[list[str]]:
    """The sets of paths that share a value in any of `ties`, directly or through others."""
    from scipy.cluster.hierarchy import DisjointSet

    tied = DisjointSet(paths)
    for values in ties:
        first: dict[str, str] = {}
        for path in filter(values.__contains__, tied):
            tied.merge(path, first.setdefault(values[path], path))
    return sorted(map(sorted, tied.subsets()), key=lambda unit: min(digest(file_name(path)) for path in unit))


def grouped_validation(strata: Mapping[str, Hashable], ties: Sequence[Mapping[str, str]]) -> set[str]:
    """About a fifth of each stratum, keeping tied paths together. Without ties this is `stratified_validation`.

    No stratum loses its last training image.
    """
    sizes, chosen = Counter(strata.values()), set[str]()
    taken: Counter[Hashable] = Counter()
    units = [(unit, Counter(strata[path] for path in unit)) for unit in _units(strata, ties)]

    def miss(counts: Counter[Hashable]) -> int:
        """How much farther from their quotas the strata would be."""
        gaps = {stratum: taken[stratum] - _quota(sizes[stratum]) for stratum in counts}
        return sum(abs(gap + counts[stratum]) - abs(gap) for stratum, gap in gaps.items())

    def take(unit: list[str], counts: Counter[Hashable]) -> None:
        if all(taken[stratum] + count < sizes[stratum] for stratum, count in counts.items()):
            chosen.update(unit)
            taken.update(counts)

    for unit, counts in units:
        if miss(counts) < 0:
            take(unit, counts)
    for unit, counts in sorted(units, key=lambda pair: len(pair[0])):  # where every group overshoots, the smallest
        if not all(taken[stratum] for stratum in counts):
            take(unit, counts)
    return chosen


def official_validation(dataset: Dataset, domain: str) -> set[str] | None:
    """PACS's own validation list, if it lies beside the data. Its 1-based labels are not read."""
    root = dataset.root.absolute()
    for folder in (root.parent / "PACS_splits", root.parent / "splits", root / "splits"):
        if (listing := folder / f"{domain}_crossval_kfold.txt").is_file():
            lines = listing.read_text(encoding="utf-8-sig").splitlines()
            listed = {PurePosixPath(line.rsplit(maxsplit=1)[0]).parts[-2:] for line in lines if line.strip()}
            chosen = {s.path for s in dataset.domains[domain] if (s.label, file_name(s.path)) in listed}
            if len(chosen) < len(listed):
                warn(f"{len(listed) - len(chosen)} of the {len(listed)} files in {listing} are not in the data set")
            return chosen
    return None


class Listed(Protocol):
    @property
    def path(self) -> str: ...
    @property
    def label(self) -> str: ...
    @property
    def domain(self) -> str: ...


def is_published(dataset: Dataset, split: str) -> bool:
    """The papers split their data sets image by image, copies and all, and score whole targets."""
    return dataset.known is not None and split in ("stratified", "official")


def divide(
    dataset: Dataset, images: Sequence[Listed], split: str, find_twins: Callable[[], Mapping[str, str]]
) -> tuple[str, dict[str, str], list[str]]:
    """The split that applies; each path's part (train, val, or test for one that is not used); and notes on it."""
    parts, domains = {image.path: "train" for image in images}, dict.fromkeys(image.domain for image in images)
    lists = [official_validation(dataset, name) if split == "official" else None for name in domains]
    if is_published(dataset, split) and not dataset.honours_parts(split):
        if None not in lists:
            return split, parts | {path: "val" for listed in lists for path in listed or () if path in parts}, []
        own = [[Sample(image.path, image.label) for image in images if image.domain == name] for name in domains]
        return "stratified", parts | {path: "val" for samples in own for path in stratified_validation(samples)}, []
    ties, notes = [dataset.groups, twins := find_twins()], []
    if dataset.honours_parts(split):
        if not dataset.parts:
            raise UserError("split=given needs train, val and test folders, or a split column. Add them, or drop it.")
        split, parts = "given", {path: dataset.parts.get(path, "train") for path in parts}
    elif None not in lists:
        parts |= {path: "val" for listed in lists for path in listed or () if path in parts}
    else:
        split = "grouped"
    if "val" not in parts.values():
        strata = {image.path: (image.domain, image.label) for image in images if parts[image.path] == "train"}
        parts |= dict.fromkeys(grouped_validation(strata, ties), "val")
    train, val = ([path for path in parts if parts[path] == part] for part in ("train", "val"))
    if leaked := tied_to(train, val, ties):
        parts |= dict.fromkeys(leaked, "test")
        notes.append(f"{len(leaked)} validation images have a copy or their group in training, and are left out")
    by_picture: dict[str, dict[str, str]] = defaultdict(dict)
    for image in images:
        by_picture[twins[image.path]].setdefault(image.label, image.path)
    if conflicts := [" = ".join(paths.values()) for paths in by_picture.values() if len(paths) > 1]:
        notes.append(f"{len(conflicts)} pictures have copies with different labels ({some(conflicts, 2)}); check them")
    return split, parts, notes


def tied_to(first: Sequence[str], second: Sequence[str], ties: Sequence[Mapping[str, str]]) -> list[str]:
    """The paths of `second` that are tied to one of `first`."""
    seen = set(first)
    return sorted(
        path for unit in _units([*first, *second], ties) if seen.intersection(unit) for path in unit if path not in seen
    )
