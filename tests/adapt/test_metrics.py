import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from styledg.adapt import metrics
from styledg.training import class_scores

scored = st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1, max_size=60)


def test_a_perfect_score_has_its_known_area():
    right = np.arange(100) < 80
    result = metrics.selective_prediction(1.0 - right, right)
    curve = [80 / 100, 80 / 95, 80 / 90, 80 / 85] + [1] * 16
    assert result["curve"] == pytest.approx(curve)
    assert result["auad"] == pytest.approx(0.05 * (sum(curve) - (0.8 + 1) / 2))
    assert (result["auroc"], result["auad_random"]) == (1, pytest.approx(0.76))
    assert result["gain_relative"] == pytest.approx(result["auad"] / 0.76 - 1)


def test_a_constant_score_gains_nothing_even_on_sorted_files():
    result = metrics.selective_prediction(np.zeros(100), np.arange(100) < 80)
    assert (result["auad"], result["gain"], result["auroc"]) == pytest.approx((0.76, 0, 0.5))


@given(scored, st.randoms(use_true_random=False))
def test_ties_do_not_leak_the_order(pairs, random):
    before = metrics.drop_curve(*map(np.array, zip(*pairs)))
    random.shuffle(pairs)
    assert metrics.drop_curve(*map(np.array, zip(*pairs))) == pytest.approx(before)


@given(st.lists(st.booleans(), min_size=1, max_size=60))
def test_the_curve_drops_the_floor_of_rate_times_n(right):
    expected = [np.mean(right[: len(right) - step * len(right) // 20]) for step in range(20)]
    assert metrics.drop_curve(np.arange(len(right)), np.array(right)) == pytest.approx(expected)


@given(scored)
def test_auroc_is_scikit_learns_or_undefined(pairs):
    score, wrong = map(np.array, zip(*pairs))
    expected = pytest.approx(reference.roc_auc_score(wrong, score)) if len(set(wrong)) == 2 else None
    assert metrics.auroc(score, wrong) == expected


def test_calibration_error_and_balanced_accuracy():
    probs, labels = np.array([[0.9, 0.1], [0.9, 0.1], [0.9, 0.1], [0.38, 0.62]]), np.array([0, 0, 1, 1])
    assert metrics.calibration_error(probs, labels) == pytest.approx(0.75 * (0.9 - 2 / 3) + 0.25 * (1 - 0.62))
    labels = np.array([0, 1, 1, 1])  # uneven, or plain accuracy would pass
    expected = reference.balanced_accuracy_score(labels, probs.argmax(1))
    assert (
        class_scores.balanced_accuracy(probs, labels) == pytest.approx(expected) != class_scores.accuracy(probs, labels)
    )


def test_calibration_errors_of_opposite_sign_cancel_within_a_bin_only():
    labels = np.array([0, 1])  # right, then wrong
    one_bin, two_bins = np.array([[0.61, 0.39], [0.66, 0.34]]), np.array([[0.59, 0.41], [0.61, 0.39]])
    assert metrics.calibration_error(one_bin, labels) == pytest.approx((0.66 - 0.39) / 2)
    assert metrics.calibration_error(two_bins, labels) == pytest.approx((0.41 + 0.61) / 2)


def test_the_two_variances():
    by_source = np.array([[[0.6, 0.3, 0.1]], [[0.2, 0.5, 0.3]]])
    assert metrics.summed_variance(by_source) == pytest.approx([0.04 + 0.01 + 0.01])
    assert metrics.true_class_variance(by_source, np.array([0])) == pytest.approx([0.04])


@given(st.integers(0, 999))
def test_iou_is_scikit_learns_without_ignored_pixels_and_absent_classes(seed):
    rng = np.random.default_rng(seed)
    truth, predicted = rng.choice([0, 1, 3, 4, 255], (3, 9, 11)).astype(np.uint8), rng.integers(0, 6, (3, 9, 11))
    confusion = sum(class_scores.confusion_matrix(*pair, 6) for pair in zip(truth, predicted))
    scores, pixels = (
        class_scores.segmentation_scores(confusion, list("abcdef")),
        (truth[truth < 6], predicted[truth < 6]),
    )
    iou = reference.jaccard_score(*pixels, labels=[0, 1, 3, 4], average=None)
    assert scores["iou"] == pytest.approx(dict(zip("abde", iou)) | {"c": None, "f": None})
    assert scores["miou"] == pytest.approx(iou.mean())
    assert scores["macc"] == pytest.approx(reference.recall_score(*pixels, labels=[0, 1, 3, 4], average="macro"))
