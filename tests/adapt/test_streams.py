"""Streams, the newer rivals, each mode's cost, and tuning a mode without the target."""

import copy
import json
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support import QUICK, RUN, attempt
from torch.testing import assert_close

from styledg import Predictor, models
from styledg.adapt import MODES, Method, modes, protocol
from styledg.adapt.engine import Engine
from styledg.adapt.orders import Order
from styledg.report import findings
from styledg.runtime.errors import UserError

LABELS = [str(number % 5) for number in range(500)]
CONTENTS = [f"file {number}" for number in range(500)]


def repeats(order):
    """How often an image has the class of the one before."""
    rows = order.rows(CONTENTS, LABELS, 42)
    assert sorted(rows) == list(range(500))
    return np.mean([LABELS[a] == LABELS[b] for a, b in zip(rows, rows[1:])])


def test_streams_differ_in_how_the_classes_bunch():
    assert repeats(Order("by_class")) == 495 / 499
    assert repeats(Order()) < 0.3 and repeats(Order("skewed", 100)) < 0.3 and repeats(Order("skewed", 0.1)) > 0.5
    assert Order(stream_seed=1).rows(CONTENTS, LABELS, 42) == Order().rows(CONTENTS, LABELS, 1)


def test_streams_and_cost_reach_the_report(trained):
    trained.run("tta", "--mode", "plain", "single_1", "t3a", "tent@batch_size=8", "--stream", "shuffled", "by_class")
    probs = {
        name: trained.npz(name)["probs"] for name in ("plain", "plain@stream=by_class", "t3a", "t3a@stream=by_class")
    }
    np.testing.assert_allclose(probs["plain"], probs["plain@stream=by_class"], atol=1e-5)
    assert not np.allclose(probs["t3a"], probs["t3a@stream=by_class"])
    costs = {name: trained.json(f"tta/{name}")["cost"] for name in ("plain", "single_1", "tent@batch_size=8")}
    assert [cost["passes"] for cost in costs.values()] == [1, 1 + 3 * 2 / 4, 1]  # three sources, through two stages
    assert [cost["backward_passes"] for cost in costs.values()] == [0, 0, 1]
    summary = trained.json("tta/t3a@stream=by_class")
    assert np.average(summary["accuracy_along_stream"], weights=[3] * 4 + [2] * 6) == pytest.approx(summary["accuracy"])

    trained.run("analyze", "--no-figures")
    tables = trained.folder / "analysis/tables"
    row = next(line for line in (tables / "streams.csv").read_text().splitlines() if line.startswith("baseline/t3a"))
    expected = [100 * trained.json("tta/t3a")["accuracy"], 100 * summary["accuracy"]]
    assert [float(cell) for cell in row.split(",")[1:]] == pytest.approx(expected)
    assert "stream" not in (tables / "accuracy.csv").read_text() and "2.5" in (tables / "cost.csv").read_text()


def after_one_batch(backbone, name):
    """The model before, the mode after one batch, that batch's input, and the mode's answer."""
    model = models.Classifier(backbone, 3, image_size=32).eval()
    model.fc.weight.data *= 8
    pixels = torch.randint(256, (12, 4, 4, 3)).byte().repeat_interleave(8, 1).repeat_interleave(8, 2)
    method = modes.parse(name).method(model)
    engine = Engine(models.Checkpoint(model, list("abc"), 32), None, "fp32")
    probs = protocol.drive(engine, {name: method}, [(pixels, None)])[name]["probs"]
    return copy.deepcopy(model), method, model.normalise(pixels), torch.tensor(probs)


def entropy(model, x):
    return torch.distributions.Categorical(logits=model(x)).entropy()


def changes(before, method):
    return {name: value - dict(before.named_parameters())[name] for name, value in method.model.named_parameters()}


@pytest.mark.parametrize("backbone", ["tiny", "test_vit"])
def test_sar_steps_by_the_gradient_at_the_top_of_a_small_climb(backbone):
    before, method, x, probs = after_one_batch(backbone, "sar@lr=0.1@margin=0.8@reset_below=0")
    moved = {name: change for name, change in changes(before, method).items() if change.any()}
    assert moved and not any(name.startswith(("layer4", "body.norm", "fc")) or "conv" in name for name in moved)
    before.use_batch_statistics()
    assert_close(probs, before(x).softmax(1), atol=1e-4, rtol=0)
    learnt = [dict(before.named_parameters())[name] for name in moved]
    reliable = entropy(before, x) < 0.8 * math.log(3)
    first = torch.autograd.grad(entropy(before, x)[reliable].mean(), learnt)
    for parameter, gradient in zip(learnt, first):
        parameter.data += 0.05 * gradient / sum(part.square().sum() for part in first).sqrt()
    reliable &= entropy(before, x) < 0.8 * math.log(3)
    for change, gradient in zip(moved.values(), torch.autograd.grad(entropy(before, x)[reliable].mean(), learnt)):
        assert_close(change, -0.1 * gradient, atol=1e-5, rtol=1e-2)
    before, method, _, _ = after_one_batch(backbone, "sar@lr=0.1@margin=0.8@reset_below=1")
    assert not any(change.any() for change in changes(before, method).values())


@pytest.mark.parametrize("backbone", ["tiny", "test_vit"])
def test_deyo_learns_from_sure_images_that_lose_by_shuffling(backbone):
    before, method, x, probs = after_one_batch(backbone, "deyo@lr=0.1@margin=0.9@least_fall=0.0")
    moved = {name: change for name, change in changes(before, method).items() if change.any()}
    before.use_batch_statistics()
    entropies = entropy(before, x)
    sure = entropies < 0.9 * math.log(3)
    method.generator.manual_seed(0)
    shuffled = method.shuffled(x[sure])
    assert_close(shuffled.flatten(1).sort().values, x[sure].flatten(1).sort().values)
    fall = (probs[sure] - before(shuffled).softmax(1))[range(len(shuffled)), probs[sure].argmax(1)].detach()
    weights = 1 / (entropies[sure].detach() - 0.4 * math.log(3)).exp() + fall.exp()
    learnt = [dict(before.named_parameters())[name] for name in moved]
    for change, gradient in zip(
        moved.values(), torch.autograd.grad((weights * entropies[sure])[fall > 0].mean(), learnt)
    ):
        assert_close(change, -0.1 * gradient, atol=1e-5, rtol=1e-2)


@pytest.mark.parametrize("backbone", ["tiny", "test_vit"])
def test_lame_ends_at_the_fixed_point_of_its_bound(backbone):
    model, _, x, probs = after_one_batch(backbone, "lame@neighbours=2")
    directions = torch.nn.functional.normalize(model.embed(model.stages(x)))
    nearest = torch.cdist(directions.double(), directions.double()).argsort(1)[:, 1:3]
    assert_close(probs, (model(x).log_softmax(1) + probs[nearest].sum(1)).softmax(1), atol=1e-3, rtol=0)


def test_a_users_mode_gets_a_result_for_each_batch_size(trained, registries):
    @dataclass
    class Centred(Method):
        def frozen(self, views):
            return views.probs(views.features() - views.features().mean(0))

    MODES["centred"] = Centred
    trained.run("tta", "--mode", "centred", "plain", "--batch-size", "4")
    assert "1 to run" in trained.run("tta", "--mode", "centred", "--batch-size", "12").out
    assert [trained.json(f"tta/centred@batch_size={size}")["batch_size"] for size in (4, 12)] == [4, 12]
    assert "0 to run" in trained.run("tta", "--mode", "plain", "--batch-size", "12").out


def test_a_mode_is_tuned_on_held_out_sources_alone(trained):
    assert "Run tune.py --mode t3a first" in trained.attempt("tta", "--mode", "t3a@tuned=true").error
    targets = {path: path.read_bytes() for path in trained.data.glob("snow/*/*")}
    for path in targets:
        path.write_bytes(b"never opened")
    trained.run(
        "tune", "--test-domain", "snow", "--mode", "t3a@capacity=1", "t3a@capacity=50", *QUICK, "--image-size", "24"
    )
    for path, content in targets.items():
        path.write_bytes(content)
    fold = json.loads((trained.folder / "tune/modes/t3a.json").read_text())["folds"]["snow"]
    scores = fold["balanced_accuracy"]
    assert sorted(scores) == ["dusk", "fog", "noon"]
    assert fold["choice"] == max(scores["fog"], key=lambda name: sum(own[name] for own in scores.values()))
    trained.run("tta", "--mode", "t3a@tuned=true", fold["choice"])
    np.testing.assert_array_equal(trained.npz("t3a@tuned=true")["probs"], trained.npz(fold["choice"])["probs"])


def test_a_headline_carries_its_own_caveat():
    import pandas as pd

    table = pd.DataFrame({"mode": ["plain", "auto"], "domain": "a", "seed": 1, "accuracy": [0.7, 0.8]})
    effect = {"mode": "auto", "n": 1, "mean": 0.1, "p": 0.1, "ci_low": -1.3, "ci_high": 1.6, "significant": False}
    first = findings.finding(table, [effect], "plain", "Another warning.")["text"].partition(". ")[0]
    assert "perhaps by chance" in first and "too few" in first and "won" not in first and "130" not in first


def test_the_plan_counts_the_tuning(tmp_path):
    plan = "run_all", "PACS", "--preset", "cpu", "--out", tmp_path, "--plan"
    assert "for each of 4 folds, 4 trials of up to 1 epochs" in attempt(*plan).out
    assert "Tuning" not in attempt(*plan, "--no-tune").out


@pytest.mark.parametrize("mode", ["t3a@stream=by_class", "t3a@tuned=true"])
def test_what_needs_folds_and_labels_is_refused_elsewhere(trained, mode):
    with pytest.raises(UserError, match="are for tta.py"):
        Predictor(trained.folder / RUN, mode)
