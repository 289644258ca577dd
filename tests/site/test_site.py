"""auto's steps, the verdict on a site, what a few labels add, and the site file."""

import pickle
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from PIL import Image
from site_support import accuracy, labelled, swapped
from support import make_dataset, run

from styledg import Predictor
from styledg.adapt import profiles
from styledg.adapt.profiles import Profile
from styledg.runtime.errors import UserError
from styledg.site import evidence
from styledg.site.labels import error_bound
from styledg.site.monitor import familiarity
from styledg.site.unlabelled import auto, second_reading, shares, smoothing


def clusters(sizes, noise=0.25):
    """Embeddings by class, and predictions that are often wrong."""
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    z = F.normalize(F.one_hot(labels, 16) + noise * torch.randn(len(labels), 16), dim=1)
    return labels, z, (1.5 * F.one_hot(labels, len(sizes)) + torch.randn(len(labels), len(sizes))).softmax(1)


def test_smoothing_is_label_spreading(monkeypatch):
    monkeypatch.setattr(smoothing, "ROUNDS", 100)
    monkeypatch.setattr(smoothing, "CHUNK", 7)
    truth, z, probs = clusters([20, 20, 20])
    cosines = (z @ z.T).numpy()
    weights = np.maximum(cosines - np.sort(cosines)[:, -7, None], 0)
    expected = 0.2 * np.linalg.solve(np.eye(60) - 0.8 * weights / weights.sum(1, keepdims=True), probs.numpy())
    assert_allclose(smoothing.spreading(probs, z, 5, 0.8)(probs, z), expected, atol=1e-4)
    assert (expected.argmax(1) == truth.numpy()).sum() > (probs.argmax(1) == truth).sum()


@given(st.lists(st.just(0) | st.integers(5, 60), min_size=2, max_size=6).filter(any), st.floats(0, 8))
def test_given_shares_are_the_ones_that_come_out(sizes, bias):
    torch.manual_seed(0)
    _, z, probs = clusters(sizes)
    biased = (probs.log() + bias * torch.randn(len(sizes))).softmax(1)
    step = shares.to_shares(biased, torch.tensor(sizes) / sum(sizes))
    assert_allclose(step(biased, z).argmax(1).bincount(minlength=len(sizes)), sizes, atol=1)


def test_the_temperature_is_found_again():
    logits = 2 * torch.randn(5000, 4)
    truth = torch.distributions.Categorical(logits=logits).sample()
    assert profiles.calibrating_temperature((3 * logits).softmax(1), truth) == pytest.approx(1 / 3, rel=0.1)


def test_a_new_style_is_not_unfamiliar_but_new_content_is():
    truth, z, _ = clusters([200, 200], 0.1)
    profile = Profile(truth.bincount(), z[::2], {"embedding": z[1::2]}, truth[1::2])
    restyled = clusters([100, 100], 0.1)[1] + F.one_hot(torch.tensor(9), 16)
    marked = familiarity.familiarity({"embedding": torch.cat([restyled, torch.eye(16)[4:14]])}, profile).unfamiliar
    assert marked[200:].all() and marked[:200].float().mean() < 0.1


def test_auto_does_not_drain_a_small_class_that_lies_inside_a_large_one():
    truth = torch.tensor([0, 1, 3, 4] * 150 + [2] * 20)
    z = F.normalize(F.one_hot(truth.where(truth != 2, 0), 128) + 0.05 * torch.randn(620, 128), dim=1)
    seen = {"embedding": z, "plain": (3.0 * F.one_hot(truth)).softmax(1)}
    rule = auto.Auto().adapt("plain", seen, None).rule
    assert "smooth" in rule.name and (rule(seen).argmax(1) == 2).sum() >= 16


@pytest.mark.parametrize(
    ("here", "there", "expected"),
    [
        ([100, 0], [50, 50], True),
        ([100, 0], [95, 5], True),
        ([94, 6], [95, 5], False),
        ([3, 0], [50, 50], False),
        ([60, 40, 0, 0], [25] * 4, True),
        ([150, 150, 100, 0], [25] * 4, True),
        ([1] * 20 + [0] * 80, [10] * 100, False),
    ],
)
def test_collapse(here, there, expected):
    predicted = torch.arange(len(here)).repeat_interleave(torch.tensor(here))
    profile = Profile(torch.tensor(there), None, {}, None)
    assert second_reading.has_collapsed(predicted, len(here), profile) == expected


@pytest.mark.parametrize("worst", [0.16, 0.3, 0.6])
def test_a_bound_holds_though_labels_are_added_until_it_is_met(worst):
    rng, held, accepted = np.random.default_rng(0), [], []
    wrong = rng.random(800) < np.linspace(0, worst, 800) * np.linspace(0, 2, 800)
    for _ in range(100):
        order = rng.permutation(800)
        for (size, _, risk), _ in zip(error_bound.planned_tests(0.1, 0.9), range(4)):
            if count := error_bound.certify(order[:size], wrong[order[:size]], 800, 0.1, risk):
                break
        rest = np.setdiff1d(np.arange(count), order[:size])
        held.append(wrong[rest].sum() <= 0.1 * len(rest))
        accepted.append(count)
    assert np.mean(held) >= 0.9 and max(accepted) > 0
    assert sum(risk for *_, risk in error_bound.planned_tests(0.1, 0.9)) <= 0.1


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


def test_blend_is_the_mean_of_plain_and_two_restylings(trained):
    trained.run("tta", "--mode", "blend", "single_0", "single_1")
    restyled = [trained.npz(f"single_{stage}")["source_probs"].mean(0) for stage in (0, 1)]
    mean, found = np.mean([trained.npz("blend")["plain_probs"], *restyled], 0), trained.npz("blend")["probs"]
    slopes = np.log(found[:, 0] / found[:, 1]) / np.log(mean[:, 0] / mean[:, 1])
    assert_allclose(slopes, np.median(slopes), rtol=1e-2)  # up to its calibration


def test_the_verdict_and_its_page(site):
    for number in range(4):
        noise = np.random.default_rng(number).integers(0, 2, (24, 24, 3), np.uint8) * 255
        Image.fromarray(noise).save(site.images / f"<b>noise{number}.png")
    rows, record = site.predict(), site.record()
    marked = [row for row in rows if row["unfamiliar"] == "1"]
    assert sum("noise" in row["path"] for row in marked) == 4 and len(marked) < len(rows) / 4
    assert all(row["review"] == "1" for row in marked) and record["auto"]["probed"] >= 124 - len(marked)
    assert record["class_counts"] == {k: sum(row["prediction"] == k for row in rows) for k in ("bar", "dot", "pole")}
    assert record["source_class_counts"] == {"bar": 18, "dot": 18, "pole": 18}
    page = site.csv.with_name("out.csv.html").read_text()
    assert page.index("Needs labels") < page.index("Next step") < page.index("Predicted: ") < page.index("<img")
    assert "&lt;b&gt;noise0" in page and page.count('src="data:') >= 24 + min(24, len(marked))


def test_without_labels_no_accuracy_is_promised_even_for_a_site_like_the_sources(site, tmp_path):
    outcome = site.attempt("--images", make_dataset(tmp_path / "near", ["dusk"], count=20) / "dusk")
    assert "accuracy is unknown" in outcome.out and "near the sources" not in outcome.out
    assert site.record()["accuracy_interval"] is site.record()["estimated_accuracy"] is None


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
        (["--sensitivity", "cat=0.9"], "names cat"),
        (["--sensitivity", "bar=0.99"], "needs 99 images"),
        (["--mode", "single_3"], "Try single_1"),
        (["--mode", "average"], "Try single_1"),
        (["--mode", "t3a", "--save-site", "nowhere.pth"], "cannot keep"),
    ],
)
def test_wrong_flags(site, flags, words):
    assert words in site.attempt(*flags).error


@pytest.mark.parametrize("mode", ["auto", "t3a"])
def test_labels_teach_what_the_site_calls_things_also_when_they_cannot_certify(site, mode):
    table, paths = labelled(site, 40, swapped)
    before, after = (site.predict("--mode", mode, *flags) for flags in ((), ("--labels", table)))
    first, second, measured = (
        accuracy(before, swapped, paths),
        accuracy(after, swapped, paths),
        site.record()["measured"],
    )
    assert second > first + 0.1 and measured["low"] <= second <= measured["high"] and measured["labels"] == 40
    assert {row["path"] for row in after if row["labelled"] == "1"} == set(paths)
    bounded = site.predict("--mode", mode, "--labels", table, "--max-error", "0.1")
    assert [row["prediction"] for row in bounded] == [row["prediction"] for row in after]
    assert {row["review"] for row in bounded if row["path"] not in paths} == {"1"}
    assert site.record()["certificate"]["more_labels"] == 40
    assert "may hold labels" in site.attempt("--sample", table, "--overwrite").error


def test_the_measured_accuracy_is_not_that_of_labels_learnt_by_heart(site):
    coin = np.random.default_rng(0)
    site.predict("--labels", labelled(site, 60, lambda path: coin.choice(["bar", "dot", "pole"]))[0])
    assert site.record()["measured"]["accuracy"] < 0.55


def test_labels_that_were_not_drawn_correct_but_measure_and_certify_nothing(site):
    rows = site.predict()
    table = site.csv.with_name("first.csv")
    table.write_text("\n".join(["path,label", *(f"{row['path']},{row['prediction']}" for row in rows[:45])]))
    assert sum(row["labelled"] == "1" for row in site.predict("--labels", table, "--max-error", "0.3")) == 45
    assert "measured" not in site.record() and not site.record()["certificate"]["accepted"]


@pytest.mark.parametrize("written", ["zebra", ""])
def test_a_class_that_the_model_lacks_counts_against_the_bound(site, written):
    said = {row["path"]: row["prediction"] for row in site.predict()}
    table, _ = labelled(site, 80, said.get)
    site.predict("--labels", table, "--max-error", "0.15")
    assert site.record()["certificate"]["accepted"]
    table.unlink()
    table, _ = labelled(site, 80, lambda path: written if path.endswith(("0.png", "5.png")) else said[path])
    site.predict("--labels", table, "--max-error", "0.15")
    assert not site.record()["certificate"]["accepted"] and site.record()["measured"]["low"] < 0.8


def test_a_bound_that_spares_only_labelled_images_is_none_and_costs_no_correction(site, monkeypatch):
    rows = site.predict()
    table, paths = labelled(site, 40, swapped)
    monkeypatch.setattr(error_bound, "certify", lambda ranks, *rest: 1)  # the surest image passes
    surest = min((row for row in rows if row["unfamiliar"] == "0"), key=lambda row: float(row["uncertainty"]))["path"]
    table.write_text(table.read_text("utf-8-sig") + f"\n{surest};{swapped(surest)}" * (surest not in paths))
    corrected = site.predict("--labels", table)
    bounded = site.predict("--labels", table, "--max-error", "0.1")
    assert [row["prediction"] for row in bounded] == [row["prediction"] for row in corrected]
    assert "not achievable" in site.record()["verdict"]


def test_shares_hold_after_labels_and_a_sensitivity_is_met(site):
    table, paths = labelled(site, 60)
    shared = table.with_name("shared.pth")
    rows = site.predict("--labels", table, "--class-shares", "bar=0.5", "dot=0.4", "--save-site", shared)
    assert site.record()["class_counts"] == Counter(row["prediction"] for row in rows)  # with the labels
    site.predict("--site", shared)
    assert list(site.record()["class_counts"].values()) == [60, 48, 12]
    rows = site.predict("--labels", table, "--sensitivity", "dot=0.9")
    point, rest = site.record()["operating_point"], [row for row in rows if row["path"] not in paths]
    assert all((row["prediction"] == "dot") >= (float(row["p_dot"]) >= point["threshold"]) for row in rest)
    recall = site.record()["measured"]["by_class"]["dot"]["recall"]
    assert point["rests_on"] == "labels"
    assert "judge what it finds by the interval's lower end" in site.record()["verdict"]
    assert (recall["value"], recall["low"]) == (1, point["proven"])
    assert point["more_for_proof"] >= 53 - point["n"]
    site.predict("--labels", table, "--sensitivity", "dot=0.9", "--save-site", kept := table.with_suffix(".pth"))
    answers = Predictor(site.run, site=kept).classify([site.images / row["path"] for row in rest])
    assert [one["prediction"] for one in answers] == [row["prediction"] for row in rest]
    assert "one of them" in site.attempt("--labels", table, "--sensitivity", "dot=0.9", "--max-error", "0.1").error
    table.write_text("\n".join(["path,label", *(f"dot/1_{number}.png,dot" for number in range(12))]))
    site.predict("--labels", table, "--sensitivity", "dot=0.8")
    assert site.record()["operating_point"]["rests_on"] == "source validation"  # chosen images promise nothing


@pytest.mark.parametrize("mode", ["hoper", "t3a", "tent"])
def test_every_mode_is_as_sure_as_the_calibrated_model(site, trained, mode):
    plain, own = (np.mean([float(row["confidence"]) for row in site.predict("--mode", m)]) for m in ("plain", mode))
    assert own == pytest.approx(plain, abs=0.02)


def test_plain_is_calibrated_on_source_validation(site, trained):
    trained.run("tta", "--mode", "plain")
    raw, profile = trained.npz("plain")["probs"].astype(float), trained.pth("profile")
    powers = np.geomspace(0.05, 50, 400)
    logits, doubt = profile["validation"]["plain"].log(), 1 / (len(profile["labels"]) + 2)
    best = powers[np.argmin([F.cross_entropy(p * logits, profile["labels"], label_smoothing=doubt) for p in powers])]
    found = {f"snow/{row['path']}": float(row["p_bar"]) for row in site.predict("--mode", "plain")}
    assert_allclose(
        [found[p] for p in trained.npz("plain")["paths"]], raw[:, 0] ** best / (raw**best).sum(1), atol=0.02
    )


def test_odd_names_come_back_from_a_sample_and_a_corrected_table_serves(site):
    for name in (" lead.png", "lead.png", "back\\slash.png", "caf\udce9.png", "=x.png"):
        shutil.copy(site.images / "bar/0_0.png", site.images / name)
    site.predict("--sample", table := site.csv.with_name("all.csv"), "--sample-size", 999)
    table.write_text(table.read_text().replace(",,px", ",dot,px"))
    assert {row["prediction"] for row in site.predict("--labels", table)} == {"dot"}
    table.write_text(site.csv.read_text().replace(",dot,", ",pole,"))
    assert {row["prediction"] for row in site.predict("--labels", table)} == {"pole"}
    assert "measured" not in site.record()


@pytest.mark.parametrize(
    ("row", "words"), [("bar/none.png,bar", "line 2 (bar/none.png)"), ("bar/0_0.png,cat", "bar, dot, pole")]
)
def test_unknown_paths_and_classes_are_named(site, row, words):
    (table := site.csv.with_name("labels.csv")).write_text(f"path,label\n{row}\n")
    assert words in site.attempt("--labels", table).error


@pytest.mark.parametrize("mode", ["auto", "smooth", "single_1"])
def test_with_a_site_file_one_image_gets_what_it_got_in_the_folder(site, trained, mode):
    table, paths = labelled(site, 40, swapped)
    kept = site.csv.with_name("site.pth")
    rows = [
        r
        for r in site.predict("--mode", mode, "--labels", table, "--reject", "0.3", "--save-site", kept)
        if r["path"] not in paths
    ]
    columns, measured = ["prediction", "unfamiliar", "review"], site.record()["measured"]
    for row in [next(r for r in rows if r["review"] == mark) for mark in "01"]:
        (alone,) = site.predict("--images", site.images / row["path"], "--site", kept)
        assert [alone[name] for name in columns] == [row[name] for name in columns]
        assert float(alone["p_dot"]) == pytest.approx(float(row["p_dot"]), abs=1e-3)
    said = site.record()["verdict"]
    assert site.record()["measured_at_site"] == measured
    assert said.startswith("Needs labels: it could not be checked")  # One image cannot show what a site is like.
    run("export", "--run", site.run, "--site", kept, "--pt2", exported := kept.with_suffix(".pt2"))
    probs, unfamiliar, review, _ = torch.export.load(exported).module()(
        trained.pixels(site.images / row["path"] for row in rows)
    )
    assert_allclose(probs[:, 1], [float(row["p_dot"]) for row in rows], atol=1e-3)
    assert [[int(row[name]) for row in rows] for name in columns[1:]] == [unfamiliar.tolist(), review.tolist()]
    changed = site.run / {"auto": "model.pth", "smooth": "profile.pth", "single_1": "bank.pth"}[mode]
    torch.save(torch.load(changed) | {"other": 1}, changed)
    assert "another run" in site.attempt("--site", kept).error


def test_the_predictor_takes_paths_images_arrays_and_tensors(site):
    rows = site.predict()
    paths, predictor = [site.images / row["path"] for row in rows], Predictor(site.run)
    arrays = [np.asarray(Image.open(path)) for path in paths]
    mixed = [paths[0], Image.open(paths[1]), arrays[2], torch.tensor(arrays[3]).permute(2, 0, 1), arrays[4] / 255]
    assert_allclose(predictor(mixed), predictor(paths[:5]), atol=1e-5)
    assert_allclose(predictor(np.stack(arrays[:2]))[:1], predictor(arrays[0]), atol=1e-5)
    with pytest.raises(UserError, match="normalised"):
        predictor(torch.randn(3, 24, 24))
    expected = [[float(row[f"p_{name}"]) for name in predictor.classes] for row in rows]
    assert_allclose(Predictor(site.run, "auto")(paths), expected, atol=1e-3)
    predictor.fit(arrays).save(kept := site.csv.with_name("site.pth"))
    for served in (Predictor(site.run, site=kept), pickle.loads(pickle.dumps(predictor))):
        assert_allclose(served(paths[7]), expected[7:8], atol=1e-3)
    predictor.fit(paths, [swapped(row["path"]) if k % 2 else None for k, row in enumerate(rows)])
    taught = [
        {"path": row["path"], "prediction": predictor.classes[p.argmax()]} for row, p in zip(rows, predictor(paths))
    ]
    assert accuracy(taught[::2], swapped) > accuracy(rows[::2], swapped) + 0.1


def test_a_site_in_chunks_gets_what_it_gets_at_once(site, monkeypatch):
    table, _ = labelled(site, 40, swapped)
    whole = site.predict("--labels", table)
    monkeypatch.setattr(evidence, "CHUNK", 7)
    assert_allclose(
        *([float(row["p_dot"]) for row in rows] for rows in (whole, site.predict("--labels", table))), atol=1e-4
    )
