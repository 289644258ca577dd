"""Downloads that go on where they broke off, and unpacking that stays inside its folder."""

import http.client
import shutil
import tarfile
import urllib.error
import urllib.request
from pathlib import Path, PurePosixPath

from tqdm import tqdm

TIMEOUT_SECONDS = 60


def download(url: str, path: Path) -> Path:
    """What has arrived stays beside `path`, if the server can go on from there and tell whether the file changed."""
    if path.exists():
        return path
    part, version = path.with_suffix(".part"), path.with_suffix(".version")
    have = part.stat().st_size if part.exists() and version.exists() else 0
    # From the last byte that is here: a range that starts past the end would be refused.
    headers = {"Range": f"bytes={have - 1}-", "If-Range": version.read_text()} if have else {}
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=TIMEOUT_SECONDS) as response:
        start = have - 1 if response.status == 206 else 0
        size = start + int(response.headers.get("Content-Length", 0))
        if not start:
            version.unlink(missing_ok=True)
            tag = response.headers.get("ETag") or response.headers.get("Last-Modified")
            if tag and response.headers.get("Accept-Ranges") == "bytes":
                version.write_text(tag)
        try:
            with part.open("r+b" if start else "wb") as file:
                file.seek(start)
                with tqdm.wrapattr(file, "write", size or None, initial=start, desc="downloading", disable=None) as bar:
                    shutil.copyfileobj(response, bar)
                if file.tell() < size:
                    raise http.client.HTTPException(f"the download broke off after {file.tell()} of {size} bytes")
            part.replace(path)
            version.unlink(missing_ok=True)
        finally:
            if not version.exists():
                part.unlink(missing_ok=True)
    return path


def untar(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as tar:
        if hasattr(tarfile, "data_filter"):
            tar.extractall(folder, filter="data")
            return
        for member in tar:  # Python before 3.10.12 and 3.11.4
            name = PurePosixPath(member.name)
            if name.is_absolute() or ".." in name.parts or not (member.isfile() or member.isdir()):
                raise tarfile.TarError(f"{member.name} is no plain file inside the archive")
            tar.extract(member, folder, set_attrs=False)
