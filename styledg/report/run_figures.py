"""The papers' figures, drawn from an experiment's runs, and a curve for each setting that varies."""

import shutil
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from styledg.adapt import figure_arrays, metrics
from styledg.report import tables
from styledg.report.collect import Results
from styledg.report.figures import Tile, panels, save, sheet
from styledg.runtime import files, runs
from styledg.runtime.runs import Run

Arrays = Mapping[str, np.ndarray]  # the content of an .npz file


class Captioned(NamedTuple):
    name: str  # of its files
    caption: str
    figure: Figure


def draw(results: Results, folder: Path) -> tuple[dict[str, str], list[str]]:
    """Replace the folder's figures. Return the captions by file name, and notes on what could not be drawn."""
    shutil.rmtree(folder, ignore_errors=True)
    notes: list[str] = []
    captions = {}
    drawn = chain(_ablations(results), _from_models(results, notes), _drop_curves(results), _homeoscore(results, notes))
    for name, caption, figure in drawn:
        save(figure, folder, name)
        captions[name] = caption
    return captions, notes


def _ablations(results: Results) -> Iterator[Captioned]:
    for setting in results.varied_settings:
        rows = tables.ablation_rows(results, setting)
        if len(rows):
            label = setting.replace("_", " ")
            grid = panels(rows, x="value", y="accuracy", hue="pipeline", marker="o")
            grid.set(xlabel=label)
            if rows["value"].dtype == float and 0 < 8 * rows["value"].min() <= rows["value"].max():
                grid.set(xscale="log")
            yield Captioned(f"ablation_{setting}", f"Target accuracy by {label}.", grid.figure)


def _drop_curves(results: Results) -> Iterator[Captioned]:
    """Draw every uncertainty score of one pipeline."""
    rows = results.frame[["uncertainty" in summary for summary in results.frame["summary"]]]
    # The first choice is single_1, and the second any other mode that restyles a single stage.
    pipeline = max(rows["pipeline"], key=lambda name: (name.endswith("/single_1"), "/single" in name))
    x = "images dropped (%)"
    y = "accuracy on the rest (%)"
    parts = []
    for row in rows[rows["pipeline"] == pipeline].itertuples():
        curves = {score: np.array(measured["curve"]) for score, measured in row.summary["uncertainty"].items()}
        for score, curve in (curves | {"random": row.accuracy}).items():
            parts.append(
                pd.DataFrame({"domain": row.domain, "score": score, x: 100 * metrics.DROP_RATES, y: 100 * curve})
            )
    caption = (
        f"{pipeline}: accuracy after dropping the most uncertain images. The thesis's true-class variance is "
        "scored on the plain prediction, so it starts from there."
    )
    yield Captioned("drop_curves", caption, panels(pd.concat(parts, ignore_index=True), x=x, y=y, hue="score").figure)


def _homeoscore(results: Results, notes: list[str]) -> Iterator[Captioned]:
    """Draw both scores of HoPer's right and wrong pseudo-labels, or add to `notes` why that is not possible."""
    rows = results.frame[results.frame["mode"] == "hoper"]
    methods = list(rows["method"])
    if not methods:
        return
    method = "enin" if "enin" in methods else methods[0]
    paths = [run.folder / "tta" / "hoper.npz" for run in rows.loc[rows["method"] == method, "run"]]
    if not all(path.exists() for path in paths):
        notes.append("The histogram of HomeoScores is not drawn: it needs tta/hoper.npz, which not every run here has.")
        return

    scores = ["homeoscore", "pseudo_entropy"]
    parts = []
    for path in paths:
        arrays = files.read_npz(path)
        parts.append(pd.DataFrame({key: arrays[key] for key in ["labels", "pseudo_label", *scores]}))
    images = pd.concat(parts).reset_index()
    images["pseudo-label"] = np.where(images["labels"] == images["pseudo_label"], "right", "wrong")

    figure, axes = plt.subplots(1, 2, figsize=(7, 2.6), layout="tight")
    for axis, score in zip(axes, scores):
        sns.histplot(images, x=score, hue="pseudo-label", stat="percent", bins=30, common_norm=False, ax=axis)
    threshold = rows["summary"].iloc[0]["settings"]["threshold"]
    axes[0].axvline(threshold, color="black", linestyle="--")
    yield Captioned("homeoscore", f"{method}/hoper, all runs: the two scores, and HomeoScore's threshold.", figure)


def _from_models(results: Results, notes: list[str]) -> Iterator[Captioned]:
    """Draw the arrays that tta.py --figures kept."""
    arrays_by_run = _current_figure_arrays(results, notes)
    if not arrays_by_run:
        return
    first_run, first_arrays = next(iter(arrays_by_run.items()))
    if "examples" in first_arrays:
        yield _examples(first_arrays)
    yield from _tsne_of_stages(first_run, first_arrays)

    # Methods are compared on the first run's fold, where they kept images of the same domains.
    arrays_by_method = {}
    for run, arrays in arrays_by_run.items():
        if run.fold == first_run.fold and np.array_equal(arrays["domains"], first_arrays["domains"]):
            arrays_by_method[run.method] = arrays
    method = "enin" if "enin" in arrays_by_method else first_run.method
    yield _tsne_of_methods(arrays_by_method, method, first_run.test_domain)
    yield _masks(method, arrays_by_method[method])


def _current_figure_arrays(results: Results, notes: list[str]) -> dict[Run, Arrays]:
    """Read each run's figures.npz, if it has one. Add to `notes` those that are stale."""
    arrays_by_run: dict[Run, Arrays] = {}
    for run in results.frame["run"].unique():
        path = run.folder / "figures.npz"
        if not path.exists():
            continue
        arrays = files.read_npz(path)
        if arrays["checkpoint"] != results.trained[run]["checkpoint"] or runs.edits(figure_arrays.record_of(arrays)):
            notes.append(f"The features and masks of {run.name} are stale, and not drawn. Run tta.py with --figures.")
        else:
            arrays_by_run[run] = arrays
    return arrays_by_run


def _examples(arrays: Arrays) -> Captioned:
    pictures = {}
    for (domain, label), picture in zip(arrays["example_names"], arrays["examples"]):
        pictures[domain, label] = picture
    domains = list(dict.fromkeys(domain for domain, _ in pictures))
    classes = list(dict.fromkeys(label for _, label in pictures))
    rows = []
    for domain in domains:
        is_top_row = domain == domains[0]
        rows.append([(pictures.get((domain, label)), label if is_top_row else "") for label in classes])
    return Captioned("examples", "An image of each class and domain, as the network gets it.", sheet(rows, domains))


def _tsne_points(spaces: Arrays, colourings: Arrays) -> pd.DataFrame:
    """Fit t-SNE to each feature space alone. Return a row per space and image, with a column for each colouring."""
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    parts = []
    for name, features in spaces.items():
        reduced = PCA(min(50, *features.shape), random_state=0).fit_transform(features)
        perplexity = min(30, (len(features) - 1) / 3)
        tsne = TSNE(perplexity=perplexity, max_iter=500, init="random", random_state=0)
        x, y = tsne.fit_transform(reduced).T
        parts.append(pd.DataFrame({"space": name, "x": x, "y": y, **colourings}))
    return pd.concat(parts, ignore_index=True)


def _plot_tsne(points: pd.DataFrame, colouring: str) -> Figure:
    grid = panels(
        points,
        x="x",
        y="y",
        hue=colouring,
        col="space",
        hue_order=sorted(set(points[colouring])),
        kind="scatter",
        s=9,
        linewidth=0,
        col_wrap=min(5, points["space"].nunique()),
    )
    return grid.set(xticks=[], yticks=[], xlabel="", ylabel="").figure


def _tsne_of_stages(run: Run, arrays: Arrays) -> Iterator[Captioned]:
    balanced = arrays["balanced"]
    spaces = {"raw pixels": arrays["pixels"][balanced]}
    for stage in range(4):
        spaces[f"stage {stage}"] = arrays[f"stage{stage}"][balanced]
    colourings = {"domain": arrays["domains"][balanced], "class": arrays["labels"][balanced]}
    points = _tsne_points(spaces, colourings)
    for colouring in colourings:
        caption = f"{run.name}: t-SNE of pixels and of each stage's pooled map, by {colouring}."
        yield Captioned(f"tsne_by_{colouring}", caption, _plot_tsne(points, colouring))


def _tsne_of_methods(arrays_by_method: Mapping[str, Arrays], perturbed_method: str, target: str) -> Captioned:
    perturbed = arrays_by_method[perturbed_method]
    in_target = perturbed["domains"] == target
    spaces = {method: arrays["stage3"][in_target] for method, arrays in arrays_by_method.items()}
    spaces[f"{perturbed_method}, perturbed by HoPer"] = perturbed["perturbed"][in_target]
    points = _tsne_points(spaces, {"class": perturbed["labels"][in_target]})
    caption = f"InPer's Figure 3: t-SNE of each method's embeddings of {target}."
    return Captioned("tsne_of_methods", caption, _plot_tsne(points, "class"))


def _masks(method: str, arrays: Arrays) -> Captioned:
    images = arrays["images"]  # (images, height, width, 3)
    colours = plt.get_cmap("viridis")(arrays["masks"])[..., :3]
    tinted = 0.7 * colours + 0.3 * images.mean(3, keepdims=True) / 255
    image_domains = arrays["domains"][arrays["shown"]]
    domains = sorted(set(image_domains))
    rows = []
    for domain in domains:
        tiles: list[Tile] = []
        for index in np.flatnonzero(image_domains == domain):
            tiles += [(images[index], ""), (tinted[index], "")]
        rows.append(tiles)
    caption = f"{method}: images and their entropy masks, where yellow is high."
    return Captioned("masks", caption, sheet(rows, domains))
