"""Train source models, one for each method, held-out domain and seed.

    python train.py --dataset PACS --method baseline mixstyle enin
    python train.py --dataset PACS --test-domain sketch --method enin@patch_ratio=0.5
    python train.py --dataset my/folder --test-domain none

Edit the settings at the top of train.py, or pass flags: a flag beats --config, which beats the preset.
"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import datasets
import flags
import recipes
from loading import catalog, selection, splits
from loading.image_cache import SourceData
from optimisation.configs import config_file, read_config, review_tuning
from optimisation.reviews import check_later_stages, print_validation, review_fold
from plumbing import files, jobs, runs
from plumbing.errors import UserError, some, warn
from plumbing.records import Epoch, RunNotes, Settings, Trained
from plumbing.runs import Experiment, Run
from recipes import Recipe

if TYPE_CHECKING:
    from models import Classifier

# What every preset starts from.
COMMON = Recipe(
    # model
    backbone="resnet50",  # resnet18, resnet34, resnet50, resnet101, tiny, or a timm name
    weights="IMAGENET1K_V1",  # a torchvision name, a Hugging Face repository, a file, pretrained, or none
    image_size=224,
    width=None,  # None: square images; else image_size is their height
    freeze=None,  # None: fine-tune everything; k: fix the stem and stages up to k (-1: the stem, 3: all but the head)
    dropout=0.0,
    token_drop=0.0,  # a ViT's last stage trains without this share of the patch tokens, which is quicker
    linear_probe=False,  # first fit the head to convergence on the pretrained embeddings; epochs may then be 0
    probe_penalty=None,  # None: chosen by leaving out one source at a time
    # loop
    epochs=50,
    batch_size=64,
    checkpoint="best",  # best: by source validation accuracy; balanced: by the mean recall there; last
    average=0.0,  # keep a moving average of the weights that spans this share of the steps; 0: none
    precision="auto",  # auto: 16 bits where the hardware has them; fp32, bf16, fp16
    deterministic=False,  # True: a GPU repeats its results bit for bit, in the later stages too, and is slower
    triplet=0.0,  # the weight of a batch-hard triplet loss; best with batches="classes"
    running_bank=False,  # keep a moving average of the styles meanwhile, for extract_stats.py --estimator training
    # data
    split="stratified",  # 80/20; grouped: also keeps copies together; official: PACS's lists; given: your own split
    balance="off",  # on: every class weighs the same in the loss; auto: if one has 3 times the images of another
    intensity=None,  # for pixels deeper than 8 bits: "image" or "LOW,HIGH"
    resize="stretch",  # pad and crop keep the aspect ratio
    batches="shuffled",  # domains: each source has the same part of a batch; classes: four images of each class in it
    flip=0.0,  # probability of a horizontal flip
    crop=0.0,  # probability of a random crop out of 1.125 times the size
    # optimiser
    optimizer="sgd",  # sgd, adam, adamw
    lr=1e-3,
    head_lr_scale=1.0,
    layer_decay=1.0,  # the rate falls by this factor with each block below the last
    weight_decay=5e-4,
    decay_norms=True,  # False: no weight decay on norms, biases and tokens
    momentum=0.9,  # sgd
    nesterov=False,  # sgd
    beta1=0.9,  # adam, adamw
    beta2=0.999,
    eps=1e-8,
    # schedule
    schedule="cosine",  # step, cosine, plateau, onecycle
    step_size=20,  # step: epochs between cuts
    step_factor=0.1,
    min_lr=0.0,  # cosine
    plateau_factor=0.1,  # plateau: on the source validation loss
    plateau_patience=4,
)

# Ours: a head on frozen DINOv2-S.
PROBE = replace(
    COMMON,
    backbone="vit_small_patch14_dinov2.lvd142m",
    weights="pretrained",
    freeze=3,
    linear_probe=True,
    epochs=0,
    checkpoint="balanced",
    split="grouped",
    balance="auto",
)

# Dassl's recipe, on which InPer builds.
INPER = replace(COMMON, checkpoint="last", split="official", flip=0.5, crop=0.5)

PRESETS = {
    # The thesis's Table 9.
    "thesis": replace(
        COMMON,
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
    "cpu": replace(
        COMMON,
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
    # Ours: the probe, then its last three blocks fine-tuned.
    "dino": replace(
        PROBE,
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
    "demo": replace(
        COMMON,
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

SEEDS = {
    "thesis": [42, 7, 0],
    "inper18": [1, 2, 3, 4, 5],
    "inper50": [1, 2, 3, 4, 5],
    "inper18_short": [1],
    "cpu": [42],
    "demo": [42],
}

# Changes to the training methods, whose settings and defaults are the fields of their classes in hooks.py.
# For example "enin": {"sites": [0, 1, 2], "p": 1.0}. `sites` are stages (-1: the stem), `p` is per site and batch.
METHOD_CHANGES: dict[str, Settings] = {
    "mixstyle": {},  # sites, p, alpha
    "enin": {},  # sites, p, alpha, patch_ratio, upper_share, mask_term
    "enin_weighted": {},  # the same
    "dsu": {},  # sites, p
    "padain": {},  # sites, p
    "mixup": {},  # alpha
    "efdmix": {},  # sites, p, alpha
    "rsc": {},  # channel_share, image_share
    "coral": {},  # weight
}
METHODS = recipes.MethodTable(METHOD_CHANGES)


def add_recipe_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("recipe (default: the preset's)")
    add = group.add_argument
    add("--epochs", type=int)
    add("--image-size", type=int)
    add("--batch-size", type=int)
    add("--lr", type=float)
    flags.add_intensity(group)
    flags.add_model(group, "train.py")
    add("--compile", action="store_true", help="use torch.compile, with CUDA graphs on a GPU; needs a C++ compiler")


def get_parser() -> ArgumentParser:
    parser = flags.PlanParser(__doc__)
    flags.add_selection(parser, f"baseline; also {', '.join(METHOD_CHANGES)}", "the preset's")
    parser.add_argument("--config", help="a JSON file of settings; tuned or tuned-per-fold for what tune.py chose")
    parser.add_argument(
        "--plan", action="store_true", help="check the flags, also tta.py's --mode and its settings, and stop"
    )
    flags.add_exclude(parser)
    add_recipe_flags(parser)
    jobs.add_flags(parser)
    return parser


def flag_changes(args: Namespace) -> Settings:
    return flags.recipe_changes(args, ["epochs", "image_size", "batch_size", "lr", "intensity"])


def resolve_recipe(preset: str, known: catalog.Known | None, changes: Settings, gpu: bool = False) -> Recipe:
    if preset not in PRESETS:
        raise UserError(f"there is no preset '{preset}'. Choose from: {', '.join(PRESETS)}.")
    if preset == "thesis" and known and known.name == "VLCS":
        changes = THESIS_VLCS | changes
    if preset == "dino" and gpu:
        changes = DINO_ON_GPU | changes
    recipe = PRESETS[preset].changed(changes)
    if recipe.batch_size < 2:
        raise UserError("training needs batch statistics. Pass a --batch-size of 2 or more.")
    return recipe


def recipe_for(args: Namespace, experiment: Experiment, known: catalog.Known | None, config: Settings) -> Recipe:
    gpu = experiment.preset == "dino" and selection.has_gpu(args)
    return resolve_recipe(experiment.preset, known, config | flag_changes(args), gpu)


def method_settings(recipe: Recipe, method: str) -> Settings:
    """Over a probe, a site inside the frozen stages moves up to their end, unless the variant's name sets the sites."""
    settings = recipes.method_settings(method, METHODS)
    chosen = "sites" in recipes.split_variant(method)[1] or "sites" in METHOD_CHANGES.get(method.partition("@")[0], {})
    if recipe.linear_probe and recipe.freeze is not None and "sites" in settings and not chosen:
        highest = 2 if recipe.token_drop else 3  # a thinned last stage has no map
        settings["sites"] = sorted({min(max(site, recipe.freeze), highest) for site in settings["sites"]})
    return settings


def check_model(recipe: Recipe, methods: list[str], weights: bool) -> "Classifier":
    import training

    made = {name: recipes.make_method(name, method_settings(recipe, name)) for name in methods}
    return training.check(recipe, made, weights)


def job_settings(recipe: Recipe, method: str, seed: int, data: SourceData) -> Settings:
    """Everything that can change the weights. The target domain is no part of it."""
    identity = {"weights": recipes.weights_identity(recipe.weights), "method": method, "seed": seed}
    own = {f"method.{name}": value for name, value in method_settings(recipe, method).items()}
    return recipes.recorded(recipe) | identity | own | data.fingerprint()


def fit(recipe: Recipe, settings: Settings, data: SourceData, folder: Path, args: Namespace, **more: Any) -> Trained:
    """Train with `job_settings`, write `folder/model.pth`, and return what belongs in its JSON."""
    import training
    from optimisation import checkpoints
    from plumbing import devices

    device = devices.pick(args.device)
    own = {name.removeprefix("method."): value for name, value in settings.items() if name.startswith("method.")}
    method = recipes.make_method(settings["method"], own)
    fitted = training.fit(
        recipe, method, data, settings["seed"], device, folder, settings, args.overwrite, args.compile, **more
    )
    content: dict[str, Any] = {"model": fitted.weights, "classes": data.classes, "sources": data.domains}
    content |= {"running_bank": fitted.styles} if fitted.styles else {}
    return {
        **checkpoints.save_model(folder, content, settings, fitted.precision, device),
        "kept_epoch": fitted.epoch["epoch"],
        "val_accuracy": fitted.epoch["val_accuracy"],
        "val_accuracy_by_domain": fitted.epoch["val_accuracy_by_domain"],
        "val_balanced_accuracy": fitted.epoch.get("val_balanced_accuracy", fitted.epoch["val_accuracy"]),
        "val_by_class": fitted.epoch.get("val_by_class", {}),  # an epoch that an older release ran has none
        "history": fitted.history,
        "probe": fitted.probe,
    }


def log_scalars(folder: Path, history: list[Epoch]) -> bool:
    from torch.utils.tensorboard import SummaryWriter

    entry = history[-1]
    scalars = {"lr": entry["lr"], "train_loss": entry["train_loss"]}
    scalars |= {"val_loss": entry["val_loss"], "val_accuracy": entry["val_accuracy"]}
    scalars |= {f"val_accuracy/{name}": value for name, value in entry["val_accuracy_by_domain"].items()}
    with SummaryWriter(str(folder / "tensorboard"), purge_step=entry["epoch"]) as writer:
        for name, value in scalars.items():
            writer.add_scalar(name, value, entry["epoch"])
    return False  # never a reason to stop


def after_epoch(folder: Path, epochs: int, queued: int, history: list[Epoch]) -> bool:
    """`queued` jobs run in this process, starting with this one; 0 if this is not the first."""
    if queued and epochs and len(history) == 1:
        seconds = history[0]["seconds"] * (epochs * queued - 1)
        print(f"  At this pace the training of all jobs ends in about {timedelta(seconds=round(seconds))}", flush=True)
    return log_scalars(folder, history)


def needs_training(folder: Path, settings: Settings, overwrite: bool) -> bool:
    return runs.needs_work(folder / "train.json", settings, overwrite, folder / "model.pth")


def train_job(
    run: Run, recipe: Recipe, settings: Settings, data: SourceData, notes: RunNotes, args: Namespace, queued: int = 0
) -> None:
    from optimisation import checkpoints

    with files.locked(run.folder):
        if needs_training(run.folder, settings, args.overwrite):  # another process may have done it meanwhile
            report = partial(after_epoch, run.folder, recipe.epochs, queued)
            result = fit(recipe, settings, data, run.folder, args, after_epoch=report)
            fold = {"test_domain": run.test_domain, "sources": data.domains, "classes": data.classes}
            listing = {
                "split": data.split,
                "skipped": data.skipped,
                "train_files": [image.path for image in data.train],
                "val_files": [image.path for image in data.val],
            }
            checkpoints.mark_done(run.folder, {**result, **fold, **notes, **listing})


def review_recipe(recipe: Recipe, changes: Settings, methods: list[str]) -> None:
    if not recipe.epochs and (idle := [name for name in changes if name in recipes.LOOP_SETTINGS]):
        warn(f"{some(idle)}: no effect with 0 epochs, where the head is fitted to convergence; pass --epochs to use")
    for method in methods:
        sites = method_settings(recipe, method).get("sites")
        if sites != recipes.method_settings(method, METHODS).get("sites"):
            print(f"{method} acts at stages {sites}, where the frozen ones end; {method}@sites=... reaches into them")
        if method.startswith("enin") and recipe.backbone in recipes.BACKBONES:
            recipes.review_mask(recipe.image_size, "EnIn")


def print_plan(args: Namespace, experiment: Experiment, methods: list[str], seeds: list[int]) -> None:
    """Needs no download: the domains of a named data set are known."""
    known = catalog.lookup(args.dataset)
    if known:
        sources = selection.source_domains(args, list(known.counts), known)
        folds = selection.test_domains(args, list(known.counts), known)
    else:
        dataset = datasets.scan(Path(args.dataset), exclude=args.exclude or ())
        sources = selection.source_domains(args, list(dataset.domains), dataset.known)
        folds = selection.folds(args, dataset, recipe_for(args, experiment, None, {}).split)
    folds = [runs.fold_name(domain, sources) for domain in folds]
    for fold in folds:
        config, _ = read_config(args.config, experiment, fold)
        recipe_for(args, experiment, known, config)
    print(
        f"Jobs per stage: {len(methods) * len(folds) * len(seeds)} = methods ({', '.join(methods)}) x "
        f"folds ({', '.join(folds)}) x seeds ({', '.join(map(str, seeds))}), in {experiment.folder}"
    )


def main() -> None:
    args = get_parser().parse_args()
    experiment = selection.open_experiment(args)
    changes, methods = flag_changes(args), selection.method_names(args)
    recipe = recipe_for(args, experiment, None, {})  # a wrong flag is refused before any image is read
    for method in methods:
        recipes.method_settings(method, METHODS)
    seeds = list(dict.fromkeys(args.seed or SEEDS.get(experiment.preset, [42])))
    if args.plan:
        jobs.check(args)
        check_later_stages(
            args.later, experiment, methods, check_model(recipe, methods, weights=False), recipe.running_bank
        )
        print_plan(args, experiment, methods, seeds)
        return
    review_recipe(recipe, changes, methods)
    if recipe.backbone not in recipes.BACKBONES or recipe.token_drop or recipe.freeze == 3:  # a wrong name or size, too
        check_model(recipe, methods, weights=False)
    cache = selection.open_data(args, experiment)
    dataset, planned = cache.dataset, []
    todo: list[jobs.Job] = []
    selection.review_parts(dataset, recipe.split)
    for test_domain in selection.folds(args, dataset, recipe.split):
        sources = selection.source_domains(args, list(dataset.domains), dataset.known)
        config, tuning = read_config(args.config, experiment, fold := runs.fold_name(test_domain, sources))
        recipe = recipe_for(args, experiment, dataset.known, config)
        data = cache.sources(test_domain, recipe.size, recipe.split, recipe.reading, sources)
        review_fold(test_domain, recipe, data, dataset)
        if len(data.domains) == 1 and any(method.startswith("coral") for method in methods):
            raise UserError("coral aligns sources with each other, and this fold has one. Add one, or drop coral.")
        for leak in (leaks := splits.leaks(dataset, data.train, data.val, data.split, cache.pictures)):
            warn(f"fold {test_domain}: {leak}")
        if tuning:
            review_tuning(config_file(args.config, experiment), fold, recipe, data)
        preset = asdict(resolve_recipe(experiment.preset, dataset.known, {}, selection.has_gpu(args)))
        notes = RunNotes(
            data_folder=str((dataset.manifest or dataset.root).absolute()),
            exclude=args.exclude or [],
            leaks=leaks,
            counts=dataset.counts(),
            tuning=tuning,
            tuned=[name for name in config if tuning and name not in changes],
            changed=[name for name, value in asdict(recipe).items() if value != preset[name]],
        )
        for method in methods:
            for seed in seeds:
                planned.append(run := Run(experiment, method, test_domain, seed, sources))
                settings = job_settings(recipe, method, seed, data)
                if needs_training(run.folder, settings, args.overwrite):
                    work = partial(train_job, run, recipe, settings, data, notes, args)
                    todo.append(jobs.Job(run.name, work, run.folder / "train.log"))
    if todo and jobs.elsewhere(args):  # fetch the weights once, and here: nodes may be offline
        check_model(recipe, methods, weights=True)
    elif todo:
        todo[0] = replace(todo[0], work=partial(todo[0].work, queued=len(todo)))
    jobs.run(todo, args, len(planned) - len(todo))
    for run in planned:
        print_validation(run)


if __name__ == "__main__":
    jobs.script(main)
