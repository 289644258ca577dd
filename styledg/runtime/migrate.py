"""Read what earlier releases wrote as if this one had written it.

Nothing on disk is changed, because results are bound to the digests of their input files.
"""

import re
from collections.abc import Collection
from typing import Any

import torch

import styledg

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
BANK = {
    "mixed_source": False,
    "last_stage": False,
    "references": 4000,
    "costly_references": 1000,
    "validation_images": 1000,
}
RUNNING_BANK = {"moving_average": {"momentum": 0.9, "warm_up": 100}}

# A job's kind is told by a setting that only that kind has.
LACKING_BY_TELLTALE: dict[str, Record] = {"image_size": CLASSIFIER, "output_stride": SEGMENTER, "estimator": BANK}

WHOLE_RANGE = "whole"  # a value of Preprocessing.found: releases read data of over 12 bits from 0 to 65,535
WITHOUT_STAGES = "stages=false"  # among a network's arguments
UNCUT_KINDS = "Beit", "Eva", "SwinTransformerV2"  # timm's classes that had no stages in releases
UNCUT_NAMES = "eva|beit|swinv2|dinov3|rope|vit_pe_"  # parts of the names that can build them

RENAMED = {"power": "inverse_temperature", "reading": "preprocessing", "typical_likeness": "typical_similarity"}

# The settings whose defaults have changed between releases, by a setting that only their kind of job has.
MOVED_BY_TELLTALE = {
    "image_size": {"balance", "checkpoint", "views", "split", "learnt_share", "trim"},
    "adopted": {"image_size", "width", "resize", "crop_share", "interpolation"},
    "budget.trials": {"training images", "validation images"},  # A search does not list its split.
}


def other_release(record: Record) -> str | None:
    """The release that wrote a record, unless it is this one. Those up to bfd4fb6 had one number, and left it out."""
    if "release" in record:
        return None if record["release"] == styledg.__version__ else record["release"]
    revision = record.get("git_revision")
    return f"0.1.0 ({revision[:7]})" if revision else "0.1.0"


def comparable(saved: Record, wanted: Record, asked: Collection[str]) -> set[str]:
    """The settings in which a job of another release may not differ from the wanted one. The user `asked` for some."""
    moved = {name for telltale, names in MOVED_BY_TELLTALE.items() if telltale in saved for name in names}
    return (saved.keys() & wanted.keys()) - moved - {"code"} | set(asked)


def settings(saved: Record) -> Record:
    """The saved settings of any kind of job, with those that its release lacked."""
    if saved.get("running_bank"):
        saved = RUNNING_BANK | saved
    for telltale, lacking in LACKING_BY_TELLTALE.items():
        if telltale in saved:
            return lacking | saved
    return saved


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
        "marks_site_files": "release" in record,
    }
    return lacking | record | {"settings": settings(record.get("settings", {}))}


def summary(record: Record) -> Record:
    """A mode's summary, with the keys that a release lacked."""
    return {"by_class": {}, "left_out": []} | record


def prediction_record(record: Record) -> Record:
    """One of predict.py's, with the keys that a release lacked. Its count of marks left out the labelled images."""
    review_share = record["review"] / (record["n"] - record.get("labels", 0) or 1) if "review" in record else None
    if cases := record.get("measured", {}).get("cases"):  # It did not say which images belong together.
        cases.setdefault("groups", list(range(len(cases["truth"]))))
    return {"review_share": review_share and min(1.0, review_share), "folder_id": None} | record


def _renamed(fields: Record) -> Record:
    return {RENAMED.get(name, name): value for name, value in fields.items()}


def profile(content: Record) -> Record:
    """A profile.pth in today's form. Releases kept the two restylings of `blend` apart."""
    content = _renamed(content)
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
    elif re.fullmatch("[0-9a-f]{16}", saved["code"]):
        rule = "auto_v3"
    else:
        return name
    return f"{rule}{separator}{changes}"


def site_file(content: Record) -> Record:
    """A site file in today's form."""
    site = _renamed(content["site"] if content["format"] > 1 else _site_of_format_1(content))
    for rule in filter(None, [site["rule"], site.get("second_reading")]):
        for step in rule["steps"].values():
            if step["kind"] == "affine":
                step["values"] = _renamed(step["values"])
    if content["format"] < 3 and site.get("measured"):  # Its sample did not say which images belong together.
        lacking = {"groups": site["measured"]["labels"], "folder_changed": False, "on_users_word": False}
        site = site | {"measured": lacking | site["measured"] | {"cases": None}}
    if favoured := site.pop("favoured", None):
        site["positive_class"], site["threshold"] = favoured
    return content | {"site": site}


def _site_of_format_1(content: Record) -> Record:
    """It kept the mode and the reading beside the site, and told its two kinds of step by their fields."""
    start, old_steps = content["site"]["rule"]
    steps = {}
    for name, values in old_steps.items():
        steps[name] = {"kind": "spread" if "anchors" in values else "affine", "values": values}
    site = content["site"] | {"rule": {"start": start, "steps": steps}}
    site |= {"mode": content["mode"], "reading": content["reading"]}
    if "labels" not in steps:
        site["taught_by"] = torch.zeros(0, 0, dtype=torch.uint8)
    return site
