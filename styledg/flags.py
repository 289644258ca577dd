"""The flags that the stages share, and what they select: a preset, a data set, and trained runs."""

import argparse
import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import torch

from styledg import catalog, datasets, files, jobs, layouts, runs, settings
from styledg.backbones import RESNETS
from styledg.cache import ImageCache, SourceData, cache_folder
from styledg.datasets import NO_DOMAIN, Dataset
from styledg.errors import UserError, some, warn
from styledg.images import Intensity, Reading, size_of
from styledg.layouts import LAYOUT, PARTS
from styledg.runs import Experiment, Run
from styledg.settings import Precision, Settings, natural, positive

PRESETS = ("thesis", "inper18", "inper18_short", "inper50", "cpu", "demo", "probe", "dino")


class Parser(ArgumentParser):
    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that --intensity -1000,400 is a value

    def error(self, message: str) -> Any:
        self.exit(2, f"error: {message}. See --help.\n")


def add_data(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--dataset", default="PACS", help=f"PACS (default), VLCS, OfficeHome, demo, a {LAYOUT} folder or a table")
    add("--columns", nargs="+", metavar="ROLE=HEADING", help="of a table: path=id_code label=diagnosis")
    add("--data-root", type=Path, help="where named data sets live (default: $DATA_ROOT, else data)")
    add("--out", type=Path, default=Path("runs"), help="where runs go (default: runs)")


def add_selection(
    parser: ArgumentParser, methods: str = "baseline", seeds: str = "the trained ones", presets: str = ""
) -> None:
    add_data(parser)
    add = parser.add_argument
    usual = f"{', '.join(PRESETS)} (default: probe; for the papers' data sets thesis with a GPU, else cpu)"
    add("--preset", help=presets or usual)
    add("--test-domain", nargs="+", metavar="NAME", help="held-out domains, or none (default: every domain)")
    add("--source-domain", nargs="+", metavar="NAME", help="train on these only (default: every other domain)")
    add("--method", nargs="+", metavar="NAME", help=f"training methods or their variants (default: {methods})")
    add("--seed", nargs="+", type=natural, help=f"(default: {seeds})")
    add_device(parser)


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="a torch device (default: the best present)")


def add_exclude(parser: ArgumentParser, default: str = "none") -> None:
    what = f"leave out the files and folders that fit, such as '*_mask.png' or masks (default: {default})"
    parser.add_argument("--exclude", nargs="+", action="extend", metavar="PATTERN", help=what)


def add_intensity(parser: Any, default: str = "") -> None:
    what = f"black and white in deep pixels: image (each one's own range) or LOW,HIGH {default}"
    parser.add_argument(
        "--intensity",
        type=lambda text: settings.checked("intensity", settings.parse_value(text), Intensity, "the images"),
        help=what,
    )


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument("--config", help="a JSON file of settings; tuned for what tune.py chose, or tuned-pooled")


def add_watching(parser: ArgumentParser) -> None:
    parser.add_argument("--watch-target", action="store_true", help="record its accuracy by epoch; it chooses nothing")


def add_site(parser: ArgumentParser, mode: str) -> None:
    """What predict.py and export.py share."""
    add = parser.add_argument
    add("--run", type=Path, required=True, help="a run folder: the one that holds model.pth")
    add("--mode", help=f"any one mode of tta.py (default: {mode})")
    add("--site", type=Path, metavar="FILE", help="what predict.py --save-site kept; each image is then answered alone")
    add("--seed", type=natural, default=0, help="of the images' order, and of the sample")
    add_exclude(parser)
    add_intensity(parser, "(default: the run's, else as the images show it)")


def add_model(parser: ArgumentParser, script: str) -> Any:
    group = parser.add_argument_group("recipe (default: the preset's)")
    add = group.add_argument
    add("--backbone", help=f"{', '.join(RESNETS)}, or a timm name, which brings its own weights")
    add("--weights", help="a torchvision weights name, a Hugging Face repository, a file, pretrained, or none")
    add("--batch-size", type=int)
    add("--lr", type=float)
    add("--set", nargs="+", action="extend", default=[], metavar="NAME=VALUE", help=f"any setting atop {script}")
    return group


def add_recipe(parser: ArgumentParser, script: str) -> None:
    add = (group := add_model(parser, script)).add_argument
    add("--epochs", type=int)
    add("--image-size", type=int, help="the height; --set width=N gives another width")
    add("--compile", action="store_true", help="use torch.compile, with CUDA graphs on a GPU; needs a C++ compiler")
    add_intensity(group)


def recipe_changes(args: Namespace) -> Settings:
    names = "backbone", "weights", "batch_size", "lr", "epochs", "image_size", "intensity", "iterations"
    return settings.assignments(args.set) | {
        name: value for name in names if (value := vars(args).get(name)) is not None
    }


def read_config(name: str | None, experiment: Experiment, fold: str) -> tuple[Settings, str | None, Settings]:
    """The changes to the preset for one fold; how tune.py selected them, if it did; and what it was `tuned_on`."""
    if name is None:
        return {}, None, {}
    tuned = {word: experiment.folder / "tune" / file for word, file in runs.TUNED.items()}
    tuned["tuned"] = next((path for path in tuned.values() if path.exists()), tuned["tuned-per-fold"])
    path = tuned.get(name, Path(name))
    tune = runs.command("tune", *experiment.flags, *["--pooled"] * ("pooled" in name))
    if not path.is_file():
        raise UserError(f"there is no configuration {path}. Check --config, or run: {tune}")
    config = files.read_json(path, "Correct it, or drop --config.")
    if not config.get("selection"):  # written by hand, or there was nothing to search
        return {} if "selection" in config else config, None, {}
    # Another fold's recipe alone was chosen on this fold's target. Training on every domain has no target.
    if fold not in config["folds"] and (config["selection"], fold) != ("pooled", datasets.NO_DOMAIN):
        raise UserError(f"{path} was tuned for {', '.join(config['folds'])}, not for {fold}. Run: {tune}")
    chosen = config["folds"][fold] if config["selection"] == "per_fold" else config
    return chosen["recipe"], config["selection"], config.get("tuned_on", {}).get(fold, {})


def add_search(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--per-fold", action="store_true", default=True, help="choose for each fold from its own sources (default)")
    add("--pooled", action="store_false", dest="per_fold", help="as the thesis: one choice, where targets have a say")
    add("--trials", type=positive, help="per fold (default: the preset's budget)")
    add("--trial-epochs", type=positive, help="(default: the preset's budget, at most --epochs)")


def add_precision(parser: ArgumentParser) -> None:
    parser.add_argument("--precision", choices=get_args(Precision), default="auto", help="auto: 16 bits only on a GPU")


def add_estimator(parser: ArgumentParser) -> None:
    what = "exact (default); ema: a moving average afterwards; training: the one that running_bank=true kept"
    parser.add_argument("--estimator", choices=("exact", "ema", "training"), default="exact", help=what)
    parser.add_argument("--mixed-source", action="store_true", help="add MixStyle's mean mixture as a further source")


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
