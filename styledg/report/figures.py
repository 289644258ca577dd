"""The report's figures: which saved results each one shows, how, and its caption."""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from styledg.adapt import metrics
from styledg.report import tables
from styledg.report.collect import ABLATED, Results
from styledg.report.significance import CELL
from styledg.runtime import files

Drawn = Iterator[tuple[str, str, Figure]]  # file name, caption, figure

LEGIBLE = {"mode": 100, "domain": 24, "seed": 24}  # the most that the figures of a user's table show
LEGEND_LIMIT = 20  # classes
STYLE = {"text.parse_math": False, "font.size": 9, "pdf.fonttype": 42}  # a $ in a class name is a $
plt.switch_backend("agg")
sns.set_theme("paper", "ticks", "colorblind", rc=STYLE)


def panels(rows: pd.DataFrame, x: str, y: str, hue: str, col: str = "domain", same_y: bool = False, **how: Any) -> Any:
    """A panel for each value of `col`, with lines unless `how` says otherwise."""
    usual: dict[str, Any] = {"height": 2.4, "facet_kws": {"sharex": False, "sharey": same_y, "legend_out": False}}
    usual |= {} if "kind" in how else {"kind": "line", "errorbar": None}
    usual |= {} if "row" in how else {"col_wrap": min(4, rows[col].nunique())}
    grid = sns.relplot(rows, x=x, y=y, hue=hue, col=col, legend=rows[hue].nunique() <= LEGEND_LIMIT, **usual | how)
    if grid.legend:
        sns.move_legend(grid, "center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return grid.set_titles("{col_name}").tight_layout()


def sheet(
    rows: Sequence[Sequence[tuple[np.ndarray | None, str]]], names: Sequence[str] = (), side: float = 1.2
) -> Figure:
    """Pictures with their titles, and the `names` of their rows."""
    columns, shape = max(map(len, rows)), next(own.shape for row in rows for own, _ in row if own is not None)
    size = side * columns + 0.3, (side * shape[0] / shape[1] + 0.2) * len(rows)
    figure, axes = plt.subplots(len(rows), columns, squeeze=False, figsize=size, layout="tight")
    plt.setp(axes, xticks=[], yticks=[], frame_on=False)
    for row, own, name in zip(axes, rows, names or [""] * len(rows)):
        row[0].set_ylabel(name)
        for axis, (picture, title) in zip(row, own):
            axis.imshow(np.full((*shape[:2], 3), 255) if picture is None else picture, interpolation="nearest")
            axis.set_title(title, size=8)
    return figure


def segmentations(
    images: Sequence[np.ndarray], maps: Mapping[str, Sequence[np.ndarray]], classes: Sequence[str]
) -> Figure:
    """A row per image: itself, then each label map. Ignored pixels are black."""
    palette = np.zeros((256, 3))
    palette[: len(classes)] = sns.color_palette("tab20" if len(classes) <= 20 else "turbo", len(classes))
    rows = [[(image, "image"), *((palette[maps[name][k]], name) for name in maps)] for k, image in enumerate(images)]
    figure, patches = sheet(rows, side=2.3), [plt.Rectangle((0, 0), 0, 0, color=own) for own in palette[: len(classes)]]
    if len(classes) <= LEGEND_LIMIT:
        figure.legend(patches, classes, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=6, frameon=False)
    return figure


def gain_map(gains: pd.DataFrame, reference: str) -> Figure:
    figure, axis = plt.subplots(figsize=(1.5 + 0.85 * gains.shape[1], 0.8 + 0.23 * len(gains)))
    limit = max(1.0, float(np.nanquantile(np.abs(gains), 0.95)))
    sns.heatmap(gains, vmin=-limit, vmax=limit, cmap="RdBu", annot=True, fmt="+.1f", yticklabels=True, ax=axis)
    axis.set(title=f"Points of accuracy over {reference}", xlabel="", ylabel="")
    axis.tick_params(labelrotation=0)
    return figure


def seeds(rows: pd.DataFrame) -> Figure:
    height, width = 1 + rows["pipeline"].nunique() / 6, 2 + 2.5 / min(4, rows["domain"].nunique())
    rows = rows.assign(accuracy=100 * rows["accuracy"], seed=rows["seed"].map(str))
    grid = panels(
        rows, "accuracy", "pipeline", "seed", same_y=True, kind="scatter", height=height, aspect=width / height
    )
    return grid.figure


def _overview(results: Results) -> Drawn:
    if len(adapted := results.rivals[results.rivals["mode"] != "plain"]):
        gain = [100 * (summary["accuracy"] - summary["plain_accuracy"]) for summary in adapted["summary"]]
        gains = adapted.assign(gain=gain).pivot_table("gain", "pipeline", "domain", sort=False)
        gains = gains.reindex(index=adapted["pipeline"].unique(), columns=results.domains)
        caption = "What each test-time mode adds to its own model, as a mean over seeds."
        yield "gain", caption, gain_map(gains, "the same model's plain prediction")
    yield "seeds", "Target accuracy of every run.", seeds(results.rivals)
    history = [
        (run.fold, run.method, run.seed, entry["epoch"], name, entry[name])
        for run, record in results.trained.items()
        for entry in record["history"]
        for name in ("val_accuracy", "target_accuracy", "val_loss", "train_loss")
        if name in entry and entry["epoch"]
    ]
    if len(rows := pd.DataFrame(history, columns=["domain", "method", "seed", "epoch", "figure", "value"])):
        grid = panels(
            rows, "epoch", "value", "method", row="figure", units="seed", estimator=None, marker="o", height=1.9
        )
        for axis, name in zip(grid.axes[:, 0], grid.row_names):
            axis.set_ylabel(name)
        yield "learning_curves", "Training, by held-out domain; val is source validation.", grid.figure
    for setting in ABLATED:
        if len(rows := tables.ablation_rows(results, setting)):
            grid, words = panels(rows, "value", "accuracy", "pipeline", marker="o"), setting.replace("_", " ")
            yield f"ablation_{setting}", f"Target accuracy by {words}.", grid.set(xscale="log", xlabel=words).figure


def _drop_curves(results: Results) -> Drawn:
    def drawn(curves: list[tuple[str, str, Sequence[float]]], hue: str) -> Figure:
        points = [(*key, 100 * rate, 100 * left) for *key, own in curves for rate, left in zip(metrics.DROP_RATES, own)]
        names = ["domain", hue, "images dropped (%)", "accuracy on the rest (%)"]
        return panels(pd.DataFrame(points, columns=names), names[2], names[3], hue).figure

    rows = results.frame[["uncertainty" in summary for summary in results.frame["summary"]]]
    pipeline = min(rows["pipeline"], key=lambda name: (not name.endswith("/single_1"), "/single" not in name))
    runs = list(rows[rows["pipeline"] == pipeline].itertuples())
    curves = [(run.domain, name, own["curve"]) for run in runs for name, own in run.summary["uncertainty"].items()]
    curves += [(run.domain, "random", [run.accuracy] * metrics.DROP_STEPS) for run in runs]
    caption = f"{pipeline}: accuracy after dropping the most uncertain images. The thesis's true-class variance is "
    yield "drop_curves", caption + "scored on the plain prediction, so it starts from there.", drawn(curves, "score")
    runs = list(rows[(rows["method"] == runs[0].method) & ~rows["constant"] & ~rows["ablation"]].itertuples())
    if curves := [(r.domain, r.mode, r.summary["uncertainty"][r.summary["uncertainty_score"]]["curve"]) for r in runs]:
        yield (
            "drop_curves_by_mode",
            "Every mode of that method, by its own label-free uncertainty.",
            drawn(curves, "mode"),
        )


def _homeoscore(results: Results, notes: list[str]) -> Drawn:
    rows = results.frame[results.frame["mode"] == "hoper"]
    method = min(rows["method"], key=lambda method: method != "enin", default=None)
    paths = [run.folder / "tta" / "hoper.npz" for run in rows.loc[rows["method"] == method, "run"]]
    if not all(path.exists() for path in paths):
        notes.append("The histogram of HomeoScores is not drawn: it needs tta/hoper.npz, which not every run here has.")
    elif paths:
        keys = ["labels", "pseudo_label", "homeoscore", "pseudo_entropy"]
        saved = pd.concat(
            pd.DataFrame({key: own[key] for key in keys}) for own in map(files.read_npz, paths)
        ).reset_index()
        saved["pseudo-label"] = np.where(saved["labels"] == saved["pseudo_label"], "right", "wrong")
        figure, axes = plt.subplots(1, 2, figsize=(7, 2.6), layout="tight")
        for axis, key in zip(axes, keys[2:]):
            sns.histplot(saved, x=key, hue="pseudo-label", stat="percent", bins=30, common_norm=False, ax=axis)
        axes[0].axvline(rows["summary"].iloc[0]["settings"]["threshold"], color="black", linestyle="--")
        yield "homeoscore", f"{method}/hoper, all runs: the two scores, and HomeoScore's threshold.", figure


def _tsne(spaces: Mapping[str, np.ndarray], **colourings: np.ndarray) -> list[Figure]:
    """A figure for each way to colour the images. Each space is fitted alone."""
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    parts = []
    for name, features in spaces.items():
        reduced = PCA(min(50, *features.shape), random_state=0).fit_transform(features)
        perplexity = min(30, (len(features) - 1) / 3)
        x, y = TSNE(perplexity=perplexity, max_iter=500, init="random", random_state=0).fit_transform(reduced).T
        parts.append(pd.DataFrame({"space": name, "x": x, "y": y, **colourings}))
    look: dict[str, Any] = {"kind": "scatter", "s": 9, "linewidth": 0, "col_wrap": min(5, len(spaces))}
    points = pd.concat(parts, ignore_index=True)
    grids = (panels(points, "x", "y", hue, "space", hue_order=sorted(set(points[hue])), **look) for hue in colourings)
    return [grid.set(xticks=[], yticks=[], xlabel="", ylabel="").figure for grid in grids]


def _from_models(results: Results) -> Drawn:
    """Of what tta.py --figures kept."""
    kept = {
        run: files.read_npz(path)
        for run in results.frame["run"].unique()
        if (path := run.folder / "figures.npz").exists()
    }
    if not (kept := {run: own for run, own in kept.items() if own["checkpoint"] == results.trained[run]["checkpoint"]}):
        return
    first, saved = next(iter(kept.items()))
    if "examples" in saved:
        at = dict(zip(map(tuple, saved["example_names"]), saved["examples"]))
        domains, classes = (list(dict.fromkeys(names)) for names in zip(*at))
        rows = [[(at.get((domain, k)), k * (domain == domains[0])) for k in classes] for domain in domains]
        yield "examples", "An image of each class and domain, as the network gets it.", sheet(rows, domains)
    even, spaces = saved["balanced"], {"raw pixels": "pixels", **{f"stage {k}": f"stage{k}" for k in range(4)}}
    colours = {"domain": saved["domains"][even], "class": saved["labels"][even]}
    for name, figure in zip(colours, _tsne({title: saved[key][even] for title, key in spaces.items()}, **colours)):
        yield f"tsne_by_{name}", f"{first.name}: t-SNE of pixels and of each stage's pooled map, by {name}.", figure
    alike = {
        run.method: own
        for run, own in kept.items()
        if np.array_equal(own["domains"], saved["domains"]) and run.fold == first.fold
    }
    method, target = "enin" if "enin" in alike else first.method, saved["domains"] == first.test_domain
    embeddings = {name: own["stage3"][target] for name, own in alike.items()}
    embeddings[f"{method}, perturbed by HoPer"] = (saved := alike[method])["perturbed"][target]
    caption = f"InPer's Figure 3: t-SNE of each method's embeddings of {first.test_domain}."
    yield "tsne_of_methods", caption, _tsne(embeddings, **{"class": saved["labels"][target]})[0]
    tinted = 0.7 * plt.get_cmap("viridis")(saved["masks"])[..., :3] + 0.3 * saved["images"].mean(3, keepdims=True) / 255
    shown = pd.Series(range(len(tinted))).groupby(saved["domains"][saved["shown"]])
    rows = [[(own[row], "") for row in group for own in (saved["images"], tinted)] for _, group in shown]
    yield "masks", f"{method}: images and their entropy masks, where yellow is high.", sheet(rows, list(shown.groups))


def save(figure: Figure, folder: Path, name: str) -> None:
    for suffix in ("png", "pdf"):
        with files.atomic(folder / f"{name}.{suffix}") as file:
            figure.savefig(file, format=suffix, dpi=130, bbox_inches="tight")
    plt.close(figure)


def _saved(folder: Path, *parts: Iterable[tuple[str, str, Figure]]) -> dict[str, str]:
    captions = {}
    for name, caption, figure in chain(*parts):
        save(figure, folder, name)
        captions[name] = caption
    return captions


def draw(results: Results, folder: Path) -> tuple[dict[str, str], list[str]]:
    """Captions by file name, and notes on what could not be drawn."""
    shutil.rmtree(folder, ignore_errors=True)
    notes: list[str] = []
    parts = _overview(results), _from_models(results), _drop_curves(results), _homeoscore(results, notes)
    return _saved(folder, *parts), notes


def draw_table(table: pd.DataFrame, reference: str, folder: Path) -> tuple[dict[str, str], list[str]]:
    """The same for what accuracies alone can show."""
    for column, limit in LEGIBLE.items():
        if table[column].nunique() > limit:
            return {}, [f"No figures are drawn for more than {limit} {column}s. Split the table to get them."]
    wide = table.pivot(index=CELL, columns="mode", values="accuracy")[table["mode"].unique()]
    gains = 100 * wide.sub(wide[reference], axis=0).drop(columns=reference).groupby("domain").mean().T.dropna(how="all")
    caption = f"Each mode minus {reference} on the same domain and seed, as a mean over seeds."
    drawn = [("gain", caption, gain_map(gains, reference))] if len(gains) else []
    return _saved(folder, drawn, [("seeds", "Accuracy of every run.", seeds(table.assign(pipeline=table["mode"])))]), []
