"""Train segmentation models on one domain and score them on another (InPer's Table 3).

    python segment.py --source GTA5 --target Cityscapes --classes cityscapes --method baseline enin --seed 0
    python segment.py --source CamVid/day --target CamVid/dusk --classes camvid --mode plain single_0
    python segment.py --source CamVid/day --classes camvid --images new_site --masks masks --mode single_0

A folder holds Cityscapes' leftImg8bit/ and gtFine/, or images/ and labels/ with matching names, as GTA5 does.
"""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Literal

import torch

from styledg import flags, hooks, models, selection
from styledg.adapt import banks, for_segmentation
from styledg.backbones import weight_files
from styledg.data.pixel_cache import cache_folder
from styledg.hooks import NotNegative, Positive
from styledg.runtime import devices, files, jobs, runs
from styledg.runtime.errors import UserError, progress, some
from styledg.runtime.settings import BelowOne, Count, Precision, Settings, changed, make_method, natural, of_method
from styledg.training import checkpoints, class_scores, learning, optimisers, segmentation
from styledg.training.segmentation import Classes, DeepLab, Frames, read_image, read_label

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
    poly_horizon: Annotated[float, lambda value: value >= 1, "1 or more"] = 1.5625  # the rate would reach 0 at 31,250
    precision: Precision = "auto"
    # The random draws start afresh after each save, so these two change the weights too.
    saves: Count = 20  # a run saves its state so many times,
    save_every: Count = 500  # and at least after so many iterations


PRESETS = {
    "inper": Recipe(),
    # Ours, for two cores.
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
METHOD_CHANGES: dict[str, Settings] = {}  # as at the top of train.py
MODES = {"plain": None, **{f"single_{stage}": stage for stage in range(4)}}
SCORES = {"mIoU": "miou", "mAcc": "macc"}


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("--source", type=Path, metavar="DIR", help="to train on (Cityscapes: its train split)")
    add("--target", type=Path, metavar="DIR", help="to score on (Cityscapes: its val split)")
    add("--classes", help="cityscapes (raw ids, GTA5's too), camvid, or a file with a class per line")
    add("--method", nargs="+", metavar="NAME", help="those of train.py that act on maps or pixels (default: baseline)")
    add("--mode", nargs="+", choices=MODES, default=[], help="scored beside plain: restyle stage K toward the source")
    add("--seed", nargs="+", type=natural, default=SEEDS, help=f"(default: {SEEDS[0]})")
    add("--preset", choices=PRESETS, help="(default: inper with a GPU, else cpu)")
    add("--out", type=Path, default=Path("runs"), help="where runs go (default: runs)")
    add("--iterations", type=int, help="the schedule is scaled to it (default: the preset's)")
    add("--images", type=Path, metavar="DIR", help="images without labels, for which masks are written")
    add("--masks", type=Path, metavar="DIR", help="where they go; a --mode restyles")
    add("--run", type=Path, help="the run folder that writes them (default: the one trained from --source)")
    flags.add_model(parser, "segment.py")
    flags.add_device(parser)
    jobs.add_flags(parser)
    return parser


def make_learner(recipe: Recipe, method: hooks.Method, classes: Classes, device: torch.device) -> learning.Learner:
    model = DeepLab(recipe.backbone, len(classes.names), recipe.output_stride, recipe.aspp_rates)
    model.initialise(recipe.weights)
    model.freeze(None, batch_norm=recipe.freeze_batch_norm)
    groups = optimisers.parameter_groups(models.place(model, device), recipe.lr, recipe.head_lr_scale)
    optimizer = optimisers.make_optimizer(
        recipe.optimizer, groups, recipe.weight_decay, recipe.momentum, precision=recipe.precision
    )
    horizon = round(recipe.iterations * recipe.poly_horizon)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, horizon, recipe.poly_power)
    return learning.Learner(model, method, optimizer, schedule, recipe.precision)


@dataclass(frozen=True)
class Job(jobs.TrainAndScore):
    recipe: Recipe
    classes: Classes
    source: Frames
    target: Frames

    outputs = "segment.json", "examples.npz"

    def scoring_settings(self, mode: str) -> Settings:
        return self.settings | super().scoring_settings(mode)

    def train(self, args: Namespace) -> None:
        device = devices.pick(args.device)
        recipe = self.recipe
        seed = self.settings["seed"]
        count = len(self.source.pairs)
        torch.manual_seed(seed)
        learner = make_learner(recipe, make_method(self.settings["method"], METHOD_CHANGES), self.classes, device)
        history = (learner.resume(self.folder, self.settings) or {"history": []})["history"]
        if done := history[-1]["iteration"] if history else 0:
            print(f"  going on after iteration {done}")
        needed, generator = recipe.iterations * recipe.batch_size, torch.Generator().manual_seed(seed)
        order = torch.cat([torch.randperm(count, generator=generator) for _ in range(-(-needed // count))])
        batches = self.source.batches(order[:needed].view(recipe.iterations, -1).tolist()[done:], device)
        stretch = max(1, min(recipe.iterations // recipe.saves, recipe.save_every))
        total, start = torch.zeros((), device=device), time.perf_counter()
        learner.model.train()
        bar = progress(batches, "training", recipe.iterations, initial=done)
        for iteration, (x, labels) in enumerate(bar, done + 1):
            torch.manual_seed(runs.derived_seed(seed, "iteration", iteration))
            total += learner.step(segmentation.in_parts(x, labels, recipe.accumulate), segmentation.pixel_loss)
            learner.schedule.step()
            if iteration % learning.CHECK_EVERY == 0:
                bar.set_postfix(loss=learning.finite(total) / (iteration - done), refresh=False)
            if iteration % stretch == 0 or iteration == recipe.iterations:
                loss, seconds = learning.finite(total) / (iteration - done), time.perf_counter() - start
                history.append({"iteration": iteration, "loss": loss, "seconds": seconds})
                learner.save(self.folder, self.settings, {"history": history})
                total, start, done = torch.zeros_like(total), time.perf_counter(), iteration
        content = {"model": checkpoints.weights_on_host(learner.model), "classes": self.classes.names}
        made = checkpoints.save_run(
            self.folder, content, self.settings, learner.precision, device, {"history": history}
        )
        with torch.no_grad():  # so that the folder can restyle without its source
            bank = for_segmentation.source_bank(segmentation.load(self.folder, device), self.source, device)
        banks.save(bank, self.folder, {"checkpoint": made["checkpoint"]}, {"precision": "fp32"})

    def score(self, modes: list[str], args: Namespace) -> None:
        device = devices.pick(args.device)
        precision = devices.precision(self.recipe.precision, device, training=False)
        made = {"precision": precision, **devices.provenance(device)}
        model = segmentation.load(self.folder, device)
        bank = None
        with torch.no_grad(), devices.autocast(device, precision):
            if modes != ["plain"]:
                extract = partial(for_segmentation.source_bank, model, self.source, device)
                bank = banks.kept(self.folder, extract, False, device, made)
            results = for_segmentation.evaluate(model, self.target, [MODES[mode] for mode in modes], bank, device)
        for mode, (confusion, examples) in zip(modes, results):
            scores = class_scores.segmentation_scores(confusion, self.classes.names)
            files.write_npz(self.results(mode)[1], examples)
            details = {"n": len(self.target.pairs), "confusion": confusion.tolist()}
            self.save_result(mode, scores | details | made)
            print(f"  {mode}: mIoU {scores['miou']:.1%}, mAcc {scores['macc']:.1%}")


def write_summary(folder: Path, shared: Settings, target: Frames, caveats: list[str]) -> None:
    """Of every current result in the folder that has the `shared` settings, and its method's present ones."""
    import pandas as pd

    from styledg.report import figures, render, tables

    results, others = [], []
    for path in sorted(
        folder.glob("*/seed*/**/segment.json"), key=lambda at: (at.parts[len(folder.parts)], len(at.parts), at)
    ):
        result, trained = files.read_json(path), folder.joinpath(*path.relative_to(folder).parts[:2], "train.json")
        like = shared | of_method(make_method(result["method"], METHOD_CHANGES))
        like["checkpoint"] = trained.exists() and files.read_json(trained)["checkpoint"]
        if runs.differences(result["settings"], result["settings"] | like):
            others.append(path.parent.relative_to(folder).as_posix())
        else:
            results.append(result | {"folder": path.parent})
    frame, names = pd.DataFrame(results), target.classes.names
    notes = caveats + [f"Left out, as made with other settings or data: {some(others)}."] * bool(others)
    title = f"{folder.parent.name}, preset {folder.name}, {len(target.pairs)} target images"
    table = tables.save_scores(frame, folder / "segmentation", title, ["method", "mode"], SCORES, notes)
    by_class = [pd.DataFrame(list(own["iou"]), dtype=float) for _, own in frame.groupby(["method", "mode"], sort=False)]
    rows = [[k, *(tables.over_seeds(own[[k]].dropna(), column=k) for own in by_class)] for k in names]
    header = ["class", *(f"{method}/{mode}" for method, mode, *_ in table.rows)]
    render.save(render.Table("per_class", f"IoU: {title}", header, rows, table.notes), folder)

    shown = frame[frame["mode"] == "plain"].drop_duplicates("method")
    examples = {row.method: files.read_npz(row.folder / "examples.npz") for row in shown.itertuples()}
    pairs = [target.pairs[int(index)] for index in next(iter(examples.values()))]
    truth = [read_label(pair.label, target.classes) for pair in pairs]
    images = [read_image(pair.image, label.shape[::-1]) for pair, label in zip(pairs, truth)]
    maps = {"truth": truth} | {method: list(saved.values()) for method, saved in examples.items()}
    figures.save(figures.segmentations(images, maps, names), folder, "predictions")


def experiment(args: Namespace) -> list[Job]:
    preset = args.preset or ("inper" if selection.has_gpu(args) else "cpu")
    print(f"Preset {preset}" + " - not the paper's recipe; for that pass --preset inper on a GPU" * (preset == "cpu"))
    start, classes = PRESETS[preset], segmentation.read_classes(args.classes)
    recipe = changed(start, weight_files.with_weights(flags.recipe_changes(args), start.backbone, start.weights))
    methods = {name: make_method(name, METHOD_CHANGES) for name in selection.method_names(args)}
    if recipe.batch_size % recipe.accumulate:
        raise UserError(f"accumulate must divide the batch size, {recipe.batch_size}. Change one of them.")
    if recipe.accumulate == recipe.batch_size > 1 and list(methods) != ["baseline"]:
        raise UserError("a part of one image has no partner to take a style from. Lower accumulate.")
    if unfit := [name for name, method in methods.items() if isinstance(method, hooks.EmbeddingMethod)]:
        raise UserError(f"{unfit[0]} needs one embedding per image. Pass a --method that acts on maps, such as enin.")
    # A wrong network is refused before any image is read, and nodes may be offline.
    tried = recipe if jobs.elsewhere(args) else replace(recipe, weights="none")
    make_learner(tried, hooks.Method(), classes, torch.device("cpu"))
    for data in filter(None, [args.source, args.target]):
        selection.refuse_output_in(data, args.out, "--out")
    source = segmentation.check(segmentation.find_pairs(args.source, "train"), classes, cache_folder(args.out))
    absent = [name for k, name in enumerate(classes.names) if k not in source.present]
    if absent and Path(args.classes).is_file():
        fix = f"Number it as the masks do, with lines such as `255 {absent[0]}`, or remove it."
        raise UserError(f"no label of {args.source} shows {some(absent)}, of {args.classes}. {fix}")
    pairs = segmentation.find_pairs(args.target, "val") if args.target else []
    seen = set(source.contents)
    unseen = [pair for pair in pairs if files.file_digest(pair.image) not in seen]
    if pairs and not unseen:
        raise UserError(f"every image of {args.target} is a source image too. Pass another --target.")
    notes = [f"{len(pairs) - len(unseen)} target images are source images too, and are not scored."] * (pairs != unseen)
    target = segmentation.check(unseen, classes, cache_folder(args.out)) if pairs else source
    print(f"{len(source.pairs)} source and {len(unseen)} target pairs, {len(classes.names)} classes")
    name = f"{args.source.resolve().name}_to_{args.target.resolve().name if pairs else 'none'}"
    shared = asdict(recipe) | {"weights": weight_files.weights_identity(recipe.weights), "source": source.fingerprint}
    shared["classes"] = files.digest([classes.names, source.classes.index_of])
    modes = dict.fromkeys(["plain", *args.mode] if pairs else [], {"target": target.fingerprint})
    trained_on = Frames(source.pairs, source.classes, recipe.train_size, recipe.train_size)
    scored_on, folder = Frames(unseen, target.classes, recipe.test_size, None), args.out / "segment" / name / preset
    planned = []
    for (name, method), seed in product(methods.items(), dict.fromkeys(args.seed)):
        settings = shared | of_method(method) | {"method": name, "seed": seed}
        planned.append(Job(folder, f"{name}/seed{seed}", settings, modes, recipe, classes, trained_on, scored_on))
    jobs.run([job.job(args, "segment.log") for job in planned], args)
    if pairs:
        with files.locked(folder):
            write_summary(folder, shared | modes["plain"], scored_on, notes)
    return planned


def main(args: Namespace) -> None:
    if not (args.run and args.images) and not (args.source and args.classes and (args.target or args.images)):
        raise UserError(
            "pass --source, --classes and --target to score, or --images and --masks with --run or --source."
        )
    if args.images or args.masks:
        if not (args.images and args.masks) or max(len(args.mode), len(args.seed), len(args.method or ())) > 1:
            raise UserError("masks need --images and --masks, and come from one --method, --seed and --mode.")
        selection.refuse_output_in(args.images, args.masks, "--masks")
    run = args.run or experiment(args)[0].folder
    if args.images:
        runs.need_model(run)
        with torch.no_grad():
            stage = MODES[next(iter(args.mode), "plain")]
            for_segmentation.write_masks(run, args.images, args.masks, stage, devices.pick(args.device), args.overwrite)


if __name__ == "__main__":
    jobs.script(get_parser, main)
