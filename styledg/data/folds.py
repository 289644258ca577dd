"""A data set's images, decoded once into stores that every fold, seed and stage shares, and split into folds."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from styledg import datasets
from styledg.data import pixel_cache
from styledg.data.audit import link_search
from styledg.data.audit.grouping import Grouping, Link
from styledg.data.decoding.images import extras
from styledg.data.decoding.preprocessing import Preprocessing, Size
from styledg.data.listing.layouts import PARTS, Dataset
from styledg.data.pixel_cache import CachedImage
from styledg.runtime import files, tracing
from styledg.runtime.errors import UserError, some, warn

Parts = Mapping[str, str] | None  # by path: train or val


LoadedDomain = tuple[list[CachedImage], dict[str, str]]  # the readable images, and by path why the others are not


@dataclass(frozen=True)
class SourceData:
    """All that training and extraction may see of a fold."""

    domains: list[str]
    classes: list[str]
    train: list[CachedImage]
    val: list[CachedImage]
    split: str
    skipped: dict[str, str]  # by path, why an image cannot be read
    notes: list[str]  # on the split
    readable: list[CachedImage]  # every image of the sources in its order, also those that are in neither part
    grouping: Grouping  # without any links, where the split is a stored one or the papers'
    code: tracing.Code  # that has decoded and split them

    def as_stored(self, train_files: Sequence[str], val_files: Sequence[str]) -> "SourceData":
        """These images in a finished run's split. One that the run does not list stays where it is now."""
        parts = {image.path: "train" for image in self.train} | {image.path: "val" for image in self.val}
        parts |= dict.fromkeys(train_files, "train") | dict.fromkeys(val_files, "val")
        train = [image for image in self.readable if parts.get(image.path) == "train"]
        val = [image for image in self.readable if parts.get(image.path) == "val"]
        return replace(self, train=train, val=val)

    def split_again(self, more_links: Iterable[Link]) -> "SourceData":
        """The grouped split, with further links."""
        grouping = self.grouping.with_links(more_links)
        strata = {image.path: (image.domain, image.label) for image in self.readable}
        validation = datasets.grouped_validation(strata, grouping.group_of, small_first=True)
        train = [image for image in self.readable if image.path not in validation]
        val = [image for image in self.readable if image.path in validation]
        data = replace(self, train=train, val=val, grouping=grouping)
        _check_enough_to_train(data)
        return data

    def fingerprint(self) -> dict[str, str]:
        return {"training images": fingerprint(self.train), "validation images": fingerprint(self.val)}

    def listed(self) -> dict[str, list[str]]:
        return {"train_files": [image.path for image in self.train], "val_files": [image.path for image in self.val]}

    @property
    def is_unlabelled(self) -> bool:
        """The sources of an adopted model may be."""
        return self.classes == [""]

    @property
    def by_domain(self) -> dict[str, list[CachedImage]]:
        """The training images of each domain."""
        return {name: [image for image in self.train if image.domain == name] for name in self.domains}


@dataclass(frozen=True)
class Fold:
    """The sources, and the held-out domain that goes with them."""

    sources: SourceData
    target: list[CachedImage]  # the images that are scored
    skipped: dict[str, str]  # by path, why a target image cannot be read
    left_out: list[str]  # the target's paths of which the sources have a copy, a near copy or the group
    code: tracing.Code  # that has decoded and chosen the target's images

    @property
    def unseen_classes(self) -> list[str]:
        target_classes = {image.label for image in self.target}
        return datasets.class_list(target_classes - set(self.sources.classes))


def fingerprint(images: Sequence[CachedImage]) -> str:
    """Identify images by content, names and labels, but not by the data set's place or its files' dates."""
    identities = [(image.path, image.label, image.domain, image.content) for image in images]
    return f"{len(images)} files, {files.digest(identities)}"


def cache_folder(out: Path) -> Path:
    return Path(os.environ.get("STYLEDG_CACHE") or out / ".cache").absolute()


class ImageCache:
    """A data set's decoded images, by domain and by fold."""

    def __init__(self, dataset: Dataset, folder: Path, exclude: Sequence[str] = ()) -> None:
        """Each `exclude` gets stores of its own, or it would replace those that a running job reads."""
        self.dataset = dataset
        self.folder = folder
        self.exclude = sorted(set(exclude))
        self.ranges: dict[str, str] = {}  # by domain, the range that its deep pixels show
        self._loaded = tracing.Memo(always_records=True)

    def domain(self, name: str, size: Size, preprocessing: Preprocessing) -> LoadedDomain:
        """Return the readable images of a domain, and why each of the others was skipped."""
        return self._loaded.once((name, size, preprocessing), lambda: self._load(name, size, preprocessing))

    @tracing.recording()
    def sources(
        self,
        test_domain: str,
        size: Size,
        split: str,
        preprocessing: Preprocessing,
        only: Sequence[str] = (),
        stored: Parts = None,
        relatives: bool = True,
    ) -> SourceData:
        """Load and split the domains other than `test_domain`, or those in `only`.

        `stored` gives the paths' parts in a finished run, which keeps its split whatever the rules are now. Without
        `relatives`, only the named groups and copies are kept whole.
        """
        images = []
        skipped = {}
        for name in only or self.dataset.sources(test_domain):
            readable, unreadable = self.domain(name, size, preprocessing)
            images += readable
            skipped.update(unreadable)
        grouping = Grouping({image.path: image.label for image in images})
        if stored is None:
            if not datasets.is_published(self.dataset, split) or self.dataset.honours_parts(split):
                search = link_search.among_sources if relatives else link_search.groups_and_copies
                grouping = grouping.with_links(search(self.dataset, images))
            split, parts, notes = datasets.divide(self.dataset, images, split, grouping)
        else:
            parts = self._restore_parts(images, stored)
            notes = []
        train = [image for image in images if parts[image.path] == "train"]
        val = [image for image in images if parts[image.path] == "val"]
        domains = list(dict.fromkeys(image.domain for image in train))
        classes = datasets.class_list(image.label for image in train + val)
        data = SourceData(domains, classes, train, val, split, skipped, notes, images, grouping, tracing.record())
        _check_enough_to_train(data)
        return data

    @tracing.recording()
    def target(
        self,
        name: str,
        sources: SourceData,
        size: Size,
        preprocessing: Preprocessing,
        split: str,
        left_out: list[str] | None = None,
    ) -> Fold:
        """Load the held-out domain. Outside the papers' protocol, images that repeat a source's are left out.

        A finished run may say which were `left_out`.
        """
        images, skipped = self.domain(name, size, preprocessing)
        if left_out is None and not datasets.is_published(self.dataset, split):
            source_images = sources.train + sources.val
            links = link_search.across_domains(self.dataset, source_images + images)
            source_paths = [image.path for image in source_images]
            left_out = datasets.linked_to(source_paths, [image.path for image in images], links)
        unscored = set(left_out or ())
        scored = [image for image in images if image.path not in unscored]
        return Fold(sources, scored, skipped, left_out or [], tracing.record())

    def _restore_parts(self, images: Sequence[CachedImage], stored: Mapping[str, str]) -> dict[str, str]:
        """A path that the run did not store is for training, unless the user's own split holds it back."""
        parts = {image.path: "train" for image in images}
        for path, part in self.dataset.parts.items():
            if part != "train":
                parts[path] = "test"
        parts.update(stored)
        return parts

    def _report_skipped(self, name: str, readable: Sequence[CachedImage], skipped: Mapping[str, str]) -> None:
        """Warn of unreadable images, and stop if a class has no others."""
        if skipped:
            reasons = [f"{path} ({reason})" for path, reason in skipped.items()]
            warn(f"skipped {len(skipped)} of the images in {name}: {some(reasons, 20)}")
        samples = self.dataset.domains[name]
        lost_classes = {sample.label for sample in samples} - {image.label for image in readable}
        if lost_classes:
            label = min(lost_classes)
            what = f"the class {label} in {name}" if readable else name
            example = next(sample.path for sample in samples if sample.label == label)
            raise UserError(
                f"no image of {what} can be read, such as {example} ({skipped[example]}).\n"
                "Mend or replace those files, or leave them out with --exclude."
            )

    def _load(self, name: str, size: Size, preprocessing: Preprocessing) -> LoadedDomain:
        preprocessing = self._with_training_range(name, size, preprocessing)
        samples = self.dataset.domains[name]
        paths = [self.dataset.root / sample.path for sample in samples]
        store = self._store_path(name, paths, size, preprocessing)
        with files.locked(store.parent):
            index = pixel_cache.read_index(store, len(paths), size)
            if index is None:
                for outdated in store.parent.glob("[!.]*"):  # all but the lock
                    outdated.unlink()
                needed_bytes = len(paths) * sum(pixel_cache.row_bytes(size).values())
                files.need_room(self.folder, needed_bytes, f"the images of {name}")
                index = pixel_cache.fill(store, paths, size, preprocessing, name)
        tracing.include(index["code"].items())
        if index["range"]:
            self.ranges[name] = index["range"]
            print(f"The deep pixels of {name} are read as with --intensity {index['range']}")
        readable = []
        skipped = {}
        for row, (sample, entry) in enumerate(zip(samples, index["entries"])):
            if isinstance(entry, str):
                skipped[sample.path] = entry
            else:
                content, picture, (width, height) = entry
                readable.append(
                    CachedImage(sample.path, sample.label, name, content, str(store), row, picture, (width, height))
                )
        self._report_skipped(name, readable, skipped)
        return readable, skipped

    def _with_training_range(self, name: str, size: Size, preprocessing: Preprocessing) -> Preprocessing:
        """One site has one range, so its val and test parts are read with that of its train part."""
        training_parts = [part for part in self.dataset.domains if PARTS.get(part.lower()) == "train"]
        if not self.dataset.domains_are_parts or not training_parts or name == training_parts[0]:
            return preprocessing
        self.domain(training_parts[0], size, preprocessing)  # Loading it finds its range.
        return replace(preprocessing, found=self.ranges.get(training_parts[0], preprocessing.found))

    def _store_path(self, name: str, paths: Sequence[Path], size: Size, preprocessing: Preprocessing) -> Path:
        """The folder's name follows what is read and how. The file's name follows the files' state and the decoders."""
        preparation = f"{size}px" if isinstance(size, int) else f"{size[0]}x{size[1]}px"
        origin = (self.dataset.manifest or self.dataset.root).resolve()
        folder_digest = files.digest([str(origin), name, *self.exclude, asdict(preprocessing)])
        stamps = []
        for sample, path in zip(self.dataset.domains[name], paths):
            stamp = files.stamp(path) if path.exists() else False
            stamps.append((sample.path, stamp))
        file_digest = files.digest([stamps, extras()])
        return self.folder / f"{preparation}-{folder_digest}" / f"{file_digest}.uint8"


def _check_enough_to_train(data: SourceData) -> None:
    has_enough_classes = len(data.classes) >= 2 or data.is_unlabelled
    if has_enough_classes and len(data.train) >= 2 and data.val:
        return
    unit = "groups or distinct images" if data.split == "grouped" else "images"
    raise UserError(
        f"the source domains ({', '.join(data.domains)}) give {len(data.classes)} classes, {len(data.train)} training "
        f"and {len(data.val)} validation images. Add images: at least two classes, and two {unit} in each."
    )
