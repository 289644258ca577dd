"""Wide 3 x 3 convolutions with fixed weights, in a quarter of the multiplications (Lavin and Gray, 2016).

Each 4 x 4 tile of the output comes from a 6 x 6 tile of the input. In a suitable basis, the convolution of a tile is
36 products in place of 144.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from styledg.backbones import onednn

# The products run in MKL, so they pay only on the processors that MKL serves well.
PAYS = onednn.FUSED_CONVS and not onednn.MKL_IS_SLOW
NARROWEST = 256  # channels; with fewer, changing the basis costs about what it saves
FEWEST_TILES = 16  # in a batch; with fewer, the time goes into reading the weights, which are four times as large

TILE = 4
WINDOW = TILE + 2

# The paper's matrices for F(4, 3), along one axis.
INPUT_BASIS = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
KERNEL_BASIS = [
    [1 / 4, 0, 0],
    [-1 / 6, -1 / 6, -1 / 6],
    [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6],
    [1 / 24, -1 / 12, 1 / 6],
    [0, 0, 1],
]
OUTPUT_BASIS = [
    [1, 1, 1, 1, 1, 0],
    [0, 1, -1, 2, -2, 0],
    [0, 1, 1, 4, 4, 0],
    [0, 1, -1, 8, -8, 1],
]


def _change_basis(basis: list[Any], squares: Tensor) -> Tensor:
    """Apply a matrix along both of the first two axes of `squares`."""
    along_one_axis = squares.new_tensor(basis)
    along_both = torch.kron(along_one_axis, along_one_axis)
    changed = along_both @ squares.reshape(along_both.shape[1], -1)
    return changed.view(len(basis), len(basis), *squares.shape[2:])


def _tile_grid(x: Tensor) -> tuple[int, int]:
    return math.ceil(x.shape[2] / TILE), math.ceil(x.shape[3] / TILE)


def convolve(x: Tensor, kernels: Tensor) -> Tensor:
    """Convolve with a padding of one. `kernels` are (36, input channels, output channels)."""
    images, channels, height, width = x.shape
    rows, columns = _tile_grid(x)
    margins = (0, 0, 1, TILE * columns - width + 1, 1, TILE * rows - height + 1)
    padded = F.pad(x.permute(0, 2, 3, 1), margins)
    windows = padded.unfold(1, WINDOW, TILE).unfold(2, WINDOW, TILE)  # (images, rows, columns, channels, 6, 6)

    inputs = _change_basis(INPUT_BASIS, windows.permute(4, 5, 0, 1, 2, 3))
    products = inputs.view(WINDOW**2, -1, channels) @ kernels
    tiles = _change_basis(OUTPUT_BASIS, products.view(WINDOW, WINDOW, images, rows, columns, -1))

    joined = tiles.permute(2, 3, 0, 4, 1, 5).reshape(images, TILE * rows, TILE * columns, -1)
    cropped = joined[:, :height, :width].permute(0, 3, 1, 2)
    return cropped.clone(memory_format=torch.channels_last)


class _Convolve(torch.autograd.Function):
    """The input's gradient is a convolution too, with the kernels turned around."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, conv: "WinogradConv") -> Tensor:
        ctx.conv = conv
        return convolve(x, conv.kernels(turned=False))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return convolve(gradient, ctx.conv.kernels(turned=True)), None


class WinogradConv(nn.Conv2d):
    """It is an ordinary convolution wherever the other way would not pay, and while its weight is being trained."""

    allowed = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.prepared: dict[bool, tuple[Any, Tensor]] = {}  # By direction: the weight's version, and the kernels.

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "prepared": {}}

    def pays(self, x: Tensor) -> bool:
        if not PAYS or not self.allowed or self.weight.requires_grad:
            return False
        if not onednn.may_stand_in(x) or not onednn.is_float32(x):
            return False
        geometry = (self.kernel_size, self.stride, self.dilation, self.padding)
        if geometry != ((3, 3), (1, 1), (1, 1), (1, 1)) or self.in_channels < NARROWEST:
            return False
        return len(x) * math.prod(_tile_grid(x)) >= FEWEST_TILES

    def kernels(self, turned: bool) -> Tensor:
        version = onednn.version_of(self.weight)
        prepared = self.prepared.get(turned)
        if prepared is None or prepared[0] != version:
            weight = self.weight.flip(2, 3).transpose(0, 1) if turned else self.weight
            prepared = version, _change_basis(KERNEL_BASIS, weight.permute(2, 3, 1, 0)).flatten(0, 1)
            self.prepared[turned] = prepared
        return prepared[1]

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.requires_grad:
            self.prepared.clear()  # A step may follow, and fused optimisers leave the version as it is.
        if not self.pays(x):
            return super().forward(x)
        y = _Convolve.apply(x, self)
        return y if self.bias is None else y.add_(self.bias[:, None, None])


def allow(net: nn.Module) -> None:
    """For copies at test time only. Training repeats bit for bit, and here the rounding depends on the batch's size."""
    for module in net.modules():
        if isinstance(module, WinogradConv):
            module.allowed = True
