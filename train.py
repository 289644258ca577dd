"""Train source models, one for each method, held-out domain and seed.

    python train.py --dataset PACS --method baseline mixstyle enin
    python train.py --dataset PACS --test-domain sketch --method enin@patch_ratio=0.5
    python train.py --dataset my/folder --test-domain none
    python train.py --dataset my/folder --adopt my_model.pth --backbone resnet18
    python train.py --dataset my/folder --add-site west=new_site --add-labels labels.csv

Edit the settings at the top of train.py, or pass flags: a flag beats --config, which beats the preset.
"""

import math
import re
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import torch
from torch.optim import lr_scheduler
from tqdm import tqdm

from styledg import datasets, extract_stats, hooks, models
from styledg.backbones.timm_families import Dinos, from_hub
from styledg.backbones.weights import weight_files
from styledg.data.audit import shortcuts
from styledg.data.audit.grouping import Reason
from styledg.data.decoding.preprocessing import Intensity, Preprocessing, Size, Trim, size_of
from styledg.data.folds import Fold, ImageCache, SourceData
from styledg.data.listing import catalog
from styledg.data.listing.layouts import Dataset
from styledg.experiment import flags, selection
from styledg.hooks import NotNegative, Positive, Share
from styledg.report import data_page
from styledg.runtime import devices, files, jobs, runs, served_runs
from styledg.runtime.errors import UserError, progress, some, warn
from styledg.runtime.runs import Record, Run, kept_epoch
from styledg.runtime.settings import BelowOne, Count, Natural, Precision, Settings, changed, make_method, of_method
from styledg.site.sources import adopted
from styledg.site.sources.added_sites import AddedSite, write_joined_table
from styledg.training import checkpoints, checks, data_checks, learning, optimisers, probe, stage_cache, triplets
from styledg.training.class_scores import problems, recall_line
from styledg.training.labelled import Labelled
from styledg.training.stage_cache import EMBEDDING
from styledg.training.style_statistics import RunningBank

# A setting's type may carry a test of its value, and the words that tell the user what passes it.
Side = Annotated[int, lambda pixels: 8 <= pixels <= 4096, "a whole number from 8 to 4096"]
Width = Annotated[int | None, lambda pixels: pixels is None or 8 <= pixels <= 4096, "none, or 8 to 4096"]
Channels = Annotated[Sequence[float] | None, lambda rgb: rgb is None or len(rgb) == 3, "none, or three numbers"]
Penalty = Annotated[float | None, lambda value: value is None or value > 0, "none, or a number above 0"]
CropShare = Annotated[float | None, lambda share: share is None or 0.5 <= share <= 1, "none, or 0.5 to 1"]

AnyRecipe = TypeVar("AnyRecipe", bound="Recipe")
History = list[Record]  # an entry for each epoch
AfterEpoch = Callable[[History], bool]  # returns True to stop the training


@dataclass(frozen=True)
class Recipe:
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
    trim: Trim = "auto"  # auto: cut off a margin that gives the class away; none, or LEFT,TOP,RIGHT,BOTTOM as shares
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

    @property
    def size(self) -> Size:
        return size_of(vars(self))

    @property
    def reading(self) -> Preprocessing:
        """Until `auto` has been settled on a fold's images, nothing is trimmed."""
        trim = None if self.trim == "auto" else self.trim
        return Preprocessing(self.intensity, self.resize, None, trim, self.crop_share, self.interpolation)

    def changed(self: AnyRecipe, changes: Settings) -> AnyRecipe:
        """Return a copy with the changes, or refuse them if the settings do not go together."""
        new = changed(self, weight_files.with_weights(changes, self.backbone, self.weights))
        head_alone = new.linear_probe and new.freeze == 3 and not new.running_bank
        if not new.epochs and not head_alone:
            raise UserError("0 epochs are for the head alone, with linear_probe and freeze=3. Pass --epochs from 1 up.")
        if new.optimizer == "sgd" and new.nesterov and not new.momentum:
            raise UserError("nesterov needs a momentum above 0. Set one, or set nesterov=false.")
        if (new.token_drop or new.triplet) and new.freeze == 3:
            raise UserError("token_drop and triplet train the last stage, which is frozen. Set 0, or freeze less.")
        if new.views and not new.linear_probe:
            raise UserError("views are for the probe's head. Set views=false, or linear_probe=true.")
        if new.running_bank and new.token_drop:
            raise UserError("running_bank needs whole maps. Set token_drop=0.")
        return new


# Ours: a head on frozen DINOv2-S.
PROBE = Recipe(
    backbone="vit_small_patch14_dinov2.lvd142m",
    weights="pretrained",
    freeze=3,
    linear_probe=True,
    views=True,
    epochs=0,
)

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


def set_adoption_flags(args: Namespace, class_names: list[str]) -> None:
    """Set the flags that --adopt implies, and refuse those that contradict it."""
    args.unlabelled = False
    if not (args.adopt or class_names or args.preset == "adopted"):
        return
    training_flags = [args.weights, args.method, args.epochs, args.config, args.watch_target]
    if not args.adopt or not args.backbone or any(training_flags):
        raise UserError("adopting takes --adopt FILE and --backbone NAME, and trains nothing. Correct the flags.")
    args.preset = "adopted"
    args.weights = args.adopt
    args.test_domain = args.test_domain or [datasets.NO_DOMAIN]
    args.unlabelled = adopted.is_unlabelled(Path(args.dataset), class_names)


def add_sites(args: Namespace) -> None:
    """Point --dataset at a new table of the data set and the sites' labelled images. Its runs are new ones."""
    if len(args.add_site or []) != len(args.add_labels or []) or args.adopt:
        raise UserError("each --add-site takes its --add-labels, and neither goes with --adopt. Correct the flags.")
    sites = []
    for text, label_files in zip(args.add_site, args.add_labels):
        name, _, folder = text.partition("=")
        if not folder or not re.fullmatch(r"\w[\w .-]*", name):
            raise UserError(f"--add-site cannot use '{text}'. Write a plain name and the images, as in west=new_site.")
        sites.append(AddedSite(name, Path(folder), label_files))
    experiment = selection.open_experiment(args)
    table = write_joined_table(selection.scan(args, experiment), experiment.name, sites, args.out)
    print(f"The new data set is {table}. Pass that as --dataset to any later stage.")
    args.dataset = str(table)
    args.preset = experiment.preset
    args.exclude = args.columns = None  # the table lists just what they have left
    args.test_domain = args.test_domain or [datasets.NO_DOMAIN]


def make_ready_for_predict(args: Namespace) -> None:
    """Extract the banks of the runs with an added site, so that they can take over at once."""
    defaults = vars(extract_stats.get_parser().parse_args([]))
    shared = {name: value for name, value in vars(args).items() if name in defaults and name != "batch_size"}
    extract_stats.main(Namespace(**defaults | shared))


# From a recipe to a model and its optimiser


def resolve_recipe(args: Namespace, preset: str, known: catalog.Known | None, changes: Settings) -> Recipe:
    """Return the preset's recipe for this data set and this hardware, with the user's changes."""
    if preset not in PRESETS:
        raise UserError(f"there is no preset '{preset}'. Choose from: {', '.join(PRESETS)}.")
    if preset == "thesis" and known and known.name == "VLCS":
        changes = THESIS_VLCS | changes
    if preset == "dino" and selection.has_gpu(args):
        changes = DINO_ON_GPU | changes
    if preset == "adopted":
        changes = adopted.own_preprocessing(args.adopt) | changes
    return PRESETS[preset].changed(changes)


def method_for(recipe: Recipe, name: str) -> hooks.Method:
    """Make the named method. Over a probe, it acts no lower than the last frozen stage, unless `sites` is set."""
    method = make_method(name, METHOD_CHANGES)
    base_name = name.partition("@")[0]
    user_set_sites = "@sites=" in name or "sites" in METHOD_CHANGES.get(base_name, {})
    if user_set_sites or not isinstance(method, hooks.FeatureMethod):
        return method
    if recipe.linear_probe and recipe.freeze is not None:
        highest = 2 if recipe.token_drop else 3  # a last stage that drops tokens has no map
        method.sites = sorted({min(max(stage, recipe.freeze), highest) for stage in method.sites})
    return method


def job_settings(recipe: Recipe, method: str, seed: int, data: SourceData) -> Settings:
    """Return everything that can change the weights. The target domain is no part of it."""
    settings = asdict(recipe)
    settings["weights"] = weight_files.weights_identity(recipe.weights)
    settings["trim"] = recipe.reading.trim
    settings["method"] = method
    settings["seed"] = seed
    if recipe.running_bank:
        settings["moving_average"] = asdict(extract_stats.moving_average())
    return settings | of_method(method_for(recipe, method)) | data.fingerprint()


def make_model(recipe: Recipe, classes: int, device: torch.device) -> models.Classifier:
    backbone = recipe.backbone
    weights = recipe.weights
    hub_arguments: list[str] = []
    on_hub = re.fullmatch(r"hf[-_]hub:(.+)", backbone)
    if on_hub:
        repository = on_hub[1]
        backbone, hub_arguments = from_hub(repository)
        if weights == weight_files.OWN_WEIGHTS:
            weights = repository
    model = models.Classifier(backbone, classes, recipe.dropout, recipe.size, [*hub_arguments, *recipe.backbone_args])
    model.initialise(weights)
    model.normalise_by(recipe.mean, recipe.std)
    model.family.bgr = recipe.channels == "bgr"
    model.freeze(recipe.freeze)
    model.token_drop = recipe.token_drop
    return models.place(model, device)


def make_schedule(recipe: Recipe, optimizer: torch.optim.Optimizer, steps_per_epoch: int) -> Any:
    if recipe.schedule == "onecycle":
        peak_rates = [group["lr"] for group in optimizer.param_groups]
        return lr_scheduler.OneCycleLR(optimizer, peak_rates, recipe.epochs * steps_per_epoch, cycle_momentum=False)
    if recipe.schedule == "step":
        return lr_scheduler.StepLR(optimizer, recipe.step_size, recipe.step_factor)
    if recipe.schedule == "cosine":
        return lr_scheduler.CosineAnnealingLR(optimizer, recipe.epochs, recipe.min_lr)
    return lr_scheduler.ReduceLROnPlateau(optimizer, "min", recipe.plateau_factor, recipe.plateau_patience)


def make_learner(
    recipe: Recipe, method: hooks.Method, model: models.Classifier, steps_per_epoch: int
) -> learning.Learner:
    groups = optimisers.parameter_groups(model, recipe.lr, recipe.head_lr_scale, recipe.layer_decay, recipe.decay_norms)
    optimizer = optimisers.make_optimizer(
        recipe.optimizer,
        groups,
        recipe.weight_decay,
        momentum=recipe.momentum if recipe.optimizer == "sgd" else recipe.beta1,
        nesterov=recipe.nesterov,
        beta2=recipe.beta2,
        eps=recipe.eps,
        precision=recipe.precision,
    )
    schedule = make_schedule(recipe, optimizer, steps_per_epoch)
    if recipe.triplet:
        method = triplets.WithTriplets(method, recipe.triplet)
    averaged_steps = recipe.average * recipe.epochs * steps_per_epoch
    return learning.Learner(model, method, optimizer, schedule, recipe.precision, averaged_steps)


# Training one model


@dataclass(frozen=True)
class Training:
    """What the probe and the epochs both work on."""

    recipe: Recipe
    settings: Settings
    method: hooks.Method
    model: models.Classifier
    train: Labelled
    val: Labelled


@dataclass(frozen=True)
class Outcome:
    """What a finished training leaves to be saved."""

    weights: Record
    history: History
    precision: str
    extras: Record  # further entries of model.pth


def fit(
    recipe: Recipe,
    settings: Settings,
    data: SourceData,
    folder: Path,
    args: Namespace,
    after_epoch: AfterEpoch = lambda history: False,
    notes: Record | None = None,
    final: Callable[[Record], Record] = dict,
    watched: Fold | None = None,
) -> Record:
    """Train on the sources, going on from the state in `folder`, and save there. Return what train.json holds.

    `notes` go into train.json. `final` may change the weights before they are saved. The target of `watched` is
    scored after each epoch.
    """
    device = devices.pick(args.device)
    training = set_up(recipe, settings, data, device)

    start = time.perf_counter()
    head = None
    if recipe.linear_probe:
        head = probe.fit_head(training.model, training.train, training.val, recipe.probe_penalty, recipe.views)
    if head and not recipe.epochs:
        outcome = finish_probe(training, head, data.split, start, after_epoch)
    else:
        outcome = run_epochs(training, folder, args.compile, watched, after_epoch)

    fold = {"classes": data.classes, "sources": data.domains}
    checkpoint = {"model": final(outcome.weights), "network": training.model.described(), **fold, **outcome.extras}
    checkpoint["cpu_may_round"] = rounds_at_inference(recipe, training.model)
    kept = kept_epoch(outcome.history, recipe.checkpoint)
    record = {
        "kept_epoch": kept["epoch"],
        "history": outcome.history,
        "probe": head.record if head else None,
        **fold,
        **(notes or {}),
        **{name: value for name, value in kept.items() if name.startswith("val_")},
    }
    return checkpoints.save_run(folder, checkpoint, settings, outcome.precision, device, record)


def weighs_within_sites(recipe: Recipe, data: SourceData) -> bool:
    return recipe.balance == "on" and shortcuts.site_gives_class_away(data.train + data.val)


def set_up(recipe: Recipe, settings: Settings, data: SourceData, device: torch.device) -> Training:
    method = method_for(recipe, settings["method"])
    if recipe.deterministic:
        devices.make_deterministic()
    torch.manual_seed(settings["seed"])
    model = make_model(recipe, len(data.classes), device)
    if rounds_at_inference(recipe, model):
        models.round_weights(model.get_submodule("body"))
    balanced = recipe.balance == "on"
    within_sites = weighs_within_sites(recipe, data)
    train = Labelled(data.train, data.classes, recipe.size, device, balanced, within_sites)
    val = Labelled(data.val, data.classes, recipe.size, device, balanced, within_sites)
    use_cache(model, recipe, method, train, val)
    return Training(recipe, settings, method, model, train, val)


def rounds_at_inference(recipe: Recipe, model: models.Classifier) -> bool:
    """Whether a CPU may predict in bfloat16. What that changes has been measured only for probes on DINOv2."""
    is_probe = recipe.linear_probe and not recipe.epochs
    return is_probe and recipe.precision in ("auto", "bf16") and isinstance(model.family, Dinos)


def use_cache(model: models.Classifier, recipe: Recipe, method: hooks.Method, train: Labelled, val: Labelled) -> None:
    """Run the frozen stages for what is not yet cached, and let the model start after them where it can."""
    maps = []
    if not recipe.crop and not recipe.running_bank:
        maps = stage_cache.starting_maps(model, recipe.freeze, method, recipe.flip)
    plain_maps = maps[:1]
    flipped_maps = maps[1:]  # only training needs these

    outputs = list(plain_maps)
    if recipe.linear_probe:
        outputs.append(EMBEDDING)
    if not outputs:
        return
    if recipe.freeze is not None and models.shares_cache(model, recipe.linear_probe):
        outputs += stage_cache.shared_outputs(model, recipe.freeze)

    # A probe's outputs take the precision of inference, so that extraction and evaluation find them.
    cpu_may_round = not recipe.linear_probe or rounds_at_inference(recipe, model)
    precision = devices.precision(recipe.precision, model.fc.weight.device, cpu_may_round)
    cache = stage_cache.StageCache(model, train.images[0], recipe.size, precision)
    train.cache = cache
    val.cache = cache
    cached = cache.fill(list(dict.fromkeys(outputs)), train.images + val.images)
    if not plain_maps or plain_maps[0] not in cached:
        return
    if cache.fill(flipped_maps, train.images) == flipped_maps:
        model.given = plain_maps[0].stage


def finish_probe(
    training: Training, head: probe.FittedHead, split: str, start: float, after_epoch: AfterEpoch
) -> Outcome:
    """Complete and score a linear probe that no epochs follow. Its history has one entry, for epoch 0."""
    recipe = training.recipe
    model = training.model
    train = training.train
    val = training.val
    cache = train.cache
    assert cache

    examples = head.train_examples
    if type(training.method) is not hooks.Method or recipe.flip or recipe.crop:
        # Without epochs, the method and the augmentation act through one more draw of each image.
        torch.manual_seed(runs.derived_seed(training.settings["seed"], "probe"))
        examples = probe.refit_under(
            training.method, model, train, examples, head.penalty, recipe.batch_size, recipe.flip, recipe.crop
        )

    train_scores = train.scores(model.fc(cache.read(EMBEDDING, train.images)))
    val_scores = val.scores(model.fc(cache.read(EMBEDDING, val.images)))
    seconds = time.perf_counter() - start
    history = [{"epoch": 0, "lr": 0.0, "train_loss": train_scores["val_loss"], **val_scores, "seconds": seconds}]
    after_epoch(history)

    extras = {"averaged_views": head.record["averaged_views"], "validated_head": checkpoints.weights_on_host(model.fc)}
    if split == "grouped":
        # Every choice is made and measured by now, so the head can learn from the validation images too.
        probe.set_head(model, examples + head.val_examples, head.penalty)
    return Outcome(checkpoints.weights_on_host(model), history, cache.precision, extras)


def run_epochs(
    training: Training, folder: Path, compiled: bool, watched: Fold | None, after_epoch: AfterEpoch
) -> Outcome:
    """Train epoch by epoch. The state is saved in `folder` after each, so that a killed run can go on."""
    recipe = training.recipe
    model = training.model
    steps_per_epoch = math.ceil(images_per_epoch(training) / recipe.batch_size)

    bank = None
    if recipe.running_bank:
        bank = RunningBank(model, extract_stats.moving_average())
    learner = make_learner(recipe, training.method, model, steps_per_epoch)
    if bank:
        learner.parts["bank"] = bank

    state = learner.resume(folder, training.settings) or {"history": [], "best": None, "stopped": False}
    history: History = state["history"]
    if history:
        print(f"  going on after epoch {len(history)}")
    if compiled:
        learning.compile_stages(model, learner.device)

    bar = progress(None, "training", recipe.epochs * steps_per_epoch, initial=len(history) * steps_per_epoch)
    while len(history) < recipe.epochs and not state["stopped"]:
        start = time.perf_counter()
        entry: Record = {"epoch": len(history) + 1, "lr": learner.optimizer.param_groups[0]["lr"]}
        torch.manual_seed(runs.derived_seed(training.settings["seed"], "epoch", len(history)))
        entry["train_loss"] = train_one_epoch(training, learner, bank, bar)
        entry |= evaluate(learner, training.val)
        if watched:
            entry["target_accuracy"] = target_accuracy(learner, watched, recipe.size)
        entry["seconds"] = time.perf_counter() - start
        history.append(entry)

        if kept_epoch(history, recipe.checkpoint) is entry:
            # The last epoch's weights need no copy, since the learner holds them.
            state["best"] = None if recipe.checkpoint == "last" else checkpoints.weights_on_host(learner.kept)
            state["styles"] = bank.listed() if bank else None
        if recipe.schedule == "plateau":
            learner.schedule.step(entry["val_loss"])
        elif recipe.schedule != "onecycle":  # which steps after each batch
            learner.schedule.step()
        state["stopped"] = after_epoch(history)
        learner.save(folder, training.settings, state)
        bar.write(epoch_line(entry, recipe.epochs))
    bar.close()

    weights = state["best"] or checkpoints.weights_on_host(learner.kept)
    extras = {"running_bank": state["styles"]} if bank else {}
    return Outcome(weights, history, learner.precision, extras)


def images_per_epoch(training: Training) -> int:
    """A last batch of one image is dropped, because it has no batch statistics and no partner."""
    count = len(training.train.images)
    if count % training.recipe.batch_size == 1:
        return count - 1
    return count


def train_one_epoch(training: Training, learner: learning.Learner, bank: RunningBank | None, bar: tqdm) -> float:
    """Take one step for each batch, and return the mean loss."""
    recipe = training.recipe
    train = training.train
    count = images_per_epoch(training)
    order = train.epoch_order(recipe.batches)[:count]
    training.model.train()
    batches = train.inputs(training.model, order, recipe.batch_size, recipe.flip, recipe.crop)
    batch_rows = order.split(recipe.batch_size)

    total_loss = torch.zeros((), device=learner.device)
    for step, ((x, labels), rows) in enumerate(zip(batches, batch_rows), start=1):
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
    return learning.finite(total_loss) / count


def evaluate(learner: learning.Learner, data: Labelled) -> Record:
    with devices.autocast(learner.device, learner.precision):
        logits = data.logits(learner.kept.eval())
        return data.scores(logits)


def target_accuracy(learner: learning.Learner, fold: Fold, size: Size) -> float:
    """Score the held-out domain from its pixels and in float32, as tta.py does on a CPU."""
    model = models.for_inference(learner.kept)
    model.given = None
    classes = fold.sources.classes + fold.unseen_classes
    target = Labelled(fold.target, classes, size, learner.device, balanced=False)
    correct = target.logits(model).argmax(1) == target.labels
    return int(correct.sum()) / len(fold.target)


def epoch_line(entry: Record, epochs: int) -> str:
    by_source = ", ".join(f"{name} {value:.1%}" for name, value in entry["val_accuracy_by_domain"].items())
    time_left = tqdm.format_interval(entry["seconds"] * (epochs - entry["epoch"]))
    return (
        f"  epoch {entry['epoch']}/{epochs}: loss {entry['train_loss']:.3f}, "
        f"source validation {entry['val_accuracy']:.1%} ({by_source}), {time_left} left"
    )


def split_by_look(
    recipe: Recipe, settings: Settings, data: SourceData, args: Namespace
) -> tuple[SourceData, data_checks.Embeddings | None]:
    """A probe's embeddings are needed anyway, and show relatives that the pixels do not. Keep those together too."""
    if not recipe.linear_probe:
        return data, None
    training = set_up(recipe, settings, data, devices.pick(args.device))
    embeddings = data_checks.embeddings_by_path(training.train, training.val)
    return data_checks.split_by_look(data, embeddings), embeddings


def train_job(
    run: Run,
    recipe: Recipe,
    settings: Settings,
    data: SourceData,
    watched: Fold | None,
    notes: Record,
    args: Namespace,
    queued: int = 0,
) -> None:
    """Train or adopt one model. The first job of a process is told by `queued` how many it runs, itself included."""
    from torch.utils.tensorboard import SummaryWriter

    def log(history: History) -> bool:
        entry = history[-1]
        with SummaryWriter(str(run.folder / "tensorboard"), purge_step=entry["epoch"]) as writer:
            for name in ("lr", "train_loss", "val_loss", "val_accuracy"):
                writer.add_scalar(name, entry[name], entry["epoch"])
            for source, accuracy in entry["val_accuracy_by_domain"].items():
                writer.add_scalar(f"val_accuracy/{source}", accuracy, entry["epoch"])
        if queued and entry["epoch"] == 1:
            time_left = tqdm.format_interval(entry["seconds"] * (recipe.epochs * queued - 1))
            print(f"  At this pace the training of all jobs ends in about {time_left}")
        return False

    with files.locked(run.folder):
        if not args.overwrite and not untrained(run, settings, notes["changed"], data):
            return  # another process has done it meanwhile
        served_runs.keep_before_overwriting(run.folder)
        if args.adopt:
            device = devices.pick(args.device)
            adopted.take_over(args.adopt, recipe, settings, data, run.folder, device, args.unlabelled, notes)
            return
        data, embeddings = split_by_look(recipe, settings, data, args)
        checked = data_checks.record(data, recipe.size, recipe.reading, weighs_within_sites(recipe, data), embeddings)
        notes = notes | split_notes(data) | {"data_checks": checked}
        fit(recipe, settings | data.fingerprint(), data, run.folder, args, log, notes, watched=watched)


# Checks before any training


def check_model(recipe: Recipe, methods: Sequence[str], weights: bool) -> models.Classifier:
    """Refuse a model that cannot be built, fed, or trained by these methods. With `weights`, also fetch those."""
    if not weights:
        recipe = replace(recipe, weights="none")
    model = make_model(recipe, 2, torch.device("cpu")).eval()

    # Each of these calls raises if the backbone cannot do what the recipe asks.
    optimisers.parameter_groups(model, recipe.lr, recipe.head_lr_scale, recipe.layer_decay)
    if recipe.running_bank:
        model.need_maps("running_bank", "Drop it.")
    if recipe.token_drop:
        model.family.thinned(torch.zeros(1, 16, 1), recipe.token_drop)

    for name in methods:
        method = method_for(recipe, name)
        checks.check_method(name, method, model, recipe.freeze, recipe.triplet, recipe.token_drop)
        if isinstance(method, hooks.FeatureMethod):
            unmoved = make_method(name, METHOD_CHANGES)
            if of_method(method) != of_method(unmoved):
                print(f"{name} acts at stages {method.sites}; {name}@sites=... reaches into the frozen ones")
        if isinstance(method, hooks.EnIn):
            model.review_mask(recipe.size, "EnIn")
    checks.check_image_size(model, recipe.backbone, recipe.size)
    return model


def warn_of_idle_settings(recipe: Recipe, changes: Settings) -> None:
    """Warn of changed settings that only epochs use, which are those from `checkpoint` on, if there are no epochs."""
    if recipe.epochs:
        return
    names = list(asdict(recipe))
    loop_settings = names[names.index("checkpoint") :]
    idle = [name for name in changes if name in loop_settings]
    if idle:
        warn(f"{some(idle)}: no effect with 0 epochs, where the head is fitted to convergence; pass --epochs to use")


def review_fold(test_domain: str, recipe: Recipe, methods: list[str], data: SourceData, dataset: Dataset) -> None:
    """Refuse what cannot work on this fold, and say what a user would not expect of it."""
    source_count = len(data.domains)
    for name in methods:
        if method_for(recipe, name).least_sources > source_count:
            raise UserError(f"{name} aligns sources with each other, and this fold has one. Add one, or drop it.")
    if recipe.batches == "domains" and recipe.batch_size < 2 * source_count:
        raise UserError(f"batches=domains needs two images of each of {source_count} sources. Raise --batch-size.")
    checks.review_data(test_domain, data, dataset, recipe.split)
    if recipe.weights.lower() == "none" and recipe.freeze is not None:
        warn(f"stages up to {recipe.freeze} are frozen at random weights; pass --set freeze=none to train them")


def tuned_on(recipe: Recipe, data: SourceData) -> Settings:
    """Describe the model and the images for which a search's choice holds."""
    return {
        "backbone": recipe.backbone,
        "weights": weight_files.weights_identity(recipe.weights),
        "image_size": recipe.image_size,
        "sources": data.domains,
        **data.fingerprint(),
    }


def warn_if_tuned_on_other(at_tuning: Settings, recipe: Recipe, data: SourceData) -> None:
    differing = [name for name, value in tuned_on(recipe, data).items() if at_tuning[name] != value]
    if differing:
        warn(f"--config was tuned on another model or other images ({some(differing)}); tune.py --overwrite tunes anew")


# Planning the jobs


def untrained(run: Run, settings: Settings, changed_names: list[str], data: SourceData) -> bool:
    """Say whether the run is still to be trained. A finished one keeps its split, and its release's defaults."""
    if not (run.folder / "train.json").exists():
        return True
    record = run.record()
    stored = data.as_stored(record["train_files"], record["val_files"])
    expected = settings
    is_from_a_release = record["data_checks"] is None
    if is_from_a_release and "trim" not in changed_names:
        expected = expected | {"trim": None}
    if "adopted" in settings and "crop_share" not in files.read_json(run.folder / "train.json")["settings"]:
        unread = [name for name in adopted.FROM_CONFIG if name not in changed_names]  # releases did not read the config
        expected = expected | {name: record["settings"][name] for name in unread}
    if not data_checks.crossing(stored, Reason.GIVEN):  # else the user has named groups since
        expected = expected | stored.fingerprint()
    expected = runs.as_released(run.folder / "train.json", expected, changed_names, stored.fingerprint)
    needed = runs.untrained(run.folder, expected, False)
    leaking = data_checks.crossing(stored)
    if is_from_a_release and not needed and (leaking or expected["trim"] != settings["trim"]):
        fault = f"{len(leaking)} validation images have a relative in training" if leaking else "its margin is marked"
        warn(f"{run.name} stays as an earlier release made it, but {fault}; --overwrite trains it again")
    return needed


def read_sources(cache: ImageCache, test_domain: str, recipe: Recipe, only: Sequence[str]) -> tuple[Recipe, SourceData]:
    """A fold's sources, and the recipe with trim=auto settled on them."""
    data = cache.sources(test_domain, recipe.size, recipe.split, recipe.reading, only)
    if recipe.trim != "auto":
        return recipe, data
    recipe = replace(recipe, trim=shortcuts.trim_against(shortcuts.find(data.train + data.val, data.grouping.group_of)))
    if recipe.trim:
        data = cache.sources(test_domain, recipe.size, recipe.split, recipe.reading, only)
    return recipe, data


def watched_target(cache: ImageCache, test_domain: str, recipe: Recipe, data: SourceData) -> Fold:
    """Return the fold whose target --watch-target scores after each epoch."""
    if test_domain == datasets.NO_DOMAIN or not recipe.epochs:
        raise UserError("--watch-target needs epochs and a held-out domain. Pass those, or drop it.")
    fold = cache.target(test_domain, data, recipe.size, recipe.reading, recipe.split)
    if not fold.target:
        raise UserError(f"every image of {test_domain} is tied to the sources. Drop --watch-target.")
    return fold


def data_notes(cache: ImageCache, data: SourceData, args: Namespace) -> Record:
    """Return what train.json says about the images."""
    return {
        "data_folder": str((cache.dataset.manifest or cache.dataset.root).absolute()),
        "exclude": args.exclude or [],
        "columns": args.columns or [],
        "unlabelled": args.unlabelled,
        "counts": cache.dataset.counts(),
        "split": data.split,
        "leaks": data.notes,
        "intensity_by_domain": {name: cache.ranges[name] for name in data.domains if name in cache.ranges},
        "skipped": data.skipped,
        **split_notes(data),
    }


def split_notes(data: SourceData) -> Record:
    return {"train_files": [image.path for image in data.train], "val_files": [image.path for image in data.val]}


def plan_jobs(
    args: Namespace,
    experiment: runs.Experiment,
    cache: ImageCache,
    changes: Settings,
    methods: list[str],
    class_names: list[str],
) -> dict[Run, jobs.Job]:
    """Read the images, and make one job for each held-out domain, method and seed."""
    dataset = cache.dataset
    sources = selection.source_domains(args, list(dataset.domains), dataset.known)
    seeds = args.seed or SEEDS.get(experiment.preset, [SEED])
    preset = asdict(resolve_recipe(args, experiment.preset, dataset.known, {}))

    planned = {}
    for test_domain in selection.held_out(args, dataset):
        config, tuning, at_tuning = flags.read_config(args.config, experiment, runs.fold_name(test_domain, sources))
        recipe = resolve_recipe(args, experiment.preset, dataset.known, config | changes)
        changed_names = [name for name, value in asdict(recipe).items() if value != preset[name]]
        recipe, data = read_sources(cache, test_domain, recipe, sources)
        if args.adopt:
            data = adopted.with_classes(data, class_names, args.unlabelled)
        review_fold(test_domain, recipe, methods, data, dataset)
        watched = watched_target(cache, test_domain, recipe, data) if args.watch_target else None
        if at_tuning:
            warn_if_tuned_on_other(at_tuning, recipe, data)

        notes = {
            "test_domain": test_domain,
            "tuning": tuning,
            "changed": changed_names,
            **data_notes(cache, data, args),
            "tuned": [name for name in config if name not in changes] if tuning else [],
        }
        for method, seed in product(methods, seeds):
            run = Run(experiment, method, test_domain, seed, sources)
            settings = job_settings(recipe, method, seed, data)
            if args.adopt:
                settings["adopted"] = data.classes
            needed = args.overwrite or untrained(run, settings, changed_names, data)
            work = partial(train_job, run, recipe, settings, data, watched, notes, args)
            planned[run] = jobs.Job(run.name, work, run.folder / "train.log", needed, trains=True)
    return planned


def let_first_job_estimate_the_time(planned: dict[Run, jobs.Job]) -> None:
    """Tell the first job that has work to do how many such jobs there are."""
    pending = [run for run, job in planned.items() if job.needed]
    if pending:
        first = planned[pending[0]]
        planned[pending[0]] = replace(first, work=partial(first.work, queued=len(pending)))


def report(run: Run, args: Namespace) -> None:
    """Print how the run did on the sources, and warn of what its accuracy hides."""
    record = run.record()
    if args.watch_target and not all("target_accuracy" in entry for entry in record["history"]):
        warn(f"{run.name} was trained without --watch-target, wholly or in part; --overwrite trains it again")
    accuracy = record["val_accuracy"]
    if accuracy is None:
        print(f"{run.folder}: not scored")
    elif args.adopt:
        print(f"{run.folder}: on source images, which it may know, {accuracy:.1%}")
    else:
        print(f"{run.folder}: source validation {accuracy:.1%}")
    scores = record["val_by_class"]
    if scores:
        print(f"  {recall_line(scores)}")
        for problem in problems(scores):
            warn(f"in source validation, {run.name} {problem}")


def report_data(run: Run, dataset: Dataset) -> None:
    """Print what the checks found in a fold's sources, and write the page about them."""
    record = run.record()
    if not record["data_checks"]:
        return
    page = run.experiment.folder / "data" / f"{run.fold}.html"  # not in the run's folder, which holds no pixels
    data_page.write(page, dataset, record)
    print(f"\nThe data of the fold {run.fold}, with pictures: {page}")
    for line in data_page.groups_found(record):
        print(f"  {line}")
    for finding in data_page.findings(record):
        warn(finding.text)
    print(f"  {data_page.verdict(record)}")


def main(args: Namespace) -> None:
    class_names = adopted.read_class_names(args.classes or [])
    set_adoption_flags(args, class_names)
    if args.add_site or args.add_labels:
        add_sites(args)
    experiment = selection.open_experiment(args)
    changes = flags.recipe_changes(args)
    methods = selection.method_names(args)

    # A bad recipe is refused before any image is read.
    recipe = resolve_recipe(args, experiment.preset, None, changes)
    if not args.adopt:
        # Jobs that run elsewhere may be offline, so their weights are fetched here.
        check_model(recipe, methods, weights=jobs.elsewhere(args))
    warn_of_idle_settings(recipe, changes)

    cache = selection.open_data(args, experiment)
    planned = plan_jobs(args, experiment, cache, changes, methods, class_names)
    if not jobs.elsewhere(args):
        let_first_job_estimate_the_time(planned)
    jobs.run(list(planned.values()), args)
    if args.add_site:
        make_ready_for_predict(args)
    for run in planned:
        report(run, args)
    for run in {run.fold: run for run in reversed(planned)}.values():
        report_data(run, cache.dataset)


if __name__ == "__main__":
    jobs.script(get_parser, main)
