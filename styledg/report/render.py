"""Write tables as terminal text, Markdown, booktabs LaTeX or CSV, and write self-contained pages.

In each format, a name from the user's data stays text and never becomes markup.
"""

import base64
import html
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from styledg.data.decoding.images import UnreadableImage
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.runtime import files

LATEX_SPECIALS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After a row's \\, a bare [ or * would be read as its argument.
    "*": "{*}",
    "±": r"$\pm$",
}
# An underscore inside a word is no emphasis, so it is left readable. [^\W_] is a letter or a digit.
MARKDOWN_SPECIALS = re.compile(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])")
THUMBNAIL_SIZE = (128, 128)


@dataclass(frozen=True)
class Number:
    """A figure in a table, with its standard deviation if it has one, and the format of both."""

    value: float
    sd: float | None = None
    spec: str = ".1f"

    def __str__(self) -> str:
        text = format(self.value, self.spec)
        if self.sd is None:
            return text
        unsigned_spec = self.spec.lstrip("+")
        return f"{text} ± {self.sd:{unsigned_spec}}"


Cell = str | int | Number | None


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    header: list[str]
    rows: Sequence[Sequence[Cell]]
    notes: list[str] = field(default_factory=list)
    ranked: bool = False  # The highest value of a column is the best.
    shaded: bool = False  # Whole numbers are tinted by their share of the row.

    def column(self, index: int) -> list[Cell]:
        return [row[index] for row in self.rows]

    def without_empty_columns(self) -> "Table":
        """Drop the columns that hold nothing, and name them in a note."""
        if not self.rows:
            return self
        kept = []
        empty_headings = []
        for index, heading in enumerate(self.header):
            if all(cell is None for cell in self.column(index)):
                empty_headings.append(heading)
            else:
                kept.append(index)
        if not empty_headings:
            return self
        header = [self.header[index] for index in kept]
        rows = [[row[index] for index in kept] for row in self.rows]
        note = f"Left out, as empty: {', '.join(empty_headings)}."
        return replace(self, header=header, rows=rows, notes=[*self.notes, note])

    def best(self) -> set[tuple[int, int]]:
        """Return (row, column) of each column's highest values, as they are printed.

        Neither an oracle nor a quoted figure competes.
        """
        if not self.ranked:
            return set()
        positions: set[tuple[int, int]] = set()
        for column, heading in enumerate(self.header):
            printed = {}
            for index, row in enumerate(self.rows):
                cell = row[column]
                if isinstance(cell, Number) and "(oracle)" not in str(row[0]):
                    printed[index] = float(format(cell.value, cell.spec))
            if len(printed) > 1 and "(quoted)" not in heading:
                highest = max(printed.values())
                positions.update((index, column) for index, value in printed.items() if value == highest)
        return positions

    def texts(self) -> list[list[str]]:
        """Return the header and then the rows, with every cell as text."""
        return [[_cell_text(cell) for cell in row] for row in (self.header, *self.rows)]

    def numeric(self) -> list[bool]:
        """Say for each column whether it is free of text, and so is aligned to the right."""
        return [not any(isinstance(cell, str) for cell in self.column(index)) for index in range(len(self.header))]


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _cell_text(cell: Cell) -> str:
    return "-" if cell is None else _one_line(str(cell))


def escape_markdown(text: str) -> str:
    escaped = MARKDOWN_SPECIALS.sub(r"\\\g<0>", _one_line(text))
    return html.escape(escaped, quote=False)


def escape_latex(text: str) -> str:
    return "".join(LATEX_SPECIALS.get(character, character) for character in _one_line(text))


def terminal(table: Table) -> str:
    table = table.without_empty_columns()
    padded_columns = []
    for column, is_numeric in zip(zip(*table.texts()), table.numeric()):
        width = max(len(text) for text in column)
        padded_columns.append([text.rjust(width) if is_numeric else text.ljust(width) for text in column])
    header, *rows = ["  ".join(cells) for cells in zip(*padded_columns)]
    return "\n".join([table.title, header, "-" * len(header), *rows, *table.notes])


def markdown(table: Table) -> str:
    table = table.without_empty_columns()
    header, *rows = ["| " + " | ".join(map(escape_markdown, row)) + " |" for row in table.texts()]
    rule = "|" + "".join("---:|" if is_numeric else "---|" for is_numeric in table.numeric())
    notes = " ".join(map(escape_markdown, table.notes))
    lines = [f"### {escape_markdown(table.title)}", "", header, rule, *rows, "", notes]
    return "\n".join(lines).strip() + "\n"


def latex(table: Table) -> str:
    """The best value of each column is set in bold."""
    table = table.without_empty_columns()
    header, *body = [[escape_latex(text) for text in row] for row in table.texts()]
    for row, column in table.best():
        body[row][column] = rf"\textbf{{{body[row][column]}}}"
    alignment = "".join("r" if is_numeric else "l" for is_numeric in table.numeric())
    caption = escape_latex(" ".join([f"{table.title}.", *table.notes]))
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{caption}}}",
        rf"\label{{tab:{table.name}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        _latex_row(header),
        r"\midrule",
        *map(_latex_row, body),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _latex_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def csv_rows(table: Table) -> list[list[Any]]:
    """Numbers keep ten decimals, and each standard deviation gets a column of its own."""
    columns: list[list[Any]] = []
    for heading, *cells in zip(table.header, *table.rows):
        values = [round(cell.value, 10) if isinstance(cell, Number) else cell for cell in cells]
        deviations = [cell.sd if isinstance(cell, Number) else None for cell in cells]
        columns.append([heading, *values])
        if any(deviation is not None for deviation in deviations):
            columns.append([f"{heading} sd", *deviations])
    return [list(row) for row in zip(*columns)]


def save(table: Table, folder: Path) -> None:
    """Write the table as Markdown, LaTeX and CSV."""
    files.write_text(folder / f"{table.name}.md", markdown(table))
    files.write_text(folder / f"{table.name}.tex", latex(table))
    files.write_csv(folder / f"{table.name}.csv", csv_rows(table))


class Picture(NamedTuple):
    path: str
    caption: str
    address: str | None  # a data URL, or None where the file is not at hand


def _data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def _embedded_png(path: Path) -> str:
    return _data_url(path.read_bytes(), "png")


def picture(
    root: Path, path: str, caption: str, preprocessing: Preprocessing, size: tuple[int, int] = THUMBNAIL_SIZE
) -> Picture:
    """Make a thumbnail that a page can hold within itself."""
    try:
        image = preprocessing.picture(root / path)
    except UnreadableImage:
        return Picture(path, caption, None)
    return Picture(path, caption, thumbnail(image, size))


def thumbnail(image: Image.Image, size: tuple[int, int] = THUMBNAIL_SIZE) -> str:
    """Shrink the image in place, and return it as a data URL."""
    image.thumbnail(size)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return _data_url(buffer.getvalue(), "jpeg")


def page(template: str, target: Path, **content: Any) -> None:
    """Fill a file of templates/ with `content`, and write it to `target`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=jinja2.select_autoescape(),
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["text"] = escape_markdown
    environment.filters["markdown"] = markdown
    text = environment.get_template(template).render(content, embedded=_embedded_png)
    files.write_text(target, text)
