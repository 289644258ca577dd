"""Networks: their families, their pretrained weights, and the adoption of a trained classifier."""

from collections.abc import Callable

from torch import nn

from styledg.backbones import torchvision_families
from styledg.backbones.family import RESNETS, Family
from styledg.backbones.resnet import ResNet
from styledg.data.decoding.preprocessing import Size

__all__ = ["FAMILIES", "Family"]

# By the name that --backbone takes, or by its start up to and with a colon. Any other name goes to timm_families.
FAMILIES: dict[str, Callable[[nn.Module, str, Size | None], Family]] = {
    **dict.fromkeys(RESNETS, ResNet),
    "torchvision:": torchvision_families.build,
}
