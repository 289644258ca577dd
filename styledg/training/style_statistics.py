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
    """Return mu and sigma of a map, as (B, 2, C)."""
    return torch.stack(hooks.style(x), 1).flatten(2)


def stage_styles(model: Backbone, batches: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Yield for each batch of inputs the style vectors at the four stages."""
    for x in batches:
        x = model.stages(x, last=hooks.STEM)
        styles = []
        for stage in STAGES:
            x = model.stages(x, stage, stage)
            styles.append(style_vector(model.to_map(x)).cpu())
        yield styles


@dataclass(frozen=True)
class MovingAverage:
    """Thesis Eq. 15. The momentum rises linearly from 0 over `warm_up` updates, so the first batch sets the start."""

    momentum: float = 0.9
    warm_up: int = 100

    def update(self, stored: Tensor | float, batch_mean: Tensor, earlier_updates: int) -> Tensor:
        momentum = self.momentum * min(1.0, earlier_updates / max(self.warm_up, 1))
        return momentum * stored + (1 - momentum) * batch_mean


class RunningBank:
    """A moving average of each source's styles during training.

    Make it before the training method attaches, so that it sees each stage's output before the method changes it.
    """

    domains: Tensor  # the source of each image in the batch

    def __init__(self, model: Backbone, average: MovingAverage) -> None:
        self.model = model
        self.average = average
        self.styles: dict[int, dict[int, Tensor]] = {}  # by source and stage, (2, C)
        self.updates: dict[int, int] = {}  # by source
        for stage in STAGES:
            tap = model.get_submodule(model.sites().modules[stage])
            tap.register_forward_hook(partial(self._update, stage))

    def _update(self, stage: int, tap: nn.Module, inputs: Any, x: Tensor) -> None:
        if not self.model.training:
            return
        batch_styles = style_vector(self.model.to_map(x.detach())).cpu()
        for source in self.domains.unique().tolist():
            by_stage = self.styles.setdefault(source, {})
            batch_mean = batch_styles[self.domains == source].mean(0)
            earlier_updates = self.updates.get(source, 0)
            by_stage[stage] = self.average.update(by_stage.get(stage, 0.0), batch_mean, earlier_updates)
            if stage == STAGES[-1]:
                self.updates[source] = earlier_updates + 1

    def listed(self) -> list[list[Tensor]]:
        """Return the styles as lists, by source and then by stage."""
        return [[self.styles[source][stage] for stage in STAGES] for source in sorted(self.styles)]

    def state_dict(self) -> dict[str, Any]:
        return {"styles": self.styles, "updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.styles = state["styles"]
        self.updates = state["updates"]
