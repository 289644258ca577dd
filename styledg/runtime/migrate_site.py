"""Site files of format 1, as this release would have written them."""

from typing import Any

import torch

from styledg.runtime.files import SITE_FORMAT


def current(content: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept the mode and the reading beside the site, and told its two kinds of step by their fields."""
    if content["format"] == SITE_FORMAT:
        return content
    start, old_steps = content["site"]["rule"]
    steps = {}
    for name, values in old_steps.items():
        steps[name] = {"kind": "spread" if "anchors" in values else "affine", "values": values}
    site = content["site"] | {"rule": {"start": start, "steps": steps}}
    site |= {"mode": content["mode"], "reading": content["reading"]}
    if "labels" not in steps:
        site["taught_by"] = torch.zeros(0, 0, dtype=torch.uint8)
    return {"format": SITE_FORMAT, "run": content["run"], "site": site}
