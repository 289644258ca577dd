"""What each release wrote. tests/released/record.py made the recordings."""

import csv
import json
import re
import shutil
import tarfile
from itertools import product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from support import QUICK, REPO, Project, listing, run

from styledg import Predictor
from styledg.runtime import migrate

RUN = "mixstyle/snow/seed42"
FOLD = ("--test-domain", "snow", "--method", "mixstyle")


def unpacked(revision, folder):
    with tarfile.open(REPO / f"tests/released/{revision}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return Project(folder / "shapes", folder / "runs")


@pytest.fixture(params=["392bacb", "ce92033", "a6e2373", "bfd4fb6"])
def released(request, tmp_path):
    return unpacked(request.param, tmp_path)


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_every_stage_skips_it_as_finished(released):
    before = listing(released.folder / RUN)
    assert released.run("tune", *FOLD, *QUICK, "--trial-epochs", "1").out.count("Jobs: 0 to run") == 2
    assert "0 to run" in released.run("train", *FOLD, *QUICK, "--config", "tuned").out
    assert "0 to run" in released.run("extract_stats", *FOLD).out
    assert "0 to run" in released.run("tta", *FOLD, "--mode", "plain", "single_1", "hoper").out
    assert listing(released.folder / RUN) == before
    assert (
        "triplet: 0.0 -> 1" in released.attempt("train", *FOLD, *QUICK, "--config", "tuned", "--set", "triplet=1").error
    )


@pytest.mark.parametrize("revision", ["ce92033", "a6e2373", "bfd4fb6"])
def test_its_probe_retrieval_and_segmentation_are_finished_too(revision, tmp_path):
    shapes = unpacked(revision, tmp_path)
    loose, weights = Project(tmp_path / "loose", shapes.out, "probe"), shapes.folder / RUN / "model.pth"
    model = ("--backbone", "tiny", "--weights", weights)
    fold = ("--test-domain", "snow", *model, "--image-size", "32")
    assert "0 to run" in loose.run("train", *fold, "--set", "split=stratified").out
    assert "0 to run" in loose.run("extract_stats").out and "0 to run" in loose.run("tta", "--mode", "plain").out
    loose.run("tta", "--mode", "single_0")
    assert_allclose(loose.npz("single_0")["plain_probs"], loose.npz("plain")["probs"], atol=1e-4)
    assert "0 to run" in loose.run("retrieve", *fold, "--preset", "demo", "--method", "untrained").out
    street = ("--source", tmp_path / "day", "--target", tmp_path / "dusk", "--classes", "camvid", "--out", shapes.out)
    recipe = "--preset cpu --device cpu --iterations 2 --set train_size=48,32 test_size=48,32 precision=fp32"
    printed = run("segment", *street, *model, *recipe.split()).out
    assert "0 to run" in printed and "Left out" not in printed


def test_a_new_mode_is_evaluated_and_analysed_beside_its_own(released):
    accuracies = released.folder / "analysis/accuracies.csv"
    before = {row["mode"]: row["accuracy"] for row in rows(accuracies)}
    rule = migrate.mode_name("auto", migrate.settings(released.json("tta/auto", RUN)["settings"]))
    before = {re.sub(r"^auto\b", rule, mode): accuracy for mode, accuracy in before.items()}
    shutil.rmtree(accuracies.parent)
    released.run("tta", *FOLD, "--mode", "single_0")
    assert_allclose(released.npz("single_0", RUN)["plain_probs"], released.npz("plain", RUN)["probs"], atol=1e-5)
    assert "not comparable" not in released.run("analyze", "--no-figures").out
    added = str(released.json("tta/single_0", RUN)["accuracy"])
    assert {row["mode"]: row["accuracy"] for row in rows(accuracies)} == before | {"single_0": added}


@pytest.mark.parametrize("mode", ["plain", "single_1"])
def test_it_predicts_the_same(released, tmp_path, mode):
    flags = ("--run", released.folder / RUN, "--images", released.data / "snow", "--csv", tmp_path / "now.csv")
    run("predict", *flags, "--mode", mode)
    for then, now in zip(rows(tmp_path / f"{mode}.csv"), rows(tmp_path / "now.csv"), strict=True):
        assert now["prediction"] == then["prediction"]
        numbers = [name for name in then if name.startswith(("p_", "confidence", "uncertainty"))]
        assert_allclose([float(now[name]) for name in numbers], [float(then[name]) for name in numbers], atol=1e-4)


def test_todays_auto_runs_on_it(released, tmp_path):
    flags = ("--run", released.folder / RUN, "--images", released.data / "snow", "--csv", tmp_path / "now.csv")
    run("predict", *flags)
    assert len(rows(tmp_path / "now.csv")) == 24
    again = released.run("tta", *FOLD, "--mode", "auto")
    assert "0 to run" in again.out
    assert "results of the release 0.1.0 (" in again.err
    is_todays_rule = released.json("tta/auto", RUN)["settings"].get("code") == "revision 2"
    assert ("earlier rule" in again.err) != is_todays_rule


def test_an_unfinished_moving_average_goes_on():
    model = torch.nn.BatchNorm1d(2)
    averaged = torch.optim.swa_utils.AveragedModel(model)
    then = {"model": model.state_dict(), "average": {"weight": torch.tensor([3.0, 4])}}
    averaged.load_state_dict(migrate.saved_states(then)["averaged"])
    assert averaged.module.weight.tolist() == [3, 4] and averaged.n_averaged == 1


@pytest.mark.parametrize("revision", ["392bacb", "ce92033"])
def test_it_still_reads_deep_pixels_from_0_to_65535(revision, tmp_path):
    released = unpacked(revision, tmp_path)
    grey = np.asarray(Image.open(next(released.data.glob("snow/*/*"))).convert("L")) // 8
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    predictor = Predictor(released.folder / RUN)
    assert 4095 < 257 * int(grey.max()) < 8192
    assert_allclose(predictor(tmp_path / "deep.png"), predictor(grey), atol=1e-5)


SITES = {
    "reject": RUN,
    "sensitivity": RUN,
    "bounded": RUN,
    "shares": RUN,
    "views": "../../loose/probe/baseline/snow/seed42",
}


@pytest.mark.parametrize(("revision", "name"), [*product(["a6e2373", "bfd4fb6"], SITES), ("bfd4fb6", "rounds")])
def test_its_site_files_answer_as_before(revision, name, tmp_path):
    run_folder = unpacked(revision, tmp_path).folder / SITES.get(name, SITES["views"])
    images = tmp_path / ("new_letters" if name == "rounds" else "new_site")
    printed = run(
        "predict",
        "--run",
        run_folder,
        "--images",
        images,
        "--site",
        tmp_path / f"{name}.pth",
        "--csv",
        tmp_path / "now.csv",
    ).out
    assert ("must be fitted again to check for drift" in printed) == (revision == "a6e2373")
    for then, now in zip(rows(tmp_path / f"{name}_served.csv"), rows(tmp_path / "now.csv"), strict=True):
        for column, value in then.items():
            is_number = column.startswith(("p_", "confidence", "uncertainty"))
            assert float(now[column]) == pytest.approx(float(value), abs=1e-4) if is_number else now[column] == value


def test_its_label_file_in_rounds_opens_whole(tmp_path):
    flags = ("--run", unpacked("bfd4fb6", tmp_path).folder / SITES["views"], "--images", tmp_path / "new_letters")
    run("predict", *flags, "--csv", tmp_path / "now.csv", "--labels", tmp_path / "round2.csv")
    then, now = (json.loads((tmp_path / f"{name}.csv.json").read_text()) for name in ("rounds", "now"))
    assert (now["labels"], now["measured"]["labels"]) == (then["labels"], then["measured"]["labels"]) == (50, 40)


def test_its_sample_still_measures_and_is_drawn_again(tmp_path):
    flags = ("--run", unpacked("a6e2373", tmp_path).folder / RUN, "--images", tmp_path / "new_site")
    run("predict", *flags, "--csv", tmp_path / "now.csv", "--labels", tmp_path / "to_label.csv")
    assert json.loads((tmp_path / "now.csv.json").read_text())["measured"]["labels"] == 40
    run("predict", *flags, "--csv", tmp_path / "now.csv", "--sample", tmp_path / "again.csv")
    assert [row["path"] for row in rows(tmp_path / "again.csv")] == [
        row["path"] for row in rows(tmp_path / "to_label.csv")
    ]


def test_training_again_does_not_end_its_site_files(tmp_path):
    shapes = unpacked("a6e2373", tmp_path)
    images = sorted(tmp_path.glob("new_site/*/*"))[::9]
    before = Predictor(shapes.folder / RUN, site=tmp_path / "reject.pth")(images)
    shapes.run("train", *FOLD, "--epochs", "1", "--overwrite")
    shapes.run("extract_stats", *FOLD, "--overwrite")
    assert np.array_equal(Predictor(shapes.folder / RUN, site=tmp_path / "reject.pth")(images), before)
