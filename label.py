"""Label a new site's images in the browser, and end with its predictions and its site file.

    python label.py --run runs/my_data/probe/baseline/none/seed42 --images new_site --labels labels.csv
    python label.py --run RUN_DIR --images next_month --labels checks.csv --site site.pth
    python label.py --run RUN_DIR --images new_site --labels labels.csv --review

Each answer is saved at once in the file of --labels, which predict.py reads too. The same command goes on where you
stopped. With --site, the labels only measure that site file, and change nothing.
"""

import webbrowser
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from threading import Thread

from filelock import FileLock, Timeout

from styledg.data.listing.image_lists import NewImages, new_images
from styledg.experiment import flags, selection
from styledg.runtime import jobs
from styledg.runtime.errors import UserError
from styledg.runtime.runs import Record
from styledg.runtime.settings import natural
from styledg.site import site_files, site_flags
from styledg.site.embed import Model, embed
from styledg.site.fit import Fitter, Policy
from styledg.site.fitted import Site
from styledg.site.labelling import panel
from styledg.site.labelling.answer_file import AnswerFile
from styledg.site.labelling.examples import examples_by_class
from styledg.site.labelling.session import Review, Session
from styledg.site.output import wording
from styledg.site.output.prediction_files import PredictionFiles, most_urgent_first, rows_of
from styledg.site.output.publish import Outcome, publish
from styledg.site.site_files import open_run
from styledg.site.verdict import assess, sampler_for


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    flags.add_site(parser, "auto")
    add("--images", type=Path, required=True, help="a folder of images, or a table of path and group")
    add("--labels", type=Path, required=True, metavar="FILE", help="the CSV file that keeps your answers")
    add("--csv", type=Path, help="for the predictions (default: NAME.predictions.csv beside --labels)")
    add("--save-site", type=Path, metavar="FILE", help="for the site file (default: NAME.site.pth beside --labels)")
    add("--review", action="store_true", help="ask for the images that are marked for review, in place of a sample")
    add("--port", type=natural, default=0, help="on this machine (default: any free one)")
    site_flags.add_requirements(parser)
    flags.add_mode_settings(parser, batch_size=False)
    flags.add_precision(parser)
    flags.add_device(parser)
    return parser


def check_flags(args: Namespace, outputs: PredictionFiles) -> None:
    site_flags.refuse_what_a_site_has_fixed(args, ["mode", "class_shares", "strength", "threshold", "save_site"])
    if args.labels.suffix.lower() != ".csv" or args.labels.is_dir():
        raise UserError(f"label.py keeps its answers in a CSV file, and {args.labels} is none. Pass a name in .csv.")
    named = [*outputs.paths, *filter(None, [args.labels, args.images, args.save_site, args.site])]
    if len({path.resolve() for path in named}) < len(named):
        raise UserError("--labels, --csv and the other files need names of their own. Pass another name.")
    selection.refuse_output_in(args.images, outputs.csv, "--csv" if args.csv else "--labels")


def free_name(path: Path) -> Path:
    """An earlier site file may be in service, so it is never replaced."""
    numbered = (path.with_name(f"{path.stem}{number}{path.suffix}") for number in count(2))
    return next(name for name in numbered if not name.exists()) if path.exists() else path


def outcome_so_far(session: Session, model: Model, served: Site | None, written: bool = False) -> Outcome:
    labels = session.labels(written)
    site = session.fitter.site(labels) if session.fitter else served
    assert site is not None
    answers = site.answer(session.evidence)
    verdict = assess(site, session.evidence, labels, model.profile, answers, in_service=bool(served))
    return Outcome(site, session.evidence, labels, answers, verdict)


def review_queue(outcome: Outcome) -> dict[int, str]:
    """By row, the reasons of the marked images that have no label. Those decided on earlier count as done."""
    labels = replace(outcome.labels, decisions={})
    rows = rows_of(outcome.answers, outcome.evidence, labels, bounded=outcome.site.certificate is not None)
    return {row: rows[row]["reason"] for row in most_urgent_first(rows) if row not in labels.answers}


def figures(session: Session, model: Model, served: Site | None) -> Record:
    outcome = outcome_so_far(session, model, served)
    return panel.figures(outcome.verdict, outcome.labels, session.fitter)


def finish(
    session: Session, model: Model, served: Site | None, listed: NewImages, outputs: PredictionFiles, args: Namespace
) -> tuple[Path, list[str]]:
    outcome = outcome_so_far(session, model, served, written=True)
    written = [wording.headline(outcome.verdict), wording.next_step(outcome.verdict)]
    written += [f"Your labels are in {args.labels}.", f"The predictions are in {outputs.csv} and {outputs.page}."]
    site_file = args.site
    if not served:
        site_file = free_name(args.save_site or args.labels.with_suffix(".site.pth"))
        site_files.save(outcome.verdict.to_serve(outcome.site), site_file, model.run)
        written.append(f"The site file is {site_file}.")
        print(f"Wrote {site_file}, for --site")
    next_command = wording.next_command(outcome.verdict, None, saved=True)
    said = publish(replace(outcome, site_file=site_file), outputs, model, listed, args.seed, next_command)
    print(f"\n{said}")
    return outputs.page, written


def announce(address: str) -> None:
    print(f"Open {address}\nEvery answer is saved at once. Press Ctrl-C to stop; the same command goes on.", flush=True)
    Thread(target=webbrowser.open, args=[address], daemon=True).start()  # some browsers keep their caller waiting


def label(args: Namespace, outputs: PredictionFiles) -> None:
    from styledg.site.labelling import server  # Flask takes a while to import

    mode = flags.chosen_mode(args.mode or "auto", args)
    with server.listen(args.port) as listening:
        model, served = open_run(args.run, mode, args.site, args.device, args.intensity, args.precision)
        model.need_fixed_form()
        policy = Policy(model.methods()[0], threshold=args.threshold, require=site_flags.requirement(args))
        policy.check(model.classes)
        served = policy.serving(served)
        listed = new_images(args.images, args.exclude or ())
        if served and not listed.groups:
            served.need_single_images()
        print(f"Looking at {len(listed.names)} images")
        start = served.rule.start if served else None
        evidence = embed(
            model, listed.paths, listed.names, listed.groups, seed=args.seed, start=start, cached=not served
        )
        fitter = None if served else Fitter(evidence, model.profile, policy)
        file = AnswerFile(args.labels, listed.root, sampler_for(evidence, model.profile, served, args.seed))
        session = Session(file, fitter)
        if args.review:
            session = Review(file, fitter, review_queue(outcome_so_far(session, model, served)))
        task = server.Task(
            session,
            examples_by_class(model),
            figures=partial(figures, session, model, served),
            finish=partial(finish, session, model, served, listed, outputs, args),
        )
        server.serve(task, listening, announce)


def main(args: Namespace) -> None:
    outputs = PredictionFiles(args.csv or args.labels.with_suffix(".predictions.csv"))
    check_flags(args, outputs)
    args.labels.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(args.labels.with_name(f".{args.labels.name}.lock"), timeout=0):
            label(args, outputs)
    except Timeout:
        raise UserError(f"another label.py is writing {args.labels}. Use its page, or pass another --labels.") from None


if __name__ == "__main__":
    jobs.script(get_parser, main)
