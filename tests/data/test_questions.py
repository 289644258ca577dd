"""What is only likely stops with a question, and the clean twin of each case raises none."""

import shutil

import openpyxl
import pytest
from PIL import Image
from site_support import write_rows
from support import make_dataset

from styledg import datasets
from styledg.data.listing.image_lists import new_images
from styledg.runtime.errors import UserError


def classes_of(dataset):
    return sorted({sample.label for samples in dataset.domains.values() for sample in samples})


def arranged(tmp_path, pattern, classes=("bar", "dot")):
    for path in make_dataset(tmp_path / "drawn", ["lab"], classes, distinct=True).glob("*/*/*"):
        number = int(path.stem[2:])
        target = tmp_path / pattern.format(label=path.parent.name, clip=number % 4, name=f"IMG_{number}.png")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    return tmp_path / pattern.split("/")[0]


@pytest.mark.parametrize("name", ["thumb", "preview"])
def test_a_class_named_like_thumbnails_stays(tmp_path, name):
    hand = arranged(tmp_path, "hand/{label}/{name}", ("index", name, "wrist"))
    assert classes_of(datasets.scan(hand)) == ["index", name, "wrist"]


def test_a_folder_that_may_hold_masks_is_asked_about(tmp_path):
    lab = arranged(tmp_path, "lab/{label}/images/{name}")
    shutil.copytree(lab / "dot/images", lab / "bar/masks")
    with pytest.raises(UserError, match=r"--exclude masks\. If they are images, rename"):
        datasets.scan(lab)
    assert datasets.scan(lab, exclude=["masks"]).counts() == {"lab": 16}
    (other := tmp_path / "other/GroundTruth").mkdir(parents=True)
    Image.new("L", (24, 24)).save(other / "outline.png")
    with pytest.raises(UserError, match="go with no images"):
        datasets.scan(arranged(tmp_path, "other/{label}/{name}"))


def test_a_class_of_drawings_is_not_dropped_for_its_name(tmp_path):
    for name in ("hat", "mask", "shoe"):
        (tmp_path / name).mkdir()
        Image.new("L", (24, 24), len(name)).save(tmp_path / name / "0.png")
    with pytest.raises(UserError, match="named like a folder of masks"):
        datasets.scan(tmp_path)


def test_a_dicom_file_and_a_picture_of_its_name_are_both_listed(tmp_path):
    (tmp_path / "IM0.dcm").touch()
    Image.radial_gradient("L").resize((32, 32)).save(tmp_path / "IM0.jpg")
    assert new_images(tmp_path, ()).names == ["IM0.dcm", "IM0.jpg"]


def test_numbered_clips_are_groups_and_never_classes(tmp_path):
    clinics = arranged(tmp_path, "clinics/lab/{label}/video_{clip}/{name}")
    dataset = datasets.scan(clinics)
    assert classes_of(dataset) == ["bar", "dot"] and len(set(dataset.groups.values())) == 4
    with pytest.raises(UserError, match="which level .* video_0.* bar, dot"):
        datasets.scan(clinics / "lab")


def test_a_tree_of_classes_is_asked_about(tmp_path):
    make_dataset(tmp_path, ["long"], ["bar", "pole"])
    make_dataset(tmp_path, ["round"], ["dot", "ring"])
    with pytest.raises(UserError, match="Which level holds the classes.* long.* bar"):
        datasets.scan(tmp_path)


@pytest.mark.parametrize("target", ["..", "../..", "."])
def test_a_link_that_leads_up_is_named_and_passed_over(tmp_path, target, capsys):
    lab = arranged(tmp_path, "lab/{label}/{name}")
    clean = datasets.scan(lab)
    (lab / "bar/up").symlink_to(target)
    found = datasets.scan(lab)
    assert found.domains == clean.domains and found.passed_over == {"bar/up": "a link to a folder above it"}
    assert "bar/up" in capsys.readouterr().err


def table_with(tmp_path, heading, values):
    paths = sorted(arranged(tmp_path, "images/{label}{name}").iterdir())
    rows = [{"path": f"images/{path.name}", heading: values[number % len(values)]} for number, path in enumerate(paths)]
    return write_rows(tmp_path / "table.csv", rows)


@pytest.mark.parametrize("labels", [("bar", "dot", "unclear"), ("0.0", "1.0", "-1.0"), ("a", "b", "Cannot tell")])
def test_a_word_for_no_class_is_asked_about(tmp_path, labels):
    table = table_with(tmp_path, "label", labels)
    with pytest.raises(UserError, match="--exclude .* rename it"):
        datasets.scan(table)
    assert classes_of(datasets.scan(table, exclude=[labels[2]])) == list(labels[:2])


@pytest.mark.parametrize("labels", [("-1", "1"), ("-1", "-2", "0"), ("mild", "none", "severe")])
def test_classes_that_only_sound_so_stay(tmp_path, labels):
    assert classes_of(datasets.scan(table_with(tmp_path, "label", labels))) == list(labels)


@pytest.mark.parametrize("rounded", ["2.02403E+11", "2,02403E+11", "2e+17"])
def test_a_rounded_id_is_refused_with_its_line(tmp_path, rounded):
    with pytest.raises(UserError, match="line 3 has the id"):
        new_images(table_with(tmp_path, "patient_id", ["202403150001", rounded]), ())


def test_a_missing_patient_is_none_however_it_is_written(tmp_path):
    listed = new_images(table_with(tmp_path, "patient", ["ann", "None", "<NA>", "2E5"]), ())
    assert set(listed.groups.values()) == {"ann", "2E5"}


def test_a_formula_without_a_value_is_refused(tmp_path):
    book = openpyxl.Workbook()
    for row in (["path", "patient"], ["a.png", "=LEFT(A2, 1)"]):
        book.active.append(row)
    book.save(tmp_path / "table.xlsx")
    with pytest.raises(UserError, match="line 2 has a formula without a stored value"):
        new_images(tmp_path / "table.xlsx", ())
