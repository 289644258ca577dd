"""Two models on the same labels: the rates of false findings, with and without patients."""

import numpy as np
import pytest
from scipy import stats

from styledg.runtime import migrate
from styledg.site.monitor.pairing import paired

DRAWS = 600
MOST = stats.binom.ppf(0.999, DRAWS, 0.05) / DRAWS  # that a true rate of 5% shows


def record(right, groups=None):
    cases = {"pixels": list(range(len(right))), "truth": [1] * len(right), "predicted": list(map(int, right))}
    if groups is not None:
        cases["groups"] = list(groups)
    return migrate.prediction_record({"measured": {"by_class": {"a": {}, "b": {}}, "cases": cases}})


def test_lone_images_get_mcnemars_test_and_agresti_and_mins_interval():
    found = paired(record([1] * 3 + [0] * 11 + [1] * 26), record([0] * 3 + [1] * 37))
    assert found["p"] == pytest.approx(stats.binomtest(3, 14).pvalue)
    reach = 1.96 * np.sqrt(3.5 + 11.5 - 8**2 / 42) / 42
    assert [found["low"], found["high"]] == pytest.approx([8 / 42 - reach, 8 / 42 + reach])


def test_one_patient_proves_nothing_whichever_record_knows_the_patient():
    worse, better, patients = [0] * 10 + [1] * 10, [1] * 20, [0] * 10 + [1] * 10
    assert paired(record(worse), record(better))["p"] < 0.01
    assert paired(record(worse, patients), record(better))["p"] == 1
    assert paired(record(worse), record(better, patients))["p"] == 1


@pytest.mark.parametrize("sizes", [[1] * 40, [5] * 16, [10] * 8, [30, 20] + [2] * 15], ids=len)
@pytest.mark.parametrize("accuracies", [(0.7, 0.7), (0.95, 0.95), (0.6, 0.85)])
def test_false_findings_and_misses_of_the_interval_are_rare(sizes, accuracies):
    """Each model is right on all of a patient's images, or on none."""
    rng = np.random.default_rng(0)
    groups = np.repeat(range(len(sizes)), sizes)
    gain = accuracies[1] - accuracies[0]
    found = []
    for _ in range(DRAWS):
        found.append(paired(*(record((rng.random(len(sizes)) < share)[groups], groups) for share in accuracies)))
    assert np.mean([not one["low"] <= gain <= one["high"] for one in found]) <= MOST
    if gain == 0:
        assert np.mean([one["p"] < 0.05 for one in found]) <= MOST
