"""What earlier releases wrote, as this one would have written it. In memory only: results are bound to file digests."""

from collections.abc import Collection
from typing import Any

import torch

from styledg import hooks
from styledg.runtime.migrate_code import code_version

Record = dict[str, Any]

# Settings that a release lacked, or left out while they had these values.
CLASSIFIER: Record = {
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
    "views": False,
    "backbone_args": [],
    "mean": None,
    "std": None,
}
SEGMENTER = {"accumulate": 1, "saves": 20, "save_every": 500}
WHOLE_RANGE = "whole"  # as Reading.found: data of over 12 bits were read from 0 to 65,535
BANK = {"mixed_source": False, "references": 4000, "costly_references": 1000, "validation_images": 1000}
RUNNING_BANK = {"moving_average": {"momentum": 0.9, "warm_up": 100}}
FIGURE_SIZES = [100, 300, 4, 16]

# Where presets have changed since, as (then, now).
MOVED: dict[str, set[tuple[Any, Any]]] = {
    "balance": {("off", "on"), ("auto", "on")},
    "checkpoint": {("best", "balanced")},
    "views": {(False, True)},
    "split": {("stratified", "grouped")},
    "learnt_share": {(None, 0.2)},
}


def settings(saved: Record) -> Record:
    """Of any kind of job, which is told by a setting that only it has."""
    if "code" in saved:
        method = hooks.METHODS.get(saved.get("method", "").partition("@")[0])
        saved = saved | {"code": code_version(saved["code"], method)}
    if saved.get("running_bank"):
        saved = RUNNING_BANK | saved
    for sign, lacking in (("image_size", CLASSIFIER), ("output_stride", SEGMENTER), ("estimator", BANK)):
        if sign in saved:
            return lacking | saved
    return saved


def moved_defaults(saved: Record, wanted: Record, asked: Collection[str]) -> Record:
    """What a release chose otherwise for the same command and images."""
    moved = [
        name for name, pairs in MOVED.items() if name not in asked and (saved.get(name), wanted.get(name)) in pairs
    ]
    return {name: saved.get(name) for name in moved}


def figure_sizes(sizes: list[int]) -> list[int]:
    """Those that the digest in figures.npz covers. Releases used FIGURE_SIZES, and left them out of it."""
    return [] if sizes == FIGURE_SIZES else sizes


def found_range(saved: Record) -> str | None:
    return None if "code" in saved or saved.get("intensity") else WHOLE_RANGE


def train_record(record: Record) -> Record:
    lacking: Record = {
        "exclude": [],
        "leaks": [],
        "columns": [],
        "unlabelled": False,
        "val_by_class": {},
        "data_folder": "",
        "train_files": [],
        "val_files": [],
    }
    return lacking | record | {"settings": settings(record.get("settings", {}))}


def summary(record: Record) -> Record:
    return {"by_class": {}} | record


def profile(content: Record) -> Record:
    """The two restylings of `blend` were once kept apart."""
    seen = content["validation"]
    if "single_0" not in seen:
        return content
    blend = {"blend": (seen["plain"] + seen["single_0"] + seen["single_1"]) / 3}
    return content | {"validation": seen | blend | {"varied": (seen["embedding"] + 2 * seen["restyled_embedding"]) / 3}}


def saved_states(states: Record) -> Record:
    """Of resume.pth. A moving average was once kept without the weights that do not move."""
    if "average" not in states:
        return states
    whole = {f"module.{key}": value for key, value in (states["model"] | states["average"]).items()}
    return states | {"averaged": whole | {"n_averaged": torch.tensor(1)}}


def mode_name(name: str, saved: Record) -> str:
    """Earlier rules of `auto` are known by their settings, and are never reported as today's."""
    base, at, changes = name.partition("@")
    if base != "auto":
        return name
    if "code" not in saved:
        rule = "auto_v1" if "probe" in saved else "auto_v2"
    elif code_version(saved["code"]) == "revision 1":
        rule = "auto_v3"
    else:
        return name
    return f"{rule}{at}{changes}"
