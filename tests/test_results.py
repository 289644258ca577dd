"""The published summaries still give the published accuracies."""

import tarfile
from functools import cache

import pandas as pd
import pytest
from support import REPO, run


@pytest.fixture(scope="module")
def analysis(tmp_path_factory):
    """By preset, the folder that analyze.py makes from its published summaries."""

    @cache
    def made(preset):
        out = tmp_path_factory.mktemp(preset)
        with tarfile.open(REPO / "results/PACS" / preset / "summaries.tar.xz") as archive:
            archive.extractall(out, filter="data")
        run("analyze", "--preset", preset, "--out", out, "--no-figures")
        return out / "PACS" / preset / "analysis"

    return made


@pytest.mark.parametrize("preset", ["cpu", "inper18_short"])
def test_the_published_summaries_give_the_published_accuracies(preset, analysis):
    folders = analysis(preset), REPO / "results/PACS" / preset
    pd.testing.assert_frame_equal(*(pd.read_csv(folder / "accuracies.csv") for folder in folders))


def test_the_report_knows_the_papers_weights_and_what_chose_the_short_recipe(analysis):
    report = (analysis("inper18_short") / "report.md").read_text()
    assert "not comparable: epochs 5 (paper: 50), preset" in report and "(paper: IMAGENET1K" not in report
    assert "These runs are not comparable" not in report
    assert "a pilot that scored sketch" in report
