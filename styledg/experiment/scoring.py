"""Which modes tta.py has to evaluate, on which images, and which of their results are finished."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from itertools import product

from styledg.adapt import figure_arrays
from styledg.adapt.modes import Mode
from styledg.adapt.orders import Order
from styledg.data.decoding.preprocessing import Preprocessing, size_of
from styledg.data.folds import Fold, ImageCache, fingerprint
from styledg.datasets import NO_DOMAIN
from styledg.experiment import flags, selection
from styledg.runtime import jobs, migrate, runs
from styledg.runtime.errors import UserError, warn
from styledg.runtime.runs import Run
from styledg.runtime.settings import Settings, variant_name


def wanted_modes(args: Namespace) -> list[Mode]:
    """Each mode under each stream. A stream other than the usual one becomes a part of the mode's name."""
    if args.concentration is not None and "skewed" not in args.stream:
        raise UserError("--concentration is that of a skewed stream. Pass --stream skewed, or drop it.")
    names = []
    for stream, seed, name in product(args.stream, args.stream_seed or [None], args.mode):
        order = {"stream": stream, "stream_seed": seed}
        if stream == "skewed" and args.concentration is not None:
            order["concentration"] = args.concentration
        names.append(variant_name(name, {key: value for key, value in order.items() if value != getattr(Order, key)}))
    return flags.chosen_modes(names, args, for_tta=True)


def open_fold(run: Run, cache: ImageCache, overwrite: bool = False) -> Fold:
    """A run's source data and its held-out images."""
    if run.test_domain not in cache.dataset.domains or run.record()["unlabelled"]:
        predict = runs.command("predict", "--run", str(run.folder), "--images", "FOLDER", "--csv", "FILE")
        raise UserError(f"{run.name} has no labelled held-out domain here to score. For new images run: {predict}")
    sources = selection.sources_of(run, cache)
    trained = run.record()["settings"]
    left_out = None if overwrite else _left_out_by_another_release(run)
    return cache.target(
        run.test_domain, sources, size_of(trained), Preprocessing.of(trained), trained["split"], left_out
    )


def _left_out_by_another_release(run: Run) -> list[str] | None:
    """Its results stay finished, so further modes have to be scored on the same images."""
    for path in sorted(run.folder.glob("tta/*.json")):
        summary = runs.read_summary(path)
        if migrate.other_release(summary):
            return summary["left_out"]
    return None


def review_fold(name: str, fold: Fold) -> None:
    """Warn of the target's images that cannot be classified correctly, or that are not scored."""
    if fold.unseen_classes:
        warn(f"only {name} has the classes {', '.join(fold.unseen_classes)}: their images count as errors")
    if fold.left_out:
        message = f"{len(fold.left_out)} images of {name} have a copy or their group in the sources: not scored"
        if not fold.target:
            message += ", which leaves none; if its patients are others, give them ids of their own"
        warn(message)


def outstanding(
    run: Run, fold: Fold, wanted: list[Mode], precision: str, overwrite: bool
) -> list[tuple[Mode, Settings]]:
    """The modes still to evaluate, each with everything that can change its result."""
    inputs = {"checkpoint": run.checkpoint_digest(), "target images": fingerprint(fold.target)}
    profile = run.folder / runs.PROFILE

    pending = []
    for mode in (mode.in_fold(run.experiment.folder, run.fold) for mode in wanted):
        settings = {**mode.recorded, "precision": precision, **inputs}
        if mode.kind.needs_bank:
            settings["bank"] = run.extracted_digest("bank.pth")
        if mode.kind.needs_profile and profile.exists():
            settings["profile"] = run.extracted_digest(runs.PROFILE)
        if runs.needs_work(run.result(mode.name, ".json"), settings, overwrite, run.result(mode.name, ".npz")):
            pending.append((mode, settings))
    return pending


def plan(
    runs_to_score: list[Run], cache: ImageCache, wanted: list[Mode], work: Callable[..., None], args: Namespace
) -> dict[Run, jobs.Job]:
    """The job of each run that has images to score. `work` is tta.py's job."""
    # A run without a held-out domain is passed over. If there is no other, open_fold says what to do with it.
    with_target = [run for run in runs_to_score if run.test_domain != NO_DOMAIN]
    planned: dict[Run, jobs.Job] = {}
    for run in with_target if with_target and not args.test_domain else runs_to_score:
        run.checkpoint_digest()  # if there is no checkpoint, this names the command that trains one
        fold = open_fold(run, cache, args.overwrite)
        if not any(other.test_domain == run.test_domain for other in planned):
            review_fold(run.test_domain, fold)
        if not fold.target:
            continue
        figures = args.figures and not any(other.method == run.method for other in planned)
        if args.overwrite:
            figures = figures or figure_arrays.are_damaged(run)
        else:
            figures = figures and figure_arrays.are_needed(run, fold)
        needed = bool(outstanding(run, fold, wanted, args.precision, args.overwrite)) or figures
        job = partial(work, run, fold, wanted, figures, args.precision, args.batch_size, jobs.options(args))
        markers = [run.result(mode.name, ".json") for mode in wanted]
        planned[run] = jobs.Job(run.name, job, run.folder / "tta.log", needed, markers)
    if not planned:
        raise UserError("no image is left to score. Hold out a domain that shares nothing with the sources.")
    return planned
