"""Write a report's files, and print its main tables and its finding."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from styledg.report import render
from styledg.report.render import Picture, Table
from styledg.runtime import files
from styledg.runtime.runs import Record


@dataclass
class Contents:
    """What a report shows besides its summary."""

    sections: dict[str, list[Table]]  # by heading
    printed: list[Table]  # These also go to the terminal.
    unlisted: list[Table] = field(default_factory=list)  # These get their files, and are not shown.
    captions: dict[str, str] = field(default_factory=dict)  # of the figures, by file name
    galleries: dict[str, list[Picture]] = field(default_factory=dict)  # by title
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
    notes = caveats + _notes_on_empty(chain(*contents.sections.values()))
    for name in ("report.md", "report.html"):
        render.page(
            name,
            folder / name,
            title=summary["title"],
            finding=finding["text"],
            notes=notes,
            sections=sections,
            figures=contents.captions,
            galleries=contents.galleries,
            advice=contents.advice,
            folder=folder,
        )
    files.write_json(folder / "summary.json", {**files.header(), **summary, "caveats": caveats})

    for caveat in caveats:
        print(f"Note: {caveat}")
    print(f"\n{finding['text']}")
    print(f"Report: {folder / 'report.html'}")


def _filled(tables: Iterable[Table]) -> list[Table]:
    return [table for table in tables if table.rows]


def _notes_on_empty(tables: Iterable[Table]) -> list[str]:
    """Return one note that names the tables without rows, or none if all have some."""
    phrases = []
    for table in tables:
        if not table.rows:
            needs = table.needs[0].lower() + table.needs[1:].rstrip(",")
            phrases.append(f"{table.title} ({needs})")
    if not phrases:
        return []
    return [f"Empty tables, and what would fill them: {'; '.join(phrases)}."]
