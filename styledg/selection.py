"""What the shared flags select: a preset, a data set, and trained runs."""

import os
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from styledg import datasets
from styledg.data import catalog, layouts
from styledg.data.images import Reading, size_of
from styledg.data.layouts import LAYOUT, PARTS
from styledg.data.pixel_cache import ImageCache, SourceData, cache_folder
from styledg.datasets import NO_DOMAIN, Dataset
from styledg.runtime import jobs, runs, settings
from styledg.runtime.errors import UserError, some, warn
from styledg.runtime.runs import Experiment, Run


def has_gpu(args: Namespace) -> bool:
    if getattr(args, "slurm", False):
        return jobs.wants_slurm_gpu(args)
    if getattr(args, "gpus", None) is not None and args.device is None:
        return True
    if args.device is not None:
        return not args.device.startswith("cpu")
    return torch.cuda.is_available() or torch.backends.mps.is_available()


def open_experiment(args: Namespace, trained: bool = False) -> Experiment:
    """Also says which preset applies. A stage that needs `trained` runs takes the preset that has them."""
    known = catalog.lookup(args.dataset)
    place = Path(os.path.abspath(args.dataset))  # noqa: PTH100 (a link keeps its name)
    name, note = known.name if known else place.stem if place.is_file() else place.name, ""
    if not (preset := args.preset):
        preset = "probe" if not known else "demo" if name == "demo" else "thesis" if has_gpu(args) else "cpu"
        present = sorted({path.parts[-5] for path in (args.out / name).glob("*/*/*/seed*/train.json") if trained})
        if len(present) > 1 and preset not in present:
            raise UserError(f"{args.out / name} has runs of several presets. Pass --preset {' or '.join(present)}.")
        preset = present[0] if len(present) == 1 else preset
        note = " (no GPU in use) - not the papers' recipe" if preset == "cpu" and not present else ""
    print(f"Preset {preset}{note}")
    selecting = ["--dataset", args.dataset, "--preset", preset]
    selecting += ["--data-root", str(args.data_root)] if args.data_root else []
    selecting += ["--out", str(args.out)] if args.out != Path("runs") else []
    selecting += ["--exclude", *args.exclude] if vars(args).get("exclude") else []
    selecting += ["--columns", *args.columns] if args.columns else []
    return Experiment(args.out, name, preset, tuple(selecting))


def data_root(args: Namespace) -> Path:
    return args.data_root or Path(os.environ.get("DATA_ROOT") or "data")


def demo_folder(args: Namespace) -> Path:
    """Built on first use: in the data root, or beside the image cache when that is read-only."""
    root = data_root(args)
    folder = root / "demo"
    if not folder.exists() and root.exists() and not (os.access(root, os.W_OK) and root.stat().st_mode & 0o222):
        folder = cache_folder(args.out) / "demo"
    if not folder.exists():
        print(f"Building the demo set in {folder}")
        catalog.build_demo(folder)
    return folder


def _locate(args: Namespace, known: catalog.Known, experiment: Experiment) -> Path:
    if folder := datasets.find(known, data_root(args)):
        return folder
    if not (args.data_root or os.environ.get("DATA_ROOT")):
        for run in experiment.trained():
            with suppress(UserError):  # a damaged record is reported by the stage that needs it
                if (recorded := run.record()["data_folder"]) and Path(recorded).is_dir():
                    print(f"Reading {known.name} from {recorded}, where {run.name} was trained")
                    return Path(recorded)
    if known.name == "demo":
        return demo_folder(args)
    fetch = runs.command("download", "--dataset", known.name, "--data-root", str(data_root(args)))
    raise UserError(f"{known.name} is not in {data_root(args)}. Set --data-root or $DATA_ROOT, or run: {fetch}")


def refuse_output_in(data: Path, output: Path, flag: str) -> None:
    if output.resolve().is_relative_to(data.resolve()):
        raise UserError(f"{output} lies inside the data folder {data}. Set {flag} to a place outside it.")


def data_folder(args: Namespace, experiment: Experiment) -> Path:
    known = catalog.lookup(args.dataset)
    folder = _locate(args, known, experiment) if known else Path(args.dataset)
    refuse_output_in(folder, experiment.folder, "--out")
    refuse_output_in(folder, cache_folder(args.out), "--out or $STYLEDG_CACHE")
    return folder


def scan(args: Namespace, experiment: Experiment) -> Dataset:
    folder, exclude = data_folder(args, experiment), args.exclude or ()
    if vars(args).get("unlabelled"):
        return layouts.read_unlabelled(folder, exclude)
    return datasets.scan(folder, catalog.lookup(args.dataset), exclude, args.columns or ())


def open_data(args: Namespace, experiment: Experiment) -> ImageCache:
    report_counts(experiment.name, dataset := scan(args, experiment))
    return ImageCache(dataset, cache_folder(args.out), args.exclude or ())


def open_trained_data(args: Namespace, experiment: Experiment) -> ImageCache:
    """For the stages after training, which leave out what it left out."""
    trained = [run for run in experiment.trained() if run.method in method_names(args)]
    if trained:
        record = trained[0].record()
        args.exclude, args.columns = args.exclude or record["exclude"], args.columns or record["columns"]
        args.unlabelled = record["unlabelled"]
    return open_data(args, experiment)


def report_counts(name: str, dataset: Dataset) -> None:
    print(f"{name}: " + ", ".join(f"{domain} {count}" for domain, count in dataset.counts().items()))
    classes = datasets.class_list(sample.label for own in dataset.domains.values() for sample in own)
    print(f"{len(classes)} classes: {some(classes, 10)}" if any(classes) else "No labels")
    if dataset.known and (mismatch := dataset.count_mismatch(dataset.known)):
        warn(f"this is not the published {dataset.known.name}, so its results are not comparable: {mismatch}")


def source_domains(args: Namespace, domains: Sequence[str], known: catalog.Known | None) -> tuple[str, ...]:
    """Those of --source-domain; none without it."""
    named = {datasets.match_domain(name, domains, known) for name in args.source_domain or []}
    if NO_DOMAIN in named:
        raise UserError(f"--source-domain needs domains to train on. Choose from: {', '.join(domains)}.")
    return tuple(sorted(named))


def test_domains(args: Namespace, domains: Sequence[str], known: catalog.Known | None) -> list[str]:
    sources = source_domains(args, domains, known)
    wanted = args.test_domain or [name for name in domains if name not in sources] or [NO_DOMAIN]
    targets = list(dict.fromkeys(datasets.match_domain(name, domains, known) for name in wanted))
    if both := [name for name in targets if name in sources]:
        raise UserError(f"{both[0]} cannot be both a source and held out. Drop it from one of the two flags.")
    return targets


def held_out(args: Namespace, dataset: Dataset) -> list[str]:
    """The held-out domains to train for. One site has none, unless its own split has a test part."""
    domains = list(dataset.domains)
    if args.test_domain or args.source_domain:
        return test_domains(args, domains, dataset.known)
    if dataset.domains_are_parts:
        return [name for name in domains if PARTS[name.lower()] == "test"] or [NO_DOMAIN]
    if layouts.name_a_split(domains):
        raise UserError(
            f"{some(domains)} look like one site's split, and each would be trained on in turn. Name the folders "
            "train, val and test alone, or pass --source-domain and --test-domain."
        )
    if len(domains) > 1:
        return domains
    if not dataset.manifest and (wider := layouts.wider_data_set(dataset)):
        raise UserError(
            f"{dataset.root} is one of several domains, so one level too low for {LAYOUT}. Try --dataset {wider}\n"
            "To train on this one alone, pass --test-domain none."
        )
    return [NO_DOMAIN]


def method_names(args: Namespace) -> list[str]:
    return list(dict.fromkeys(settings.variant_name(*settings.split_variant(m)) for m in args.method or ["baseline"]))


def trained_runs(args: Namespace, experiment: Experiment, dataset: Dataset) -> list[Run]:
    """The runs that a later stage works on. Whatever a flag names has to exist."""
    trained, selected = experiment.trained(), []
    for method in method_names(args):
        own = [run for run in trained if run.method == method]
        sources = source_domains(args, list(dataset.domains), dataset.known)
        if not sources and len(chosen := {run.sources for run in own}) == 1:  # they need not be named again
            sources = chosen.pop()
        own = [run for run in own if run.sources == sources]
        domains = test_domains(args, list(dataset.domains), dataset.known)
        if own and not args.test_domain:
            done = sorted({run.test_domain for run in own})
            missing = [domain for domain in domains if domain not in (*done, *sources)]
            if missing and done != [NO_DOMAIN] and not dataset.domains_are_parts:
                print(f"Not trained with {method}, so left out: {', '.join(missing)}")
            domains = done
        for domain in domains:
            seeds = args.seed or [run.seed for run in own if run.test_domain == domain]
            if not seeds:
                fold = ("--test-domain", domain) if args.test_domain else ()
                only = ("--source-domain", *sources) if sources else ()
                train = runs.command("train", *experiment.flags, "--method", method, *fold, *only)
                place = experiment.folder / method / runs.fold_name(domain, sources)
                raise UserError(f"there is no checkpoint in {place}. Run: {train}")
            selected += [Run(experiment, method, domain, seed, sources) for seed in dict.fromkeys(seeds)]
    return selected


def sources_of(run: Run, cache: ImageCache) -> SourceData:
    """The data that a run was trained on. They must still be the same."""
    trained = (record := run.record())["settings"]
    stored = dict.fromkeys(record["train_files"], "train") | dict.fromkeys(record["val_files"], "val")
    data = cache.sources(run.test_domain, size_of(trained), trained["split"], Reading.of(trained), run.sources, stored)
    now = data.fingerprint()
    if changed := runs.differences({name: trained[name] for name in now}, now):
        fix = f"Restore them, or run: {run.command('train', '--overwrite')}"
        raise UserError(f"the source images have changed since {run.folder} was trained ({some(changed)}).\n{fix}")
    return replace(data, classes=record["classes"])
