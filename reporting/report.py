"""The report, as one self-contained HTML page and as Markdown. It opens with the finding."""

import base64
import html
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from plumbing import files
from plumbing.records import Effect, Finding
from reporting import render
from reporting.mistakes import Picture
from reporting.render import Table, escape_markdown

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white; max-width: 1100px; margin: 2em auto;
       padding: 0 1em; }
.finding { font-size: 1.15em; background: #eef4fa; border-left: 4px solid #0072b2; padding: .7em 1em; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; border-block: 2px solid; font-size: .92em; font-variant-numeric: tabular-nums; }
th { border-bottom: 1px solid; vertical-align: bottom; }
th, td { padding: .15em .6em; text-align: left; }
tbody tr:nth-child(even) { background: #f6f6f6; }
.number { text-align: right; }
td.number { white-space: nowrap; }
.quoted { color: #666; font-style: italic; }
.note, figcaption { color: #555; font-size: .88em; }
figure { margin: 2em 0; }
img { max-width: 100%; }
nav a { margin-right: 1em; display: inline-block; }
h1, h3, li, p, figcaption { overflow-wrap: anywhere; }
.gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(140px, 1fr)); gap: 1em .6em; }
.gallery figure { margin: 0; font-size: .85em; }
.gallery img { display: block; width: 128px; height: 128px; object-fit: contain; }
"""


@dataclass(frozen=True)
class Report:
    title: str
    finding: str
    caveats: list[str]
    sections: dict[str, list[Table]]
    figures: dict[str, str]  # caption by file name, in figures/
    galleries: dict[str, list[Picture]] = field(default_factory=dict)  # they close the first section
    unlisted: list[Table] = field(default_factory=list)  # saved under tables/, but not shown

    @property
    def lead(self) -> str | None:
        """The figure that follows the finding."""
        return next(iter(self.figures), None)


def _gap(effect: Mapping[str, Any], reference: str) -> str:
    gap = f"{100 * effect['mean']:+.1f} points against {reference}"
    if effect["p"] is None:
        return f"{gap} (no interval from these runs)"
    return f"{gap} (95% interval {100 * effect['ci_low']:+.1f} to {100 * effect['ci_high']:+.1f})"


def finding(table: pd.DataFrame, effects: Sequence[Effect], reference: str, warning: str | None = None) -> Finding:
    """The winner among those that ran wherever the reference did, so that all are judged on the same runs.

    The second sentence is the weightiest reservation; the others are its `details`.
    """
    base = table.loc[table["mode"] == reference, ["domain", "seed"]]

    def mean(mode: str) -> str:
        """Each domain weighs the same, as in the tables, however many seeds it has."""
        rows = table[table["mode"] == mode].merge(base)
        return f"{rows.groupby('domain')['accuracy'].mean().mean():.1%}"

    complete = [effect for effect in effects if effect["n"] == len(base)]
    more = [warning] if warning else []
    if not complete:
        more.append("Nothing else ran on all its domains and seeds, so nothing won.")
        return {"winner": None, "text": f"{reference} reached {mean(reference)}. {more[0]}", "details": more[1:]}
    best = max(complete, key=lambda effect: effect["mean"])
    if best["mean"] > 0:
        text = f"{best['mode']} won with {mean(best['mode'])}: {_gap(best, reference)}."
    else:
        text = f"Nothing beat {reference} at {mean(reference)}; closest was {best['mode']}, {_gap(best, reference)}."
    if not best["significant"]:
        more.append("These runs cannot tell that difference from chance.")
    if best["mean"] > 0 and len(complete) > 1:
        more.append(f"As the best of {len(complete)} by target accuracy, the winner is an oracle's choice.")
    for effect in complete:
        if effect["mode"] == reference.replace("/plain", "/auto") and effect is not best:
            more.append(f"Choosing from unlabelled images, {effect['mode']} gave {_gap(effect, reference)}.")
    winner = best["mode"] if best["mean"] > 0 else reference
    return {"winner": winner, "best_rival": best, "text": " ".join([text, *more[:1]]), "details": more[1:]}


def _laid_out(
    report: Report,
    table: Callable[[Table], str],
    gallery: Callable[[str, list[Picture]], str],
    figure: Callable[[str], str],
) -> dict[str, list[str]]:
    """The blocks under each heading, after the lead figure. The notes come second."""
    first, *others = ((heading, list(map(table, own))) for heading, own in report.sections.items())
    first[1].extend(gallery(title, pictures) for title, pictures in report.galleries.items())
    figures = [figure(name) for name in report.figures if name != report.lead]
    return {first[0]: first[1], "Notes": [], **dict(others), **({"Figures": figures} if figures else {})}


def as_markdown(report: Report) -> str:
    def figure(name: str) -> str:
        return f"![{name}](figures/{name}.png)\n\n{escape_markdown(report.figures[name])}"

    def gallery(title: str, pictures: list[Picture]) -> str:
        lines = (f"- {escape_markdown(picture.path)}: {escape_markdown(picture.caption)}" for picture in pictures)
        return "\n".join([f"### {escape_markdown(title)}", "", *lines])

    sections = _laid_out(report, lambda table: render.markdown(table).strip(), gallery, figure)
    sections["Notes"] = ["\n".join(f"- {escape_markdown(caveat)}" for caveat in report.caveats)] * bool(report.caveats)
    parts = [f"# {escape_markdown(report.title)}", f"**{escape_markdown(report.finding)}**"]
    parts += [figure(report.lead)] if report.lead else []
    for heading, blocks in sections.items():
        parts += [f"## {heading}", *blocks] if blocks else []
    return "\n\n".join(parts) + "\n"


def _gallery(title: str, pictures: list[Picture]) -> str:
    def one(picture: Picture) -> str:
        image = f"<img alt='' src='{picture.address}'>" if picture.address else ""
        caption = f"<strong>{html.escape(picture.caption)}</strong><br>{html.escape(picture.path)}"
        return f"<figure>{image}<figcaption>{caption}</figcaption></figure>"

    return f'<h3>{html.escape(title)}</h3>\n<div class="gallery">{"".join(map(one, pictures))}</div>'


def as_html(report: Report, folder: Path) -> str:
    def figure(name: str) -> str:
        data = base64.b64encode((folder / "figures" / f"{name}.png").read_bytes()).decode()
        image = f'<img alt="{html.escape(name)}" src="data:image/png;base64,{data}">'
        return f"<figure>{image}<figcaption>{html.escape(report.figures[name])}</figcaption></figure>"

    sections = _laid_out(report, render.as_html, _gallery, figure)
    notes = "".join(f"<li>{html.escape(caveat)}</li>" for caveat in report.caveats)
    sections["Notes"] = [f"<ul>{notes}</ul>"] * bool(notes)
    sections = {heading: blocks for heading, blocks in sections.items() if blocks}
    title = html.escape(report.title)
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        f'<meta name="viewport" content="width=device-width"><title>{title}</title><style>{STYLE}</style></head><body>',
        f'<h1>{title}</h1>\n<p class="finding">{html.escape(report.finding)}</p>',
        "<nav>" + "".join(f'<a href="#part{i}">{heading}</a>' for i, heading in enumerate(sections)) + "</nav>",
        figure(report.lead) if report.lead else "",
    ]
    for index, (heading, blocks) in enumerate(sections.items()):
        parts += [f'<h2 id="part{index}">{heading}</h2>', *blocks]
    return "\n".join([*parts, "</body></html>\n"])


def save(report: Report, folder: Path) -> None:
    for section in [*report.sections.values(), report.unlisted]:
        for table in section:
            render.save(table, folder / "tables")
    files.write_text(folder / "report.md", as_markdown(report))
    files.write_text(folder / "report.html", as_html(report, folder))
