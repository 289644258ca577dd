"""What the shared flags select: a preset, a data set, and trained runs."""

import os
import stat
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from styledg import datasets
from styledg.data.decoding.preprocessing import Preprocessing, size_of
from styledg.data.folds import ImageCache, SourceData, cache_folder
from styledg.data.listing import catalog, layouts
from styledg.data.listing.layouts import LAYOUT, PARTS
from styledg.datasets import NO_DOMAIN, Dataset
from styledg.runtime import runs, settings, slurm
from styledg.runtime.errors import UserError, some, warn
from styledg.runtime.runs import Experiment, Run

WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def has_gpu(args: Namespace) -> bool:
    """Whether the jobs will run on a GPU, here or on a cluster."""
    if getattr(args, "slurm", False):
        return slurm.wants_gpu(args)
    if getattr(args, "gpus", None) is not None and args.device is None:
        return True
    if args.device is not None:
        return not args.device.startswith("cpu")
    return torch.cuda.is_available() or torch.backends.mps.is_available()


def open_experiment(args: Namespace, trained: bool = False) -> Experiment:
    """The experiment that the flags select. Prints its preset.

    Without --preset, a stage that needs `trained` runs takes the preset that has them.
    """
    known = catalog.lookup(args.dataset)
    name = known.name if known else _name_from_path(args.dataset)
    preset = args.preset
    note = ""
    if not preset:
        preset = _default_preset(args, known)
        with_runs = _presets_with_runs(args.out / name) if trained else []
        if len(with_runs) == 1:
            preset = with_runs[0]
        elif with_runs and preset not in with_runs:
            raise UserError(f"{args.out / name} has runs of several presets. Pass --preset {' or '.join(with_runs)}.")
        if preset == "cpu" and not with_runs:
            note = " (no GPU in use) - not the papers' recipe"
    print(f"Preset {preset}{note}")
    return Experiment(args.out, name, preset, _selecting_flags(args, preset))


def _name_from_path(dataset: str) -> str:
    """The name of a data set that is given as a folder or as a table."""
    path = Path(os.path.abspath(dataset))  # noqa: PTH100 (a link keeps its name)
    return path.stem if path.is_file() else path.name


def _default_preset(args: Namespace, known: catalog.Known | None) -> str:
    if not known:
        return "probe"
    if known.name == "demo":
        return "demo"
    return "thesis" if has_gpu(args) else "cpu"


def _presets_with_runs(folder: Path) -> list[str]:
    markers = folder.glob("*/*/*/seed*/train.json")  # preset, method, fold, seed
    return sorted({marker.relative_to(folder).parts[0] for marker in markers})


def _selecting_flags(args: Namespace, preset: str) -> tuple[str, ...]:
    """The flags that select the same experiment again."""
    words = ["--dataset", args.dataset, "--preset", preset]
    if args.data_root:
        words += ["--data-root", str(args.data_root)]
    if args.out != Path("runs"):
        words += ["--out", str(args.out)]
    if getattr(args, "exclude", None):
        words += ["--exclude", *args.exclude]
    if args.columns:
        words += ["--columns", *args.columns]
    return tuple(words)


def data_root(args: Namespace) -> Path:
    return args.data_root or Path(os.environ.get("DATA_ROOT") or "data")


def demo_folder(args: Namespace) -> Path:
    """The demo set is built on first use: in the data root, or beside the image cache when the root is read-only."""
    root = data_root(args)
    folder = root / "demo"
    if not folder.exists() and root.exists() and not _is_writable(root):
        folder = cache_folder(args.out) / "demo"
    if not folder.exists():
        print(f"Building the demo set in {folder}")
        catalog.build_demo(folder)
    return folder


def _is_writable(folder: Path) -> bool:
    """The permission bits count too, because os.access lets the superuser write anywhere."""
    return os.access(folder, os.W_OK) and bool(folder.stat().st_mode & WRITE_BITS)


def _locate(args: Namespace, known: catalog.Known, experiment: Experiment) -> Path:
    """Find a named data set in the data root, or else where an earlier run read it."""
    root = data_root(args)
    folder = datasets.find(known, root)
    root_is_chosen = args.data_root or os.environ.get("DATA_ROOT")
    if not folder and not root_is_chosen:
        folder = _recorded_folder(known, experiment)
    if folder:
        return folder
    if known.name == "demo":
        return demo_folder(args)
    fetch = runs.command("download", "--dataset", known.name, "--data-root", str(root))
    raise UserError(f"{known.name} is not in {root}. Set --data-root or $DATA_ROOT, or run: {fetch}")


def _recorded_folder(known: catalog.Known, experiment: Experiment) -> Path | None:
    """The data folder of the first trained run whose data are still there."""
    for run in experiment.trained():
        with suppress(UserError):  # a damaged record is reported by the stage that needs it
            recorded = run.record()["data_folder"]
            if recorded and Path(recorded).is_dir():
                print(f"Reading {known.name} from {recorded}, where {run.name} was trained")
                return Path(recorded)
    return None


def refuse_output_in(data: Path, output: Path, flag: str) -> None:
    if output.resolve().is_relative_to(data.resolve()):
        raise UserError(f"{output} lies inside the data folder {data}. Set {flag} to a place outside it.")


def data_folder(args: Namespace, experiment: Experiment) -> Path:
    """Where the data set lies. Neither the runs nor the cache may lie inside it."""
    known = catalog.lookup(args.dataset)
    folder = _locate(args, known, experiment) if known else Path(args.dataset)
    refuse_output_in(folder, experiment.folder, "--out")
    refuse_output_in(folder, cache_folder(args.out), "--out or $STYLEDG_CACHE")
    return folder


def scan(args: Namespace, experiment: Experiment, unlabelled: bool = False) -> Dataset:
    folder = data_folder(args, experiment)
    exclude = args.exclude or ()
    if unlabelled:
        return layouts.read_unlabelled(folder, exclude)
    return datasets.scan(folder, catalog.lookup(args.dataset), exclude, args.columns or ())


def open_data(args: Namespace, experiment: Experiment, unlabelled: bool = False) -> ImageCache:
    dataset = scan(args, experiment, unlabelled)
    report_counts(experiment.name, dataset)
    return ImageCache(dataset, cache_folder(args.out), args.exclude or ())


def open_trained_data(args: Namespace, experiment: Experiment) -> ImageCache:
    """Open the data as training did. The flags that are not given are filled into `args` from the first run."""
    trained = [run for run in experiment.trained() if run.method in method_names(args)]
    if not trained:
        return open_data(args, experiment)
    record = trained[0].record()
    args.exclude = args.exclude or record["exclude"]
    args.columns = args.columns or record["columns"]
    return open_data(args, experiment, record["unlabelled"])


def report_counts(name: str, dataset: Dataset) -> None:
    """Print the domains and the classes, and warn if a named data set differs from the published one."""
    counts = [f"{domain} {count}" for domain, count in dataset.counts().items()]
    print(f"{name}: {', '.join(counts)}")
    classes = datasets.class_list(sample.label for samples in dataset.domains.values() for sample in samples)
    if any(classes):
        print(f"{len(classes)} classes: {some(classes, 10)}")
    else:
        print("No labels")
    if dataset.known:
        mismatch = dataset.count_mismatch(dataset.known)
        if mismatch:
            warn(f"this is not the published {dataset.known.name}, so its results are not comparable: {mismatch}")


def source_domains(args: Namespace, domains: Sequence[str], known: catalog.Known | None) -> tuple[str, ...]:
    """The domains that --source-domain names. Without that flag the tuple is empty."""
    named = {datasets.match_domain(name, domains, known) for name in args.source_domain or []}
    if NO_DOMAIN in named:
        raise UserError(f"--source-domain needs domains to train on. Choose from: {', '.join(domains)}.")
    return tuple(sorted(named))


def test_domains(args: Namespace, domains: Sequence[str], known: catalog.Known | None) -> list[str]:
    """The domains that --test-domain names, or else all that are not chosen as sources."""
    sources = source_domains(args, domains, known)
    wanted = args.test_domain or [name for name in domains if name not in sources]
    if not wanted:
        wanted = [NO_DOMAIN]
    matched = [datasets.match_domain(name, domains, known) for name in wanted]
    for name in matched:
        if name in sources:
            raise UserError(f"{name} cannot be both a source and held out. Drop it from one of the two flags.")
    return list(dict.fromkeys(matched))


def held_out(args: Namespace, dataset: Dataset) -> list[str]:
    """The held-out domains to train for. One site has none, unless its own split has a test part."""
    domains = list(dataset.domains)
    if args.test_domain or args.source_domain:
        return test_domains(args, domains, dataset.known)
    if dataset.domains_are_parts:
        test_parts = [name for name in domains if PARTS[name.lower()] == "test"]
        return test_parts or [NO_DOMAIN]
    if layouts.name_a_split(domains):
        raise UserError(
            f"{some(domains)} look like one site's split, and each would be trained on in turn. Name the folders "
            "train, val and test alone, or pass --source-domain and --test-domain."
        )
    if len(domains) > 1:
        return domains
    wider = None if dataset.manifest else layouts.wider_data_set(dataset)
    if wider:
        raise UserError(
            f"{dataset.root} is one of several domains, so one level too low for {LAYOUT}. Try --dataset {wider}\n"
            "To train on this one alone, pass --test-domain none."
        )
    return [NO_DOMAIN]


def method_names(args: Namespace) -> list[str]:
    """The variants that --method names, each once and spelled as its folder is."""
    names = []
    for text in args.method or ["baseline"]:
        base, changes = settings.split_variant(text)
        names.append(settings.variant_name(base, changes))
    return list(dict.fromkeys(names))


def trained_runs(args: Namespace, experiment: Experiment, dataset: Dataset) -> list[Run]:
    """The runs that a later stage works on. Whatever a flag names has to exist."""
    trained = experiment.trained()
    selected = []
    for method in method_names(args):
        method_runs = [run for run in trained if run.method == method]
        sources = _trained_sources(args, dataset, method_runs)
        method_runs = [run for run in method_runs if run.sources == sources]
        for domain in _trained_targets(args, dataset, method_runs):
            seeds = args.seed or [run.seed for run in method_runs if run.test_domain == domain]
            if not seeds:
                raise _untrained_error(args, experiment, method, domain, sources)
            for seed in dict.fromkeys(seeds):
                selected.append(Run(experiment, method, domain, seed, sources))
    return selected


def _trained_sources(args: Namespace, dataset: Dataset, method_runs: list[Run]) -> tuple[str, ...]:
    """The domains of --source-domain. If all of a method's runs share theirs, they need not be named again."""
    named = source_domains(args, list(dataset.domains), dataset.known)
    trained_from = {run.sources for run in method_runs}
    if not named and len(trained_from) == 1:
        return trained_from.pop()
    return named


def _trained_targets(args: Namespace, dataset: Dataset, method_runs: list[Run]) -> list[str]:
    """The domains of --test-domain, or else those that these runs held out. They share one method and its sources."""
    wanted = test_domains(args, list(dataset.domains), dataset.known)
    if args.test_domain or not method_runs:
        return wanted
    first = method_runs[0]
    trained = sorted({run.test_domain for run in method_runs})
    missing = [domain for domain in wanted if domain not in trained and domain not in first.sources]
    if missing and trained != [NO_DOMAIN] and not dataset.domains_are_parts:
        print(f"Not trained with {first.method}, so left out: {', '.join(missing)}")
    return trained


def _untrained_error(
    args: Namespace, experiment: Experiment, method: str, domain: str, sources: tuple[str, ...]
) -> UserError:
    train_flags = [*experiment.flags, "--method", method]
    if args.test_domain:
        train_flags += ["--test-domain", domain]
    if sources:
        train_flags += ["--source-domain", *sources]
    folder = experiment.folder / method / runs.fold_name(domain, sources)
    return UserError(f"there is no checkpoint in {folder}. Run: {runs.command('train', *train_flags)}")


def sources_of(run: Run, cache: ImageCache) -> SourceData:
    """The data that a run was trained on. They must still be the same."""
    record = run.record()
    trained = record["settings"]
    stored_split = dict.fromkeys(record["train_files"], "train") | dict.fromkeys(record["val_files"], "val")
    data = cache.sources(
        run.test_domain, size_of(trained), trained["split"], Preprocessing.of(trained), run.sources, stored_split
    )

    current = data.fingerprint()
    recorded = {name: trained[name] for name in current}
    changed = list(runs.differences(recorded, current).values())
    if changed:
        fix = f"Restore them, or run: {run.command('train', '--overwrite')}"
        raise UserError(f"the source images have changed since {run.folder} was trained ({some(changed)}).\n{fix}")
    return replace(data, classes=record["classes"])
