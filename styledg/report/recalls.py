"""Where a pipeline fails, class by class."""

import pandas as pd

from styledg.report.collect import Results
from styledg.report.render import Number, Table
from styledg.runtime.errors import some
from styledg.training import class_scores

MOST_CLASSES = 40  # in the table
NEXT_STEPS = (
    "Next, for new images: run train.py with --test-domain none, then extract_stats.py, then predict.py with --sample. "
    "Labels for that sample measure the model there, and correct it."
)


def of(results: Results, pipeline: str) -> pd.DataFrame:
    """By fold and class, the `images`, the number `predicted` and the `recall`, as means over the seeds."""
    rows = []
    for row in results.frame[results.frame["pipeline"] == pipeline].itertuples():
        for label, scores in row.summary["by_class"].items():
            if scores["images"]:
                rows.append({"fold": row.domain, "label": label, **scores})
    columns = ["fold", "label", "images", "predicted", "recall"]
    return pd.DataFrame(rows, columns=columns).groupby(["fold", "label"]).mean()


def table(pipeline: str, scores: pd.DataFrame) -> Table:
    percents = 100 * scores["recall"].unstack("fold")
    worst_first = percents.mean(axis=1).sort_values(kind="stable").index[:MOST_CLASSES]
    rows = []
    for label, *values in percents.loc[worst_first].itertuples():
        rows.append([label, *(None if pd.isna(value) else Number(value, spec=".0f") for value in values)])
    note = f"Percent, for {pipeline}. It lists {len(rows)} of the {len(percents)} classes, the worst first."
    return Table("recall", "Recall per class", ["class", *percents.columns], rows, [note])


def never_predicted(pipeline: str, scores: pd.DataFrame) -> str | None:
    phrases = []
    for fold, of_fold in scores.groupby("fold"):
        by_class = of_fold.droplevel("fold").to_dict()
        if classes := class_scores.never_predicted(by_class["images"], by_class["predicted"]):
            phrases.append(f"{some(classes, 3)} in {fold}")
    return f"{pipeline} never predicts {some(phrases, 2)}." if phrases else None


def advice(pipeline: str, scores: pd.DataFrame) -> list[str]:
    """Say how far to trust the pipeline, where it fails most, and what to do next."""
    if scores.empty:
        return []
    balanced = scores["recall"].groupby("fold").mean().sort_values()
    worst_and_best = dict.fromkeys([balanced.index[0], balanced.index[-1]])  # They may be the same fold.
    reached = " to ".join(f"{balanced[fold]:.1%} on {fold}" for fold in worst_and_best)
    fold, label = scores["recall"].idxmin()
    worst = scores.loc[fold, label]
    return [
        f"On a domain that it has not seen, {pipeline} has a balanced accuracy of {reached}. A new one may be harder.",
        f"It does worst on {label} in {fold}, where it finds {worst['recall']:.0%} of {worst['images']:.0f} images.",
        NEXT_STEPS,
    ]
