"""What a run keeps of its source images, to compare a new site with them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from styledg.runtime import migrate, runs


@dataclass(frozen=True, eq=False)
class Profile:
    class_counts: Tensor  # (K,), of the training images
    references: Tensor  # (M, C): embeddings of training images
    validation: dict[str, Tensor]  # as evidence.Look gives it
    labels: Tensor  # of the validation images
    power: float = 1.0  # to which the head's probabilities are raised, which calibrates them there
    unseen: bool = True  # the model has not learnt from the validation images; of an adopted one, nobody knows

    @cached_property
    def directions(self) -> Tensor:
        return F.normalize(self.references.float(), dim=1)


def load_profile(folder: Path, extract: str) -> Profile | None:
    if not (folder / runs.PROFILE).exists():
        return None
    content = runs.read_bound(folder / runs.PROFILE, ["class_counts", "references", "validation", "labels"], extract)
    return Profile(**migrate.profile({name: content[name] for name in Profile.__annotations__ if name in content}))
