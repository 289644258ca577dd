"""What revision 392bacb wrote and offered. tests/released/record.py made the recording."""

import csv
import shutil
import tarfile
from dataclasses import field, make_dataclass

import pytest
from numpy.testing import assert_allclose
from support import QUICK, REPO, Project, listing, run

import train
from recipes import Recipe

RECORDING = REPO / "tests/released/392bacb"
RUN = "mixstyle/snow/seed42"
FOLD = ("--test-domain", "snow", "--method", "mixstyle")


@pytest.fixture
def released(tmp_path):
    with tarfile.open(RECORDING.with_suffix(".tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return Project(tmp_path / "shapes", tmp_path / "runs")


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_every_stage_skips_it_as_finished(released):
    before = listing(released.folder / RUN)
    assert released.run("tune", *FOLD, *QUICK, "--trial-epochs", "1").out.count("Jobs: 0 to run") == 2
    assert "0 to run" in released.run("train", *FOLD, *QUICK, "--config", "tuned").out
    assert "0 to run" in released.run("extract_stats", *FOLD).out
    assert "0 to run" in released.run("tta", *FOLD, "--mode", "plain", "single_1", "hoper", "auto@probe=4000").out
    assert listing(released.folder / RUN) == before


def test_a_setting_that_it_lacks_counts_as_its_old_value(released, monkeypatch):
    newer = make_dataclass("Newer", [("novelty", int, field(default=0))], bases=(Recipe,), frozen=True)
    monkeypatch.setitem(train.PRESETS, "demo", newer(**vars(train.PRESETS["demo"])))
    flags = (*FOLD, *QUICK, "--config", "tuned")
    assert "0 to run" in released.run("train", *flags).out
    assert "novelty" in released.attempt("train", *flags, "--set", "novelty=1").error


def test_a_new_mode_is_evaluated_and_analysed_beside_its_own(released):
    accuracies = released.folder / "analysis/accuracies.csv"
    before = {row["mode"].replace("auto", "auto_v1"): row["accuracy"] for row in rows(accuracies)}
    shutil.rmtree(accuracies.parent)
    released.run("tta", *FOLD, "--mode", "single_0")
    assert_allclose(released.npz("single_0", RUN)["plain_probs"], released.npz("plain", RUN)["probs"], atol=1e-5)
    assert "not comparable" not in released.run("analyze", "--no-figures").out
    added = str(released.json("tta/single_0", RUN)["accuracy"])
    assert {row["mode"]: row["accuracy"] for row in rows(accuracies)} == before | {"single_0": added}


@pytest.mark.parametrize("mode", ["plain", "single_1", "hoper", "auto"])
def test_it_predicts_the_same(released, tmp_path, mode):
    flags = ("--run", released.folder / RUN, "--images", released.data / "snow", "--csv", tmp_path / "now.csv")
    run("predict", *flags, "--mode", mode.replace("auto", "auto_v1"))
    for then, now in zip(rows(tmp_path / f"{mode}.csv"), rows(tmp_path / "now.csv"), strict=True):
        assert list(now)[: len(then) - 1] == list(then)[:-1] and now["prediction"] == then["prediction"]
        numbers = [name for name in then if name.startswith(("p_", "confidence", "uncertainty"))]
        assert_allclose([float(now[name]) for name in numbers], [float(then[name]) for name in numbers], atol=1e-4)


def test_its_auto_is_kept_under_another_name_when_the_new_one_runs(released, tmp_path):
    then = released.npz("auto", RUN)["probs"]
    assert "not calibrated" in released.run("tta", *FOLD, "--mode", "auto").out
    assert "0 to run" in released.run("tta", *FOLD, "--mode", "auto", "auto_v1").out
    assert_allclose(released.npz("auto_v1", RUN)["probs"], then, atol=0)
    assert "not comparable" not in released.run("analyze", "--no-figures").out
    assert {"auto", "auto_v1"} < {row["mode"] for row in rows(released.folder / "analysis/accuracies.csv")}
    flags = ("--run", released.folder / RUN, "--images", released.data / "snow", "--csv", tmp_path / "now.csv")
    assert "extract_stats.py --overwrite" in run("predict", *flags).out
    assert {row["unfamiliar"] for row in rows(tmp_path / "now.csv")} == {""}
    released.run("extract_stats", *FOLD, "--overwrite")
    assert "Estimated accuracy" in run("predict", *flags).out
