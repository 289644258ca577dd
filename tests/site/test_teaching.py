"""What labels teach, the second reading, and the rounds."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose
from site_support import fill, read_rows, swapped
from sklearn.linear_model import Ridge

from styledg.adapt.profiles import Profile
from styledg.adapt.site_evidence import STYLES
from styledg.site.evidence import Evidence
from styledg.site.fit import Policy, fit
from styledg.site.labels import correction
from styledg.site.labels.answers import Labels
from styledg.site.output.wording import text
from styledg.site.unlabelled import second_reading
from styledg.site.unlabelled.auto import Auto
from styledg.site.verdict import assess


def images(counts, offset=0.0, head=1.0, look=0.0):
    """Two classes along the first axis. `head` is the share of the head's weight that lies on that axis."""
    truth = torch.arange(2).repeat_interleave(torch.tensor(counts))
    truth = truth[torch.randperm(len(truth))]
    embeddings = torch.randn(len(truth), 24) + F.one_hot(torch.tensor(5), 24) * 4
    embeddings[:, 0] += 3 * truth - 1.5
    embeddings[:, 6] += look
    score = 2 * (head * embeddings[:, 0] + (1 - head) * embeddings[:, 1]) + offset
    arrays = {"embedding": embeddings, "plain": torch.stack([-score, score], 1).div(2).softmax(1)}
    arrays["fingerprint"] = torch.randint(256, (len(truth), 8, 64), dtype=torch.uint8)
    arrays |= {"empty": torch.zeros(len(truth), dtype=torch.bool), "span": torch.full((len(truth), 2), torch.nan)}
    arrays["knn_similarity"] = torch.full([len(truth)], 1.0 - look)
    names = list(map(str, range(len(truth))))
    return Evidence(arrays, ["benign", "melanoma"], "auto", "plain", names, names), truth


@pytest.fixture
def profile():
    sources, truth = images([150, 150])
    return Profile(truth.bincount(), images([150, 150])[0].arrays["embedding"], dict(sources.arrays), truth)


def accuracy(evidence, truth, profile, labelled=(), **mode):
    labels = Labels({row: evidence.classes[truth[row]] for row in labelled})
    predicted = fit(evidence, profile, labels, Policy(Auto(**mode))).answer(evidence).prediction
    return float((predicted == truth).float().mean())


def test_each_fit_is_ridge_regression_with_its_exact_leave_one_out_scores():
    design, weights = torch.randn(12, 5).double(), torch.rand(12).double() + 0.5
    targets, opinions = torch.randn(2, 12, 3).double()
    for one in correction._fits(design, torch.full([5], 2.0).double(), weights, targets, opinions):
        wanted = targets - one.trust * opinions
        assert_allclose(
            one.coefficients, Ridge(0.5, fit_intercept=False).fit(design, wanted, weights).coef_.T, atol=1e-9
        )
        others = Ridge(0.5, fit_intercept=False).fit(design[1:], wanted[1:], weights[1:])
        assert_allclose(
            one.left_out[0], one.trust * opinions[0] + torch.tensor(others.predict(design[:1])[0]), atol=1e-9
        )


def test_labels_replace_a_poor_source_model_and_keep_a_good_one(profile):
    poor, good = images([200, 200], head=0.0), images([200, 200])
    assert accuracy(*poor, profile) < 0.6 and accuracy(*poor, profile, range(40)) > 0.84
    assert accuracy(*good, profile, range(10)) > accuracy(*good, profile) - 0.03


def test_labels_of_one_class_do_not_silence_the_other(profile):
    evidence, truth = images([200, 200])
    assert accuracy(evidence, truth, profile, (truth == 0).nonzero()[:15, 0].tolist()) > 0.85


def styled(evidence, truth, telling):
    """Styles of forty channels, whose scales differ widely. With `telling`, the first stage shows the class."""
    arrays = {name: torch.randn(len(truth), 40) for name in STYLES}
    arrays[STYLES[0]][:, :10] += telling * truth[:, None]
    arrays = {name: 50 + values * torch.logspace(-1, 0, 40) for name, values in arrays.items()}
    return replace(evidence, arrays=evidence.arrays | arrays), truth


def test_labels_read_the_styles_as_far_as_those_tell_the_class(profile):
    evidence, truth = images([200, 200])
    blind = replace(evidence, arrays=images([200, 200])[0].arrays)
    assert accuracy(blind, truth, profile, range(40)) < 0.65
    assert accuracy(*styled(blind, truth, telling=1.5), profile, range(40)) > 0.9
    without_styles = accuracy(evidence, truth, profile, range(40))
    assert accuracy(*styled(evidence, truth, telling=0), profile, range(40)) > without_styles - 0.02


def test_a_later_folder_of_one_class_is_not_centred_again(profile):
    evidence, truth = styled(*images([200, 200], head=0.0), telling=1.5)
    site = fit(evidence, profile, Labels({row: evidence.classes[truth[row]] for row in range(40)}), Policy())
    rows = (truth == 1).nonzero()[:, 0]
    assert_allclose(site.answer(evidence.subset(rows)).probs, site.answer(evidence).probs[rows], atol=1e-4)


def test_a_shifted_boundary_is_marked_by_default_and_repaired_on_the_users_word(profile):
    evidence, truth = images([200, 200], offset=5.0, look=3.0)
    site = fit(evidence, profile, Labels(), Policy())
    answers = site.answer(evidence)
    wrong = answers.prediction != truth
    assert wrong.float().mean() > 0.3 and answers.marks["the two readings differ"][wrong].float().mean() > 0.8
    assert "two readings" in text(assess(site, evidence, Labels(), profile))
    assert accuracy(evidence, truth, profile, class_shares="mixed") > 0.9
    two_of_each = [*(truth == 0).nonzero()[:2, 0].tolist(), *(truth == 1).nonzero()[:2, 0].tolist()]
    assert accuracy(evidence, truth, profile, two_of_each) > 0.8


def test_a_folder_of_one_class_keeps_its_predictions(profile):
    assert accuracy(*images([0, 200], look=3.0), profile) > 0.9


def test_rounds_mix_random_and_chosen_images_and_only_the_random_ones_measure(site):
    table = None
    for number in range(3):
        rows = site.predict("--suggest", site.file(f"round{number}.csv"), *(["--labels", table] if table else []))
        table = site.file(f"round{number}.csv")
        new = [row for row in read_rows(table) if not row["label"]]
        assert [row["draw"].split()[0] for row in new] == (["chosen"] * 10 if number else ["random"] * 20)
        fill(table, swapped)
    margins = {row["path"]: np.diff(sorted(float(row[f"p_{k}"]) for k in ("bar", "dot", "pole")))[1] for row in rows}
    assert np.median([margins[row["path"]] for row in new]) < np.quantile(list(margins.values()), 0.2)
    assert sum(row["labelled"] == "1" for row in site.predict("--labels", table)) == 40
    assert site.record()["measured"]["labels"] == sum(row["draw"] != "chosen" for row in read_rows(table)) < 25
    site.predict("--labels", table, "--suggest", site.file("more.csv"), "--sample-size", 20)
    more = read_rows(site.file("more.csv"))
    assert [row["draw"] for row in more[:40]] == [row["draw"] for row in read_rows(table)]
    assert len(more) == 60 and sum("random" in row["draw"] + row.get("drawn_again", "") for row in more) >= 30


@pytest.mark.parametrize("start", ["views", "blend"])
@pytest.mark.parametrize("counts", [(100, 100), (200, 0), (20, 180)])
def test_with_few_classes_auto_reorders_the_images_but_favours_no_class(start, counts):
    evidence, truth = images(counts, head=0.6)
    clearer = (2 * evidence.arrays["embedding"][:, 0] + 3)[:, None] * torch.tensor([-0.5, 0.5])  # but biased
    arrays = {**evidence.arrays, start: clearer.softmax(1), "far": torch.ones(len(truth), dtype=torch.bool)}
    arrays["varied"] = arrays["embedding"]
    plain = arrays["plain"].argmax(1)
    predicted = Auto().adapt(start, arrays, None).rule(arrays).argmax(1)
    assert predicted.sum() == plain.sum() and not torch.equal(predicted, plain)
    assert (predicted == truth).sum() >= (plain == truth).sum()


def test_predictions_that_spread_over_many_classes_get_no_second_reading():
    spread = torch.eye(6)[torch.arange(120) % 6]
    dominated = torch.cat([spread, spread[:1].expand(100, -1)])
    assert second_reading.are_spread(spread, None) and not second_reading.are_spread(dominated, None)
    assert not second_reading.are_spread(torch.eye(3)[torch.arange(120) % 3], None)
