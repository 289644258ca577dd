"""auto's steps, the verdict on a site, and what a few labels add."""

import csv
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose
from PIL import Image
from scipy import stats
from support import make_dataset
from test_predict import Site

from styledg import Predictor, auto, evidence
from styledg.banks import Profile
from styledg.labels import certify, interval
from styledg.verdict import collapsed


@pytest.fixture
def site(trained, tmp_path):
    make_dataset(trained.data, ["snow"], count=40, seed=3)
    return Site(trained, tmp_path / "site")


def clusters(sizes, noise=0.25):
    """Embeddings by class, and predictions that are often wrong."""
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    z = F.normalize(F.one_hot(labels, 16) + noise * torch.randn(len(labels), 16), dim=1)
    return labels, z, (1.5 * F.one_hot(labels, len(sizes)) + torch.randn(len(labels), len(sizes))).softmax(1)


def test_smoothing_is_label_spreading(monkeypatch):
    monkeypatch.setattr(auto, "ROUNDS", 100)
    monkeypatch.setattr(auto, "CHUNK", 7)
    labels, z, probs = clusters([20, 20, 20])
    cosines = (z @ z.T).numpy()
    weights = np.maximum(cosines - np.sort(cosines)[:, -7, None], 0)
    expected = 0.2 * np.linalg.solve(np.eye(60) - 0.8 * weights / weights.sum(1, keepdims=True), probs.numpy())
    assert_allclose(auto.Spread.fit(probs, z, 6, 0.8)(probs, z), expected, atol=1e-4)
    assert (expected.argmax(1) == labels.numpy()).sum() > (probs.argmax(1) == labels).sum()


def test_known_shares_undo_a_bias_and_exclude_absent_classes():
    _, z, probs = clusters([700, 300, 0])
    biased = F.normalize(probs * torch.tensor([1, 9, 3]), p=1)
    shifted = auto.Shift.fit(biased, torch.tensor([0.7, 0.3, 0]))(biased, z)
    assert_allclose(shifted.mean(0), [0.7, 0.3, 0], atol=0.01)
    assert not shifted[:, 2].any()


def test_the_temperature_is_found_again():
    logits = 2 * torch.randn(5000, 4)
    labels = torch.distributions.Categorical(logits=logits).sample()
    assert auto.Temper.fit((3 * logits).softmax(1), labels).power == pytest.approx(1 / 3, rel=0.1)


def test_a_new_style_is_not_unfamiliar_but_new_content_is():
    labels, z, _ = clusters([200, 200], 0.1)
    profile = Profile(labels.bincount(), z[::2], {"embedding": z[1::2]}, labels[1::2])
    restyled = clusters([100, 100], 0.1)[1] + F.one_hot(torch.tensor(9), 16)
    marked = evidence.unfamiliar({"embedding": torch.cat([restyled, torch.eye(16)[4:14]])}, profile)
    assert marked[200:].all() and marked[:200].float().mean() < 0.1


@pytest.mark.parametrize(
    ("here", "there", "expected"),
    [
        ([100, 0], [50, 50], True),
        ([100, 0], [95, 5], True),
        ([94, 6], [95, 5], False),
        ([3, 0], [50, 50], False),
        ([60, 40, 0, 0], [25] * 4, True),
        ([1] * 20 + [0] * 80, [10] * 100, False),
    ],
)
def test_collapse(here, there, expected):
    assert collapsed({"class_counts": dict(enumerate(here)), "source_class_counts": dict(enumerate(there))}) == expected


def test_intervals_are_clopper_and_pearsons():
    for right in (0, 31, 40):
        assert interval(right, 40, 0.9) == pytest.approx(tuple(stats.binomtest(right, 40).proportion_ci(0.9)))


@pytest.mark.parametrize("worst", [0.11, 0.25, 0.6])
def test_a_promise_holds_as_often_as_it_says(worst):
    rng = np.random.default_rng(0)
    wrong = rng.random(800) < np.linspace(0, worst, 800) * np.linspace(0, 2, 800)
    held, accepted = [], []
    for _ in range(200):
        ranks = rng.permutation(800)[:300]
        accepted.append(certify(ranks, wrong[ranks], 800, 0.1, 0.9)["accepted"])
        rest = np.setdiff1d(np.arange(accepted[-1]), ranks)
        held.append(wrong[rest].sum() <= 0.1 * len(rest))
    assert np.mean(held) >= 0.9 and max(accepted) > 0


def test_too_few_labels_get_a_number_and_a_poor_model_gets_none():
    def advice(count, wrong):
        return certify(np.arange(count) * (1000 // count), np.resize(wrong, count), 1000, 0.05, 0.95)

    more = advice(40, [False])["more_labels"]
    assert 19 <= more <= 30 and advice(40 + more, [False])["accepted"] == 1000  # 0.95 ** 59 is just under 0.05
    assert (advice(200, [True, False])["accepted"], advice(200, [True, False])["more_labels"]) == (0, None)


def test_blend_is_the_mean_of_plain_and_two_restylings(trained):
    trained.run("tta", "--mode", "blend", "single_0", "single_1")
    restyled = [trained.npz(f"single_{stage}")["source_probs"].mean(0) for stage in (0, 1)]
    assert_allclose(
        trained.npz("blend")["probs"], np.mean([trained.npz("blend")["plain_probs"], *restyled], 0), atol=1e-6
    )


def test_no_target_label_reaches_a_prediction(trained):
    names = ["auto", "smooth", "prototypes", "auto@class_shares=source"]
    trained.run("tta", "--mode", *names)
    before = {name: trained.npz(name) for name in names}
    for number, path in enumerate(sorted(trained.data.glob("snow/*/*"))):
        path.rename(trained.data / "snow" / ("bar", "dot", "pole")[number * number % 3] / path.name)
    trained.run("tta", "--mode", *names, "--overwrite")
    for name in names:
        first, second = (
            {p.split("/")[2]: list(row) for p, row in zip(s["paths"], s["probs"])}
            for s in (before[name], trained.npz(name))
        )
        assert first == second


def test_the_verdict_and_its_page(site):
    for number in range(4):
        noise = np.random.default_rng(number).integers(0, 2, (24, 24, 3), np.uint8) * 255
        Image.fromarray(noise).save(site.images / f"<b>noise{number}.png")
    rows, record = site.predict(), site.record()
    marked = [row for row in rows if row["unfamiliar"] == "1"]
    assert sum("noise" in row["path"] for row in marked) == 4 and len(marked) < len(rows) / 4
    assert [row for row in rows if row["review"] == "1"] == marked and record["auto"]["probed"] == 124 - len(marked)
    assert record["class_counts"] == {k: sum(row["prediction"] == k for row in rows) for k in ("bar", "dot", "pole")}
    assert record["source_class_counts"] == {"bar": 18, "dot": 18, "pole": 18}
    assert record["estimated_accuracy"] == pytest.approx(
        np.mean([float(r["confidence"]) for r in rows if r not in marked])
    )
    page = site.csv.with_name("out.csv.html").read_text()
    assert (
        "Estimated accuracy" in page
        and "&lt;b&gt;noise0" in page
        and page.count('src="data:') == 24 + min(24, len(marked))
    )


def test_one_image_and_one_class(site):
    assert "collapsed" in site.attempt("--images", site.images / "bar", "--class-shares", "bar=1").out
    (one := site.images.parent / "one").mkdir()
    shutil.copy(site.images / "dot/1_0.png", one)
    assert len(site.predict("--images", one)) == 1 and "smooth" not in site.record()["auto"]["choice"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--class-shares", "cat=0.5"], "names cat"),
        (["--class-shares", "bar=0.7", "dot=0.7"], "add up to 1.4"),
        (["--class-shares", "bar=-1"], "dog=0.9"),
        (["--class-shares", "balanced", "--mode", "plain"], "no effect"),
        (["--max-error", "0.1"], "needs --labels"),
    ],
)
def test_wrong_flags(site, flags, words):
    assert words in site.attempt(*flags).error


def labelled(site, count, label=lambda path: path.split("/")[0]):
    """The sample, filled in and saved as a spreadsheet does it."""
    site.predict("--sample", table := site.csv.with_name(f"sample{count}.csv"), "--sample-size", count)
    paths = [row["path"] for row in csv.DictReader(table.read_text().splitlines())]
    lines = ["Path;Label", *(f"{path.replace('/', chr(92))};{label(path).upper()} " for path in paths), ";"]
    table.write_text("\r\n".join(lines), encoding="utf-8-sig")
    return table, paths


@pytest.mark.parametrize("mode", ["auto", "t3a"])
def test_labels_teach_what_the_site_calls_things(site, mode):
    def label(path):  # another mapping than the model's, so that only the labels can explain a gain
        return {"bar": "dot", "dot": "dot", "pole": "pole"}[path.split("/")[0]]

    table, paths = labelled(site, 40, label)
    before, after = (site.predict("--mode", mode, *flags) for flags in ((), ("--labels", table)))
    unfamiliar = {row["path"] for row in after if row["unfamiliar"] == "1"}  # the sample does not stand for them
    assert ("says nothing of them" in site.record()["verdict"]) == bool(unfamiliar)
    first, second = (
        np.mean([r["prediction"] == label(r["path"]) for r in rows if r["path"] not in {*paths, *unfamiliar}])
        for rows in (before, after)
    )
    measured = site.record()["measured"]
    assert second > first + 0.1 and measured["low"] <= second <= measured["high"] and measured["labels"] == 40
    assert {row["path"] for row in after if row["labelled"] == "1"} == set(paths)
    assert "may hold labels" in site.attempt("--sample", table, "--overwrite").error


def test_the_measured_accuracy_is_not_that_of_labels_learnt_by_heart(site):
    coin = np.random.default_rng(0)
    site.predict("--labels", labelled(site, 60, lambda path: coin.choice(["bar", "dot", "pole"]))[0])
    assert site.record()["measured"]["accuracy"] < 0.55


def test_labels_that_certify_fit_nothing(site):
    table, paths = labelled(site, 40)
    first = site.predict("--labels", table, "--max-error", "0.5")
    record = site.record()
    fitted = record["measured"]["fitted"]
    assert fitted > 0 and record["certificate"]["labels"] == 40 - fitted and record["certificate"]["accepted"]
    table.write_text(
        "\n".join(["path,label", *(f"{p},{p.split('/')[0] if k < fitted else 'bar'}" for k, p in enumerate(paths))])
    )
    second = site.predict("--labels", table, "--max-error", "0.5")
    assert [r["p_bar"] for r in first if r["path"] not in paths] == [
        r["p_bar"] for r in second if r["path"] not in paths
    ]
    assert "not achievable" in site.attempt("--labels", table, "--max-error", "0.01").out
    assert {
        row["review"] for row in site.predict("--labels", table, "--max-error", "0.01") if row["path"] not in paths
    } == {"1"}


@pytest.mark.parametrize(
    ("row", "words"), [("bar/none.png,bar", "line 2 (bar/none.png)"), ("bar/0_0.png,cat", "'cat' (line 2)")]
)
def test_unknown_paths_and_classes_are_named(site, row, words):
    (table := site.csv.with_name("labels.csv")).write_text(f"path,label\n{row}\n")
    assert words in site.attempt("--labels", table).error


@pytest.mark.parametrize("mode", ["plain", "auto"])
def test_the_predictor_takes_paths_and_images(site, mode):
    rows = site.predict("--mode", mode)
    paths, predictor = [site.images / row["path"] for row in rows], Predictor(site.run, mode)
    expected = [[float(row[f"p_{name}"]) for name in predictor.classes] for row in rows]
    assert_allclose(predictor([*paths[:5], *map(Image.open, paths[5:])]), expected, atol=1e-3)
