"""DINOv2 under timm's key names, since importing timm takes far longer than classifying one image."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from styledg.backbones.onednn import _Linear

DINOV2_WIDTHS = {"vit_small_patch14_dinov2.lvd142m": 384, "vit_base_patch14_dinov2.lvd142m": 768}
PATCH, HEAD_WIDTH, DEPTH = 14, 64, 12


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
