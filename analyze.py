"""Turn saved predictions into tables, statistics, figures and a report. Needs neither the data nor a GPU.

    python analyze.py --dataset PACS
    python analyze.py --table accuracies.csv --reference base --out analysis

--table runs the statistics on any table with the columns domain, mode, seed and accuracy.
"""

from __future__ import annotations

import shutil
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from styledg import catalog, files, flags, jobs, runs
from styledg.errors import UserError, some, warn
from styledg.runs import Record

if TYPE_CHECKING:  # pandas, statsmodels and matplotlib would triple the time of --help
    from styledg.report.collect import Results
    from styledg.report.render import Picture, Table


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
    summary: dict[str, Any],
    sections: dict[str, list[Table]],
    figures: dict[str, str],
    galleries: dict[str, list[Picture]] | None = None,
    unlisted: Sequence[Table] = (),
) -> None:
    """Write the report, then summary.json, which marks it done. `unlisted` tables get their files and are not shown."""
    from styledg.report import render

    shown = [table for own in sections.values() for table in own]
    empty = [f"{one.title} ({one.needs[0].lower()}{one.needs[1:].rstrip(',')})" for one in shown if not one.rows]
    for table in filter(lambda table: table.rows, [*shown, *unlisted]):
        render.save(table, folder / "tables")
    sections = {heading: filled for heading, part in sections.items() if (filled := [t for t in part if t.rows])}
    summary["caveats"] = [*summary["finding"].get("details", []), *summary["caveats"]]
    notes = summary["caveats"] + [f"Empty tables, and what would fill them: {'; '.join(empty)}."] * bool(empty)
    content = {"title": summary["title"], "finding": summary["finding"]["text"], "notes": notes, "sections": sections}
    for name in ("report.md", "report.html"):
        render.page(name, folder / name, **content, figures=figures, galleries=galleries or {}, folder=folder)
    files.write_json(folder / "summary.json", {"format": files.FORMAT, **summary})
    for caveat in summary["caveats"]:
        print(f"Note: {caveat}")
    print(f"\n{summary['finding']['text']}\nReport: {folder / 'report.html'}")


def show(shown: list[Table]) -> None:
    from styledg.report import render

    print("".join(f"\n{render.terminal(table)}\n" for table in shown if table.rows))


def analyse_table(args: Namespace) -> None:
    from styledg.report import figures, significance, tables

    if args.method or args.seed or args.test_domain or args.source_domain or args.preset:
        raise UserError(
            "--method, --seed, --test-domain, --source-domain and --preset select runs. With --table, edit the table."
        )
    if args.table.resolve().parent == (args.out / "tables").resolve():
        raise UserError(f"the tables written to {args.out} could replace {args.table}. Pass another --out.")
    table, notes = significance.read_table(args.table)
    reference = check_reference(args.reference or "base", list(table["mode"].unique()))
    analysis = significance.analyse(table, reference)
    effects = significance.paired(table, reference, by_domain=False)
    sections = {
        "Accuracy": [tables.accuracy_of_modes(table), tables.comparisons(effects, reference)],
        "Statistics": list(tables.statistics(analysis, None, args.paper_tables)),
    }
    show([sections["Accuracy"][0], *sections["Statistics"][:-1]])
    summary = {"title": f"Statistics of {args.table.name}", "finding": significance.finding(table, effects, reference)}
    caveats = notes + analysis["mixed_model"]["fits"]["vs_reference"]["notes"]
    captions: dict[str, str] = {}
    if not args.no_figures:
        captions, undrawn = figures.draw_table(table, reference, args.out / "figures")
        caveats += undrawn
    publish(args.out, {**summary, "caveats": caveats, "comparisons": effects, **analysis}, sections, captions)


def load_results(args: Namespace, experiment: runs.Experiment) -> Results:
    from styledg.report import collect

    selected = experiment.trained()
    if not selected:
        others = sorted({path.parts[-5] for path in experiment.folder.parent.glob("*/*/*/seed*/train.json")})
        fix = f"Pass --preset {' or '.join(others)}." if others else f"Run: {runs.command('train', *experiment.flags)}"
        raise UserError(f"there are no runs in {experiment.folder}. {fix}")
    known = catalog.lookup(args.dataset)
    names = sorted({name for run in selected for name in (run.test_domain, *run.sources)})
    domains, sources = flags.test_domains(args, names, known), flags.source_domains(args, names, known)
    selected = [
        run
        for run in selected
        if run.test_domain in domains
        and (not sources or run.sources == sources)
        and (not args.method or run.method in flags.method_names(args))
        and (not args.seed or run.seed in args.seed)
    ]
    results = collect.load(selected)
    if results.frame.empty:
        for caveat in results.caveats:
            warn(caveat)
        stale = ["--overwrite"] if results.caveats else []
        evaluate = runs.command("tta", *experiment.flags, *stale)
        raise UserError(f"no selected run in {experiment.folder} has current predictions. Run: {evaluate}")
    return results


def describe_runs(results: Results) -> list[str]:
    records = list(results.trained.values())
    recipe = ", ".join(
        f"{name} {records[0]['settings'][name]}" for name in ("backbone", "weights", "image_size", "epochs")
    )
    facts = {
        "seeds": results.frame["seed"],
        "trained on": [f"{record['hardware']} in {record['precision']}" for record in records],
        "revision": [record["git_revision"] or "unknown" for record in records],
    }
    listed = "; ".join(f"{name} {', '.join(map(str, sorted(set(values))))}" for name, values in facts.items())
    folds = dict.fromkeys(
        f"{run.test_domain} from {' + '.join(own['sources'])}" for run, own in results.trained.items()
    )
    return [f"Runs: {len(records)}; {recipe}; {listed}.", f"Targets and their sources: {'; '.join(folds)}."]


def thesis_statistics(results: Results, reference: str | None) -> Record | None:
    """The thesis's fits, unless no style mode ran or the reference is not one of its plain models."""
    from styledg.report import significance, tables

    if not results.style_method():
        return None
    rows = tables.thesis_rows(results)
    plain = {name for name in rows["mode"] if name.endswith("/plain")}
    reference = reference or ("mixstyle/plain" if "mixstyle/plain" in plain else f"{results.style_method()}/plain")
    if reference not in plain:
        return None
    analysis = significance.analyse(rows[~rows["mode"].isin(plain - {reference})], reference)
    note = f"It compares the style modes' mean per-source accuracy with {reference}, as the thesis does."
    analysis["mixed_model"]["fits"]["vs_reference"]["notes"].insert(0, note)
    return analysis


def best_adaptation(effects: list[Record], reference: str) -> str | None:
    """Of the reference's own model: auto, which a user would get, or else the mode that gained most."""
    method = reference.partition("/")[0]
    own = [effect for effect in effects if effect["mode"].partition("/")[0] == method]
    best = max(own, key=lambda effect: (effect["mode"] == f"{method}/auto", effect["mean"]), default=None)
    return best["mode"] if best else None


def paper_sections(results: Results, analysis: Record) -> dict[str, list[Table]]:
    from styledg.report import tables

    sections = {"Claims": [tables.claims(results)], "Latent style TTA": []}
    if results.style_method():
        sections["Latent style TTA"] = [
            tables.thesis_1(results),
            tables.thesis_2(results),
            *tables.thesis_per_source(results),
        ]
    return sections | {"InPer": [tables.inper_1(results)], "Statistics": list(tables.statistics(analysis, results))}


def analyse_runs(args: Namespace) -> None:
    from styledg.report import collect, figures, mistakes, significance, tables

    experiment = flags.open_experiment(args, trained=True)
    everything = load_results(args, experiment)
    results = everything.comparable()

    rivals = results.main[~results.main["constant"]]
    rivals = rivals.assign(mode=rivals["pipeline"])
    reference = check_reference(args.reference or rivals["mode"].iloc[0], list(rivals["mode"].unique()))
    effects = significance.paired(rivals, reference, by_domain=False)
    wrong = mistakes.find(results, reference, best_adaptation(effects, reference))
    analysis = thesis_statistics(results, args.reference and reference) or significance.analyse(rivals, reference)
    of_papers = paper_sections(results, analysis)
    accuracy, overview = tables.accuracy(results), tables.overview(results)
    by_source = [tables.source_by_target(everything)] if everything.chosen_sources else []
    with_papers = args.paper_tables or bool(results.known and results.known.sources)
    sections = {
        "What went right and wrong": [overview, *wrong.tables],
        "Accuracy": [accuracy, *by_source, tables.comparisons(effects, reference), tables.auto_choices(results)],
        **(of_papers if with_papers else {}),
        "Calibration and uncertainty": [tables.quality(results), tables.uncertainty(results)],
        "Prototypes and ablations": [
            tables.prototypes(results),
            *(tables.ablation(results, s) for s in collect.ABLATED),
        ],
    }
    pooled = [collect.POOLED_NOTE] * (collect.POOLED_NOTE in results.caveats)
    for table in (one for own in (*sections.values(), *of_papers.values()) for one in own):
        table.notes.extend(note for note in pooled if note not in table.notes)
    unlisted = [] if with_papers else [table for own in of_papers.values() for table in own]
    caveats, thesis = describe_runs(results) + results.caveats + wrong.notes, of_papers["Latent style TTA"]
    shown = thesis[:1]  # for whoever ran its modes
    if with_papers:
        caveats += [f"Mixed model: {note}" for note in analysis["mixed_model"]["fits"]["vs_reference"]["notes"]]
        shown = [*thesis[2:], *thesis[:1], *of_papers["InPer"]]
    show([*shown, *sections["Prototypes and ablations"], accuracy, *by_source, overview])

    folder = experiment.folder / "analysis"
    columns = ["method", "mode", "domain", "seed", "accuracy"]
    judged = collect.measure(rivals, "balanced_accuracy") if results.led_by_balance else rivals
    finding = significance.finding(judged, significance.paired(judged, reference, False), reference, wrong.warning)
    finding["text"] = "In balanced accuracy, as the classes are uneven: " * results.led_by_balance + finding["text"]
    finding["text"] += " Tuning was pooled over folds, so each target had a say." * bool(pooled)
    summary: Record = {
        "title": f"{experiment.name}, preset {experiment.preset}",
        "finding": finding,
        "caveats": caveats,
        "comparisons": effects,
    }
    with files.locked(folder):
        captions = {}
        if not args.no_figures:
            captions = figures.draw(results, folder / "figures")
            caveats += figures.left_out(results)
        shutil.rmtree(folder / "tables", ignore_errors=True)
        files.write_csv(folder / "accuracies.csv", [columns, *everything.frame[columns].itertuples(index=False)])
        publish(folder, {**summary, **analysis}, sections, captions, wrong.galleries, unlisted)


def main(args: Namespace) -> None:
    if args.table:
        analyse_table(args)
    else:
        analyse_runs(args)


if __name__ == "__main__":
    jobs.script(get_parser, main)
