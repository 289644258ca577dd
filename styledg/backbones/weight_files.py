"""Pretrained weights: fetching them, and finding the network inside another trainer's file."""

import argparse
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from styledg.backbones.family import RESNETS
from styledg.runtime import files
from styledg.runtime.errors import UserError, first_line, some

OWN_POOLING = "own_pooling=true"  # among a network's arguments: the embedding is what its own head takes
OWN_WEIGHTS = "pretrained"  # as --weights: those that come with the backbone's name


def split_prefix(weights: str) -> tuple[Path, str | None]:
    """FILE#PREFIX names one of several networks in a file."""
    file, _, prefix = weights.rpartition("#")
    return (Path(file), prefix) if Path(file).is_file() and not Path(weights).is_file() else (Path(weights), None)


def weights_identity(weights: str) -> str:
    """A file is known by its content, so moving it is no change and replacing it is one."""
    path, prefix = split_prefix(weights)
    return f"file {files.file_digest(path)}{'#' + prefix if prefix else ''}" if path.is_file() else weights


def with_weights(changes: Mapping[str, Any], backbone: str, weights: str) -> dict[str, Any]:
    """`changes` to a preset of this backbone and weights, with the weights that then apply."""
    backbone, chosen = changes.get("backbone", backbone), str(changes.get("weights", weights) or "none")
    if backbone not in RESNETS and "backbone" in changes and "weights" not in changes:
        chosen = OWN_WEIGHTS  # the preset's are another network's
    elif backbone in RESNETS and chosen == OWN_WEIGHTS:
        chosen = "timm/{backbone}.a1_in1k"
    return {**changes, "weights": chosen.replace("{backbone}", str(backbone))}


def refuse_transformers(name: str) -> None:
    if match := re.search(r"dinov2-(with-registers-)?(small|base|large|giant)$", name):
        twin = f"vit_{match[2]}_patch14_{'reg4_' * bool(match[1])}dinov2.lvd142m"
        raise UserError(
            f"that is transformers' DINOv2. For the same weights from timm, pass --backbone {twin} --weights pretrained"
        )


def why_unavailable(error: Exception, name: str) -> str:
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
        return f"it is gated, private or misspelt: ask for access at huggingface.co/{name}, then run `hf auth login`"
    return first_line(error)


def normalisation(weights: str) -> Any:
    """The mean and deviation that come with a repository's weights, or with a file that has timm's config beside it."""
    path = split_prefix(weights)[0]
    if not path.is_file() and "/" not in weights:
        return None
    if path.is_file():
        config = path.with_name("config.json")
    else:
        from huggingface_hub import errors, hf_hub_download

        try:
            config = Path(hf_hub_download(weights, "config.json"))
        except errors.EntryNotFoundError:
            return None
    found = files.read_json(config, "Correct or remove it.") if config.is_file() else {}
    found = found.get("pretrained_cfg", found)
    return (tuple(found["mean"]), tuple(found["std"])) if "mean" in found else None


def fetch_weights(backbone: str, weights: str, wanted: Collection[str] = ("conv1.weight",)) -> dict[str, Tensor]:
    """A state dict from a file, a Hugging Face repository (`owner/name`) or a torchvision weights name.

    `wanted` are the network's keys, by which it is found inside a file that another trainer wrote.
    """
    alternatives = (
        "Pass --weights a torchvision name (IMAGENET1K_V1), a Hugging Face repository "
        f"(timm/{backbone if backbone != 'tiny' else 'resnet18'}.a1_in1k), a file, or none for random weights."
    )
    if backbone not in RESNETS:
        alternatives = f"Pass --weights {OWN_WEIGHTS}, a Hugging Face repository, a file, or none for random weights."
    path, prefix = split_prefix(weights)
    if path.is_file() and path.suffix != ".safetensors":
        with torch.serialization.safe_globals([argparse.Namespace]):  # plain data, which timm and MAE save
            return unwrap(files.read_pth(path, [], alternatives), wanted, path, prefix)
    try:
        if path.suffix in (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".pkl"):
            content = load_file(path)
        elif "/" in weights:
            from timm.models import load_state_dict_from_hf

            content = load_state_dict_from_hf(weights, weights_only=True)
        else:
            from torchvision.models import get_model_weights

            content = get_model_weights(backbone)[weights].get_state_dict(check_hash=True, weights_only=True)
    except Exception as error:  # three libraries, each with its own errors for a missing file or network
        cause = why_unavailable(error, weights)
        raise UserError(f"cannot get the weights {weights} for {backbone} ({cause}).\n{alternatives}") from None
    return unwrap(content, wanted, path, prefix)


def _flatten(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")


def unwrap(content: Mapping[Any, Any], wanted: Collection[str], path: Path, chosen: str | None) -> dict[str, Tensor]:
    """The tensors under the prefix that most of the wanted keys have. Nested dictionaries count as prefixes."""
    flat = dict(_flatten(content))
    if "embeddings.cls_token" in flat and "embeddings.mask_token" in flat:
        size = {384: "small", 768: "base", 1024: "large"}.get(flat["embeddings.cls_token"].shape[-1], "giant")
        refuse_transformers(f"dinov2-{'with-registers-' * ('embeddings.register_tokens' in flat)}{size}")
    votes: Counter[str] = Counter()
    for key in flat:
        parts = key.split(".")
        prefixes = ("".join(f"{part}." for part in parts[:depth]) for depth in range(len(parts)))
        votes.update(prefix for prefix in prefixes if key.removeprefix(prefix) in wanted and ".num_batches" not in key)
    if not votes:
        return flat
    best = sorted((prefix for prefix, count in votes.items() if count == max(votes.values())), key=len)

    def under(prefix: str) -> dict[str, Tensor]:
        return {key.removeprefix(prefix): value for key, value in flat.items() if key.startswith(prefix)}

    def same(other: str) -> bool:
        keys = [key for key in wanted if best[0] + key in flat and other + key in flat]
        return all(torch.equal(flat[best[0] + key], flat[other + key]) for key in keys)

    if chosen is not None:
        prefix = f"{chosen.removesuffix('.')}."
        if prefix not in votes:
            raise UserError(f"{path} has no network under '{chosen}'. Choose from: {some(best)}")
    elif "model." in best:  # our own checkpoints' place, and torchvision's
        prefix = "model."
    elif all(map(same, best[1:])):
        prefix = best[0]
    else:
        raise UserError(f"{path} holds several networks, under {some(best)}. Name one: --weights '{path}#{best[0]}'")
    if prefix:
        print(f"Removed the prefix '{prefix}' from the keys of {path}")
    return under(prefix)


def load_strictly(
    net: nn.Module, loaded: Mapping[str, Tensor], head: tuple[str, ...], backbone: str, weights: str
) -> dict[str, Tensor]:
    """Everything has to fit but the keys that start with one of `head`, which are returned."""
    rest = {key: value for key, value in loaded.items() if key.startswith(head)}
    own = {key: value for key, value in net.state_dict().items() if not key.startswith(head)}
    loaded = {key: value for key, value in loaded.items() if not key.startswith(head)}
    wrong = [
        str(key)
        for key in own | loaded
        if not key.endswith("num_batches_tracked")  # absent from older files
        and getattr(own.get(key), "shape", None) != getattr(loaded.get(key), "shape", ())
    ]
    if wrong:
        raise UserError(
            f"the weights {weights} do not fit {backbone}: {some(wrong, 2)} are missing, extra or of another "
            "shape. Pass a matching --backbone and --weights."
        )
    net.load_state_dict(net.state_dict() | loaded)
    return rest
