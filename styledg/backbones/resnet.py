"""ResNets, of torchvision's blocks and under its key names."""

from typing import Any

from torch import Tensor, nn

from styledg.backbones.family import RESNETS, Family
from styledg.backbones.weights.weight_files import fetch_weights, load_strictly
from styledg.data.decoding.preprocessing import Size
from styledg.hooks import STAGE_MODULES, STEM


class ResNet(Family):
    """torchvision's ResNets, under its key names."""

    foldable = True

    def __init__(self, net: nn.Module, name: str, size: Size | None) -> None:
        from torchvision.models.resnet import BasicBlock, Bottleneck  # This takes as long as importing torch.

        shape = RESNETS[name]
        block = Bottleneck if shape.bottleneck else BasicBlock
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
                outputs = width * block.expansion
                shortcut = None
                if stride != 1 or channels != outputs:
                    shortcut = nn.Sequential(
                        nn.Conv2d(channels, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
                    )
                blocks.append(block(channels, width, stride, shortcut))
                channels = outputs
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
