"""Pretrained weights: fetching them, and finding the network inside another trainer's file."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from styledg.backbones.family import RESNETS
from styledg.backbones.weights import foreign_files, hub
from styledg.backbones.weights.hub import split_prefix
from styledg.runtime import files
from styledg.runtime.errors import UserError, first_line, some

OWN_POOLING = "own_pooling=true"  # Among a network's arguments, this makes the embedding what its own head takes.
OWN_WEIGHTS = "pretrained"  # As --weights, this asks for the weights that come with the backbone's name.
FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".pkl")
DINOV2_SIZES = {384: "small", 768: "base", 1024: "large"}  # By width. Any other is the giant.


def weights_identity(weights: str) -> str:
    """What a run records of --weights. A file is known by its content, so it may be moved but not replaced."""
    path, prefix = split_prefix(weights)
    if not path.is_file():
        return weights
    identity = f"file {files.file_digest(path)}"
    if prefix:
        identity += f"#{prefix}"
    return identity


def with_weights(changes: Mapping[str, Any], backbone: str, weights: str) -> dict[str, Any]:
    """Add the weights that apply to a user's `changes` to a preset. `backbone` and `weights` are the preset's."""
    backbone = changes.get("backbone", backbone)
    weights = str(changes.get("weights", weights) or "none")
    if "weights" in changes and "backbone" not in changes and (config := hub.open_clip_config(weights)):
        return {**changes, "backbone": hub.open_clip_backbone(config)}
    if backbone in RESNETS:
        if weights == OWN_WEIGHTS:
            weights = "timm/{backbone}.a1_in1k"
    elif "backbone" in changes and "weights" not in changes:
        weights = OWN_WEIGHTS  # The preset's weights are another network's.
    return {**changes, "weights": weights.replace("{backbone}", str(backbone))}


def refuse_transformers(name: str) -> None:
    """Refuse a name under which the library transformers has DINOv2."""
    match = re.search(r"dinov2-(with-registers-)?(small|base|large|giant)$", name)
    if match:
        raise _transformers_error(size=match[2], has_registers=bool(match[1]))


def _refuse_transformers_state(state: Mapping[str, Tensor]) -> None:
    """Refuse DINOv2's weights under the key names of the library transformers."""
    if "embeddings.cls_token" in state and "embeddings.mask_token" in state:
        width = state["embeddings.cls_token"].shape[-1]
        size = DINOV2_SIZES.get(width, "giant")
        raise _transformers_error(size, has_registers="embeddings.register_tokens" in state)


def _transformers_error(size: str, has_registers: bool) -> UserError:
    registers = "reg4_" if has_registers else ""
    twin = f"vit_{size}_patch14_{registers}dinov2.lvd142m"
    return UserError(
        f"that is transformers' DINOv2. For the same weights from timm, pass --backbone {twin} --weights pretrained"
    )


def why_unavailable(error: Exception, name: str) -> str:
    """Say why the repository or file `name` could not be read."""
    response = getattr(error, "response", None)
    if getattr(response, "status_code", None) in (401, 403):
        return f"it is gated, private or misspelt: ask for access at huggingface.co/{name}, then run `hf auth login`"
    return first_line(error)


def fetch_weights(backbone: str, weights: str, network_keys: Collection[str], fix: str = "") -> dict[str, Tensor]:
    """A state dict from a file, a Hugging Face repository (`owner/name`) or a torchvision weights name.

    The network is found by its `network_keys` inside a file that another trainer wrote.
    """
    fix = fix or _alternatives(backbone)
    path, prefix = split_prefix(weights)
    if path.is_file() and path.suffix != ".safetensors":
        content = foreign_files.read(path)
    else:
        try:
            content = _read_through_library(backbone, weights, path)
        except Exception as error:  # Each of the three libraries has its own errors for a missing file or network.
            cause = why_unavailable(error, weights)
            raise UserError(f"cannot get the weights {weights} for {backbone} ({cause}).\n{fix}") from None
    return unwrap(content, network_keys, path, prefix)


def _alternatives(backbone: str) -> str:
    """Tell the user what --weights takes for this backbone."""
    if backbone not in RESNETS:
        return f"Pass --weights {OWN_WEIGHTS}, a Hugging Face repository, a file, or none for random weights."
    example = "resnet18" if backbone == "tiny" else backbone
    return (
        "Pass --weights a torchvision name (IMAGENET1K_V1), a Hugging Face repository "
        f"(timm/{example}.a1_in1k), a file, or none for random weights."
    )


def _read_through_library(backbone: str, weights: str, path: Path) -> dict[str, Any]:
    if path.suffix in FILE_SUFFIXES:  # This is a safetensors file, or a missing file that load_file then reports.
        return load_file(path)
    if "/" in weights and hub.open_clip_config(weights):
        file = next(filter(None, (hub.download(weights, name) for name in hub.OPEN_CLIP_WEIGHTS)))
        return load_file(file) if file.suffix == ".safetensors" else foreign_files.read(file)
    if "/" in weights:
        from timm.models import load_state_dict_from_hf

        return load_state_dict_from_hf(weights, weights_only=True)
    from torchvision.models import get_model_weights

    return get_model_weights(backbone)[weights].get_state_dict(check_hash=True, weights_only=True)


def unwrap(
    content: Mapping[Any, Any], network_keys: Collection[str], path: Path, named_prefix: str | None
) -> dict[str, Tensor]:
    """The tensors under the prefix that holds most of the network's keys, or under the one that the user named.

    Nested dictionaries count as prefixes.
    """
    state = dict(_flatten(content))
    _refuse_transformers_state(state)
    foreign_files.refuse_other_libraries(state, path)
    counts = _count_by_prefix(state, network_keys)
    if not counts:
        return state
    most = max(counts.values())
    best = [prefix for prefix, count in counts.items() if count == most]
    best.sort(key=len)
    shortest = best[0]

    if named_prefix is not None:
        prefix = named_prefix.removesuffix(".") + "."
        if prefix not in counts:
            raise UserError(f"{path} has no network under '{named_prefix}'. Choose from: {some(best)}")
    elif all(_same_weights(state, network_keys, shortest, other) for other in best[1:]):
        prefix = shortest
    else:
        raise UserError(f"{path} holds several networks, under {some(best)}. Name one, as in '{path}#{shortest}'")
    if prefix:
        print(f"Removed the prefix '{prefix}' from the keys of {path}")
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _flatten(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor in nested dictionaries, under its dotted key."""
    for key, value in content.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")


def _count_by_prefix(state: Mapping[str, Tensor], network_keys: Collection[str]) -> Counter[str]:
    """Count how many of the network's keys stand under each prefix, the empty one included."""
    counts: Counter[str] = Counter()
    for key in state:
        if ".num_batches" in key:
            continue
        prefix = ""
        for part in key.split("."):
            if key.removeprefix(prefix) in network_keys:
                counts[prefix] += 1
            prefix += f"{part}."
    return counts


def _same_weights(state: Mapping[str, Tensor], network_keys: Collection[str], first: str, second: str) -> bool:
    """Whether two prefixes hold equal tensors for all of the network's keys that both have."""
    shared_keys = [key for key in network_keys if first + key in state and second + key in state]
    return all(torch.equal(state[first + key], state[second + key]) for key in shared_keys)


def load_strictly(
    net: nn.Module, state: Mapping[str, Tensor], head_prefixes: tuple[str, ...], backbone: str, weights: str
) -> dict[str, Tensor]:
    """Load `state` into `net`. Everything has to fit but the head's tensors, which are returned instead."""
    head = {key: value for key, value in state.items() if key.startswith(head_prefixes)}
    loaded = {key: value for key, value in state.items() if not key.startswith(head_prefixes)}
    expected = {key: value for key, value in net.state_dict().items() if not key.startswith(head_prefixes)}
    misfits = [key for key in expected | loaded if not _fits(key, expected, loaded)]
    if misfits:
        raise UserError(
            f"the weights {weights} do not fit {backbone}: {some(misfits, 2)} are missing, extra or of another "
            "shape. Pass the --backbone that they were trained with."
        )
    net.load_state_dict(net.state_dict() | loaded)
    return head


def _fits(key: str, expected: Mapping[str, Tensor], loaded: Mapping[str, Tensor]) -> bool:
    if key.endswith("num_batches_tracked"):  # Older files lack these.
        return True
    if key not in expected:
        return False
    if key not in loaded:
        return False
    return expected[key].shape == loaded[key].shape
