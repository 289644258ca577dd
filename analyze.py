"""Turn saved predictions into tables, statistics, figures and a report. Needs neither the data nor a GPU.

    python analyze.py --dataset PACS
    python analyze.py --table accuracies.csv --reference base --out analysis

--table runs the statistics on any table with the columns domain, mode, seed and accuracy.
"""

from __future__ import annotations

import shutil
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from styledg import flags, selection
from styledg.data import catalog
from styledg.runtime import files, jobs, runs
from styledg.runtime.errors import UserError, some, warn
from styledg.runtime.runs import Record

if TYPE_CHECKING:  # pandas, statsmodels and matplotlib would triple the time of --help
    from styledg.report.collect import Results
    from styledg.report.render import Table


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    flags.add_selection(parser, methods="the trained ones")
    add = parser.add_argument
    add("--table", type=Path, metavar="FILE", help="analyse this CSV file, not runs; the results go into --out itself")
    add("--no-figures", action="store_true", help="tables and statistics only")
    add_flags(parser)
    return parser


def add_flags(parser: ArgumentParser) -> None:
    default = "baseline/plain, but mixstyle/plain in the thesis's fits; base for --table"
    parser.add_argument("--reference", metavar="NAME", help=f"to compare with (default: {default})")
    parser.add_argument("--paper-tables", action="store_true", help="show the papers' tables, as with their data sets")


def check_reference(wanted: str, names: list[str]) -> str:
    for name in sorted(names, key=lambda name: name != wanted):
        if name.casefold() == wanted.casefold():
            return name
    raise UserError(f"there are no results for '{wanted}'. Pass --reference one of: {some(names, 20)}.")


def publish(
    folder: Path,
    summary: Record,
    sections: dict[str, list[Table]],
    printed: list[Table],
    unlisted: Sequence[Table],
    **more: Any,
) -> None:
    """Write the report, then summary.json, which marks it done. `unlisted` tables get their files and are not shown."""
    from styledg.report import render

    print("".join(f"\n{render.terminal(table)}\n" for table in printed if table.rows))
    shown = [table for own in sections.values() for table in own]
    empty = [f"{one.title} ({one.needs[0].lower()}{one.needs[1:].rstrip(',')})" for one in shown if not one.rows]
    for table in filter(lambda table: table.rows, [*shown, *unlisted]):
        render.save(table, folder / "tables")
    sections = {heading: filled for heading, part in sections.items() if (filled := [t for t in part if t.rows])}
    summary["caveats"] = [*summary["finding"].get("details", []), *summary["caveats"]]
    notes = summary["caveats"] + [f"Empty tables, and what would fill them: {'; '.join(empty)}."] * bool(empty)
    content = {"title": summary["title"], "finding": summary["finding"]["text"], "notes": notes, "sections": sections}
    for name in ("report.md", "report.html"):
        render.page(name, folder / name, **content, **more, folder=folder)
    files.write_json(folder / "summary.json", {"format": files.FORMAT, **summary})
    print(*(f"Note: {caveat}" for caveat in summary["caveats"]), "", summary["finding"]["text"], sep="\n")
    print(f"Report: {folder / 'report.html'}")


def analyse_table(args: Namespace) -> None:
    from styledg.report import figures, papers, significance, tables

    if given := [name for name in ("method", "seed", "test_domain", "source_domain", "preset") if vars(args)[name]]:
        raise UserError(f"--{given[0].replace('_', '-')} is to select runs. With --table, edit the table.")
    if args.table.resolve().parent == (args.out / "tables").resolve():
        raise UserError(f"the tables written to {args.out} could replace {args.table}. Pass another --out.")
    table, notes = significance.read_table(args.table)
    reference = check_reference(args.reference or "base", list(table["mode"].unique()))
    analysis, effects = significance.analyse(table, reference), significance.paired(table, reference, by_domain=False)
    accuracy = tables.accuracies("accuracy", "Accuracy by held-out domain", table, "mode")
    statistics = list(papers.statistics(analysis, None, args.paper_tables))
    sections = {"Accuracy": [accuracy, tables.comparisons(effects, reference)], "Statistics": statistics}
    captions, undrawn = ({}, []) if args.no_figures else figures.draw_table(table, reference, args.out / "figures")
    summary: Record = {"title": f"Statistics of {args.table.name}", "comparisons": effects, **analysis}
    caveats = notes + analysis["mixed_model"]["fits"]["vs_reference"]["notes"] + undrawn
    summary |= {"finding": significance.finding(table, effects, reference), "caveats": caveats}
    publish(args.out, summary, sections, [accuracy, *statistics[:-1]], (), figures=captions, galleries={}, advice=[])


def load_results(args: Namespace, experiment: runs.Experiment) -> Results:
    from styledg.report import collect

    selected = experiment.trained()
    if not selected:
        others = sorted({path.parts[-5] for path in experiment.folder.parent.glob("*/*/*/seed*/train.json")})
        fix = f"Pass --preset {' or '.join(others)}." if others else f"Run: {runs.command('train', *experiment.flags)}"
        raise UserError(f"there are no runs in {experiment.folder}. {fix}")
    known = catalog.lookup(args.dataset)
    names = sorted({name for run in selected for name in (run.test_domain, *run.sources)})
    domains, sources = selection.test_domains(args, names, known), selection.source_domains(args, names, known)
    wanted = {"test_domain": domains, "sources": sources and [sources], "seed": args.seed}
    wanted["method"] = args.method and selection.method_names(args)
    results = collect.load([run for run in selected if all(vars(run)[k] in own for k, own in wanted.items() if own)])
    if results.frame.empty:
        for caveat in results.caveats:
            warn(caveat)
        evaluate = runs.command("tta", *experiment.flags, *["--overwrite"] * bool(results.caveats))
        raise UserError(f"no selected run in {experiment.folder} has current predictions. Run: {evaluate}")
    return results


def describe_runs(results: Results) -> list[str]:
    records = list(results.trained.values())
    recipe = ", ".join(f"{k} {records[0]['settings'][k]}" for k in ("backbone", "weights", "image_size", "epochs"))
    facts = {
        "seeds": results.frame["seed"],
        "trained on": [f"{record['hardware']} in {record['precision']}" for record in records],
        "revision": [record["git_revision"] or "unknown" for record in records],
    }
    listed = "; ".join(f"{name} {', '.join(map(str, sorted(set(values))))}" for name, values in facts.items())
    folds = {f"{run.test_domain} from {' + '.join(own['sources'])}": 0 for run, own in results.trained.items()}
    return [f"Runs: {len(records)}; {recipe}; {listed}.", f"Targets and their sources: {'; '.join(folds)}."]


def thesis_statistics(results: Results, reference: str | None) -> Record | None:
    """The thesis's fits, unless no style mode ran or the reference is not one of its plain models."""
    from styledg.report import papers, significance

    if not results.style_method:
        return None
    rows = papers.thesis_rows(results)
    plain = {name for name in rows["mode"] if name.endswith("/plain")}
    reference = reference or ("mixstyle/plain" if "mixstyle/plain" in plain else f"{results.style_method}/plain")
    if reference not in plain:
        return None
    analysis = significance.analyse(rows[~rows["mode"].isin(plain - {reference})], reference)
    note = f"It compares the style modes' mean per-source accuracy with {reference}, as the thesis does."
    analysis["mixed_model"]["fits"]["vs_reference"]["notes"].insert(0, note)
    return analysis


def analyse_runs(args: Namespace) -> None:
    from styledg.report import collect, figures, mistakes, papers, significance, tables

    experiment = selection.open_experiment(args, trained=True)
    results = (everything := load_results(args, experiment)).comparable()
    rivals = results.rivals.assign(mode=results.rivals["pipeline"])
    reference = check_reference(args.reference or rivals["mode"].iloc[0], list(rivals["mode"].unique()))
    effects = significance.paired(rivals, reference, by_domain=False)
    analysis = thesis_statistics(results, args.reference and reference) or significance.analyse(rivals, reference)
    # Of the reference's own model: auto, which a user would get, or else the mode that gained most.
    own = {one["mode"]: one["mean"] for one in effects if one["mode"].split("/")[0] == reference.split("/")[0]}
    wrong = mistakes.find(results, reference, max(own, key=lambda k: (k.endswith("/auto"), own[k]), default=None))

    thesis, inper = list(papers.thesis(results)) if results.style_method else [], papers.inper(results)
    of_papers = {"Claims": [papers.claims(results)], "Latent style TTA": thesis, "InPer": [inper]}
    of_papers["Statistics"] = list(papers.statistics(analysis, results))
    with_papers = args.paper_tables or bool(results.known and results.known.sources)
    accuracy = [tables.accuracy(results), *[tables.source_by_target(everything)] * everything.chosen_sources]
    accuracy += [table for table in [tables.choice_of_epoch(results)] if table.rows]
    measures, ablations = tables.measures(results), [tables.ablation(results, name) for name in collect.ABLATED]
    sections = {
        "What went right and wrong": [measures["overview"], *wrong.tables],
        "Accuracy": [*accuracy, tables.comparisons(effects, reference), tables.auto_choices(results)],
        **(of_papers if with_papers else {}),
        "Calibration and uncertainty": [measures["quality"], measures["uncertainty"]],
        "Prototypes and ablations": [measures["prototypes"], *ablations],
    }
    pooled = [collect.POOLED_NOTE] * (collect.POOLED_NOTE in results.caveats)
    for table in chain(*(sections | of_papers).values()):
        table.notes.extend(note for note in pooled if note not in table.notes)
    printed = [*thesis[2:], *thesis[:1], inper] if with_papers else thesis[:1]  # for whoever ran its modes
    printed += [*sections["Prototypes and ablations"], *accuracy, measures["overview"]]

    judged = collect.measure(rivals, "balanced_accuracy") if results.led_by_balance else rivals
    finding = significance.finding(judged, significance.paired(judged, reference, False), reference, wrong.warning)
    finding["text"] = "In balanced accuracy, as the classes are uneven: " * results.led_by_balance + finding["text"]
    finding["text"] += " Tuning was pooled over folds, so each target had a say." * bool(pooled)
    caveats = describe_runs(results) + results.caveats + wrong.notes
    caveats += [f"Mixed model: {k}" for k in analysis["mixed_model"]["fits"]["vs_reference"]["notes"] if with_papers]
    summary = {"title": f"{experiment.name}, preset {experiment.preset}", "finding": finding, "comparisons": effects}
    with files.locked(folder := experiment.folder / "analysis"):
        captions, undrawn = ({}, []) if args.no_figures else figures.draw(results, folder / "figures")
        shutil.rmtree(folder / "tables", ignore_errors=True)
        columns = ["method", "mode", "domain", "seed", "accuracy"]
        files.write_csv(folder / "accuracies.csv", [columns, *everything.frame[columns].itertuples(index=False)])
        shown = {"figures": captions, "galleries": wrong.galleries, "advice": wrong.advice}
        summary |= {"caveats": caveats + undrawn, **analysis}
        publish(folder, summary, sections, printed, [] if with_papers else list(chain(*of_papers.values())), **shown)


def main(args: Namespace) -> None:
    (analyse_table if args.table else analyse_runs)(args)


if __name__ == "__main__":
    jobs.script(get_parser, main)
