"""DeepLabv2 (Chen et al., 2018), and its loss."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from styledg import models
from styledg.models import Backbone
from styledg.runtime import files
from styledg.tasks.segmentation.frames import IGNORE

DILATIONS = {8: {2: 2, 3: 4}, 16: {3: 2}, 32: {}}  # output stride: {stage: dilation in place of its stride}


class ASPP(nn.Module):
    """The sum of one 3 x 3 classifier per dilation rate."""

    def __init__(self, channels: int, classes: int, rates: Sequence[int]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(nn.Conv2d(channels, classes, 3, padding=rate, dilation=rate) for rate in rates)
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.01 if name.endswith("weight") else 0.0)

    def forward(self, x: Tensor) -> Tensor:
        outputs = [branch(x).float() for branch in self.branches]
        return sum(outputs[1:], start=outputs[0])


class DeepLab(Backbone):
    """A backbone whose last strides become dilations, with ASPP as its head."""

    def __init__(self, name: str, classes: int, output_stride: int, rates: Sequence[int]) -> None:
        super().__init__(name)
        for stage, dilation in DILATIONS[output_stride].items():
            self.family.dilate(self, stage, dilation)
        self.fc = ASPP(self.channels, classes, rates)

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits at the output stride, (B, K, h, w)."""
        return self.fc(self.stages(x))


def enlarge(logits: Tensor, like: Tensor) -> Tensor:
    """Resize the logits to the height and width of `like`."""
    return F.interpolate(logits, like.shape[-2:], mode="bilinear", align_corners=True)


def pixel_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean loss of the labelled pixels. It is zero, not NaN, for a batch without any."""
    enlarged = enlarge(logits, labels).contiguous()
    total = F.cross_entropy(enlarged, labels.long(), ignore_index=IGNORE, reduction="sum")
    return total / (labels != IGNORE).sum().clamp_min(1)


def in_parts(x: Tensor, labels: Tensor, count: int) -> list[tuple[Tensor, Tensor, Tensor | float]]:
    """Split a batch. Each part has its share of the labelled pixels, so that the losses add up to the batch's."""
    if count == 1:
        return [(x, labels, 1.0)]
    labelled = (labels != IGNORE).sum().clamp_min(1)
    parts: list[tuple[Tensor, Tensor, Tensor | float]] = []
    for part_x, part_labels in zip(x.chunk(count), labels.chunk(count)):
        share = (part_labels != IGNORE).sum() / labelled
        parts.append((part_x, part_labels, share))
    return parts


def load(folder: Path, device: torch.device) -> DeepLab:
    """Load a run's model for inference."""
    saved = files.read_pth(folder / "model.pth", ["model", "classes", "config"], "Pass --overwrite to train it again.")
    config = saved["config"]
    model = DeepLab(config["backbone"], len(saved["classes"]), config["output_stride"], config["aspp_rates"])
    model.load_state_dict(saved["model"])
    return models.place(models.for_inference(model), device)
