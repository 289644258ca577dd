"""Screen readings of EnIn, an input recipe and the rival methods on a small copy of PACS.

    python benchmarks/enin.py runs/enin results/enin/runs.csv [screen] [rivals] [check]
    python benchmarks/enin.py runs/enin_long results/enin/long.csv long

`inper18_short` at 112 px for three epochs, on 800 training images of each of two sources, scored on 800 images of each
other domain. The rule, fixed before any run: a reading replaces ours if the 95% interval of its gain on art_painting
lies above zero; of several, the best does. Sketch has no say in that. The pilot that suggested MORE_MIXING scored both
targets, so for that reading this is a repeat, and no independent test; photo and cartoon, as targets of the other two,
are one. RIVALS get one seed. Finished runs are kept.

`long` trains for 30 epochs, in bfloat16 where the processor has it. It tests two explanations of EnIn's shortfall at
once: short training, and an epoch that was chosen on the target.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import common
import pandas as pd
import torch
from scipy import stats
from torchvision.transforms import v2

import train
from styledg import Predictor, hooks
from styledg.data.batches import IMAGENET_MEAN, IMAGENET_STD
from styledg.runtime import files

SEEDS = 1, 2, 3
FIRST, SECOND = ("art_painting", "sketch"), ("photo", "cartoon")  # each pair is the other's sources
MORE_MIXING = "enin@mask_term=false@sites=-1,0,1,2@upper_share=1"
RIVALS = "mixup", "padain", "efdmix", "rsc", "coral"
# FACT's optimiser. A cut of the rate falls between epochs, so at two thirds of the run in place of 80%.
FACT = ["batch_size=16", "lr=1e-3", "nesterov=true", "schedule=step", "step_size=2", "crop=0"]


@dataclass(eq=False)
class ZeroOutside(hooks.EnIn):
    """A patch's statistics are those of the whole map with zeros around the patch, at its nominal area."""

    def transform(self, x):
        lam = torch.distributions.Beta(self.alpha, self.alpha).sample((len(x), 1, 1, 1)).to(x.device)
        partner, upper = torch.randperm(len(x)), torch.rand(len(x), 1, 1, 1).to(x.device) < self.upper_share
        mask, own, area = hooks.resize_mask(self.mask, x), hooks.style(x.detach(), hooks.EPS), self.patch_ratio**2
        high, low = (hooks.patch_style(x.detach(), mask, self.patch_ratio, highest) for highest in (True, False))
        mu, sigma = (torch.where(upper, theirs[partner], mine) for theirs, mine in zip(high, low))
        diluted = area * mu, (area * (sigma**2 + mu**2) - (area * mu) ** 2).sqrt()
        return hooks.mix_style(x, diluted, lam, own) + x * mask * upper


@dataclass(eq=False)
class BothBranches(hooks.EnIn):
    """Every image takes the upper branch of Eq. 8, and then the lower."""

    alpha: hooks.Positive = 0.3

    def transform(self, x):
        for self.upper_share in (1.0, 0.0):
            x = super().transform(x)
        return x


class FactInputs(hooks.Method):
    """FACT's and CIRL's crops and colour jitter."""

    def loss(self, model, x, labels, criterion):
        change = v2.Compose([v2.RandomResizedCrop(x.shape[2:], (0.8, 1)), v2.ColorJitter(0.4, 0.4, 0.4, 0.4)])
        mean, std = (x.new_tensor(own)[:, None, None] for own in (IMAGENET_MEAN, IMAGENET_STD))
        changed = torch.stack([change(image) for image in (x * std + mean).clamp(0, 1)])
        return criterion(model(x.copy_((changed - mean) / std)), labels)


@dataclass(eq=False)
class FactEnIn(FactInputs, hooks.EnIn):
    sites: hooks.Stages = (-1, 0, 1, 2)
    upper_share: hooks.Share = 1.0
    mask_term: bool = False


ADDED = {"enin_zero_outside": ZeroOutside, "enin_both": BothBranches, "fact": FactInputs, "fact_enin": FactEnIn}
SCREENED = "baseline", "enin", MORE_MIXING, "dsu", *ADDED


def scored(out, method, seed, targets, epochs=3, precision="fp32"):
    """Rows for one training. The first target is also scored after each epoch."""
    sources = sorted({*FIRST, *SECOND} - set(targets))
    data = out / "_".join(sources)
    if not data.exists():
        with_room = data.with_suffix(".partial")
        for domain in (*sources, *targets):
            common.sample(domain, 1000 if domain in sources else 800, with_room)
        with_room.rename(data)
    flags = f"--preset inper18_short --image-size 112 --epochs {epochs} --watch-target".split()
    flags += ["--method", method, "--seed", str(seed)]
    flags += ["--dataset", str(data), "--out", str(out / "runs"), "--test-domain", targets[0], "--source-domain"]
    changes = ["split=grouped", f"precision={precision}", *FACT * method.startswith("fact")]
    train.main(train.get_parser().parse_args([*flags, *sources, "--set", *changes]))
    [run] = (out / "runs" / data.name / "inper18_short" / method).glob(f"*/seed{seed}")
    history = files.read_json(run / "train.json")["history"]
    if not (other := run / "other_target.json").exists():
        predictor, paths = Predictor(run, mode="plain"), sorted((data / targets[1]).glob("*/*"))
        right = [predictor.classes[k] == path.parent.name for k, path in zip(predictor(paths).argmax(1), paths)]
        files.write_json(other, {"accuracy": sum(right) / len(right)})
    by_rule = {
        "accuracy": history[-1]["target_accuracy"],
        "best_validation": train.kept_epoch(history, "best")["target_accuracy"],
        "oracle": max(entry["target_accuracy"] for entry in history),
    }
    own = {"method": method, "seed": seed}
    return [own | {"target": targets[0]} | by_rule, own | {"target": targets[1]} | files.read_json(other)]


def contrast(table, first, second):
    """The mean difference, with the interval of a model of method and seed whose error is pooled over the methods."""
    residuals = table.sub(table.mean(axis=1), axis=0) - table.mean() + table.mean().mean()
    freedom = (len(table) - 1) * (table.shape[1] - 1)
    half = stats.t.ppf(0.975, freedom) * (2 * (residuals**2).sum().sum() / freedom / table.shape[1]) ** 0.5
    gain = (table.loc[first] - table.loc[second]).mean()
    return f"{gain:+.1f} ({gain - half:+.1f} to {gain + half:+.1f})"


def summarise(rows):
    print((100 * rows.pivot_table("accuracy", "method", "target")).round(1).to_string())
    screened = rows[rows.method.isin(SCREENED)]
    for target, own in screened.groupby("target"):
        table = 100 * own.pivot(index="method", columns="seed", values="accuracy")
        for method in table.index.drop("baseline"):
            bases = ["baseline", "enin", *["fact"] * (method == "fact_enin")]
            print(target, method, *(f"| over {base} {contrast(table, method, base)}" for base in bases))
    for rule in ("best_validation", "oracle"):
        gains = 100 * (screened[rule] - screened.accuracy).dropna()
        low, high = stats.ttest_1samp(gains, 0).confidence_interval()
        print(f"{rule} over the last epoch: {gains.mean():+.1f} ({low:+.1f} to {high:+.1f}), {len(gains)} runs")


if __name__ == "__main__":
    out, csv = map(Path, sys.argv[1:3])
    hooks.METHODS.update(ADDED)
    parts = {
        "screen": [(method, seed, FIRST) for seed in SEEDS for method in SCREENED],
        "rivals": [(method, 1, FIRST) for method in RIVALS],
        "check": [(method, seed, SECOND) for seed in SEEDS for method in SCREENED[:3]],
    }
    wanted = sys.argv[3:] or list(parts)
    parts["long"] = [(method, seed, FIRST, 30, "auto") for seed in SEEDS for method in ("baseline", "enin", "dsu")]
    rows = []
    for job in (job for part in wanted for job in parts[part]):
        rows += scored(out, *job)
        csv.parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(rows).to_csv(csv, index=False)
    summarise(pd.DataFrame(rows))
