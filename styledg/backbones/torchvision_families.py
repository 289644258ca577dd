"""torchvision's networks other than the ResNets."""

from typing import Any

import torch
from torch import Tensor, nn

from styledg.backbones.family import Family, Uncut
from styledg.backbones.weights.hub import split_prefix
from styledg.backbones.weights.weight_files import OWN_WEIGHTS, fetch_weights, load_strictly
from styledg.data.decoding.preprocessing import Size, sides
from styledg.hooks import STEM
from styledg.runtime.errors import UserError, first_line

# An image of this size is run through a network, and the size of each map then tells its stage.
TRIAL_SIZE = 64
STAGE_BY_MAP_SIZE = {16: 0, 8: 1, 4: 2, 2: 3}

WITH_AUXILIARY_HEADS = "googlenet", "inception_v3"
AUXILIARY_HEADS = "aux1.", "aux2.", "AuxLogits."  # They serve only in training.
TRANSFORMED = "transform_input=true"  # These two networks then scale their input anew. Their weights do not record it.


def torchvision_names() -> list[str]:
    from torchvision import models

    return models.list_models(models)


def build(net: Any, name: str, size: Size | None) -> Family:
    architecture = name.partition(":")[2]
    if architecture not in torchvision_names():
        raise UserError(f"torchvision has no classifier '{architecture}'. Check --backbone.")
    family = Sequentials if architecture.startswith(Sequentials.KINDS) else UncutTorchvision
    return family(net, name, size)


def _settle_transform(net: Any, weights: str) -> None:
    if {TRANSFORMED, "transform_input=false"} & set(net.arguments):
        return
    if "/" in weights or split_prefix(weights)[0].is_file():
        raise UserError(
            f"{weights} does not say whether its network had transform_input. If that began from torchvision's "
            f"weights, pass --set backbone_args={TRANSFORMED}; if not, --set backbone_args=transform_input=false"
        )
    net.arguments.append(TRANSFORMED)
    net.body.transform_input = True


class Torchvision(Family):
    """The last linear layer is the network's head, and what that takes is the embedding."""

    def __init__(self, net: Any, name: str, size: Size | None) -> None:
        from torchvision.models import get_model

        architecture = name.partition(":")[2]
        keywords: dict[str, Any] = {}
        if architecture in WITH_AUXILIARY_HEADS:
            keywords = {"aux_logits": False, "init_weights": False, "transform_input": TRANSFORMED in net.arguments}
        elif architecture.startswith("vit_") and size:
            keywords = {"image_size": sides(size)[0]}
        elif architecture.startswith("maxvit_") and size:
            keywords = {"input_size": sides(size)}
        try:
            net.body = get_model(architecture, **keywords).eval()
        except (AssertionError, ValueError) as error:
            raise UserError(
                f"torchvision cannot build {architecture} ({first_line(error)}). Check --image-size."
            ) from None
        self.name = name

        linear_layers = [path for path, module in net.body.named_modules() if isinstance(module, nn.Linear)]
        if not linear_layers:
            raise UserError(f"{architecture} ends in a convolution and not in a linear layer. Pass another --backbone.")
        self.head = linear_layers[-1]
        self.width = net.body.get_submodule(self.head).in_features
        net.body.set_submodule(self.head, nn.Identity())

    def load(self, net: Any, weights: str) -> dict[str, Tensor]:
        if weights.lower() == "none":
            return {}
        architecture = self.name.partition(":")[2]
        state = fetch_weights(architecture, "DEFAULT" if weights == OWN_WEIGHTS else weights, net.body.state_dict())
        if architecture in WITH_AUXILIARY_HEADS:
            _settle_transform(net, weights)
        state = {key: value for key, value in state.items() if not key.startswith(AUXILIARY_HEADS)}
        return load_strictly(net.body, state, (f"{self.head}.",), self.name, weights)


class UncutTorchvision(Uncut, Torchvision):
    parts = {STEM: [], 0: [], 1: [], 2: [], 3: ["body"]}


class Sequentials(Torchvision):
    """The networks that consist of `features` and a `classifier`. A stage ends before the map shrinks."""

    KINDS = ("convnext", "densenet", "efficientnet", "mobilenet", "vgg")

    def __init__(self, net: Any, name: str, size: Size | None) -> None:
        super().__init__(net, name, size)
        self.pools_first = "vgg" not in name
        self.pooling = ["body.classifier"]
        self.parts = _parts_by_stage(net.body.features)
        # The stages run the features one by one. Without them, the body turns a last map into the embedding.
        net.body.features.forward = nn.Identity().forward

    def embed(self, net: Any, x: Tensor) -> Tensor:
        return net.body(x.float().clone())  # DenseNet applies a ReLU in place.


def _parts_by_stage(features: nn.Module) -> dict[int, list[str]]:
    parts: dict[int, list[str]] = {stage: [] for stage in range(STEM, 4)}
    x = torch.zeros(1, 3, TRIAL_SIZE, TRIAL_SIZE)
    for name, module in features.named_children():
        x = module(x)
        stage = STAGE_BY_MAP_SIZE.get(x.shape[-1], STEM)
        parts[stage].append(f"body.features.{name}")
    return parts
