"""The report's figures: which saved results each one shows, and its caption."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from styledg import files, metrics
from styledg.report import drawing, tables
from styledg.report.collect import ABLATED, Results
from styledg.report.significance import CELL
from styledg.runs import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Drawn = Iterator[tuple[str, str, "Figure"]]  # file name, caption, figure

LEGIBLE = {"mode": 100, "domain": 24, "seed": 24}  # the most that the figures of a user's table show
SCORE_LABELS = {
    "one_minus_top": "1 - top probability",
    "entropy": "entropy",
    "summed_variance": "summed variance",
    metrics.THESIS_SCORE: "true-class variance (needs labels)",
}


def _overview(results: Results) -> Drawn:
    rows = results.main[~results.main["constant"]]
    adapted = rows[rows["mode"] != "plain"]
    if len(adapted):
        gain = [100 * (summary["accuracy"] - summary["plain_accuracy"]) for summary in adapted["summary"]]
        gains = adapted.assign(gain=gain).pivot_table("gain", "pipeline", "domain", sort=False)
        gains = gains.reindex(index=adapted["pipeline"].unique(), columns=results.domains)
        caption = "What each test-time mode adds to its own model, as a mean over seeds."
        yield "gain", caption, drawing.gain_map(gains, "the same model's plain prediction")
    yield "seeds", "Target accuracy of every run.", drawing.seeds(rows)
    history = [
        {"domain": run.fold, "method": run.method, "seed": run.seed, **entry}
        for run, record in results.trained.items()
        for entry in record["history"]
    ]
    if history:
        yield "learning_curves", "Training, on the source domains only.", drawing.learning_curves(pd.DataFrame(history))
    for setting in ABLATED:
        if len(varied := tables.ablation_rows(results, setting)):
            words = setting.replace("_", " ")
            yield f"ablation_{setting}", f"Target accuracy by {words}.", drawing.ablation(varied, words)


def _drop_curves(results: Results) -> Drawn:
    rows = results.frame[["uncertainty" in summary for summary in results.frame["summary"]]]
    pipeline = min(rows["pipeline"], key=lambda name: (not name.endswith("/single_1"), "/single" not in name))
    curves = {}
    for domain, own in rows[rows["pipeline"] == pipeline].groupby("domain"):
        scores = [summary["uncertainty"] for summary in own["summary"]]
        by_score = {
            label: np.mean([one[score]["curve"] for one in scores], 0)
            for score, label in SCORE_LABELS.items()
            if score in scores[0]
        }
        curves[str(domain)] = by_score | {"random": np.full(metrics.DROP_STEPS, own["accuracy"].mean())}
    caption = (
        f"{pipeline}: accuracy after dropping the most uncertain images. The thesis's true-class variance is "
        "scored on the plain prediction, so it starts from that accuracy."
    )
    method = pipeline.partition("/")[0]
    own = rows[(rows["method"] == method) & ~rows["constant"] & ~rows["ablation"]]
    by_mode = {
        domain: {
            str(mode): np.mean([one["uncertainty"][one["uncertainty_score"]]["curve"] for one in part["summary"]], 0)
            for mode, part in own[own["domain"] == domain].groupby("mode", sort=False)
        }
        for domain in curves
    }
    caption += f" Below: every mode of {method}, each ranked by its own label-free uncertainty."
    yield "drop_curves", caption, drawing.drop_curves(curves, by_mode)


def _hoper_rows(results: Results) -> pd.DataFrame:
    """Those of EnIn, or else of the first method that has any; `saved` is each one's file of predictions."""
    rows = results.frame[results.frame["mode"] == "hoper"]
    rows = rows[rows["method"] == min(rows["method"], key=lambda method: method != "enin", default=None)]
    return rows.assign(saved=[run.folder / "tta" / "hoper.npz" for run in rows["run"]])


def left_out(results: Results) -> list[str]:
    """A note on what a copy of the summaries alone cannot show."""
    if all(path.exists() for path in _hoper_rows(results)["saved"]):
        return []
    return ["The histogram of HomeoScores is not drawn: it needs tta/hoper.npz, which not every run here has."]


def _homeoscore(results: Results) -> Drawn:
    rows = _hoper_rows(results)
    if len(rows) and not left_out(results):
        saved = [files.read_npz(path) for path in rows["saved"]]
        wrong = np.concatenate([one["pseudo_label"] != one["labels"] for one in saved])
        keys = {"HomeoScore": "homeoscore", "entropy": "pseudo_entropy"}
        scores = {label: np.concatenate([one[key] for one in saved]) for label, key in keys.items()}
        marks = {"HomeoScore": rows["summary"].iloc[0]["settings"]["threshold"]}
        caption = f"{rows['method'].iloc[0]}/hoper, all runs: the two scores for right and for wrong pseudo-labels."
        yield "homeoscore", caption, drawing.score_histograms(scores, wrong, marks)


def _tsne(features: np.ndarray) -> np.ndarray:
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    reduced = PCA(min(50, *features.shape), random_state=0).fit_transform(features)
    return TSNE(perplexity=min(30, (len(features) - 1) / 3), init="random", random_state=0).fit_transform(reduced)


def _from_model(run: Run, saved: dict[str, np.ndarray], suffix: str) -> Drawn:
    even, domains, labels = saved["balanced"], saved["domains"], saved["labels"]
    spaces = {"raw pixels": "pixels", **{f"stage {stage}": f"stage{stage}" for stage in range(4)}}
    points = {title: _tsne(saved[key][even]) for title, key in spaces.items()}
    caption = f"{run.name}: t-SNE of pixels and of each stage's pooled map, for source validation and target images."
    yield f"tsne_{suffix}", caption, drawing.embeddings(points, {"domain": domains[even], "class": labels[even]})
    target = domains == run.test_domain
    before, after = (_tsne(saved[key][target]) for key in ("stage3", "perturbed"))  # one fit would glue each pair
    caption = f"{run.name}: target embeddings before and after HoPer's perturbation, each in its own t-SNE."
    figure = drawing.embeddings({"before": before, "after": after}, {"class": labels[target]})
    yield f"perturbation_{suffix}", caption, figure
    caption = f"{run.name}: images, and their entropy masks."
    yield f"masks_{suffix}", caption, drawing.masks(saved["images"], saved["masks"], domains[saved["shown"]])


def _all(results: Results) -> Drawn:
    yield from _overview(results)
    yield from _drop_curves(results)
    yield from _homeoscore(results)
    illustrated = [run for run in results.frame["run"].unique() if (run.folder / "figures.npz").exists()]
    for number, run in enumerate(illustrated, 1):
        saved = files.read_npz(run.folder / "figures.npz")
        if saved["checkpoint"] == results.trained[run]["checkpoint"]:
            yield from _from_model(run, saved, f"{number}_{run.method.partition('@')[0]}")


def draw(results: Results, folder: Path) -> dict[str, str]:
    """Captions by file name. Drawing takes a while, so it is skipped when neither results nor code have changed."""
    sources = [Path(__file__), Path(drawing.__file__), *(run.folder / "figures.npz" for run in results.trained)]
    inputs = files.digest(
        [
            [[run.name for run in results.frame["run"]], list(results.frame["summary"])],
            [files.stamp(path) for path in sources if path.exists()],
            left_out(results),
        ]
    )
    index = folder / "figures.json"
    if index.exists():
        saved = files.read_json(index)
        if saved["inputs"] == inputs and all((folder / f"{name}.png").exists() for name in saved["captions"]):
            return saved["captions"]
    shutil.rmtree(folder, ignore_errors=True)
    captions = {}
    for name, caption, figure in _all(results):
        drawing.save(figure, folder, name)
        captions[name] = caption
    files.write_json(index, {"inputs": inputs, "captions": captions})
    return captions


def draw_table(table: pd.DataFrame, reference: str, folder: Path) -> tuple[dict[str, str], list[str]]:
    """What accuracies alone can show: captions by file name, and a note if the table is too large to draw."""
    for column, limit in LEGIBLE.items():
        if table[column].nunique() > limit:
            return {}, [f"No figures are drawn for more than {limit} {column}s. Split the table to get them."]
    wide = table.pivot(index=CELL, columns="mode", values="accuracy")[table["mode"].unique()]
    gains = 100 * wide.sub(wide[reference], axis=0).drop(columns=reference).groupby("domain").mean().T
    captions = {}
    if len(gains := gains.dropna(how="all")):
        drawing.save(drawing.gain_map(gains, reference), folder, "gain")
        captions["gain"] = f"Each mode minus {reference} on the same domain and seed, as a mean over seeds."
    drawing.save(drawing.seeds(table.assign(pipeline=table["mode"])), folder, "seeds")
    return captions | {"seeds": "Accuracy of every run."}, []
