"""What --config names: a file of settings, written by hand or by tune.py."""

from pathlib import Path

import datasets
import recipes
from loading.image_cache import SourceData
from plumbing import files, runs
from plumbing.errors import UserError, some, warn
from plumbing.records import Settings
from plumbing.runs import Experiment
from recipes import Recipe


def config_file(name: str, experiment: Experiment) -> Path:
    tuned = {"tuned": "best.json", "tuned-per-fold": "best_per_fold.json"}
    return experiment.folder / "tune" / tuned[name] if name in tuned else Path(name)


def tuned_on(recipe: Recipe, data: SourceData) -> Settings:
    """What a search's choice holds for."""
    model = {"backbone": recipe.backbone, "weights": recipes.weights_identity(recipe.weights)}
    return {**model, "image_size": recipe.image_size, "sources": data.domains, **data.fingerprint()}


def review_tuning(path: Path, test_domain: str, recipe: Recipe, data: SourceData) -> None:
    """A recipe may be carried to another model or data set, but not unawares."""
    then = files.read_json(path).get("tuned_on", {}).get(test_domain)
    if then and (changed := runs.differences(then, tuned_on(recipe, data))):
        warn(f"{path} was tuned on another model or other images ({some(changed)}); tune.py --overwrite tunes anew")


def read_config(name: str | None, experiment: Experiment, test_domain: str) -> tuple[Settings, str | None]:
    """The changes to the preset for one fold, and how tune.py selected them, if it did."""
    if name is None:
        return {}, None
    path = config_file(name, experiment)
    tune = runs.command("tune", *experiment.flags, *(["--per-fold"] if name == "tuned-per-fold" else []))
    if not path.is_file():
        raise UserError(f"there is no configuration {path}. Check --config, or run: {tune}")
    config = files.read_json(path, "Correct it, or drop --config.")
    if "selection" not in config:  # written by hand
        return config, None
    if config["selection"] is None:  # there was nothing to search
        return {}, None
    # Another fold's recipe alone was chosen on this fold's target. Training on every domain has no target.
    if test_domain not in config["folds"] and (config["selection"], test_domain) != ("pooled", datasets.NO_DOMAIN):
        raise UserError(f"{path} was tuned for {', '.join(config['folds'])}, not for {test_domain}. Run: {tune}")
    chosen = config["folds"][test_domain] if config["selection"] == "per_fold" else config
    return chosen["recipe"], config["selection"]
