"""Folders as people really have them."""

import os
import shutil
import tracemalloc
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import CLASSES, QUICK, Project, listing, make_dataset

from styledg import datasets
from styledg.data.decoding import preprocessing
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.data.folds import ImageCache, cache_folder
from styledg.data.listing import catalog
from styledg.data.listing.layouts import Sample
from styledg.data.pixel_cache import PixelReader
from styledg.runtime import files
from styledg.runtime.errors import UserError


def touch(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


def found(name, root):
    known = catalog.lookup(name)
    dataset = datasets.scan(datasets.find(known, root), known)
    return {d: [(s.label, s.path.split("/")[-1]) for s in samples] for d, samples in dataset.domains.items()}


@pytest.mark.parametrize("top", ["PACS", "kfold", "pacs/images", "PACS/kfold"])
def test_pacs_layouts(tmp_path, top):
    domains = ["art_painting", "cartoon", "photo", "sketch"]
    touch(tmp_path, *(f"{top}/{d}/{c}/1.jpg" for d in domains for c in ("dog", "house")), "pacs/splits/list.txt")
    assert found("pacs", tmp_path) == dict.fromkeys(domains, [("dog", "1.jpg"), ("house", "1.jpg")])


def test_dassls_vlcs_equals_domainbeds_and_is_not_counted_twice(tmp_path):
    names = {"CALTECH": "Caltech101", "LABELME": "LabelMe", "SUN": "SUN09", "PASCAL": "VOC2007"}
    for dassl, domainbed in names.items():
        for number, label in enumerate(["bird", "car", "chair", "dog", "person"]):
            touch(tmp_path / "a/VLCS" / domainbed / label, "1.jpg", "2.jpg", "3.jpg")
            parts = [("train", 1), ("crossval", 2), ("full", 1), ("full", 2), ("test", 3)]
            touch(tmp_path / "b/VLCS" / dassl, *(f"{part}/{number}/{k}.jpg" for part, k in parts))
    assert found("VLCS", tmp_path / "a") == found("vlcs", tmp_path / "b")
    assert len(found("vlcs", tmp_path / "b")["SUN09"]) == 15


def test_office_home_layouts_and_the_place_of_tv(tmp_path):
    classes = ["Table", "Toys", "TV", "Webcam"]
    for domain in ("Art", "Clipart", "Product", "Real World"):
        touch(tmp_path / "a/OfficeHomeDataset_10072016" / domain, *(f"{c}/{k}.jpg" for c in classes for k in (1, 2)))
        dassl = tmp_path / "b/office_home_dg" / domain.lower().replace(" ", "_")
        touch(dassl, *(f"{part}/{c}/{k}.jpg" for c in classes for part, k in (("train", 2), ("val", 1))))
    assert found("OfficeHome", tmp_path / "a") == found("office-home", tmp_path / "b")
    assert datasets.class_list(sorted(classes)) == classes


@pytest.mark.parametrize("spelling", ["Real World", "Real_World", "real_world", "RealWorld", "Real-World"])
def test_domain_spellings(spelling):
    assert datasets.match_domain(spelling, ["Art", "Real World"]) == "Real World"


def test_counts_are_printed_and_unpublished_ones_get_a_warning(tmp_path):
    data = make_dataset(tmp_path / "PACS", ["art_painting", "cartoon", "photo", "sketch"], count=2)
    outcome = Project(data, tmp_path / "runs").run("train", "--test-domain", "Art Painting", *QUICK)
    assert "art_painting 6, cartoon 6, photo 6, sketch 6" in outcome.out
    assert "sketch has 6 (published: 3929)" in outcome.err


def test_real_pacs_and_its_official_lists(real_data):
    dataset, lists = datasets.scan(real_data("PACS")), real_data("PACS_splits")
    assert dataset.counts() == {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929}
    classes = datasets.class_list(sample.label for sample in dataset.domains["photo"])
    for domain, samples in dataset.domains.items():
        listed = dict(line.split() for line in (lists / f"{domain}_test_kfold.txt").read_text().splitlines())
        assert {sample.path: classes.index(sample.label) + 1 for sample in samples} == {
            path: int(label) for path, label in listed.items()
        }
        crossval = (lists / f"{domain}_crossval_kfold.txt").read_text().split()[::2]
        assert datasets.official_validation(dataset, domain) == set(crossval)


def test_official_lists_split_but_do_not_label(project, tmp_path):
    (tmp_path / "splits").mkdir()
    for domain in ("dusk", "fog", "noon"):
        (tmp_path / "splits" / f"{domain}_crossval_kfold.txt").write_bytes(f"{domain}/bar/0_3.png 3\r\n".encode())
    data = ImageCache(datasets.scan(project.data), tmp_path / "cache").sources("snow", 8, "official", Preprocessing())
    assert [(image.path, image.label) for image in data.val] == [(f"{d}/bar/0_3.png", "bar") for d in data.domains]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.randoms(use_true_random=False))
def test_the_split_is_stratified_and_keeps_every_class_in_training(sizes, random):
    samples = [Sample(f"d/{k}/{index}.png", str(k)) for k, size in enumerate(sizes) for index in range(size)]
    chosen = datasets.grouped_validation(dict(samples), {})
    for k, size in enumerate(sizes):
        count = sum(path.startswith(f"d/{k}/") for path in chosen)
        assert count < size and abs(count - size / 5) < 1
    random.shuffle(samples)
    assert datasets.grouped_validation(dict(samples), {}) == chosen


def test_a_domains_split_is_the_same_in_every_fold(project, tmp_path):
    cache = ImageCache(datasets.scan(project.data), tmp_path / "cache")
    folds = [cache.sources(held_out, 8, "stratified", Preprocessing()).val for held_out in ("dusk", "snow", "none")]
    assert len({tuple(image.path for image in val if image.domain == "fog") for val in folds}) == 1


def test_a_missing_class_and_a_class_of_one_image_keep_the_labels_right(project):
    shutil.rmtree(project.data / "snow/bar")
    shutil.rmtree(project.data / "fog/dot")
    make_dataset(project.data, ["noon"], ["arc"], count=1)
    project.train()
    project.run("tta", "--mode", "plain")
    assert project.pth()["classes"] == ["arc", *CLASSES]
    assert project.npz("plain")["labels"].tolist() == [2] * 8 + [3] * 8


@pytest.mark.parametrize("names", [("n01", "n02", "n03"), ("Bar", "dot", "pole")])
def test_class_names_that_differ_are_shown(project, names):
    make_dataset(project.data, ["rain"], names)
    error = project.attempt("train").error
    assert names[0] in error and "bar" in error


def test_both_unicode_spellings_are_one_class(tmp_path):
    touch(tmp_path, *(f"{form}/{unicodedata.normalize(form, 'café')}/é.png" for form in ("NFC", "NFD")))
    assert {samples[0].label for samples in datasets.scan(tmp_path).domains.values()} == {"café"}


def test_litter_is_passed_over(project):
    clean = datasets.scan(project.data).domains
    litter = [".DS_Store", "fog/bar/._0_0.png", "fog/bar/Thumbs.db", "fog/notes.txt", "fog/.ipynb_checkpoints/a.png"]
    touch(project.data, *litter, "__MACOSX/fog/bar/0_0.png", "fog/__MACOSX/a.png", "docs/README.md")
    assert datasets.scan(project.data).domains == clean


def test_unreadable_images_are_skipped_counted_and_listed(project):
    whole = (project.data / "fog/bar/0_0.png").read_bytes()
    (project.data / "fog/bar/cut.png").write_bytes(whole[: len(whole) // 2])
    (project.data / "snow/bar/text.jpg").write_text("no image")
    assert "skipped 1 of the images in fog: fog/bar/cut.png" in project.train().err
    assert "snow/bar/text.jpg" in project.run("tta", "--mode", "plain").err
    assert list(project.json("train")["skipped"]) == ["fog/bar/cut.png"]
    assert (project.json("tta/plain")["n"], list(project.json("tta/plain")["skipped"])) == (24, ["snow/bar/text.jpg"])


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ("empty", "holds no images"),
        ("shapes/fog", "too low"),
        ("", "too high"),
        ("shapes/fog/bar", "no domain folders"),
    ],
)
def test_a_wrong_folder_gets_the_fix(project, tmp_path, tmp_path_factory, where, words):
    (tmp_path / "empty").mkdir()
    assert words in Project(tmp_path / where, tmp_path_factory.mktemp("out")).attempt("train").error


def test_outputs_never_go_into_the_data_folder(project):
    before = listing(project.data)
    assert "inside the data folder" in Project(project.data, project.data / "runs").attempt("train").error
    project.train()
    assert listing(project.data) == before


def test_the_cache_decodes_once_and_follows_every_change(project, tmp_path, monkeypatch):
    decoded, decode = [], preprocessing.decode
    monkeypatch.setattr(preprocessing, "decode", lambda path, *how: decoded.append(path) or decode(path, *how))

    def check():
        images, _ = ImageCache(datasets.scan(project.data), tmp_path / "cache").domain("fog", 24, Preprocessing())
        expected = [np.asarray(Image.open(path)) for path in sorted(project.data.glob("fog/*/*"))]
        assert np.array_equal(PixelReader(images, 24)(range(len(images))), expected)

    check()
    check()
    assert len(decoded) == 24
    path = project.data / "fog/bar/0_9.bmp"
    Image.new("RGB", (24, 24), "red").save(path)
    check()
    status = path.stat()
    Image.new("RGB", (24, 24), "blue").save(path)  # the same size and date
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    check()
    path.unlink()
    check()
    assert len(list((tmp_path / "cache").rglob("*.uint8"))) == 1


def test_another_exclude_leaves_the_pixels_of_a_running_job_in_place(project):
    project.train()
    cache = cache_folder(project.out)
    in_use = {path: path.read_bytes() for path in cache.rglob("*.uint8")}
    project.train("--method", "dsu", "--exclude", min(project.data.glob("fog/*/*")).name)
    assert in_use and {path: path.exists() and path.read_bytes() for path in in_use} == in_use


def test_a_data_set_need_not_fit_in_memory(tmp_path):
    dataset = datasets.scan(make_dataset(tmp_path / "data", ["fog"], count=400))

    def peak(cache):
        tracemalloc.start()
        images, _ = ImageCache(dataset, tmp_path / cache).domain("fog", 128, Preprocessing())
        read = PixelReader(images, 128)
        assert sum(len(read(range(start, start + 20))) for start in range(0, 1200, 20)) == 1200
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    # An import, or one of Python's own tables that grows, can take more than that once.
    assert any(peak(cache) < 1200 * 128 * 128 * 3 / 4 for cache in ("first", "second"))


def test_the_demo_set_shares_no_digit_between_domains(tmp_path):
    from sklearn.datasets import load_digits

    catalog.build_demo(tmp_path / "demo")
    dataset, digits = datasets.scan(tmp_path / "demo"), load_digits()
    assert dataset.counts() == catalog.lookup("demo").counts
    used = [(int(sample.path[-8:-4]), int(sample.label)) for own in dataset.domains.values() for sample in own]
    assert sorted(used) == list(enumerate(digits.target))
    assert len({files.file_digest(path) for path in (tmp_path / "demo").rglob("*.png")}) == len(used)


def test_too_little_data_is_named(tmp_path):
    dataset = datasets.scan(make_dataset(tmp_path / "data", ["fog", "snow"], count=1))
    with pytest.raises(UserError, match="0 validation images"):
        ImageCache(dataset, tmp_path / "cache").sources("snow", 8, "stratified", Preprocessing())
