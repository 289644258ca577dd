"""Classify a folder of unlabelled images with a trained run, into a CSV file, and say how far to trust it.

    python predict.py --run runs/my_data/probe/baseline/none/seed42 --images new_site --csv predictions.csv
    python predict.py --run RUN_DIR --images FOLDER --csv FILE --sample to_label.csv
    python predict.py --run RUN_DIR --images FOLDER --csv FILE --labels to_label.csv --require accuracy=0.9
    python predict.py --run RUN_DIR --images FOLDER --csv FILE --labels to_label.csv --save-site site.pth
    python predict.py --run RUN_DIR --images one_more.png --csv FILE --site site.pth
    python predict.py --run RUN_DIR --images next_month --csv FILE --site site.pth --labels more_labels.csv

The run folder is all that it needs. Images are streamed, at any depth below the folder. From Python: styledg.Predictor.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from styledg.data.listing.image_lists import NewImages, new_images
from styledg.experiment import flags, selection
from styledg.runtime import files, jobs
from styledg.runtime.errors import UserError, progress
from styledg.runtime.settings import positive
from styledg.site import site_files, site_flags
from styledg.site.embed import Model, embed
from styledg.site.fit import Fitter, Policy
from styledg.site.fitted import Site
from styledg.site.labels import label_files, rounds
from styledg.site.labels.answers import Labels
from styledg.site.labels.sample import SAMPLE_SIZE, Sampler
from styledg.site.monitor.explain import Explanation, explain
from styledg.site.output import wording
from styledg.site.output.prediction_files import PredictionFiles
from styledg.site.output.publish import Outcome, publish
from styledg.site.site_files import open_run
from styledg.site.site_flags import class_and_share, open_share, share
from styledg.site.verdict import assess, sampler_for

EXPLAINED = 6  # images at most, each of which takes 26 passes in every view

# The flags that a site file has settled.
FITTING = "mode", "reject", "max_error", "sensitivity", "threshold", "class_shares", "strength", "save_site", "suggest"


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    flags.add_site(parser, "auto")
    add("--images", type=Path, required=True, help="a folder of images, one image, or a table of path and group")
    add("--csv", type=Path, required=True, help="the output; FILE.json and FILE.html beside it hold the verdict")
    add("--save-site", type=Path, metavar="FILE", help="keep all that was fitted, for --site")
    add(
        "--explain",
        action="store_true",
        help=f"show heat maps and similar training images for up to {EXPLAINED} images",
    )
    add(
        "--overwrite",
        action="store_true",
        help="replace a file at --save-site; an edited --csv is kept under a new name",
    )

    add = parser.add_argument_group("labels").add_argument
    add("--sample", type=Path, metavar="FILE", help="write a random sample of the images, to label for --labels")
    add("--suggest", type=Path, metavar="FILE", help="write the labels so far, and the next round of images to label")
    sizes = f"{SAMPLE_SIZE} more than are labelled for --sample, and {rounds.ROUND} new ones for --suggest"
    add("--sample-size", type=positive, metavar="N", help=f"how many to list (default: {sizes})")
    add("--labels", type=Path, nargs="+", action="extend", metavar="FILE", help="tables of path and label")
    add(
        "--representative",
        action="store_true",
        help="your word that the labelled images are a fair sample, such as a series",
    )

    group = parser.add_argument_group("thresholds")
    site_flags.add_requirements(group)
    add = group.add_argument
    add("--sensitivity", type=class_and_share, metavar="CLASS=SHARE", help="find this share of a class, such as 0.9")
    add("--confidence", type=open_share, default=0.95, help="of the bounds and the intervals (default: 0.95)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--reject", type=share, metavar="SHARE", help="mark this share of least certain images for review")
    add("--max-error", type=open_share, metavar="SHARE", help="with --labels: mark for review until the rest meets it")

    flags.add_mode_settings(parser)
    flags.add_precision(parser)
    flags.add_device(parser)
    return parser


def check_flags(args: Namespace) -> None:
    site_flags.refuse_what_a_site_has_fixed(args, FITTING)
    if args.representative and (not args.labels or args.sample or args.suggest):
        raise UserError(
            "--representative is about the images of --labels, and draws none. Pass those, and no --sample."
        )
    if args.max_error and not args.labels:
        raise UserError("--max-error needs --labels. Pass --sample FILE, label that file, and pass it as --labels.")
    if args.sample and args.suggest:
        raise UserError("--sample and --suggest each write the next images to label. Pass one of them.")
    if args.sample_size and not (args.sample or args.suggest):
        raise UserError("--sample-size is for --sample and --suggest. Pass one of them, or drop it.")


def check_files(args: Namespace, outputs: PredictionFiles) -> None:
    """Before any work: nothing that a person wrote may be lost."""
    others = [args.sample, args.suggest, args.save_site, args.site, args.images, *(args.labels or [])]
    named = [*outputs.paths, *filter(None, others)]
    if len({path.resolve() for path in named}) < len(named):
        raise UserError("--csv, --sample, --labels and the other files need names of their own. Pass another name.")
    for flag, path in {"--sample": args.sample, "--suggest": args.suggest}.items():
        if path and path.exists():  # also with --overwrite: it may hold hours of labelling
            raise UserError(f"{path} exists and may hold labels. Pass it as --labels, or give {flag} a new name.")
    if args.save_site and args.save_site.exists():
        if not args.overwrite:
            raise UserError(f"{args.save_site} exists. Pass another --save-site, or --overwrite.")
        files.read_pth(args.save_site, ["site"], "Only a site file is replaced. Pass another --save-site.")
    for table in args.labels or []:
        if not table.is_file():
            raise UserError(f"there is no file {table}. Check --labels.")
    selection.refuse_output_in(args.images, args.csv, "--csv")
    outputs.refuse_losses(args.overwrite)


def write_sample(path: Path, size: int | None, site: Site, sampler: Sampler, labels: Labels) -> None:
    """A larger sample goes on from a smaller one."""
    more = site.certificate["more_labels"] if site.certificate else SAMPLE_SIZE
    drawn = sampler.draw(size or len(labels.sample.rows) + more, labels.sample)
    if not drawn:
        raise UserError("every image here has been learnt from, so none can measure anything. Pass other --images.")
    label_files.write_new(path, sampler.evidence, labels, sampler.cells(drawn))
    unit = "groups, with a row for each of their images," if sampler.evidence.groups else "images"
    print(f"Wrote a random sample of {len(drawn)} {unit} to {path}")


def write_suggestions(path: Path, size: int | None, fitter: Fitter, sampler: Sampler, labels: Labels) -> None:
    asked = rounds.next_round(fitter, sampler, labels, size)
    label_files.write_new(path, sampler.evidence, labels, asked)
    print(f"Wrote the labels so far and {sum(unit not in labels.answers for unit in asked)} to add to {path}")


def explanations(model: Model, listed: NewImages, outcome: Outcome) -> list[Explanation]:
    """Of a larger folder: the surest image of each class, and then the least certain images."""
    answers = outcome.answers
    labelled = outcome.labels.with_decisions().answers
    by_certainty = [row for row in answers.uncertainty.argsort().tolist() if row not in labelled]
    surest = {int(answers.prediction[row]): row for row in reversed(by_certainty)}
    rows = list(dict.fromkeys([*list(surest.values())[: EXPLAINED // 2], *reversed(by_certainty)]))[:EXPLAINED]
    names = [outcome.evidence.names[row] for row in rows]
    return [explain(model, outcome.site, listed.root / name, name) for name in progress(names, "explaining")]


def main(args: Namespace) -> None:
    mode = flags.chosen_mode(args.mode or "auto", args)
    outputs = PredictionFiles(args.csv)
    check_flags(args)
    check_files(args, outputs)
    model, served = open_run(args.run, mode, args.site, args.device, args.intensity, args.precision)
    if args.save_site or args.explain:
        model.need_fixed_form()
    policy = Policy(
        model.methods()[0],
        args.reject,
        args.max_error,
        args.sensitivity,
        args.confidence,
        args.threshold,
        site_flags.requirement(args),
    )
    policy.check(model.classes)
    served = policy.serving(served)
    listed = new_images(args.images, args.exclude or ())
    if served and not listed.groups:
        served.need_single_images()

    evidence = embed(
        model,
        listed.paths,
        listed.names,
        listed.groups,
        seed=args.seed,
        batch_size=args.batch_size,
        start=served.rule.start if served else None,
        cached=not served,
    )
    if evidence.preprocessing.found:
        print(f"Deep pixels are read as with --intensity {evidence.preprocessing.found}")
    sampler = sampler_for(evidence, model.profile, served, args.seed)
    labels = label_files.read(args.labels, listed.root, sampler, args.representative) if args.labels else Labels()

    if served:
        site = served
    else:
        fitter = Fitter(evidence, model.profile, policy)
        site = fitter.site(labels)
        if "auto" in site.notes:
            print(f"auto chose {site.notes['auto']['choice']}: {site.notes['auto']['reason']}")
    answers = site.answer(evidence)
    verdict = assess(site, evidence, labels, model.profile, answers, args.confidence, in_service=bool(served))

    if args.sample:
        write_sample(args.sample, args.sample_size, site, sampler, labels)
    if args.suggest:
        write_suggestions(args.suggest, args.sample_size, fitter, sampler, labels)
    if args.save_site:
        if not args.overwrite:
            files.claim(args.save_site)
        site_files.save(verdict.to_serve(site), args.save_site, model.run)
        print(f"Wrote {args.save_site}, for --site")
    outcome = Outcome(site, evidence, labels, answers, verdict, args.site or args.save_site)
    next_command = wording.next_command(verdict, args.sample or args.suggest, saved=bool(args.save_site))
    explained = explanations(model, listed, outcome) if args.explain else []
    said = publish(outcome, outputs, model, listed, args.seed, next_command, explained)
    print(f"\n{said}")


if __name__ == "__main__":
    jobs.script(get_parser, main)
