"""Style banks: each source domain's mean mu and sigma at each stage."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import hooks
from models import Backbone
from plumbing import files
from plumbing.errors import UserError

STAGES = range(4)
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


def style_vector(x: Tensor) -> Tensor:
    """(B, 2, C): mu and sigma."""
    return torch.stack(hooks.style(x), 1).flatten(2)


def stage_styles(model: Backbone, batches: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """For each batch of inputs, the style vectors at the four stages."""
    for x in batches:
        x, styles = model.stages(x, last=hooks.STEM), []
        for stage in STAGES:
            x = model.stages(x, stage, stage)
            styles.append(style_vector(model.to_map(x)).cpu())
        yield styles


def exact_mean(styles: Iterable[list[Tensor]]) -> list[Tensor]:
    """Per stage, (2, C). Summed per image in float64, so the batch size does not matter."""
    totals: list[Any] = [0.0] * len(STAGES)
    count = 0
    for batch in styles:
        totals = [total + style.double().sum(0) for total, style in zip(totals, batch)]
        count += len(batch[0])
    return [(total / count).float() for total in totals]


def moving_average(styles: Iterable[list[Tensor]], momentum: float, warm_up: int) -> list[Tensor]:
    """Thesis Eq. 15, with the momentum ramped linearly from 0, so that the first batch sets the start."""
    stored: list[Any] = [0.0] * len(STAGES)
    for update, batch in enumerate(styles):
        kept = momentum * min(1.0, update / max(warm_up, 1))
        stored = [kept * old + (1 - kept) * style.mean(0) for old, style in zip(stored, batch)]
    return stored


def mixture(sources: Sequence[Sequence[Tensor]], images: Sequence[int]) -> list[Tensor]:
    """The mean of MixStyle's statistics over random pairs and lambdas: the sources' own, weighted by their images."""
    shares = torch.tensor(images) / sum(images)
    return [torch.einsum("s,spc->pc", shares, torch.stack(styles)) for styles in zip(*sources)]


def assemble(by_domain: Mapping[str, Sequence[Tensor]], validation: Iterable[list[Tensor]] = ()) -> Bank:
    stacked = [torch.stack([styles[stage] for styles in by_domain.values()]) for stage in STAGES]
    mean, std = ([stage[:, part].clone() for stage in stacked] for part in (0, 1))
    bank = Bank(list(by_domain), mean, std, torch.empty(len(STAGES), 0))
    nearest = [torch.stack([bank.distances(s, batch[s]).amin(1) for s in STAGES]) for batch in validation]
    return replace(bank, val_distance=torch.cat([bank.val_distance, *nearest], 1))


def save(bank: Bank, folder: Path, settings: Mapping[str, Any], provenance: Mapping[str, Any]) -> None:
    head = {"format": files.FORMAT, "settings": dict(settings), "domains": bank.domains}
    readable = {
        "mean": [stage.tolist() for stage in bank.mean],
        "std": [stage.tolist() for stage in bank.std],
        "val_distance": bank.val_distance.tolist(),
    }
    (folder / "bank.json").unlink(missing_ok=True)
    files.write_pth(folder / "bank.pth", head | vars(bank))
    files.write_json(folder / "bank.json", head | dict(provenance) | readable)


def save_none(folder: Path, settings: Mapping[str, Any], reason: str) -> None:
    """Marks the extraction done for a model without maps."""
    content = {"format": files.FORMAT, "settings": dict(settings), "domains": [], "none_because": reason}
    files.write_pth(folder / "bank.pth", content)
    files.write_json(folder / "bank.json", content)


def load_if_any(folder: Path, device: torch.device, extract: str, model: Backbone) -> Bank | None:
    """A model without maps has none."""
    return None if model.family.uncut else load(folder, device, extract)


def load(folder: Path, device: torch.device, extract: str) -> Bank:
    """`extract` is the command that makes this bank."""
    path, again = folder / "bank.pth", f"Run: {extract} --overwrite"
    if not path.exists():
        raise UserError(f"there is no style bank in {folder}. Run: {extract}")
    content = files.read_pth(path, ["domains", "mean", "std", "val_distance", "settings"], again)
    if content["settings"]["checkpoint"] != files.file_digest(folder / "model.pth"):
        raise UserError(f"{path} comes from another checkpoint than the model.pth beside it. {again}")
    return Bank(content["domains"], content["mean"], content["std"], content["val_distance"]).to(device)
