"""The one interface to every network: a stem, four stages, an embedding and a head."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from styledg import hooks
from styledg.backbones import FAMILIES, timm_families
from styledg.backbones.family import Family
from styledg.backbones.weights import hub
from styledg.data.batches import normalise
from styledg.data.decoding.preprocessing import Preprocessing, Size, sides, size_of
from styledg.hooks import STEM
from styledg.runtime import devices, files, migrate, tracing
from styledg.runtime.errors import UserError, warn

LAST_STAGE = 3
STAGES = range(STEM, LAST_STAGE + 1)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)
NORMS = (*BATCH_NORMS, nn.LayerNorm, nn.GroupNorm)


class Backbone(nn.Module):
    """A stage's output has whatever shape its family likes. `to_map` and `from_map` show it as (B, C, H, W)."""

    def __init__(self, name: str, image_size: Size | None = None, arguments: Sequence[str] = ()) -> None:
        """`name` is one of our ResNets or one of timm's names, and `arguments` are NAME=VALUE for timm.

        A transformer is built for one image size, by default its own.
        """
        super().__init__()
        self.name = name
        self.arguments = list(arguments)
        start, colon, _ = name.partition(":")
        build = FAMILIES.get(start + colon, timm_families.build)
        self.family: Family = build(self, name, image_size)
        tracing.include_class(type(self.family))
        self.channels = self.family.width  # The length of the embedding.
        self.frozen: list[str] = []  # These modules stay in eval mode.
        # Each stage's output passes through its tap, where the training methods hook on.
        self.taps = nn.ModuleList(nn.Identity() for _ in STAGES)

    def normalise(self, pixels: Tensor) -> Tensor:
        """Turn uint8 pixels (B, H, W, 3) into the network's input."""
        if self.family.bgr:
            pixels = pixels.flip(3)
        return normalise(pixels, self.family.mean, self.family.std)

    def normalise_by(self, mean: Sequence[float] | None = None, std: Sequence[float] | None = None) -> None:
        """Set the inputs' mean and deviation. One that is not given stays as it is."""
        self.family.mean = tuple(mean or self.family.mean)
        self.family.std = tuple(std or self.family.std)

    def stages(self, x: Tensor, first: int = STEM, last: int = LAST_STAGE) -> Tensor:
        """Run stages `first` to `last`. The stem takes images, and any other stage the output of the one before."""
        for stage in range(first, last + 1):
            x = self.family.run(self, stage, x)
            x = self.taps[stage - STEM](x)
        return x

    def to_map(self, x: Tensor) -> Tensor:
        return self.family.to_map(x)

    def from_map(self, changed: Tensor, x: Tensor) -> Tensor:
        """The stage's output `x` with another map. Class and register tokens stay as they are."""
        return self.family.from_map(changed, x)

    def embed(self, x: Tensor) -> Tensor:
        """Turn the last stage's output into embeddings, (B, channels) in float32."""
        with devices.autocast(x.device, "fp32"):
            return self.family.embed(self, x)

    def sites(self) -> hooks.Sites:
        """Tell the training methods where the stages end, and how to read their outputs."""
        taps = {stage: f"taps.{stage - STEM}" for stage in STAGES}
        return hooks.Sites(taps, self.to_map, self.from_map)

    def stage_modules(self, stage: int) -> list[nn.Module]:
        """A stage's modules, without its bare parameters."""
        modules = dict(self.named_modules())
        return [modules[name] for name in self.family.parts[stage] if name in modules]

    def stage_parts(self, stage: int) -> list[str]:
        """The names of a stage's modules and bare parameters. What makes the embedding belongs to the last stage."""
        parts = list(self.family.parts[stage])
        if stage == LAST_STAGE:
            parts.extend(self.family.pooling)
        return parts

    def stage_state(self, stage: int) -> dict[str, Tensor]:
        """The entries of the state dict that belong to a stage."""
        parts = self.stage_parts(stage)
        return {key: value for key, value in self.state_dict().items() if within(key, parts)}

    def has_batch_norm(self) -> bool:
        return any(isinstance(module, BATCH_NORMS) for module in self.modules())

    def need_maps(self, user: str, fix: str) -> None:
        """Refuse a network without feature maps. `user` names the method or mode that needs them."""
        if self.family.uncut:
            raise UserError(f"{user} needs feature maps, and {self.name} has none: {self.family.uncut}. {fix}")

    def review_mask(self, size: Size, user: str) -> None:
        """Warn if images of this size leave too small a last map for `user`, which is EnIn or HoPer."""
        if self.family.pools_first and max(sides(size)) <= 64:
            warn(f"under 65 px the entropy mask is 2 x 2 or flat, too coarse for {user}; train larger")

    def norm_layers(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, NORMS)]

    def use_batch_statistics(self) -> None:
        """Forget the running statistics, so that each batch is normalised by its own even in eval mode."""
        for module in self.modules():
            if isinstance(module, BATCH_NORMS):
                module.running_mean = None
                module.running_var = None

    def initialise(self, weights: str) -> dict[str, Tensor]:
        """Load pretrained weights, strictly and with their normalisation, or start afresh for `none`.

        Returns the tensors of the head that came with the weights.
        """
        head = self.family.load(self, weights)
        prepared = hub.preprocessing(weights)
        self.normalise_by(prepared.get("mean"), prepared.get("std"))
        return head

    def described(self) -> dict[str, Any]:
        """All that is needed to build this network again offline, and to normalise its inputs."""
        inputs = {"mean": self.family.mean, "std": self.family.std, "bgr": self.family.bgr}
        return {"name": self.name, "arguments": self.arguments, **inputs}

    def freeze(self, last: int | None, batch_norm: bool = False) -> None:
        """Fix the stem and stages up to `last`, running statistics included, and if asked every batch-norm."""
        if last not in (None, LAST_STAGE):
            self.need_maps(f"freezing up to stage {last}", "Pass --set freeze=none, or freeze=3 for the head alone.")
        names = []
        if last is not None:
            for stage in range(STEM, last + 1):
                names += self.stage_parts(stage)
        if batch_norm:
            names += [name for name, module in self.named_modules() if isinstance(module, BATCH_NORMS)]
        self.frozen = [name for name, _ in self.named_modules() if name in names]
        for name, parameter in self.named_parameters():
            if within(name, names):
                parameter.requires_grad_(False)

    def train(self, mode: bool = True) -> Any:
        """Frozen modules stay in eval mode."""
        super().train(mode)
        for name in self.frozen:
            self.get_submodule(name).eval()
        return self


class Classifier(Backbone):
    """A backbone with a linear head, `fc`."""

    def __init__(
        self,
        name: str,
        classes: int,
        dropout: float = 0.0,
        image_size: Size | None = None,
        arguments: Sequence[str] = (),
    ) -> None:
        super().__init__(name, image_size, arguments)
        self.token_drop = 0.0  # The last stage trains without this share of the patch tokens.
        self.dropout = nn.Dropout(dropout)
        self.fc = nn.Linear(self.channels, classes)

    def head(self, features: Tensor) -> Tensor:
        """Logits from embeddings, in float32: 16 bits would tie the probabilities that uncertainty ranks."""
        with devices.autocast(features.device, "fp32"):
            return self.fc(self.dropout(features.float()))

    def local_logits(self, x: Tensor) -> Tensor:
        """The logits at each position of the last stage's output, (B, K, h, w)."""
        return hooks.local_logits(self.family.embed_positions(self, x), self.head)

    def sites(self) -> hooks.Sites:
        return replace(super().sites(), local_logits=self._mask_logits)

    def _mask_logits(self, x: Tensor) -> Tensor:
        """Like `local_logits`, but in the precision of training. EnIn's mask is made from these."""
        return hooks.local_logits(self.family.embed_positions(self, x), self.fc)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stages(x, last=LAST_STAGE - 1)
        if self.training and self.token_drop:
            x = self.family.thinned(x, self.token_drop)
        return self.head(self.embed(self.stages(x, first=LAST_STAGE)))


def within(key: str, names: list[str]) -> bool:
    """Whether a parameter or buffer is one of the named ones, or belongs to one of the named modules."""
    return any(key == name or key.startswith(f"{name}.") for name in names)


def place(model: Any, device: torch.device) -> Any:
    """Move a model to a device, in the memory order that suits the device."""
    return model.to(device, memory_format=devices.layout(device))


def for_inference(model: Any) -> Any:
    """A copy in eval mode, with batch-norms folded into the convolutions before them where the family allows."""
    model = copy.deepcopy(model).eval().requires_grad_(False)
    if not isinstance(model, Backbone) or model.family.foldable:
        _fold_batch_norms(model)
    device = next(model.parameters()).device
    return place(model, device)


def _fold_batch_norms(model: nn.Module) -> None:
    """Fold each batch-norm into the convolution that stands just before it in the same module, in place."""
    for parent in list(model.modules()):
        children = list(parent.named_children())
        for (conv_name, conv), (norm_name, norm) in itertools.pairwise(children):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())


@dataclass(frozen=True)
class Checkpoint:
    """A trained classifier, with all that is needed to feed it."""

    model: Classifier
    classes: list[str]
    image_size: Size
    is_probe: bool = False  # Its head was fitted on the pretrained network, whose outputs training has cached.
    preprocessing: Preprocessing = Preprocessing()
    # The views whose embeddings the mode `auto` averages with the plain one.
    averaged_views: list[str] = field(default_factory=list)
    # Whether inference on a CPU takes bfloat16 by default, where the processor has it.
    cpu_may_round: bool = False


def round_weights(network: nn.Module) -> None:
    """Round the weights that bfloat16 would round, so that a processor without it runs the same network.

    Otherwise all of its embeddings would be shifted alike, which the check for drift takes for another scanner.
    """
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.bfloat16().float()


def load_checkpoint(path: Path, device: torch.device, as_validated: bool = False) -> Checkpoint:
    """Read a model.pth. `as_validated` takes a probe's head from before it had learnt from the validation images."""
    fix = "Copy it again, or run train.py with --overwrite."
    content = files.read_pth(path, ["model", "classes", "config"], fix)
    try:
        config = migrate.settings(content["config"])
        model = _saved_classifier(content, config)
        if as_validated and "validated_head" in content:
            model.fc.load_state_dict(content["validated_head"])
    except (KeyError, RuntimeError):
        raise UserError(f"the weights in {path} do not fit the model that it describes. {fix}") from None
    if config["deterministic"]:
        devices.make_deterministic()
    return Checkpoint(
        model=place(model, device).eval(),
        classes=content["classes"],
        image_size=size_of(config),
        is_probe=config["linear_probe"],
        preprocessing=Preprocessing.of(config),
        averaged_views=content.get("averaged_views", []),
        cpu_may_round=content.get("cpu_may_round", False),
    )


def _saved_classifier(content: Mapping[str, Any], config: Mapping[str, Any]) -> Classifier:
    """Build the network that a model.pth describes, and give it the file's weights."""
    network = migrate.network(content.get("network", {"name": config["backbone"], "arguments": []}))
    classes = len(content["classes"])
    model = Classifier(network["name"], classes, image_size=size_of(config), arguments=network["arguments"])
    model.normalise_by(network.get("mean"), network.get("std"))
    model.family.bgr = network.get("bgr", False)
    model.load_state_dict(content["model"])
    return model
