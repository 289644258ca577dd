"""InPer's HoPer, and the other modes that keep a bank of prototypes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from styledg.adapt import metrics
from styledg.adapt.engine import Engine
from styledg.adapt.protocol import Limit, Method, Outputs, Stage, host, prediction
from styledg.adapt.restyling import Restyles
from styledg.adapt.views import Views
from styledg.hooks import NotNegative, Ratio, Share
from styledg.runtime.settings import Count


def homeoscore(p: np.ndarray, perturbed: np.ndarray) -> np.ndarray:
    """InPer Eq. 9: the Euclidean distance between the two predictions of each image."""
    return np.linalg.norm(p - perturbed, axis=-1)


def unit(vectors: np.ndarray) -> np.ndarray:
    """Scale vectors to length 1 along the last axis."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.maximum(lengths, 1e-12)


class _Entry(NamedTuple):
    entropy: float
    direction: np.ndarray  # (C,), of length 1


class Prototypes:
    """The memory bank behind HoPer and T3A. Its size is fixed, however long the stream."""

    def __init__(self, head: np.ndarray, capacity: int) -> None:
        """Each class starts from its row of `head` (K, C), which is the first to go once the class is full."""
        self.capacity = capacity
        rows = unit(head.astype(np.float64))
        self.entries = [[_Entry(np.inf, row)] for row in rows]  # A list for each class.
        self.totals = rows.copy()  # The sum of each class's entries.
        self.directions = rows.copy()  # The direction of each class's mean, which is all that a cosine needs.

    def predict(self, features: np.ndarray) -> np.ndarray:
        """InPer Eq. 11: the softmax of one image's cosines to the class means."""
        direction = unit(features.astype(np.float64))
        cosines = np.einsum("kc,c->k", self.directions, direction)
        scores = np.exp(cosines)
        return scores / scores.sum()

    def admit(self, features: np.ndarray, label: int, entropy: float) -> None:
        """InPer Eq. 10, for an image that passed the filter. A full class gives up its entry of highest entropy."""
        direction = unit(features.astype(np.float64))
        entries = self.entries[label]
        entries.append(_Entry(entropy, direction))
        self.totals[label] += direction
        if len(entries) > self.capacity:
            # Among equal entropies, the newest entry goes.
            worst = max(range(len(entries)), key=lambda index: (entries[index].entropy, index))
            removed = entries.pop(worst)
            self.totals[label] -= removed.direction
        self.directions[label] = unit(self.totals[label])


@dataclass
class T3A(Method):
    """T3A on HoPer's bank: prototypes of plain features, with no filter. The other bank methods build on it."""

    capacity: Count = 100  # Each class keeps so many entries, those of lowest entropy.
    entropy_limit: Limit = None  # InPer's beta, in nats. Entries above it are not admitted.

    adapts = True

    def start(self, engine: Engine) -> None:
        super().start(engine)
        self.prototypes = Prototypes(host(engine.trained.fc.weight), self.capacity)

    def __call__(self, views: Views) -> Outputs:
        features = host(views.features())
        return self.classify(queries=features, entries=features, pseudo=host(views.probs()))

    def query(self, views: Views) -> Tensor:
        """The features that are compared with the prototypes."""
        return views.features()

    def frozen(self, views: Views) -> Tensor:
        queries = F.normalize(self.query(views), dim=1)
        directions = queries.new_tensor(self.prototypes.directions)
        return (queries @ directions.T).softmax(1)

    def classify(
        self, queries: np.ndarray, entries: np.ndarray, pseudo: np.ndarray, stable: np.ndarray | bool = True
    ) -> Outputs:
        """Predict each image from its query, and then admit its entry if it is `stable`.

        InPer Eq. 10 admits an image only after it is predicted. This goes image by image, so the batch size cannot
        matter. `pseudo` (B, K) are the probabilities that give each entry its class and its entropy.
        """
        pseudo_labels = pseudo.argmax(1)
        entropies = metrics.entropy(pseudo)
        entropy_limit = np.inf if self.entropy_limit is None else self.entropy_limit
        admitted = stable & (entropies <= entropy_limit)
        probs = np.empty_like(pseudo)
        for image in range(len(queries)):
            probs[image] = self.prototypes.predict(queries[image])
            if admitted[image]:
                self.prototypes.admit(entries[image], pseudo_labels[image], entropies[image])
        return prediction(probs, pseudo_label=pseudo_labels, pseudo_entropy=entropies, admitted=admitted)


@dataclass
class UnfilteredHoPer(T3A):
    """InPer section 3.3: prototypes of perturbed features. Every image is admitted."""

    stage: Stage = 0
    lam: Share = 0.5
    patch_ratio: Ratio = 0.25

    needs_maps = True

    def start(self, engine: Engine) -> None:
        super().start(engine)
        engine.trained.review_mask(engine.image_size, "HoPer")

    def stable(self, agreed: np.ndarray, score: np.ndarray) -> np.ndarray | bool:
        """Which images may enter the bank, given whether both passes agree on their class, and their HomeoScores."""
        return True

    def __call__(self, views: Views) -> Outputs:
        perturbed = views.perturbed_features(self.stage, self.lam, self.patch_ratio)
        plain_probs = host(views.probs())
        perturbed_probs = host(views.probs(perturbed))
        agreed = plain_probs.argmax(1) == perturbed_probs.argmax(1)
        score = homeoscore(plain_probs, perturbed_probs)
        outputs = self.classify(
            queries=host(views.features()),
            entries=host(perturbed),
            pseudo=perturbed_probs,
            stable=self.stable(agreed, score),
        )
        outputs["homeoscore"] = score
        return outputs


@dataclass
class HoPer(UnfilteredHoPer):
    """InPer section 3.3 with the filter of Eq. 10: the perturbation must hardly change an image's prediction."""

    threshold: NotNegative = 0.2  # InPer's alpha, which the HomeoScore has to stay under.

    def stable(self, agreed: np.ndarray, score: np.ndarray) -> np.ndarray:
        return agreed & (score < self.threshold)


@dataclass
class StyleT3A(T3A, Restyles):
    """Ours: prototypes of the mean restyled features, admitted when the plain and all restyled views agree."""

    def query(self, views: Views) -> Tensor:
        return views.restyled_features(self.how).mean(1)

    def stable(self, agreed: np.ndarray, score: np.ndarray) -> np.ndarray:
        """Which images may enter the bank, given whether all views agree on their class, and their HomeoScores."""
        return agreed

    def __call__(self, views: Views) -> Outputs:
        features = views.restyled_features(self.how)  # (B, sources, C)
        plain_probs = host(views.probs())
        source_probs = host(views.probs(features))  # (B, sources, K)
        mean_features = host(features.mean(1))
        mean_probs = source_probs.mean(1)

        plain_class = plain_probs.argmax(1)
        agreed = (source_probs.argmax(2) == plain_class[:, None]).all(1)
        score = homeoscore(plain_probs, mean_probs)
        outputs = self.classify(
            queries=mean_features,
            entries=mean_features,
            pseudo=mean_probs,
            stable=self.stable(agreed, score),
        )
        outputs["homeoscore"] = score
        outputs["source_probs"] = source_probs
        return outputs


@dataclass
class StyleHoPer(StyleT3A):
    """Restyling stands in for HoPer's perturbation in the HomeoScore."""

    threshold: NotNegative = 0.2

    def stable(self, agreed: np.ndarray, score: np.ndarray) -> np.ndarray:
        return agreed & (score < self.threshold)
