"""A linear head on fixed embeddings: logistic regression, fitted to convergence, that chooses its own penalty."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits
from torch import Tensor

from plumbing.errors import warn

# The weight of |W|^2 / 2 against the summed loss, for embeddings of unit length. From strong to weak.
PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
MOST_FOLDS = 4  # more sources than this are left out in groups
MOST_STEPS = 2000
TOLERANCE = 1e-5  # on the gradient of the mean loss
ROUGH_TOLERANCE = 1e-4  # for the fits that only compare penalties


@dataclass(frozen=True)
class Examples:
    embeddings: Tensor  # (N, C)
    labels: Tensor  # (N,)
    weights: Tensor  # (N,)

    def __getitem__(self, rows: Tensor) -> "Examples":
        return Examples(self.embeddings[rows], self.labels[rows], self.weights[rows])


@dataclass(frozen=True)
class Head:
    weight: Tensor  # (K, C)
    bias: Tensor

    def accuracy(self, examples: Examples) -> float:
        right = (examples.embeddings @ self.weight.T + self.bias).argmax(1) == examples.labels
        return float(examples.weights[right].sum() / examples.weights.sum())


def fit_path(
    examples: Examples, classes: int, penalties: tuple[float, ...], tolerance: float = TOLERANCE
) -> list[Head]:
    """The optimum for each penalty in turn, by L-BFGS from the one before. The bias has no penalty."""
    centre = examples.embeddings.mean(0)
    length = (examples.embeddings.norm() / len(examples.labels) ** 0.5).clamp_min(1e-12)  # root mean square
    x = (examples.embeddings - centre).div_(length)
    total = float(examples.weights.sum())
    shares, rows = examples.weights / total, torch.arange(len(x))

    def loss_and_gradient(flat: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        both = torch.from_numpy(flat).view(classes, -1)
        weight, bias = both[:, :-1], both[:, -1]
        log_p = torch.addmm(bias.float(), x, weight.float().T).double().log_softmax(1)
        loss = -(shares * log_p[rows, examples.labels]).sum() + penalty / total * weight.square().sum() / 2
        residual = log_p.exp_()
        residual[rows, examples.labels] -= 1
        residual *= shares[:, None]
        gradient = torch.cat([residual.float().T @ x + penalty / total * weight, residual.sum(0)[:, None]], 1)
        return float(loss), gradient.numpy().ravel()

    flat, heads = np.zeros(classes * (x.shape[1] + 1)), []
    for penalty in penalties:
        options = {"maxiter": MOST_STEPS, "gtol": tolerance, "ftol": 0}
        with threadpool_limits(1, "blas"):  # SciPy's idle threads would spin against PyTorch's
            result = minimize(loss_and_gradient, flat, (penalty,), "L-BFGS-B", jac=True, options=options)
        if result.nit >= MOST_STEPS:
            warn(f"the head did not converge in {MOST_STEPS} steps at penalty {penalty:g}; try a larger probe_penalty")
        flat = result.x
        both = torch.from_numpy(flat).view(classes, -1).float()
        weight = both[:, :-1] / length
        heads.append(Head(weight, both[:, -1] - weight @ centre))
    return heads


def choose_penalty(
    examples: Examples, sources: Tensor, validation: Examples, classes: int
) -> tuple[float, list[float]]:
    """The best of PENALTIES on a source that the fit has not seen, and each one's accuracy there.

    Validation images share the sources' looks, so they cannot show overfitting to those. They decide only where there
    is one source. A tie goes to the stronger penalty.
    """
    fold = sources % MOST_FOLDS
    trials = [(examples[fold != k], examples[fold == k]) for k in fold.unique()] if fold.any() else []
    scores = [
        [head.accuracy(held_out) for head in fit_path(fitted, classes, PENALTIES, ROUGH_TOLERANCE)]
        for fitted, held_out in trials or [(examples, validation)]
    ]
    means = np.mean(scores, 0)
    return PENALTIES[int(means.argmax())], means.tolist()
