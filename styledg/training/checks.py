"""Checks of a model and of a fold, which stop or warn before any training."""

import torch

from styledg import hooks
from styledg.data.decoding.preprocessing import Size, sides
from styledg.data.folds import SourceData
from styledg.data.listing.layouts import Dataset
from styledg.models import LAST_STAGE, Classifier
from styledg.runtime.errors import UserError, first_line, warn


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
