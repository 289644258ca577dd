"""Where the outputs for a new site's images are cached, and how many of them."""

import os
import re
from pathlib import Path

from styledg.runtime.errors import UserError

DEFAULT_GIGABYTES = 2.0  # about 100,000 images of `probe`, with their views and styles
SIZE_VARIABLE = "STYLEDG_EMBEDDING_CACHE_GB"


def folder_for(run: Path) -> Path:
    """Beside the runs' other caches, or for a run folder that was copied elsewhere in the user's own."""
    if chosen := os.environ.get("STYLEDG_CACHE"):
        return Path(chosen, "embeddings")
    above = run.absolute().parents
    if len(above) > 4 and (above[4] / ".cache").is_dir():  # <out>/<data set>/<preset>/<method>/<fold>/seed<k>
        return above[4] / ".cache/embeddings"
    return users_folder() / "embeddings"


def users_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "styledg"


def allowed_bytes() -> float:
    text = os.environ.get(SIZE_VARIABLE, str(DEFAULT_GIGABYTES))
    if not re.fullmatch(r"\d+\.?\d*", text):
        raise UserError(f"${SIZE_VARIABLE} is '{text}'. Set it to a number of gigabytes, such as 0 or 20.")
    return float(text) * 1e9
