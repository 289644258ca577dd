"""What a verdict says, and how often that is false. benchmarks/verdicts.py is the long form of the simulation."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import verdicts
from new_sites import Labeller
from PIL import Image
from site_support import fill, filled_sample, read_rows, swapped, true_label, write_rows
from support import make_dataset, run
from synthetic import World

from styledg import Predictor
from styledg.site.fit import Policy, fit
from styledg.site.labels.answers import Labels, Sample
from styledg.site.labels.sample import Sampler
from styledg.site.monitor import drift
from styledg.site.output import wording
from styledg.site.unlabelled.auto import SiteMode
from styledg.site.verdict import Status, assess

QUICK = "a class of 10%", "patients whose images are nearly one", "patients, cannot tell", "31 classes"


def fitted(evidence, labels=None, **policy):
    return fit(evidence, None, labels or Labels(), Policy(SiteMode(), **policy))


def test_false_statements_are_rare_for_a_user_who_stops_at_the_best_moment(monkeypatch):
    monkeypatch.setattr(verdicts, "FOLDER", 500)
    monkeypatch.setattr(verdicts, "MOST_LABELS", 50)
    made = []
    for name in QUICK:
        for seed in range(5):
            world = verdicts.WORLDS[name]
            made += verdicts.synthetic_statements(world, np.random.default_rng(seed), population=4000).values()
    assert len(made) > 150
    assert np.mean(made) <= 0.05


def test_a_good_model_is_ready_within_80_labels_in_most_runs(monkeypatch):
    monkeypatch.setattr(verdicts, "FOLDER", 500)
    assert sum(verdicts.becomes_ready(World(), np.random.default_rng(seed)) for seed in range(7)) >= 4


def test_new_patients_raise_no_alarm_though_the_ill_ones_have_more_images():
    world = World(patients="names")
    rng = np.random.default_rng(0)
    sites = [fitted(world.site(900, rng)[0]) for _ in range(4)]
    found = [drift.check(site, world.site(150, rng)[0]).changed for site in sites for _ in range(10)]
    assert found.count(False) >= 37
    assert all(drift.check(site, world.site(150, rng, look=0.75)[0]).kind == "look" for site in sites)


@pytest.mark.parametrize("count", [8, 25])
def test_a_second_scanner_in_part_of_a_window_is_a_change_of_look(count):
    rng = np.random.default_rng(0)
    site = fitted(World().site(300, rng)[0])
    window, _ = World().site(50, rng)
    window.arrays["style_0"][:count] += 2 * torch.randn(64)
    window.arrays["plain"][:count] = torch.tensor([0.01, 0.99])
    assert drift.check(site, window).kind == "look"


def test_a_figure_does_not_speak_for_a_few_images_of_which_nothing_is_known():
    rng = np.random.default_rng(0)
    evidence, truth = World(accuracy=0.99).site(300, rng)
    site = fitted(evidence, Labeller(evidence, truth, 0).at_random(80), require={"accuracy": 0.8})

    def status(count, look):
        return assess(site, World().site(count, rng, look)[0], Labels(), None, in_service=True).status

    assert status(50, look=0) is Status.READY
    assert status(6, look=0) is Status.NEEDS_LABELS
    assert status(9, look=2) is Status.CHANGED


@pytest.mark.parametrize("seed", range(6))
def test_a_wanted_sensitivity_never_finds_fewer_than_the_default(seed):
    evidence, truth = World((0.9, 0.1), accuracy=0.95).site(600, np.random.default_rng(seed))
    labels = Labeller(evidence, truth, seed).at_random(200)
    default = fitted(evidence, labels).answer(evidence).prediction
    wished = fitted(evidence, labels, sensitivity=("class 1", 0.6)).answer(evidence).prediction
    assert (wished >= default).all()


def test_too_little_evidence_and_a_poor_threshold_are_no_failure_of_the_model():
    evidence, truth = World((0.9, 0.1), accuracy=0.9).site(600, np.random.default_rng(0))
    for count, policy in ((10, {}), (80, {"threshold": ("class 1", 1e-4)})):
        labels = Labeller(evidence, truth, 0).at_random(count)
        assert assess(fitted(evidence, labels, **policy), evidence, labels, None).status is Status.MEASURED


@pytest.mark.parametrize("sign", ["names", "folders", "tags"])
def test_tiles_of_a_patient_neither_teach_nor_measure_each_other(sign):
    rng = np.random.default_rng(0)
    evidence, _ = World(accuracy=0.5).site(160, rng)
    patients = rng.permutation(160) // 10
    evidence.arrays["style_0"] += 3 * torch.randn(16, 64)[patients]  # which the embedding does not show
    forms = {"names": "patient{}_{}.png", "folders": "{}/{}.png", "tags": "{1}.dcm"}
    names = [forms[sign].format(patient, row) for row, patient in enumerate(patients)]
    tags = {name: (f"p{patient}", "") for name, patient in zip(names, patients) if sign == "tags"}
    evidence = replace(evidence, names=names, tags=tags)
    measured = fitted(evidence, Labeller(evidence, patients % 2, 0).at_random(80)).measured
    assert measured["groups"] == 16
    assert measured["low"] < 0.5 < measured["high"]
    assert measured["high"] - measured["low"] > 0.4


def test_a_requirement_decides_the_status_and_stays_with_the_site_file(site):
    def status(*flags):
        site.predict(*flags)
        return site.record()["status"]

    labels = "--labels", filled_sample(site, 80)
    assert status(*labels) == "measured"
    assert status(*labels, "--require", "accuracy=0.5", "dot=0.4", "--save-site", site.file("site.pth")) == "ready"
    assert status("--site", site.file("site.pth")) == "ready"
    just_under = round(site.record()["measured_at_site"]["low"] + 0.02, 2)
    assert status(*labels, "--require", f"accuracy={just_under}") == "needs labels"
    assert f"About {site.record()['more_labels']} more random labels" in site.record()["verdict"]
    wrong = filled_sample(site, 30, "--site", site.file("site.pth"), label=swapped, name="later.csv")
    assert status("--site", site.file("site.pth"), "--labels", wrong) == "not good enough"
    assert "no figure" in site.attempt("--require", "f1=0.9").error
    verdict = Predictor(site.run).fit(site.images, labels[1], require={"accuracy": 0.5}).verdict
    assert verdict.status == "ready"


def test_an_older_sample_does_not_speak_for_a_second_scanners_images(site, tmp_path):
    labels = "--labels", filled_sample(site, 80), "--require", "accuracy=0.5"
    shutil.copytree(make_dataset(tmp_path / "more", ["new"], count=12, seed=7, distinct=True), site.images / "week2")
    site.predict(*labels, "--save-site", site.file("site.pth"))
    assert site.record()["status"] == "changed since fitting"
    assert site.record()["estimated_accuracy"] is None
    site.predict("--site", site.file("site.pth"))
    assert site.record()["status"] == "needs labels"
    assert Predictor(site.run).fit(site.images, labels[1]).assess(site.images).in_force is None


def test_the_fitted_folder_under_another_intensity_is_checked_for_drift(site):
    for path in site.images.glob("*/*"):
        Image.fromarray(16 * np.asarray(Image.open(path).convert("L"), np.uint16)).save(path)
    site.predict("--labels", filled_sample(site), "--save-site", site.file("site.pth"))
    site.predict("--site", site.file("site.pth"), "--intensity", "0,255")
    assert site.record()["status"] == "changed since fitting"


def with_errors(count, wrong, groups=()):
    """A site whose model is sure of class 1 everywhere, and its labels. Only the `wrong` rows are of class 0."""
    evidence, _ = World().site(count, np.random.default_rng(0))
    sure = torch.linspace(0.99, 0.9, count)
    arrays = {**evidence.arrays, "plain": torch.stack([1 - sure, sure], 1)}
    evidence = replace(evidence, arrays=arrays, groups=dict(zip(evidence.names, map(str, groups))))
    return evidence, {row: f"class {int(row not in wrong)}" for row in range(count)}


def test_a_series_that_is_sorted_by_class_certifies_no_more_than_a_shuffled_one():
    evidence, truth = with_errors(600, wrong=range(0, 600, 4))
    series = sorted(range(0, 600, 9), key=truth.get, reverse=True)  # the first 50 are all right
    labels = Labels({row: truth[row] for row in series}, Sampler(evidence).stated(series))
    assert not fitted(evidence, labels, max_error=0.1).certificate["accepted"]


def test_the_patients_that_a_bound_has_set_aside_are_marked():
    evidence, truth = with_errors(600, wrong=(), groups=np.arange(600) // 2)
    mistaken = torch.arange(0, 600, 20)
    evidence.arrays["plain"][mistaken] = torch.tensor([0.999, 0.001])
    drawn = Sampler(evidence).draw(40)
    labels = Labels({row: truth[row] for unit in drawn for row in (unit, unit + 1)}, Sample(drawn, drawn_from=300))
    site = fitted(evidence, labels, max_error=0.2)
    assert site.certificate["accepted"]
    review = site.answer(evidence).review
    assert review[mistaken].all()
    assert review[mistaken + 1].all()
    assert "whose images disagree" in wording.text(assess(site, evidence, labels, None))


def test_images_without_an_answer_count_in_the_headline_the_intervals_and_the_review(site):
    for path in sorted(site.images.glob("dot/*"))[:30]:
        path.write_bytes(b"broken")
    site.predict("--labels", filled_sample(site, 80), "--require", "accuracy=0.75")
    record = site.record()
    assert record["status"] != "ready"
    assert record["review_share"] >= 0.25
    assert "30 of the 120 images have no answer" in site.file("out.csv.html").read_text()


def test_a_threshold_gives_its_row_of_the_table(site):
    labels = "--labels", filled_sample(site, 60)
    rows = site.predict(*labels, "--threshold", "dot=0.05")
    unlabelled = [row for row in rows if row["labelled"] == "0"]
    assert all((row["prediction"] == "dot") == (float(row["p_dot"]) >= 0.05) for row in unlabelled)
    page = site.file("out.csv.html").read_text()
    of_row, in_use = (page.split(f">{start}<")[1].split("</tr>")[0] for start in ("0.05", "in use: 0.05"))
    assert of_row == in_use
    assert "Without it" in site.record()["verdict"]


def test_a_series_measures_only_on_the_users_word(site):
    series = [{"path": row["path"], "label": true_label(row["path"])} for row in site.predict()[::3]]
    labels = "--labels", write_rows(site.file("series.csv"), series)
    site.predict(*labels)
    assert "measured" not in site.record()
    site.predict(*labels, "--representative")
    assert site.record()["measured"]["labels"] == 40
    assert "rest on the user" in site.file("out.csv.html").read_text()


@pytest.fixture
def patients(site):
    """Each has two images of a bar and two of a dot, or four of a pole."""
    rows = []
    for path in sorted(site.images.glob("*/*")):
        index = int(path.stem.split("_")[1])
        patient = f"q{index // 4}" if path.parent.name == "pole" else f"p{index // 2}"
        rows.append({"File name": path.relative_to(site.csv.parent), "Patient ID": patient})
    site.images = write_rows(site.file("patients.csv"), rows)
    return site


def test_a_label_is_for_its_image_unless_it_was_given_to_the_patient(patients):
    findings = [{"path": "images/bar/0_0.png", "label": "bar"}, {"path": "images/dot/1_0.png", "label": "dot"}]
    of_patient = write_rows(patients.file("whole.csv"), [{"patient": "q0", "label": "pole"}])
    rows = patients.predict("--labels", write_rows(patients.file("findings.csv"), findings), of_patient)
    assert sum(row["labelled"] == "1" for row in rows) == 2 + 4
    groups = {row["group"]: row for row in read_rows(patients.file("out.csv.groups.csv"))}
    assert (groups["q0"]["labelled"], groups["q0"]["review"]) == ("1", "0")
    assert (groups["p0"]["labelled"], groups["p0"]["review"]) == ("0", "1")
    assert "its images disagree" in groups["p0"]["reason"]


def test_groups_are_sampled_whole_and_get_one_answer(patients):
    rows = patients.predict("--sample", patients.file("sample.csv"), "--sample-size", 12)
    groups = {row["group"]: row for row in read_rows(patients.file("out.csv.groups.csv"))}
    of_q0 = [float(row["p_bar"]) for row in rows if row["path"] in [f"images/pole/2_{k}.png" for k in range(4)]]
    assert float(groups["q0"]["p_bar"]) == pytest.approx(np.mean(of_q0), abs=1e-5)
    patients.predict("--labels", fill(patients.file("sample.csv"), lambda path: path.split("/")[1]))
    assert patients.record()["measured"]["labels"] == 48
    assert patients.record()["measured"]["groups"] <= 12
    (patients.csv.parent / "images/pole/2_0.png").write_bytes(b"broken")
    patients.predict()
    broken = next(row for row in read_rows(patients.file("out.csv.groups.csv")) if row["group"] == "q0")
    assert (broken["images"], broken["review"]) == ("4", "1")


def test_neither_a_later_call_nor_labels_clear_an_alarm_or_lower_the_share_under_review(site, tmp_path):
    site.predict("--reject", "0.5", "--save-site", kept := site.file("site.pth"))
    may = make_dataset(tmp_path / "may", ["new"], count=15, seed=7, distinct=True)
    Image.open(next(site.images.glob("*/*"))).save(tmp_path / "one.png")
    site.predict("--site", kept, "--images", may, "--sample", site.file("sample.csv"))
    unlabelled = site.record()["review_share"]
    shutil.copy(site.file("out.csv.json"), tmp_path / "may.csv.json")
    site.predict("--site", kept, "--images", may, "--labels", fill(site.file("sample.csv"), lambda path: "bar"))
    assert site.record()["review_share"] == unlabelled
    site.predict("--site", kept, "--images", tmp_path / "one.png", "--csv", tmp_path / "one.csv")
    run("analyze", "--records", tmp_path / "may.csv", tmp_path / "one.csv", "--out", tmp_path / "over", "--no-figures")
    assert len(json.loads((tmp_path / "over/in_service.json").read_text())["changed"]) == 1
