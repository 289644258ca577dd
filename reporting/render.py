"""One table as terminal text, Markdown, HTML, booktabs LaTeX or CSV. In each, a name stays text."""

import html
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from plumbing import files

LATEX_SPECIALS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's \\ these would be read as its arguments
    "*": "{*}",
    "±": r"$\pm$",
}


@dataclass(frozen=True)
class Number:
    value: float
    sd: float | None = None
    spec: str = ".1f"

    def __str__(self) -> str:
        spread = "" if self.sd is None else f" ± {self.sd:{self.spec.lstrip('+')}}"
        return f"{self.value:{self.spec}}{spread}"


Cell = str | int | Number | None


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str] = field(default_factory=list)

    def texts(self) -> list[list[str]]:
        cells: list[list[Any]] = [self.header, *self.rows]
        return [["-" if cell is None else " ".join(str(cell).split()) for cell in row] for row in cells]

    def numeric(self) -> list[bool]:
        return [not any(isinstance(row[i], str) for row in self.rows) for i in range(len(self.header))]


def escape_markdown(text: str) -> str:
    """An underscore inside a word is no emphasis, and stays readable."""
    text = re.sub(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return html.escape(text, quote=False)


def escape_latex(text: str) -> str:
    return "".join(LATEX_SPECIALS.get(character, character) for character in " ".join(text.split()))


def terminal(table: Table) -> str:
    texts = table.texts()
    widths = [max(map(len, column)) for column in zip(*texts)]
    lines = [
        "  ".join(
            text.rjust(width) if right else text.ljust(width)
            for text, width, right in zip(row, widths, table.numeric())
        )
        for row in texts
    ]
    return "\n".join([table.title, lines[0], "-" * len(lines[0]), *lines[1:], *table.notes])


def markdown(table: Table) -> str:
    header, *rows = ("| " + " | ".join(map(escape_markdown, row)) + " |" for row in table.texts())
    rule = "|" + "".join("---:|" if right else "---|" for right in table.numeric())
    notes = " ".join(map(escape_markdown, table.notes))
    return "\n".join([f"### {escape_markdown(table.title)}", "", header, rule, *rows, "", notes]).strip() + "\n"


def as_html(table: Table) -> str:
    def line(row: list[str], tag: str) -> str:
        classes = [
            ("number" if right else "text") + (" quoted" if "(quoted)" in name else "")
            for name, right in zip(table.header, table.numeric())
        ]
        return "<tr>" + "".join(f'<{tag} class="{c}">{html.escape(t)}</{tag}>' for t, c in zip(row, classes)) + "</tr>"

    header, *rows = table.texts()
    body = "\n".join(line(row, "td") for row in rows)
    return (
        f'<h3>{html.escape(table.title)}</h3>\n<div class="scroll"><table><thead>{line(header, "th")}</thead>\n'
        f'<tbody>{body}</tbody></table></div>\n<p class="note">{html.escape(" ".join(table.notes))}</p>'
    )


def latex(table: Table) -> str:
    header, *rows = (" & ".join(map(escape_latex, row)) + r" \\" for row in table.texts())
    columns = "".join("r" if right else "l" for right in table.numeric())
    caption = escape_latex(" ".join([f"{table.title}.", *table.notes]))
    opening = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{{columns}}}"]
    body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*opening, *body, r"\end{tabular}", r"\end{table}", ""])


def csv_rows(table: Table) -> list[list[Any]]:
    """Numbers unrounded, and each deviation in a column of its own."""
    columns = []
    for name, *cells in zip(table.header, *table.rows):
        columns.append([name, *(round(c.value, 10) if isinstance(c, Number) else c for c in cells)])
        if any(getattr(cell, "sd", None) is not None for cell in cells):
            columns.append([f"{name} sd", *(getattr(cell, "sd", None) for cell in cells)])
    return [list(row) for row in zip(*columns)]


def save(table: Table, folder: Path) -> None:
    files.write_text(folder / f"{table.name}.md", markdown(table))
    files.write_text(folder / f"{table.name}.tex", latex(table))
    files.write_csv(folder / f"{table.name}.csv", csv_rows(table))
