"""The figures of the README and the manual, against the files in results/."""

import re
import tarfile
from functools import cache

import pandas as pd
import pytest
from scipy import stats
from support import REPO, run

import train
from adaptation import verdicts

METHODS = {"baseline": "baseline", "MixStyle": "mixstyle", "EnIn": "enin"}


def table(first_cell, page="README.md"):
    """The page's table whose header starts so, as {row: {column: cell}}."""
    text = re.search(rf"^\| {first_cell} \|.*?\n\n", (REPO / page).read_text(), re.DOTALL | re.MULTILINE)[0]
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in text.strip().splitlines())
    return {row[0]: dict(zip(header[1:], row[1:])) for row in rows}


def by_seed(folder, method, mode):
    rows = pd.read_csv(REPO / "results" / folder / "accuracies.csv")
    return 100 * rows[(rows["method"] == method) & (rows["mode"] == mode)].groupby("seed")["accuracy"].mean()


def test_the_cpu_table():
    rows = table("Training")
    assert list(rows) == list(METHODS)
    for name, cells in rows.items():
        for mode, cell in cells.items():
            means = by_seed("PACS/cpu", METHODS[name], mode.lower())
            assert cell == f"{means.mean():.1f} ± {means.std():.1f}"


def test_the_quoted_means():
    quoted = pd.read_csv(REPO / "reporting/published.csv").set_axis(
        ["table", "data", "row", "column", "value", "sd"], axis=1
    )
    value = quoted[quoted["data"] == "PACS"].set_index(["table", "row", "column"])["value"].sort_index()
    single_1, enin = value["thesis_1", "single_1"].mean(), value["inper_2", "enin/plain", "mean"]
    inper = value["inper_2", "enin/hoper", "mean"]
    sentence = f"{single_1:.1f} for `single_1` .*?, {enin:.1f} for EnIn, {inper:.1f} for InPer"
    assert re.search(sentence, " ".join((REPO / "README.md").read_text().split()))
    assert next(iter(table("Pipeline").values()))["PACS"] == f"{single_1:.1f} to {inper:.1f}, quoted"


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


@pytest.mark.parametrize("preset", ["cpu", "inper18_short", "thesis"])
def test_the_published_summaries_give_the_published_accuracies(preset, analysis):
    folders = analysis(preset), REPO / "results/PACS" / preset
    pd.testing.assert_frame_equal(*(pd.read_csv(folder / "accuracies.csv") for folder in folders))


def test_the_report_knows_the_papers_weights_and_what_chose_the_short_recipe(analysis):
    report = (analysis("inper18_short") / "report.md").read_text()
    assert "not comparable: epochs 5 (paper: 50), preset" in report and "(paper: IMAGENET1K" not in report
    assert "These runs are not comparable" not in report
    assert "a pilot that scored sketch" in report


def test_the_short_recipe_has_the_best_source_validation():
    best = pd.read_csv(REPO / "results/PACS/inper18_short/rate_and_batch.csv").nlargest(1, "val_accuracy").iloc[0]
    recipe = train.PRESETS["inper18_short"]
    assert (recipe.lr, recipe.batch_size) == (best["lr"], best["batch_size"])


def test_the_headline_table():
    sources = [("probe/script", "class_token"), ("probe/script", "unit_halves")]
    sources += [(f"{preset}/accuracies", mode) for preset in ("probe", "dino") for mode in ("plain", "auto")]
    _, *rows = table("Pipeline").values()
    for cells, (file, mode) in zip(rows, sources, strict=True):
        for column in ("PACS", "Office-31"):
            found = pd.read_csv(REPO / "results" / column.replace("-", "") / f"{file}.csv")
            assert cells[column] == f"{100 * found.loc[found['mode'] == mode, 'accuracy'].mean():.1f}"


def test_the_headline_minutes():
    times = pd.concat(pd.read_csv(path, index_col=0) for path in REPO.glob("results/PACS/*/time.csv"))
    script, probe, dino = (f"{times['cpu_seconds'][name] / 60:.0f}" for name in ("script", "probe", "dino"))
    rate = pd.read_csv(REPO / "results/PACS/thesis/speed.csv", index_col=0)["images_per_second"]["bf16"]
    images = 9991 * 3 * 0.8 * 50  # each is a source in three folds, with a fifth kept for validation, for 50 epochs
    papers = f"{round(images / rate / 60, -2):,.0f}, estimated"
    cells = [row["Minutes of one core, PACS"] for row in table("Pipeline").values()]
    assert cells == [papers, script, "", probe, "", f"{dino} a seed", ""]


def test_the_verdict_quotes_the_benchmarks_error():
    whole = pd.read_csv(REPO / "results/auto/cases.csv").query("case == 'whole'")
    missed = (whole["estimated"] - whole["auto"]).abs()
    assert (round(missed.mean(), 2), round(missed.max(), 2)) == (verdicts.MEAN_ERROR, verdicts.WORST_ERROR)


def test_the_manual_sets_the_short_runs_beside_the_papers_table():
    ours = pd.read_csv(REPO / "results/PACS/inper18_short/accuracies.csv")
    ours = 100 * ours.pivot(index=["method", "mode"], columns="domain", values="accuracy")
    assert ours.shape[1] == 4 and ours.notna().all(axis=None)
    ours["mean"] = ours.mean(axis=1)
    quoted = pd.read_csv(REPO / "reporting/published.csv").query("table == 'inper_1' and dataset == 'PACS'")
    quoted = quoted.set_index(["row", "column"])["value"]
    rows = table("ResNet-18", "docs/results.md")
    assert len(rows) == len(ours)
    for name, cells in rows.items():
        method, mode, *_ = *name.lower().split(" + "), "plain"
        for column, cell in cells.items():
            own, theirs = ours.loc[(method, mode), column], quoted.get((f"{method}/{mode}", column))
            assert cell == f"{own:.1f}" + (f" ({theirs:.1f})" if theirs else "")


def test_the_short_baseline_and_the_manuals_verdicts(analysis):
    baseline, mixstyle, enin = (by_seed("PACS/inper18_short", method, "plain").item() for method in METHODS.values())
    sentence = f"{baseline:.1f} with one seed, .*? it scores {enin:.1f}, .*? MixStyle's {mixstyle:.1f}"
    assert re.search(sentence, " ".join((REPO / "README.md").read_text().split()))
    claims = pd.read_csv(analysis("inper18_short") / "tables/claims.csv", index_col=0)
    for claim, cells in table(r"Claim \| Folds in favour", "docs/results.md").items():
        found = claims.loc[claim.replace(" over 50", "")]
        interval = f"{found['95% from']:+.1f} to {found['to']:+.1f}"
        assert list(cells.values())[:4] == [
            found["domains in favour"],
            f"{found['difference']:+.1f}",
            interval,
            found["verdict"],
        ]


def test_the_manual_sets_the_eleven_modes_beside_the_thesis(analysis):
    per_source = pd.read_csv(analysis("thesis") / "tables/thesis_1.csv", index_col=0)
    averaged = 100 * pd.read_csv(REPO / "results/PACS/thesis/accuracies.csv", index_col=["mode", "domain"])["accuracy"]
    rows = table("ResNet-50", "docs/results.md")
    plain = rows.pop("plain")
    assert len(rows) == 11
    for domain in ("cartoon", "sketch"):
        assert plain[domain] == f"{averaged['plain', domain]:.1f}"
        for mode, cells in rows.items():
            own, quoted = per_source.loc[mode, [domain, f"{domain} (quoted)"]]
            assert cells[domain] == f"{own:.1f} ({quoted:.1f})"
            assert cells[f"{domain}, averaged"] == f"{averaged[mode, domain]:.1f}"


def test_the_other_readings_of_inper():
    runs = pd.read_csv(REPO / "results/PACS/cpu/readings.csv", index_col=["method", "mode", "domain", "seed"])
    accuracy, rows = 100 * runs["accuracy"].sort_index(), table("Reading", "docs/results.md")
    assert len(accuracy) == 6 * len(rows)
    for name, cells in rows.items():
        method, mode, *_ = *name.split(" + "), "plain"
        expected, comparison = [f"{mean:.1f}" for mean in accuracy[method, mode].groupby("domain").mean()], ["", ""]
        if name != "enin":
            gain = accuracy[method, mode] - accuracy["enin", "plain"]
            low, high = stats.ttest_1samp(gain, 0).confidence_interval()
            comparison = [f"{gain.mean():+.1f}", f"{low:+.1f} to {high:+.1f}"]
            assert mode != "plain" or low < 0, "this reading wins, and the manual says that none does"
        assert list(cells.values()) == expected + comparison
    means = 100 * runs.groupby(["mode", "domain"]).mean()
    columns = [("hoper", "admitted_share"), ("hoper", "admitted_accuracy"), ("hoper_unfiltered", "admitted_accuracy")]
    for cells, (mode, column) in zip(table("HoPer's admissions, %", "docs/results.md").values(), columns, strict=True):
        assert list(cells.values()) == [f"{value:.1f}" for value in means.loc[mode, column]]
