"""Getting pretrained weights, and fitting them to a network."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn
from torchvision.models import get_model_weights

from plumbing import files
from plumbing.errors import UserError, first_line, some


def fetch_weights(backbone: str, weights: str) -> dict[str, Tensor]:
    """A state dict from a file, a Hugging Face repository (`owner/name`) or a torchvision weights name."""
    from safetensors.torch import load_file

    alternatives = (
        "Pass --weights a torchvision name (IMAGENET1K_V1), a Hugging Face repository "
        f"(timm/{backbone if backbone != 'tiny' else 'resnet18'}.a1_in1k), a file, or none for random weights."
    )
    path = Path(weights)
    if path.is_file() and path.suffix != ".safetensors":
        content = files.read_pth(path, [], alternatives)
        return content.get("model", content)
    try:
        if path.suffix in (".safetensors", ".pth", ".pt", ".bin"):
            return load_file(path)
        if "/" in weights:
            from huggingface_hub import hf_hub_download

            return load_file(hf_hub_download(weights, "model.safetensors"))
        return dict(get_model_weights(backbone)[weights].get_state_dict(check_hash=True, weights_only=True))
    except Exception as error:  # three libraries, each with its own errors for a missing file or network
        raise UserError(
            f"cannot get the weights {weights} for {backbone} ({first_line(error)}).\n{alternatives}"
        ) from None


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
