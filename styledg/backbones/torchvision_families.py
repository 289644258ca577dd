"""torchvision's networks other than the ResNets."""

from typing import Any

import torch
from torch import Tensor, nn

from styledg.backbones.family import Family
from styledg.backbones.weight_files import fetch_weights, load_strictly
from styledg.data.images import Size
from styledg.hooks import STEM

# An image of this size is run through a network, and the size of each map then tells its stage.
TRIAL_SIZE = 64
STAGE_BY_MAP_SIZE = {16: 0, 8: 1, 4: 2, 2: 3}


def torchvision_names() -> list[str]:
    """The names of torchvision's networks that `Sequentials` can build."""
    from torchvision import models

    return [name for name in models.list_models(models) if name.startswith(Sequentials.KINDS)]


class Sequentials(Family):
    """torchvision's networks that consist of `features` and a `classifier`. A stage ends before the map shrinks."""

    KINDS = ("convnext", "densenet", "efficientnet", "mobilenet", "vgg")

    def __init__(self, net: Any, name: str, size: Size | None) -> None:
        from torchvision.models import get_model

        _, _, architecture = name.partition(":")
        body = get_model(architecture).eval()
        net.body = body
        self.name = name
        self.pools_first = "vgg" not in name
        self.pooling = ["body.classifier"]

        # The last linear layer is the network's head, and what it takes is the embedding.
        linear_layers = [path for path, module in body.named_modules() if isinstance(module, nn.Linear)]
        self.head = linear_layers[-1]
        self.width = body.get_submodule(self.head).in_features
        body.set_submodule(self.head, nn.Identity())

        self.parts = _parts_by_stage(body.features)
        # The stages run the features one by one. Without them, the body turns a last map into the embedding.
        body.features.forward = nn.Identity().forward

    def embed(self, net: Any, x: Tensor) -> Tensor:
        return net.body(x.float().clone())  # DenseNet applies a ReLU in place.

    def load(self, net: Any, weights: str) -> dict[str, Tensor]:
        state = fetch_weights(self.name, weights, net.body.state_dict())
        return load_strictly(net.body, state, (f"{self.head}.",), self.name, weights)


def _parts_by_stage(features: nn.Module) -> dict[int, list[str]]:
    parts: dict[int, list[str]] = {stage: [] for stage in range(STEM, 4)}
    x = torch.zeros(1, 3, TRIAL_SIZE, TRIAL_SIZE)
    for name, module in features.named_children():
        x = module(x)
        stage = STAGE_BY_MAP_SIZE.get(x.shape[-1], STEM)
        parts[stage].append(f"body.features.{name}")
    return parts
