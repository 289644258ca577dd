"""Evaluate trained models on their held-out domains, saving per-image predictions and a summary per mode.

    python tta.py --mode single_1 --test-domain sketch
    python tta.py --method baseline enin --mode plain all hoper t3a tent single_1+hoper auto
    python tta.py --method enin --mode {hoper,tent}@batch_size={1,8,64}

A mode's settings are the fields of its class in styledg/adapt/. MODE@NAME=VALUE is a variant with files of its own.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from styledg import extract_stats, flags, hooks, models, selection
from styledg.adapt import banks, hoper, metrics, modes, profiles, protocol, restyling
from styledg.adapt.banks import MIXED
from styledg.adapt.engine import Engine
from styledg.adapt.modes import Mode
from styledg.adapt.protocol import Outputs
from styledg.adapt.views import Views
from styledg.data.images import Reading, sides, size_of
from styledg.data.pixel_cache import Fold, ImageCache, PixelReader, fingerprint
from styledg.data.streams import stream_order
from styledg.datasets import NO_DOMAIN
from styledg.runtime import devices, files, jobs, migrate, migrate_code, runs
from styledg.runtime.errors import UserError, warn
from styledg.runtime.runs import Record, Run
from styledg.runtime.settings import Settings
from styledg.training import class_scores

# What --figures keeps.
PER_DOMAIN = 100
TARGET_IMAGES = 300  # for the embeddings before and after HoPer's perturbation
MASKS_PER_DOMAIN = 4
PIXEL_SIDE = 16
EXAMPLE_CLASSES = 12
PERTURBATION = {name: getattr(hoper.HoPer, name) for name in ("stage", "lam", "patch_ratio")}

INPUTS = "checkpoint", "bank", "profile", "target images", "precision"  # of a result, beside its mode's settings


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    flags.add_selection(parser)
    flags.add_exclude(parser, "as in training")
    parser.add_argument("--mode", nargs="+", default=["plain", "all"], help=f"{modes.choices()} (default: plain all)")
    flags.add_mode_settings(parser)
    flags.add_precision(parser)
    parser.add_argument("--figures", action="store_true", help="save features and masks of each method's first run")
    jobs.add_flags(parser)
    return parser


def open_fold(run: Run, cache: ImageCache) -> Fold:
    if run.test_domain not in cache.dataset.domains or run.record()["unlabelled"]:
        predict = runs.command("predict", "--run", str(run.folder), "--images", "FOLDER", "--csv", "FILE")
        raise UserError(f"{run.name} has no labelled held-out domain here to score. For new images run: {predict}")
    sources, trained = selection.sources_of(run, cache), run.record()["settings"]
    return cache.target(run.test_domain, sources, size_of(trained), Reading.of(trained), trained["split"])


def review_fold(name: str, fold: Fold) -> None:
    if fold.unseen_classes:
        warn(f"only {name} has the classes {', '.join(fold.unseen_classes)}: their images count as errors")
    if fold.left_out:
        rest = "" if fold.target else ", which leaves none; if its patients are others, give them ids of their own"
        warn(f"{len(fold.left_out)} images of {name} have a copy or their group in the sources: not scored{rest}")


def result_file(run: Run, mode: Mode, suffix: str) -> Path:
    return run.folder / "tta" / f"{mode.name}{suffix}"


def as_released(marker: Path, mode: Mode, settings: Settings) -> Settings:
    """What to compare a finished result with. One that an earlier release made keeps that release's rule."""
    saved = runs.saved_settings(marker, "Pass --overwrite.")
    reported_as = migrate.mode_name(mode.name, saved)
    if reported_as != mode.name:
        warn(f"{marker} is of an earlier rule, and is reported as {reported_as}. --overwrite takes today's rule.")
        return saved | {name: settings[name] for name in INPUTS if name in saved and name in settings}
    if "code" in saved and migrate_code.code_version(saved["code"], mode.kind) == settings["code"]:
        return settings | {"code": saved["code"]}
    return settings


def outstanding(run: Run, fold: Fold, wanted: list[Mode], args: Namespace) -> list[tuple[Mode, Settings]]:
    """The modes still to evaluate, each with everything that can change its result."""
    inputs = {"checkpoint": run.checkpoint_digest(), "target images": fingerprint(fold.target)}
    bank = {"bank": run.bank_digest()} if any(mode.kind.needs_bank for mode in wanted) else {}
    todo = []
    for mode in wanted:
        settings = {**mode.recorded, "precision": args.precision, **inputs, **(bank if mode.kind.needs_bank else {})}
        if mode.kind.needs_profile and (profile := run.folder / runs.PROFILE).exists():
            settings["profile"] = files.file_digest(profile)
        marker = result_file(run, mode, ".json")
        expected = as_released(marker, mode, settings) if marker.exists() and not args.overwrite else settings
        if runs.needs_work(marker, expected, args.overwrite, result_file(run, mode, ".npz")):
            todo.append((mode, settings))
    return todo


def predict_all(
    engine: Engine, fold: Fold, methods: Mapping[str, protocol.Method], sizes: Mapping[str, int], seed: int
) -> dict[str, Outputs]:
    """Each mode's outputs in the target's file order. Modes with one batch size share a pass."""
    order, outputs = stream_order([image.content for image in fold.target], seed), dict[str, Outputs]()
    for size in dict.fromkeys(sizes.values()):
        own = {name: method for name, method in methods.items() if sizes[name] == size}
        varied = any(method.reads_views for method in own.values())
        outputs |= protocol.drive(engine, own, engine.stream([fold.target[row] for row in order], size, varied))
    return {name: {key: values[np.argsort(order)] for key, values in own.items()} for name, own in outputs.items()}


def save(run: Run, fold: Fold, mode: Mode, outputs: dict[str, Outputs], notes: Mapping[str, Any]) -> None:
    classes = fold.sources.classes + fold.unseen_classes
    index = {name: number for number, name in enumerate(classes)}
    arrays = outputs[mode.name] | {
        "paths": np.array([image.path for image in fold.target]),
        "labels": np.array([index[image.label] for image in fold.target]),
        "classes": np.array(classes),
        "plain_probs": outputs["plain"]["probs"],
    }
    if "source_probs" in arrays:
        arrays["source_probs"] = arrays["source_probs"].swapaxes(0, 1)
    mixed = "source_probs" in arrays and len(arrays["source_probs"]) > len(fold.sources.domains)
    trained_on = {image.content for image in fold.sources.train + fold.sources.val}
    by_variance = mode.kind is restyling.StyleTTA and len(fold.sources.domains) > 1
    summary = {
        "format": files.FORMAT,
        "mode": mode.name,
        "uncertainty_score": "summed_variance" if by_variance else "one_minus_top",
        **metrics.summarise(arrays, fold.sources.domains + [MIXED] * mixed),
        "by_class": class_scores.by_class(arrays["probs"].argmax(1), arrays["labels"], classes),
        "left_out": fold.left_out,
        "skipped": fold.skipped,
        "unseen_classes": fold.unseen_classes,
        "copies_of_source_files": [image.path for image in fold.target if image.content in trained_on],
    }
    result_file(run, mode, ".json").unlink(missing_ok=True)
    files.write_npz(result_file(run, mode, ".npz"), arrays)
    files.write_json(result_file(run, mode, ".json"), {**summary, **notes})


def needs_figures(run: Run, fold: Fold, overwrite: bool = False) -> str | None:
    """What figures.npz has to be made from, unless it is."""
    sizes = migrate.figure_sizes([PER_DOMAIN, TARGET_IMAGES, MASKS_PER_DOMAIN, PIXEL_SIDE])
    inputs = files.digest([run.checkpoint_digest(), fingerprint(fold.target), PERTURBATION, EXAMPLE_CLASSES, *sizes])
    path = run.folder / "figures.npz"
    return None if path.exists() and not overwrite and files.read_npz(path)["inputs"] == inputs else inputs


def figure_arrays(engine: Engine, fold: Fold) -> Outputs:
    """What the figures that need a model are drawn from: features of a sample of every domain, and entropy masks."""

    def look(views: Views) -> dict[str, Tensor]:
        pooled = {f"stage{stage}": views.plain(stage).float().mean((2, 3)) for stage in range(4)}
        pixels = F.adaptive_avg_pool2d(views.x.cpu(), PIXEL_SIDE).flatten(1)
        return {"pixels": pixels, **pooled, "perturbed": views.perturbed_features(**PERTURBATION), "mask": views.mask()}

    shuffled = sorted(fold.sources.val + fold.target, key=lambda image: (image.domain, image.content))
    most = {fold.target[0].domain: TARGET_IMAGES}
    by_domain = groupby(shuffled, lambda image: image.domain)
    ranked = [pair for name, own in by_domain for pair in zip(range(most.get(name, PER_DOMAIN)), own)]
    rank, sample = np.array([k for k, _ in ranked]), [image for _, image in ranked]
    looks = [engine.apply([look], *batch)[0] for batch in engine.stream(sample)]
    arrays = {name: torch.cat([one[name].cpu() for one in looks]) for name in looks[0]}
    shown = np.flatnonzero(rank < MASKS_PER_DOMAIN)
    arrays["masks"] = hooks.resize_mask(arrays.pop("mask")[shown], torch.empty(0, 0, *sides(engine.image_size)))[:, 0]
    cells = {(one.domain, one.label): one for one in shuffled if one.label in fold.sources.classes[:EXAMPLE_CLASSES]}
    return {name: protocol.host(values) for name, values in arrays.items()} | {
        "example_names": np.array(sorted(cells)),
        "examples": PixelReader([cells[key] for key in sorted(cells)], engine.image_size)(range(len(cells))),
        "domains": np.array([image.domain for image in sample]),
        "labels": np.array([image.label for image in sample]),
        "balanced": rank < PER_DOMAIN,
        "shown": shown,
        "images": PixelReader(sample, engine.image_size)(shown.tolist()),
    }


def tta_job(run: Run, fold: Fold, wanted: list[Mode], figures: bool, args: Namespace) -> None:
    with files.locked(run.folder):
        todo = outstanding(run, fold, wanted, args)
        device = devices.pick(args.device)
        extract = run.command("extract_stats")
        checkpoint = models.load_checkpoint(run.folder / "model.pth", device)
        evaluated = [modes.parse("plain"), *(mode for mode, _ in todo)]
        methods = {mode.name: mode.method(checkpoint.model) for mode in evaluated}
        bank = banks.load(run.folder, device, extract) if any(one.needs_bank for one in methods.values()) else None
        profile = profiles.load_profile(run.folder, extract) if any(m.needs_profile for m in methods.values()) else None
        engine = Engine(checkpoint, bank, args.precision, profile)
        if bank and max(method.deepest for method in methods.values()) >= len(bank.mean):
            print("  The bank ends with the frozen stages, so the sources pass through the others first")
            engine.bank = extract_stats.exact_bank(engine, fold.sources, fold.sources.val).to(device)
        if todo:
            sizes = {m.name: m.settings.get("batch_size", args.batch_size or engine.batch_size) for m in evaluated}
            outputs = predict_all(engine, fold, methods, sizes, run.seed)
            made = {"precision": engine.precision, **devices.provenance(device)}
            for mode, settings in todo:
                own = {"settings": settings, "constant": mode.is_constant(engine.trained), **methods[mode.name].notes}
                save(run, fold, mode, outputs, own | made)
        if figures and engine.trained.family.uncut:
            warn(f"no features and masks are saved for the figures: {engine.trained.family.uncut}")
        elif figures:
            origin = {"inputs": needs_figures(run, fold, overwrite=True), "checkpoint": run.checkpoint_digest()}
            files.write_npz(run.folder / "figures.npz", figure_arrays(engine, fold) | origin)


def summary_line(result: Record) -> str:
    line = f"  {result['mode']:<22} {result['accuracy']:6.1%} (plain {result['plain_accuracy']:.1%})"
    if "source_accuracy" in result:
        sources = ", ".join(f"{name} {value:.1%}" for name, value in result["source_accuracy"].items())
        line += f"  restyled only {result['restyled_accuracy']:.1%}"
        line += f"  per source {result['mean_source_accuracy']:.1%} ({sources})"
    if "admitted_share" in result:
        right = result["admitted_accuracy"]
        line += f"  admitted {result['admitted_share']:.1%}" + ("" if right is None else f", {right:.1%} of them right")
    if "auto" in result:
        line += f"  chose {result['auto']['choice']}: {result['auto']['reason']}"
    if result["constant"]:
        return f"{line}  constant*"
    scores = {name: score["auroc"] for name, score in result["uncertainty"].items() if name != metrics.THESIS_SCORE}
    aurocs = ", ".join(f"{name} {'undefined' if value is None else f'{value:.2f}'}" for name, value in scores.items())
    return f"{line}\n{'':<26}AUROC for errors: {aurocs}"


def main(args: Namespace) -> None:
    experiment = selection.open_experiment(args, trained=True)
    wanted = flags.chosen_modes(args.mode, args)
    cache = selection.open_trained_data(args, experiment)
    selected = selection.trained_runs(args, experiment, cache.dataset)
    if not args.test_domain:
        selected = [run for run in selected if run.test_domain != NO_DOMAIN] or selected
    todo, reviewed, illustrated = [], set(), set()
    for run in list(selected):
        run.checkpoint_digest()  # names the command to run if there is none
        fold = open_fold(run, cache)
        if run.test_domain not in reviewed:
            review_fold(run.test_domain, fold)
        if not fold.target:
            selected.remove(run)
            continue
        figures = args.figures and run.method not in illustrated and bool(needs_figures(run, fold, args.overwrite))
        if args.overwrite and (saved := run.folder / "figures.npz").exists():
            figures |= not files.is_whole(saved)
        reviewed.add(run.test_domain)
        illustrated.add(run.method)
        work, needed = partial(tta_job, run, fold, wanted, figures, args), outstanding(run, fold, wanted, args)
        todo.append(jobs.Job(run.name, work, run.folder / "tta.log", bool(needed or figures)))
    if not selected:
        raise UserError("no image is left to score. Hold out a domain that shares nothing with the sources.")
    jobs.run(todo, args)
    constant = False
    for run in selected:
        pooled = run.record()["tuning"] == "pooled"
        print(run.folder / "tta", *["(tuned on pooled folds: the target had a say)"] * pooled)
        for mode in wanted:
            result = runs.read_summary(result_file(run, mode, ".json"))
            print(summary_line(result))
            if (scores := result["by_class"]) and not result["constant"]:
                print(f"{'':<26}{class_scores.recall_line(scores)}")
                for problem in class_scores.problems(scores):
                    warn(f"{run.name} with {mode.name} {problem}")
            constant |= result["constant"]
    if constant:
        print(f"* {modes.CONSTANT_NOTE}")


if __name__ == "__main__":
    jobs.script(get_parser, main)
