"""Logistic regression on fixed embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from styledg.runtime.errors import warn

MOST_STEPS = 2000  # of L-BFGS
TOLERANCE = 1e-5  # on the gradient of the mean loss
ROUGH_TOLERANCE = 1e-4  # for the fits that only compare penalties or views


@dataclass(frozen=True)
class Examples:
    """Weighted, labelled embeddings. Indexing picks rows, and `+` joins two sets."""

    embeddings: Tensor  # (N, C)
    labels: Tensor  # (N,)
    weights: Tensor  # (N,)
    sources: Tensor  # (N,)

    def __getitem__(self, rows: Tensor) -> "Examples":
        return Examples(self.embeddings[rows], self.labels[rows], self.weights[rows], self.sources[rows])

    def __add__(self, other: "Examples") -> "Examples":
        return Examples(
            torch.cat([self.embeddings, other.embeddings]),
            torch.cat([self.labels, other.labels]),
            torch.cat([self.weights, other.weights]),
            torch.cat([self.sources, other.sources]),
        )

    def with_views(self, rows: Tensor, views: Sequence[Tensor]) -> "Examples":
        """Add other embeddings of the images in `rows`. An image shares its weight evenly with its views."""
        shared_weights = self.weights[rows] / (1 + len(views))
        examples = replace(self, weights=self.weights.index_copy(0, rows, shared_weights))
        viewed = examples[rows]
        for view in views:
            examples += replace(viewed, embeddings=view)
        return examples


@dataclass(frozen=True)
class Head:
    weight: Tensor  # (K, C)
    bias: Tensor  # (K,)

    def hits(self, examples: Examples) -> Tensor:
        """Return what each example adds to the weighted accuracy."""
        logits = examples.embeddings @ self.weight.T + self.bias
        correct = logits.argmax(1) == examples.labels
        return correct * examples.weights / examples.weights.sum()

    def accuracy(self, examples: Examples) -> float:
        return float(self.hits(examples).sum())


def fit_path(
    examples: Examples, classes: int, penalties: tuple[float, ...], tolerance: float = TOLERANCE
) -> list[Head]:
    """Return the optimum for each penalty in turn, found by L-BFGS from the one before. The bias has no penalty."""
    from scipy.optimize import minimize

    # The fit sees centred embeddings, divided by their root mean square length.
    centre = examples.embeddings.mean(0)
    length = (examples.embeddings.norm() / len(examples.labels) ** 0.5).clamp_min(1e-12)
    x = (examples.embeddings - centre).div_(length)
    total_weight = float(examples.weights.sum())
    shares = examples.weights / total_weight
    rows = torch.arange(len(x))

    def unflatten(flat: np.ndarray) -> tuple[Tensor, Tensor]:
        """SciPy's vector holds a (K, C + 1) matrix: the weight, then the bias as the last column."""
        matrix = torch.from_numpy(flat).view(classes, -1)
        return matrix[:, :-1], matrix[:, -1]

    def loss_and_gradient(flat: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        weight, bias = unflatten(flat)
        strength = penalty / total_weight
        log_probs = torch.addmm(bias.float(), x, weight.float().T).double().log_softmax(1)
        cross_entropy = -(shares * log_probs[rows, examples.labels]).sum()
        loss = cross_entropy + strength * weight.square().sum() / 2

        # The gradient by the logits is each example's share times (probabilities - one-hot label).
        residual = log_probs.exp_()
        residual[rows, examples.labels] -= 1
        residual *= shares[:, None]
        weight_gradient = residual.float().T @ x + strength * weight
        bias_gradient = residual.sum(0)
        gradient = torch.cat([weight_gradient, bias_gradient[:, None]], 1)
        return float(loss), gradient.numpy().ravel()

    flat = np.zeros(classes * (x.shape[1] + 1))
    heads = []
    for penalty in penalties:
        options = {"maxiter": MOST_STEPS, "gtol": tolerance, "ftol": 0}
        with threadpool_limits(1, "blas"):  # SciPy's idle threads would spin against PyTorch's
            result = minimize(loss_and_gradient, flat, args=(penalty,), method="L-BFGS-B", jac=True, options=options)
        if result.nit >= MOST_STEPS:
            warn(f"the head did not converge in {MOST_STEPS} steps at penalty {penalty:g}; try a larger probe_penalty")
        flat = result.x
        # The head takes embeddings as they come, so the centring and scaling move into it.
        weight, bias = unflatten(flat)
        weight = weight.float() / length
        heads.append(Head(weight, bias.float() - weight @ centre))
    return heads


def rough_head(examples: Examples, classes: int, penalty: float) -> Head:
    return fit_path(examples, classes, (penalty,), ROUGH_TOLERANCE)[0]
