"""Folders that are no class and no site, and the tables that other tools export."""

import shutil
from urllib.parse import quote

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw
from support import CLASSES, make_dataset

from styledg import datasets
from styledg.data.listing.image_lists import new_images
from styledg.runtime.errors import UserError


@pytest.fixture
def site(tmp_path):
    return make_dataset(tmp_path, ["site"]) / "site"


def labels_of(dataset):
    return {sample.path: sample.label for samples in dataset.domains.values() for sample in samples}


def saved(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def mask():
    image = Image.new("L", (200, 200))
    ImageDraw.Draw(image).ellipse((50, 60, 120, 140), 255)
    return image


@pytest.mark.parametrize(
    "place",
    [
        "{label}/@eaDir/{name}/SYNOFILE_THUMB_M.jpg",
        "@eaDir/{label}/{name}",
        "#recycle/{label}/{name}",
        "{label}/thumbs/{name}",
        "Thumbnails/{label}/{stem}_thumb.jpg",
        "masks/{stem}.png",
        "masks/{label}/{stem}.jpg",
        "{label}_masks/{stem}.png",
        "{label}/GroundTruth/{stem}.png",
        "SegmentationClass/{stem}.png",
    ],
)
def test_thumbnails_and_masks_are_passed_over_and_counted(site, place, capsys):
    expected = labels_of(datasets.scan(site))
    for path, label in expected.items():
        is_mask = any(word in place for word in ("mask", "Truth", "Segm"))
        target = place.format(label=label, name=(site / path).name, stem=(site / path).stem)
        saved(mask() if is_mask else Image.open(site / path), site / target)
    assert labels_of(datasets.scan(site)) == expected
    assert new_images(site, ()).names == sorted(expected)
    assert capsys.readouterr().err.count(f"passed over {len(expected)} ") == 2


@pytest.mark.parametrize("name", ["with_mask", "mask", "thumbs", "unknown"])
def test_a_class_that_only_sounds_like_them_stays(site, name):
    (site / CLASSES[0]).rename(site / name)
    assert name in labels_of(datasets.scan(site)).values()


@pytest.mark.parametrize("name", ["no_label", "Unlabeled", "_unlabelled", f"{CLASSES[0]}/untagged"])
def test_unlabelled_images_are_not_learnt_but_are_classified(site, name, capsys):
    expected = labels_of(datasets.scan(site))
    shutil.copytree(site / CLASSES[1], site / name)
    assert labels_of(datasets.scan(site)) == expected
    assert "passed over 8 .png files, each in a folder of images without a label" in capsys.readouterr().err
    assert len(new_images(site, ()).names) == len(expected) + 8


@pytest.mark.parametrize(
    "address",
    [
        lambda path: f"/data/upload/3/0a1b2c3d-{path.name.replace(' ', '_')}",
        lambda path: f"/data/local-files/?d=study/images/{quote(path.name)}",
        lambda path: f"s3://bucket/images/{quote(path.name)}",
    ],
)
def test_label_studios_paths_are_found(site, tmp_path, address):
    (images := tmp_path / "export/images").mkdir(parents=True)
    labels = {shutil.copy(path, images / f"scan {path.name}"): path.parent.name for path in site.glob("*/*")}
    table = images.with_name("export.csv")
    pd.DataFrame({"id": 1, "image": map(address, labels), "choice": labels.values()}).to_csv(table, index=False)
    assert labels_of(datasets.scan(table)) == {f"images/{path.name}": label for path, label in labels.items()}


def test_camelyon17_gives_tumours_hospitals_and_patients(tmp_path):
    rows = pd.DataFrame({"x_coord": range(24)}).assign(y_coord=96, node=1, split=0, slide=0)
    rows = rows.assign(patient=rows.index % 6, center=rows.index % 3, tumor=rows.index // 12)
    paths = []
    for row in rows.itertuples():
        slide = f"patient_{row.patient:03}_node_1"
        paths.append(f"patches/{slide}/patch_{slide}_x_{row.x_coord}_y_96.png")
        saved(Image.new("RGB", (8, 8)), tmp_path / paths[-1])
    rows.to_csv(tmp_path / "metadata.csv")
    dataset = datasets.scan(tmp_path)
    assert labels_of(dataset) == dict(zip(paths, np.where(rows.tumor, "tumor", "normal")))
    assert dataset.counts() == {"center_0": 8, "center_1": 8, "center_2": 8} and not dataset.parts
    assert dataset.groups == dict(zip(paths, (f"{patient:03}" for patient in rows.patient)))


def test_a_table_with_other_labels_than_the_folders_stops_the_run(site):
    folders = labels_of(datasets.scan(site))
    grades = ["low", "high"] * (len(folders) // 2)
    tables = {
        "they differ from the folders": ("labels.csv", {"path": list(folders), "diagnosis": grades}),
        "its files cannot be found": ("labels.csv", {"path": [f"x{path}" for path in folders], "label": grades}),
        "names no files": ("metadata.csv", {"key": range(len(folders)), "grade": grades}),
    }
    for cause, (name, columns) in tables.items():
        pd.DataFrame(columns).to_csv(site / name, index=False)
        with pytest.raises(UserError, match=cause):
            datasets.scan(site)
        assert labels_of(datasets.scan(site, exclude=[name])) == folders
        (site / name).unlink()
    numbers = [CLASSES.index(label) for label in folders.values()]
    pd.DataFrame({"path": list(folders), "label": numbers}).to_csv(site / "labels.csv")
    assert labels_of(datasets.scan(site)) == folders
