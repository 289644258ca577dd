"""A site, a margin, a size or a colour that gives the class away, and the page that says so."""

import re

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from support import Project, draw

from styledg import Predictor, datasets
from styledg.data.audit import shortcuts
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.data.folds import ImageCache
from styledg.data.listing import catalog
from styledg.data.pixel_cache import CachedImage

PROBE = "--backbone", "test_vit", "--weights", "none", "--image-size", "32"
RUN = "baseline/none/seed42"


def speckle(seed, size=(96, 96)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 160, (*size, 3), np.uint8))


def project_of(tmp_path, change, count=120):
    """The class is in nothing but what `change` does to the image."""
    for number in range(count):
        (folder := tmp_path / "data" / ("benign", "<b>malignant")[number % 2]).mkdir(parents=True, exist_ok=True)
        change(speckle(number), number).save(folder / f"{number}.png")
    return Project(tmp_path / "data", tmp_path / "runs", "probe")


def with_box(image, box):
    ImageDraw.Draw(image).rectangle(box, "white")
    return image


CORNERS = (2, 2, 12, 12), (83, 2, 93, 12), (2, 83, 12, 93), (83, 83, 93, 93)
MARKS = {
    "in one place": (lambda image, k: with_box(image, (10, 2, 60, 10)) if k % 2 else image, [0, 1, 0, 0]),
    "on most": (lambda image, k: with_box(image, (86, 37, 94, 58)) if k % 2 and k % 10 != 1 else image, [0, 0, 1, 0]),
    "in any corner": (lambda image, k: with_box(image, CORNERS[k // 2 % 4]) if k % 2 else image, None),
}


@pytest.mark.parametrize("kind", MARKS)
def test_a_mark_in_the_margin_is_cut_off_in_training_and_in_prediction(tmp_path, kind):
    mark, sides = MARKS[kind]
    project = project_of(tmp_path, mark)
    assert re.search(
        "something near the rim alone tells.*trim=none.*trim=auto", project.attempt("train", *PROBE).error, re.S
    )
    project.run("train", *PROBE, "--set", "trim=auto")
    record = project.json("train", RUN)
    assert record["val_accuracy"] < 0.8
    assert sides in (None, [int(float(share) > 0) for share in record["settings"]["trim"].split(",")])
    predictor = Predictor(project.folder / RUN)
    np.testing.assert_array_equal(predictor(speckle(999)), predictor(mark(speckle(999), 3)))
    assert "0 to run" in project.run("train", *PROBE).out


def test_a_user_can_say_that_the_class_lies_in_the_margin(tmp_path):
    project = project_of(tmp_path, MARKS["in one place"][0])
    printed = project.run("train", *PROBE, "--set", "trim=none").out
    assert project.json("train", RUN)["val_accuracy"] > 0.95 and "cannot be believed: a mark in the margin" in printed
    page = (project.folder / "data/none.html").read_text()
    assert page.index("cannot be believed") < page.index("Findings") and "data:image/jpeg" in page
    assert "<b>malignant" not in page and "&lt;b&gt;malignant" in page


def test_an_added_site_keeps_the_recipe_of_the_run_that_it_extends(tmp_path):
    mark = MARKS["in one place"][0]
    project = project_of(tmp_path, mark)
    project.run("train", *PROBE, "--set", "trim=none", "views=false")
    (tmp_path / "west").mkdir()
    for number in range(200, 210):
        mark(speckle(number), number).save(tmp_path / f"west/{number}.png")
    rows = [f"{number}.png,{('benign', '<b>malignant')[number % 2]}" for number in range(200, 210)]
    (tmp_path / "west.csv").write_text("\n".join(["path,label", *rows]))
    project.run("train", "--add-site", f"west={tmp_path / 'west'}", "--add-labels", tmp_path / "west.csv")
    before = project.json("train", RUN)["settings"]
    after = Project(tmp_path / "data+west", project.out, "probe").json("train", RUN)["settings"]
    assert {name for name in before if before[name] != after[name]} == {"training images", "validation images"}


def test_a_class_that_is_a_side_is_not_cut_off(tmp_path):
    project = project_of(tmp_path, lambda image, k: with_box(image, (8 + 48 * (k % 2), 30, 40 + 48 * (k % 2), 62)))
    project.run("train", *PROBE)
    assert project.json("train", RUN)["settings"]["trim"] is None


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda image, k: image.resize((96 + 20 * (k % 2), 96)), "an image's size alone tells"),
        (lambda image, k: image.point(lambda value: value + 30 * (k % 2)), "an image's mean colour alone tells"),
        (lambda image, k: image.resize((320, 320)), "The images shrink 10-fold"),
    ],
)
def test_size_colour_and_shrinking_are_reported_and_change_nothing(tmp_path, change, said):
    project = project_of(tmp_path, change, count=80)
    assert said in project.run("train", *PROBE).err
    assert project.json("train", RUN)["settings"]["trim"] is None


def cell(site, label, count):
    return [CachedImage("", label, site, "", "", 0, "", (1, 1))] * count


def test_within_each_site_the_classes_weigh_the_same():
    images = cell("a", "x", 30) + cell("a", "y", 3) + cell("b", "x", 6) + cell("b", "y", 60)
    totals = torch.stack([part.sum() for part in shortcuts.weights_within_sites(images).split([30, 3, 6, 60])])
    torch.testing.assert_close(totals / torch.tensor([36, 63, 36, 63]), torch.tensor([1, 1, 2, 2]) / 3)
    assert shortcuts.site_gives_class_away(images)
    assert not shortcuts.site_gives_class_away(
        cell("a", "x", 90) + cell("a", "y", 9) + cell("b", "x", 30) + cell("b", "y", 4)
    )


def sites(tmp_path, counts, shape_of):
    rng = np.random.default_rng(0)
    for look, (site, by_class) in enumerate(counts.items()):
        for label, count in enumerate(by_class):
            for index in range(count):
                (folder := tmp_path / "data" / site / f"c{label}").mkdir(parents=True, exist_ok=True)
                draw(rng, look, shape_of(label, index)).save(folder / f"{index}.png")
    return tmp_path / "data", tmp_path / "runs"


@pytest.mark.parametrize(("preset", "flags"), [("probe", PROBE), ("demo", ("--epochs", "2", "--image-size", "24"))])
def test_a_site_that_gives_the_class_away_earns_nothing_in_validation(tmp_path, preset, flags):
    project = Project(*sites(tmp_path, {"a": (150, 25), "b": (25, 150)}, lambda label, index: index), preset)
    assert "weigh the same within each site" in project.run("train", "--test-domain", "none", *flags).err
    assert project.json("train", RUN)["val_accuracy"] < 0.72  # naming each site's commoner class would get 0.86
    rng = np.random.default_rng(1)
    predictor = Predictor(project.folder / RUN)
    first, second = (predictor([draw(rng, look, k) for k in range(60)])[:, 1].mean() for look in (0, 1))
    assert second - first < 0.35  # the sites' shares differ by 0.71


def test_a_class_from_one_site_alone_is_named(tmp_path):
    project = Project(*sites(tmp_path, {"a": (10, 10, 10), "b": (10, 10, 0)}, lambda label, index: label), "probe")
    outcome = project.run("train", "--test-domain", "none", *PROBE)
    assert "come from one site alone: c2 (a)" in outcome.err and "cannot be believed" in outcome.out


def test_the_most_doubtful_labels_are_the_wrong_ones(tmp_path):
    project = project_of(tmp_path, lambda image, k: image.point(lambda value: value + 90 * ((k % 2) ^ (k in (7, 20)))))
    project.run("train", *PROBE)
    doubtful = project.json("train", RUN)["data_checks"]["doubtful"]
    assert {found["path"] for found in doubtful[:2]} == {"<b>malignant/7.png", "benign/20.png"}


def test_a_subject_that_always_lies_alike_is_no_mark(tmp_path):
    catalog.build_demo(tmp_path / "demo")
    cache = ImageCache(datasets.scan(tmp_path / "demo"), tmp_path / "cache")
    digits = [image for name in cache.dataset.domains for image in cache.domain(name, 8, Preprocessing())[0]]
    assert shortcuts.trim_against(shortcuts.find(digits, {})) is None
