"""Linear layers that take oneDNN's kernel for float32 inference on a CPU.

PyTorch gives them to MKL, which leaves the AVX-512 units of AMD's processors idle.
"""

import torch
from torch import Tensor, nn


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`, without a gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class OneDnnLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        on_cpu_in_float32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        learns = torch.is_grad_enabled() and any(part.requires_grad for part in (x, *self.parameters()))
        if not on_cpu_in_float32 or learns or torch.compiler.is_compiling():  # the kernel has no gradient and no export
            return super().forward(x)
        return product(x, self.weight, self.bias)


def use_onednn(net: nn.Module) -> None:
    """In place, where torch has oneDNN. Weights and their names stay."""
    for module in net.modules() if torch.backends.mkldnn.is_available() else ():
        if type(module) is nn.Linear:
            module.__class__ = OneDnnLinear
