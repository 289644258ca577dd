"""Train segmentation models on one domain and score them on another (InPer's Table 3).

    python segment.py --source GTA5 --target Cityscapes --classes cityscapes --method baseline enin --seed 0
    python segment.py --source CamVid/day --target CamVid/dusk --classes camvid --mode plain single_0
    python segment.py --source CamVid/day --classes camvid --images new_site --masks masks --mode single_0

A folder holds Cityscapes' leftImg8bit/ and gtFine/, or images/ and labels/ with matching names, as GTA5 does.
"""

import math
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import torch

from styledg import hooks, models
from styledg.adapt import banks
from styledg.backbones.weights import weight_files
from styledg.data.folds import cache_folder
from styledg.experiment import flags, selection
from styledg.hooks import NotNegative, Positive
from styledg.runtime import devices, files, jobs, runs, tracing
from styledg.runtime.errors import UserError, progress, some
from styledg.runtime.runs import Record
from styledg.runtime.settings import (
    BelowOne,
    Count,
    Precision,
    Settings,
    changed,
    make_method,
    method_of,
    natural,
    of_method,
)
from styledg.tasks import scored_jobs
from styledg.tasks.segmentation import deeplab, frames, scoring
from styledg.tasks.segmentation.deeplab import DeepLab
from styledg.tasks.segmentation.frames import Checked, Classes, Frames, read_image, read_label
from styledg.training import checkpoints, class_scores, learning, optimisers

if TYPE_CHECKING:
    import pandas as pd

Frame = Annotated[Sequence[int], lambda sides: len(sides) == 2 and min(sides) > 0, "WIDTH,HEIGHT"]
Rates = Annotated[Sequence[int], lambda rates: rates and min(rates) > 0, "rates such as 6,12,18,24"]


@dataclass(frozen=True)
class Recipe:
    """DSU's set-up, which InPer follows."""

    backbone: str = "resnet101"
    weights: str = "IMAGENET1K_V1"
    output_stride: Literal[8, 16, 32] = 8
    aspp_rates: Rates = (6, 12, 18, 24)
    freeze_batch_norm: bool = True
    train_size: Frame = (1280, 720)
    test_size: Frame = (1024, 512)
    iterations: Count = 20_000
    batch_size: Count = 8
    accumulate: Count = 1  # a batch passes through the model in this many parts, which needs that much less memory
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: Positive = 5e-4
    head_lr_scale: Positive = 10.0
    momentum: BelowOne = 0.9  # beta1 for adam and adamw
    weight_decay: NotNegative = 5e-4
    poly_power: NotNegative = 0.9
    # The rate would reach 0 after this multiple of the iterations, which is at iteration 31,250 here.
    poly_horizon: Annotated[float, lambda value: value >= 1, "1 or more"] = 1.5625
    precision: Precision = "auto"
    # The random draws start afresh after each save, so these two change the weights too.
    saves: Count = 20  # how many times a run saves its state
    save_every: Count = 500  # the most iterations between two saves


PRESETS = {
    "inper": Recipe(),
    # This recipe is ours, and is small enough for two cores.
    "cpu": Recipe(
        backbone="resnet18",
        weights="timm/{backbone}.a1_in1k",
        output_stride=16,
        aspp_rates=[1, 2, 4, 6],
        freeze_batch_norm=False,
        train_size=[256, 192],
        test_size=[256, 192],
        iterations=250,
        batch_size=4,
        optimizer="adamw",
        lr=1e-3,
        head_lr_scale=1.0,
        weight_decay=0.05,
        poly_horizon=1.0,
    ),
}
SEEDS = [42]
METHOD_CHANGES: dict[str, Settings] = {}  # changes to each method's settings, as at the top of train.py
# The stage that each mode restyles.
MODES = {"plain": None, "single_0": 0, "single_1": 1, "single_2": 2, "single_3": 3}
# The headings of the summary table, and their keys in segment.json.
SCORES = {"mIoU": "miou", "mAcc": "macc"}


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("--source", type=Path, metavar="DIR", help="the folder to train on (of Cityscapes, its train split)")
    add("--target", type=Path, metavar="DIR", help="the folder to score on (of Cityscapes, its val split)")
    add(
        "--classes",
        help="the classes: cityscapes (its raw ids, which GTA5 uses too), camvid, or a file with one class per line",
    )
    add(
        "--method",
        nargs="+",
        metavar="NAME",
        help="training methods of train.py that act on maps or pixels (default: baseline)",
    )
    add(
        "--mode",
        nargs="+",
        choices=MODES,
        default=[],
        help="modes to score beside plain; single_K restyles stage K toward the source",
    )
    add("--seed", nargs="+", type=natural, default=SEEDS, help=f"the seeds of the runs (default: {SEEDS[0]})")
    add("--preset", choices=PRESETS, help="the recipe to start from (default: inper with a GPU, else cpu)")
    add("--out", type=Path, default=Path("runs"), help="where runs go (default: runs)")
    add("--iterations", type=int, help="training steps; the schedule is scaled to them (default: the preset's)")
    add("--images", type=Path, metavar="DIR", help="images without labels, for which masks are written")
    add("--masks", type=Path, metavar="DIR", help="where the masks go; with a --mode, the images are restyled")
    add("--run", type=Path, help="the run whose model makes the masks (default: the one trained from --source)")
    flags.add_model(parser, "segment.py")
    flags.add_device(parser)
    jobs.add_flags(parser)
    return parser


def make_learner(recipe: Recipe, method: hooks.Method, classes: Classes, device: torch.device) -> learning.Learner:
    model = DeepLab(recipe.backbone, len(classes.names), recipe.output_stride, recipe.aspp_rates)
    model.initialise(recipe.weights)
    model.freeze(None, batch_norm=recipe.freeze_batch_norm)
    placed = models.place(model, device)
    groups = optimisers.parameter_groups(placed, recipe.lr, recipe.head_lr_scale)
    optimizer = optimisers.make_optimizer(
        recipe.optimizer, groups, recipe.weight_decay, recipe.momentum, precision=recipe.precision
    )
    horizon = round(recipe.iterations * recipe.poly_horizon)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, horizon, recipe.poly_power)
    return learning.Learner(model, method, optimizer, schedule, recipe.precision)


@dataclass(frozen=True)
class Job(scored_jobs.TrainAndScore):
    """Train one method with one seed on the source, and score it on the target."""

    recipe: Recipe
    source: Checked
    target: Checked

    outputs = ("segment.json", "examples.npz")

    @property
    def training_frames(self) -> Frames:
        tracing.include(self.source.code.items())
        return Frames(self.source.pairs, self.source.classes, self.recipe.train_size, self.recipe.train_size)

    @property
    def test_frames(self) -> Frames:
        tracing.include(self.target.code.items())
        return Frames(self.target.pairs, self.target.classes, self.recipe.test_size, label_size=None)

    def scoring_settings(self, mode: str) -> Settings:
        return self.settings | super().scoring_settings(mode)

    def train(self, options: jobs.Options) -> None:
        device = devices.pick(options.device)
        torch.manual_seed(self.settings["seed"])
        method = method_of(self.settings)
        learner = make_learner(self.recipe, method, self.source.classes, device)
        history = self.run_iterations(learner, device)

        content = {"model": checkpoints.weights_on_host(learner.model), "classes": self.source.classes.names}
        record = checkpoints.save_run(
            self.folder, content, self.settings, learner.precision, device, {"history": history}
        )
        # The bank is saved now, so that the folder can restyle without its source.
        with torch.no_grad():
            bank = scoring.source_bank(deeplab.load(self.folder, device), self.training_frames, device)
        banks.save(bank, self.folder, {"checkpoint": record["checkpoint"]}, {"precision": "fp32"})

    def batch_rows(self) -> list[list[int]]:
        """The source images of each iteration, as indices. Each pass over the source has an order of its own."""
        count = len(self.source.pairs)
        needed = self.recipe.iterations * self.recipe.batch_size
        passes = math.ceil(needed / count)
        generator = torch.Generator().manual_seed(self.settings["seed"])
        order = torch.cat([torch.randperm(count, generator=generator) for _ in range(passes)])
        return order[:needed].view(self.recipe.iterations, -1).tolist()

    def run_iterations(self, learner: learning.Learner, device: torch.device) -> list[Record]:
        """Train on from the last saved state. Returns the history, which has one entry for each save."""
        recipe = self.recipe
        state = learner.resume(self.folder, self.settings)
        history = state["history"] if state else []
        last_saved = history[-1]["iteration"] if history else 0
        if last_saved:
            print(f"  going on after iteration {last_saved}")
        batches = self.training_frames.batches(self.batch_rows()[last_saved:], device)
        save_interval = max(1, min(recipe.iterations // recipe.saves, recipe.save_every))

        loss_sum = torch.zeros((), device=device)  # since the last save
        start = time.perf_counter()
        learner.model.train()
        bar = progress(batches, "training", recipe.iterations, initial=last_saved)
        for iteration, (x, labels) in enumerate(bar, last_saved + 1):
            torch.manual_seed(devices.derived_seed(self.settings["seed"], "iteration", iteration))
            loss_sum += learner.step(deeplab.in_parts(x, labels, recipe.accumulate), deeplab.pixel_loss)
            learner.schedule.step()
            steps = iteration - last_saved
            if iteration % learning.CHECK_EVERY == 0:
                bar.set_postfix(loss=learning.finite(loss_sum) / steps, refresh=False)
            if iteration % save_interval == 0 or iteration == recipe.iterations:
                loss = learning.finite(loss_sum) / steps
                seconds = time.perf_counter() - start
                history.append({"iteration": iteration, "loss": loss, "seconds": seconds})
                learner.save(self.folder, self.settings, {"history": history})
                loss_sum = torch.zeros_like(loss_sum)
                start = time.perf_counter()
                last_saved = iteration
        return history

    def score(self, modes: list[str], options: jobs.Options) -> None:
        device = devices.pick(options.device)
        precision = devices.precision(self.recipe.precision, device, cpu_may_round=False)
        provenance = {"precision": precision, **devices.provenance(device)}
        model = deeplab.load(self.folder, device)
        stages = [MODES[mode] for mode in modes]
        bank = None
        with torch.no_grad(), devices.autocast(device, precision):
            if modes != ["plain"]:
                extract = partial(scoring.source_bank, model, self.training_frames, device)
                bank = banks.kept(self.folder, extract, False, device, provenance)
            results = scoring.evaluate(model, self.test_frames, stages, bank, device)

        for mode, (confusion, examples) in zip(modes, results):
            scores = class_scores.segmentation_scores(confusion, self.source.classes.names)
            _, examples_path = self.results(mode)
            files.write_npz(examples_path, examples)
            details = {"n": len(self.target.pairs), "confusion": confusion.tolist()}
            self.save_result(mode, scores | details | provenance)
            print(f"  {mode}: mIoU {scores['miou']:.1%}, mAcc {scores['macc']:.1%}")


def is_current(result: Record, run: Path, shared: Settings) -> bool:
    """Whether a result has the `shared` settings, its method's present settings, and the run's present checkpoint."""
    method = make_method(result["method"], METHOD_CHANGES)
    expected = result["settings"] | shared | of_method(method)
    if not (run / "train.json").exists():
        return False
    trained = files.read_json(run / "train.json")
    expected["checkpoint"] = trained["checkpoint"]
    return not (runs.changes(result, expected) or runs.edits(result) or runs.edits(trained))


def read_results(folder: Path, shared: Settings) -> tuple[list[Record], list[str]]:
    """The current results in an experiment's folder, and the folders of the stale ones."""
    # A result is METHOD/seedN/segment.json for plain, and METHOD/seedN/MODE/segment.json for any other mode.
    paths = [path.relative_to(folder) for path in folder.glob("*/seed*/**/segment.json")]
    paths.sort(key=lambda path: (path.parts[0], len(path.parts), path))  # by method, with plain first
    current = []
    stale = []
    for path in paths:
        result = files.read_json(folder / path)
        method_folder, seed_folder = path.parts[:2]
        if is_current(result, folder / method_folder / seed_folder, shared):
            current.append(result | {"folder": folder / path.parent})
        else:
            stale.append(path.parent.as_posix())
    return current, stale


def draw_predictions(frame: "pd.DataFrame", folder: Path, target: Checked) -> None:
    """Save a few target images beside their labels and each method's plain prediction."""
    from styledg.report import figures

    shown = frame[frame["mode"] == "plain"].drop_duplicates("method")
    examples = {row.method: files.read_npz(row.folder / "examples.npz") for row in shown.itertuples()}
    # The keys of examples.npz are the indices of its images, and every method has the same ones.
    indices = next(iter(examples.values())).keys()
    pairs = [target.pairs[int(index)] for index in indices]
    truth = [read_label(pair, target.classes) for pair in pairs]
    images = []
    for pair, label in zip(pairs, truth):
        height, width = label.shape
        images.append(read_image(pair, (width, height)))
    maps = {"truth": truth}
    for method, predictions in examples.items():
        maps[method] = list(predictions.values())
    figures.save(figures.segmentations(images, maps, target.classes.names), folder, "predictions")


def write_summary(folder: Path, shared: Settings, target: Checked, caveats: list[str]) -> None:
    """Summarise every current result in the folder, also those that earlier commands made."""
    import pandas as pd

    from styledg.report import tables

    results, stale = read_results(folder, shared)
    notes = list(caveats)
    if stale:
        notes.append(f"Left out, as made with other settings, data or code: {some(stale)}.")
    frame = pd.DataFrame(results)
    title = f"{folder.parent.name}, preset {folder.name}, {len(target.pairs)} target images"
    tables.save_scores(frame, folder / "segmentation", title, ["method", "mode"], SCORES, notes)
    draw_predictions(frame, folder, target)


def chosen_preset(args: Namespace) -> str:
    preset = args.preset
    if not preset:
        preset = "inper" if selection.has_gpu(args) else "cpu"
    if preset == "cpu":
        print("Preset cpu - not the paper's recipe; for that pass --preset inper on a GPU")
    else:
        print(f"Preset {preset}")
    return preset


def check_training(recipe: Recipe, methods: dict[str, hooks.Method], classes: Classes, args: Namespace) -> None:
    """Refuse a wrong recipe, method or network before any image is read."""
    if recipe.batch_size % recipe.accumulate:
        raise UserError(f"accumulate must divide the batch size, {recipe.batch_size}. Change one of them.")
    split_into_single_images = recipe.batch_size > 1 and recipe.accumulate == recipe.batch_size
    if split_into_single_images and list(methods) != ["baseline"]:
        raise UserError("a part of one image has no partner to take a style from. Lower accumulate.")
    for name, method in methods.items():
        if isinstance(method, hooks.EmbeddingMethod):
            raise UserError(f"{name} needs one embedding per image. Pass a --method that acts on maps, such as enin.")
    # The weights are fetched now only for jobs that run elsewhere, since a cluster's nodes may be offline.
    trial = recipe if jobs.elsewhere(args) else replace(recipe, weights="none")
    make_learner(trial, hooks.Method(), classes, torch.device("cpu"))


@tracing.recording()
def open_source(args: Namespace, classes: Classes) -> Checked:
    """The source's pairs. Every class of a user's own list must occur in its labels."""
    source = frames.check(frames.find_pairs(args.source, "train"), classes, cache_folder(args.out))
    absent = [name for index, name in enumerate(classes.names) if index not in source.present]
    if absent and Path(args.classes).is_file():
        fix = f"Number it as the masks do, with lines such as `255 {absent[0]}`, or remove it."
        raise UserError(f"no label of {args.source} shows {some(absent)}, of {args.classes}. {fix}")
    return source


@tracing.recording()
def open_target(args: Namespace, classes: Classes, source: Checked) -> tuple[Checked, list[str]]:
    """The target's pairs whose image is not a source image too, and a note for the tables if any is left out."""
    pairs = frames.find_pairs(args.target, "val")
    source_contents = set(source.contents)
    unseen = [pair for pair in pairs if files.file_digest(pair.image) not in source_contents]
    if not unseen:
        raise UserError(f"every image of {args.target} is a source image too. Pass another --target.")
    notes = []
    if len(unseen) < len(pairs):
        notes.append(f"{len(pairs) - len(unseen)} target images are source images too, and are not scored.")
    return frames.check(unseen, classes, cache_folder(args.out)), notes


def experiment(args: Namespace) -> list[Job]:
    """Train every method with every seed, score them if there is a target, and return their jobs."""
    preset = chosen_preset(args)
    classes = frames.read_classes(args.classes)
    defaults = PRESETS[preset]
    changes = weight_files.with_weights(flags.recipe_changes(args), defaults.backbone, defaults.weights)
    recipe = changed(defaults, changes)
    methods = {name: make_method(name, METHOD_CHANGES) for name in selection.method_names(args)}
    check_training(recipe, methods, classes, args)

    selection.refuse_output_in(args.source, args.out, "--out")
    if args.target:
        selection.refuse_output_in(args.target, args.out, "--out")
    source = open_source(args, classes)
    if args.target:
        target, notes = open_target(args, classes, source)
        target_name = args.target.resolve().name
        modes = {mode: {"target": target.fingerprint} for mode in ["plain", *args.mode]}
    else:  # the model is trained only to write masks
        target = source
        target_name = "none"
        modes = {}
    scored = len(target.pairs) if args.target else 0
    print(f"{len(source.pairs)} source and {scored} target pairs, {len(classes.names)} classes")

    folder = args.out / "segment" / f"{args.source.resolve().name}_to_{target_name}" / preset
    shared = asdict(recipe) | {
        "weights": weight_files.weights_identity(recipe.weights),
        "source": source.fingerprint,
        "classes": files.digest([classes.names, source.classes.index_of]),
    }
    planned = []
    for name, method in methods.items():
        for seed in dict.fromkeys(args.seed):
            settings = shared | of_method(method) | {"method": name, "seed": seed}
            planned.append(Job(folder, f"{name}/seed{seed}", settings, modes, list(changes), recipe, source, target))

    jobs.run([job.job(jobs.options(args), "segment.log") for job in planned], args)
    if args.target:
        with files.locked(folder):
            write_summary(folder, shared | modes["plain"], target, notes)
    return planned


def check_flags(args: Namespace) -> None:
    uses_a_run = args.run and args.images
    trains = args.source and args.classes and (args.target or args.images)
    if not uses_a_run and not trains:
        raise UserError(
            "pass --source, --classes and --target to score, or --images and --masks with --run or --source."
        )
    if args.run and args.target:
        raise UserError("--run only writes masks, and scores nothing. To score --target, pass --source in its place.")
    if args.images or args.masks:
        names_several = len(args.mode) > 1 or len(args.seed) > 1 or len(args.method or ()) > 1
        if not (args.images and args.masks) or names_several:
            raise UserError("masks need --images and --masks, and come from one --method, --seed and --mode.")
        selection.refuse_output_in(args.images, args.masks, "--masks")


def main(args: Namespace) -> None:
    check_flags(args)
    run = args.run
    if not run:
        planned = experiment(args)
        run = planned[0].folder
    if args.images:
        runs.need_model(run)
        mode = args.mode[0] if args.mode else "plain"
        device = devices.pick(args.device)
        with torch.no_grad():
            scoring.write_masks(run, args.images, args.masks, MODES[mode], device, args.overwrite)


if __name__ == "__main__":
    jobs.script(get_parser, main)
