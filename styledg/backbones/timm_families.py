"""timm's networks, cut into four stages where we know how. The network is `net.body`, under timm's key names."""

import contextlib
import difflib
import math
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from styledg.backbones import dinov2, onednn, weight_files
from styledg.backbones.family import RESNETS, Family
from styledg.backbones.weight_files import OWN_POOLING, OWN_WEIGHTS, refuse_transformers, why_unavailable
from styledg.data.images import Size, sides
from styledg.hooks import STEM
from styledg.runtime.errors import UserError, first_line
from styledg.runtime.settings import assignments, spell

# Convolutional networks: the modules of the stem and of each stage.
CUTS = {
    "ConvNeXt": ("stem", "stages.0", "stages.1", "stages.2", "stages.3 norm_pre"),
    "RegNet": ("stem", "s1", "s2", "s3", "s4 final_conv"),
    "ResNet": ("conv1 bn1 act1 maxpool", "layer1", "layer2", "layer3", "layer4"),
}


def _kind(body: Any) -> str:
    """The class whose forward_features it has, so that a subclass with another is not cut wrongly."""
    return type(body).forward_features.__qualname__.partition(".")[0]


def from_hub(name: str) -> tuple[str, list[str]]:
    """The architecture and the arguments that a repository's config gives."""
    import timm

    refuse_transformers(name)
    try:
        _, architecture, arguments = timm.models.load_model_config_from_hf(name)
    except Exception as error:  # timm and the hub, each with its own errors for a missing file or network
        raise UserError(f"{name} gives no timm model ({why_unavailable(error, name)}). Check --backbone.") from None
    return architecture, [f"{key}={spell(value)}" for key, value in arguments.items()]


def _create(name: str, size: Size | None, arguments: Sequence[str], pretrained: bool = False) -> Any:
    import timm

    if ":" in name or not timm.is_model(name):
        refuse_transformers(name)
        close = difflib.get_close_matches(name, [*RESNETS, *timm.list_models()], 3)
        hint = f" Close to it: {', '.join(close)}." if close else ""
        raise UserError(f"there is no backbone '{name}'. Choose from {', '.join(RESNETS)}, or timm's names.{hint}")
    described, own = timm.get_pretrained_cfg(name), assignments([text for text in arguments if text != OWN_POOLING])
    own |= {"img_size": size} if size and described and described.fixed_input_size else {}
    own |= {key: getattr(timm.layers, value, value) for key, value in own.items() if key == "mlp_layer"}
    own["num_classes"] = 0
    return timm.create_model(name, pretrained=pretrained, **own)


@lru_cache(maxsize=1)  # one job after another asks for the same
def _own_weights(name: str, size: Size | None, arguments: tuple[str, ...]) -> Mapping[str, Tensor]:
    try:
        return _create(name, size, arguments, pretrained=True).state_dict()
    except Exception as error:
        fix = "Check the network and --image-size, or pass --weights a file, or none for random weights."
        raise UserError(f"cannot get the weights of {name} ({why_unavailable(error, name)}).\n{fix}") from None


def _quarters(names: list[str]) -> dict[int, list[str]]:
    bounds = [round(len(names) * quarter / 4) for quarter in range(5)]
    return {stage: names[bounds[stage] : bounds[stage + 1]] for stage in range(4)}


def _children(body: nn.Module, name: str) -> list[str]:
    return [f"{name}.{child}" for child, _ in body.get_submodule(name).named_children()]


class Timm(Family):
    """A network whose stages give (B, C, H, W) maps, pooled by timm's own head."""

    def __init__(self, net: nn.Module, name: str, size: Size | None, body: Any) -> None:
        net.body, self.name, self.size = body, name, size
        onednn.use_onednn(body)
        if described := getattr(body, "pretrained_cfg", None):
            self.mean, self.std = tuple(described["mean"]), tuple(described["std"])
        self.width = getattr(body, "head_hidden_size", None) or body.num_features
        self.parts = {stage: [f"body.{part}" for part in parts] for stage, parts in self.cut(body).items()}
        cut = {part.split(".")[1] for parts in self.parts.values() for part in parts}
        rest = [key.split(".")[0] for key in body.state_dict()]
        self.pooling = [f"body.{part}" for part in dict.fromkeys(rest) if part not in cut]

    def cut(self, body: Any) -> dict[int, list[str]]:
        return dict(enumerate(map(str.split, CUTS[_kind(body)]), STEM))

    def embed(self, net: Any, x: Tensor) -> Tensor:
        return net.body.forward_head(x.float(), pre_logits=True).float()

    def load(self, net: Any, weights: str) -> dict[str, Tensor]:
        if isinstance(net.body, dinov2.Dinov2):  # timm knows how to start and convert its weights
            net.body = _create(self.name, self.size, net.arguments)
            onednn.use_onednn(net.body)
        if weights == OWN_WEIGHTS:
            net.body.load_state_dict(_own_weights(self.name, self.size, tuple(net.arguments)))
        elif weights.lower() != "none":
            loaded = weight_files.fetch_weights(self.name, weights, net.body.state_dict())
            # timm's own conversion of older key names, and of position embeddings to this size.
            if convert := getattr(sys.modules[type(net.body).__module__], "checkpoint_filter_fn", None):
                with contextlib.suppress(KeyError, AttributeError):  # another network's file, which is refused below
                    loaded = convert(loaded, net.body)
            heads = net.body.pretrained_cfg["classifier"]
            heads = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
            return weight_files.load_strictly(net.body, loaded, heads, self.name, weights)
        return {}


class Uncut(Timm):
    """Any other network: all of it is the last stage."""

    pools_first = False

    def cut(self, body: Any) -> dict[int, list[str]]:
        self.uncut = f"styledg does not know where the stages of a {type(body).__name__} end"
        return {STEM: [], 0: [], 1: [], 2: [], 3: list(dict.fromkeys(key.split(".")[0] for key in body.state_dict()))}

    def run(self, net: Any, stage: int, x: Tensor) -> Tensor:
        return net.body.forward_head(net.body.forward_features(x), pre_logits=True) if stage == 3 else x

    def to_map(self, x: Tensor) -> Tensor:
        raise UserError(f"{self.name} has no feature maps: {self.uncut}. Pass another --backbone, method or mode.")

    def embed(self, net: Any, x: Tensor) -> Tensor:
        return x.float()


class Patched(Timm):
    """A network that begins by cutting the image into patches, and ends with a norm on each token."""

    pools_first = False

    def __init__(self, net: nn.Module, name: str, size: Size | None, body: Any) -> None:
        super().__init__(net, name, size, body)
        patches = getattr(body, "patch_embed", None) or body.stem
        self.grid, side = tuple(patches.grid_size), patches.patch_size[0]
        for flag, length in zip(("--image-size ", "--set width="), sides(size) if size else ()):
            if length % side:
                near = " or ".join(str(n * side) for n in (length // side, length // side + 1) if n)
                raise UserError(f"{name} has patches of {side} px, which do not divide {length}. Pass {flag}{near}.")

    def embed(self, net: Any, x: Tensor) -> Tensor:
        return super().embed(net, net.body.norm(x.float()))

    def embed_positions(self, net: Any, x: Tensor) -> Tensor:
        return self.to_map(net.body.norm(x.float()))

    def laid_out(self, x: Tensor) -> Tensor:
        return x


class Swins(Patched):
    """Stages give (B, H, W, C)."""

    def cut(self, body: Any) -> dict[int, list[str]]:
        return {STEM: ["patch_embed"], **_quarters(_children(body, "layers"))}

    def to_map(self, x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2)

    def from_map(self, changed: Tensor, x: Tensor) -> Tensor:
        return changed.permute(0, 2, 3, 1).contiguous()


class Mlps(Patched):
    """MLP-Mixer, ResMLP and gMLP. Stages give (B, tokens, C), and each is a quarter of the blocks."""

    prefix = 0  # tokens before the patches'

    def cut(self, body: Any) -> dict[int, list[str]]:
        return {STEM: ["stem"], **_quarters(_children(body, "blocks"))}

    def to_map(self, x: Tensor) -> Tensor:
        return x[:, self.prefix :].unflatten(1, self.grid).permute(0, 3, 1, 2)

    def from_map(self, changed: Tensor, x: Tensor) -> Tensor:
        return torch.cat([x[:, : self.prefix], changed.permute(0, 2, 3, 1).flatten(1, 2)], 1)


class Vits(Mlps):
    """Under a class token, the embedding is that token beside the mean patch token, each at one fixed length."""

    def __init__(self, net: Any, name: str, size: Size | None, body: Any) -> None:
        super().__init__(net, name, size, body)
        self.prefix = body.num_prefix_tokens
        self.class_token = body.global_pool == "token" and OWN_POOLING not in net.arguments
        self.width *= 2 if self.class_token else 1

    def cut(self, body: Any) -> dict[int, list[str]]:
        stem = ["patch_embed", "cls_token", "dist_token", "reg_token", "pos_embed", "norm_pre"]
        return {STEM: stem, **_quarters(_children(body, "blocks"))}

    def run(self, net: Any, stage: int, x: Tensor) -> Tensor:
        if stage == STEM:
            return net.body.norm_pre(net.body._pos_embed(net.body.patch_embed(x)))
        return super().run(net, stage, x)

    def thinned(self, x: Tensor, share: float) -> Tensor:
        patches = x.shape[1] - self.prefix
        kept = torch.rand(len(x), patches, device=x.device).argsort(1)[:, : max(1, round(patches * (1 - share)))]
        return torch.cat([x[:, : self.prefix], x[torch.arange(len(x))[:, None], self.prefix + kept]], 1)

    def embed(self, net: Any, x: Tensor) -> Tensor:
        tokens = net.body.norm(x.float())
        pooled = net.body.forward_head(tokens, pre_logits=True).float()
        if not self.class_token:
            return pooled
        return torch.cat([_fixed_length(pooled), _fixed_length(tokens[:, self.prefix :].mean(1))], 1)

    def embed_positions(self, net: Any, x: Tensor) -> Tensor:
        """Each token stands in for both halves of the embedding."""
        tokens = self.to_map(net.body.fc_norm(net.body.norm(x.float())))
        return _fixed_length(tokens).repeat(1, 2, 1, 1) if self.class_token else tokens


def _fixed_length(x: Tensor) -> Tensor:
    """Entries near 1, as after a norm layer, so that the usual rates suit the head."""
    return F.normalize(x, dim=1) * math.sqrt(x.shape[1])


FAMILIES = dict.fromkeys(CUTS, Timm) | {"VisionTransformer": Vits, "SwinTransformer": Swins, "MlpMixer": Mlps}


def build(net: Any, name: str, size: Size | None) -> Family:
    """From code alone, without the network."""
    if name in dinov2.DINOV2_WIDTHS and size and not net.arguments:
        return Vits(net, name, size, dinov2.Dinov2(dinov2.DINOV2_WIDTHS[name], sides(size)))
    try:
        body = _create(name, size, net.arguments)
    except (RuntimeError, AssertionError, AttributeError, TypeError, ValueError) as error:
        raise UserError(f"timm cannot build {name} ({first_line(error)}). Check --backbone and --image-size.") from None
    hybrid = hasattr(getattr(body, "patch_embed", None), "backbone")  # its patches are no grid of pixels
    parts = (getattr(body, part, None) for part in ("blocks", "layers", "stages"))
    shallow = any(isinstance(part, nn.Sequential) and len(part) < 4 for part in parts)
    return (Uncut if hybrid or shallow else FAMILIES.get(_kind(body), Uncut))(net, name, size, body)
