"""ResNets under torchvision's key names.

Importing torchvision takes as long again as importing torch, and far longer than classifying one image.
"""

from typing import Any

import torch
from torch import Tensor, nn

from styledg.backbones import winograd
from styledg.backbones.family import RESNETS, Family
from styledg.backbones.onednn import FUSED_CONVS, FusedConv, suits_onednn
from styledg.backbones.weights.weight_files import fetch_weights, load_strictly
from styledg.data.decoding.preprocessing import Size
from styledg.hooks import STAGE_MODULES, STEM


class Residual(nn.Module):
    """A ResNet's basic or bottleneck block (He et al., 2016), with the stride in its first 3 x 3 convolution."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        # Each convolution has its output channels, its kernel size and its stride.
        if bottleneck:
            self.outputs = 4 * width
            convolutions = [(width, 1, 1), (width, 3, stride), (self.outputs, 1, 1)]
        else:
            self.outputs = width
            convolutions = [(width, 3, stride), (width, 3, 1)]
        self.depth = len(convolutions)

        # As in torchvision, the shortcut draws its weights first, and comes last in the state dict.
        downsample = None
        if stride != 1 or inputs != self.outputs:
            projection = nn.Conv2d(inputs, self.outputs, 1, stride, bias=False)
            downsample = nn.Sequential(projection, nn.BatchNorm2d(self.outputs))
        for number, (channels, kernel_size, conv_stride) in enumerate(convolutions, 1):
            conv = winograd.WinogradConv(
                inputs, channels, kernel_size, conv_stride, padding=kernel_size // 2, bias=False
            )
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", nn.BatchNorm2d(channels))
            inputs = channels
        self.downsample = downsample
        self.fused: list[FusedConv] = []  # After `fuse`, it holds the convolutions in order, the shortcut's last.

    def forward(self, x: Tensor) -> Tensor:
        if self.fused and suits_onednn(self, x):
            return self._fused_forward(x)
        y = self._conv_and_norm(1, x)
        for number in range(2, self.depth + 1):
            y = self._conv_and_norm(number, y.relu_())
        shortcut = x if self.downsample is None else self.downsample(x)
        return y.add_(shortcut).relu_()

    def _conv_and_norm(self, number: int, x: Tensor) -> Tensor:
        conv = self.get_submodule(f"conv{number}")
        norm = self.get_submodule(f"bn{number}")
        return norm(conv(x))

    def _fused_forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        last = self.depth - 1
        y = x
        for conv in self.fused[:last]:
            y = _convolve_and_rectify(conv, y)
        shortcut = x if self.downsample is None else self.fused[-1](x, relu=False)
        return _convolve_and_rectify(self.fused[last], y, shortcut)


def _convolve_and_rectify(fused: FusedConv, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
    """Take the quicker of Winograd's convolution and oneDNN's fused one."""
    if not fused.conv.pays(x):
        return fused(x, shortcut=shortcut)
    y = fused.conv(x)
    if shortcut is not None:
        y += shortcut
    return y.relu_()


def fuse(folded: nn.Module) -> None:
    """Let a ResNet whose batch-norms are folded use oneDNN's fused convolutions and Winograd's, in place."""
    winograd.allow(folded)
    if not FUSED_CONVS:
        return
    for block in folded.modules():
        if isinstance(block, Residual):
            block.fused = [FusedConv(module) for module in block.modules() if isinstance(module, nn.Conv2d)]


class ResNet(Family):
    """torchvision's ResNets, under its key names."""

    foldable = True

    def __init__(self, net: nn.Module, name: str, size: Size | None) -> None:
        shape = RESNETS[name]
        self.name = name
        net.conv1 = nn.Conv2d(3, shape.first_width, kernel_size=7, stride=2, padding=3, bias=False)
        net.bn1 = nn.BatchNorm2d(shape.first_width)
        net.maxpool = nn.MaxPool2d(kernel_size=3, stride=2, padding=1)
        self.parts = {STEM: ["conv1", "bn1", "maxpool"]}

        channels = shape.first_width
        for stage, depth in enumerate(shape.depths):
            width = shape.first_width * 2**stage
            blocks = []
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                block = Residual(channels, width, stride, shape.bottleneck)
                blocks.append(block)
                channels = block.outputs
            net.add_module(STAGE_MODULES[stage], nn.Sequential(*blocks))
            self.parts[stage] = [STAGE_MODULES[stage]]
        self.width = channels

    def run(self, net: Any, stage: int, x: Tensor) -> Tensor:
        if stage == STEM:
            x = net.bn1(net.conv1(x))
            return net.maxpool(x.relu_())
        return super().run(net, stage, x)

    def embed_positions(self, net: nn.Module, x: Tensor) -> Tensor:
        return x

    def load(self, net: nn.Module, weights: str) -> dict[str, Tensor]:
        if weights.lower() == "none":
            _draw_convolutions(net)
            return {}
        state = fetch_weights(self.name, weights, net.state_dict())
        return load_strictly(net, state, ("fc.",), self.name, weights)

    def dilate(self, net: nn.Module, stage: int, dilation: int) -> None:
        for module in net.get_submodule(STAGE_MODULES[stage]).modules():
            if isinstance(module, nn.Conv2d):
                module.stride = (1, 1)
                if module.kernel_size == (3, 3):
                    module.dilation = (dilation, dilation)
                    module.padding = (dilation, dilation)


def _draw_convolutions(net: nn.Module) -> None:
    """Give the convolutions outside the head fresh weights, as torchvision does."""
    for key, value in net.state_dict().items():
        if value.ndim == 4 and not key.startswith("fc."):
            nn.init.kaiming_normal_(value, mode="fan_out", nonlinearity="relu")
