"""What earlier releases wrote, as this one would have written it. In memory only: results are bound to file digests."""

from typing import Any

import torch

Record = dict[str, Any]

# Settings that a release lacked, or left out while they had these values.
CLASSIFIER = {
    "linear_probe": False,
    "probe_penalty": None,
    "average": 0.0,
    "layer_decay": 1.0,
    "decay_norms": True,
    "token_drop": 0.0,
    "intensity": None,
    "resize": "stretch",
    "balance": "off",
    "deterministic": False,
    "batches": "shuffled",
    "triplet": 0.0,
    "running_bank": False,
    "width": None,
}
SEGMENTER = {"accumulate": 1}
BANK = {"mixed_source": False}


def settings(saved: Record) -> Record:
    """Of any kind of job, which is told by a setting that only it has."""
    for sign, lacking in (("image_size", CLASSIFIER), ("output_stride", SEGMENTER), ("estimator", BANK)):
        if sign in saved:
            return lacking | saved
    return saved


def train_record(record: Record) -> Record:
    lacking: Record = {
        "exclude": [],
        "leaks": [],
        "val_by_class": {},
        "data_folder": "",
        "train_files": [],
        "val_files": [],
    }
    return lacking | record | {"settings": settings(record.get("settings", {}))}


def summary(record: Record) -> Record:
    return {"by_class": {}} | record


def saved_states(states: Record) -> Record:
    """Of resume.pth. A moving average was once kept without the weights that do not move."""
    if "average" not in states:
        return states
    whole = {f"module.{key}": value for key, value in (states["model"] | states["average"]).items()}
    return states | {"averaged": whole | {"n_averaged": torch.tensor(1)}}


def mode_name(name: str, saved: Record) -> str:
    """Earlier rules of `auto` are known by their settings, and are never reported as today's."""
    base, at, changes = name.partition("@")
    return f"auto_v1{at}{changes}" if base == "auto" and "probe" in saved else name
