"""What makes a probe quick on a CPU: bfloat16, and the mark that makes up for rounding."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import RUN, Project, make_dataset
from torch.testing import assert_close

from styledg import Predictor, models
from styledg.adapt import modes
from styledg.backbones import onednn
from styledg.runtime import devices
from styledg.site import fitted
from styledg.site.embed import Model, embed
from styledg.site.fitted import Site
from styledg.site.steps import Rule

DINO = "vit_small_patch14_dinov2.lvd142m"
SMALL_PROBE = ("--test-domain", "snow", "--weights", "none", "--image-size", "28")


@pytest.fixture
def with_bfloat16(monkeypatch):
    """A processor without it emulates it."""
    monkeypatch.setattr(devices, "_cpu_has_bfloat16", lambda: True)


@pytest.fixture
def probe(project, with_bfloat16):
    return Project(project.data, project.out, "probe")


def random_dino(size):
    model = models.Classifier(DINO, 3, image_size=size).eval().requires_grad_(False)
    model.initialise("none")
    for name, value in model.named_parameters():
        if name.endswith("gamma"):  # timm starts them near zero, which would hide the blocks
            value.fill_(0.5)
    return model


def test_a_probe_rounds_in_every_stage_and_an_earlier_run_does_not(probe):
    probe.run("train", *SMALL_PROBE)
    probe.run("extract_stats")
    probe.run("tta", "--mode", "plain")
    assert [probe.json(name)["precision"] for name in ("train", "bank", "tta/plain")] == ["bf16"] * 3

    scored = probe.npz("plain")
    paths = [probe.data / path for path in scored["paths"]]
    run = probe.folder / RUN

    def probs(precision="auto"):
        evidence = embed(Model.open(run, modes.parse("plain"), "cpu", precision), paths, cached=False)
        return evidence.arrays["plain"][np.argsort(evidence.positions)].numpy()

    exact = probs("fp32")
    assert np.abs(probs() - scored["probs"]).max() < np.abs(exact - scored["probs"]).max() / 10

    earlier = probe.pth()
    del earlier["cpu_may_round"]
    torch.save(earlier, run / "model.pth")
    for name in ("bank.pth", "bank.json", "profile.pth"):
        (run / name).unlink()
    assert np.array_equal(probs(), exact)


def test_a_probe_has_the_same_rounded_weights_on_every_processor(probe, monkeypatch):
    networks = []
    for has_bfloat16 in (True, False):
        monkeypatch.setattr(devices, "_cpu_has_bfloat16", lambda answer=has_bfloat16: answer)
        probe.run("train", *SMALL_PROBE, "--set", "views=false", "--overwrite")
        networks.append({name: value for name, value in probe.pth()["model"].items() if name.startswith("body.")})
    assert_close(*networks, atol=0, rtol=0)
    weight = networks[0]["body.blocks.3.mlp.fc1.weight"]
    assert weight.dtype == torch.float32 and torch.equal(weight, weight.bfloat16().float())


def test_other_recipes_predict_in_float32(probe, trained):
    probe.run("train", *SMALL_PROBE, "--set", "precision=fp32", "views=false")
    for project in (probe, trained):
        project.run("tta", "--mode", "plain")
        assert project.json("tta/plain")["precision"] == "fp32"


def test_dinov2_in_bfloat16_is_near_timm_in_float32():
    model = random_dino(56)
    stock = timm.create_model(DINO, num_classes=0, img_size=56).eval().requires_grad_(False)
    stock.load_state_dict(model.body.state_dict())
    x = torch.randn(3, 3, 56, 56)
    with torch.autocast("cpu", torch.bfloat16):
        tokens = model.body.norm(model.stages(x).float())
    expected = stock.forward_features(x)
    assert 0 < (tokens - expected).norm() / expected.norm() < 0.02


@pytest.mark.skipif(not onednn.ONEDNN_LINEAR, reason="this processor has no AVX-512")
@pytest.mark.parametrize("fused", [False, True])
def test_a_packed_weight_follows_every_change(fused):
    layer = torch.nn.Linear(32, 16)
    onednn.use_onednn(layer)
    x = torch.randn(5, 32)

    def check(layer):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            assert_close(layer(x), F.linear(x, layer.weight, layer.bias), atol=0.05, rtol=0.02)

    check(layer)
    with torch.autocast("cpu", torch.bfloat16):
        loss = layer(x).sum()
    loss.backward()
    torch.optim.Adam(layer.parameters(), 1.0, fused=fused).step()
    check(layer)
    layer.load_state_dict(torch.nn.Linear(32, 16).state_dict())
    check(layer)
    layer.weight.data = torch.randn(16, 32)
    check(layer)
    check(copy.deepcopy(layer))


@given(
    logits=st.lists(st.floats(-1, 1), min_size=2, max_size=4),
    threshold=st.none() | st.floats(0.1, 0.9),
    data=st.data(),
)
def test_an_answer_that_rounding_can_change_is_borderline(logits, threshold, data):
    site = Site(Rule(), positive_class=0, threshold=threshold) if threshold else Site(Rule())
    half = 0.499 * fitted.TOLERANCE
    noise = data.draw(st.lists(st.sampled_from([-half, half]), min_size=len(logits), max_size=len(logits)))
    probs = torch.tensor([logits, np.add(logits, noise).tolist()]).softmax(1)
    if site.decide(probs).unique().numel() > 1:
        assert site.is_borderline(probs).all()


def test_borderline_is_judged_by_odds_and_not_by_differences():
    near = math.exp(fitted.TOLERANCE / 2)
    far = math.exp(2 * fitted.TOLERANCE)
    low_threshold = Site(Rule(), positive_class=1, threshold=0.001)
    rare = torch.tensor([0.001 * near, 0.001 / near, 0.001 * far, 0.001 / far, 0.5])
    assert low_threshold.is_borderline(torch.stack([1 - rare, rare], 1)).tolist() == [True, True, False, False, False]
    many_classes = F.normalize(torch.tensor([[near] + [1] * 99, [far] + [1] * 99]), p=1)
    assert Site(Rule()).is_borderline(many_classes).tolist() == [True, False]


@pytest.mark.parametrize("fitted_in, served_in", [("fp32", "fp32"), ("bf16", "fp32"), ("fp32", "bf16")])
def test_a_site_marks_borderline_images_if_either_side_rounds(trained, tmp_path, fitted_in, served_in, monkeypatch):
    monkeypatch.setattr(fitted, "TOLERANCE", 0.5)
    images = make_dataset(tmp_path / "new", ["snow"], count=20, seed=3) / "snow"
    run = trained.folder / RUN
    Predictor(run, "plain", precision=fitted_in).fit(images).save(tmp_path / "site.pth")
    answers = Predictor(run, site=tmp_path / "site.pth", precision=served_in).classify(images)
    second, first = np.sort([answer["probs"] for answer in answers])[:, -2:].T
    is_near = np.log(first / second) < 0.5
    assert is_near.any()
    marked = [fitted.BORDERLINE in answer["reason"] and answer["review"] for answer in answers]
    assert marked == (is_near & ("bf16" in (fitted_in, served_in))).tolist()


@given(threshold=st.floats(0.001, 0.5), logits=st.lists(st.floats(-4, 4), min_size=2, max_size=4), data=st.data())
def test_another_precision_releases_no_image_that_the_fit_would_hold_back(threshold, logits, data):
    site = Site(Rule(), review_above=threshold)
    half = 0.499 * fitted.TOLERANCE
    noise = data.draw(st.lists(st.sampled_from([-half, half]), min_size=len(logits), max_size=len(logits)))
    here, there = site.uncertainty_of(torch.tensor([logits, np.add(logits, noise).tolist()]).softmax(1))
    moved = replace(site, served_otherwise=True)
    assert site.is_uncertain(here) == (here > threshold)
    assert moved.is_uncertain(there) or not site.is_uncertain(here)
    assert not moved.is_uncertain(torch.tensor(threshold / 2))
