"""The published summaries still give the published accuracies, and the manual prints what is stored."""

import re
import tarfile
from functools import cache

import pandas as pd
import pytest
from scipy import stats
from support import REPO, run


@pytest.fixture(scope="module")
def analysis(tmp_path_factory):
    """By preset, the folder that analyze.py makes from its published summaries."""

    @cache
    def made(preset):
        out = tmp_path_factory.mktemp(preset)
        with tarfile.open(REPO / "results/PACS" / preset / "summaries.tar.xz") as archive:
            archive.extractall(out, filter="data")
        run("analyze", "--preset", preset, "--out", out, "--no-figures")
        return out / "PACS" / preset / "analysis"

    return made


@pytest.mark.parametrize("preset", ["cpu", "inper18_short"])
def test_the_published_summaries_give_the_published_accuracies(preset, analysis):
    folders = analysis(preset), REPO / "results/PACS" / preset
    pd.testing.assert_frame_equal(*(pd.read_csv(folder / "accuracies.csv") for folder in folders))


def test_the_report_knows_the_papers_weights_and_what_chose_the_short_recipe(analysis):
    report = (analysis("inper18_short") / "report.md").read_text()
    assert "not comparable: epochs 5 (paper: 50), preset" in report and "(paper: IMAGENET1K" not in report
    assert "they differ in: training precision (bf16, fp32), inference precision" in report
    assert "a pilot that scored sketch" in report


def printed(page, heading, label):
    """The figures of the first row with that label under a heading, without deviations or quoted figures."""
    text = (REPO / page).read_text().partition(heading)[2]
    row = next(line for line in text.splitlines() if line.startswith(f"| {label}"))
    return [float(re.split("[±(]", cell)[0]) for cell in row.split("|")[2:-1] if cell.strip()]


def stored(file, mode):
    """Percent by domain, and their mean."""
    rows = pd.read_csv(REPO / "results" / file)
    means = 100 * rows[rows["mode"] == mode].groupby("domain")["accuracy"].mean()
    return [*means, means.mean()]


def as_printed(figures):
    return pytest.approx(figures, abs=0.051)


@pytest.mark.parametrize(
    ("label", "file", "mode"),
    [
        ("script", "probe/script.csv", "class_token"),
        ("`probe` |", "probe/accuracies.csv", "plain"),
        ("`probe` with `auto`", "probe/accuracies.csv", "auto"),
        ("`dino`", "dino/accuracies.csv", "plain"),
        ("`probe` without views", "probe/without_views.csv", "plain"),
        ("that on DINOv2-B", "probe/dinov2_base.csv", "plain"),
        ("and with `auto`", "probe/siglip.csv", "auto"),
    ],
)
def test_the_manual_prints_the_stored_accuracies(label, file, mode):
    both = stored(f"PACS/{file}", mode) + stored(f"Office31/{file}", mode)
    assert printed("docs/results.md", "## PACS and Office-31", label) == as_printed(both)


@pytest.mark.parametrize(
    ("label", "method", "mode", "folds"),
    [
        ("baseline", "baseline", "plain", 4),
        ("MixStyle", "mixstyle", "plain", 4),
        ("DSU |", "dsu", "plain", 1),
        ("EnIn |", "enin", "plain", 4),
        ("EnIn + HoPer", "enin", "hoper", 4),
    ],
)
def test_the_manual_prints_every_fold_at_full_size(label, method, mode, folds):
    runs = pd.read_csv(REPO / "results/PACS/inper18_short/accuracies.csv")
    percent = 100 * runs[(runs["method"] == method) & (runs["mode"] == mode)].sort_values("domain")["accuracy"]
    assert len(percent) == folds
    assert printed("docs/results.md", "## EnIn", label) == as_printed(list(percent))


def rows_by_mode(heading):
    """The other cells of each row under a heading that starts with a mode."""
    section = (REPO / "docs/results.md").read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| `")]
    return {label.split("`")[1]: cells for label, *cells in rows}


def test_the_manual_prints_every_mode_under_every_stream():
    runs = pd.read_csv(REPO / "results/adaptation/streams.csv")
    assert runs.groupby(["mode", "stream"]).size().eq(4 * 3).all()  # targets and seeds
    by_seed = 100 * runs.pivot_table("accuracy", "seed", ["mode", "stream"])
    rows = rows_by_mode("Streams")
    assert set(runs["mode"]) - rows.keys() == {"selective_0_3", "selective_1_3", "selective_2_3"}  # as single_3
    for mode, cells in rows.items():
        for stream, cell in zip(("shuffled", "by_class", "skewed"), cells):
            if cell == "the same":
                assert (mode, stream) not in by_seed
            else:
                seeds = by_seed[mode, stream]
                assert [float(figure) for figure in cell.split("±")] == as_printed([seeds.mean(), seeds.std()])


def test_the_manual_prints_the_modes_at_medical_sites_with_their_intervals():
    runs = pd.read_csv(REPO / "results/adaptation/medical.csv")
    by_site = 100 * runs.pivot_table("balanced", ["data", "target"], "mode")
    rows = rows_by_mode("Restyling at medical sites")
    assert rows.keys() == set(by_site)
    for mode, cells in rows.items():
        by_set = [by_site.loc[name, mode].mean() for name in ("BloodCells", "BreastUltrasound", "Colon", "Cervix")]
        assert [float(cell) for cell in cells[:5]] == as_printed([*by_set, by_site[mode].mean()])
        if mode != "plain":
            gains = by_site[mode] - by_site["plain"]
            expected = [gains.mean(), *stats.ttest_1samp(gains, 0).confidence_interval()]
            assert [float(figure) for figure in re.findall(r"[-+]?\d+\.\d", cells[5])] == as_printed(expected)


@pytest.mark.parametrize(
    ("label", "file", "mode"),
    [
        ("`probe`", "accuracies.csv", "plain"),
        ("`probe` with `auto`", "accuracies.csv", "auto"),
        ("The same with `auto`", "siglip.csv", "auto"),
        ("`probe` on DINOv2-B", "dinov2_base.csv", "plain"),
    ],
)
def test_the_readme_repeats_them(label, file, mode):
    means = [stored(f"{data}/probe/{file}", mode)[-1] for data in ("PACS", "Office31")]
    assert printed("README.md", "## Results", label)[:2] == as_printed(means)


def whole_targets(mode):
    cases = pd.read_csv(REPO / "results/auto/cases.csv").query("case == 'whole'")
    return cases[cases["mode"] == mode].assign(percent=lambda rows: 100 * rows["balanced"])


def medical(mode):
    return whole_targets(mode).query("data not in ['Office31', 'PACS-3']")


@pytest.mark.parametrize(("label", "data"), [("Office-31", "Office31"), ("PACS without", "PACS-3")])
def test_the_manual_prints_the_stored_figures_of_photographs(label, data):
    modes = "plain", "auto", "40 labels", "80 labels"
    means = [whole_targets(mode).groupby("data")["percent"].mean()[data] for mode in modes]
    assert printed("docs/results.md", "## New sites", label) == as_printed(means)


@pytest.mark.parametrize(
    ("label", "mode"),
    [("The model", "plain"), ("Adapted", "auto"), ("After 40", "40 labels"), ("After 80", "80 labels")],
)
def test_the_readme_prints_the_stored_figures_of_the_medical_sets(label, mode):
    rows = medical(mode)
    means = [*rows.groupby("data", sort=False)["percent"].mean(), rows["percent"].mean()]
    assert printed("README.md", "## Results", label) == as_printed(means)


@pytest.mark.parametrize(
    ("label", "mode"), [("`plain`", "plain"), ("`--class-shares", "mixed"), ("40 labels in rounds", "40 labels")]
)
def test_the_manual_prints_the_stored_figures_of_new_sites(label, mode):
    percent = medical(mode)["percent"]
    assert printed("docs/results.md", "## New sites", label)[:10] == as_printed([*percent, percent.mean()])
