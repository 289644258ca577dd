"""The GPU path. What a CPU can exercise of it runs everywhere."""

import numpy as np
import pytest
import torch
from support import QUICK

import datasets
import hooks
import train
import training
from loading.batches import Batches
from loading.image_cache import ImageCache
from plumbing import devices

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def sources(project):
    return ImageCache(datasets.scan(project.data), project.out).sources("snow", 72, "stratified")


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
@pytest.mark.parametrize("method", hooks.METHODS)
def test_a_step_does_not_wait_for_the_gpu(project, method):
    device = torch.device("cuda")
    learner = training.make_learner(train.PRESETS["demo"], hooks.METHODS[method](), sources(project), device)
    batch = torch.randn(8, 3, 72, 72, device=device), torch.zeros(8, dtype=torch.long, device=device)
    learner.step(*batch, torch.nn.functional.cross_entropy)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [learner.step(*batch, torch.nn.functional.cross_entropy) for _ in range(5)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


@needs_gpu
def test_compiled_training_on_gpu_workers(project):
    project.run("train", "--test-domain", "snow", *QUICK, "--device", "cuda", "--gpus", "--compile")
    assert project.json("train")["hardware"] == torch.cuda.get_device_name(0)
