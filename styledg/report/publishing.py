"""Write a report's files, and print its main tables and its finding."""

import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from styledg.report import render
from styledg.report.render import Table
from styledg.runtime import files
from styledg.runtime.runs import Record

SECTIONS_OF = {"thesis": ["Latent style TTA", "Statistics"], "inper": ["InPer", "Prototypes and ablations"]}


@dataclass
class Contents:
    """What a report shows besides its summary."""

    sections: dict[str, list[Table]]  # by heading
    printed: list[Table]  # These also go to the terminal.
    unlisted: list[Table] = field(default_factory=list)  # These get their files, and are not shown.
    captions: dict[str, str] = field(default_factory=dict)  # of the figures, by file name
    advice: list[str] = field(default_factory=list)


def publish(folder: Path, summary: Record, contents: Contents) -> None:
    """Write the tables and the report, and then summary.json, which marks it done."""
    for table in _filled(contents.printed):
        print(f"\n{render.terminal(table)}")
    print()
    for table in _filled(chain(*contents.sections.values(), contents.unlisted)):
        render.save(table, folder / "tables")

    finding = summary["finding"]
    caveats = finding.get("details", []) + summary["caveats"]
    sections = {heading: _filled(tables) for heading, tables in contents.sections.items() if _filled(tables)}
    for name in ("report.md", "report.html"):
        render.page(
            name,
            folder / name,
            title=summary["title"],
            finding=finding["text"],
            notes=caveats,
            sections=sections,
            figures=contents.captions,
            advice=contents.advice,
            folder=folder,
        )
    files.write_json(folder / "summary.json", {**files.header(), **summary, "caveats": caveats})

    for caveat in caveats:
        print(f"Note: {caveat}")
    print(f"\n{finding['text']}")
    print(f"Report: {folder / 'report.html'}")


class Report(NamedTuple):
    """What analyze.py has published for one preset."""

    folder: Path
    summary: Record
    contents: Contents


def publish_papers(reports: Sequence[Report], presets_by_paper: Mapping[str, Collection[str]]) -> None:
    """One report with the papers' tables and figures, from the reports of their presets."""
    folder = reports[0].folder.parents[1] / "papers"
    shutil.rmtree(folder, ignore_errors=True)
    joined = Contents({}, [])
    caveats = []
    for report in reports:
        preset = report.folder.parent.name
        own = [paper for paper, presets in presets_by_paper.items() if preset in presets]
        for heading in ["Claims", *(heading for paper in own for heading in SECTIONS_OF[paper])]:
            tables = [replace(table, name=f"{preset}_{table.name}") for table in report.contents.sections[heading]]
            joined.sections[f"{heading}, preset {preset}"] = _filled(tables)
        for name, caption in report.contents.captions.items():
            (folder / "figures").mkdir(parents=True, exist_ok=True)
            shutil.copy(report.folder / f"figures/{name}.png", folder / f"figures/{preset}_{name}.png")
            joined.captions[f"{preset}_{name}"] = f"Preset {preset}. {caption}"
        caveats += [f"{preset}: {caveat}" for caveat in report.summary["caveats"]]
    finding = {"text": "Each of our figures stands beside the paper's. A table's note says where the recipes differ."}
    title = f"{folder.parent.name}: {' and '.join(presets_by_paper)}"
    publish(folder, {"title": title, "finding": finding, "caveats": caveats}, joined)


def _filled(tables: Iterable[Table]) -> list[Table]:
    return [table for table in tables if table.rows]
