"""A site in service: drift, measuring it as it is, records over time, training again, and explanations."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from site_support import Site, filled_sample, read_rows, swapped
from support import QUICK, RUN, Project, draw, listing, make_dataset, run, unrelated

from styledg import Predictor

CLASSES = "bar", "dot", "pole"


def month(folder, counts=(20, 20, 20), seed=1, look=4):
    """The look 3 is the fitted site's."""
    rng = np.random.default_rng(100 + seed)
    for number, (name, count) in enumerate(zip(CLASSES, counts)):
        (folder / name).mkdir(parents=True)
        for index in range(count):
            unrelated(rng, draw(rng, look, number)).save(folder / name / f"{index}.png")
    return folder


@pytest.fixture
def served(site, tmp_path):
    site.images = month(tmp_path / "fitted", (40, 40, 40), seed=0, look=3)
    site.predict("--labels", filled_sample(site), "--sensitivity", "dot=0.8", "--save-site", site.file("site.pth"))
    return "--site", site.file("site.pth")


def test_drift_tells_no_change_from_other_shares_from_another_look(site, served, tmp_path):
    def drift(name, **changes):
        site.predict(*served, "--images", month(tmp_path / name, **{"look": 3} | changes))
        return site.record()["drift"]

    assert drift("same")["changed"] is False and "Measured when the site file was fitted" in site.record()["verdict"]
    assert drift("shares", counts=(4, 52, 4))["kind"] == "class shares"
    assert drift("few", counts=(2, 2, 2))["changed"] is None
    changed = drift("look", look=4)
    verdict, page = site.record()["verdict"], site.file("out.csv.html").read_text()
    assert changed["kind"] == "look" and verdict.startswith("Changed since fitting: the images look different")
    assert "Measured" not in verdict and "no longer holds" in verdict and "Balanced accuracy" not in page
    window = sorted((tmp_path / "look").glob("*/*"))
    assert Predictor(site.run, site=served[1]).drift(window) == changed


def test_a_site_file_is_measured_as_it_is_and_never_on_the_images_that_taught_it(site, served):
    before = served[1].read_bytes()
    answers = {row["path"]: row["prediction"] for row in site.predict(*served)}
    assert "were learnt from" in site.attempt(*served, "--labels", site.file("sample.csv")).out
    assert "measured" not in site.record()
    check = filled_sample(site, 30, *served, label=swapped, name="check.csv")
    assert not {row["path"] for row in read_rows(check)} & {row["path"] for row in read_rows(site.file("sample.csv"))}
    rows = site.predict(*served, "--labels", check)
    right = [answers[row["path"]] == row["label"] for row in read_rows(check)]
    assert site.record()["measured"]["accuracy"] == np.mean(right) and served[1].read_bytes() == before
    assert all(row["prediction"] == answers[row["path"]] for row in rows if row["labelled"] == "0")


def test_least_certain_means_nearest_to_the_threshold_in_use(site, served):
    rows = site.predict(*served)
    threshold = site.record()["operating_point"]["threshold"]
    named = [row for row in rows if row["prediction"] == "dot" and float(row["p_dot"]) < 0.999]
    odds = np.array([float(row["p_dot"]) / (1 - float(row["p_dot"])) for row in named]) * (1 - threshold) / threshold
    np.testing.assert_allclose([float(row["uncertainty"]) for row in named], 1 / (1 + odds), atol=1e-3)
    page = site.file("out.csv.html").read_text()
    for part in ("ROC curve for dot", "in use: ", "positive predictive value", "Errors against review", "Confusion"):
        assert part in page


def test_analyze_sets_records_side_by_side_and_pairs_two_models(site, served, tmp_path):
    later = ("--images", month(tmp_path / "later"))
    check = filled_sample(site, 50, *served, *later, name="check.csv")
    site.predict(*served, *later, "--labels", check, "--csv", site.file("served.csv"))
    site.predict(*later, "--labels", check, "--csv", site.file("refitted.csv"))
    records = [site.file(f"{name}.csv.json") for name in ("out", "served", "refitted")]
    run("analyze", "--records", *records, "--out", tmp_path / "analysis")
    table = read_rows(tmp_path / "analysis/tables/in_service.csv")
    assert [row["drift"] for row in table] == ["changed: look", "changed: look", ""] and table[0]["site"] == table[1][
        "site"
    ]
    first, second = (json.loads(path.read_text())["measured"] for path in records[1:])
    (pair,) = json.loads((tmp_path / "analysis/in_service.json").read_text())["comparisons"]
    assert pair["gain"] == pytest.approx(second["accuracy"] - first["accuracy"]) and pair["labels"] == 50
    differing = pair["only_first_right"] + pair["only_second_right"]
    assert pair["p"] == pytest.approx(
        min(1, 2 * stats.binom.cdf(min(pair["only_first_right"], pair["only_second_right"]), differing, 0.5))
    )
    assert "data:image/png" in (tmp_path / "analysis/in_service.html").read_text()


def test_an_added_site_makes_a_new_run_and_leaves_the_one_in_service(site, trained, tmp_path):
    site.images = make_dataset(tmp_path / "west", ["west"], count=15, seed=11, distinct=True) / "west"
    sample = filled_sample(site, 30)
    before = listing(trained.folder)
    added = ("--add-site", f"west={site.images}", "--add-labels", sample, *QUICK)
    trained.run("train", *added)
    assert "0 to run" in trained.run("train", *added).out and listing(trained.folder) == before
    site.run = trained.out / "shapes+west/demo/baseline/none/seed42"
    record = json.loads((site.run / "train.json").read_text())
    assert record["counts"]["west"] == 30 and record["sources"] == ["dusk", "fog", "noon", "snow", "west"]
    site.predict("--labels", sample)
    assert "measured" not in site.record()
    trained.run("train", *added[:3], filled_sample(site, 10, name="more.csv"), sample, *QUICK)
    assert (trained.out / "shapes+west-2/demo/baseline/none/seed42/bank.pth").exists()
    assert "--add-labels" in trained.attempt("train", *added[:2]).error


@pytest.mark.parametrize("family", ["resnet", "vit"])
def test_hiding_the_hottest_patches_lowers_the_probability_more_than_hiding_random_ones(
    site, project, tmp_path, family
):
    if family == "vit":
        probe = Project(project.data, project.out, "probe")
        probe.run("train", "--test-domain", "snow", "--backbone", "test_vit", "--weights", "none", "--image-size", "48")
        probe.run("extract_stats")
        site = Site(probe, tmp_path / "vit")
    paths = sorted(site.images.glob("*/*"))
    predictor = Predictor(site.run).fit(paths, [path.parent.name for path in paths])
    rng, after_hottest, after_random = np.random.default_rng(0), [], []
    for path in paths[::10]:
        explained = predictor.explain(path)
        column, side = predictor.classes.index(explained.prediction), len(explained.pixels) // 6
        assert explained.probability == pytest.approx(predictor(path)[0, column], abs=1e-3)
        hottest = np.argsort(-explained.heat[::side, ::side].ravel())[:8]
        for cells, results in ((hottest, after_hottest), (rng.permutation(36)[:8], after_random)):
            hidden = np.kron(np.isin(np.arange(36), cells).reshape(6, 6), np.ones((side, side), bool))
            grey = explained.pixels.mean((0, 1)).astype(np.uint8)
            results.append(predictor(np.where(hidden[..., None], grey, explained.pixels))[0, column])
    assert np.mean(after_hottest) < np.mean(after_random) - 0.1


def test_the_nearest_training_images_are_shown_or_only_named(site, trained, _shapes):
    name = trained.json("train")["train_files"][0]
    nearest = Predictor(site.run).explain(Image.open(_shapes / name)).neighbours[0]
    assert (nearest.name, nearest.label, nearest.path) == (name, name.split("/")[1], _shapes / name)
    one = ("--images", shutil.copy(_shapes / name, site.file("one.png")), "--explain")
    site.predict(*one)
    with_data = site.file("out.csv.html").read_text()
    (site.run / "train.json").write_text(json.dumps(trained.json("train") | {"data_folder": "/nowhere"}))
    site.predict(*one)
    without = site.file("out.csv.html").read_text()
    assert name in without and with_data.count("<img") == without.count("<img") + 4
    assert not any(torch.is_tensor(value) and value.ndim > 2 for value in trained.pth("profile", RUN).values())
