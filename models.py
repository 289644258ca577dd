"""ResNets as a stem, four stages and a linear head, under torchvision's key names."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torchvision.models import get_model_weights
from torchvision.models.resnet import BasicBlock, Bottleneck

import devices
import files
from errors import UserError, first_line, some
from hooks import STAGE_MODULES, STEM
from recipes import BACKBONES

LAST_STAGE = 3


def _block(inputs: int, width: int, stride: int, kind: Any) -> nn.Module:
    outputs, shortcut = width * kind.expansion, None
    if stride != 1 or inputs != outputs:
        shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
    return kind(inputs, width, stride, shortcut)


class Backbone(nn.Module):
    """torchvision's ResNet, put together from its blocks because its own class fixes the width."""

    def __init__(self, name: str) -> None:
        super().__init__()
        depths, width, bottleneck = BACKBONES[name]
        self.name, kind = name, Bottleneck if bottleneck else BasicBlock
        self.frozen: list[str] = []
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.channels = width  # of the last map
        for stage, depth in enumerate(depths):
            blocks = []
            for index in range(depth):
                blocks.append(_block(self.channels, width << stage, 2 if stage and not index else 1, kind))
                self.channels = (width << stage) * kind.expansion
            self.add_module(STAGE_MODULES[stage], nn.Sequential(*blocks))

    def stages(self, x: Tensor, first: int = STEM, last: int = LAST_STAGE) -> Tensor:
        """Run stages `first` to `last` on what `first` takes: images for the stem, else the stage before's output."""
        for stage in range(first, last + 1):
            if stage == STEM:
                x = self.maxpool(self.bn1(self.conv1(x)).relu_())
            else:
                x = getattr(self, STAGE_MODULES[stage])(x)
        return x

    def initialise(self, weights: str) -> None:
        """Load pretrained weights, strictly, or start from He's initialisation for `none`."""
        own = {key: value for key, value in self.state_dict().items() if not key.startswith("fc.")}
        if weights.lower() == "none":
            for value in own.values():
                if value.ndim == 4:
                    nn.init.kaiming_normal_(value, mode="fan_out", nonlinearity="relu")
            return
        loaded = {key: value for key, value in fetch_weights(self.name, weights).items() if not key.startswith("fc.")}
        wrong = [
            str(key)
            for key in own | loaded
            if not key.endswith("num_batches_tracked")  # absent from older files
            and getattr(own.get(key), "shape", None) != getattr(loaded.get(key), "shape", ())
        ]
        if wrong:
            raise UserError(
                f"the weights {weights} do not fit {self.name}: {some(wrong, 2)} are missing, extra or of another "
                "shape. Pass a matching --backbone and --weights."
            )
        self.load_state_dict(self.state_dict() | loaded)

    def freeze(self, last: int | None, batch_norm: bool = False) -> None:
        """Fix the stem and stages up to `last`, running statistics included, and if asked every batch-norm."""
        names = [] if last is None else ["conv1", "bn1", *(STAGE_MODULES[stage] for stage in range(last + 1))]
        if batch_norm:
            names += [name for name, module in self.named_modules() if isinstance(module, nn.BatchNorm2d)]
        self.frozen = names
        for name in names:
            self.get_submodule(name).requires_grad_(False)

    def train(self, mode: bool = True) -> Any:
        super().train(mode)
        for name in self.frozen:
            self.get_submodule(name).eval()
        return self


class Classifier(Backbone):
    def __init__(self, name: str, classes: int, dropout: float = 0.0) -> None:
        super().__init__(name)
        self.dropout = nn.Dropout(dropout)
        self.fc = nn.Linear(self.channels, classes)

    def head(self, features: Tensor) -> Tensor:
        """Logits from pooled features, in float32: 16 bits would tie the probabilities that uncertainty ranks."""
        with devices.autocast(features.device, "fp32"):
            return self.fc(self.dropout(features.float()))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(pool(self.stages(x)))


def pool(x: Tensor) -> Tensor:
    return x.float().mean((2, 3))


def place(model: Any, device: torch.device) -> Any:
    return model.to(device, memory_format=torch.channels_last)


def for_inference(model: Any) -> Any:
    """A copy in eval mode, with each batch-norm folded into the convolution before it."""
    model = copy.deepcopy(model).eval().requires_grad_(False)
    for parent in list(model.modules()):
        children = list(parent.named_children())
        for (conv_name, conv), (norm_name, norm) in zip(children, children[1:]):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    return model.to(memory_format=torch.channels_last)


def fetch_weights(backbone: str, weights: str) -> dict[str, Tensor]:
    """A state dict from a file, a Hugging Face repository (`owner/name`) or a torchvision weights name."""
    from safetensors.torch import load_file

    alternatives = (
        "Pass --weights a torchvision name (IMAGENET1K_V1), a Hugging Face repository "
        f"(timm/{backbone if backbone != 'tiny' else 'resnet18'}.a1_in1k), a file, or none for random weights."
    )
    path = Path(weights)
    if path.is_file() and path.suffix != ".safetensors":
        content = files.read_pth(path, [], alternatives)
        return content.get("model", content)
    try:
        if path.suffix in (".safetensors", ".pth", ".pt", ".bin"):
            return load_file(path)
        if "/" in weights:
            from huggingface_hub import hf_hub_download

            return load_file(hf_hub_download(weights, "model.safetensors"))
        return dict(get_model_weights(backbone)[weights].get_state_dict(check_hash=True, weights_only=True))
    except Exception as error:  # three libraries, each with its own errors for a missing file or network
        raise UserError(
            f"cannot get the weights {weights} for {backbone} ({first_line(error)}).\n{alternatives}"
        ) from None


@dataclass(frozen=True)
class Checkpoint:
    model: Classifier
    classes: list[str]
    image_size: int


def load_checkpoint(path: Path, device: torch.device) -> Checkpoint:
    fix = "Copy it again, or run train.py with --overwrite."
    content = files.read_pth(path, ["model", "classes", "config"], fix)
    try:
        model = Classifier(content["config"]["backbone"], len(content["classes"]))
        model.load_state_dict(content["model"])
        return Checkpoint(place(model, device).eval(), content["classes"], content["config"]["image_size"])
    except (KeyError, RuntimeError):
        raise UserError(f"the weights in {path} do not fit the model that it describes. {fix}") from None
