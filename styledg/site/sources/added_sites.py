"""A site's labelled images as a further source. They join the data set in a new table, which gets runs of its own."""

import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from styledg import datasets
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.data.listing import table_files
from styledg.data.listing.catalog import plain_name
from styledg.data.listing.image_lists import NewImages, new_images
from styledg.data.listing.layouts import Dataset, absolute_with_links
from styledg.data.streams import Stream
from styledg.experiment import flags, selection
from styledg.runtime import files, runs
from styledg.runtime.errors import UserError, some
from styledg.runtime.runs import Experiment
from styledg.runtime.settings import Settings, spell
from styledg.site.evidence import Evidence
from styledg.site.labels import label_files
from styledg.site.labels.sample import Sampler


class AddedSite(NamedTuple):
    name: str
    images: Path  # a folder, or a table of paths and groups
    label_files: Sequence[Path]


def write_joined_table(dataset: Dataset, name: str, sites: Sequence[AddedSite], out: Path) -> Path:
    """A table with other rows gets another name, so that no run of an earlier table is touched."""
    keeps_split = dataset.honours_parts("grouped")
    rows = [["path", "label", "domain", "group", "split"]]
    for domain, samples in dataset.domains.items():
        for path, label in samples:
            place = str(absolute_with_links(dataset.root / path))
            site = name if dataset.domains_are_parts else domain
            rows.append([place, label, site, dataset.groups.get(path, ""), dataset.parts.get(path, "train")])
    classes = datasets.class_list(row[1] for row in rows[1:])
    for added in sites:
        if plain_name(added.name) in {plain_name(row[2]) for row in rows[1:]}:
            raise UserError(f"the data set has a site called {added.name} already. Give --add-site another name.")
        rows += _labelled_rows(added, classes)
    if not keeps_split:
        rows = [row[:-1] for row in rows]

    stem = "+".join([name, *(added.name for added in sites)])
    for number in count(1):
        table = out / (f"{stem}.csv" if number == 1 else f"{stem}-{number}.csv")
        if not table.exists():
            files.write_csv(table, rows)
            break
        if _rows_in(table) == rows[1:]:
            break
    return table


def _rows_in(table: Path) -> list[list[str]]:
    sheet = table_files.read(table, {"path": ["path"]}, ["path"])
    return [[cell.removeprefix("'") for cell in cells.values()] for _, cells in sheet.rows]


def _labelled_rows(added: AddedSite, classes: list[str]) -> list[list[str]]:
    listed = new_images(added.images, ())
    evidence = _identified(listed, classes)
    labels = label_files.read(added.label_files, listed.root, Sampler(evidence)).with_decisions()
    rows = []
    for row, answer in labels.answers.items():
        if answer in classes:
            name = evidence.names[row]
            group = f"{added.name}/{listed.groups[name]}" if name in listed.groups else ""
            rows.append([str(absolute_with_links(listed.root / name)), answer, added.name, group, "train"])
    left_out = len(labels.answers) - len(rows)
    print(f"{added.name} adds {len(rows)} labelled images. {left_out} answers name no class of the data set.")
    return sorted(rows)


def _identified(listed: NewImages, classes: list[str]) -> Evidence:
    """The images' names and pixel ids, which is all that reading labels takes. No network runs."""
    stream = Stream(listed.paths, listed.names, 8, Preprocessing(), seed=0)
    for _ in stream.batches(64):
        pass
    return Evidence(
        arrays={},
        classes=classes,
        mode="",
        start="",
        names=[listed.names[index] for index in stream.readable],
        pixel_ids=[stream.facts[index].pixel_id for index in stream.readable],
        groups=listed.groups,
        unreadable={listed.names[index]: reason for index, reason in stream.problems.items()},
    )


def recipe_to_keep(args: Namespace, experiment: Experiment, preset: Settings) -> Settings:
    """Where the runs that are extended differ from their preset. Those on all sites come before the others."""
    methods = selection.method_names(args)
    trained = [run for run in experiment.trained() if run.method in methods]
    records = [run.record() for run in [run for run in trained if run.fold == datasets.NO_DOMAIN] or trained]
    if not records:
        return {}
    asked = flags.recipe_changes(args)
    asked |= {"weights": None, "backbone_args": None} if "backbone" in asked else {}
    kept = {name: records[0]["settings"][name] for name in preset if name not in asked}
    for record in records:
        if differing := runs.differences(kept, {name: record["settings"][name] for name in kept}):
            raise UserError(f"the runs of {experiment.folder} differ in {some(list(differing))}. Pass those in --set.")
    if kept.get("weights", "").startswith("file "):
        raise UserError(f"the runs of {experiment.folder} began from a file of weights. Pass it as --weights.")
    args.exclude = args.exclude or records[0]["exclude"]
    args.columns = args.columns or records[0]["columns"]
    return {name: kept[name] for name in runs.differences(preset, kept) if name in kept}


def join(args: Namespace, presets: Mapping[str, Any]) -> Settings:
    """Point --dataset at a new table of the data set and the sites' labelled images. Return the settings to keep."""
    if len(args.add_site or []) != len(args.add_labels or []):
        raise UserError("each --add-site takes its --add-labels. Correct the flags.")
    sites = []
    for text, tables in zip(args.add_site, args.add_labels):
        name, _, folder = text.partition("=")
        if not folder or not re.fullmatch(r"\w[\w .-]*", name):
            raise UserError(f"--add-site cannot use '{text}'. Write a plain name and the images, as in west=new_site.")
        sites.append(AddedSite(name, Path(folder), tables))
    experiment = selection.open_experiment(args, trained=True)
    if experiment.preset == "adopted":  # which has no recipe
        experiment = selection.open_experiment(args)
    kept = recipe_to_keep(args, experiment, asdict(presets[experiment.preset])) if experiment.trained() else {}
    if kept:
        print(f"Kept from the run that this extends: {', '.join(f'{name}={spell(kept[name])}' for name in kept)}")
    table = write_joined_table(selection.scan(args, experiment), experiment.name, sites, args.out)
    print(f"The new data set is {table}. Pass that as --dataset to any later stage.")
    args.dataset = str(table)
    args.preset = experiment.preset
    args.exclude = args.columns = None  # the table lists just what they have left
    args.test_domain = args.test_domain or [datasets.NO_DOMAIN]
    return kept
