"""The two papers' tables, filled with our results."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from styledg.adapt import modes
from styledg.adapt.metrics import THESIS_SCORE
from styledg.report.collect import Results, measure
from styledg.report.quotes import published, quoted_data_set, with_quotes
from styledg.report.render import Table
from styledg.report.significance import THESIS_THREE
from styledg.report.tables import SPREAD_NOTE, accuracies, domain_columns, effect_cells, grouped, summary_column

# These give the label of each pipeline in InPer's tables.
INPER_ROWS = {
    "baseline/plain": "Baseline",
    "mixup/plain": "Mixup",
    "rsc/plain": "RSC",
    "mixstyle/plain": "MixStyle",
    "dsu/plain": "DSU",
    "enin/plain": "EnIn alone",
    "enin/hoper_unfiltered": "InPer without HomeoScore",
    "enin/hoper": "InPer (EnIn + HoPer)",
}
QUOTED_ROWS = {
    "l2a_ot/plain": "L2A-OT",
    "cirl/plain": "CIRL",
    "selfreg/plain": "SelfReg",
    "sagnet/plain": "SagNet",
    "i2_adr/plain": "I2-ADR",
}
THESIS_REFERENCE = "mixstyle/plain"
# The thesis's numbers for VLCS, by those for PACS.
FOR_VLCS = {"1": "3", "2": "4", "11-14": "15-18", "5 and 19": "7 and 22", "6 and 20": "8 and 23", "21": "24"}

# These give the heading of each figure of an effect.
MIXED_MODEL_HEADINGS = {
    "coef": "coefficient",
    "se": "s.e.",
    "z": "z",
    "p": "p",
    "ci_low": "95% from",
    "ci_high": "to",
    "p_holm": "Holm p",
    "p_exact": "exact p",
    "p_exact_holm": "Holm exact p",
}
PAIRED_HEADINGS = {
    "mean": "difference",
    "sd": "sd",
    "se": "s.e.",
    "ci_low": "95% from",
    "ci_high": "to",
    "p_holm": "Holm p",
}


def _thesis_title(numbers: str, results: Results | None, subject: str) -> str:
    if results and results.known and results.known.name == "VLCS":
        numbers = FOR_VLCS[numbers]
    return f"Thesis {'Table' if numbers.isdigit() else 'Tables'} {numbers}: {subject}"


def thesis_rows(results: Results) -> pd.DataFrame:
    """Return what the thesis prints: each style mode's mean of the per-source accuracies, and the plain models."""
    frame = results.frame
    method = results.style_method
    style_rows = frame[(frame["method"] == method) & frame["mode"].isin(modes.ELEVEN)]
    restyled = measure(style_rows, "mean_source_accuracy")
    plain = frame[frame["pipeline"].isin([f"{method}/plain", THESIS_REFERENCE])]
    return pd.concat([restyled, plain.assign(mode=plain["pipeline"])])


def thesis(results: Results) -> list[Table]:
    """Make the thesis's Table 1, its Table 2, and then one of its Tables 11 to 14 for each held-out domain."""
    rows = thesis_rows(results)
    subject = f"Style modes on the {results.style_method} model"
    return [
        _style_modes_table(results, rows, subject),
        _true_class_variance_table(results, rows, subject),
        *_per_source_tables(results, rows, subject),
    ]


def _style_modes_table(results: Results, rows: pd.DataFrame, subject: str) -> Table:
    notes = [f"{subject}; each cell is the mean of the per-source accuracies."]
    constant_modes = list(rows.loc[rows["constant"], "mode"].unique())
    if constant_modes:
        notes.append(f"Constant: {', '.join(constant_modes)}. {modes.CONSTANT_NOTE}")
    table = accuracies("thesis_1", _thesis_title("1", results, "style modes by held-out domain"), rows, "mode", *notes)
    return with_quotes(table, results, "thesis_1", list(rows["mode"].unique()))


def _true_class_variance_table(results: Results, rows: pd.DataFrame, subject: str) -> Table:
    scored = measure(rows[rows["mode"].isin(THESIS_THREE)], "uncertainty", THESIS_SCORE, "auad")
    scored = scored.sort_values("domain", kind="stable")
    columns = [summary_column("accuracy", "mean_source_accuracy")]
    for heading in ("AUAD", "gain", "AUROC"):
        columns.append(summary_column(heading, "uncertainty", THESIS_SCORE, heading.lower()))
    note = (
        f"{subject}. The thesis's score: the variance across sources of the true class's probability, against the "
        "plain prediction's errors. It needs the labels, so it cannot be deployed. AUAD is at most 95."
    )
    title = _thesis_title("2", results, "true-class variance")
    table = grouped("thesis_2", title, scored, ["domain", "mode"], columns, notes=[note])
    paper_rows = [f"{domain}/{mode}" for domain, mode, *_ in table.rows]
    return with_quotes(table, results, "thesis_2", paper_rows, {"AUAD": "auad", "AUROC": "auroc"})


def _per_source_tables(results: Results, rows: pd.DataFrame, subject: str) -> Iterator[Table]:
    restyled = rows[rows["mode"].isin(modes.ELEVEN)]
    for number, (domain, fold_rows) in enumerate(restyled.groupby("domain"), start=1):
        sources = fold_rows["summary"].iloc[0]["source_accuracy"]
        table = grouped(
            f"thesis_11-14_fold{number}",
            _thesis_title("11-14", results, f"{domain}, restyled toward each source"),
            fold_rows,
            ["mode"],
            [summary_column(source, "source_accuracy", source) for source in sources],
            notes=[SPREAD_NOTE, f"{subject}."],
            ranked=True,
        )
        yield with_quotes(table, results, "thesis_11", [f"{domain}/{mode}" for mode, *_ in table.rows])


def inper(results: Results) -> Table:
    """Make InPer's Table 1, or its Table 2 for a ResNet-50."""
    frame = results.frame
    paper_table = "inper_2" if results.first_record["settings"]["backbone"] == "resnet50" else "inper_1"
    data_set = quoted_data_set(results)
    ran = set(frame["pipeline"])
    quoted = {row for table, name, row, _ in published() if table == paper_table and name == data_set}

    labels = dict(INPER_ROWS)
    for pipeline in results.main.loc[results.main["mode"] == "plain", "pipeline"]:
        labels.setdefault(pipeline, pipeline.removesuffix("/plain"))
    labels.update(QUOTED_ROWS)
    pipelines = [pipeline for pipeline in labels if pipeline in ran or pipeline in quoted]

    columns = domain_columns(results.domains)
    header = ["method", *(heading for heading, _ in columns)]
    rows = []
    for pipeline in pipelines:
        pipeline_rows = frame[frame["pipeline"] == pipeline]
        cells = [make_cell(pipeline_rows) for _, make_cell in columns]
        rows.append([labels[pipeline], *cells])
    notes = [SPREAD_NOTE]
    not_run = [label for pipeline, label in INPER_ROWS.items() if pipeline in quoted - ran]
    if not_run:
        notes.append(f"Not run: {', '.join(not_run)}.")
    if only_quoted := [label for pipeline, label in QUOTED_ROWS.items() if pipeline in quoted]:
        notes.append(f"Only quoted, since styledg does not implement them: {', '.join(only_quoted)}.")
    title = f"InPer Table {paper_table[-1]}: training methods and HoPer"
    table = Table(paper_table, title, header, rows, notes, ranked=True)
    # The paper's mean is over every fold. With fewer, ours is matched with no column of the paper.
    paper_columns = {} if results.every_fold else {"mean": ""}
    return with_quotes(table, results, paper_table, pipelines, paper_columns)


def statistics(analysis: Mapping[str, Any], results: Results | None, as_thesis: bool = True) -> Iterator[Table]:
    """Yield a table for each mixed model of `significance.analyse`, and last one of its paired differences.

    `as_thesis` gives the titles the thesis's table numbers.
    """

    def titled(numbers: str, subject: str) -> str:
        if as_thesis:
            return _thesis_title(numbers, results, subject)
        return subject[0].upper() + subject[1:]

    models = analysis["mixed_model"]
    reference = analysis["reference"]
    pairs = analysis["paired_by_domain"]
    same_reference = reference == THESIS_REFERENCE
    # The thesis's coefficients are over every fold, and a trained fold may lack the style modes.
    paired_domains = {pair["domain"] for pair in pairs}
    same_folds = results is not None and results.every_fold and paired_domains == set(results.domains)

    if "among_modes" in models["fits"]:
        title = titled("5 and 19", "mixed model among the style modes, against average")
        table = _mixed_model_table("thesis_5_19", title, models["fits"]["among_modes"], models["among_modes"])
        if same_folds:
            table = with_quotes(table, results, "thesis_5", list(models["among_modes"]), {"coefficient": "coef"})
        yield table

    title = titled("6 and 20", f"mixed model against {reference}")
    table = _mixed_model_table("thesis_6_20", title, models["fits"]["vs_reference"], models["vs_reference"])
    if same_folds and same_reference:
        table = with_quotes(table, results, "thesis_6", list(models["vs_reference"]), {"coefficient": "coef"})
    yield table

    table = _paired_table(titled("21", f"paired differences from {reference}"), pairs)
    if same_reference:
        paper_rows = [f"{pair['domain']}/{pair['mode']}" for pair in pairs]
        table = with_quotes(table, results, "thesis_21", paper_rows, {"difference": "mean"})
    yield table


def _mixed_model_table(name: str, title: str, fit: Mapping[str, Any], effects: Mapping[str, Any]) -> Table:
    rows = [[mode, *effect_cells(effect, list(MIXED_MODEL_HEADINGS))] for mode, effect in effects.items()]
    notes = ["Fractions. p is Wald's, as in the thesis; with few runs trust the exact p.", *fit["notes"]]
    if "log_likelihood" in fit:
        notes.append(f"n {fit['n']}, intercept {fit['intercept']:.4f}, log-likelihood {fit['log_likelihood']:.2f}.")
    return Table(name, title, ["mode", *MIXED_MODEL_HEADINGS.values()], rows, notes)


def _paired_table(title: str, pairs: list[Mapping[str, Any]]) -> Table:
    rows = [[pair["domain"], pair["mode"], pair["n"], *effect_cells(pair, list(PAIRED_HEADINGS))] for pair in pairs]
    header = ["domain", "mode", "seeds", *PAIRED_HEADINGS.values()]
    notes = ["Fractions. An interval needs two seeds whose differences are not equal."]
    return Table("thesis_21", title, header, rows, notes)
