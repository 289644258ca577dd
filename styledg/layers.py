"""The layers of the default networks, under torchvision's and timm's key names, and quicker calls for them on a CPU.

Importing either library takes as long again as importing torch, and far longer than classifying one image.
"""

import platform
from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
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


class Residual(nn.Module):
    """A ResNet's basic or bottleneck block (He et al., 2016), with the stride in its first 3 x 3 convolution."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs, shortcut = width * (4 if bottleneck else 1), None
        if stride != 1 or inputs != self.outputs:
            shortcut = nn.Sequential(
                nn.Conv2d(inputs, self.outputs, 1, stride, bias=False), nn.BatchNorm2d(self.outputs)
            )
        shapes = (
            [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            if bottleneck
            else [(width, 3, stride), (width, 3, 1)]
        )
        for number, (channels, side, step) in enumerate(shapes, 1):
            self.add_module(f"conv{number}", nn.Conv2d(inputs, channels, side, step, side // 2, bias=False))
            self.add_module(f"bn{number}", nn.BatchNorm2d(inputs := channels))
        self.downsample, self.depth, self.fused = shortcut, len(shapes), list[FusedConv]()

    def forward(self, x: Tensor) -> Tensor:
        if self.fused and suits_onednn(self, x):
            y = x = x.contiguous(memory_format=torch.channels_last)
            for conv in self.fused[: self.depth - 1]:
                y = conv(y)
            return self.fused[self.depth - 1](y, shortcut=self.fused[-1](x, relu=False) if self.downsample else x)
        y = self.get_submodule("bn1")(self.get_submodule("conv1")(x))
        for number in range(2, self.depth + 1):
            y = self.get_submodule(f"bn{number}")(self.get_submodule(f"conv{number}")(y.relu_()))
        return y.add_(self.downsample(x) if self.downsample else x).relu_()


def fuse(folded: nn.Module) -> None:
    """In place, for a ResNet whose batch-norms are folded."""
    for block in folded.modules() if FUSED_CONVS else ():
        if isinstance(block, Residual):
            block.fused = [FusedConv(conv) for conv in block.modules() if isinstance(conv, nn.Conv2d)]


DINOV2_WIDTHS = {"vit_small_patch14_dinov2.lvd142m": 384, "vit_base_patch14_dinov2.lvd142m": 768}
PATCH, HEAD_WIDTH, DEPTH = 14, 64, 12


class _Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """A checkpoint's weights follow."""


class Attending(nn.Module):
    """A transformer block with norms before, and scales after, its two branches."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, 1e-6)
        self.attn = nn.ModuleDict({"qkv": _Linear(width, 3 * width), "proj": _Linear(width, width)})
        self.ls1, self.norm2 = nn.ParameterDict({"gamma": torch.ones(width)}), nn.LayerNorm(width, 1e-6)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=_Linear(width, 4 * width), act=nn.GELU(), fc2=_Linear(4 * width, width))
        )
        self.ls2 = nn.ParameterDict({"gamma": torch.ones(width)})

    def forward(self, x: Tensor) -> Tensor:
        heads = self.attn["qkv"](self.norm1(x)).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads.unbind()).transpose(1, 2).flatten(2)
        x = x + self.attn["proj"](attended) * self.ls1["gamma"]
        return x + self.mlp(self.norm2(x)) * self.ls2["gamma"]


class Patches(nn.Module):
    def __init__(self, width: int, height_and_width: tuple[int, int]) -> None:
        super().__init__()
        self.patch_size, self.grid_size = (PATCH, PATCH), [side // PATCH for side in height_and_width]
        self.proj = nn.Conv2d(3, width, PATCH, PATCH)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(x).flatten(2).transpose(1, 2)


class Dinov2(nn.Module):
    """As much of timm's VisionTransformer as a checkpoint needs to run. It has no weights until it is given some."""

    num_prefix_tokens, global_pool = 1, "token"

    def __init__(self, width: int, height_and_width: tuple[int, int]) -> None:
        super().__init__()
        self.num_features, self.patch_embed = width, Patches(width, height_and_width)
        rows, columns = self.patch_embed.grid_size
        self.cls_token, self.pos_embed = (nn.Parameter(torch.zeros(1, n, width)) for n in (1, 1 + rows * columns))
        self.blocks, self.norm = nn.Sequential(*(Attending(width) for _ in range(DEPTH))), nn.LayerNorm(width, 1e-6)
        self.norm_pre, self.fc_norm = nn.Identity(), nn.Identity()

    def _pos_embed(self, patches: Tensor) -> Tensor:
        return torch.cat([self.cls_token.expand(patches.shape[0], -1, -1), patches], 1) + self.pos_embed

    def forward_head(self, tokens: Tensor, pre_logits: bool) -> Tensor:
        return tokens[:, 0]
