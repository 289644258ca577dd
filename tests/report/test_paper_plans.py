"""The plans of run_all.py --paper, against the papers' tables as published.csv quotes them."""

import re

import pandas as pd
import pytest
from support import attempt, make_dataset, run

from styledg import train
from styledg.adapt.modes import expand_all
from styledg.experiment import paper_plans
from styledg.report.quotes import published

NOT_IMPLEMENTED = {"l2a_ot/plain", "cirl/plain", "selfreg/plain", "sagnet/plain", "i2_adr/plain"}


@pytest.mark.parametrize(
    ("table", "preset", "backbone", "seeds"),
    [
        ("thesis_1", "thesis", "resnet50", 3),
        ("inper_1", "inper18", "resnet18", 5),
        ("inper_2", "inper50", "resnet50", 5),
    ],
)
def test_a_plan_has_exactly_the_rows_of_its_table(table, preset, backbone, seeds):
    by_method = paper_plans.modes_by_preset(["thesis", "inper"])[preset]
    planned = {f"{method}/{mode}" for method, names in by_method.items() for name in names for mode in expand_all(name)}
    rows = {row if "/" in row else f"baseline/{row}" for name, _, row, _ in published() if name == table}
    assert {pipeline for pipeline in planned if "@" not in pipeline} == rows - NOT_IMPLEMENTED | {"baseline/plain"}
    assert (train.PRESETS[preset].backbone, len(train.SEEDS[preset])) == (backbone, seeds)
    assert {name for each, name, _, _ in published() if each == table} == set(paper_plans.DATA_SETS[table[:-2]])


def test_the_plan_lists_every_job_with_its_hours_and_needs_no_data(tmp_path):
    printed = run(
        "run_all", "PACS", "--paper", "thesis", "inper", "--plan", "--image-size", "32", "--out", tmp_path
    ).out
    listed = re.findall(r"^  \S+: (\d+) jobs, ([\d.,]+) hours", printed, re.MULTILINE)
    assert [int(jobs) for jobs, _ in listed] == [4 * 3] * 2 + [4 * 5] * (9 + 3)
    total = re.search(r"In all, about ([\d.,]+) hours", printed)[1]
    assert float(total.replace(",", "")) == pytest.approx(sum(float(hours) for _, hours in listed), rel=0.1)
    assert "Tuning" not in printed and not any(tmp_path.iterdir())
    assert "no table for VLCS" in attempt("run_all", "VLCS", "--paper", "inper").error


def test_the_plans_run_to_one_report(tmp_path, monkeypatch):
    small = {"backbone": "tiny", "weights": "none", "image_size": 32, "epochs": 1, "batch_size": 8}
    for preset in ("thesis", "inper18", "inper50"):
        monkeypatch.setitem(train.PRESETS, preset, train.PRESETS[preset].changed(small))
    data = make_dataset(tmp_path / "data", ["art_painting", "cartoon", "photo", "sketch"], count=4)
    flags = "--out", tmp_path / "runs", "--test-domain", "sketch", "--seed", "1", "--no-figures"
    run("run_all", data, "--paper", "thesis", "inper", *flags, "--device", "cpu")
    folder = tmp_path / "runs/data/papers"
    report = (folder / "report.md").read_text()
    assert "Thesis Table 1" in report and "Only quoted, since styledg does not implement them: L2A-OT, CIRL" in report
    ours = pd.read_csv(folder / "tables/inper18_inper_1.csv", index_col=0)
    assert ours.loc["DSU", "sketch (quoted)"] == 77.6 and ours["sketch"].count() == 8
    assert list(pd.read_csv(folder / "tables/inper18_ablation_batch_size.csv")["batch size"][-4:]) == [2, 8, 32, 128]
