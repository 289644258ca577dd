"""Checks of a model and of a fold, which stop or warn before any training."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from styledg import hooks
from styledg.data.decoding.preprocessing import Size, sides
from styledg.data.folds import SourceData
from styledg.data.listing.layouts import Dataset
from styledg.models import LAST_STAGE, Classifier
from styledg.runtime.errors import UserError, first_line, some, warn
from styledg.runtime.settings import Settings, make_method, of_method
from styledg.training import optimisers
from styledg.training.assembly import make_model, method_for

if TYPE_CHECKING:
    from styledg.train import Recipe

# The settings of a recipe that only epochs use.
OF_THE_LOOP = (
    "checkpoint batches dropout token_drop average triplet running_bank optimizer lr head_lr_scale layer_decay "
    "weight_decay decay_norms momentum nesterov beta1 beta2 eps schedule step_size step_factor min_lr plateau_factor "
    "plateau_patience"
).split()


def check_method(
    name: str, method: hooks.Method, model: Classifier, freeze: int | None, triplet: float, token_drop: float
) -> None:
    """Refuse a method that cannot act on this model, or with these settings of the recipe."""
    if isinstance(method, hooks.EmbeddingMethod) and freeze == LAST_STAGE:
        raise UserError(f"{name} trains the embedding, which this recipe freezes. Try --preset dino or cpu.")
    if method.mixes_labels and triplet:
        raise UserError(f"a mixed image has no one identity for triplets. Drop {name}, or set triplet=0.")
    if isinstance(method, hooks.FeatureMethod):
        model.need_maps(name, "Pass --method baseline or mixup, or another --backbone.")
        if token_drop and LAST_STAGE in method.sites:
            raise UserError(f"{name} acts on stage 3's map, which token_drop breaks up. Pass --set token_drop=0.")


def check_image_size(model: Classifier, backbone: str, size: Size) -> None:
    """Refuse a size at which the model fails on a blank image."""
    height, width = sides(size)
    try:
        with torch.no_grad():
            model(torch.zeros(1, 3, height, width))
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"{backbone} fails on {height} px ({first_line(error)}). Pass another --image-size.") from None


def review_data(test_domain: str, data: SourceData, dataset: Dataset, asked_split: str) -> None:
    """Say what a user would not expect of a fold's split and classes."""
    if dataset.parts and data.split != "given" and not dataset.known:
        print("The sources' train, val and test folders are pooled and split anew; --set split=given keeps them")
    if asked_split == "official" and data.split != "official":
        warn(f"no official lists lie beside the data, so the fold {test_domain} uses an 80/20 split")
    target_classes = {sample.label for sample in dataset.domains.get(test_domain, []) if sample.label != ""}
    unseen = sorted(target_classes - set(data.classes))
    if unseen:
        warn(f"only {test_domain} has the classes {', '.join(unseen)}: they are not learnt, and will count as errors")
    for note in data.notes:
        warn(f"fold {test_domain}: {note}")


def check_model(recipe: Recipe, methods: Sequence[str], changes: Mapping[str, Settings], weights: bool) -> Classifier:
    """Refuse a model that cannot be built, fed, or trained by these methods. With `weights`, also fetch those."""
    if not weights:
        recipe = replace(recipe, weights="none")
    model = make_model(recipe, 2, torch.device("cpu")).eval()

    # Each of these calls raises if the backbone cannot do what the recipe asks.
    optimisers.parameter_groups(model, recipe.lr, recipe.head_lr_scale, recipe.layer_decay)
    if recipe.running_bank:
        model.need_maps("running_bank", "Drop it.")
    if recipe.token_drop:
        model.family.thinned(torch.zeros(1, 16, 1), recipe.token_drop)

    for name in methods:
        method = method_for(recipe, name, changes)
        check_method(name, method, model, recipe.freeze, recipe.triplet, recipe.token_drop)
        if isinstance(method, hooks.FeatureMethod):
            unmoved = make_method(name, changes)
            if of_method(method) != of_method(unmoved):
                print(f"{name} acts at stages {method.sites}; {name}@sites=... reaches into the frozen ones")
        if isinstance(method, hooks.EnIn):
            model.review_mask(recipe.size, "EnIn")
    check_image_size(model, recipe.backbone, recipe.size)
    return model


def warn_of_idle_settings(recipe: Recipe, changes: Settings) -> None:
    """Warn of changed settings that only epochs use, if there are no epochs."""
    if recipe.epochs:
        return
    idle = [name for name in changes if name in OF_THE_LOOP]
    if idle:
        warn(f"{some(idle)}: no effect with 0 epochs, where the head is fitted to convergence; pass --epochs to use")


def review_fold(test_domain: str, recipe: Recipe, methods: list[str], data: SourceData, dataset: Dataset) -> None:
    """Refuse what cannot work on this fold, and say what a user would not expect of it."""
    source_count = len(data.domains)
    for name in methods:
        if make_method(name, {}).least_sources > source_count:
            raise UserError(f"{name} aligns sources with each other, and this fold has one. Add one, or drop it.")
    if recipe.batches == "domains" and recipe.batch_size < 2 * source_count:
        raise UserError(f"batches=domains needs two images of each of {source_count} sources. Raise --batch-size.")
    review_data(test_domain, data, dataset, recipe.split)
    if recipe.weights.lower() == "none" and recipe.freeze is not None:
        warn(f"stages up to {recipe.freeze} are frozen at random weights; pass --set freeze=none to train them")
