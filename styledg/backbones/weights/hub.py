"""timm's or OpenCLIP's config of some weights, which stands beside their file or in their Hugging Face repository."""

from functools import cache
from pathlib import Path
from typing import Any

from styledg.backbones.family import RESNETS
from styledg.runtime import files
from styledg.runtime.errors import UserError, warn
from styledg.runtime.settings import spell

TIMM_CONFIG = "config.json"
OPEN_CLIP_CONFIG = "open_clip_config.json"
OPEN_CLIP_WEIGHTS = "open_clip_model.safetensors", "open_clip_pytorch_model.bin"
CLIP_SIZES = {768: "base", 1024: "large", 1280: "huge", 1408: "giant"}  # by width

Config = dict[str, Any]


def split_prefix(weights: str) -> tuple[Path, str | None]:
    """Split FILE#PREFIX, which names one of several networks in a file. A file's own name may hold a # too."""
    file, _, prefix = weights.rpartition("#")
    if Path(file).is_file() and not Path(weights).is_file():
        return Path(file), prefix
    return Path(weights), None


class NotCached(Exception):
    """The repository cannot be reached, and the cache does not say whether it has the file."""


@cache
def download(repository: str, name: str) -> Path | None:
    """A file of `owner/name[@revision]`, or None if the repository has none of that name."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    repository, _, revision = repository.partition("@")
    try:
        return Path(hf_hub_download(repository, name, revision=revision or None))
    except errors.LocalEntryNotFoundError:
        if try_to_load_from_cache(repository, name, revision=revision or None) is None:
            raise NotCached from None
        return None
    except errors.EntryNotFoundError:
        return None


def _read(weights: str, name: str) -> Config | None:
    file, _ = split_prefix(weights)
    path = None
    if file.is_file():
        path = file.with_name(name)
    elif "/" in weights:
        path = download(weights, name)
    return files.read_json(path, "Correct or remove it.") if path and path.is_file() else None


def open_clip_config(weights: str) -> Config | None:
    """None also where the repository cannot be read, which fetching its weights then reports."""
    try:
        return _read(weights, OPEN_CLIP_CONFIG)
    except UserError:
        raise
    except Exception:  # The hub and its HTTP library each have their own errors.
        return None


def open_clip_backbone(config: Config) -> str:
    """timm's name for the image tower."""
    model = config["model_cfg"]
    tower = model["vision_cfg"]
    if tower.get("timm_model_name"):
        return tower["timm_model_name"]
    if tower.get("width") not in CLIP_SIZES or not isinstance(tower.get("layers"), int):
        raise UserError("this OpenCLIP model's image tower is none that styledg can name. Pass its timm --backbone.")
    activation = "quickgelu_" if model.get("quick_gelu") else ""
    return f"vit_{CLIP_SIZES[tower['width']]}_patch{tower['patch_size']}_clip_{activation}224"


def _open_clip_arguments(config: Config) -> list[str]:
    """How the image tower pools its tokens, in timm's words."""
    tower = config["model_cfg"]["vision_cfg"]
    pooling = tower.get("pool_type", "tok")
    if pooling == "tok" and not tower.get("attentional_pool"):
        return []
    if pooling != "avg" or tower.get("attentional_pool") or tower.get("final_ln_after_pool"):
        raise UserError("this OpenCLIP model pools its tokens in a way that styledg cannot follow. Pass other weights.")
    return ["global_pool=avg", "fc_norm=false"]


@cache  # so that it warns once
def _pass_over(config: Path) -> None:
    warn(f"{config} names no architecture, so it is not timm's, and is not read. Pass --set mean and std if needed")


def timm_config(weights: str) -> Config:
    """Other programs write a config.json too. It is empty where there is none of timm's."""
    try:
        config = _read(weights, TIMM_CONFIG) or {}
    except NotCached:
        return _without_connection(weights)
    if "architecture" in config or "pretrained_cfg" in config:
        return config
    if "mean" in config:
        _pass_over(split_prefix(weights)[0].with_name(TIMM_CONFIG))
    return {}


def as_configured(backbone: str, weights: str) -> tuple[str, list[str]]:
    """The network that the config of some weights describes: its name, and the arguments for timm."""
    if open_clip := open_clip_config(weights):
        return backbone, _open_clip_arguments(open_clip)
    config = timm_config(weights)
    architecture = backbone.rpartition(":")[2].partition(".")[0]
    if config.get("architecture", architecture) != architecture:
        raise UserError(
            f"the {TIMM_CONFIG} of {weights} describes a {config['architecture']}, and not a {backbone}.\n"
            f"If it is these weights' own, pass --backbone {config['architecture']}. If not, move it away."
        )
    arguments = [f"{key}={spell(value)}" for key, value in config.get("model_args", {}).items()]
    if arguments and backbone in RESNETS:  # Ours take no arguments. With a tag, the name is timm's.
        backbone += ".tv_in1k"
    return backbone, arguments


def preprocessing(weights: str) -> Config:
    """How these weights' inputs were prepared, under timm's keys such as `mean`. It is empty if nothing says."""
    config = timm_config(weights)
    config = config.get("pretrained_cfg", config)
    if "mean" not in config:
        config = (open_clip_config(weights) or {}).get("preprocess_cfg", {})
    if max(config.get("mean") or [0]) > 1:
        raise UserError(f"the config of {weights} has a mean of {config['mean']}. Divide its mean and std by 255.")
    return config


def _without_connection(repository: str) -> Config:
    """timm knows the configs of its own repositories. For any other, a guess could be silently wrong."""
    import timm

    if open_clip_config(repository):
        return {}
    name = repository.removeprefix("timm/")
    if name != repository and name in timm.list_pretrained(name) and (config := timm.get_pretrained_cfg(name)):
        return {"pretrained_cfg": config.to_dict()}
    raise UserError(
        f"the {TIMM_CONFIG} of {repository} says how to prepare its images, and is neither cached nor within reach. "
        "Run this once with a connection."
    )
