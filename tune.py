"""Search hyperparameters on source validation, one Optuna study per fold, and choose a configuration.

    python tune.py --dataset PACS && python train.py --dataset PACS --config tuned
    python tune.py --dataset PACS --pooled && python train.py --dataset PACS --config tuned-pooled

Short trials only nominate. Each fold's best and the preset's own recipe are then trained at full length, and the
best source validation accuracy wins. A setting given as a flag is not searched.
"""

import shutil
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

from styledg import flags, selection, train
from styledg.data.pixel_cache import SourceData
from styledg.runtime import files, jobs, runs
from styledg.runtime.errors import UserError, first_line
from styledg.runtime.runs import RESUME, Record
from styledg.runtime.settings import Settings
from styledg.train import Recipe
from styledg.training.learning import Diverged

# name: a list of choices, or (low, high), or (low, high, "log"); whole bounds give whole numbers.
SPACE: Settings = {
    "lr": (1e-5, 1e-2, "log"),
    "weight_decay": (1e-5, 1e-3, "log"),
    "batch_size": [8, 16, 32, 64],
    "dropout": (0.0, 0.5),
    "optimizer": ["adam", "adamw", "sgd"],
    "schedule": ["step", "cosine", "plateau"],
}
# For a recipe that starts from a linear probe, in place of SPACE.
FINE_SPACE: Settings = {"lr": (5e-6, 1e-4, "log"), "layer_decay": (0.6, 1.0), "batch_size": [16, 32]}
ADAM = {"beta1": (0.8, 0.99), "beta2": (0.9, 0.9999), "eps": (1e-9, 1e-6, "log")}
# Searched only with the optimiser or schedule that has them.
SPACE_OF: dict[str, Settings] = {
    "adam": ADAM,
    "adamw": ADAM,
    "sgd": {"momentum": (0.1, 0.99), "nesterov": [False, True]},
    "step": {"step_size": (1, 15), "step_factor": (0.1, 0.9)},
    "cosine": {"min_lr": (1e-8, 1e-6, "log")},
    "plateau": {"plateau_factor": (0.1, 0.5), "plateau_patience": (1, 5)},
}


@dataclass(frozen=True)
class Budget:
    trials: int = 30  # per fold, the preset's recipe included
    epochs: int = 20  # per trial
    patience: int = 3  # epochs without a gain of `delta` in accuracy before a trial stops
    delta: float = 0.001
    random_trials: int = 10  # before TPE takes over
    unpruned_trials: int = 5  # before the median pruner does
    keep: int = 5  # the best trials, whose weights stay on disk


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
        return train.job_settings(recipe, self.method, self.seed, self.data)

    @property
    def space(self) -> Settings:
        return FINE_SPACE if self.recipe.linear_probe else SPACE

    def identity(self) -> Settings:
        budget = {f"budget.{name}": value for name, value in asdict(self.budget).items()}
        return self.settings(self.recipe) | budget | {"space": self.space, "space_of": SPACE_OF, "fixed": self.fixed}

    def unfinished(self, overwrite: bool) -> bool:
        marker = self.folder / "search.json"
        return overwrite or runs.needs_work(marker, runs.as_released(marker, self.identity(), self.fixed), False)


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    flags.add_selection(parser, "baseline; one only", f"{train.SEED}; one only")
    flags.add_search(parser)
    flags.add_exclude(parser)
    flags.add_recipe(parser, "train.py")
    jobs.add_flags(parser)
    return parser


def suggest(trial: Any, name: str, spec: Any) -> Any:
    if isinstance(spec, list):
        return trial.suggest_categorical(name, spec)
    draw = trial.suggest_int if isinstance(spec[0], int) else trial.suggest_float
    return draw(name, spec[0], spec[1], log="log" in spec)


def holds(spec: Any, value: Any) -> bool:
    return value in spec if isinstance(spec, list) else spec[0] <= value <= spec[1]


def space_of(optimizer: str, schedule: str) -> Settings:
    return SPACE_OF.get(optimizer, {}) | SPACE_OF.get(schedule, {})


def ask(study: Any, search: Search, first: bool) -> tuple[Any, Settings]:
    """The next trial and its settings. The first is the preset, of which Optuna learns what lies in the space."""
    preset = asdict(search.recipe)
    if first:
        space = search.space | space_of(preset["optimizer"], preset["schedule"])
        inside = [name for name, spec in space.items() if holds(spec, preset[name])]
        study.enqueue_trial({name: preset[name] for name in inside})
        trial = study.ask()
        return trial, {n: suggest(trial, n, spec) if n in inside else preset[n] for n, spec in space.items()}
    trial = study.ask()

    def draw(space: Settings) -> Settings:
        return {n: preset[n] if n in search.fixed else suggest(trial, n, spec) for n, spec in space.items()}

    values = draw(search.space)
    chosen = preset | values
    return trial, values | draw(space_of(chosen["optimizer"], chosen["schedule"]))


def score(result: Mapping[str, Any], recipe: Recipe) -> Any:
    """What chooses the epoch also chooses the recipe. None: it diverged."""
    return result.get("val_balanced_accuracy" if recipe.checkpoint == "balanced" else "val_accuracy")


def stalled(accuracies: list[float], patience: int, delta: float) -> bool:
    best, since = -1.0, 0
    for accuracy in accuracies:
        best, since = (accuracy, 0) if accuracy > best + delta else (best, since + 1)
    return since >= patience


def run_trial(study: Any, search: Search, number: int, args: Namespace) -> None:
    from optuna.trial import TrialState

    trial, values = ask(study, search, first=number == 0)
    trial.set_user_attr("recipe", values)
    trial.set_user_attr("number", number)
    recipe = search.recipe.changed(values | {"epochs": search.budget.epochs})
    folder = search.folder / f"trial{number}"
    pruned = False

    def after_epoch(history: list[Record]) -> bool:
        nonlocal pruned
        accuracies = [score(entry, recipe) for entry in history]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about steps that were reported before
            for epoch, accuracy in enumerate(accuracies):
                trial.report(accuracy, epoch)
        pruned = len(history) < recipe.epochs and trial.should_prune()
        return pruned or stalled(accuracies, search.budget.patience, search.budget.delta)

    print(f" trial {number + 1}/{search.budget.trials}: {describe(values)}")
    shutil.rmtree(folder, ignore_errors=True)  # of a trial that was killed
    try:
        result = train.fit(recipe, search.settings(recipe), search.data, folder, args, after_epoch)
    except Diverged:
        print("  diverged")
        trial.set_user_attr("diverged", True)
        study.tell(trial, state=TrialState.FAIL)
    else:
        study.tell(trial, None if pruned else score(result, recipe), TrialState.PRUNED if pruned else None)
    (folder / RESUME).unlink(missing_ok=True)


def discard_study(search: Search) -> None:
    for old in [search.folder / "search.json", *search.folder.glob("study.db*")]:
        old.unlink(missing_ok=True)
    for old in search.folder.glob("trial*"):
        shutil.rmtree(old)
    files.write_json(search.folder / "started.json", search.identity())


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
        study.get_trials()
    except Exception as error:  # of SQLite, SQLAlchemy, Alembic or Optuna
        raise UserError(
            f"{database} is damaged, or its disk is full ({first_line(error)}). Check the space, and pass --overwrite."
        ) from None
    return study


def open_study(search: Search, overwrite: bool) -> Any:
    """A killed search goes on from Optuna's storage. `overwrite` discards one that is finished, damaged or other."""
    started = search.folder / "started.json"
    if started.exists() and not (overwrite and (search.folder / "search.json").exists()):
        try:
            runs.refuse_changes(started, files.read_json(started, "Pass --overwrite."), search.identity())
            return load_study(search)
        except UserError:
            if not overwrite:
                raise
    discard_study(search)
    return load_study(search)


def search_job(search: Search, args: Namespace) -> None:
    from optuna.samplers import TPESampler
    from optuna.trial import TrialState

    with files.locked(search.folder):
        if not search.unfinished(args.overwrite):
            return
        study = open_study(search, args.overwrite)
        for killed in study.get_trials(states=[TrialState.RUNNING]):
            study.tell(killed.number, state=TrialState.FAIL)
        while True:
            ended = [t for t in study.trials if t.value is not None or "diverged" in t.user_attrs]
            ranked = sorted((t for t in ended if t.state == TrialState.COMPLETE), key=lambda t: -t.value)
            kept = [t.user_attrs["number"] for t in ranked[: search.budget.keep]]
            for number in set(range(len(ended))) - set(kept):
                (search.folder / f"trial{number}" / "model.pth").unlink(missing_ok=True)
            if len(ended) >= search.budget.trials:
                break
            # Seeded per trial, so that a resumed search draws what an unbroken one would.
            seed = runs.derived_seed(search.seed, search.folder.name, len(ended))
            study.sampler = TPESampler(seed=seed, n_startup_trials=search.budget.random_trials)
            run_trial(study, search, len(ended), args)
        trials = [{**t.user_attrs, "state": t.state.name.lower(), "val_accuracy": t.value} for t in ended]
        summary = {"format": files.FORMAT, "settings": search.identity(), "kept": kept, "trials": trials}
        files.write_json(search.folder / "search.json", summary)


def candidates(searches: list[Search]) -> list[Settings]:
    """The preset's recipe, then each search's best where that is another."""
    found: list[Settings] = []
    for search in searches:
        summary = files.read_json(search.folder / "search.json")
        for number in [0, *summary["kept"][:1]]:
            if (recipe := summary["trials"][number]["recipe"]) not in found:
                found.append(recipe)
    return found


def final_file(search: Search, values: Settings) -> Path:
    """Named by its settings as the search has stored them, so that it can never be stale."""
    stored = files.read_json(search.folder / "search.json")["settings"]
    own = {name: value for name, value in stored.items() if not name.startswith(("budget.", "space", "fixed"))}
    return search.folder / "finals" / files.digest(own | values) / "final.json"


def final_job(search: Search, values: Settings, args: Namespace) -> None:
    recipe, marker = search.recipe.changed(values), final_file(search, values)
    with files.locked(marker.parent):
        if args.overwrite or not marker.exists():
            try:
                files.write_json(marker, train.fit(recipe, search.settings(recipe), search.data, marker.parent, args))
            except Diverged:
                files.write_json(marker, {"val_accuracy": None})
            for weights in ("model.pth", "train.json", RESUME):
                (marker.parent / weights).unlink(missing_ok=True)


def choose(searches: list[Search]) -> Record:
    """The candidate with the best mean at full length. The preset is first, and so wins a tie."""
    found = candidates(searches)
    if len(found) == 1:
        if not all(files.read_json(search.folder / "search.json")["kept"] for search in searches):
            raise UserError("every trial of a fold diverged. Lower the learning rates at the top of tune.py, or --lr.")
        return {"recipe": found[0], "is_preset": True, "finals": []}
    finals: list[Record] = []
    for values in found:
        scores = {s.folder.name: score(files.read_json(final_file(s, values)), s.recipe) for s in searches}
        overall = None if None in scores.values() else mean(scores.values())
        finals.append({"recipe": values, "val_accuracy": overall, "by_fold": scores})
    if not (finite := [final for final in finals if final["val_accuracy"] is not None]):
        raise UserError("every candidate diverged at full length. Lower the learning rates at the top of tune.py.")
    best = max(finite, key=lambda final: final["val_accuracy"] or 0)
    return {"recipe": best["recipe"], "is_preset": best is finals[0], "finals": finals}


def describe(values: Settings) -> str:
    return ", ".join(f"{k} {v:.3g}" if isinstance(v, float) else f"{k} {v}" for k, v in values.items())


def plan_searches(args: Namespace, experiment: runs.Experiment) -> list[Search]:
    (method, *more_methods), (seed, *more_seeds) = selection.method_names(args), args.seed or [train.SEED]
    if more_methods or more_seeds:
        raise UserError("tune.py searches with one method and one seed. Name one of each; all methods use the result.")
    changes = flags.recipe_changes(args)
    recipe = train.resolve_recipe(args, experiment.preset, None, changes)  # refused before any image is read
    train.check_model(recipe, [method], weights=jobs.elsewhere(args))
    cache = selection.open_data(args, experiment)
    recipe = train.resolve_recipe(args, experiment.preset, cache.dataset.known, changes)
    budget = BUDGETS.get(experiment.preset, THESIS_BUDGET)
    epochs = args.trial_epochs or min(budget.epochs, recipe.epochs)
    budget = replace(budget, trials=args.trials or budget.trials, epochs=epochs)
    searches = []
    sources = selection.source_domains(args, list(cache.dataset.domains), cache.dataset.known)
    for domain in selection.held_out(args, cache.dataset):
        data = cache.sources(domain, recipe.size, recipe.split, recipe.reading, sources)
        folder = experiment.folder / "tune" / runs.fold_name(domain, sources)
        searches.append(Search(folder, recipe, sorted(changes), data, method, seed, budget))
    return searches


def main(args: Namespace) -> None:
    experiment = selection.open_experiment(args)
    searches = plan_searches(args, experiment)
    path = experiment.folder / "tune" / runs.TUNED["tuned-per-fold" if args.per_fold else "tuned-pooled"]
    if not searches[0].recipe.epochs:
        print("Nothing to search: with 0 epochs there is only the head, which chooses its own penalty in each fold.")
        files.write_json(path, {"format": files.FORMAT, "selection": None})
        return
    planned = []
    for search in searches:
        work, needed = partial(search_job, search, args), search.unfinished(args.overwrite)
        planned.append(jobs.Job(f"search/{search.folder.name}", work, search.folder / "search.log", needed))
    jobs.run(planned, args)

    groups, planned = [[search] for search in searches] if args.per_fold else [searches], []
    for group in groups:
        if len(found := candidates(group)) == 1:
            continue
        for (number, values), search in product(enumerate(found), group):
            work, marker = partial(final_job, search, values, args), final_file(search, values)
            name, needed = f"final/{search.folder.name}/candidate{number}", args.overwrite or not marker.exists()
            planned.append(jobs.Job(name, work, marker.with_suffix(".log"), needed, trains=True))
    jobs.run(planned, args)

    choices = {" + ".join(search.folder.name for search in group): choose(group) for group in groups}
    tuned_on = {search.folder.name: train.tuned_on(search.recipe, search.data) for search in searches}
    for folds, choice in choices.items():
        print(f"{folds}: {'the preset stays' if choice['is_preset'] else 'a searched recipe wins'}")
        print(f"  {describe(choice['recipe'])}")
    with files.locked(path.parent):
        if args.per_fold:  # folds may be searched by separate commands
            others = files.read_json(path) if path.exists() else {}
            config = {"selection": "per_fold", "folds": others.get("folds", {}) | choices}
            tuned_on = others.get("tuned_on", {}) | tuned_on
        else:
            config = {"selection": "pooled", "folds": [s.folder.name for s in searches], **choices.popitem()[1]}
        files.write_json(path, {"format": files.FORMAT, **config, "tuned_on": tuned_on})
    if len(searches) > 1 and not args.per_fold:
        print("Pooled over folds, so each target had a say as a source of the others; without --pooled none has.")
    print(f"Wrote {path}")


if __name__ == "__main__":
    jobs.script(get_parser, main)
