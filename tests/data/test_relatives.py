"""Related images stay on one side of a split, without the user naming their groups."""

import json
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import Project

from styledg import datasets, train
from styledg.data.audit import neighbours, overlaps
from styledg.data.audit.grouping import Grouping, Link, Reason, Signs, find_links
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.data.folds import ImageCache

PROBE = "--backbone", "test_vit", "--weights", "none", "--image-size", "32"
RUN = "baseline/none/seed42"


def picture(seed, side=160):
    """Blotches of several sizes, as a photograph has."""
    rng = np.random.default_rng(seed)
    layers = [Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)) for n in (5, 14, 40)]
    mean = np.mean([np.asarray(layer.resize((side, side), Image.BICUBIC)) for layer in layers], 0)
    return Image.fromarray((2 * mean - 128).clip(0, 255).astype(np.uint8))


def recoloured(image):
    return Image.fromarray((np.asarray(image) * (0.5, 0.7, 0.8) + (90, 20, 0)).astype(np.uint8))


RELATIVES = {
    "flips and turns": lambda image: [image, *map(image.transpose, Image.Transpose)],
    "any angle": lambda image: [image.rotate(angle, Image.BILINEAR) for angle in (0, 17, -33)],
    "crops": lambda image: [image, image.crop((0, 10, 125, 140)), image.crop((30, 25, 160, 150))],
    "recoloured": lambda image: [image, recoloured(image), ImageOps.mirror(recoloured(image))],
    "tiles": lambda image: [image.crop((x, y, x + 110, y + 110)) for x in (0, 50) for y in (0, 50)],
}


def write(folder, relatives_of, name=None, count=20):
    """Gives each path's picture. By default the names say nothing."""
    coin = random.Random(0)
    origin = {}
    for number in range(count):
        for index, image in enumerate(relatives_of(picture(number))):
            stem = name(number, index) if name else f"{coin.getrandbits(64):x}"
            path = f"{('heads', 'tails')[number % 2]}/{stem}.png"
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            image.save(folder / path)
            origin[path] = number
    return origin


def split(folder):
    return ImageCache(datasets.scan(folder), folder.with_name("cache")).sources("none", 16, "grouped", Preprocessing())


def origins(images, origin):
    return {origin[image.path] for image in images}


@pytest.mark.parametrize("kind", RELATIVES)
def test_what_shares_pixels_stays_on_one_side(tmp_path, kind):
    origin = write(tmp_path / "data", RELATIVES[kind])
    data = split(tmp_path / "data")
    assert len(origins(data.val, origin)) == 4 and not origins(data.val, origin) & origins(data.train, origin)
    assert len(set(data.grouping.group_of.values())) == 20


def tinted_strangers(image):
    """They share a patient's colour, and no pixels."""
    colour = image.getpixel((0, 0))
    return [Image.blend(picture([*colour, k]), Image.new("RGB", image.size, colour), 0.6) for k in (1, 2, 3)]


@pytest.mark.parametrize("name", ["{}_view{}", "IMG_{:04}-{}", "view{1}_Patient-{0}"])
def test_an_id_in_the_names_makes_a_group(tmp_path, name):
    origin = write(tmp_path / "data", tinted_strangers, name.format)
    data = split(tmp_path / "data")
    assert not origins(data.val, origin) & origins(data.train, origin)
    assert len(data.grouping.joined_by_reason()[Reason.NAME]) == 20


def test_a_counter_in_the_names_makes_no_group(tmp_path):
    write(tmp_path / "data", lambda image: [image], lambda number, _: f"batch{number // 6}_{number}", count=60)
    assert not split(tmp_path / "data").grouping.joined_by_reason()


@pytest.mark.parametrize("anonymised", [False, True])
def test_a_dicom_tag_makes_a_group_and_is_stored_nowhere(tmp_path, anonymised):
    pydicom = pytest.importorskip("pydicom")
    for number in range(60):
        file = pydicom.Dataset()
        file.set_pixel_data(np.asarray(picture(number, 48).convert("L")), "MONOCHROME2", 8)
        file.PatientID = "SECRET" if anonymised else f"SECRET{number % 20}"
        file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
        (folder := tmp_path / "data" / ("heads", "tails")[number % 2]).mkdir(parents=True, exist_ok=True)
        file.save_as(folder / f"{number}.dcm", enforce_file_format=True)
    project = Project(tmp_path / "data", tmp_path / "runs", "probe")
    printed = project.run("train", *PROBE).out
    record = project.json("train", RUN)
    trained, held = ({int(path[6:-4]) % 20 for path in record[part]} for part in ("train_files", "val_files"))
    assert held and (anonymised or not trained & held)
    assert ("because their DICOM tags" in printed) != anonymised
    assert not any(b"SECRET" in path.read_bytes() for path in project.out.rglob("*") if path.is_file())


def test_no_group_swallows_a_class_and_the_page_says_that_validation_leaks(tmp_path):
    for label in range(2):
        (folder := tmp_path / "data" / str(label)).mkdir(parents=True)
        slide = picture(label, 300)
        for number in range(25):
            x, y = 35 * (number % 5), 35 * (number // 5)
            slide.crop((x, y, x + 160, y + 160)).save(folder / f"{number}.png")
    project = Project(tmp_path / "data", tmp_path / "runs", "probe")
    assert "cannot be believed: validation images have relatives in training" in project.run("train", *PROBE).out
    record = project.json("train", RUN)
    assert all({path[0] for path in record[part]} == {"0", "1"} for part in ("train_files", "val_files"))


def test_a_tie_that_would_swallow_a_class_is_passed_over():
    labels = dict.fromkeys("abcdefgh", "one")
    ties = [Link(Reason.OVERLAP, pair) for pair in ("ab", "cd", "bc", "de", "ef")]
    group_of = Grouping(labels, ties).group_of
    assert len({group_of[path] for path in "abcd"}) == 1 and group_of["e"] == group_of["f"] != group_of["a"]


def test_a_target_that_mirrors_a_source_is_not_scored(tmp_path):
    write(tmp_path / "data/north", lambda image: [image], lambda number, _: number)
    write(tmp_path / "data/south", lambda image: [picture(image.getpixel((0, 0)))], lambda number, _: number)
    for number in range(0, 12, 2):
        ImageOps.mirror(recoloured(picture(number))).crop((5, 5, 150, 150)).save(
            tmp_path / f"data/south/heads/m{number}.jpg"
        )
    cache = ImageCache(datasets.scan(tmp_path / "data"), tmp_path / "cache")
    fold = cache.target("south", cache.sources("south", 16, "grouped", Preprocessing()), 16, Preprocessing(), "grouped")
    assert fold.left_out == sorted(f"south/heads/m{number}.jpg" for number in range(0, 12, 2))


def test_overlaps_are_sought_again_once_the_grey_copies_are_others(tmp_path):
    write(tmp_path / "data/north", RELATIVES["crops"], count=10)
    cache = ImageCache(datasets.scan(tmp_path / "data/north"), tmp_path / "cache")

    def reasons():
        return {link.reason for link in cache.sources("none", 16, "grouped", Preprocessing()).grouping.links}

    assert Reason.OVERLAP in reasons()
    (grey,) = tmp_path.glob("cache/*/*.grey")
    grey.write_bytes(np.random.default_rng(0).bytes(grey.stat().st_size))
    assert Reason.OVERLAP not in reasons()


def groups_by_look(embeddings):
    labels = {str(row): str(2 * row // len(embeddings)) for row in range(len(embeddings))}
    group_of = Grouping(labels, find_links(Signs(labels, embeddings=embeddings))).group_of
    return np.unique(list(group_of.values()), return_counts=True)[1].tolist()


@pytest.mark.parametrize("frames", [6, 40])
def test_frames_that_only_look_alike_are_linked_by_their_embeddings_also_in_long_clips(frames):
    clips = torch.randn(30, 256).repeat_interleave(frames, 0)
    assert groups_by_look(clips + 0.5 * torch.randn(len(clips), 256)) == [frames] * 30
    assert groups_by_look(torch.randn(180, 256)) == [1] * 180


def noisy_frames(image):
    rng = np.random.default_rng(image.getpixel((0, 0)))
    coarse = np.asarray(image.resize((4, 4)).resize((96, 96), Image.BILINEAR)) * 2.0 - 128
    return [Image.fromarray(rng.normal(coarse, 30).clip(0, 255).astype(np.uint8)) for _ in range(4)]


def test_tuning_a_probe_validates_on_no_image_that_looks_like_a_training_image(tmp_path, monkeypatch):
    origin = write(tmp_path / "data", noisy_frames, count=30)
    shared_origins = []
    fit = train.fit

    def watched_fit(recipe, settings, data, *others):
        in_training = {origin[image.path] for image in data.train}
        shared_origins.append(in_training & {origin[image.path] for image in data.val})
        return fit(recipe, settings, data, *others)

    monkeypatch.setattr(train, "fit", watched_fit)
    project = Project(tmp_path / "data", tmp_path / "runs", "probe")
    project.run("tune", *PROBE, "--epochs", "1", "--trials", "2")
    assert len(shared_origins) >= 2
    assert not any(shared_origins)


def test_a_probe_splits_by_look_and_its_run_then_counts_as_finished(tmp_path):
    origin = write(tmp_path / "data", noisy_frames, count=30)
    project = Project(tmp_path / "data", tmp_path / "runs", "probe")
    printed = project.run("train", *PROBE).out
    assert "look like frames of one clip" in printed
    assert "can be believed" not in printed
    record = project.json("train", RUN)
    assert not {origin[path] for path in record["train_files"]} & {origin[path] for path in record["val_files"]}
    assert "0 to run" in project.run("train", *PROBE).out
    project.run("extract_stats")


def test_a_class_of_three_images_is_neither_learnt_nor_measured(tmp_path):
    for seed in range(63):
        (folder := tmp_path / "data" / ("rare" if seed < 3 else "common")).mkdir(parents=True, exist_ok=True)
        picture(seed).save(folder / f"{seed}.png")
    printed = Project(tmp_path / "data", tmp_path / "runs", "probe").run("train", *PROBE)
    assert "too few images to be learnt or measured: rare (3)" in printed.err
    assert "can be believed" not in printed.out


def test_a_finished_run_keeps_its_split_and_a_leak_in_it_is_named(tmp_path, monkeypatch):
    write(tmp_path / "data", RELATIVES["any angle"])
    project = Project(tmp_path / "data", tmp_path / "runs")
    flags = "--epochs", "1", "--image-size", "32"
    with monkeypatch.context() as earlier:
        earlier.setattr("styledg.data.audit.link_search._overlaps", lambda images, between_domains: [])
        project.run("train", *flags)
    marker = project.folder / RUN / "train.json"
    record = json.loads(marker.read_text())
    del record["release"], record["data_checks"], record["settings"]["trim"]
    marker.write_text(json.dumps(record))
    again = project.run("train", *flags)
    assert "0 to run" in again.out and "have a relative in training" in again.err


def test_the_search_compares_a_bounded_number_of_pairs_for_each_image(monkeypatch):
    grey = np.stack([picture(seed, overlaps.SIDE).convert("L") for seed in range(200)])
    compared = []
    transforms = overlaps._transforms
    monkeypatch.setattr(overlaps, "_transforms", lambda a, b: compared.append(len(a.places)) or transforms(a, b))
    assert overlaps.links(lambda rows: grey[rows], range(200)) == []
    assert sum(compared) <= overlaps.CANDIDATES * 200


def test_the_trees_find_what_an_exact_search_finds_for_near_points():
    points = torch.nn.functional.normalize(torch.randn(500, 32).repeat(2, 1) + 0.1 * torch.randn(1000, 32), dim=1)
    _, found = neighbours.nearest(points, 1, leaf_size=64, trees=4)
    exact = (points @ points.T).fill_diagonal_(-1).argmax(1)
    assert (found[:, 0] == exact).float().mean() > 0.98


def test_one_large_group_does_not_make_up_the_validation():
    strata = {f"{number}.png": "one class" for number in range(100)}
    for start in range(0, 80, 10):
        large = {f"{number}.png": "large" for number in range(start, start + 18)}
        validation = datasets.grouped_validation(strata, large, small_first=True)
        assert len(validation) == 20 and validation.isdisjoint(large)
