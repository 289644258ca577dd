"""timm's networks, cut into four stages where we know how. The network is `net.body`, under timm's key names."""

import difflib
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from styledg.backbones import dinov2, onednn
from styledg.backbones.family import RESNETS, Family, Uncut
from styledg.backbones.weights import hub, weight_files
from styledg.backbones.weights.weight_files import OWN_POOLING, OWN_WEIGHTS, refuse_transformers, why_unavailable
from styledg.data.decoding.preprocessing import Size, sides
from styledg.hooks import STEM
from styledg.runtime import migrate
from styledg.runtime.errors import UserError, first_line
from styledg.runtime.settings import assignments, spell

# For each kind of convolutional network, the modules of the stem and of each stage.
CUTS = {
    "ConvNeXt": {STEM: ["stem"], 0: ["stages.0"], 1: ["stages.1"], 2: ["stages.2"], 3: ["stages.3", "norm_pre"]},
    "RegNet": {STEM: ["stem"], 0: ["s1"], 1: ["s2"], 2: ["s3"], 3: ["s4", "final_conv"]},
    "ResNet": {STEM: ["conv1", "bn1", "act1", "maxpool"], 0: ["layer1"], 1: ["layer2"], 2: ["layer3"], 3: ["layer4"]},
}


def _kind(body: Any) -> str:
    """The name of the class that defines its forward_features. A subclass with its own is then not cut wrongly."""
    class_name, _, _ = type(body).forward_features.__qualname__.partition(".")
    return class_name


def from_hub(name: str) -> tuple[str, list[str]]:
    """The architecture and the arguments that a repository's config gives."""
    import timm

    refuse_transformers(name)
    if config := hub.open_clip_config(name):
        return hub.open_clip_backbone(config), []
    try:
        _, architecture, arguments = timm.models.load_model_config_from_hf(name)
    except Exception as error:  # timm and the hub each have their own errors for a missing file or network.
        raise UserError(f"{name} gives no timm model ({why_unavailable(error, name)}). Check --backbone.") from None
    return architecture, [f"{key}={spell(value)}" for key, value in arguments.items()]


def _check_name(name: str) -> None:
    """Refuse a name that timm does not know, and suggest close ones."""
    import timm

    if ":" not in name and timm.is_model(name):
        return
    refuse_transformers(name)
    message = f"there is no backbone '{name}'. Choose from {', '.join(RESNETS)}, or timm's names."
    close_names = difflib.get_close_matches(name, [*RESNETS, *timm.list_models()], 3)
    if close_names:
        message += f" Close to it: {', '.join(close_names)}."
    raise UserError(message)


def _create(name: str, size: Size | None, arguments: Sequence[str], pretrained: bool = False) -> Any:
    """Let timm build a network without its head."""
    import timm

    _check_name(name)
    config = timm.get_pretrained_cfg(name)
    keywords = assignments(
        [argument for argument in arguments if argument not in (OWN_POOLING, migrate.WITHOUT_STAGES)]
    )
    if size and config and config.fixed_input_size:
        keywords["img_size"] = size
    if "mlp_layer" in keywords:  # A config names the layer, but timm needs its class.
        layer_name = keywords["mlp_layer"]
        keywords["mlp_layer"] = getattr(timm.layers, layer_name, layer_name)
    keywords["num_classes"] = 0
    return timm.create_model(name, pretrained=pretrained, **keywords)


@lru_cache(maxsize=1)  # One job after another asks for the same weights.
def _pretrained_state(name: str, size: Size | None, arguments: tuple[str, ...]) -> Mapping[str, Tensor]:
    """The weights that come with one of timm's names."""
    try:
        return _create(name, size, arguments, pretrained=True).state_dict()
    except Exception as error:
        fix = "Check the network and --image-size, or pass --weights a file, or none for random weights."
        raise UserError(f"cannot get the weights of {name} ({why_unavailable(error, name)}).\n{fix}") from None


def _quarters(body: nn.Module, container: str) -> dict[int, list[str]]:
    """Make stages 0-3 from the blocks in the module `container`, a quarter of them each."""
    blocks = [f"{container}.{name}" for name, _ in body.get_submodule(container).named_children()]
    bounds = [round(len(blocks) * quarter / 4) for quarter in range(5)]
    return {stage: blocks[bounds[stage] : bounds[stage + 1]] for stage in range(4)}


def _top_level(names: Iterable[str]) -> list[str]:
    """The first part of each dotted name, in order and without repeats."""
    return list(dict.fromkeys(name.split(".")[0] for name in names))


def _with_timm_keys(state: dict[str, Tensor], body: nn.Module) -> dict[str, Tensor]:
    """Apply timm's own conversion of older key names, and of position embeddings to this image size."""
    timm_module = sys.modules[type(body).__module__]
    convert = getattr(timm_module, "checkpoint_filter_fn", None)
    if convert is None:
        return state
    try:
        return convert(state, body)
    except (KeyError, AttributeError):  # This is another network's file, which load_strictly then refuses.
        return state


def _refuse_other_size(state: Mapping[str, Tensor], body: Any, weights: str) -> None:
    """timm would resample the position embeddings, and an adopted model would no longer give its own answers."""
    own = body.state_dict()
    resampled = [key for key in own if re.search("pos_embed|relative_position_bias_table", key) and key in state]
    if all(state[key].shape == own[key].shape for key in resampled):
        return
    fix = "Pass the --image-size that it was trained at."
    if "pos_embed" in resampled and state["pos_embed"].ndim == 3:
        fix = f"Pass --image-size {math.isqrt(state['pos_embed'].shape[1]) * body.patch_embed.patch_size[0]}"
    raise UserError(f"the position embeddings in {weights} are for images of another size. {fix}")


def _head_prefixes(body: Any) -> tuple[str, ...]:
    """How the keys of the network's head start. A distilled network has two heads."""
    heads = body.pretrained_cfg["classifier"]
    if isinstance(heads, str):
        heads = [heads]
    return tuple(f"{head}." for head in heads)


class Timm(Family):
    """A network whose stages give (B, C, H, W) maps, pooled by timm's own head."""

    def __init__(self, net: nn.Module, name: str, size: Size | None, body: Any) -> None:
        net.body = body
        self.name = name
        self.size = size
        onednn.use_onednn(body)
        config = getattr(body, "pretrained_cfg", None)
        if config:
            self.mean = tuple(config["mean"])
            self.std = tuple(config["std"])
        self.width = getattr(body, "head_hidden_size", None) or body.num_features

        self.parts = {}
        in_stages: set[str] = set()
        for stage, parts in self.cut(body).items():
            self.parts[stage] = [f"body.{part}" for part in parts]
            in_stages.update(_top_level(parts))
        # Whatever has weights and is in no stage makes the embedding.
        self.pooling = [f"body.{part}" for part in _top_level(body.state_dict()) if part not in in_stages]

    def cut(self, body: Any) -> dict[int, list[str]]:
        """For each stage, the names that its modules and bare parameters have in `body`."""
        return CUTS[_kind(body)]

    def embed(self, net: Any, x: Tensor) -> Tensor:
        return net.body.forward_head(x.float(), pre_logits=True).float()

    def load(self, net: Any, weights: str) -> dict[str, Tensor]:
        if weights.lower() == "none":
            return {}
        if weights == OWN_WEIGHTS:
            net.body.load_state_dict(_pretrained_state(self.name, self.size, tuple(net.arguments)))
            return {}
        state = weight_files.fetch_weights(self.name, weights, net.body.state_dict())
        if OWN_POOLING in net.arguments:
            _refuse_other_size(state, net.body, weights)
        state = _with_timm_keys(state, net.body)
        return weight_files.load_strictly(net.body, state, _head_prefixes(net.body), self.name, weights)


class UncutTimm(Uncut, Timm):
    def cut(self, body: Any) -> dict[int, list[str]]:
        return {STEM: [], 0: [], 1: [], 2: [], 3: _top_level(body.state_dict())}

    def run(self, net: Any, stage: int, x: Tensor) -> Tensor:
        if stage != 3:
            return x
        features = net.body.forward_features(x)
        return net.body.forward_head(features, pre_logits=True)


class Patched(Timm):
    """A network that begins by cutting the image into patches, and ends with a norm on each token."""

    pools_first = False

    def __init__(self, net: nn.Module, name: str, size: Size | None, body: Any) -> None:
        super().__init__(net, name, size, body)
        patch_embedding = getattr(body, "patch_embed", None) or body.stem
        self.grid = tuple(patch_embedding.grid_size)
        patch_size = patch_embedding.patch_size[0]
        if size:
            height, width = sides(size)
            self._check_side(height, patch_size, "--image-size ")
            self._check_side(width, patch_size, "--set width=")

    def _check_side(self, length: int, patch_size: int, flag: str) -> None:
        """Refuse an image side that is no multiple of the patch size, and name the nearest multiples."""
        if length % patch_size == 0:
            return
        below = length // patch_size * patch_size
        above = below + patch_size
        nearest = f"{below} or {above}" if below else str(above)
        raise UserError(
            f"{self.name} has patches of {patch_size} px, which do not divide {length}. Pass {flag}{nearest}."
        )

    def embed(self, net: Any, x: Tensor) -> Tensor:
        return super().embed(net, net.body.norm(x.float()))

    def embed_positions(self, net: Any, x: Tensor) -> Tensor:
        return self.to_map(net.body.norm(x.float()))


class Swins(Patched):
    """Swin transformers. Their stages give (B, H, W, C)."""

    def cut(self, body: Any) -> dict[int, list[str]]:
        return {STEM: ["patch_embed"], **_quarters(body, "layers")}

    def to_map(self, x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2)

    def from_map(self, changed: Tensor, x: Tensor) -> Tensor:
        return changed.permute(0, 2, 3, 1).contiguous()


class Mlps(Patched):
    """MLP-Mixer, ResMLP and gMLP. Stages give (B, tokens, C), and each is a quarter of the blocks."""

    prefix_tokens = 0  # So many tokens stand before the patch tokens.

    def cut(self, body: Any) -> dict[int, list[str]]:
        return {STEM: ["stem"], **_quarters(body, "blocks")}

    def to_map(self, x: Tensor) -> Tensor:
        patches = x[:, self.prefix_tokens :]
        return patches.unflatten(1, self.grid).permute(0, 3, 1, 2)

    def from_map(self, changed: Tensor, x: Tensor) -> Tensor:
        prefix = x[:, : self.prefix_tokens]
        patches = changed.permute(0, 2, 3, 1).flatten(1, 2)
        return torch.cat([prefix, patches], 1)


class Vits(Mlps):
    """Vision transformers, whose tokens are read as a mixer's are.

    Under a class token, the embedding is that token beside the mean patch token, each at one fixed length.
    """

    def __init__(self, net: Any, name: str, size: Size | None, body: Any) -> None:
        super().__init__(net, name, size, body)
        self.prefix_tokens = body.num_prefix_tokens
        self.joins_mean_patch = body.global_pool == "token" and OWN_POOLING not in net.arguments
        if self.joins_mean_patch:
            self.width *= 2

    def cut(self, body: Any) -> dict[int, list[str]]:
        stem = ["patch_embed", "cls_token", "dist_token", "reg_token", "pos_embed", "norm_pre"]
        return {STEM: stem, **_quarters(body, "blocks")}

    def run(self, net: Any, stage: int, x: Tensor) -> Tensor:
        if stage == STEM:
            patches = net.body.patch_embed(x)
            tokens = net.body._pos_embed(patches)
            return net.body.norm_pre(tokens)
        return super().run(net, stage, x)

    def thinned(self, x: Tensor, share: float) -> Tensor:
        patch_count = x.shape[1] - self.prefix_tokens
        kept_count = max(1, round(patch_count * (1 - share)))
        shuffled = torch.rand(len(x), patch_count, device=x.device).argsort(1)
        token_index = self.prefix_tokens + shuffled[:, :kept_count]
        image_index = torch.arange(len(x))[:, None]
        prefix = x[:, : self.prefix_tokens]
        return torch.cat([prefix, x[image_index, token_index]], 1)

    def embed(self, net: Any, x: Tensor) -> Tensor:
        tokens = net.body.norm(x.float())
        pooled = net.body.forward_head(tokens, pre_logits=True).float()
        if not self.joins_mean_patch:
            return pooled
        class_token = _fixed_length(pooled)
        mean_patch = _fixed_length(tokens[:, self.prefix_tokens :].mean(1))
        return torch.cat([class_token, mean_patch], 1)

    def embed_positions(self, net: Any, x: Tensor) -> Tensor:
        tokens = net.body.fc_norm(net.body.norm(x.float()))
        patches = self.to_map(tokens)
        if not self.joins_mean_patch:
            return patches
        # Each token stands in for both halves of the embedding.
        return _fixed_length(patches).repeat(1, 2, 1, 1)


class Beits(Vits):
    """BEiT, whose blocks may share one bias by position. The embedding is what its own head takes."""

    def __init__(self, net: Any, name: str, size: Size | None, body: Any) -> None:
        Mlps.__init__(self, net, name, size, body)
        self.prefix_tokens = body.num_prefix_tokens
        self.joins_mean_patch = False

    def cut(self, body: Any) -> dict[int, list[str]]:
        return {STEM: ["patch_embed", "cls_token", "pos_embed", "rel_pos_bias"], **_quarters(body, "blocks")}

    def run(self, net: Any, stage: int, x: Tensor) -> Tensor:
        body = net.body
        if stage == STEM:
            tokens = torch.cat([body.cls_token.expand(x.shape[0], -1, -1), body.patch_embed(x)], 1)
            return tokens if body.pos_embed is None else tokens + body.pos_embed
        bias = None if body.rel_pos_bias is None else body.rel_pos_bias()
        for name in self.parts[stage]:
            x = net.get_submodule(name)(x, shared_rel_pos_bias=bias)
        return x

    def thinned(self, x: Tensor, share: float) -> Tensor:
        raise UserError(f"{self.name} needs each token in its place, so it cannot drop any. Pass --set token_drop=0.")


class Evas(Beits):
    """EVA and DINOv3, whose blocks may turn each token by its position."""

    def __init__(self, net: Any, name: str, size: Size | None, body: Any) -> None:
        super().__init__(net, name, size, body)
        if size:
            self.grid = tuple(side // patch for side, patch in zip(sides(size), body.patch_embed.patch_size))

    def cut(self, body: Any) -> dict[int, list[str]]:
        stem = ["patch_embed", "cls_token", "reg_token", "pos_embed", "rope", "norm_pre"]
        return {STEM: stem, **_quarters(body, "blocks")}

    def run(self, net: Any, stage: int, x: Tensor) -> Tensor:
        body = net.body
        if stage == STEM:
            tokens, _ = body._pos_embed(body.patch_embed(x))
            return body.norm_pre(tokens)
        rotation = None if body.rope is None else body.rope.get_embed(shape=self.grid)
        for name in self.parts[stage]:
            depth = int(name.rpartition(".")[2])
            own = rotation[depth] if rotation is not None and getattr(body, "rope_mixed", False) else rotation
            x = net.get_submodule(name)(x, rope=own)
        return x


class Dinos(Vits):
    """Our own DINOv2."""

    def __init__(self, net: Any, name: str, size: Size) -> None:
        super().__init__(net, name, size, dinov2.Dinov2(dinov2.DINOV2_WIDTHS[name], sides(size)))

    def load(self, net: Any, weights: str) -> dict[str, Tensor]:
        """Only timm's own network can draw or convert the weights, so it stands in while they are loaded."""
        own_body = net.body
        net.body = _create(self.name, self.size, net.arguments)
        head = super().load(net, weights)
        own_body.load_state_dict(net.body.state_dict())
        net.body = own_body
        return head


def _fixed_length(x: Tensor) -> Tensor:
    """Scale each vector so that its entries are near 1, as after a norm layer. The usual rates then suit the head."""
    return F.normalize(x, dim=1) * math.sqrt(x.shape[1])


# By the name of timm's class.
FAMILIES: dict[str, type[Timm]] = {
    **dict.fromkeys(CUTS, Timm),
    "VisionTransformer": Vits,
    "SwinTransformer": Swins,
    "MlpMixer": Mlps,
    "SwinTransformerV2": Swins,
    "Beit": Beits,
    "Eva": Evas,
}


def _family_of(body: Any, arguments: Sequence[str]) -> type[Timm]:
    if migrate.WITHOUT_STAGES in arguments and _kind(body) in migrate.UNCUT_KINDS:
        return UncutTimm
    patch_embedding = getattr(body, "patch_embed", None)
    if hasattr(patch_embedding, "backbone"):  # This is a hybrid, whose patches are no grid of pixels.
        return UncutTimm
    for container in ("blocks", "layers", "stages"):
        blocks = getattr(body, container, None)
        if isinstance(blocks, nn.Sequential) and len(blocks) < 4:  # They are too few for four stages.
            return UncutTimm
    return FAMILIES.get(_kind(body), UncutTimm)


def build(net: Any, name: str, size: Size | None) -> Family:
    """Put one of timm's networks on `net`, without pretrained weights. Nothing is downloaded."""
    if name in dinov2.DINOV2_WIDTHS and size and not net.arguments:
        return Dinos(net, name, size)
    try:
        body = _create(name, size, net.arguments)
    except (RuntimeError, AssertionError, AttributeError, TypeError, ValueError) as error:
        raise UserError(f"timm cannot build {name} ({first_line(error)}). Check --backbone and --image-size.") from None
    family = _family_of(body, net.arguments)
    return family(net, name, size, body)
