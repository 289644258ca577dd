"""The figures of a sample, and how often their intervals miss the truth for a user who looks after every label."""

import numpy as np
import pytest
from scipy import integrate, stats
from sklearn.metrics import balanced_accuracy_score, precision_score, recall_score, roc_auc_score

from styledg.site.labels import sensitivity
from styledg.site.labels.answers import LACKING, UNKNOWN
from styledg.site.labels.measure import Cases, interval


def cases(truth, scores, groups=None):
    """Of two classes, with the probability of the second."""
    groups = np.arange(len(truth)) if groups is None else groups
    return Cases(["a", "b"], np.array(truth), (scores > 0.5) * 1, np.c_[1 - scores, scores], groups, positive=1)


def misses(figure, value):
    return bool(figure and not figure["low"] <= value <= figure["high"])


def test_each_end_is_twenty_times_less_likely_than_the_mixture():
    mixture, _ = integrate.quad(lambda share: stats.binom.pmf(31, 40, share) * stats.beta.pdf(share, 0.5, 0.5), 0, 1)
    for end in interval(31, 40, 0.95):
        assert mixture / stats.binom.pmf(31, 40, end) == pytest.approx(20, rel=1e-3)


@pytest.mark.parametrize("share", [0.5, 0.8, 0.97])
def test_an_interval_holds_though_one_looks_after_each_of_200_labels(share):
    still_covered = np.ones(1)  # by the number of hits
    for count in range(1, 201):
        still_covered = np.convolve(still_covered, [1 - share, share])
        for hits in np.flatnonzero(still_covered > 1e-6):
            low, high = interval(hits, count, 0.95)
            still_covered[hits] *= low <= share <= high
    assert still_covered.sum() >= 0.95


def test_the_figures_are_scikit_learns():
    rng = np.random.default_rng(0)
    truth = (rng.random(60) < 0.3) * 1
    scores = stats.norm.cdf(rng.normal(truth - 0.5))
    found = cases(truth, scores).record()
    recalls = [found[key]["value"] for key in ("specificity", "sensitivity")]
    assert recalls == pytest.approx(recall_score(truth, scores > 0.5, average=None))
    assert found["by_class"]["b"]["precision"]["value"] == pytest.approx(precision_score(truth, scores > 0.5))
    assert found["balanced_accuracy"]["value"] == pytest.approx(balanced_accuracy_score(truth, scores > 0.5))
    assert found["auc"]["value"] == pytest.approx(roc_auc_score(truth, scores))


@pytest.mark.parametrize("of_patient", [0.0, 0.5, 1.0])
def test_the_intervals_cover_with_a_rare_class_patients_of_unequal_size_and_doubtful_images(of_patient):
    rng = np.random.default_rng(0)
    right = stats.norm.cdf(1)
    true = {"accuracy": right, "balanced_accuracy": right, "b": right, "auc": stats.norm.cdf(2**0.5)}
    missed = []
    for _ in range(100):
        is_ill = rng.random(60) < 0.1
        groups = np.repeat(np.arange(60), np.where(is_ill, 12, 4))
        noise = of_patient**0.5 * rng.normal(size=60)[groups] + (1 - of_patient) ** 0.5 * rng.normal(size=len(groups))
        scores = stats.norm.cdf(2 * is_ill[groups] - 1 + noise)
        truth = np.where(is_ill[groups] & (scores < 0.3), UNKNOWN, is_ill[groups])
        looks = [cases(*(values[groups < count] for values in (truth, scores, groups))) for count in (15, 30, 60)]
        missed.append([any(misses(look.figure(name), value) for look in looks) for name, value in true.items()])
    assert (np.mean(missed, 0) <= 0.05).all()


@pytest.mark.parametrize("recall", [0.06, 0.94])
def test_the_interval_of_the_balanced_accuracy_covers_with_few_labels_in_each_of_many_classes(recall):
    truth = np.arange(42) % 7
    covered = 0
    for errors in range(43):  # each in another class, as far as that goes
        predicted = np.where(np.arange(42) < errors, (truth + 1) % 7, truth)
        found = Cases("abcdefg", truth, predicted, np.eye(7)[predicted], np.arange(42), 1).balanced_accuracy()
        covered += stats.binom.pmf(errors, 42, 1 - recall) * (not misses(found, recall))
    assert covered >= 0.95


def test_patients_who_are_right_or_wrong_as_a_whole_count_as_one_image_each():
    scores = np.repeat([0.9] * 12 + [0.1] * 4, 10)
    found = cases([1] * 160, scores, np.arange(160) // 10).accuracy()
    assert (found["low"], found["high"]) == pytest.approx(interval(12, 16, 0.95))


def test_a_class_that_the_model_lacks_is_an_error_but_no_third_class():
    found = cases([0, 1] * 20 + [LACKING], np.array([0.1, 0.9] * 20 + [0.9])).record()
    assert found["accuracy"] == 40 / 41
    assert found["balanced_accuracy"]["value"] == 1


def test_a_class_that_the_sample_lacks_is_open_until_it_is_shown_to_be_rare():
    few, many = (cases([0] * count, np.zeros(count)).record() for count in (40, 160))
    assert few["missing_classes"] == ["b"]
    assert few["balanced_accuracy"]["low"] < 0.5
    assert many["balanced_accuracy"]["low"] > 0.9


@pytest.mark.parametrize("count", [12, 60, 200])
def test_the_proven_sensitivity_holds_though_doubtful_images_have_no_label(count):
    rng = np.random.default_rng(0)
    held = []
    for _ in range(60):
        scores = rng.random(count)  # So a threshold finds all but its own share.
        sample = cases(np.where(scores < 0.05, UNKNOWN, 1), scores)
        threshold = sensitivity.choose_threshold(sample, 0.9, lambda at, scores=scores: (scores >= at) * 1)
        decided = cases(sample.truth, (scores >= threshold) * 1.0)
        held.append(sensitivity.operating_point(decided, 0.9, threshold, True)["proven"] <= 1 - threshold)
    assert np.mean(held) >= 0.95
