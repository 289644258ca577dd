"""The orders in which tta.py can stream a target. They use its labels to make a hard stream; no mode ever sees them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from styledg.data.streams import stream_order
from styledg.hooks import Positive
from styledg.runtime.settings import Natural

SLOTS = 10  # stretches of a skewed stream, each with class shares of its own


@dataclass(frozen=True)
class Order:
    """Any mode takes these settings, as in hoper@stream=by_class."""

    stream: Literal["shuffled", "by_class", "skewed"] = "shuffled"
    concentration: Positive = 0.1  # of the Dirichlet distribution of a skewed stream; lower is more skewed
    stream_seed: Natural | None = None  # None: the run's seed

    def rows(self, contents: Sequence[str], labels: Sequence[str], run_seed: int) -> list[int]:
        """`contents` are the files' digests."""
        seed = run_seed if self.stream_seed is None else self.stream_seed
        shuffled = stream_order(contents, seed)
        if self.stream == "shuffled":
            return shuffled
        rng = np.random.default_rng(seed)
        classes = rng.permutation(sorted(set(labels))).tolist()
        if self.stream == "by_class":
            rank = {label: number for number, label in enumerate(classes)}
            return sorted(shuffled, key=lambda row: rank[labels[row]])

        # Each class is spread over the slots in shares from a Dirichlet distribution (Gong et al., 2022).
        shares = {label: rng.dirichlet([self.concentration] * SLOTS) for label in classes}
        slots = {row: rng.choice(SLOTS, p=shares[labels[row]]) for row in shuffled}
        return sorted(shuffled, key=slots.__getitem__)
