"""Sites that are made of numbers alone, so that the truth about them is known."""

from dataclasses import dataclass
from functools import cached_property

import common  # noqa: F401 (puts the repository on the path)
import numpy as np
import torch
from scipy.optimize import brentq

from styledg.adapt.site_evidence import STYLES
from styledg.site.evidence import Evidence
from styledg.site.labels.answers import LACKING, UNKNOWN

WIDTH = 64
HEALTHY_IMAGES = 4  # of a patient, on average
ILL_IMAGES = 12
UNSURE_SHARE = 0.1  # of the last class: its least typical images


@dataclass(frozen=True)
class World:
    """Gaussian classes, and a head that knows their centres. Patients have a class and a look of their own."""

    shares: tuple[float, ...] = (0.5, 0.5)
    accuracy: float = 0.85  # of the head, for each class
    patients: str = ""  # where they are named, if images have any: in the `names` or in a `table`
    patient_share: float = 0.5  # of the variance
    unsure: bool = False  # Some images get "cannot tell".
    lacking: float = 0.0  # the share of a class that the model lacks

    @cached_property
    def distance(self) -> float:
        """Of each class's centre from the origin."""
        noise = np.random.default_rng(0).normal(size=(20000, len(self.shares)))
        gaps = noise[:, 1:].max(1) - noise[:, 0]
        return brentq(lambda distance: (gaps < distance).mean() - self.accuracy, -1, 9)

    def site(self, count: int, rng: np.random.Generator, look: float = 0.0) -> tuple[Evidence, np.ndarray]:
        """About `count` new images, and their classes. `look` shifts their features by so many deviations."""
        class_count = len(self.shares)
        classes = rng.choice(class_count, count, p=self.shares)
        classes[rng.random(count) < self.lacking] = LACKING
        sizes = 1 + rng.poisson(np.where(classes, ILL_IMAGES, HEALTHY_IMAGES) - 1) if self.patients else 1
        owners = rng.permutation(np.repeat(np.arange(count), sizes)[:count])
        truth = classes[owners]

        def features() -> torch.Tensor:
            of_patients, of_images = rng.standard_normal((2, count, WIDTH), np.float32)
            values = self.patient_share**0.5 * of_patients[owners] + (1 - self.patient_share) ** 0.5 * of_images
            return torch.tensor(values + look * rng.normal(size=WIDTH)).float()

        embedding = features()
        known = np.flatnonzero(truth != LACKING)
        embedding[known, truth[known]] += self.distance
        arrays = {name: features() for name in STYLES}
        arrays["embedding"] = embedding
        arrays["plain"] = (max(self.distance, 1) * embedding[:, :class_count]).softmax(1)
        arrays["knn_similarity"] = torch.zeros(count)
        arrays["empty"] = torch.zeros(count, dtype=torch.bool)
        arrays["span"] = torch.full((count, 2), torch.nan)
        arrays["fingerprint"] = torch.tensor(rng.integers(256, size=(count, 8, 64), dtype=np.uint8))

        names = [f"{row}.png" for row in range(count)]
        if self.patients == "names":
            names = [f"patient{owner}_{name}" for owner, name in zip(owners, names)]
        groups = dict(zip(names, map(str, owners))) if self.patients == "table" else {}
        pixel_ids = [f"{number:x}" for number in rng.integers(2**62, size=count)]
        class_names = [f"class {number}" for number in range(class_count)]
        return Evidence(arrays, class_names, "plain", "plain", names, pixel_ids, groups, list(range(count))), truth

    def told(self, evidence: Evidence, truth: np.ndarray) -> np.ndarray:
        """What a person answers. The images of which nobody can tell are those that the model gets wrong."""
        last = len(self.shares) - 1
        scores = evidence.arrays["plain"][:, last].numpy()
        is_doubtful = (truth == last) & (scores <= np.quantile(scores[truth == last], UNSURE_SHARE))
        return np.where(is_doubtful & self.unsure, UNKNOWN, truth)
