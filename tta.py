"""Evaluate trained models on their held-out domains, saving per-image predictions and a summary per mode.

    python tta.py --mode single_1 --test-domain sketch
    python tta.py --method baseline enin --mode plain all hoper t3a tent single_1+hoper auto
    python tta.py --method enin --mode {hoper,tent}@batch_size={1,8,64}

The modes' settings stand at the top of modes.py. MODE@NAME=VALUE is a variant with files of its own.
"""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

import flags
import metrics
import modes
from datasets import NO_DOMAIN, class_list
from loading import selection, splits
from loading.image_cache import CachedImage, ImageCache, SourceData, fingerprint
from loading.images import Reading, Size
from modes import Mode
from plumbing import files, jobs, runs
from plumbing.errors import UserError, some, warn
from plumbing.records import ModeNotes, Settings, Summary
from plumbing.runs import Run
from reporting import diagnosis

if TYPE_CHECKING:
    from adapt import Engine, Outputs


@dataclass(frozen=True)
class Fold:
    sources: SourceData
    target: list[CachedImage]
    skipped: dict[str, str]
    size: Size
    in_source_groups: int = 0  # target images whose patient, slide or video the sources also have

    @property
    def unseen_classes(self) -> list[str]:
        return class_list({image.label for image in self.target} - set(self.sources.classes))

    @property
    def copies(self) -> list[str]:
        """Target files that are, byte for byte, also source files."""
        seen = {image.content for image in self.sources.train + self.sources.val}
        return [image.path for image in self.target if image.content in seen]


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    flags.add_selection(parser)
    flags.add_exclude(parser, "as in training")
    parser.add_argument("--mode", nargs="+", default=["plain", "all"], help=f"{modes.CHOICES} (default: plain all)")
    modes.add_flags(parser)
    parser.add_argument("--figures", action="store_true", help="save features and masks of each method's first run")
    jobs.add_flags(parser)
    return parser


def open_fold(run: Run, cache: ImageCache) -> Fold:
    if run.test_domain not in cache.dataset.domains:
        predict = runs.command("predict", "--run", str(run.folder), "--images", "FOLDER", "--csv", "FILE")
        raise UserError(f"{run.name} has no held-out domain in this data set to score. For new images run: {predict}")
    sources, size = selection.sources_of(run, cache)
    target, skipped = cache.domain(run.test_domain, size, Reading.of(run.record()["settings"]))
    shared = splits.shared(sources.train + sources.val, target, cache.dataset.groups)
    return Fold(sources, target, skipped, size, len(shared))


def review_fold(name: str, fold: Fold) -> None:
    if fold.unseen_classes:
        warn(f"only {name} has the classes {', '.join(fold.unseen_classes)}: their images count as errors")
    if copies := fold.copies:
        warn(f"{len(copies)} files of {name} are also in the source domains, which flatters its score: {some(copies)}")
    if fold.in_source_groups:
        warn(f"{fold.in_source_groups} images of {name} belong to groups that the sources have too, which flatters it")
    if len(fold.sources.domains) == 1:
        warn(modes.ONE_SOURCE_NOTE)


def result_file(run: Run, mode: Mode, suffix: str) -> Path:
    return run.folder / "tta" / f"{mode.name}{suffix}"


def rename_first_auto(run: Run, wanted: list[Mode]) -> None:
    """The first release's results give way to the new `auto`'s, and are kept as auto_v1's."""
    for mode in wanted:
        names = {mode.name, mode.name.replace("auto_v1", "auto", 1)}
        for marker in (run.folder / "tta" / f"{name}.json" for name in names if name.startswith("auto")):
            if not marker.exists() or (mode.kind == "auto_v1" and marker.stem == mode.name):
                continue
            with suppress(UserError):  # a damaged one is reported when its own mode is asked for
                summary = runs.read_summary(marker)
                if (name := modes.saved_name(marker.stem, summary["settings"])) != marker.stem:
                    with files.locked(run.folder):
                        if (arrays := marker.with_suffix(".npz")).exists():
                            arrays.replace(marker.with_name(f"{name}.npz"))
                        files.write_json(marker.with_name(f"{name}.json"), {**summary, "mode": name})
                        marker.unlink(missing_ok=True)
                    print(f"{marker} was made by the rule that is now called auto_v1, and is kept under that name")


def outstanding(run: Run, fold: Fold, wanted: list[Mode], args: Namespace) -> list[tuple[Mode, Settings]]:
    """The modes still to evaluate, each with everything that can change its result."""
    inputs = {"checkpoint": run.checkpoint_digest(), "target images": fingerprint(fold.target)}
    bank = {"bank": run.bank_digest()} if any(mode.needs_bank for mode in wanted) else {}
    todo = []
    for mode in wanted:
        settings = {**mode.settings, "precision": args.precision, **inputs, **(bank if mode.needs_bank else {})}
        if "anchors" in mode.settings and (profile := run.folder / runs.PROFILE).exists():
            settings["profile"] = files.file_digest(profile)
        if runs.needs_work(result_file(run, mode, ".json"), settings, args.overwrite, result_file(run, mode, ".npz")):
            todo.append((mode, settings))
    return todo


def predict_all(
    engine: "Engine", fold: Fold, wanted: list[Mode], seed: int, batch_size: int | None
) -> tuple[dict[str, "Outputs"], dict[str, ModeNotes]]:
    """Each mode's outputs in the target's file order, and its notes. Modes with one batch size share a pass."""
    import torch

    import adapt
    from adaptation import evidence
    from adaptation.site_modes import SiteMethod
    from loading.batches import Batches

    order = torch.tensor(adapt.stream_order([image.content for image in fold.target], seed))
    batches = Batches(fold.target, fold.size, engine.device)
    stored = engine.frozen_outputs(fold.target)
    batch_size = batch_size or engine.batch_size
    methods = {mode.name: adapt.build(mode, engine) for mode in wanted}
    sites = {name: own for name, own in methods.items() if isinstance(own, SiteMethod)}
    notes = {
        name: own.prepare(lambda: (x for x, _ in batches(order, batch_size)))
        for name, own in methods.items()
        if name not in sites
    }
    groups = defaultdict(list)
    for mode in wanted:
        groups[mode.settings.get("batch_size", batch_size)].append(mode.name)
    outputs: dict[str, Outputs] = defaultdict(dict)
    seen = defaultdict(list)

    def keep(name: str, rows: torch.Tensor, arrays: "Outputs") -> None:
        adapt.check_finite(arrays["probs"], name)
        for key, values in arrays.items():
            if key not in outputs[name]:
                outputs[name][key] = np.empty((len(order), *values.shape[1:]), values.dtype)
            outputs[name][key][rows.numpy()] = values

    for size, names in groups.items():
        stream = zip(batches(order, size), order.split(size))
        calls = [sites[name].look if name in sites else methods[name] for name in names]
        for (pixels, _), rows in tqdm(stream, some(names, 2), -(-len(order) // size), leave=False, disable=None):
            for name, found in zip(names, engine.apply(calls, pixels, stored(rows))):
                if name in sites:
                    seen[name].append(found)
                else:
                    keep(name, rows, found)
    for name, site in sites.items():  # these classify once they have seen the whole target
        whole = evidence.joined(seen.pop(name))
        notes[name] = site.fit(whole)
        keep(name, order, site.classify(whole))
    return outputs, notes


def save(run: Run, fold: Fold, mode: Mode, outputs: dict[str, "Outputs"], notes: Mapping[str, Any]) -> None:
    from banks import MIXED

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
    by_variance = mode.kind == "style" and len(fold.sources.domains) > 1
    summary = {
        "format": files.FORMAT,
        "mode": mode.name,
        "constant": mode.constant,
        "uncertainty_score": "summed_variance" if by_variance else "one_minus_top",
        **metrics.summarise(arrays, fold.sources.domains + [MIXED] * mixed),
        "by_class": metrics.by_class(arrays["probs"].argmax(1), arrays["labels"], classes),
        "in_source_groups": fold.in_source_groups,
        "skipped": fold.skipped,
        "unseen_classes": fold.unseen_classes,
        "copies_of_source_files": fold.copies,
    }
    result_file(run, mode, ".json").unlink(missing_ok=True)
    files.write_npz(result_file(run, mode, ".npz"), arrays)
    files.write_json(result_file(run, mode, ".json"), {**summary, **notes})


def needs_figures(run: Run, fold: Fold, overwrite: bool = False) -> str | None:
    """What figures.npz has to be made from, unless it is."""
    inputs = files.digest([run.checkpoint_digest(), fingerprint(fold.target), modes.PERTURBATION])
    path = run.folder / "figures.npz"
    return None if path.exists() and not overwrite and files.read_npz(path)["inputs"] == inputs else inputs


def tta_job(run: Run, fold: Fold, wanted: list[Mode], figures: bool, args: Namespace) -> None:
    import adapt
    import banks
    import models
    from adaptation import embeddings, evidence
    from plumbing import devices

    with files.locked(run.folder):
        todo = outstanding(run, fold, wanted, args)
        device = devices.pick(args.device)
        checkpoint = models.load_checkpoint(run.folder / "model.pth", device)
        for mode, _ in todo:
            adapt.method_class(mode).check(checkpoint.model, mode)
        needs_bank = any(mode.needs_bank for mode, _ in todo)
        extract = run.command("extract_stats")
        bank = banks.load_if_any(run.folder, device, extract, checkpoint.model) if needs_bank else None
        profile = evidence.load(run.folder, extract) if any("anchors" in mode.settings for mode, _ in todo) else None
        engine = adapt.Engine(checkpoint, bank, args.precision, profile)
        if todo:
            evaluated = {mode.name: mode for mode in [modes.parse("plain"), *(mode for mode, _ in todo)]}
            outputs, notes = predict_all(engine, fold, list(evaluated.values()), run.seed, args.batch_size)
            provenance = {"precision": engine.precision, **devices.provenance(device)}
            for mode, settings in todo:
                own = {"settings": settings, "constant": adapt.is_constant(mode, engine.trained), **notes[mode.name]}
                save(run, fold, mode, outputs, own | provenance)
        if figures and engine.trained.family.uncut:
            warn(f"no features and masks are saved for the figures: {engine.trained.family.uncut}")
        elif figures:
            arrays = embeddings.collect(engine, fold.sources.val, fold.target, fold.size)
            origin = {"inputs": needs_figures(run, fold, overwrite=True), "checkpoint": run.checkpoint_digest()}
            files.write_npz(run.folder / "figures.npz", arrays | origin)


def summary_line(result: Summary) -> str:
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


def main() -> None:
    args = get_parser().parse_args()
    experiment = selection.open_experiment(args)
    wanted = modes.from_flags(args.mode, args)
    cache = selection.open_trained_data(args, experiment)
    selected = selection.trained_runs(args, experiment, cache.dataset)
    if not args.test_domain:
        selected = [run for run in selected if run.test_domain != NO_DOMAIN] or selected
    todo, reviewed, illustrated = [], set(), set()
    for run in selected:
        run.checkpoint_digest()  # names the command to run if there is none
        fold = open_fold(run, cache)
        rename_first_auto(run, wanted)
        if run.test_domain not in reviewed:
            review_fold(run.test_domain, fold)
        figures = args.figures and run.method not in illustrated and bool(needs_figures(run, fold, args.overwrite))
        if args.overwrite and (saved := run.folder / "figures.npz").exists():
            figures |= not files.is_whole(saved)
        reviewed.add(run.test_domain)
        illustrated.add(run.method)
        if outstanding(run, fold, wanted, args) or figures:
            todo.append(jobs.Job(run.name, partial(tta_job, run, fold, wanted, figures, args), run.folder / "tta.log"))
    jobs.run(todo, args, len(selected) - len(todo))
    constant = False
    for run in selected:
        print(run.folder / "tta")
        for mode in wanted:
            result = runs.read_summary(result_file(run, mode, ".json"))
            print(summary_line(result), flush=True)
            if (scores := result.get("by_class")) and not result["constant"]:
                print(f"{'':<26}{diagnosis.recall_line(scores)}", flush=True)
                if collapsed := diagnosis.collapse(scores):
                    warn(f"{run.name} with {mode.name} {collapsed}")
            constant |= result["constant"]
    if constant:
        print(f"* {modes.CONSTANT_NOTE}")


if __name__ == "__main__":
    jobs.script(main)
