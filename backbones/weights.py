"""Getting pretrained weights, and fitting them to a network."""

import argparse
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import get_model_weights

from backbones.names import BACKBONES, OWN_WEIGHTS, split_prefix
from plumbing import files
from plumbing.errors import UserError, first_line, some


def fetch_weights(backbone: str, weights: str, wanted: Collection[str] = ("conv1.weight",)) -> dict[str, Tensor]:
    """A state dict from a file, a Hugging Face repository (`owner/name`) or a torchvision weights name.

    `wanted` are the network's keys, by which it is found inside a file that another trainer wrote.
    """
    from safetensors.torch import load_file

    alternatives = (
        "Pass --weights a torchvision name (IMAGENET1K_V1), a Hugging Face repository "
        f"(timm/{backbone if backbone != 'tiny' else 'resnet18'}.a1_in1k), a file, or none for random weights."
    )
    if backbone not in BACKBONES:
        alternatives = f"Pass --weights {OWN_WEIGHTS}, a Hugging Face repository, a file, or none for random weights."
    path, prefix = split_prefix(weights)
    if path.is_file() and path.suffix != ".safetensors":
        with torch.serialization.safe_globals([argparse.Namespace]):  # plain data, which timm and MAE save
            return unwrap(files.read_pth(path, [], alternatives), wanted, path, prefix)
    try:
        if path.suffix in (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".pkl"):
            content = load_file(path)
        elif "/" in weights:
            from huggingface_hub import hf_hub_download

            content = load_file(hf_hub_download(weights, "model.safetensors"))
        else:
            content = get_model_weights(backbone)[weights].get_state_dict(check_hash=True, weights_only=True)
    except Exception as error:  # three libraries, each with its own errors for a missing file or network
        raise UserError(
            f"cannot get the weights {weights} for {backbone} ({first_line(error)}).\n{alternatives}"
        ) from None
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
        print(f"Removed the prefix '{prefix}' from the keys of {path}", flush=True)
    return under(prefix)


def load_strictly(
    net: nn.Module, loaded: Mapping[str, Tensor], head: tuple[str, ...], backbone: str, weights: str
) -> None:
    """Everything but the keys that start with one of `head` has to fit."""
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
