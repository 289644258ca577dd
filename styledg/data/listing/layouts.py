"""A data set as it is listed, and listing a folder of images in the layouts that labs and archives use."""

import os
import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from styledg.data.listing import catalog, class_names
from styledg.data.listing.catalog import Known, plain_name
from styledg.data.listing.finding import (
    IMAGE_FOLDERS,
    describe_passed_over,
    describe_suffixes,
    folders_in_doubt,
    has_images,
    holds_derived_pictures,
    holds_unlabelled_images,
    images_below,
    images_in,
    passed_over_below,
    signs_of_masks,
    subfolders,
)
from styledg.runtime.errors import UserError, some, warn

NO_DOMAIN = "none"  # As a test domain, this means training on every domain.
LAYOUT = "<domain>/<class>/<image>"
UNKNOWN_FIX = "Convert them to PNG or TIFF, or pass --exclude."  # the advice for files of an unknown kind
NAMED_UNIT = re.compile(r"(?<![a-z])(?:patient|pat|subject|case|study|slide|video|vid|clip)[-_ ]?\d+", re.IGNORECASE)

# The words for the parts of a user's own split, and the part that each means. Dassl's `full` is `train` and `crossval`.
PART_WORDS = {
    **dict.fromkeys(("train", "training", "full"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "crossval", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}


def _part_names() -> dict[str, str]:
    """Extend PART_WORDS by names such as trainset, val_images and "test data"."""
    names = {}
    for word, part in PART_WORDS.items():
        names[word] = part
        for gap in ("", "_", "-", " "):
            for ending in ("set", "data", "dataset", "images", "split"):
                names[word + gap + ending] = part
    return names


PARTS = _part_names()


def name_a_split(names: Iterable[str]) -> bool:
    """Whether the names speak of a training part and of another, as seg_train and seg_test do."""
    parts = set()
    for name in names:
        for word in re.findall("[a-z]+", name.lower()):
            if word in PART_WORDS and word != "full":
                parts.add(PART_WORDS[word])
    return "train" in parts and ("val" in parts or "test" in parts)


def _all_are_parts(names: Iterable[str]) -> bool:
    return all(name.lower() in PARTS for name in names)


class Sample(NamedTuple):
    path: str  # relative to the data set
    label: str


@dataclass(frozen=True)
class Dataset:
    """The files of a data set by domain. No image has been decoded yet."""

    root: Path  # the folder that holds the domains
    domains: dict[str, list[Sample]]
    known: Known | None
    groups: dict[str, str] = field(default_factory=dict)  # by path: the patient, slide or video
    parts: dict[str, str] = field(default_factory=dict)  # by path: train, val or test, in the user's own split
    manifest: Path | None = None
    passed_over: dict[str, str] = field(default_factory=dict)  # by path, why a file is not used

    @property
    def domains_are_parts(self) -> bool:
        """Whether this is one site, whose train, val and test are listed as domains."""
        return bool(self.parts) and _all_are_parts(self.domains)

    def honours_parts(self, split: str) -> bool:
        """Whether the user's own split applies when `split` is asked for."""
        manifest_has_split = self.manifest is not None and bool(self.parts)
        return split == "given" or self.domains_are_parts or manifest_has_split

    def sources(self, test_domain: str) -> list[str]:
        sources = [name for name in self.domains if name != test_domain]
        if not sources:
            raise UserError(f"{test_domain} is the only domain, so none is left to train on. Pass --test-domain none.")
        return sources

    def counts(self) -> dict[str, int]:
        return {name: len(samples) for name, samples in self.domains.items()}

    def count_mismatch(self, known: Known) -> str:
        """Describe the domains whose image counts differ from the published ones. The text is empty if none do."""
        counts = self.counts()
        mismatches = []
        for name in known.counts | counts:
            if counts.get(name) != known.counts.get(name):
                mismatches.append(f"{name} has {counts.get(name, 0)} (published: {known.counts.get(name, 0)})")
        return ", ".join(mismatches)


def absolute_with_links(path: Path) -> Path:
    """Make a path absolute without resolving it, so that a link keeps its name and its place."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def file_name(path: str) -> str:
    return unicodedata.normalize("NFC", path.rpartition("/")[2])


def in_order(samples: list[Sample]) -> list[Sample]:
    """Sort by class and file name, not by path, so that every layout gives the same order."""
    return sorted(samples, key=lambda sample: (sample.label.casefold(), file_name(sample.path), sample.path))


def excluded(path: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern fits the relative path, or any stretch of its folders and name. Letter case is ignored."""
    path = unicodedata.normalize("NFC", path).casefold()
    for pattern in patterns:
        pattern = unicodedata.normalize("NFC", pattern).casefold()
        pattern = pattern.replace("\\", "/").rstrip("/")
        if fnmatchcase(f"/{path}/", f"*/{pattern}/*"):
            return True
    return False


def read_folders(folder: Path, known: Known | None, exclude: Sequence[str] = (), quiet: bool = False) -> Dataset:
    """List a data set whose folders give its domains and classes. `quiet` drops the warnings."""
    return _FolderReader(folder, known, exclude, quiet).read()


def read_unlabelled(folder: Path, exclude: Sequence[str]) -> Dataset:
    """List images without labels. Each subfolder is a domain, unless `folder` holds images itself and is one site."""
    if images_in(folder):
        domain_folders = {"site": folder}
    else:
        domain_folders = {child.name: child for child in _subfolders_with_images(folder)}
    domains = {}
    for name, domain_folder in domain_folders.items():
        paths = [path.relative_to(folder).as_posix() for path in images_below(domain_folder)]
        domains[name] = [Sample(path, "") for path in paths if not excluded(path, exclude)]
    return Dataset(folder, domains, None)


def wider_data_set(dataset: Dataset) -> Path | None:
    """Return the folder above, if this single site is one of its domains."""
    site = absolute_with_links(dataset.root)
    with suppress(UserError, OSError):
        classes = _subfolder_names(site)
        siblings = [folder for folder in subfolders(site.parent) if folder != site]
        if any(_subfolder_names(sibling) == classes for sibling in siblings):  # This check can spare a long scan.
            read_folders(site.parent, None, quiet=True)  # This raises if the folder is no data set.
            return site.parent
    return None


def _subfolder_names(folder: Path) -> set[str]:
    return {child.name for child in subfolders(folder)}


def _subfolders_with_images(folder: Path) -> list[Path]:
    return [child for child in subfolders(folder) if not holds_derived_pictures(child) and has_images(child)]


def _unwrap(folder: Path, known: Known | None) -> Path:
    """Step into the wrappers of DomainBed's (`kfold/`) and Dassl's (`images/`) archives."""
    wrapper_names = ["kfold", "images"]
    if known:
        wrapper_names += [known.name, *known.folders]
    wrappers = {plain_name(name) for name in wrapper_names}
    while True:
        children = _subfolders_with_images(folder)
        if len(children) != 1 or plain_name(children[0].name) not in wrappers:
            return folder
        if any(images_in(grandchild) for grandchild in subfolders(children[0])):
            return folder  # The child is a single domain that happens to have a wrapper's name.
        folder = children[0]


class _FolderReader:
    """One pass over a data set's folders, which collects groups and parts on the way."""

    def __init__(self, folder: Path, known: Known | None, exclude: Sequence[str], quiet: bool) -> None:
        self.folder = folder  # as the user named it
        self.root = _unwrap(folder, known)
        self.known = known
        self.exclude = exclude
        self.quiet = quiet
        self.groups: dict[str, str] = {}
        self.parts: dict[str, str] = {}
        self.passed_over: dict[str, str] = {}
        self.nested = False  # whether some domain has all of its images in folders below its classes
        self.class_parents: list[Path] = []  # the folders that hold class folders

    def read(self) -> Dataset:
        folders = self.children(self.root)
        if not folders:
            raise self.no_folders_error()
        self.refuse_possible_masks()
        domains = self.read_single_site(folders) if self.are_class_folders(folders) else self.read_domains(folders)
        labels = {sample.label for samples in domains.values() for sample in samples}
        if name_a_split(labels) and _all_are_parts(labels):
            raise UserError(f"{self.folder} has its split below the classes. Arrange it as <part>/<class>/<image>.")
        if not self.parts and _all_are_parts(domains):
            self.take_domains_as_parts(domains)
        self.refuse_groups_as_classes(list(domains), labels)
        class_names.check(domains)
        self.review_other_files(folders, labels)
        for sentence in describe_passed_over({} if self.quiet else self.passed_over):
            warn(sentence)
        domains = dict(sorted(domains.items()))
        return Dataset(self.root, domains, self.known, self.groups, self.parts, None, self.passed_over)

    def refuse_possible_masks(self) -> None:
        for folder in self.wanted(folders_in_doubt(self.root)):
            _, look_so = signs_of_masks(folder)
            evidence = "its pictures look so, but go with no images" if look_so else "its pictures do not look so"
            raise UserError(
                f"{folder} is named like a folder of masks, and {evidence}.\n"
                f"If they are masks, pass --exclude {shlex.quote(folder.name)}. If they are images, rename the folder."
            )

    def refuse_groups_as_classes(self, domains: list[str], labels: set[str]) -> None:
        if len(domains) > 1 and all(NAMED_UNIT.fullmatch(label) for label in labels):
            raise UserError(
                f"which level of {self.folder} holds the classes? The second has {some(sorted(labels), 3)}, which are "
                f"named like patients or clips, and the first has {some(domains, 3)}.\nIf it is the first, pass a "
                f"folder that holds only {self.folder}, as its one site. If it is the second, rename those folders."
            )

    def names_below_root(self, path: Path) -> tuple[str, ...]:
        return path.parts[len(self.root.parts) :]

    def relative(self, path: Path) -> str:
        return "/".join(self.names_below_root(path))

    def is_wanted(self, path: Path) -> bool:
        return not excluded(self.relative(path), self.exclude)

    def wanted(self, paths: Iterable[Path]) -> list[Path]:
        return [path for path in paths if self.is_wanted(path)]

    def children(self, folder: Path) -> list[Path]:
        """List the subfolders with wanted images, except for an images/ that is all a class holds."""
        children = []
        for child in subfolders(folder):
            if holds_derived_pictures(child) or holds_unlabelled_images(child):
                continue
            if any(self.is_wanted(path) for path in images_below(child)):
                children.append(child)
        if len(children) == 1 and children[0].name.lower() in IMAGE_FOLDERS and images_in(children[0]):
            return []
        return children

    def direct_images(self, folder: Path) -> list[Path]:
        """List the wanted images that belong to the folder itself, and not to one of its `children`."""
        if self.children(folder):
            return self.wanted(images_in(folder))
        return [path for path in self.wanted(images_below(folder)) if not self.is_unlabelled(path)]

    def is_unlabelled(self, path: Path) -> bool:
        return any(holds_unlabelled_images(Path(name)) for name in self.names_below_root(path.parent))

    def any_has_direct_images(self, folders: Sequence[Path]) -> bool:
        return any(self.direct_images(folder) for folder in folders)

    def are_class_folders(self, folders: Sequence[Path]) -> bool:
        """Whether the layout is <class>/<image>: each folder has images, and some folder has nothing below it."""
        all_have_images = all(self.direct_images(folder) for folder in folders)
        return all_have_images and not all(self.children(folder) for folder in folders)

    def no_folders_error(self) -> UserError:
        if self.direct_images(self.root):
            cause = "holds images but no domain folders or class folders"
        else:
            cause = "holds no images"
        other_files = self.wanted(passed_over_below(self.root))
        if other_files:
            fix = f"It has {describe_suffixes(other_files)}. {UNKNOWN_FIX}"
        else:
            fix = f"Point --dataset at a {LAYOUT} folder."
        return UserError(f"{self.folder} {cause}. {fix}")

    def read_single_site(self, class_folders: Sequence[Path]) -> dict[str, list[Sample]]:
        """Read the root as one domain, which is named after the user's folder."""
        name = absolute_with_links(self.folder).name
        if plain_name(name) == NO_DOMAIN:
            name = "site"
        samples = self.read_domain(self.root)
        if len(class_folders) < 2 or name_a_split(folder.name for folder in class_folders):
            raise UserError(
                f"the images in {some([str(folder) for folder in class_folders])} are in no class folders. "
                f"Sort them into {LAYOUT}, or list them in a manifest."
            )
        return {name: samples}

    def read_domains(self, folders: Sequence[Path]) -> dict[str, list[Sample]]:
        if self.known is None:
            self.known = catalog.recognise([folder.name for folder in folders])
        domains = {}
        taken_names = {NO_DOMAIN}
        for folder in folders:
            name = catalog.published_domain(self.known, folder.name)
            if plain_name(name) in taken_names:
                raise UserError(
                    f"the name of {folder} is taken by another domain or by '{NO_DOMAIN}'. Rename the folder."
                )
            taken_names.add(plain_name(name))
            domains[name] = self.read_domain(folder)
        if len(folders) == 1 and self.nested:
            self.refuse_if_too_high(folders[0])
        return domains

    def refuse_if_too_high(self, only_folder: Path) -> None:
        """A lone folder is one site with groups below its classes, unless it reads as a whole data set."""
        try:
            read_folders(only_folder, None, self.exclude, quiet=True)
        except UserError:
            return
        raise UserError(
            f"the images in {only_folder} lie too deep, so {self.root} is one level too high for {LAYOUT}. "
            f"Try --dataset {only_folder}\nIf {some([child.name for child in self.children(only_folder)], 3)} are one "
            "site's classes, with groups below them, list the images in a manifest."
        )

    def take_domains_as_parts(self, domains: dict[str, list[Sample]]) -> None:
        """The domains are one site's train, val and test. A group loses its prefix, since it is the same in each."""
        self.groups = {path: group.partition("/")[2] for path, group in self.groups.items()}
        for name, samples in domains.items():
            for sample in samples:
                self.parts[sample.path] = PARTS[name.lower()]

    def read_domain(self, folder: Path) -> list[Sample]:
        """Read a domain's class folders, which may lie below images/ or below the parts of a split."""
        children = self.children(folder)
        if not children:
            raise UserError(
                f"{folder} holds images but no class folders. Sort them into {LAYOUT}, or if they have no labels, "
                f"pass --exclude {shlex.quote(folder.name)}"
            )
        self.passed_over |= {self.relative(path): "in no class folder" for path in self.direct_images(folder)}
        names = {child.name.lower() for child in children}
        if names == {"images"} and not self.direct_images(children[0]):  # Office-31 is downloaded like this.
            return self.read_domain(children[0])

        if _all_are_parts(names) and not self.any_has_direct_images(children):
            repeated_in_full = {"train", "crossval", "val"} if "full" in names else set()
            part_folders = [child for child in children if child.name.lower() not in repeated_in_full]
            class_folders = [child for part in part_folders for child in self.children(part)]
            self.class_parents += part_folders
        else:
            class_folders = children
            self.class_parents.append(folder)
        if not self.any_has_direct_images(class_folders):
            self.nested = True

        samples = []
        for class_folder, label in zip(class_folders, self.labels_of(class_folders)):
            samples += self.read_class(class_folder, label, folder)
        return in_order(samples)

    def labels_of(self, class_folders: Sequence[Path]) -> list[str]:
        """A folder's name is its label. Where a named data set only numbers its classes, the catalog has the names."""
        if self.known:
            label_by_number = {str(number): name for number, name in enumerate(self.known.numbered_classes)}
            if all(folder.name in label_by_number for folder in class_folders):
                return [label_by_number[folder.name] for folder in class_folders]
        return [unicodedata.normalize("NFC", folder.name) for folder in class_folders]

    def read_class(self, class_folder: Path, label: str, domain_folder: Path) -> list[Sample]:
        """The folder below a class names an image's group, and a folder between domain and class names its part."""
        samples = []
        for path in self.wanted(images_below(class_folder)):
            if self.is_unlabelled(path):
                continue
            sample = Sample(self.relative(path), label)
            samples.append(sample)
            names_below_class = path.parts[len(class_folder.parts) : -1]
            group_names = [name for name in names_below_class if name.lower() not in IMAGE_FOLDERS]
            if group_names:  # One name under two classes is one group.
                self.groups[sample.path] = f"{self.relative(domain_folder)}/{group_names[0]}"
            if class_folder.parent != domain_folder:
                self.parts[sample.path] = PARTS[class_folder.parent.name.lower()]
        return samples

    def review_other_files(self, top_folders: Sequence[Path], classes: set[str]) -> None:
        """Name the files that are not images, and stop where a class or a domain has nothing else."""
        reasons = passed_over_below(self.root)
        other_files = self.wanted(reasons)
        self.passed_over |= {self.relative(path): reasons[path] for path in other_files}
        for path in filter(self.is_unlabelled, self.wanted(images_below(self.root))):
            self.passed_over[self.relative(path)] = "in a folder of images without a label"
        files_by_folder = defaultdict(list)  # for the folders that look like a domain or a class
        for path in (path for path in other_files if not path.is_dir()):
            names = self.names_below_root(path)
            top_folder = self.root / names[0]
            if top_folder not in top_folders and classes.intersection(names[:-1]):
                files_by_folder[top_folder].append(path)
            for folder in path.parents:
                if folder.parent in self.class_parents:
                    files_by_folder[folder].append(path)
        for folder, paths in files_by_folder.items():
            if not has_images(folder) and not holds_derived_pictures(folder):
                raise UserError(f"{folder} would be left empty: it has only {describe_suffixes(paths)}. {UNKNOWN_FIX}")
