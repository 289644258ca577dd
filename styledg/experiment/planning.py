"""Which models train.py has to train, on which images, and which of them are finished."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from styledg import datasets
from styledg.backbones.weights import weight_files
from styledg.data.audit import shortcuts
from styledg.data.audit.grouping import Reason
from styledg.data.folds import Fold, ImageCache, SourceData
from styledg.data.listing.layouts import Dataset
from styledg.experiment import estimate, flags, printing, selection
from styledg.runtime import devices, files, jobs, migrate, runs, served_runs
from styledg.runtime.errors import UserError, some, warn
from styledg.runtime.runs import Record, Run
from styledg.runtime.settings import Settings
from styledg.training import assembly, checks, data_checks

if TYPE_CHECKING:
    from styledg.train import Recipe


@dataclass(frozen=True)
class Planned:
    """One model to train."""

    run: Run
    recipe: Recipe
    settings: Settings
    data: SourceData
    watched: Fold | None  # whose target is scored after each epoch
    notes: Record  # for train.json

    def is_untrained(self) -> bool:
        """A finished run keeps its split, unless the user has since named groups that cross it."""
        if not (self.run.folder / "train.json").exists():
            return True
        record = self.run.record()
        stored = self.data.as_stored(record["train_files"], record["val_files"])
        expected = self.settings
        of_another_release = migrate.other_release(dict(record))
        if of_another_release or not data_checks.crossing(stored, Reason.GIVEN):
            expected = expected | stored.fingerprint()
        untrained = runs.untrained(self.run.folder, expected, False, self.notes["changed"])
        leaking = data_checks.crossing(stored) if of_another_release else []
        if leaking and not untrained:
            warn(f"{len(leaking)} validation images of {self.run.name} have a relative in training")
        return untrained


def tuned_on(recipe: Recipe, data: SourceData) -> Settings:
    """Describe the model and the images for which a search's choice holds."""
    return {
        "backbone": recipe.backbone,
        "weights": weight_files.weights_identity(recipe.weights),
        "image_size": recipe.image_size,
        "sources": data.domains,
        **data.fingerprint(),
    }


def warn_if_tuned_on_other(at_tuning: Settings, recipe: Recipe, data: SourceData) -> None:
    differing = [name for name, value in tuned_on(recipe, data).items() if at_tuning[name] != value]
    if differing:
        warn(f"--config was tuned on another model or other images ({some(differing)}); tune.py --overwrite tunes anew")


def read_sources(cache: ImageCache, test_domain: str, recipe: Recipe, only: Sequence[str]) -> tuple[Recipe, SourceData]:
    """A fold's sources, and the recipe with its trim settled on them."""
    data = cache.sources(test_domain, recipe.size, recipe.split, recipe.preprocessing, only)
    if recipe.trim not in ("ask", "auto"):
        return recipe, data
    found = shortcuts.find(data.train + data.val, data.grouping.group_of)
    trim = shortcuts.trim_against(found)
    if trim and recipe.trim == "ask":
        mark = next(shortcut for shortcut in found if any(shortcut.trim))
        raise UserError(
            f"at {mark.site}, something near the rim alone tells {mark.label} from the other classes in "
            f"{mark.accuracy:.0%} of cases. Pixels cannot say whether it is the finding, or burnt-in text.\n"
            "If it is the finding, pass --set trim=none. If it is a mark, pass --set trim=auto, which cuts "
            f"these shares off the left, top, right and bottom of every image: {trim}"
        )
    recipe = replace(recipe, trim=trim)
    if trim:
        data = cache.sources(test_domain, recipe.size, recipe.split, recipe.preprocessing, only)
    return recipe, data


def with_stored_trim(recipe: Recipe, wanted: Sequence[Run]) -> Recipe:
    """Where nothing is left to train, the question has had its answer."""
    if recipe.trim != "ask" or not all((run.folder / "train.json").exists() for run in wanted):
        return recipe
    return replace(recipe, trim=wanted[0].record()["settings"]["trim"])


def watched_target(cache: ImageCache, test_domain: str, recipe: Recipe, data: SourceData) -> Fold:
    """Return the fold whose target --watch-target scores after each epoch."""
    if test_domain == datasets.NO_DOMAIN or not recipe.epochs:
        raise UserError("--watch-target needs epochs and a held-out domain. Pass those, or drop it.")
    fold = cache.target(test_domain, data, recipe.size, recipe.preprocessing, recipe.split)
    if not fold.target:
        raise UserError(f"every image of {test_domain} is tied to the sources. Drop --watch-target.")
    return fold


def data_notes(cache: ImageCache, data: SourceData, args: Namespace) -> Record:
    """Return what train.json says about the images."""
    return {
        "data_folder": str((cache.dataset.manifest or cache.dataset.root).absolute()),
        "exclude": args.exclude or [],
        "columns": args.columns or [],
        "unlabelled": data.is_unlabelled,
        "counts": cache.dataset.counts(),
        "split": data.split,
        "leaks": data.notes,
        "intensity_by_domain": {name: cache.ranges[name] for name in data.domains if name in cache.ranges},
        "skipped": data.skipped,
        "passed_over": cache.dataset.passed_over,
        **data.listed(),
    }


def plan(
    args: Namespace,
    experiment: runs.Experiment,
    cache: ImageCache,
    recipe_with: Callable[[Settings], Recipe],
    changes: Settings,
    method_changes: Mapping[str, Settings],
    seeds: Sequence[int],
) -> list[Planned]:
    """Read the images, and plan a model for each held-out domain, method and seed. `recipe_with` changes the preset."""
    dataset = cache.dataset
    sources = selection.source_domains(args, list(dataset.domains), dataset.known)
    methods = selection.method_names(args)
    preset = asdict(recipe_with({}))

    planned = []
    for test_domain in selection.held_out(args, dataset):
        config, tuning, at_tuning = flags.read_config(args.config, experiment, runs.fold_name(test_domain, sources))
        recipe = recipe_with(config | changes)
        changed_names = [name for name, value in asdict(recipe).items() if value != preset[name]]
        wanted = [
            Run(experiment, name, test_domain, seed, sources) for name in methods for seed in dict.fromkeys(seeds)
        ]
        if not args.overwrite:
            recipe = with_stored_trim(recipe, wanted)
        recipe, data = read_sources(cache, test_domain, recipe, sources)
        checks.review_fold(test_domain, recipe, methods, data, dataset)
        watched = watched_target(cache, test_domain, recipe, data) if args.watch_target else None
        if at_tuning:
            warn_if_tuned_on_other(at_tuning, recipe, data)
        notes = {
            "test_domain": test_domain,
            "tuning": tuning,
            "changed": changed_names,
            "tuned": [name for name in config if name not in changes] if tuning else [],
            **data_notes(cache, data, args),
        }
        for one in wanted:
            method = assembly.method_for(recipe, one.method, method_changes)
            settings = assembly.job_settings(recipe, one.method, method, one.seed, data)
            planned.append(Planned(one, recipe, settings, data, watched, notes))
    return planned


def _unless_finished(work: Callable[[Planned, jobs.Options], None], job: Planned, options: jobs.Options) -> None:
    with files.locked(job.run.folder):
        if options.overwrite or job.is_untrained():  # Another process may have done it meanwhile.
            served_runs.keep_before_overwriting(job.run.folder)
            work(job, options)


def _say_how_long(needed: Sequence[Planned], dataset: Dataset, args: Namespace) -> None:
    folds = [estimate.Fold.of(dataset.counts(), job.run.test_domain, job.run.sources) for job in needed]
    if args.adopt or not needed or not estimate.is_long(needed[0].recipe, sum(fold.source_images for fold in folds)):
        return
    estimator = estimate.Estimator(needed[0].recipe, devices.pick(args.device))
    cost = estimator.shared(len({image.path for job in needed for image in job.data.readable}))
    for method in dict.fromkeys(job.run.method for job in needed):
        own = [fold for fold, job in zip(folds, needed) if job.run.method == method]
        cost = cost.plus(estimator.training(method, own))
    print(f"Training takes about {cost} of disk, less what is cached already")


def run(
    planned: Sequence[Planned], work: Callable[[Planned, jobs.Options], None], dataset: Dataset, args: Namespace
) -> None:
    """Call `work` for each model that is not finished, and then say how all of them did."""
    queue = []
    for job in planned:
        folder = job.run.folder
        needed = args.overwrite or job.is_untrained()
        locked_work = partial(_unless_finished, work, job, jobs.options(args))
        queue.append(
            jobs.Job(job.run.name, locked_work, folder / "train.log", needed, [folder / "train.json"], trains=True)
        )
    if not jobs.elsewhere(args):
        _say_how_long([job for job, queued in zip(planned, queue) if queued.needed], dataset, args)
    jobs.run(queue, args)
    for job in planned:
        printing.print_validation(job.run, args.watch_target)
    for first_of_fold in {job.run.fold: job.run for job in reversed(planned)}.values():
        printing.print_data(first_of_fold, dataset)
