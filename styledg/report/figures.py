"""The kinds of figure that the reports draw, and the figures of a table of accuracies."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from styledg.report.significance import CELL
from styledg.runtime import files

MOST_LEGIBLE = {"mode": 100, "domain": 24, "seed": 24}  # A user's table with more of these gets no figures.
MOST_IN_LEGEND = 20
PANELS_PER_ROW = 4
FORMATS = "png", "pdf"
STYLE = {"text.parse_math": False, "font.size": 9, "pdf.fonttype": 42}  # A $ in a class name stays a $.

plt.switch_backend("agg")
sns.set_theme("paper", "ticks", "colorblind", rc=STYLE)

Tile = tuple[np.ndarray | None, str]  # a picture, or None for a blank, and its title


class Captioned(NamedTuple):
    name: str  # of its files
    caption: str
    figure: Figure


def panels(
    rows: pd.DataFrame, x: str, y: str, hue: str, col: str = "domain", same_y: bool = False, **options: Any
) -> Any:
    """Draw a panel for each value of `col`. They show lines, unless seaborn's `options` name another kind."""
    defaults: dict[str, Any] = {
        "height": 2.4,
        "facet_kws": {"sharex": False, "sharey": same_y, "legend_out": False},
    }
    if "kind" not in options:
        defaults["kind"] = "line"
        defaults["errorbar"] = None
    if "row" not in options:
        defaults["col_wrap"] = min(PANELS_PER_ROW, rows[col].nunique())
    with_legend = rows[hue].nunique() <= MOST_IN_LEGEND
    grid = sns.relplot(rows, x=x, y=y, hue=hue, col=col, legend=with_legend, **(defaults | options))
    if grid.legend:
        sns.move_legend(grid, "center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return grid.set_titles("{col_name}").tight_layout()


def sheet(rows: Sequence[Sequence[Tile]], names: Sequence[str] = (), side: float = 1.2) -> Figure:
    """Lay out titled pictures, each `side` inches wide. `names` label the rows."""
    columns = max(len(row) for row in rows)
    pictures = [picture for row in rows for picture, _ in row if picture is not None]
    height, width = pictures[0].shape[:2]
    blank = np.full((height, width, 3), 255)
    size = (side * columns + 0.3, (side * height / width + 0.2) * len(rows))
    figure, axes = plt.subplots(len(rows), columns, squeeze=False, figsize=size, layout="tight")
    plt.setp(axes, xticks=[], yticks=[], frame_on=False)
    labels = names or [""] * len(rows)
    for row_axes, tiles, label in zip(axes, rows, labels):
        row_axes[0].set_ylabel(label)
        for axis, (picture, title) in zip(row_axes, tiles):
            axis.imshow(blank if picture is None else picture, interpolation="nearest")
            axis.set_title(title, size=8)
    return figure


def segmentations(
    images: Sequence[np.ndarray], maps: Mapping[str, Sequence[np.ndarray]], classes: Sequence[str]
) -> Figure:
    """Draw a row for each image: the image itself, then each label map. Ignored pixels are black."""
    palette = np.zeros((256, 3))
    palette[: len(classes)] = sns.color_palette("tab20" if len(classes) <= 20 else "turbo", len(classes))
    rows = []
    for index, image in enumerate(images):
        coloured = [(palette[label_maps[index]], name) for name, label_maps in maps.items()]
        rows.append([(image, "image"), *coloured])
    figure = sheet(rows, side=2.3)
    if len(classes) <= MOST_IN_LEGEND:
        swatches = [plt.Rectangle((0, 0), 0, 0, color=colour) for colour in palette[: len(classes)]]
        figure.legend(swatches, classes, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=6, frameon=False)
    return figure


def gain_map(gains: pd.DataFrame, reference: str) -> Figure:
    """Draw a heat map of the points gained over `reference`, with a row per mode and a column per domain."""
    figure, axis = plt.subplots(figsize=(1.5 + 0.85 * gains.shape[1], 0.8 + 0.23 * len(gains)))
    limit = max(1.0, float(np.nanquantile(np.abs(gains), 0.95)))
    sns.heatmap(gains, vmin=-limit, vmax=limit, cmap="RdBu", annot=True, fmt="+.1f", yticklabels=True, ax=axis)
    axis.set(title=f"Points of accuracy over {reference}", xlabel="", ylabel="")
    axis.tick_params(labelrotation=0)
    return figure


def seeds(rows: pd.DataFrame) -> Figure:
    """Draw a dot for the accuracy of each run, with a panel per domain."""
    height = 1 + rows["pipeline"].nunique() / 6
    width = 2 + 2.5 / min(PANELS_PER_ROW, rows["domain"].nunique())
    rows = rows.assign(accuracy=100 * rows["accuracy"], seed=rows["seed"].map(str))
    grid = panels(
        rows, x="accuracy", y="pipeline", hue="seed", same_y=True, kind="scatter", height=height, aspect=width / height
    )
    return grid.figure


def save(figure: Figure, folder: Path, name: str) -> None:
    """Write the figure as PNG and PDF, and close it."""
    for suffix in FORMATS:
        with files.atomic(folder / f"{name}.{suffix}") as file:
            figure.savefig(file, format=suffix, dpi=130, bbox_inches="tight")
    plt.close(figure)


def save_all(drawn: Iterable[Captioned], folder: Path) -> dict[str, str]:
    """Save each figure as it comes, and return the captions by file name."""
    captions = {}
    for name, caption, figure in drawn:
        save(figure, folder, name)
        captions[name] = caption
    return captions


def draw_table(table: pd.DataFrame, reference: str, folder: Path) -> tuple[dict[str, str], list[str]]:
    """Draw what accuracies alone can show. Return the captions by file name, and notes on what was not drawn."""
    # An earlier table's figures must not outlast it. The folder is the user's, so nothing else in it is touched.
    for name, suffix in product(("gain", "seeds"), FORMATS):
        (folder / f"{name}.{suffix}").unlink(missing_ok=True)
    for column, limit in MOST_LEGIBLE.items():
        if table[column].nunique() > limit:
            return {}, [f"No figures are drawn for more than {limit} {column}s. Split the table to get them."]
    by_mode = table.pivot(index=CELL, columns="mode", values="accuracy")[table["mode"].unique()]
    differences = by_mode.sub(by_mode[reference], axis=0).drop(columns=reference)
    gains = 100 * differences.groupby("domain").mean().T.dropna(how="all")
    drawn = []
    if len(gains):
        caption = f"Each mode minus {reference} on the same domain and seed, as a mean over seeds."
        drawn.append(Captioned("gain", caption, gain_map(gains, reference)))
    drawn.append(Captioned("seeds", "Accuracy of every run.", seeds(table.assign(pipeline=table["mode"]))))
    return save_all(drawn, folder), []
