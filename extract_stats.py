"""Extract each trained model's style bank from its source training images, and a profile of those sources.

    python extract_stats.py --dataset PACS --method baseline mixstyle
    python extract_stats.py --dataset PACS --test-domain sketch --estimator ema --overwrite

A style is `hooks.style` (thesis Eq. 10 and 11), and the moving average is `MovingAverage` (Eq. 15).
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from styledg import models
from styledg.adapt import banks
from styledg.adapt.engine import Engine
from styledg.adapt.profiling import Embeddings, make_profile
from styledg.adapt.views import Views
from styledg.data.batches import in_turns
from styledg.data.folds import SourceData
from styledg.data.pixel_cache import CachedImage
from styledg.experiment import flags, selection
from styledg.runtime import devices, files, jobs, runs, served_runs, tracing
from styledg.runtime.errors import UserError
from styledg.runtime.runs import Run
from styledg.runtime.settings import Settings, positive
from styledg.training.style_statistics import MovingAverage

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


@dataclass(frozen=True)
class Extraction:
    """What the flags say about the bank."""

    estimator: str
    precision: str
    mixed_source: bool
    last_stage: bool
    batch_size: int

    def settings(self, run: Run) -> Settings:
        """Everything that can change the bank or the profile."""
        settings = {
            "checkpoint": run.checkpoint_digest(),
            "estimator": self.estimator,
            "precision": self.precision,
            "mixed_source": self.mixed_source,
            "last_stage": self.last_stage,
            "references": REFERENCES,
            "costly_references": COSTLY_REFERENCES,
            "validation_images": VALIDATION_IMAGES,
        }
        if self.estimator == "ema":
            settings |= {**asdict(MovingAverage()), "batch_size": self.batch_size}
        return settings


def needs_bank(run: Run, settings: Settings, overwrite: bool) -> bool:
    profile = run.folder.glob(runs.PROFILE)  # a bank is finished without one
    return runs.needs_work(run.folder / "bank.json", settings, overwrite, run.folder / "bank.pth", *profile)


def last_stage(run: Run, how: Extraction) -> int:
    """A fine-tuned probe's bank ends with the frozen stages, whose styles are known. tta.py adds the last as needed."""
    trained = run.record()["settings"]
    is_fine_tuned_probe = trained["linear_probe"] and trained["freeze"] == 2
    needs_all_stages = how.estimator != "exact" or how.mixed_source or how.last_stage
    return 2 if is_fine_tuned_probe and not needs_all_stages else models.LAST_STAGE


def bank_from_training(run: Run, data: SourceData) -> dict[str, list[Tensor]]:
    fix = f"Run: {run.command('train', '--overwrite', '--set', 'running_bank=true')}"
    if not run.record()["settings"]["running_bank"]:
        raise UserError(f"{run.name} kept no bank while it trained. {fix}")
    return dict(zip(data.domains, files.read_pth(run.folder / "model.pth", ["running_bank"], fix)["running_bank"]))


def make_bank(engine: Engine, data: SourceData, run: Run, how: Extraction, embeddings: Embeddings) -> banks.Bank:
    """Also fills in the wanted `embeddings`, if the same pass gives them."""
    last = last_stage(run, how)

    def styles_and_embeddings(views: Views) -> tuple[list[Tensor], Any]:
        features = views.features().cpu() if last == models.LAST_STAGE else ()
        return [views.style(stage).cpu() for stage in range(last + 1)], features

    def styles(images: list[CachedImage], whole_batches: bool = False) -> Iterator[list[Tensor]]:
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(run.seed)).tolist()
        if whole_batches and len(order) > how.batch_size:  # a moving average weighs its last batch most
            order = order[: len(order) - len(order) % how.batch_size]
        shuffled = [images[row] for row in order]
        paths = (image.path for image in shuffled)
        for batch in engine.stream(shuffled, how.batch_size):
            batch_styles, features = engine.apply([styles_and_embeddings], *batch)[0]
            for embedding, path in zip(features, paths):
                if path in embeddings:
                    embeddings[path] = embedding.clone()
            yield batch_styles

    sources = data.by_domain
    if how.estimator == "training":
        by_domain = bank_from_training(run, data)
    elif how.estimator == "ema":
        by_domain = {name: banks.moving_average(styles(sources[name], True), MovingAverage()) for name in sources}
    else:
        by_domain = {name: banks.exact_mean(styles(sources[name])) for name in sources}
    if how.mixed_source:
        if len(sources) < 2 or banks.MIXED in sources:
            raise UserError(f"--mixed-source needs several sources, none of them called {banks.MIXED}. Drop it.")
        sizes = [len(images) for images in sources.values()]
        by_domain[banks.MIXED] = banks.mixture(list(by_domain.values()), sizes)
    return banks.assemble(by_domain, styles(data.val))


def extract_job(run: Run, data: SourceData, how: Extraction, options: jobs.Options) -> None:
    """Write bank.pth, profile.pth, and last bank.json."""
    with files.locked(run.folder), tracing.recording():
        settings = how.settings(run)
        if not needs_bank(run, settings, options.overwrite):
            return
        tracing.include(data.code.items())
        device = devices.pick(options.device)
        checkpoint = models.load_checkpoint(run.folder / "model.pth", device, as_validated=True)
        engine = Engine(checkpoint, None, how.precision)
        shuffled = sorted(data.train, key=lambda image: image.content)
        most = REFERENCES if last_stage(run, how) == models.LAST_STAGE else COSTLY_REFERENCES
        references = in_turns(shuffled, lambda image: (image.label, image.domain))[:most]
        embeddings: Embeddings = {image.path: None for image in references}

        if engine.trained.family.uncut:
            print(f"  no style bank: {engine.trained.family.uncut}")
            bank = banks.Bank([], [], [], torch.empty(0))
        else:
            bank = make_bank(engine, data, run, how, embeddings)
            engine.bank = bank.to(device)
        if (run.folder / "bank.json").exists():
            served_runs.keep_before_overwriting(run.folder)
        (run.folder / "bank.json").unlink(missing_ok=True)  # it marks both files done
        record = run.record()
        if not record["unlabelled"]:
            unseen = "adopted" not in record["settings"]
            profile = make_profile(engine, data, references, embeddings, VALIDATION_IMAGES, unseen)
            content = {**files.header(files.MODEL_FORMAT), "settings": settings, **vars(profile)}
            files.write_pth(run.folder / runs.PROFILE, content)
        banks.save(bank, run.folder, settings, {"precision": engine.precision, **devices.provenance(device)})


def main(args: Namespace) -> None:
    experiment = selection.open_experiment(args, trained=True)
    cache = selection.open_trained_data(args, experiment)
    how = Extraction(args.estimator, args.precision, args.mixed_source, args.last_stage, args.batch_size)
    planned = []
    for run in selection.trained_runs(args, experiment, cache.dataset):
        needed = needs_bank(run, how.settings(run), args.overwrite)
        work = partial(extract_job, run, selection.sources_of(run, cache), how, jobs.options(args))
        planned.append(jobs.Job(run.name, work, run.folder / "extract_stats.log", needed, [run.folder / "bank.json"]))
    jobs.run(planned, args)


if __name__ == "__main__":
    jobs.script(get_parser, main)
