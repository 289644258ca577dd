"""The report, as one self-contained HTML page and as Markdown. It opens with the finding."""

import base64
import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from plumbing import files
from plumbing.records import Effect, Finding
from reporting import render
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
nav a { margin-right: 1em; }
"""


@dataclass(frozen=True)
class Report:
    title: str
    finding: str
    caveats: list[str]
    sections: dict[str, list[Table]]
    figures: dict[str, str]  # caption by file name, in figures/


def _gap(effect: Mapping[str, Any], reference: str) -> str:
    gap = f"{100 * effect['mean']:+.1f} points against {reference}"
    if effect["p"] is None:
        return f"{gap} (no interval: that needs two paired runs whose differences vary)"
    interval = f"95% interval {100 * effect['ci_low']:+.1f} to {100 * effect['ci_high']:+.1f}"
    return f"{gap} ({interval}, {effect['n']} paired runs, Holm-adjusted p = {effect['p_holm']:.2g})"


def finding(table: pd.DataFrame, effects: Sequence[Effect], reference: str) -> Finding:
    """The winner among those that ran wherever the reference did, so that all are judged on the same runs."""
    base = table.loc[table["mode"] == reference, ["domain", "seed"]]

    def mean(mode: str) -> str:
        """Each domain weighs the same, as in the tables, however many seeds it has."""
        rows = table[table["mode"] == mode].merge(base)
        return f"{rows.groupby('domain')['accuracy'].mean().mean():.1%}"

    complete = [effect for effect in effects if effect["n"] == len(base)]
    if not complete:
        text = f"{reference} reached {mean(reference)}. Nothing else ran on all its domains and seeds, so nothing won."
        return {"winner": None, "text": text}
    best = max(complete, key=lambda effect: effect["mean"])
    if best["mean"] > 0:
        text = f"{best['mode']} won with {mean(best['mode'])}: {_gap(best, reference)}."
    else:
        text = f"Nothing beat {reference} at {mean(reference)}. Closest was {best['mode']}: {_gap(best, reference)}."
    if not best["significant"]:
        text += " These runs cannot tell that difference from chance."
    if best["mean"] > 0 and len(complete) > 1:
        text += f" As the best of {len(complete)} by target accuracy, the winner is an oracle's choice."
    for effect in complete:
        if effect["mode"] == reference.replace("/plain", "/auto") and effect is not best:
            text += f" Choosing from unlabelled images, {effect['mode']} gave {_gap(effect, reference)}."
    return {"winner": best["mode"] if best["mean"] > 0 else reference, "best_rival": best, "text": text}


def as_markdown(report: Report) -> str:
    parts = [f"# {escape_markdown(report.title)}", f"**{escape_markdown(report.finding)}**"]
    parts.append("\n".join(f"- {escape_markdown(caveat)}" for caveat in report.caveats))
    for heading, section in report.sections.items():
        parts += [f"## {heading}", *(render.markdown(table).strip() for table in section)]
    if report.figures:
        parts.append("## Figures")
    parts += [f"![{name}](figures/{name}.png)\n\n{escape_markdown(text)}" for name, text in report.figures.items()]
    return "\n\n".join(filter(None, parts)) + "\n"


def as_html(report: Report, folder: Path) -> str:
    sections = {heading: [render.as_html(table) for table in section] for heading, section in report.sections.items()}
    for name, caption in report.figures.items():
        data = base64.b64encode((folder / "figures" / f"{name}.png").read_bytes()).decode()
        image = f'<img alt="{name}" src="data:image/png;base64,{data}">'
        sections.setdefault("Figures", []).append(
            f"<figure>{image}<figcaption>{html.escape(caption)}</figcaption></figure>"
        )
    title = html.escape(report.title)
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        f'<meta name="viewport" content="width=device-width"><title>{title}</title><style>{STYLE}</style></head><body>',
        f'<h1>{title}</h1>\n<p class="finding">{html.escape(report.finding)}</p>',
        "<ul>" + "".join(f"<li>{html.escape(caveat)}</li>" for caveat in report.caveats) + "</ul>",
        "<nav>" + "".join(f'<a href="#part{i}">{heading}</a>' for i, heading in enumerate(sections)) + "</nav>",
    ]
    for index, (heading, blocks) in enumerate(sections.items()):
        parts += [f'<h2 id="part{index}">{heading}</h2>', *blocks]
    return "\n".join([*parts, "</body></html>\n"])


def save(report: Report, folder: Path) -> None:
    for section in report.sections.values():
        for table in section:
            render.save(table, folder / "tables")
    files.write_text(folder / "report.md", as_markdown(report))
    files.write_text(folder / "report.html", as_html(report, folder))
