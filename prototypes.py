"""The memory bank of class prototypes behind HoPer and T3A. Its size is fixed, however long the stream."""

import numpy as np
from scipy.special import softmax

import plumbing  # noqa: F401 (makes the released names of moved modules resolve)


def homeoscore(p: np.ndarray, perturbed: np.ndarray) -> np.ndarray:
    """InPer Eq. 9: the Euclidean distance between the two predictions of each image."""
    return np.linalg.norm(p - perturbed, axis=-1)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


class Prototypes:
    def __init__(self, head: np.ndarray, capacity: int) -> None:
        """Each class starts from its row of `head` (K, C), which is the first to go once the class is full."""
        self.capacity = capacity
        self.totals = unit(head.astype(np.float64))
        self.directions = self.totals.copy()  # of the class means, which is all that a cosine needs
        self.entries = [[(np.inf, row.copy())] for row in self.totals]  # per class: (entropy, unit vector)

    def predict(self, features: np.ndarray) -> np.ndarray:
        """InPer Eq. 11: the softmax of one image's cosines to the class means."""
        return softmax(np.einsum("kc,c->k", self.directions, unit(features.astype(np.float64))))

    def admit(self, features: np.ndarray, label: int, entropy: float) -> None:
        """InPer Eq. 10, for an image that passed the filter. A full class gives up its entry of highest entropy."""
        entries = self.entries[label]
        entries.append((entropy, unit(features.astype(np.float64))))
        self.totals[label] += entries[-1][1]
        if len(entries) > self.capacity:
            worst = max(range(len(entries)), key=lambda index: (entries[index][0], index))
            self.totals[label] -= entries.pop(worst)[1]
        self.directions[label] = unit(self.totals[label])
