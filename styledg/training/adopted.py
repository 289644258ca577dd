"""Taking over a classifier that was trained elsewhere: its weights as they are, and checks that we feed it rightly."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from styledg import models
from styledg.backbones.adoption import load
from styledg.data import batches, manifest
from styledg.data.finding import images_below
from styledg.data.layouts import NO_DOMAIN
from styledg.data.pixel_cache import SourceData
from styledg.runtime import devices
from styledg.runtime.errors import UserError, some
from styledg.runtime.runs import Record
from styledg.training import checkpoints, class_scores
from styledg.training.labelled import Labelled

CHECKED = 300  # source images
BETTER = 0.1  # the accuracy by which another order or normalisation has to win
NORMALISATIONS = [(batches.IMAGENET_MEAN, batches.IMAGENET_STD), ((0.5,) * 3, (0.5,) * 3), ((0,) * 3, (1,) * 3)]


def prepare(args: Namespace) -> list[str]:
    """Sets train.py's flags that --adopt implies. Returns --classes: names, or a text file's lines."""
    words = args.classes or []
    lines = Path(words[0]).read_text("utf-8-sig").splitlines() if len(words) == 1 else words
    args.unlabelled, named = False, [line.strip() for line in lines if line.strip()]
    if args.adopt or named or args.preset == "adopted":
        training = args.weights, args.method, args.epochs, args.config, args.watch_target
        if not (args.adopt and args.backbone) or any(training):
            raise UserError("adopting takes --adopt FILE and --backbone NAME, and trains nothing. Correct the flags.")
        args.preset, args.weights, args.test_domain = "adopted", args.adopt, args.test_domain or [NO_DOMAIN]
        folder = Path(args.dataset)
        if named and folder.is_dir() and not manifest.shipped_with(folder):  # no folder is named after a class
            args.unlabelled = not any(set(named) & set(path.relative_to(folder).parts) for path in images_below(folder))
    return named


def with_classes(data: SourceData, named: list[str], unlabelled: bool) -> SourceData:
    if named and not unlabelled and (lacking := [name for name in data.classes if name not in named]):
        raise UserError(
            f"the sources have {some(lacking)}, which --classes lacks. Spell them alike, or --exclude them."
        )
    return replace(data, classes=named or sorted(data.classes))  # as ImageFolder sorts


def check(model: models.Classifier, logits: Callable[[], Tensor], labels: np.ndarray, classes: Sequence[str]) -> Tensor:
    """Stops if the source images point to another order of classes or another normalisation. Returns their logits."""
    from scipy.optimize import linear_sum_assignment

    own, found = (model.family.mean, model.family.std), logits()
    predicted = found.argmax(1).cpu().numpy()
    accuracy, confusion = np.mean(predicted == labels), class_scores.confusion_matrix(predicted, labels, len(classes))
    scored = f"the model scores {accuracy:.0%} on the sources"
    margin, (outputs, meant) = max(BETTER, len(labels) ** -0.5), linear_sum_assignment(confusion, maximize=True)
    if (reordered := confusion[outputs, meant].sum() / len(labels)) > accuracy + margin:
        order = " ".join(classes[k] for k in meant)
        raise UserError(f"{scored}, and {reordered:.0%} with its classes in another order. Pass --classes {order}")
    for other in (pair for pair in NORMALISATIONS if pair != own and accuracy < 1 - margin):
        model.family.mean, model.family.std = other
        if (better := np.mean(logits().argmax(1).cpu().numpy() == labels)) > accuracy + margin:
            mean, std = (",".join(map(str, values)) for values in other)
            raise UserError(f"{scored}, and {better:.0%} with another normalisation. Pass --set mean={mean} std={std}")
    model.family.mean, model.family.std = own
    if class_scores.learnt_nothing(class_scores.by_class(predicted, labels, classes)):
        raise UserError(f"{scored}, like chance. Check --classes, --image-size, and --set mean and std.")
    return found


@torch.no_grad()
def take_over(recipe: Any, settings: Record, data: SourceData, folder: Path, args: Namespace, notes: Record) -> None:
    """In place of train.fit."""
    device, scores = devices.pick(args.device), {"val_accuracy": None}
    model = load(args.adopt, recipe.backbone, recipe.backbone_args, recipe.size, data.classes)
    models.place(model, device).normalise_by(recipe.mean, recipe.std)
    if not args.unlabelled:
        images = sorted(data.train + data.val, key=lambda image: image.content)[:CHECKED]
        seen = Labelled(images, data.classes, recipe.size, device, balanced=False)
        scores = seen.scores(check(model, lambda: seen.logits(model), seen.labels.cpu().numpy(), data.classes))
    fold = {"classes": data.classes, "sources": data.domains}
    content = {"model": checkpoints.weights_on_host(model), "network": model.described(), **fold}
    checkpoints.save_run(folder, content, settings, "fp32", device, {"history": [], **scores, **fold, **notes})
