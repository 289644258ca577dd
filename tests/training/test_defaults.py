"""No default leaks, learns the sources' class shares, or returns what other code made."""

import csv
import runpy
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from support import QUICK, Project, attempt, draw, first_fifths, run, same_weights

from styledg import datasets, train
from styledg.data.audit import copies
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.data.folds import ImageCache
from styledg.data.views import varied
from styledg.runtime import files
from styledg.runtime.store import Store
from styledg.site.monitor import familiarity
from styledg.training import learning, probe


def scene(seed, side=96):
    """The same layout every time, as scans have, with detail of its own."""
    speckle = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (side, side), np.uint8))
    detail = np.asarray(speckle.filter(ImageFilter.GaussianBlur(1.5)), float) - 128
    return Image.fromarray((np.linspace(40, 200, side)[:, None] + 2 * detail).clip(0, 255).astype(np.uint8))


TWINS = {
    "copy": lambda image, k, path: image.save(path.with_suffix(".png")),
    "saved again": lambda image, k, path: image.save(path.with_suffix(".jpg"), quality=95 - 8 * k),
    "resized": lambda image, k, path: image.resize((96 + 13 * k, 96 - 6 * k)).save(path.with_suffix(".png")),
    "frames": lambda image, k, path: image.crop((2 * k, 0, 84 + 2 * k, 84)).save(path.with_suffix(".png")),
}


def scenes(folder, sites, save=TWINS["copy"], each=1):
    for number, site in enumerate(sites):
        for index in range(20):
            (place := folder / site / ("heads", "tails")[index % 2]).mkdir(parents=True, exist_ok=True)
            for k in range(each):
                save(scene(100 * number + index), k, place / f"{index}_{k}")
    return folder


@pytest.mark.parametrize("kind", TWINS)
@pytest.mark.parametrize("split", ["grouped", "stratified"])
def test_twins_stay_on_one_side_and_look_alikes_stay_apart(tmp_path, kind, split):
    cache = ImageCache(datasets.scan(scenes(tmp_path / "data", ["north"], TWINS[kind], 6)), tmp_path / "cache")
    data = cache.sources("none", 16, split, Preprocessing())
    trained, held = ({image.path.rpartition("_")[0] for image in part} for part in (data.train, data.val))
    assert (len(trained), len(held), trained & held) == (16, 4, set())


def test_one_outline_over_other_noise_is_no_twin():
    rng = np.random.default_rng(0)
    small = np.stack([draw(rng, 0, index).resize((64, 64), Image.Resampling.BILINEAR) for index in range(90)])
    assert len(set(copies.picture_numbers(lambda rows: small[list(rows)], 90))) == 90


def test_the_search_for_twins_compares_few_pairs_in_little_memory(monkeypatch):
    small = np.stack([scene(seed % 1000, 32).convert("RGB") for seed in range(1200)])
    compared, are_copies = [], copies.are_copies
    monkeypatch.setattr(copies, "are_copies", lambda a, b: compared.append(len(a)) or are_copies(a, b))
    copies.picture_numbers(lambda rows: small[list(rows)], 9)  # imports
    tracemalloc.start()
    families = copies.picture_numbers(lambda rows: small[list(rows)], 1200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(families)) == 1000 and families[:200] == families[1000:]
    assert sum(compared) < 10 * 1200 and peak < 1200**2 * 8


def test_the_papers_keep_their_split_on_their_data_sets(tmp_path):
    dataset = datasets.scan(scenes(tmp_path / "data", ["art_painting", "cartoon", "photo", "sketch"], each=2))
    data = ImageCache(dataset, tmp_path / "cache").sources("sketch", 16, train.PRESETS["thesis"].split, Preprocessing())
    strata = {one.path: (one.domain, one.label) for one in data.readable}
    assert {one.path for one in data.val} == first_fifths(strata)


@pytest.mark.parametrize("listing", ["folders", "table"])
def test_patients_stay_whole_beside_a_stray_image_and_under_their_usual_heading(tmp_path, listing, capsys):
    rows = [(f"north/{k % 2}/p{k // 8}{k % 2}/{k}.png", k % 2, "north", f"p{k // 8}{k % 2}", 50) for k in range(80)]
    for k, (path, *_) in enumerate([*rows, ("north/0/stray.png",)]):
        (tmp_path / "data" / path).parent.mkdir(parents=True, exist_ok=True)
        scene(k, 32).save(tmp_path / "data" / path)
    with (table := tmp_path / "data/all.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("Image", "Class", "Hospital", "Patient ID", "age"), *rows])
    dataset = datasets.scan(table if listing == "table" else table.parent)
    data = ImageCache(dataset, tmp_path / "cache").sources("none", 16, train.PRESETS["cpu"].split, Preprocessing())
    trained, held = ({image.path.split("/")[2] for image in part} for part in (data.train, data.val))
    assert held and not trained & held and list(dataset.domains) == ["north"]
    assert listing == "folders" or "group: Patient ID; not used: age" in capsys.readouterr().out


def test_target_images_that_a_source_has_are_not_scored(tmp_path):
    project = Project(scenes(tmp_path / "data", ["north", "snow"]), tmp_path / "runs")
    for path in sorted(project.data.glob("north/*/*"))[:7]:
        Image.open(path).save(project.data / "snow" / path.parent.name / f"again{path.stem}.jpg")
    project.train("--image-size", "32")
    assert "7 images of snow have a copy" in project.run("tta", "--mode", "plain").err
    assert project.json("tta/plain")["n"] == 20 and not any("again" in path for path in project.npz("plain")["paths"])
    assert "7 images of snow" in project.run("analyze", "--no-figures").out


def test_a_users_own_split_loses_the_validation_images_that_it_trains_on(tmp_path):
    data = scenes(tmp_path / "data", ["train", "val"])
    shutil.copy(data / "train/heads/0_0.png", data / "val/heads/again.png")
    found = ImageCache(datasets.scan(data), tmp_path / "cache").sources("none", 16, "grouped", Preprocessing())
    assert (found.split, len(found.train), len(found.val)) == ("given", 20, 20)


def test_a_folder_gets_the_probe_on_any_machine_and_later_stages_find_what_is_there(trained):
    place = ("--dataset", trained.data, "--out", trained.out)
    for device in ("cpu", "cuda"):
        assert attempt("train", *place, "--device", device, "--epochs", "-1").out == "Preset probe\n"
    assert run("tta", *place, "--mode", "plain").out.startswith("Preset demo\n")
    shutil.copytree(trained.folder, trained.folder.with_name("cpu"))
    assert "--preset cpu or demo" in attempt("analyze", *place).error


def test_only_the_papers_presets_learn_the_class_shares():
    assert {name for name, recipe in train.PRESETS.items() if recipe.balance == "off"} == {
        "thesis",
        "inper18",
        "inper50",
        "inper18_short",
    }


def test_classes_at_two_to_one_are_weighed_alike(tmp_path):
    """The images say nothing, so a head that has learnt the shares always names the commoner class."""
    for k in range(150):
        (folder := tmp_path / "data" / ("few" if k % 3 == 0 else "many")).mkdir(parents=True, exist_ok=True)
        scene(k, 32).save(folder / f"{k}.png")
    project = Project(tmp_path / "data", tmp_path / "runs", "probe")
    project.run("train", "--backbone", "tiny", "--weights", "none", "--image-size", "16", "--set", "probe_penalty=1000")
    probs = project.model("baseline/none/seed42")(project.inputs(sorted(project.data.glob("*/*")), 16)).softmax(1)
    assert probs.mean(0).tolist() == pytest.approx([0.5, 0.5], abs=0.02)


def test_a_view_that_hides_the_class_is_not_learnt_or_averaged(tmp_path):
    for k in range(120):
        (folder := tmp_path / "data" / ("red", "blue")[k % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(
            (np.asarray(scene(k, 32))[..., None] * np.roll([1, 0.3, 0.3], 2 * (k % 2))).astype(np.uint8)
        ).save(folder / f"{k}.png")
    project = Project(tmp_path / "data", tmp_path / "runs", "probe")
    project.run("train", "--backbone", "test_vit", "--weights", "none", "--image-size", "32")
    record = project.json("train", name := "baseline/none/seed42")
    assert record["probe"]["views"] == ["zoomed", "blurred"]
    assert project.pth("model", name)["averaged_views"] == ["zoomed"]
    assert record["val_accuracy"] == 1


def test_the_grey_and_the_blurred_view():
    pixels = torch.randint(256, (2, 16, 16, 3), dtype=torch.uint8)
    luminance = pixels.numpy().mean(3, keepdims=True)
    standardised = (luminance - luminance.mean((1, 2), keepdims=True)) / (luminance.std((1, 2), keepdims=True) + 0.25)
    grey = (127.5 + 56 * standardised).clip(0, 255).repeat(3, 3)
    np.testing.assert_allclose(varied(pixels, "grey"), grey, atol=1e-3)

    small = Image.fromarray(pixels[0, ..., 0].float().numpy()).reduce(4)
    blurred = small.resize((16, 16), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(varied(pixels, "blurred")[0, ..., 0], blurred, atol=1e-3)


def test_auto_averages_the_zoomed_view_and_few_images_get_them(project, monkeypatch):
    monkeypatch.setattr(probe, "VIEWED", 20)
    monkeypatch.setattr(probe, "VIEW_COST", 9)
    monkeypatch.setattr(familiarity, "DEVIATIONS", 1e6)  # every image is familiar
    project.preset, fold = "probe", ("--source-domain", "fog", "--test-domain", "snow")
    project.run("train", *fold, "--backbone", "test_vit", "--weights", "none", "--image-size", "48")
    stores = project.out.glob(".cache/outputs/*")
    assert sorted(len(Store(folder).places) for folder in stores) == [20] * 3 + [24] * 5  # views; embeddings and styles
    project.run("extract_stats")
    project.run("tta", "--mode", "auto@neighbours=1@smoothing=0")
    saved, model = (
        project.npz("auto@neighbours=1@smoothing=0", name := "baseline/snow@from=fog/seed42"),
        project.model(name),
    )
    x = project.pixels(saved["paths"], 48).permute(0, 3, 1, 2).float()
    zoomed = torch.nn.functional.interpolate(x[..., 8:40, 8:40], 48, mode="bilinear")
    logits = torch.stack([model(model.normalise(own.permute(0, 2, 3, 1))) for own in (x, zoomed)]).mean(0)
    ours, theirs = np.log(saved["probs"][:, 0] / saved["probs"][:, 1]), (logits[:, 0] - logits[:, 1]).detach().numpy()
    np.testing.assert_allclose(ours, np.polyval(np.polyfit(theirs, ours, 1), theirs), atol=5e-3)
    assert sorted(saved["probs"].argmax(1)) == sorted(saved["plain_probs"].argmax(1))  # the views only reorder


CODE = """
from dataclasses import dataclass
from styledg import adapt, hooks

def scaled(x):
    return x * 2

@dataclass(eq=False)
class Scaled(hooks.FeatureMethod):
    sites: hooks.Stages = (1,)

    def transform(self, x):
        return scaled(x)

class Flat(adapt.Method):
    def frozen(self, views):
        return (views.probs() / 3).softmax(1)

hooks.METHODS["scaled"], adapt.MODES["flat"] = Scaled, Flat
"""


def test_an_edit_of_the_code_is_noticed_and_overwrite_starts_afresh(project, tmp_path, registries, monkeypatch):
    def edit(old, new):
        (path := tmp_path / f"{files.digest([old, new])}.py").write_text(CODE.replace(old, new))
        runpy.run_path(str(path))

    def interrupt(*arguments, save=learning.Learner.save):
        save(*arguments)
        raise KeyboardInterrupt

    flags, again = ("--test-domain", "snow", *QUICK, "--method", "scaled"), Project(project.data, tmp_path / "again")
    edit("", "")
    project.run("train", *flags)
    project.run("tta", "--method", "scaled", "--mode", "flat")
    edit("    return x * 2", '    """Twice."""\n    return (x  *  2)  # a comment')
    assert "0 to run" in project.run("train", *flags).out
    edit("/ 3", "/ 4")
    assert "0 to run" in project.run("train", *flags).out
    assert "an edit of yours.script.Flat.frozen" in project.attempt("tta", "--method", "scaled", "--mode", "flat").error
    with monkeypatch.context() as patch:
        patch.setattr(learning.Learner, "save", interrupt)
        assert again.attempt("train", *flags).code == 130
    edit("x * 2", "x * 5")
    for one in (project, again):
        assert "an edit of yours.script." in one.attempt("train", *flags).error
        assert "going on" not in one.run("train", *flags, "--overwrite").out
    assert same_weights(*(one.weights("scaled/snow/seed42") for one in (project, again)))
