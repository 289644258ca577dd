"""A model with its optimiser: one training step, and what is saved along the way and at the end."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from styledg import hooks
from styledg.models import Backbone
from styledg.runtime import devices, files, migrate, runs, tracing
from styledg.runtime.errors import UserError

CHECK_EVERY = 20  # steps between looks at the loss, each of which waits for the GPU

History = list[dict[str, Any]]  # an entry for each epoch
AfterEpoch = Callable[[History], bool | None]  # returns True to stop the training


def compile_stages(model: Backbone, device: torch.device) -> None:
    """Compile stage by stage, so that the methods' random hooks stay outside the graphs."""
    torch._dynamo.config.cache_size_limit = 64  # four stages x train and eval x full and last batch
    mode = "reduce-overhead" if device.type == "cuda" else None  # CUDA graphs
    for stage in range(4):
        for layer in model.stage_modules(stage):
            layer.forward = torch.compile(layer.forward, mode=mode, dynamic=False)  # type: ignore[method-assign]


class Diverged(UserError):
    def __init__(self) -> None:
        super().__init__("the loss is not finite, so training stopped. Lower --lr, and pass --overwrite.")


class Learner:
    """A model with its training method, optimiser and schedule."""

    def __init__(
        self,
        model: Any,
        method: hooks.Method,
        optimizer: torch.optim.Optimizer,
        schedule: Any,
        precision: str,
        span: float = 0,
    ) -> None:
        """With a `span`, keep a moving average that starts at the first weights and forgets over so many steps."""
        self.model = model
        self.optimizer = optimizer
        self.schedule = schedule
        self.kept: Any = model  # what is validated and saved
        self.average: AveragedModel | None = None
        if span:
            decay = 1 - 1 / max(span, 1)
            self.average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True)
            self.kept = self.average.module
        self.method = method.attach(model)  # only now, so that the averaged copy has none of its hooks
        self.device = next(model.parameters()).device
        self.precision = devices.precision(precision, self.device)
        self.scaler = devices.gradient_scaler(self.device, self.precision)
        # `save` and `resume` handle the state of each of these.
        self.parts: dict[str, Any] = {
            "model": model,
            "optimizer": optimizer,
            "schedule": schedule,
            "scaler": self.scaler,
        }
        if self.average:
            self.parts["averaged"] = self.average
            self.average.update_parameters(model)

    def step(self, parts: Sequence[tuple[Tensor, Tensor, Tensor | float]], criterion: Callable[..., Tensor]) -> Tensor:
        """Take one step and return the loss. The batch comes in parts: (inputs, labels, share of the loss)."""
        torch.compiler.cudagraph_mark_step_begin()
        self.optimizer.zero_grad()
        total = torch.zeros((), device=self.device)
        for x, labels, share in parts:
            with devices.autocast(self.device, self.precision):
                loss = share * self.method.loss(self.model, x, labels, criterion)
            self.scaler.scale(loss).backward()
            total += loss.detach()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.average:
            self.average.update_parameters(self.model)
        return total

    def scores(self, data: Any) -> dict[str, Any]:
        """Of the weights that are kept, on `Labelled` images."""
        with devices.autocast(self.device, self.precision):
            return data.scores(data.logits(self.kept.eval()))

    def save(self, folder: Path, settings: Mapping[str, Any], progress: Mapping[str, Any]) -> None:
        """Save what a killed run needs to go on.

        The random state needs no entry, because each stretch between two saves seeds itself from its number.
        """
        states = {name: part.state_dict() for name, part in self.parts.items()}
        content = {**runs.provenance(), "settings": dict(settings), "states": states, "progress": dict(progress)}
        files.write_pth(folder / runs.RESUME, content)

    def resume(self, folder: Path, settings: Mapping[str, Any]) -> dict[str, Any] | None:
        """Load the saved state and return the progress that was saved with it, or None if there is none."""
        path = folder / runs.RESUME
        if not path.exists():
            return None
        saved = files.read_pth(path, ["settings", "states", "progress"], "Pass --overwrite to start afresh.")
        runs.refuse_changes(path, saved, dict(settings), asked=settings.keys() - {"code"})
        tracing.include(runs.current_code(saved).items())
        for name, state in migrate.saved_states(saved["states"]).items():
            if state and name in self.parts:  # a scaler has no state where the run began without fp16
                self.parts[name].load_state_dict(state)
        return saved["progress"]


def finite(value: Tensor) -> float:
    """Return the loss as a number, or raise Diverged."""
    if not bool(value.isfinite()):
        raise Diverged
    return float(value)
