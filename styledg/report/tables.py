"""The tables that any experiment gets: accuracies, their differences, uncertainty and ablations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from styledg.report import render
from styledg.report.caveats import AUTO_NOTE, INPER_NOTE
from styledg.report.collect import Results, measure
from styledg.report.render import Cell, Number, Table
from styledg.report.significance import Effect
from styledg.runtime import files
from styledg.runtime.settings import spell
from styledg.training.checkpoints import kept_epoch

SPREAD_NOTE = "Percent; ± is the standard deviation over seeds, where there are several."

Column = tuple[str, Callable[[pd.DataFrame], Cell]]  # a heading, and what makes the cell for a group of rows


def over_seeds(rows: pd.DataFrame, scale: float = 100, spec: str = ".1f", column: str = "accuracy") -> Number | None:
    """Return the mean of a column, with its standard deviation if there are several rows."""
    values = scale * rows[column]
    if not len(values):
        return None
    deviation = float(values.std()) if len(values) > 1 else None
    return Number(float(values.mean()), deviation, spec)


def over_domains(rows: pd.DataFrame, domains: Sequence[str], scale: float = 100, spec: str = ".1f") -> Number | None:
    """Return the mean of the domains' accuracies, with its deviation over the seeds that have every domain.

    It is None if a domain is missing, because a mean over fewer would not compare.
    """
    if set(rows["domain"]) != set(domains):
        return None
    # DataFrame.pivot would be too slow for the hundreds of cells in a report.
    values = dict(zip(zip(rows["seed"], rows["domain"]), scale * rows["accuracy"].to_numpy()))
    seeds = sorted(set(rows["seed"]))
    grid = np.array([[values.get((seed, domain), np.nan) for domain in domains] for seed in seeds])  # (seeds, domains)
    domain_means = np.nanmean(grid, axis=0)
    has_every_domain = ~np.isnan(grid).any(axis=1)
    seed_means = grid[has_every_domain].mean(axis=1)
    deviation = float(seed_means.std(ddof=1)) if len(seed_means) > 1 else None
    return Number(float(domain_means.mean()), deviation, spec)


def domain_columns(domains: Iterable[str], with_mean: bool = True) -> list[Column]:
    """Make a column of accuracies for each domain, and then one for their mean."""

    def within(domain: str, rows: pd.DataFrame) -> Cell:
        return over_seeds(rows[rows["domain"] == domain])

    names = sorted(set(domains))
    columns: list[Column] = [(name, partial(within, name)) for name in names]
    if with_mean:
        columns.append(("mean", partial(over_domains, domains=names)))
    return columns


def summary_column(heading: str, *keys: str, domains: Sequence[str] = ()) -> Column:
    """Make a column of the figure that the summaries hold under these nested keys.

    A cell is its mean over the seeds, and over `domains` if they are given. All but an AUROC are in percent.
    """
    scale, spec = (1, ".3f") if "AUROC" in heading else (100, ".1f")

    def cell(rows: pd.DataFrame) -> Cell:
        measured = measure(rows, *keys)
        if domains:
            return over_domains(measured, domains, scale, spec)
        return over_seeds(measured, scale, spec)

    return heading, cell


def grouped(
    name: str, title: str, frame: pd.DataFrame, keys: list[str], columns: list[Column], **table_fields: Any
) -> Table:
    """Make a table with a row for each combination of `keys` that has any of the figures."""
    rows = []
    for key_values, group in frame.groupby(keys, sort=False):
        cells = [make_cell(group) for _, make_cell in columns]
        if any(cells):
            labels = [value if isinstance(value, str) else Number(value, spec="g") for value in key_values]
            rows.append([*labels, *cells])
    headings = [heading for heading, _ in columns]
    return Table(name, title, [*keys, *headings], rows, **table_fields)


def accuracies(name: str, title: str, frame: pd.DataFrame, key: str, *notes: str) -> Table:
    """Make a table of accuracies with a row for each value of `key`, and a column for each domain."""
    columns = domain_columns(frame["domain"])
    return grouped(name, title, frame, [key], columns, notes=[SPREAD_NOTE, *notes], ranked=True)


def save_scores(
    frame: pd.DataFrame, path: Path, title: str, keys: list[str], scores: Mapping[str, str], notes: list[str]
) -> None:
    """Print and save the means over seeds, and save each run's scores as scores.csv.

    `scores` maps each heading to a column of `frame`.
    """
    columns: list[Column] = [("seeds", len)]
    for heading, column in scores.items():
        columns.append((heading, partial(over_seeds, column=column)))
    ranked = "domain" not in keys or frame["domain"].nunique() == 1
    table = grouped(path.name, title, frame, keys, columns, notes=[SPREAD_NOTE, *notes], ranked=ranked)
    render.save(table, path.parent)
    header = [*keys, "seed", *scores.values()]
    files.write_csv(path.with_name("scores.csv"), [header, *frame[header].itertuples(index=False)])
    print(f"\n{render.terminal(table)}\nTables: {path.parent}")


def accuracy(results: Results) -> Table:
    notes = ["A pipeline is training method/test-time mode; a style mode's final prediction includes the plain one."]
    notes += [caveat for caveat in results.caveats if caveat in (AUTO_NOTE, INPER_NOTE)]
    return accuracies("accuracy", "Accuracy by held-out domain", results.rivals, "pipeline", *notes)


def source_by_target(results: Results) -> Table:
    runs = results.rivals["run"]
    sources = [" + ".join(run.sources) or "all others" for run in runs]
    targets = [run.test_domain for run in runs]
    frame = results.rivals.assign(sources=sources, domain=targets)
    columns = domain_columns(targets, with_mean=False)
    title = "Accuracy by sources and target"
    return grouped("source_by_target", title, frame, ["pipeline", "sources"], columns, notes=[SPREAD_NOTE])


def choice_of_epoch(results: Results) -> Table:
    """Compare three ways to choose the epoch, on the runs that scored the target after each one."""
    rows = []
    for run, record in results.trained.items():
        history = record["history"]
        if not history or not all("target_accuracy" in entry for entry in history):
            continue
        rule = "balanced" if record["settings"]["checkpoint"] == "balanced" else "best"
        choices = {
            "last": history[-1],
            "best validation": kept_epoch(history, rule),
            "best target (oracle)": max(history, key=lambda entry: entry["target_accuracy"]),
        }
        for choice, entry in choices.items():
            rows.append((f"{run.method}, {choice}", run.fold, run.seed, entry["target_accuracy"]))
    frame = pd.DataFrame(rows, columns=["epoch", "domain", "seed", "accuracy"])
    note = (
        "Plain predictions. The oracle's epoch is chosen by the target's labels, which no user has; it is never kept."
    )
    return accuracies("epochs", "What the choice of epoch is worth", frame, "epoch", note)


def _means(name: str, title: str, rows: pd.DataFrame, figures: Mapping[str, Sequence[str]], note: str) -> Table:
    """Make a table with a row for each pipeline. `figures` has each column's nested keys in a summary."""
    domains = sorted(set(rows["domain"]))
    columns = [summary_column(heading, *keys, domains=domains) for heading, keys in figures.items()]
    notes = [f"Means over the held-out domains; percent, except AUROC. {note}"]
    return grouped(name, title, rows, ["pipeline"], columns, notes=notes)


def overview(results: Results) -> Table:
    """Show accuracy and balanced accuracy, with the main measure first."""
    headings = ["accuracy", "balanced accuracy"]
    if results.led_by_balance:
        headings.reverse()
    figures = {heading: [heading.replace(" ", "_")] for heading in headings}
    note = "Balanced accuracy is the mean of the classes' recalls; ± is the standard deviation over seeds."
    return replace(_means("overview", " and ".join(headings).capitalize(), results.rivals, figures, note), ranked=True)


def quality(results: Results) -> Table:
    figures = {
        "final": ["accuracy"],
        "restyled only": ["restyled_accuracy"],
        "mean per source": ["mean_source_accuracy"],
        "balanced": ["balanced_accuracy"],
        "calibration error": ["calibration_error"],
    }
    note = "The prototype modes are scored as their papers define them, by a flat softmax; predict.py calibrates it."
    return _means("quality", "The three accuracies, balance and calibration", results.main, figures, note)


def uncertainty(results: Results) -> Table:
    scores = {"variance": "summed_variance", "entropy": "entropy", "1 - top": "one_minus_top"}
    figures = {}
    for metric in ("AUROC", "gain"):
        for name, score in scores.items():
            figures[f"{metric} {name}"] = ["uncertainty", score, metric.lower()]
    note = "Gain is the drop curve's area above the random line. AUROC is undefined where a run has no errors."
    return _means("uncertainty", "Label-free scores as detectors of errors", results.rivals, figures, note)


def prototypes(results: Results) -> Table:
    figures = {
        "admitted": ["admitted_share"],
        "of them right": ["admitted_accuracy"],
        "AUROC HomeoScore": ["pseudo_label_auroc", "homeoscore"],
        "AUROC entropy": ["pseudo_label_auroc", "entropy"],
    }
    note = "AUROC is for finding the wrong pseudo-labels among all images."
    return _means("prototypes", "Admission to the prototype banks", results.main, figures, note)


def ablation_rows(results: Results, setting: str) -> pd.DataFrame:
    """Return the rows that vary `setting`, and the default beside them.

    The setting moves from a pipeline's name to the column `value`, so that its variants share a name.
    """
    frame = results.frame
    in_training = [results.trained[run]["settings"].get(f"method.{setting}") for run in frame["run"]]
    at_test_time = [summary.get("settings", {}).get(setting) for summary in frame["summary"]]
    series_and_run = ["pipeline", "domain", "seed"]
    parts = []
    for column, values, suffix in (("method", in_training, " (in training)"), ("mode", at_test_time, "")):
        bare = frame.copy()
        bare[column] = frame[column].str.replace(rf"@{setting}=[^@]*", "", regex=True)
        rows = frame.assign(
            pipeline=bare["method"] + "/" + bare["mode"] + suffix,
            value=pd.Series(_numbers_or_words(values), frame.index),
        )
        varied = rows.loc[frame[column] != bare[column], series_and_run].drop_duplicates()
        with_defaults = rows.dropna(subset="value").merge(varied, on=series_and_run)
        parts.append(with_defaults.drop_duplicates([*series_and_run, "value"]))
    return pd.concat([part for part in parts if len(part)] or parts).sort_values(["pipeline", "value"])


def _numbers_or_words(values: Sequence[Any]) -> list[Any]:
    if all(type(value) in (int, float) for value in values if value is not None):
        return [np.nan if value is None else float(value) for value in values]
    return [None if value is None else spell(value) for value in values]


def ablation(results: Results, setting: str) -> Table:
    label = setting.replace("_", " ")
    rows = ablation_rows(results, setting).rename(columns={"value": label})
    columns = domain_columns(rows["domain"])
    notes = [SPREAD_NOTE, "These are target accuracies: a value picked from them is an oracle's choice."]
    return grouped(f"ablation_{setting}", f"Ablation: {label}", rows, ["pipeline", label], columns, notes=notes)


def effect_cells(effect: Mapping[str, Any], keys: Sequence[str], scale: float = 1, spec: str = ".4f") -> list[Cell]:
    """Make a cell of each of these figures of an effect. A p-value is never scaled, and has two significant digits."""
    cells: list[Cell] = []
    for key in keys:
        value = effect[key]
        if value is None:
            cells.append(None)
        elif key.startswith("p"):
            cells.append(Number(value, spec=".2g"))
        else:
            cells.append(Number(scale * value, spec=spec))
    return cells


def comparisons(effects: Sequence[Effect], reference: str) -> Table:
    """Show the paired differences from the reference, the largest gain first."""
    rows = []
    for effect in sorted(effects, key=lambda effect: -effect["mean"]):
        cells = effect_cells(effect, ["mean", "ci_low", "ci_high", "p", "p_holm"], scale=100, spec="+.1f")
        rows.append([effect["mode"], effect["n"], *cells])
    header = ["pipeline", "pairs", "difference", "95% from", "to", "p", "Holm p"]
    notes = ["Points of accuracy; paired by domain and seed, with t intervals. Each domain weighs the same."]
    return Table("comparisons", f"Differences from {reference}", header, rows, notes)
