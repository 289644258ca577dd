"""A new site's images as --images names them, and their labels as --labels gives them."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from styledg.data import table_files
from styledg.data.finding import describe_suffixes, images_below, others_below
from styledg.data.layouts import UNKNOWN_FIX, excluded
from styledg.data.table_files import heading_key, spelling
from styledg.data.table_rows import HEADINGS, NO_LABEL, PATH_AND_GROUP, Rows, check_cells, groups_of, listed_files
from styledg.runtime.errors import UserError, some, warn


class NewImages(NamedTuple):
    root: Path
    names: list[str]  # the images' paths, relative to the root
    groups: dict[str, str]  # by name
    passed_over: list[str]  # the files that are not images


def new_images(path: Path, exclude: Sequence[str]) -> NewImages:
    """List what --images names: a table of paths and groups, one image, or a folder."""
    if table_files.is_table(path):
        return _from_table(path, exclude)
    if path.is_file():
        return NewImages(path.parent, [path.name], {}, [])
    if not path.is_dir():
        raise UserError(f"{path} is not a folder. Point --images at the folder that holds the images.")
    return _from_folder(path, exclude)


def _from_table(table: Path, exclude: Sequence[str]) -> NewImages:
    sheet = table_files.read(table, PATH_AND_GROUP, ["path"])
    rows = listed_files(table, sheet, table.parent, exclude)
    check_cells(table, rows)
    return NewImages(table.parent, sorted(rows), groups_of(rows), [])


def _wanted_names(paths: Iterable[Path], folder: Path, exclude: Sequence[str]) -> list[str]:
    names = [path.relative_to(folder).as_posix() for path in paths]
    return sorted(name for name in names if not excluded(name, exclude))


def _from_folder(folder: Path, exclude: Sequence[str]) -> NewImages:
    names = _wanted_names(images_below(folder), folder, exclude)
    passed_over = _wanted_names(others_below(folder), folder, exclude)
    other_files = describe_suffixes(Path(name) for name in passed_over)
    if not names:
        fix = f"It has {other_files}. {UNKNOWN_FIX}" if passed_over else "Point --images at a folder of images."
        raise UserError(f"there are no images in {folder} or below it. {fix}")
    if passed_over:
        warn(f"passed over {other_files}, such as {passed_over[0]}")
    return NewImages(folder, names, {}, passed_over)


def site_labels(table: Path, images: NewImages, classes: Sequence[str]) -> tuple[dict[str, str], bool]:
    """Return the labels by image, and whether they are blind: given as labels, and not as checked predictions."""
    roles = {"path": HEADINGS["path"], "label": [*HEADINGS["label"], "prediction"]}
    sheet = table_files.read(table, roles, ["path", "label"])
    rows = listed_files(table, sheet, images.root, names=images.names)
    _refuse_other_files(table, rows, images)
    labels = _labels_spelt_as_classes(rows, classes)
    _report_unknown_labels(table, rows, labels, classes)
    blind = heading_key(sheet.used["label"]) != "prediction"
    if not blind:
        print(f"Every prediction in {table} is taken as checked. To pass only some, add a column `label`.")
    return labels, blind


def _refuse_other_files(table: Path, rows: Rows, images: NewImages) -> None:
    names = set(images.names)
    outside = [f"line {row.line} ({path})" for path, row in rows.items() if path not in names]
    if outside:
        raise UserError(f"{table} names files that are not among the images to predict: {some(outside)}. Remove them.")


def _labels_spelt_as_classes(rows: Rows, classes: Sequence[str]) -> dict[str, str]:
    """Spell each label as the class that it fits, if any. A blank or "NA" is no label, unless a class is called so."""
    class_by_spelling = {spelling(name): name for name in classes}
    class_by_spelling.update({name: name for name in classes})  # An exact name beats another class's loose spelling.
    labels = {}
    for path, row in rows.items():
        text = row.cells["label"]
        if text in class_by_spelling or text.casefold() not in NO_LABEL:
            labels[path] = class_by_spelling.get(text) or class_by_spelling.get(spelling(text), text)
    return labels


def _report_unknown_labels(table: Path, rows: Rows, labels: Mapping[str, str], classes: Sequence[str]) -> None:
    """Warn of labels that the model lacks, and stop if there are no others."""
    if set(classes).isdisjoint(labels.values()):
        raise UserError(f"{table} has no label that the model knows. Take them from: {some(list(classes), 40)}.")
    line_by_label = {label: rows[path].line for path, label in labels.items() if label not in classes}
    if line_by_label:
        unknown = [f"{label!r} (line {line})" for label, line in line_by_label.items()]
        warn(f"the model lacks {some(unknown)}, which count as errors")
