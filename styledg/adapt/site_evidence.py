"""What the network is asked about a site's images, and about the sources' for a profile."""

from collections import defaultdict
from collections.abc import Callable
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from styledg.adapt.engine import Engine
from styledg.adapt.protocol import Method, Outputs, check_finite, host
from styledg.adapt.views import Restyling, Views

BLENDED = (Restyling((0,)), Restyling((1,)))
STYLES = "style_0", "style_1", "style_2", "style_3"  # the evidence of each stage
DISTANCE_STAGE = 1
FAR_QUANTILE = 0.95  # an image is far in style if it is farther from the sources than this share of source validation


def richest_start(engine: Engine) -> str:
    """What auto can start from on this run. Restyling a transformer's tokens gains nothing."""
    if engine.checkpoint.averaged_views:
        return "views"
    if engine.bank is not None and engine.trained.family.pools_first:
        return "blend"
    return "plain"


def look(engine: Engine, views: Views, start: str) -> dict[str, Tensor]:
    """The plain embedding and probabilities, and those of the start "views" or "blend". Exports trace this."""
    arrays = {"embedding": views.features(), "plain": views.probs()}
    if start == "views":
        varied = [views.varied_features(name) for name in engine.checkpoint.averaged_views]
        arrays["varied"] = torch.stack([arrays["embedding"], *varied]).mean(0)
        arrays["views"] = views.probs(arrays["varied"])
    elif start == "blend":
        restyled = [views.restyled_features(how) for how in BLENDED]  # each (B, sources, C)
        embeddings = [features.mean(1) for features in restyled]
        probs = [views.probs(features).mean(1) for features in restyled]
        arrays["varied"] = torch.stack([arrays["embedding"], *embeddings]).mean(0)
        arrays["blend"] = torch.stack([arrays["plain"], *probs]).mean(0)
    return arrays


def styles(views: Views) -> dict[str, Tensor]:
    """Each stage's mu and sigma side by side, (B, 2 C). A network without stages has none."""
    if views.model.family.uncut:
        return {}
    return {name: views.style(stage).flatten(1) for stage, name in enumerate(STYLES)}


class OnDisk:
    """Rows in a temporary file, so that memory does not grow with a site."""

    def __init__(self) -> None:
        self.file = TemporaryFile()  # noqa: SIM115 (it lives as long as the rows)
        self.shape = (0, 0)

    def append(self, rows: np.ndarray) -> None:
        self.file.write(rows.tobytes())
        self.file.flush()
        self.shape = (len(self) + len(rows), rows.shape[1])

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a tensor, since an open file cannot be pickled."""
        return torch.as_tensor, (self[:],)

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        # Mapped for this call alone, or every page that was ever read would count as memory.
        mapped = np.memmap(self.file, np.float32, "r", shape=self.shape)
        return torch.tensor(mapped[rows.numpy() if isinstance(rows, Tensor) else rows])


class Look(Method):
    """Runs over a stream as a mode does, but gives no predictions. It leaves the evidence in `arrays`."""

    def __init__(self, start_name: str, more: Callable[[Views], Outputs] = lambda views: {}) -> None:
        self.start_name = start_name
        self.more = more

    def start(self, engine: Engine) -> None:
        super().start(engine)
        self.embeddings: dict[str, OnDisk] = defaultdict(OnDisk)

    def __call__(self, views: Views) -> Outputs:
        outputs = {name: host(values) for name, values in look(self.engine, views, self.start_name).items()}
        outputs |= self.more(views)
        for name in ("embedding", "varied", *STYLES):
            if name in outputs:
                check_finite(outputs[name], "the network")
                self.embeddings[name].append(outputs.pop(name))
        if self.engine.bank:
            distance = views.bank.distances(DISTANCE_STAGE, views.style(DISTANCE_STAGE)).amin(1)
            outputs["far"] = host(distance) > views.bank.far_beyond(DISTANCE_STAGE, FAR_QUANTILE)
        return outputs

    def finish(self, outputs: Outputs) -> Outputs:
        self.arrays: dict[str, Any] = {name: torch.from_numpy(values) for name, values in outputs.items()}
        self.arrays |= self.embeddings
        return {}
