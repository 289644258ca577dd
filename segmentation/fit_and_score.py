"""Training and scoring one segmentation model: the work behind segment.py."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, optim
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

import banks
import hooks
import metrics
import models
from loading.batches import normalise
from optimisation import optimisers
from optimisation.learner import CHECK_EVERY, Learner, finite
from plumbing import files
from plumbing.runs import derived_seed
from recipes import SegmentRecipe
from segmentation.deeplab import DeepLab
from segmentation.label_maps import IGNORE, Classes, Pair, read_image, read_label

SAVES = 20  # times that a run saves its state, and at least every SAVE_EVERY iterations
SAVE_EVERY = 500
EXAMPLES = 4  # target images whose predictions are kept for the picture


@dataclass
class Frames(Dataset):
    pairs: Sequence[Pair]
    classes: Classes
    size: list[int]
    label_size: list[int] | None

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        image, label = self.pairs[index]
        return read_image(image, self.size), read_label(label, self.classes, self.label_size)

    def batches(self, indices: Sequence[list[int]], device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        gpu = device.type == "cuda"
        workers = min(8, os.cpu_count() or 1) if gpu else 0
        # Its own generator, or starting the loader would draw from the one that training uses.
        loader = DataLoader(
            self, batch_sampler=indices, num_workers=workers, pin_memory=gpu, generator=torch.Generator()
        )
        for pixels, labels in loader:
            yield normalise(pixels.to(device, non_blocking=gpu)), labels.to(device, non_blocking=gpu)


def enlarge(logits: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(logits, like.shape[-2:], mode="bilinear", align_corners=True)


def pixel_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean over labelled pixels; zero, not NaN, for a batch without any."""
    total = F.cross_entropy(enlarge(logits, labels).contiguous(), labels.long(), ignore_index=IGNORE, reduction="sum")
    return total / (labels != IGNORE).sum().clamp_min(1)


def in_parts(x: Tensor, labels: Tensor, count: int) -> list[tuple[Tensor, Tensor, Tensor | float]]:
    """Each with its share of the labelled pixels, so that their losses add up to the whole batch's."""
    if count == 1:
        return [(x, labels, 1.0)]
    labelled = (labels != IGNORE).sum().clamp_min(1)
    return [(own, truth, (truth != IGNORE).sum() / labelled) for own, truth in zip(x.chunk(count), labels.chunk(count))]


def build(recipe: SegmentRecipe, classes: Classes) -> DeepLab:
    return DeepLab(recipe.backbone, len(classes.names), recipe.output_stride, recipe.aspp_rates)


def make_learner(recipe: SegmentRecipe, method: hooks.Method, classes: Classes, device: torch.device) -> Learner:
    model = build(recipe, classes)
    model.initialise(recipe.weights)
    model.freeze(None, batch_norm=recipe.freeze_batch_norm)
    groups = optimisers.parameter_groups(models.place(model, device), recipe.lr, recipe.head_lr_scale)
    optimizer = optimisers.make(
        recipe.optimizer, groups, recipe.weight_decay, recipe.momentum, precision=recipe.precision
    )
    schedule = optim.lr_scheduler.PolynomialLR(
        optimizer, round(recipe.iterations * recipe.poly_horizon), recipe.poly_power
    )
    return Learner(model, method, optimizer, schedule, recipe.precision)


def batch_plan(count: int, recipe: SegmentRecipe, seed: int) -> list[list[int]]:
    """Every iteration's images: one shuffle of the source after another."""
    needed = recipe.iterations * recipe.batch_size
    generator = torch.Generator().manual_seed(seed)
    order = torch.cat([torch.randperm(count, generator=generator) for _ in range(-(-needed // count))])
    return order[:needed].view(recipe.iterations, -1).tolist()


def fit(
    learner: Learner, recipe: SegmentRecipe, frames: Frames, folder: Path, settings: Mapping[str, Any], overwrite: bool
) -> list[dict[str, float]]:
    """Train, going on from the state saved in `folder`. Returns the mean loss of each stretch between saves."""
    history = (learner.resume(folder, settings, overwrite) or {"history": []})["history"]
    done = history[-1]["iteration"] if history else 0
    if done:
        print(f"  going on after iteration {done}", flush=True)
    stretch = int(np.clip(recipe.iterations // SAVES, 1, SAVE_EVERY))
    batches = frames.batches(batch_plan(len(frames.pairs), recipe, settings["seed"])[done:], learner.device)
    learner.model.train()
    total, start = torch.zeros((), device=learner.device), time.perf_counter()
    bar = tqdm(batches, total=recipe.iterations, initial=done, unit="step", leave=False, disable=None)
    for iteration, (x, labels) in enumerate(bar, done + 1):
        torch.manual_seed(derived_seed(settings["seed"], "iteration", iteration))
        total += learner.accumulate(in_parts(x, labels, recipe.accumulate), pixel_loss)
        learner.schedule.step()
        if iteration % CHECK_EVERY == 0:
            bar.set_postfix(loss=finite(total) / (iteration - done), refresh=False)
        if iteration % stretch == 0 or iteration == recipe.iterations:
            loss, seconds = finite(total) / (iteration - done), time.perf_counter() - start
            history.append({"iteration": iteration, "loss": loss, "seconds": seconds})
            learner.save(folder, settings, {"history": history})
            total, start, done = torch.zeros_like(total), time.perf_counter(), iteration
    return history


def load(folder: Path, recipe: SegmentRecipe, classes: Classes, device: torch.device) -> DeepLab:
    model = build(recipe, classes)
    model.load_state_dict(
        files.read_pth(folder / "model.pth", ["model"], "Pass --overwrite to train it again.")["model"]
    )
    return models.place(models.for_inference(model), device)


def source_bank(model: DeepLab, frames: Frames, device: torch.device) -> banks.Bank:
    batches = frames.batches([[index] for index in range(len(frames.pairs))], device)
    return banks.assemble({"source": banks.exact_mean(banks.stage_styles(model, (x for x, _ in batches)))})


def predict(
    model: DeepLab, x: Tensor, like: Tensor, stages: Sequence[int | None], bank: banks.Bank | None
) -> list[Tensor]:
    """A class map for each of `stages`: None is plain; k is the mean of plain and restyled at stage k, as in tta.py."""
    maps = [model.stages(x, last=0)]
    for stage in range(1, 4):
        maps.append(model.stages(maps[-1], stage, stage))
    plain = enlarge(model.fc(maps[-1]), like).softmax(1)
    predictions = []
    for chosen in stages:
        probs = plain
        if chosen is not None:
            assert bank is not None
            restyled = hooks.restyle(maps[chosen], bank.mean[chosen][0], bank.std[chosen][0])
            probs = plain + enlarge(model.fc(model.stages(restyled, chosen + 1)), like).softmax(1)
        predictions.append(probs.max(1).indices[0])
    return predictions


def example_indices(count: int) -> list[int]:
    return sorted(set(np.linspace(0, count - 1, EXAMPLES).astype(int).tolist()))


def evaluate(
    model: DeepLab, frames: Frames, stages: Sequence[int | None], bank: banks.Bank | None, device: torch.device
) -> list[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """For each of `stages`: one confusion matrix over the target at the labels' full size, and example predictions."""
    classes, count = len(frames.classes.names), len(frames.pairs)
    results: list[tuple[np.ndarray, dict[str, np.ndarray]]] = [
        (np.zeros((classes, classes), np.int64), {}) for _ in stages
    ]
    batches = frames.batches([[index] for index in range(count)], device)
    for index, (x, label) in enumerate(tqdm(batches, "scoring", count, leave=False, disable=None)):
        truth = label[0].cpu().numpy()
        for (confusion, examples), predicted in zip(results, predict(model, x, label, stages, bank)):
            class_map = predicted.to(torch.uint8).cpu().numpy()
            confusion += metrics.confusion_matrix(truth, class_map, classes)
            if index in example_indices(count):
                examples[str(index)] = class_map
    return results
