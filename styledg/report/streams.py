"""The modes under several streams side by side, and what each mode costs."""

import re

import numpy as np
import pandas as pd

from styledg.report.collect import Results
from styledg.report.render import Cell, Number, Table
from styledg.report.tables import over_domains

STREAM_SETTING = r"@(stream|concentration|stream_seed)=[^@]*"


def _by_stream(results: Results) -> pd.DataFrame:
    """The rows of the pipelines that ran under another stream too. Orders that differ only by seed are one stream."""
    frame = results.frame
    rows = frame.assign(
        bare=frame["pipeline"].str.replace(STREAM_SETTING, "", regex=True),
        stream=[_stream_name(mode) for mode in frame["mode"]],
    )
    return rows[rows["bare"].isin(rows.loc[rows["bare"] != rows["pipeline"], "bare"])]


def _stream_name(mode: str) -> str:
    stream = re.search(r"@stream=([^@]*)", mode)
    concentration = re.search(r"@concentration=([^@]*)", mode)
    name = stream[1] if stream else "shuffled"
    return f"{name} ({concentration[1]})" if concentration else name


def _mean_over_domains(rows: pd.DataFrame, domains: list[str]) -> Number | None:
    """Each order of a stream is one more repeat, as a seed is."""
    return over_domains(rows.assign(seed=rows["seed"].astype(str) + " " + rows["mode"]), domains)


def streams(results: Results) -> Table:
    rows = _by_stream(results)
    names = sorted(set(rows["stream"]), key=lambda name: (name != "shuffled", name))
    body: list[list[Cell]] = []
    for pipeline, own in rows.groupby("bare", sort=False):
        body.append([pipeline, *(_mean_over_domains(own[own["stream"] == name], results.domains) for name in names)])
    note = "Accuracy (%), as the mean over the held-out domains, ± the deviation over seeds and orders."
    return Table("streams", "Accuracy by stream", ["pipeline", *names], body, [note], ranked=True)


def along_the_stream(results: Results) -> Table:
    body: list[list[Cell]] = []
    for (stream, pipeline), own in _by_stream(results).groupby(["stream", "bare"], sort=False):
        curves = [
            summary["accuracy_along_stream"] for summary in own["summary"] if summary.get("accuracy_along_stream")
        ]
        if curves:
            body.append([stream, pipeline, *(Number(100 * value) for value in np.mean(curves, 0))])
    body.sort(key=lambda row: (row[0] != "shuffled", str(row[0])))
    header = ["stream", "pipeline", *(f"to {10 * tenth}%" for tenth in range(1, 11))]
    note = "Accuracy (%) in each tenth of the stream, as the mean over all runs."
    return Table("along_the_stream", "Accuracy along the stream", header, body, [note])


def cost(results: Results) -> Table:
    body: list[list[Cell]] = []
    for pipeline, own in results.main.groupby("pipeline", sort=False):
        costs = pd.DataFrame([summary["cost"] for summary in own["summary"] if "cost" in summary])
        if not costs.empty:
            passes = [Number(costs[name].mean(), spec=".2f") for name in ("passes", "backward_passes")]
            milliseconds = Number(1000 * costs["seconds"].median())
            body.append([pipeline, _mean_over_domains(own, results.domains), *passes, milliseconds])
    header = ["pipeline", "accuracy (%)", "passes an image", "backward passes", "ms an image"]
    note = (
        "Each mode ran alone and without a cache on the first 16 images of its stream. The times include its start, "
        "and hold only for the machine and the load at that moment."
    )
    return Table("cost", "Accuracy and cost", header, body, [note])
