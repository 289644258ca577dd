"""Judge auto, the use of labels and the verdict on the development sets, over features that are computed once.

    python benchmarks/sites.py --out runs/sites --csv results/auto/cases.csv
    python benchmarks/sites.py --out runs/sites --data BloodCells --preset probe --csv cases.csv

It trains what is missing. Rows replace those of the same data and preset in the file; results/auto/README.md has more.
"""

import argparse
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import common  # noqa: F401 (puts the repository on the path)
import numpy as np
import pandas as pd
import torch

from styledg import Predictor, extract_stats, selection, train, tta
from styledg.adapt import protocol
from styledg.data.streams import stream_order
from styledg.runtime import files
from styledg.site import auto, evidence, sites, verdict

ROOT = Path(os.environ.get("DATA_ROOT", "data"))
DATA = {  # by name: the folder, and what training leaves out
    "BloodCells": ("BloodCells", []),
    "BreastUltrasound": ("BreastUltrasound", []),
    "Office31": ("Office31", []),
    "PACS-3": ("PACS", ["sketch"]),
}
LACKING = {"BloodCells": "monocyte"}  # a class that a further model is trained without
DRAWS, LABELS, SHORT, SKEWED, CONCENTRATION, MAX_ERROR = 20, 40, 30, 300, 0.5, 0.1
SIZES = (40, 80, 160, 320)  # through which a sample grows until its bound is met


def trained(name: str, preset: str, out: Path, more: list[str]) -> Iterator[tuple[str, Predictor, dict, np.ndarray]]:
    """Each fold's target, model, evidence in the order of tta.py's stream, and labels."""
    folder, left_out = DATA[name]
    given = ["--dataset", str(ROOT / folder), "--out", str(out), "--preset", preset]
    given += ["--exclude", *left_out, *more] if left_out or more else []
    for stage in (train, extract_stats):
        stage.main(args := stage.get_parser().parse_args(given))
    experiment = selection.open_experiment(args)
    cache = selection.open_trained_data(args, experiment)
    args.exclude = left_out
    whole = selection.open_data(args, experiment)
    for run in selection.trained_runs(args, experiment, cache.dataset):
        predictor, path = Predictor(run.folder, "auto"), run.folder / "benchmark.npz"
        target = whole.domain(run.test_domain, predictor.engine.image_size, predictor.reading)[0]
        left = set(tta.open_fold(run, cache).left_out)
        target = [target[row] for row in stream_order([image.content for image in target], run.seed)]
        target = [image for image in target if image.path not in left]
        if not path.exists() or path.stat().st_mtime < (run.folder / "bank.json").stat().st_mtime:
            stream = predictor.engine.stream(target, varied=True)
            protocol.drive(predictor.engine, {"": (look := evidence.WholeLook())}, stream)
            files.write_npz(path, evidence.rows(look.seen, slice(None)))
        index = {label: k for k, label in enumerate(predictor.classes)}
        yield run.test_domain, predictor, files.read_npz(path), np.array([index.get(i.label, -1) for i in target])


def scores(predicted: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    recalls = [np.mean(predicted[truth == k] == k) for k in np.unique(truth)]
    return {"accuracy": np.mean(predicted == truth), "balanced": np.mean(recalls), "worst": min(recalls)}


def parts(truth: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    members = [np.flatnonzero(truth == label) for label in np.unique(truth)]
    yield "whole", np.arange(len(truth))
    for _ in range(DRAWS):
        counts = rng.multinomial(SKEWED, rng.dirichlet([CONCENTRATION] * len(members)))
        yield "skewed", rng.permutation(np.concatenate([rng.permutation(own)[:n] for own, n in zip(members, counts)]))
        yield "short", rng.permutation(len(truth))[:SHORT]
    yield from (("one_class", own) for own in members)


def fitted(predictor: Predictor, seen: dict, rows: np.ndarray) -> sites.Fit:
    predictor.method.finish({name: values[rows] for name, values in seen.items()})
    return sites.Fit(predictor.engine, predictor.method.seen, predictor.method.rule)


def without_labels(fit: sites.Fit, truth: np.ndarray) -> Iterator[dict]:
    """Also auto with each of its steps left out, and with the true shares."""
    rule, predicted = fit.rule, fit.probs.argmax(1)
    interval = verdict.figures(fit, predicted)["accuracy_interval"]
    found = scores(predicted.numpy(), truth) | {"given": interval is not None}
    found |= {"covered": interval[0] <= found["accuracy"] <= interval[1], "width": np.ptp(interval)} if interval else {}
    yield {"mode": "auto", **found}
    shares = torch.tensor(np.bincount(truth[truth >= 0], minlength=fit.probs.shape[1]) / max(1, (truth >= 0).sum()))
    rules = {"plain": auto.Rule(), "start": auto.Rule(rule.start), "shares": rule.with_shares(fit.seen, shares)}
    for step in ("centred", "prototypes", "smooth", "small classes kept"):
        rules[f"no {step}"] = replace(rule, steps={name: own for name, own in rule.steps.items() if name != step})
    yield from ({"mode": name, **scores(own(fit.seen).argmax(1).numpy(), truth)} for name, own in rules.items())


def with_labels(fit: sites.Fit, truth: np.ndarray, rng: np.random.Generator, bound: bool) -> Iterator[dict]:
    """Scored on the images that stay unlabelled."""
    order = rng.permutation(len(truth)).tolist()

    def taught(count: int, max_error: float | None) -> tuple[dict, sites.Fit]:
        known = {row: int(truth[row]) for row in order[:count]}
        own = replace(fit, wishes=sites.Wishes(max_error=max_error), known=known, sample=order[:count])
        site = own.site()
        answers = site.answers(site.rule(fit.seen), fit.familiarity.likeness)
        return {name: values.numpy()[order[count:]] for name, values in answers.items()}, own

    (answers, own), rest = taught(LABELS, None), truth[order[LABELS:]]
    found, measured = scores(answers["prediction"], rest), own.found["measured"]
    balanced = measured["balanced_accuracy"]
    covered = {"covered": measured["low"] <= found["accuracy"] <= measured["high"]}
    covered["balanced_covered"] = balanced["low"] <= found["balanced"] <= balanced["high"]
    yield {"mode": "labels", **found, **covered, "width": measured["high"] - measured["low"]}
    yield {"mode": "auto on the rest", **scores(fit.probs.argmax(1).numpy()[order[LABELS:]], rest)}
    for count in (size for size in SIZES if bound and size < 0.7 * len(truth)):
        answers, own = taught(count, MAX_ERROR)
        if count == LABELS:
            yield {"mode": "labels with --max-error", **scores(answers["prediction"], rest)}
        if own.found["certificate"]["accepted"]:
            break
    if bound:
        wrong = (answers["prediction"] != truth[order[count:]])[~answers["review"]]
        yield {"mode": "bound", "given": len(wrong) > 0, "covered": wrong.sum() <= MAX_ERROR * len(wrong)}


def judge(predictor: Predictor, seen: dict, truth: np.ndarray) -> Iterator[dict]:
    rng = np.random.default_rng(0)
    for case, rows in parts(truth, rng):
        fit = fitted(predictor, seen, rows)
        found = list(without_labels(fit, truth[rows]))
        for _ in range(DRAWS if case == "whole" else len(rows) >= 2 * LABELS and case == "skewed"):
            found += with_labels(fit, truth[rows], rng, bound=case == "whole")
        yield from ({"case": case, **row} for row in found)
    for _ in range(DRAWS // 2):  # a site file, on images that it has not seen
        first, second = np.array_split(rng.permutation(len(truth)), 2)
        later = {name: torch.from_numpy(values[second]) for name, values in seen.items()}
        for name, rule in {"plain": auto.Rule(), "auto": fitted(predictor, seen, first).rule}.items():
            yield {"case": "other_half", "mode": name, **scores(rule(later).argmax(1).numpy(), truth[second])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="keeps the runs and their features")
    parser.add_argument("--csv", type=Path, required=True)
    parser.add_argument("--data", nargs="+", choices=DATA, default=list(DATA))
    parser.add_argument("--preset", nargs="+", default=["probe", "cpu"])
    args, keys = parser.parse_args(), ["data", "preset", "target", "case", "mode"]
    for preset in args.preset:
        for name in args.data:
            rows = []
            for target, *run in trained(name, preset, args.out, []):
                rows += [{"target": target, **row} for row in judge(*run)]
            for target, *run in trained(name, preset, args.out / "lacking", [LACKING[name]]) if name in LACKING else ():
                rows += [row | {"target": target, "case": "lacking"} for row in judge(*run) if row["case"] == "whole"]
            draws = pd.DataFrame(rows).assign(data=name, preset=preset).set_index(keys).astype(float)
            means = (
                draws.groupby(keys, sort=False).mean().assign(draws=draws.groupby(keys).size()).round(4).reset_index()
            )
            print(means.drop(columns=keys[:2]).to_string(index=False, na_rep=""), flush=True)
            if args.csv.exists():
                means = pd.concat([pd.read_csv(args.csv).query("data != @name or preset != @preset"), means])
            files.write_text(args.csv, means.to_csv(index=False))


if __name__ == "__main__":
    main()
