"""Screen readings of EnIn, an input recipe and the rival methods on a small copy of PACS.

    python benchmarks/enin.py runs/enin results/enin/runs.csv [screen] [rivals] [check]
    python benchmarks/enin.py runs/enin_long results/enin/long.csv long

`inper18_short` at 112 px for three epochs, on 800 training images of each of two sources, scored on 800 images of each
other domain. The rule, fixed before any run: a reading replaces ours if the 95% interval of its gain on art_painting
lies above zero; of several, the best does. Sketch has no say in that. The pilot that suggested MORE_MIXING scored both
targets, so for that reading this is a repeat, and no independent test; photo and cartoon, as targets of the other two,
are one. RIVALS get one seed. A run that the file already has is not made again.

`long` trains for 30 epochs, in bfloat16 where the processor has it. It tests two explanations of EnIn's shortfall at
once: short training, and an epoch that was chosen on the target.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import common
import pandas as pd
import torch
from scipy import stats
from torchvision.transforms import v2

import train
from styledg import Predictor, hooks
from styledg.data.batches import IMAGENET_MEAN, IMAGENET_STD
from styledg.runtime import files
from styledg.training.checkpoints import kept_epoch

SEEDS = (1, 2, 3)
# Each pair of targets has the other pair as its sources.
SCREEN_TARGETS = ("art_painting", "sketch")
CHECK_TARGETS = ("photo", "cartoon")
MORE_MIXING = "enin@mask_term=false@sites=-1,0,1,2@upper_share=1"
RIVALS = ("mixup", "padain", "efdmix", "rsc", "coral")
# This is FACT's optimiser. A cut of the rate falls between epochs, so at two thirds of the run in place of 80%.
FACT_SETTINGS = ["batch_size=16", "lr=1e-3", "nesterov=true", "schedule=step", "step_size=2", "crop=0"]


@dataclass(eq=False)
class ZeroOutside(hooks.EnIn):
    """A patch's statistics are those of the whole map with zeros around the patch, at its nominal area."""

    def transform(self, x):
        lam = torch.distributions.Beta(self.alpha, self.alpha).sample((len(x), 1, 1, 1)).to(x.device)
        partner = torch.randperm(len(x))
        takes_upper = torch.rand(len(x), 1, 1, 1).to(x.device) < self.upper_share
        mask = hooks.resize_mask(self.mask, x)
        image_style = hooks.style(x.detach(), hooks.EPS)

        high_mu, high_sigma = hooks.patch_style(x.detach(), mask, self.patch_ratio, True)
        low_mu, low_sigma = hooks.patch_style(x.detach(), mask, self.patch_ratio, False)
        mu = torch.where(takes_upper, high_mu[partner], low_mu)
        sigma = torch.where(takes_upper, high_sigma[partner], low_sigma)

        area = self.patch_ratio**2
        diluted_mu = area * mu
        diluted_sigma = (area * (sigma**2 + mu**2) - diluted_mu**2).sqrt()
        return hooks.mix_style(x, (diluted_mu, diluted_sigma), lam, image_style) + x * mask * takes_upper


@dataclass(eq=False)
class BothBranches(hooks.EnIn):
    """Every image takes the upper branch of Eq. 8, and then the lower."""

    alpha: hooks.Positive = 0.3

    def transform(self, x):
        self.upper_share = 1.0
        x = super().transform(x)
        self.upper_share = 0.0
        return super().transform(x)


class FactInputs(hooks.Method):
    """The inputs get FACT's and CIRL's crops and colour jitter."""

    def loss(self, model, x, labels, criterion):
        augment = v2.Compose([v2.RandomResizedCrop(x.shape[2:], (0.8, 1)), v2.ColorJitter(0.4, 0.4, 0.4, 0.4)])
        mean = x.new_tensor(IMAGENET_MEAN)[:, None, None]
        std = x.new_tensor(IMAGENET_STD)[:, None, None]
        pixels = (x * std + mean).clamp(0, 1)
        augmented = torch.stack([augment(image) for image in pixels])
        x.copy_((augmented - mean) / std)
        return criterion(model(x), labels)


@dataclass(eq=False)
class FactEnIn(FactInputs, hooks.EnIn):
    """MORE_MIXING, on FACT's inputs."""

    sites: hooks.Stages = (-1, 0, 1, 2)
    upper_share: hooks.Share = 1.0
    mask_term: bool = False


ADDED = {"enin_zero_outside": ZeroOutside, "enin_both": BothBranches, "fact": FactInputs, "fact_enin": FactEnIn}
CHECKED = ("baseline", "enin", MORE_MIXING)
SCREENED = (*CHECKED, "dsu", *ADDED)


class Job(NamedTuple):
    """One training. Its first target is also scored after each epoch."""

    method: str
    seed: int
    targets: tuple[str, str] = SCREEN_TARGETS
    epochs: int = 3
    precision: str = "fp32"

    @property
    def sources(self):
        return sorted({*SCREEN_TARGETS, *CHECK_TARGETS} - set(self.targets))


PARTS = {
    "screen": [Job(method, seed) for seed in SEEDS for method in SCREENED],
    "rivals": [Job(method, 1) for method in RIVALS],
    "check": [Job(method, seed, CHECK_TARGETS) for seed in SEEDS for method in CHECKED],
    "long": [
        Job(method, seed, epochs=30, precision="auto") for seed in SEEDS for method in ("baseline", "enin", "dsu")
    ],
}
DEFAULT_PARTS = ("screen", "rivals", "check")


def sampled_data(out, job):
    """Return the folder of a job's small copy of PACS, which is made on first use."""
    data = out / "_".join(job.sources)
    if not data.exists():
        partial = data.with_suffix(".partial")
        for domain in job.sources:
            common.sample(domain, 1000, partial)  # 800 remain for training, beside those for validation.
        for domain in job.targets:
            common.sample(domain, 800, partial)
        partial.rename(data)
    return data


def trained_run(out, data, job):
    """Train, unless that is done, and return the run's folder."""
    settings = ["split=grouped", f"precision={job.precision}"]
    if job.method.startswith("fact"):
        settings += FACT_SETTINGS
    flags = ["--preset", "inper18_short", "--image-size", "112", "--epochs", str(job.epochs), "--watch-target"]
    flags += ["--method", job.method, "--seed", str(job.seed)]
    flags += ["--dataset", str(data), "--out", str(out / "runs")]
    flags += ["--test-domain", job.targets[0], "--source-domain", *job.sources]
    flags += ["--set", *settings]
    train.main(train.get_parser().parse_args(flags))
    [run] = (out / "runs" / data.name / "inper18_short" / job.method).glob(f"*/seed{job.seed}")
    return run


def second_target_accuracy(run, target_folder):
    """Score the target that training did not watch. The result is kept in the run's folder."""
    saved = run / "other_target.json"
    if not saved.exists():
        predictor = Predictor(run, mode="plain")
        paths = sorted(target_folder.glob("*/*"))
        predicted = predictor(paths).argmax(1)
        right = [predictor.classes[index] == path.parent.name for index, path in zip(predicted, paths)]
        files.write_json(saved, {"accuracy": sum(right) / len(right)})
    return files.read_json(saved)["accuracy"]


def score(out, job):
    """Run a job, and return a row for each of its two targets."""
    data = sampled_data(out, job)
    run = trained_run(out, data, job)
    history = files.read_json(run / "train.json")["history"]
    first_target, second_target = job.targets
    first_row = {
        "method": job.method,
        "seed": job.seed,
        "target": first_target,
        "accuracy": history[-1]["target_accuracy"],
        "best_validation": kept_epoch(history, "best")["target_accuracy"],
        "oracle": max(entry["target_accuracy"] for entry in history),
    }
    second_row = {
        "method": job.method,
        "seed": job.seed,
        "target": second_target,
        "accuracy": second_target_accuracy(run, data / second_target),
    }
    return [first_row, second_row]


def contrast(table, method, base):
    """Describe the mean gain of `method` over `base`, from a table with a row per method and a column per seed.

    The interval is that of an additive model of method and seed, whose error is pooled over the methods.
    """
    methods, seeds = table.shape
    residuals = table.sub(table.mean(axis=1), axis=0) - table.mean() + table.mean().mean()
    degrees_of_freedom = (methods - 1) * (seeds - 1)
    error_variance = (residuals**2).sum().sum() / degrees_of_freedom
    half_width = stats.t.ppf(0.975, degrees_of_freedom) * (2 * error_variance / seeds) ** 0.5
    gain = (table.loc[method] - table.loc[base]).mean()
    return f"{gain:+.1f} ({gain - half_width:+.1f} to {gain + half_width:+.1f})"


def summarise(rows):
    """Print the accuracies, each screened method's gains, and what the choice of epoch is worth."""
    percents = 100 * rows.pivot_table("accuracy", "method", "target")
    print(percents.round(1).to_string())
    screened = rows[rows["method"].isin(SCREENED)]
    for target, target_rows in screened.groupby("target"):
        table = 100 * target_rows.pivot(index="method", columns="seed", values="accuracy")
        for method in table.index.drop("baseline"):
            bases = ["baseline", "enin"]
            if method == "fact_enin":
                bases.append("fact")
            contrasts = [f"| over {base} {contrast(table, method, base)}" for base in bases]
            print(target, method, *contrasts)
    for rule in ("best_validation", "oracle"):
        gains = 100 * (screened[rule] - screened["accuracy"]).dropna()
        low, high = stats.ttest_1samp(gains, 0).confidence_interval()
        print(f"{rule} over the last epoch: {gains.mean():+.1f} ({low:+.1f} to {high:+.1f}), {len(gains)} runs")


def main():
    out = Path(sys.argv[1])
    csv = Path(sys.argv[2])
    parts = sys.argv[3:] or DEFAULT_PARTS
    if ("long" in parts) != (csv.stem == "long") or ("long" in parts and len(parts) > 1):
        sys.exit("error: the rows do not say how long a run was. Run `long` alone, and only that into long.csv.")
    torch.set_flush_denormal(True)  # A loss near zero can give gradients so small that a CPU slows down on them.
    hooks.METHODS.update(ADDED)
    rows = pd.read_csv(csv).to_dict("records") if csv.exists() else []
    finished = {(row["method"], row["seed"], row["target"]) for row in rows}
    for part in parts:
        for job in PARTS[part]:
            if (job.method, job.seed, job.targets[0]) not in finished:
                rows += score(out, job)
                files.write_text(csv, pd.DataFrame(rows).to_csv(index=False))
    summarise(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
