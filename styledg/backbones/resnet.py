"""ResNets under torchvision's key names."""

from typing import Any

import torch
from torch import Tensor, nn

from styledg.backbones import resnet
from styledg.backbones.family import RESNETS, Family
from styledg.backbones.onednn import FUSED_CONVS, FusedConv, suits_onednn
from styledg.backbones.weight_files import fetch_weights, load_strictly
from styledg.data.images import Size
from styledg.hooks import STAGE_MODULES, STEM


class Residual(nn.Module):
    """A ResNet's basic or bottleneck block (He et al., 2016), with the stride in its first 3 x 3 convolution."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs, shortcut = width * (4 if bottleneck else 1), None
        if stride != 1 or inputs != self.outputs:
            shortcut = nn.Sequential(
                nn.Conv2d(inputs, self.outputs, 1, stride, bias=False), nn.BatchNorm2d(self.outputs)
            )
        shapes = (
            [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            if bottleneck
            else [(width, 3, stride), (width, 3, 1)]
        )
        for number, (channels, side, step) in enumerate(shapes, 1):
            self.add_module(f"conv{number}", nn.Conv2d(inputs, channels, side, step, side // 2, bias=False))
            self.add_module(f"bn{number}", nn.BatchNorm2d(inputs := channels))
        self.downsample, self.depth, self.fused = shortcut, len(shapes), list[FusedConv]()

    def forward(self, x: Tensor) -> Tensor:
        if self.fused and suits_onednn(self, x):
            y = x = x.contiguous(memory_format=torch.channels_last)
            for conv in self.fused[: self.depth - 1]:
                y = conv(y)
            return self.fused[self.depth - 1](y, shortcut=self.fused[-1](x, relu=False) if self.downsample else x)
        y = self.get_submodule("bn1")(self.get_submodule("conv1")(x))
        for number in range(2, self.depth + 1):
            y = self.get_submodule(f"bn{number}")(self.get_submodule(f"conv{number}")(y.relu_()))
        return y.add_(self.downsample(x) if self.downsample else x).relu_()


def fuse(folded: nn.Module) -> None:
    """In place, for a ResNet whose batch-norms are folded."""
    for block in folded.modules() if FUSED_CONVS else ():
        if isinstance(block, Residual):
            block.fused = [FusedConv(conv) for conv in block.modules() if isinstance(conv, nn.Conv2d)]


class ResNet(Family):
    """torchvision's, under its key names."""

    foldable = True

    def __init__(self, net: nn.Module, name: str, size: Size | None) -> None:
        depths, first_width, bottleneck = RESNETS[name]
        self.name, self.width, self.parts = name, first_width, {STEM: ["conv1", "bn1", "maxpool"]}
        net.conv1, net.bn1 = nn.Conv2d(3, first_width, 7, 2, 3, bias=False), nn.BatchNorm2d(first_width)
        net.maxpool = nn.MaxPool2d(3, 2, 1)
        for stage, depth in enumerate(depths):
            blocks = []
            for index in range(depth):
                blocks.append(
                    resnet.Residual(self.width, first_width << stage, 2 if stage and not index else 1, bottleneck)
                )
                self.width = blocks[-1].outputs
            net.add_module(STAGE_MODULES[stage], nn.Sequential(*blocks))
            self.parts[stage] = [STAGE_MODULES[stage]]

    def run(self, net: Any, stage: int, x: Tensor) -> Tensor:
        return net.maxpool(net.bn1(net.conv1(x)).relu_()) if stage == STEM else super().run(net, stage, x)

    def embed_positions(self, net: nn.Module, x: Tensor) -> Tensor:
        return x

    def load(self, net: nn.Module, weights: str) -> dict[str, Tensor]:
        if weights.lower() != "none":
            return load_strictly(net, fetch_weights(self.name, weights, net.state_dict()), ("fc.",), self.name, weights)
        for key, value in net.state_dict().items():
            if value.ndim == 4 and not key.startswith("fc."):
                nn.init.kaiming_normal_(value, mode="fan_out", nonlinearity="relu")
        return {}

    def dilate(self, net: nn.Module, stage: int, dilation: int) -> None:
        for conv in net.get_submodule(STAGE_MODULES[stage]).modules():
            if isinstance(conv, nn.Conv2d):
                conv.stride = (1, 1)
                if conv.kernel_size == (3, 3):
                    conv.dilation = conv.padding = (dilation, dilation)
