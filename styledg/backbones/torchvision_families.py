"""torchvision's networks other than the ResNets."""

from typing import Any

import torch
from torch import Tensor, nn

from styledg.backbones.family import Family
from styledg.backbones.weight_files import fetch_weights, load_strictly
from styledg.data.images import Size
from styledg.hooks import STEM


def torchvision_names() -> list[str]:
    from torchvision import models

    return [name for name in models.list_models(models) if name.startswith(Sequentials.KINDS)]


class Sequentials(Family):
    """torchvision's networks of `features` and a `classifier`. A stage ends before the map shrinks."""

    KINDS = "convnext", "densenet", "efficientnet", "mobilenet", "vgg"

    def __init__(self, net: Any, name: str, size: Size | None) -> None:
        from torchvision.models import get_model

        net.body = body = get_model(name.partition(":")[2]).eval()
        self.name, self.pools_first, self.pooling = name, "vgg" not in name, ["body.classifier"]
        self.head, linear = [pair for pair in body.named_modules() if isinstance(pair[1], nn.Linear)][-1]
        body.set_submodule(self.head, nn.Identity())
        self.width = linear.in_features
        self.parts = {stage: [] for stage in range(STEM, 4)}
        x = torch.zeros(1, 3, 64, 64)
        for part, module in body.features.named_children():
            x = module(x)
            self.parts[{16: 0, 8: 1, 4: 2, 2: 3}.get(x.shape[-1], STEM)].append(f"body.features.{part}")
        body.features.forward = nn.Identity().forward  # the body then gives the embedding of a last map

    def embed(self, net: Any, x: Tensor) -> Tensor:
        return net.body(x.float().clone())

    def load(self, net: Any, weights: str) -> dict[str, Tensor]:
        loaded = fetch_weights(self.name, weights, net.body.state_dict())
        return load_strictly(net.body, loaded, (f"{self.head}.",), self.name, weights)
