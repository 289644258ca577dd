"""Put the papers' published figures beside ours, with a note on how the recipes differ."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from styledg.report.collect import Results
from styledg.report.render import Number, Table
from styledg.runtime.runs import Run, TrainRecord

# A run follows a paper's table if it has that table's preset and backbone, and the settings that all tables share.
INPER_RECIPES = {"inper_1": ("inper18", "resnet18"), "inper_2": ("inper50", "resnet50")}
THESIS_RECIPE = ("thesis", "resnet50")
SHARED_SETTINGS = {"weights": "IMAGENET1K_V1", "image_size": 224, "epochs": 50, "freeze": None}


@cache
def published() -> dict[tuple[str, str, str, str], Number]:
    """Return the papers' figures by (table, data set, row, column), with as many decimals as they were printed with."""
    lines = Path(__file__).with_name("published.csv").read_text().splitlines()
    numbers = {}
    for table, data_set, row, column, value, sd in csv.reader(lines[1:]):
        decimals = len(value.partition(".")[2])
        numbers[table, data_set, row, column] = Number(float(value), float(sd) if sd else None, f".{decimals}f")
    return numbers


def quoted_data_set(results: Results) -> str | None:
    """Return the name of the data set whose published figures may stand beside these results, if there is one."""
    if results.known is None or results.chosen_sources:
        return None
    return results.known.name


def with_quotes(
    table: Table,
    results: Results | None,
    paper_table: str,
    paper_rows: Sequence[str],
    paper_columns: Mapping[str, str] | None = None,
) -> Table:
    """Put the published values after each column that the paper has too. Nothing is quoted without `results`.

    `paper_rows` gives each row's name in published.csv, and `paper_columns` the headings that differ there.
    """
    if results is None:
        return table
    data_set = quoted_data_set(results)
    if data_set is None:
        return table
    paper_columns = paper_columns or {}
    columns: list[list[Any]] = []
    for heading, *cells in zip(table.header, *table.rows):
        columns.append([heading, *cells])
        paper_column = paper_columns.get(heading, heading)
        quotes = [published().get((paper_table, data_set, row, paper_column)) for row in paper_rows]
        if any(quotes):
            columns.append([f"{heading} (quoted)", *quotes])
    header, *rows = [list(row) for row in zip(*columns)]
    if header == table.header:
        return table
    return replace(table, header=header, rows=rows, notes=[*table.notes, _quote_note(results, paper_table)])


def _departures(run: Run, record: TrainRecord, preset: str, backbone: str) -> Iterator[str]:
    """Yield a phrase for each way in which a run departs from a paper's recipe."""
    theirs = {"backbone": backbone} | SHARED_SETTINGS
    ours = record["settings"]
    if ours["weights"] == f"timm/{ours['backbone']}.tv_in1k":  # These are the same weights under another name.
        ours = ours | {"weights": theirs["weights"]}
    for name, value in theirs.items():
        if ours[name] != value:
            yield f"{name} {ours[name]} (paper: {value})"
    if run.experiment.preset != preset:
        yield f"preset {run.experiment.preset}, not {preset}"
    if record["tuning"]:
        yield "tuned optimiser settings"
    for name in record["changed"]:
        if name not in theirs:
            yield f"{name} changed"


def follows_a_paper(results: Results) -> bool:
    return results.of_a_papers_data_set and any(
        not any(any(_departures(run, record, *recipe)) for run, record in results.trained.items())
        for recipe in (THESIS_RECIPE, *INPER_RECIPES.values())
    )


def _quote_note(results: Results, paper_table: str) -> str:
    is_thesis = paper_table not in INPER_RECIPES
    preset, backbone = INPER_RECIPES.get(paper_table, THESIS_RECIPE)
    departures: list[str] = []
    for run, record in results.trained.items():
        departures.extend(_departures(run, record, preset, backbone))
    if is_thesis and results.style_method not in ("baseline", "mixstyle"):
        departures.append(f"training with {results.style_method}")

    paper = "Ahlers (2025)" if is_thesis else "Tang et al. (2024)"
    note = f"Quoted columns are from {paper} and were not measured here."
    if paper_table in ("thesis_1", "thesis_2"):
        note += " Its ± for a style mode's accuracy is over sources and seeds together."
    if departures:
        note += f" The recipe differs, so the two are not comparable: {', '.join(dict.fromkeys(departures))}."
    return note
