"""torchvision's ResNets under their own key names, put together from blocks because its class fixes the width."""

from typing import Any

from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from backbones.family import Family
from backbones.names import BACKBONES
from backbones.weights import fetch_weights, load_strictly
from hooks import STAGE_MODULES, STEM


def _block(inputs: int, width: int, stride: int, kind: Any) -> nn.Module:
    outputs, shortcut = width * kind.expansion, None
    if stride != 1 or inputs != outputs:
        shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
    return kind(inputs, width, stride, shortcut)


class ResNet(Family):
    foldable = True

    def __init__(self, net: nn.Module, name: str) -> None:
        depths, first_width, bottleneck = BACKBONES[name]
        kind = Bottleneck if bottleneck else BasicBlock
        self.name, self.width, self.parts = name, first_width, {STEM: ["conv1", "bn1", "maxpool"]}
        net.conv1, net.bn1 = nn.Conv2d(3, first_width, 7, 2, 3, bias=False), nn.BatchNorm2d(first_width)
        net.maxpool = nn.MaxPool2d(3, 2, 1)
        for stage, depth in enumerate(depths):
            blocks = []
            for index in range(depth):
                blocks.append(_block(self.width, first_width << stage, 2 if stage and not index else 1, kind))
                self.width = (first_width << stage) * kind.expansion
            net.add_module(STAGE_MODULES[stage], nn.Sequential(*blocks))
            self.parts[stage] = [STAGE_MODULES[stage]]

    def run(self, net: Any, stage: int, x: Tensor) -> Tensor:
        return net.maxpool(net.bn1(net.conv1(x)).relu_()) if stage == STEM else super().run(net, stage, x)

    def load(self, net: nn.Module, weights: str) -> None:
        if weights.lower() != "none":
            load_strictly(net, fetch_weights(self.name, weights, net.state_dict()), ("fc.",), self.name, weights)
            return
        for key, value in net.state_dict().items():
            if value.ndim == 4 and not key.startswith("fc."):
                nn.init.kaiming_normal_(value, mode="fan_out", nonlinearity="relu")

    def dilate(self, net: nn.Module, stage: int, dilation: int) -> None:
        for conv in net.get_submodule(STAGE_MODULES[stage]).modules():
            if isinstance(conv, nn.Conv2d):
                conv.stride = (1, 1)
                if conv.kernel_size == (3, 3):
                    conv.dilation = conv.padding = (dilation, dilation)
