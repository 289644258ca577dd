"""From a recipe to what the training loop works on: the model, its method, its optimiser and its images."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import lr_scheduler

from styledg import hooks, models
from styledg.backbones.timm_families import Dinos, from_hub
from styledg.backbones.weights import hub, weight_files
from styledg.data.audit import shortcuts
from styledg.data.folds import SourceData
from styledg.runtime import devices, tracing
from styledg.runtime.runs import Record
from styledg.runtime.settings import Settings, make_method, method_of, of_method
from styledg.training import data_checks, learning, optimisers, probe, triplets
from styledg.training.inference import Inference
from styledg.training.labelled import Labelled
from styledg.training.style_statistics import MovingAverage

if TYPE_CHECKING:
    from styledg.train import Recipe


def method_for(recipe: Recipe, name: str, changes: Mapping[str, Settings]) -> hooks.Method:
    """Make the named method. Over a probe, it acts no lower than the last frozen stage, unless `sites` is set."""
    method = make_method(name, changes)
    base_name = name.partition("@")[0]
    user_set_sites = "@sites=" in name or "sites" in changes.get(base_name, {})
    if user_set_sites or not isinstance(method, hooks.FeatureMethod):
        return method
    if recipe.linear_probe and recipe.freeze is not None:
        highest = 2 if recipe.token_drop else 3  # a last stage that drops tokens has no map
        method.sites = sorted({min(max(stage, recipe.freeze), highest) for stage in method.sites})
    return method


def job_settings(recipe: Recipe, name: str, method: hooks.Method, seed: int, data: SourceData) -> Settings:
    """Return everything that can change the weights. The target domain is no part of it."""
    settings = asdict(recipe)
    settings["weights"] = weight_files.weights_identity(recipe.weights)
    settings["trim"] = recipe.preprocessing.trim
    settings["method"] = name
    settings["seed"] = seed
    if recipe.running_bank:
        settings["moving_average"] = asdict(MovingAverage())
    return settings | of_method(method) | data.fingerprint()


def make_model(recipe: Recipe, classes: int, device: torch.device) -> models.Classifier:
    backbone = recipe.backbone
    weights = recipe.weights
    hub_arguments: list[str] = []
    on_hub = re.fullmatch(r"hf[-_]hub:(.+)", backbone)
    if on_hub:
        repository = on_hub[1]
        backbone, hub_arguments = from_hub(repository)
        if weights == weight_files.OWN_WEIGHTS:
            weights = repository
    elif hub.split_prefix(weights)[0].is_file() or hub.open_clip_config(weights):
        backbone, hub_arguments = hub.as_configured(backbone, weights)
    model = models.Classifier(backbone, classes, recipe.dropout, recipe.size, [*hub_arguments, *recipe.backbone_args])
    model.initialise(weights)
    model.normalise_by(recipe.mean, recipe.std)
    model.family.bgr = recipe.channels == "bgr"
    model.freeze(recipe.freeze)
    model.token_drop = recipe.token_drop
    return models.place(model, device)


def make_schedule(recipe: Recipe, optimizer: torch.optim.Optimizer, steps_per_epoch: int) -> Any:
    if recipe.schedule == "onecycle":
        peak_rates = [group["lr"] for group in optimizer.param_groups]
        return lr_scheduler.OneCycleLR(optimizer, peak_rates, recipe.epochs * steps_per_epoch, cycle_momentum=False)
    if recipe.schedule == "step":
        return lr_scheduler.StepLR(optimizer, recipe.step_size, recipe.step_factor)
    if recipe.schedule == "cosine":
        return lr_scheduler.CosineAnnealingLR(optimizer, recipe.epochs, recipe.min_lr)
    return lr_scheduler.ReduceLROnPlateau(optimizer, "min", recipe.plateau_factor, recipe.plateau_patience)


def make_learner(
    recipe: Recipe, method: hooks.Method, model: models.Classifier, steps_per_epoch: int
) -> learning.Learner:
    groups = optimisers.parameter_groups(model, recipe.lr, recipe.head_lr_scale, recipe.layer_decay, recipe.decay_norms)
    optimizer = optimisers.make_optimizer(
        recipe.optimizer,
        groups,
        recipe.weight_decay,
        momentum=recipe.momentum if recipe.optimizer == "sgd" else recipe.beta1,
        nesterov=recipe.nesterov,
        beta2=recipe.beta2,
        eps=recipe.eps,
        precision=recipe.precision,
    )
    schedule = make_schedule(recipe, optimizer, steps_per_epoch)
    if recipe.triplet:
        method = triplets.WithTriplets(method, recipe.triplet)
    averaged_steps = recipe.average * recipe.epochs * steps_per_epoch
    return learning.Learner(model, method, optimizer, schedule, recipe.precision, averaged_steps)


@dataclass(frozen=True)
class Training:
    """What the probe and the epochs both work on."""

    recipe: Recipe
    settings: Settings
    method: hooks.Method
    model: models.Classifier
    train: Labelled
    val: Labelled

    @property
    def images_per_epoch(self) -> int:
        """A last batch of one image is dropped, because it has no batch statistics and no partner."""
        count = len(self.train.images)
        return count - 1 if count % self.recipe.batch_size == 1 else count

    def pretrained(self) -> Inference:
        """The network as later stages will run it, so that they find a probe's embeddings in the cache."""
        rounds = rounds_at_inference(self.recipe, self.model)
        checkpoint = models.Checkpoint(
            self.model, self.train.classes, self.recipe.size, is_probe=True, cpu_may_round=rounds
        )
        return Inference(checkpoint, self.recipe.precision)


def weighs_within_sites(recipe: Recipe, data: SourceData) -> bool:
    return recipe.balance == "on" and shortcuts.site_gives_class_away(data.train + data.val)


def set_up(recipe: Recipe, settings: Settings, data: SourceData, device: torch.device) -> Training:
    tracing.include(data.code.items())
    method = method_of(settings)
    if recipe.deterministic:
        devices.make_deterministic()
    torch.manual_seed(settings["seed"])
    model = make_model(recipe, len(data.classes), device)
    if rounds_at_inference(recipe, model):
        models.round_weights(model.get_submodule("body"))
    balanced = recipe.balance == "on"
    within_sites = weighs_within_sites(recipe, data)
    train = Labelled(data.train, data.classes, recipe.size, device, balanced, within_sites)
    val = Labelled(data.val, data.classes, recipe.size, device, balanced, within_sites)
    return Training(recipe, settings, method, model, train, val)


def rounds_at_inference(recipe: Recipe, model: models.Classifier) -> bool:
    """Whether a CPU may predict in bfloat16. What that changes has been measured only for probes on DINOv2."""
    is_probe = recipe.linear_probe and not recipe.epochs
    return is_probe and recipe.precision in ("auto", "bf16") and isinstance(model.family, Dinos)


@tracing.recording()
def split_by_look(
    recipe: Recipe, settings: Settings, data: SourceData, device: torch.device
) -> tuple[SourceData, data_checks.Embeddings | None]:
    """A probe's embeddings are needed anyway, and show related images that the pixels do not. Keep those together."""
    if not recipe.linear_probe:
        return data, None
    images = data.train + data.val
    network = set_up(recipe, settings, data, device).pretrained()
    embeddings = dict(zip((image.path for image in images), probe.embed(network, images)))
    return replace(data_checks.split_by_look(data, embeddings), code=tracing.record()), embeddings


def checked_split(
    recipe: Recipe, settings: Settings, data: SourceData, device: torch.device
) -> tuple[SourceData, Record]:
    """The split to train on, and what train.json says of it."""
    data, embeddings = split_by_look(recipe, settings, data, device)
    within_sites = weighs_within_sites(recipe, data)
    with tracing.recording():  # What is only reported has no say in the model.
        checked = data_checks.record(data, recipe.size, recipe.preprocessing, within_sites, embeddings)
    return data, data.listed() | {"data_checks": checked}
