"""Float32 inference on a CPU through oneDNN's own calls: the same functions, with less memory traffic.

PyTorch gives linear layers to MKL, which leaves the AVX-512 units of AMD's processors idle.
"""

import platform
from typing import Any

import torch
from torch import Tensor, nn

# On ARM with the Compute Library, PyTorch itself avoids these private operators.
USABLE = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


def suits(module: nn.Module, x: Tensor) -> bool:
    """oneDNN's own calls have no gradient, no autocast and no export. `torch.backends.mkldnn.enabled` is honoured."""
    if torch.compiler.is_compiling() or not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return False
    learns = torch.is_grad_enabled() and any(part.requires_grad for part in (x, *module.parameters()))
    return bool(torch.backends.mkldnn.enabled) and not learns


class OneDnnLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not suits(self, x):
            return super().forward(x)
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


def use_onednn(net: nn.Module) -> None:
    """In place. Weights and their names stay."""
    for module in net.modules() if USABLE else ():
        if type(module) is nn.Linear:
            module.__class__ = OneDnnLinear


class FusedConv:
    """A convolution with its bias, and optionally a shortcut and a ReLU, in one call to oneDNN."""

    def __init__(self, conv: Any) -> None:
        self.conv, self.geometry = conv, (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.packed: Tensor | None = None  # the weights in oneDNN's order, which it would else make for every call
        self.version: int | None = None  # of the weights that it was made from

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "packed": None}  # oneDNN's tensors cannot be copied

    def __call__(self, x: Tensor, relu: bool = True, shortcut: Tensor | None = None) -> Tensor:
        weight = self.conv.weight
        if not weight.is_inference() and weight._version != self.version:  # a mode has changed it in place
            self.version, self.packed = weight._version, None
        if self.packed is None:
            self.packed = torch.ops.mkldnn._reorder_convolution_weight(self.conv.weight, *self.geometry, x.shape)
        convolve = torch.ops.mkldnn._convolution_pointwise
        after: tuple[str, list[float], str] = "relu" if relu else "none", [], ""
        if shortcut is None:
            return convolve(x, self.packed, self.conv.bias, *self.geometry, *after)
        return convolve.binary(x, shortcut, self.packed, self.conv.bias, *self.geometry, "add", 1.0, *after)


class FusedBlock:
    """Stands in for the `forward` of a block whose batch-norms are folded."""

    def __init__(self, block: Any) -> None:
        self.block = block
        self.convs = [FusedConv(conv) for conv in block.children() if isinstance(conv, nn.Conv2d)]
        self.shortcut = block.downsample and FusedConv(block.downsample[0])

    def __call__(self, x: Tensor) -> Tensor:
        if not suits(self.block, x):
            return type(self.block).forward(self.block, x)
        y = x = x.contiguous(memory_format=torch.channels_last)
        for conv in self.convs[:-1]:
            y = conv(y)
        return self.convs[-1](y, shortcut=self.shortcut(x, relu=False) if self.shortcut else x)


def fuse(folded: nn.Module) -> None:
    """In place, for a ResNet's blocks."""
    from torchvision.models.resnet import BasicBlock, Bottleneck

    for block in folded.modules() if USABLE else ():
        if isinstance(block, BasicBlock | Bottleneck):
            block.forward = FusedBlock(block)
