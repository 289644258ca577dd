"""Evaluate trained models on their held-out domains, saving per-image predictions and a summary per mode.

    python tta.py --mode single_1 --test-domain sketch
    python tta.py --method baseline enin --mode plain all hoper t3a tent single_1+hoper auto
    python tta.py --method enin --mode {hoper,tent}@batch_size={1,8,64}

A mode's settings are the fields of its class in styledg/adapt/. MODE@NAME=VALUE is a variant with files of its own.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from functools import partial
from itertools import groupby, islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from styledg import extract_stats, hooks, models
from styledg.adapt import banks, cost, hoper, metrics, modes, profiles, protocol, restyling
from styledg.adapt.banks import MIXED
from styledg.adapt.engine import Engine
from styledg.adapt.modes import Mode
from styledg.adapt.orders import Order
from styledg.adapt.protocol import Outputs
from styledg.adapt.views import Views
from styledg.data.decoding.preprocessing import Preprocessing, sides, size_of
from styledg.data.folds import Fold, ImageCache, fingerprint
from styledg.data.pixel_cache import CachedImage, PixelReader
from styledg.datasets import NO_DOMAIN
from styledg.experiment import flags, selection
from styledg.runtime import devices, files, jobs, migrate, migrate_code, runs
from styledg.runtime.errors import UserError, warn
from styledg.runtime.runs import Record, Run
from styledg.runtime.settings import Settings, natural, variant_name
from styledg.training import class_scores

# What --figures keeps.
PER_DOMAIN = 100  # images of each domain whose features are saved
TARGET_IMAGES = 300  # for the embeddings before and after HoPer's perturbation
MASKS_PER_DOMAIN = 4
PIXEL_SIDE = 16  # images are shrunk to this side, so that their pixels can serve as features
EXAMPLE_CLASSES = 12  # this many classes get one example from each domain
PERTURBATION = {name: getattr(hoper.HoPer, name) for name in ("stage", "lam", "patch_ratio")}

# What a result depends on, beside its mode's settings.
INPUTS = ("checkpoint", "bank", "profile", "target images", "precision")

INDENT = " " * 26  # of the further lines that are printed under a mode's accuracy


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    flags.add_selection(parser)
    flags.add_exclude(parser, "as in training")
    parser.add_argument(
        "--mode",
        nargs="+",
        default=["plain", "all"],
        help=f"the modes to evaluate: {modes.choices()} (default: plain all)",
    )
    parser.add_argument(
        "--stream",
        nargs="+",
        choices=["shuffled", "by_class", "skewed"],
        default=["shuffled"],
        help="the orders in which the target's images come (default: shuffled)",
    )
    parser.add_argument("--concentration", type=float, help="of a skewed stream; lower is more skewed (default: 0.1)")
    parser.add_argument("--stream-seed", type=natural, nargs="+", metavar="N", help="other orders (default: the run's)")
    flags.add_mode_settings(parser)
    flags.add_precision(parser)
    parser.add_argument(
        "--figures",
        action="store_true",
        help="for the report's figures, save features and masks of each method's first run",
    )
    jobs.add_flags(parser)
    return parser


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


def open_fold(run: Run, cache: ImageCache) -> Fold:
    """A run's source data and its held-out images."""
    if run.test_domain not in cache.dataset.domains or run.record()["unlabelled"]:
        predict = runs.command("predict", "--run", str(run.folder), "--images", "FOLDER", "--csv", "FILE")
        raise UserError(f"{run.name} has no labelled held-out domain here to score. For new images run: {predict}")
    sources = selection.sources_of(run, cache)
    record = run.record()
    trained = record["settings"]
    relatives = record["data_checks"] is not None  # an earlier release's run keeps its target, as it keeps its split
    return cache.target(
        run.test_domain, sources, size_of(trained), Preprocessing.of(trained), trained["split"], relatives
    )


def review_fold(name: str, fold: Fold) -> None:
    """Warn of the target's images that cannot be classified correctly, or that are not scored."""
    if fold.unseen_classes:
        warn(f"only {name} has the classes {', '.join(fold.unseen_classes)}: their images count as errors")
    if fold.left_out:
        message = f"{len(fold.left_out)} images of {name} have a copy or their group in the sources: not scored"
        if not fold.target:
            message += ", which leaves none; if its patients are others, give them ids of their own"
        warn(message)


def result_file(run: Run, mode: Mode, suffix: str) -> Path:
    return run.folder / "tta" / f"{mode.name}{suffix}"


def as_released(marker: Path, mode: Mode, settings: Settings) -> Settings:
    """The settings to compare a finished result with. One that an earlier release made keeps that release's rule."""
    saved = runs.saved_settings(marker, "Pass --overwrite.")
    reported_as = migrate.mode_name(mode.name, saved)
    if reported_as != mode.name:
        warn(f"{marker} is of an earlier rule, and is reported as {reported_as}. --overwrite takes today's rule.")
        current_inputs = {name: settings[name] for name in INPUTS if name in saved and name in settings}
        return saved | current_inputs
    if "code" in saved and migrate_code.code_version(saved["code"], mode.kind) == settings["code"]:
        return settings | {"code": saved["code"]}
    return settings


def outstanding(run: Run, fold: Fold, wanted: list[Mode], args: Namespace) -> list[tuple[Mode, Settings]]:
    """The modes still to evaluate, each with everything that can change its result."""
    inputs = {"checkpoint": run.checkpoint_digest(), "target images": fingerprint(fold.target)}
    bank_digest = None
    if any(mode.kind.needs_bank for mode in wanted):
        bank_digest = run.bank_digest()
    profile = run.folder / runs.PROFILE

    pending = []
    for mode in (mode.in_fold(run.experiment.folder, run.fold) for mode in wanted):
        settings = {**mode.recorded, "precision": args.precision, **inputs}
        if mode.kind.needs_bank:
            settings["bank"] = bank_digest
        if mode.kind.needs_profile and profile.exists():
            settings["profile"] = files.file_digest(profile)
        marker = result_file(run, mode, ".json")
        expected = settings
        if marker.exists() and not args.overwrite:
            expected = as_released(marker, mode, settings)
        if runs.needs_work(marker, expected, args.overwrite, result_file(run, mode, ".npz")):
            pending.append((mode, settings))
    return pending


class Feed(NamedTuple):
    """How a mode gets the target's images. Modes with the same feed share a pass."""

    order: Order
    batch_size: int


def stream_rows(fold: Fold, order: Order, seed: int) -> list[int]:
    return order.rows([image.content for image in fold.target], [image.label for image in fold.target], seed)


def predict_all(
    engine: Engine, fold: Fold, methods: Mapping[str, protocol.Method], feeds: Mapping[str, Feed], seed: int
) -> dict[str, Outputs]:
    """Each mode's outputs in the target's file order."""
    outputs = {}
    for feed in dict.fromkeys(feeds.values()):
        rows = stream_rows(fold, feed.order, seed)
        sharing = {name: method for name, method in methods.items() if feeds[name] == feed}
        reads_views = any(method.reads_views for method in sharing.values())
        batches = engine.stream([fold.target[row] for row in rows], feed.batch_size, reads_views)
        file_order = np.argsort(rows)
        for name, arrays in protocol.drive(engine, sharing, batches).items():
            outputs[name] = {key: values[file_order] for key, values in arrays.items()}
    return outputs


def stream_notes(engine: Engine, fold: Fold, mode: Mode, outputs: Outputs, seed: int) -> Record:
    """The accuracy in each tenth of the mode's stream, and the mode's cost."""
    rows = stream_rows(fold, mode.order, seed)
    predicted = outputs["probs"].argmax(1)
    hits = [fold.sources.classes[predicted[row]] == fold.target[row].label for row in rows]
    along = [float(tenth.mean()) for tenth in np.array_split(hits, 10)] if len(hits) >= 10 else None
    first_pixels = torch.from_numpy(PixelReader(fold.target, engine.image_size)(rows[: cost.IMAGES]))
    return {"accuracy_along_stream": along, "cost": cost.measure(engine, mode.method(engine.trained), first_pixels)}


def save(run: Run, fold: Fold, mode: Mode, outputs: dict[str, Outputs], notes: Mapping[str, Any]) -> None:
    """Write a mode's per-image arrays, and then the summary that marks it done."""
    classes = fold.sources.classes + fold.unseen_classes
    class_index = {name: number for number, name in enumerate(classes)}
    arrays = outputs[mode.name] | {
        "paths": np.array([image.path for image in fold.target]),
        "labels": np.array([class_index[image.label] for image in fold.target]),
        "classes": np.array(classes),
        "plain_probs": outputs["plain"]["probs"],
    }
    source_names = list(fold.sources.domains)
    if "source_probs" in arrays:
        arrays["source_probs"] = arrays["source_probs"].swapaxes(0, 1)  # to (sources, images, classes)
        if len(arrays["source_probs"]) > len(source_names):  # the bank was extracted with --mixed-source
            source_names.append(MIXED)

    source_contents = {image.content for image in fold.sources.train + fold.sources.val}
    by_variance = mode.kind is restyling.StyleTTA and len(fold.sources.domains) > 1
    summary = {
        "format": files.FORMAT,
        "mode": mode.name,
        "uncertainty_score": "summed_variance" if by_variance else "one_minus_top",
        **metrics.summarise(arrays, source_names),
        "by_class": class_scores.by_class(arrays["probs"].argmax(1), arrays["labels"], classes),
        "left_out": fold.left_out,
        "skipped": fold.skipped,
        "unseen_classes": fold.unseen_classes,
        "copies_of_source_files": [image.path for image in fold.target if image.content in source_contents],
        **notes,
    }
    marker = result_file(run, mode, ".json")
    marker.unlink(missing_ok=True)  # an old summary must never stand beside new arrays
    files.write_npz(result_file(run, mode, ".npz"), arrays)
    files.write_json(marker, summary)


def figure_inputs(run: Run, fold: Fold) -> str:
    """A digest of everything that figures.npz is made from."""
    sizes = migrate.figure_sizes([PER_DOMAIN, TARGET_IMAGES, MASKS_PER_DOMAIN, PIXEL_SIDE])
    return files.digest([run.checkpoint_digest(), fingerprint(fold.target), PERTURBATION, EXAMPLE_CLASSES, *sizes])


def needs_figures(run: Run, fold: Fold, overwrite: bool) -> bool:
    path = run.folder / "figures.npz"
    if overwrite or not path.exists():
        return True
    return bool(files.read_npz(path)["inputs"] != figure_inputs(run, fold))


def has_damaged_figures(run: Run) -> bool:
    path = run.folder / "figures.npz"
    return path.exists() and not files.is_whole(path)


def figure_features(views: Views) -> dict[str, Tensor]:
    """A batch's shrunk pixels, its pooled features at each stage, its perturbed features and its entropy masks."""
    pooled = {f"stage{stage}": views.plain(stage).float().mean((2, 3)) for stage in range(4)}
    return {
        "pixels": F.adaptive_avg_pool2d(views.x.cpu(), PIXEL_SIDE).flatten(1),
        **pooled,
        "perturbed": views.perturbed_features(**PERTURBATION),
        "mask": views.mask(),
    }


def figure_sample(images: list[CachedImage], target_domain: str) -> tuple[list[CachedImage], np.ndarray]:
    """The first images of each domain, and the rank of each within its domain. `images` is sorted by domain."""
    sample = []
    ranks = []
    for domain, domain_images in groupby(images, lambda image: image.domain):
        count = TARGET_IMAGES if domain == target_domain else PER_DOMAIN
        for rank, image in enumerate(islice(domain_images, count)):
            sample.append(image)
            ranks.append(rank)
    return sample, np.array(ranks)


def class_examples(engine: Engine, images: list[CachedImage], classes: list[str]) -> Outputs:
    """One image for each pair of a domain and one of these classes."""
    examples = {(image.domain, image.label): image for image in images if image.label in classes}
    names = sorted(examples)
    read_pixels = PixelReader([examples[name] for name in names], engine.image_size)
    return {"example_names": np.array(names), "examples": read_pixels(range(len(names)))}


def figure_arrays(engine: Engine, fold: Fold) -> Outputs:
    """What the figures that need a model are drawn from: features of a sample of every domain, and entropy masks."""
    # Sorting by the digest of their content shuffles each domain's images, in the same way every time.
    shuffled = sorted(fold.sources.val + fold.target, key=lambda image: (image.domain, image.content))
    sample, ranks = figure_sample(shuffled, fold.target[0].domain)
    batches = [engine.apply([figure_features], *batch)[0] for batch in engine.stream(sample)]
    features = {}
    for name in batches[0]:
        features[name] = torch.cat([batch[name].cpu() for batch in batches])

    shown = np.flatnonzero(ranks < MASKS_PER_DOMAIN)
    masks = features.pop("mask")[shown]
    like_an_image = torch.empty(0, 0, *sides(engine.image_size))  # only its height and width are read
    features["masks"] = hooks.resize_mask(masks, like_an_image)[:, 0]

    read_pixels = PixelReader(sample, engine.image_size)
    return {
        **{name: protocol.host(values) for name, values in features.items()},
        **class_examples(engine, shuffled, fold.sources.classes[:EXAMPLE_CLASSES]),
        "domains": np.array([image.domain for image in sample]),
        "labels": np.array([image.label for image in sample]),
        "balanced": ranks < PER_DOMAIN,
        "shown": shown,
        "images": read_pixels(shown.tolist()),
    }


def save_figure_arrays(run: Run, fold: Fold, engine: Engine) -> None:
    if engine.trained.family.uncut:
        warn(f"no features and masks are saved for the figures: {engine.trained.family.uncut}")
        return
    origin = {"inputs": figure_inputs(run, fold), "checkpoint": run.checkpoint_digest()}
    files.write_npz(run.folder / "figures.npz", figure_arrays(engine, fold) | origin)


def make_engine(
    run: Run,
    fold: Fold,
    checkpoint: models.Checkpoint,
    methods: list[protocol.Method],
    precision: str,
    device: torch.device,
) -> Engine:
    """The model, with the style bank and the profile if any of the methods needs them."""
    extract = run.command("extract_stats")
    bank = None
    if any(method.needs_bank for method in methods):
        bank = banks.load(run.folder, device, extract)
    profile = None
    if any(method.needs_profile for method in methods):
        profile = profiles.load_profile(run.folder, extract)
    engine = Engine(checkpoint, bank, precision, profile)
    if bank and max(method.deepest for method in methods) >= len(bank.mean):
        print("  The bank ends with the frozen stages, so the sources pass through the others first")
        engine.bank = extract_stats.exact_bank(engine, fold.sources, fold.sources.val).to(device)
    return engine


def tta_job(run: Run, fold: Fold, wanted: list[Mode], figures: bool, args: Namespace) -> None:
    """Evaluate one run in the wanted modes that it still lacks."""
    with files.locked(run.folder):
        pending = outstanding(run, fold, wanted, args)
        device = devices.pick(args.device)
        checkpoint = models.load_checkpoint(run.folder / "model.pth", device)
        # Every result holds the plain model's probabilities too.
        evaluated = [modes.parse("plain")] + [mode for mode, _ in pending]
        methods = {mode.name: mode.method(checkpoint.model) for mode in evaluated}
        engine = make_engine(run, fold, checkpoint, list(methods.values()), args.precision, device)

        if pending:
            default_size = args.batch_size or engine.batch_size
            feeds = {mode.name: Feed(mode.order, mode.settings.get("batch_size", default_size)) for mode in evaluated}
            outputs = predict_all(engine, fold, methods, feeds, run.seed)
            provenance = {"precision": engine.precision, **devices.provenance(device)}
            for mode, settings in pending:
                notes = {
                    "settings": settings,
                    "constant": mode.is_constant(engine.trained),
                    "batch_size": feeds[mode.name].batch_size,
                    **stream_notes(engine, fold, mode, outputs[mode.name], run.seed),
                    **methods[mode.name].notes,
                    **provenance,
                }
                save(run, fold, mode, outputs, notes)
        if figures:
            save_figure_arrays(run, fold, engine)


def plan(selected: list[Run], cache: ImageCache, wanted: list[Mode], args: Namespace) -> dict[Run, jobs.Job]:
    """The job of each run that has images to score."""
    planned = {}
    planned_domains = set()
    planned_methods = set()
    for run in selected:
        run.checkpoint_digest()  # if there is no checkpoint, this names the command that trains one
        fold = open_fold(run, cache)
        if run.test_domain not in planned_domains:
            review_fold(run.test_domain, fold)
        if not fold.target:
            continue

        first_of_method = run.method not in planned_methods
        figures = args.figures and first_of_method and needs_figures(run, fold, args.overwrite)
        if args.overwrite and has_damaged_figures(run):
            figures = True
        pending = outstanding(run, fold, wanted, args)
        work = partial(tta_job, run, fold, wanted, figures, args)
        planned[run] = jobs.Job(run.name, work, run.folder / "tta.log", needed=bool(pending or figures))
        planned_domains.add(run.test_domain)
        planned_methods.add(run.method)
    return planned


def accuracy_line(result: Record) -> str:
    line = f"  {result['mode']:<22} {result['accuracy']:6.1%} (plain {result['plain_accuracy']:.1%})"
    if "source_accuracy" in result:
        sources = ", ".join(f"{name} {value:.1%}" for name, value in result["source_accuracy"].items())
        line += f"  restyled only {result['restyled_accuracy']:.1%}"
        line += f"  per source {result['mean_source_accuracy']:.1%} ({sources})"
    if "admitted_share" in result:
        line += f"  admitted {result['admitted_share']:.1%}"
        if result["admitted_accuracy"] is not None:
            line += f", {result['admitted_accuracy']:.1%} of them right"
    if "auto" in result:
        line += f"  chose {result['auto']['choice']}: {result['auto']['reason']}"
    if result["constant"]:
        line += "  constant*"
    return line


def auroc_line(result: Record) -> str:
    """How well each uncertainty score tells the errors from the right answers."""
    parts = []
    for name, score in result["uncertainty"].items():
        if name == metrics.THESIS_SCORE:
            continue
        auroc = "undefined" if score["auroc"] is None else f"{score['auroc']:.2f}"
        parts.append(f"{name} {auroc}")
    return f"AUROC for errors: {', '.join(parts)}"


def print_results(scored: list[Run], wanted: list[Mode]) -> None:
    any_constant = False
    for run in scored:
        heading = str(run.folder / "tta")
        if run.record()["tuning"] == "pooled":
            heading += " (tuned on pooled folds: the target had a say)"
        print(heading)
        for mode in wanted:
            result = runs.read_summary(result_file(run, mode, ".json"))
            print(accuracy_line(result))
            if result["constant"]:
                any_constant = True
                continue
            print(INDENT + auroc_line(result))
            if result["by_class"]:
                print(INDENT + class_scores.recall_line(result["by_class"]))
                for problem in class_scores.problems(result["by_class"]):
                    warn(f"{run.name} with {mode.name} {problem}")
    if any_constant:
        print(f"* {modes.CONSTANT_NOTE}")


def main(args: Namespace) -> None:
    experiment = selection.open_experiment(args, trained=True)
    wanted = wanted_modes(args)
    cache = selection.open_trained_data(args, experiment)
    selected = selection.trained_runs(args, experiment, cache.dataset)
    # A run without a held-out domain is passed over. If there is no other, open_fold says what to do with it.
    with_target = [run for run in selected if run.test_domain != NO_DOMAIN]
    if with_target and not args.test_domain:
        selected = with_target

    planned = plan(selected, cache, wanted, args)
    if not planned:
        raise UserError("no image is left to score. Hold out a domain that shares nothing with the sources.")
    jobs.run(list(planned.values()), args)
    print_results(list(planned), wanted)


if __name__ == "__main__":
    jobs.script(get_parser, main)
