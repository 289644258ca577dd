"""The probe: a linear head on fixed embeddings, which chooses its own penalty and the views that it learns from."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from styledg import hooks
from styledg.data.batches import in_turns
from styledg.data.pixel_cache import CachedImage
from styledg.data.views import AVERAGED, VARIATIONS
from styledg.models import Classifier
from styledg.runtime import devices, tracing
from styledg.runtime.runs import Record
from styledg.runtime.settings import Settings
from styledg.training import checkpoints
from styledg.training.inference import ForwardPass, Inference
from styledg.training.labelled import Labelled
from styledg.training.logistic import ROUGH_TOLERANCE, Examples, fit_path, rough_head
from styledg.training.style_statistics import STAGES

# The weight of |W|^2 / 2 against the summed loss, for embeddings of unit length. From strong to weak.
PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
MOST_FOLDS = 4  # more sources than this are left out in groups
USUAL_PENALTY = 0.1  # for the fits that compare views, and where nothing speaks for another
VIEWED = 800  # images of a fold that are also embedded in each view, which costs one more pass per view
FEW_IMAGES = 2000  # with more training images, from several sources, views are not worth their passes at test time
VIEW_COST = 0.2  # a view that costs more than this share of the accuracy above chance hides the class
VIEW_GAIN = 0.01  # views are averaged at test time if that gains this much accuracy on held-out sources


@dataclass(frozen=True)
class FittedHead:
    """How a model's head was chosen, and the examples with which it can be fitted again."""

    network: Inference
    penalty: float
    record: Record  # for train.json
    train_examples: Examples  # The plain images come first, and then their views.
    val_examples: Examples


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
        usual = int(np.abs(np.log(PENALTIES) - np.log(USUAL_PENALTY)).argmin())  # An edited list may lack it.
        if means[usual] >= best - standard_error:
            return PENALTIES[usual], means.tolist()
    return PENALTIES[int(means.argmax())], means.tolist()


def embed(network: Inference, images: list[CachedImage], view: str | None = None) -> Tensor:
    """The plain pass also leaves the styles in the cache, for the bank. They have no say in the head."""

    def look(batch: ForwardPass) -> Tensor:
        if view:
            return batch.varied_features(view).cpu()
        for stage in () if network.trained.family.uncut else STAGES:
            tracing.run_in(set(), batch.style, stage)
        return batch.features().cpu()

    return torch.cat([network.apply([look], *batch)[0] for batch in network.stream(images)])


def plain_examples(network: Inference, data: Labelled) -> Examples:
    weights = data.weights(data.labels) * data.site_weights
    return Examples(embed(network, data.images), data.labels.cpu(), weights, data.domains)


def _embed_views(network: Inference, data: Labelled, count: int) -> tuple[Tensor, dict[str, Tensor]]:
    """Pick `count` rows that are spread over sources and classes, and return them with their embeddings by view."""
    # The order of the digests is as good as random, and alike in every fold.
    shuffled = sorted(range(len(data.images)), key=lambda row: data.images[row].content)
    rows = in_turns(shuffled, lambda row: (data.images[row].domain, data.images[row].label))[:count]
    images = [data.images[row] for row in rows]
    return torch.tensor(rows), {view: embed(network, images, view) for view in VARIATIONS}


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


def complete(
    method: hooks.Method,
    train: Labelled,
    val: Labelled,
    head: FittedHead,
    settings: Settings,
    split: str,
) -> tuple[Record, Record]:
    """Complete a probe that no epochs follow. Return its scores as those of epoch 0, and its entries for model.pth."""
    model = head.network.trained
    examples = head.train_examples
    flip, crop = settings["flip"], settings["crop"]
    if type(method) is not hooks.Method or train.is_augmented(model, flip, crop):
        # Without epochs, the method and the augmentation act through one more draw of each image.
        torch.manual_seed(devices.derived_seed(settings["seed"], "probe"))
        examples = refit_under(method, head, train, settings["batch_size"], flip, crop)

    def scores(data: Labelled, examples: Examples) -> Record:
        return data.scores(model.fc(examples.embeddings[: len(data.images)].to(head.network.device)))

    entry = {"epoch": 0, "lr": 0.0, "train_loss": scores(train, examples)["val_loss"], **scores(val, head.val_examples)}
    extras = {"averaged_views": head.record["averaged_views"], "validated_head": checkpoints.weights_on_host(model.fc)}
    if split == "grouped":
        # Every choice is made and measured by now, so the head can learn from the validation images too.
        set_head(model, examples + head.val_examples, head.penalty)
    return entry, extras


def fit_head(network: Inference, train: Labelled, val: Labelled, penalty: float | None, use_views: bool) -> FittedHead:
    """Give the model its head. Choose the views that it learns from, and the penalty unless one is passed."""
    classes = len(network.classes)
    plain_train = plain_examples(network, train)
    plain_val = plain_examples(network, val)

    train_rows = torch.arange(0)
    val_rows = torch.arange(0)
    train_views: dict[str, Tensor] = {}
    val_views: dict[str, Tensor] = {}
    if use_views:
        train_rows, train_views = _embed_views(network, train, VIEWED * 4 // 5)
        val_rows, val_views = _embed_views(network, val, VIEWED // 5)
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
    set_head(network.trained, train_examples, penalty)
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
    return FittedHead(network, penalty, record, train_examples, val_examples)


def set_head(model: Classifier, examples: Examples, penalty: float) -> None:
    """Fit a head to convergence, and load it into the model."""
    head = fit_path(examples, model.fc.out_features, (penalty,))[0]
    model.fc.load_state_dict({"weight": head.weight, "bias": head.bias})


def refit_under(
    method: hooks.Method, head: FittedHead, train: Labelled, batch_size: int, flip: float, crop: float
) -> Examples:
    """Fit the head again, also on the embeddings that it gets in one pass with the method and the augmentation.

    Each of those has the weight that the method's loss gives it. Return all the examples of this fit.
    """
    model = head.network.trained
    examples = head.train_examples
    head_inputs: list[Tensor] = []
    terms: list[tuple[Tensor, Tensor, Tensor]] = []  # of a batch's loss: (embeddings, labels, stand-in)

    def keep_input(fc: nn.Module, inputs: tuple[Tensor]) -> None:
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
        with devices.autocast(x.device, head.network.precision):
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
    set_head(model.eval(), examples, head.penalty)
    return examples
