"""The style bank as the thesis keeps it: a moving average, updated by every training batch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import banks
from models import Backbone

MOMENTUM = 0.9
WARM_UP = 100


class RunningBank:
    """Make it before the training method attaches, so that it sees each stage's output before that changes it."""

    domains: Tensor  # of the batch

    def __init__(self, model: Backbone) -> None:
        self.model = model
        self.styles: dict[int, dict[int, Tensor]] = {}  # by source and stage, (2, C)
        self.updates: dict[int, int] = {}
        for stage in banks.STAGES:
            model.get_submodule(model.sites().modules[stage]).register_forward_hook(partial(self._update, stage))

    def _update(self, stage: int, tap: nn.Module, inputs: Any, x: Tensor) -> None:
        """Thesis Eq. 15, for each source in the batch."""
        if not self.model.training:
            return
        found = banks.style_vector(self.model.to_map(x.detach())).cpu()
        for source in self.domains.unique().tolist():
            kept, own = MOMENTUM * min(1.0, self.updates.get(source, 0) / WARM_UP), self.styles.setdefault(source, {})
            own[stage] = kept * own.get(stage, torch.zeros(())) + (1 - kept) * found[self.domains == source].mean(0)
            if stage == banks.STAGES[-1]:
                self.updates[source] = self.updates.get(source, 0) + 1

    def listed(self) -> list[list[Tensor]]:
        return [[own[stage] for stage in banks.STAGES] for _, own in sorted(self.styles.items())]

    def state_dict(self) -> dict[str, Any]:
        return {"styles": self.styles, "updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.styles, self.updates = state["styles"], state["updates"]
