"""InPer's HoPer, and the other modes that keep a bank of prototypes."""

from dataclasses import dataclass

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
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


class Prototypes:
    """The memory bank behind HoPer and T3A. Its size is fixed, however long the stream."""

    def __init__(self, head: np.ndarray, capacity: int) -> None:
        """Each class starts from its row of `head` (K, C), which is the first to go once the class is full."""
        self.capacity = capacity
        self.totals = unit(head.astype(np.float64))
        self.directions = self.totals.copy()  # of the class means, which is all that a cosine needs
        self.entries = [[(np.inf, row.copy())] for row in self.totals]  # per class: (entropy, unit vector)

    def predict(self, features: np.ndarray) -> np.ndarray:
        """InPer Eq. 11: the softmax of one image's cosines to the class means."""
        scores = np.exp(np.einsum("kc,c->k", self.directions, unit(features.astype(np.float64))))
        return scores / scores.sum()

    def admit(self, features: np.ndarray, label: int, entropy: float) -> None:
        """InPer Eq. 10, for an image that passed the filter. A full class gives up its entry of highest entropy."""
        entries = self.entries[label]
        entries.append((entropy, unit(features.astype(np.float64))))
        self.totals[label] += entries[-1][1]
        if len(entries) > self.capacity:
            worst = max(range(len(entries)), key=lambda index: (entries[index][0], index))
            self.totals[label] -= entries.pop(worst)[1]
        self.directions[label] = unit(self.totals[label])


@dataclass
class T3A(Method):
    """T3A on HoPer's bank: prototypes of plain features, with no filter. The other bank methods build on it."""

    capacity: Count = 100  # entries per class, those of lowest entropy
    entropy_limit: Limit = None  # InPer's beta, in nats: entries above it are not admitted

    adapts = True

    def start(self, engine: Engine) -> None:
        super().start(engine)
        self.prototypes = Prototypes(host(engine.trained.fc.weight), self.capacity)

    def __call__(self, views: Views) -> Outputs:
        features = host(views.features())
        return self.classify(features, features, host(views.probs()))

    def query(self, views: Views) -> Tensor:
        return views.features()

    def frozen(self, views: Views) -> Tensor:
        query = F.normalize(self.query(views), dim=1)
        return (query @ query.new_tensor(self.prototypes.directions).T).softmax(1)

    def classify(
        self, queries: np.ndarray, entries: np.ndarray, pseudo: np.ndarray, stable: np.ndarray | bool = True
    ) -> Outputs:
        """InPer Eq. 10 admits an image only after it is predicted; image by image, the batch size cannot matter."""
        labels, entropies = pseudo.argmax(1), metrics.entropy(pseudo)
        admitted = stable & (entropies <= (np.inf if self.entropy_limit is None else self.entropy_limit))
        probs = np.empty_like(pseudo)
        for image in range(len(queries)):
            probs[image] = self.prototypes.predict(queries[image])
            if admitted[image]:
                self.prototypes.admit(entries[image], labels[image], entropies[image])
        return prediction(probs, pseudo_label=labels, pseudo_entropy=entropies, admitted=admitted)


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
        return True

    def __call__(self, views: Views) -> Outputs:
        perturbed = views.perturbed_features(self.stage, self.lam, self.patch_ratio)
        p, p_perturbed = host(views.probs()), host(views.probs(perturbed))
        stable = self.stable(p.argmax(1) == p_perturbed.argmax(1), score := homeoscore(p, p_perturbed))
        return self.classify(host(views.features()), host(perturbed), p_perturbed, stable) | {"homeoscore": score}


@dataclass
class HoPer(UnfilteredHoPer):
    threshold: NotNegative = 0.2  # on the HomeoScore: InPer's alpha

    def stable(self, agreed: np.ndarray, score: np.ndarray) -> np.ndarray:
        return agreed & (score < self.threshold)


@dataclass
class StyleT3A(T3A, Restyles):
    """Ours: prototypes of the mean restyled features, admitted when the plain and all restyled views agree."""

    def query(self, views: Views) -> Tensor:
        return views.restyled_features(self.how).mean(1)

    def stable(self, agreed: np.ndarray, score: np.ndarray) -> np.ndarray:
        return agreed

    def __call__(self, views: Views) -> Outputs:
        features = views.restyled_features(self.how)
        p, restyled, mean = host(views.probs()), host(views.probs(features)), host(features.mean(1))
        score = homeoscore(p, restyled.mean(1))
        stable = self.stable((restyled.argmax(2) == p.argmax(1)[:, None]).all(1), score)
        return self.classify(mean, mean, restyled.mean(1), stable) | {"homeoscore": score, "source_probs": restyled}


@dataclass
class StyleHoPer(StyleT3A):
    """Restyling stands in for HoPer's perturbation in the HomeoScore."""

    threshold: NotNegative = 0.2

    def stable(self, agreed: np.ndarray, score: np.ndarray) -> np.ndarray:
        return agreed & (score < self.threshold)
