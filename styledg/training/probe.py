"""A linear head on fixed embeddings: logistic regression that chooses its own penalty, and the views it learns from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from styledg import hooks
from styledg.data.batches import VARIATIONS, in_turns
from styledg.models import Classifier
from styledg.runtime import devices
from styledg.runtime.errors import warn
from styledg.runtime.runs import Record
from styledg.training.labelled import Labelled
from styledg.training.stage_cache import EMBEDDING, embedding_of

# The weight of |W|^2 / 2 against the summed loss, for embeddings of unit length. From strong to weak.
PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
MOST_FOLDS = 4  # more sources than this are left out in groups
MOST_STEPS = 2000
TOLERANCE = 1e-5  # on the gradient of the mean loss
ROUGH_TOLERANCE = 1e-4  # for the fits that only compare penalties or views
USUAL_PENALTY = 0.1  # for those that compare views, and where nothing speaks for another
VIEWED = 800  # images of a fold that are also seen varied, each view being another pass
FEW = 2000  # training images; with more, from several sources, views are not worth their passes at test time
VIEW_COST = 0.2  # of the accuracy above chance; a view that costs more hides the class
VIEW_GAIN = 0.01  # on a held-out source, for which views are averaged at test time


@dataclass(frozen=True)
class Examples:
    embeddings: Tensor  # (N, C)
    labels: Tensor  # (N,)
    weights: Tensor  # (N,)
    sources: Tensor  # (N,)

    def __getitem__(self, rows: Tensor) -> "Examples":
        return Examples(*(column[rows] for column in vars(self).values()))

    def __add__(self, other: "Examples") -> "Examples":
        return Examples(*map(torch.cat, zip(vars(self).values(), vars(other).values())))

    def with_views(self, rows: Tensor, views: Sequence[Tensor]) -> "Examples":
        """`views` are other embeddings of the images in `rows`, which share their weights with them."""
        whole = replace(self, weights=self.weights.index_copy(0, rows, self.weights[rows] / (1 + len(views))))
        return sum((replace(whole[rows], embeddings=view) for view in views), whole)


@dataclass(frozen=True)
class Head:
    weight: Tensor  # (K, C)
    bias: Tensor

    def hits(self, examples: Examples) -> Tensor:
        """What each example adds to the weighted accuracy."""
        right = (examples.embeddings @ self.weight.T + self.bias).argmax(1) == examples.labels
        return right * examples.weights / examples.weights.sum()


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


def _held_out(examples: Examples) -> list[Tensor]:
    """Masks of the sources that are left out in turn. None with one source."""
    fold = examples.sources % MOST_FOLDS
    return [fold == k for k in fold.unique()] if fold.any() else []


def choose_penalty(examples: Examples, validation: Examples, classes: int) -> tuple[float, list[float]]:
    """The best of PENALTIES on a source that the fit has not seen, and each one's accuracy there.

    Validation images share the sources' looks, so they cannot show overfitting to those. They decide only where there
    is one source, and then only against the usual penalty, by more than a standard error.
    """
    trials = [(examples[~left], examples[left]) for left in _held_out(examples)] or [(examples, validation)]
    paths = [(fit_path(fitted, classes, PENALTIES, ROUGH_TOLERANCE), left) for fitted, left in trials]
    means = np.mean([[float(head.hits(left).sum()) for head in heads] for heads, left in paths], 0)
    error = (means.max() * max(0, 1 - means.max()) / len(validation.labels)) ** 0.5
    usual = len(trials) == 1 and means[PENALTIES.index(USUAL_PENALTY)] >= means.max() - error
    return USUAL_PENALTY if usual else PENALTIES[int(means.argmax())], means.tolist()


def _examples(data: Labelled) -> Examples:
    assert data.cache
    return Examples(
        data.cache.shelf(EMBEDDING).read(data.images), data.labels.cpu(), data.weights(data.labels), data.domains
    )


def _viewed(data: Labelled, count: int) -> tuple[Tensor, dict[str, Tensor]]:
    """Rows that are spread over sources and classes, alike in every fold, and their embeddings by view."""
    assert data.cache
    shuffled = sorted(enumerate(data.images), key=lambda pair: pair[1].content)
    rows, images = zip(*in_turns(shuffled, lambda pair: (pair[1].domain, pair[1].label))[:count])
    data.cache.fill(list(map(embedding_of, VARIATIONS)), images)
    return torch.tensor(rows), {view: data.cache.shelf(embedding_of(view)).read(images) for view in VARIATIONS}


def hides_the_class(plain: Examples, view: Tensor, held: Examples, held_view: Tensor, classes: int) -> bool:
    """Whether a head that has seen the view is clearly worse on it than a plain head is on plain images."""
    both = plain + replace(plain, embeddings=view)
    before, after = (fit_path(own, classes, (USUAL_PENALTY,), ROUGH_TOLERANCE)[0] for own in (plain, both))
    loss = before.hits(held) - after.hits(replace(held, embeddings=held_view))
    return float(loss.sum()) > max(2 * float(loss.norm()), VIEW_COST * (float(before.hits(held).sum()) - 1 / classes))


def averaging_pays(examples: Examples, plain: Examples, views: Sequence[Tensor], classes: int, penalty: float) -> bool:
    """On each source that a head has not seen. One source cannot show a change of look, so there it is assumed."""
    averaged, gains = replace(plain, embeddings=torch.stack([plain.embeddings, *views]).mean(0)), []
    for left, own in zip(_held_out(examples), _held_out(plain)):
        (head,) = fit_path(examples[~left], classes, (penalty,), ROUGH_TOLERANCE)
        gains.append(float((head.hits(averaged[own]) - head.hits(plain[own])).sum()))
    return not gains or sum(gains) / len(gains) >= VIEW_GAIN


def fit_head(
    model: Classifier, train: Labelled, val: Labelled, penalty: float | None, vary: bool
) -> tuple[Record, Examples, Examples]:
    """Gives the model its head. Returns how that was chosen, what it was fitted on, and the validation examples."""
    plain, held, classes = _examples(train), _examples(val), model.fc.out_features
    rows, views = torch.arange(0), dict[str, Tensor]()
    held_rows, held_views = rows, views
    if vary:
        (rows, views), (held_rows, held_views) = _viewed(train, VIEWED * 4 // 5), _viewed(val, VIEWED // 5)
        views = {
            k: v
            for k, v in views.items()
            if not hides_the_class(plain[rows], v, held[held_rows], held_views[k], classes)
        }
        print(f"  views that keep the classes apart in source validation: {', '.join(views) or 'none'}")
    examples, chosen_on, scores = plain.with_views(rows, list(views.values())), "the recipe", list[float]()
    if penalty is None:
        penalty, scores = choose_penalty(examples, held, classes)
        chosen_on = "held-out sources" if train.domains.any() else "source validation"
    set_head(model, examples, penalty)
    print(f"  head fitted with penalty {penalty:g}, chosen by {chosen_on}")
    few = len(train.images) <= FEW or not train.domains.any()
    averaged = views and few and averaging_pays(examples, plain[rows], list(views.values()), classes, penalty)
    found = {"penalty": penalty, "chosen_on": chosen_on, "accuracy_by_penalty": dict(zip(map(str, PENALTIES), scores))}
    return (
        found | {"views": list(views), "averaged_views": list(views) if averaged else []},
        examples,
        held.with_views(held_rows, [held_views[view] for view in views]),
    )


def set_head(model: Classifier, examples: Examples, penalty: float) -> None:
    model.fc.load_state_dict(vars(fit_path(examples, model.fc.out_features, (penalty,))[0]))


def refit_under(
    method: hooks.Method, model: Classifier, train: Labelled, examples: Examples, penalty: float, *feeding: Any
) -> Examples:
    """Fit the head again, also on what it gets while the method acts, with the weights that its loss gives that.

    `feeding` is the batch size, then the augmentation.
    """
    assert train.cache
    embeddings: list[Tensor] = []
    terms: list[tuple[Tensor, Tensor, Tensor]] = []

    def criterion(logits: Tensor, labels: Tensor) -> Tensor:
        """Stands in for a term of the loss, whose gradient is then that term's weight, such as Mixup's lambda."""
        terms.append((embeddings[-1].cpu(), labels.cpu(), torch.zeros((), requires_grad=True)))
        return terms[-1][2]

    handle = model.fc.register_forward_pre_hook(lambda head, inputs: embeddings.append(inputs[0].detach()))
    method.attach(model.train())
    order = torch.randperm(len(train.images))
    batches = train.inputs(model, order, *feeding)
    for (x, labels), rows in zip(batches, order.split(feeding[0])):
        method.domains = train.domains[rows]
        with devices.autocast(x.device, train.cache.precision):
            method.loss(model, x, labels, criterion).backward()
        for z, y, term in terms:
            examples += Examples(z, y, train.weights(y) * float(term.grad or 0), method.domains)
        embeddings.clear()
        terms.clear()
    method.remove()
    handle.remove()
    set_head(model.eval(), examples := replace(examples, weights=examples.weights / 2), penalty)
    return examples
