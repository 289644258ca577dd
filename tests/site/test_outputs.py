"""A call's files appear together, and replace nothing that counts."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from site_support import filled_sample, read_rows, write_rows

from styledg import predict


def test_last_months_measured_record_is_kept(site):
    site.predict("--labels", filled_sample(site))
    measured = site.record()["measured"]
    shutil.rmtree(site.images / "pole")
    assert "out.earlier1.csv" in site.attempt().out
    assert json.loads(site.file("out.earlier1.csv.json").read_text())["measured"] == measured
    assert len(read_rows(site.file("out.earlier1.csv"))) == 120
    assert "earlier" not in site.attempt().out


@pytest.mark.parametrize("killed_at", ["out.csv.json", "out.csv", "out.csv.html"])
def test_a_kill_leaves_no_mix_of_two_calls_and_the_rerun_works(site, killed_at):
    site.predict("--labels", filled_sample(site))
    replace = Path.replace

    def replace_unless_killed(path, target):
        if target == site.file(killed_at):
            raise KeyboardInterrupt
        return replace(path, target)

    with mock.patch.object(Path, "replace", replace_unless_killed):
        assert site.attempt().code == 130
    assert not site.file("out.csv.html").exists()
    assert not site.csv.exists() or "labelled" not in read_rows(site.csv)[0]
    assert len(site.predict()) == 120


@pytest.mark.parametrize("flag", ["--sample", "--save-site"])
def test_a_file_that_appears_during_the_call_stays(site, flag):
    embed = predict.embed

    def slow_embed(*args, **options):
        site.file("taken").write_text("nine labels")
        return embed(*args, **options)

    with mock.patch.object(predict, "embed", slow_embed):
        assert "has been written meanwhile" in site.attempt(flag, site.file("taken")).error
    assert site.file("taken").read_text() == "nine labels"


def test_every_image_gets_a_row_with_an_answer_or_a_reason(site):
    first = next(site.images.glob("bar/*"))
    for name in ("images", "GT2001837", "needs_label"):
        (site.images / name).mkdir()
        shutil.copy(first, site.images / name)
    Image.new("L", (24, 24)).save(mask := first.with_stem(f"{first.stem}_mask"))
    rows = {row["path"]: row for row in site.predict()}
    assert len(rows) == 124 and sum(bool(row["prediction"]) for row in rows.values()) == 123
    assert rows[f"bar/{mask.name}"]["error"] == "the mask of an image"
    checked = [row | {"label": "bar" * (row["path"] == f"bar/{first.name}")} for row in rows.values()]
    assert len(site.predict("--labels", write_rows(site.file("checked.csv"), checked))) == 124


def test_a_site_of_8_bits_asks_how_to_read_deeper_images(site):
    site.predict("--save-site", site.file("site.pth"))
    first = next(site.images.glob("bar/*"))
    Image.open(first).convert("L").save(site.images / "grey.png")
    Image.fromarray(np.asarray(Image.open(site.images / "grey.png")).astype(np.uint16) * 16).save(
        site.images / "deep.png"
    )
    rows = {row["path"]: row for row in site.predict("--site", site.file("site.pth"))}
    assert "pass --intensity" in rows["deep.png"]["error"] and rows["deep.png"]["review"] == "1"
    rows = {row["path"]: row for row in site.predict("--site", site.file("site.pth"), "--intensity", "0,4080")}
    assert float(rows["deep.png"]["p_bar"]) == pytest.approx(float(rows["grey.png"]["p_bar"]), abs=1e-5)
