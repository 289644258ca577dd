"""Giving a model the head of a linear probe on a fold's cached embeddings."""

from dataclasses import replace

import torch
from torch import Tensor

import hooks
from loading.image_cache import fingerprint
from loading.stage_cache import EMBEDDING, StageCache
from models import LAST_STAGE, Classifier
from optimisation import linear_probe
from optimisation.feeding import Labelled
from optimisation.linear_probe import Examples, Head
from plumbing import devices
from plumbing.records import ProbeFit
from plumbing.runs import derived_seed
from recipes import Recipe

_last_fit: dict[tuple[object, ...], tuple[Head, ProbeFit]] = {}  # a fold's seeds share it


def _examples(data: Labelled, cache: StageCache) -> Examples:
    return Examples(cache.shelf(EMBEDDING).read(data.images), data.labels.cpu(), data.weights(data.labels))


def _set_head(model: Classifier, head: Head) -> None:
    model.fc.load_state_dict({"weight": head.weight, "bias": head.bias})


def fit_head(
    model: Classifier,
    recipe: Recipe,
    method: hooks.Method,
    train: Labelled,
    val: Labelled,
    cache: StageCache,
    seed: int,
) -> ProbeFit:
    """Where no epochs follow, the training method and augmentation act here, by one more draw of each image."""
    examples, classes = _examples(train, cache), model.fc.out_features
    key = (cache.keys[LAST_STAGE], fingerprint(train.images), fingerprint(val.images), recipe)
    if key not in _last_fit:
        fit = _penalty(recipe, examples, train, _examples(val, cache), classes)
        _last_fit.clear()
        _last_fit[key] = linear_probe.fit_path(examples, classes, (fit["penalty"],))[0], fit
    head, fit = _last_fit[key]
    _set_head(model, head)
    print(f"  head fitted with penalty {fit['penalty']:g}, chosen by {fit['chosen_on']}", flush=True)
    if not recipe.epochs and (type(method) is not hooks.Method or recipe.flip or recipe.crop):
        torch.manual_seed(derived_seed(seed, "probe"))
        drawn = [examples, *_draws(model, recipe, method, train, cache.precision)]
        both = Examples(*(torch.cat(column) for column in zip(*(vars(part).values() for part in drawn))))
        _set_head(model, linear_probe.fit_path(replace(both, weights=both.weights / 2), classes, (fit["penalty"],))[0])
    return fit


def _penalty(recipe: Recipe, examples: Examples, train: Labelled, validation: Examples, classes: int) -> ProbeFit:
    if recipe.probe_penalty is not None:
        return ProbeFit(penalty=recipe.probe_penalty, chosen_on="the recipe", accuracy_by_penalty={})
    penalty, scores = linear_probe.choose_penalty(examples, train.domains, validation, classes)
    return ProbeFit(
        penalty=penalty,
        chosen_on="held-out sources" if train.domains.any() else "source validation",
        accuracy_by_penalty={f"{tried:g}": score for tried, score in zip(linear_probe.PENALTIES, scores)},
    )


def _draws(model: Classifier, recipe: Recipe, method: hooks.Method, train: Labelled, precision: str) -> list[Examples]:
    """What the head gets while the method acts, and the labels with the weights that its loss gives them."""
    embeddings: list[Tensor] = []
    terms: list[tuple[Tensor, Tensor, Tensor]] = []
    drawn = []

    def criterion(logits: Tensor, labels: Tensor) -> Tensor:
        """Stands in for a term of the loss, whose gradient is then that term's weight, such as Mixup's lambda."""
        terms.append((embeddings[-1].cpu(), labels.cpu(), torch.zeros((), requires_grad=True)))
        return terms[-1][2]

    handle = model.fc.register_forward_pre_hook(lambda head, inputs: embeddings.append(inputs[0].detach()))
    method.attach(model.train())
    order = torch.randperm(len(train.images))
    batches = train.inputs(model, order, recipe.batch_size, recipe.flip, recipe.crop)
    for (x, labels), rows in zip(batches, order.split(recipe.batch_size)):
        method.domains = train.domains[rows]
        with devices.autocast(x.device, precision):
            method.loss(model, x, labels, criterion).backward()
        drawn += [Examples(e, y, train.weights(y) * float(term.grad or 0)) for e, y, term in terms]
        embeddings.clear()
        terms.clear()
    method.remove()
    handle.remove()
    model.eval()
    return drawn
