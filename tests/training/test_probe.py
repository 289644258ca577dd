"""The linear probe, the cache of its embeddings, and what fine-tuning from it adds to a recipe."""

import shutil
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import timm
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from support import RUN, Project, make_dataset, same_weights
from torch.testing import assert_close

from styledg import Predictor, extract_stats, models
from styledg.runtime import files, store
from styledg.runtime.errors import UserError
from styledg.training import optimisers
from styledg.training.inference import Inference
from styledg.training.learning import Learner
from styledg.training.logistic import Examples, fit_path
from styledg.training.probe import choose_penalty


@pytest.fixture
def vit(tmp_path):
    torch.save(timm.create_model("test_vit", img_size=48).state_dict(), tmp_path / "vit.pth")
    return "--backbone", "test_vit", "--weights", tmp_path / "vit.pth", "--image-size", "48", "--set", "views=false"


@pytest.fixture
def probe(project):
    project.preset = "probe"
    return project


@pytest.fixture
def passes(monkeypatch):
    """Images that went through each stage, but for the single blank ones that check a size."""
    counts, stages = Counter(), models.Backbone.stages

    def counting(self, x, first=-1, last=3):
        counts.update({stage: len(x) for stage in range(first, last + 1) if len(x) > 1})
        return stages(self, x, first, last)

    monkeypatch.setattr(models.Backbone, "stages", counting)
    return counts


def test_folds_seeds_and_stages_share_one_pass(probe, vit, passes, monkeypatch):
    monkeypatch.setattr("styledg.adapt.cost.measure", lambda *_: {})  # which goes around the cache on purpose
    probe.run("train", *vit, "--seed", "1", "2")
    probe.run("extract_stats")
    probe.run("tta", "--mode", "plain", "t3a", "auto")
    assert dict(passes) == dict.fromkeys(range(-1, 4), 96)


def test_each_method_gives_the_probe_another_head(probe, vit):
    methods = "baseline", "mixstyle@p=1", "enin@p=1", "dsu@p=1"
    probe.run("train", *vit, "--method", *methods, "--test-domain", "snow")
    heads = [probe.weights(f"{name}/snow/seed42")["fc.weight"] for name in methods]
    assert len({float(head.abs().sum()) for head in heads}) == 4


def test_cached_outputs_give_what_the_model_does(probe, vit, tmp_path, monkeypatch):
    probe.run("train", *vit, "--test-domain", "snow")
    probe.run("extract_stats")
    names = ["plain", "single_1", "single_3", "hoper", "nearest"]
    probe.run("tta", "--mode", *names)
    live = Project(probe.data, shutil.copytree(probe.out, tmp_path / "live"), "probe")
    monkeypatch.setattr(Inference, "open_cache", lambda *_: nullcontext())
    live.run("extract_stats", "--overwrite")
    live.run("tta", "--mode", *names, "--overwrite")
    assert_close(live.pth("bank")["std"], probe.pth("bank")["std"])
    for name in names:
        assert_allclose(live.npz(name)["probs"], probe.npz(name)["probs"], atol=1e-4)


def test_a_fine_tuned_probe_pays_for_its_last_stages_styles_only_when_a_mode_reads_them(
    probe, vit, passes, monkeypatch
):
    probe.preset = "dino"
    probe.run("train", *vit, "--test-domain", "snow")
    monkeypatch.setattr(extract_stats, "COSTLY_REFERENCES", 10)
    passes.clear()
    probe.run("extract_stats")
    assert passes[0] == 10 + len(probe.json("train")["val_files"])
    assert len(probe.pth("bank")["mean"]) == 3
    probe.run("tta", "--mode", "auto")
    probe.run("tta", "--mode", *(names := ["single_2", "single_3", "nearest@stage=3"]))
    assert "0 to run" in probe.run("tta", "--mode", "auto").out
    with pytest.raises(UserError, match="ends before stage 3"):
        Predictor(probe.folder / RUN, "single_3")
    lean = [probe.npz(name)["probs"] for name in names]
    probe.run("extract_stats", "--last-stage", "--overwrite")
    assert Predictor(probe.folder / RUN, "single_3")(probe.data / "snow/bar/0_0.png").shape == (1, 3)
    probe.run("tta", "--mode", *names, "--overwrite")
    assert_allclose(lean, [probe.npz(name)["probs"] for name in names], atol=1e-4)


def test_the_key_follows_content_weights_size_and_precision(probe, vit, passes):
    def computed(*flags):
        passes.clear()
        probe.run("train", *vit, "--test-domain", "snow", "--overwrite", *flags)
        return passes[-1]

    assert (computed(), computed()) == (72, 0)
    (probe.data / "fog/bar/0_0.png").rename(probe.data / "fog/bar/renamed.png")
    make_dataset(probe.data, ["noon"], ["bar"], count=2, seed=7)
    assert (computed(), computed("--image-size", "32"), computed("--set", "precision=bf16")) == (2, 72, 72)
    torch.save(timm.create_model("test_vit", img_size=48).state_dict(), vit[3])
    assert computed() == 72


def test_an_interrupted_or_damaged_cache_loses_only_its_last_shard(probe, vit, passes, monkeypatch):
    monkeypatch.setattr(store, "SHARD", 24)
    monkeypatch.setattr("styledg.training.inference.inference_batch_size", lambda *_: 8)
    write_json = files.write_json

    def interrupt(path, content):
        if passes[-1] > 48:
            raise KeyboardInterrupt
        write_json(path, content)

    def computed():
        passes.clear()
        probe.run("train", *vit, "--test-domain", "snow", "--overwrite")
        return passes[-1]

    with monkeypatch.context() as patch:
        patch.setattr(files, "write_json", interrupt)
        assert probe.attempt("train", *vit, "--test-domain", "snow").code == 130
    assert computed() == 24
    before = probe.weights()
    shard = next(probe.out.glob(".cache/outputs/*/*.json")).with_suffix(".rows")
    shard.write_bytes(shard.read_bytes()[:-9])
    assert computed() == 24
    assert same_weights(probe.weights(), before)


def clusters(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 3
    return Examples(
        torch.randn(count, 5, generator=generator) + torch.eye(5)[labels] + 2, labels, torch.ones(count), 0 * labels
    )


@pytest.mark.parametrize("count", [9, 3000])
def test_the_head_is_scikit_learns_optimum(count):
    examples = clusters(count)
    examples.weights[examples.labels == 0] = 3
    x = examples.embeddings.double().numpy()
    scale = np.sqrt((x**2).sum(1).mean())
    reference = LogisticRegression(C=1 / 0.1, tol=1e-10, max_iter=5000).fit(
        x / scale, examples.labels, examples.weights.numpy()
    )
    (head,) = fit_path(examples, 3, (0.1,))
    assert_allclose(
        (examples.embeddings @ head.weight.T + head.bias).softmax(1), reference.predict_proba(x / scale), atol=2e-3
    )


def test_the_penalty_is_chosen_on_a_source_that_the_fit_has_not_seen():
    """A faint feature gives the class away without noise, but with another sign in each source."""
    labels, sources = torch.arange(400) % 2, torch.arange(400) // 200
    side = 2.0 * labels - 1
    x = torch.stack([side + 0.7 * torch.randn(400), 0.03 * side * (2 * sources - 1)], 1)
    examples = Examples(x, labels, torch.ones(400), sources)
    across, _ = choose_penalty(examples, examples, 2)
    within, _ = choose_penalty(examples[sources == 0], examples[sources == 0], 2)
    assert across >= 0.3 and within <= 0.03


def test_one_source_keeps_the_penalty_nearest_to_the_usual_one_of_an_edited_list(monkeypatch):
    monkeypatch.setattr("styledg.training.probe.PENALTIES", (5.0, 0.2, 0.002))
    labels = torch.arange(40) % 2
    examples = Examples(torch.eye(2)[labels], labels, torch.ones(40), torch.zeros(40).long())
    assert choose_penalty(examples, examples, 2) == (0.2, pytest.approx([1, 1, 1]))


def test_the_probe_ignores_its_target_and_has_nothing_to_tune(probe, vit, tmp_path):
    flags = (*vit, "--test-domain", "snow")
    assert "Nothing to search" in probe.run("tune", *flags).out
    assert "lr: no effect" in probe.run("train", *flags, "--config", "tuned", "--lr", "0.1").err
    assert probe.json("train")["probe"]["chosen_on"] == "held-out sources" and probe.json("train")["tuning"] is None
    shutil.rmtree(probe.data / "snow")
    make_dataset(probe.data, ["snow"], count=2, seed=9)
    again = Project(probe.data, tmp_path / "again", "probe")
    again.run("train", *flags, "--method", "baseline", "mixup")
    assert same_weights(probe.weights(), again.weights())
    assert not same_weights(probe.weights(), again.weights("mixup/snow/seed42"))


def test_dino_starts_from_the_probe_and_trains_the_last_stage_alone(probe, vit):
    dino, flags = Project(probe.data, probe.out, "dino"), (*vit, "--test-domain", "snow")
    dino.run("train", *flags, "--lr", "1e-5")
    probe.run("train", *flags)
    start, end = probe.weights(), dino.weights()
    changed = {key for key in start if not torch.equal(start[key], end[key])}
    assert {".".join(key.split(".")[:3]) for key in changed if "blocks" in key} == {"body.blocks.4", "body.blocks.5"}
    assert_close(end["fc.weight"], probe.pth()["validated_head"]["weight"], atol=1e-3, rtol=0)
    assert not any("embed" in key or "token" in key for key in changed)


def test_the_kept_weights_are_the_moving_average_of_every_step(project, monkeypatch):
    seen, step = [], Learner.step

    def noting(self, *batch):
        state = self.model.state_dict()
        now = lambda: torch.cat([state["fc.bias"], state["bn1.running_mean"]])  # noqa: E731
        seen.extend([] if seen else [now()])
        loss = step(self, *batch)
        seen.append(now())
        return loss

    monkeypatch.setattr(Learner, "step", noting)
    project.train("--set", "average=0.5", "checkpoint=last")
    expected = seen[0]
    for value in seen[1:]:  # 14 steps, so it spans 7
        expected = expected + (value - expected) / 7
    assert_close(torch.cat([project.weights()["fc.bias"], project.weights()["bn1.running_mean"]]), expected)
    assert len(seen) == 15 and not torch.allclose(expected, seen[-1], atol=1e-3)


def test_an_average_goes_on_after_an_interruption(project, tmp_path, monkeypatch):
    flags, save = ("--epochs", "3", "--image-size", "32", "--set", "average=0.5", "checkpoint=last"), Learner.save
    project.train(*flags)
    broken = Project(project.data, tmp_path / "broken")

    def interrupt(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(Learner, "save", interrupt)
        broken.train(*flags)
    assert "going on" in broken.train(*flags).out and same_weights(broken.weights(RUN), project.weights())


def test_rates_fall_by_block_and_norms_are_spared_the_decay():
    model = models.Classifier("test_vit", 3)
    groups = optimisers.parameter_groups(model, 1.0, 10, layer_decay=0.5, decay_norms=False)
    of = {
        name: group for name, p in model.named_parameters() for group in groups if any(p is q for q in group["params"])
    }
    names = [
        "fc.weight",
        "body.norm.weight",
        "body.blocks.5.mlp.fc1.weight",
        "body.blocks.3.norm1.bias",
        "body.pos_embed",
    ]
    assert [of[name]["lr"] for name in names] == [10, 1, 1, 0.25, 0.5**6]
    assert [of[name].get("weight_decay") for name in names] == [None, 0, None, 0, 0]


def test_the_cache_tells_networks_apart_that_differ_only_in_their_arguments(project):
    flags = (
        "--test-domain",
        "snow",
        "--backbone",
        "test_vit",
        "--weights",
        "none",
        "--image-size",
        "32",
        "--overwrite",
    )
    probe = Project(project.data, project.out, "probe")
    for arguments in ("act_layer=gelu", "act_layer=relu"):
        probe.run("train", *flags, "--set", "views=false", f"backbone_args={arguments}")
    probe.run("tta", "--mode", "plain")
    saved, model = probe.npz("plain"), probe.model()
    direct = model(model.normalise(probe.pixels(saved["paths"], 32))).softmax(1)
    np.testing.assert_allclose(saved["probs"], direct.detach(), atol=1e-4)
