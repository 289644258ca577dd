"""The page of a site's predictions: the verdict and the next step, then the figures, then the pictures."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from styledg.data.listing.image_lists import NewImages
from styledg.report import render
from styledg.report.render import Cell, Picture, Table
from styledg.runtime.runs import Record
from styledg.site.evidence import Evidence
from styledg.site.fitted import Site
from styledg.site.monitor import explain
from styledg.site.monitor.explain import Explanation
from styledg.site.output import curves, wording
from styledg.site.output.prediction_files import PAGE_TITLE, Row, most_urgent_first
from styledg.site.verdict import Verdict

LEAST_CERTAIN = 24  # images in that gallery
MOST_SHOWN = 300  # marked images, beyond which the page gives only their names
JUDGED_SIZE = 448, 448  # of a marked image


def key_figures(measured: Record | None) -> dict[str, Record]:
    if not measured:
        return {}
    figures = {"Accuracy": wording.accuracy_of(measured), "Balanced accuracy": measured["balanced_accuracy"]}
    if "positive" in measured:
        figures[f"Sensitivity for {measured['positive']}"] = measured["sensitivity"]
        figures["Specificity"] = measured["specificity"]
    return {name: figure for name, figure in figures.items() if figure}


def class_table(verdict: Verdict) -> Table:
    counts = verdict.class_counts
    columns: dict[str, Mapping[str, Cell]] = {"images here": counts}
    if verdict.source_class_counts:
        columns["in training"] = verdict.source_class_counts
    if verdict.in_force:
        by_class = verdict.in_force["by_class"]
        for key, heading in {"recall": "found (recall)", "precision": "right when named (precision)"}.items():
            columns[heading] = {name: wording.percent(scores[key]) for name, scores in by_class.items()}
    names = sorted(counts, key=lambda name: -counts[name])
    rows = [[name, *(column.get(name) for column in columns.values())] for name in names]
    return Table("classes", "Classes", ["class", *columns], rows)


def least_certain(root: Path, evidence: Evidence, rows: Sequence[Row]) -> list[Picture]:
    unmarked = [row for row, cells in enumerate(rows) if not cells.get("labelled") and not cells["review"]]
    shown = sorted(unmarked, key=lambda row: -rows[row]["uncertainty"])[:LEAST_CERTAIN]
    return [render.picture(root, evidence.names[row], _answer(rows[row]), evidence.preprocessing) for row in shown]


def marked(root: Path, evidence: Evidence, rows: Sequence[Row]) -> list[Picture]:
    """Every image that needs review."""
    pictures = []
    for place, row in enumerate(most_urgent_first(rows)):
        caption = f"{_answer(rows[row])}: {rows[row]['reason']}"
        if place < MOST_SHOWN:
            pictures.append(render.picture(root, evidence.names[row], caption, evidence.preprocessing, JUDGED_SIZE))
        else:
            pictures.append(Picture(evidence.names[row], caption, None))
    return pictures + [Picture(name, f"no answer: {reason}", None) for name, reason in evidence.unreadable.items()]


def _answer(cells: Row) -> str:
    return f"{cells['prediction']} {cells['confidence']:.0%}"


def write(
    path: Path,
    listed: NewImages,
    site: Site,
    evidence: Evidence,
    verdict: Verdict,
    rows: Sequence[Row],
    explanations: Sequence[Explanation],
) -> None:
    charts = []
    tables = [class_table(verdict)]
    measured = verdict.in_force
    if cases := verdict.cases:
        tables.append(curves.confusion(cases))
        if cases.recall(cases.positive) and cases.specificity():
            charts.append(curves.roc(cases))
            tables.append(curves.thresholds(cases, site))
        charts.append(curves.errors_against_review(cases, site))
    render.page(
        "site.html",
        path,
        title=PAGE_TITLE + listed.title,
        status=verdict.status.value,
        headline=wording.headline(verdict),
        next_step=wording.next_step(verdict),
        key_figures={name: wording.percent(figure) for name, figure in key_figures(measured).items()},
        details=list(wording.details(verdict)),
        charts=charts,
        tables=tables,
        explained=[
            explain.pictures(explanation, replace(evidence.preprocessing, found=None)) for explanation in explanations
        ],
        marked=marked(listed.root, evidence, rows),
        least_certain=least_certain(listed.root, evidence, rows),
        passed_over=listed.passed_over,
    )
