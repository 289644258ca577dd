"""Saving a trained model."""

from pathlib import Path

import torch
from torch import Tensor, nn

from styledg.runtime import devices, files, runs
from styledg.runtime.runs import Record
from styledg.runtime.settings import Settings


def weights_on_host(model: nn.Module) -> dict[str, Tensor]:
    """Return a contiguous copy of the model's state on the CPU."""
    state = model.state_dict()
    return {key: value.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, value in state.items()}


def save_run(
    folder: Path, content: Record, settings: Settings, precision: str, device: torch.device, notes: Record
) -> Record:
    """Write model.pth, then train.json with the `notes`, which marks the training done."""
    (folder / "train.json").unlink(missing_ok=True)  # it must never describe other weights than those beside it
    files.write_pth(folder / "model.pth", {**files.header(files.MODEL_FORMAT), **content, "config": settings})
    record = {
        **runs.provenance(),
        "settings": settings,
        "checkpoint": files.file_digest(folder / "model.pth"),
        "precision": precision,
        **devices.provenance(device),
        **notes,
    }
    files.write_json(folder / "train.json", record)
    (folder / runs.RESUME).unlink(missing_ok=True)
    return record


def kept_epoch(history: list[Record], rule: str) -> Record:
    """The entry of the epoch that a checkpoint rule keeps. Of equal scores, the lower validation loss wins."""
    if rule == "last":
        return history[-1]
    score = "val_balanced_accuracy" if rule == "balanced" else "val_accuracy"
    return max(history, key=lambda entry: (entry[score], -entry["val_loss"]))
