"""What --images names: a folder, one image, or a table of paths and groups."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from styledg.data import table_files
from styledg.data.finding import (
    describe_suffixes,
    images_below,
    others_below,
)
from styledg.data.layouts import UNKNOWN_FIX, excluded
from styledg.data.manifest import HEADINGS, NO_LABEL, _check_cells, _groups, listed_files
from styledg.data.table_files import spelling
from styledg.runtime.errors import UserError, some, warn


class NewImages(NamedTuple):
    root: Path
    names: list[str]
    groups: dict[str, str]
    passed_over: list[str]


def new_images(given: Path, exclude: Sequence[str]) -> NewImages:
    """What --images names: a folder, one image, or a table of paths and groups."""
    if given.is_file() and given.suffix.lower() not in table_files.SUFFIXES:
        return NewImages(given.parent, [given.name], {}, [])
    if given.is_file():
        sheet = table_files.read(given, {role: HEADINGS[role] for role in ("path", "group")}, ["path"])
        _check_cells(given, rows := listed_files(given, sheet, given.parent, exclude))
        return NewImages(given.parent, sorted(rows), _groups(rows), [])
    if not given.is_dir():
        raise UserError(f"{given} is not a folder. Point --images at the folder that holds the images.")
    listed = ([path.relative_to(given).as_posix() for path in find(given)] for find in (images_below, others_below))
    names, passed_over = (sorted(name for name in own if not excluded(name, exclude)) for own in listed)
    others = describe_suffixes(map(Path, passed_over))
    if not names:
        fix = f"It has {others}. {UNKNOWN_FIX}" if others else "Point --images at a folder of images."
        raise UserError(f"there are no images in {given} or below it. {fix}")
    if others:
        warn(f"passed over {others}, such as {passed_over[0]}")
    return NewImages(given, names, {}, passed_over)


def site_labels(table: Path, images: NewImages, classes: Sequence[str]) -> tuple[dict[str, str], bool]:
    """Labels by image, spelt as in `classes` where they fit one; and whether they were given without predictions."""
    sheet = table_files.read(
        table, {"path": HEADINGS["path"], "label": [*HEADINGS["label"], "prediction"]}, ["path", "label"]
    )
    rows, present = listed_files(table, sheet, images.root, names=images.names), set(images.names)
    if outside := [f"line {line} ({path})" for path, (line, _) in rows.items() if path not in present]:
        raise UserError(f"{table} names files that are not among the images to predict: {some(outside)}. Remove them.")
    spelt = {spelling(name): name for name in classes} | {name: name for name in classes}
    texts = {path: cells["label"] for path, (_, cells) in rows.items()}
    found = {
        path: spelt.get(text) or spelt.get(spelling(text), text)
        for path, text in texts.items()
        if text in spelt or text.casefold() not in NO_LABEL
    }
    if not set(found.values()) & set(classes):
        raise UserError(f"{table} has no label that the model knows. Take them from: {some(list(classes), 40)}.")
    if unknown := {name: rows[path][0] for path, name in found.items() if name not in classes}:
        warn(f"the model lacks {some([f'{k!r} (line {line})' for k, line in unknown.items()])}, which count as errors")
    if not (blind := table_files.column(sheet.used["label"]) != "prediction"):
        print(f"Every prediction in {table} is taken as checked. To pass only some, add a column `label`.")
    return found, blind
