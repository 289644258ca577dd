"""What train.py refuses or remarks on, before and after training."""

from argparse import Namespace
from typing import TYPE_CHECKING

import datasets
import modes
import recipes
from loading.image_cache import SourceData
from plumbing.errors import UserError, some, warn
from plumbing.runs import Experiment, Run
from recipes import Recipe
from reporting import diagnosis

if TYPE_CHECKING:
    from models import Classifier


def review_fold(test_domain: str, recipe: Recipe, data: SourceData, dataset: datasets.Dataset) -> None:
    """Say what a user would not expect of this fold."""
    if len(data.domains) == 1:
        warn(f"{data.domains[0]} is the only source domain, so the variance across sources will have no meaning")
    if recipe.split == "official" and data.split == "stratified":
        warn(f"no official lists lie beside the data, so the fold {test_domain} uses the stratified 80/20 split")
    if data.balanced_by(recipe.balance):
        print(f"Fold {test_domain}: every class gets the same weight; --set balance=off weighs images alike")
    if recipe.batches == "domains" and recipe.batch_size < 2 * len(data.domains):
        raise UserError(f"batches=domains needs two images of each of {len(data.domains)} sources. Raise --batch-size.")
    if unseen := sorted({sample.label for sample in dataset.domains.get(test_domain, [])} - set(data.classes)):
        warn(f"only {test_domain} has the classes {', '.join(unseen)}: they are not learnt, and will count as errors")
    if recipe.weights.lower() == "none" and recipe.freeze is not None:
        warn(f"stages up to {recipe.freeze} are frozen at random weights; pass --set freeze=none to train them")


def check_later_stages(
    later: Namespace, experiment: Experiment, methods: list[str], model: "Classifier", running_bank: bool = False
) -> None:
    """Refuse now what would stop a chain after hours of training."""
    import adapt

    wanted = modes.from_flags(later.mode, later)
    for mode in wanted:
        adapt.method_class(mode).check(model, mode)
    pipelines = [f"{method}/{name}" for method in methods for name in ["plain", *(mode.name for mode in wanted)]]
    pipelines += [f"{run.method}/{path.stem}" for run in experiment.trained() for path in run.folder.glob("tta/*.json")]
    if later.estimator == "training" and not running_bank:
        raise UserError("--estimator training needs the bank that training keeps. Add --set running_bank=true.")
    if later.reference and later.reference.casefold() not in map(str.casefold, pipelines):
        names = some(list(dict.fromkeys(pipelines)), 20)
        raise UserError(f"there will be no results for '{later.reference}'. Pass --reference one of: {names}.")


def print_validation(run: Run) -> None:
    record = run.record()
    print(f"{run.folder}: source validation {record['val_accuracy']:.1%}", flush=True)
    if scores := record.get("val_by_class"):
        print(f"  {diagnosis.recall_line(scores)}", flush=True)
        settings = recipes.in_full(record["settings"])
        for problem in diagnosis.validation_warnings(scores, settings, len(record["train_files"])):
            warn(f"{run.name} {problem}")
