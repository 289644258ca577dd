"""Classify a folder of unlabelled images with a trained run, into a CSV file, and say how far to trust it.

    python predict.py --run runs/my_data/probe/baseline/none/seed42 --images new_site --csv predictions.csv
    python predict.py --run RUN_DIR --images FOLDER --csv FILE --sample to_label.csv
    python predict.py --run RUN_DIR --images FOLDER --csv FILE --labels to_label.csv --max-error 0.1

The run folder is all that it needs. Images are streamed, at any depth below the folder. For notebooks: `Predictor`.
"""

import contextlib
import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from styledg import devices, files, flags, jobs, modes, runs
from styledg.cache import Stream
from styledg.errors import UserError, some, warn
from styledg.labels import read_labels, sample_order, write_sample
from styledg.predictor import Deployment
from styledg.predictor import Predictor as Predictor
from styledg.report import render
from styledg.settings import natural, positive
from styledg.verdict import Assessment, assess

STREAM_SEED = 0
SAMPLE_SIZE = 40
CONFIDENCE = 0.95


def share(text: str) -> Fraction:
    """Exact, so that 0.29 of 100 images is 29."""
    with contextlib.suppress(ValueError, ZeroDivisionError):
        # Fraction would take minutes to spell out an exponent such as 1e999999999.
        if not re.search(r"e[-+]?\d{3}", text, re.IGNORECASE) and 0 <= (value := Fraction(text)) <= 1:
            return value
    raise ArgumentTypeError(f"{text} is not a share from 0 to 1, such as 0.2")


def open_share(text: str) -> float:
    if not 1e-6 <= (value := share(text)) <= 1 - 1e-6:
        raise ArgumentTypeError(f"{text} is not a share between 0 and 1")
    return float(value)


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("--run", type=Path, required=True, help="a run folder: the one that holds model.pth")
    add("--images", type=Path, required=True, help="a folder of images")
    add("--csv", type=Path, required=True, help="the output; FILE.json and FILE.html beside it hold the verdict")
    add("--mode", default="auto", help="any one mode of tta.py (default: auto)")
    add("--reject", type=share, metavar="SHARE", help="mark this share of least certain images for review")
    add("--sample", type=Path, metavar="FILE", help="write a random sample of the images, to label for --labels")
    add("--sample-size", type=positive, metavar="N", help=f"(default: {SAMPLE_SIZE} more)")
    add("--labels", type=Path, metavar="FILE", help="a CSV of path and label for a random few of the images")
    add("--max-error", type=open_share, metavar="SHARE", help="with --labels: mark for review until the rest meets it")
    add("--confidence", type=open_share, help=f"of --max-error and the measured accuracy (default: {CONFIDENCE})")
    add("--seed", type=natural, default=STREAM_SEED, help="of the images' order, and so of the sample")
    add("--overwrite", action="store_true", help="replace a file at --csv that predict.py did not leave as it is")
    flags.add_exclude(parser)
    flags.add_intensity(parser, "(default: the run's)")
    modes.add_flags(parser)
    flags.add_precision(parser)
    flags.add_device(parser)
    return parser


def check_flags(args: Namespace) -> None:
    if args.max_error and not args.labels:
        raise UserError(
            "--max-error needs --labels: no error can be promised from the source data. "
            "Pass --sample FILE, label that file, and pass it as --labels."
        )
    if args.max_error and args.reject is not None:
        raise UserError("--max-error and --reject both choose the images to review. Drop one.")
    outputs = [args.csv, record_file(args.csv), page_file(args.csv), *filter(None, [args.sample])]
    if len({path.resolve() for path in [*outputs, *filter(None, [args.labels])]}) < len(outputs) + bool(args.labels):
        raise UserError("--csv, --sample and --labels need files of their own. Pass another name.")
    if args.sample and args.sample.exists():  # also with --overwrite: it may hold hours of labelling
        raise UserError(f"{args.sample} exists and may hold labels. Pass it as --labels, or give --sample a new name.")


def check_paths(args: Namespace) -> None:
    runs.need_model(args.run)
    if not args.images.is_dir():
        raise UserError(f"{args.images} is not a folder. Point --images at the folder that holds the images.")
    flags.refuse_output_in(args.images, args.csv, "--csv")
    if args.csv.is_dir():
        raise UserError(f"{args.csv} is a folder. Give --csv the name of a file.")
    if args.csv.exists() and args.csv.stat().st_size and not args.overwrite:
        record = files.read_json(record_file(args.csv)) if record_file(args.csv).exists() else {}
        if record.get("csv_digest") != files.file_digest(args.csv):  # it may hold a reviewer's notes
            raise UserError(f"{args.csv} exists and is not as predict.py left it. Pass another --csv, or --overwrite.")


def record_file(csv: Path) -> Path:
    return csv.with_name(f"{csv.name}.json")


def page_file(csv: Path) -> Path:
    return csv.with_name(f"{csv.name}.html")


def least_certain(uncertainty: np.ndarray, readable: list[int], rate: Fraction) -> set[int]:
    return set(sorted(readable, key=lambda index: -uncertainty[index])[: math.floor(rate * len(readable))])


def csv_rows(
    stream: Stream,
    results: np.ndarray,
    classes: list[str],
    review: set[int] | None,
    more: Mapping[str, Sequence[Any]] | None = None,
) -> Iterator[list[Any]]:
    """A row of `results` is the uncertainty, then the probabilities. `more` holds further columns, by image."""
    marks, more = [] if review is None else ["review"], more or {}
    yield [
        "path",
        "prediction",
        "confidence",
        "uncertainty",
        *(f"p_{name}" for name in classes),
        *marks,
        "error",
        *more,
    ]
    for index, name in enumerate(stream.names):
        problem = stream.problems.get(index, "")
        uncertainty, *probs = (float(f"{value:.7g}") for value in results[index])
        best = int(results[index, 1:].argmax())
        values = [""] * (3 + len(classes)) if problem else [classes[best], probs[best], uncertainty, *probs]
        marked = [] if review is None else [int(bool(problem) or index in review)]
        yield [name, *values, *marked, problem, *(column[index] for column in more.values())]


def write_predictions(args: Namespace, stream: Stream, found: Assessment, classes: list[str]) -> int:
    """Returns how many readable images are marked for review."""
    readable = np.array(stream.readable)
    results = np.zeros((len(stream.names), 1 + len(classes)), np.float32)
    results[readable] = np.column_stack([found.uncertainty, found.probs])
    review = set(readable[found.review].tolist())
    if args.reject is not None:  # unfamiliar images come first
        urgency = results[:, 0].copy()
        urgency[list(review)] = np.inf
        review |= least_certain(urgency, stream.readable, args.reject)

    def column(marks: np.ndarray | None) -> list[int | str]:
        by_image = {} if marks is None else dict(zip(stream.readable, marks.astype(int).tolist()))
        return [by_image.get(index, "") for index in range(len(stream.names))]

    more = {"unfamiliar": column(found.unfamiliar)} | ({"labelled": column(found.labelled)} if args.labels else {})
    if args.reject is None:  # after the columns that programs may know by their places
        more["review"] = [int(index in review or index in stream.problems) for index in range(len(stream.names))]
    files.write_csv(args.csv, csv_rows(stream, results, classes, None if args.reject is None else review, more))
    return len(review)


def write_page(args: Namespace, stream: Stream, found: Assessment, deployment: Deployment) -> None:
    names, classes = [stream.names[index] for index in stream.readable], deployment.engine.classes
    chosen = {
        "Least certain": np.argsort(-found.uncertainty, kind="stable"),
        "Unfamiliar": found.familiarity_order[: found.verdict["unfamiliar"] or 0],
    }
    galleries = {
        heading: [
            render.picture(
                args.images,
                names[row],
                f"{classes[found.probs[row].argmax()]} {found.probs[row].max():.0%}",
                deployment.reading.intensity,
            )
            for row in rows[:24]
        ]
        for heading, rows in chosen.items()
    }
    table = render.Table(
        "classes", "Classes", ["class", "predicted"], [list(pair) for pair in found.verdict["class_counts"].items()]
    )
    lines = found.verdict["verdict"].splitlines()
    render.page(
        "site.html",
        page_file(args.csv),
        title=f"Predictions for {args.images.absolute().name}",
        lines=lines,
        classes=table,
        galleries=galleries,
    )


def draw_sample(args: Namespace, stream: Stream, found: Assessment, known: Mapping[str, str]) -> None:
    """A larger sample goes on from a smaller one."""
    marked = set() if found.unfamiliar is None else set(np.array(stream.readable)[found.unfamiliar].tolist())
    advice = found.verdict["certificate"]["more_labels"] if "certificate" in found.verdict else None
    familiar = [index for index in sample_order(stream, args.seed) if index not in marked]
    names = [stream.names[index] for index in familiar[: args.sample_size or len(known) + (advice or SAMPLE_SIZE)]]
    if not names:
        raise UserError(f"every image is unfamiliar, so there is no sample for {args.sample}. Review them all.")
    write_sample(args.sample, names := list(dict.fromkeys([*known, *names])), known)
    print(f"Wrote a random sample of {len(names)} images to {args.sample}. Label it, then pass it as --labels.")


def main(args: Namespace) -> None:
    mode = modes.one_from_flags(args.mode, args)
    check_flags(args)
    check_paths(args)

    deployment = Deployment(args.run, mode, args.device, args.precision, args.intensity)
    engine, stream = deployment.engine, deployment.stream(args.images, args.seed, args.exclude or ())
    labels = read_labels(args.labels, stream, engine.classes) if args.labels else {}
    survey = deployment.survey_folder(stream, args.batch_size)
    if "auto" in survey.notes:
        print(f"auto chose {survey.notes['auto']['choice']}: {survey.notes['auto']['reason']}", flush=True)
    if lost := [stream.names[index] for index in labels if index in stream.problems]:
        raise UserError(f"{args.labels} labels images that cannot be read: {some(lost)}. Remove those rows.")
    row_of = {index: row for row, index in enumerate(stream.readable)}
    by_row = {row_of[index]: labels[index] for index in sample_order(stream, args.seed) if index in labels}
    found = assess(deployment.method, survey, by_row, args.max_error, args.confidence or CONFIDENCE)
    marked = write_predictions(args, stream, found, engine.classes)
    skipped = {stream.names[index]: reason for index, reason in sorted(stream.problems.items())}
    inputs = {"checkpoint": files.file_digest(args.run / "model.pth"), "intensity": deployment.reading.intensity}
    record = {
        "format": files.FORMAT,
        "mode": mode.name,
        "settings": {**mode.settings, "seed": args.seed, **inputs},
        **survey.notes,
        **found.verdict,
        "n": len(stream.readable),
        "skipped": skipped,
        "passed_over": stream.passed_over,
        "csv_digest": files.file_digest(args.csv),
        "precision": engine.precision,
    }
    files.write_json(record_file(args.csv), {**record, **devices.provenance(engine.device)})
    write_page(args, stream, found, deployment)
    if skipped:
        warn(f"skipped {len(skipped)} images: {some([f'{name} ({reason})' for name, reason in skipped.items()])}")
    print(found.verdict["verdict"])
    print(f"Wrote {record['n']} predictions to {args.csv}" + (f", {marked} marked for review" if marked else ""))
    print(f"Page: {page_file(args.csv)}")
    if args.sample:
        draw_sample(args, stream, found, {stream.names[index]: engine.classes[k] for index, k in labels.items()})


if __name__ == "__main__":
    jobs.script(get_parser, main)
