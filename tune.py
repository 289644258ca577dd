"""Search hyperparameters on source validation, one Optuna study per fold, and choose a configuration.

    python tune.py --dataset PACS && python train.py --dataset PACS --config tuned
    python tune.py --dataset PACS --pooled && python train.py --dataset PACS --config tuned-pooled
    python tune.py --dataset PACS --mode tent && python tta.py --dataset PACS --mode tent@tuned=true

Short trials only nominate. Each fold's best and the preset's own recipe are then trained at full length, and the
best source validation accuracy wins. A setting given as a flag is not searched.
"""

import shutil
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from styledg import extract_stats, train, tta
from styledg.data.folds import SourceData
from styledg.experiment import flags, mode_tuning, planning, printing, selection
from styledg.runtime import devices, files, jobs, runs, tracing
from styledg.runtime.errors import UserError, first_line
from styledg.runtime.runs import RESUME, Record
from styledg.runtime.settings import Settings
from styledg.train import Recipe
from styledg.training import assembly, checks
from styledg.training.learning import AfterEpoch, Diverged

# Each setting has a list of choices, or (low, high), or (low, high, "log"). Whole bounds give whole numbers.
SPACE: Settings = {
    "lr": (1e-5, 1e-2, "log"),
    "weight_decay": (1e-5, 1e-3, "log"),
    "batch_size": [8, 16, 32, 64],
    "dropout": (0.0, 0.5),
    "optimizer": ["adam", "adamw", "sgd"],
    "schedule": ["step", "cosine", "plateau"],
}
# This replaces SPACE for a recipe that starts from a linear probe.
FINE_SPACE: Settings = {"lr": (5e-6, 1e-4, "log"), "layer_decay": (0.6, 1.0), "batch_size": [16, 32]}
ADAM = {"beta1": (0.8, 0.99), "beta2": (0.9, 0.9999), "eps": (1e-9, 1e-6, "log")}
# These are searched only with the optimiser or schedule that has them.
SPACE_OF: dict[str, Settings] = {
    "adam": ADAM,
    "adamw": ADAM,
    "sgd": {"momentum": (0.1, 0.99), "nesterov": [False, True]},
    "step": {"step_size": (1, 15), "step_factor": (0.1, 0.9)},
    "cosine": {"min_lr": (1e-8, 1e-6, "log")},
    "plateau": {"plateau_factor": (0.1, 0.5), "plateau_patience": (1, 5)},
}

# For --mode, every combination of these values is tried. Of equal scores, the first wins.
MODE_SPACE: dict[str, Settings] = {
    "tent": {"lr": [1e-3, 1e-4, 1e-5, 1e-2]},
    "sar": {"lr": [2.5e-4, 1e-3, 1e-2], "margin": [0.4, 0.6]},
    "deyo": {"lr": [2.5e-4, 1e-3, 1e-2], "least_fall": [0.2, 0.5]},
    "lame": {"neighbours": [5, 3, 1]},
    "t3a": {"capacity": [100, 50, 20, 5]},
    "t3a_original": {"capacity": [100, 50, 20, 5]},
    "hoper": {"capacity": [100, 20], "stage": [0, 1]},
    "single_0": {"strength": [1.0, 0.75, 0.5, 0.25]},
    "single_1": {"strength": [1.0, 0.75, 0.5, 0.25]},
}


@dataclass(frozen=True)
class Budget:
    """How much one fold's search may train."""

    trials: int = 30  # per fold, the preset's recipe included
    epochs: int = 20  # per trial
    patience: int = 3  # epochs without a gain of `delta` in accuracy before a trial stops
    delta: float = 0.001
    random_trials: int = 10  # before TPE takes over
    unpruned_trials: int = 5  # before the median pruner does


THESIS_BUDGET = Budget()
BUDGETS = {  # other presets take the thesis's
    "cpu": Budget(trials=4, epochs=1, random_trials=3, unpruned_trials=3),
    "dino": Budget(trials=3, epochs=1, random_trials=3, unpruned_trials=3),
    "demo": Budget(trials=3, epochs=2, random_trials=2, unpruned_trials=2),
}


@dataclass(frozen=True)
class Search:
    """One fold's study."""

    folder: Path
    recipe: Recipe
    fixed: list[str]  # settings given as flags
    data: SourceData
    method: str
    seed: int
    budget: Budget

    def settings(self, recipe: Recipe) -> Settings:
        method = assembly.method_for(recipe, self.method, train.METHOD_CHANGES)
        return assembly.job_settings(recipe, self.method, method, self.seed, self.data)

    @property
    def space(self) -> Settings:
        return FINE_SPACE if self.recipe.linear_probe else SPACE

    @property
    def summary_file(self) -> Path:
        """This file is written last, and marks the search done."""
        return self.folder / "search.json"

    def identity(self) -> Settings:
        """Return everything that can change the search's result."""
        budget = {f"budget.{name}": value for name, value in asdict(self.budget).items()}
        searched = {"space": self.space, "space_of": SPACE_OF, "fixed": self.fixed}
        return self.settings(self.recipe) | budget | searched

    def checked_split(self, options: jobs.Options) -> tuple[SourceData, Record]:
        """The split that train.py makes. A leakier one would flatter a recipe that learns images by heart."""
        return assembly.checked_split(self.recipe, self.settings(self.recipe), self.data, devices.pick(options.device))

    def fit(
        self,
        recipe: Recipe,
        data: SourceData,
        folder: Path,
        options: jobs.Options,
        after_epoch: AfterEpoch = lambda history: False,
    ) -> Record:
        return train.fit(recipe, self.settings(recipe) | data.fingerprint(), data, folder, options, after_epoch)

    def unfinished(self, overwrite: bool) -> bool:
        return runs.needs_work(self.summary_file, self.identity(), overwrite, asked=self.fixed)


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    flags.add_selection(parser, "baseline; one only", f"{train.SEED}; one only")
    parser.add_argument("--mode", nargs="+", help="tune this test-time mode, or choose among these variants of one")
    flags.add_search(parser)
    flags.add_exclude(parser)
    flags.add_recipe(parser, "train.py")
    jobs.add_flags(parser)
    return parser


def suggest(trial: Any, name: str, spec: Any) -> Any:
    """Let Optuna draw one setting. `spec` is its entry in a search space."""
    if isinstance(spec, list):
        return trial.suggest_categorical(name, spec)
    low, high = spec[:2]
    if isinstance(low, int):
        return trial.suggest_int(name, low, high, log="log" in spec)
    return trial.suggest_float(name, low, high, log="log" in spec)


def allows(spec: Any, value: Any) -> bool:
    if isinstance(spec, list):
        return value in spec
    low, high = spec[:2]
    return low <= value <= high


def space_of(optimizer: str, schedule: str) -> Settings:
    return SPACE_OF.get(optimizer, {}) | SPACE_OF.get(schedule, {})


def draw(trial: Any, space: Settings, preset: Settings, fixed: list[str]) -> Settings:
    """Draw a value for each setting of the space. Those in `fixed` keep the preset's."""
    values = {}
    for name, spec in space.items():
        values[name] = preset[name] if name in fixed else suggest(trial, name, spec)
    return values


def preset_trial(study: Any, search: Search) -> tuple[Any, Settings]:
    """Return a trial of the preset's recipe, and its settings. Optuna learns only of those that lie in the space."""
    preset = asdict(search.recipe)
    space = search.space | space_of(preset["optimizer"], preset["schedule"])
    inside = {name: preset[name] for name, spec in space.items() if allows(spec, preset[name])}
    outside = [name for name in space if name not in inside]
    study.enqueue_trial(inside)
    trial = study.ask()
    return trial, draw(trial, space, preset, outside)


def drawn_trial(study: Any, search: Search) -> tuple[Any, Settings]:
    """Return a new trial and its settings. Those of the optimiser and the schedule are drawn once these are chosen."""
    preset = asdict(search.recipe)
    trial = study.ask()
    values = draw(trial, search.space, preset, search.fixed)
    chosen = preset | values
    dependent_space = space_of(chosen["optimizer"], chosen["schedule"])
    return trial, values | draw(trial, dependent_space, preset, search.fixed)


def score(result: Mapping[str, Any], recipe: Recipe) -> Any:
    """Return the accuracy that chooses the epoch, since it also chooses the recipe. It is None if training diverged."""
    if recipe.checkpoint == "balanced":
        return result.get("val_balanced_accuracy")
    return result.get("val_accuracy")


def stalled(accuracies: list[float], patience: int, delta: float) -> bool:
    """Say whether the last `patience` epochs have brought no gain of more than `delta`."""
    best = -1.0
    epochs_without_gain = 0
    for accuracy in accuracies:
        if accuracy > best + delta:
            best = accuracy
            epochs_without_gain = 0
        else:
            epochs_without_gain += 1
    return epochs_without_gain >= patience


def describe(values: Settings) -> str:
    parts = []
    for name, value in values.items():
        parts.append(f"{name} {value:.3g}" if isinstance(value, float) else f"{name} {value}")
    return ", ".join(parts)


def run_trial(study: Any, search: Search, number: int, data: SourceData, options: jobs.Options) -> None:
    """Train one recipe for the budget's few epochs, and tell the study how it did. Trial 0 is the preset."""
    from optuna.trial import TrialState

    if number == 0:
        trial, values = preset_trial(study, search)
    else:
        trial, values = drawn_trial(study, search)
    trial.set_user_attr("recipe", values)
    trial.set_user_attr("number", number)
    recipe = search.recipe.changed(values | {"epochs": search.budget.epochs})
    folder = search.folder / f"trial{number}"
    pruned = False

    def after_epoch(history: list[Record]) -> bool:
        nonlocal pruned
        accuracies = [score(entry, recipe) for entry in history]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Optuna warns of the epochs that were reported before
            for epoch, accuracy in enumerate(accuracies):
                trial.report(accuracy, epoch)
        pruned = len(history) < recipe.epochs and trial.should_prune()
        return pruned or stalled(accuracies, search.budget.patience, search.budget.delta)

    print(f" trial {number + 1}/{search.budget.trials}: {describe(values)}")
    shutil.rmtree(folder, ignore_errors=True)  # a killed trial may have left it
    try:
        result = search.fit(recipe, data, folder, options, after_epoch)
    except Diverged:
        print("  diverged")
        trial.set_user_attr("diverged", True)
        study.tell(trial, state=TrialState.FAIL)
    else:
        if pruned:
            study.tell(trial, state=TrialState.PRUNED)
        else:
            study.tell(trial, score(result, recipe))
    for name in ("model.pth", RESUME):
        (folder / name).unlink(missing_ok=True)


def discard_study(search: Search) -> None:
    """Delete what an earlier search left, and note the settings with which this one starts."""
    for path in [search.summary_file, *search.folder.glob("study.db*")]:
        path.unlink(missing_ok=True)
    for folder in [*search.folder.glob("trial*"), *search.folder.glob("finals")]:
        shutil.rmtree(folder)
    files.write_json(search.folder / "started.json", files.header() | search.identity())


def load_study(search: Search) -> Any:
    import optuna
    from sqlalchemy import URL

    optuna.logging.set_verbosity(optuna.logging.CRITICAL)
    database = search.folder / "study.db"
    try:
        study = optuna.create_study(
            storage=URL.create("sqlite", database=str(database.absolute())).render_as_string(),
            study_name="search",
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=search.budget.unpruned_trials),
            load_if_exists=True,
        )
        study.get_trials()  # so that any damage shows here
    except Exception as error:  # it may come from SQLite, SQLAlchemy, Alembic or Optuna
        raise UserError(
            f"{database} is damaged, or its disk is full ({first_line(error)}). Check the space, and pass --overwrite."
        ) from None
    return study


def open_study(search: Search, overwrite: bool) -> Any:
    """Go on with a killed search, or start one.

    `overwrite` discards a search that is finished, is damaged, or was started with other settings.
    """
    started = search.folder / "started.json"
    redo_finished = overwrite and search.summary_file.exists()
    if started.exists() and not redo_finished:
        try:
            record = files.read_json(started, "Pass --overwrite.")
            settings = {name: value for name, value in record.items() if name not in files.header()}
            runs.refuse_changes(started, record | {"settings": settings, "code": {}}, search.identity(), search.fixed)
            for path in search.folder.glob("trial*/train.json"):
                runs.refuse_edits(path, files.read_json(path), runs.OVERWRITE_FIX)
            return load_study(search)
        except UserError:
            if not overwrite:
                raise
    discard_study(search)
    return load_study(search)


@tracing.recording()
def search_job(search: Search, options: jobs.Options) -> None:
    """Run a fold's trials until the budget is spent, then write search.json."""
    from optuna.samplers import TPESampler
    from optuna.trial import TrialState

    with files.locked(search.folder):
        if not search.unfinished(options.overwrite):
            return
        study = open_study(search, options.overwrite)
        data, checked = search.checked_split(options)
        printing.print_findings(checked)
        for killed in study.get_trials(states=[TrialState.RUNNING]):
            study.tell(killed.number, state=TrialState.FAIL)
        while True:
            # A killed trial has neither a value nor the mark, so it does not count against the budget.
            ended = [trial for trial in study.trials if trial.value is not None or "diverged" in trial.user_attrs]
            if len(ended) >= search.budget.trials:
                break
            # Each trial has its own seed, so that a resumed search draws what an unbroken one would.
            number = len(ended)
            seed = devices.derived_seed(search.seed, search.folder.name, number)
            study.sampler = TPESampler(seed=seed, n_startup_trials=search.budget.random_trials)
            run_trial(study, search, number, data, options)

        trials = []
        for trial in ended:
            trials.append({**trial.user_attrs, "state": trial.state.name.lower(), "val_accuracy": trial.value})
        for path in search.folder.glob("trial*/train.json"):
            tracing.include(runs.current_code(files.read_json(path)).items())
        summary = {**runs.provenance(), "settings": search.identity(), "trials": trials}
        files.write_json(search.summary_file, summary)


def best_trial(search: Search) -> Record | None:
    """It is None if every trial diverged."""
    complete = [trial for trial in files.read_json(search.summary_file)["trials"] if trial["state"] == "complete"]
    return max(complete, key=lambda trial: trial["val_accuracy"], default=None)


def candidates(searches: list[Search]) -> list[Settings]:
    """Return the preset's recipe and then each search's best, without repeats."""
    recipes: list[Settings] = []
    for search in searches:
        of_the_preset = files.read_json(search.summary_file)["trials"][0]
        for trial in (of_the_preset, best_trial(search)):
            if trial and trial["recipe"] not in recipes:
                recipes.append(trial["recipe"])
    return recipes


def final_file(search: Search, values: Settings) -> Path:
    """Return the file for a candidate's result at full length.

    It is named by its settings as the search has stored them. A new search deletes it.
    """
    stored = files.read_json(search.summary_file)["settings"]
    search_only = ("budget.", "space", "fixed")
    training_settings = {name: value for name, value in stored.items() if not name.startswith(search_only)}
    return search.folder / "finals" / files.digest(training_settings | values) / "final.json"


@tracing.recording()
def final_job(search: Search, values: Settings, options: jobs.Options) -> None:
    """Train a candidate at full length, and keep only its scores."""
    recipe = search.recipe.changed(values)
    result_file = final_file(search, values)
    folder = result_file.parent
    with files.locked(folder):
        if result_file.exists() and not options.overwrite:
            return
        try:
            result = search.fit(recipe, search.checked_split(options)[0], folder, options)
        except Diverged:
            result = {**runs.provenance(), "val_accuracy": None}
        files.write_json(result_file, result)
        for name in ("model.pth", "train.json", RESUME):
            (folder / name).unlink(missing_ok=True)


def final_scores(searches: list[Search], values: Settings) -> Record:
    """Return a candidate's accuracy at full length on each fold, and the mean, which is None if any diverged."""
    by_fold = {}
    for search in searches:
        result = files.read_json(final_file(search, values))
        by_fold[search.folder.name] = score(result, search.recipe)
    overall = None if None in by_fold.values() else mean(by_fold.values())
    return {"recipe": values, "val_accuracy": overall, "by_fold": by_fold}


def choose(searches: list[Search]) -> Record:
    """Choose the candidate with the best mean at full length. The preset is first, and so wins a tie."""
    recipes = candidates(searches)
    if len(recipes) == 1:
        if not all(map(best_trial, searches)):
            raise UserError("every trial of a fold diverged. Lower the learning rates at the top of tune.py, or --lr.")
        return {"recipe": recipes[0], "is_preset": True, "finals": []}
    finals = [final_scores(searches, values) for values in recipes]
    scored = [final for final in finals if final["val_accuracy"] is not None]
    if not scored:
        raise UserError("every candidate diverged at full length. Lower the learning rates at the top of tune.py.")
    best = max(scored, key=lambda final: final["val_accuracy"])
    return {"recipe": best["recipe"], "is_preset": best is finals[0], "finals": finals}


def budget_for(args: Namespace, preset: str, recipe: Recipe) -> Budget:
    budget = BUDGETS.get(preset, THESIS_BUDGET)
    trials = args.trials or budget.trials
    epochs = args.trial_epochs or min(budget.epochs, recipe.epochs)
    return replace(budget, trials=trials, epochs=epochs)


def plan_searches(args: Namespace, experiment: runs.Experiment) -> list[Search]:
    """Read the images, and make one search for each held-out domain."""
    methods = selection.method_names(args)
    seeds = args.seed or [train.SEED]
    if len(methods) > 1 or len(seeds) > 1:
        raise UserError("tune.py searches with one method and one seed. Name one of each; all methods use the result.")
    changes = flags.recipe_changes(args)

    # A bad recipe is refused before any image is read.
    recipe = train.resolve_recipe(experiment.preset, None, selection.has_gpu(args), changes)
    checks.check_model(recipe, methods, train.METHOD_CHANGES, weights=jobs.elsewhere(args))

    cache = selection.open_data(args, experiment)
    dataset = cache.dataset
    recipe = train.resolve_recipe(experiment.preset, dataset.known, selection.has_gpu(args), changes)
    budget = budget_for(args, experiment.preset, recipe)
    sources = selection.source_domains(args, list(dataset.domains), dataset.known)
    searches = []
    for test_domain in selection.held_out(args, dataset):
        folder = experiment.folder / "tune" / runs.fold_name(test_domain, sources)
        fold_recipe, data = planning.read_sources(cache, test_domain, recipe, sources)
        if recipe.epochs:  # Without them there is nothing to search.
            checks.review_fold(test_domain, fold_recipe, methods, data, dataset)
        search = Search(folder, fold_recipe, sorted(changes), data, methods[0], seeds[0], budget)
        searches.append(search)
    return searches


def run_searches(searches: list[Search], args: Namespace) -> None:
    planned = []
    for search in searches:
        work = partial(search_job, search, jobs.options(args))
        needed = search.unfinished(args.overwrite)
        planned.append(
            jobs.Job(f"search/{search.folder.name}", work, search.folder / "search.log", needed, [search.summary_file])
        )
    jobs.run(planned, args)


def run_finals(groups: list[list[Search]], args: Namespace) -> None:
    """Train each group's candidates at full length on each of its folds. A lone candidate wins without that."""
    planned = []
    for group in groups:
        recipes = candidates(group)
        if len(recipes) == 1:
            continue
        for number, values in enumerate(recipes):
            for search in group:
                name = f"final/{search.folder.name}/candidate{number}"
                work = partial(final_job, search, values, jobs.options(args))
                result_file = final_file(search, values)
                needed = args.overwrite or not result_file.exists()
                if not needed:
                    runs.refuse_edits(result_file, files.read_json(result_file), runs.OVERWRITE_FIX)
                planned.append(jobs.Job(name, work, result_file.with_suffix(".log"), needed, trains=True))
    jobs.run(planned, args)


def save_choices(path: Path, searches: list[Search], choices: dict[str, Record], pooled: bool) -> None:
    """Write the file that train.py's --config reads."""
    tuned_on = {search.folder.name: planning.tuned_on(search.recipe, search.data) for search in searches}
    with files.locked(path.parent):
        if not pooled:
            # Folds may be searched by separate commands, so the choices for other folds stay.
            earlier = files.read_json(path) if path.exists() else {}
            config = {"selection": "per_fold", "folds": earlier.get("folds", {}) | choices}
            tuned_on = earlier.get("tuned_on", {}) | tuned_on
        else:
            (choice,) = choices.values()
            config = {"selection": "pooled", "folds": [search.folder.name for search in searches], **choice}
        files.write_json(path, {**files.header(), **config, "tuned_on": tuned_on})


def main(args: Namespace) -> None:
    experiment = selection.open_experiment(args)
    if args.mode:
        tta.load_modes(args.mode)
        mode_tuning.tune(args, experiment, MODE_SPACE, (train, extract_stats, tta), (args.seed or [train.SEED])[0])
        return
    searches = plan_searches(args, experiment)
    config_name = "tuned-pooled" if args.pooled else "tuned-per-fold"
    path = experiment.folder / "tune" / runs.TUNED[config_name]
    if not searches[0].recipe.epochs:
        print("Nothing to search: with 0 epochs there is only the head, which chooses its own penalty in each fold.")
        files.write_json(path, {**files.header(), "selection": None})
        return

    run_searches(searches, args)
    # The folds of a group share one choice.
    groups = [searches] if args.pooled else [[search] for search in searches]
    run_finals(groups, args)

    choices = {}
    for group in groups:
        folds = " + ".join(search.folder.name for search in group)
        choices[folds] = choose(group)
    for folds, choice in choices.items():
        verdict = "the preset stays" if choice["is_preset"] else "a searched recipe wins"
        print(f"{folds}: {verdict}")
        print(f"  {describe(choice['recipe'])}")
    save_choices(path, searches, choices, args.pooled)
    if len(searches) > 1 and args.pooled:
        print("Pooled over folds, so each target had a say as a source of the others; without --pooled none has.")
    print(f"Wrote {path}")


if __name__ == "__main__":
    jobs.script(get_parser, main)
