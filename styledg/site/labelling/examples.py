"""A few training images of each class, to label by."""

from pathlib import Path

import torch.nn.functional as F

from styledg.runtime import files
from styledg.site.embed import Model
from styledg.site.monitor.explain import training_folder

PER_CLASS = 4


def examples_by_class(model: Model) -> list[list[Path]]:
    """None where the training data are not on this machine."""
    folder = training_folder(model.run)
    if folder is None:
        return [[] for _ in model.classes]
    examples = []
    for names in _typical_first(model):
        spread = names[: len(names) // 2 + 1 : len(names) // (2 * PER_CLASS) + 1]  # over the more typical half
        examples.append([folder / name for name in spread if (folder / name).is_file()][:PER_CLASS])
    return examples


def _typical_first(model: Model) -> list[list[str]]:
    """Each class's training images, by their cosine to its mean. An older profile leaves only the folders to go by."""
    profile = model.profile
    if profile is None or profile.reference_names is None or profile.reference_labels is None:
        trained_on = files.read_json(model.run / "train.json").get("train_files", [])
        return [[name for name in trained_on if label in Path(name).parts[:-1]] for label in model.classes]
    ranked = []
    for number in range(len(model.classes)):
        rows = (profile.reference_labels == number).nonzero()[:, 0]
        directions = profile.directions[rows]
        order = (directions @ F.normalize(directions.sum(0), dim=0)).argsort(descending=True)
        ranked.append([profile.reference_names[row] for row in rows[order].tolist()])
    return ranked
