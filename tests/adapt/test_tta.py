"""The test-time modes against naive computations, and what may not influence them."""

import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from support import RUN, Project, make_dataset

from styledg import hooks, models
from styledg.adapt import banks, hoper, modes, protocol
from styledg.adapt.engine import Engine
from styledg.adapt.hoper import Prototypes, homeoscore
from styledg.data.streams import stream_order
from styledg.runtime import files

EVERY_KIND = ["plain", "single_1", "single_1+hoper", "single_0+t3a", "hoper", "hoper_unfiltered", "t3a"]
EVERY_KIND += ["tent", "bn", "nearest", "auto"]


@torch.no_grad()
def hooked_pass(model, x, changes):
    """The whole network, with a hook at each stage of `changes`: (pooled features, probabilities)."""
    handles = [
        getattr(model, f"layer{stage + 1}").register_forward_hook(lambda m, i, y, change=change: change(y))
        for stage, change in changes.items()
    ]
    features = model.stages(x).mean((2, 3))
    for handle in handles:
        handle.remove()
    return features.numpy(), model.fc(features).softmax(1).numpy()


def toward(mean, std, strength=1.0):
    def change(x):
        mu, sigma = x.mean((2, 3), keepdim=True), x.std((2, 3), correction=0, keepdim=True)
        new_mu = strength * mean[..., None, None] + (1 - strength) * mu
        new_sigma = strength * std[..., None, None] + (1 - strength) * sigma
        return (x - mu) / (sigma + 1e-6) * new_sigma + new_mu

    return change


def naive_style(model, bank, x, style, strength=1.0):
    def vector(part, stage, source):
        if style != "average":
            return bank[part][stage][source]
        width = bank[part][0].shape[1]
        aligned = [np.interp(np.linspace(0, s.shape[1] - 1, width), range(s.shape[1]), s[source]) for s in bank[part]]
        return torch.tensor(np.resize(np.mean(aligned, 0), bank[part][stage].shape[1])).float()

    stages = range(4) if style == "average" else [int(stage) for stage in style.split("_")[1:]]
    passes = [
        hooked_pass(
            model, x, {k: toward(vector("mean", k, source), vector("std", k, source), strength) for k in stages}
        )
        for source in range(len(bank["domains"]))
    ]
    return tuple(np.stack(part) for part in zip(*passes))


def naive_bank(head, queries, entries, pseudo, stable, order, capacity):
    """Keeps everything, and sorts anew for each image."""
    kept, probs = [[(np.inf, row / np.linalg.norm(row))] for row in head], np.zeros_like(pseudo)
    for i in order:
        means = np.array([np.mean([v for _, v in sorted(own, key=lambda e: e[0])[:capacity]], 0) for own in kept])
        cosines = means @ queries[i] / np.linalg.norm(means, axis=1) / np.linalg.norm(queries[i])
        probs[i] = np.exp(cosines) / np.exp(cosines).sum()
        if stable[i]:
            entropy = -(pseudo[i] * np.log(pseudo[i])).sum()
            kept[pseudo[i].argmax()].append((entropy, entries[i] / np.linalg.norm(entries[i])))
    return probs


def stream(project, paths):
    return stream_order([files.file_digest(project.data / path) for path in paths], 42)


@pytest.mark.parametrize("strength", [1.0, 0.4])
def test_all_eleven_modes_equal_a_hook_per_pass(trained, strength):
    printed = trained.run("tta", "--mode", "all", "selective_0_1_2", "--strength", strength).out
    model, bank, suffix = trained.model(), trained.pth("bank"), "@strength=0.4" * (strength != 1)
    assert len(modes.ELEVEN) == 11 and (modes.CONSTANT_NOTE in printed) == (strength == 1)
    for style in [*modes.ELEVEN, "selective_0_1_2"]:
        saved, summary = trained.npz(style + suffix), trained.json(f"tta/{style}{suffix}")
        x, labels = trained.inputs(saved["paths"]), saved["labels"]
        plain, restyled = hooked_pass(model, x, {})[1], naive_style(model, bank, x, style, strength)[1]
        final = np.mean([plain, *restyled], 0)
        assert_allclose(saved["source_probs"], restyled, atol=2e-4, err_msg=style)
        assert_allclose(saved["plain_probs"], plain, atol=1e-5)
        assert_allclose(saved["probs"], final, atol=2e-4)
        assert_allclose(saved["uncertainty"], restyled.var(0).sum(1), atol=2e-4)
        assert saved["classes"][labels].tolist() == [path.split("/")[1] for path in saved["paths"]]
        assert summary["accuracy"] == np.mean(final.argmax(1) == labels)
        assert summary["restyled_accuracy"] == np.mean(restyled.mean(0).argmax(1) == labels)
        assert summary["mean_source_accuracy"] == pytest.approx(np.mean(restyled.argmax(2) == labels))


def test_modes_share_prefixes_and_constants_cost_nothing(trained):
    cpu = torch.device("cpu")
    checkpoint = models.load_checkpoint(trained.folder / RUN / "model.pth", cpu)
    engine, calls = Engine(checkpoint, banks.load(trained.folder / RUN, cpu, ""), "fp32"), []
    for stage in range(4):
        getattr(engine.folded, f"layer{stage + 1}").register_forward_hook(lambda *_, s=stage: calls.append(s))
    methods = {name: modes.parse(name).method(engine.trained) for name in modes.ELEVEN}
    protocol.drive(engine, methods, [(torch.zeros(2, 72, 72, 3, dtype=torch.uint8), None)])
    # Plain, and for three sources each distinct set of earlier restylings: {0}; {0}, {1}, {0, 1}; all six.
    assert [calls.count(stage) for stage in range(4)] == [1, 1 + 3, 1 + 3 * 3, 1 + 3 * 6]


def test_labels_change_neither_predictions_nor_uncertainty(trained):
    trained.run("tta", "--mode", *EVERY_KIND, "--batch-size", "7")
    names = [path.stem for path in (trained.folder / RUN / "tta").glob("*.npz")]
    before, rng = {name: trained.npz(name) for name in names}, np.random.default_rng(0)
    for path in sorted(trained.data.glob("snow/*/*.png")):
        path.rename(trained.data / "snow" / rng.choice(["bar", "dot", "pole"]) / path.name)
    assert "target images" in trained.attempt("tta", "--mode", "plain").error
    trained.run("tta", "--mode", *EVERY_KIND, "--batch-size", "7", "--overwrite")
    assert len(names) == len(EVERY_KIND)
    for name in names:
        old, new = before[name], trained.npz(name)
        rows = [np.argsort([path.split("/")[2] for path in saved["paths"]]) for saved in (old, new)]
        assert (old["labels"][rows[0]] != new["labels"][rows[1]]).any()
        for key in ("probs", "uncertainty"):
            assert np.array_equal(old[key][rows[0]], new[key][rows[1]]), (name, key)


def test_eq9_homeoscore():
    assert_allclose(homeoscore(np.array([[0.7, 0.2, 0.1]]), np.array([[0.4, 0.6, 0.0]])), [0.26**0.5])


def test_eq10_and_eq11_by_hand():
    bank, query = Prototypes(np.array([[2.0, 0], [0, 5]]), capacity=2), np.array([3.0, 4])
    assert_allclose(bank.predict(query), [0.4502, 0.5498], atol=1e-4)  # cosines 0.6 and 0.8
    bank.admit(np.array([0.0, 9]), 0, entropy=0.5)
    assert_allclose(bank.predict(query), [0.5473, 0.4527], atol=1e-4)  # (1, 1) / sqrt 2: 0.9899
    bank.admit(np.array([0.0, 1]), 0, entropy=0.1)  # full: the head's row goes
    assert_allclose(bank.predict(query), [0.5, 0.5])
    bank.admit(np.array([-1.0, 0]), 0, entropy=0.9)  # worse than both, so it does not stay
    assert_allclose(bank.predict(query), [0.5, 0.5])


def test_the_bank_is_bounded_and_a_class_that_never_enters_can_be_predicted():
    bank, rng = Prototypes(np.eye(3), capacity=5), np.random.default_rng(0)
    for _ in range(300):
        bank.admit(rng.random(3) * [1, 1, 0], rng.integers(2), rng.random())
    assert [len(own) for own in bank.entries] == [5, 5, 1]
    assert bank.predict(np.array([0.1, 0.1, 1])).argmax() == 2


def test_the_prototype_modes_equal_a_naive_bank(trained):
    trained.run("tta", "--mode", "hoper")
    threshold = round(float(np.median(trained.npz("hoper")["homeoscore"])), 5)
    names = [f"hoper@capacity=3@threshold={threshold}", "hoper_unfiltered@capacity=3", "t3a@capacity=3"]
    names += ["single_1+t3a@capacity=3", "single_1+hoper@capacity=3@threshold=0.05"]
    trained.run("tta", "--mode", *names)
    model, saved = trained.model(), trained.npz("hoper")
    x, everything = trained.inputs(saved["paths"]), np.ones(24, bool)
    with torch.no_grad():
        logits = torch.einsum("bchw,kc->bkhw", model.stages(x), model.fc.weight) + model.fc.bias[:, None, None]
    g, p = hooked_pass(model, x, {})
    g2, p2 = hooked_pass(model, x, {0: lambda y: hooks.causal_perturbation(y, hooks.entropy_mask(logits), 0.5, 0.25)})
    features, restyled = naive_style(model, trained.pth("bank"), x, "single_1")
    mean, pseudo, agree = features.mean(0), restyled.mean(0), (restyled.argmax(2) == p.argmax(1)).all(0)
    cases = [
        (g, g2, p2, (p.argmax(1) == p2.argmax(1)) & (np.linalg.norm(p - p2, axis=1) < threshold)),
        (g, g2, p2, everything),
        (g, g, p, everything),
        (mean, mean, pseudo, agree),
        (mean, mean, pseudo, agree & (np.linalg.norm(p - pseudo, axis=1) < 0.05)),
    ]
    assert 0 < cases[0][3].sum() < 24
    for name, case in zip(names, cases):
        expected = naive_bank(model.fc.weight.detach().numpy(), *case, stream(trained, saved["paths"]), 3)
        assert_allclose(trained.npz(name)["probs"], expected, atol=1e-4, err_msg=name)
        summary, right = trained.json(f"tta/{name}"), (case[2].argmax(1) == saved["labels"])[case[3]]
        assert summary["admitted_share"] == case[3].mean()
        assert summary["admitted_accuracy"] == (pytest.approx(right.mean()) if len(right) else None)


def test_an_entropy_limit_keeps_images_out(trained):
    trained.run("tta", "--mode", "t3a", "t3a@entropy_limit=0")
    assert [trained.json(f"tta/{name}")["admitted_share"] for name in ("t3a", "t3a@entropy_limit=0")] == [1, 0]


@pytest.mark.parametrize("mode", ["hoper", "single_1+hoper", "auto"])
def test_the_batch_size_does_not_matter(trained, mode):
    make_dataset(trained.data, ["snow"], count=25, seed=3)
    names = [f"{mode}@batch_size={size}" for size in (1, 7, 64)]
    trained.run("tta", "--mode", *names)
    for name in names[1:]:
        assert_allclose(trained.npz(name)["probs"], trained.npz(names[0])["probs"], atol=1e-5)


def test_streams_are_shuffled_by_the_seed():
    contents = [f"{index:03d}" for index in range(50)]
    first, second = stream_order(contents, 1), stream_order(contents, 2)
    assert sorted(first) == list(range(50)) != first != second


def test_bn_and_tent_equal_a_plain_loop(trained):
    trained.run("tta", "--mode", "bn", "tent", "--batch-size", "8")
    for name, lr in (("bn", 0), ("tent", 1e-3)):
        saved, model = trained.npz(f"{name}@batch_size=8"), trained.model().train()
        norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
        optimizer = torch.optim.Adam([value for norm in norms for value in norm.parameters()], lr)
        for rows in np.reshape(stream(trained, saved["paths"]), (3, 8)):
            probs = model(trained.inputs(saved["paths"][rows])).softmax(1)
            assert_allclose(saved["probs"][rows], probs.detach(), atol=5e-4)
            optimizer.zero_grad()
            torch.special.entr(probs).sum(1).mean().backward()
            optimizer.step()
    assert not np.allclose(*(trained.npz(f"{name}@batch_size=8")["probs"] for name in ("bn", "tent")), atol=1e-3)


def test_tent_leaves_the_next_runs_model_untouched(trained):
    alone = Project(trained.data, shutil.copytree(trained.out, trained.out.with_name("alone")))
    alone.run("tta", "--mode", "bn", "hoper")
    checkpoint = (trained.folder / RUN / "model.pth").read_bytes()
    trained.run("tta", "--mode", "tent@lr=0.1@batch_size=4", "tent@lr=0.1", "bn", "hoper")
    assert checkpoint == (trained.folder / RUN / "model.pth").read_bytes()
    assert all(np.array_equal(trained.npz(name)["probs"], alone.npz(name)["probs"]) for name in ("bn", "hoper"))


def test_nearest_restyles_far_images_only(trained):
    near = Image.open(trained.data / trained.json("train")["train_files"][0]).rotate(90)
    near.save(trained.data / "snow/bar/near.png")
    trained.run("tta", "--mode", "nearest@quantile=1")
    saved, bank, model = trained.npz("nearest@quantile=1"), trained.pth("bank"), trained.model()

    def distances(paths):
        x = model.stages(trained.inputs(paths), last=1).detach()
        styles = torch.cat([x.mean((2, 3)), x.std((2, 3), correction=0)], 1)
        return torch.cdist(styles, torch.cat([bank["mean"][1], bank["std"][1]], 1)).min(1)

    distance, source = distances(saved["paths"])
    far, x = (distance > distances(trained.json("train")["val_files"])[0].max()).numpy(), trained.inputs(saved["paths"])
    restyled = hooked_pass(model, x, {1: toward(bank["mean"][1][source], bank["std"][1][source])})[1]
    assert far.any() and not far.all()
    assert_allclose(saved["probs"], np.where(far[:, None], restyled, saved["plain_probs"]), atol=1e-4)


def test_every_mode_runs_on_every_method(project):
    methods = ["--method", *list(hooks.METHODS)[1:]]
    project.train(*methods, "--epochs", "1")
    project.run("extract_stats", *methods)
    project.run("tta", *methods, "--mode", *EVERY_KIND)
    for method in methods[1:]:
        run = f"{method}/snow/seed42"
        model, saved = project.model(run), {mode: project.npz(mode, run) for mode in EVERY_KIND}
        x = project.inputs(saved["plain"]["paths"])
        assert_allclose(saved["plain"]["probs"], hooked_pass(model, x, {})[1], atol=1e-5)  # the method is off
        restyled = naive_style(model, project.pth("bank", run), x, "single_1")[1]
        assert_allclose(saved["single_1"]["source_probs"], restyled, atol=2e-4)
        for mode in EVERY_KIND:
            assert_allclose(saved[mode]["probs"].sum(1), 1, atol=1e-5)
        for mode in ("single_1+hoper", "single_0+t3a", "hoper", "hoper_unfiltered", "t3a", "tent", "bn"):
            assert not np.allclose(saved[mode]["probs"], saved["plain"]["probs"], atol=1e-4), (method, mode)


def test_variants_have_their_own_files_and_edited_defaults_are_noticed(trained, monkeypatch):
    trained.run("tta", "--mode", "hoper")
    trained.run("tta", "--mode", "hoper", "--patch-ratio", "0.5")
    assert not np.array_equal(trained.npz("hoper")["homeoscore"], trained.npz("hoper@patch_ratio=0.5")["homeoscore"])
    assert "0 to run" in trained.run("tta", "--mode", "hoper@patch_ratio=0.50").out
    monkeypatch.setattr(hoper.HoPer.__dataclass_fields__["lam"], "default", 0.9)
    assert "lam: 0.5 -> 0.9" in trained.attempt("tta", "--mode", "hoper").error


def test_classes_that_only_the_target_has_count_as_errors(trained):
    make_dataset(trained.data, ["snow"], ["arc"], count=6, seed=4)
    assert "only snow has the classes arc" in trained.run("tta", "--mode", "single_1").err
    saved, summary = trained.npz("single_1"), trained.json("tta/single_1")
    hits = [saved["classes"][k] == path.split("/")[1] for k, path in zip(saved["probs"].argmax(1), saved["paths"])]
    assert (summary["n"], summary["unseen_classes"], summary["accuracy"]) == (30, ["arc"], np.mean(hits))


def test_with_one_source_the_uncertainty_is_one_minus_the_top(project):
    for domain in ("dusk", "fog"):
        shutil.rmtree(project.data / domain)
    project.train()
    project.run("extract_stats")
    project.run("tta", "--mode", "single_1", "auto")
    saved = project.npz("single_1")
    assert_allclose(saved["uncertainty"], 1 - saved["probs"].max(1), atol=1e-6)


def test_reduced_precision_stays_close(trained):
    trained.run("tta", "--mode", *EVERY_KIND)
    exact = {mode: trained.npz(mode)["probs"] for mode in EVERY_KIND}
    trained.run("tta", "--mode", *EVERY_KIND, "--precision", "bf16", "--overwrite")
    for mode in EVERY_KIND:
        probs = trained.npz(mode)["probs"]
        assert 0 < np.median(np.abs(probs - exact[mode]).max(1)) < 0.02, mode
        assert_allclose(probs.sum(1), 1, atol=1e-5, err_msg=mode)  # a head in 16 bits would be off by 1e-3
    assert np.abs(trained.npz("single_1")["probs"] - exact["single_1"]).max() < 0.05


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--mode", "single_4"], "single_K"),
        (["--mode", "selective_1_0"], "rising"),
        (["--mode", "hoper", "--strength", "0.5"], "no effect"),
        (["--mode", "single_1", "--strength", "2"], "from 0 to 1"),
        (["--mode", "hoper@patch_ratio=0.3"], "1/n"),
    ],
)
def test_wrong_modes_get_the_fix(trained, flags, words):
    assert words in trained.attempt("tta", *flags).error


def test_t3a_original_follows_its_authors_algorithm(trained):
    trained.run("tta", "--mode", name := "t3a_original@batch_size=5@capacity=3")
    saved, model = trained.npz(name), trained.model().requires_grad_(False)
    order = stream_order([files.file_digest(trained.data / path) for path in saved["paths"]], 42)
    features, supports = model.embed(model.stages(trained.inputs(saved["paths"][order]))), list(model.fc.weight)
    for start in range(0, 24, 5):
        by_class = {k: [] for k in range(3)}
        for z in supports + list(features[start : start + 5]):
            by_class[int(model.fc(z).argmax())].append(z)
        for own in by_class.values():
            own.sort(key=lambda z: float(torch.special.entr(model.fc(z).double().softmax(0)).sum()))
            del own[3:]
        supports = [z for own in by_class.values() for z in own]
        sums = torch.stack([sum((z / z.norm() for z in own), torch.zeros(128)) for own in by_class.values()])
        expected = (features[start : start + 5] @ (sums / sums.norm(dim=1, keepdim=True).clamp_min(1e-12)).T).softmax(1)
        assert_allclose(saved["probs"][order[start : start + 5]], expected, atol=1e-3)
