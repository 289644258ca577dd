"""Float32 inference on a CPU through oneDNN's own calls: the same functions, with less arithmetic and memory traffic.

PyTorch gives linear layers to MKL, which leaves the AVX-512 units of AMD's processors idle.
"""

import platform
from functools import cache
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


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`, without a gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class OneDnnLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.weight, self.bias) if suits(self, x) else super().forward(x)


def use_onednn(net: nn.Module) -> None:
    """In place. Weights and their names stay."""
    for module in net.modules() if USABLE else ():
        if type(module) is nn.Linear:
            module.__class__ = OneDnnLinear


TILE = 4  # Winograd's F(4 x 4, 3 x 3) takes 36 products for a tile, in place of 144 (Lavin and Gray, 2016)
POINTS = (0, 1, -1, 0.5, -2)  # at which its polynomials are evaluated, beside infinity; these round least
SPAN = TILE + 2
WINOGRAD_CHANNELS = 256  # with fewer, moving the tiles costs what the products save
WINOGRAD_SIDES = range(7, 33)  # of the map. Smaller ones waste most of a tile, and larger ones need sparse transforms


def _powers(count: int) -> Tensor:
    """(SPAN, count): takes a polynomial's coefficients to its values."""
    finite = torch.tensor(POINTS, dtype=torch.float64)[:, None] ** torch.arange(count)
    return torch.cat([finite, torch.eye(count, dtype=torch.float64)[-1:]])


@cache
def _transforms(side: int) -> tuple[Tensor, Tensor]:
    """From a line of the map to (SPAN x tiles) values, and back. They hold the padding and the tiles' overlap."""
    tiles = -(-side // TILE)
    into, back = torch.zeros(SPAN, tiles, tiles * TILE + 2), torch.zeros(tiles * TILE, SPAN, tiles)
    for tile in range(tiles):
        into[:, tile, tile * TILE : tile * TILE + SPAN] = _powers(SPAN).inverse().T
        back[tile * TILE : (tile + 1) * TILE, :, tile] = _powers(TILE).T
    return into[..., 1 : side + 1].flatten(0, 1).contiguous(), back[:side].flatten(1)


class FusedConv:
    """A convolution with its bias, and optionally a shortcut and a ReLU, in one call to oneDNN."""

    def __init__(self, conv: Any) -> None:
        self.conv, self.geometry = conv, (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.packed: Tensor | None = None  # the weights in oneDNN's order, which it would else make for every call
        self.spectra: list[Tensor] = []  # SPAN^2 matrices of (outputs, inputs), in oneDNN's order
        self.version: int | None = None  # of the weights that both were made from
        plain = (conv.kernel_size, conv.stride, conv.dilation) == ((3, 3), (1, 1), (1, 1))
        self.suits_winograd = plain and conv.in_channels >= WINOGRAD_CHANNELS

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "packed": None, "spectra": []}  # oneDNN's tensors cannot be copied

    def __call__(self, x: Tensor, relu: bool = True, shortcut: Tensor | None = None) -> Tensor:
        weight = self.conv.weight
        if not weight.is_inference() and weight._version != self.version:  # a mode has changed it in place
            self.version, self.packed, self.spectra = weight._version, None, []
        if self.suits_winograd and all(side in WINOGRAD_SIDES for side in x.shape[2:]):
            y = self.winograd(x)
            y = y if shortcut is None else y.add_(shortcut)
            return y.relu_() if relu else y
        if self.packed is None:
            self.packed = torch.ops.mkldnn._reorder_convolution_weight(self.conv.weight, *self.geometry, x.shape)
        convolve = torch.ops.mkldnn._convolution_pointwise
        after: tuple[str, list[float], str] = "relu" if relu else "none", [], ""
        if shortcut is None:
            return convolve(x, self.packed, self.conv.bias, *self.geometry, *after)
        return convolve.binary(x, shortcut, self.packed, self.conv.bias, *self.geometry, "add", 1.0, *after)

    def winograd(self, x: Tensor) -> Tensor:
        count, channels, height, width = x.shape
        if not self.spectra:
            both = torch.kron(_powers(3), _powers(3)).float()
            spectra = (both @ self.conv.weight.permute(2, 3, 0, 1).reshape(9, -1)).view(SPAN**2, -1, channels)
            self.spectra = [torch.ops.mkldnn._reorder_linear_weight(spectrum) for spectrum in spectra]
        (down, down_back), (across, across_back) = _transforms(height), _transforms(width)
        rows, columns = len(down) // SPAN, len(across) // SPAN
        y = across @ (down @ x.permute(0, 2, 3, 1).flatten(2)).view(-1, width, channels)
        y = y.view(count, SPAN, rows, SPAN, columns, channels).permute(1, 3, 0, 2, 4, 5).reshape(SPAN**2, -1, channels)
        y = torch.stack([product(values, spectrum) for values, spectrum in zip(y, self.spectra)])
        y = y.view(SPAN, SPAN, count, rows, columns, -1).permute(2, 0, 3, 1, 4, 5)
        y = down_back @ (across_back @ y.reshape(count * len(down), len(across), -1)).view(count, len(down), -1)
        return y.view(count, height, width, -1).add_(self.conv.bias).permute(0, 3, 1, 2)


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
