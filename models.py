"""The one interface to every network: a stem, four stages, an embedding and a head."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from styledg import hooks
from styledg.backbones import FAMILIES, timm_families, weight_files
from styledg.backbones.family import Family
from styledg.data.batches import normalise
from styledg.data.images import Reading, Size, sides, size_of
from styledg.hooks import STEM
from styledg.runtime import devices, files, migrate
from styledg.runtime.errors import UserError, warn

LAST_STAGE = 3
STAGES = range(STEM, LAST_STAGE + 1)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)


class Backbone(nn.Module):
    """A stage's output has whatever shape its family likes. `to_map` and `from_map` show it as (B, C, H, W)."""

    def __init__(self, name: str, image_size: Size | None = None, arguments: Sequence[str] = ()) -> None:
        """`name` is one of our ResNets or one of timm's. A transformer is built for one size, by default its own.

        `arguments` are NAME=VALUE, for timm.
        """
        super().__init__()
        self.name, self.arguments = name, list(arguments)
        build = FAMILIES.get("".join(name.partition(":")[:2]), timm_families.build)
        self.family: Family = build(self, name, image_size)
        self.channels = self.family.width  # of the embedding
        self.frozen: list[str] = []
        self.taps = nn.ModuleList(nn.Identity() for _ in STAGES)  # where the training methods hook on

    def normalise(self, pixels: Tensor) -> Tensor:
        """(B, H, W, 3) uint8 to the network's input."""
        return normalise(pixels, self.family.mean, self.family.std)

    def normalise_by(self, mean: Sequence[float] | None = None, std: Sequence[float] | None = None) -> None:
        self.family.mean, self.family.std = tuple(mean or self.family.mean), tuple(std or self.family.std)

    def stages(self, x: Tensor, first: int = STEM, last: int = LAST_STAGE) -> Tensor:
        """Run stages `first` to `last` on what `first` takes: images for the stem, else the stage before's output."""
        for stage in range(first, last + 1):
            x = self.taps[stage - STEM](self.family.run(self, stage, x))
        return x

    def to_map(self, x: Tensor) -> Tensor:
        return self.family.to_map(x)

    def from_map(self, changed: Tensor, x: Tensor) -> Tensor:
        """The stage's output `x` with another map. Class and register tokens stay as they are."""
        return self.family.from_map(changed, x)

    def embed(self, x: Tensor) -> Tensor:
        """(B, channels) float32, from the last stage's output."""
        with devices.autocast(x.device, "fp32"):
            return self.family.embed(self, x)

    def sites(self) -> hooks.Sites:
        return hooks.Sites({stage: f"taps.{stage - STEM}" for stage in STAGES}, self.to_map, self.from_map)

    def stage_modules(self, stage: int) -> list[nn.Module]:
        named = dict(self.named_modules())
        return [named[name] for name in self.family.parts[stage] if name in named]

    def stage_parts(self, stage: int) -> list[str]:
        """The names of a stage's modules and bare parameters. What makes the embedding belongs to the last."""
        return [*self.family.parts[stage], *(self.family.pooling if stage == LAST_STAGE else ())]

    def stage_state(self, stage: int) -> dict[str, Tensor]:
        parts = self.stage_parts(stage)
        return {key: value for key, value in self.state_dict().items() if within(key, parts)}

    def has_batch_norm(self) -> bool:
        return any(isinstance(module, BATCH_NORMS) for module in self.modules())

    def need_maps(self, user: str, fix: str) -> None:
        if self.family.uncut:
            raise UserError(f"{user} needs feature maps, and {self.name} has none: {self.family.uncut}. {fix}")

    def review_mask(self, size: Size, user: str) -> None:
        if self.family.pools_first and max(sides(size)) <= 64:
            warn(f"under 65 px the entropy mask is 2 x 2 or flat, too coarse for {user}; train larger")

    def norm_layers(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, (*BATCH_NORMS, nn.LayerNorm, nn.GroupNorm))]

    def use_batch_statistics(self) -> None:
        """Forget the running statistics, so that each batch is normalised by its own even in eval mode."""
        for norm in self.modules():
            if isinstance(norm, BATCH_NORMS):
                norm.running_mean = norm.running_var = None

    def initialise(self, weights: str) -> dict[str, Tensor]:
        """Load pretrained weights, strictly and with their normalisation, or start afresh. Returns their own head's."""
        head = self.family.load(self, weights)
        self.normalise_by(*weight_files.normalisation(weights) or ())
        return head

    def described(self) -> dict[str, Any]:
        """All that builds and feeds it again, offline."""
        return {"name": self.name, "arguments": self.arguments, "mean": self.family.mean, "std": self.family.std}

    def freeze(self, last: int | None, batch_norm: bool = False) -> None:
        """Fix the stem and stages up to `last`, running statistics included, and if asked every batch-norm."""
        if last not in (None, LAST_STAGE):
            self.need_maps(f"freezing up to stage {last}", "Pass --set freeze=none, or freeze=3 for the head alone.")
        names = [] if last is None else [name for stage in range(STEM, last + 1) for name in self.stage_parts(stage)]
        if batch_norm:
            names += [name for name, module in self.named_modules() if isinstance(module, BATCH_NORMS)]
        self.frozen = [name for name, _ in self.named_modules() if name in names]
        for name, parameter in self.named_parameters():
            if within(name, names):
                parameter.requires_grad_(False)

    def train(self, mode: bool = True) -> Any:
        super().train(mode)
        for name in self.frozen:
            self.get_submodule(name).eval()
        return self


class Classifier(Backbone):
    def __init__(
        self,
        name: str,
        classes: int,
        dropout: float = 0.0,
        image_size: Size | None = None,
        arguments: Sequence[str] = (),
    ) -> None:
        super().__init__(name, image_size, arguments)
        self.token_drop = 0.0  # the share of patch tokens that the last stage trains without
        self.given: int | None = None  # the stage whose cached output `forward` gets in place of images
        self.dropout = nn.Dropout(dropout)
        self.fc = nn.Linear(self.channels, classes)

    def head(self, features: Tensor) -> Tensor:
        """Logits from embeddings, in float32: 16 bits would tie the probabilities that uncertainty ranks."""
        with devices.autocast(features.device, "fp32"):
            return self.fc(self.dropout(features.float()))

    def local_logits(self, x: Tensor) -> Tensor:
        """(B, K, h, w), from the last stage's output."""
        return hooks.local_logits(self.family.embed_positions(self, x), self.head)

    def sites(self) -> hooks.Sites:
        return replace(super().sites(), local_logits=self._mask_logits)

    def _mask_logits(self, x: Tensor) -> Tensor:
        """EnIn's mask takes the precision of training, unlike `head`."""
        return hooks.local_logits(self.family.embed_positions(self, x), self.fc)

    def forward(self, x: Tensor) -> Tensor:
        if self.given is not None:
            x = self.taps[self.given - STEM](x)
        for stage in range(STEM if self.given is None else self.given + 1, LAST_STAGE + 1):
            if stage == LAST_STAGE and self.training and self.token_drop:
                x = self.family.thinned(x, self.token_drop)
            x = self.stages(x, stage, stage)
        return self.head(self.embed(x))


def within(key: str, names: list[str]) -> bool:
    """Whether a parameter or buffer is one of the named ones, or belongs to one of the named modules."""
    return any(key == name or key.startswith(f"{name}.") for name in names)


def place(model: Any, device: torch.device) -> Any:
    return model.to(device, memory_format=devices.layout(device))


def for_inference(model: Any) -> Any:
    """A copy in eval mode, with batch-norms folded into the convolutions before them where the family allows."""
    model = copy.deepcopy(model).eval().requires_grad_(False)
    foldable = not isinstance(model, Backbone) or model.family.foldable
    for parent in list(model.modules()) if foldable else []:
        children = list(parent.named_children())
        for (conv_name, conv), (norm_name, norm) in zip(children, children[1:]):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    return place(model, next(model.parameters()).device)


@dataclass(frozen=True)
class Checkpoint:
    model: Classifier
    classes: list[str]
    image_size: Size
    cached_up_to: int | None = None  # the last frozen stage, where later stages of the chain share training's cache
    reading: Reading = Reading()
    averaged_views: list[str] = field(default_factory=list)  # beside the plain one, by auto


def shares_cache(model: Backbone, linear_probe: bool) -> bool:
    """Inference otherwise folds batch-norm, which changes the last bits."""
    return linear_probe or not model.family.foldable


def load_checkpoint(path: Path, device: torch.device, as_validated: bool = False) -> Checkpoint:
    """`as_validated` takes a probe's head from before it had learnt from the validation images."""
    fix = "Copy it again, or run train.py with --overwrite."
    content = files.read_pth(path, ["model", "classes", "config"], fix)
    try:
        config = migrate.settings(content["config"])
        network = content.get("network", {"name": config["backbone"], "arguments": []})
        model = Classifier(network["name"], len(content["classes"]), 0.0, size_of(config), network["arguments"])
        model.normalise_by(network.get("mean"), network.get("std"))
        model.load_state_dict(content["model"])
        if as_validated and "validated_head" in content:
            model.fc.load_state_dict(content["validated_head"])
    except (KeyError, RuntimeError):
        raise UserError(f"the weights in {path} do not fit the model that it describes. {fix}") from None
    if config["deterministic"]:
        devices.make_deterministic()
    cached = config["freeze"] if shares_cache(model, config["linear_probe"]) else None
    views = content.get("averaged_views", [])
    return Checkpoint(
        place(model, device).eval(), content["classes"], size_of(config), cached, Reading.of(config), views
    )
