"""What a user is told: mistakes that can be fixed, warnings, and progress."""

import errno
import re
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory")  # PyTorch's words on a GPU and on a CPU


class UserError(Exception):
    """Shown as its message alone, which names the cause and the fix."""


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)


def progress(items: Iterable[Any] | None, title: str, total: int | None = None, **more: Any) -> Any:
    """A bar that shows only in a terminal, and leaves no trace."""
    return tqdm(items, title, total, leave=False, disable=None, **more)


def explain(error: BaseException) -> str | None:
    """The message for an error that is no bug of ours, else None."""
    if isinstance(error, UserError):
        return str(error)
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if full or "database or disk is full" in f"{error} {error.__cause__}":  # SQLite's words
        return (
            f"the disk is full ({first_line(error)}). "
            "The last good files are intact: free some space and run the command again."
        )
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and OUT_OF_MEMORY.search(str(error))):
        return (
            f"out of memory ({first_line(error)[:80]}). Lower --batch-size or --image-size, with --overwrite; "
            "segment.py keeps its batch with --set accumulate=2 or 4."
        )
    if isinstance(error, OSError) and error.filename:
        return f"cannot use {error.filename}: {error.strerror}. Check the path and its permissions."
    return None


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


def some(names: list[str], most: int = 5) -> str:
    """A list short enough for a one-line message."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
