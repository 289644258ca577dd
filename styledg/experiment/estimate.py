"""How long jobs will take here, and how much disk, from a few timed batches of noise."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F

from styledg import datasets, models
from styledg.adapt import banks, protocol
from styledg.adapt.engine import Engine
from styledg.adapt.modes import Mode, parse
from styledg.data import pixel_cache
from styledg.data.decoding.preprocessing import sides
from styledg.data.views import VARIATIONS
from styledg.runtime import files
from styledg.training import assembly, probe

if TYPE_CHECKING:
    from styledg.train import Recipe

LONG_RUN = 2e8  # pixels that training reads, from which a run is timed before it starts: 4,000 images at 224 px
CPU_BATCH = 8  # images that are timed at once; a GPU gets the recipe's batch
CLASSES = 8
DECODING = 0.004  # seconds for an image of a few hundred pixels a side
PROFILE_PASSES = 4  # of a validation image in extract_stats.py, and of a target image in a mode that reads the profile


class Fold(NamedTuple):
    sources: int  # domains
    source_images: int
    target_images: int

    @staticmethod
    def of(counts: Mapping[str, int], target: str, sources: Sequence[str]) -> Fold:
        sources = sources or [name for name in counts if name != target]
        return Fold(len(sources), sum(counts[name] for name in sources), counts.get(target, 0))


class Cost(NamedTuple):
    seconds: float = 0
    disk: float = 0  # bytes

    def plus(self, other: Cost, times: float = 1) -> Cost:
        return Cost(self.seconds + times * other.seconds, self.disk + times * other.disk)

    def __str__(self) -> str:
        hours = self.seconds / 3600
        return f"{hours:,.{0 if hours >= 10 else 1 if hours >= 1 else 2}f} hours and {files.size_text(self.disk)}"


def is_long(recipe: Recipe, source_images: int) -> bool:
    """`source_images` are those of all jobs together."""
    height, width = sides(recipe.size)
    return max(1, recipe.epochs) * source_images * height * width > LONG_RUN


class Estimator:
    """For one recipe. The network has random weights, so nothing is downloaded."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.recipe = replace(recipe, weights="none", epochs=max(1, recipe.epochs))
        self.epochs = recipe.epochs
        self.device = device
        count = CPU_BATCH if device.type == "cpu" else recipe.batch_size
        self.pixels = torch.randint(256, (count, *sides(recipe.size), 3), dtype=torch.uint8, device=device)
        self.model = assembly.make_model(self.recipe, CLASSES, device).eval()
        rounds = assembly.rounds_at_inference(recipe, self.model)
        checkpoint = models.Checkpoint(self.model, list(map(str, range(CLASSES))), recipe.size, cpu_may_round=rounds)
        self.engine = Engine(checkpoint, None, "auto")
        self.one_pass = self._timed(lambda: self.engine.apply([lambda views: views.features().cpu()], self.pixels))

    def _timed(self, work: Callable[[], object]) -> float:
        """Seconds for an image. The first call warms up."""
        seconds = []
        for _ in range(2 if self.device.type == "cpu" else 5):
            start = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - start)
        return min(seconds) / len(self.pixels)

    def shared(self, images: int) -> Cost:
        """Of decoding, and of a probe's embeddings, which all jobs read."""
        cost = Cost(DECODING * images, sum(pixel_cache.row_bytes(self.recipe.size).values()) * images)
        if not self.recipe.linear_probe:
            return cost
        viewed = min(images, probe.VIEWED) if self.recipe.views else 0
        return cost.plus(Cost(self.one_pass), images + len(VARIATIONS) * viewed)

    def training(self, name: str, folds: Sequence[Fold]) -> Cost:
        """Of one method on each of the folds."""
        weights = sum(tensor.nbytes for tensor in self.model.state_dict().values())
        if not self.epochs:
            passes = 0 if name == "baseline" else 1 - datasets.VALIDATION_SHARE
            return Cost(passes * self.one_pass * sum(fold.source_images for fold in folds), len(folds) * weights)
        method = assembly.method_for(self.recipe, name, {})
        model = assembly.make_model(self.recipe, CLASSES, self.device).train()
        x = model.normalise(self.pixels)
        learner = assembly.make_learner(self.recipe, method, model, steps_per_epoch=10)
        learner.method.domains = torch.arange(len(x)) % 2
        batch = x, torch.arange(len(x), device=self.device) % 2, 1.0
        step = self._timed(lambda: float(learner.step([batch], F.cross_entropy)))
        per_epoch = (1 - datasets.VALIDATION_SHARE) * step + datasets.VALIDATION_SHARE * self.one_pass
        return Cost(self.epochs * per_epoch * sum(fold.source_images for fold in folds), len(folds) * weights)

    def scoring(self, wanted: Sequence[Mode], folds: Sequence[Fold]) -> Cost:
        """Of extract_stats.py and tta.py on each of the folds."""
        is_cached = not self.epochs
        passes = 0 if is_cached else 1 + datasets.VALIDATION_SHARE * PROFILE_PASSES
        extraction = passes * self.one_pass * sum(fold.source_images for fold in folds)
        by_batch: dict[int | None, list[Mode]] = {None: [parse("plain")]}  # as they share passes
        for mode in (mode for mode in wanted if not mode.kind.needs_profile):
            by_batch.setdefault(mode.settings.get("batch_size"), []).append(mode)
        if not self.model.family.uncut:
            styles = self.engine.apply([lambda views: [views.style(stage).cpu() for stage in range(4)]], self.pixels)
            sources = {str(number): banks.exact_mean(styles) for number in range(folds[0].sources)}
            self.engine.bank = banks.assemble(sources, styles).to(self.device)

        def answer(sharing: list[Mode]) -> float:
            methods = {mode.name: mode.method(self.model) for mode in sharing}
            return self._timed(lambda: protocol.drive(self.engine, methods, [(self.pixels, None)]))

        per_image = sum(map(answer, by_batch.values())) - is_cached * self.one_pass
        if not is_cached and any(mode.kind.needs_profile for mode in wanted):
            per_image += PROFILE_PASSES * self.one_pass
        return Cost(extraction + max(0, per_image) * sum(fold.target_images for fold in folds))
