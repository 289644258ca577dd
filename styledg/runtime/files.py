"""Reading and writing our file formats. Writes are atomic, and reads never run code."""

import csv
import hashlib
import io
import json
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from filelock import FileLock, Timeout

import styledg
from styledg.runtime.errors import UserError

FORMAT = 1  # the version in every file that has a "format" key, except these two:
SITE_FORMAT = 3
MODEL_FORMAT = 2  # of checkpoints and profiles, whose new keys a reader of format 1 would pass over, and answer wrongly
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError)
ZIP_SIGNATURE = b"PK\x03\x04"
SPARE_BYTES = 50_000_000  # a cache leaves at least this much free on its disk


def header(format_version: int = FORMAT) -> dict[str, Any]:
    """What every file of ours starts with."""
    return {"format": format_version, "release": styledg.__version__}


@contextmanager
def atomic(path: Path, text: bool = False) -> Iterator[IO[Any]]:
    """Write to a temporary file, which takes the name `path` only once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with _open_for_writing(temporary, text) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        # The message should name the file that the user knows.
        if error.errno and error.filename in (None, str(temporary)):
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def _open_for_writing(path: Path, text: bool) -> IO[Any]:
    if text:
        return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")
    return path.open("wb")


def claim(path: Path) -> None:
    """Take a new name at the moment of writing, since another call may have taken it after the flags were checked."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise UserError(f"{path} has been written meanwhile, and stays as it is. Pass a new name.") from None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out of one of our folders. The lock dies with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        print(f"Waiting for another process that works in {folder}")
        lock.acquire()
    try:
        remove_partial(folder)
        remove_partial(folder / "tta")
        yield
    finally:
        lock.release()


def remove_partial(folder: Path) -> None:
    """Delete the temporary files that a killed process left. The caller must hold the folder's lock."""
    for leftover in folder.glob(".*.partial"):
        leftover.unlink()


def size_text(count: float) -> str:
    """A number of bytes in GB or MB."""
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.1f} MB"


def need_room(cache: Path, count: int, content: str) -> None:
    """Refuse to write `count` bytes to a cache whose disk would fill up. `content` names them in the message."""
    needed = count + SPARE_BYTES
    free = shutil.disk_usage(cache).free
    if needed > free:
        raise UserError(
            f"{content} need {size_text(needed)} in {cache}, and its disk has {size_text(free)} free. "
            "Free some space, lower --image-size, or point $STYLEDG_CACHE at another disk."
        )


def digest(value: Any) -> str:
    """A short digest of any value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def sha256(path: Path) -> str:
    return _sha256(path, stamp(path))


@lru_cache(maxsize=16)  # a script asks for its checkpoint's digest several times
def _sha256(path: Path, stamp: tuple[int, ...]) -> str:
    """`stamp` is part of the cache's key, so that a changed file is read again."""
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def file_digest(path: Path) -> str:
    """A short digest of a file's content."""
    return sha256(path)[:16]


def stamp(path: Path) -> tuple[int, int, int]:
    """A value that changes whenever the file does. The ctime catches a replacement that keeps size and mtime."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def write_text(path: Path, text: str) -> None:
    with atomic(path, text=True) as file:
        file.write(text)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def read_json(path: Path, fix: str = "Delete it and run its stage again.") -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). {fix}") from None
    return _known_format(path, content, fix)


def is_whole(path: Path) -> bool:
    """Whether a .pth or .npz file is undamaged. Both kinds are zip archives with checksums."""
    return _is_whole(path, stamp(path))


@cache
def _is_whole(path: Path, stamp: tuple[int, ...]) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except ZIP_ERRORS:
        return False


def need_whole(path: Path, fix: str) -> None:
    if not is_whole(path):
        raise UserError(f"{path} is cut short or damaged. {fix}")


def write_pth(path: Path, content: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()  # torch's own writer would hide a full disk behind a RuntimeError
    torch.save(content, buffer)
    with atomic(path) as file:
        file.write(buffer.getbuffer())


def read_pth(path: Path, keys: Sequence[str], fix: str) -> dict[str, Any]:
    """Load a dictionary of tensors that must have these keys. `fix` ends the message of any error."""
    with path.open("rb") as file:
        try:
            # torch.load checks no CRC, and its reader of the pre-zip format runs code before torch 2.6.
            if file.read(len(ZIP_SIGNATURE)) != ZIP_SIGNATURE or zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile
            file.seek(0)
            loaded = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:
            raise UserError(f"{path} is damaged, or is not a torch zip file of plain tensors. {fix}") from None
    content = _known_format(path, loaded, fix)
    missing = [key for key in keys if key not in content]
    if missing:
        raise UserError(f"{path} is another kind of file: it lacks {', '.join(missing)}. {fix}")
    return content


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    with atomic(path) as file:
        np.savez_compressed(file, **arrays)


def read_npz(path: Path) -> dict[str, Any]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except (FileNotFoundError, *ZIP_ERRORS):
        flags = "--overwrite --figures" if path.stem == "figures" else "--overwrite"
        raise UserError(f"{path} is missing or damaged. Run tta.py again with {flags}.") from None


def write_csv(path: Path, rows: Iterable[Sequence[Any]], for_excel: bool = False) -> None:
    """Excel misreads UTF-8 that has no byte-order mark, so a table that people fill in gets one where it matters."""
    if for_excel:
        rows = list(rows)
    with atomic(path, text=True) as file:
        if for_excel and not all(str(cell).isascii() for row in rows for cell in row):
            file.write("\ufeff")
        writer = csv.writer(file)
        for row in rows:
            writer.writerow([_escape_formula(cell) for cell in row])


def _escape_formula(cell: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    if not isinstance(cell, str):
        return cell
    if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")):
        return f"'{cell}"
    return cell


def _known_format(path: Path, content: Any, fix: str) -> dict[str, Any]:
    """Return a file's content, once it is known to be a dictionary in the format that this version reads."""
    if not isinstance(content, dict):
        raise UserError(f"{path} is another kind of file. {fix}")
    newest = FORMAT
    if "site" in content:
        newest = SITE_FORMAT
    elif "model" in content or "references" in content:
        newest = MODEL_FORMAT
    if content.get("format", FORMAT) not in range(FORMAT, newest + 1):
        raise UserError(f"{path} has format {content['format']}, which this styledg cannot read. Update styledg.")
    return content
