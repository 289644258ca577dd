"""Data in, figure out."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from styledg import files
from styledg.metrics import DROP_RATES

matplotlib.rcParams.update(
    {
        "text.parse_math": False,  # a $ in a class name is a $
        "font.size": 9,
        "axes.titlesize": 10,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "pdf.fonttype": 42,
    }
)
# Okabe and Ito's, which colour-blind readers can tell apart, then three more.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000", "#F0E442", "#999999", "#8C564B"]
PANELS_PER_ROW = 4
LEGEND_LIMIT = 20  # classes


def _colours(count: int) -> list[Any]:
    return COLOURS[:count] if count <= len(COLOURS) else list(matplotlib.colormaps["turbo"](np.linspace(0, 1, count)))


def _grid(rows: int, columns: int, width: float = 2.7, height: float = 2.6, **shared: Any) -> tuple[Figure, Any]:
    figure = Figure((max(5.0, width * columns), height * rows + 0.4), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **shared)


def _panels(titles: Sequence[str], height: float = 2.6, **shared: Any) -> tuple[Figure, list[Any]]:
    columns = min(len(titles), PANELS_PER_ROW)
    figure, axes = _grid(-(-len(titles) // columns), columns, height=height, **shared)
    for axis, title in zip(axes.flat, titles):
        axis.set_title(title)
    for unused in axes.flat[len(titles) :]:
        unused.remove()
    return figure, list(axes.flat[: len(titles)])


def _legend(figure: Figure, entries: Mapping[str, Any]) -> None:
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=min(len(entries), 6))


def gain_map(gains: pd.DataFrame, reference: str) -> Figure:
    figure, ((axis,),) = _grid(1, 1, 3.2 + 0.85 * gains.shape[1], 0.9 + 0.23 * len(gains))
    limit = max(1.0, float(np.nanquantile(np.abs(gains), 0.95)))
    image = axis.imshow(gains, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto")
    axis.set_xticks(range(gains.shape[1]), gains.columns)
    axis.set_yticks(range(len(gains)), gains.index)
    for (row, column), gain in np.ndenumerate(gains.to_numpy()):
        if not np.isnan(gain):
            colour = "white" if abs(gain) > 0.6 * limit else "black"
            axis.text(column, row, f"{gain:+.1f}", ha="center", va="center", color=colour, size=8)
    figure.suptitle(f"Accuracy over {reference}", size=10, wrap=True)
    figure.colorbar(image, label="points", extend="both", aspect=35)
    return figure


def _curve_panels(figure: Any, curves: Mapping[str, Mapping[str, np.ndarray]]) -> None:
    columns = min(len(curves), PANELS_PER_ROW)
    axes = figure.subplots(-(-len(curves) // columns), columns, squeeze=False).ravel()
    names = list(dict.fromkeys(name for own in curves.values() for name in own))
    colours, lines = dict(zip(names, _colours(len(names)))), {}
    for axis, (domain, own) in zip(axes, curves.items()):
        for name, curve in own.items():
            look = {"color": "grey", "linestyle": "--"} if name == "random" else {"color": colours[name]}
            (lines[name],) = axis.plot(100 * DROP_RATES, 100 * curve, **look)
        axis.set(title=domain, xlabel="images dropped (%)")
    for unused in axes[len(curves) :]:
        unused.remove()
    axes[0].set(ylabel="accuracy on the rest (%)")
    if lines:
        figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=min(len(lines), 1 + columns))


def drop_curves(
    curves: Mapping[str, Mapping[str, np.ndarray]], by_mode: Mapping[str, Mapping[str, np.ndarray]] | None = None
) -> Figure:
    """By domain, then by score; the score `random` is drawn as the reference. `by_mode` is drawn likewise, below."""
    groups, columns = [curves, *filter(None, [by_mode])], min(len(curves), PANELS_PER_ROW)
    height = 2.4 * -(-len(curves) // columns) + 0.9
    figure = Figure((max(5.0, 2.7 * columns), height * len(groups)), layout="constrained")
    for part, group in zip(figure.subfigures(len(groups), 1, squeeze=False).flat, groups):
        _curve_panels(part, group)
    return figure


def learning_curves(history: pd.DataFrame) -> Figure:
    """Columns: domain, method, seed, epoch, train_loss, val_loss, val_accuracy."""
    domains, methods = sorted(history["domain"].unique()), list(history["method"].unique())
    figure, axes = _grid(2, len(domains), height=2.1, sharex=True)
    colours, lines = dict(zip(methods, _colours(len(methods)))), {}
    for (domain, method, _), run in history.groupby(["domain", "method", "seed"], sort=False):
        top, bottom = axes[:, domains.index(domain)]
        look = {"color": colours[method], "marker": ".", "linewidth": 1}
        (lines[method],) = top.plot(run["epoch"], 100 * run["val_accuracy"], **look)
        bottom.plot(run["epoch"], run["val_loss"], **look)
        bottom.plot(run["epoch"], run["train_loss"], linestyle=":", **look)
        top.set(title=f"{domain} held out")
        bottom.set(xlabel="epoch")
        bottom.xaxis.get_major_locator().set_params(integer=True)
    axes[0, 0].set(ylabel="source validation (%)")
    axes[1, 0].set(ylabel="loss (dotted: training)")
    _legend(figure, lines)
    return figure


def seeds(rows: pd.DataFrame) -> Figure:
    """Columns: domain, pipeline, seed, accuracy."""
    domains, pipelines = sorted(rows["domain"].unique()), list(rows["pipeline"].unique())
    figure, axes = _panels(domains, 1 + 0.2 * len(pipelines), sharey=True)
    points = {}
    for colour, (seed, own) in zip(_colours(rows["seed"].nunique()), rows.groupby("seed")):
        for domain, part in own.groupby("domain"):
            heights = [pipelines.index(name) for name in part["pipeline"]]
            points[f"seed {seed}"] = axes[domains.index(domain)].scatter(
                100 * part["accuracy"], heights, 16, color=colour
            )
    for axis in axes:
        axis.set_yticks(range(len(pipelines)), pipelines)
        axis.set(xlabel="accuracy (%)", ylim=(len(pipelines) - 0.5, -0.5), axisbelow=True)
        axis.grid(axis="y", color="0.92")
    _legend(figure, points)
    return figure


def ablation(rows: pd.DataFrame, label: str) -> Figure:
    """Columns: domain, series, value, accuracy."""
    domains, names = sorted(rows["domain"].unique()), list(rows["series"].unique())
    figure, axes = _panels(domains)
    colours, lines, ticks = dict(zip(names, _colours(len(names)))), {}, sorted(rows["value"].unique())
    for (domain, series), part in rows.groupby(["domain", "series"]):
        means = 100 * part.groupby("value")["accuracy"].mean()
        (lines[series],) = axes[domains.index(domain)].plot(means, marker="o", markersize=4, color=colours[series])
    for axis in axes:
        axis.set_xscale("log", base=2)
        axis.set_xticks(ticks, [f"1/{1 / tick:.0f}" if tick < 1 else f"{tick:g}" for tick in ticks])
        axis.set(xlabel=label)
    axes[0].set(ylabel="accuracy (%)")
    _legend(figure, lines)
    return figure


def embeddings(points: Mapping[str, np.ndarray], colourings: Mapping[str, np.ndarray]) -> Figure:
    """A column for each set of 2-d points, a row for each way to colour them."""
    figure, axes = _grid(len(colourings), len(points), 2.3 if len(points) > 2 else 3.6, 2.4)
    for row, (title, groups) in zip(axes, colourings.items()):
        names, index = np.unique(groups, return_inverse=True)
        colours = _colours(len(names))
        for axis, (name, xy) in zip(row, points.items()):
            axis.scatter(*xy.T, 7, [colours[i] for i in index], linewidths=0)
            axis.set(title=name, xticks=[], yticks=[])
        if len(names) <= LEGEND_LIMIT:
            patches = [Patch(color=colour) for colour in colours]
            row[-1].legend(patches, names.tolist(), title=title, loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8)
    return figure


def score_histograms(scores: Mapping[str, np.ndarray], wrong: np.ndarray, marks: Mapping[str, float]) -> Figure:
    figure, axes = _grid(1, len(scores), 3.6)
    bars = {}
    for axis, (name, values) in zip(axes[0], scores.items()):
        edges = np.histogram_bin_edges(values, 30)
        for label, chosen, colour in (("right", ~wrong, COLOURS[0]), ("wrong", wrong, COLOURS[3])):
            shares = 100 * np.histogram(values[chosen], edges)[0] / max(1, chosen.sum())
            bars[f"{label} pseudo-label ({chosen.sum()})"] = axis.stairs(
                shares, edges, fill=True, alpha=0.55, color=colour
            )
        if name in marks:
            bars["threshold"] = axis.axvline(marks[name], color="black", linestyle="--", linewidth=1)
        axis.set(xlabel=name, ylabel="share of the group (%)")
    _legend(figure, bars)
    return figure


def masks(images: np.ndarray, entropy: np.ndarray, domains: np.ndarray) -> Figure:
    """A row per domain: each image, then the same under its mask."""
    names, counts = np.unique(domains, return_counts=True)
    figure, axes = _grid(len(names), 2 * counts.max(), 1.2, 1.15)
    for axis in axes.flat:
        axis.set(xticks=[], yticks=[], frame_on=False)
    for row, name in zip(axes, names):
        row[0].set_ylabel(name)
        for column, index in enumerate(np.flatnonzero(domains == name)):
            row[2 * column].imshow(images[index])
            row[2 * column + 1].imshow(images[index].mean(2), cmap="gray")
            overlay = row[2 * column + 1].imshow(entropy[index], cmap="viridis", vmin=0, vmax=1, alpha=0.7)
    figure.colorbar(overlay, ax=axes, label="class entropy, scaled per image", aspect=35)
    return figure


def segmentations(
    images: Sequence[np.ndarray], maps: Mapping[str, Sequence[np.ndarray]], classes: Sequence[str]
) -> Figure:
    """A row per image: itself, then each label map. Ignored pixels are black."""
    figure, axes = _grid(len(images), 1 + len(maps), 2.3, 2.3 * images[0].shape[0] / images[0].shape[1] + 0.05)
    palette = np.zeros((256, 3))
    wheel = matplotlib.colormaps["tab20" if len(classes) <= 20 else "turbo"]
    places = np.arange(len(classes)) if len(classes) <= 20 else np.linspace(0, 1, len(classes))
    palette[: len(classes)] = wheel(places)[:, :3]
    for index, row in enumerate(axes):
        for axis, picture in zip(row, [images[index], *(palette[labels[index]] for labels in maps.values())]):
            axis.imshow(picture, interpolation="nearest")
            axis.set_axis_off()
    for axis, title in zip(axes[0], ["image", *maps]):
        axis.set_title(title)
    if len(classes) <= LEGEND_LIMIT:
        _legend(figure, {name: Patch(color=tuple(colour)) for name, colour in zip(classes, palette)})
    return figure


def matches(queries: Sequence[tuple[np.ndarray, Sequence[tuple[np.ndarray, bool]]]], title: str) -> Figure:
    """A row per query: itself, then its nearest gallery images, each marked as right or wrong."""
    figure, axes = _grid(len(queries), 1 + max(len(found) for _, found in queries), 1.2, 1.3)
    for axis in axes.flat:
        axis.set_axis_off()
    for row, (query, found) in zip(axes, queries):
        row[0].imshow(query)
        row[0].set_title("query", size=8)
        for axis, (image, right) in zip(row[1:], found):
            axis.imshow(image)
            axis.set_title("right" if right else "wrong", size=8, color=COLOURS[0 if right else 3])
    figure.suptitle(title)
    return figure


def save(figure: Figure, folder: Path, name: str) -> None:
    for suffix in ("png", "pdf"):
        buffer = io.BytesIO()
        figure.savefig(buffer, format=suffix, dpi=130)
        with files.atomic(folder / f"{name}.{suffix}") as file:
            file.write(buffer.getbuffer())
