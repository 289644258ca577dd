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
from typing import Annotated

import numpy as np
import torch

from styledg import extract_stats, flags, models, selection, train
from styledg.adapt import banks, for_retrieval, modes, protocol, restyling
from styledg.adapt.engine import Engine
from styledg.adapt.modes import Mode
from styledg.data import catalog
from styledg.data.image_lists import new_images
from styledg.data.images import Reading, decode
from styledg.data.pixel_cache import ImageCache, SourceData, cache_folder
from styledg.datasets import NO_DOMAIN
from styledg.runtime import devices, files, jobs, runs
from styledg.runtime.errors import UserError, some
from styledg.runtime.runs import Record
from styledg.runtime.settings import positive
from styledg.site.predictor import Predictor
from styledg.train import Recipe
from styledg.training import checkpoints, retrieval
from styledg.training.retrieval import Collection, Parts


@dataclass(frozen=True)
class RetrievalRecipe(Recipe):
    # Of the way from the starting weights to the trained ones (Wortsman et al., 2022). None: all of it.
    learnt_share: Annotated[float | None, lambda own: own is None or 0 < own <= 1, "none, or above 0 up to 1"] = None


# A few classes teach a pretrained network to forget all others. People are new to it, and keep the whole way.
LEARNT_OF_CLASSES = 0.2
# train.py explains the settings, and holds the changes to the training methods.
PRESETS = {
    # After MixStyle's re-identification. For batch-hard triplets too: triplet=1.0, batches="classes".
    "reid": Recipe(
        image_size=256, width=128, epochs=60, batch_size=32, flip=0.5, optimizer="adam", lr=3e-4, schedule="step"
    ),
    "cpu": train.PRESETS["cpu"],
    "demo": replace(train.PRESETS["demo"], flip=0.5, weight_decay=0.05),
}
EVERY_PRESET = {"checkpoint": "last", "balance": "off", "split": "stratified"}
UNTRAINED = "untrained"  # as a method: the pretrained backbone as it is
TOP = 10
SCORES = {"mAP": "mAP", "rank 1": "rank1", "rank 5": "rank5", "rank 10": "rank10"}


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    presets = f"{', '.join(PRESETS)} (default: demo for the demo set, reid with a GPU, else cpu)"
    flags.add_selection(parser, f"baseline; also those of train.py, and {UNTRAINED}", str(train.SEED), presets)
    flags.add_exclude(parser)
    parser.add_argument("--mode", nargs="+", default=[], help="style modes to score beside plain, such as single_1")
    flags.add_recipe(parser, "train.py")
    add = parser.add_argument_group("searching a folder").add_argument
    add("--run", type=Path, help="a run folder of retrieve.py or train.py")
    add("--query", type=Path, metavar="IMAGE")
    add("--images", type=Path, metavar="FOLDER")
    add("--top", type=positive, help=f"how many to list (default: {TOP})")
    jobs.add_flags(parser)
    return parser


@dataclass(frozen=True)
class Job(jobs.TrainAndScore):
    recipe: RetrievalRecipe
    data: SourceData
    root: Path
    target: Parts

    outputs = "retrieval.json", "retrieval.npz"

    def train(self, args: Namespace) -> None:
        if self.settings["method"] != UNTRAINED and (self.recipe.learnt_share or 1) == 1:
            train.fit(self.recipe, self.settings, self.data, self.folder, args)
            return
        torch.manual_seed(self.settings["seed"])
        model = train.make_model(self.recipe, len(self.data.classes), device := torch.device("cpu"))
        start, share = checkpoints.weights_on_host(model), self.recipe.learnt_share or 1

        def part_way(weights: Record) -> Record:
            """With the starting network's norm statistics."""
            return start | {key: start[key].lerp(weights[key], share) for key, _ in model.named_parameters()}

        if self.settings["method"] == UNTRAINED:
            content = {"model": start, "classes": self.data.classes, "network": model.described()}
            checkpoints.save_run(self.folder, content, self.settings, "fp32", device, {"history": []})
        else:
            train.fit(self.recipe, self.settings, self.data, self.folder, args, final=part_way)

    def score(self, names: list[str], args: Namespace) -> None:
        device, wanted = devices.pick(args.device), list(map(modes.parse, names))
        engine = Engine(models.load_checkpoint(self.folder / "model.pth", device), None, self.recipe.precision)
        made = {"precision": engine.precision, **devices.provenance(device)}
        if any(mode.style for mode in wanted):
            extract = partial(extract_stats.exact_bank, engine, self.data, [])
            engine.bank = banks.kept(self.folder, extract, args.overwrite, device, made)
        embed = partial(for_retrieval.embed, engine, self.recipe.reading, self.root, wanted=wanted, scratch=self.folder)
        queries = embed(self.target.query)
        galleries = queries if self.target.gallery == self.target.query else embed(self.target.gallery)
        for name, query, gallery in zip(names, queries, galleries):
            scores, (marker, arrays) = retrieval.score(query, gallery), self.results(name)
            examples = retrieval.examples(query, gallery, self.target.query, self.target.gallery)
            marker.unlink(missing_ok=True)
            sides = {"query": vars(query), "gallery": vars(gallery)}
            with files.atomic(arrays) as file:  # features do not compress
                np.savez(file, **{f"{side}_{key}": own[key] for side, own in sides.items() for key in own})
            fold = {"domain": self.folder.parent.name, "sources": self.data.domains}
            self.save_result(name, {**fold, **scores, "examples": examples, **made})
            print(f"  {name}: mAP {scores['mAP']:.1%}, rank 1 {scores['rank1']:.1%}")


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


def plan(args: Namespace, experiment: runs.Experiment, recipe: RetrievalRecipe, wanted: list[Mode]) -> list[Job]:
    exclude = args.exclude or ()
    collection = retrieval.read(selection.data_folder(args, experiment), catalog.lookup(args.dataset), exclude)
    of_classes = all(parts.query is parts.gallery for parts in collection.domains.values())
    if of_classes and recipe.weights != "none" and "learnt_share" not in flags.recipe_changes(args):
        recipe = replace(recipe, learnt_share=LEARNT_OF_CLASSES)
    names, planned = list(collection.domains), []
    cache = ImageCache(collection.training_set(), cache_folder(args.out) / "retrieval", exclude)
    sources = selection.source_domains(args, names, collection.known)
    for name in selection.test_domains(args, names, collection.known):
        if name == NO_DOMAIN:
            raise UserError(f"retrieval needs a domain to test on. Pass --test-domain one of: {', '.join(names)}.")
        only = sources or [other for other in names if other != name] or names  # one domain tests its own others
        data, parts = cache.sources(name, recipe.size, recipe.split, recipe.reading, only), collection.domains[name]
        print(f"{name}: {len(parts.query)} queries, {len(parts.gallery)} in the gallery")
        target = {"target": target_digest(collection, name, data)}
        scored = {mode.name: mode.recorded | target for mode in wanted}
        seeds = list(dict.fromkeys(args.seed or [train.SEED]))
        for method in selection.method_names(args):
            for seed in seeds[:1] if method == UNTRAINED and recipe.weights != "none" else seeds:
                settings = train.job_settings(recipe, "baseline" if method == UNTRAINED else method, seed, data)
                place = experiment.folder, f"{method}/{runs.fold_name(name, sources)}/seed{seed}"
                settings["method"] = method
                if not args.overwrite:
                    settings = runs.as_released(Path(*place, "train.json"), settings, list(flags.recipe_changes(args)))
                planned.append(Job(*place, settings, scored, recipe, data, collection.root, parts))
    return planned


def write_summary(planned: list[Job]) -> None:
    import pandas as pd

    from styledg.report import figures, tables

    folder, first = planned[0].experiment, planned[0]
    frame = pd.DataFrame([files.read_json(job.results(mode)[0]) for job in planned for mode in job.modes])
    folds = dict.fromkeys(f"{row.domain} from {' + '.join(row.sources)}" for row in frame.itertuples())
    notes = [f"No tested identity was trained on. Targets and their sources: {'; '.join(folds)}."]
    title = f"Retrieval: {folder.parent.name}, preset {folder.name}"
    tables.save_scores(frame, folder / "retrieval", title, ["method", "mode", "domain"], SCORES, notes)

    def picture(path: str) -> np.ndarray:
        return Reading(resize="pad").square(decode(first.root / path, first.recipe.intensity), 112)

    last, said = frame.iloc[-1], {True: "right", False: "wrong", None: "query"}
    listed = ([(one["query"], None), *one["matches"]] for one in last["examples"])
    figure = figures.sheet([[(picture(path), said[right]) for path, right in row] for row in listed])
    figure.suptitle(f"{last['method']}/{last['mode']} on {last['domain']}")
    figures.save(figure, folder, "matches")


def search(args: Namespace, wanted: list[Mode]) -> None:
    if not (args.run and args.query and args.images) or len(wanted) > 2:
        raise UserError("a search needs all of --run, --query and --images, and takes one --mode. Correct the flags.")
    predictor = Predictor(args.run, wanted[-1], args.device, args.intensity)
    listed = new_images(args.images, args.exclude or ())
    stream = predictor.stream(
        [args.query, *(listed.root / name for name in listed.names)], [str(args.query), *listed.names]
    )
    found = for_retrieval.search(predictor.engine, wanted[-1], stream)
    print("similarity\tpath", *(f"{similarity:.4f}\t{name}" for similarity, name in found[: args.top or TOP]), sep="\n")


def main(args: Namespace) -> None:
    wanted = flags.chosen_modes(["plain", *args.mode], Namespace())
    if others := [mode.name for mode in wanted if mode.kind not in (protocol.Method, restyling.StyleTTA)]:
        raise UserError(f"{some(others)}: these classify. Retrieval takes the style modes, such as single_1.")
    if args.run or args.query or args.images or args.top:
        search(args, wanted)
        return
    args.preset = args.preset or (
        "demo" if args.dataset.lower() == "demo" else "reid" if selection.has_gpu(args) else "cpu"
    )
    if args.preset not in PRESETS:
        raise UserError(
            f"retrieval has no preset '{args.preset}'. Choose from {', '.join(PRESETS)}, and add --backbone."
        )
    experiment = replace(selection.open_experiment(args), out=args.out / "retrieve")
    recipe = RetrievalRecipe(**vars(PRESETS[args.preset])).changed(EVERY_PRESET | flags.recipe_changes(args))
    model = train.check_model(
        recipe, [name for name in selection.method_names(args) if name != UNTRAINED], jobs.elsewhere(args)
    )
    for mode in wanted:
        mode.method(model)
    planned = plan(args, experiment, recipe, wanted)
    jobs.run([job.job(args, "retrieve.log") for job in planned], args)
    with files.locked(experiment.folder):
        write_summary(planned)


if __name__ == "__main__":
    jobs.script(get_parser, main)
