"""Fetch a named data set that is missing, unpack a local copy, or build the demo set.

    python download.py --dataset PACS
    python download.py --dataset VLCS --from ~/Downloads/VLCS.tar.gz
    python download.py --dataset OfficeHome --from shard-0.parquet shard-1.parquet

The data set gets its name only when it is whole, and nothing that exists is deleted or replaced.
"""

import json
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from styledg import datasets
from styledg.data.decoding.images import is_image
from styledg.data.listing import catalog
from styledg.data.listing.catalog import Known, Source
from styledg.data.listing.finding import subfolders
from styledg.data.listing.layouts import LAYOUT
from styledg.experiment import flags, selection
from styledg.runtime import files, jobs, runs
from styledg.runtime.errors import UserError, first_line, warn

SEARCH_DEPTH = 4  # how far below an archive's top the domains may lie
PARQUET_START = b"PAR1"


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    flags.add_data(parser)
    flags.add_exclude(parser)
    add_flags(parser)
    return parser


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--from", dest="origins", nargs="+", metavar="FILE", help="zip, tar or parquet files, or URLs")
    parser.add_argument("--sha256", help="what the one file of --from must hash to")
    parser.add_argument("--lists", action="store_true", help="fetch PACS's official lists for a copy that lacks them")


def _transfer(source: Source, scratch: Path) -> list[Path]:
    """Download a source's files into `scratch`. A local file is used where it lies."""
    if source.pattern:
        from huggingface_hub import snapshot_download

        snapshot_download(
            source.location,
            local_dir=scratch,
            repo_type="dataset",
            revision=source.revision,
            allow_patterns=source.pattern,
        )
        return sorted(scratch.glob(source.pattern))
    if source.location.startswith(("http://", "https://")):
        download = scratch / "download"
        torch.hub.download_url_to_file(source.location, str(download), progress=sys.stderr.isatty())
        return [download]
    local = Path(source.location)
    return [local] if local.is_file() else []


def fetch(source: Source, scratch: Path) -> list[Path]:
    """Return a source's files, checked against its hash. An error gives only the reason, for the caller to quote."""
    try:
        paths = _transfer(source, scratch)
    except Exception as error:  # Each HTTP library has errors of its own.
        raise UserError(first_line(error)) from None
    if not paths:
        raise UserError("no such file")
    if source.sha256:
        actual = files.sha256(paths[0])
        if actual != source.sha256.lower():
            raise UserError(f"its sha256 is {actual}, not {source.sha256}")
    return paths


def unpack(archive: Path, folder: Path, known: Known) -> None:
    """Unpack a parquet, tar or zip file into `folder`. Its content tells which, since a download has no suffix."""
    with archive.open("rb") as file:
        is_parquet = file.read(len(PARQUET_START)) == PARQUET_START
    try:
        if is_parquet:
            unpack_parquet(archive, folder, known)
        elif tarfile.is_tarfile(archive):
            with tarfile.open(archive) as tar:
                tar.extractall(folder, filter="data")
        else:
            with zipfile.ZipFile(archive) as zipped:
                zipped.extractall(folder)
    except (ValueError, LookupError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"not a whole zip, tar or parquet file of images ({first_line(error)})") from None


def _parquet_classes(table: Any, known: Known) -> dict[int, str]:
    """Return the class names by number, from the file's metadata or else from the catalog."""
    metadata = table.schema_arrow.metadata or {}
    description = json.loads(metadata.get(b"huggingface", b"{}"))
    features = description.get("info", {}).get("features", {})
    names = features.get("label", {}).get("names") or known.numbered_classes
    if not names:
        raise UserError("its metadata holds no class names")
    return dict(enumerate(names))


def _parquet_rows(table: Any) -> Iterator[dict[str, Any]]:
    for batch in table.iter_batches(64, columns=["image", "domain", "label"]):
        yield from batch.to_pylist()


def _is_plain_folder_name(name: str) -> bool:
    return PurePosixPath(name).name == name and not name.startswith(".")


def unpack_parquet(path: Path, folder: Path, known: Known) -> None:
    """Write out the images of a table in Hugging Face's schema: `image` (bytes, path), `domain` and `label`."""
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(path)
    classes = _parquet_classes(table, known)
    for number, row in enumerate(_parquet_rows(table)):
        domain = known.domain(row["domain"])
        label = classes[row["label"]]
        if domain is None or not _is_plain_folder_name(label):
            raise UserError(f"row {number} is of the domain '{row['domain']}' and class '{label}', not {known.name}'s")
        if not row["image"] or not row["image"]["bytes"]:
            raise UserError(f"row {number} holds no image")
        name = PurePosixPath(row["image"]["path"] or "").name
        if not is_image(name):
            name = f"{number}.jpg"
        target = folder / domain / label / name
        target.parent.mkdir(parents=True, exist_ok=True)
        while target.exists():
            target = target.with_name(f"{number}-{target.name}")
        target.write_bytes(row["image"]["bytes"])


def find_domains(top: Path, known: Known) -> Path:
    """Return the highest folder, from `top` down, that holds one of the data set's domains."""
    level = [top]
    for _ in range(SEARCH_DEPTH + 1):
        next_level = []
        for folder in level:
            children = subfolders(folder)
            if any(known.domain(child.name) for child in children):
                return folder
            next_level += children
        level = next_level
    raise UserError(f"it holds no folder of {known.name}'s domains")


def _fetch_all(sources: Sequence[Source], staging: Path) -> list[Path]:
    """Fetch each source into a folder of its own. After a failure, `staging` stays only if a download can resume."""
    folders = [staging / str(number) for number in range(len(sources))]
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    archives = []
    try:
        for source, folder in zip(sources, folders):
            archives += fetch(source, folder)
    except UserError:
        can_resume = any(staging.rglob("*.incomplete"))  # Hugging Face's client goes on from those.
        if not can_resume:
            shutil.rmtree(staging)
        raise
    return archives


def install(known: Known, sources: Sequence[Source], target: Path) -> None:
    """Unpack the sources together beside `target`, check the counts, and rename."""
    locations = [source.location for source in sources]
    staging = target.with_name(f".download-{files.digest(locations)}")
    archives = _fetch_all(sources, staging)
    try:
        unpacked = Path(tempfile.mkdtemp(dir=staging))
        for archive in archives:
            unpack(archive, unpacked, known)
        root = find_domains(unpacked, known)
        mismatch = datasets.scan(root, known).count_mismatch(known)
        if mismatch:
            raise UserError(f"wrong image counts: {mismatch}")
        dassl_lists = root.parent / "splits"
        if dassl_lists.is_dir():
            dassl_lists.rename(root / "splits")
        root.chmod(staging.stat().st_mode)  # A folder from mkdtemp is open to its owner alone.
        root.rename(target)
    finally:
        shutil.rmtree(staging)


def _fetch_list(name: str, domain: str, expected_images: int, scratch: Path) -> Path:
    source = Source(f"{catalog.PACS_LISTS}/{name}")
    path = fetch(source, Path(tempfile.mkdtemp(dir=scratch)))[0]
    prefix = f"{domain}/".encode()
    listed_images = sum(line.startswith(prefix) for line in path.read_bytes().splitlines())
    if listed_images != expected_images:
        raise UserError(f"it does not list {expected_images} images")
    return path


def fetch_lists(data_root: Path) -> None:
    """Fetch PACS's official validation lists into PACS_splits."""
    target = data_root / "PACS_splits"
    if target.exists():
        print(f"{target} exists and is left alone")
        return
    with tempfile.TemporaryDirectory(dir=data_root, prefix=".download-") as scratch:
        staged = Path(scratch) / "lists"
        staged.mkdir()
        for domain, expected_images in catalog.PACS_LIST_LINES.items():
            name = f"{domain}_crossval_kfold.txt"
            try:
                path = _fetch_list(name, domain, expected_images, Path(scratch))
            except UserError as reason:
                raise UserError(
                    f"could not get {name} ({reason}). Pass --lists again, or put it in {target}."
                ) from None
            path.rename(staged / name)
        staged.rename(target)
    print(f"PACS's official lists are in {target}")


def _describe(source: Source) -> str:
    return f"Hugging Face data set {source.location}" if source.pattern else source.location


def obtain(known: Known, attempts: Sequence[Sequence[Source]], data_root: Path) -> Path:
    """Install the data set from the first attempt that works, and return its folder."""
    target = data_root / known.name
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{target} exists but holds no images. Move it away, or pass another --data-root.")
    data_root.mkdir(parents=True, exist_ok=True)
    failures = []
    for sources in attempts:
        origin = ", ".join(_describe(source) for source in sources)
        print(f"Getting {known.name} from {origin}")
        try:
            install(known, sources, target)
        except UserError as reason:
            failures.append(f"  {origin}: {first_line(reason)}")
            continue
        if any(source.lists for source in sources):
            try:
                fetch_lists(data_root)
            except UserError as error:  # Only the inper presets use the lists, and they say so when these are missing.
                warn(str(error))
        return target
    command = runs.command("download", "--dataset", known.name, "--data-root", str(data_root), "--from", "FILE")
    fix = f"Fetch it by hand and run `{command}`, or put its folders in {target}/{LAYOUT}."
    raise UserError("\n".join([f"could not get {known.name}. Tried:", *failures, fix]))


def _check_flags(args: Namespace, known: Known | None) -> None:
    if args.origins and (known is None or not known.sources):
        raise UserError(f"--from unpacks PACS, VLCS or OfficeHome, not {args.dataset}. Unpack your own data yourself.")
    if args.sha256 and len(args.origins or []) != 1:
        raise UserError("--sha256 checks one file. Name exactly one with --from.")
    if args.lists and (known is None or known.name != "PACS"):
        raise UserError("--lists is for --dataset PACS. Drop it.")


def _provide(args: Namespace, known: Known, data_root: Path) -> Path:
    """Return the folder of a named data set, after building or fetching it if it is missing."""
    present = datasets.find(known, data_root)
    if present:
        if args.origins:
            raise UserError(f"{present} exists already and is left alone. Move it away, or pass another --data-root.")
        return present
    if known.name == "demo":
        return selection.demo_folder(args)
    if args.origins:  # The user's files are pieces of one copy, while each source in the catalog is a whole copy.
        attempts = [[Source(origin, sha256=args.sha256) for origin in args.origins]]
    else:
        attempts = [[source] for source in known.sources]
    return obtain(known, attempts, data_root)


def main(args: Namespace) -> None:
    known = catalog.lookup(args.dataset)
    data_root = selection.data_root(args)
    _check_flags(args, known)
    folder = Path(args.dataset) if known is None else _provide(args, known, data_root)
    if args.lists:
        fetch_lists(data_root)
    dataset = datasets.scan(folder, known, args.exclude or (), args.columns or ())
    selection.report_counts(str(folder), dataset)


if __name__ == "__main__":
    jobs.script(get_parser, main)
