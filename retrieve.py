"""Instance retrieval, InPer's third task: train on some identities, and rank a gallery of others in a new domain.

    python retrieve.py --dataset data/Office31 --test-domain amazon --method untrained baseline mixstyle enin
    python retrieve.py --dataset people --preset reid --test-domain MSMT17 --mode plain single_1
    python retrieve.py --run RUN_DIR --query photo.jpg --images FOLDER

--dataset is a folder in Market-1501's or MSMT17's layout, a folder of such, or any data set of train.py.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import torch

from styledg import models, train
from styledg.adapt import banks, modes
from styledg.adapt.engine import Engine
from styledg.adapt.modes import Mode
from styledg.adapt.views import Restyling
from styledg.data.folds import ImageCache, SourceData, cache_folder
from styledg.data.listing import catalog
from styledg.data.listing.image_lists import new_images
from styledg.datasets import NO_DOMAIN
from styledg.experiment import flags, selection
from styledg.runtime import devices, files, jobs, runs, tracing
from styledg.runtime.errors import UserError, some
from styledg.runtime.runs import Record
from styledg.runtime.settings import Settings, positive, split_variant
from styledg.tasks import scored_jobs
from styledg.tasks.retrieval import identities, ranking, search
from styledg.tasks.retrieval.identities import Collection, Parts
from styledg.train import Recipe
from styledg.training import assembly, checkpoints, checks

LearntShare = Annotated[float | None, lambda share: share is None or 0 < share <= 1, "none, or above 0 up to 1"]


@dataclass(frozen=True)
class RetrievalRecipe(Recipe):
    # The saved weights lie this share of the way from the starting weights to the trained ones (Wortsman et al., 2022).
    # None keeps the trained ones.
    learnt_share: LearntShare = None


# The default learnt_share on a data set of classes, where training on a few makes a pretrained network forget all
# others. People are new to the network, so re-identification keeps the trained weights.
LEARNT_OF_CLASSES = 0.2
# train.py explains the settings, and holds the changes to the training methods.
PRESETS = {
    # This follows MixStyle's re-identification. To add batch-hard triplets, set triplet=1.0 and batches="classes".
    "reid": Recipe(
        image_size=256, width=128, epochs=60, batch_size=32, flip=0.5, optimizer="adam", lr=3e-4, schedule="step"
    ),
    "cpu": train.PRESETS["cpu"],
    "demo": replace(train.PRESETS["demo"], flip=0.5, weight_decay=0.05),
}
EVERY_PRESET = {"checkpoint": "last", "balance": "off", "split": "stratified"}
UNTRAINED = "untrained"  # the --method that scores the pretrained backbone as it is
TOP = 10  # how many matches a search lists
# The headings of the summary table, and their keys in retrieval.json.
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
    add("--query", type=Path, metavar="IMAGE", help="the image to find matches for")
    add("--images", type=Path, metavar="FOLDER", help="the folder to search")
    add("--top", type=positive, help=f"how many matches to list (default: {TOP})")
    jobs.add_flags(parser)
    return parser


@dataclass(frozen=True)
class Job(scored_jobs.TrainAndScore):
    """Train one method with one seed, and rank the gallery of one target domain."""

    recipe: RetrievalRecipe
    data: SourceData
    root: Path
    target: Parts

    outputs = ("retrieval.json", "retrieval.npz")

    def train(self, options: jobs.Options) -> None:
        untrained = self.settings["method"] == UNTRAINED
        share = self.recipe.learnt_share or 1
        if not untrained and share == 1:
            train.fit(self.recipe, self.settings, self.data, self.folder, options)
            return

        # The same seed gives the weights that training starts from.
        torch.manual_seed(self.settings["seed"])
        cpu = torch.device("cpu")
        model = assembly.make_model(self.recipe, len(self.data.classes), cpu)
        start = checkpoints.weights_on_host(model)
        if untrained:
            content = {"model": start, "classes": self.data.classes, "network": model.described()}
            checkpoints.save_run(self.folder, content, self.settings, "fp32", cpu, {"history": []})
            return

        def part_way(trained: Record) -> Record:
            """Move the parameters toward the trained ones. The norm statistics stay those of the starting network."""
            moved = {key: start[key].lerp(trained[key], share) for key, _ in model.named_parameters()}
            return start | moved

        train.fit(self.recipe, self.settings, self.data, self.folder, options, final=part_way)

    def score(self, names: list[str], options: jobs.Options) -> None:
        device = devices.pick(options.device)
        tracing.include(self.data.code.items())
        wanted = [modes.parse(name) for name in names]
        checkpoint = models.load_checkpoint(self.folder / "model.pth", device)
        engine = Engine(checkpoint, None, self.recipe.precision)
        provenance = {"precision": engine.precision, **devices.provenance(device)}
        if any(mode.style for mode in wanted):
            extract = partial(engine.exact_bank, self.data.by_domain, [])
            engine.bank = banks.kept(self.folder, extract, options.overwrite, device, provenance)

        embed = partial(search.embed, engine, self.recipe.preprocessing, self.root, wanted=wanted, scratch=self.folder)
        queries = embed(self.target.query)  # one entry for each mode
        galleries = queries if self.target.gallery == self.target.query else embed(self.target.gallery)

        for name, query, gallery in zip(names, queries, galleries):
            scores = ranking.score(query, gallery)
            result = {"domain": self.folder.parent.name, "sources": self.data.domains, **scores, **provenance}
            arrays = {f"query_{key}": values for key, values in vars(query).items()}
            arrays |= {f"gallery_{key}": values for key, values in vars(gallery).items()}

            marker, arrays_path = self.results(name)
            marker.unlink(missing_ok=True)  # an old result must never stand beside new arrays
            with files.atomic(arrays_path) as file:
                np.savez(file, **arrays)  # features do not compress
            self.save_result(name, result)
            print(f"  {name}: mAP {scores['mAP']:.1%}, rank 1 {scores['rank1']:.1%}")


def target_digest(collection: Collection, name: str, data: SourceData) -> str:
    """A digest of a target's queries and gallery. A test image that is also a training image is refused."""
    parts = collection.domains[name]
    if not parts.query:
        raise UserError(f"{name} has no image of an identity to test. Add some, or pass another --test-domain.")
    contents = {shot.path: files.file_digest(collection.root / shot.path) for shot in parts.query + parts.gallery}
    source_contents = {image.content for image in data.train + data.val}
    copies = [path for path, content in contents.items() if content in source_contents]
    if copies:
        raise UserError(
            f"{len(copies)} test images are also training images: {some(copies)}. Remove or --exclude them."
        )
    return files.digest([parts.query, parts.gallery, contents])


def with_default_share(recipe: RetrievalRecipe, collection: Collection, args: Namespace) -> RetrievalRecipe:
    """Apply LEARNT_OF_CLASSES to a pretrained network on a data set of classes, unless the user set a share."""
    # In a data set of classes, the same images are the queries and the gallery.
    of_classes = all(parts.query is parts.gallery for parts in collection.domains.values())
    if of_classes and recipe.weights != "none" and "learnt_share" not in flags.recipe_changes(args):
        return replace(recipe, learnt_share=LEARNT_OF_CLASSES)
    return recipe


def training_domains(target: str, sources: Sequence[str], domains: list[str]) -> Sequence[str]:
    """The chosen sources, or else every other domain. A lone domain trains on its identities that are not tested."""
    if sources:
        return sources
    others = [domain for domain in domains if domain != target]
    return others or domains


def seeds_for(method: str, recipe: RetrievalRecipe, args: Namespace) -> list[int]:
    seeds = list(dict.fromkeys(args.seed or [train.SEED]))
    if method == UNTRAINED and recipe.weights != "none":  # pretrained weights are the same for every seed
        return seeds[:1]
    return seeds


def job_settings(recipe: RetrievalRecipe, name: str, seed: int, data: SourceData) -> Settings:
    """Everything that can change the weights in a job's folder."""
    method = assembly.method_for(recipe, "baseline" if name == UNTRAINED else name, train.METHOD_CHANGES)
    return assembly.job_settings(recipe, name, method, seed, data)


def plan(args: Namespace, experiment: runs.Experiment, recipe: RetrievalRecipe, wanted: list[Mode]) -> list[Job]:
    """One job for each target, method and seed."""
    exclude = args.exclude or ()
    collection = identities.read(selection.data_folder(args, experiment), catalog.lookup(args.dataset), exclude)
    recipe = with_default_share(recipe, collection, args)
    cache = ImageCache(collection.training_set(), cache_folder(args.out) / "retrieval", exclude)
    domains = list(collection.domains)
    sources = selection.source_domains(args, domains, collection.known)

    asked = list(flags.recipe_changes(args))
    planned = []
    for target in selection.test_domains(args, domains, collection.known):
        if target == NO_DOMAIN:
            raise UserError(f"retrieval needs a domain to test on. Pass --test-domain one of: {', '.join(domains)}.")
        trained_on = training_domains(target, sources, domains)
        data = cache.sources(target, recipe.size, recipe.split, recipe.preprocessing, trained_on, relatives=False)
        parts = collection.domains[target]
        print(f"{target}: {len(parts.query)} queries, {len(parts.gallery)} in the gallery")
        digest = target_digest(collection, target, data)
        mode_settings = {mode.name: mode.recorded | {"target": digest} for mode in wanted}
        for method in selection.method_names(args):
            for seed in seeds_for(method, recipe, args):
                name = f"{method}/{runs.fold_name(target, sources)}/seed{seed}"
                settings = job_settings(recipe, method, seed, data)
                job = Job(experiment.folder, name, settings, mode_settings, asked, recipe, data, collection.root, parts)
                planned.append(job)
    return planned


def write_summary(planned: list[Job]) -> None:
    import pandas as pd

    from styledg.report import tables

    results = []
    for job in planned:
        for mode in job.modes:
            marker, _ = job.results(mode)
            results.append(files.read_json(marker))

    folder = planned[0].experiment
    folds = [f"{result['domain']} from {' + '.join(result['sources'])}" for result in results]
    notes = [f"No tested identity was trained on. Targets and their sources: {'; '.join(dict.fromkeys(folds))}."]
    title = f"Retrieval: {folder.parent.name}, preset {folder.name}"
    tables.save_scores(pd.DataFrame(results), folder / "retrieval", title, ["method", "mode", "domain"], SCORES, notes)


def search_folder(args: Namespace, wanted: list[Mode]) -> None:
    """Print the images of a folder that are most like the query. `wanted` holds plain, and then the --mode if any."""
    if not (args.run and args.query and args.images) or len(wanted) > 2:
        raise UserError("a search needs all of --run, --query and --images, and takes one --mode. Correct the flags.")
    from styledg.site.site_files import open_run

    mode = wanted[-1]
    model, _ = open_run(args.run, mode, device=args.device, intensity=args.intensity)
    gallery = new_images(args.images, args.exclude or ())
    paths = [args.query, *gallery.paths]
    names = [str(args.query), *gallery.names]
    matches = search.search(model.engine, mode, model.stream(paths, names))
    print("similarity\tpath")
    for similarity, name in matches[: args.top or TOP]:
        print(f"{similarity:.4f}\t{name}")


def chosen_preset(args: Namespace) -> str:
    if args.preset:
        if args.preset not in PRESETS:
            choices = ", ".join(PRESETS)
            raise UserError(f"retrieval has no preset '{args.preset}'. Choose from {choices}, and add --backbone.")
        return args.preset
    if args.dataset.lower() == "demo":
        return "demo"
    return "reid" if selection.has_gpu(args) else "cpu"


def main(args: Namespace) -> None:
    names = [name for text in args.mode for name in modes.expand_all(text)]
    bases = [split_variant(name)[0] for name in names]
    classifying = [base for base in bases if base != "plain" and not Restyling.named(base).stages]
    if classifying:
        raise UserError(f"{some(classifying)}: these classify. Retrieval takes the style modes, such as single_1.")
    wanted = flags.chosen_modes(["plain", *names], Namespace())
    if args.run or args.query or args.images or args.top:
        search_folder(args, wanted)
        return

    args.preset = chosen_preset(args)
    experiment = replace(selection.open_experiment(args), out=args.out / "retrieve")
    preset = RetrievalRecipe(**vars(PRESETS[args.preset]))
    recipe = preset.changed(EVERY_PRESET | flags.recipe_changes(args))
    training_methods = [name for name in selection.method_names(args) if name != UNTRAINED]
    model = checks.check_model(recipe, training_methods, train.METHOD_CHANGES, jobs.elsewhere(args))
    for mode in wanted:
        mode.method(model)  # refuses a mode that does not suit the model

    planned = plan(args, experiment, recipe, wanted)
    jobs.run([job.job(jobs.options(args), "retrieve.log") for job in planned], args)
    with files.locked(experiment.folder):
        write_summary(planned)


if __name__ == "__main__":
    jobs.script(get_parser, main)
