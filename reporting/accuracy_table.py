"""Read anyone's `domain,mode,seed,accuracy` table, as a spreadsheet may have saved it."""

import re
from pathlib import Path

import pandas as pd

from plumbing import spreadsheet
from plumbing.errors import UserError

COLUMNS = ["domain", "mode", "seed", "accuracy"]
MAX_ROWS = 5000  # the mixed models take cubic time
MAX_BYTES = 5_000_000
NOT_RUN = {"", "na", "n/a", "#n/a", "nan", "null", "-"}


def read(path: Path) -> tuple[pd.DataFrame, list[str]]:
    """The table with accuracies as fractions, and notes on how it was read. A `method` column joins the mode."""
    header, records = _records(path)
    unit_is_percent = any("%" in name or "percent" in name for name in header if spreadsheet.column(name) == "accuracy")
    rows, notes = [], []
    seen: dict[tuple[str, str, str], int] = {}
    for line, record in records:
        where = f"{path}, line {line}"
        if missing := [name for name in ("domain", "mode", "seed") if not record[name]]:
            raise UserError(f"{where} has no {missing[0]}. Fill in every cell, and remove totals and notes.")
        mode = f"{record['method']}/{record['mode']}" if record.get("method") else record["mode"]
        key = (record["domain"], mode, re.sub(r"^0*(\d+)([.,]0*)?$", r"\1", record["seed"]))
        if key in seen:
            raise UserError(f"{where} repeats the domain, mode and seed of line {seen[key]}. Keep one of them.")
        seen[key] = line
        if record["accuracy"].lower() in NOT_RUN:
            notes.append(f"Line {line} has no accuracy, and counts as a missing run.")
        else:
            rows.append((*key, *_number(record["accuracy"], where), line))
    if not rows:
        raise UserError(f"{path} has a header but no accuracies. Add a row for each run.")
    table = pd.DataFrame(rows, columns=[*COLUMNS, "percent", "line"])
    table["percent"] |= unit_is_percent
    _check_spellings(table, path)
    return _as_fractions(table, path)[COLUMNS], notes


def _records(path: Path) -> spreadsheet.Sheet:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES // 10**6} MB. --table takes one row per run, up to {MAX_ROWS}.")
    sheet = spreadsheet.read(path, COLUMNS, ["method"], "Quote a decimal comma, or use a point.")
    if len(sheet.rows) > MAX_ROWS:
        raise UserError(f"{path} has {len(sheet.rows)} rows, and the limit is {MAX_ROWS}. Split it by experiment.")
    return sheet


def _number(text: str, where: str) -> tuple[float, bool]:
    """An accuracy has no thousands, so a comma is a decimal comma."""
    match = re.fullmatch(r"\+?((?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)\s*(%?)", text, re.IGNORECASE)
    if not match or (value := float(match[1].replace(",", "."))) > 100:
        raise UserError(f"{where}: '{text}' is no accuracy. Write a fraction (0.875) or a percentage (87.5).")
    return value, bool(match[2])


def _check_spellings(table: pd.DataFrame, path: Path) -> None:
    for column in ("domain", "mode"):
        alike = table[column].str.normalize("NFC").str.casefold().str.replace(r"\.+(/|$)", r"\1", regex=True)
        for _, names in table[column].groupby(alike):
            if len(spellings := names.unique()) > 1:
                raise UserError(
                    f"{path} has the {column} '{spellings[0]}' and also '{spellings[1]}'. Spell it one way."
                )


def _as_fractions(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    bare = table[~table["percent"] & (table["accuracy"] > 0)]  # 0 is 0 in either unit
    large, small = bare[bare["accuracy"] > 1], bare[bare["accuracy"] <= 1]
    if len(large) and len(small):
        raise UserError(
            f"{path} seems to mix percentages (line {large['line'].iloc[0]}: {large['accuracy'].iloc[0]:g}) and "
            f"fractions (line {small['line'].iloc[0]}: {small['accuracy'].iloc[0]:g}). "
            "Use one unit, or write % after every percentage."
        )
    percent = table["percent"] | (table["accuracy"] > 1)
    return table.assign(accuracy=table["accuracy"].mask(percent, table["accuracy"] / 100).round(12))
