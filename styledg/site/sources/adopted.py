"""Taking over a classifier that was trained elsewhere: its weights as they are, and checks that we feed it rightly."""

from argparse import Namespace
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from styledg import models
from styledg.backbones.weights import hub
from styledg.data import batches
from styledg.data.folds import SourceData
from styledg.data.listing import manifest
from styledg.data.listing.finding import images_below
from styledg.data.listing.layouts import NO_DOMAIN
from styledg.experiment import flags, planning, selection
from styledg.experiment.planning import Planned
from styledg.runtime import devices, jobs, tracing
from styledg.runtime.errors import UserError, some
from styledg.runtime.runs import Record
from styledg.runtime.settings import Settings
from styledg.site.sources.foreign_models import load
from styledg.training import checkpoints, class_scores
from styledg.training.labelled import Labelled

CHECKED_IMAGES = 300  # of the sources
LEAST_MARGIN = 0.1  # the accuracy by which another order of the classes has to win
LEAST_GAIN = 0.03  # the accuracy by which another way to feed the model has to win, beyond chance
DEVIATIONS = 2.5  # of McNemar's statistic
NORMALISATIONS = [  # the usual means and standard deviations
    (batches.IMAGENET_MEAN, batches.IMAGENET_STD),
    ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    ((0, 0, 0), (1, 1, 1)),
]


RESIZE_BY_CROP_MODE = {"center": "crop", "squash": "stretch", "border": "pad"}  # by timm's names

TRAINING_FLAGS = "weights", "method", "epochs", "config", "watch_target", "add_site", "add_labels"


def own_preprocessing(weights: str) -> Settings:
    """The settings that timm's config beside the weights gives. Without one, nothing says how they were trained."""
    config = hub.preprocessing(weights)
    settings: Settings = {}
    if "input_size" in config:
        _, height, width = config["input_size"]
        settings |= {"image_size": height, "width": None if width == height else width}
    if config.get("crop_pct"):
        settings |= {
            "crop_share": config["crop_pct"],
            "resize": RESIZE_BY_CROP_MODE[config.get("crop_mode") or "center"],
        }
    if config.get("interpolation"):
        settings["interpolation"] = config["interpolation"]
    return settings


def read_class_names(words: list[str]) -> list[str]:
    """Return the names that --classes gives. A single word is a text file with a name on each line."""
    if len(words) == 1 and not Path(words[0]).is_file():
        raise UserError(
            f"--classes has only '{words[0]}', which is no file of names. Name every class; for a single logit, name "
            "first the class that a low value means, and then the other."
        )
    if len(words) == 1:
        words = Path(words[0]).read_text("utf-8-sig").splitlines()
    return [word.strip() for word in words if word.strip()]


def is_unlabelled(folder: Path, class_names: list[str]) -> bool:
    """Say whether the folder has no manifest, and no image lies in a folder that is named after a class."""
    if not class_names or not folder.is_dir() or manifest.shipped_with(folder):
        return False
    names = set(class_names)
    return all(names.isdisjoint(path.relative_to(folder).parts) for path in images_below(folder))


def with_classes(data: SourceData, class_names: list[str]) -> SourceData:
    """Put the classes in the order of the model's outputs. Without names they are sorted, as ImageFolder does."""
    if not class_names:
        return replace(data, classes=sorted(data.classes))
    lacking = [name for name in data.classes if name not in class_names]
    if lacking and not data.is_unlabelled:
        raise UserError(
            f"the sources have {some(lacking)}, which --classes lacks. Spell them alike, or --exclude them."
        )
    return replace(data, classes=class_names)


def _best_order(predicted: np.ndarray, labels: np.ndarray, classes: list[str]) -> tuple[list[str], float]:
    """Return the classes in the order that suits the model's outputs best, and the accuracy in that order."""
    from scipy.optimize import linear_sum_assignment

    confusion = class_scores.confusion_matrix(predicted, labels, len(classes))  # here the rows are the outputs
    outputs, matched_classes = linear_sum_assignment(confusion, maximize=True)
    accuracy = confusion[outputs, matched_classes].sum() / len(labels)
    return [classes[index] for index in matched_classes], accuracy


def _hits_with(model: models.Classifier, images: Labelled, feeding: tuple[Any, Any, bool]) -> np.ndarray:
    """Which images the model gets right with another mean, deviation and order of colours. It gets its own back."""
    family = model.family
    usual = family.mean, family.std, family.bgr
    family.mean, family.std, family.bgr = feeding
    predicted = images.logits(model).argmax(1).cpu().numpy()
    family.mean, family.std, family.bgr = usual
    return predicted == images.labels.cpu().numpy()


def _refuse_better_feeding(model: models.Classifier, images: Labelled, hits: np.ndarray, reordered: float) -> None:
    """Stop if another of the usual normalisations, or the other order of colours, clearly suits the model better.

    It also has to beat `reordered`, the accuracy with the classes in their best order.
    """
    family = model.family
    usual = family.mean, family.std, family.bgr
    if (~hits).sum() < DEVIATIONS**2 or hits.mean() > 1 - LEAST_GAIN:  # nothing could win clearly
        return
    normalisations = dict.fromkeys([usual[:2], *NORMALISATIONS])
    feedings = [(mean, std, bgr) for bgr, (mean, std) in product((family.bgr, not family.bgr), normalisations)]
    tried = {feeding: _hits_with(model, images, feeding) for feeding in feedings if feeding != usual}
    best = max(tried, key=lambda feeding: tried[feeding].sum())
    gain = int(tried[best].sum() - hits.sum())
    if gain < LEAST_GAIN * len(hits) or gain < DEVIATIONS * (tried[best] != hits).sum() ** 0.5:
        return
    if tried[best].mean() <= reordered:
        return
    mean, std, bgr = best
    changes = {}
    if best[:2] != usual[:2]:
        changes["another normalisation"] = f"mean={','.join(map(str, mean))} std={','.join(map(str, std))}"
    if bgr != family.bgr:
        changes["the other order of colours"] = f"channels={'bgr' if bgr else 'rgb'}"
    raise UserError(
        f"the model scores {hits.mean():.0%} on the sources, and {tried[best].mean():.0%} with "
        f"{' and '.join(changes)}. Pass --set {' '.join(changes.values())}"
    )


def checked_logits(model: models.Classifier, images: Labelled) -> Tensor:
    """Return the logits of source images. Stop if they point to another order of classes or another normalisation."""
    logits = images.logits(model)
    predicted = logits.argmax(1).cpu().numpy()
    labels = images.labels.cpu().numpy()
    accuracy = np.mean(predicted == labels)
    scored = f"the model scores {accuracy:.0%} on the sources"
    margin = max(LEAST_MARGIN, len(labels) ** -0.5)  # few images need a wider one

    order, reordered = _best_order(predicted, labels, images.classes)
    _refuse_better_feeding(model, images, predicted == labels, reordered)
    if reordered > accuracy + margin:
        names = " ".join(order)
        raise UserError(f"{scored}, and {reordered:.0%} with its classes in another order. Pass --classes {names}")

    if class_scores.learnt_nothing(class_scores.by_class(predicted, labels, images.classes)):
        raise UserError(f"{scored}, like chance. Check --classes, --image-size, and --set mean and std.")
    return logits


@torch.no_grad()
@tracing.recording()
def take_over(job: Planned, options: jobs.Options) -> None:
    """Check the classifier, and save it as a run."""
    recipe = job.recipe
    data = job.data
    tracing.include(data.code.items())
    device = devices.pick(options.device)
    model = load(recipe.weights, recipe.backbone, recipe.backbone_args, recipe.size, data.classes)
    models.place(model, device).normalise_by(recipe.mean, recipe.std)
    model.family.bgr = recipe.channels == "bgr"
    scores: Record = {"val_accuracy": None}
    if not job.notes["unlabelled"]:
        shuffled = sorted(data.train + data.val, key=lambda image: image.content)  # by digest
        sample = Labelled(shuffled[:CHECKED_IMAGES], data.classes, recipe.size, device, balanced=False)
        scores = sample.scores(checked_logits(model, sample))
    fold = {"classes": data.classes, "sources": data.domains}
    checkpoint = {"model": checkpoints.weights_on_host(model), "network": model.described(), **fold}
    record = {"history": [], **scores, **fold, **job.notes}
    checkpoints.save_run(job.run.folder, checkpoint, job.settings, "fp32", device, record)


def main(args: Namespace, preset: Any, seed: int) -> None:
    """What train.py does for --adopt. `preset` is a recipe."""
    class_names = read_class_names(args.classes or [])
    if not args.adopt or not args.backbone or any(vars(args)[name] for name in TRAINING_FLAGS):
        raise UserError("adopting takes --adopt FILE and --backbone NAME, and trains nothing. Correct the flags.")
    args.preset = "adopted"
    args.weights = args.adopt
    args.test_domain = args.test_domain or [NO_DOMAIN]
    experiment = selection.open_experiment(args)
    own = own_preprocessing(args.adopt)

    def recipe_with(changes: Settings) -> Any:
        return preset.changed(own | changes)

    changes = flags.recipe_changes(args)
    recipe_with(changes)  # A bad recipe is refused before any image is read.
    cache = selection.open_data(args, experiment, is_unlabelled(Path(args.dataset), class_names))
    planned = []
    for job in planning.plan(args, experiment, cache, recipe_with, changes, {}, args.seed or [seed]):
        data = with_classes(job.data, class_names)
        planned.append(replace(job, data=data, settings=job.settings | {"adopted": data.classes}))
    planning.run(planned, take_over, cache.dataset, args)
