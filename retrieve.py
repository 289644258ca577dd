"""Instance retrieval, InPer's third task: train on some identities, and rank a gallery of others in a new domain.

    python retrieve.py --dataset data/Office31 --test-domain amazon --method untrained baseline mixstyle enin
    python retrieve.py --dataset people --preset reid --test-domain MSMT17 --mode plain single_1
    python retrieve.py --run RUN_DIR --query photo.jpg --images FOLDER

--dataset is a folder in Market-1501's or MSMT17's layout, a folder of such, or any data set of train.py.
"""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import flags
import modes
import recipes
from datasets import NO_DOMAIN
from loading import catalog, selection
from loading.image_cache import ImageCache, SourceData, cache_folder
from modes import Mode
from plumbing import arguments, files, jobs, runs
from plumbing.errors import UserError, some
from plumbing.records import Settings
from recipes import Recipe
from retrieval import protocols
from retrieval.protocols import Collection, Parts

# After the set-up of MixStyle's re-identification. train.py explains the settings.
REID = Recipe(
    backbone="resnet50",
    weights="IMAGENET1K_V1",
    image_size=256,
    width=128,
    freeze=None,
    dropout=0.0,
    epochs=60,
    batch_size=32,
    checkpoint="last",
    precision="auto",
    split="stratified",
    triplet=0.0,  # for batch-hard triplets beside the identity loss: 1.0, with batches="classes"
    batches="shuffled",
    flip=0.5,
    crop=0.0,
    optimizer="adam",
    lr=3e-4,
    head_lr_scale=1.0,
    weight_decay=5e-4,
    momentum=0.9,
    nesterov=False,
    beta1=0.9,
    beta2=0.999,
    eps=1e-8,
    schedule="step",
    step_size=20,
    step_factor=0.1,
    min_lr=0.0,
    plateau_factor=0.1,
    plateau_patience=4,
)
SHORT = replace(REID, width=None, optimizer="adamw", weight_decay=0.05, schedule="onecycle")
PRESETS = {
    "reid": REID,
    # As train.py's.
    "cpu": replace(
        SHORT,
        backbone="resnet18",
        weights="timm/{backbone}.a1_in1k",
        image_size=128,
        freeze=1,
        epochs=2,
        lr=1e-3,
        head_lr_scale=3.0,
    ),
    "demo": replace(SHORT, backbone="tiny", weights="none", image_size=72, epochs=4, precision="fp32", lr=5e-3),
}
SEEDS = [42]
UNTRAINED = "untrained"  # as a method: the pretrained backbone as it is
TOP = 10

# Changes to the training methods, as at the top of train.py.
METHOD_CHANGES: dict[str, Settings] = {}
METHODS = recipes.MethodTable(METHOD_CHANGES)


@dataclass(frozen=True)
class RetrievalRun:
    experiment: Path
    method: str
    fold: str
    seed: int
    recipe: Recipe
    data: SourceData
    root: Path
    target: Parts
    target_digest: str

    @property
    def name(self) -> str:
        return f"{self.method}/{self.fold}/seed{self.seed}"

    @property
    def folder(self) -> Path:
        return self.experiment / self.name

    def settings(self) -> Settings:
        own = {} if self.method == UNTRAINED else recipes.recorded_method_settings(self.method, METHODS)
        identity = {"weights": recipes.weights_identity(self.recipe.weights), "method": self.method, "seed": self.seed}
        return recipes.recorded(self.recipe) | identity | own | self.data.fingerprint()

    def needs_training(self, overwrite: bool) -> bool:
        return runs.needs_work(self.folder / "train.json", self.settings(), overwrite, self.folder / "model.pth")

    def result(self, mode: Mode) -> Path:
        return (self.folder if mode.name == "plain" else self.folder / mode.name) / "retrieval.json"

    def scoring_settings(self, mode: Mode) -> Settings:
        return {
            **mode.settings,
            "checkpoint": files.file_digest(self.folder / "model.pth"),
            "target": self.target_digest,
        }

    def unscored(self, wanted: list[Mode], overwrite: bool) -> list[Mode]:
        markers = [(mode, self.result(mode)) for mode in wanted]
        return [
            m for m, at in markers if runs.needs_work(at, self.scoring_settings(m), overwrite, at.with_suffix(".npz"))
        ]


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    presets = f"{', '.join(PRESETS)} (default: demo for the demo set, reid with a GPU, else cpu)"
    flags.add_selection(parser, f"baseline; also those of train.py, and {UNTRAINED}", str(SEEDS[0]), presets)
    flags.add_exclude(parser)
    add = parser.add_argument
    add("--mode", nargs="+", default=[], help="style modes to score beside plain, such as single_1")
    add("--epochs", type=int)
    add("--image-size", type=int, help="the height; --set width=N gives another width")
    add("--batch-size", type=int)
    add("--lr", type=float)
    flags.add_intensity(parser)
    flags.add_model(parser, "retrieve.py")
    add = parser.add_argument_group("searching a folder").add_argument
    add("--run", type=Path, help="a run folder of retrieve.py or train.py")
    add("--query", type=Path, metavar="IMAGE")
    add("--images", type=Path, metavar="FOLDER")
    add("--top", type=arguments.positive, help=f"how many to list (default: {TOP})")
    jobs.add_flags(parser)
    return parser


def make_method(name: str) -> Any:
    name = "baseline" if name == UNTRAINED else name
    return recipes.make_method(name, recipes.method_settings(name, METHODS))


def train(run: RetrievalRun, args: Namespace) -> None:
    import torch

    import training
    from optimisation import checkpoints
    from optimisation.learner import weights_on_host
    from plumbing import devices

    device, settings = devices.pick(args.device), run.settings()
    if run.method == UNTRAINED:
        torch.manual_seed(run.seed)
        weights = weights_on_host(training.make_model(run.recipe, len(run.data.classes), device))
        history, precision = [], "fp32"
    else:
        method = make_method(run.method)
        fitted = training.fit(run.recipe, method, run.data, run.seed, device, run.folder, settings, args.overwrite)
        weights, history, precision = fitted.weights, fitted.history, fitted.precision
    content = {"model": weights, "classes": run.data.classes, "sources": run.data.domains}
    saved = checkpoints.save_model(run.folder, content, settings, precision, device)
    checkpoints.mark_done(run.folder, {**saved, "history": history, "classes": run.data.classes})


def score(run: RetrievalRun, wanted: list[Mode], args: Namespace) -> None:
    import adapt
    import banks
    import models
    from plumbing import devices
    from retrieval import embedding, ranking

    device = devices.pick(args.device)
    engine = adapt.Engine(models.load_checkpoint(run.folder / "model.pth", device), None, run.recipe.precision)
    made = {"precision": engine.precision, **devices.provenance(device)}
    if any(mode.style for mode in wanted):
        of_bank = {"checkpoint": files.file_digest(run.folder / "model.pth")}
        if runs.needs_work(run.folder / "bank.json", of_bank, args.overwrite, run.folder / "bank.pth"):
            banks.save(embedding.source_bank(engine, run.data), run.folder, of_bank, made)
        engine.bank = banks.load(run.folder, device, "the same command")
    embed = partial(embedding.embed, engine, run.recipe.reading, run.root, wanted=wanted, scratch=run.folder)
    queries = embed(run.target.query)
    galleries = queries if run.target.gallery == run.target.query else embed(run.target.gallery)
    for mode, query, gallery in zip(wanted, queries, galleries):
        scores, marker = ranking.score(query, gallery), run.result(mode)
        names = {"method": run.method, "mode": mode.name, "domain": run.fold, "seed": run.seed}
        examples = embedding.examples(query, gallery, run.target.query, run.target.gallery)
        details = {"sources": run.data.domains, "settings": run.scoring_settings(mode), "examples": examples}
        marker.unlink(missing_ok=True)
        embedding.save(marker.with_suffix(".npz"), {"query": query, "gallery": gallery})
        files.write_json(marker, {"format": files.FORMAT, **names, **scores, **details, **made})
        print(f"  {mode.name}: mAP {scores['mAP']:.1%}, rank 1 {scores['rank1']:.1%}", flush=True)


def retrieval_job(run: RetrievalRun, wanted: list[Mode], args: Namespace) -> None:
    with files.locked(run.folder):
        if run.needs_training(args.overwrite):
            train(run, args)
        if unscored := run.unscored(wanted, args.overwrite):
            score(run, unscored, args)


def target_digest(collection: Collection, name: str, data: SourceData) -> str:
    """Also refuses a test image that was trained on."""
    parts = collection.domains[name]
    if not parts.query:
        raise UserError(f"{name} has no image of an identity to test. Add some, or pass another --test-domain.")
    contents = {shot.path: files.file_digest(collection.root / shot.path) for shot in parts.query + parts.gallery}
    trained = {image.content for image in data.train + data.val}
    if copies := [path for path, content in contents.items() if content in trained]:
        raise UserError(
            f"{len(copies)} test images are also training images: {some(copies)}. Remove or --exclude them."
        )
    return files.digest([parts.query, parts.gallery, contents])


def plan(args: Namespace, experiment: runs.Experiment, recipe: Recipe) -> list[RetrievalRun]:
    known, folder = catalog.lookup(args.dataset), selection.data_folder(args, experiment)
    collection = protocols.read(folder, known, args.exclude or ())
    names, planned = list(collection.domains), []
    cache = ImageCache(collection.training_set(), cache_folder(args.out) / "retrieval")
    sources = selection.source_domains(args, names, collection.known)
    for name in selection.test_domains(args, names, collection.known):
        if name == NO_DOMAIN:
            raise UserError(f"retrieval needs a domain to test on. Pass --test-domain one of: {', '.join(names)}.")
        only = sources or [other for other in names if other != name] or names  # one domain tests its own others
        data = cache.sources(name, recipe.size, recipe.split, recipe.reading, only)
        parts = collection.domains[name]
        print(f"{name}: {len(parts.query)} queries, {len(parts.gallery)} in the gallery")
        place = recipe, data, collection.root, parts, target_digest(collection, name, data)
        for method in selection.method_names(args):
            seeds = list(dict.fromkeys(args.seed or SEEDS))
            for seed in seeds[:1] if method == UNTRAINED and recipe.weights != "none" else seeds:
                planned.append(RetrievalRun(experiment.folder, method, runs.fold_name(name, sources), seed, *place))
    return planned


def search(args: Namespace) -> None:
    if not (args.run and args.query and args.images):
        raise UserError("a search needs all of --run, --query and --images. Add what is missing.")
    mode = modes.parse(*args.mode[:1] or ["plain"])
    if len(args.mode) > 1 or mode.kind not in ("plain", "style"):
        raise UserError("a search takes one --mode: plain, or a style mode such as single_1.")

    from adaptation.deployment import Deployment
    from retrieval import embedding

    deployment = Deployment(args.run, mode, args.device, "auto", args.intensity)
    found = embedding.search(deployment, args.query, deployment.stream(args.images, 0, args.exclude or ()))
    print("similarity\tpath")
    for similarity, name in found[: args.top or TOP]:
        print(f"{similarity:.4f}\t{name}")


def main() -> None:
    args = get_parser().parse_args()
    if args.run or args.query or args.images or args.top:
        search(args)
        return
    args.preset = args.preset or (
        "demo" if args.dataset.lower() == "demo" else "reid" if selection.has_gpu(args) else "cpu"
    )
    if args.preset not in PRESETS:
        raise UserError(
            f"retrieval has no preset '{args.preset}'. Choose from {', '.join(PRESETS)}, and add --backbone."
        )
    experiment = replace(selection.open_experiment(args, remark=False), out=args.out / "retrieve")
    recipe = PRESETS[args.preset].changed(
        flags.recipe_changes(args, ["epochs", "image_size", "batch_size", "lr", "intensity"])
    )
    wanted = modes.from_flags(["plain", *args.mode], Namespace())
    if others := [mode.name for mode in wanted if mode.kind not in ("plain", "style")]:
        raise UserError(f"{some(others)}: these classify. Retrieval takes the style modes, such as single_1.")

    import training

    methods = {name: make_method(name) for name in selection.method_names(args)}
    model = training.check(recipe, methods, weights=jobs.elsewhere(args))
    if len(wanted) > 1:
        model.need_maps(wanted[1].name, "Drop --mode.")
    planned = plan(args, experiment, recipe)
    todo = [
        jobs.Job(run.name, partial(retrieval_job, run, wanted, args), run.folder / "retrieve.log")
        for run in planned
        if run.needs_training(args.overwrite) or run.unscored(wanted, args.overwrite)
    ]
    jobs.run(todo, args, len(planned) - len(todo))

    from retrieval import summary

    with files.locked(experiment.folder):
        results = [run.result(mode) for run in planned for mode in wanted]
        summary.write(experiment.folder, results, planned[0].root, recipe.intensity)


if __name__ == "__main__":
    jobs.script(main)
