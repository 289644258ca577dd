"""The test-time modes on the preset `cpu`: under three streams on PACS, and at the nine medical sites.

    python benchmarks/adaptation.py streams runs/adaptation results/adaptation/streams.csv
    python benchmarks/adaptation.py medical runs/adaptation results/adaptation/medical.csv

A fold and seed that the file already has is not run again, so the work can be spread over days and machines.
"""

import argparse
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import pandas as pd
from common import precisions
from new_sites import MEDICAL, ROOT

from styledg import datasets, extract_stats, train, tta
from styledg.report.significance import holm, t_interval
from styledg.runtime import files
from styledg.runtime.settings import split_variant

SEEDS = 42, 7, 0
RIVALS = "bn", "tent", "sar", "deyo", "lame", "t3a", "t3a_original"
WITH_ORDER = *RIVALS, "hoper_unfiltered", "hoper", "single_1+t3a", "single_1+hoper"
# These answer each image alone, or are fitted to up to 4,096 images at once. So on PACS, no stream can change them.
WITHOUT_ORDER = "plain", "all", "nearest", "blend", "prototypes", "smooth", "auto"
OTHER_STREAMS = [f"{mode}@stream={stream}" for stream in ("by_class", "skewed") for mode in WITH_ORDER]
MODES = {
    "streams": [*WITHOUT_ORDER, *WITH_ORDER, *OTHER_STREAMS],
    "medical": ["plain", "single_0", "single_1", "nearest", "auto", *RIVALS, "hoper_unfiltered", "hoper"],
}


def evaluate(study: str, name: str, target: str, seed: int, out: Path) -> Iterator[dict]:
    """Run what one fold lacks, and yield a row for each mode and stream."""
    flags = ["--dataset", str(ROOT / name), "--out", str(out), "--preset", "cpu", "--method", "baseline"]
    flags += ["--test-domain", target, "--seed", str(seed)]
    rounding = ["--precision", precisions()[-1]]  # bfloat16, if the processor has it
    steps = [
        (train, []),
        (extract_stats, rounding),
        (tta, [*rounding, "--batch-size", "64", "--mode", *MODES[study]]),
    ]
    for stage, own_flags in steps:
        stage.main(stage.get_parser().parse_args([*flags, *own_flags]))

    for path in sorted((out / name / "cpu/baseline" / target / f"seed{seed}/tta").glob("*.json")):
        summary = files.read_json(path)
        mode, changes = split_variant(summary["mode"])
        yield {
            "data": name,
            "target": target,
            "seed": seed,
            "mode": mode,
            "stream": changes.get("stream", "shuffled"),
            "accuracy": summary["accuracy"],
            "balanced": summary["balanced_accuracy"],
            "passes": summary["cost"]["passes"],
            "backward_passes": summary["cost"]["backward_passes"],
            "precision": summary["precision"],
            "hardware": summary["hardware"],
        }


def folds(study: str) -> Iterator[tuple[str, str]]:
    for name in MEDICAL if study == "medical" else ["PACS"]:
        for target in datasets.scan(ROOT / name).domains:
            yield name, target


def described(differences: pd.Series) -> str:
    test = t_interval(differences.to_numpy())
    if test["p"] is None:
        return f"{test['mean']:+.1f} in every run"
    return f"{test['mean']:+.1f} ({test['ci_low']:+.1f} to {test['ci_high']:+.1f})"


def print_streams(rows: pd.DataFrame) -> None:
    """The deviations are over the seeds. The intervals pair the runs, and are not adjusted for their number."""
    by_seed = 100 * rows.pivot_table("accuracy", ["mode", "seed"], "stream")
    print(by_seed.groupby("mode").agg(["mean", "std"]).round(1).to_string())
    shuffled = rows[rows["stream"] == "shuffled"]
    print(shuffled.groupby("mode")[["passes", "backward_passes"]].mean().round(2).to_string())

    by_run = 100 * rows.pivot_table("accuracy", ["target", "seed"], ["mode", "stream"])
    gains = by_run.sub(by_run["plain", "shuffled"], axis=0).drop(columns="plain", level="mode")
    print("Points over plain:")
    print(gains.apply(described).unstack(fill_value="").to_string())


def print_medical(rows: pd.DataFrame) -> None:
    """The intervals are over the sites, each of which counts once with the mean of its seeds."""
    by_site = 100 * rows.pivot_table("balanced", ["data", "target"], "mode")
    table = by_site.groupby("data").mean().T.assign(mean=by_site.mean())
    gains = by_site.sub(by_site["plain"], axis=0).drop(columns="plain")
    tests = [t_interval(gains[mode].to_numpy()) for mode in gains]
    effects = pd.DataFrame(tests, gains.columns)[["mean", "ci_low", "ci_high"]].rename(columns={"mean": "gain"})
    effects["holm"] = holm([test["p"] for test in tests])
    effects["sites_gaining"] = (gains > 0).sum()
    print(table.join(effects.astype(float)).round(2).to_string(na_rep=""))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["streams", "medical"])
    parser.add_argument("out", type=Path)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--seed", type=int, nargs="+", default=SEEDS)
    args = parser.parse_args()
    rows = pd.read_csv(args.csv).to_dict("records") if args.csv.exists() else []
    finished = {(row["data"], row["target"], row["seed"]) for row in rows}
    for seed, (name, target) in product(args.seed, folds(args.study)):
        if (name, target, seed) not in finished:
            rows += evaluate(args.study, name, target, seed, args.out)
            files.write_text(args.csv, pd.DataFrame(rows).round(5).to_csv(index=False))
    summarise = print_medical if args.study == "medical" else print_streams
    # Other seeds in the file may lack some folds.
    summarise(pd.DataFrame([row for row in rows if row["seed"] in args.seed]))


if __name__ == "__main__":
    main()
