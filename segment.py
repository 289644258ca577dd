"""Train segmentation models on one domain and score them on another (InPer's Table 3).

    python segment.py --source GTA5 --target Cityscapes --classes cityscapes --method baseline enin --seed 0
    python segment.py --source CamVid/day --target CamVid/dusk --classes camvid --mode plain single_0

A folder holds Cityscapes' leftImg8bit/ and gtFine/, or images/ and labels/ with matching names, as GTA5 does.
"""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import flags
import recipes
from loading import selection
from loading.image_cache import cache_folder
from plumbing import arguments, files, jobs, runs
from plumbing.errors import UserError, warn
from plumbing.records import Settings
from recipes import SegmentRecipe
from segmentation import label_maps
from segmentation.label_maps import Checked, Classes

PRESETS = {
    # DSU's set-up, which InPer follows.
    "inper": SegmentRecipe(
        backbone="resnet101",
        weights="IMAGENET1K_V1",
        output_stride=8,
        aspp_rates=[6, 12, 18, 24],
        freeze_batch_norm=True,
        train_size=[1280, 720],
        test_size=[1024, 512],
        iterations=20_000,
        batch_size=8,
        accumulate=1,  # a batch passes through the model in this many parts, which needs that much less memory
        optimizer="sgd",
        lr=5e-4,
        head_lr_scale=10.0,
        momentum=0.9,  # beta1 for adam and adamw
        weight_decay=5e-4,
        poly_power=0.9,
        poly_horizon=1.5625,  # the rate would reach zero after this many times the iterations: 31,250
        precision="auto",
    ),
    # Ours, for two cores.
    "cpu": SegmentRecipe(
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
        momentum=0.9,
        weight_decay=0.05,
        poly_power=0.9,
        poly_horizon=1.0,
        precision="auto",
    ),
}
SEEDS = [42]

# Changes to the training methods, as at the top of train.py.
METHOD_CHANGES: dict[str, Settings] = {"padain": {}, "mixstyle": {}, "dsu": {}, "enin": {}, "efdmix": {}}
METHODS = recipes.MethodTable(METHOD_CHANGES)
MODES = {"plain": None, **{f"single_{stage}": stage for stage in range(4)}}


@dataclass(frozen=True)
class SegmentRun:
    folder: Path
    recipe: SegmentRecipe
    method: str
    seed: int
    classes: Classes
    source: Checked
    target: Checked

    def shared_settings(self) -> Settings:
        """What the runs in one table have in common."""
        data = {"classes": files.digest([self.classes.names, self.classes.index_of]), "source": self.source.fingerprint}
        return recipes.recorded(self.recipe) | {"weights": recipes.weights_identity(self.recipe.weights)} | data

    def settings(self) -> Settings:
        return expected_settings(self.shared_settings(), self.method) | {"method": self.method, "seed": self.seed}

    def scoring_settings(self) -> Settings:
        checkpoint = files.file_digest(self.folder / "model.pth")
        return self.settings() | {"checkpoint": checkpoint, "target": self.target.fingerprint}

    def result_folder(self, mode: str) -> Path:
        return self.folder if mode == "plain" else self.folder / mode

    def needs_training(self, overwrite: bool) -> bool:
        return runs.needs_work(self.folder / "train.json", self.settings(), overwrite, self.folder / "model.pth")

    def unscored(self, modes: list[str], overwrite: bool) -> list[str]:
        settings, folders = self.scoring_settings(), {mode: self.result_folder(mode) for mode in modes}
        return [
            m
            for m, f in folders.items()
            if runs.needs_work(f / "segment.json", settings, overwrite, f / "examples.npz")
        ]


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("--source", type=Path, required=True, metavar="DIR", help="to train on (Cityscapes: its train split)")
    add("--target", type=Path, required=True, metavar="DIR", help="to score on (Cityscapes: its val split)")
    add("--classes", required=True, help="cityscapes (raw ids, GTA5's too), camvid, or a file with a class per line")
    add(
        "--method",
        nargs="+",
        metavar="NAME",
        help=f"{', '.join(METHOD_CHANGES)}, or their variants (default: baseline)",
    )
    add("--mode", nargs="+", choices=MODES, default=[], help="scored beside plain: restyle stage K toward the source")
    add("--seed", nargs="+", type=arguments.seed, default=SEEDS, help=f"(default: {SEEDS[0]})")
    add("--preset", choices=PRESETS, help="(default: inper with a GPU, else cpu)")
    add("--out", type=Path, default=Path("runs"), help="where runs go (default: runs)")
    add("--iterations", type=int, help="the schedule is scaled to it (default: the preset's)")
    add("--batch-size", type=int)
    add("--lr", type=float)
    flags.add_model(parser, "segment.py")
    flags.add_device(parser)
    jobs.add_flags(parser)
    return parser


def train(run: SegmentRun, args: Namespace) -> None:
    import torch

    from optimisation import checkpoints
    from optimisation.learner import weights_on_host
    from plumbing import devices
    from segmentation import fit_and_score

    device, recipe, settings = devices.pick(args.device), run.recipe, run.settings()
    torch.manual_seed(run.seed)
    method = recipes.make_method(run.method, recipes.method_settings(run.method, METHODS))
    learner = fit_and_score.make_learner(recipe, method, run.classes, device)
    frames = fit_and_score.Frames(run.source.pairs, run.classes, recipe.train_size, recipe.train_size)
    history = fit_and_score.fit(learner, recipe, frames, run.folder, settings, args.overwrite)
    content = {"model": weights_on_host(learner.model), "classes": run.classes.names}
    saved = checkpoints.save_model(run.folder, content, settings, learner.precision, device)
    checkpoints.mark_done(run.folder, {**saved, "history": history})


def score(run: SegmentRun, modes: list[str], args: Namespace) -> None:
    import torch

    import banks
    import metrics
    from plumbing import devices
    from segmentation import fit_and_score

    device, recipe, settings = devices.pick(args.device), run.recipe, run.scoring_settings()
    precision = devices.precision(recipe.precision, device, training=False)
    made = {"precision": precision, **devices.provenance(device)}
    model, bank = fit_and_score.load(run.folder, recipe, run.classes, device), None
    with torch.no_grad(), devices.autocast(device, precision):
        if modes != ["plain"]:
            of_bank = {"checkpoint": settings["checkpoint"]}
            if runs.needs_work(run.folder / "bank.json", of_bank, args.overwrite, run.folder / "bank.pth"):
                source = fit_and_score.Frames(run.source.pairs, run.classes, recipe.train_size, recipe.train_size)
                banks.save(fit_and_score.source_bank(model, source, device), run.folder, of_bank, made)
            bank = banks.load(run.folder, device, "the same command")
        target = fit_and_score.Frames(run.target.pairs, run.classes, recipe.test_size, None)
        results = fit_and_score.evaluate(model, target, [MODES[mode] for mode in modes], bank, device)
    for mode, (confusion, examples) in zip(modes, results):
        scores = metrics.segmentation_scores(confusion, run.classes.names)
        names = {"format": files.FORMAT, "method": run.method, "mode": mode, "seed": run.seed}
        files.write_npz(run.result_folder(mode) / "examples.npz", examples)
        details = {"settings": settings, **made, "confusion": confusion.tolist()}
        files.write_json(
            run.result_folder(mode) / "segment.json", {**names, **scores, "n": len(run.target.pairs), **details}
        )
        print(f"  {mode}: mIoU {scores['miou']:.1%}, mAcc {scores['macc']:.1%}", flush=True)


def segment_job(run: SegmentRun, modes: list[str], args: Namespace) -> None:
    with files.locked(run.folder):
        if run.needs_training(args.overwrite):
            train(run, args)
        if unscored := run.unscored(modes, args.overwrite):
            score(run, unscored, args)


def expected_settings(shared: Settings, method: str) -> Settings:
    return shared | recipes.recorded_method_settings(method, METHODS)


def main() -> None:
    args = get_parser().parse_args()
    preset = args.preset or ("inper" if selection.has_gpu(args) else "cpu")
    note = " - not the paper's recipe; for that pass --preset inper on a GPU" if preset == "cpu" else ""
    print(f"Preset {preset}{note}")
    changes = flags.recipe_changes(args, ["iterations", "batch_size", "lr"])
    recipe, classes = recipes.with_changes(PRESETS[preset], changes), label_maps.read_classes(args.classes)
    if recipe.backbone not in recipes.BACKBONES:
        raise UserError(f"DeepLab needs a backbone that can be dilated. Choose from: {', '.join(recipes.BACKBONES)}.")
    if recipe.batch_size % recipe.accumulate:
        raise UserError(f"accumulate must divide the batch size, {recipe.batch_size}. Change one of them.")
    if recipe.accumulate == recipe.batch_size > 1 and selection.method_names(args) != ["baseline"]:
        raise UserError("a part of one image has no partner to take a style from. Lower accumulate.")
    for method in selection.method_names(args):  # a wrong one is refused before any image is read
        recipes.method_settings(method, METHODS)
        if recipes.reads_embeddings(method):
            raise UserError(f"{method} needs one embedding per image. Choose from: {', '.join(METHOD_CHANGES)}.")
    folder = args.out / "segment" / f"{args.source.resolve().name}_to_{args.target.resolve().name}" / preset
    for data in (args.source, args.target):
        selection.refuse_output_in(data, args.out, "--out")
    source, target = (
        label_maps.check(pairs, classes, cache_folder(args.out))
        for pairs in [label_maps.find_pairs(args.source, "train"), label_maps.find_pairs(args.target, "val")]
    )
    print(f"{len(source.pairs)} source and {len(target.pairs)} target pairs, {len(classes.names)} classes")
    notes = []
    if copies := len(set(source.contents) & set(target.contents)):
        notes.append(f"{copies} target images are also source images, so the score is not that of an unseen domain.")
        warn(notes[-1])
    modes = list(dict.fromkeys(["plain", *args.mode]))
    planned = [
        SegmentRun(folder / method / f"seed{seed}", recipe, method, seed, classes, source, target)
        for method in selection.method_names(args)
        for seed in dict.fromkeys(args.seed)
    ]
    todo = [
        jobs.Job(f"{run.method}/seed{run.seed}", partial(segment_job, run, modes, args), run.folder / "segment.log")
        for run in planned
        if run.needs_training(args.overwrite) or run.unscored(modes, args.overwrite)
    ]
    if todo and jobs.elsewhere(args):  # nodes may be offline
        import models

        models.Backbone(recipe.backbone).initialise(recipe.weights)
    jobs.run(todo, args, len(planned) - len(todo))

    from segmentation import summary

    with files.locked(folder):
        like = planned[0].shared_settings() | {"target": target.fingerprint}
        summary.write(folder, partial(expected_settings, like), target, classes, notes)


if __name__ == "__main__":
    jobs.script(main)
