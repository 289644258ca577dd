"""The test-time modes on the preset `cpu`: under three streams on PACS, and at the nine medical sites.

    python benchmarks/adaptation.py streams runs/adaptation results/adaptation/streams.csv
    python benchmarks/adaptation.py medical runs/adaptation results/adaptation/medical.csv

A seed that the file already has for a data set is not run again, so the work can be spread over days and machines.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from common import precisions
from new_sites import MEDICAL, ROOT

from styledg import extract_stats, train, tta
from styledg.report.significance import holm, t_interval
from styledg.runtime import files
from styledg.runtime.settings import split_variant

SEEDS = 42, 7, 0
STREAMS = "shuffled", "by_class", "skewed"
WITH_ORDER = "bn", "tent", "sar", "deyo", "lame", "t3a", "t3a_original", "hoper_unfiltered", "hoper"
WITHOUT_ORDER = "plain", "single_0", "single_1", "nearest", "auto"  # No stream can change their answers.


def evaluate(name: str, seed: int, streams: tuple[str, ...], out: Path) -> Iterator[dict]:
    """Run what is missing, and yield a row for each held-out domain, mode and stream."""
    flags = ["--dataset", str(ROOT / name), "--out", str(out), "--preset", "cpu", "--method", "baseline"]
    flags += ["--seed", str(seed)]
    rounding = ["--precision", precisions()[-1]]  # bfloat16, if the processor has it
    evaluation = [*rounding, "--batch-size", "64"]
    steps = [
        (train, []),
        (extract_stats, rounding),
        (tta, [*evaluation, "--stream", *streams, "--mode", *WITH_ORDER]),
        (tta, [*evaluation, "--mode", *WITHOUT_ORDER]),
    ]
    for stage, own_flags in steps:
        stage.main(stage.get_parser().parse_args([*flags, *own_flags]))

    for path in sorted((out / name / "cpu/baseline").glob(f"*/seed{seed}/tta/*.json")):
        summary = files.read_json(path)
        mode, changes = split_variant(summary["mode"])
        yield {
            "data": name,
            "target": path.parents[2].name,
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


def print_streams(rows: pd.DataFrame) -> None:
    by_seed = 100 * rows.pivot_table("accuracy", ["mode", "seed"], "stream")
    print(by_seed.groupby("mode").agg(["mean", "std"]).round(1).to_string())
    print(rows.groupby("mode")[["passes", "backward_passes"]].mean().round(1).to_string())


def print_medical(rows: pd.DataFrame) -> None:
    """The intervals are over the sites, each of which counts once with the mean of its seeds."""
    by_site = 100 * rows.pivot_table("balanced", ["data", "target"], "mode")
    table = by_site.groupby("data").mean().T.assign(mean=by_site.mean())
    gains = by_site.sub(by_site["plain"], axis=0).drop(columns="plain")
    tests = [t_interval(gains[mode].to_numpy()) for mode in gains]
    effects = pd.DataFrame(tests, gains.columns)[["mean", "ci_low", "ci_high"]].rename(columns={"mean": "gain"})
    effects["holm"] = holm([test["p"] for test in tests])
    effects["sites_gaining"] = (gains > 0).sum()
    print(table.join(effects.astype(float)).round(2).to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["streams", "medical"])
    parser.add_argument("out", type=Path)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--seed", type=int, nargs="+", default=SEEDS)
    args = parser.parse_args()
    is_medical = args.study == "medical"
    rows = pd.read_csv(args.csv).to_dict("records") if args.csv.exists() else []
    for seed in args.seed:
        for name in MEDICAL if is_medical else ["PACS"]:
            if not any(row["data"] == name and row["seed"] == seed for row in rows):
                rows += evaluate(name, seed, STREAMS[:1] if is_medical else STREAMS, args.out)
                files.write_text(args.csv, pd.DataFrame(rows).round(5).to_csv(index=False))
    summarise = print_medical if is_medical else print_streams
    summarise(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
