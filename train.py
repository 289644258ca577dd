"""Train source models, one for each method, held-out domain and seed.

    python train.py --dataset PACS --method baseline mixstyle enin
    python train.py --dataset PACS --test-domain sketch --method enin@patch_ratio=0.5
    python train.py --dataset my/folder --test-domain none
    python train.py --dataset my/folder --adopt my_model.pth --backbone resnet18

Edit the settings at the top of train.py, or pass flags: a flag beats --config, which beats the preset.
"""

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

from styledg import datasets, extract_stats, flags, hooks, models, selection
from styledg.backbones import weight_files
from styledg.backbones.timm_families import from_hub
from styledg.data import catalog
from styledg.data.batches import epoch_order
from styledg.data.images import Intensity, Reading, Size, sides, size_of
from styledg.data.layouts import Dataset
from styledg.data.pixel_cache import Fold, ImageCache, SourceData
from styledg.hooks import NotNegative, Positive, Share
from styledg.runtime import devices, files, jobs, runs
from styledg.runtime.errors import UserError, first_line, progress, some, warn
from styledg.runtime.runs import Record, Run, kept_epoch
from styledg.runtime.settings import BelowOne, Count, Natural, Precision, Settings, changed, make_method, of_method
from styledg.training import adopted, checkpoints, learning, optimisers, stage_cache, style_statistics, triplets
from styledg.training.class_scores import problems, recall_line
from styledg.training.labelled import Labelled
from styledg.training.probe import fit_head, refit_under, set_head
from styledg.training.stage_cache import EMBEDDING

Side = Annotated[int, lambda pixels: 8 <= pixels <= 4096, "a whole number from 8 to 4096"]
Width = Annotated[int | None, lambda pixels: pixels is None or 8 <= pixels <= 4096, "none, or 8 to 4096"]
Channels = Annotated[Sequence[float] | None, lambda own: own is None or len(own) == 3, "none, or three numbers"]
AnyRecipe = TypeVar("AnyRecipe", bound="Recipe")
Penalty = Annotated[float | None, lambda value: value is None or value > 0, "none, or a number above 0"]


@dataclass(frozen=True)
class Recipe:
    """What every preset starts from."""

    # model
    backbone: str = "resnet50"  # resnet18, resnet34, resnet50, resnet101, tiny, a timm name, or hf-hub:OWNER/NAME
    backbone_args: Sequence[str] = ()  # for timm, such as init_values=1e-5
    weights: str = "IMAGENET1K_V1"  # a torchvision name, a Hugging Face repository, a file, pretrained, or none
    mean: Channels = None  # of the pixels, from 0 to 1; None: what comes with the weights
    std: Channels = None
    image_size: Side = 224
    width: Width = None  # None: square images; else image_size is their height
    freeze: Literal[None, -1, 0, 1, 2, 3] = None  # fix the stem and the stages up to this one; 3: all but the head
    linear_probe: bool = False  # first fit the head to convergence on the pretrained embeddings; epochs may then be 0
    probe_penalty: Penalty = None  # None: chosen by leaving out one source at a time
    views: bool = False  # the probe also learns from zoomed, grey and blurred images, unless that hides the class
    precision: Precision = "auto"  # auto: 16 bits where the hardware has them
    deterministic: bool = False  # a GPU repeats its results bit for bit, in the later stages too, and is slower
    # data
    # 80/20 with groups and copies kept whole; on a paper's data set, image by image; PACS's lists; your own folders
    split: Literal["grouped", "stratified", "official", "given"] = "grouped"
    balance: Literal["on", "off"] = "on"  # every class weighs the same in the loss, so that their shares are not learnt
    intensity: Intensity = None  # for pixels deeper than 8 bits: "image" or "LOW,HIGH"
    resize: Literal["stretch", "pad", "crop"] = "stretch"  # pad and crop keep the aspect ratio
    flip: Share = 0.0  # probability of a horizontal flip
    crop: Share = 0.0  # probability of a random crop out of 1.125 times the size
    # loop
    batch_size: Annotated[int, lambda size: size >= 2, "2 or more, for batch statistics"] = 64
    epochs: Natural = 50
    checkpoint: Literal["best", "balanced", "last"] = "balanced"  # by source validation's accuracy, or its mean recall
    batches: Literal["shuffled", "domains", "classes"] = "shuffled"  # even parts of each source; four of each class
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
    def reading(self) -> Reading:
        return Reading(self.intensity, self.resize)

    def changed(self: AnyRecipe, changes: Settings) -> AnyRecipe:
        new = changed(self, weight_files.with_weights(changes, self.backbone, self.weights))
        if not new.epochs and not (new.linear_probe and new.freeze == 3 and not new.running_bank):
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
INPER = Recipe(checkpoint="last", balance="off", split="official", flip=0.5, crop=0.5)

PRESETS = {
    # The thesis's Table 9.
    "thesis": Recipe(
        balance="off",
        checkpoint="best",
        split="stratified",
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
    "adopted": Recipe(),  # of --adopt, which trains nothing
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
SEED = 42  # of the other presets

# Changes to the training methods, whose settings and defaults are the fields of their classes in hooks.py.
# For example "enin": {"sites": [0, 1, 2], "p": 1.0}. `sites` are stages (-1: the stem), `p` is per site and batch.
METHOD_CHANGES: dict[str, Settings] = {"mixstyle": {}, "enin": {}}


History = list[Record]  # an entry for each epoch


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    flags.add_selection(parser, f"baseline; also {', '.join(list(hooks.METHODS)[1:])}", "the preset's")
    parser.add_argument("--adopt", metavar="FILE", help="with --backbone: take this trained classifier as it is")
    parser.add_argument("--classes", nargs="+", metavar="NAME", help="its outputs, or a file of them (default: sorted)")
    flags.add_watching(parser)
    flags.add_config(parser)
    flags.add_exclude(parser)
    flags.add_recipe(parser, "train.py")
    jobs.add_flags(parser)
    return parser


def resolve_recipe(args: Namespace, preset: str, known: catalog.Known | None, changes: Settings) -> Recipe:
    if preset not in PRESETS:
        raise UserError(f"there is no preset '{preset}'. Choose from: {', '.join(PRESETS)}.")
    if preset == "thesis" and known and known.name == "VLCS":
        changes = THESIS_VLCS | changes
    if preset == "dino" and selection.has_gpu(args):
        changes = DINO_ON_GPU | changes
    return PRESETS[preset].changed(changes)


def method_for(recipe: Recipe, name: str) -> hooks.Method:
    """Over a probe, a site inside the frozen stages moves up to their end, unless the user has set the sites."""
    method = make_method(name, METHOD_CHANGES)
    chosen = "@sites=" in name or "sites" in METHOD_CHANGES.get(name.partition("@")[0], {})
    if isinstance(method, hooks.FeatureMethod) and recipe.linear_probe and recipe.freeze is not None and not chosen:
        highest = 2 if recipe.token_drop else 3  # a thinned last stage has no map
        method.sites = sorted({min(max(site, recipe.freeze), highest) for site in method.sites})
    return method


def job_settings(recipe: Recipe, method: str, seed: int, data: SourceData) -> Settings:
    """Everything that can change the weights. The target domain is no part of it."""
    identity = {"weights": weight_files.weights_identity(recipe.weights), "method": method, "seed": seed}
    if recipe.running_bank:
        identity |= {"moving_average": asdict(extract_stats.moving_average())}
    return asdict(recipe) | identity | of_method(method_for(recipe, method)) | data.fingerprint()


def make_model(recipe: Recipe, classes: int, device: torch.device) -> models.Classifier:
    name, arguments, weights = recipe.backbone, list[str](), recipe.weights
    if hub := re.fullmatch(r"hf[-_]hub:(.+)", name):
        name, arguments = from_hub(hub[1])
        weights = hub[1] if weights == weight_files.OWN_WEIGHTS else weights
    model = models.Classifier(name, classes, recipe.dropout, recipe.size, [*arguments, *recipe.backbone_args])
    model.initialise(weights)
    model.normalise_by(recipe.mean, recipe.std)
    model.freeze(recipe.freeze)
    model.token_drop = recipe.token_drop
    return models.place(model, device)


def make_learner(recipe: Recipe, method: hooks.Method, model: models.Classifier, steps: int) -> learning.Learner:
    """`steps` are those of one epoch."""
    groups = optimisers.parameter_groups(model, recipe.lr, recipe.head_lr_scale, recipe.layer_decay, recipe.decay_norms)
    momentum = recipe.momentum if recipe.optimizer == "sgd" else recipe.beta1
    more = recipe.nesterov, recipe.beta2, recipe.eps, recipe.precision
    optimizer = optimisers.make_optimizer(recipe.optimizer, groups, recipe.weight_decay, momentum, *more)
    peaks = [group["lr"] for group in optimizer.param_groups]
    plateau = recipe.plateau_factor, recipe.plateau_patience
    schedules: dict[str, Callable[[], Any]] = {
        "onecycle": partial(lr_scheduler.OneCycleLR, optimizer, peaks, recipe.epochs * steps, cycle_momentum=False),
        "step": partial(lr_scheduler.StepLR, optimizer, recipe.step_size, recipe.step_factor),
        "cosine": partial(lr_scheduler.CosineAnnealingLR, optimizer, recipe.epochs, recipe.min_lr),
        "plateau": partial(lr_scheduler.ReduceLROnPlateau, optimizer, "min", *plateau),
    }
    span = recipe.average * recipe.epochs * steps
    method = triplets.WithTriplets(method, recipe.triplet) if recipe.triplet else method
    return learning.Learner(model, method, optimizer, schedules[recipe.schedule](), recipe.precision, span)


def use_cache(model: models.Classifier, recipe: Recipe, method: hooks.Method, train: Labelled, val: Labelled) -> None:
    """Run the frozen stages for what is not yet cached, and let the model start after them where it can."""
    maps = (
        []
        if recipe.crop or recipe.running_bank
        else stage_cache.starting_maps(model, recipe.freeze, method, recipe.flip)
    )
    outputs = maps[:1] + [EMBEDDING] * recipe.linear_probe
    if outputs and recipe.freeze is not None and models.shares_cache(model, recipe.linear_probe):
        outputs += stage_cache.shared_outputs(model, recipe.freeze)
    if outputs:
        # A probe's outputs take the precision of inference, so that extraction and evaluation find them.
        precision = devices.precision(recipe.precision, model.fc.weight.device, training=not recipe.linear_probe)
        train.cache = val.cache = cache = stage_cache.StageCache(model, train.images[0], recipe.size, precision)
        ready = cache.fill(list(dict.fromkeys(outputs)), train.images + val.images)
        if maps and maps[0] in ready and cache.fill(maps[1:], train.images) == maps[1:]:
            model.given = maps[0].stage


def evaluate(learner: learning.Learner, data: Labelled) -> Record:
    with devices.autocast(learner.device, learner.precision):
        return data.scores(data.logits(learner.kept.eval()))


def target_accuracy(learner: learning.Learner, fold: Fold, size: Size) -> float:
    """From the pixels and in float32, as tta.py scores it on a CPU."""
    (model := models.for_inference(learner.kept)).given = None
    target = Labelled(fold.target, fold.sources.classes + fold.unseen_classes, size, learner.device, balanced=False)
    return int((target.logits(model).argmax(1) == target.labels).sum()) / len(fold.target)


def fit(
    recipe: Recipe,
    settings: Settings,
    data: SourceData,
    folder: Path,
    args: Namespace,
    after_epoch: Callable[[History], bool] = lambda history: False,
    notes: Record | None = None,
    final: Callable[[Record], Record] = dict,
    watched: Fold | None = None,
) -> Record:
    """Train on the sources, going on from the state in `folder`, and save there. `after_epoch` returns True to stop."""
    device, method, seed = devices.pick(args.device), method_for(recipe, settings["method"]), settings["seed"]
    if recipe.deterministic:
        devices.make_deterministic()
    torch.manual_seed(seed)
    model = make_model(recipe, len(data.classes), device)
    balanced = recipe.balance == "on"
    train, val = (Labelled(own, data.classes, recipe.size, device, balanced) for own in (data.train, data.val))
    use_cache(model, recipe, method, train, val)

    def save(weights: Record, history: History, precision: str, **more: Any) -> Record:
        kept, fold = kept_epoch(history, recipe.checkpoint), {"classes": data.classes, "sources": data.domains}
        found = {"kept_epoch": kept["epoch"], "history": history, "probe": head, **fold, **(notes or {})}
        found |= {name: value for name, value in kept.items() if name.startswith("val_")}
        content = {"model": final(weights), "network": model.described(), **fold, **more}
        return checkpoints.save_run(folder, content, settings, precision, device, found)

    start, head = time.perf_counter(), None
    if recipe.linear_probe and train.cache:
        head, examples, held = fit_head(model, train, val, recipe.probe_penalty, recipe.views)
        if not recipe.epochs:  # the method and augmentation then act through one more draw of each image
            if type(method) is not hooks.Method or recipe.flip or recipe.crop:
                torch.manual_seed(runs.derived_seed(seed, "probe"))
                feeding = recipe.batch_size, recipe.flip, recipe.crop
                examples = refit_under(method, model, train, examples, head["penalty"], *feeding)
            seen, unseen = (part.scores(model.fc(train.cache.read(EMBEDDING, part.images))) for part in (train, val))
            only = dict(epoch=0, lr=0.0, train_loss=seen["val_loss"], **unseen, seconds=time.perf_counter() - start)
            after_epoch([only])
            more = {"averaged_views": head["averaged_views"], "validated_head": checkpoints.weights_on_host(model.fc)}
            if data.split == "grouped":  # every choice is made and measured, so validation can teach too
                set_head(model, examples + held, head["penalty"])
            return save(checkpoints.weights_on_host(model), [only], train.cache.precision, **more)

    # A last batch of one image is dropped: it has no batch statistics and no partner.
    count = len(data.train) - (len(data.train) % recipe.batch_size == 1)
    steps = -(-count // recipe.batch_size)
    bank = style_statistics.RunningBank(model, extract_stats.moving_average()) if recipe.running_bank else None
    learner = make_learner(recipe, method, model, steps)
    learner.parts |= {"bank": bank} if bank else {}
    state = learner.resume(folder, settings) or {"history": [], "best": None, "stopped": False}
    history: History = state["history"]
    if history:
        print(f"  going on after epoch {len(history)}")
    if args.compile:
        learning.compile_stages(model, device)
    bar = progress(None, "training", recipe.epochs * steps, initial=len(history) * steps)
    while len(history) < recipe.epochs and not state["stopped"]:
        start, lr = time.perf_counter(), learner.optimizer.param_groups[0]["lr"]
        torch.manual_seed(runs.derived_seed(seed, "epoch", len(history)))
        order, total = epoch_order(recipe.batches, train.labels, train.domains)[:count], torch.zeros((), device=device)
        batches = train.inputs(model.train(), order, recipe.batch_size, recipe.flip, recipe.crop)
        for step, ((x, labels), rows) in enumerate(zip(batches, order.split(recipe.batch_size)), 1):
            learner.method.domains = train.domains[rows]
            if bank:
                bank.domains = train.domains[rows]
            total += learner.step([(x, labels, 1.0)], train.criterion) * len(x)
            if recipe.schedule == "onecycle":
                learner.schedule.step()
            if step % learning.CHECK_EVERY == 0:
                bar.set_postfix(loss=learning.finite(total) / (step * recipe.batch_size), refresh=False)
            bar.update()

        entry = dict(epoch=len(history) + 1, lr=lr, train_loss=learning.finite(total) / count, **evaluate(learner, val))
        entry |= {"target_accuracy": target_accuracy(learner, watched, recipe.size)} if watched else {}
        history.append(entry := entry | {"seconds": time.perf_counter() - start})
        if kept_epoch(history, recipe.checkpoint) is entry:
            state["best"] = None if recipe.checkpoint == "last" else checkpoints.weights_on_host(learner.kept)
            state["styles"] = bank and bank.listed()
        if recipe.schedule != "onecycle":
            learner.schedule.step(*[entry["val_loss"]] * (recipe.schedule == "plateau"))
        state["stopped"] = after_epoch(history)
        learner.save(folder, settings, state)
        by_source = ", ".join(f"{name} {value:.1%}" for name, value in entry["val_accuracy_by_domain"].items())
        left = tqdm.format_interval(entry["seconds"] * (recipe.epochs - len(history)))
        bar.write(
            f"  epoch {len(history)}/{recipe.epochs}: loss {entry['train_loss']:.3f}, "
            f"source validation {entry['val_accuracy']:.1%} ({by_source}), {left} left"
        )
    bar.close()
    styles = {"running_bank": state["styles"]} if bank else {}
    return save(state["best"] or checkpoints.weights_on_host(learner.kept), history, learner.precision, **styles)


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
    """`queued` jobs run in this process, starting with this one; 0 if this is not the first."""
    from torch.utils.tensorboard import SummaryWriter

    def log(history: History) -> bool:
        entry = history[-1]
        scalars = {name: entry[name] for name in ("lr", "train_loss", "val_loss", "val_accuracy")}
        scalars |= {f"val_accuracy/{name}": value for name, value in entry["val_accuracy_by_domain"].items()}
        with SummaryWriter(str(run.folder / "tensorboard"), purge_step=entry["epoch"]) as writer:
            for name, value in scalars.items():
                writer.add_scalar(name, value, entry["epoch"])
        if queued and entry["epoch"] == 1:
            left = tqdm.format_interval(entry["seconds"] * (recipe.epochs * queued - 1))
            print(f"  At this pace the training of all jobs ends in about {left}")
        return False

    with files.locked(run.folder):
        if runs.untrained(run.folder, settings, args.overwrite):  # another process may have done it meanwhile
            work = adopted.take_over if args.adopt else partial(fit, after_epoch=log, watched=watched)
            work(recipe, settings, data, run.folder, args, notes=notes)


def check_model(recipe: Recipe, methods: Sequence[str], weights: bool) -> models.Classifier:
    """Refuse a model that cannot be built, had, fed or trained by these methods."""
    model = make_model(recipe if weights else replace(recipe, weights="none"), 2, torch.device("cpu")).eval()
    optimisers.parameter_groups(model, recipe.lr, recipe.head_lr_scale, recipe.layer_decay)
    if recipe.running_bank:
        model.need_maps("running_bank", "Drop it.")
    if recipe.token_drop:
        model.family.thinned(torch.zeros(1, 16, 1), recipe.token_drop)
    for name in methods:
        method = method_for(recipe, name)
        if isinstance(method, hooks.EmbeddingMethod) and recipe.freeze == models.LAST_STAGE:
            raise UserError(f"{name} trains the embedding, which this recipe freezes. Try --preset dino or cpu.")
        if method.mixes_labels and recipe.triplet:
            raise UserError(f"a mixed image has no one identity for triplets. Drop {name}, or set triplet=0.")
        if isinstance(method, hooks.FeatureMethod):
            model.need_maps(name, "Pass --method baseline or mixup, or another --backbone.")
            if recipe.token_drop and models.LAST_STAGE in method.sites:
                raise UserError(f"{name} acts on stage 3's map, which token_drop breaks up. Pass --set token_drop=0.")
            if of_method(method) != of_method(make_method(name, METHOD_CHANGES)):
                print(f"{name} acts at stages {method.sites}; {name}@sites=... reaches into the frozen ones")
        if isinstance(method, hooks.EnIn):
            model.review_mask(recipe.size, "EnIn")
    try:
        with torch.no_grad():
            model(torch.zeros(1, 3, *sides(recipe.size)))
    except (RuntimeError, AssertionError) as error:
        cause = f"{recipe.backbone} fails on {recipe.image_size} px ({first_line(error)})"
        raise UserError(f"{cause}. Pass another --image-size.") from None
    return model


def review_fold(test_domain: str, recipe: Recipe, methods: list[str], data: SourceData, dataset: Dataset) -> None:
    """Refuse what cannot work on this fold, and say what a user would not expect of it."""
    if needy := [name for name in methods if method_for(recipe, name).least_sources > len(data.domains)]:
        raise UserError(f"{needy[0]} aligns sources with each other, and this fold has one. Add one, or drop it.")
    if recipe.batches == "domains" and recipe.batch_size < 2 * len(data.domains):
        raise UserError(f"batches=domains needs two images of each of {len(data.domains)} sources. Raise --batch-size.")
    if dataset.parts and data.split != "given" and not dataset.known:
        print("The sources' train, val and test folders are pooled and split anew; --set split=given keeps them")
    if recipe.split == "official" and data.split != "official":
        warn(f"no official lists lie beside the data, so the fold {test_domain} uses an 80/20 split")
    if unseen := sorted({sample.label for sample in dataset.domains.get(test_domain, [])} - {"", *data.classes}):
        warn(f"only {test_domain} has the classes {', '.join(unseen)}: they are not learnt, and will count as errors")
    for note in data.notes:
        warn(f"fold {test_domain}: {note}")
    if recipe.weights.lower() == "none" and recipe.freeze is not None:
        warn(f"stages up to {recipe.freeze} are frozen at random weights; pass --set freeze=none to train them")


def tuned_on(recipe: Recipe, data: SourceData) -> Settings:
    """What a search's choice holds for."""
    model = {"backbone": recipe.backbone, "weights": weight_files.weights_identity(recipe.weights)}
    return {**model, "image_size": recipe.image_size, "sources": data.domains, **data.fingerprint()}


def untrained(run: Run, settings: Settings, asked: list[str], cache: ImageCache) -> bool:
    then = runs.as_released(
        run.folder / "train.json", settings, asked, lambda: selection.sources_of(run, cache).fingerprint()
    )
    return runs.untrained(run.folder, then, False)


def watched_target(cache: ImageCache, test_domain: str, recipe: Recipe, data: SourceData) -> Fold:
    if test_domain == datasets.NO_DOMAIN or not recipe.epochs:
        raise UserError("--watch-target needs epochs and a held-out domain. Pass those, or drop it.")
    if not (fold := cache.target(test_domain, data, recipe.size, recipe.reading, recipe.split)).target:
        raise UserError(f"every image of {test_domain} is tied to the sources. Drop --watch-target.")
    return fold


def data_notes(cache: ImageCache, data: SourceData, args: Namespace) -> Record:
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
        "train_files": [image.path for image in data.train],
        "val_files": [image.path for image in data.val],
    }


def report(run: Run, args: Namespace) -> None:
    record, seen = run.record(), "on source images, which it may know," if args.adopt else "source validation"
    if args.watch_target and not all("target_accuracy" in entry for entry in record["history"]):
        warn(f"{run.name} was trained without --watch-target, wholly or in part; --overwrite trains it again")
    print(f"{run.folder}:", "not scored" if record["val_accuracy"] is None else f"{seen} {record['val_accuracy']:.1%}")
    if scores := record["val_by_class"]:
        print(f"  {recall_line(scores)}")
        for problem in problems(scores):
            warn(f"in source validation, {run.name} {problem}")


def main(args: Namespace) -> None:
    named, experiment = adopted.prepare(args), selection.open_experiment(args)
    changes, methods = flags.recipe_changes(args), selection.method_names(args)
    recipe = resolve_recipe(args, experiment.preset, None, changes)
    if not args.adopt:
        check_model(recipe, methods, weights=jobs.elsewhere(args))  # before any image is read; nodes may be offline
    of_loop = list(asdict(recipe))[list(asdict(recipe)).index("checkpoint") :]
    if not recipe.epochs and (idle := [name for name in changes if name in of_loop]):
        warn(f"{some(idle)}: no effect with 0 epochs, where the head is fitted to convergence; pass --epochs to use")
    cache = selection.open_data(args, experiment)
    dataset, planned = cache.dataset, {}
    sources = selection.source_domains(args, list(dataset.domains), dataset.known)
    preset = asdict(resolve_recipe(args, experiment.preset, dataset.known, {}))
    for test_domain in selection.held_out(args, dataset):
        config, tuning, then = flags.read_config(args.config, experiment, runs.fold_name(test_domain, sources))
        recipe = resolve_recipe(args, experiment.preset, dataset.known, config | changes)
        data = cache.sources(test_domain, recipe.size, recipe.split, recipe.reading, sources)
        data = adopted.with_classes(data, named, args.unlabelled) if args.adopt else data
        review_fold(test_domain, recipe, methods, data, dataset)
        watched = watched_target(cache, test_domain, recipe, data) if args.watch_target else None
        if then and (other := [name for name, value in tuned_on(recipe, data).items() if then[name] != value]):
            warn(f"--config was tuned on another model or other images ({some(other)}); tune.py --overwrite tunes anew")
        asked = [name for name, value in asdict(recipe).items() if value != preset[name]]
        notes = {"test_domain": test_domain, "tuning": tuning, "changed": asked, **data_notes(cache, data, args)}
        notes["tuned"] = [name for name in config if tuning and name not in changes]
        for method, seed in product(methods, args.seed or SEEDS.get(experiment.preset, [SEED])):
            run = Run(experiment, method, test_domain, seed, sources)
            settings = job_settings(recipe, method, seed, data) | ({"adopted": data.classes} if args.adopt else {})
            needed = args.overwrite or untrained(run, settings, asked, cache)
            work = partial(train_job, run, recipe, settings, data, watched, notes, args)
            planned[run] = jobs.Job(run.name, work, run.folder / "train.log", needed, trains=True)
    if (todo := [run for run, job in planned.items() if job.needed]) and not jobs.elsewhere(args):
        planned[todo[0]] = replace(planned[todo[0]], work=partial(planned[todo[0]].work, queued=len(todo)))
    jobs.run(list(planned.values()), args)
    for run in planned:
        report(run, args)


if __name__ == "__main__":
    jobs.script(get_parser, main)
