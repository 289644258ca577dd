"""Reading a classifier that was trained elsewhere, with its own head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from styledg import models
from styledg.backbones import FAMILIES, torchvision_families
from styledg.backbones.weights import hub, weight_files
from styledg.data.decoding.preprocessing import Size
from styledg.runtime.errors import UserError, some


def load(file: str, name: str, arguments: Sequence[str], size: Size, classes: list[str]) -> models.Classifier:
    """Build the network `name`, and give it the weights and the linear head in `file`."""
    name, configured = hub.as_configured(_backbone_name(file, name), file)
    arguments = [*configured, *arguments]
    model = models.Classifier(name, len(classes), image_size=size, arguments=[*arguments, weight_files.OWN_POOLING])
    weight, bias = _linear_head(model.initialise(file), file)
    if len(weight) == 1 and len(classes) == 2:  # A softmax over 0 and the logit is its sigmoid.
        weight = torch.cat([torch.zeros_like(weight), weight])
        bias = torch.cat([torch.zeros_like(bias), bias])
    if weight.shape != model.fc.weight.shape:
        raise UserError(f"{file} has {len(weight)} outputs, for the classes {some(classes)}. Name each in --classes.")
    model.fc.load_state_dict({"weight": weight, "bias": bias})
    return model.eval()


def _backbone_name(file: str, name: str) -> str:
    """timm and torchvision share some names, so the file's keys decide whose network it is."""
    import timm

    keys = weight_files.fetch_weights(name, file, (), "Pass --adopt a file, or a Hugging Face repository.")
    if name in FAMILIES or name not in torchvision_families.torchvision_names():
        return name
    if name in torchvision_families.WITH_AUXILIARY_HEADS and not hub.timm_config(file):  # so that it is asked about
        return f"torchvision:{name}"
    has_features = any("features." in key for key in keys) and not any("pre_logits." in key for key in keys)
    return f"torchvision:{name}" if has_features or not timm.is_model(name) else name


def _linear_head(head: dict[str, Tensor], file: str) -> tuple[Tensor, Tensor]:
    """Find the weight and the bias among a head's tensors, whatever their names. A missing bias is zero."""
    tensors = [tensor for tensor in head.values() if tensor.ndim > 0]
    tensors.sort(key=Tensor.dim, reverse=True)
    dimensions = [tensor.ndim for tensor in tensors]
    if dimensions == [2, 1]:
        weight, bias = tensors
        return weight, bias
    if dimensions == [2]:
        weight = tensors[0]
        return weight, torch.zeros(len(weight))
    raise UserError(
        f"{file} does not end in one linear layer, so it cannot be adopted. "
        "To train a new head on its body, leave out --adopt and pass the file as --weights."
    )
