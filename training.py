"""The classification training loop, which train.py and tune.py share. It sees the source domains only."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, optim
from torch.optim import lr_scheduler
from tqdm import tqdm

import hooks
import models
from loading.batches import Batches, augment
from loading.image_cache import CachedImage, SourceData
from optimisation import optimisers
from optimisation.learner import CHECK_EVERY, Learner, compile_stages, finite, weights_on_host
from plumbing import devices
from plumbing.records import Epoch, Validation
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


class Labelled:
    def __init__(self, images: list[CachedImage], classes: list[str], size: int, device: torch.device) -> None:
        index = {name: number for number, name in enumerate(classes)}
        self.images, self.batches = images, Batches(images, size, device)
        self.labels = torch.tensor([index[image.label] for image in images], device=device)


def make_optimizer(model: torch.nn.Module, recipe: Recipe, device: torch.device) -> optim.Optimizer:
    groups = optimisers.parameter_groups(model, recipe.lr, recipe.head_lr_scale)
    momentum = recipe.momentum if recipe.optimizer == "sgd" else recipe.beta1
    return optimisers.make(
        recipe.optimizer, groups, recipe.weight_decay, momentum, recipe.nesterov, recipe.beta2, recipe.eps
    )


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
    order = torch.randperm(len(data.images))[: images_per_epoch(len(data.images), recipe.batch_size)]
    total = torch.zeros((), device=learner.device)
    for step, (pixels, indices) in enumerate(data.batches(order, recipe.batch_size), 1):
        x = augment(learner.model.normalise(pixels), recipe.flip, recipe.crop)
        total += learner.step(x, data.labels[indices], F.cross_entropy) * len(x)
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
        batches = data.batches(torch.arange(len(data.images)), VALIDATION_BATCH)
        logits = torch.cat([learner.model(learner.model.normalise(pixels)) for pixels, _ in batches])
    right = (logits.argmax(1) == data.labels).tolist()
    by_domain: dict[str, list[bool]] = {}
    for image, hit in zip(data.images, right):
        by_domain.setdefault(image.domain, []).append(hit)
    return {
        "val_loss": finite(F.cross_entropy(logits, data.labels)),
        "val_accuracy": sum(right) / len(right),
        "val_accuracy_by_domain": {domain: sum(hits) / len(hits) for domain, hits in by_domain.items()},
    }


def kept_epoch(history: History, rule: str) -> Epoch:
    return history[-1] if rule == "last" else max(history, key=lambda e: (e["val_accuracy"], -e["val_loss"]))


def make_learner(recipe: Recipe, method: hooks.Method, data: SourceData, device: torch.device) -> Learner:
    model = models.Classifier(recipe.backbone, len(data.classes), recipe.dropout)
    model.initialise(recipe.weights)
    model.freeze(recipe.freeze)
    optimizer = make_optimizer(models.place(model, device), recipe, device)
    steps = -(-images_per_epoch(len(data.train), recipe.batch_size) // recipe.batch_size)
    return Learner(model, method, optimizer, make_schedule(optimizer, recipe, steps), recipe.precision)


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
    torch.manual_seed(seed)
    learner = make_learner(recipe, method, data, device)
    progress = learner.resume(folder, settings, overwrite) or {"history": [], "best": None, "stopped": False}
    history: History = progress["history"]
    if history:
        print(f"  going on after epoch {len(history)}", flush=True)
    if compiled:
        compile_stages(learner.model, device)
    train, val = (Labelled(images, data.classes, recipe.image_size, device) for images in (data.train, data.val))
    steps = -(-images_per_epoch(len(data.train), recipe.batch_size) // recipe.batch_size)
    with tqdm(total=recipe.epochs * steps, initial=len(history) * steps, unit="step", leave=False, disable=None) as bar:
        while len(history) < recipe.epochs and not progress["stopped"]:
            start, lr = time.perf_counter(), learner.optimizer.param_groups[0]["lr"]
            torch.manual_seed(derived_seed(seed, "epoch", len(history)))
            loss = train_one_epoch(learner, train, recipe, bar)
            scores, seconds = evaluate(learner, val), time.perf_counter() - start
            history.append({"epoch": len(history) + 1, "lr": lr, "train_loss": loss, **scores, "seconds": seconds})
            if recipe.schedule == "plateau":
                learner.schedule.step(scores["val_loss"])
            elif recipe.schedule != "onecycle":
                learner.schedule.step()
            if recipe.checkpoint == "best" and kept_epoch(history, "best") is history[-1]:
                progress["best"] = weights_on_host(learner.model)
            progress["stopped"] = after_epoch(history)
            learner.save(folder, settings, progress)
            bar.write(_epoch_line(history, recipe.epochs))
    weights = progress["best"] or weights_on_host(learner.model)
    return Fitted(weights, kept_epoch(history, recipe.checkpoint), history, learner.precision)


def _epoch_line(history: History, epochs: int) -> str:
    entry = history[-1]
    domains = ", ".join(f"{name} {value:.1%}" for name, value in entry["val_accuracy_by_domain"].items())
    left = tqdm.format_interval(entry["seconds"] * (epochs - len(history)))
    return (
        f"  epoch {len(history)}/{epochs}: loss {entry['train_loss']:.3f}, "
        f"source validation {entry['val_accuracy']:.1%} ({domains}), {left} left"
    )
