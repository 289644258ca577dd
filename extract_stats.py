"""Extract each trained model's style bank from its source training images.

python extract_stats.py --dataset PACS --method baseline mixstyle
python extract_stats.py --dataset PACS --test-domain sketch --estimator ema --overwrite
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import flags
from loading import selection
from loading.image_cache import CachedImage, SourceData
from plumbing import arguments, files, jobs, runs
from plumbing.records import Settings
from plumbing.runs import Run

# The ema estimator (thesis Eq. 15).
EMA_MOMENTUM = 0.9
EMA_WARM_UP = 100  # updates over which the momentum rises from 0


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    flags.add_selection(parser)
    flags.add_exclude(parser, "as in training")
    flags.add_estimator(parser)
    parser.add_argument(
        "--batch-size", type=arguments.positive, default=32, help="changes the ema bank only (default: 32)"
    )
    arguments.add_precision(parser)
    jobs.add_flags(parser)
    return parser


def job_settings(run: Run, args: Namespace) -> Settings:
    settings = {"checkpoint": run.checkpoint_digest(), "estimator": args.estimator, "precision": args.precision}
    ema = {"momentum": EMA_MOMENTUM, "warm_up": EMA_WARM_UP, "batch_size": args.batch_size}
    return settings | ema if args.estimator == "ema" else settings


def needs_bank(run: Run, settings: Settings, overwrite: bool) -> bool:
    return runs.needs_work(run.folder / "bank.json", settings, overwrite, run.folder / "bank.pth")


def extract_job(run: Run, data: SourceData, args: Namespace) -> None:
    import torch

    import adapt
    import banks
    import models
    from plumbing import devices

    with files.locked(run.folder):
        settings = job_settings(run, args)
        if not needs_bank(run, settings, args.overwrite):
            return
        device = devices.pick(args.device)
        engine = adapt.Engine(models.load_checkpoint(run.folder / "model.pth", device), None, args.precision)
        if reason := engine.trained.family.uncut:
            banks.save_none(run.folder, settings, reason)
            print(f"  no style bank: {reason}")
            return

        def styles(images: list[CachedImage], name: str, whole_batches: bool = False) -> Iterator[list[torch.Tensor]]:
            order = torch.randperm(len(images), generator=torch.Generator().manual_seed(run.seed))
            if whole_batches and len(order) > args.batch_size:
                order = order[: len(order) - len(order) % args.batch_size]
            return engine.sweep(
                lambda views: [views.style(s).cpu() for s in banks.STAGES], images, order, args.batch_size, name
            )

        estimate: Any = banks.exact_mean
        if ema := args.estimator == "ema":  # it weighs its last batch most, so that must not be a short one
            estimate = partial(banks.moving_average, momentum=EMA_MOMENTUM, warm_up=EMA_WARM_UP)
        by_domain = {
            name: estimate(styles([image for image in data.train if image.domain == name], name, ema))
            for name in data.domains
        }
        bank = banks.assemble(by_domain, styles(data.val, "validation"))
        made = {"precision": engine.precision, **runs.provenance(devices.describe(device))}
        banks.save(bank, run.folder, settings, made)


def main() -> None:
    args = get_parser().parse_args()
    experiment = selection.open_experiment(args)
    cache = selection.open_trained_data(args, experiment)
    selected, todo = selection.trained_runs(args, experiment, cache.dataset), []
    for run in selected:
        settings = job_settings(run, args)
        data, _ = selection.sources_of(run, cache)
        if needs_bank(run, settings, args.overwrite):
            todo.append(jobs.Job(run.name, partial(extract_job, run, data, args), run.folder / "extract_stats.log"))
    jobs.run(todo, args, len(selected) - len(todo))


if __name__ == "__main__":
    jobs.script(main)
