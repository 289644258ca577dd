"""Embedding once: the cache, a predictor without state, and site files that reload any step."""

import ctypes
import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from site_support import Site, filled_sample
from support import Project, finish, make_dataset, start, wait_until
from torchvision.transforms.functional import to_tensor

from styledg import Predictor, adapt, models
from styledg.adapt import modes
from styledg.runtime import store


@pytest.fixture
def passes(monkeypatch):
    """How many images have entered the network since the last look."""
    entered = []
    normalise = models.Backbone.normalise
    monkeypatch.setattr(models.Backbone, "normalise", lambda net, x: entered.append(len(x)) or normalise(net, x))

    def since_last_look():
        count = sum(entered)
        entered.clear()
        return count

    return since_last_look


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STYLEDG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/embeddings"


@pytest.fixture
def vit_site(project, tmp_path):
    probe = Project(project.data, project.out, "probe")
    probe.run("train", "--test-domain", "snow", "--backbone", "test_vit", "--weights", "none", "--image-size", "32")
    probe.run("extract_stats")
    return Site(probe, tmp_path / "site")


def probs(rows):
    return [[float(row[f"p_{name}"]) for name in ("bar", "dot", "pole")] for row in rows]


@pytest.mark.parametrize("mode", ["auto", "single_1", "t3a"])
def test_a_second_call_runs_the_network_only_for_new_pixels(site, passes, cache_folder, tmp_path, monkeypatch, mode):
    passes()
    first = site.predict("--mode", mode)
    assert passes() == 120
    assert site.predict("--mode", mode) == first and passes() == 0
    (site.images / "bar").rename(site.images / "renamed")
    make_dataset(site.images, ["more"], count=2, seed=7)
    grown = site.predict("--mode", mode)
    assert passes() == 6
    monkeypatch.setenv("STYLEDG_EMBEDDING_CACHE_GB", "0")
    assert_allclose(probs(site.predict("--mode", mode)), probs(grown), atol=1e-3)
    assert passes() == 126


def test_the_views_are_cached_too(vit_site, passes):
    first = vit_site.predict()
    assert passes() >= 24 and vit_site.predict() == first and passes() == 0


def test_whatever_defines_the_network_or_the_bank_has_rows_of_its_own(site, trained, passes, cache_folder):
    site.predict("--mode", "single_1")
    site.run = trained.folder / "baseline/snow/seed42"
    trained.run("extract_stats", "--estimator", "ema", "--batch-size", "4", "--overwrite")
    passes()
    site.predict("--mode", "single_1")
    assert passes() == 120
    site.predict("--mode", "plain", "--precision", "bf16")
    assert passes() == 120
    checkpoint = trained.pth()
    checkpoint["network"]["mean"] = (0.5, 0.5, 0.5)
    torch.save(checkpoint, site.run / "model.pth")
    site.predict("--mode", "plain")
    assert passes() == 120


def test_the_cache_is_bounded(site, cache_folder, monkeypatch):
    monkeypatch.setenv("STYLEDG_EMBEDDING_CACHE_GB", "0.0001")
    monkeypatch.setattr(store, "SHARD", 16)
    site.predict("--batch-size", "8")
    assert 50_000 < sum(path.stat().st_size for path in cache_folder.glob("*/*.rows")) <= 100_000


def test_a_kill_damage_or_a_folder_that_cannot_be_written_changes_no_answer(site, cache_folder, monkeypatch):
    flags = ("--run", site.run, "--images", site.images, "--csv", site.csv, "--batch-size", "1")
    process = start("predict", *flags)
    wait_until(lambda: any(cache_folder.glob("*/*.rows")), process)
    process.kill()
    finish(process)
    assert "not cached" not in site.attempt().err
    after_kill = probs(site.predict())
    for path in [*cache_folder.glob("*/*.rows"), *cache_folder.glob("*/*.json")][::2]:
        path.write_bytes(b"damaged" * 999)
    assert_allclose(probs(site.predict()), after_kill, atol=1e-3)
    monkeypatch.setenv("STYLEDG_CACHE", str(site.csv / "below_a_file"))
    assert site.attempt().err.count("not cached") == 1


def test_serving_fills_no_cache_and_leaves_the_hosts_allocator_alone(site, cache_folder, monkeypatch):
    site.predict("--save-site", site.file("site.pth"))
    shutil.rmtree(cache_folder)
    site.predict("--site", site.file("site.pth"))
    monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: pytest.fail("a library call reached for the C library"))
    Predictor(site.run, site=site.file("site.pth")).classify(site.images / "bar")
    Predictor(site.run, "auto")(site.images / "bar")
    assert not cache_folder.exists()


@pytest.mark.parametrize("mode", ["auto", "t3a"])
def test_one_predictor_serves_several_threads(site, mode):
    paths = sorted(site.images.glob("*/*"))
    windows = [paths[first::6] for first in range(6)] * 3
    predictor = Predictor(site.run, mode)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(predictor, windows))
    for window, answer in zip(windows, together):
        assert_allclose(answer, Predictor(site.run, mode)(window), atol=1e-5)


def round_trip(site, name):
    name = name.replace("style", "single_1")
    mode = modes.parse(name)
    outcome = site.attempt("--mode", name, "--reject", "0.3", "--save-site", kept := site.file(f"{name}.pth"))
    if mode.kind.adapts is True and not mode.kind.needs_profile:
        assert "cannot keep" in outcome.error or "has no batch-norm" in outcome.error
        return
    fitted = site.predict("--mode", name, "--reject", "0.3")
    assert outcome.code == 0 and site.predict("--site", kept) == fitted


def test_every_mode_that_can_be_kept_comes_back_from_its_site_file_on_a_resnet(site):
    for name in adapt.MODES:
        round_trip(site, name)


def test_every_mode_that_can_be_kept_comes_back_from_its_site_file_on_a_vit(vit_site):
    for name in adapt.MODES:
        round_trip(vit_site, name)


def test_saving_a_site_changes_no_column(site):
    flags = ("--mode", "single_1", "--reject", "0.3")
    assert site.predict(*flags) == site.predict(*flags, "--save-site", site.file("site.pth"))


def test_a_site_file_outlives_training_its_run_again(site, trained):
    site.run = trained.folder / "baseline/snow/seed42"
    trained.train("--overwrite")
    trained.run("extract_stats", "--overwrite")
    assert not list(site.run.glob("kept*"))  # no site file needed the earlier model
    site.predict("--labels", filled_sample(site), "--save-site", kept := site.file("site.pth"))
    before = site.predict("--site", kept)
    trained.train("--epochs", "1", "--overwrite")
    trained.run("extract_stats", "--overwrite")
    assert site.predict("--site", kept) == before


def test_a_dark_array_keeps_its_scale_whatever_stands_beside_it(site):
    dark = np.asarray(Image.open(site.images / "bar/0_0.png")) // 6
    predictor = Predictor(site.run)
    expected = predictor(dark)[0]
    bright = torch.rand(3, 24, 24)
    for same in (to_tensor(dark), dark.astype(np.float32), dark.astype(np.int64), dark / 255):
        assert_allclose(predictor(same)[0], expected, atol=1e-5)
        assert_allclose(predictor([same, bright])[0], expected, atol=1e-5)
    assert_allclose(predictor(to_tensor(dark).bfloat16())[0], expected, atol=1e-2)


def test_the_predictor_takes_bytes_open_files_and_a_series(site):
    paths = sorted(site.images.glob("bar/*"))[:3]
    predictor = Predictor(site.run)
    expected = predictor(paths)
    with paths[1].open("rb") as file:
        assert_allclose(
            predictor([paths[0].read_bytes(), file, io.BytesIO(paths[2].read_bytes())]), expected, atol=1e-5
        )
    assert_allclose(predictor(paths[0].read_bytes()), expected[:1], atol=1e-5)
    assert_allclose(predictor(pd.Series(map(str, paths), index=[7, 3, 5])), expected, atol=1e-5)
