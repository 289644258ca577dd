"""A damaged file is named, and the fix in its message works."""

import errno
import os
import shlex

import pytest
from support import QUICK, RUN, attempt, finish, run, start

FOLD = ("--test-domain", "snow")
STAGES = {"train": (*FOLD, *QUICK), "extract_stats": (), "tta": ("--mode", "single_1"), "analyze": ("--no-figures",)}


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("name", "maker", "reader"),
    [
        ("model.pth", "train", "tta"),
        ("bank.pth", "extract_stats", "tta"),
        ("profile.pth", "extract_stats", "extract_stats"),
        ("tta/single_1.npz", "tta", "tta"),
        ("train.json", "train", "analyze"),
        ("bank.json", "extract_stats", "analyze"),
        ("tta/single_1.json", "tta", "analyze"),
    ],
)
def test_a_damaged_output_is_not_finished(trained, name, maker, reader):
    trained.run("tta", *STAGES["tta"])
    path = trained.folder / RUN / name
    path.write_text('{"format": 1}') if path.suffix == ".json" else cut_short(path)
    for stage in (maker, reader):
        error = trained.attempt(stage, *STAGES[stage]).error
        assert str(path) in error and "--overwrite" in error
    trained.run(maker, *STAGES[maker], "--overwrite")
    trained.run(reader, *STAGES[reader])


def test_the_command_in_a_message_can_be_pasted(trained):
    cut_short(trained.folder / RUN / "bank.pth")
    run("extract_stats", *shlex.split(trained.attempt("tta").error.partition("extract_stats.py")[2]))
    trained.run("tta", *STAGES["tta"])


@pytest.mark.parametrize("content", ['{"accuracy": 0.99, "plain_accuracy": 0.5, "settings": {}}', "[1]", None])
def test_a_foreign_json_is_no_result(trained, content):
    trained.run("tta", "--mode", "plain")
    folder = trained.folder / RUN / "tta"
    (folder / "mine.json").write_text(content or (folder / "plain.json").read_text())
    assert "mine.json" in trained.attempt("analyze", "--no-figures").error


def test_overwrite_replaces_damaged_figures(trained):
    trained.run("tta", "--mode", "plain", "--figures")
    cut_short(path := trained.folder / RUN / "figures.npz")
    assert str(path) in trained.attempt("tta", "--mode", "plain", "--figures").error
    trained.run("tta", "--mode", "plain", "--overwrite")
    assert "0 to run" in trained.run("tta", "--mode", "plain", "--figures").out


def test_overwrite_replaces_a_damaged_study(project):
    flags = (*FOLD, *QUICK, "--trials", "1", "--trial-epochs", "1")
    project.run("tune", *flags)
    (project.folder / "tune/snow/search.json").unlink()
    cut_short(path := project.folder / "tune/snow/study.db")
    error = project.attempt("tune", *flags).error
    assert str(path) in error and "--overwrite" in error
    project.run("tune", *flags, "--overwrite")


def test_a_full_disk_in_predict_names_the_file_and_keeps_the_last(trained, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    flags = ("--run", trained.folder / RUN, "--images", trained.data / "snow", "--csv", path := tmp_path / "p.csv")
    run("predict", *flags)
    before = path.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        error = attempt("predict", *flags, "--mode", "plain").error
    assert "disk is full" in error and "p.csv" in error and path.read_bytes() == before
    run("predict", *flags, "--mode", "plain")


def test_a_closed_pipe(project):
    process = start("train", *project.flags, *FOLD)
    process.stdout.close()
    process.stdout = None
    assert "pipe" in finish(process).error


@pytest.mark.parametrize(
    ("flags", "words"), [(("--image-size", 100000), "8 to 4096"), (("--seed", 10**22), "19 digits")]
)
def test_a_value_past_its_limit_is_refused_before_any_work(project, flags, words):
    assert words in project.attempt("train", *flags).error and not project.out.exists()


def test_a_table_with_one_name_in_two_forms(tmp_path):
    def outcome(second):
        rows = [
            f"{name},{mode},{seed},0.{5 + seed}"
            for seed, name in enumerate(["caf\u00e9", second])
            for mode in ("base", "x")
        ]
        (tmp_path / "t.csv").write_text("\n".join(["domain,mode,seed,accuracy", *rows]), encoding="utf-8")
        return attempt("analyze", "--table", tmp_path / "t.csv", "--out", tmp_path / "out", "--no-figures")

    assert outcome("cafe\u0301").out == outcome("caf\u00e9").out != ""  # the same text to a reader
    assert all("one way" in outcome(other).error for other in ("Caf\u00e9", "caf\u00e9.", "\uff43af\u00e9"))
