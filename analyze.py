"""Turn saved predictions into tables, statistics, figures and a report. Needs neither the data nor a GPU.

    python analyze.py --dataset PACS
    python analyze.py --table accuracies.csv --reference base --out analysis
    python analyze.py --records january.csv.json february.csv.json --out analysis

--table runs the statistics on any table with the columns domain, mode, seed and accuracy. --records sets predict.py's
records side by side: accuracy, review rate and drift by site and over time, and two models on the same labels.
"""

from __future__ import annotations

import shutil
from argparse import ArgumentParser, Namespace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from styledg.data.listing import catalog
from styledg.experiment import flags, selection
from styledg.runtime import files, jobs, runs
from styledg.runtime.errors import UserError, some, warn
from styledg.runtime.runs import Record

# styledg.report is imported inside functions: pandas, statsmodels and matplotlib would triple the time of --help.
if TYPE_CHECKING:
    import pandas as pd

    from styledg.report.collect import Results
    from styledg.report.publishing import Contents, Report
    from styledg.report.significance import Effect

FLAGS_THAT_SELECT_RUNS = ("method", "seed", "test_domain", "source_domain", "preset")


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    flags.add_selection(parser, methods="the trained ones")
    parser.add_argument(
        "--table", type=Path, metavar="FILE", help="analyse this CSV file, not runs; the results go into --out itself"
    )
    parser.add_argument("--records", type=Path, nargs="+", metavar="FILE", help="analyse these records of predict.py")
    parser.add_argument("--no-figures", action="store_true", help="tables and statistics only")
    add_flags(parser)
    return parser


def add_flags(parser: ArgumentParser) -> None:
    """Add the flags that run_all.py takes too."""
    default = "baseline/plain, but mixstyle/plain in the thesis's fits; base for --table"
    parser.add_argument("--reference", metavar="NAME", help=f"to compare with (default: {default})")
    parser.add_argument("--paper-tables", action="store_true", help="show the papers' tables, as with their data sets")


def find_reference(wanted: str, names: list[str]) -> str:
    """Return the name that `wanted` means: the same one, or else one that differs in case alone."""
    if wanted in names:
        return wanted
    for name in names:
        if name.casefold() == wanted.casefold():
            return name
    raise UserError(f"there are no results for '{wanted}'. Pass --reference one of: {some(names, 20)}.")


def mixed_model_notes(analysis: Record) -> list[str]:
    """Return the list of notes on the fit against the reference."""
    return analysis["mixed_model"]["fits"]["vs_reference"]["notes"]


def check_table_flags(args: Namespace) -> None:
    for name in FLAGS_THAT_SELECT_RUNS:
        if getattr(args, name):
            raise UserError(f"--{name.replace('_', '-')} is to select runs. With --table, edit the table.")
    if args.table.resolve().parent == (args.out / "tables").resolve():
        raise UserError(f"the tables written to {args.out} could replace {args.table}. Pass another --out.")


def analyse_table(args: Namespace) -> None:
    """Write the report of a user's table of accuracies into --out."""
    from styledg.report import findings, paper_tables, publishing, significance, tables

    check_table_flags(args)
    table, reading_notes = significance.read_table(args.table)
    reference = find_reference(args.reference or "base", list(table["mode"].unique()))
    analysis = significance.analyse(table, reference)
    effects = significance.paired(table, reference, by_domain=False)

    accuracy = tables.accuracies("accuracy", "Accuracy by held-out domain", table, "mode")
    *mixed_models, paired_by_domain = paper_tables.statistics(analysis, None, as_thesis=args.paper_tables)
    sections = {
        "Accuracy": [accuracy, tables.comparisons(effects, reference)],
        "Statistics": [*mixed_models, paired_by_domain],
    }
    contents = publishing.Contents(sections, printed=[accuracy, *mixed_models])
    summary = {
        "title": f"Statistics of {args.table.name}",
        "comparisons": effects,
        **analysis,
        "finding": findings.finding(table, effects, reference),
        "caveats": reading_notes + mixed_model_notes(analysis),
    }
    publishing.publish(args.out, summary, contents)


def select_runs(args: Namespace, experiment: runs.Experiment) -> list[runs.Run]:
    """Return the trained runs that the flags select. A flag that was not passed selects them all."""
    selected = experiment.trained()
    if not selected:
        # The paths end in preset/method/fold/seed/train.json.
        presets = sorted({path.parts[-5] for path in experiment.folder.parent.glob("*/*/*/seed*/train.json")})
        fix = f"Run: {runs.command('train', *experiment.flags)}"
        if presets:
            fix = f"Pass --preset {' or '.join(presets)}."
        raise UserError(f"there are no runs in {experiment.folder}. {fix}")

    known = catalog.lookup(args.dataset)
    domains = sorted({name for run in selected for name in (run.test_domain, *run.sources)})
    targets = selection.test_domains(args, domains, known)
    sources = selection.source_domains(args, domains, known)
    methods = selection.method_names(args) if args.method else None
    if targets:
        selected = [run for run in selected if run.test_domain in targets]
    if sources:
        selected = [run for run in selected if run.sources == sources]
    if args.seed:
        selected = [run for run in selected if run.seed in args.seed]
    if methods:
        selected = [run for run in selected if run.method in methods]
    return selected


def load_results(args: Namespace, experiment: runs.Experiment) -> Results:
    from styledg.report import collect

    results = collect.load(select_runs(args, experiment))
    if not results.frame.empty:
        return results
    # Without results, the only caveats are those about stale predictions.
    for caveat in results.caveats:
        warn(caveat)
    overwrite = ["--overwrite"] if results.caveats else []
    command = runs.command("tta", *experiment.flags, *overwrite)
    raise UserError(f"no selected run in {experiment.folder} has current predictions. Run: {command}")


def describe_runs(results: Results) -> list[str]:
    """Say in two sentences what was trained, on which hardware, and on which domains."""
    records = list(results.trained.values())
    settings = results.first_record["settings"]
    recipe = ", ".join(f"{name} {settings[name]}" for name in ("backbone", "weights", "image_size", "epochs"))
    seeds = ", ".join(str(seed) for seed in sorted(set(results.frame["seed"])))
    hardware = ", ".join(sorted({f"{record['hardware']} in {record['precision']}" for record in records}))
    revisions = ", ".join(sorted({record["git_revision"] or "unknown" for record in records}))
    folds = [f"{run.test_domain} from {' + '.join(record['sources'])}" for run, record in results.trained.items()]
    return [
        f"Runs: {len(records)}; {recipe}; seeds {seeds}; trained on {hardware}; revision {revisions}.",
        f"Targets and their sources: {'; '.join(dict.fromkeys(folds))}.",
    ]


def thesis_statistics(results: Results, reference: str | None) -> Record | None:
    """Return the thesis's fits, unless no style mode ran or the reference is not one of its plain models."""
    from styledg.report import paper_tables, significance

    if not results.style_method:
        return None
    rows = paper_tables.thesis_rows(results)
    plain_models = {name for name in rows["mode"] if name.endswith("/plain")}
    if reference is None:
        reference = paper_tables.THESIS_REFERENCE
        if reference not in plain_models:
            reference = f"{results.style_method}/plain"
    if reference not in plain_models:
        return None
    other_plain_models = plain_models - {reference}
    analysis = significance.analyse(rows[~rows["mode"].isin(other_plain_models)], reference)
    note = f"It compares the style modes' mean per-source accuracy with {reference}, as the thesis does."
    mixed_model_notes(analysis).insert(0, note)
    return analysis


def arrange_tables(
    results: Results, all_results: Results, reference: str, effects: list[Effect], analysis: Record, show_papers: bool
) -> Contents:
    """Make every table, and decide which are shown in the report, which are printed, and which are only saved."""
    from styledg.report import caveats, paper_tables, papers, publishing, recalls, streams, tables

    thesis = paper_tables.thesis(results) if results.style_method else []
    inper = paper_tables.inper(results)
    paper_sections = {
        "Claims": [papers.claims(results, papers.Scale.of(results))],
        "Latent style TTA": thesis,
        "InPer": [inper],
        "Statistics": list(paper_tables.statistics(analysis, results)),
    }
    accuracy = [tables.accuracy(results)]
    if all_results.chosen_sources:
        accuracy.append(tables.source_by_target(all_results))
    accuracy.append(tables.choice_of_epoch(results))
    # The recalls are those of auto, which a user would get, if that has run.
    auto = reference.replace("/plain", "/auto")
    default = auto if auto in set(results.frame["pipeline"]) else reference
    by_class = recalls.of(results, default)
    overview = tables.overview(results)
    ablations = [tables.ablation(results, setting) for setting in results.varied_settings]
    prototypes_and_ablations = [tables.prototypes(results), *ablations]

    sections = {
        "What went right and wrong": [overview, recalls.table(default, by_class)],
        "Accuracy": [*accuracy, tables.comparisons(effects, reference)],
    }
    style_modes = thesis[:1]  # The thesis's Table 1 is printed for whoever ran its modes.
    if show_papers:
        sections.update(paper_sections)
        per_source = thesis[2:]
        printed = [*per_source, *style_modes, inper]
        unlisted = []
    else:
        printed = style_modes
        unlisted = list(chain(*paper_sections.values()))
    by_stream = [streams.streams(results), streams.along_the_stream(results)]
    sections["Streams and cost"] = [*by_stream, streams.cost(results)]
    printed = [*printed, *by_stream[:1]]
    sections["Calibration and uncertainty"] = [tables.quality(results), tables.uncertainty(results)]
    sections["Prototypes and ablations"] = prototypes_and_ablations
    printed = [*printed, *prototypes_and_ablations, *accuracy, overview]

    if caveats.POOLED_NOTE in results.caveats:
        for table in chain(*sections.values(), unlisted):
            table.notes.append(caveats.POOLED_NOTE)
    return publishing.Contents(sections, printed, unlisted, advice=recalls.advice(default, by_class))


def state_finding(results: Results, rivals: pd.DataFrame, reference: str) -> Record:
    """Name the winner by the main measure, which is balanced accuracy where the classes are uneven."""
    from styledg.report import caveats, collect, findings, recalls, significance

    if results.led_by_balance:
        rivals = collect.measure(rivals, "balanced_accuracy")
    effects = significance.paired(rivals, reference, by_domain=False)
    warning = recalls.never_predicted(reference, recalls.of(results, reference))
    finding = findings.finding(rivals, effects, reference, warning)
    if results.led_by_balance:
        finding["text"] = "In balanced accuracy, as the classes are uneven: " + finding["text"]
    if caveats.POOLED_NOTE in results.caveats:
        finding["text"] += " Tuning was pooled over folds, so each target had a say."
    return finding


def analyse_runs(args: Namespace) -> Report:
    """Write the report of an experiment's runs into its folder analysis/."""
    from styledg.report import publishing, run_figures, significance

    experiment = selection.open_experiment(args, trained=True)
    all_results = load_results(args, experiment)
    results = all_results.comparable()

    # The statistics compare the values of the column `mode`, and here those are whole pipelines.
    rivals = results.rivals.assign(mode=results.rivals["pipeline"])
    pipelines = list(rivals["mode"].unique())
    reference = find_reference(args.reference or rivals["mode"].iloc[0], pipelines)
    effects = significance.paired(rivals, reference, by_domain=False)
    analysis = thesis_statistics(results, reference if args.reference else None)
    if analysis is None:
        analysis = significance.analyse(rivals, reference)
    unpicked = rivals[rivals["mode"].isin([reference, *results.unpicked])]

    show_papers = args.paper_tables or results.of_a_papers_data_set
    contents = arrange_tables(results, all_results, reference, effects, analysis, show_papers)
    finding = state_finding(results, unpicked, reference)
    caveats = describe_runs(results) + results.caveats
    if show_papers:
        caveats += [f"Mixed model: {note}" for note in mixed_model_notes(analysis)]

    folder = experiment.folder / "analysis"
    with files.locked(folder):
        if not args.no_figures:
            contents.captions, figure_notes = run_figures.draw(results, folder / "figures")
            caveats += figure_notes
        shutil.rmtree(folder / "tables", ignore_errors=True)
        header = ["method", "mode", "domain", "seed", "accuracy"]
        files.write_csv(folder / "accuracies.csv", [header, *all_results.frame[header].itertuples(index=False)])
        summary = {
            "title": f"{experiment.name}, preset {experiment.preset}",
            "finding": finding,
            "comparisons": effects,
            "caveats": caveats,
            **analysis,
        }
        publishing.publish(folder, summary, contents)
    return publishing.Report(folder, summary, contents)


def analyse_records(args: Namespace) -> None:
    """Write the report of sites in service into --out."""
    from styledg.site.monitor import records

    for name in (*FLAGS_THAT_SELECT_RUNS, "table", "reference", "paper_tables"):
        if getattr(args, name):
            raise UserError(f"--{name.replace('_', '-')} has no effect with --records. Drop one of the two.")
    records.write_report(args.records, args.out, with_figure=not args.no_figures)


def main(args: Namespace) -> Report | None:
    if args.records:
        analyse_records(args)
    elif args.table:
        analyse_table(args)
    else:
        return analyse_runs(args)
    return None


if __name__ == "__main__":
    jobs.script(get_parser, main)
