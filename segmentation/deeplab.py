"""DeepLabv2 (Chen et al., 2018) on a backbone that can be dilated."""

from collections.abc import Sequence

from torch import Tensor, nn

from models import Backbone

DILATIONS = {8: {2: 2, 3: 4}, 16: {3: 2}, 32: {}}  # output stride: {stage: dilation in place of its stride}


class ASPP(nn.Module):
    """The sum of one 3 x 3 classifier per dilation rate."""

    def __init__(self, channels: int, classes: int, rates: Sequence[int]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(nn.Conv2d(channels, classes, 3, padding=rate, dilation=rate) for rate in rates)
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.01 if name.endswith("weight") else 0.0)

    def forward(self, x: Tensor) -> Tensor:
        first, *others = (branch(x).float() for branch in self.branches)
        return sum(others, first)


class DeepLab(Backbone):
    def __init__(self, name: str, classes: int, output_stride: int, rates: Sequence[int]) -> None:
        super().__init__(name)
        for stage, dilation in DILATIONS[output_stride].items():
            self.family.dilate(self, stage, dilation)
        self.fc = ASPP(self.channels, classes, rates)

    def forward(self, x: Tensor) -> Tensor:
        """Logits at the output stride, (B, K, h, w)."""
        return self.fc(self.stages(x))
