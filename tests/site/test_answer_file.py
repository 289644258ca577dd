"""label.py's file holds what the person has said, whatever else writes to it and wherever the program stops."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from site_support import read_rows, write_rows
from synthetic import World

from styledg.runtime import files
from styledg.runtime.errors import UserError
from styledg.site.fit import Fitter, Policy
from styledg.site.labelling.answer_file import AnswerFile
from styledg.site.labelling.session import AnsweredMeanwhile, Review, Session
from styledg.site.labels import label_files
from styledg.site.labels.answers import Labels
from styledg.site.labels.sample import Sampler
from styledg.site.unlabelled.auto import SiteMode

EVIDENCE, TRUTH = World().site(60, np.random.default_rng(0))
FITTER = Fitter(EVIDENCE, None, Policy(SiteMode()))
WORDS = "class 0", "class 1", "cannot tell"


def session_on(table, evidence=EVIDENCE):
    return Session(AnswerFile(table, table.parent, Sampler(evidence)), Fitter(evidence, None, FITTER.policy))


def label(session, count):
    for _ in range(count):
        (row,) = session.progress().waiting[0]
        session.answer([row], WORDS[TRUTH[row]], [None])
    session.progress()


def column(table, heading):
    return {row["pixels"]: row[heading] for row in read_rows(table) if row[heading]}


@pytest.fixture
def table(tmp_path):
    return tmp_path / "labels.csv"


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (",class 1,", ",clas 1,", "line .* Did you mean class 1"),
        (",class 1,", ",class 1,,", "line .* more cells"),
        ("label", "lable", "no header row"),
        ("draw", "drew", "lost its column `draw`"),
    ],
)
def test_a_faulty_file_is_named_and_left_alone_until_it_is_mended(table, old, new, said):
    label(session := session_on(table), 26)
    saved = table.read_text()
    table.write_text(faulty := saved.replace(old, new, 1))
    for attempt in (lambda: label(session, 1), lambda: session.answer([0], WORDS[0], [None]), session.labels):
        with pytest.raises(UserError, match=said):
            attempt()
    assert table.read_text() == faulty
    table.write_text(saved)
    label(session, 1)
    assert len(column(table, "label")) == 27


def test_answers_wait_while_excel_holds_the_file_and_outlast_an_older_copy(table):
    label(session := session_on(table), 12)
    with mock.patch.object(files, "write_csv", side_effect=PermissionError):
        label(session, 3)
        with pytest.raises(UserError, match="Close it"):
            session.labels(written=True)
    with pytest.raises(UserError, match="older copy"):
        label_files.read([table], table.parent, Sampler(EVIDENCE))
    session_on(table).progress()
    assert len(column(table, "label")) == 15


def test_answers_outlast_a_copy_from_before_the_first_save(table):
    sampler = Sampler(EVIDENCE)
    label_files.write_new(table, EVIDENCE, Labels(), sampler.cells(sampler.draw(20)))
    untouched = table.read_text()
    label(session_on(table), 12)
    table.write_text(untouched)
    with pytest.raises(UserError, match="older copy"):
        label_files.read([table], table.parent, sampler)
    assert len(session_on(table).progress().answers) == 12


def test_decisions_stay_decisions_until_their_images_are_asked_for(table):
    session = session_on(table)
    Review(session.file, None, {}).answer(range(30), WORDS[0], [None] * 30)
    session.progress()
    session = session_on(table)
    assert not session.labels().answers and len(session.progress().waiting) == 20
    (row,) = next(rows for rows in session.progress().waiting if rows[0] < 30)
    session.answer([row], WORDS[1], [WORDS[0]])
    assert session.labels().answers == {row: WORDS[1]}
    session.answer([row], WORDS[0], [WORDS[1]])
    assert not session.labels().answers and len(session.labels().decisions) == 30


def test_no_draw_is_rewritten_when_the_folder_changes(table):
    label(session_on(table, EVIDENCE.subset(torch.arange(59))), 40)
    before = column(table, "draw")
    moved = replace(EVIDENCE, names=[f"week1/{name}" for name in EVIDENCE.names])
    label(session := session_on(table, moved), 12)
    assert column(table, "draw").items() >= before.items()
    assert len(session.labels().sample.rows) >= sum(draw.startswith("random") for draw in before.values())


def test_a_decision_on_an_image_that_is_drawn_but_not_reached_measures_nothing(table):
    label(session := session_on(table), 12)
    before = session.labels()
    (row,) = session.progress().waiting[-1]
    Review(session.file, None, {row: "uncertain"}).answer([row], WORDS[0], [None])
    assert (session.labels().sample, session.labels().answers) == (before.sample, before.answers)
    assert session.labels().decisions == {row: WORDS[0]} and [row] in session.progress().waiting


ACTIONS = "answer", "answer", "undo", "correct", "second tab", "open editor", "edit", "kill", "kill while saving"


@given(
    st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 99), st.sampled_from(WORDS)), min_size=8, max_size=30)
)
def test_the_file_holds_what_was_said_and_every_view_gives_the_same_figures(steps):
    table = Path(tempfile.mkdtemp()) / "labels.csv"
    label(session := session_on(table), 17)
    said = dict(session.progress().answers)
    in_editor = read_rows(table)
    draws = column(table, "draw")
    for action, number, word in steps:
        earlier = sorted(said)[number % len(said)]
        (waiting,) = session.progress().waiting[0]
        if action == "answer":
            session.answer([waiting], word, [None])
            said[waiting] = word
        elif action == "undo" and len(said) > 12:
            session.answer([earlier], None, [said.pop(earlier)])
        elif action == "correct":
            session.answer([earlier], word, [said[earlier]])
            said[earlier] = word
        elif action == "second tab" and word != said[earlier]:
            with pytest.raises(AnsweredMeanwhile):
                session.answer([earlier], word, [None])
        elif action == "open editor":
            in_editor = read_rows(table)
        elif action == "edit":  # in a copy that may be long out of date
            cells = in_editor[number % len(in_editor)]
            if cells["label"] != word:
                said[EVIDENCE.names.index(cells["path"])] = cells["label"] = word
            write_rows(table, in_editor[:: 1 if number % 2 else -1])
        elif action == "kill while saving":
            with mock.patch.object(files, "write_csv", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
                session.answer([waiting], word, [None])
            said[waiting] = word
        if action.startswith("kill") or number % 5 == 0:
            session = session_on(table)
        session.progress()
        assert column(table, "label") == {EVIDENCE.pixel_ids[row]: answer for row, answer in said.items()}
        assert column(table, "draw").items() >= draws.items()
        draws = column(table, "draw")
    from_file = label_files.read([table], table.parent, Sampler(EVIDENCE))
    assert FITTER.site(from_file).measured == FITTER.site(session.labels()).measured
    shutil.rmtree(table.parent)
