"""Tables as terminal text, Markdown, booktabs LaTeX or CSV, and self-contained pages. In each, a name stays text."""

import base64
import html
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from styledg.data.images import Reading, UnreadableImage
from styledg.runtime import files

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
    rows: Sequence[Sequence[Cell]]
    notes: list[str] = field(default_factory=list)
    ranked: bool = False  # the highest value of a column is the best
    shaded: bool = False  # whole numbers are tinted by their share of the row
    needs: str = "More seeds, modes or methods"  # would fill what is empty

    def without_empty_columns(self) -> "Table":
        kept = [i for i in range(len(self.header)) if not self.rows or any(row[i] is not None for row in self.rows)]
        if not (empty := [name for i, name in enumerate(self.header) if i not in kept]):
            return self
        header, rows = [self.header[i] for i in kept], [[row[i] for i in kept] for row in self.rows]
        note = f"Left out, as empty: {', '.join(empty)}. {self.needs} would fill them."
        return replace(self, header=header, rows=rows, notes=[*self.notes, note])

    def best(self) -> set[tuple[int, int]]:
        """(row, column), as the values are printed. Neither an oracle nor a quoted figure competes."""
        found = set()
        for column, name in enumerate(self.header if self.ranked else []):
            values = {
                number: float(f"{cell.value:{cell.spec}}")
                for number, row in enumerate(self.rows)
                if isinstance(cell := row[column], Number) and "(oracle)" not in str(row[0])
            }
            if len(values) > 1 and "(quoted)" not in name:
                found |= {(number, column) for number, value in values.items() if value == max(values.values())}
        return found

    def texts(self) -> list[list[str]]:
        return [
            ["-" if cell is None else " ".join(str(cell).split()) for cell in row] for row in (self.header, *self.rows)
        ]

    def numeric(self) -> list[bool]:
        return [not any(isinstance(row[i], str) for row in self.rows) for i in range(len(self.header))]


def escape_markdown(text: str) -> str:
    """An underscore inside a word is no emphasis, and stays readable."""
    text = re.sub(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return html.escape(text, quote=False)


def escape_latex(text: str) -> str:
    return "".join(LATEX_SPECIALS.get(character, character) for character in " ".join(text.split()))


def terminal(table: Table) -> str:
    table = table.without_empty_columns()
    aligned = [
        [(str.rjust if right else str.ljust)(text, max(map(len, column))) for text in column]
        for column, right in zip(zip(*table.texts()), table.numeric())
    ]
    lines = list(map("  ".join, zip(*aligned)))
    return "\n".join([table.title, lines[0], "-" * len(lines[0]), *lines[1:], *table.notes])


def markdown(table: Table) -> str:
    table = table.without_empty_columns()
    header, *rows = ("| " + " | ".join(map(escape_markdown, row)) + " |" for row in table.texts())
    rule = "|" + "".join("---:|" if right else "---|" for right in table.numeric())
    notes = " ".join(map(escape_markdown, table.notes))
    return "\n".join([f"### {escape_markdown(table.title)}", "", header, rule, *rows, "", notes]).strip() + "\n"


def latex(table: Table) -> str:
    table = table.without_empty_columns()
    cells = [[escape_latex(text) for text in row] for row in table.texts()]
    for row, column in table.best():
        cells[row + 1][column] = rf"\textbf{{{cells[row + 1][column]}}}"
    header, *rows = (" & ".join(row) + r" \\" for row in cells)
    columns = "".join("r" if right else "l" for right in table.numeric())
    caption = escape_latex(" ".join([f"{table.title}.", *table.notes]))
    opening = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", rf"\label{{tab:{table.name}}}"]
    body = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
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


class Picture(NamedTuple):
    path: str
    caption: str
    address: str | None  # None where the file is not at hand


def _address(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def picture(root: Path, path: str, caption: str, reading: Reading) -> Picture:
    try:
        image = reading.picture(root / path)
    except UnreadableImage:
        return Picture(path, caption, None)
    image.thumbnail((128, 128))
    image.save(buffer := io.BytesIO(), "JPEG", quality=80)
    return Picture(path, caption, _address(buffer.getvalue(), "jpeg"))


def page(template: str, target: Path, **content: Any) -> None:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    pages = jinja2.Environment(
        loader=loader, autoescape=jinja2.select_autoescape(), trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    pages.filters |= {"text": escape_markdown, "markdown": markdown}
    text = pages.get_template(template).render(content, embedded=lambda path: _address(path.read_bytes(), "png"))
    files.write_text(target, text)
