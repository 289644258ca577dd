"""Quicker linear layers on a CPU, through direct calls to oneDNN."""

import platform
from typing import Any

import torch
from torch import Tensor, nn

from styledg.runtime import devices

# The calls are to private operators, which PyTorch itself avoids on ARM.
HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
ONEDNN_LINEAR = HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"
# MKL, which runs nn.Linear in float32, leaves the AVX-512 units of AMD's processors idle. On Intel's it is quicker.
MKL_IS_SLOW = devices.cpu_is_amd()
USUAL_ROWS = 2048  # of a linear layer's input, for which its weight is laid out; any other number of rows works too


def _only_infers(module: nn.Module, x: Tensor) -> bool:
    """oneDNN's own calls have no gradient and no export. `torch.backends.mkldnn.enabled` turns them off."""
    if torch.compiler.is_compiling() or not torch.backends.mkldnn.enabled or not x.is_cpu:
        return False
    if not torch.is_grad_enabled():
        return True
    needs_gradient = x.requires_grad or any(parameter.requires_grad for parameter in module.parameters())
    return not needs_gradient


def version_of(weight: Tensor) -> tuple[int, int | None]:
    """Changes when a weight is replaced or changed in place. Tensors from inference mode count no changes."""
    return weight.data_ptr(), None if weight.is_inference() else weight._version


class UninitialisedLinear(nn.Linear):
    """A linear layer that draws no random weights, since a checkpoint's follow."""

    def reset_parameters(self) -> None:
        pass


class OneDnnLinear(nn.Linear):
    packed: tuple[Any, Tensor] | None = None  # The weight's version, and the weight in bfloat16 and in oneDNN's order.

    def __getstate__(self) -> dict[str, Any]:
        """A copy packs its weight again, since oneDNN's tensors cannot be copied."""
        return {**super().__getstate__(), "packed": None}

    def forward(self, x: Tensor) -> Tensor:
        in_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if MKL_IS_SLOW and in_float32 and _only_infers(self, x):
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        in_bfloat16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
        if in_bfloat16 and _only_infers(self, x):
            bias = None if self.bias is None else self.bias.bfloat16()
            return torch.ops.mkldnn._linear_pointwise(x.bfloat16(), self._packed_weight(), bias, "none", [], "")
        self.packed = None  # A step may follow, and fused optimisers leave the version as it is.
        return super().forward(x)

    def _packed_weight(self) -> Tensor:
        version = version_of(self.weight)
        packed = self.packed
        if packed is None or packed[0] != version:
            rounded = self.weight.detach().bfloat16()
            packed = version, torch.ops.mkldnn._reorder_linear_weight(rounded, USUAL_ROWS)
            self.packed = packed
        return packed[1]


def use_onednn(net: nn.Module) -> None:
    """Turn the linear layers into `OneDnnLinear` in place, where that is quicker. Weights and their names stay."""
    if not ONEDNN_LINEAR:
        return
    for module in net.modules():
        if type(module) in (nn.Linear, UninitialisedLinear):
            module.__class__ = OneDnnLinear
