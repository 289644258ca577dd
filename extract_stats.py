"""Extract each trained model's style bank from its source training images, and a profile of those sources.

python extract_stats.py --dataset PACS --method baseline mixstyle
python extract_stats.py --dataset PACS --test-domain sketch --estimator ema --overwrite
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from styledg import flags, models, selection
from styledg.adapt import banks, profiles, protocol
from styledg.adapt.engine import Engine
from styledg.adapt.views import Views
from styledg.data.batches import in_turns
from styledg.data.pixel_cache import CachedImage, SourceData
from styledg.runtime import devices, files, jobs, runs
from styledg.runtime.errors import UserError
from styledg.runtime.runs import Run
from styledg.runtime.settings import Settings, positive
from styledg.site import auto, evidence
from styledg.training.style_statistics import MovingAverage

# The moving average of the estimators ema and training (thesis Eq. 15).
EMA_MOMENTUM = 0.9
EMA_WARM_UP = 100  # updates over which the momentum rises from 0

# What a profile keeps.
REFERENCES = 4000  # training images, shared evenly by domains and classes
VALIDATION_IMAGES = 1000
COSTLY_REFERENCES = 1000  # of a fine-tuned probe, where each takes a pass that nothing else needs


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    flags.add_selection(parser)
    flags.add_exclude(parser, "as in training")
    flags.add_estimator(parser)
    parser.add_argument("--batch-size", type=positive, default=32, help="changes the ema bank only (default: 32)")
    parser.add_argument(
        "--last-stage", action="store_true", help="of a fine-tuned probe too, for predict.py's single_3"
    )
    flags.add_precision(parser)
    jobs.add_flags(parser)
    return parser


def job_settings(run: Run, args: Namespace) -> Settings:
    settings = {name: vars(args)[name] for name in ("estimator", "precision", "mixed_source")}
    settings |= {"last_stage": True} if args.last_stage else {}
    ema = {"momentum": EMA_MOMENTUM, "warm_up": EMA_WARM_UP, "batch_size": args.batch_size}
    if args.estimator == "ema":
        settings |= ema
    settings |= {
        "references": REFERENCES,
        "costly_references": COSTLY_REFERENCES,
        "validation_images": VALIDATION_IMAGES,
    }
    return {"checkpoint": run.checkpoint_digest(), **settings}


def moving_average() -> MovingAverage:
    return MovingAverage(EMA_MOMENTUM, EMA_WARM_UP)


def exact_bank(engine: Engine, data: SourceData, validation: list[CachedImage]) -> banks.Bank:
    """Of all four stages, for the scripts that need a bank which no run folder holds."""

    def four_styles(views: Views) -> list[Tensor]:
        return [views.style(stage).cpu() for stage in range(4)]

    def styles(images: list[CachedImage]) -> Iterator[list[Tensor]]:
        for batch in engine.stream(images) if images else ():
            yield engine.apply([four_styles], *batch)[0]

    by_domain = {name: banks.exact_mean(styles(images)) for name, images in data.by_domain.items()}
    return banks.assemble(by_domain, styles(validation))


def needs_bank(run: Run, settings: Settings, overwrite: bool) -> bool:
    profile = run.folder.glob(runs.PROFILE)  # a bank is finished without one
    return runs.needs_work(run.folder / "bank.json", settings, overwrite, run.folder / "bank.pth", *profile)


def last_stage(run: Run, args: Namespace) -> int:
    """A fine-tuned probe's bank ends with the frozen stages, whose styles are known. tta.py adds the last as needed."""
    trained, usual = run.record()["settings"], args.estimator == "exact" and not (args.mixed_source or args.last_stage)
    return 2 if usual and trained["linear_probe"] and trained["freeze"] == 2 else models.LAST_STAGE


def make_bank(engine: Engine, data: SourceData, run: Run, args: Namespace, seen: dict[str, Tensor]) -> banks.Bank:
    """Also fills in the embeddings of the paths in `seen`, if the same pass gives them."""
    last = last_stage(run, args)

    def look(views: Views) -> tuple[list[Tensor], Any]:
        features = views.features().cpu() if last == models.LAST_STAGE else ()
        return [views.style(stage).cpu() for stage in range(last + 1)], features

    def styles(images: list[CachedImage], whole_batches: bool = False) -> Iterator[list[Tensor]]:
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(run.seed)).tolist()
        if whole_batches and len(order) > args.batch_size:  # a moving average weighs its last batch most
            order = order[: len(order) - len(order) % args.batch_size]
        paths = iter(images[row].path for row in order)
        for batch in engine.stream([images[row] for row in order], args.batch_size):
            found, features = engine.apply([look], *batch)[0]
            seen.update((path, own.clone()) for own, path in zip(features, paths) if path in seen)
            yield found

    own = data.by_domain
    if args.estimator == "training":
        fix = f"Run: {run.command('train', '--overwrite', '--set', 'running_bank=true')}"
        if not run.record()["settings"]["running_bank"]:
            raise UserError(f"{run.name} kept no bank while it trained. {fix}")
        by_domain = dict(zip(own, files.read_pth(run.folder / "model.pth", ["running_bank"], fix)["running_bank"]))
    elif args.estimator == "ema":
        by_domain = {name: banks.moving_average(styles(own[name], True), moving_average()) for name in own}
    else:
        by_domain = {name: banks.exact_mean(styles(own[name])) for name in own}
    if args.mixed_source:
        if len(own) < 2 or banks.MIXED in own:
            raise UserError(f"--mixed-source needs several sources, none of them called {banks.MIXED}. Drop it.")
        by_domain[banks.MIXED] = banks.mixture(list(by_domain.values()), [len(images) for images in own.values()])
    return banks.assemble(by_domain, styles(data.val))


def make_profile(
    engine: Engine, data: SourceData, references: list[CachedImage], seen: dict[str, Tensor], unseen: bool
) -> profiles.Profile:
    def look(images: list[CachedImage], whole: bool) -> evidence.Evidence:
        method = evidence.WholeLook() if whole else evidence.Look()
        protocol.drive(engine, {"": method}, engine.stream(images, varied=whole))
        return evidence.rows(method.seen, slice(None))

    def labels(images: Sequence[CachedImage]) -> Tensor:
        return torch.tensor([data.classes.index(image.label) for image in images])

    if missing := [image for image in references if not len(seen[image.path])]:
        seen = seen | dict(zip((image.path for image in missing), look(missing, False)["embedding"]))
    validation = sorted(data.val, key=lambda image: image.content)[:VALIDATION_IMAGES]
    return profiles.Profile(
        labels(data.train).bincount(minlength=len(data.classes)),
        torch.stack([seen[image.path] for image in references]).bfloat16(),
        held := look(validation, True),
        labels(validation),
        auto.calibrating_power(held["plain"], labels(validation)) if unseen else 1.0,
        unseen,
    )


def extract_job(run: Run, data: SourceData, args: Namespace) -> None:
    with files.locked(run.folder):
        if not needs_bank(run, settings := job_settings(run, args), args.overwrite):
            return
        device = devices.pick(args.device)
        checkpoint = models.load_checkpoint(run.folder / "model.pth", device, as_validated=True)
        engine, shuffled = Engine(checkpoint, None, args.precision), sorted(data.train, key=lambda image: image.content)
        most = REFERENCES if last_stage(run, args) == models.LAST_STAGE else COSTLY_REFERENCES
        references = in_turns(shuffled, lambda image: (image.label, image.domain))[:most]
        seen = {image.path: torch.empty(0) for image in references}
        if reason := engine.trained.family.uncut:
            print(f"  no style bank: {reason}")
        bank = banks.Bank([], [], [], torch.empty(0)) if reason else make_bank(engine, data, run, args, seen)
        engine.bank = None if reason else bank.to(device)
        (run.folder / "bank.json").unlink(missing_ok=True)  # it marks both files done
        if not (record := run.record())["unlabelled"]:
            profile = make_profile(engine, data, references, seen, "adopted" not in record["settings"])
            files.write_pth(run.folder / runs.PROFILE, {"format": files.FORMAT, "settings": settings, **vars(profile)})
        banks.save(bank, run.folder, settings, {"precision": engine.precision, **devices.provenance(device)})


def main(args: Namespace) -> None:
    experiment = selection.open_experiment(args, trained=True)
    cache = selection.open_trained_data(args, experiment)
    planned = []
    for run in selection.trained_runs(args, experiment, cache.dataset):
        settings, work = job_settings(run, args), partial(extract_job, run, selection.sources_of(run, cache), args)
        needed = needs_bank(run, settings, args.overwrite)
        planned.append(jobs.Job(run.name, work, run.folder / "extract_stats.log", needed))
    jobs.run(planned, args)


if __name__ == "__main__":
    jobs.script(get_parser, main)
