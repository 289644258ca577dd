"""The layers of the default networks, under torchvision's and timm's key names, and quicker calls for them on a CPU.

Importing either library takes as long again as importing torch, and far longer than classifying one image.
"""

import platform
from typing import Any

import torch
from torch import Tensor, nn

# oneDNN's private operators, which PyTorch itself avoids on ARM.
FUSED_CONVS = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
# MKL leaves the AVX-512 units of AMD's processors idle. Without those units it is the quicker.
ONEDNN_LINEAR = FUSED_CONVS and torch.backends.cpu.get_cpu_capability() == "AVX512"


def suits_onednn(module: nn.Module, x: Tensor) -> bool:
    """oneDNN's own calls have no gradient, no autocast and no export. `torch.backends.mkldnn.enabled` is honoured."""
    if torch.compiler.is_compiling() or not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return False
    learns = torch.is_grad_enabled() and any(part.requires_grad for part in (x, *module.parameters()))
    return bool(torch.backends.mkldnn.enabled) and not learns


class OneDnnLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not suits_onednn(self, x):
            return super().forward(x)
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


def use_onednn(net: nn.Module) -> None:
    """In place. Weights and their names stay."""
    for module in net.modules() if ONEDNN_LINEAR else ():
        if type(module) in (nn.Linear, _Linear):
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
            self.packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *self.geometry, x.shape)
        convolve = torch.ops.mkldnn._convolution_pointwise
        after: tuple[str, list[float], str] = "relu" if relu else "none", [], ""
        if shortcut is None:
            return convolve(x, self.packed, self.conv.bias, *self.geometry, *after)
        return convolve.binary(x, shortcut, self.packed, self.conv.bias, *self.geometry, "add", 1.0, *after)


class _Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """A checkpoint's weights follow."""
