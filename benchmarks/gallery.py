"""Time and peak memory of scoring Market-1501's queries against its largest gallery, on random features.

python benchmarks/gallery.py    # writes 4 GB to the temporary folder
"""

import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from common import print_hardware

from styledg import retrieval
from styledg.retrieval import Rows

QUERIES, GALLERY, IDENTITIES, CAMERAS, WIDTH = 3368, 500_000, 750, 6, 2048
MATCHING = 16_000  # of the gallery; the others are distractors
STEP = 10_000


def side(count: int, rng: np.random.Generator) -> retrieval.Side:
    rows = Rows(Path(tempfile.gettempdir()), WIDTH)
    for start in range(0, count, STEP):
        features = rng.standard_normal((min(STEP, count - start), WIDTH), np.float32)
        rows.append(features / np.linalg.norm(features, axis=1, keepdims=True))
    identities = rng.integers(1, IDENTITIES + 1, count) * (np.arange(count) < MATCHING)
    return retrieval.Side(rows, identities, rng.integers(CAMERAS, size=count))


def main() -> None:
    print_hardware()
    rng = np.random.default_rng(0)
    query, gallery, start = side(QUERIES, rng), side(GALLERY, rng), time.perf_counter()
    scores = retrieval.score(query, gallery)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{scores['n']} queries against {GALLERY} images: {time.perf_counter() - start:.0f} s, {peak:.0f} MB")


if __name__ == "__main__":
    main()
