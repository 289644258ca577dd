"""The GPU path. What a CPU can exercise of it runs everywhere."""

import csv
import json

import numpy as np
import pytest
import timm
import torch
from support import QUICK, RUN, Project, attempt, make_dataset, run, same_weights
from test_segment import Street

from styledg import datasets, devices, hooks, train
from styledg.batches import Batches
from styledg.cache import ImageCache
from styledg.images import Reading

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def sources(project):
    return ImageCache(datasets.scan(project.data), project.out).sources("snow", 72, "stratified", Reading())


@pytest.mark.parametrize("device", DEVICES)
def test_resident_images_equal_streamed_ones(project, device):
    images, order = sources(project).train, torch.randperm(50)
    streamed, resident = Batches(images, 72, torch.device("cpu")), Batches(images, 72, torch.device(device))
    resident.make_resident()
    for (ours, indices), (theirs, expected) in zip(resident(order, 7), streamed(order, 7), strict=True):
        assert torch.equal(ours.cpu(), theirs) and torch.equal(indices.cpu(), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_statistics_stay_in_float32_under_autocast(device):
    x = (torch.randn(2, 3, 40, 40, device=device) * 400).half()  # its squares overflow 16 bits
    with devices.autocast(x.device, "fp16"):
        _, sigma = hooks.style(x)
    torch.testing.assert_close(sigma.flatten(), x.float().std((2, 3), correction=0).flatten())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_reduced_precision_learns(project, device, precision):
    project.train("--device", device, "--method", "enin", "--image-size", "32", "--set", f"precision={precision}")
    record = project.json("train", "enin/snow/seed42")
    assert record["precision"] == precision and record["history"][1]["train_loss"] < record["history"][0]["train_loss"]


@needs_gpu
def test_the_gpu_predicts_what_the_cpu_does(trained):
    names, probs = ["single_1", "hoper", "auto"], []
    for device in ("cpu", "cuda"):
        trained.run("tta", "--mode", *names, "--device", device, "--precision", "fp32", "--overwrite")
        probs.append([trained.npz(name)["probs"] for name in names])
    np.testing.assert_allclose(*probs, atol=0.02)


@needs_gpu
@pytest.mark.parametrize("preset", ["demo", "cpu", "probe", "dino"])
def test_a_run_from_the_gpu_gives_the_same_on_the_cpu_in_every_mode(project, preset, tmp_path):
    torch.save(timm.create_model("test_vit", img_size=48).state_dict(), tmp_path / "vit.pth")
    model = ["--backbone", "test_vit", "--weights", tmp_path / "vit.pth", "--image-size", "48"]
    if preset in ("demo", "cpu"):
        model = ["--backbone", "tiny", "--weights", "none", "--set", "batches=classes", "triplet=1", "average=0.3"]
    project.preset, methods = preset, ["--method", "baseline", "mixup", "enin"]
    project.run("train", "--test-domain", "snow", "--device", "cuda", *methods, *model)
    project.run("extract_stats", "--device", "cuda", *methods, "--mixed-source")
    names = ["plain", "single_1", "average", "nearest", "tent", "t3a", "hoper", "single_0+hoper", "blend", "auto"]
    project.run("tta", "--device", "cuda", "--mode", *names, "--figures")
    assert project.json("tta/plain")["precision"] != "fp32"
    probs = []
    for device in ("cuda", "cpu"):
        project.run("tta", "--device", device, "--mode", *names, "--precision", "fp32", "--overwrite")
        probs.append([project.npz(name)["probs"] for name in names])
    np.testing.assert_allclose(*probs, atol=0.02)


@needs_gpu
def test_predict_and_search_on_the_gpu_give_what_the_cpu_does(trained, tmp_path):
    site, labels, tables = trained.data / "snow", tmp_path / "labels.csv", []
    labels.write_text("path,label\nbar/0_0.png,bar\ndot/1_0.png,dot\npole/2_0.png,pole\n")
    for device in ("cpu", "cuda"):
        flags = "--run", trained.folder / RUN, "--images", site, "--device", device
        run("predict", *flags, "--precision", "fp32", "--csv", tmp_path / f"{device}.csv", "--labels", labels)
        rows = csv.DictReader((tmp_path / f"{device}.csv").read_text(encoding="utf-8-sig").splitlines())
        found = run("retrieve", *flags, "--query", site / "bar/0_0.png", "--top", "1").out
        tables.append([row["prediction"] for row in rows])
        assert "0_0.png" in found
    assert tables[0] == tables[1]


@needs_gpu
def test_retrieval_and_segmentation_learn_on_the_gpu(tmp_path):
    project = Project(make_dataset(tmp_path / "many", classes=list("abcdef")), tmp_path / "runs")
    project.run("retrieve", "--device", "cuda", "--test-domain", "snow", "--method", "enin", "--mode", "single_1")
    assert json.loads(next(project.out.rglob("retrieval.json")).read_text())["mAP"] > 1 / 3
    street = Street(tmp_path)
    run("segment", *street.flags("--method", "enin", "--device", "cuda", "--set", "precision=auto", "accumulate=2"))
    records = [json.loads(path.read_text()) for path in street.folder.rglob("train.json")]
    assert [record["hardware"] for record in records] == [torch.cuda.get_device_name(0)]


@needs_gpu
@pytest.mark.parametrize("method", hooks.METHODS)
def test_a_step_does_not_wait_for_the_gpu(project, method):
    device = torch.device("cuda")
    learner = train.make_learner(
        train.PRESETS["demo"], hooks.METHODS[method](), train.make_model(train.PRESETS["demo"], 3, device), 9
    )
    batch = torch.randn(8, 3, 72, 72, device=device), torch.zeros(8, dtype=torch.long, device=device)
    learner.method.domains = torch.arange(8) % 2
    learner.step([(*batch, 1)], torch.nn.functional.cross_entropy)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [learner.step([(*batch, 1)], torch.nn.functional.cross_entropy) for _ in range(5)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


@needs_gpu
def test_compiled_training_on_gpu_workers(project):
    project.run("train", "--test-domain", "snow", *QUICK, "--device", "cuda", "--gpus", "--compile")
    assert project.json("train")["hardware"] == torch.cuda.get_device_name(0)


@pytest.mark.parametrize("device", DEVICES)
def test_sgd_survives_a_first_step_that_the_scaler_skips(project, device, monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda like, **options: torch.full_like(like, torch.nan, **options))
    recipe = train.PRESETS["demo"].changed({"optimizer": "sgd", "precision": "fp16"})
    learner = train.make_learner(recipe, hooks.Method(), train.make_model(recipe, 3, torch.device(device)), 9)
    x, labels = torch.randn(8, 3, 32, 32, device=device), torch.arange(8, device=device) % 3
    before = learner.model.fc.weight.detach().clone()
    learner.step([(x, labels, 1)], lambda *pair: torch.inf * torch.nn.functional.cross_entropy(*pair))
    assert torch.equal(learner.model.fc.weight, before)
    learner.step([(x, labels, 1)], lambda *pair: 1e-3 * torch.nn.functional.cross_entropy(*pair))
    assert learner.model.fc.weight.isfinite().all() and not torch.equal(learner.model.fc.weight, before)


def test_where_channels_last_is_unsafe_no_batch_norm_gets_it(project, monkeypatch):
    assert devices.layout(torch.device("mps")) == torch.contiguous_format
    monkeypatch.setattr(devices, "layout", lambda device: torch.contiguous_format)
    layouts, forward = [], torch.nn.BatchNorm2d.forward
    monkeypatch.setattr(
        torch.nn.BatchNorm2d, "forward", lambda norm, x: layouts.append(x.is_contiguous()) or forward(norm, x)
    )
    project.train("--epochs", "1", "--method", "enin", "--set", "crop=0.5")
    project.run("tta", "--method", "enin", "--mode", "tent")
    assert layouts and all(layouts)


@pytest.mark.parametrize("device", DEVICES)
def test_deterministic_runs_repeat_and_say_so(project, device):
    weights = []
    try:
        for _ in range(2):
            outcome = project.train("--device", device, "--set", "deterministic=true", "--overwrite")
            weights.append(project.weights())
    finally:
        torch.use_deterministic_algorithms(False)
    assert same_weights(*weights) and "training of all jobs ends in about" in outcome.out
    assert project.json("train")["arithmetic"] == {"tf32": False, "cudnn_benchmark": False, "deterministic": True}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a usable GPU")
def test_a_worker_whose_gpu_is_unusable_fails_and_does_not_take_the_cpu(project, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    error = attempt("train", *project.flags[:-2], "--test-domain", "snow", "--gpus").error
    assert "cannot use a device 'cuda'" in error and not list(project.folder.rglob("model.pth"))
