"""Instance retrieval. The person layouts are mock folders."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DOMAINS, Project, attempt, draw, make_dataset, run, same_weights

from styledg import models
from styledg.data.batches import by_class
from styledg.tasks.retrieval import ranking
from styledg.tasks.retrieval.ranking import Side
from styledg.training import triplets

QUICK = ("--epochs", "1", "--batch-size", "8", "--image-size", "32")


def naive(query, gallery):
    precisions, firsts = [], []
    for feature, identity, camera in zip(query.features, query.ids, query.cameras):
        listed = zip(gallery.features, gallery.ids, gallery.cameras)
        ranked = sorted(
            (-float(feature @ f), i == identity) for f, i, c in listed if i != -1 and (i, c) != (identity, camera)
        )
        if places := [place for place, (_, right) in enumerate(ranked, 1) if right]:
            precisions.append(np.mean([found / place for found, place in enumerate(places, 1)]))
            firsts.append(places[0])
    ranks = {f"rank{k}": np.mean([first <= k for first in firsts]) for k in (1, 5, 10)}
    return {"mAP": np.mean(precisions), **ranks, "n": len(firsts), "unmatched": len(query.ids) - len(firsts)}


@given(st.integers(0, 1000))
def test_scores_equal_a_full_sort_with_junk_distractors_ties_and_unmatched_queries(seed):
    rng = np.random.default_rng(seed)

    def side(ids):  # whole numbers, so that ties are exact
        return Side(
            rng.integers(-2, 3, (len(ids), 3)).astype(np.float32), np.array(ids), rng.integers(2, size=len(ids))
        )

    query, gallery = side([1, 2, 2, 3, 9]), side([*rng.integers(-1, 4, 40), *[1] * 8])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "GALLERY_CHUNK", 7)
        patch.setattr(ranking, "SIMILARITIES", 100)
        assert ranking.score(query, gallery) == pytest.approx(naive(query, gallery))


def test_neither_gallery_nor_distances_are_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(ranking, "GALLERY_CHUNK", 500)
    monkeypatch.setattr(ranking, "SIMILARITIES", 200_000)
    rng, rows = np.random.default_rng(0), np.memmap(tmp_path / "rows", np.float32, "w+", shape=(20_000, 128))
    rows[:] = rng.normal(size=rows.shape)
    gallery = Side(rows, np.arange(20_000) % 200, np.zeros(20_000))
    tracemalloc.start()
    assert ranking.score(Side(rows[:200], np.arange(200), np.ones(200)), gallery)["rank1"] == 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 128


def test_batch_hard_triplets_equal_a_loop():
    z, labels = torch.randn(9, 4), torch.arange(9) % 3
    terms = []
    for anchor, label in zip(z, labels):
        distances = (z - anchor).norm(dim=1)
        terms.append(max(0, 0.3 + distances[labels == label].max() - distances[labels != label].min()))
    assert triplets.batch_hard(z, labels) == pytest.approx(float(sum(terms) / 9), abs=1e-5)
    assert (labels[by_class(labels)][:8].view(2, 4).diff() == 0).all()


def saved(folder):
    arrays = np.load(folder / "retrieval.npz")
    sides = [
        Side(*(arrays[f"{side}_{key}"] for key in ("features", "ids", "cameras"))) for side in ("query", "gallery")
    ]
    return json.loads((folder / "retrieval.json").read_text()), *sides


def test_class_folders_are_tested_on_classes_that_were_not_trained(tmp_path):
    project = Project(make_dataset(tmp_path / "data", DOMAINS[1:], "abcde", count=4), tmp_path / "runs")
    shutil.copy(project.data / "snow/e/4_0.png", project.data / "snow/e/copy.png")
    flags = ("--test-domain", "snow", *QUICK, "--method", "untrained", "enin", "--mode", "single_0")
    project.run("retrieve", *flags)
    folder = project.out / "retrieve/data/demo"
    assert torch.load(folder / "enin/snow/seed42/model.pth")["classes"] == ["a", "b", "c"]
    for name in ("untrained/snow/seed42", "enin/snow/seed42", "enin/snow/seed42/single_0"):
        result, query, gallery = saved(folder / name)
        assert set(query.ids) == {3, 4} and len(set(query.cameras)) == 8  # a copy is no match
        np.testing.assert_allclose(np.linalg.norm(gallery.features, axis=1), 1, atol=1e-5)
        assert result["rank1"] == pytest.approx(naive(query, gallery)["rank1"])
        assert result["mAP"] == pytest.approx(naive(query, gallery)["mAP"], abs=0.02)  # near ties
    assert not np.allclose(query.features, saved(folder / "enin/snow/seed42")[1].features, atol=1e-4)
    assert "0 to run" in project.run("retrieve", *flags).out
    assert len((folder / "scores.csv").read_text().splitlines()) == 5

    search = ("--run", folder / "enin/snow/seed42", "--images", project.data, "--query", project.data / "fog/d/3_1.png")
    lines = run("retrieve", *search, "--top", "3").out.splitlines()
    assert len(lines) == 4 and lines[1] == "1.0000\tfog/d/3_1.png"


def test_a_few_classes_move_a_pretrained_network_only_part_of_the_way(tmp_path):
    project = Project(make_dataset(tmp_path / "data", DOMAINS[1:], "abcde", count=4), tmp_path / "runs")
    torch.save(start := models.Classifier("tiny", 3).state_dict(), tmp_path / "start.pth")
    flags, kept = ("--test-domain", "snow", *QUICK, "--weights", tmp_path / "start.pth", "--overwrite"), []
    for more in ((), ("--set", "learnt_share=1")):
        project.run("retrieve", *flags, *more)
        kept.append(torch.load(project.out / "retrieve/data/demo/baseline/snow/seed42/model.pth")["model"])
    for key, share in {"layer4.0.conv1.weight": 0.2, "layer4.0.bn1.running_mean": 0}.items():
        assert not torch.allclose(kept[1][key], start[key])
        torch.testing.assert_close(kept[0][key], (1 - share) * start[key] + share * kept[1][key])


@pytest.fixture
def people(tmp_path):
    rng = np.random.default_rng(0)

    def put(path, domain, identity):
        path.parent.mkdir(parents=True, exist_ok=True)
        draw(rng, domain, identity).resize((12, 24)).save(path)

    parts = {"bounding_box_train": (1, 2, 3), "query": (4, 5), "bounding_box_test": (-1, 0, 4, 5)}
    for part, people in parts.items():
        for identity in people:
            for camera in (1, 2, 3):
                put(
                    tmp_path / "people/Market" / part / f"{identity:04d}_c{camera}s1_01_01.jpg".replace("-001", "-1"),
                    0,
                    identity,
                )
    for part in ("train", "query", "gallery"):
        names = [
            (f"{k:04d}/{k:04d}_{len(part):03d}_{camera:02d}_{part}_0_0.jpg", k) for k in (0, 1) for camera in (1, 2, 3)
        ]
        for name, identity in names:
            put(tmp_path / "people/MSMT17" / ("train" if part == "train" else "test") / name, 1, identity)
        (tmp_path / f"people/MSMT17/list_{part}.txt").write_text("".join(f"{name} {k}\r\n" for name, k in names))
    return Project(tmp_path / "people", tmp_path / "runs")


def test_person_layouts_with_upright_images_and_triplets(people):
    upright = (*QUICK, "--set", "width=16", "crop=0.5", "batches=classes")
    people.run("retrieve", *upright)
    folder = people.out / "retrieve/people/demo/baseline"
    result, query, gallery = saved(folder / "Market/seed42")
    assert result["sources"] == ["MSMT17"] and list(query.cameras) == [1, 2, 3] * 2 and {-1, 0} < set(gallery.ids)
    assert result["mAP"] == pytest.approx(naive(query, gallery)["mAP"], abs=0.02)
    assert saved(folder / "MSMT17/seed42")[0]["n"] == 6  # its identity 0 is somebody
    before = torch.load(folder / "MSMT17/seed42/model.pth")["model"]
    people.run("retrieve", *upright, "triplet=1", "--test-domain", "MSMT17", "--overwrite")
    assert not same_weights(before, torch.load(folder / "MSMT17/seed42/model.pth")["model"])
    vit = ("--backbone", "test_vit", "--weights", "none", "--method", "enin", "--mode", "single_1")
    Project(people.data / "Market", people.out).run("retrieve", *upright, "triplet=1", *vit)


def test_bad_person_folders_are_named(people):
    def error():
        return attempt("retrieve", *people.flags, *QUICK).error

    market = people.data / "Market"
    shutil.copy(market / "query/0004_c1s1_01_01.jpg", stray := market / "query/anna.jpg")
    assert "anna.jpg" in error()
    stray = stray.rename(market / "bounding_box_train/0004_c9s1_01_01.jpg")
    assert "identities 4 in training and in test" in error()
    stray.rename(people.data / "MSMT17/train/0000/0000_005_01_train_0_0.jpg")
    assert "also training images" in error()
    for path in list(market.glob("query/*")):
        path.unlink()
    assert "query part" in error()


def test_another_exclude_leaves_the_pixels_of_a_running_job_in_place(people):
    people.run("retrieve", *QUICK, "--method", "untrained")
    in_use = {path: path.read_bytes() for path in people.out.rglob("*.uint8")}
    people.run("retrieve", *QUICK, "--exclude", "0001_c1*")
    assert in_use and {path: path.exists() and path.read_bytes() for path in in_use} == in_use
