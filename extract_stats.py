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

from styledg import models
from styledg.adapt import banks, profiles, protocol
from styledg.adapt.engine import Engine
from styledg.adapt.views import Views
from styledg.data.audit import fingerprints
from styledg.data.batches import in_turns
from styledg.data.folds import SourceData
from styledg.data.pixel_cache import CachedImage, PixelReader
from styledg.experiment import flags, selection
from styledg.runtime import devices, files, jobs, runs, served_runs
from styledg.runtime.errors import UserError
from styledg.runtime.runs import Run
from styledg.runtime.settings import Settings, positive
from styledg.site.evidence import select
from styledg.site.looking import LookAt, richest_start
from styledg.site.unlabelled.calibration import calibrating_power
from styledg.training.style_statistics import MovingAverage

# The moving average of the estimators ema and training (thesis Eq. 15).
EMA_MOMENTUM = 0.9
EMA_WARM_UP = 100  # updates over which the momentum rises from 0

# What a profile keeps.
REFERENCES = 4000  # training images, shared evenly by domains and classes
VALIDATION_IMAGES = 1000
COSTLY_REFERENCES = 1000  # of a fine-tuned probe, where each takes a pass that nothing else needs

Embeddings = dict[str, Any]  # by an image's path: its embedding, or None until a pass has given it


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
    """Everything that can change the bank or the profile."""
    settings = {
        "checkpoint": run.checkpoint_digest(),
        "estimator": args.estimator,
        "precision": args.precision,
        "mixed_source": args.mixed_source,
        "references": REFERENCES,
        "costly_references": COSTLY_REFERENCES,
        "validation_images": VALIDATION_IMAGES,
    }
    if args.last_stage:
        settings["last_stage"] = True
    if args.estimator == "ema":
        settings |= {"momentum": EMA_MOMENTUM, "warm_up": EMA_WARM_UP, "batch_size": args.batch_size}
    return settings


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
    trained = run.record()["settings"]
    is_fine_tuned_probe = trained["linear_probe"] and trained["freeze"] == 2
    needs_all_stages = args.estimator != "exact" or args.mixed_source or args.last_stage
    return 2 if is_fine_tuned_probe and not needs_all_stages else models.LAST_STAGE


def bank_from_training(run: Run, data: SourceData) -> dict[str, list[Tensor]]:
    fix = f"Run: {run.command('train', '--overwrite', '--set', 'running_bank=true')}"
    if not run.record()["settings"]["running_bank"]:
        raise UserError(f"{run.name} kept no bank while it trained. {fix}")
    return dict(zip(data.domains, files.read_pth(run.folder / "model.pth", ["running_bank"], fix)["running_bank"]))


def make_bank(engine: Engine, data: SourceData, run: Run, args: Namespace, embeddings: Embeddings) -> banks.Bank:
    """Also fills in the wanted `embeddings`, if the same pass gives them."""
    last = last_stage(run, args)

    def styles_and_embeddings(views: Views) -> tuple[list[Tensor], Any]:
        features = views.features().cpu() if last == models.LAST_STAGE else ()
        return [views.style(stage).cpu() for stage in range(last + 1)], features

    def styles(images: list[CachedImage], whole_batches: bool = False) -> Iterator[list[Tensor]]:
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(run.seed)).tolist()
        if whole_batches and len(order) > args.batch_size:  # a moving average weighs its last batch most
            order = order[: len(order) - len(order) % args.batch_size]
        shuffled = [images[row] for row in order]
        paths = (image.path for image in shuffled)
        for batch in engine.stream(shuffled, args.batch_size):
            batch_styles, features = engine.apply([styles_and_embeddings], *batch)[0]
            for embedding, path in zip(features, paths):
                if path in embeddings:
                    embeddings[path] = embedding.clone()
            yield batch_styles

    sources = data.by_domain
    if args.estimator == "training":
        by_domain = bank_from_training(run, data)
    elif args.estimator == "ema":
        by_domain = {name: banks.moving_average(styles(sources[name], True), moving_average()) for name in sources}
    else:
        by_domain = {name: banks.exact_mean(styles(sources[name])) for name in sources}
    if args.mixed_source:
        if len(sources) < 2 or banks.MIXED in sources:
            raise UserError(f"--mixed-source needs several sources, none of them called {banks.MIXED}. Drop it.")
        sizes = [len(images) for images in sources.values()]
        by_domain[banks.MIXED] = banks.mixture(list(by_domain.values()), sizes)
    return banks.assemble(by_domain, styles(data.val))


def evidence_of(engine: Engine, images: list[CachedImage], start: str) -> dict[str, Tensor]:
    look = LookAt(start)
    protocol.drive(engine, {"the network": look}, engine.stream(images, varied=start == "views"))
    return select(look.arrays, slice(None))


def fingerprints_of(engine: Engine, images: list[CachedImage]) -> Tensor:
    read = PixelReader(images, engine.image_size)
    batches = torch.arange(len(images)).split(64)
    return torch.cat([fingerprints.upright(torch.from_numpy(read(rows.tolist()))) for rows in batches])


def make_profile(
    engine: Engine, data: SourceData, references: list[CachedImage], embeddings: Embeddings, unseen: bool
) -> profiles.Profile:
    """`unseen` says that the model has not learnt from the validation images."""

    def labels(images: Sequence[CachedImage]) -> Tensor:
        return torch.tensor([data.classes.index(image.label) for image in images])

    missing = [image for image in references if embeddings[image.path] is None]
    if missing:
        computed = evidence_of(engine, missing, "plain")["embedding"]
        embeddings = embeddings | {image.path: embedding for image, embedding in zip(missing, computed)}
    validation = sorted(data.val, key=lambda image: image.content)[:VALIDATION_IMAGES]
    evidence = evidence_of(engine, validation, richest_start(engine))
    return profiles.Profile(
        class_counts=labels(data.train).bincount(minlength=len(data.classes)),
        references=torch.stack([embeddings[image.path] for image in references]).bfloat16(),
        validation=evidence,
        labels=labels(validation),
        power=calibrating_power(evidence["plain"], labels(validation)) if unseen else 1.0,
        unseen=unseen,
        reference_names=[image.path for image in references],
        reference_labels=labels(references),
        fingerprints=fingerprints_of(engine, data.train + data.val),
    )


def extract_job(run: Run, data: SourceData, args: Namespace) -> None:
    with files.locked(run.folder):
        settings = job_settings(run, args)
        if not needs_bank(run, settings, args.overwrite):
            return
        device = devices.pick(args.device)
        checkpoint = models.load_checkpoint(run.folder / "model.pth", device, as_validated=True)
        engine = Engine(checkpoint, None, args.precision)
        shuffled = sorted(data.train, key=lambda image: image.content)
        most = REFERENCES if last_stage(run, args) == models.LAST_STAGE else COSTLY_REFERENCES
        references = in_turns(shuffled, lambda image: (image.label, image.domain))[:most]
        embeddings: Embeddings = {image.path: None for image in references}

        if engine.trained.family.uncut:
            print(f"  no style bank: {engine.trained.family.uncut}")
            bank = banks.Bank([], [], [], torch.empty(0))
        else:
            bank = make_bank(engine, data, run, args, embeddings)
            engine.bank = bank.to(device)
        if (run.folder / "bank.json").exists():
            served_runs.keep_before_overwriting(run.folder)
        (run.folder / "bank.json").unlink(missing_ok=True)  # it marks both files done
        record = run.record()
        if not record["unlabelled"]:
            profile = make_profile(engine, data, references, embeddings, unseen="adopted" not in record["settings"])
            files.write_pth(run.folder / runs.PROFILE, {"format": files.FORMAT, "settings": settings, **vars(profile)})
        banks.save(bank, run.folder, settings, {"precision": engine.precision, **devices.provenance(device)})


def main(args: Namespace) -> None:
    experiment = selection.open_experiment(args, trained=True)
    cache = selection.open_trained_data(args, experiment)
    planned = []
    for run in selection.trained_runs(args, experiment, cache.dataset):
        settings = job_settings(run, args)
        work = partial(extract_job, run, selection.sources_of(run, cache), args)
        needed = needs_bank(run, settings, args.overwrite)
        planned.append(jobs.Job(run.name, work, run.folder / "extract_stats.log", needed))
    jobs.run(planned, args)


if __name__ == "__main__":
    jobs.script(get_parser, main)
