"""Tables that look whole, and are not what they seem."""

import openpyxl
import pytest

from styledg.data.listing import table_files
from styledg.data.listing.image_lists import new_images
from styledg.runtime.errors import UserError

ROLES = {"path": ["path"], "label": ["label"]}


def with_notes(folder, notes, count=8):
    lines = [f"{number}.png,cat,{notes.get(number, '')}" for number in range(count)]
    (folder / "t.csv").write_text("\n".join(["path,label,note", *lines, ""]))
    return table_files.read(folder / "t.csv", ROLES, ["path"])


@pytest.mark.parametrize(("notes", "count"), [({2: '"big'}, 8), ({2: '"big', 3: '5"'}, 8), ({2: '"big'}, 20_000)])
def test_a_quotation_mark_never_swallows_rows(tmp_path, notes, count):
    with pytest.raises(UserError, match="line 4 opens a quotation mark"):
        with_notes(tmp_path, notes, count)


@pytest.mark.parametrize("note", ['"two\nlines, with, commas"', '5" wide', '"big" one'])
def test_harmless_quotation_marks_keep_every_row(tmp_path, note):
    assert len(with_notes(tmp_path, {2: note}).rows) == 8


def test_a_hidden_sheet_is_not_read(tmp_path):
    book = openpyxl.Workbook()
    for sheet, label in ((book.active, "old"), (book.create_sheet(), "new")):
        sheet.append(["path", "label"])
        sheet.append(["a.png", label])
    book.active.sheet_state = "hidden"
    book.active = 1
    book.save(tmp_path / "t.xlsx")
    assert table_files.read(tmp_path / "t.xlsx", ROLES, ["path"]).rows[0].cells["label"] == "new"


@pytest.mark.parametrize(
    ("cells", "groups"), [("control,p1 control,p2", ["p1", "p2"]), ("left,p1 right,p1", ["left", "right"])]
)
def test_a_study_arm_is_no_patient_but_a_finer_group_stays(tmp_path, cells, groups):
    for name in ("a.png", "b.png"):
        (tmp_path / name).touch()
    first, second = cells.split()
    (tmp_path / "t.csv").write_text(f"path,group,patient_id\na.png,{first}\nb.png,{second}\n")
    assert list(new_images(tmp_path / "t.csv", ()).groups.values()) == groups
