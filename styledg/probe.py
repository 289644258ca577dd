"""A linear head on fixed embeddings: logistic regression, fitted to convergence, that chooses its own penalty."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from styledg import devices, hooks
from styledg.errors import warn
from styledg.frozen import EMBEDDING, Labelled
from styledg.models import Classifier
from styledg.runs import Record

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
    from scipy.optimize import minimize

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


def _examples(data: Labelled) -> Examples:
    assert data.cache
    return Examples(data.cache.shelf(EMBEDDING).read(data.images), data.labels.cpu(), data.weights(data.labels))


def fit_head(model: Classifier, train: Labelled, val: Labelled, penalty: float | None) -> Record:
    """Gives the model its head, and returns how that was chosen."""
    examples, classes, chosen_on, scores = _examples(train), model.fc.out_features, "the recipe", list[float]()
    if penalty is None:
        penalty, scores = choose_penalty(examples, train.domains, _examples(val), classes)
        chosen_on = "held-out sources" if train.domains.any() else "source validation"
    _set_head(model, fit_path(examples, classes, (penalty,))[0])
    print(f"  head fitted with penalty {penalty:g}, chosen by {chosen_on}", flush=True)
    return {"penalty": penalty, "chosen_on": chosen_on, "accuracy_by_penalty": dict(zip(map(str, PENALTIES), scores))}


def _set_head(model: Classifier, head: Head) -> None:
    model.fc.load_state_dict({"weight": head.weight, "bias": head.bias})


def refit_under(
    method: hooks.Method, model: Classifier, train: Labelled, penalty: float, batch_size: int, *augmentation: float
) -> None:
    """Fit the head again, also on what it gets while the method acts, with the weights that its loss gives that."""
    assert train.cache
    embeddings: list[Tensor] = []
    terms: list[tuple[Tensor, Tensor, Tensor]] = []
    drawn = [_examples(train)]

    def criterion(logits: Tensor, labels: Tensor) -> Tensor:
        """Stands in for a term of the loss, whose gradient is then that term's weight, such as Mixup's lambda."""
        terms.append((embeddings[-1].cpu(), labels.cpu(), torch.zeros((), requires_grad=True)))
        return terms[-1][2]

    handle = model.fc.register_forward_pre_hook(lambda head, inputs: embeddings.append(inputs[0].detach()))
    method.attach(model.train())
    order = torch.randperm(len(train.images))
    batches = train.inputs(model, order, batch_size, *augmentation)
    for (x, labels), rows in zip(batches, order.split(batch_size)):
        method.domains = train.domains[rows]
        with devices.autocast(x.device, train.cache.precision):
            method.loss(model, x, labels, criterion).backward()
        drawn += [Examples(e, y, train.weights(y) * float(term.grad or 0)) for e, y, term in terms]
        embeddings.clear()
        terms.clear()
    method.remove()
    handle.remove()
    both = Examples(*(torch.cat(column) for column in zip(*(vars(part).values() for part in drawn))))
    _set_head(model.eval(), fit_path(replace(both, weights=both.weights / 2), model.fc.out_features, (penalty,))[0])
