"""A linear head on fixed embeddings: logistic regression that chooses its own penalty, and the views it learns from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from styledg import hooks
from styledg.data.batches import in_turns
from styledg.data.views import AVERAGED, VARIATIONS
from styledg.models import Classifier
from styledg.runtime import devices
from styledg.runtime.errors import warn
from styledg.runtime.runs import Record
from styledg.training.labelled import Labelled
from styledg.training.stage_cache import EMBEDDING, embedding_of

# The weight of |W|^2 / 2 against the summed loss, for embeddings of unit length. From strong to weak.
PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
MOST_FOLDS = 4  # more sources than this are left out in groups
MOST_STEPS = 2000  # of L-BFGS
TOLERANCE = 1e-5  # on the gradient of the mean loss
ROUGH_TOLERANCE = 1e-4  # for the fits that only compare penalties or views
USUAL_PENALTY = 0.1  # for the fits that compare views, and where nothing speaks for another
VIEWED = 800  # images of a fold that are also embedded in each view, which costs one more pass per view
FEW_IMAGES = 2000  # with more training images, from several sources, views are not worth their passes at test time
VIEW_COST = 0.2  # a view that costs more than this share of the accuracy above chance hides the class
VIEW_GAIN = 0.01  # views are averaged at test time if that gains this much accuracy on held-out sources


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


@dataclass(frozen=True)
class FittedHead:
    """How a model's head was chosen, and the examples with which it can be fitted again."""

    penalty: float
    record: Record  # for train.json
    train_examples: Examples
    val_examples: Examples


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


def _held_out_masks(examples: Examples) -> list[Tensor]:
    """Return a mask for each source, or group of sources, that is left out in turn. One source gives no masks."""
    folds = examples.sources % MOST_FOLDS
    if not folds.any():
        return []
    return [folds == fold for fold in folds.unique()]


def choose_penalty(examples: Examples, validation: Examples, classes: int) -> tuple[float, list[float]]:
    """Return the best of PENALTIES on a source that the fit has not seen, and each penalty's accuracy there.

    Validation images share the sources' looks, so they cannot show overfitting to those. They decide only where there
    is one source, and then only against the usual penalty, by more than a standard error.
    """
    splits = [(examples[~mask], examples[mask]) for mask in _held_out_masks(examples)]
    if not splits:
        splits = [(examples, validation)]
    accuracies = []  # by split and penalty
    for fitted_on, scored_on in splits:
        heads = fit_path(fitted_on, classes, PENALTIES, ROUGH_TOLERANCE)
        accuracies.append([head.accuracy(scored_on) for head in heads])
    means = np.mean(accuracies, 0)

    if len(splits) == 1:
        best = means.max()
        standard_error = (best * max(0, 1 - best) / len(validation.labels)) ** 0.5
        if means[PENALTIES.index(USUAL_PENALTY)] >= best - standard_error:
            return USUAL_PENALTY, means.tolist()
    return PENALTIES[int(means.argmax())], means.tolist()


def plain_examples(data: Labelled) -> Examples:
    assert data.cache
    embeddings = data.cache.shelf(EMBEDDING).read(data.images)
    return Examples(embeddings, data.labels.cpu(), data.weights(data.labels) * data.site_weights, data.domains)


def _embed_views(data: Labelled, count: int) -> tuple[Tensor, dict[str, Tensor]]:
    """Pick `count` rows that are spread over sources and classes, and return them with their embeddings by view."""
    assert data.cache
    # The order of the digests is as good as random, and alike in every fold.
    shuffled = sorted(range(len(data.images)), key=lambda row: data.images[row].content)
    rows = in_turns(shuffled, lambda row: (data.images[row].domain, data.images[row].label))[:count]
    images = [data.images[row] for row in rows]
    data.cache.fill([embedding_of(view) for view in VARIATIONS], images)
    views = {view: data.cache.shelf(embedding_of(view)).read(images) for view in VARIATIONS}
    return torch.tensor(rows), views


def rough_head(examples: Examples, classes: int, penalty: float) -> Head:
    return fit_path(examples, classes, (penalty,), ROUGH_TOLERANCE)[0]


def hides_the_class(train: Examples, train_view: Tensor, val: Examples, val_view: Tensor, classes: int) -> bool:
    """Say whether a head that has seen the view is clearly worse on it than a plain head is on plain images."""
    plain_head = rough_head(train, classes, USUAL_PENALTY)
    view_head = rough_head(train + replace(train, embeddings=train_view), classes, USUAL_PENALTY)
    lost_hits = plain_head.hits(val) - view_head.hits(replace(val, embeddings=val_view))
    two_standard_errors = 2 * float(lost_hits.norm())
    allowed_cost = VIEW_COST * (plain_head.accuracy(val) - 1 / classes)
    return float(lost_hits.sum()) > max(two_standard_errors, allowed_cost)


def averaging_pays(examples: Examples, plain: Examples, view: Tensor, classes: int, penalty: float) -> bool:
    """Say whether averaging an image with its view gains accuracy on the sources that a head has not seen.

    The heads are fitted on `examples`. `view` has other embeddings of the images in `plain`. One source cannot show a
    change of look, so there the gain is assumed.
    """
    averaged = replace(plain, embeddings=(plain.embeddings + view) / 2)
    gains = []
    for left_out, scored in zip(_held_out_masks(examples), _held_out_masks(plain)):
        head = rough_head(examples[~left_out], classes, penalty)
        gained_hits = head.hits(averaged[scored]) - head.hits(plain[scored])
        gains.append(float(gained_hits.sum()))
    if not gains:
        return True
    return sum(gains) / len(gains) >= VIEW_GAIN


def fit_head(model: Classifier, train: Labelled, val: Labelled, penalty: float | None, use_views: bool) -> FittedHead:
    """Give the model its head. Choose the views that it learns from, and the penalty unless one is passed."""
    classes = model.fc.out_features
    plain_train = plain_examples(train)
    plain_val = plain_examples(val)

    train_rows = torch.arange(0)
    val_rows = torch.arange(0)
    train_views: dict[str, Tensor] = {}
    val_views: dict[str, Tensor] = {}
    if use_views:
        train_rows, train_views = _embed_views(train, VIEWED * 4 // 5)
        val_rows, val_views = _embed_views(val, VIEWED // 5)
        viewed_train = plain_train[train_rows]
        viewed_val = plain_val[val_rows]
        for view in VARIATIONS:
            if hides_the_class(viewed_train, train_views[view], viewed_val, val_views[view], classes):
                del train_views[view]
                del val_views[view]
        print(f"  views that keep the classes apart in source validation: {', '.join(train_views) or 'none'}")
    view_embeddings = list(train_views.values())
    train_examples = plain_train.with_views(train_rows, view_embeddings)
    val_examples = plain_val.with_views(val_rows, list(val_views.values()))

    several_sources = bool(train.domains.any())
    chosen_on = "the recipe"
    accuracies: list[float] = []
    if penalty is None:
        penalty, accuracies = choose_penalty(train_examples, plain_val, classes)
        chosen_on = "held-out sources" if several_sources else "source validation"
    set_head(model, train_examples, penalty)
    print(f"  head fitted with penalty {penalty:g}, chosen by {chosen_on}")

    average_views = False
    if AVERAGED in train_views and (len(train.images) <= FEW_IMAGES or not several_sources):
        viewed = plain_train[train_rows]
        average_views = averaging_pays(train_examples, viewed, train_views[AVERAGED], classes, penalty)
    record = {
        "penalty": penalty,
        "chosen_on": chosen_on,
        "accuracy_by_penalty": {str(tried): accuracy for tried, accuracy in zip(PENALTIES, accuracies)},
        "views": list(train_views),
        "averaged_views": [AVERAGED] if average_views else [],
    }
    return FittedHead(penalty, record, train_examples, val_examples)


def set_head(model: Classifier, examples: Examples, penalty: float) -> None:
    """Fit a head to convergence, and load it into the model."""
    head = fit_path(examples, model.fc.out_features, (penalty,))[0]
    model.fc.load_state_dict({"weight": head.weight, "bias": head.bias})


def refit_under(
    method: hooks.Method,
    model: Classifier,
    train: Labelled,
    examples: Examples,
    penalty: float,
    batch_size: int,
    flip: float,
    crop: float,
) -> Examples:
    """Fit the head again, also on the embeddings that it gets in one pass with the method and the augmentation.

    Each of those has the weight that the method's loss gives it. Return all the examples of this fit.
    """
    assert train.cache
    head_inputs: list[Tensor] = []
    terms: list[tuple[Tensor, Tensor, Tensor]] = []  # of a batch's loss: (embeddings, labels, stand-in)

    def keep_input(head: nn.Module, inputs: tuple[Tensor]) -> None:
        head_inputs.append(inputs[0].detach())

    def criterion(logits: Tensor, labels: Tensor) -> Tensor:
        """Return a stand-in for a term of the loss. Its gradient is then that term's weight, such as Mixup's lambda."""
        stand_in = torch.zeros((), requires_grad=True)
        terms.append((head_inputs[-1].cpu(), labels.cpu(), stand_in))
        return stand_in

    handle = model.fc.register_forward_pre_hook(keep_input)
    method.attach(model.train())
    order = torch.randperm(len(train.images))
    batches = train.inputs(model, order, batch_size, flip, crop)
    for (x, labels), rows in zip(batches, order.split(batch_size)):
        method.domains = train.domains[rows]
        with devices.autocast(x.device, train.cache.precision):
            method.loss(model, x, labels, criterion).backward()
        for embeddings, term_labels, stand_in in terms:
            term_weight = 0.0 if stand_in.grad is None else float(stand_in.grad)
            weights = train.weights(term_labels) * train.site_weights[rows] * term_weight
            examples += Examples(embeddings, term_labels, weights, method.domains)
        head_inputs.clear()
        terms.clear()
    method.remove()
    handle.remove()

    # Each image is now there twice, and the penalty is set against the summed weights.
    examples = replace(examples, weights=examples.weights / 2)
    set_head(model.eval(), examples, penalty)
    return examples
