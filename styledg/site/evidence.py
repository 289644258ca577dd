"""What one pass tells of each image of a site, and how that compares with the sources."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.adapt import protocol
from styledg.adapt.engine import Engine
from styledg.adapt.profiles import Profile
from styledg.adapt.views import Restyling, Views

# By image: "embedding" (N, C) and "plain" (N, K); with a bank "distance" (N,). A start other than plain adds its own
# probabilities under its name, and the embedding that they rest on as "varied".
Evidence = dict[str, Any]  # tensors, or for the embeddings of a whole site OnDisk

BLENDED = (Restyling((0,)), Restyling((1,)))
DISTANCE_STAGE = 1
CHUNK = 1024  # images that are compared with others at once
NEAREST = 5  # training images
TAIL = 0.05  # an image is unlike the sources, or far from them, if only this share of source validation is more so
DEVIATIONS = 1.4  # the fewest that mark under 10% of every development site
DEVIATION_PER_MAD = 1.4826


def other_start(engine: Engine) -> str:
    """What there is beside the plain prediction. Restyling a transformer's tokens gains nothing."""
    restyles = engine.bank is not None and engine.trained.family.pools_first
    return "views" if engine.checkpoint.averaged_views else "blend" if restyles else "plain"


def look(engine: Engine, views: Views, start: str = "plain") -> Evidence:
    seen = {"embedding": views.features(), "plain": views.probs()}
    if start == "views":
        varied = [seen["embedding"], *map(views.varied_features, engine.checkpoint.averaged_views)]
        seen |= {"varied": (mean := torch.stack(varied).mean(0)), start: views.probs(mean)}
    elif start == "blend":
        restyled = [views.restyled_features(how) for how in BLENDED]
        seen["varied"] = torch.stack([seen["embedding"], *(own.mean(1) for own in restyled)]).mean(0)
        seen[start] = torch.stack([seen["plain"], *(views.probs(own).mean(1) for own in restyled)]).mean(0)
    return seen


class OnDisk:
    """Rows in a temporary file, so that memory does not grow with a site."""

    def __init__(self) -> None:
        self.file, self.shape = TemporaryFile(), (0, 0)  # noqa: SIM115 (it lives as long as the rows)

    def append(self, rows: np.ndarray) -> None:
        self.file.write(rows.tobytes())
        self.shape = len(self) + len(rows), rows.shape[1]

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a tensor, since an open file cannot be pickled."""
        return torch.as_tensor, (self[:],)

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        self.file.flush()
        # Mapped for this call alone, or every page that was ever read would count as memory.
        mapped = np.memmap(self.file, np.float32, "r", shape=self.shape)
        return torch.tensor(mapped[rows.numpy() if isinstance(rows, Tensor) else rows])


@dataclass
class Look(protocol.Method):
    """Gives no predictions, but leaves the evidence in `seen`."""

    def start(self, engine: Engine) -> None:
        super().start(engine)
        self.embeddings: dict[str, OnDisk] = defaultdict(OnDisk)

    def begins_with(self) -> str:
        return "plain"

    def __call__(self, views: Views) -> protocol.Outputs:
        seen = look(self.engine, views, self.begins_with())
        if self.engine.bank:
            seen["distance"] = views.bank.distances(DISTANCE_STAGE, views.style(DISTANCE_STAGE)).amin(1)
        for name in sorted(seen.keys() & {"embedding", "varied"}):
            protocol.check_finite(own := protocol.host(seen.pop(name)), "the network")
            self.embeddings[name].append(own)
        return {name: protocol.host(values) for name, values in seen.items()}

    def finish(self, outputs: protocol.Outputs) -> protocol.Outputs:
        self.seen: Evidence = {name: torch.from_numpy(values) for name, values in outputs.items()} | self.embeddings
        return {}


@dataclass
class WholeLook(Look):
    """All that auto may use."""

    def begins_with(self) -> str:
        return other_start(self.engine)


def in_chunks(compute: Callable[[slice], Tensor], count: int) -> Tensor:
    return torch.cat([compute(slice(start, start + CHUNK)) for start in range(0, count, CHUNK)])


def rows(seen: Evidence, chosen: Tensor | slice) -> Evidence:
    return {name: values[chosen] for name, values in seen.items()}


def far_share(seen: Evidence, engine: Engine) -> float | None:
    """Of the images, those whose style is far from every source's."""
    bank = engine.bank
    return float((seen["distance"] > bank.far_beyond(DISTANCE_STAGE, 1 - TAIL)).float().mean()) if bank else None


def likeness_at_once(embeddings: Tensor, profile: Profile) -> Tensor:
    """Each image's mean cosine to its nearest training images."""
    references = profile.directions.to(embeddings.device)
    return (F.normalize(embeddings, dim=1) @ references.T).topk(min(NEAREST, len(references)), dim=1).values.mean(1)


def likeness(embeddings: Tensor, profile: Profile) -> Tensor:
    return in_chunks(lambda at: likeness_at_once(embeddings[at], profile), len(embeddings))


@dataclass(frozen=True)
class Familiarity:
    likeness: Tensor
    unlike_below: float  # what is low for source validation
    unfamiliar_below: float  # and for this site too, since a new style lowers the likeness of all its images

    @property
    def unfamiliar(self) -> Tensor:
        return self.likeness < self.unfamiliar_below


def familiarity(seen: Evidence, profile: Profile | None) -> Familiarity:
    """Which images are unlike the training data in content, and not only in style. Without a profile, none."""
    if profile is None:
        return Familiarity(torch.zeros(len(seen["plain"])), -1.0, -1.0)
    site, source = (likeness(own["embedding"], profile) for own in (seen, profile.validation))
    both = torch.cat([site, source.quantile(torch.tensor([0.25, 0.5, 0.75]))])  # so that one image has a limit too
    usual, deviation = both.median(), DEVIATION_PER_MAD * (both - both.median()).abs().median()
    low = float(source.quantile(TAIL))
    return Familiarity(site, low, min(low, float(usual - DEVIATIONS * deviation)))
