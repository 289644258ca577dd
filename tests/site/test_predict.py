import os
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from site_support import Site
from support import make_dataset, run

from styledg import models


@pytest.fixture
def site(trained, tmp_path):
    return Site(trained, tmp_path / "site")


@pytest.mark.parametrize("mode", ["auto", "single_1", "single_1+hoper", "tent"])
def test_a_run_folder_alone_predicts_what_tta_does(trained, site, mode):
    trained.run("tta", "--mode", mode)
    saved = trained.npz(mode)
    shutil.rmtree(trained.data)
    shutil.rmtree(trained.out)
    rows = site.predict("--seed", "42", *["--mode", mode] * (mode != "auto"))
    assert list(rows[0])[:7] == ["path", "prediction", "confidence", "uncertainty", "p_bar", "p_dot", "p_pole"]
    assert [f"snow/{row['path']}" for row in rows] == list(saved["paths"])
    assert [row["prediction"] for row in rows] == list(saved["classes"][saved["probs"].argmax(1)])
    probs = np.array([[float(row[f"p_{k}"]) for k in saved["classes"]] for row in rows])
    ours, theirs = (np.log(own[:, 0] / own[:, 1]) for own in (probs, saved["probs"]))
    assert_allclose(ours, theirs * (1 if mode == "auto" else np.median(ours / theirs)), atol=2e-3)  # calibration
    assert_allclose([float(row["confidence"]) for row in rows], probs.max(1))
    uncertainty = saved["uncertainty"] if mode == "single_1" else 1 - probs.max(1)
    assert_allclose([float(row["uncertainty"]) for row in rows], uncertainty, atol=1e-5)
    assert ("auto" in site.record()) == (mode == "auto")


def test_training_on_every_domain(project, tmp_path):
    project.train("--test-domain", "none")
    project.run("extract_stats")
    assert project.pth("bank", "baseline/none/seed42")["domains"] == ["dusk", "fog", "noon", "snow"]
    assert "predict.py" in project.attempt("tta").error
    images = make_dataset(tmp_path / "new", ["rain"], count=1)
    run("predict", "--run", project.folder / "baseline/none/seed42", "--images", images, "--csv", tmp_path / "p.csv")
    assert len((tmp_path / "p.csv").read_text().splitlines()) == 4


def test_reject_marks_the_least_certain(site):
    rows = site.predict("--reject", "0.25", "--mode", "plain")
    rows.sort(key=lambda row: -float(row["uncertainty"]) - (row["reason"].replace("uncertain", "") != ""))
    assert [row["review"] for row in rows] == ["1"] * 6 + ["0"] * 18
    for wrong in ("20", "1/0", "half", "1e-999999999"):
        assert "share from 0 to 1" in site.attempt("--reject", wrong).error


def test_bad_images_keep_a_row_and_names_stay_text(site, monkeypatch):
    (site.images / "empty.jpg").touch()
    Image.new("RGB", (40, 40)).save(site.images / "huge.png")
    shutil.copy(site.images / "bar/0_0.png", site.images / '=HYPERLINK("x"),ü.png')
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 24 * 24)
    rows = {row["path"]: row for row in site.predict("--mode", "plain")}
    assert len(rows) == 27 and rows['\'=HYPERLINK("x"),ü.png']["p_bar"] == rows["bar/0_0.png"]["p_bar"]
    assert "unreadable" in rows["empty.jpg"]["error"] and "limit" in rows["huge.png"]["error"]
    assert rows["huge.png"]["prediction"] == "" and list(site.record()["skipped"]) == ["empty.jpg", "huge.png"]


def test_a_csv_that_someone_edited_is_not_lost(site):
    site.predict()
    site.predict("--mode", "plain")
    site.csv.write_text(edited := site.csv.read_text() + "my notes")
    assert "--overwrite" in site.attempt().error and site.csv.read_text() == edited
    assert len(site.predict("--overwrite")) == 24 and site.csv.with_name("out.kept1.csv").read_text() == edited


@pytest.mark.parametrize("suffix", [".json", ".html"])
def test_a_users_file_beside_the_csv_is_not_lost(site, suffix):
    mine = site.csv.with_name("mine" + suffix)
    mine.write_text('{"my": "notes"}')
    assert str(mine) in site.attempt("--csv", mine.with_suffix("")).error
    assert site.attempt("--csv", mine.with_suffix(""), "--overwrite").code == 0
    assert mine.with_name("mine.kept1" + suffix).read_text() == '{"my": "notes"}'
    assert "Only a site file" in site.attempt("--save-site", mine, "--overwrite").error


def test_pixels_are_not_held_in_memory(site, tmp_path):
    def peak(count):
        site.images = make_dataset(tmp_path / str(count), ["rain"], count=count // 3)
        tracemalloc.start()
        site.attempt("--mode", "t3a", "--batch-size", "8")
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert site.record()["n"] == count
        return used

    site.predict("--mode", "t3a")
    few = peak(150)
    # An import, or one of Python's own tables that grows, can take more than that once.
    assert any(peak(count) - few < 750 * 72 * 72 * 3 / 3 for count in (900, 903))


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["model.pth", "bank.pth"])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_pth_file_never_runs_code(site, tmp_path, name, zipped):
    torch.save({"model": Payload(tmp_path / "ran")}, site.run / name, _use_new_zipfile_serialization=zipped)
    assert name in site.attempt().error and not (tmp_path / "ran").exists()


def test_user_errors_are_short_and_give_the_fix(site):
    checkpoint = site.run / "model.pth"
    whole = checkpoint.read_bytes()
    middle = len(whole) // 2
    for damaged in (whole[:middle], whole[:middle] + bytes(64) + whole[middle + 64 :]):
        checkpoint.write_bytes(damaged)
        assert "damaged" in site.attempt().error
    checkpoint.write_bytes(whole)
    assert f"Try --run {site.run}" in site.attempt("--run", site.run.parent).error
    assert "--device cpu" in site.attempt("--device", "tpu").error
    assert "inside the data folder" in site.attempt("--csv", site.images / "out.csv").error
    assert "no images" in site.attempt("--images", site.run).error
    torch.save(torch.load(checkpoint) | {"model": models.Classifier("tiny", 3).state_dict()}, checkpoint)
    assert "another checkpoint" in site.attempt().error
    broken = torch.load(checkpoint)
    broken["model"]["fc.bias"].fill_(torch.nan)
    torch.save(broken, checkpoint)
    assert "not finite" in site.attempt("--mode", "plain").error
    torch.save(torch.load(checkpoint) | {"format": 99}, checkpoint)
    assert "Update styledg" in site.attempt().error and not site.csv.exists()
