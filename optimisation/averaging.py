"""A moving average of the weights over training, which is what gets validated and kept."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class MovingAverage:
    """Starts at the first weights, and forgets over `span` steps. Running statistics are averaged alike."""

    def __init__(self, model: nn.Module, span: float) -> None:
        frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
        state = model.state_dict()
        self.live = {key: value for key, value in state.items() if value.is_floating_point() and key not in frozen}
        self.mean = {key: value.clone() for key, value in self.live.items()}
        self.rate = 1 / max(span, 1)

    def update(self) -> None:
        torch._foreach_lerp_(list(self.mean.values()), list(self.live.values()), self.rate)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Meanwhile the model has the averaged weights."""
        kept = {key: value.clone() for key, value in self.live.items()}
        _copy(self.mean, self.live)
        try:
            yield
        finally:
            _copy(kept, self.live)

    def state_dict(self) -> dict[str, Tensor]:
        return self.mean

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        _copy(state, self.mean)


def _copy(source: dict[str, Tensor], target: dict[str, Tensor]) -> None:
    for key, value in target.items():
        value.copy_(source[key])
