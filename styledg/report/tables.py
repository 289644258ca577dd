"""The tables that any experiment gets: accuracies, their differences, uncertainty, ablations and statistics."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from styledg.report import render
from styledg.report.collect import AUTO_NOTE, INPER_NOTE, Results, measure
from styledg.report.render import Cell, Number, Table
from styledg.report.significance import Effect
from styledg.runtime import files
from styledg.runtime.runs import kept_epoch

SPREAD_NOTE = "Percent; ± is the standard deviation over seeds, where there are several."

Column = tuple[str, Callable[[pd.DataFrame], Cell]]  # a heading, and the cell for a group of rows


def over_seeds(rows: pd.DataFrame, scale: float = 100, spec: str = ".1f", column: str = "accuracy") -> Number | None:
    values = scale * rows[column]
    return Number(float(values.mean()), float(values.std()) if len(values) > 1 else None, spec) if len(values) else None


def over_domains(rows: pd.DataFrame, domains: Sequence[str], scale: float = 100, spec: str = ".1f") -> Number | None:
    """Only with every domain: a mean over fewer would not compare. Its deviation is over the seeds that have all."""
    if set(rows["domain"]) != set(domains):
        return None
    # Not DataFrame.pivot, which is slow for the hundreds of cells in a report.
    values = dict(zip(zip(rows["seed"], rows["domain"]), scale * rows["accuracy"].to_numpy()))
    wide = np.array([[values.get((seed, domain), np.nan) for domain in domains] for seed in sorted(set(rows["seed"]))])
    whole = wide[~np.isnan(wide).any(axis=1)].mean(axis=1)
    return Number(float(np.nanmean(wide, axis=0).mean()), float(whole.std(ddof=1)) if len(whole) > 1 else None, spec)


def by_domain(domains: Iterable[str]) -> list[Column]:
    """A column for each, and then their mean."""

    def within(domain: str, rows: pd.DataFrame) -> Cell:
        return over_seeds(rows[rows["domain"] == domain])

    names = sorted(set(domains))
    return [*((name, partial(within, name)) for name in names), ("mean", partial(over_domains, domains=names))]


def measured(heading: str, *keys: str, domains: Sequence[str] = ()) -> Column:
    """The column of a figure in the summaries: its mean over seeds, and if they are given over the domains."""
    mean: Any = partial(over_domains, domains=domains) if domains else over_seeds
    return heading, lambda rows: mean(measure(rows, *keys), **{"scale": 1, "spec": ".3f"} if "AUROC" in heading else {})


def grouped(name: str, title: str, frame: pd.DataFrame, keys: list[str], columns: list[Column], **more: Any) -> Table:
    """A row for each combination of `keys` that has any of the figures."""
    groups = [(key, [cell(own) for _, cell in columns]) for key, own in frame.groupby(keys, sort=False)]
    rows = [[*(k if isinstance(k, str) else Number(k, spec="g") for k in key), *own] for key, own in groups if any(own)]
    return Table(name, title, [*keys, *(heading for heading, _ in columns)], rows, **more)


def accuracies(name: str, title: str, frame: pd.DataFrame, key: str, *notes: str) -> Table:
    return grouped(name, title, frame, [key], by_domain(frame["domain"]), notes=[SPREAD_NOTE, *notes], ranked=True)


def save_scores(
    frame: pd.DataFrame, path: Path, title: str, keys: list[str], scores: Mapping[str, str], notes: list[str]
) -> Table:
    """Print and save the means over seeds, and save each run's own as scores.csv. `scores` are columns by heading."""
    columns: list[Column] = [("seeds", len), *((name, partial(over_seeds, column=scores[name])) for name in scores)]
    ranked = "domain" not in keys or frame["domain"].nunique() == 1
    table = grouped(path.name, title, frame, keys, columns, notes=[SPREAD_NOTE, *notes], ranked=ranked)
    render.save(table, path.parent)
    listed = [*keys, "seed", *scores.values()]
    files.write_csv(path.with_name("scores.csv"), [listed, *frame[listed].itertuples(index=False)])
    print(f"\n{render.terminal(table)}\nTables and picture: {path.parent}")
    return table


def accuracy(results: Results) -> Table:
    parts = []
    for method, rows in results.rivals.groupby("method", sort=False):
        best = rows.groupby(["domain", "mode"], sort=False)["accuracy"].mean().groupby("domain").idxmax()
        oracle = rows[pd.MultiIndex.from_frame(rows[["domain", "mode"]]).isin(list(best))]
        parts += [rows, *[oracle.assign(pipeline=f"{method}/best mode (oracle)")] * (rows["mode"].nunique() > 1)]
    notes = [
        "A pipeline is training method/test-time mode; a style mode's final prediction includes the plain one.",
        "Oracle: the best mode of each domain, chosen by its target accuracy, which no user has.",
        *(caveat for caveat in results.caveats if caveat in (AUTO_NOTE, INPER_NOTE)),
    ]
    return accuracies("accuracy", "Accuracy by held-out domain", pd.concat(parts), "pipeline", *notes)


def source_by_target(results: Results) -> Table:
    runs = results.rivals["run"]
    sources, targets = [" + ".join(run.sources) or "all others" for run in runs], [run.test_domain for run in runs]
    frame, title = results.rivals.assign(sources=sources, domain=targets), "Accuracy by sources and target"
    return grouped(
        "source_by_target", title, frame, ["pipeline", "sources"], by_domain(targets)[:-1], notes=[SPREAD_NOTE]
    )


def choice_of_epoch(results: Results) -> Table:
    rows = []
    for run, record in results.trained.items():
        if (history := record["history"]) and all("target_accuracy" in entry for entry in history):
            rule = "balanced" if record["settings"]["checkpoint"] == "balanced" else "best"
            chosen = {"last": history[-1], "best validation": kept_epoch(history, rule)}
            chosen["best target (oracle)"] = max(history, key=lambda entry: entry["target_accuracy"])
            rows += [(f"{run.method}, {k}", run.fold, run.seed, own["target_accuracy"]) for k, own in chosen.items()]
    frame = pd.DataFrame(rows, columns=["epoch", "domain", "seed", "accuracy"])
    note = (
        "Plain predictions. The oracle's epoch is chosen by the target's labels, which no user has; it is never kept."
    )
    return accuracies("epochs", "What the choice of epoch is worth", frame, "epoch", note)


def measures(results: Results) -> dict[str, Table]:
    """By name, the tables with a row for each pipeline, and means over the domains."""

    def table(name: str, title: str, columns: Mapping[str, str], note: str, needs: str) -> Table:
        own = [measured(heading, *keys.split(), domains=results.domains) for heading, keys in columns.items()]
        notes = [f"Means over the held-out domains; percent, except AUROC. {note}"]
        frame = results.main if name in ("quality", "prototypes") else results.rivals
        return grouped(name, title, frame, ["pipeline"], own, notes=notes, needs=needs, ranked=name == "overview")

    both = ["balanced accuracy", "accuracy"][:: 1 if results.led_by_balance else -1]
    three = {"final": "accuracy", "restyled only": "restyled_accuracy", "mean per source": "mean_source_accuracy"}
    scores = {"variance": "summed_variance", "entropy": "entropy", "1 - top": "one_minus_top"}
    detectors = {f"AUROC {name}": f"pseudo_label_auroc {name.lower()}" for name in ("HomeoScore", "entropy")}
    made = [
        table(
            "overview",
            " and ".join(both).capitalize(),
            {name: name.replace(" ", "_") for name in both},
            "Balanced accuracy is the mean of the classes' recalls; ± is the standard deviation over seeds.",
            "The mode plain, on every held-out domain,",
        ),
        table(
            "quality",
            "The three accuracies, balance and calibration",
            three | {"balanced": "balanced_accuracy", "calibration error": "calibration_error"},
            "The prototype modes are scored as their papers define them, by a flat softmax; predict.py calibrates it.",
            "A style mode, such as single_1,",
        ),
        table(
            "uncertainty",
            "Label-free scores as detectors of errors",
            {f"{k} {name}": f"uncertainty {scores[name]} {k.lower()}" for k in ("AUROC", "gain") for name in scores},
            "Gain is the drop curve's area above the random line. AUROC is undefined where a run has no errors.",
            "A style mode with several sources, and a run with errors,",
        ),
        table(
            "prototypes",
            "Admission to the prototype banks",
            {"admitted": "admitted_share", "of them right": "admitted_accuracy", **detectors},
            "AUROC is for finding the wrong pseudo-labels among all images.",
            "The mode hoper or t3a",
        ),
    ]
    return {one.name: one for one in made}


def ablation_rows(results: Results, setting: str) -> pd.DataFrame:
    """The pipelines that vary `setting`, and the default beside them, with its `value` out of their names."""
    frame, pattern = results.frame, rf"@{setting}=([\d.]+)"
    values = {
        "method": [results.trained[run]["settings"].get(f"method.{setting}") for run in frame["run"]],
        "mode": [summary.get("settings", {}).get(setting) for summary in frame["summary"]],
    }
    parts, cell = [], ["pipeline", "domain", "seed"]
    for column, suffix in {"method": " (in training)", "mode": ""}.items():
        bare = frame.assign(**{column: frame[column].str.replace(pattern, "", regex=True)})
        series = bare["method"] + "/" + bare["mode"] + suffix
        rows = frame.assign(pipeline=series, value=pd.Series(values[column], frame.index, float))
        varied = rows.loc[frame[column] != bare[column], cell].drop_duplicates()
        parts.append(rows.dropna(subset="value").merge(varied, on=cell).drop_duplicates([*cell, "value"]))
    return pd.concat(parts).sort_values(["pipeline", "value"])


def ablation(results: Results, setting: str) -> Table:
    rows = ablation_rows(results, setting).rename(columns={"value": (words := setting.replace("_", " "))})
    notes = [SPREAD_NOTE, "These are target accuracies: a value picked from them is an oracle's choice."]
    needs, columns = f"A variant such as hoper@{setting}=...", by_domain(rows["domain"])
    return grouped(
        f"ablation_{setting}", f"Ablation: {words}", rows, ["pipeline", words], columns, notes=notes, needs=needs
    )


def auto_choices(results: Results) -> Table:
    chosen = results.frame[results.frame["mode"].str.fullmatch(r"auto(_v\d)?")].to_dict("records")
    rows = [[own["run"].name, own["mode"], *map(own["summary"]["auto"].get, ("choice", "reason"))] for own in chosen]
    notes = ["Each choice was made from unlabelled images."]
    return Table("auto", "What auto chose", ["run", "mode", "choice", "reason"], rows, notes, needs="The mode auto")


def numbers(effect: Mapping[str, Any], keys: str, scale: float = 1, spec: str = ".4f") -> list[Cell]:
    """p-values are never scaled."""
    shown = {key: (1, ".2g") if key.startswith("p") else (scale, spec) for key in keys.split()}
    return [None if effect[k] is None else Number(factor * effect[k], spec=own) for k, (factor, own) in shown.items()]


def comparisons(effects: Sequence[Effect], reference: str) -> Table:
    ranked = sorted(effects, key=lambda effect: -effect["mean"])
    rows = [[own["mode"], own["n"], *numbers(own, "mean ci_low ci_high p p_holm", 100, "+.1f")] for own in ranked]
    header = ["pipeline", "pairs", "difference", "95% from", "to", "p", "Holm p"]
    notes = ["Points of accuracy; paired by domain and seed, with t intervals. Each domain weighs the same."]
    needs = "A second method or mode, on two domains or seeds,"
    return Table("comparisons", f"Differences from {reference}", header, rows, notes, needs=needs)
