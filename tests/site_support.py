"""A trained run beside a new site's images, and samples filled in as people do it."""

import csv
import json
import shutil

import numpy as np
from support import RUN, attempt


class Site:
    """A run folder and new images, away from the training data."""

    def __init__(self, trained, folder):
        self.run = shutil.copytree(trained.folder / RUN, folder / "copied")
        self.images = shutil.copytree(trained.data / "snow", folder / "images")
        self.csv = folder / "out.csv"

    def file(self, name):
        return self.csv.with_name(name)

    def attempt(self, *flags):
        return attempt("predict", "--run", self.run, "--images", self.images, "--csv", self.csv, *flags)

    def predict(self, *flags):
        outcome = self.attempt(*flags)
        assert outcome.code == 0, outcome.err
        return read_rows(self.csv)

    def record(self):
        return json.loads(self.file("out.csv.json").read_text())


def read_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def true_label(path):
    return path.split("/")[0]


def swapped(path):
    """Another mapping than the model's, so that only the labels can explain a gain."""
    return {"bar": "dot", "dot": "bar", "pole": "pole"}[true_label(path)]


def fill(table, label=true_label):
    return write_rows(table, [row | {"label": row["label"] or label(row["path"])} for row in read_rows(table)])


def filled_sample(site, count=40, *flags, label=true_label, name="sample.csv"):
    site.predict("--sample", site.file(name), "--sample-size", count, *flags)
    return fill(site.file(name), label)


def labelled(site, count, label=true_label):
    """The sample, cut down to paths and labels, and saved as a spreadsheet does it."""
    table = site.file(f"sample{count}.csv")
    site.predict("--sample", table, "--sample-size", count)
    assert site.record()["verdict"].endswith(f"{table} (bar, dot, pole), and pass it as --labels.")
    paths = [row["path"] for row in read_rows(table)]
    lines = ["Path;Label", *(f"{path.replace('/', chr(92))};{label(path).upper()} " for path in paths), ";"]
    table.write_text("\r\n".join(lines), encoding="utf-8-sig")
    return table, paths


def accuracy(rows, label, without=()):
    return np.mean([row["prediction"] == label(row["path"]) for row in rows if row["path"] not in without])
