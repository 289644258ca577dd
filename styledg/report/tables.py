"""The report's tables: both papers' with their published figures beside ours, and our own."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from styledg import files, metrics, modes
from styledg.metrics import THESIS_SCORE
from styledg.report import render
from styledg.report.collect import AUTO_NOTE, INPER_NOTE, Results, figure, measure
from styledg.report.render import Cell, Number, Table
from styledg.report.significance import CELL, THESIS_THREE, Effect, over_runs, t_interval
from styledg.settings import Settings

SPREAD_NOTE = "Percent; ± is the standard deviation over seeds, where there are several."
NEEDS = {
    "quality": "A style mode, such as single_1,",
    "uncertainty": "A style mode with several sources, and a run with errors,",
    "prototypes": "The mode hoper or t3a",
}
INPER_ROWS = {
    "baseline/plain": "Baseline",
    "mixup/plain": "Mixup",
    "padain/plain": "pAdaIN",
    "mixstyle/plain": "MixStyle",
    "dsu/plain": "DSU",
    "enin/plain": "EnIn alone",
    "enin/hoper_unfiltered": "InPer without HomeoScore",
    "enin/hoper": "InPer (EnIn + HoPer)",
}
QUOTED_ROWS = {
    f"{name.lower().replace('-', '_')}/plain": name for name in ("RSC", "L2A-OT", "CIRL", "SelfReg", "SagNet", "I2-ADR")
}
# What has to hold for a run to follow a paper, beside its preset.
PAPER_RECIPES: dict[str, tuple[str, Settings]] = {
    "thesis": ("thesis", {"backbone": "resnet50"}),
    "inper_1": ("inper18", {"backbone": "resnet18"}),
    "inper_2": ("inper50", {"backbone": "resnet50"}),
}
PAPERS_SHARE = {"weights": "IMAGENET1K_V1", "image_size": 224, "epochs": 50, "freeze": None}
V1_ON_HUB = "timm/{backbone}.tv_in1k"  # the same weights under another name


@cache
def _published() -> dict[tuple[str, ...], Number]:
    with Path(__file__).with_name("published.csv").open() as file:
        return {
            tuple(key): Number(float(value), float(sd) if sd else None, f".{len(value.partition('.')[2])}f")
            for *key, value, sd in list(csv.reader(file))[1:]
        }


def with_quotes(
    table: Table, results: Results | None, source: str, rows: Sequence[str], columns: Mapping[str, str]
) -> Table:
    """Put the published value after each of `columns` (header: key), if the paper reports this data set."""
    if results is None or results.known is None or results.chosen_sources:
        return table
    header, body = list(table.header), [list(row) for row in table.rows]
    for name, key in columns.items():
        quotes = [_published().get((source, results.known.name, row, key)) for row in rows]
        if any(quotes):
            position = header.index(name) + 1
            header.insert(position, f"{name} (quoted)")
            for row, quote in zip(body, quotes):
                row.insert(position, quote)
    if header == table.header:
        return table
    return replace(table, header=header, rows=body, notes=[*table.notes, _quote_note(results, source)])


def _quote_note(results: Results, source: str) -> str:
    paper = "Tang et al. (2024)" if source.startswith("inper") else "Ahlers (2025)"
    preset, own = PAPER_RECIPES.get(source, PAPER_RECIPES["thesis"])
    differences = []
    for run, record in results.trained.items():
        ours = record["settings"]
        if ours["weights"] == V1_ON_HUB.format(backbone=ours["backbone"]):
            ours = ours | {"weights": PAPERS_SHARE["weights"]}
        differences += [f"{k} {ours[k]} (paper: {v})" for k, v in (own | PAPERS_SHARE).items() if ours[k] != v]
        if run.experiment.preset != preset:
            differences.append(f"preset {run.experiment.preset}, not {preset}")
        if record["tuning"]:
            differences.append("tuned optimiser settings")
        differences += [f"{name} changed" for name in record["changed"] if name not in own | PAPERS_SHARE]
    if preset == "thesis" and results.style_method() not in ("baseline", "mixstyle"):
        differences.append(f"training with {results.style_method()}")
    note = f"Quoted columns are from {paper} and were not measured here."
    if source in ("thesis_1", "thesis_2"):
        note += " Its ± for a style mode's accuracy is over sources and seeds together."
    if differences:
        note += f" The recipe differs, so the two are not comparable: {', '.join(dict.fromkeys(differences))}."
    return note


def over_seeds(rows: pd.DataFrame, scale: float = 100, spec: str = ".1f", column: str = "accuracy") -> Number | None:
    values = scale * rows[column]
    return Number(float(values.mean()), float(values.std()) if len(values) > 1 else None, spec) if len(values) else None


def over_domains(
    rows: pd.DataFrame, domains: Sequence[str], scale: float = 100, spec: str = ".1f", column: str = "accuracy"
) -> Number | None:
    """Only with every domain: a mean over fewer would not compare. Its deviation is over the seeds that have all."""
    if set(rows["domain"]) != set(domains):
        return None
    # Not DataFrame.pivot, which is slow for the hundreds of cells in a report.
    values = dict(zip(zip(rows["seed"], rows["domain"]), scale * rows[column].to_numpy()))
    wide = np.array([[values.get((seed, domain), np.nan) for domain in domains] for seed in sorted(set(rows["seed"]))])
    whole = wide[~np.isnan(wide).any(axis=1)].mean(axis=1)
    return Number(float(np.nanmean(wide, axis=0).mean()), float(whole.std(ddof=1)) if len(whole) > 1 else None, spec)


def by_domain(rows: pd.DataFrame, domains: Sequence[str]) -> list[Cell]:
    return [*(over_seeds(rows[rows["domain"] == domain]) for domain in domains), over_domains(rows, domains)]


def save_scores(
    frame: pd.DataFrame,
    folder: Path,
    name: str,
    title: str,
    keys: list[str],
    scores: Mapping[str, str],
    notes: list[str],
) -> Table:
    """Print and save the means over seeds, and save each run's own as scores.csv. `scores` are columns by heading."""
    rows: list[list[Cell]] = [
        [*map(str, key), len(own), *(over_seeds(own, column=column) for column in scores.values())]
        for key, own in frame.groupby(keys, sort=False)
    ]
    ranked = "domain" not in keys or frame["domain"].nunique() == 1
    render.save(table := Table(name, title, [*keys, "seeds", *scores], rows, [SPREAD_NOTE, *notes], ranked), folder)
    columns = [*keys, "seed", *scores.values()]
    files.write_csv(folder / "scores.csv", [columns, *frame[columns].itertuples(index=False)])
    print(f"\n{render.terminal(table)}\nTables and picture: {folder}")
    return table


def oracle(rows: pd.DataFrame) -> pd.DataFrame:
    """In each domain, the rows of the mode with the best mean on that very target."""
    means = rows.groupby(["domain", "mode"], sort=False)["accuracy"].mean()
    return rows[pd.MultiIndex.from_frame(rows[["domain", "mode"]]).isin(list(means.groupby("domain").idxmax()))]


def _group_table(name: str, title: str, frame: pd.DataFrame, key: str, notes: list[str]) -> Table:
    domains = sorted(frame["domain"].unique())
    rows: list[list[Cell]] = [[str(k), *by_domain(part, domains)] for k, part in frame.groupby(key, sort=False)]
    return Table(name, title, [key, *domains, "mean"], rows, [SPREAD_NOTE, *notes], ranked=True)


def accuracy_of_modes(table: pd.DataFrame) -> Table:
    return _group_table("accuracy", "Accuracy by held-out domain", table, "mode", [])


def accuracy(results: Results) -> Table:
    parts = []
    for method, rows in results.main[~results.main["constant"]].groupby("method", sort=False):
        parts.append(rows)
        if rows["mode"].nunique() > 1:
            parts.append(oracle(rows).assign(pipeline=f"{method}/best mode (oracle)"))
    notes = [
        "A pipeline is training method/test-time mode; a style mode's final prediction includes the plain one.",
        "Oracle: the best mode of each domain, chosen by its target accuracy, which no user has.",
        *(caveat for caveat in results.caveats if caveat in (AUTO_NOTE, INPER_NOTE)),
    ]
    return _group_table("accuracy", "Accuracy by held-out domain", pd.concat(parts), "pipeline", notes)


def source_by_target(results: Results) -> Table:
    frame = results.main[~results.main["constant"]]
    sources = [" + ".join(run.sources) or "all others" for run in frame["run"]]
    frame = frame.assign(source=sources, target=[run.test_domain for run in frame["run"]])
    targets = sorted(frame["target"].unique())
    rows: list[list[Cell]] = [
        [str(pipeline), str(source), *(over_seeds(own[own["target"] == target]) for target in targets)]
        for (pipeline, source), own in frame.groupby(["pipeline", "source"], sort=False)
    ]
    return Table(
        "source_by_target", "Accuracy by sources and target", ["pipeline", "sources", *targets], rows, [SPREAD_NOTE]
    )


def overview(results: Results) -> Table:
    columns = [("accuracy", "accuracy"), ("balanced accuracy", "balanced_accuracy")]
    names, keys = zip(*(columns[::-1] if results.led_by_balance else columns))
    rows: list[list[Cell]] = [
        [str(pipeline), *(over_domains(measure(own, key), results.domains) for key in keys)]
        for pipeline, own in results.main[~results.main["constant"]].groupby("pipeline", sort=False)
    ]
    notes = ["Means over the held-out domains. Balanced accuracy is the mean of the classes' recalls.", SPREAD_NOTE]
    title, needs = " and ".join(names).capitalize(), "The mode plain, on every held-out domain,"
    return Table("overview", title, ["pipeline", *names], rows, notes, ranked=True, needs=needs)


def thesis_rows(results: Results) -> pd.DataFrame:
    """What the thesis prints: the mean of the per-source accuracies, and the plain models."""
    frame, method = results.frame, results.style_method()
    restyled = measure(frame[(frame["method"] == method) & frame["mode"].isin(modes.ELEVEN)], "mean_source_accuracy")
    plain = frame[frame["pipeline"].isin([f"{method}/plain", "mixstyle/plain"])]
    return pd.concat([restyled, plain.assign(mode=plain["pipeline"])])


def thesis_1(results: Results) -> Table:
    rows = thesis_rows(results)
    notes = [f"Style modes on the {results.style_method()} model; each cell is the mean of the per-source accuracies."]
    if constant := list(rows.loc[rows["constant"], "mode"].unique()):
        notes.append(f"Constant: {', '.join(constant)}. {modes.CONSTANT_NOTE}")
    table = _group_table("thesis_1", "Thesis Table 1: style modes by held-out domain", rows, "mode", notes)
    return with_quotes(table, results, "thesis_1", list(rows["mode"].unique()), {d: d for d in rows["domain"]})


def thesis_2(results: Results) -> Table:
    rows: list[list[Cell]] = []
    for domain in results.domains:
        for mode in THESIS_THREE:
            own = results.select(results.style_method(), mode).query("domain == @domain")
            auad, gain, auroc = (figure(own, "uncertainty", metrics.THESIS_SCORE, k) for k in ("auad", "gain", "auroc"))
            if len(auad):
                areas = [over_seeds(part, column="value") for part in (auad, gain)]
                per_source = over_seeds(measure(own, "mean_source_accuracy"))
                rows.append([domain, mode, per_source, *areas, over_seeds(auroc, 1, ".3f", "value")])
    notes = [
        f"On the {results.style_method()} model.",
        "The thesis's score: the variance across sources of the true class's probability, against the plain "
        "prediction's errors. It needs the labels, so it cannot be deployed. AUAD is at most 95.",
    ]
    columns = {"accuracy": "accuracy", "AUAD": "auad", "gain": "gain", "AUROC": "auroc"}
    table = Table("thesis_2", "Thesis Table 2: true-class variance", ["domain", "mode", *columns], rows, notes)
    return with_quotes(table, results, "thesis_2", [f"{row[0]}/{row[1]}" for row in rows], columns)


def thesis_per_source(results: Results) -> Iterator[Table]:
    restyled = thesis_rows(results).query("mode in @modes.ELEVEN")
    notes = [SPREAD_NOTE, f"On the {results.style_method()} model."]
    for number, (domain, rows) in enumerate(restyled.groupby("domain"), 11):
        sources = list(rows["summary"].iloc[0]["source_accuracy"])
        body: list[list[Cell]] = [
            [str(mode), *(over_seeds(measure(own, "source_accuracy", source)) for source in sources)]
            for mode, own in rows.groupby("mode", sort=False)
        ]
        title = f"Thesis Tables 11-14: {domain}, restyled toward each source"
        table = Table(f"thesis_11-14_fold{number - 10}", title, ["mode", *sources], body, notes, ranked=True)
        yield with_quotes(table, results, "thesis_11", [f"{domain}/{row[0]}" for row in body], {s: s for s in sources})


def inper_1(results: Results) -> Table:
    frame = results.frame
    source = "inper_2" if next(iter(results.trained.values()))["settings"]["backbone"] == "resnet50" else "inper_1"
    plain = results.main.loc[results.main["mode"] == "plain", "pipeline"].unique()
    known = results.known.name if results.known and not results.chosen_sources else None
    quoted_rows = {key[2] for key in _published() if key[:2] == (source, known)}
    labels = {name: QUOTED_ROWS.get(name, name.removesuffix("/plain")) for name in [*plain, *QUOTED_ROWS]}
    labels = INPER_ROWS | {name: label for name, label in labels.items() if name not in INPER_ROWS}
    present = [name for name in labels if name in set(frame["pipeline"]) or name in quoted_rows]
    rows: list[list[Cell]] = [
        [labels[name], *by_domain(frame[frame["pipeline"] == name], results.domains)] for name in present
    ]
    absent = [label for name, label in INPER_ROWS.items() if name not in set(frame["pipeline"])]
    notes = [SPREAD_NOTE, f"Not run: {', '.join(absent)}."] if absent else [SPREAD_NOTE]
    header = ["method", *results.domains, "mean"]
    table = Table("inper_1", "InPer Table 1: training methods and HoPer", header, rows, notes, ranked=True)
    quoted = [*results.domains, "mean"] if results.every_fold else results.domains
    return with_quotes(table, results, source, present, {column: column for column in quoted})


def _measures(
    name: str, title: str, results: Results, frame: pd.DataFrame, columns: Mapping[str, tuple[str, ...]], note: str
) -> Table:
    """A row per pipeline that has any of the measures, as means over domains."""
    rows: list[list[Cell]] = []
    for pipeline, own in frame.groupby("pipeline", sort=False):
        cells = []
        for column, keys in columns.items():
            scale, spec = (1, ".3f") if "AUROC" in column else (100, ".1f")
            cells.append(over_domains(figure(own, *keys), results.domains, scale, spec, "value"))
        if any(cells):
            rows.append([str(pipeline), *cells])
    return Table(
        name,
        title,
        ["pipeline", *columns],
        rows,
        ["Means over domains; percent, except AUROC.", note],
        needs=NEEDS[name],
    )


def quality(results: Results) -> Table:
    columns = {
        "final": ("accuracy",),
        "restyled only": ("restyled_accuracy",),
        "mean per source": ("mean_source_accuracy",),
        "balanced": ("balanced_accuracy",),
        "calibration error": ("calibration_error",),
    }
    note = "The prototype modes are scored as their papers define them, by a flat softmax; predict.py calibrates it."
    return _measures("quality", "The three accuracies, balance and calibration", results, results.main, columns, note)


def uncertainty(results: Results) -> Table:
    scores = {"variance": "summed_variance", "entropy": "entropy", "1 - top": "one_minus_top"}
    columns = {
        f"{label} {name}": ("uncertainty", score, key)
        for label, key in {"AUROC": "auroc", "gain": "gain"}.items()
        for name, score in scores.items()
    }
    note = "Gain is the drop curve's area above the random line. AUROC is undefined where a run has no errors."
    frame = results.main[~results.main["constant"]]
    return _measures("uncertainty", "Label-free scores as detectors of errors", results, frame, columns, note)


def prototypes(results: Results) -> Table:
    columns = {
        "admitted": ("admitted_share",),
        "of them right": ("admitted_accuracy",),
        "AUROC HomeoScore": ("pseudo_label_auroc", "homeoscore"),
        "AUROC entropy": ("pseudo_label_auroc", "entropy"),
    }
    note = "AUROC is for finding the wrong pseudo-labels among all images."
    return _measures("prototypes", "Admission to the prototype banks", results, results.main, columns, note)


def ablation_rows(results: Results, setting: str) -> pd.DataFrame:
    """The pipelines that vary `setting`, and the default beside them, with the columns `series` and `value`."""
    frame, pattern = results.frame, rf"@{setting}=([\d.]+)"
    values = {
        "method": [results.trained[run]["settings"].get(f"method.{setting}") for run in frame["run"]],
        "mode": [summary.get("settings", {}).get(setting) for summary in frame["summary"]],
    }
    parts, cell = [], ["series", "domain", "seed"]
    for column, suffix in {"method": " (in training)", "mode": ""}.items():
        bare = frame.assign(**{column: frame[column].str.replace(pattern, "", regex=True)})
        rows = frame.assign(
            series=bare["method"] + "/" + bare["mode"] + suffix, value=pd.Series(values[column], frame.index, float)
        )
        varied = rows.loc[frame[column] != bare[column], cell].drop_duplicates()
        parts.append(rows.dropna(subset="value").merge(varied, on=cell).drop_duplicates([*cell, "value"]))
    return pd.concat(parts).sort_values(["series", "value"])


def ablation(results: Results, setting: str) -> Table:
    rows = ablation_rows(results, setting)
    domains = sorted(rows["domain"].unique())
    body: list[list[Cell]] = [
        [str(series), Number(value, spec="g"), *by_domain(own, domains)]
        for (series, value), own in rows.groupby(["series", "value"])
    ]
    words = setting.replace("_", " ")
    notes = [SPREAD_NOTE, "These are target accuracies: a value picked from them is an oracle's choice."]
    header, needs = ["pipeline", words, *domains, "mean"], f"A variant such as hoper@{setting}=..."
    return Table(f"ablation_{setting}", f"Ablation: {words}", header, body, notes, needs=needs)


def auto_choices(results: Results) -> Table:
    chosen = results.frame[results.frame["mode"].str.fullmatch(r"auto(_v\d)?")]
    rows: list[list[Cell]] = [
        [run.name, mode, summary["auto"]["choice"], summary["auto"]["reason"]]
        for run, mode, summary in zip(chosen["run"], chosen["mode"], chosen["summary"])
    ]
    notes = ["Each choice was made from unlabelled images."]
    return Table("auto", "What auto chose", ["run", "mode", "choice", "reason"], rows, notes, needs="The mode auto")


def _numbers(effect: Mapping[str, Any], keys: Sequence[str], scale: float = 1, spec: str = ".4f") -> list[Cell]:
    """p-values are never scaled."""
    cells: list[Cell] = []
    for key in keys:
        if effect[key] is None:
            cells.append(None)
        elif key.startswith("p"):
            cells.append(Number(effect[key], spec=".2g"))
        else:
            cells.append(Number(scale * effect[key], spec=spec))
    return cells


def comparisons(effects: Sequence[Effect], reference: str) -> Table:
    keys = ("mean", "ci_low", "ci_high", "p", "p_holm")
    ranked = sorted(effects, key=lambda effect: -effect["mean"])
    rows: list[list[Cell]] = [[e["mode"], e["n"], *_numbers(e, keys, 100, "+.1f")] for e in ranked]
    header = ["pipeline", "pairs", "difference", "95% from", "to", "p", "Holm p"]
    notes = ["Points of accuracy; paired by domain and seed, with t intervals. Each domain weighs the same."]
    needs = "A second method or mode, on two domains or seeds,"
    return Table("comparisons", f"Differences from {reference}", header, rows, notes, needs=needs)


def statistics(analysis: Mapping[str, Any], results: Results | None, as_thesis: bool = True) -> Iterator[Table]:
    """`as_thesis` gives the titles the thesis's table numbers."""

    def titled(numbers: str, words: str) -> str:
        return f"Thesis {numbers}: {words}" if as_thesis else words[0].upper() + words[1:]

    models, reference, pairs = analysis["mixed_model"], analysis["reference"], analysis["paired_by_domain"]
    # The thesis's coefficients are over every fold, and a trained fold may lack the style modes.
    every_fold = results and results.every_fold and {pair["domain"] for pair in pairs} == set(results.domains)
    keys = ("coef", "se", "z", "p", "ci_low", "ci_high", "p_holm", "p_exact", "p_exact_holm")
    header = ["mode", "coefficient", "s.e.", "z", "p", "95% from", "to", "Holm p", "exact p", "Holm exact p"]
    for name, number, title in (
        ("among_modes", 5, titled("Tables 5 and 19", "mixed model among the style modes, against average")),
        ("vs_reference", 6, titled("Tables 6 and 20", f"mixed model against {reference}")),
    ):
        if fit := models["fits"].get(name):
            rows: list[list[Cell]] = [[mode, *_numbers(effect, keys)] for mode, effect in models[name].items()]
            notes = ["Fractions. p is Wald's, as in the thesis; with few runs trust the exact p.", *fit["notes"]]
            if "log_likelihood" in fit:
                notes.append(
                    f"n {fit['n']}, intercept {fit['intercept']:.4f}, log-likelihood {fit['log_likelihood']:.2f}."
                )
            table = Table(f"thesis_{number}_{number + 14}", title, header, rows, notes)
            as_in_thesis = name == "among_modes" or reference == "mixstyle/plain"
            comparable = results if every_fold and as_in_thesis else None
            yield with_quotes(table, comparable, f"thesis_{number}", list(models[name]), {"coefficient": "coef"})
    keys_21 = ("mean", "sd", "se", "ci_low", "ci_high", "p_holm")
    rows = [[pair["domain"], pair["mode"], pair["n"], *_numbers(pair, keys_21)] for pair in pairs]
    header = ["domain", "mode", "seeds", "difference", "sd", "s.e.", "95% from", "to", "Holm p"]
    notes = ["Fractions. An interval needs two seeds whose differences are not equal."]
    table = Table("thesis_21", titled("Table 21", f"paired differences from {reference}"), header, rows, notes)
    comparable = results if reference == "mixstyle/plain" else None
    yield with_quotes(
        table, comparable, "thesis_21", [f"{p['domain']}/{p['mode']}" for p in pairs], {"difference": "mean"}
    )


Measure = tuple[str, ...]  # a pipeline, then the keys of a value in its summaries


def final(pipeline: str) -> Measure:
    return pipeline, "accuracy"


def per_source(mode: str) -> Measure:
    return f"baseline/{mode}", "mean_source_accuracy"


def error_auroc(score: str) -> Measure:
    return "baseline/single_1", "uncertainty", score, "auroc"


PLAIN, MIXSTYLE, ENIN, INPER = map(final, ("baseline/plain", "mixstyle/plain", "enin/plain", "enin/hoper"))
CHANCE = None  # an AUROC of one half
CLAIMS: dict[str, tuple[Measure, Measure | None]] = {
    "Restyling stage 0 helps": (final("baseline/single_0"), PLAIN),
    "Restyling stage 1 helps": (final("baseline/single_1"), PLAIN),
    "Restyling stage 1 helps, per source": (per_source("single_1"), PLAIN),
    "Restyling stage 3 collapses, per source": (PLAIN, per_source("single_3")),
    "single_1 beats MixStyle": (final("baseline/single_1"), MIXSTYLE),
    "single_1 beats MixStyle, per source": (per_source("single_1"), MIXSTYLE),
    "The true-class variance detects errors (AUROC)": (error_auroc(THESIS_SCORE), CHANCE),
    "The label-free variance detects errors (AUROC)": (error_auroc("summed_variance"), CHANCE),
    "It beats the top probability (AUROC)": (error_auroc("summed_variance"), error_auroc("one_minus_top")),
    "MixStyle beats the baseline": (MIXSTYLE, PLAIN),
    "EnIn beats the baseline": (ENIN, PLAIN),
    "EnIn beats MixStyle": (ENIN, MIXSTYLE),
    "HoPer adds to EnIn": (INPER, ENIN),
    "The HomeoScore filter adds to HoPer": (INPER, final("enin/hoper_unfiltered")),
    "HomeoScore beats entropy (AUROC)": (
        ("enin/hoper", "pseudo_label_auroc", "homeoscore"),
        ("enin/hoper", "pseudo_label_auroc", "entropy"),
    ),
}


def verdict(low: float | None, high: float | None) -> str:
    if low is None or high is None or low <= 0 <= high:
        return "cannot tell at this scale"
    return "held" if low > 0 else "did not hold"


def _points(*values: float | None) -> list[Cell]:
    return [None if value is None else Number(value, spec="+.1f") for value in values]


def claims(results: Results) -> Table:
    def values(pipeline: str, *keys: str) -> pd.Series:
        return figure(results.frame[results.frame["pipeline"] == pipeline], *keys).set_index(CELL)["value"]

    rows: list[list[Cell]] = []
    for claim, (first, second) in CLAIMS.items():
        differences = 100 * (values(*first) - (values(*second) if second else 0.5)).dropna()
        if len(differences):
            found = over_runs(differences)
            interval = found["ci_low"], found["ci_high"]
            by_domain = differences.groupby("domain").mean()
            across = t_interval(by_domain.to_numpy())
            rows.append([claim, found["n"], *_points(found["mean"], *interval), verdict(*interval)])
            rows[-1] += [f"{(by_domain > 0).sum()} of {len(by_domain)}", *_points(across["ci_low"], across["ci_high"])]
    notes = [
        "Points of accuracy, or of AUROC x 100; paired by domain and seed, with t intervals not adjusted for their "
        "number. Style modes run on the baseline, and 'per source' is the measure of the thesis's Table 1.",
        "The verdict speaks of these domains. Seeds of one domain tend to agree, so for other domains read the last "
        "interval, which is over the domains' means.",
    ]
    header = ["claim", "pairs", "difference", "95% from", "to", "verdict"]
    header += ["domains in favour", "over domains: from", "up to"]
    return Table(
        "claims", "The papers' claims on these runs", header, rows, notes, needs="The methods and modes of run_all.sh"
    )
