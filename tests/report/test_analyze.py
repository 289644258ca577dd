"""The report, against the saved predictions that it is made from."""

import csv
import html
import itertools
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import balanced_accuracy_score, recall_score
from support import QUICK, Project, make_dataset, run

from styledg.report import collect, papers, render
from styledg.report.papers import verdict
from styledg.runtime import runs

DOMAINS = ["art_painting", "cartoon", "photo", "sketch"]
FOLDS, SEEDS = DOMAINS[2:], [1, 2]
FULL = papers.Scale("", is_a_papers=True, is_near_chance=False)
NAMES = ["=1+1", "<script>alert(1)</script>", r"\input{x} 100% & $a_b$ #1 ^~", "a|b *c* [d](e)"]


@pytest.fixture(scope="module")
def analysed(tmp_path_factory):
    """Made-up images under PACS's domain names, so that the papers' figures are quoted."""
    folder = tmp_path_factory.mktemp("analysed")
    project = Project(make_dataset(folder / "data", DOMAINS, ["$a_{", "<b>", "=c"], count=5), folder / "runs")
    methods = ["--method", "baseline", "mixstyle", "enin", "enin@patch_ratio=0.5"]
    project.run("train", *methods, "--test-domain", *FOLDS, "--seed", *SEEDS, *QUICK, "--watch-target")
    project.run("extract_stats")
    project.run("tta", "--mode", "all", "auto", "--figures")
    project.run("tta", *methods, "--mode", "plain", "hoper", "hoper_unfiltered", "--figures")
    project.run("tta", "--method", "enin", "--mode", "hoper@batch_size=4", "tent", "tent@batch_size=4")
    project.run("tta", "--method", "enin@patch_ratio=0.5", "--mode", "hoper@patch_ratio=0.125")
    shutil.rmtree(project.data)
    project.run("analyze")
    return project


def table(project, name):
    return pd.read_csv(project.folder / "analysis/tables" / f"{name}.csv", index_col=0)


def accuracies(project, method, mode, key="probs"):
    """Percent, (folds, seeds)."""
    saved = [[project.npz(mode, f"{method}/{fold}/seed{seed}") for seed in SEEDS] for fold in FOLDS]
    return np.array([[100 * np.mean(one[key].argmax(-1) == one["labels"]) for one in row] for row in saved])


def test_the_tables_hold_what_the_predictions_say(analysed):
    per_source = accuracies(analysed, "baseline", "single_1", "source_probs")
    row = table(analysed, "thesis_1").loc["single_1"]
    assert list(row[FOLDS]) == pytest.approx(per_source.mean(1))
    assert row["sketch sd"] == pytest.approx(per_source[1].std(ddof=1))
    sources = table(analysed, "thesis_11-14_fold2").loc["single_1", DOMAINS[:3]]
    assert sources.mean() == pytest.approx(per_source[1].mean())
    inper = table(analysed, "inper_1").loc["InPer (EnIn + HoPer)", "mean"]
    assert inper == pytest.approx(accuracies(analysed, "enin", "hoper").mean())
    listed = pd.read_csv(analysed.folder / "analysis/accuracies.csv")
    assert list(listed.columns) == ["method", "mode", "domain", "seed", "accuracy"]
    listed = listed.query("method == 'baseline' and mode == 'single_0'")["accuracy"]
    assert list(100 * listed) == pytest.approx(accuracies(analysed, "baseline", "single_0").ravel())


def test_claims_are_paired_differences(analysed):
    claims = table(analysed, "claims")
    gain = (accuracies(analysed, "enin", "plain") - accuracies(analysed, "baseline", "plain")).ravel()
    expected = [4, gain.mean(), *stats.ttest_1samp(gain, 0).confidence_interval()]
    assert list(claims.loc["EnIn beats the baseline"])[:4] == pytest.approx(expected)
    means = gain.reshape(len(FOLDS), len(SEEDS)).mean(1)
    favour, *across = list(claims.loc["EnIn beats the baseline"])[5:]
    assert favour == f"{sum(means > 0)} of 2"
    assert across == pytest.approx(list(stats.ttest_1samp(means, 0).confidence_interval()))
    assert (
        "Preset demo: tiny at 72 px, 2 epochs, seeds 1, 2"
        in (analysed.folder / "analysis/tables/claims.tex").read_text()
    )


def test_a_claim_is_judged_only_by_runs_that_can_judge_it():
    words = [verdict(*interval, 3, FULL) for interval in [(0.1, 2), (-2, -0.1), (-1, 5), (None, None)]]
    assert words == ["held", "did not hold", *["cannot tell at this scale"] * 2]
    assert verdict(-2, -1, 1, FULL) == "cannot tell from one seed"
    assert verdict(-2, -1, 3, FULL._replace(is_near_chance=True)).startswith("cannot tell")
    assert verdict(-2, -1, 3, FULL._replace(is_a_papers=False)) == "did not hold with this recipe"


def test_any_setting_that_varies_gets_a_curve_and_no_variant_is_the_headline(trained):
    variants = "single_1@strength=0.25", "single_1@strength=0.5", "hoper@stage=1"
    trained.run("tta", "--mode", "plain", "single_1", *variants)
    best = trained.folder / "baseline/snow/seed42/tta/single_1@strength=0.5.json"
    for path in best.parent.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"accuracy": 0.9 if path == best else 0.5}))
    trained.run("analyze")
    assert list(table(trained, "ablation_strength")["strength"]) == [0.25, 0.5, 1]
    assert list(table(trained, "ablation_strength")["mean"]) == [50, 90, 50]
    assert (trained.folder / "analysis/figures/ablation_strength.png").exists()
    assert "strength" not in json.loads((trained.folder / "analysis/summary.json").read_text())["finding"]["text"]


def hypotheses(restyled):
    """Verdicts for domains of rising strength. `restyled(stage, target, source)` is an accuracy, before some noise."""
    rng, rows, strength = np.random.default_rng(0), [], {"d": 0.5, "b": 0.6, "c": 0.7, "a": 0.8}
    for target, seed in itertools.product(strength, range(3)):
        rows.append(("baseline/plain", target, seed, {"accuracy": strength[target]}))
        for stage in range(3):
            others = {name: value for name, value in strength.items() if name != target}
            own = {k: restyled(stage, strength[target], value) + rng.normal(0, 0.002) for k, value in others.items()}
            summary = {"accuracy": 0.0, "source_accuracy": own, "mean_source_accuracy": np.mean(list(own.values()))}
            rows.append((f"baseline/single_{stage}", target, seed, summary))
    results = collect.Results(pd.DataFrame(rows, columns=["pipeline", "domain", "seed", "summary"]), {}, [])
    return [(row[0], row[2].value, row[5]) for row in papers.claims(results, FULL).rows[:4]]


def test_the_three_hypotheses_get_the_verdicts_that_were_planted():
    _, gaps, verdicts = zip(*hypotheses(lambda stage, target, source: target - 0.02 * stage + 0.3 * source))
    assert verdicts == ("held",) * 4 and gaps == pytest.approx([3, 9, 22, (4.5 + 6) / 2], abs=0.4)
    found = hypotheses(lambda stage, target, source: target + 0.15 * (target == 0.6) + 0.02 * stage - 0.3 * source)
    assert [row[2] for row in found] == ["did not hold"] * 4 and "c over b" in found[1][0]


def test_the_choices_of_epoch_stand_side_by_side(analysed):
    rows = table(analysed, "epochs")
    assert list(rows.loc["enin, last", FOLDS]) == pytest.approx(100 * watched(analysed, lambda own: own[-1]))
    best = watched(analysed, lambda own: max(own, key=lambda entry: entry["target_accuracy"]))
    assert list(rows.loc["enin, best target (oracle)", FOLDS]) == pytest.approx(100 * best)
    assert list(rows.loc["enin, best validation", FOLDS]) == pytest.approx(
        accuracies(analysed, "enin", "plain").mean(1)
    )


def watched(project, choose):
    histories = [[project.json("train", f"enin/{fold}/seed{seed}")["history"] for seed in SEEDS] for fold in FOLDS]
    return np.mean([[choose(own)["target_accuracy"] for own in row] for row in histories], 1)


def test_ablations_stand_beside_their_defaults(analysed):
    assert list(table(analysed, "ablation_batch_size").loc["enin/tent", "batch size"]) == [4, 64]
    rows = table(analysed, "ablation_patch_ratio").loc["enin/plain (in training)"]
    expected = [accuracies(analysed, method, "plain").mean() for method in ("enin", "enin@patch_ratio=0.5")]
    assert list(rows["patch ratio"]) == [0.25, 0.5] and list(rows["mean"]) == pytest.approx(expected)
    ratios = table(analysed, "ablation_patch_ratio")["patch ratio"]
    assert list(ratios["enin/hoper (in training)"]) == [0.25, 0.5]
    assert list(ratios["enin@patch_ratio=0.5/hoper"]) == [0.125, 0.25]


def test_the_report_opens_with_the_finding_marks_quotes_and_stands_alone(analysed):
    folder = analysed.folder / "analysis"
    page, text = (folder / "report.html").read_text(), (folder / "report.md").read_text()
    finding = json.loads((folder / "summary.json").read_text())["finding"]
    assert finding["winner"] in text.split("\n\n")[1] and "points against baseline/plain" in finding["text"]
    assert "sketch (quoted)" in text and "The recipe differs" in text and "not those published for PACS" in text
    notes = (folder / "tables/accuracy.md").read_text()
    assert "of its steps also scored sketch" in notes and "compared once on the target accuracy" in notes
    assert "coefficient (quoted)" not in text  # the thesis's is over four folds
    figures = {path.stem for path in folder.glob("figures/*.pdf")}
    assert figures == {
        *("drop_curves", "homeoscore", "ablation_patch_ratio", "ablation_batch_size", "examples", "masks"),
        *("tsne_by_domain", "tsne_by_class", "tsne_of_methods"),
    }
    assert re.findall(r'src="(.{14})', page) == ["data:image/png"] * len(figures) and "<b>" not in page


def test_the_reference_reaches_the_mixed_model(analysed, tmp_path):
    copy = Project(analysed.data, shutil.copytree(analysed.out, tmp_path / "runs"))
    for reference, mode, ours in (
        ("baseline/plain", "single_1", accuracies(copy, "baseline", "single_1", "source_probs")),
        ("enin/plain", "enin/hoper", accuracies(copy, "enin", "hoper")),
    ):
        copy.run("analyze", "--no-figures", "--reference", reference)
        effect = copy.json("summary", "analysis")["mixed_model"]["vs_reference"][mode]
        assert 100 * effect["coef"] == pytest.approx((ours - accuracies(copy, *reference.split("/"))).mean(), abs=1e-6)


def test_a_copy_of_the_summaries_gives_the_same_tables_and_names_the_missing_figure(analysed, tmp_path):
    heavy = shutil.ignore_patterns("*.npz", "*.pth", "analysis")
    copy = Project(analysed.data, shutil.copytree(analysed.out, tmp_path / "runs", ignore=heavy))
    assert "histogram of HomeoScores is not drawn" in copy.run("analyze").out
    for name in ("accuracy", "claims"):
        assert table(copy, name).equals(table(analysed, name))
    figures = {path.stem for path in copy.folder.glob("analysis/figures/*.png")}
    assert "drop_curves" in figures and "homeoscore" not in figures


def test_its_own_accuracies_can_be_analysed_as_a_table(analysed, tmp_path):
    flags = ("--table", analysed.folder / "analysis/accuracies.csv", "--reference", "baseline/plain")
    run("analyze", *flags, "--out", tmp_path, "--no-figures")
    model = json.loads((tmp_path / "summary.json").read_text())["mixed_model"]
    assert model["fits"]["vs_reference"]["n"] == 4 * 4 and len(model["among_modes"]) == 10
    effect = model["vs_reference"]["enin/hoper"]
    gain = accuracies(analysed, "enin", "hoper") - accuracies(analysed, "baseline", "plain")
    assert 100 * effect["coef"] == pytest.approx(gain.mean(), abs=1e-6)


def test_one_run_is_enough_and_unequal_recipes_are_named(trained):
    assert "tta.py" in trained.attempt("analyze").error
    trained.run("tta", "--mode", "plain")
    assert "nothing won" in trained.run("analyze").out
    trained.train("--method", "dsu", "--lr", "0.001")
    trained.run("extract_stats", "--method", "dsu", "--estimator", "ema")
    trained.run("tta", "--method", "dsu", "--mode", "plain")
    printed = trained.run("analyze", "--no-figures").out
    assert (
        "not comparable, because they differ in: lr (0.001, 0.005), estimator" in printed and "no interval" in printed
    )


def test_a_mode_that_each_fold_has_tuned_for_itself_is_comparable(analysed, tmp_path):
    copy = Project(analysed.data, shutil.copytree(analysed.out, tmp_path / "runs"))
    for mode, is_named in {"tent@tuned=true": False, "tent": True}.items():
        for fold, lr in zip(FOLDS, (0.1, 0.01)):
            for path in copy.folder.glob(f"enin/{fold}/*/tta/tent.json"):
                summary = json.loads(path.read_text())
                summary |= {"mode": mode, "settings": summary["settings"] | {"lr": lr}}
                path.with_name(f"{mode}.json").write_text(json.dumps(summary))
        selected = [one for one in runs.Experiment(copy.out, "data", "demo", ()).trained() if one.method == "enin"]
        assert any("differ in: lr" in caveat for caveat in collect.load(selected).caveats) == is_named


@pytest.mark.parametrize("file, name", [("train.json", "training"), ("tta/plain.json", "inference")])
def test_a_pair_has_to_share_the_precision_that_was_used(trained, file, name):
    trained.train("--method", "dsu")
    trained.run("tta", "--method", "baseline", "dsu", "--mode", "plain")
    path = next(trained.folder.glob(f"dsu/*/seed*/{file}"))
    record = json.loads(path.read_text())
    asked, used = record["settings"]["precision"], record["precision"]

    def printed(asked, used):
        path.write_text(
            json.dumps({**record, "precision": used, "settings": {**record["settings"], "precision": asked}})
        )
        return trained.run("analyze", "--no-figures").out

    assert "not comparable" not in printed("auto" if asked == used else used, used)
    assert f"not comparable, because they differ in: {name} precision (" in printed(asked, "fp16")


@pytest.fixture
def named(tmp_path):
    render.save(
        render.Table("t", NAMES[2], ["name", NAMES[1]], [[name, render.Number(-1.5)] for name in NAMES]), tmp_path
    )
    return tmp_path


def test_names_stay_text_in_html_markdown_and_csv(named):
    parser, texts = HTMLParser(), []
    parser.handle_data = texts.append
    own = {"sections": {"All": [render.Table("t", "title", ["name"], [[name] for name in NAMES])]}}
    render.page("report.html", named / "t.html", title="", finding="", notes=[], figures={}, advice=[], **own)
    parser.feed((named / "t.html").read_text())
    assert set(NAMES) <= set(texts)
    markdown = (named / "t.md").read_text()
    assert "<script" not in markdown and r"a\|b \*c\* \[d\](e)" in markdown
    assert list(csv.reader((named / "t.csv").read_text().splitlines()))[1] == ["'=1+1", "-1.5"]


def test_names_stay_text_in_latex(named):
    assert r"\textbackslash{}input\{x\} 100\% \& \$a\_b\$ \#1" in (named / "t.tex").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_every_latex_table_compiles(analysed, named):
    tables = [named / "t.tex", *analysed.folder.glob("analysis/tables/*.tex")]
    body = "\\clearpage\n".join(path.read_text() for path in tables)
    (named / "main.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    result = subprocess.run(["pdflatex", "-halt-on-error", "main"], cwd=named, capture_output=True, input=b"")
    assert result.returncode == 0, result.stdout[-800:]


def test_a_fold_that_only_one_method_has_reached_is_left_out_of_the_thesis_table(analysed, tmp_path):
    copy = Project(analysed.data, shutil.copytree(analysed.out, tmp_path / "runs"))
    for method in ("baseline", "mixstyle"):
        shutil.rmtree(copy.folder / method / FOLDS[0])
    copy.run("analyze", "--no-figures")
    ours, whole = table(copy, "thesis_1"), table(analysed, "thesis_1")
    kept = [column for column in whole if column.startswith(FOLDS[1])]
    assert FOLDS[0] not in ours and FOLDS[0] in table(copy, "inper_1")
    pd.testing.assert_frame_equal(ours[kept], whole[kept])


@pytest.mark.parametrize("modes", [("plain", "single_1"), ("single_1",)])
def test_a_users_report_shows_what_went_wrong_and_not_the_papers(trained, modes):
    make_dataset(trained.data, ["snow"], ["<arc>"], count=4, seed=4)  # a class that the model cannot predict
    trained.run("tta", "--mode", *modes)
    trained.run("analyze", "--no-figures")
    adapted = trained.npz("single_1")
    saved = adapted | {"probs": adapted["plain_probs"]}
    truth, predicted = saved["classes"][saved["labels"]], saved["classes"][saved["probs"].argmax(1)]
    page = (trained.folder / "analysis/report.html").read_text()
    finding = trained.json("summary", "analysis")["finding"]["text"]
    assert "never predicts" in finding and "<arc>" in finding and len(re.findall(r"\.( |$)", finding)) == 2
    balanced = (balanced_accuracy_score(truth, own["classes"][own["probs"].argmax(1)]) for own in (saved, adapted))
    assert finding.startswith("In balanced accuracy") and f"{max(balanced):.1%}" in finding
    assert "Thesis" not in page and "InPer" not in page and "<arc>" not in page
    assert (trained.folder / "analysis/tables/thesis_1.csv").exists()
    assert table(trained, "overview").loc["baseline/plain", "balanced accuracy"] == pytest.approx(
        100 * balanced_accuracy_score(truth, predicted)
    )
    recall = table(trained, "recall")["snow"]
    assert list(recall) == pytest.approx(100 * recall_score(truth, predicted, labels=list(recall.index), average=None))
    opening, worst = html.unescape(page.partition("<nav>")[0]), recall.sort_index().idxmin()
    assert f"{balanced_accuracy_score(truth, predicted):.1%} on snow" in opening and "--sample" in opening
    assert f"does worst on {worst} in snow, where it finds 0% of {sum(truth == worst)} images" in opening
    trained.run("analyze", "--no-figures", "--paper-tables")
    assert "Thesis Table 1" in (trained.folder / "analysis/report.html").read_text()


def test_of_many_classes_only_the_worst_are_listed(tmp_path):
    project = Project(
        make_dataset(tmp_path / "data", ["fog", "snow"], [f"c{k}" for k in range(50)], 2), tmp_path / "runs"
    )
    project.train("--epochs", "1", "--image-size", "16")
    project.run("tta", "--mode", "plain")
    project.run("analyze", "--no-figures")
    assert len(table(project, "recall")) == 40


def test_latex_has_a_label_and_the_best_value_in_bold():
    rows = [
        [name, render.Number(value), render.Number(99), None] for name, value in [("a", 1), ("b", 2), ("(oracle)", 3)]
    ]
    text = render.latex(render.Table("t", "title", ["name", "x", "x (quoted)", "y"], rows, ranked=True))
    assert r"\label{tab:t}" in text and re.findall(r"textbf\{(.*?)\}", text) == ["2.0"] and "{lrr}" in text
