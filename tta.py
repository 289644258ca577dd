"""Evaluate trained models on their held-out domains, saving per-image predictions and a summary per mode.

    python tta.py --mode single_1 --test-domain sketch
    python tta.py --method baseline enin --mode plain all hoper t3a tent single_1+hoper auto
    python tta.py --method enin --mode {hoper,tent}@batch_size={1,8,64}

A mode's settings are the fields of its class in styledg/adapt/. MODE@NAME=VALUE is a variant with files of its own.

The thesis's modes are `StyleTTA` in adapt/restyling.py. It asks `Views.restyled_features` in adapt/views.py (Eq. 16
and 17), which calls `hooks.Restyler` (Eq. 12). InPer's is `HoPer` in adapt/hoper.py. adapt/metrics.py scores them.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch

from styledg import models
from styledg.adapt import banks, cost, figure_arrays, metrics, modes, profiles, protocol
from styledg.adapt.banks import MIXED
from styledg.adapt.engine import Engine
from styledg.adapt.modes import Mode
from styledg.adapt.orders import Order
from styledg.adapt.protocol import Outputs, Traced
from styledg.data.folds import Fold
from styledg.data.pixel_cache import PixelReader
from styledg.experiment import flags, printing, scoring, selection
from styledg.runtime import devices, files, jobs, runs, tracing
from styledg.runtime.runs import Record, Run
from styledg.runtime.settings import natural
from styledg.training import class_scores

DEFAULT_MODES = ["plain", "all"]  # all: the thesis's eleven


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    flags.add_selection(parser)
    flags.add_exclude(parser, "as in training")
    parser.add_argument(
        "--mode",
        nargs="+",
        default=DEFAULT_MODES,
        help=f"the modes to evaluate: {modes.choices()} (default: {' '.join(DEFAULT_MODES)})",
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


class Feed(NamedTuple):
    """How a mode gets the target's images. Modes with the same feed share a pass."""

    order: Order
    batch_size: int


def stream_rows(fold: Fold, order: Order, seed: int) -> list[int]:
    return order.rows([image.content for image in fold.target], [image.label for image in fold.target], seed)


def predict_all(
    engine: Engine, fold: Fold, methods: Mapping[str, Traced], feeds: Mapping[str, Feed], seed: int
) -> dict[str, Outputs]:
    """Each mode's outputs in the target's file order."""
    outputs = {}
    for feed in dict.fromkeys(feeds.values()):
        rows = stream_rows(fold, feed.order, seed)
        sharing = {name: method for name, method in methods.items() if feeds[name] == feed}
        batches = engine.stream([fold.target[row] for row in rows], feed.batch_size)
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
    by_variance = mode.kind.ranks_by_variance and len(fold.sources.domains) > 1
    summary = {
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
    marker = run.result(mode.name, ".json")
    marker.unlink(missing_ok=True)  # an old summary must never stand beside new arrays
    files.write_npz(run.result(mode.name, ".npz"), arrays)
    files.write_json(marker, runs.provenance() | summary)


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
        engine.bank = engine.exact_bank(fold.sources.by_domain, fold.sources.val).to(device)
    return engine


def tta_job(
    run: Run,
    fold: Fold,
    wanted: list[Mode],
    figures: bool,
    precision: str,
    batch_size: int | None,
    options: jobs.Options,
) -> None:
    """Evaluate one run in the wanted modes that it still lacks."""
    with files.locked(run.folder), tracing.recording() as shared:
        tracing.include([*fold.sources.code.items(), *fold.code.items()])
        pending = scoring.outstanding(run, fold, wanted, precision, options.overwrite)
        device = devices.pick(options.device)
        checkpoint = models.load_checkpoint(run.folder / "model.pth", device)
        # Every result holds the plain model's probabilities too.
        evaluated = [modes.parse("plain")] + [mode for mode, _ in pending]
        methods = {mode.name: Traced(partial(mode.method, checkpoint.model)) for mode in evaluated}
        engine = make_engine(run, fold, checkpoint, [traced.method for traced in methods.values()], precision, device)

        default_size = batch_size or engine.batch_size
        feeds = {mode.name: Feed(mode.order, mode.settings.get("batch_size", default_size)) for mode in evaluated}
        outputs = predict_all(engine, fold, methods, feeds, run.seed) if pending else {}
        for mode, settings in pending:
            with tracing.recording(shared | methods["plain"].trace | methods[mode.name].trace):
                notes = {
                    "settings": settings,
                    "constant": mode.is_constant(engine.trained),
                    "batch_size": feeds[mode.name].batch_size,
                    **stream_notes(engine, fold, mode, outputs[mode.name], run.seed),
                    **methods[mode.name].method.notes,
                    "precision": engine.precision,
                    **devices.provenance(device),
                }
                save(run, fold, mode, outputs, notes)
        if figures:
            figure_arrays.save(run, fold, engine)


def load_modes(names: list[str]) -> None:
    """The modes that are fitted to a whole site lie in site/, which the papers' modes do without."""
    if any(name.lower().partition("@")[0] in modes.OF_A_SITE for name in names):
        import_module("styledg.site.unlabelled.auto")


def main(args: Namespace) -> None:
    load_modes(args.mode)
    experiment = selection.open_experiment(args, trained=True)
    wanted = scoring.wanted_modes(args)
    cache = selection.open_trained_data(args, experiment)
    planned = scoring.plan(selection.trained_runs(args, experiment, cache.dataset), cache, wanted, tta_job, args)
    jobs.run(list(planned.values()), args)
    printing.print_results(list(planned), wanted)


if __name__ == "__main__":
    jobs.script(get_parser, main)
