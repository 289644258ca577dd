"""What training finds out about a fold's sources, as train.json keeps it. report/data_page.py puts it into words."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from statistics import median

import torch
from torch import Tensor

from styledg import datasets
from styledg.data.audit import shortcuts
from styledg.data.audit.grouping import Reason, Signs, find_links
from styledg.data.decoding.preprocessing import Preprocessing, Size, sides
from styledg.data.folds import SourceData
from styledg.runtime import files
from styledg.runtime.runs import Record
from styledg.training import logistic, probe

EXAMPLES = 4  # groups for each reason
MEMBERS = 7  # of each
DOUBTFUL = 14  # labels at most
FOLDS = 3
MOST_DOUBTED = 5000  # images among which they are sought

Embeddings = Mapping[str, Tensor]  # by path


def split_by_look(data: SourceData, embeddings: Embeddings) -> SourceData:
    """Also keep together what looks related. A split that is the user's or the papers' stays as it is."""
    if data.split != "grouped":
        return data
    labels = data.grouping.labels
    return data.split_again(find_links(Signs(labels, embeddings=torch.stack([embeddings[path] for path in labels]))))


def crossing(data: SourceData, *reasons: Reason) -> list[str]:
    """The validation images that have a relative in training, for any reason or for one of these."""
    grouping = data.grouping.only(*reasons) if reasons else data.grouping
    return grouping.with_a_relative_among([image.path for image in data.val], [image.path for image in data.train])


def record(
    data: SourceData, size: Size, preprocessing: Preprocessing, within_sites: bool, embeddings: Embeddings | None
) -> Record:
    images = data.train + data.val
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for image in images:
        counts[image.domain][image.label] += 1
    groups = {}
    for reason, found in data.grouping.joined_by_reason().items():
        examples = [members[:MEMBERS] for members in found[:EXAMPLES]]
        groups[reason.name] = {"groups": len(found), "images": sum(map(len, found)), "examples": examples}
    height, width = sides(size)
    return {
        "counts": counts,
        "searched": bool(data.grouping.links) or data.split in ("grouped", "given"),
        "groups": groups,
        "crossing": len(crossing(data)),
        "effective_validation": _effective_size(data, within_sites),
        "site_gives_class_away": shortcuts.site_gives_class_away(images),
        "within_sites": within_sites,
        "classes_of_one_site": shortcuts.classes_of_one_site(images),
        "shortcuts": [shortcut._asdict() for shortcut in shortcuts.find(images, data.grouping.group_of)],
        "trim": preprocessing.trim,
        "shrinks_by": median(max(image.full_size[0] / width, image.full_size[1] / height) for image in images),
        "conflicts": datasets.label_conflicts(data.grouping),
        "doubtful": None if embeddings is None else _doubtful_labels(data, embeddings),
    }


def _effective_size(data: SourceData, within_sites: bool) -> float:
    """How many independent images of equal weight the validation is worth (Kish, 1965)."""
    weights = shortcuts.weights_within_sites(data.val).tolist() if within_sites else [1.0] * len(data.val)
    by_group: dict[str, float] = defaultdict(float)
    for image, weight in zip(data.val, weights):
        by_group[data.grouping.group_of[image.path]] += weight
    return sum(weights) ** 2 / sum(weight**2 for weight in by_group.values())


def _doubtful_labels(data: SourceData, embeddings: Embeddings) -> list[Record]:
    """The images whose label is least likely for a head that has seen neither them nor their group."""
    images = sorted(data.train + data.val, key=lambda image: image.content)[:MOST_DOUBTED]
    numbers = {name: number for number, name in enumerate(data.classes)}
    labels = torch.tensor([numbers[image.label] for image in images])
    folds = torch.tensor([int(files.digest(data.grouping.group_of[image.path]), 16) % FOLDS for image in images])
    weights = len(labels) / (len(numbers) * labels.bincount()[labels])
    examples = logistic.Examples(torch.stack([embeddings[image.path] for image in images]), labels, weights, folds)

    doubtful = []
    for fold in folds.unique() if len(folds.unique()) > 1 else ():
        learnt = examples[folds != fold]
        head = logistic.rough_head(learnt, len(numbers), probe.USUAL_PENALTY)
        rows = ((folds == fold) & torch.isin(labels, learnt.labels)).nonzero()[:, 0]
        probs = (examples.embeddings[rows] @ head.weight.T + head.bias).softmax(1)
        for row, own in zip(rows.tolist(), probs):
            if own.argmax() != labels[row]:
                found = {"path": images[row].path, "label": images[row].label, "predicted": data.classes[own.argmax()]}
                doubtful.append(found | {"probability": float(own[labels[row]])})
    return sorted(doubtful, key=lambda found: found["probability"])[:DOUBTFUL]
