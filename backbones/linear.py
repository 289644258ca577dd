"""Linear layers that take oneDNN's kernel for float32 inference on a CPU.

PyTorch gives them to MKL, which leaves the AVX-512 units of AMD's processors idle.
"""

import torch
from torch import Tensor, nn


def suits(module: nn.Module, x: Tensor) -> bool:
    """oneDNN's own calls have no gradient, no autocast and no export. `torch.backends.mkldnn.enabled` is honoured."""
    if torch.compiler.is_compiling() or not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return False
    learns = torch.is_grad_enabled() and any(part.requires_grad for part in (x, *module.parameters()))
    return bool(torch.backends.mkldnn.enabled) and not learns


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`, without a gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class OneDnnLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.weight, self.bias) if suits(self, x) else super().forward(x)


def use_onednn(net: nn.Module) -> None:
    """In place, where torch has oneDNN. Weights and their names stay."""
    for module in net.modules() if torch.backends.mkldnn.is_available() else ():
        if type(module) is nn.Linear:
            module.__class__ = OneDnnLinear
