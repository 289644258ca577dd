"""What is kept of a model's sources: the bank of each one's mean style at each stage, and a profile of their images."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.runtime import files, runs
from styledg.runtime.errors import UserError
from styledg.runtime.runs import Record
from styledg.training.style_statistics import STAGES, MovingAverage

MIXED = "mixed"  # the name of `mixture` among a bank's domains


@dataclass(frozen=True)
class Bank:
    domains: list[str]
    mean: list[Tensor]  # per stage, (sources, channels)
    std: list[Tensor]
    val_distance: Tensor  # (stages, images): from each source validation image to its nearest source

    def distances(self, stage: int, style: Tensor) -> Tensor:
        """Euclidean, from each image's [mu, sigma] (thesis Eq. 6) (B, 2, C) to each source's; (B, sources)."""
        centroids = torch.stack([self.mean[stage], self.std[stage]], 1)
        return (style[:, None] - centroids).flatten(2).norm(dim=2)

    def to(self, device: torch.device) -> "Bank":
        return replace(self, mean=[own.to(device) for own in self.mean], std=[own.to(device) for own in self.std])

    def far_beyond(self, stage: int, quantile: float) -> float:
        """The distance to the nearest source within which that share of source validation images lie."""
        return float(self.val_distance[stage].quantile(quantile))

    def averaged(self) -> "Bank":
        """Thesis Eq. 18-19: interpolate every stage to stage 0's width, average, and tile back."""

        def merge(stages: list[Tensor]) -> list[Tensor]:
            width = stages[0].shape[1]
            aligned = [F.interpolate(s[:, None], width, mode="linear", align_corners=True)[:, 0] for s in stages]
            mean = torch.stack(aligned).mean(0)
            return [mean[:, torch.arange(s.shape[1], device=s.device) % width] for s in stages]

        return replace(self, mean=merge(self.mean), std=merge(self.std))


def exact_mean(styles: Iterable[list[Tensor]]) -> list[Tensor]:
    """Per stage, (2, C). Summed per image in float64, so the batch size does not matter."""
    totals: list[Any] = [0.0] * len(STAGES)
    count = 0
    for batch in styles:
        totals = [total + style.double().sum(0) for total, style in zip(totals, batch)]
        count += len(batch[0])
    return [(total / count).float() for total in totals]


def moving_average(styles: Iterable[list[Tensor]], average: MovingAverage) -> list[Tensor]:
    """Per stage, (2, C): the thesis's estimate, from the batches in turn."""
    stored: list[Any] = [0.0] * len(STAGES)
    for update, batch in enumerate(styles):
        stored = [average.update(old, style.mean(0), update) for old, style in zip(stored, batch)]
    return stored


def mixture(sources: Sequence[Sequence[Tensor]], images: Sequence[int]) -> list[Tensor]:
    """The mean of MixStyle's statistics over random pairs and lambdas: the sources' own, weighted by their images."""
    shares = torch.tensor(images) / sum(images)
    return [torch.einsum("s,spc->pc", shares, torch.stack(styles)) for styles in zip(*sources)]


def assemble(by_domain: Mapping[str, Sequence[Tensor]], validation: Iterable[list[Tensor]] = ()) -> Bank:
    stacked = list(map(torch.stack, zip(*by_domain.values())))
    mean, std = ([stage[:, part].clone() for stage in stacked] for part in (0, 1))
    bank = Bank(list(by_domain), mean, std, torch.empty(len(stacked), 0))
    nearest = [torch.stack([bank.distances(*own).amin(1) for own in enumerate(batch)]) for batch in validation]
    return replace(bank, val_distance=torch.cat([bank.val_distance, *nearest], 1))


def save(bank: Bank, folder: Path, settings: Mapping[str, Any], provenance: Mapping[str, Any]) -> None:
    head = {"format": files.FORMAT, "settings": dict(settings), "domains": bank.domains}
    readable = {name: [stage.tolist() for stage in vars(bank)[name]] for name in ("mean", "std", "val_distance")}
    (folder / "bank.json").unlink(missing_ok=True)
    files.write_pth(folder / "bank.pth", head | vars(bank))
    files.write_json(folder / "bank.json", head | dict(provenance) | readable)


def load(folder: Path, device: torch.device, extract: str) -> Bank | None:
    """`extract` is the command that makes this bank. A model without maps has none."""
    if not (folder / "bank.pth").exists():
        raise UserError(f"there is no style bank in {folder}. Run: {extract}")
    content = runs.read_bound(folder / "bank.pth", ["domains"], extract)
    return Bank(*(content[name] for name in Bank.__annotations__)).to(device) if content["domains"] else None


def kept(folder: Path, make: Callable[[], Bank], overwrite: bool, device: torch.device, made: Record) -> Bank | None:
    """For a job that extracts its own bank, unless it has done so before."""
    settings = {"checkpoint": files.file_digest(folder / "model.pth")}
    if runs.needs_work(folder / "bank.json", settings, overwrite, folder / "bank.pth"):
        save(make(), folder, settings, made)
    return load(folder, device, "the same command")
