"""A network's styles at its four stages, and their moving average."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from styledg import hooks
from styledg.models import Backbone

STAGES = range(4)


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


@dataclass(frozen=True)
class MovingAverage:
    """Thesis Eq. 15. The momentum rises linearly from 0 over `warm_up` updates, so the first batch sets the start."""

    momentum: float
    warm_up: int

    def update(self, stored: Tensor | float, batch_mean: Tensor, earlier_updates: int) -> Tensor:
        kept = self.momentum * min(1.0, earlier_updates / max(self.warm_up, 1))
        return kept * stored + (1 - kept) * batch_mean


class RunningBank:
    """Make it before the training method attaches, so that it sees each stage's output before that changes it."""

    domains: Tensor  # of the batch

    def __init__(self, model: Backbone, average: MovingAverage) -> None:
        self.model = model
        self.average = average
        self.styles: dict[int, dict[int, Tensor]] = {}  # by source and stage, (2, C)
        self.updates: dict[int, int] = {}
        for stage in STAGES:
            model.get_submodule(model.sites().modules[stage]).register_forward_hook(partial(self._update, stage))

    def _update(self, stage: int, tap: nn.Module, inputs: Any, x: Tensor) -> None:
        if not self.model.training:
            return
        found = style_vector(self.model.to_map(x.detach())).cpu()
        for source in self.domains.unique().tolist():
            own = self.styles.setdefault(source, {})
            own[stage] = self.average.update(
                own.get(stage, 0.0), found[self.domains == source].mean(0), self.updates.get(source, 0)
            )
            if stage == STAGES[-1]:
                self.updates[source] = self.updates.get(source, 0) + 1

    def listed(self) -> list[list[Tensor]]:
        return [[own[stage] for stage in STAGES] for _, own in sorted(self.styles.items())]

    def state_dict(self) -> dict[str, Any]:
        return {"styles": self.styles, "updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.styles, self.updates = state["styles"], state["updates"]
