"""The GPU path, as CUDA and as MPS: on a real device where there is one, else on that of pretend_gpu.py."""

import csv
import json

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from pretend_gpu import pretending
from support import QUICK, RUN, Project, attempt, make_dataset, run, same_weights
from test_segment import Street

from styledg import Predictor, datasets, hooks, train
from styledg.adapt import banks, modes, restyling
from styledg.data import batches
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.data.folds import ImageCache
from styledg.runtime import devices
from styledg.training import assembly, learning

only_cuda = pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
MODES = [name.replace("style", "single_1") for name in modes.MODES] + ["average", "selective_0_2"]
SMALL = ("--test-domain", "snow", "--epochs", "1", "--image-size", "32")


def learner_for(method, device, **changes):
    recipe = train.PRESETS["demo"].changed(changes)
    learner = assembly.make_learner(recipe, method, assembly.make_model(recipe, 3, torch.device(device)), 9)
    learner.method.domains = torch.arange(8) % 2
    return learner, (torch.randn(8, 3, 32, 32, device=device), torch.arange(8, device=device) % 3, 1)


def steps_without_waiting(name):
    learner, batch = learner_for(hooks.METHODS[name](**{"p": 1} if hasattr(hooks.METHODS[name], "p") else {}), "cuda")
    learner.step([batch], F.cross_entropy)
    torch.cuda.set_sync_debug_mode("error")
    try:
        return torch.stack([learner.step([batch], F.cross_entropy) for _ in range(2)])
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_resident_images_equal_streamed_ones(project, gpu):
    images = (
        ImageCache(datasets.scan(project.data), project.out).sources("snow", 72, "stratified", Preprocessing()).train
    )
    streamed, resident = (batches.Batches(images, 72, torch.device(name)) for name in ("cpu", gpu))
    resident.make_resident()
    order = torch.randperm(50)
    for (ours, indices), (theirs, expected) in zip(resident(order, 7), streamed(order, 7), strict=True):
        assert torch.equal(ours.cpu(), theirs) and torch.equal(indices.cpu(), expected)


@only_cuda
def test_statistics_stay_in_float32_under_autocast(gpu):
    x = (torch.randn(2, 3, 40, 40, device=gpu) * 400).half()  # its squares overflow 16 bits
    with devices.autocast(x.device, "fp16"):
        _, sigma = hooks.style(x)
    torch.testing.assert_close(sigma.flatten().cpu(), x.cpu().float().std((2, 3), correction=0).flatten())


@only_cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_reduced_precision_learns(project, gpu, precision):
    project.train("--device", gpu, "--method", "enin", "--image-size", "32", "--set", f"precision={precision}")
    record = project.json("train", "enin/snow/seed42")
    assert record["precision"] == precision and record["history"][1]["train_loss"] < record["history"][0]["train_loss"]


def test_every_method_trains_and_then_predicts_on_the_cpu_as_it_did_there(project, gpu):
    names = [name + "@p=1" * hasattr(kind, "p") for name, kind in hooks.METHODS.items()]
    changes = "flip=0.5", "crop=0.5", "batches=domains", "running_bank=true"
    project.run("train", *SMALL, "--device", gpu, "--method", *names, "--watch-target", "--set", *changes)
    project.run("extract_stats", "--device", gpu, "--estimator", "training")
    project.run("tta", "--method", *names, "--mode", "plain")
    for folder in (f"{name}/snow/seed42" for name in names):
        watched = project.json("train", folder)["history"][-1]["target_accuracy"]
        assert watched == pytest.approx(project.json("tta/plain", folder)["accuracy"], abs=0.05)
    assert (
        project.json("train")["hardware"]
        == devices.describe(torch.device(gpu))
        != project.json("tta/plain")["hardware"]
    )


@pytest.mark.parametrize("preset", ["cpu", "probe", "dino"])
def test_every_mode_gives_on_the_gpu_what_it_does_on_the_cpu(project, gpu, preset, tmp_path):
    torch.save(timm.create_model("test_vit", img_size=32).state_dict(), tmp_path / "vit.pth")
    model, names = ["--backbone", "test_vit", "--weights", tmp_path / "vit.pth"], [k for k in MODES if k != "bn"]
    if preset == "cpu":
        model, names = "--backbone tiny --weights none --set batches=classes triplet=1 average=0.3".split(), MODES
    project.preset, methods = preset, ["--method", "baseline", "enin"]
    project.run("train", "--test-domain", "snow", "--image-size", "32", "--device", gpu, *methods, *model)
    project.run("extract_stats", "--device", gpu, "--mixed-source")
    project.run("tta", "--device", gpu, "--mode", *names, "--figures")
    assert project.json("tta/plain")["precision"] == {"cuda": "bf16", "mps": "fp32"}[gpu]
    probs = []
    for device in (gpu, "cpu"):
        project.run("tta", "--device", device, "--mode", *names, "--precision", "fp32", "--overwrite")
        probs.append([project.npz(name)["probs"] for name in names])
    np.testing.assert_allclose(*probs, atol=0.02)


def test_the_chain_takes_the_gpu_by_itself_and_goes_on_after_an_interruption(project, gpu, monkeypatch):
    flags = project.data, *project.flags[2:-2], *SMALL, "--epochs", "2", "--method", "baseline", "--mode", "auto"
    flags, save = (
        (*flags, "--trials", "2", "--trial-epochs", "1", "--estimator", "ema", "--no-figures"),
        learning.Learner.save,
    )

    def interrupted(learner, folder, *rest):
        save(learner, folder, *rest)
        if folder == project.folder / RUN:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(learning.Learner, "save", interrupted)
        assert attempt("run_all", *flags).code == 130
    assert "going on after epoch 1" in run("run_all", *flags).out
    stages = project.json("train", "tune/snow/trial0"), *map(project.json, ("train", "bank", "tta/auto"))
    assert {record["hardware"] for record in stages} == {devices.describe(torch.device(gpu))}


def test_predicting_serving_and_searching_give_what_they_do_on_the_cpu(trained, gpu, tmp_path):
    site, labels, tables = trained.data / "snow", tmp_path / "labels.csv", []
    labels.write_text("path,label\nbar/0_0.png,bar\ndot/1_0.png,dot\npole/2_0.png,pole\n")
    for device in ("cpu", gpu):
        flags, kept = ("--run", trained.folder / RUN, "--images", site, "--device", device), tmp_path / f"{device}.pth"
        outputs = "--csv", tmp_path / f"{device}.csv", "--save-site", kept
        run("predict", *flags, "--precision", "fp32", "--labels", labels, *outputs)
        rows = csv.DictReader((tmp_path / f"{device}.csv").read_text().splitlines())
        served = Predictor(trained.folder / RUN, device=device, site=kept, precision="fp32")
        tables.append([[row["prediction"] for row in rows], served(sorted(site.glob("*/*"))).argmax(1).tolist()])
        assert "0_0.png" in run("retrieve", *flags, "--query", site / "bar/0_0.png", "--top", "1").out
    assert tables[0] == tables[1]


def test_an_adopted_model_is_checked_on_the_gpu(trained, gpu):
    flags = "--adopt", trained.folder / RUN / "model.pth", "--backbone", "tiny", "--image-size", "72"
    scores, adopted = [], Project(trained.data, trained.out, "adopted")
    for device in ("cpu", gpu):
        adopted.run("train", *flags, "--test-domain", "snow", "--device", device, "--overwrite")
        scores.append(adopted.json("train")["val_loss"])
    assert scores[1] == pytest.approx(scores[0], rel=0.01)


def test_retrieval_and_segmentation_learn(tmp_path, gpu):
    project = Project(make_dataset(tmp_path / "many", classes=list("abcdef")), tmp_path / "runs")
    project.run("retrieve", "--device", gpu, *SMALL, "--epochs", "3", "--method", "enin", "--mode", "single_1")
    assert json.loads(next(project.out.rglob("retrieval.json")).read_text())["mAP"] > 1 / 3
    street, masks = Street(tmp_path), tmp_path / "masks"
    flags = (
        "--method",
        "enin",
        "--device",
        gpu,
        "--mode",
        "single_0",
        "--images",
        street.dusk / "images",
        "--masks",
        masks,
    )
    run("segment", *street.flags(*flags, "--iterations", "4", "--set", "precision=auto", "accumulate=2"))
    records = [json.loads(path.read_text()) for path in street.folder.rglob("train.json")]
    assert [record["hardware"] for record in records] == [devices.describe(torch.device(gpu))]
    assert len(list(masks.glob("*.png"))) == len(list(street.dusk.glob("images/*")))


@only_cuda
@pytest.mark.parametrize("method", hooks.METHODS)
def test_a_step_does_not_wait_for_the_gpu(gpu, method):
    assert steps_without_waiting(method).isfinite().all()


@only_cuda
def test_sgd_survives_a_first_step_that_the_scaler_skips(gpu, monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda like, **options: torch.full_like(like, torch.nan, **options))
    learner, batch = learner_for(hooks.Method(), gpu, optimizer="sgd", precision="fp16")
    before = learner.model.fc.weight.detach().clone()
    learner.step([batch], lambda *pair: torch.inf * F.cross_entropy(*pair))
    assert torch.equal(learner.model.fc.weight, before)
    learner.step([batch], lambda *pair: 1e-3 * F.cross_entropy(*pair))
    assert learner.model.fc.weight.isfinite().all() and not torch.equal(learner.model.fc.weight, before)


@only_cuda
def test_deterministic_runs_repeat_and_say_so(project, gpu):
    weights = []
    try:
        for _ in range(2):
            project.run("train", *SMALL, "--device", gpu, "--set", "deterministic=true", "--overwrite")
            weights.append(project.weights())
    finally:
        torch.use_deterministic_algorithms(False)
    assert same_weights(*weights)
    assert project.json("train")["arithmetic"] == {"tf32": False, "cudnn_benchmark": False, "deterministic": True}


FAULTS = {  # the device, what is replaced and by what, and the words of the refusal
    "draws stay on the host": ("cuda", hooks, "_send", lambda draw, like: draw, "two devices"),
    "the bank stays on the host": ("cuda", banks.Bank, "to", lambda bank, device: bank, "two devices"),
    "outputs go to NumPy as they are": ("cuda", restyling, "host", lambda x: x.float().numpy(), "NumPy"),
    "statistics in float64": ("mps", hooks, "centre", lambda x: (x, x.double(), x), "float64"),
    "channels-last on MPS": ("mps", devices, "layout", lambda device: torch.channels_last, "channels-last"),
    "pinned memory on MPS": ("mps", batches, "to_device", lambda x, device: x.pin_memory().to(device), "pins"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_pretended_gpu_finds_a_planted_fault(project, monkeypatch, fault):
    kind, owner, name, faulty, words = FAULTS[fault]
    monkeypatch.setattr(owner, name, faulty)
    flags = "--device", kind, "--no-tune", "--method", "mixstyle@p=1", "--mode", "single_1", "--no-figures"
    with pretending(kind):
        error = attempt("run_all", project.data, *project.flags[2:], *SMALL, *flags).error
    assert f"pretended {kind}" in error and words in error


def test_the_pretended_gpu_finds_a_planted_wait(monkeypatch):
    monkeypatch.setattr(hooks, "coral", lambda first, second: (first.T.cov() - second.T.cov()).square().mean())
    with pretending("cuda"), pytest.raises(RuntimeError, match="cov waits"):
        steps_without_waiting("coral")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="other processes cannot pretend")
def test_compiled_training_on_gpu_workers(project):
    project.run("train", "--test-domain", "snow", *QUICK, "--device", "cuda", "--gpus", "--compile")
    assert project.json("train")["hardware"] == torch.cuda.get_device_name(0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a usable GPU")
def test_a_worker_whose_gpu_is_unusable_fails_and_does_not_take_the_cpu(project, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    error = attempt("train", *project.flags[:-2], "--test-domain", "snow", "--gpus").error
    assert "cannot use a device 'cuda'" in error and not list(project.folder.rglob("model.pth"))
