"""The classification training loop, which train.py and tune.py share. It sees the source domains only."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, optim
from torch.optim import lr_scheduler
from tqdm import tqdm

import hooks
import metrics
import models
from backbones.names import BACKBONES
from loading.image_cache import SourceData
from loading.images import sides
from loading.stage_cache import EMBEDDING, StageCache, shared_outputs
from optimisation import optimisers, probing, sampling
from optimisation.feeding import Labelled, cached_maps
from optimisation.learner import CHECK_EVERY, Learner, compile_stages, finite, weights_on_host
from optimisation.running_bank import RunningBank
from optimisation.triplets import WithTriplets
from plumbing import devices
from plumbing.errors import UserError, first_line
from plumbing.records import Epoch, ProbeFit, Validation
from plumbing.runs import derived_seed
from recipes import Recipe

VALIDATION_BATCH = 64

History = list[Epoch]


@dataclass(frozen=True)
class Fitted:
    weights: dict[str, Tensor]
    epoch: Epoch  # the history entry of the epoch that was kept
    history: History
    precision: str
    probe: ProbeFit | None = None
    styles: list[list[Tensor]] | None = None  # the running bank at the kept epoch, by source and stage


def make_optimizer(model: torch.nn.Module, recipe: Recipe, device: torch.device) -> optim.Optimizer:
    groups = optimisers.parameter_groups(model, recipe.lr, recipe.head_lr_scale, recipe.layer_decay, recipe.decay_norms)
    momentum = recipe.momentum if recipe.optimizer == "sgd" else recipe.beta1
    more = recipe.nesterov, recipe.beta2, recipe.eps, recipe.precision
    return optimisers.make(recipe.optimizer, groups, recipe.weight_decay, momentum, *more)


def make_schedule(optimizer: optim.Optimizer, recipe: Recipe, steps_per_epoch: int) -> Any:
    """One-cycle moves at every step, the others after every epoch."""
    if recipe.schedule == "onecycle":
        peaks = [group["lr"] for group in optimizer.param_groups]
        return lr_scheduler.OneCycleLR(optimizer, peaks, recipe.epochs * steps_per_epoch, cycle_momentum=False)
    if recipe.schedule == "step":
        return lr_scheduler.StepLR(optimizer, recipe.step_size, recipe.step_factor)
    if recipe.schedule == "cosine":
        return lr_scheduler.CosineAnnealingLR(optimizer, recipe.epochs, recipe.min_lr)
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=recipe.plateau_factor, patience=recipe.plateau_patience)


def images_per_epoch(count: int, batch_size: int) -> int:
    """A last batch of one image is dropped: it has no batch statistics and no partner."""
    return count - 1 if count % batch_size == 1 else count


def train_one_epoch(learner: Learner, data: Labelled, recipe: Recipe, bar: tqdm) -> float:
    learner.model.train()
    order = sampling.order(recipe.batches, data.labels, data.domains)[
        : images_per_epoch(len(data.images), recipe.batch_size)
    ]
    total = torch.zeros((), device=learner.device)
    batches = data.inputs(learner.model, order, recipe.batch_size, recipe.flip, recipe.crop)
    for step, ((x, labels), rows) in enumerate(zip(batches, order.split(recipe.batch_size)), 1):
        learner.tell_domains(data.domains[rows])
        total += learner.step(x, labels, data.criterion) * len(x)
        if recipe.schedule == "onecycle":
            learner.schedule.step()
        if step % CHECK_EVERY == 0:
            bar.set_postfix(loss=finite(total) / (step * recipe.batch_size), refresh=False)
        bar.update()
    return finite(total) / len(order)


@torch.no_grad()
def evaluate(learner: Learner, data: Labelled) -> Validation:
    learner.model.eval()
    with devices.autocast(learner.device, learner.precision):
        batches = data.inputs(learner.model, torch.arange(len(data.images)), VALIDATION_BATCH)
        return validation_scores(torch.cat([learner.model(x) for x, _ in batches]), data)


def validation_scores(logits: Tensor, data: Labelled) -> Validation:
    right = (logits.argmax(1) == data.labels).tolist()
    scores, labels = logits.float().cpu().numpy(), data.labels.cpu().numpy()
    by_domain: dict[str, list[bool]] = {}
    for image, hit in zip(data.images, right):
        by_domain.setdefault(image.domain, []).append(hit)
    return {
        "val_loss": finite(F.cross_entropy(logits, data.labels)),
        "val_accuracy": sum(right) / len(right),
        "val_accuracy_by_domain": {domain: sum(hits) / len(hits) for domain, hits in by_domain.items()},
        "val_balanced_accuracy": metrics.balanced_accuracy(scores, labels),
        "val_by_class": metrics.by_class(scores.argmax(1), labels, data.classes),
    }


def kept_epoch(history: History, rule: str) -> Epoch:
    if rule == "balanced":
        return max(history, key=lambda e: (e["val_balanced_accuracy"], -e["val_loss"]))
    return history[-1] if rule == "last" else max(history, key=lambda e: (e["val_accuracy"], -e["val_loss"]))


def make_model(recipe: Recipe, classes: int, device: torch.device) -> models.Classifier:
    model = models.Classifier(recipe.backbone, classes, recipe.dropout, recipe.size)
    model.initialise(recipe.weights)
    model.freeze(recipe.freeze)
    model.token_drop = recipe.token_drop
    return models.place(model, device)


def check(recipe: Recipe, methods: Mapping[str, hooks.Method], weights: bool) -> models.Classifier:
    """Refuse a model that cannot be built, had, fed or trained by these methods."""
    model = make_model(recipe if weights else replace(recipe, weights="none"), 2, torch.device("cpu")).eval()
    optimisers.parameter_groups(model, recipe.lr, recipe.head_lr_scale, recipe.layer_decay)
    if recipe.running_bank:
        model.need_maps("running_bank", "Drop it.")
    for name, method in methods.items():
        if isinstance(method, hooks.EmbeddingMethod) and recipe.freeze == models.LAST_STAGE:
            raise UserError(f"{name} trains the embedding, which this recipe freezes. Try --preset dino or cpu.")
        if isinstance(method, hooks.Mixup) and recipe.triplet:
            raise UserError("a mixed image has no one identity for triplets. Drop mixup, or set triplet=0.")
        if isinstance(method, hooks.FeatureMethod):
            model.need_maps(name, "Pass --method baseline or mixup, or another --backbone.")
            if recipe.token_drop and models.LAST_STAGE in method.sites:
                raise UserError(f"{name} acts on stage 3's map, which token_drop breaks up. Pass --set token_drop=0.")
    if recipe.token_drop:
        model.family.thinned(torch.zeros(1, 16, 1), recipe.token_drop)
    if recipe.backbone not in BACKBONES:  # those take any size
        try:
            with torch.no_grad():
                model(torch.zeros(1, 3, *sides(recipe.size)))
        except (RuntimeError, AssertionError) as error:
            raise UserError(
                f"{recipe.backbone} fails on {recipe.image_size} px ({first_line(error)}). Pass another --image-size."
            ) from None
    return model


def count_steps(data: SourceData, recipe: Recipe) -> int:
    return -(-images_per_epoch(len(data.train), recipe.batch_size) // recipe.batch_size)


def make_learner(
    recipe: Recipe, method: hooks.Method, data: SourceData, device: torch.device, model: models.Classifier | None = None
) -> Learner:
    model = model or make_model(recipe, len(data.classes), device)
    optimizer, steps = make_optimizer(model, recipe, device), count_steps(data, recipe)
    bank = RunningBank(model) if recipe.running_bank else None
    method = WithTriplets(method, recipe.triplet) if recipe.triplet else method
    learner = Learner(model, method, optimizer, make_schedule(optimizer, recipe, steps), recipe.precision)
    if bank:
        learner.bank = learner.parts["bank"] = bank
    if recipe.average:
        learner.keep_average(recipe.average * recipe.epochs * steps)
    return learner


def use_cache(model: models.Classifier, recipe: Recipe, method: hooks.Method, *parts: Labelled) -> StageCache | None:
    """Run the frozen stages for what is not yet cached, and let the model start after them where it can.

    `parts` are the training images, then the validation images.
    """
    maps, images = cached_maps(model, recipe, method), [image for part in parts for image in part.images]
    outputs = [output for output in maps if not output.flipped]
    if recipe.freeze is not None and models.shares_cache(model, recipe.linear_probe):
        outputs += shared_outputs(model, recipe.freeze) if maps or recipe.linear_probe else []
    if recipe.linear_probe:
        outputs.append(EMBEDDING)
    if not outputs:
        return None
    # A probe's outputs take the precision of inference, so that extraction and evaluation find them.
    precision = devices.precision(recipe.precision, model.fc.weight.device, training=not recipe.linear_probe)
    cache = StageCache(model, images[0], recipe.size, precision)
    ready = cache.fill(list(dict.fromkeys(outputs)), images)
    if maps and maps[0] in ready and cache.fill(maps[1:], parts[0].images) == maps[1:]:
        model.given = maps[0].stage
        for part in parts:
            part.start_after(maps[0].stage, cache)
    return cache


def fit(
    recipe: Recipe,
    method: hooks.Method,
    data: SourceData,
    seed: int,
    device: torch.device,
    folder: Path,
    settings: Mapping[str, Any],
    overwrite: bool = False,
    compiled: bool = False,
    after_epoch: Callable[[History], bool] = lambda history: False,
) -> Fitted:
    """Train, saving into `folder` after each epoch and going on from there. `after_epoch` returns True to stop."""
    if recipe.deterministic:
        devices.make_deterministic()
    torch.manual_seed(seed)
    model = make_model(recipe, len(data.classes), device)
    train, val = (Labelled(images, data.classes, recipe.size, device) for images in (data.train, data.val))
    if data.balanced_by(recipe.balance):
        train.balance()
        val.balance()
    cache, probe = use_cache(model, recipe, method, train, val), None
    if cache and recipe.linear_probe:
        start = time.perf_counter()
        probe = probing.fit_head(model, recipe, method, train, val, cache, seed)
        if not recipe.epochs:
            with torch.no_grad():
                fitted, held_out = (
                    validation_scores(model.fc(cache.read(EMBEDDING, p.images)), p) for p in (train, val)
                )
            only: Epoch = {
                "epoch": 0,
                "lr": 0.0,
                "train_loss": fitted["val_loss"],
                **held_out,
                "seconds": time.perf_counter() - start,
            }
            after_epoch([only])
            return Fitted(weights_on_host(model), only, [only], cache.precision, probe)
    learner = make_learner(recipe, method, data, device, model)
    progress = learner.resume(folder, settings, overwrite) or {"history": [], "best": None, "stopped": False}
    history: History = progress["history"]
    if history:
        print(f"  going on after epoch {len(history)}", flush=True)
    if compiled:
        compile_stages(learner.model, device)
    steps = count_steps(data, recipe)
    with tqdm(total=recipe.epochs * steps, initial=len(history) * steps, unit="step", leave=False, disable=None) as bar:
        while len(history) < recipe.epochs and not progress["stopped"]:
            start, lr = time.perf_counter(), learner.optimizer.param_groups[0]["lr"]
            torch.manual_seed(derived_seed(seed, "epoch", len(history)))
            loss = train_one_epoch(learner, train, recipe, bar)
            with learner.averaged():
                scores, seconds = evaluate(learner, val), time.perf_counter() - start
                history.append({"epoch": len(history) + 1, "lr": lr, "train_loss": loss, **scores, "seconds": seconds})
                if recipe.checkpoint != "last" and kept_epoch(history, recipe.checkpoint) is history[-1]:
                    progress["best"] = weights_on_host(learner.model)
                if learner.bank and kept_epoch(history, recipe.checkpoint) is history[-1]:
                    progress["styles"] = learner.bank.listed()
            if recipe.schedule == "plateau":
                learner.schedule.step(scores["val_loss"])
            elif recipe.schedule != "onecycle":
                learner.schedule.step()
            progress["stopped"] = after_epoch(history)
            learner.save(folder, settings, progress)
            bar.write(_epoch_line(history, recipe.epochs))
    with learner.averaged():
        weights = progress["best"] or weights_on_host(learner.model)
    return Fitted(
        weights, kept_epoch(history, recipe.checkpoint), history, learner.precision, probe, progress.get("styles")
    )


def _epoch_line(history: History, epochs: int) -> str:
    entry = history[-1]
    domains = ", ".join(f"{name} {value:.1%}" for name, value in entry["val_accuracy_by_domain"].items())
    left = tqdm.format_interval(entry["seconds"] * (epochs - len(history)))
    return (
        f"  epoch {len(history)}/{epochs}: loss {entry['train_loss']:.3f}, "
        f"source validation {entry['val_accuracy']:.1%} ({domains}), {left} left"
    )
