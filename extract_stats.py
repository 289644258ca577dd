"""Extract each trained model's style bank from its source training images, and a profile of those sources.

python extract_stats.py --dataset PACS --method baseline mixstyle
python extract_stats.py --dataset PACS --test-domain sketch --estimator ema --overwrite
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import flags
from loading import selection
from loading.image_cache import CachedImage, SourceData
from plumbing import arguments, files, jobs, runs
from plumbing.errors import UserError
from plumbing.records import Settings
from plumbing.runs import Run

if TYPE_CHECKING:
    import torch

    from adapt import Engine
    from banks import Bank
    from views import Views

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
    settings |= {"mixed_source": True} if getattr(args, "mixed_source", False) else {}
    ema = {"momentum": EMA_MOMENTUM, "warm_up": EMA_WARM_UP, "batch_size": args.batch_size}
    return settings | ema if args.estimator == "ema" else settings


def needs_bank(run: Run, settings: Settings, overwrite: bool) -> bool:
    profile = run.folder.glob(runs.PROFILE)  # a bank from before there were profiles is finished without one
    return runs.needs_work(run.folder / "bank.json", settings, overwrite, run.folder / "bank.pth", *profile)


def shuffled(count: int, seed: int) -> "torch.Tensor":
    import torch

    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def kept_in_training(run: Run) -> list[list["torch.Tensor"]]:
    fix = f"Run: {run.command('train', '--overwrite', '--set', 'running_bank=true')}"
    if not run.record()["settings"].get("running_bank"):
        raise UserError(f"{run.name} kept no bank while it trained. {fix}")
    return files.read_pth(run.folder / "model.pth", ["running_bank"], fix)["running_bank"]


def make_bank(
    engine: "Engine", data: SourceData, run: Run, args: Namespace, embeddings: dict[str, "torch.Tensor"]
) -> "Bank":
    """Also fills in `embeddings` for the paths that it holds, which the same pass gives."""
    import banks

    def look(views: "Views") -> tuple[list["torch.Tensor"], "torch.Tensor"]:
        return [views.style(stage).cpu() for stage in banks.STAGES], views.features().cpu()

    def styles(images: list[CachedImage], name: str, whole_batches: bool = False) -> Iterator[list["torch.Tensor"]]:
        order = shuffled(len(images), run.seed)
        if whole_batches and len(order) > args.batch_size:
            order = order[: len(order) - len(order) % args.batch_size]
        looks = engine.sweep(look, images, order, args.batch_size, name)
        for (found, features), rows in zip(looks, order.split(args.batch_size)):
            paths = (images[row].path for row in rows.tolist())
            embeddings.update((path, own.clone()) for path, own in zip(paths, features) if path in embeddings)
            yield found

    estimate: Any = banks.exact_mean
    if ema := args.estimator == "ema":  # it weighs its last batch most, so that must not be a short one
        estimate = partial(banks.moving_average, momentum=EMA_MOMENTUM, warm_up=EMA_WARM_UP)
    own = {name: [image for image in data.train if image.domain == name] for name in data.domains}
    if args.estimator == "training":
        by_domain = dict(zip(data.domains, kept_in_training(run)))
    else:
        by_domain = {name: estimate(styles(images, name, ema)) for name, images in own.items()}
    if getattr(args, "mixed_source", False):
        if len(own) < 2 or banks.MIXED in own:
            raise UserError(f"--mixed-source needs several sources, none of them called {banks.MIXED}. Drop it.")
        by_domain[banks.MIXED] = banks.mixture(list(by_domain.values()), [len(images) for images in own.values()])
    return banks.assemble(by_domain, styles(data.val, "validation"))


def extract_job(run: Run, data: SourceData, args: Namespace) -> None:
    import torch

    import adapt
    import banks
    import models
    from adaptation import evidence, profiling
    from plumbing import devices

    with files.locked(run.folder):
        settings = job_settings(run, args)
        if not needs_bank(run, settings, args.overwrite):
            return
        device = devices.pick(args.device)
        engine = adapt.Engine(models.load_checkpoint(run.folder / "model.pth", device), None, args.precision)
        embeddings = {image.path: torch.empty(0) for image in profiling.references(data)}
        reason = engine.trained.family.uncut
        bank = None if reason else make_bank(engine, data, run, args, embeddings)
        engine.bank = bank and bank.to(device)
        profile = profiling.make(engine, data, embeddings)
        (run.folder / "bank.json").unlink(missing_ok=True)  # it marks both files done
        evidence.save(profile, run.folder, settings)
        if bank:
            made = {"precision": engine.precision, **devices.provenance(device)}
            banks.save(bank, run.folder, settings, made)
        elif reason:
            banks.save_none(run.folder, settings, reason)
            print(f"  no style bank: {reason}")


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
