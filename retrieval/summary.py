"""The table over an experiment's retrieval results, and the picture of queries with their matches."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from loading.images import Reading, decode
from plumbing import files
from reporting import drawing, render, tables

SCORES = {"mAP": "mAP", "rank 1": "rank1", "rank 5": "rank5", "rank 10": "rank10"}
PICTURE_SIZE = 112


def write(folder: Path, results: Sequence[Path], root: Path, intensity: str | None) -> None:
    """`results` are retrieval.json files of one recipe."""
    frame = pd.DataFrame([files.read_json(path) for path in results])
    rows: list[list[render.Cell]] = [
        [*map(str, key), len(own), *(tables.over_seeds(own, column=column) for column in SCORES.values())]
        for key, own in frame.groupby(["domain", "method", "mode"], sort=False)
    ]
    folds = dict.fromkeys(f"{row.domain} from {' + '.join(row.sources)}" for row in frame.itertuples())
    notes = [tables.SPREAD_NOTE, f"No tested identity was trained on. Targets and their sources: {'; '.join(folds)}."]
    title, header = f"Retrieval: {folder.parent.name}, preset {folder.name}", ["target", "method", "mode", "seeds"]
    table = render.Table("retrieval", title, [*header, *SCORES], rows, notes, ranked=frame["domain"].nunique() == 1)
    render.save(table, folder)
    columns = ["method", "mode", "domain", "seed", *SCORES.values()]
    files.write_csv(folder / "scores.csv", [columns, *frame[columns].itertuples(index=False)])

    def picture(path: str) -> np.ndarray:
        return Reading(resize="pad").square(decode(root / path, intensity)[0], PICTURE_SIZE)

    last = frame.iloc[-1]
    shown = [
        (picture(one["query"]), [(picture(path), right) for path, right in one["matches"]]) for one in last["examples"]
    ]
    drawing.save(drawing.matches(shown, f"{last['method']}/{last['mode']} on {last['domain']}"), folder, "matches")
    print(f"\n{render.terminal(table)}\nTable and picture: {folder}")
