"""Taking over a classifier that was trained elsewhere: its weights as they are, and checks that we feed it rightly."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from styledg import backbones, metrics, models
from styledg.errors import UserError, some
from styledg.images import Size

CHECKED = 300  # source images
BETTER = 0.1  # the accuracy by which another order or normalisation has to win
NORMALISATIONS = [(backbones.IMAGENET_MEAN, backbones.IMAGENET_STD), ((0.5,) * 3, (0.5,) * 3), ((0,) * 3, (1,) * 3)]


def class_names(words: Sequence[str]) -> list[str]:
    """Of --classes: the names, or a text file with one to a line."""
    lines = Path(words[0]).read_text("utf-8-sig").splitlines() if len(words) == 1 else words
    return [line.strip() for line in lines if line.strip()]


def load(file: str, name: str, arguments: Sequence[str], size: Size, classes: Sequence[str]) -> models.Classifier:
    keys = backbones.fetch_weights(name, file, ())
    if (
        any("features." in key for key in keys) and name in backbones.torchvision_names()
    ):  # timm has some such names too
        name = f"torchvision:{name}"
    model = models.Classifier(name, len(classes), image_size=size, arguments=[*arguments, backbones.OWN_POOLING])
    head = [value for value in model.initialise(file).values() if value.ndim]
    if [value.ndim for value in sorted(head, key=Tensor.dim)] not in ([1, 2], [2]):
        raise UserError(f"{file} does not end in one linear layer, so its head cannot be kept. Pass it as --weights.")
    weight, *bias = sorted(head, key=Tensor.dim, reverse=True)
    if weight.shape != model.fc.weight.shape:
        raise UserError(
            f"{file} has {len(weight)} outputs, for the classes {some(list(classes))}. Name one for each in --classes."
        )
    model.fc.load_state_dict({"weight": weight, "bias": bias[0] if bias else torch.zeros(len(weight))})
    return model.eval()


def check(model: models.Classifier, logits: Callable[[], Tensor], labels: np.ndarray, classes: Sequence[str]) -> Tensor:
    """Stops if the source images point to another order of classes or another normalisation. Returns their logits."""
    from scipy.optimize import linear_sum_assignment

    own, found = (model.family.mean, model.family.std), logits()
    predicted = found.argmax(1).cpu().numpy()
    accuracy, confusion = np.mean(predicted == labels), metrics.confusion_matrix(predicted, labels, len(classes))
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
    if metrics.learnt_nothing(metrics.by_class(predicted, labels, classes)):
        raise UserError(f"{scored}, like chance. Check --classes, --image-size, and --set mean and std.")
    return found
