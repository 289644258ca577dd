"""The style bank, which holds each source's mean style at each stage."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.runtime import files, runs, tracing
from styledg.runtime.errors import UserError
from styledg.runtime.runs import Record
from styledg.training.style_statistics import STAGES, MovingAverage

MIXED = "mixed"  # The name that the `mixture` has among a bank's domains.


@dataclass(frozen=True)
class Bank:
    domains: list[str]
    mean: list[Tensor]  # (sources, C) for each stage
    std: list[Tensor]  # (sources, C) for each stage
    val_distance: Tensor  # (stages, images): how far each source validation image is from its nearest source

    def distances(self, stage: int, style: Tensor) -> Tensor:
        """Euclidean distances (B, sources) from each image's style (B, 2, C) to each source's, as in thesis Eq. 6."""
        centroids = torch.stack([self.mean[stage], self.std[stage]], 1)  # (sources, 2, C)
        differences = style[:, None] - centroids
        return differences.flatten(2).norm(dim=2)

    def to(self, device: torch.device) -> "Bank":
        mean = [stage.to(device) for stage in self.mean]
        std = [stage.to(device) for stage in self.std]
        return replace(self, mean=mean, std=std)

    def far_beyond(self, stage: int, quantile: float) -> float:
        """The distance to the nearest source within which that share of source validation images lie."""
        return float(self.val_distance[stage].quantile(quantile))

    def averaged(self) -> "Bank":
        """Thesis Eq. 18-19: the bank of the mode `average`, with one style for all stages."""
        return replace(self, mean=_average_over_stages(self.mean), std=_average_over_stages(self.std))


def _average_over_stages(stages: list[Tensor]) -> list[Tensor]:
    """Thesis Eq. 18-19: interpolate every stage to stage 0's width and average. Each stage gets the result, tiled."""
    width = stages[0].shape[1]
    aligned = [F.interpolate(stage[:, None], width, mode="linear", align_corners=True)[:, 0] for stage in stages]
    average = torch.stack(aligned).mean(0)  # (sources, width)
    tiled = []
    for stage in stages:
        channels = torch.arange(stage.shape[1], device=stage.device)
        tiled.append(average[:, channels % width])
    return tiled


def exact_mean(styles: Iterable[list[Tensor]]) -> list[Tensor]:
    """The mean style, (2, C) for each stage, of batches that are (B, 2, C) for each stage.

    The images are summed in float64, so the batch size does not matter.
    """
    totals: list[Any] = [0.0] * len(STAGES)
    count = 0
    for batch in styles:
        totals = [total + style.double().sum(0) for total, style in zip(totals, batch)]
        count += len(batch[0])
    return [(total / count).float() for total in totals]


def moving_average(styles: Iterable[list[Tensor]], average: MovingAverage) -> list[Tensor]:
    """Thesis Eq. 15: estimate the mean style, (2, C) for each stage, from the batches in turn."""
    estimates: list[Any] = [0.0] * len(STAGES)
    for step, batch in enumerate(styles):
        estimates = [average.update(estimate, style.mean(0), step) for estimate, style in zip(estimates, batch)]
    return estimates


def mixture(sources: Sequence[Sequence[Tensor]], images: Sequence[int]) -> list[Tensor]:
    """The mean of MixStyle's statistics over random pairs and lambdas, (2, C) for each stage.

    It equals the mean of the sources' styles, each weighted by its number of images.
    """
    shares = torch.tensor(images) / sum(images)
    return [torch.einsum("s,spc->pc", shares, styles) for styles in _stack_by_stage(sources)]


def _stack_by_stage(sources: Iterable[Sequence[Tensor]]) -> list[Tensor]:
    """Turn each source's (2, C) at each stage into (sources, 2, C) for each stage."""
    return [torch.stack(styles) for styles in zip(*sources)]


def assemble(by_domain: Mapping[str, Sequence[Tensor]], validation: Iterable[list[Tensor]] = ()) -> Bank:
    """Make a bank from each source's mean styles. `validation` gives the styles of validation images in batches."""
    stages = _stack_by_stage(by_domain.values())
    mean = [styles[:, 0].clone() for styles in stages]
    std = [styles[:, 1].clone() for styles in stages]
    no_distances = torch.empty(len(stages), 0)
    bank = Bank(list(by_domain), mean, std, no_distances)

    distances = [no_distances]
    for batch in validation:
        to_nearest = [bank.distances(stage, styles).amin(1) for stage, styles in enumerate(batch)]
        distances.append(torch.stack(to_nearest))
    return replace(bank, val_distance=torch.cat(distances, 1))


def save(bank: Bank, folder: Path, settings: Mapping[str, Any], provenance: Mapping[str, Any]) -> None:
    """Write bank.pth, and the same numbers as bank.json. The JSON comes last, since it marks the job done."""
    header = {**files.header(), "settings": dict(settings), "domains": bank.domains}
    as_lists = {
        "mean": [stage.tolist() for stage in bank.mean],
        "std": [stage.tolist() for stage in bank.std],
        "val_distance": [stage.tolist() for stage in bank.val_distance],
    }
    (folder / "bank.json").unlink(missing_ok=True)
    files.write_pth(folder / "bank.pth", header | vars(bank))
    files.write_json(folder / "bank.json", header | runs.provenance() | dict(provenance) | as_lists)


def load(folder: Path, device: torch.device, extract: str) -> Bank | None:
    """Read a run's bank, or None for a model without maps. `extract` is the command that makes it, for errors."""
    path = folder / "bank.pth"
    if not path.exists():
        raise UserError(f"there is no style bank in {folder}. Run: {extract}")
    content = runs.read_bound(path, ["domains"], extract)
    if not content["domains"]:
        return None
    bank = Bank(content["domains"], content["mean"], content["std"], content["val_distance"])
    return bank.to(device)


def kept(folder: Path, make: Callable[[], Bank], overwrite: bool, device: torch.device, made: Record) -> Bank | None:
    """Load the bank of a job that extracts its own. If need be, `make` it first. `made` is its provenance."""
    settings = {"checkpoint": files.file_digest(folder / "model.pth")}
    if runs.needs_work(folder / "bank.json", settings, overwrite, folder / "bank.pth"):
        with tracing.recording():
            save(make(), folder, settings, made)
    tracing.include(runs.current_code(files.read_json(folder / "bank.json")).items())
    return load(folder, device, "the same command")
