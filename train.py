"""Train source models, one for each method, held-out domain and seed.

    python train.py --dataset PACS --method baseline mixstyle enin
    python train.py --dataset PACS --test-domain sketch --method enin@patch_ratio=0.5
    python train.py --dataset my/folder --test-domain none
    python train.py --dataset my/folder --adopt my_model.pth --backbone resnet18
    python train.py --dataset my/folder --add-site west=new_site --add-labels labels.csv

Edit the settings at the top of train.py, or pass flags: a flag beats --config, which beats the preset.
"""

import math
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import torch
from tqdm import tqdm

from styledg import extract_stats, hooks
from styledg.data.decoding.preprocessing import Intensity, Trim
from styledg.data.folds import Fold, SourceData
from styledg.data.listing import catalog
from styledg.experiment import flags, planning, printing, selection
from styledg.hooks import NotNegative, Positive, Share
from styledg.runtime import devices, jobs, tracing
from styledg.runtime.errors import UserError, progress
from styledg.runtime.runs import Record
from styledg.runtime.settings import BelowOne, Count, Natural, Precision, Settings
from styledg.training import assembly, checks, learning, probe
from styledg.training.assembly import Training
from styledg.training.checkpoints import kept_epoch, save_run, weights_on_host
from styledg.training.labelled import target_accuracy
from styledg.training.learning import AfterEpoch, History, Learner
from styledg.training.recipes import Channels, CheckedRecipe, CropShare, Penalty, Side, Width
from styledg.training.style_statistics import MovingAverage, RunningBank


@dataclass(frozen=True)
class Recipe(CheckedRecipe):
    """The settings of a training, with the defaults that every preset starts from."""

    # model
    backbone: str = "resnet50"  # resnet18, resnet34, resnet50, resnet101, tiny, a timm name, or hf-hub:OWNER/NAME
    backbone_args: Sequence[str] = ()  # for timm, such as init_values=1e-5
    weights: str = "IMAGENET1K_V1"  # a torchvision name, a Hugging Face repository, a file, pretrained, or none
    mean: Channels = None  # of the pixels, from 0 to 1; None: what comes with the weights
    std: Channels = None
    channels: Literal["rgb", "bgr"] = "rgb"  # the order in which the network takes them; mean and std follow it
    image_size: Side = 224
    width: Width = None  # None: square images; else image_size is their height
    freeze: Literal[None, -1, 0, 1, 2, 3] = None  # fix the stem and the stages up to this one; 3: all but the head
    linear_probe: bool = False  # first fit the head to convergence on the pretrained embeddings; epochs may then be 0
    probe_penalty: Penalty = None  # None: chosen by leaving out one source at a time
    views: bool = False  # the probe also learns from zoomed, grey and blurred images, unless that hides the class
    precision: Precision = "auto"  # auto: 16 bits where the hardware has them
    deterministic: bool = False  # a GPU repeats its results bit for bit, in the later stages too, and is slower
    # data
    # grouped: 80/20, with groups and copies kept whole. stratified: on a paper's data set, 80/20 image by image.
    # official: PACS's lists. given: your own train and val folders.
    split: Literal["grouped", "stratified", "official", "given"] = "grouped"
    balance: Literal["on", "off"] = "on"  # every class weighs the same in the loss, so that their shares are not learnt
    intensity: Intensity = None  # for pixels deeper than 8 bits: "image" or "LOW,HIGH"
    resize: Literal["stretch", "pad", "crop"] = "stretch"  # pad and crop keep the aspect ratio
    crop_share: CropShare = None  # timm's crop_pct: resize beyond the size, and keep this share of the centre
    interpolation: Literal["bilinear", "bicubic", "lanczos", "nearest"] = "bilinear"
    trim: Trim = "ask"  # if a margin gives the class away. auto cuts it off; also none, or shares LEFT,TOP,RIGHT,BOTTOM
    flip: Share = 0.0  # probability of a horizontal flip
    crop: Share = 0.0  # probability of a random crop out of 1.125 times the size
    # loop
    batch_size: Annotated[int, lambda size: size >= 2, "2 or more, for batch statistics"] = 64
    epochs: Natural = 50
    # The epoch to keep. best: by the accuracy in source validation. balanced: by the mean recall there.
    checkpoint: Literal["best", "balanced", "last"] = "balanced"
    # domains: a batch has even parts of each source. classes: it has four images of each of its classes.
    batches: Literal["shuffled", "domains", "classes"] = "shuffled"
    dropout: BelowOne = 0.0
    token_drop: BelowOne = 0.0  # a ViT's last stage trains without this share of the patch tokens, which is quicker
    average: Share = 0.0  # keep a moving average of the weights that spans this share of the steps
    triplet: NotNegative = 0.0  # the weight of a batch-hard triplet loss; best with batches="classes"
    running_bank: bool = False  # keep a moving average of the styles, for extract_stats.py --estimator training
    # optimiser
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: Positive = 1e-3
    head_lr_scale: Positive = 1.0
    layer_decay: Share = 1.0  # the rate falls by this factor with each block below the last
    weight_decay: NotNegative = 5e-4
    decay_norms: bool = True  # False: no weight decay on norms, biases and tokens
    momentum: BelowOne = 0.9  # sgd
    nesterov: bool = False  # sgd
    beta1: BelowOne = 0.9  # adam, adamw
    beta2: BelowOne = 0.999
    eps: Positive = 1e-8
    # schedule
    schedule: Literal["step", "cosine", "plateau", "onecycle"] = "cosine"
    step_size: Count = 20  # step: epochs between cuts
    step_factor: Share = 0.1
    min_lr: NotNegative = 0.0  # cosine
    plateau_factor: BelowOne = 0.1  # plateau: on the source validation loss
    plateau_patience: Natural = 4


# Dassl's recipe, on which InPer builds.
INPER = Recipe(checkpoint="last", balance="off", split="official", trim=None, flip=0.5, crop=0.5)

PRESETS = {
    # The thesis's Table 9.
    "thesis": Recipe(
        balance="off",
        checkpoint="best",
        split="stratified",
        trim=None,
        lr=0.0039615723,
        weight_decay=0.0006719769,
        batch_size=8,
        momentum=0.2070932,
        schedule="plateau",
        plateau_factor=0.37424,
        dropout=0.1548816,
    ),
    "inper18": replace(INPER, backbone="resnet18"),
    "inper50": INPER,
    # A tenth of inper18's epochs; rate and batch chosen on source validation.
    "inper18_short": replace(
        INPER, backbone="resnet18", weights="timm/{backbone}.tv_in1k", epochs=5, batch_size=32, lr=3e-3
    ),
    # Ours, for two cores; chosen on source validation.
    "cpu": Recipe(
        backbone="resnet18",
        weights="timm/{backbone}.a1_in1k",
        image_size=128,
        freeze=1,
        epochs=2,
        batch_size=32,
        flip=0.5,
        optimizer="adamw",
        lr=1e-3,
        head_lr_scale=3.0,
        weight_decay=0.05,
        schedule="onecycle",
    ),
}

# The thesis's Table 10: what its preset changes for VLCS.
THESIS_VLCS = {
    "optimizer": "adam",
    "lr": 2.23e-5,
    "weight_decay": 0.0001243755,
    "batch_size": 64,
    "beta1": 0.9212345,
    "beta2": 0.9409845,
    "eps": 5.3319572e-7,
    "plateau_factor": 0.1976971,
    "dropout": 0.1348674,
}

SEEDS = {"thesis": [42, 7, 0], "inper18": [1, 2, 3, 4, 5], "inper50": [1, 2, 3, 4, 5], "inper18_short": [1]}
SEED = 42  # for the other presets

# Changes to the training methods, whose settings and defaults are the fields of their classes in hooks.py.
# For example "enin": {"sites": [0, 1, 2], "p": 1.0}. `sites` are stages (-1: the stem), `p` is per stage and batch.
METHOD_CHANGES: dict[str, Settings] = {"mixstyle": {}, "enin": {}}


# The training loop


def train_one_epoch(training: Training, learner: Learner, bank: RunningBank | None, bar: tqdm) -> float:
    """Take one step for each batch, and return the mean loss. `Learner.step` runs forward and backward."""
    recipe = training.recipe
    train = training.train
    order = train.epoch_order(recipe.batches)[: training.images_per_epoch]
    training.model.train()
    batches = train.inputs(training.model, order, recipe.batch_size, recipe.flip, recipe.crop)

    total_loss = torch.zeros((), device=learner.device)
    for step, ((x, labels), rows) in enumerate(zip(batches, order.split(recipe.batch_size)), start=1):
        learner.method.domains = train.domains[rows]
        if bank:
            bank.domains = train.domains[rows]
        loss = learner.step([(x, labels, 1.0)], train.criterion)
        total_loss += loss * len(x)
        if recipe.schedule == "onecycle":
            learner.schedule.step()
        if step % learning.CHECK_EVERY == 0:
            bar.set_postfix(loss=learning.finite(total_loss) / (step * recipe.batch_size), refresh=False)
        bar.update()
    return learning.finite(total_loss) / len(order)


def run_epochs(
    training: Training, folder: Path, compiled: bool, watched: Fold | None, after_epoch: AfterEpoch
) -> tuple[History, Record]:
    """Return the history, and the entries for model.pth. Each epoch is saved, so that a killed run can go on."""
    recipe = training.recipe
    steps_per_epoch = math.ceil(training.images_per_epoch / recipe.batch_size)
    bank = RunningBank(training.model, MovingAverage()) if recipe.running_bank else None
    learner = assembly.make_learner(recipe, training.method, training.model, steps_per_epoch)
    if bank:
        learner.parts["bank"] = bank

    state = learner.resume(folder, training.settings) or {"history": [], "best": None, "stopped": False}
    history: History = state["history"]
    if history:
        print(f"  going on after epoch {len(history)}")
    if compiled:
        learning.compile_stages(training.model, learner.device)

    bar = progress(None, "training", recipe.epochs * steps_per_epoch, initial=len(history) * steps_per_epoch)
    while len(history) < recipe.epochs and not state["stopped"]:
        start = time.perf_counter()
        entry: Record = {"epoch": len(history) + 1, "lr": learner.optimizer.param_groups[0]["lr"]}
        torch.manual_seed(devices.derived_seed(training.settings["seed"], "epoch", len(history)))
        entry["train_loss"] = train_one_epoch(training, learner, bank, bar)
        entry |= learner.scores(training.val)
        if watched:
            entry["target_accuracy"] = target_accuracy(learner.kept, watched, recipe.size)
        entry["seconds"] = time.perf_counter() - start
        history.append(entry)

        if kept_epoch(history, recipe.checkpoint) is entry:
            # The last epoch's weights need no copy, since the learner holds them.
            state["best"] = None if recipe.checkpoint == "last" else weights_on_host(learner.kept)
            state["styles"] = bank.listed() if bank else None
        if recipe.schedule == "plateau":
            learner.schedule.step(entry["val_loss"])
        elif recipe.schedule != "onecycle":  # which steps after each batch
            learner.schedule.step()
        state["stopped"] = bool(after_epoch(history))
        learner.save(folder, training.settings, state)
        bar.write(printing.epoch_line(entry, recipe.epochs))
    bar.close()

    saved: Record = {"model": state["best"] or weights_on_host(learner.kept)}
    if bank:
        saved["running_bank"] = state["styles"]
    return history, saved


def fit(
    recipe: Recipe,
    settings: Settings,
    data: SourceData,
    folder: Path,
    options: jobs.Options,
    after_epoch: AfterEpoch = lambda history: False,
    notes: Record | None = None,
    final: Callable[[Record], Record] = dict,
    watched: Fold | None = None,
) -> Record:
    """Train on the sources, and save model.pth and train.json in `folder`. Return what train.json holds.

    `notes` go into train.json. `final` may change the weights before they are saved. The target of `watched` is
    scored after each epoch. Call it inside the job's recording.
    """
    device = devices.pick(options.device)
    training = assembly.set_up(recipe, settings, data, device)
    model = training.model

    start = time.perf_counter()
    head = None
    if recipe.linear_probe:
        head = probe.fit_head(training.pretrained(), training.train, training.val, recipe.probe_penalty, recipe.views)
    if head and not recipe.epochs:
        entry, saved = probe.complete(training.method, training.train, training.val, head, settings, data.split)
        history = [entry | {"seconds": time.perf_counter() - start}]
        after_epoch(history)
        saved["model"] = weights_on_host(model)
    else:
        history, saved = run_epochs(training, folder, options.compile, watched, after_epoch)

    fold = {"classes": data.classes, "sources": data.domains}
    cpu_may_round = assembly.rounds_at_inference(recipe, model)
    checkpoint = {
        **saved,
        "model": final(saved["model"]),
        "network": model.described(),
        **fold,
        "cpu_may_round": cpu_may_round,
    }
    kept = kept_epoch(history, recipe.checkpoint)
    record = {
        "kept_epoch": kept["epoch"],
        "history": history,
        "probe": head.record if head else None,
        **fold,
        **(notes or {}),
        **{name: value for name, value in kept.items() if name.startswith("val_")},
    }
    precision = devices.precision(recipe.precision, device, cpu_may_round or recipe.epochs > 0)
    return save_run(folder, checkpoint, settings, precision, device, record)


@tracing.recording()
def train_job(job: planning.Planned, options: jobs.Options) -> None:
    data, checked = assembly.checked_split(job.recipe, job.settings, job.data, devices.pick(options.device))
    settings = job.settings | data.fingerprint()
    log = partial(printing.log_to_tensorboard, job.run.folder)
    fit(job.recipe, settings, data, job.run.folder, options, log, job.notes | checked, watched=job.watched)


# The presets for your own images, and the demo's

# Ours: a head on frozen DINOv2-S.
PROBE = Recipe(
    backbone="vit_small_patch14_dinov2.lvd142m",
    weights="pretrained",
    freeze=3,
    linear_probe=True,
    views=True,
    epochs=0,
)

PRESETS |= {
    "probe": PROBE,
    "adopted": Recipe(trim=None),  # for --adopt, which trains nothing
    # Ours: the probe, then its last three blocks fine-tuned.
    "dino": replace(
        PROBE,
        views=False,
        freeze=2,
        token_drop=0.75,
        epochs=1,
        batch_size=16,
        average=0.5,
        optimizer="adamw",
        lr=3e-5,
        layer_decay=0.8,
        weight_decay=0.05,
        decay_norms=False,
        schedule="onecycle",
    ),
    "demo": Recipe(
        backbone="tiny",
        weights="none",
        image_size=72,
        trim=None,
        epochs=4,
        batch_size=32,
        precision="fp32",
        optimizer="adamw",
        lr=5e-3,
        schedule="onecycle",
    ),
}

# What `dino` changes with a GPU.
DINO_ON_GPU = {"freeze": None, "token_drop": 0.0}


# The command


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    other_methods = ", ".join(list(hooks.METHODS)[1:])
    flags.add_selection(parser, f"baseline; also {other_methods}", "the preset's")
    parser.add_argument("--adopt", metavar="FILE", help="with --backbone: take this trained classifier as it is")
    parser.add_argument("--classes", nargs="+", metavar="NAME", help="its outputs, or a file of them (default: sorted)")
    parser.add_argument(
        "--add-site", action="append", metavar="NAME=FOLDER", help="make a new run that also learns from this site"
    )
    parser.add_argument(
        "--add-labels", action="append", nargs="+", type=Path, metavar="FILE", help="the labels of each --add-site"
    )
    flags.add_watching(parser)
    flags.add_config(parser)
    flags.add_exclude(parser)
    flags.add_recipe(parser, "train.py")
    jobs.add_flags(parser)
    return parser


def resolve_recipe(preset: str, known: catalog.Known | None, on_gpu: bool, changes: Settings) -> Recipe:
    """Return the preset's recipe for this data set and this hardware, with the user's changes."""
    if preset not in PRESETS:
        raise UserError(f"there is no preset '{preset}'. Choose from: {', '.join(PRESETS)}.")
    if preset == "thesis" and known and known.name == "VLCS":
        changes = THESIS_VLCS | changes
    if preset == "dino" and on_gpu:
        changes = DINO_ON_GPU | changes
    return PRESETS[preset].changed(changes)


def main(args: Namespace) -> None:
    changes = flags.recipe_changes(args)
    adopts = args.adopt or args.classes or args.preset == "adopted"
    if adopts or args.add_site or args.add_labels:
        from styledg.site.sources import added_sites, adopted

        if adopts:
            adopted.main(args, PRESETS["adopted"], SEED)
            return
        changes = added_sites.join(args, PRESETS) | changes

    # A bad recipe is refused before any image is read. Jobs that run elsewhere may be offline, and need their weights.
    experiment = selection.open_experiment(args)
    recipe = resolve_recipe(experiment.preset, None, selection.has_gpu(args), changes)
    checks.check_model(recipe, selection.method_names(args), METHOD_CHANGES, weights=jobs.elsewhere(args))
    checks.warn_of_idle_settings(recipe, changes)

    cache = selection.open_data(args, experiment)
    recipe_with = partial(resolve_recipe, experiment.preset, cache.dataset.known, selection.has_gpu(args))
    seeds = args.seed or SEEDS.get(experiment.preset, [SEED])
    planned = planning.plan(args, experiment, cache, recipe_with, changes, METHOD_CHANGES, seeds)
    planning.run(planned, train_job, cache.dataset, args)
    if args.add_site:  # so that the new runs can take over at once
        flags.run_stage(extract_stats, args, withheld=["batch_size"])


if __name__ == "__main__":
    jobs.script(get_parser, main)
