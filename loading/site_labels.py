"""The CSV of a few labelled images from a new site: writing a sample to label, and reading it back."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from loading import manifest
from loading.new_images import Stream
from plumbing import files
from plumbing.errors import UserError, some, warn


def sample_order(stream: Stream, seed: int) -> list[int]:
    """The readable images, shuffled by their names: the stream's own order keeps copies together, and picks anchors."""
    return sorted(stream.readable, key=lambda index: files.digest([seed, "sample", stream.names[index]]))


def read(table: Path, stream: Stream, classes: Sequence[str]) -> dict[int, int]:
    """The class of each labelled image, both by their numbers. A row without a label is passed over."""
    rows = manifest.labelled_files(table, stream.folder, ())
    number = {name: index for index, name in enumerate(stream.names)}
    if outside := [f"line {line} ({path})" for path, (line, _) in rows.items() if path not in number]:
        raise UserError(f"{table} names files that are not among the images to predict: {some(outside)}. Remove them.")
    fitting = defaultdict(list)
    for index, name in enumerate(classes):
        fitting[manifest.spelling(name)].append(index)
    labels, unknown = {}, []
    for path, (line, cells) in rows.items():
        if text := cells["label"]:
            found = [classes.index(text)] if text in classes else fitting[manifest.spelling(text)]
            if len(found) == 1:
                labels[number[path]] = found[0]
            else:
                unknown.append(f"'{text}' (line {line})")
    if unknown:
        raise UserError(
            f"{table} has classes that the model lacks: {some(unknown)}.\n"
            f"Choose from {some(list(classes), 40)}, or leave the label empty."
        )
    if not labels:
        raise UserError(f"{table} has no labels. Fill in its column `label`.")
    if empty := len(rows) - len(labels):
        warn(f"{empty} rows of {table} have no label; if they are the hard images, the measured accuracy is too high")
    return labels


def write_sample(table: Path, names: Sequence[str], known: Mapping[str, str]) -> None:
    """Predictions are not shown, so that they cannot sway the labels."""
    files.write_csv(table, [("path", "label"), *((name, known.get(name, "")) for name in names)])
