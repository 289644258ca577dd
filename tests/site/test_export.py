"""Exported files, run in a process that cannot see this repository."""

import csv
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from support import RUN, Project, attempt, run

from styledg import export

pytest.importorskip("onnxscript")

OUTSIDE = """
import json, sys
import numpy as np, onnxruntime
from PIL import Image

session = onnxruntime.InferenceSession("model.onnx")
about = session.get_modelmeta().custom_metadata_map
size = int(about["image_size"])
pixels = np.stack([Image.open(path).convert("RGB").resize((size, size), Image.BILINEAR) for path in sys.argv[1:]])
np.savez("out.npz", probs=session.run(["probs"], {"pixels": pixels})[0], classes=json.loads(about["classes"]))
"""


def agrees_with_predict(project, folder, mode, *flags):
    site, common = project.data / "snow", ("--run", project.folder / RUN, "--mode", mode)
    run("export", *common, "--onnx", folder / "model.onnx", *flags)
    run("predict", *common, "--images", site, "--csv", folder / "p.csv")
    rows = list(csv.DictReader((folder / "p.csv").read_text().splitlines()))
    subprocess.run([sys.executable, "-I", "-c", OUTSIDE, *(site / row["path"] for row in rows)], cwd=folder, check=True)
    found = np.load(folder / "out.npz")
    assert_allclose(found["probs"], [[float(row[f"p_{k}"]) for k in found["classes"]] for row in rows], atol=1e-4)
    return found["probs"]


def test_a_resnet_with_single_1_in_both_formats(trained, tmp_path):
    probs = agrees_with_predict(trained, tmp_path, "single_1", "--pt2", tmp_path / "model.pt2")
    first = np.array(Image.open(trained.data / "snow/bar/0_0.png").resize((72, 72), Image.BILINEAR))
    program = torch.export.load(tmp_path / "model.pt2", extra_files=(about := {"styledg.json": ""}))
    assert_allclose(program.module()(torch.from_numpy(first[None])), probs[:1], atol=1e-4)
    assert "stretch" in about["styledg.json"]


def test_a_probe_with_a_sites_adaptation_frozen_in(project, tmp_path):
    probe = Project(project.data, project.out, "probe")
    probe.run("train", "--test-domain", "snow", "--backbone", "test_vit", "--weights", "none", "--image-size", "32")
    probe.run("extract_stats")
    agrees_with_predict(probe, tmp_path, "auto@class_shares=balanced", "--images", probe.data / "snow")


def test_frozen_prototypes_are_those_at_the_end_of_the_stream(trained, tmp_path):
    run(
        "export",
        "--run",
        trained.folder / RUN,
        "--mode",
        "t3a@entropy_limit=0",
        "--images",
        trained.data / "snow",
        "--pt2",
        tmp_path / "m.pt2",
    )
    trained.run("tta", "--mode", "t3a@entropy_limit=0")  # it admits nothing, so its prototypes never move
    saved = trained.npz("t3a@entropy_limit=0")
    pixels = np.stack([Image.open(trained.data / path).resize((72, 72), Image.BILINEAR) for path in saved["paths"]])
    probs = torch.export.load(tmp_path / "m.pt2").module()(torch.from_numpy(pixels)).numpy()
    ours, theirs = (np.log(own[:, 0] / own[:, 1]) for own in (probs, saved["probs"]))
    assert_allclose(ours, theirs * np.median(ours / theirs), atol=2e-3)  # up to their calibration


def test_what_cannot_be_exported_or_does_not_agree_leaves_no_file(trained, tmp_path, monkeypatch):
    flags = ("--run", trained.folder / RUN, "--pt2", path := tmp_path / "m.pt2")
    assert "--mode plain" in attempt("export", *flags, "--mode", "tent").error
    assert "--images" in attempt("export", *flags, "--mode", "auto").error
    monkeypatch.setattr(export, "TOLERANCE", -1)
    assert "not kept" in attempt("export", *flags).error and not path.exists()
    path.write_text("mine")
    assert "--overwrite" in attempt("export", *flags).error
