"""Chosen sources, methods with losses of their own, the thesis's other banks, and the manual's examples."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from support import QUICK, REPO, RUN, same_weights

from styledg import adapt, hooks, models
from styledg.data.batches import by_domain
from styledg.training import style_statistics


def test_chosen_sources_are_all_that_is_trained_on_and_the_report_names_them(trained):
    fold = ("--source-domain", "FOG")
    trained.run("train", *fold, "--test-domain", "snow", "noon", *QUICK)
    record = trained.json("train", "baseline/snow@from=fog/seed42")
    assert {path.split("/")[0] for path in record["train_files"] + record["val_files"]} == {"fog"}
    trained.run("extract_stats", *fold)
    for flags in (fold, ()):
        trained.run("tta", *flags, "--mode", "plain", "single_0")
    assert "snow from dusk + fog + noon" in trained.run("analyze", "--no-figures").out
    table = pd.read_csv(trained.folder / "analysis/tables/source_by_target.csv", index_col=[0, 1]).loc["baseline/plain"]
    for sources, name in (("fog", "baseline/snow@from=fog/seed42"), ("all others", RUN)):
        assert table.loc[sources, "snow"] == pytest.approx(100 * trained.json("tta/plain", name)["accuracy"])
    assert "noon from fog" in trained.run("analyze", "--no-figures", *fold).out
    assert "both a source and held out" in trained.attempt("train", *fold, "--test-domain", "fog").error
    assert "has one" in trained.attempt("train", *fold, "--method", "coral").error


def test_every_batch_has_each_source_equally_often():
    domains = torch.tensor([0] * 30 + [1] * 4 + [2] * 14)
    order = by_domain(domains)
    assert all(domains[batch].bincount().tolist() == [2, 2, 2] for batch in order.split(6))
    assert len(order) == 48 and len(order[domains[order] == 0].unique()) == 16


@pytest.fixture
def batch():
    return models.Classifier("tiny", 3).train(), torch.randn(12, 3, 32, 32), torch.arange(12) % 3


def test_coral_adds_the_papers_loss_over_pairs_of_sources(batch):
    model, x, labels = batch
    method = hooks.CORAL(weight=1000.0)
    method.domains = torch.tensor([0] * 4 + [1] * 3 + [2] * 4 + [3])
    z = model.embed(model.stages(x)).detach().numpy()
    first, second, third = (np.cov(z[method.domains == d], rowvar=False) for d in range(3))
    gaps = [
        np.linalg.norm(a - b) ** 2 / (4 * z.shape[1] ** 2)
        for a, b in ((first, second), (first, third), (second, third))
    ]
    added = method.loss(model, x, labels, F.cross_entropy) - F.cross_entropy(model(x), labels)
    assert added.item() == pytest.approx(1000 * np.mean(gaps), rel=1e-3)


def test_rsc_mutes_the_largest_gradients_of_the_images_that_lose_most(batch):
    model, x, labels = batch
    z = model.embed(model.stages(x))
    (gradient,) = torch.autograd.grad((model.fc(z) * F.one_hot(labels)).sum(), z)
    muted = z * (gradient < gradient.quantile(0.75, 1, keepdim=True))
    fall = (model.fc(z).softmax(1) - model.fc(muted).softmax(1))[torch.arange(12), labels]
    expected = F.cross_entropy(model.fc(torch.where(fall[:, None] > fall.median(), muted, z)), labels)
    torch.testing.assert_close(hooks.RSC(0.25, 0.5).loss(model, x, labels, F.cross_entropy), expected)


def test_efdmix_interpolates_sorted_values_and_passes_the_gradient_whole():
    x, other = torch.randn(2, 3, 4, 5, requires_grad=True), torch.randn(2, 3, 4, 5)
    mixed = hooks.efdmix(x, other, torch.tensor(0.3))
    ours, own, theirs = (maps.flatten(2).sort(2) for maps in (mixed, x, other))
    torch.testing.assert_close(ours.values, 0.3 * own.values + 0.7 * theirs.values)
    assert torch.equal(ours.indices, own.indices) and (torch.autograd.grad(mixed.sum(), x)[0] == 1).all()


def test_the_running_bank_follows_equation_15(batch):
    model, *_ = batch
    model.freeze(3)  # so that training and eval mode give the same maps
    bank, expected = style_statistics.RunningBank(model, style_statistics.MovingAverage(0.9, warm_up=2)), 0
    for kept, domains in ((0, [1, 0, 1]), (None, [0, 0, 0]), (0.45, [1, 1, 0]), (0.9, [0, 1, 1])):
        x, bank.domains = torch.randn(3, 3, 32, 32), torch.tensor(domains)
        maps = model.eval().stages(x, last=1)[bank.domains == 1]
        model.train()(x)
        if kept is not None:
            expected = kept * expected + (1 - kept) * maps.std((2, 3), correction=0).mean(0)
    torch.testing.assert_close(bank.listed()[1][1][1], expected)


def test_the_bank_from_training_and_the_mixed_source(trained):
    exact = trained.pth("bank")
    assert "running_bank=true" in trained.attempt("extract_stats", "--estimator", "training", "--overwrite").error
    before = trained.weights()
    trained.train("--set", "running_bank=true", "--overwrite")
    assert same_weights(before, trained.weights())
    trained.run("extract_stats", "--estimator", "training", "--mixed-source", "--overwrite")
    bank = trained.pth("bank")
    assert bank["domains"] == [*exact["domains"], "mixed"] and not torch.equal(bank["mean"][0][:3], exact["mean"][0])
    assert torch.equal(bank["mean"][1][2], trained.pth()["running_bank"][2][1][0])
    torch.testing.assert_close(bank["std"][2][3], bank["std"][2][:3].mean(0))  # the sources are equally large
    trained.run("tta", "--mode", "single_0")
    assert list(trained.json("tta/single_0")["source_accuracy"]) == bank["domains"]


def example(heading):
    section = (REPO / "docs/extending.md").read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def test_the_manuals_methods_and_mode_reach_every_table(trained, registries):
    for code in example("Adding a training method"):
        exec(code, dict(vars(hooks)))
    exec(*example("Adding a test-time mode"), dict(vars(adapt)))
    own = ["noise", "aligned"]
    trained.train("--method", *own, "--set", "batches=domains")
    trained.run("tta", "--method", *own, "--mode", "plain", "mirrored")
    trained.run("analyze", "--no-figures", "--paper-tables")
    for table in ("overview", "accuracy", "quality", "uncertainty", "inper_1"):
        assert all(method in (trained.folder / f"analysis/tables/{table}.csv").read_text() for method in own), table
