"""The files that hold a site's predictions: the table, the table by group, the record and the page."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from styledg.runtime import files
from styledg.runtime.errors import UserError
from styledg.runtime.runs import Record
from styledg.site.evidence import Evidence
from styledg.site.fitted import DISAGREEING, Answers, Site
from styledg.site.labels.answers import CANNOT_TELL, LACKING, OTHER, Labels
from styledg.site.verdict import Status

PAGE_TITLE = "Predictions for "

Row = dict[str, Any]  # by column


def rows_of(answers: Answers, evidence: Evidence, labels: Labels, bounded: bool) -> list[Row]:
    """A labelled image gets its label, and needs no review unless the model lacks that class.

    Where the errors are `bounded`, a drawn image that was left empty counts as too hard to label.
    """
    classes = evidence.classes
    labels = labels.with_decisions()
    labelled = labels.numbers(classes)
    left_empty = set(labels.sample.rows) if bounded else set()
    units = evidence.units.tolist()
    marks = {reason: marked.tolist() for reason, marked in answers.marks.items()}
    columns = zip(
        answers.prediction.tolist(), answers.probs.tolist(), answers.uncertainty.tolist(), answers.unfamiliar.tolist()
    )
    rows = []
    for row, (number, probs, uncertainty, unfamiliar) in enumerate(columns):
        prediction = classes[number]
        confidence = probs[number]
        reasons = [reason for reason, marked in marks.items() if marked[row]]
        if row in labelled:
            lacking = labelled[row] == LACKING
            prediction = labels.answers[row].removeprefix(OTHER) if lacking else labels.answers[row]
            probs = [float(other == labelled[row]) for other in range(len(classes))]
            confidence = 1
            uncertainty = 0
            reasons = ["of a class that the model lacks"] if lacking else []
        elif row in labels.answers or units[row] in left_empty:
            reasons.append(CANNOT_TELL)
        cells: Row = {
            "prediction": prediction,
            "confidence": _rounded(confidence),
            "uncertainty": _rounded(uncertainty),
        }
        cells |= {f"p_{name}": _rounded(value) for name, value in zip(classes, probs)}
        cells |= {"error": "", "unfamiliar": int(unfamiliar)}
        if labels:
            cells["labelled"] = int(row in labelled)
        rows.append(
            cells | {"pixels": evidence.pixel_ids[row], "reason": "; ".join(reasons), "review": int(bool(reasons))}
        )
    return rows


def most_urgent_first(rows: Sequence[Row]) -> list[int]:
    """The marked rows: those with the most reasons first, and of those the least certain."""
    marked = [row for row, cells in enumerate(rows) if cells["review"]]
    return sorted(marked, key=lambda row: (-rows[row]["reason"].count(";"), -rows[row]["uncertainty"]))


def group_rows(site: Site, evidence: Evidence, answers: Answers, labels: Labels, image_rows: list[Row]) -> list[Row]:
    """Each row's given group, from its images' rows. A group has a label only if all of its images have that one."""
    probs = torch.tensor([[cells[f"p_{name}"] for name in evidence.classes] for cells in image_rows])
    rows = rows_of(site.for_groups(replace(answers, probs=probs), evidence), evidence, Labels(), bounded=False)
    members = defaultdict(list)
    for cells, unit in zip(image_rows, evidence.units.tolist()):
        members[unit].append(cells)
    for row, unit in enumerate(evidence.units.tolist()):
        predictions = {cells["prediction"] for cells in members[unit]}
        reasons = [reason for cells in members[unit] for reason in cells["reason"].split("; ") if reason]
        if len(predictions) > 1:
            reasons.append(DISAGREEING)
        else:
            rows[row]["prediction"] = min(predictions)
        rows[row] |= {"reason": "; ".join(dict.fromkeys(reasons)), "review": int(bool(reasons))}
        if labels:
            rows[row]["labelled"] = min(cells["labelled"] for cells in members[unit])
        rows[row] = {column: rows[row][column] for column in image_rows[row]}
    return rows


def _rounded(value: float) -> float:
    return float(f"{value:.7g}")


def _with_error(cells: Row, error: str) -> Row:
    return cells | {"error": error, "reason": "unreadable", "review": 1}


@dataclass(frozen=True)
class PredictionFiles:
    csv: Path

    def beside(self, suffix: str) -> Path:
        return self.csv.with_name(self.csv.name + suffix)

    @property
    def groups(self) -> Path:
        return self.beside(".groups.csv")

    @property
    def record(self) -> Path:
        return self.beside(".json")

    @property
    def page(self) -> Path:
        return self.beside(".html")

    @property
    def paths(self) -> list[Path]:
        return [self.csv, self.groups, self.record, self.page]

    def not_ours(self) -> list[Path]:
        """Those that a person has written or edited."""
        record = self._stored_record()
        is_ours = {
            self.csv: lambda: record.get("csv_digest") == files.file_digest(self.csv),
            self.groups: lambda: record.get("groups_digest") == files.file_digest(self.groups),
            self.record: lambda: "csv_digest" in record,
            self.page: lambda: f"<title>{PAGE_TITLE}".encode() in self.page.read_bytes()[:300],
        }
        return [path for path in self.paths if path.is_file() and path.stat().st_size and not is_ours[path]()]

    def _stored_record(self) -> Record:
        try:
            return files.read_json(self.record)
        except (UserError, OSError):
            return {}

    def refuse_losses(self, overwrite: bool) -> None:
        for path in self.paths:
            if path.is_dir():
                raise UserError(f"{path} is a folder. Give --csv the name of a file.")
        edited = self.not_ours()
        if edited and not overwrite:
            raise UserError(
                f"{edited[0]} exists and is not as predict.py left it. "
                "Pass another --csv, or --overwrite, which keeps that file under a new name."
            )

    @contextmanager
    def together(self) -> Iterator["PredictionFiles"]:
        """Gives other names to write to. Those files take these names at the end, so no two calls' files ever mix."""
        self.csv.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.csv.parent, prefix=".predictions-") as scratch:
            staged = PredictionFiles(Path(scratch) / self.csv.name)
            yield staged
            with FileLock(Path(tempfile.gettempdir(), f"styledg-{files.digest(str(self.csv.resolve()))}.lock")):
                self._keep_what_counts(staged._stored_record())
                # The record vouches for the others, so it is the last to go and the first to come.
                for path in (self.page, self.groups, self.csv, self.record):
                    path.unlink(missing_ok=True)
                for path in (staged.record, staged.csv, staged.groups, staged.page):
                    if path.exists():
                        path.replace(self.csv.with_name(path.name))

    def _keep_what_counts(self, new: Record) -> None:
        """What a person has edited, and all the files of a measurement or an alarm that the new ones do not repeat."""
        for path in self.not_ours():
            names = (path.with_name(f"{path.stem}.kept{number}{path.suffix}") for number in count(1))
            kept = next(name for name in names if not name.exists())
            path.rename(kept)
            print(f"{path} was not as predict.py left it, and is kept as {kept}")
        earlier = self._stored_record()
        of_other_images = earlier.get("folder_id") != new["folder_id"]
        loses_figures = "measured" in earlier and (of_other_images or "measured" not in new)
        if loses_figures or (of_other_images and earlier.get("status") == Status.CHANGED):
            sets = (PredictionFiles(self.csv.with_stem(f"{self.csv.stem}.earlier{number}")) for number in count(1))
            free = next(one for one in sets if not any(path.exists() for path in one.paths))
            for path, kept in zip(self.paths, free.paths):
                if path.exists():
                    path.rename(kept)
            print(f"{self.csv} held another verdict. It is kept as {free.csv}, with its record and page.")

    def write_tables(
        self, site: Site, evidence: Evidence, answers: Answers, labels: Labels, passed_over: Mapping[str, str]
    ) -> tuple[list[Row], Record]:
        """Returns the rows in the order of the evidence, and the files' digests."""
        bounded = site.certificate is not None
        rows = rows_of(answers, evidence, labels, bounded)
        blank = dict.fromkeys(rows[0], "")
        by_name = dict(zip(evidence.names, rows))
        by_name |= {name: _with_error(blank, reason) for name, reason in evidence.unreadable.items()}
        by_name |= {
            name: blank | {"error": why, "reason": "passed over", "review": 0} for name, why in passed_over.items()
        }
        files.write_csv(self.csv, [["path", *blank], *([name, *by_name[name].values()] for name in sorted(by_name))])
        digests = {"csv_digest": files.file_digest(self.csv)}
        if evidence.groups:
            self._write_groups(group_rows(site, evidence, answers, labels, rows), evidence)
            digests["groups_digest"] = files.file_digest(self.groups)
        return rows, digests

    def _write_groups(self, rows: list[Row], evidence: Evidence) -> None:
        group_of: Mapping[str, str] = evidence.groups
        by_group = {evidence.group_of(row): cells for row, cells in enumerate(rows)}
        for name, reason in evidence.unreadable.items():
            cells = by_group.get(group_of.get(name, name), dict.fromkeys(rows[0], ""))
            by_group[group_of.get(name, name)] = _with_error(cells, f"{name} is {reason}")
        sizes = Counter(group_of.get(name, name) for name in [*evidence.names, *evidence.unreadable])
        columns = [name for name in rows[0] if name != "pixels"]
        lines = ([group, sizes[group], *(by_group[group][name] for name in columns)] for group in sorted(sizes))
        files.write_csv(self.groups, [["group", "images", *columns], *lines])
        print(f"Wrote one answer for each of {len(sizes)} groups to {self.groups.name}")
