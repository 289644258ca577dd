"""A data set as a listing: its domains, classes and files in any of the usual layouts, and its splits.

A split puts each path into a part: train, val, or test for a path that training does not use.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Protocol

from styledg.data.audit.grouping import Grouping, Link, Reason
from styledg.data.listing import catalog, layouts, manifest, table_files
from styledg.data.listing.catalog import Known, plain_name
from styledg.data.listing.finding import has_images, subfolders
from styledg.data.listing.layouts import LAYOUT, NO_DOMAIN, Dataset, file_name
from styledg.runtime.errors import UserError, some, warn
from styledg.runtime.files import digest

VALIDATION_SHARE = 0.2
LARGE_GROUP = 1 / 8  # of the validation images


class Listed(Protocol):
    """What a split needs to know of an image."""

    @property
    def path(self) -> str: ...
    @property
    def label(self) -> str: ...
    @property
    def domain(self) -> str: ...


def match_domain(spelling: str, domains: Sequence[str], known: Known | None = None) -> str:
    """Return the domain that a user means, however they spell it."""
    wanted = plain_name(catalog.published_domain(known, spelling))
    for name in [*domains, NO_DOMAIN]:
        if plain_name(name) == wanted:
            return name
    raise UserError(f"there is no domain '{spelling}'. Choose from: {', '.join(domains)}.")


def class_list(labels: Iterable[str]) -> list[str]:
    """Sort the distinct labels. Case is ignored, so that Office-Home's TV has the same index in every layout."""
    return sorted(set(labels), key=lambda name: (name.casefold(), name))


def find(known: Known, data_root: Path) -> Path | None:
    """Return the folder of a named data set, under any name that its distributions unpack to."""
    if not data_root.is_dir():
        return None
    folders = subfolders(data_root)
    for name in (known.name, *known.folders):
        for folder in folders:
            if plain_name(folder.name) == plain_name(name) and has_images(folder):
                return folder
    return None


def scan(folder: Path, known: Known | None = None, exclude: Sequence[str] = (), columns: Sequence[str] = ()) -> Dataset:
    """List a data set. `folder` may also be a manifest. Files that fit a pattern of `exclude` are left out."""
    if table_files.is_table(folder):
        return manifest.read([folder], folder, exclude, columns)
    if not folder.is_dir():
        names = ", ".join(entry.name for entry in catalog.DATASETS.values())
        raise UserError(f"{folder} is not a folder. --dataset takes {names}, a {LAYOUT} folder, or a table.")
    tables = manifest.shipped_with(folder)
    if tables:
        return manifest.read(tables, folder, exclude, columns)
    if columns:
        raise UserError(f"--columns is for a table, and {folder} is a folder. Pass the table as --dataset.")
    dataset = layouts.read_folders(folder, known, exclude)
    manifest.refuse_other_labels_beside(dataset, exclude)
    return replace(dataset, groups=dataset.groups | manifest.groups_beside(dataset, exclude))


def _quota(count: int) -> int:
    """Return how many of `count` images go to validation. A lone image stays in training."""
    if count <= 1:
        return 0
    return max(1, round(VALIDATION_SHARE * count))


def _shuffle_key(path: str) -> str:
    """Sorting by this shuffles paths in a way that only their file names decide."""
    return digest(file_name(path))


def _units(paths: Iterable[str], group_of: Mapping[str, str]) -> list[list[str]]:
    """Return the paths in their groups, shuffled. A path without a group is alone."""
    members = defaultdict(list)
    for path in sorted(paths):
        members[group_of.get(path) or (path,)].append(path)
    return sorted(members.values(), key=lambda unit: min(_shuffle_key(path) for path in unit))


def linked_to(first: Sequence[str], second: Sequence[str], links: Iterable[Link]) -> list[str]:
    """Return the paths of `second` that are linked to one of `first`, directly or through others."""
    from scipy.cluster.hierarchy import DisjointSet

    linked = DisjointSet([*first, *second])
    for link in links:
        paths = [path for path in link.paths if path in linked]
        for path in paths[1:]:
            linked.merge(paths[0], path)
    reached = {linked[path] for path in first}
    return sorted(path for path in second if linked[path] in reached)


def grouped_validation(
    strata: Mapping[str, Hashable], group_of: Mapping[str, str], small_first: bool = False
) -> set[str]:
    """Choose about a fifth of each stratum, keeping each group whole. `strata` gives each path's stratum.

    The file names decide, so no seed or fold has a say. No stratum loses its last training image. With `small_first`,
    a group that would make up much of the validation is taken only if the others do not suffice.
    """
    sizes = Counter(strata.values())
    taken: Counter[Hashable] = Counter()  # the validation images so far, by stratum
    validation: set[str] = set()

    def stratum_counts(unit: list[str]) -> Counter[Hashable]:
        return Counter(strata[path] for path in unit)

    def brings_quotas_nearer(unit: list[str]) -> bool:
        distance_before = 0
        distance_after = 0
        for stratum, count in stratum_counts(unit).items():
            surplus = taken[stratum] - _quota(sizes[stratum])
            distance_before += abs(surplus)
            distance_after += abs(surplus + count)
        return distance_after < distance_before

    def take_if_training_remains(unit: list[str]) -> None:
        counts = stratum_counts(unit)
        if all(taken[stratum] + count < sizes[stratum] for stratum, count in counts.items()):
            validation.update(unit)
            taken.update(counts)

    units = _units(strata, group_of)
    if small_first:
        units.sort(key=lambda unit: len(unit) > LARGE_GROUP * VALIDATION_SHARE * len(strata))
    for unit in units:
        if brings_quotas_nearer(unit):
            take_if_training_remains(unit)
    # A stratum whose units all overshoot its quota has nothing yet. It gets the smallest of them.
    for unit in sorted(units, key=len):
        if any(taken[strata[path]] == 0 for path in unit):
            take_if_training_remains(unit)
    return validation


def _read_official_list(listing: Path) -> set[tuple[str, ...]]:
    """Return the class and file name on each line. The 1-based label at the end of the line is not read."""
    entries = set()
    for line in listing.read_text(encoding="utf-8-sig").splitlines():
        if line.strip():
            path = line.rsplit(maxsplit=1)[0]
            entries.add(PurePosixPath(path).parts[-2:])
    return entries


def official_validation(dataset: Dataset, domain: str) -> set[str] | None:
    """Return the paths on PACS's own validation list, if that lies beside the data."""
    root = dataset.root.absolute()
    for folder in (root.parent / "PACS_splits", root.parent / "splits", root / "splits"):
        listing = folder / f"{domain}_crossval_kfold.txt"
        if not listing.is_file():
            continue
        entries = _read_official_list(listing)
        paths = {sample.path for sample in dataset.domains[domain] if (sample.label, file_name(sample.path)) in entries}
        if len(paths) < len(entries):
            warn(f"{len(entries) - len(paths)} of the {len(entries)} files in {listing} are not in the data set")
        return paths
    return None


def is_published(dataset: Dataset, split: str) -> bool:
    """Whether the papers' protocol applies. They split image by image, copies and all, and score whole targets."""
    return dataset.known is not None and split in ("stratified", "official")


def divide(
    dataset: Dataset, images: Sequence[Listed], split: str, grouping: Grouping
) -> tuple[str, dict[str, str], list[str]]:
    """Return the split that applies, each path's part in it, and notes on it for the user."""
    strata = {image.path: (image.domain, image.label) for image in images}
    official = _official_paths(dataset, images) if split == "official" else None
    if is_published(dataset, split) and not dataset.honours_parts(split):
        if official is not None:
            return split, _parts_with_validation(images, official), []
        return "stratified", _parts_with_validation(images, grouped_validation(strata, {})), []

    if dataset.honours_parts(split):
        split = "given"
        parts = _given_parts(dataset, images)
    elif official is not None:
        parts = _parts_with_validation(images, official)
    else:
        split = "grouped"
        parts = {image.path: "train" for image in images}
    if "val" not in parts.values():
        training = {path: stratum for path, stratum in strata.items() if parts[path] == "train"}
        for path in grouped_validation(training, grouping.group_of):
            parts[path] = "val"

    notes = []
    leaked = [] if split == "grouped" else _leaked_validation(parts, grouping.certain().group_of)
    for path in leaked:
        parts[path] = "test"
    if leaked:
        notes.append(
            f"{len(leaked)} validation images have a copy, an overlap or their group in training, and are left out"
        )
    conflicts = [" = ".join(paths) for paths in label_conflicts(grouping)]
    if conflicts:
        notes.append(f"{len(conflicts)} pictures have copies with different labels ({some(conflicts, 2)}); check them")
    return split, parts, notes


def _official_paths(dataset: Dataset, images: Sequence[Listed]) -> set[str] | None:
    """Return the official validation paths of all the images' domains, or None if a domain has no list."""
    validation: set[str] = set()
    for domain in dict.fromkeys(image.domain for image in images):
        paths = official_validation(dataset, domain)
        if paths is None:
            return None
        validation |= paths
    return validation


def _parts_with_validation(images: Sequence[Listed], validation: set[str]) -> dict[str, str]:
    return {image.path: "val" if image.path in validation else "train" for image in images}


def _given_parts(dataset: Dataset, images: Sequence[Listed]) -> dict[str, str]:
    if not dataset.parts:
        raise UserError("split=given needs train, val and test folders, or a split column. Add them, or drop it.")
    return {image.path: dataset.parts.get(image.path, "train") for image in images}


def _leaked_validation(parts: Mapping[str, str], group_of: Mapping[str, str]) -> list[str]:
    """Return the validation paths whose group also has a training path."""
    trained = {group_of[path] for path, part in parts.items() if part == "train"}
    return [path for path, part in parts.items() if part == "val" and group_of[path] in trained]


def label_conflicts(grouping: Grouping) -> list[list[str]]:
    """For each picture whose copies have different labels, the first path with each label."""
    examples: dict[str, dict[str, str]] = defaultdict(dict)
    for path, picture in grouping.only(Reason.COPY).group_of.items():
        examples[picture].setdefault(grouping.labels[path], path)
    return [list(path_by_label.values()) for path_by_label in examples.values() if len(path_by_label) > 1]
