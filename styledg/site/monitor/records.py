"""Several of predict.py's records side by side: each site over time, and two models on the same labels."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from itertools import combinations
from pathlib import Path

from styledg.report import render
from styledg.report.render import Cell, Table
from styledg.runtime import files, migrate
from styledg.runtime.errors import UserError
from styledg.runtime.runs import Record
from styledg.site.monitor.pairing import paired
from styledg.site.output.wording import accuracy_of, percent

SIGNIFICANT = 0.05


@dataclass(frozen=True)
class Call:
    """One call of predict.py or label.py."""

    name: str  # of its predictions file, as it was given
    record: Record
    time: str

    @property
    def site(self) -> str:
        """The site file, or without one the folder."""
        digest = self.record["settings"].get("site")
        if digest:
            return f"{self.record.get('site_file', 'site file')} ({digest[:6]})"
        return self.record.get("images", self.name)

    @property
    def review_rate(self) -> float | None:
        return self.record["review_share"]

    @property
    def folder(self) -> str:
        return self.record["folder_id"] or self.name

    @property
    def drift(self) -> str | None:
        drift = self.record.get("drift")
        if not drift:
            return None
        if drift["changed"] is None:
            return "not tested"
        return f"changed: {drift['kind']}" if drift["changed"] else "unchanged"


def read(paths: Sequence[Path]) -> list[Call]:
    """In the order of time. A predictions file stands for the record beside it."""
    calls = []
    for given in dict.fromkeys(paths):
        path = given if given.suffix == ".json" else given.with_name(f"{given.name}.json")
        fix = "Pass the files FILE.csv.json that predict.py wrote."
        record = files.read_json(path, fix)
        if not {"csv_digest", "settings", "n"} <= record.keys():
            raise UserError(f"{path} is no record of predict.py. {fix}")
        written = datetime.fromtimestamp(path.stat().st_mtime, timezone.utc).isoformat(timespec="seconds")
        calls.append(Call(str(path.with_suffix("")), migrate.prediction_record(record), record.get("time", written)))
    return sorted(calls, key=lambda call: call.time)


def by_site(calls: Sequence[Call]) -> dict[str, list[Call]]:
    sites = defaultdict(list)
    for call in calls:
        sites[call.site].append(call)
    return sites


def alarms(calls: Sequence[Call]) -> list[str]:
    """An alarm is about one folder of images, so no call on other images ends it. Labels of that folder answer it."""
    by_folder = defaultdict(list)
    for call in calls:
        by_folder[call.site, call.folder].append(call)
    sentences = []
    for (site, _), of_folder in by_folder.items():
        alarmed = [call for call in of_folder if (call.drift or "").startswith("changed")]
        if alarmed:
            status = alarmed[-1].record["status"]
            since = (
                "has not been measured since" if status == "changed since fitting" else f"its own labels say: {status}"
            )
            sentences.append(f"{site} on {alarmed[-1].name} ({since})")
    return sentences


def over_time(calls: Sequence[Call]) -> Table:
    rows: list[list[Cell]] = []
    for site, of_site in by_site(calls).items():
        for call in of_site:
            measured = call.record.get("measured")
            figures: list[Cell] = [None, None, None]
            if measured:
                figures = [
                    measured["labels"],
                    percent(accuracy_of(measured)),
                    percent(measured["balanced_accuracy"]),
                ]
            reviewed = None if call.review_rate is None else f"{call.review_rate:.0%}"
            rows.append([site, call.name, call.time[:10], call.record["n"], *figures, reviewed, call.drift])
    header = [
        "site",
        "predictions",
        "date",
        "images",
        "labels",
        "accuracy",
        "balanced accuracy",
        "review rate",
        "drift",
    ]
    note = "An accuracy stands only where that call had a random sample of labels. The date is that of the call."
    return Table("in_service", "Each site over time", header, rows, [note])


def comparison_table(comparisons: Sequence[Record]) -> Table:
    rows: list[list[Cell]] = []
    for pair in comparisons:
        gain = f"{100 * pair['gain']:+.0f} ({100 * pair['low']:+.0f} to {100 * pair['high']:+.0f})"
        better = "the second" if pair["gain"] > 0 else "the first"
        finding = f"{better} is better" if pair["p"] < SIGNIFICANT else "the difference may be chance"
        counts = [pair[name] for name in ("labels", "only_first_right", "only_second_right")]
        rows.append([pair["first"], pair["second"], *counts, gain, f"{pair['p']:.2g}", finding])
    header = ["first", "second", "labels", "only the first right", "only the second right"]
    header += ["gain in points", "p", "finding"]
    note = (
        "Each pair is compared on the labels that both share, with a 95% interval. The images of one patient count "
        "together. p is not adjusted for the number of pairs."
    )
    return Table("paired", "Two models on the same labels", header, rows, [note])


def draw(calls: Sequence[Call], path: Path) -> None:
    from matplotlib.figure import Figure

    sites = by_site(calls)
    figure = Figure((8, 2.6 * len(sites)), layout="constrained")
    for axes, (site, of_site) in zip(figure.subplots(len(sites), squeeze=False)[:, 0], sites.items()):
        for place, call in enumerate(of_site):
            if measured := call.record.get("measured"):
                reach = [
                    [100 * (measured["accuracy"] - measured["low"])],
                    [100 * (measured["high"] - measured["accuracy"])],
                ]
                axes.errorbar(place, 100 * measured["accuracy"], reach, fmt="o", color="#0072b2", label="accuracy")
            if (call.drift or "").startswith("changed"):
                axes.axvspan(place - 0.4, place + 0.4, color="#d55e00", alpha=0.15, label="changed since fitting")
        rates = [math.nan if call.review_rate is None else 100 * call.review_rate for call in of_site]
        axes.plot(rates, "s-", color="#555555", label="review rate")
        names = [f"{Path(call.name).name}\n{call.time[:10]}" for call in of_site]
        axes.set_xticks(range(len(of_site)), names, parse_math=False, rotation=0 if len(names) < 6 else 90)
        axes.set(xlim=(-0.5, len(of_site) - 0.5), ylim=(0, 103), ylabel="%")
        axes.set_title(site, parse_math=False)
        handles, labels = axes.get_legend_handles_labels()
        distinct = dict(zip(labels, handles))
        axes.legend(distinct.values(), distinct, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    with files.atomic(path) as file:
        figure.savefig(file, format="png", dpi=110)


def write_report(paths: Sequence[Path], folder: Path, with_figure: bool) -> None:
    calls = read(paths)
    comparisons = []
    for first, second in combinations(calls, 2):
        if pair := paired(first.record, second.record):
            comparisons.append({"first": first.name, "second": second.name, **pair})
    tables = [over_time(calls)]
    if comparisons:
        tables.append(comparison_table(comparisons))
    for table in tables:
        render.save(table, folder / "tables")
        print(render.terminal(table), end="\n\n")
    figure = folder / "figures" / "in_service.png" if with_figure else None
    if figure:
        draw(calls, figure)
    changed = alarms(calls)
    files.write_json(folder / "in_service.json", {"changed": changed, "comparisons": comparisons})
    page = folder / "in_service.html"
    render.page("in_service.html", page, title="Sites in service", changed=changed, tables=tables, figure=figure)
    print(f"Page: {page}")
