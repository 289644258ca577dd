"""Writing a finished model, and the record that marks its training done."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from optimisation.learner import RESUME
from plumbing import devices, files
from plumbing.records import Saved, Settings


def save_model(
    folder: Path, content: Mapping[str, Any], settings: Settings, precision: str, device: torch.device
) -> Saved:
    """Write model.pth, and return the part of train.json that every kind of model has."""
    (folder / "train.json").unlink(missing_ok=True)  # it must never describe other weights than those beside it
    files.write_pth(folder / "model.pth", {"format": files.FORMAT, **content, "config": settings})
    return {
        "format": files.FORMAT,
        "settings": settings,
        "checkpoint": files.file_digest(folder / "model.pth"),
        "precision": precision,
        **devices.provenance(device),
    }


def mark_done(folder: Path, record: Mapping[str, Any]) -> None:
    files.write_json(folder / "train.json", record)
    (folder / RESUME).unlink(missing_ok=True)
