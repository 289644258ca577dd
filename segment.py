"""Train segmentation models on one domain and score them on another (InPer's Table 3).

    python segment.py --source GTA5 --target Cityscapes --classes cityscapes --method baseline enin --seed 0
    python segment.py --source CamVid/day --target CamVid/dusk --classes camvid --mode plain single_0

A folder holds Cityscapes' leftImg8bit/ and gtFine/, or images/ and labels/ with matching names, as GTA5 does.
"""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import files
import flags
import jobs
import recipes
import runs
import segment_data
from errors import warn
from image_cache import cache_folder
from recipes import SegmentRecipe
from segment_data import Checked, Classes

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

# Arguments of the classes in hooks.py; train.py explains them.
METHODS: dict[str, dict[str, Any]] = {
    "baseline": {},
    "padain": {"sites": [-1, 0, 1, 2], "p": 0.05},
    "mixstyle": {"sites": [0, 1, 2], "p": 0.5, "alpha": 0.1},
    "dsu": {"sites": [-1, 0, 1, 2, 3], "p": 0.5},
    "enin": {"sites": [0, 1], "p": 0.5, "alpha": 0.1, "patch_ratio": 0.25, "upper_share": 0.5, "mask_term": True},
}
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

    def shared_settings(self) -> dict[str, Any]:
        """What the runs in one table have in common."""
        data = {"classes": files.digest([self.classes.names, self.classes.index_of]), "source": self.source.fingerprint}
        return recipes.recorded(self.recipe) | {"weights": recipes.weights_identity(self.recipe.weights)} | data

    def settings(self) -> dict[str, Any]:
        return expected_settings(self.shared_settings(), self.method) | {"method": self.method, "seed": self.seed}

    def scoring_settings(self) -> dict[str, Any]:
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
    add("--method", nargs="+", metavar="NAME", help=f"{', '.join(METHODS)}, or their variants (default: baseline)")
    add("--mode", nargs="+", choices=MODES, default=[], help="scored beside plain: restyle stage K toward the source")
    add("--seed", nargs="+", type=flags.natural, default=SEEDS, help=f"(default: {SEEDS[0]})")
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

    import devices
    import hooks
    import segmentation
    from learner import RESUME, weights_on_host

    device, recipe, settings = devices.pick(args.device), run.recipe, run.settings()
    torch.manual_seed(run.seed)
    method = hooks.METHODS[recipes.split_variant(run.method)[0]](**flags.method_settings(run.method, METHODS))
    learner = segmentation.make_learner(recipe, method, run.classes, device)
    frames = segmentation.Frames(run.source.pairs, run.classes, recipe.train_size, recipe.train_size)
    history = segmentation.fit(learner, recipe, frames, run.folder, settings, args.overwrite)
    (run.folder / "train.json").unlink(missing_ok=True)
    checkpoint = {"model": weights_on_host(learner.model), "classes": run.classes.names, "config": settings}
    files.write_pth(run.folder / "model.pth", {"format": files.FORMAT, **checkpoint})
    record = {"settings": settings, "checkpoint": files.file_digest(run.folder / "model.pth"), "history": history}
    made = {"precision": learner.precision, **runs.provenance(devices.describe(device))}
    files.write_json(run.folder / "train.json", {"format": files.FORMAT} | record | made)
    (run.folder / RESUME).unlink()


def score(run: SegmentRun, modes: list[str], args: Namespace) -> None:
    import torch

    import banks
    import devices
    import metrics
    import segmentation

    device, recipe, settings = devices.pick(args.device), run.recipe, run.scoring_settings()
    precision = devices.precision(recipe.precision, device, training=False)
    made = {"precision": precision, **runs.provenance(devices.describe(device))}
    model, bank = segmentation.load(run.folder, recipe, run.classes, device), None
    with torch.no_grad(), devices.autocast(device, precision):
        if modes != ["plain"]:
            of_bank = {"checkpoint": settings["checkpoint"]}
            if runs.needs_work(run.folder / "bank.json", of_bank, args.overwrite, run.folder / "bank.pth"):
                source = segmentation.Frames(run.source.pairs, run.classes, recipe.train_size, recipe.train_size)
                banks.save(segmentation.source_bank(model, source, device), run.folder, of_bank, made)
            bank = banks.load(run.folder, device, "the same command")
        target = segmentation.Frames(run.target.pairs, run.classes, recipe.test_size, None)
        results = segmentation.evaluate(model, target, [MODES[mode] for mode in modes], bank, device)
    for mode, (confusion, examples) in zip(modes, results):
        scores = metrics.segmentation_scores(confusion, run.classes.names) | {"n": len(run.target.pairs)}
        names = {"format": files.FORMAT, "method": run.method, "mode": mode, "seed": run.seed}
        files.write_npz(run.result_folder(mode) / "examples.npz", examples)
        details = {"settings": settings, **made, "confusion": confusion.tolist()}
        files.write_json(run.result_folder(mode) / "segment.json", names | scores | details)
        print(f"  {mode}: mIoU {scores['miou']:.1%}, mAcc {scores['macc']:.1%}", flush=True)


def segment_job(run: SegmentRun, modes: list[str], args: Namespace) -> None:
    with files.locked(run.folder):
        if run.needs_training(args.overwrite):
            train(run, args)
        if unscored := run.unscored(modes, args.overwrite):
            score(run, unscored, args)


def expected_settings(shared: dict[str, Any], method: str) -> dict[str, Any]:
    return shared | flags.recorded_method_settings(method, METHODS)


def main() -> None:
    args = get_parser().parse_args()
    preset = args.preset or ("inper" if flags.has_gpu(args) else "cpu")
    print(f"Preset {preset}" + " - not the paper's recipe; for that pass --preset inper on a GPU" * (preset == "cpu"))
    changes = flags.recipe_changes(args, ["iterations", "batch_size", "lr"])
    recipe, classes = recipes.with_changes(PRESETS[preset], changes), segment_data.read_classes(args.classes)
    folder = args.out / "segment" / f"{args.source.resolve().name}_to_{args.target.resolve().name}" / preset
    for data in (args.source, args.target):
        flags.refuse_output_in(data, args.out, "--out")
    source, target = (
        segment_data.check(pairs, classes, cache_folder(args.out))
        for pairs in [segment_data.find_pairs(args.source, "train"), segment_data.find_pairs(args.target, "val")]
    )
    print(f"{len(source.pairs)} source and {len(target.pairs)} target pairs, {len(classes.names)} classes")
    notes = []
    if copies := len(set(source.contents) & set(target.contents)):
        notes.append(f"{copies} target images are also source images, so the score is not that of an unseen domain.")
        warn(notes[-1])
    modes = list(dict.fromkeys(["plain", *args.mode]))
    planned = [
        SegmentRun(folder / method / f"seed{seed}", recipe, method, seed, classes, source, target)
        for method in flags.method_names(args)
        for seed in dict.fromkeys(args.seed)
    ]
    todo = [
        jobs.Job(f"{run.method}/seed{run.seed}", partial(segment_job, run, modes, args), run.folder / "segment.log")
        for run in planned
        if run.needs_training(args.overwrite) or run.unscored(modes, args.overwrite)
    ]
    jobs.run(todo, args, len(planned) - len(todo))

    import segment_report

    with files.locked(folder):
        like = planned[0].shared_settings() | {"target": target.fingerprint}
        segment_report.write(folder, partial(expected_settings, like), target, classes, notes)


if __name__ == "__main__":
    jobs.script(main)
