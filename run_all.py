"""The whole experiment: data, tuning, training, style banks, evaluation, report.

    bash run_all.sh demo
    bash run_all.sh PACS --no-tune --seed 42 7 0
    bash run_all.sh my/folder --preset thesis --gpus

Each flag goes to the stages that take it. --batch-size is training's, and --precision is inference's.
Finished jobs are skipped, so the same command goes on after an interruption.
"""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from types import ModuleType
from typing import Any

from styledg import analyze, download, extract_stats, flags, selection, train, tta, tune
from styledg.data import catalog
from styledg.datasets import NO_DOMAIN
from styledg.runtime import jobs, runs
from styledg.runtime.errors import UserError, some

METHODS = ["baseline", "mixstyle", "enin"]  # rivals: dsu padain mixup
MODES = "plain single_0 single_1 selective_0_1 hoper hoper_unfiltered t3a single_1+hoper auto".split()
BASELINE_MODES = ["all"]  # the thesis's eleven, for the baseline only
# Over a probe, whose frozen stages are cached: restyling would run them again for every source.
PROBE_METHODS = ["baseline"]
PROBE_MODES = ["plain", "t3a", "auto"]
# On the demo set, the two papers' methods and two of its four domains show every stage.
DEMO_METHODS, DEMO_TARGETS = ["baseline", "enin"], ["chalk", "neon"]


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("name", metavar="DATASET", help="as --dataset")
    flags.add_selection(parser, " ".join(METHODS), "the preset's")
    add("--mode", nargs="+", help="(default: the lists at the top of run_all.py)")
    add("--no-tune", action="store_true", help="train with the preset's values")
    add("--figures", action=BooleanOptionalAction, default=True)
    add("--plan", action="store_true", help="check the flags, count the jobs, and stop")
    for adder in (flags.add_exclude, download.add_flags, flags.add_search, flags.add_config, flags.add_estimator):
        adder(parser)
    flags.add_mode_settings(parser, batch_size=False)
    for adder in (flags.add_precision, flags.add_watching, analyze.add_flags, jobs.add_flags):
        adder(parser)
    flags.add_recipe(parser, "train.py")
    return parser


def stage(script: ModuleType, args: Namespace, *withheld: str, **own: Any) -> None:
    """Run it with those of our flags that it has, and with its `own`."""
    print(f"\n== {script.__name__.rpartition('.')[2]}")
    defaults = vars(script.get_parser().parse_args([]))
    shared = {name: value for name, value in vars(args).items() if name in defaults and name not in withheld}
    script.main(Namespace(**defaults | shared | own))


def plan(args: Namespace) -> tuple[dict[str, list[str]], list[str]]:
    """Each method's modes, and the held-out domains. Refuses now what would stop the chain after hours of training."""
    experiment, known = selection.open_experiment(args), catalog.lookup(args.dataset)
    recipe = train.resolve_recipe(args, experiment.preset, known, flags.recipe_changes(args))
    if known and known.name == "demo" and not (args.source_domain or args.test_domain or args.method):
        args.method, args.test_domain = None if recipe.linear_probe else DEMO_METHODS, DEMO_TARGETS
    args.preset, args.method = experiment.preset, args.method or (PROBE_METHODS if recipe.linear_probe else METHODS)
    model = train.check_model(recipe, methods := selection.method_names(args), weights=False)
    chosen = dict.fromkeys(methods, args.mode or (PROBE_MODES if recipe.linear_probe else MODES))
    if "baseline" in chosen and not args.mode and not recipe.linear_probe:
        chosen["baseline"] = MODES + BASELINE_MODES
    pipelines = [f"{run.method}/{path.stem}" for run in experiment.trained() for path in run.folder.glob("tta/*.json")]
    for method, names in chosen.items():
        for mode in flags.chosen_modes(["plain", *names], Namespace(**vars(args) | {"batch_size": None})):
            mode.method(model)
            pipelines.append(f"{method}/{mode.name}")
    if args.reference and args.reference.casefold() not in map(str.casefold, pipelines):
        listed = some(list(dict.fromkeys(pipelines)), 20)
        raise UserError(f"there will be no results for '{args.reference}'. Pass --reference one of: {listed}.")
    if args.estimator == "training" and not recipe.running_bank:
        raise UserError("--estimator training needs the bank that training keeps. Add --set running_bank=true.")
    if (args.no_tune or args.config) and (args.trials or args.trial_epochs or not args.per_fold):
        raise UserError("--trials, --trial-epochs and --pooled are for tuning. Drop them, or --no-tune and --config.")
    jobs.check(args)
    if known:  # needs no download
        folds = selection.test_domains(args, domains := list(known.counts), known)
    else:
        folds = selection.held_out(args, dataset := selection.scan(args, experiment))
        domains, known = list(dataset.domains), dataset.known
    for fold in folds:
        name = runs.fold_name(fold, selection.source_domains(args, domains, known))
        recipe.changed(flags.read_config(args.config, experiment, name)[0])
    seeds = args.seed or train.SEEDS.get(experiment.preset, [train.SEED])
    print(
        f"Jobs per stage: {len(methods) * len(folds) * len(seeds)} = methods ({', '.join(methods)}) x "
        f"folds ({', '.join(folds)}) x seeds ({', '.join(map(str, seeds))}), in {experiment.folder}"
    )
    return chosen, folds


def main(args: Namespace) -> None:
    args.dataset = args.name
    chosen, folds = plan(args)
    if args.plan:
        return
    stage(download, args)
    if not args.no_tune and not args.config:
        stage(tune, args, "method", "seed")
        args.config = "tuned-per-fold" if args.per_fold else "tuned-pooled"
    stage(train, args)
    stage(extract_stats, args, "batch_size")
    if folds == [NO_DOMAIN]:
        print("\nNo domain is held out, so there is nothing to score. For new images, give predict.py a run above.")
        return
    for method, names in chosen.items():
        stage(tta, args, "batch_size", method=[method], mode=names)
    stage(analyze, args, "method", "seed", "test_domain", "source_domain", no_figures=not args.figures)


if __name__ == "__main__":
    jobs.script(get_parser, main)
