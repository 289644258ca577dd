"""The whole experiment: data, tuning, training, style banks, evaluation, report.

    bash run_all.sh demo
    bash run_all.sh PACS --paper thesis inper --plan
    bash run_all.sh PACS --no-tune --seed 42 7 0
    bash run_all.sh my/folder --preset thesis --gpus

Each flag goes to the stages that take it. --batch-size is training's, and --precision is inference's.
Finished jobs are skipped, so the same command goes on after an interruption.
"""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from functools import reduce
from types import ModuleType
from typing import Any, NamedTuple

from styledg import analyze, download, extract_stats, models, train, tta, tune
from styledg.data.listing import catalog
from styledg.datasets import NO_DOMAIN
from styledg.experiment import estimate, flags, paper_plans, selection
from styledg.experiment.estimate import Cost
from styledg.runtime import devices, jobs, runs
from styledg.runtime.errors import UserError, some
from styledg.training import checks

QUESTION = "This run asks which method and mode does best on a held-out domain, when all of them share one recipe."
METHODS = ["baseline", "mixstyle", "enin"]  # their rivals are dsu, padain and mixup
MODES = ["plain", "single_0", "single_1", "selective_0_1", "hoper", "hoper_unfiltered", "t3a", "single_1+hoper", "auto"]
BASELINE_MODES = ["all"]  # the thesis's eleven modes, which only the baseline gets
# A probe's embeddings are cached, and restyling would run the network again for every source. So a probe gets fewer.
PROBE_METHODS = ["baseline"]
PROBE_MODES = ["plain", "t3a", "auto"]
# On the demo set, the two papers' methods and two of its four domains show every stage.
DEMO_METHODS = ["baseline", "enin"]
DEMO_TARGETS = ["chalk", "neon"]


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("name", metavar="DATASET", help="the data set, as for --dataset")
    flags.add_selection(parser, " ".join(METHODS), "the preset's")
    add("--mode", nargs="+", help="the test-time modes (default: the lists at the top of run_all.py)")
    add("--no-tune", action="store_true", help="skip tuning, and train with the preset's values")
    add("--figures", action=BooleanOptionalAction, default=True, help="draw the report's figures")
    add("--paper", nargs="+", choices=paper_plans.PLANS, help="run what stands behind these papers' tables")
    add("--plan", action="store_true", help="check the flags, list the jobs with their hours and disk, and stop")
    flags.add_exclude(parser)
    download.add_flags(parser)
    flags.add_search(parser)
    flags.add_config(parser)
    flags.add_estimator(parser)
    flags.add_mode_settings(parser, batch_size=False)
    flags.add_precision(parser)
    flags.add_watching(parser)
    analyze.add_flags(parser)
    jobs.add_flags(parser)
    flags.add_recipe(parser, "train.py")
    return parser


def run_stage(script: ModuleType, args: Namespace, withheld: Sequence[str] = (), **overrides: Any) -> Any:
    print(f"\n== {script.__name__.rpartition('.')[2]}")
    return flags.run_stage(script, args, withheld, **overrides)


def fill_in_selection(args: Namespace, known: catalog.Known | None, recipe: train.Recipe) -> None:
    """Set the methods, and the demo's targets, that the user left open."""
    is_demo = known is not None and known.name == "demo"
    whole_demo = is_demo and not (args.source_domain or args.test_domain or args.method)
    if whole_demo:
        args.test_domain = DEMO_TARGETS
    if args.method:
        return
    if recipe.linear_probe:
        args.method = PROBE_METHODS
    elif whole_demo:
        args.method = DEMO_METHODS
    else:
        args.method = METHODS


def modes_for(method: str, args: Namespace, recipe: train.Recipe) -> list[str]:
    if args.mode:
        return args.mode
    if recipe.linear_probe:
        return PROBE_MODES
    if method == "baseline":
        return MODES + BASELINE_MODES
    return MODES


def check_modes(
    args: Namespace, experiment: runs.Experiment, model: models.Classifier, modes_by_method: dict[str, list[str]]
) -> None:
    """Refuse a mode that does not suit the model, and a --reference for which there will be no results."""
    pipelines = []
    for run in experiment.trained():
        for summary in run.folder.glob("tta/*.json"):
            pipelines.append(f"{run.method}/{summary.stem}")

    mode_args = Namespace(**vars(args))
    mode_args.batch_size = None  # here --batch-size is training's
    for method, names in modes_by_method.items():
        tta.load_modes(names)
        for mode in flags.chosen_modes(["plain", *names], mode_args, for_tta=True):
            mode.method(model)
            pipelines.append(f"{method}/{mode.name}")

    if args.reference and args.reference.casefold() not in [name.casefold() for name in pipelines]:
        listed = some(list(dict.fromkeys(pipelines)), 20)
        raise UserError(f"there will be no results for '{args.reference}'. Pass --reference one of: {listed}.")


def check_flags(args: Namespace, recipe: train.Recipe) -> None:
    if args.estimator == "training" and not recipe.running_bank:
        raise UserError("--estimator training needs the bank that training keeps. Add --set running_bank=true.")
    skips_tuning = args.no_tune or args.config
    has_tuning_flags = args.trials or args.trial_epochs or args.pooled
    if skips_tuning and has_tuning_flags:
        raise UserError("--trials, --trial-epochs and --pooled are for tuning. Drop them, or --no-tune and --config.")
    jobs.check(args)


def checked_targets(
    args: Namespace, experiment: runs.Experiment, known: catalog.Known | None, recipe: train.Recipe
) -> dict[str, estimate.Fold]:
    """The size of each held-out domain's fold. A --config that does not suit one of them is refused."""
    if known:  # the catalogue lists its domains, so it need not be downloaded yet
        counts = known.counts
        targets = selection.test_domains(args, list(counts), known)
    else:
        dataset = selection.scan(args, experiment)
        counts = dataset.counts()
        targets = selection.held_out(args, dataset)
        known = dataset.known
    sources = selection.source_domains(args, list(counts), known)
    for target in targets:
        changes, _, _ = flags.read_config(args.config, experiment, runs.fold_name(target, sources))
        recipe.changed(changes)
    return {target: estimate.Fold.of(counts, target, sources) for target in targets}


def print_costs(
    args: Namespace, recipe: train.Recipe, modes_by_method: dict[str, list[str]], folds: list[estimate.Fold], seeds: int
) -> Cost:
    """Finished jobs count too. Jobs for --gpus and --slurm are timed one after another on this machine."""
    estimator = estimate.Estimator(recipe, devices.pick(None if jobs.elsewhere(args) else args.device))
    total = estimator.shared(max(fold.source_images + fold.target_images for fold in folds))
    if recipe.epochs and not args.no_tune and not args.config:
        budget = tune.budget_for(args, args.preset, recipe)
        trainings = budget.trials * budget.epochs / recipe.epochs + 2
        tuning = Cost().plus(estimator.training("baseline", folds), trainings)
        print(f"  tuning: at most {tuning}")
        total = total.plus(tuning)
    for method, names in modes_by_method.items():
        wanted = flags.chosen_modes(names, Namespace(), for_tta=True)
        cost = estimator.training(method, folds * seeds).plus(estimator.scoring(wanted, folds * seeds))
        print(f"  {method}: {len(folds) * seeds} jobs, {cost}; modes: {' '.join(names)}")
        total = total.plus(cost)
    return total


class Plan(NamedTuple):
    args: Namespace
    modes_by_method: dict[str, list[str]]
    targets: list[str]
    cost: Cost  # nothing, for a run that is too short to time


def plan(args: Namespace, papers_modes: dict[str, list[str]] | None = None) -> Plan:
    """For one preset. It refuses now what would stop the chain after hours of training."""
    experiment = selection.open_experiment(args)
    known = catalog.lookup(args.dataset)
    recipe = train.resolve_recipe(experiment.preset, known, selection.has_gpu(args), flags.recipe_changes(args))
    args.preset = experiment.preset
    fill_in_selection(args, known, recipe)

    methods = selection.method_names(args)
    model = checks.check_model(recipe, methods, train.METHOD_CHANGES, weights=False)
    modes_by_method = papers_modes or {method: modes_for(method, args, recipe) for method in methods}
    check_modes(args, experiment, model, modes_by_method)
    check_flags(args, recipe)
    folds = checked_targets(args, experiment, known, recipe)
    targets = list(folds)

    seeds = args.seed or train.SEEDS.get(experiment.preset, [train.SEED])
    print(
        f"Jobs per stage: {len(methods) * len(targets) * len(seeds)} = methods ({', '.join(methods)}) x "
        f"folds ({', '.join(targets)}) x seeds ({', '.join(map(str, seeds))}), in {experiment.folder}"
    )
    if recipe.epochs and not args.no_tune and not args.config:
        budget = tune.budget_for(args, experiment.preset, recipe)
        print(
            f"Tuning comes first: for each of {len(targets)} folds, {budget.trials} trials of up to {budget.epochs} "
            f"epochs, and then up to 2 trainings of {recipe.epochs} epochs; --no-tune skips that"
        )
    cost = Cost()
    if args.plan or estimate.is_long(recipe, len(methods) * sum(fold.source_images for fold in folds.values())):
        cost = print_costs(args, recipe, modes_by_method, list(folds.values()), len(seeds))
    return Plan(args, modes_by_method, targets, cost)


def plan_the_papers(args: Namespace) -> list[Plan]:
    """One plan for each preset that they need."""
    for name in ("method", "mode", "config", "source_domain", "trials", "trial_epochs"):
        if getattr(args, name):
            raise UserError(f"--paper settles --{name.replace('_', '-')}. Drop it, or edit {paper_plans.__file__}.")
    known = catalog.lookup(args.dataset)
    for paper in args.paper:
        if known and known.sources and known.name not in paper_plans.DATA_SETS[paper]:
            raise UserError(f"{paper} has no table for {known.name}. Pass {' or '.join(paper_plans.DATA_SETS[paper])}.")
    if known and known.name == "demo":
        args.preset = args.preset or "demo"
        args.test_domain = args.test_domain or DEMO_TARGETS
    if args.preset:
        print(f"This is the papers' plan with the preset {args.preset} and its seeds throughout, in place of theirs.")
    else:
        print("This is the papers' plan with their own presets. To run it smaller, pass --preset inper18_short or cpu.")
    settled = vars(args) | {"no_tune": True, "paper_tables": True}
    return [
        plan(Namespace(**settled | {"preset": preset, "method": list(by_method)}), by_method)
        for preset, by_method in paper_plans.modes_by_preset(args.paper, args.preset).items()
    ]


def run_chain(args: Namespace, modes_by_method: dict[str, list[str]], targets: list[str]) -> Any:
    """Returns what the report holds, if there is one."""
    run_stage(download, args)
    if not args.no_tune and not args.config:
        run_stage(tune, args, withheld=["method", "seed", "mode"])
        args.config = "tuned-pooled" if args.pooled else "tuned-per-fold"
    run_stage(train, args)
    run_stage(extract_stats, args, withheld=["batch_size"])
    if targets == [NO_DOMAIN]:
        print("\nNo domain is held out, so there is nothing to score. For new images, give predict.py a run above.")
        return None
    for method, names in modes_by_method.items():
        run_stage(tta, args, withheld=["batch_size"], method=[method], mode=names)
    every_run = ["method", "seed", "test_domain", "source_domain"]
    return run_stage(analyze, args, withheld=every_run, no_figures=not args.figures)


def main(args: Namespace) -> None:
    args.dataset = args.name
    if not args.paper:
        print(f"{QUESTION} For the papers' own tables, pass --paper thesis inper.")
    plans = plan_the_papers(args) if args.paper else [plan(args)]
    total = reduce(Cost.plus, [one.cost for one in plans])
    if total.seconds:
        print(f"In all, about {total} of disk, with one job after another on this machine")
    if args.plan:
        return
    reports = [run_chain(one.args, one.modes_by_method, one.targets) for one in plans]
    if args.paper and all(reports):
        from styledg.report import publishing

        presets = {paper: paper_plans.modes_by_preset([paper], args.preset) for paper in args.paper}
        publishing.publish_papers(reports, presets)


if __name__ == "__main__":
    jobs.script(get_parser, main)
