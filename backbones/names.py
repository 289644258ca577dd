"""The names of backbones and weights. Kept free of torch, for --help."""

from pathlib import Path

# name: (blocks per stage, width of stage 0, bottleneck blocks)
BACKBONES = {
    "resnet18": ((2, 2, 2, 2), 64, False),
    "resnet34": ((3, 4, 6, 3), 64, False),
    "resnet50": ((3, 4, 6, 3), 64, True),
    "resnet101": ((3, 4, 23, 3), 64, True),
    "tiny": ((1, 1, 1, 1), 16, False),  # for the demo; no pretrained weights exist
}
OWN_WEIGHTS = "pretrained"  # as --weights: those that come with the backbone's name


def split_prefix(weights: str) -> tuple[Path, str | None]:
    """FILE#PREFIX names one of several networks in a file."""
    file, _, prefix = weights.rpartition("#")
    return (Path(file), prefix) if Path(file).is_file() and not Path(weights).is_file() else (Path(weights), None)
