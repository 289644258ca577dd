"""Choosing a test-time mode's settings without the target: each of a fold's sources plays the target in turn."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from itertools import product
from statistics import mean
from types import ModuleType

from styledg.adapt import modes
from styledg.experiment import flags, selection
from styledg.runtime import files, runs, tracing
from styledg.runtime.errors import UserError
from styledg.runtime.runs import Experiment, Record, Run
from styledg.runtime.settings import Settings, split_variant, variant_name


def candidates(texts: Sequence[str], space: Mapping[str, Settings]) -> tuple[str, list[str]]:
    """The mode's name, and its variants to compare: those that were named, or else all of its space."""
    bases = {split_variant(text)[0] for text in texts}
    base, fixed = split_variant(texts[0])
    if len(bases) > 1:
        raise UserError("tune.py chooses the settings of one mode at a time. Pass one --mode, or variants of one.")
    if len(texts) == 1:
        searched = {name: values for name, values in space.get(base, {}).items() if name not in fixed}
        if not searched:
            raise UserError(f"there is nothing to search for {base}. Pass several variants, as {base}@NAME=VALUE.")
        texts = [variant_name(base, fixed | dict(zip(searched, values))) for values in product(*searched.values())]
    return base, [modes.parse(text).name for text in texts]


def _summaries(
    held_out: str,
    others: list[str],
    variants: list[str],
    experiment: Experiment,
    stages: Sequence[ModuleType],
    seed: int,
    args: Namespace,
) -> dict[str, Record]:
    """Each variant's results on one source, with a model that was trained on the others."""
    out = experiment.folder / "tune" / "held_out_sources"
    train, extract_stats, tta = stages
    fold: Settings = {
        "out": out,
        "preset": experiment.preset,
        "test_domain": [held_out],
        "source_domain": others,
        "seed": [seed],
    }
    flags.run_stage(train, args, **fold)
    flags.run_stage(extract_stats, args, ["batch_size"], **fold)
    flags.run_stage(tta, args, ["batch_size"], **fold, mode=variants)
    inner = Experiment(out, experiment.name, experiment.preset, ())
    run = Run(inner, selection.method_names(args)[0], held_out, seed, tuple(others))
    return {name: runs.read_summary(run.result(name, ".json")) for name in variants}


def tune(
    args: Namespace, experiment: Experiment, space: Mapping[str, Settings], stages: Sequence[ModuleType], seed: int
) -> None:
    """`stages` are the scripts train, extract_stats and tta."""
    base, variants = candidates(args.mode, space)
    if len(selection.method_names(args)) > 1 or len(args.seed or []) > 1:
        raise UserError("tune.py searches with one method and one seed. Name one of each; all methods use the result.")
    if args.trials or args.trial_epochs or args.pooled:
        raise UserError("--trials, --trial-epochs and --pooled are for tuning a recipe. Drop them, or --mode.")
    dataset = selection.scan(args, experiment)
    chosen_sources = selection.source_domains(args, list(dataset.domains), dataset.known)
    path = modes.tuned_file(experiment.folder, base)
    for target in selection.held_out(args, dataset):
        sources = sorted(chosen_sources or dataset.sources(target))
        if len(sources) < 2:
            raise UserError(
                f"the fold {target} has one source, so none can be held out. Add one, or keep the defaults."
            )
        by_source = {}
        code: tracing.Trace = set()
        for held_out in sources:
            others = [name for name in sources if name != held_out]
            summaries = _summaries(held_out, others, variants, experiment, stages, seed, args)
            by_source[held_out] = {name: summary["balanced_accuracy"] for name, summary in summaries.items()}
            code.update(*(runs.current_code(summary).items() for summary in summaries.values()))
        best = max(variants, key=lambda name: mean(scores[name] for scores in by_source.values()))
        folds = files.read_json(path)["folds"] if path.exists() else {}
        choice = {**tracing.run_in(code, runs.provenance), "choice": best, "balanced_accuracy": by_source}
        folds[runs.fold_name(target, chosen_sources)] = choice
        files.write_json(path, {**files.header(), "folds": folds})
        print(f"{target}: its held-out sources choose {best}")
    print(f"Wrote {path}. To use it, pass tta.py --mode {base}@tuned=true")
