"""The kinds of figure that the reports draw."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from styledg.runtime import files

MOST_IN_LEGEND = 20
PANELS_PER_ROW = 4
FORMATS = "png", "pdf"
STYLE = {"text.parse_math": False, "font.size": 9, "pdf.fonttype": 42}  # A $ in a class name stays a $.

plt.switch_backend("agg")
sns.set_theme("paper", "ticks", "colorblind", rc=STYLE)

Tile = tuple[np.ndarray | None, str]  # a picture, or None for a blank, and its title


def panels(rows: pd.DataFrame, x: str, y: str, hue: str, col: str = "domain", **options: Any) -> Any:
    """Draw a panel for each value of `col`. They show lines, unless seaborn's `options` name another kind."""
    defaults: dict[str, Any] = {
        "height": 2.4,
        "facet_kws": {"sharex": False, "sharey": False, "legend_out": False},
        "col_wrap": min(PANELS_PER_ROW, rows[col].nunique()),
    }
    if "kind" not in options:
        defaults["kind"] = "line"
        defaults["errorbar"] = None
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


def save(figure: Figure, folder: Path, name: str) -> None:
    """Write the figure as PNG and PDF, and close it."""
    for suffix in FORMATS:
        with files.atomic(folder / f"{name}.{suffix}") as file:
            figure.savefig(file, format=suffix, dpi=130, bbox_inches="tight")
    plt.close(figure)
