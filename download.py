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
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import torch

from styledg import datasets, flags, selection
from styledg.data import catalog
from styledg.data.catalog import Known, Source
from styledg.data.finding import subfolders
from styledg.data.images import is_image
from styledg.runtime import files, jobs, runs
from styledg.runtime.errors import UserError, first_line, warn

SEARCH_DEPTH = 4  # how far below an archive's top the domains may lie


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


def fetch(source: Source, scratch: Path) -> list[Path]:
    try:
        if source.pattern:
            from huggingface_hub import snapshot_download

            where = {"repo_type": "dataset", "revision": source.revision, "allow_patterns": source.pattern}
            snapshot_download(source.location, local_dir=scratch, **where)  # type: ignore[call-overload]
            found = sorted(scratch.glob(source.pattern))
        elif source.location.startswith(("http://", "https://")):
            torch.hub.download_url_to_file(source.location, str(scratch / "download"), progress=sys.stderr.isatty())
            found = [scratch / "download"]
        else:
            found = [path for path in [Path(source.location)] if path.is_file()]
    except Exception as error:  # each HTTP library has errors of its own
        raise UserError(first_line(error)) from None
    if not found:
        raise UserError("no such file")
    if source.sha256 and (actual := files.sha256(found[0])) != source.sha256.lower():
        raise UserError(f"its sha256 is {actual}, not {source.sha256}")
    return found


def unpack(archive: Path, folder: Path, known: Known) -> None:
    with archive.open("rb") as file:
        parquet = file.read(4) == b"PAR1"
    try:
        if parquet:
            unpack_parquet(archive, folder, known)
        elif tarfile.is_tarfile(archive):
            with tarfile.open(archive) as tar:
                tar.extractall(folder, filter="data")
        else:
            with zipfile.ZipFile(archive) as zipped:
                zipped.extractall(folder)
    except (ValueError, LookupError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"not a whole zip, tar or parquet file of images ({first_line(error)})") from None


def unpack_parquet(path: Path, folder: Path, known: Known) -> None:
    """Hugging Face's schema: `image` (bytes, path), `domain`, and `label`, with class names in the metadata."""
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(path)
    described = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
    classes = described.get("info", {}).get("features", {}).get("label", {}).get("names") or known.numbered_classes
    if not classes:
        raise UserError("its metadata holds no class names")
    rows = (row for batch in table.iter_batches(64, columns=["image", "domain", "label"]) for row in batch.to_pylist())
    for number, row in enumerate(rows):
        domain, label = known.domain(row["domain"]), dict(enumerate(classes))[row["label"]]
        if domain is None or PurePosixPath(label).name != label or label.startswith("."):
            raise UserError(f"row {number} is of the domain '{row['domain']}' and class '{label}', not {known.name}'s")
        name = PurePosixPath(row["image"]["path"] or "").name
        target = folder / domain / label / (name if is_image(name) else f"{number}.jpg")
        target.parent.mkdir(parents=True, exist_ok=True)
        while target.exists():
            target = target.with_name(f"{number}-{target.name}")
        target.write_bytes(row["image"]["bytes"])


def find_domains(top: Path, known: Known) -> Path:
    level = [top]
    for _ in range(SEARCH_DEPTH + 1):
        for folder in level:
            if any(known.domain(child.name) for child in subfolders(folder)):
                return folder
        level = [child for folder in level for child in subfolders(folder)]
    raise UserError(f"it holds no folder of {known.name}'s domains")


def install(known: Known, sources: Sequence[Source], target: Path) -> None:
    """Unpack the sources together beside `target`, check the counts, and rename."""
    kept = target.with_name(f".download-{files.digest([source.location for source in sources])}")
    places = [kept / str(number) for number in range(len(sources))]
    for place in places:
        place.mkdir(parents=True, exist_ok=True)
    try:
        archives = [archive for source, place in zip(sources, places) for archive in fetch(source, place)]
    except UserError:
        if not any(kept.rglob("*.incomplete")):  # Hugging Face's client goes on from those
            shutil.rmtree(kept)
        raise
    try:
        unpacked = Path(tempfile.mkdtemp(dir=kept))
        for archive in archives:
            unpack(archive, unpacked, known)
        root = find_domains(unpacked, known)
        if mismatch := datasets.scan(root, known).count_mismatch(known):
            raise UserError(f"wrong image counts: {mismatch}")
        if (root.parent / "splits").is_dir():  # Dassl's official lists
            (root.parent / "splits").rename(root / "splits")
        root.chmod(kept.stat().st_mode)
        root.rename(target)
    finally:
        shutil.rmtree(kept)


def fetch_lists(data_root: Path) -> None:
    """PACS's official validation lists, into PACS_splits."""
    if (target := data_root / "PACS_splits").exists():
        print(f"{target} exists and is left alone")
        return
    with tempfile.TemporaryDirectory(dir=data_root, prefix=".download-") as scratch:
        (folder := Path(scratch) / "lists").mkdir()
        for domain, lines in catalog.PACS_LIST_LINES.items():
            name = f"{domain}_crossval_kfold.txt"
            try:
                (path,) = fetch(Source(f"{catalog.PACS_LISTS}/{name}"), Path(tempfile.mkdtemp(dir=scratch)))
                if sum(line.startswith(f"{domain}/".encode()) for line in path.read_bytes().splitlines()) != lines:
                    raise UserError(f"it does not list {lines} images")
            except UserError as reason:
                raise UserError(
                    f"could not get {name} ({reason}). Pass --lists again, or put it in {target}."
                ) from None
            path.rename(folder / name)
        folder.rename(target)
    print(f"PACS's official lists are in {target}")


def obtain(known: Known, attempts: Sequence[Sequence[Source]], data_root: Path) -> Path:
    target = data_root / known.name
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{target} exists but holds no images. Move it away, or pass another --data-root.")
    data_root.mkdir(parents=True, exist_ok=True)
    tried = []
    for sources in attempts:
        name = ", ".join(f"Hugging Face data set {s.location}" if s.pattern else s.location for s in sources)
        print(f"Getting {known.name} from {name}")
        try:
            install(known, sources, target)
        except UserError as reason:
            tried.append(f"  {name}: {first_line(reason)}")
            continue
        try:
            if any(source.lists for source in sources):
                fetch_lists(data_root)
        except UserError as error:  # only the inper presets use them, and say so when they are missing
            warn(str(error))
        return target
    again = runs.command("download", "--dataset", known.name, "--data-root", str(data_root), "--from", "FILE")
    raise UserError(
        "\n".join([f"could not get {known.name}. Tried:", *tried])
        + f"\nFetch it by hand and run `{again}`, or put its folders in {target}/{datasets.LAYOUT}."
    )


def main(args: Namespace) -> None:
    known, root = catalog.lookup(args.dataset), selection.data_root(args)
    if args.origins and not (known and known.sources):
        raise UserError(f"--from unpacks PACS, VLCS or OfficeHome, not {args.dataset}. Unpack your own data yourself.")
    if args.sha256 and len(args.origins or []) != 1:
        raise UserError("--sha256 checks one file. Name exactly one with --from.")
    if args.lists and not (known and known.name == "PACS"):
        raise UserError("--lists is for --dataset PACS. Drop it.")
    if known is None:
        folder = Path(args.dataset)
    elif present := datasets.find(known, root):
        if args.origins:
            raise UserError(f"{present} exists already and is left alone. Move it away, or pass another --data-root.")
        folder = present
    elif known.name == "demo":
        folder = selection.demo_folder(args)
    else:
        own = [Source(origin, sha256=args.sha256) for origin in args.origins or []]
        folder = obtain(known, [own] if own else [[source] for source in known.sources], root)
    if args.lists:
        fetch_lists(root)
    selection.report_counts(str(folder), datasets.scan(folder, known, args.exclude or (), args.columns or ()))


if __name__ == "__main__":
    jobs.script(get_parser, main)
