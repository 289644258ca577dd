"""Classify a folder of unlabelled images with a trained run, into a CSV file, and say how far to trust it.

    python predict.py --run runs/my_data/probe/baseline/none/seed42 --images new_site --csv predictions.csv
    python predict.py --run RUN_DIR --images FOLDER --csv FILE --sample to_label.csv
    python predict.py --run RUN_DIR --images FOLDER --csv FILE --labels to_label.csv --save-site site.pth
    python predict.py --run RUN_DIR --images one_more.png --csv FILE --site site.pth

The run folder is all that it needs. Images are streamed, at any depth below the folder. From Python: styledg.Predictor.
"""

import contextlib
import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from styledg import flags, selection
from styledg.adapt import restyling
from styledg.data import image_lists
from styledg.data.images import Reading
from styledg.data.streams import Stream
from styledg.report import render
from styledg.runtime import devices, files, jobs, runs
from styledg.runtime.errors import UserError, some, warn
from styledg.runtime.settings import positive
from styledg.site import labels, sites, verdict
from styledg.site.predictor import Predictor
from styledg.site.sites import Fit

SHOWN = 24  # images in a gallery of the page
FITTING = "mode", "labels", "sample", "reject", "sensitivity", "class_shares", "strength", "save_site"

Columns = dict[str, list[Any]]  # of the CSV file, by readable image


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


def class_and_share(text: str) -> tuple[str, float]:
    return text.rpartition("=")[0], open_share(text.rpartition("=")[2])


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    flags.add_site(parser, "auto")
    add("--images", type=Path, required=True, help="a folder of images, one image, or a table of path and group")
    add("--csv", type=Path, required=True, help="the output; FILE.json and FILE.html beside it hold the verdict")
    add("--save-site", type=Path, metavar="FILE", help="keep all that was fitted, for --site")
    add("--sample", type=Path, metavar="FILE", help="write a random sample of the images, to label for --labels")
    add("--sample-size", type=positive, metavar="N", help=f"(default: {labels.SAMPLE_SIZE} more)")
    add("--labels", type=Path, metavar="FILE", help="a table of path and label for some of the images")
    add("--sensitivity", type=class_and_share, metavar="CLASS=SHARE", help="find this share of a class, such as 0.9")
    add("--confidence", type=open_share, default=0.95, help="of --max-error and the intervals (default: 0.95)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--reject", type=share, metavar="SHARE", help="mark this share of least certain images for review")
    add("--max-error", type=open_share, metavar="SHARE", help="with --labels: mark for review until the rest meets it")
    parser.add_argument("--overwrite", action="store_true", help="replace an edited --csv, and a file at --save-site")
    flags.add_mode_settings(parser)
    flags.add_precision(parser)
    flags.add_device(parser)
    return parser


def beside(csv: Path, suffix: str) -> Path:
    return csv.with_name(csv.name + suffix)


def check_flags(args: Namespace) -> None:
    if args.max_error and not args.labels:
        raise UserError("--max-error needs --labels. Pass --sample FILE, label that file, and pass it as --labels.")
    if args.site and (given := [name for name in FITTING if vars(args)[name] is not None]):
        raise UserError(f"--site has fixed what --{given[0].replace('_', '-')} would change. Drop one of the two.")
    own = [args.csv, *(beside(args.csv, suffix) for suffix in (".json", ".html", ".groups.csv"))]
    named = [*own, *filter(None, [args.sample, args.save_site, args.labels, args.site, args.images])]
    if len({path.resolve() for path in named}) < len(named):
        raise UserError("--csv, --sample, --labels and the other files need names of their own. Pass another name.")
    if args.sample and args.sample.exists():  # also with --overwrite: it may hold hours of labelling
        raise UserError(f"{args.sample} exists and may hold labels. Pass it as --labels, or give --sample a new name.")
    if args.save_site and args.save_site.exists() and not args.overwrite:
        raise UserError(f"{args.save_site} exists. Pass another --save-site, or --overwrite.")
    runs.need_model(args.run)
    selection.refuse_output_in(args.images, args.csv, "--csv")
    if args.csv.is_dir():
        raise UserError(f"{args.csv} is a folder. Give --csv the name of a file.")
    record = files.read_json(own[1]) if own[1].exists() and not args.overwrite else {}
    for key, path in {"csv_digest": args.csv, "groups_digest": own[3]}.items():  # they may hold a reviewer's notes
        if path.exists() and path.stat().st_size and not args.overwrite and record.get(key) != files.file_digest(path):
            raise UserError(f"{path} exists and is not as predict.py left it. Pass another --csv, or --overwrite.")


def columns(
    answers: Mapping[str, Tensor], uncertainty: Tensor, classes: Sequence[str], given: Mapping[int, str]
) -> Columns:
    """A labelled image gets its label, and needs no review."""
    probs, review, uncertainty = answers["probs"].clone(), answers["review"].clone(), uncertainty.clone()
    predicted = answers["prediction"]
    confidence = probs.gather(1, predicted[:, None])[:, 0]
    for row, name in given.items():
        probs[row] = torch.tensor([name == k for k in classes])
        confidence[row], uncertainty[row], review[row] = 1, 0, False
    numbers = {"confidence": confidence, "uncertainty": uncertainty, **{f"p_{k}": p for k, p in zip(classes, probs.T)}}
    return {
        "prediction": [given.get(row, classes[k]) for row, k in enumerate(predicted.tolist())],
        **{name: [float(f"{value:.7g}") for value in own.tolist()] for name, own in numbers.items()},
        "error": [""] * len(probs),
        "unfamiliar": answers["unfamiliar"].int().tolist(),
        **({"labelled": [int(row in given) for row in range(len(probs))]} if given else {}),
        "review": review.int().tolist(),
    }


def write_page(
    args: Namespace, root: Path, names: list[str], table: Columns, fit: Fit, record: runs.Record, reading: Reading
) -> None:
    unlabelled = [row for row in range(len(names)) if row not in fit.known]
    chosen = {
        "Least certain": sorted(unlabelled, key=lambda row: -table["uncertainty"][row]),
        "Unfamiliar": fit.familiarity.likeness.argsort(stable=True)[: record["unfamiliar"] or 0].tolist(),
    }

    def picture(row: int) -> render.Picture:
        caption = f"{table['prediction'][row]} {table['confidence'][row]:.0%}"
        return render.picture(root, names[row], caption, reading)

    content = {"lines": record["verdict"].splitlines(), "classes": verdict.class_table(record)}
    content["galleries"] = {title: list(map(picture, rows[:SHOWN])) for title, rows in chosen.items()}
    title = f"Predictions for {args.images.absolute().name}"
    render.page("site.html", beside(args.csv, ".html"), title=title, **content)


def answer(
    args: Namespace, fit: Fit, site: sites.Site, uncertainty: Tensor | None, given: Mapping[int, str]
) -> tuple[sites.Site, Columns, Columns]:
    """The site with --reject's limit, and the columns for images and for groups. `uncertainty` is a mode's own."""
    probs, classes = site.rule(fit.seen), fit.engine.classes
    uncertainty = sites.doubt(probs) if uncertainty is None else uncertainty
    answers = site.answers(probs, fit.familiarity.likeness)
    if args.reject is not None:  # unfamiliar images come first
        ranked = uncertainty.masked_fill(answers["unfamiliar"], 2).sort(descending=True, stable=True)
        count = math.floor(args.reject * len(probs))
        answers["review"] = answers["unfamiliar"].index_fill(0, ranked.indices[:count], True)
        ends = torch.cat([torch.tensor([2.0]), ranked.values, torch.tensor([-2.0])])
        site = replace(site, review_above=float(ends[count : count + 2].mean()))
    of_groups = site.answers(fit.by_group(probs), fit.unit_likeness)
    if args.max_error:  # a drawn image that was left empty was too hard to label
        of_groups["review"] |= torch.isin(fit.units, torch.tensor(fit.sample, dtype=torch.long))
    if args.max_error or site.of_groups:  # the bound is on groups, where there are any
        answers["review"] = of_groups["review"]
    for_groups = {} if fit.groups is None else columns(of_groups, sites.doubt(of_groups["probs"]), classes, given)
    return site, columns(answers, uncertainty, classes, given), for_groups


def write_tables(
    args: Namespace, stream: Stream, table: Columns, of_groups: Columns, groups: Mapping[str, str]
) -> runs.Record:
    """Returns the files' digests."""
    rows = dict(zip(stream.readable, zip(*table.values())))
    for index, reason in stream.problems.items():
        rows[index] = tuple({"error": reason, "review": 1}.get(name, "") for name in table)
    files.write_csv(args.csv, [["path", *table], *([name, *rows[index]] for index, name in enumerate(stream.names))])
    if not groups:
        return {"csv_digest": files.file_digest(args.csv)}
    members = [groups.get(name, name) for name in stream.names]
    sizes, by_group = Counter(members), dict(zip((members[row] for row in stream.readable), zip(*of_groups.values())))
    for index in stream.problems:
        problem = {"error": f"{stream.names[index]} is {stream.problems[index]}", "review": 1}
        cells = by_group.get(members[index], rows[index])
        by_group[members[index]] = tuple(problem.get(name, cell) for name, cell in zip(of_groups, cells))
    listed = ([group, sizes[group], *by_group[group]] for group in sorted(sizes))
    files.write_csv(path := beside(args.csv, ".groups.csv"), [["group", "images", *of_groups], *listed])
    print(f"Wrote one answer for each of {len(sizes)} groups to {path}")
    return {"csv_digest": files.file_digest(args.csv), "groups_digest": files.file_digest(path)}


def write_sample(args: Namespace, names: list[str], order: list[int], given: Mapping[int, str], fit: Fit) -> None:
    """A larger sample goes on from a smaller one. Predictions are not shown, so that they cannot sway the labels."""
    more = fit.found.get("certificate", {}).get("more_labels", labels.SAMPLE_SIZE)
    places = {unit: place for place, unit in enumerate(order[: args.sample_size or len(fit.sample) + more])}
    ranked = sorted((places.get(unit, len(places)), row) for row, unit in enumerate(fit.units.tolist()))
    rows = [(names[row], given.get(row, "")) for place, row in ranked if place < len(places) or row in given]
    files.write_csv(args.sample, [("path", "label"), *rows])
    unit = "images" if fit.groups is None else "groups, for each of which one label is enough,"
    print(f"Wrote a random sample of {len(places)} {unit} to {args.sample}")


def main(args: Namespace) -> None:
    mode = flags.chosen_mode(args.mode or "auto", args)
    check_flags(args)
    predictor = Predictor(args.run, mode, args.device, args.intensity, args.site, args.precision)
    if args.save_site:
        predictor.need_fixed_form()
    classes, listed = predictor.classes, image_lists.new_images(args.images, args.exclude or ())
    written, blind = image_lists.site_labels(args.labels, listed, classes) if args.labels else ({}, True)
    wishes = sites.Wishes(predictor.shares, args.max_error, args.confidence, args.sensitivity)
    if predictor.site and not listed.groups:
        predictor.site.need_single_images()
    stream = predictor.stream([listed.root / name for name in listed.names], listed.names, args.seed)
    if stream.reading.found:
        print(f"Deep pixels are read as with --intensity {stream.reading.found}")
    seen, rule, own_uncertainty = predictor.survey(stream, args.batch_size)
    if choice := predictor.method.notes.get("auto"):
        print(f"auto chose {choice['choice']}: {choice['reason']}")

    # From here on a row is a readable image. An image without a group is one of its own.
    names = [stream.names[index] for index in stream.readable]
    if lost := sorted(written.keys() - set(names)):
        raise UserError(f"{args.labels} labels images that cannot be read: {some(lost)}. Remove those rows.")
    groups, first, of_group = [listed.groups.get(name, name) for name in names], dict[str, int](), dict[str, str]()
    units = torch.tensor([first.setdefault(group, row) for row, group in enumerate(groups)])
    for name, label in written.items():
        if of_group.setdefault(group := listed.groups.get(name, name), label) != label:
            raise UserError(f"{args.labels} gives the group {group} two labels, and it gets one answer. Keep one.")
    given = {row: of_group[group] for row, group in enumerate(groups) if group in of_group}
    known = {row: classes.index(name) if name in classes else labels.UNKNOWN for row, name in given.items()}
    order = [first[group] for group in labels.sample_order(first, args.seed)]
    sample = labels.drawn(order, known) if blind and known else []
    fit = Fit(predictor.engine, seen, rule, wishes, known, sample, units if listed.groups else None)
    if predictor.site:
        fit.familiarity = replace(fit.familiarity, unfamiliar_below=predictor.site.unfamiliar_below)
    by_variance = mode.kind is restyling.StyleTTA and not (given or args.save_site)
    uncertainty = torch.as_tensor(own_uncertainty) if by_variance else None
    predictor.site, table, of_groups = answer(args, fit, predictor.site or fit.site(), uncertainty, given)
    predictor.reading = stream.reading

    record = {"format": files.FORMAT, "mode": predictor.mode.name, "n": len(names), **predictor.method.notes}
    record |= write_tables(args, stream, table, of_groups, listed.groups)
    record |= verdict.figures(fit, predictor.site.decide(predictor.site.rule(seen)))
    record["measured_at_site"] = args.site and predictor.site.measured
    said = verdict.lines(record, sum(table["review"]), fit.unit_name)
    record["verdict"] = "\n".join([*said, verdict.next_step(record, args)])
    inputs = {
        "checkpoint": files.file_digest(args.run / "model.pth"),
        "site": args.site and files.file_digest(args.site),
    }
    inputs |= {"seed": args.seed, "intensity": stream.reading.intensity or stream.reading.found}
    skipped = {stream.names[index]: reason for index, reason in sorted(stream.problems.items())}
    record |= {"settings": predictor.mode.settings | inputs, "skipped": skipped, "passed_over": listed.passed_over}
    record |= {"precision": predictor.engine.precision, **devices.provenance(predictor.engine.device)}
    files.write_json(beside(args.csv, ".json"), record)
    write_page(args, listed.root, names, table, fit, record, stream.reading)
    if skipped:
        warn(f"skipped {len(skipped)} images: {some([f'{name} ({reason})' for name, reason in skipped.items()])}")
    print(f"Wrote {len(names)} predictions to {args.csv}, {sum(table['review'])} marked for review")
    print(f"Page: {beside(args.csv, '.html')}")
    if args.save_site:
        predictor.save(args.save_site)
        print(f"Wrote {args.save_site}, for --site")
    if args.sample:
        write_sample(args, names, order, given, fit)
    print(f"\n{record['verdict']}")


if __name__ == "__main__":
    jobs.script(get_parser, main)
