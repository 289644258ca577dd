"""DINOv2 under timm's key names, since importing timm takes far longer than classifying one image."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from styledg.backbones.onednn import UninitialisedLinear

DINOV2_WIDTHS = {"vit_small_patch14_dinov2.lvd142m": 384, "vit_base_patch14_dinov2.lvd142m": 768}
PATCH_SIZE = 14
HEAD_WIDTH = 64
DEPTH = 12
NORM_EPS = 1e-6
MOST_UNFUSED_TOKENS = 512  # Above this, all the scores of a batch take too much memory.


def _unfused_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """In bfloat16 on a CPU, this takes about half the time of PyTorch's fused kernel."""
    centred_key = key - key.mean(2, keepdim=True)  # The softmax ignores a shift, and small scores round less.
    scores = (query * HEAD_WIDTH**-0.5) @ centred_key.transpose(2, 3)
    return scores.softmax(3) @ value


class Block(nn.Module):
    """A transformer block. Each of its two branches has a norm before it and a learnt scale after it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, NORM_EPS)
        self.attn = nn.ModuleDict()
        self.attn["qkv"] = UninitialisedLinear(width, 3 * width)
        self.attn["proj"] = UninitialisedLinear(width, width)
        self.ls1 = nn.ParameterDict({"gamma": torch.ones(width)})

        self.norm2 = nn.LayerNorm(width, NORM_EPS)
        self.mlp = nn.Sequential()
        self.mlp.add_module("fc1", UninitialisedLinear(width, 4 * width))
        self.mlp.add_module("act", nn.GELU())
        self.mlp.add_module("fc2", UninitialisedLinear(4 * width, width))
        self.ls2 = nn.ParameterDict({"gamma": torch.ones(width)})

    def attention(self, x: Tensor) -> Tensor:
        qkv = self.attn["qkv"](x).unflatten(2, (3, -1, HEAD_WIDTH))  # (B, tokens, 3, heads, HEAD_WIDTH)
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()  # each (B, heads, tokens, HEAD_WIDTH)
        if qkv.is_cpu and qkv.dtype == torch.bfloat16 and query.shape[2] <= MOST_UNFUSED_TOKENS:
            attended = _unfused_attention(query, key, value)
        else:
            attended = F.scaled_dot_product_attention(query, key, value)
        return self.attn["proj"](attended.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x)) * self.ls1["gamma"]
        return x + self.mlp(self.norm2(x)) * self.ls2["gamma"]


class PatchEmbedding(nn.Module):
    """Turns images into a token for each patch, (B, patches, width)."""

    def __init__(self, width: int, height_and_width: tuple[int, int]) -> None:
        super().__init__()
        self.patch_size = (PATCH_SIZE, PATCH_SIZE)
        self.grid_size = [side // PATCH_SIZE for side in height_and_width]
        self.proj = nn.Conv2d(3, width, kernel_size=PATCH_SIZE, stride=PATCH_SIZE)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(x).flatten(2).transpose(1, 2)


class Dinov2(nn.Module):
    """As much of timm's VisionTransformer as a checkpoint needs to run. It has no weights until it is given some."""

    num_prefix_tokens = 1
    global_pool = "token"

    def __init__(self, width: int, height_and_width: tuple[int, int]) -> None:
        super().__init__()
        self.num_features = width
        self.patch_embed = PatchEmbedding(width, height_and_width)
        rows, columns = self.patch_embed.grid_size
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + rows * columns, width))
        blocks = [Block(width) for _ in range(DEPTH)]
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(width, NORM_EPS)
        self.norm_pre = nn.Identity()
        self.fc_norm = nn.Identity()

    def _pos_embed(self, patches: Tensor) -> Tensor:
        """Put the class token before the patch tokens, and add the position embeddings."""
        class_tokens = self.cls_token.expand(patches.shape[0], -1, -1)
        return torch.cat([class_tokens, patches], 1) + self.pos_embed

    def forward_head(self, tokens: Tensor, pre_logits: bool) -> Tensor:
        """Return the class token."""
        return tokens[:, 0]
