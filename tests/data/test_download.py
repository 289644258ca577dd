"""Sources are served from the loopback address, by a server that each test starts."""

import hashlib
import io
import json
import shutil
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow
import pyarrow.parquet
import pytest
from support import attempt, make_dataset, run

from styledg import datasets
from styledg.data.listing import catalog
from styledg.data.listing.catalog import Source

DOMAINS = ["art_painting", "cartoon", "photo", "sketch"]


class Handler(SimpleHTTPRequestHandler):
    def copyfile(self, source, output):
        output.write(source.read(100 if "cut" in self.path else -1))

    def log_message(self, *args):
        pass


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The address of `tmp_path`, which holds a small PACS as DomainBed packs it."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    make_dataset(tmp_path / "kfold", DOMAINS, ["dog", "elephant"], count=2)
    for kind in ("zip", "gztar"):
        shutil.make_archive(tmp_path / "pacs", kind, tmp_path, "kfold")
    declare(monkeypatch)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def declare(monkeypatch, *sources, count=4):
    small = replace(catalog.DATASETS["pacs"], counts=dict.fromkeys(DOMAINS, count), sources=sources or (Source("-"),))
    monkeypatch.setitem(catalog.DATASETS, "pacs", small)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_next_source_is_tried_and_its_hash_checked(served, tmp_path, monkeypatch):
    digest = hashlib.sha256((tmp_path / "pacs.zip").read_bytes()).hexdigest()
    declare(monkeypatch, Source(f"{served}/gone.zip"), Source(f"{served}/pacs.zip", sha256=digest))
    run("download", "--data-root", tmp_path / "data")
    assert contents(tmp_path / "data/PACS") == contents(tmp_path / "kfold")
    assert "Getting" not in run("download", "--data-root", tmp_path / "data").out


def test_failure_names_what_was_tried_and_leaves_nothing(served, tmp_path, monkeypatch):
    shutil.copy(tmp_path / "pacs.zip", tmp_path / "cut.zip")
    (tmp_path / "page.zip").write_text("<html>Quota exceeded</html>")
    names = ["gone.zip", "cut.zip", "page.zip", "pacs.tar.gz"]
    sources = [Source(f"{served}/{name}") for name in names] + [Source(f"{served}/pacs.zip", sha256="0" * 64)]
    declare(monkeypatch, *sources, count=5)
    outcome = attempt("download", "--data-root", tmp_path / "data")
    reasons = ["404", "not a whole zip", "sketch has 4 (published: 5)", "sha256", "--from FILE"]
    assert outcome.code and all(reason in outcome.err for reason in reasons), outcome.err
    assert not list((tmp_path / "data").iterdir())


def test_a_local_archive_is_unpacked_and_users_files_stay(served, tmp_path):
    flags = ("--data-root", tmp_path / "data", "--from", tmp_path / "pacs.tar.gz")
    (tmp_path / "data/PACS").mkdir(parents=True)
    (notes := tmp_path / "data/PACS/notes.txt").write_text("mine")
    assert "Move it away" in attempt("download", *flags).error and notes.read_text() == "mine"
    notes.unlink()
    run("download", *flags)
    assert contents(tmp_path / "data/PACS") == contents(tmp_path / "kfold") and (tmp_path / "pacs.tar.gz").exists()
    assert "left alone" in attempt("download", *flags).error


def test_an_archive_cannot_write_outside_its_folder(served, tmp_path):
    with tarfile.open(tmp_path / "bad.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("../../escaped.txt"), io.BytesIO())
    assert attempt("download", "--data-root", tmp_path / "data", "--from", tmp_path / "bad.tar").code
    assert not list(tmp_path.rglob("escaped.txt"))


@pytest.mark.parametrize("named", [False, True])
def test_parquet_shards_in_hugging_faces_schema(served, tmp_path, monkeypatch, named):
    classes = ["elephant", "dog"] if named else ["dog", "elephant"]
    rows = [
        {"image": {"bytes": data, "path": path.name}, "domain": path.parts[0], "label": classes.index(path.parts[1])}
        for path, data in contents(tmp_path / "kfold").items()
    ]
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": classes}}}})} if named else None

    def snapshot_download(repository, repo_type, revision, allow_patterns, local_dir):
        assert (repository, repo_type) == ("someone/pacs", "dataset")
        (local_dir / "data").mkdir()
        for shard in (0, 1):
            table = pyarrow.Table.from_pylist(rows[shard::2], metadata=metadata)
            pyarrow.parquet.write_table(table, local_dir / f"data/{shard}.parquet")

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    declare(monkeypatch, Source("someone/pacs", "data/*.parquet"))
    run("download", "--data-root", tmp_path / "data")
    assert contents(tmp_path / "data/PACS") == contents(tmp_path / "kfold")


@pytest.mark.parametrize("image", [None, {"bytes": None, "path": "elsewhere.jpg"}])
def test_a_parquet_row_without_an_image_is_named(tmp_path, image):
    table = pyarrow.Table.from_pylist([{"image": image, "domain": "photo", "label": 0}])
    pyarrow.parquet.write_table(table, tmp_path / "pacs.parquet")
    outcome = attempt("download", "--data-root", tmp_path / "data", "--from", tmp_path / "pacs.parquet")
    assert "row 0 holds no image" in outcome.err


def test_a_missing_data_set_gives_the_download_command(tmp_path):
    outcome = attempt("train", "--dataset", "vlcs", "--data-root", tmp_path, "--out", tmp_path / "runs")
    assert "download.py --dataset VLCS" in outcome.error


def test_the_official_lists_come_with_pacs(served, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "PACS_LISTS", served)
    monkeypatch.setattr(catalog, "PACS_LIST_LINES", dict.fromkeys(DOMAINS, 1))
    declare(monkeypatch, Source(f"{served}/pacs.zip", lists=True))
    assert "--lists" in run("download", "--data-root", tmp_path / "data").err
    for domain in DOMAINS:
        (tmp_path / f"{domain}_crossval_kfold.txt").write_text(f"{domain}/dog/0_1.png 1\n")
    run("download", "--data-root", tmp_path / "data", "--lists")
    assert datasets.official_validation(datasets.scan(tmp_path / "data/PACS"), "photo") == {"photo/dog/0_1.png"}
