"""Whether each view earns its pass, at the nine medical sites.

    python benchmarks/views.py --out runs/sites --csv results/speed/views.csv

For each set of views, a head with the usual penalty learns all images of the other sites in those views. It is scored
on the target's plain embeddings, and on their mean with views. The AUC does not depend on where the boundary
between the classes lies, so it varies less from site to site, and says more about what labels can make of the head.

`centre` and `coarse` are the zoomed and the blurred view at their own sizes, 140 and 56 px. They exist only here.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from new_sites import MEDICAL, Direction, balanced_examples, directions
from sites import scores
from sklearn.metrics import roc_auc_score
from torch import Tensor

from styledg.backbones.dinov2 import PATCH_SIZE, Dinov2
from styledg.data.views import BLUR, VARIATIONS, varied
from styledg.training import logistic, probe

FULL_SIZE = "zoomed grey blurred"
IN_TURN = "one of those three for each image"
CHEAPER = (
    "centre grey coarse",
    "centre grey blurred",
    "zoomed grey coarse",
    "centre grey",
    "centre coarse",
    "grey coarse",
    "centre blurred",
    "zoomed coarse",
    "zoomed",
    "grey",
    "blurred",
)
# By the views that a head learns, those that are averaged for it.
TRIALS = {"": ("",), FULL_SIZE: (FULL_SIZE, *CHEAPER), IN_TURN: ("zoomed",)}
TRIALS |= {views: (views,) for views in CHEAPER}
SIDE = 224
CENTRE = slice(42, 182)  # ten patches

Site = tuple[dict[str, Tensor], Tensor]  # the embeddings by view, and the labels


def with_resampled_positions(network: Dinov2, patches: Tensor) -> Tensor:
    """Stands in for `Dinov2._pos_embed`, so that the network takes square images of any size."""
    side = round(patches.shape[1] ** 0.5)
    grid = network.pos_embed[:, 1:].unflatten(1, network.patch_embed.grid_size).permute(0, 3, 1, 2)
    positions = F.interpolate(grid, (side, side), mode="bicubic").flatten(2).transpose(1, 2)
    class_tokens = (network.cls_token + network.pos_embed[:, :1]).expand(len(patches), -1, -1)
    return torch.cat([class_tokens, patches + positions], 1)


def passes(views: list[str]) -> float:
    """For an image and its views, by their patches."""
    image = torch.zeros(1, SIDE, SIDE, 3)
    patches = [(varied(image, view).shape[1] // PATCH_SIZE) ** 2 for view in ["", *views]]
    return sum(patches) / patches[0]


def embedded(direction: Direction) -> Site:
    engine = direction.model.engine
    embeddings = {view: probe.embed(engine, direction.images, view) for view in ["", *VARIATIONS]}
    return embeddings, torch.tensor([engine.classes.index(image.label) for image in direction.images])


def head_of(sources: list[Site], learnt: str) -> logistic.Head:
    views = (FULL_SIZE if learnt == IN_TURN else learnt).split()
    plain, *others = [torch.cat([embeddings[view] for embeddings, _ in sources]) for view in ["", *views]]
    labels = torch.cat([labels for _, labels in sources])
    if learnt == IN_TURN:
        rows = torch.arange(len(labels))
        others = [torch.stack(others)[rows % len(views), rows]] * len(views)
    examples = balanced_examples(plain, labels).with_views(torch.arange(len(labels)), others)
    return logistic.rough_head(examples, int(labels.max()) + 1, probe.USUAL_PENALTY)


def scored(head: logistic.Head, site: Site, views: list[str]) -> dict[str, float]:
    embeddings, truth = site
    averaged = torch.stack([embeddings[view] for view in ["", *views]]).mean(0)
    log_probs = (averaged @ head.weight.T + head.bias).log_softmax(1)
    aucs = [roc_auc_score(truth == one, log_probs[:, one]) for one in truth.unique()]
    return {"balanced": scores(log_probs.argmax(1), truth.numpy())["balanced"], "auc": np.mean(aucs)}


def judge(sites: dict[str, Site], target: str) -> Iterator[dict]:
    sources = [site for name, site in sites.items() if name != target]
    for learnt, averaged_sets in TRIALS.items():
        head = head_of(sources, learnt)
        for averaged in dict.fromkeys(["", *averaged_sets]):
            row = {"target": target, "learnt": learnt or "none", "averaged": averaged or "none"}
            yield row | {"passes": passes(averaged.split())} | scored(head, sites[target], averaged.split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="keeps the runs and their embeddings")
    parser.add_argument("--csv", type=Path, required=True)
    args = parser.parse_args()
    trained = {name: list(directions(name, "probe", args.out)) for name in MEDICAL}  # before the small views exist
    VARIATIONS["centre"] = lambda x: x[..., CENTRE, CENTRE]
    VARIATIONS["coarse"] = lambda x: F.avg_pool2d(x, BLUR)
    Dinov2._pos_embed = with_resampled_positions
    rows = []
    for name in MEDICAL:
        sites = {direction.target: embedded(direction) for direction in trained[name]}
        rows += [{"data": name, **row} for target in sites for row in judge(sites, target)]
        args.csv.parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(rows).round(4).to_csv(args.csv, index=False)
    print(pd.DataFrame(rows).groupby(["learnt", "averaged"], sort=False).mean(numeric_only=True).round(3).to_string())


if __name__ == "__main__":
    main()
