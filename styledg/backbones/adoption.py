"""Reading a classifier that was trained elsewhere, with its own head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from styledg import models
from styledg.backbones import torchvision_families, weight_files
from styledg.data.images import Size
from styledg.runtime.errors import UserError, some


def load(file: str, name: str, arguments: Sequence[str], size: Size, classes: list[str]) -> models.Classifier:
    keys = weight_files.fetch_weights(name, file, ())
    if (
        any("features." in key for key in keys) and name in torchvision_families.torchvision_names()
    ):  # timm shares some names
        name = f"torchvision:{name}"
    model = models.Classifier(name, len(classes), image_size=size, arguments=[*arguments, weight_files.OWN_POOLING])
    head = [value for value in model.initialise(file).values() if value.ndim]
    if [value.ndim for value in sorted(head, key=Tensor.dim)] not in ([1, 2], [2]):
        raise UserError(f"{file} does not end in one linear layer, so its head cannot be kept. Pass it as --weights.")
    weight, *bias = sorted(head, key=Tensor.dim, reverse=True)
    if weight.shape != model.fc.weight.shape:
        raise UserError(f"{file} has {len(weight)} outputs, for the classes {some(classes)}. Name each in --classes.")
    model.fc.load_state_dict({"weight": weight, "bias": bias[0] if bias else torch.zeros(len(weight))})
    return model.eval()
