"""What bfloat16 changes against float32, at the nine medical sites.

    python benchmarks/arithmetic.py --out runs/sites --csv results/speed/arithmetic.csv

`refitted` compares heads that were each fitted in their own arithmetic. `served` fits a site with auto in float32, with
or without labels, and serves it in the other arithmetic. `drift` gives such a site 50 more of its images, which should
raise no more alarms than they do in float32.
"""

import argparse
import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import precisions
from new_sites import MEDICAL, Direction, balanced_examples, directions
from sites import BUDGETS, Labeller, scores
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from styledg.adapt.profiles import log
from styledg.site.embed import Model
from styledg.site.evidence import Evidence
from styledg.site.fit import Fitter, Policy
from styledg.site.labels.answers import Labels
from styledg.site.monitor import drift
from styledg.training import logistic, probe

DRIFT_DRAWS = 10
NEW_IMAGES = 50

Embedded = tuple[Evidence, np.ndarray]


class EmulatedBfloat16(TorchDispatchMode):
    """Multiplies bfloat16 numbers, sums in float32 and rounds the result, as a processor with bfloat16 does.

    On any other processor, this is three times as quick as oneDNN's own emulation.
    """

    PRODUCTS = torch.ops.aten.addmm.default, torch.ops.aten.mm.default, torch.ops.aten.bmm.default

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in self.PRODUCTS and args[0].dtype == torch.bfloat16:
            return operator(*(matrix.float() for matrix in args), **(kwargs or {})).bfloat16()
        return operator(*args, **(kwargs or {}))


def embedded_in(arithmetic: str, direction: Direction) -> Embedded:
    model = Model.open(direction.model.run, direction.model.mode, precision=arithmetic)
    with contextlib.ExitStack() as stack:
        if arithmetic == "bf16" and "bf16" not in precisions():
            stack.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
            stack.enter_context(EmulatedBfloat16())
        return replace(direction, model=model).embedded()


def refitted_predictions(sites: dict[str, Embedded], target: str) -> Tensor:
    """By a head on the other sites' embeddings, in which every class weighs the same."""
    sources = [site for name, site in sites.items() if name != target]
    embeddings = torch.cat([evidence.arrays["embedding"][:] for evidence, _ in sources])
    labels = torch.cat([torch.tensor(truth) for _, truth in sources])
    (head,) = logistic.fit_path(balanced_examples(embeddings, labels), int(labels.max()) + 1, (probe.USUAL_PENALTY,))
    return (sites[target][0].arrays["embedding"][:] @ head.weight.T + head.bias).argmax(1)


def served(direction: Direction, exact: Embedded, rounded: Embedded) -> Iterator[dict]:
    evidence, truth = exact
    fitter = Fitter(evidence, direction.model.profile, Policy())
    cases = {"served": Labels(), "served with labels": Labeller(evidence, truth, 0).at_random(BUDGETS[0])}
    for case, labels in cases.items():
        site = replace(fitter.site(labels), served_otherwise=True)
        before = site.answer(evidence)
        after = site.answer(rounded[0])
        changed = before.prediction != after.prediction
        borderline = site.is_borderline(after.probs)
        first, second = (log(after.probs) - log(before.probs)).gather(1, before.probs.topk(2).indices).unbind(1)
        moved = (first - second).abs()  # the log odds of the two likeliest classes
        yield {
            "case": case,
            "changed": int(changed.sum()),
            "balanced_gain": scores(after.prediction, truth)["balanced"] - scores(before.prediction, truth)["balanced"],
            "changed_unmarked": int((changed & ~borderline).sum()),
            "borderline": int(borderline.sum()),
            "log_odds_99": float(moved.quantile(0.99)),
            "log_odds_most": float(moved.max()),
        }


def false_alarms(direction: Direction, exact: Evidence, rounded: Evidence) -> dict:
    alarms = {"alarms_in_fp32": 0, "alarms": 0}
    for seed in range(DRIFT_DRAWS):
        rows = torch.randperm(len(exact), generator=torch.Generator().manual_seed(seed))
        site = Fitter(exact.subset(rows[NEW_IMAGES:]), direction.model.profile, Policy()).site(Labels())
        alarms["alarms_in_fp32"] += bool(drift.check(site, exact.subset(rows[:NEW_IMAGES])).changed)
        moved = replace(site, served_otherwise=True)
        alarms["alarms"] += bool(drift.check(moved, rounded.subset(rows[:NEW_IMAGES])).changed)
    return {"case": "drift", "draws": DRIFT_DRAWS, **alarms}


def judge(name: str, out: Path) -> Iterator[dict]:
    by_target = {direction.target: direction for direction in directions(name, "probe", out)}
    exact = {target: embedded_in("fp32", direction) for target, direction in by_target.items()}
    rounded = {target: embedded_in("bf16", direction) for target, direction in by_target.items()}
    for target, direction in by_target.items():
        truth = exact[target][1]
        known = {"data": name, "target": target, "images": len(truth)}
        before = refitted_predictions(exact, target)
        after = refitted_predictions(rounded, target)
        gain = scores(after, truth)["balanced"] - scores(before, truth)["balanced"]
        yield known | {"case": "refitted", "changed": int((before != after).sum()), "balanced_gain": gain}
        yield from (known | row for row in served(direction, exact[target], rounded[target]))
        yield known | false_alarms(direction, exact[target][0], rounded[target][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="keeps the runs and their embeddings")
    parser.add_argument("--csv", type=Path, required=True)
    args = parser.parse_args()
    rows = []
    for name in MEDICAL:
        rows += judge(name, args.out)
        args.csv.parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(rows).round(4).to_csv(args.csv, index=False)
    counts = dict.fromkeys(["images", "changed", "changed_unmarked", "borderline", "alarms_in_fp32", "alarms"], "sum")
    summary = counts | {"balanced_gain": "mean", "log_odds_99": "max", "log_odds_most": "max"}
    print(pd.DataFrame(rows).groupby("case").agg(summary).round(4).to_string())


if __name__ == "__main__":
    main()
