"""Read what earlier releases wrote as if this one had written it.

Nothing on disk is changed, because results are bound to the digests of their input files.
"""

import re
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
    "trim": None,
    "crop_share": None,
    "interpolation": "bilinear",
    "channels": "rgb",
}
SEGMENTER = {"accumulate": 1, "saves": 20, "save_every": 500}
BANK = {"mixed_source": False, "references": 4000, "costly_references": 1000, "validation_images": 1000}
RUNNING_BANK = {"moving_average": {"momentum": 0.9, "warm_up": 100}}

# A job's kind is told by a setting that only that kind has.
LACKING_BY_TELLTALE: dict[str, Record] = {"image_size": CLASSIFIER, "output_stride": SEGMENTER, "estimator": BANK}

WHOLE_RANGE = "whole"  # a value of Preprocessing.found: releases read data of over 12 bits from 0 to 65,535
WITHOUT_STAGES = "stages=false"  # among a network's arguments
UNCUT_KINDS = "Beit", "Eva", "SwinTransformerV2"  # timm's classes that had no stages in releases
UNCUT_NAMES = "eva|beit|swinv2|dinov3|rope|vit_pe_"  # parts of the names that can build them
FIGURE_SIZES = [100, 300, 4, 16]

# The defaults that have changed since a release, as pairs of (old value, new value).
MOVED: dict[str, set[tuple[Any, Any]]] = {
    "balance": {("off", "on"), ("auto", "on")},
    "checkpoint": {("best", "balanced")},
    "views": {(False, True)},
    "split": {("stratified", "grouped")},
    "learnt_share": {(None, 0.2)},
}


def settings(saved: Record) -> Record:
    """The saved settings of any kind of job, with those that its release lacked."""
    if "code" in saved:
        method_name = saved.get("method", "").partition("@")[0]
        method = hooks.METHODS.get(method_name)
        saved = saved | {"code": code_version(saved["code"], method)}
    if saved.get("running_bank"):
        saved = RUNNING_BANK | saved
    for telltale, lacking in LACKING_BY_TELLTALE.items():
        if telltale in saved:
            return lacking | saved
    return saved


def moved_defaults(saved: Record, wanted: Record, asked: Collection[str]) -> Record:
    """The saved values that differ from the wanted ones only because a default has changed.

    `asked` names the settings that the user gave. Those are not defaults.
    """
    moved = {}
    for name, moves in MOVED.items():
        old = saved.get(name)
        new = wanted.get(name)
        if name not in asked and (old, new) in moves:
            moved[name] = old
    return moved


def figure_sizes(sizes: list[int]) -> list[int]:
    """The sizes that the digest in figures.npz covers. Releases used FIGURE_SIZES, and left them out of it."""
    return [] if sizes == FIGURE_SIZES else sizes


def found_range(saved: Record) -> str | None:
    """The intensity range that a release took when none was given. A later run, which records its code, gives None."""
    if "code" in saved or saved.get("intensity"):
        return None
    return WHOLE_RANGE


def network(described: Record) -> Record:
    """A checkpoint's network. One that had no stages in its release has no bank, and so stays without them."""
    if "bgr" in described or not re.search(UNCUT_NAMES, described["name"]):
        return described
    return described | {"arguments": [*described["arguments"], WITHOUT_STAGES]}


def train_record(record: Record) -> Record:
    """A train.json, with the keys that a release lacked."""
    lacking: Record = {
        "exclude": [],
        "leaks": [],
        "data_checks": None,
        "columns": [],
        "unlabelled": False,
        "val_by_class": {},
        "data_folder": "",
        "train_files": [],
        "val_files": [],
    }
    return lacking | record | {"settings": settings(record.get("settings", {}))}


def summary(record: Record) -> Record:
    """A mode's summary, with the keys that a release lacked."""
    return {"by_class": {}} | record


def profile(content: Record) -> Record:
    """A profile.pth in today's form. Releases kept the two restylings of `blend` apart."""
    validation = content["validation"]
    if "single_0" not in validation:
        return content
    blend = (validation["plain"] + validation["single_0"] + validation["single_1"]) / 3
    varied = (validation["embedding"] + 2 * validation["restyled_embedding"]) / 3
    return content | {"validation": validation | {"blend": blend, "varied": varied}}


def saved_states(states: Record) -> Record:
    """A resume.pth in today's form. Releases kept a moving average without the weights that do not move."""
    if "average" not in states:
        return states
    weights = states["model"] | states["average"]
    averaged = {f"module.{key}": value for key, value in weights.items()}
    averaged["n_averaged"] = torch.tensor(1)
    return states | {"averaged": averaged}


def mode_name(name: str, saved: Record) -> str:
    """Earlier rules of `auto` are known by their settings, and are never reported as today's."""
    base, separator, changes = name.partition("@")
    if base != "auto":
        return name
    if "code" not in saved:
        rule = "auto_v1" if "probe" in saved else "auto_v2"
    elif code_version(saved["code"]) == "revision 1":
        rule = "auto_v3"
    else:
        return name
    return f"{rule}{separator}{changes}"
