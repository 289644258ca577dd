"""Classify a folder of unlabelled images with a trained run, into a CSV file.

    python predict.py --run runs/my_data/cpu/baseline/none/seed42 --images new_site --csv predictions.csv
    python predict.py --run RUN_DIR --images FOLDER --csv FILE --mode single_1 --reject 0.2

The run folder is all that it needs. Images are streamed, at any depth below the folder.
"""

import contextlib
import math
import re
import tempfile
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

import flags
import modes
from loading import selection
from loading.image_cache import decode_all
from loading.images import images_below
from plumbing import arguments, files, jobs, runs
from plumbing.errors import UserError, some, warn

if TYPE_CHECKING:
    from torch import Tensor

    from adapt import Engine

STREAM_SEED = 0


def share(text: str) -> Fraction:
    """Exact, so that 0.29 of 100 images is 29."""
    with contextlib.suppress(ValueError, ZeroDivisionError):
        # Fraction would take minutes to spell out an exponent such as 1e999999999.
        if not re.search(r"e[-+]?\d{3}", text, re.IGNORECASE) and 0 <= (value := Fraction(text)) <= 1:
            return value
    raise ArgumentTypeError(f"{text} is not a share from 0 to 1, such as 0.2")


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("--run", type=Path, required=True, help="a run folder: the one that holds model.pth")
    add("--images", type=Path, required=True, help="a folder of images")
    add("--csv", type=Path, required=True, help="the output; FILE.json beside it records the mode and what auto chose")
    add("--mode", default="auto", help="any one mode of tta.py (default: auto)")
    add("--reject", type=share, metavar="SHARE", help="mark this share of least certain images for review")
    add(
        "--seed",
        type=arguments.natural,
        default=STREAM_SEED,
        help="of the order in which adapting modes see the images",
    )
    add("--overwrite", action="store_true", help="replace a file at --csv that predict.py did not leave as it is")
    modes.add_flags(parser)
    flags.add_device(parser)
    return parser


def extract_command(run: Path) -> str:
    """As whole as the run's place allows: a copied folder has to get its bank where it was trained."""
    run = run.absolute()
    if len(run.parents) < 6 or not run.name.startswith("seed") or not (run / "train.json").exists():
        return runs.command("extract_stats")
    out, (name, preset, method, domain, seed) = run.parents[4], run.parts[-5:]
    data = Path(files.read_json(run / "train.json")["data_folder"])
    chosen = ["--preset", preset, "--method", method, "--test-domain", domain, "--seed", seed.removeprefix("seed")]
    folder = next((folder for folder in [data, *data.parents] if folder.name == name), name)
    return runs.command("extract_stats", "--dataset", str(folder), "--out", str(out), *chosen)


def check_paths(args: Namespace) -> None:
    if not (args.run / "model.pth").is_file():
        below = next(args.run.rglob("train.json"), None)
        fix = f"Try --run {below.parent}" if below else "Point --run at a folder that train.py wrote."
        raise UserError(f"there is no model.pth in {args.run}. {fix}")
    if not args.images.is_dir():
        raise UserError(f"{args.images} is not a folder. Point --images at the folder that holds the images.")
    selection.refuse_output_in(args.images, args.csv, "--csv")
    if args.csv.is_dir():
        raise UserError(f"{args.csv} is a folder. Give --csv the name of a file.")
    if args.csv.exists() and args.csv.stat().st_size and not args.overwrite:
        record = files.read_json(record_file(args.csv)) if record_file(args.csv).exists() else {}
        if record.get("csv_digest") != files.file_digest(args.csv):  # it may hold a reviewer's notes
            raise UserError(f"{args.csv} exists and is not as predict.py left it. Pass another --csv, or --overwrite.")


def record_file(csv: Path) -> Path:
    return csv.with_name(f"{csv.name}.json")


class Stream:
    """The images of a folder, shuffled, decoded batch by batch."""

    def __init__(self, folder: Path, size: int, seed: int) -> None:
        import adapt

        self.folder, self.size = folder, size
        self.names = sorted(path.relative_to(folder).as_posix() for path in images_below(folder))
        if not self.names:
            raise UserError(f"there are no images in {folder} or below it. Point --images at a folder of images.")
        self.order = adapt.stream_order([self._content(name) for name in self.names], seed)
        self.problems: dict[int, str] = {}

    def _content(self, name: str) -> str:
        try:
            return files.file_digest(self.folder / name)
        except OSError:  # decoding reports it
            return ""

    def batches(self, batch_size: int, engine: "Engine") -> Iterator[tuple[list[int], "Tensor"]]:
        import torch

        rows, pixels = [], []
        for index, image in zip(self.order, decode_all([self.folder / self.names[i] for i in self.order], self.size)):
            if isinstance(image, str):
                self.problems[index] = image
            else:
                rows.append(index)
                pixels.append(image)
            if rows and (len(rows) == batch_size or index == self.order[-1]):
                yield rows, torch.from_numpy(np.stack(pixels)).to(engine.device)
                rows, pixels = [], []


def least_certain(uncertainty: np.ndarray, readable: list[int], rate: Fraction) -> set[int]:
    return set(sorted(readable, key=lambda index: -uncertainty[index])[: math.floor(rate * len(readable))])


def csv_rows(stream: Stream, results: np.ndarray, classes: list[str], review: set[int] | None) -> Iterator[list[Any]]:
    """A row of `results` is the uncertainty, then the probabilities. An unreadable image always needs review."""
    marks = [] if review is None else ["review"]
    yield ["path", "prediction", "confidence", "uncertainty", *(f"p_{name}" for name in classes), *marks, "error"]
    for index, name in enumerate(stream.names):
        problem = stream.problems.get(index, "")
        uncertainty, *probs = (float(f"{value:.7g}") for value in results[index])
        best = int(results[index, 1:].argmax())
        values = [""] * (3 + len(classes)) if problem else [classes[best], probs[best], uncertainty, *probs]
        yield [name, *values, *([] if review is None else [int(bool(problem) or index in review)]), problem]


def main() -> None:
    args = get_parser().parse_args()
    mode, *others = modes.from_flags([args.mode], args)
    if others:
        raise UserError("predict.py takes one mode, and `all` is eleven. Name one, such as single_1.")
    check_paths(args)

    import adapt
    import banks
    import models
    from plumbing import devices

    device = devices.pick(args.device)
    checkpoint = models.load_checkpoint(args.run / "model.pth", device)
    adapt.method_class(mode).check(checkpoint.model, mode)
    bank = banks.load(args.run, device, extract_command(args.run)) if mode.needs_bank else None
    if mode.kind == "style" and bank and len(bank.domains) == 1:
        warn(modes.ONE_SOURCE_NOTE)
    if adapt.is_constant(mode, checkpoint.model):
        warn(modes.CONSTANT_NOTE)
    engine = adapt.Engine(checkpoint, bank, args.precision)
    stream = Stream(args.images, checkpoint.image_size, args.seed)
    batch_size = mode.settings.get("batch_size") or args.batch_size or engine.batch_size
    if next(stream.batches(1, engine), None) is None:
        reasons = some([f"{stream.names[index]} ({reason})" for index, reason in stream.problems.items()], 2)
        raise UserError(f"no image in {args.images} can be read: {reasons}. Convert them to JPEG or PNG.")
    method = adapt.build(mode, engine)
    notes = method.prepare(lambda: (pixels for _, pixels in stream.batches(batch_size, engine)))
    if "auto" in notes:
        print(f"auto chose {notes['auto']['choice']}: {notes['auto']['reason']}", flush=True)
    with tempfile.TemporaryFile() as scratch:
        results = np.memmap(scratch, np.float32, "w+", shape=(len(stream.names), 1 + len(checkpoint.classes)))
        with tqdm(total=len(stream.names), unit="image", leave=False, disable=None) as bar:
            for rows, pixels in stream.batches(batch_size, engine):
                outputs = engine.apply([method], pixels)[0]
                adapt.check_finite(outputs["probs"], mode.name)
                results[rows] = np.column_stack([outputs["uncertainty"], outputs["probs"]])
                bar.update(len(rows))
        readable = [index for index in stream.order if index not in stream.problems]
        review = None if args.reject is None else least_certain(results[:, 0], readable, args.reject)
        files.write_csv(args.csv, csv_rows(stream, results, checkpoint.classes, review))
    skipped = {stream.names[index]: reason for index, reason in sorted(stream.problems.items())}
    record = {
        "format": files.FORMAT,
        "mode": mode.name,
        "settings": {**mode.settings, "seed": args.seed, "checkpoint": files.file_digest(args.run / "model.pth")},
        **notes,
        "n": len(readable),
        "skipped": skipped,
        "csv_digest": files.file_digest(args.csv),
        "precision": engine.precision,
    }
    files.write_json(record_file(args.csv), {**record, **runs.provenance(devices.describe(device))})
    if skipped:
        warn(f"skipped {len(skipped)} images: {some([f'{name} ({reason})' for name, reason in skipped.items()])}")
    print(f"Wrote {len(readable)} predictions to {args.csv}" + (f", {len(review)} marked for review" if review else ""))


if __name__ == "__main__":
    jobs.script(main)
