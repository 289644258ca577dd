"""Judge auto and the verdict on trained runs: whole targets, skewed ones, one class, and 20 images.

python benchmarks/auto.py --dataset PACS --preset cpu --csv cases.csv
python benchmarks/auto.py --dataset Office31 --preset probe --csv cases.csv --intruders PACS/*/{guitar,house}

Each run needs its bank. Rows replace those of the same run in the file, and results/auto/README.md explains them.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from styledg import adapt, evidence, extract_stats, files, flags, jobs, modes, tta
from styledg.images import decode, images_below
from styledg.labels import certify
from styledg.predictor import Deployment, Survey
from styledg.verdict import LabelFit, assess

SKEWED_DRAWS, SKEWED_IMAGES, CONCENTRATION = 10, 300, 0.3
SHORT_DRAWS, SHORT_IMAGES = 50, 20
LABEL_DRAWS, LABELS = 10, 40
PROMISE_DRAWS, PROMISE_LABELS, MAX_ERRORS, CONFIDENCE = 200, 300, (0.05, 0.1), 0.95
INTRUDER_SHARE = 0.05


def cases(labels: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    yield "whole", np.arange(len(labels))
    for _ in range(SKEWED_DRAWS):
        counts = rng.multinomial(SKEWED_IMAGES, rng.dirichlet([CONCENTRATION] * len(members)))
        yield "skewed", rng.permutation(np.concatenate([rng.permutation(own)[:n] for own, n in zip(members, counts)]))
    for own in members:
        yield "one_class", own
    for _ in range(SHORT_DRAWS):
        yield "short", rng.permutation(len(labels))[:SHORT_IMAGES]


def surveyed(engine: adapt.Engine, seen: evidence.Evidence, **settings) -> tuple[adapt.Method, Survey]:
    method = adapt.build(modes.parse("auto", settings), engine)
    notes, outputs = method.fit(seen), method.classify(seen)
    return method, Survey(seen, outputs["probs"], outputs["uncertainty"], notes)


def judge_rule(engine: adapt.Engine, seen: evidence.Evidence, labels: np.ndarray) -> Iterator[dict]:
    for case, rows in cases(labels, np.random.default_rng(0)):
        own, truth = evidence.rows(seen, torch.from_numpy(rows)), labels[rows]
        method, survey = surveyed(engine, own)
        shares = np.bincount(truth, minlength=len(engine.classes)).tolist()
        told = surveyed(engine, own, class_shares=dict(zip(engine.classes, shares)))[1]
        verdict = assess(method, survey, {}, None, CONFIDENCE).verdict
        found = {"plain": own["plain"].numpy(), "auto": survey.probs, "with_shares": told.probs}
        yield {
            "case": case,
            **{name: np.mean(probs.argmax(1) == truth) for name, probs in found.items()},
            "estimated": verdict["estimated_accuracy"],
            "marked": verdict["unfamiliar"] / len(rows),
            "far": verdict["far_share"],
        }


def judge_labels(engine: adapt.Engine, seen: evidence.Evidence, labels: np.ndarray) -> Iterator[dict]:
    """Scored on the images without labels."""
    method, survey = surveyed(engine, seen)
    marked, rng = evidence.unfamiliar(seen, engine.profile), np.random.default_rng(0)
    familiar, right = np.flatnonzero(~marked.numpy()), survey.probs.argmax(1) == labels
    fitting = LabelFit(method, seen, torch.from_numpy(survey.probs), marked)
    for _ in range(LABEL_DRAWS):
        rows = rng.permutation(familiar)[:LABELS]
        probs = fitting.fit(torch.from_numpy(rows), torch.from_numpy(labels[rows]))(seen).numpy()
        rest = np.delete(np.arange(len(labels)), rows)
        yield {"case": "labels", "auto": right[rest].mean(), "with_labels": np.mean((probs.argmax(1) == labels)[rest])}
    # Every label certifies here. Those that predict.py spares for fitting change the model, not the guarantee.
    wrong = ~right[familiar[np.argsort(survey.uncertainty[familiar], kind="stable")]]
    for max_error in MAX_ERRORS:
        for _ in range(PROMISE_DRAWS):
            ranks = rng.permutation(len(wrong))[: min(PROMISE_LABELS, len(wrong) // 2)]
            accepted = certify(ranks, wrong[ranks], len(wrong), max_error, CONFIDENCE)["accepted"]
            rest = np.setdiff1d(np.arange(accepted), ranks)
            held = not len(rest) or wrong[rest].mean() <= max_error
            yield {"case": f"max_error_{max_error}", "held": held, "accepted": accepted / len(labels)}


def judge_intruders(deployment: Deployment, seen: evidence.Evidence, folders: list[Path]) -> Iterator[dict]:
    count, paths = len(seen["plain"]), [path for folder in folders for path in images_below(folder)]
    chosen = np.random.default_rng(0).permutation(len(paths))[: round(count * INTRUDER_SHARE / (1 - INTRUDER_SHARE))]
    size, reading = deployment.engine.image_size, deployment.reading
    others = deployment.survey_pixels(lambda k: reading.square(decode(paths[chosen[k]])[0], size), len(chosen)).evidence
    marked = evidence.unfamiliar(evidence.joined([seen, others]), deployment.engine.profile).float()
    yield {"case": "intruders", "marked": float(marked[:count].mean()), "caught": float(marked[count:].mean())}


def target_evidence(run, fold: tta.Fold, engine: adapt.Engine) -> tuple[evidence.Evidence, np.ndarray]:
    """In the order of tta.py's stream. The pass is kept beside the run."""
    path, made_from = run.folder / "benchmark.pth", [run.checkpoint_digest(), run.bank_digest()]
    if not path.exists() or torch.load(path)["made_from"] != made_from:
        seen = extract_stats.gather(engine, fold.target, evidence.restyles(engine.trained, engine.bank))
        files.write_pth(path, {"made_from": made_from, "evidence": seen})
    order = adapt.stream_order([image.content for image in fold.target], run.seed)
    labels = np.array([engine.classes.index(fold.target[row].label) for row in order])
    return evidence.rows(torch.load(path)["evidence"], torch.tensor(order)), labels


def main() -> None:
    parser = flags.Parser(__doc__)
    flags.add_selection(parser)
    parser.add_argument("--csv", type=Path, required=True)
    parser.add_argument("--intruders", type=Path, nargs="+", metavar="FOLDER", help="images of other things")
    args = parser.parse_args()
    experiment = flags.open_experiment(args)
    cache = flags.open_trained_data(args, experiment)
    for run in flags.trained_runs(args, experiment, cache.dataset):
        deployment = Deployment(run.folder, modes.parse("auto"), args.device, "auto")
        if deployment.engine.profile is None:
            sys.exit(f"error: {run.folder} has no profile. Run extract_stats.py with --overwrite.")
        seen, labels = target_evidence(run, tta.open_fold(run, cache), deployment.engine)
        draws = [*judge_rule(deployment.engine, seen, labels), *judge_labels(deployment.engine, seen, labels)]
        draws += judge_intruders(deployment, seen, args.intruders) if args.intruders else []
        means = pd.DataFrame(draws).groupby("case", sort=False).mean().astype(float).round(4).reset_index()
        key = {
            "data": experiment.name,
            "preset": experiment.preset,
            "method": run.method,
            "target": run.fold,
            "seed": run.seed,
        }
        print(f"{run.name}\n{means.to_string(index=False, na_rep='')}", flush=True)
        rows = pd.DataFrame([key] * len(means)).join(means)
        if args.csv.exists():
            earlier = pd.read_csv(args.csv)
            rows = pd.concat([earlier[(earlier[list(key)] != pd.Series(key)).any(axis=1)], rows])
        files.write_text(args.csv, rows.to_csv(index=False))


if __name__ == "__main__":
    jobs.script(main)
