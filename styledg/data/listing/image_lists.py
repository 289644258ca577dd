"""A new site's images as --images names them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from styledg.data.listing import table_files
from styledg.data.listing.finding import describe_passed_over, describe_suffixes, images_below, passed_over_below
from styledg.data.listing.layouts import UNKNOWN_FIX, excluded
from styledg.data.listing.table_files import Sheet, heading_key
from styledg.data.listing.table_rows import PATH_AND_GROUP, PERSON_HEADINGS, check_cells, groups_of, listed_files
from styledg.runtime.errors import UserError, warn


class NewImages(NamedTuple):
    root: Path
    names: list[str]  # the images' paths, relative to the root
    groups: dict[str, str]  # by name
    passed_over: dict[str, str]  # by name, why a file is taken for no image
    title: str  # the last part of what --images named

    @property
    def paths(self) -> list[Path]:
        return [self.root / name for name in self.names]


def new_images(path: Path, exclude: Sequence[str]) -> NewImages:
    """List what --images names: a table of paths and groups, one image, or a folder."""
    if table_files.is_table(path):
        return _from_table(path, exclude)
    if path.is_file():
        return NewImages(path.parent, [path.name], {}, {}, path.name)
    if not path.is_dir():
        raise UserError(f"{path} is not a folder. Point --images at the folder that holds the images.")
    return _from_folder(path, exclude)


def _group_is_an_arm(sheet: Sheet) -> bool:
    """A column `group` that holds several patients in each value is a study's arm, and must not get one answer."""
    person_keys = {heading_key(heading) for heading in PERSON_HEADINGS}
    for heading in sheet.others:
        if heading_key(heading) in person_keys and heading_key(sheet.used["group"]).startswith("group"):
            pairs = {(cells["group"], cells[heading]) for _, cells in sheet.rows}
            return len(pairs) > len(dict(pairs))
    return False


def _from_table(table: Path, exclude: Sequence[str]) -> NewImages:
    sheet = table_files.read(table, PATH_AND_GROUP, ["path"])
    if _group_is_an_arm(sheet):
        sheet = table_files.read(table, PATH_AND_GROUP | {"group": PERSON_HEADINGS}, ["path"])
    if "group" in sheet.used:
        print(f"The column {sheet.used['group']} of {table} gives the groups")
    rows = listed_files(table, sheet, table.parent, exclude)
    check_cells(table, rows)
    return NewImages(table.parent, sorted(rows), groups_of(rows), {}, table.name)


def _from_folder(folder: Path, exclude: Sequence[str]) -> NewImages:
    found = (path.relative_to(folder).as_posix() for path in images_below(folder))
    names = sorted(name for name in found if not excluded(name, exclude))
    reasons = {path.relative_to(folder).as_posix(): reason for path, reason in passed_over_below(folder).items()}
    passed_over = {name: reason for name, reason in reasons.items() if not excluded(name, exclude)}
    if not names:
        fix = "Point --images at a folder of images."
        if passed_over:
            fix = f"It has {describe_suffixes(map(Path, passed_over))}. {UNKNOWN_FIX}"
        raise UserError(f"there are no images in {folder} or below it. {fix}")
    for sentence in describe_passed_over(passed_over):
        warn(sentence)
    return NewImages(folder, names, {}, passed_over, folder.resolve().name)
