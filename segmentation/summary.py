"""The table and the picture of a segmentation experiment, from its finished runs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from plumbing import files, runs
from plumbing.errors import some
from plumbing.records import Settings
from reporting import drawing, render, tables
from segmentation.label_maps import Checked, Classes, read_image, read_label

SCORES = {"mIoU": "miou", "mAcc": "macc"}
Expected = Callable[[str], Settings]  # a method's settings, recipe and data


def comparable_results(folder: Path, expected: Expected) -> tuple[dict[Path, dict[str, Any]], list[str]]:
    """Every current result in the folder made with the expected settings, and the names of the others."""
    results, others = {}, []
    for path in sorted(
        folder.glob("*/seed*/**/segment.json"), key=lambda path: (path.parts[len(folder.parts)], len(path.parts), path)
    ):
        result = files.read_json(path)
        trained = folder.joinpath(*path.relative_to(folder).parts[:2], "train.json")
        current = trained.exists() and files.read_json(trained)["checkpoint"] == result["settings"]["checkpoint"]
        like = expected(result["method"])
        if current and not runs.differences({name: result["settings"].get(name) for name in like}, like):
            results[path.parent] = result
        else:
            others.append(path.parent.relative_to(folder).as_posix())
    return results, others


def write(folder: Path, expected: Expected, target: Checked, classes: Classes, caveats: list[str]) -> None:
    results, others = comparable_results(folder, expected)
    frame = pd.DataFrame([{**result, "folder": path} for path, result in results.items()])
    rows: list[list[render.Cell]] = []
    per_class: dict[str, list[render.Cell]] = {name: [name] for name in classes.names}
    groups = frame.groupby(["method", "mode"], sort=False)
    for _, own in groups:
        scores = [tables.over_seeds(own, column=key) for key in SCORES.values()]
        rows.append([own["method"].iloc[0], own["mode"].iloc[0], len(own), *scores])
        for name, row in per_class.items():
            present = pd.DataFrame({"iou": [iou[name] for iou in own["iou"]]}, dtype=float).dropna()
            row.append(tables.over_seeds(present, column="iou"))
    notes = [tables.SPREAD_NOTE, *caveats]
    if others:
        notes.append(f"Left out, as made with other settings or data: {some(others)}.")
    title = f"{folder.parent.name}, preset {folder.name}, {len(target.pairs)} target images"
    table = render.Table("segmentation", title, ["method", "mode", "seeds", *SCORES], rows, notes, ranked=True)
    names = [f"{method}/{mode}" for method, mode, *_ in rows]
    render.save(table, folder)
    render.save(render.Table("per_class", f"IoU: {title}", ["class", *names], list(per_class.values()), notes), folder)
    columns = ["method", "mode", "seed", "miou", "macc"]
    files.write_csv(folder / "scores.csv", [columns, *frame[columns].itertuples(index=False)])

    shown = frame[frame["mode"] == "plain"] if (frame["mode"] == "plain").any() else frame
    examples = {
        row.method: files.read_npz(row.folder / "examples.npz") for row in shown.drop_duplicates("method").itertuples()
    }
    indices = list(next(iter(examples.values())))
    truth = [read_label(target.pairs[int(index)].label, classes) for index in indices]
    images = [read_image(target.pairs[int(i)].image, list(label.shape[::-1])) for i, label in zip(indices, truth)]
    maps = {"truth": truth} | {method: list(saved.values()) for method, saved in examples.items()}
    drawing.save(drawing.segmentations(images, maps, classes.names), folder, "predictions")
    print(f"\n{render.terminal(table)}\nTables and picture: {folder}")
