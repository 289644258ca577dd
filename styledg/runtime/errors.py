"""What a user is told: mistakes that can be fixed, warnings, and progress."""

import errno
import re
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory")  # PyTorch's words on a GPU and on a CPU
FULL_DISK_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
SQLITE_FULL_DISK = "database or disk is full"


class UserError(Exception):
    """A mistake that the user can fix. Only its message is shown, so that names the cause and the fix."""


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)


def progress(items: Iterable[Any] | None, title: str, total: int | None = None, **options: Any) -> Any:
    """A progress bar that shows only in a terminal, and is erased when it ends."""
    return tqdm(items, title, total, leave=False, disable=None, **options)


def explain(error: BaseException) -> str | None:
    """The message for an error that the user can fix. Any other error is a bug of ours, and gives None."""
    if isinstance(error, UserError):
        return str(error)
    if _is_full_disk(error):
        return (
            f"the disk is full ({first_line(error)}). "
            "The last good files are intact: free some space and run the command again."
        )
    if _is_out_of_memory(error):
        return (
            f"out of memory ({first_line(error)[:80]}). Lower --batch-size or --image-size, with --overwrite; "
            "segment.py keeps its batch with --set accumulate=2 or 4."
        )
    if isinstance(error, OSError) and error.filename:
        return f"cannot use {error.filename}: {error.strerror}. Check the path and its permissions."
    return None


def _is_full_disk(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno in FULL_DISK_CODES:
        return True
    return SQLITE_FULL_DISK in f"{error} {error.__cause__}"


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(OUT_OF_MEMORY.search(str(error)))


def first_line(error: BaseException) -> str:
    """The start of an error's message, or the name of its class if it has no message."""
    lines = str(error).strip().splitlines()
    line = lines[0] if lines else type(error).__name__
    return line[:200]


def some(names: list[str], most: int = 5) -> str:
    """List the first names and count the rest, as in "a, b and 3 more", so that a message fits one line."""
    listed = ", ".join(names[:most])
    if len(names) <= most:
        return listed
    return f"{listed} and {len(names) - most} more"
