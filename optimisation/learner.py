"""A model with its optimiser: one training step, and the saved state from which a killed run goes on."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import hooks
from models import Backbone
from optimisation.averaging import MovingAverage
from optimisation.running_bank import RunningBank
from plumbing import devices, files, renamed, runs
from plumbing.errors import UserError

__getattr__ = renamed.former_names(__name__)

RESUME = "resume.pth"
CHECK_EVERY = 20  # steps between looks at the loss, each of which waits for the GPU


def compile_stages(model: Backbone, device: torch.device) -> None:
    """Stage by stage, so that the methods' random hooks stay outside the graphs."""
    torch._dynamo.config.cache_size_limit = 64  # four stages x train and eval x full and last batch
    mode = "reduce-overhead" if device.type == "cuda" else None  # CUDA graphs
    for stage in range(4):
        for layer in model.stage_modules(stage):
            layer.forward = torch.compile(layer.forward, mode=mode, dynamic=False)  # type: ignore[method-assign]


class Diverged(UserError):
    def __init__(self) -> None:
        super().__init__("the loss is not finite, so training stopped. Lower --lr, and pass --overwrite.")


class Learner:
    def __init__(
        self, model: Any, method: hooks.Method, optimizer: torch.optim.Optimizer, schedule: Any, precision: str
    ) -> None:
        self.model, self.method, self.optimizer, self.schedule = model, method.attach(model), optimizer, schedule
        self.device = next(model.parameters()).device
        self.precision = devices.precision(precision, self.device, training=True)
        self.scaler = devices.gradient_scaler(self.device, self.precision)
        self.parts: dict[str, Any] = {
            "model": model,
            "optimizer": optimizer,
            "schedule": schedule,
            "scaler": self.scaler,
        }
        self.average: MovingAverage | None = None
        self.bank: RunningBank | None = None

    def tell_domains(self, domains: Tensor) -> None:
        """Those of the next batch."""
        self.method.domains = domains
        if self.bank:
            self.bank.domains = domains

    def keep_average(self, span: float) -> None:
        self.average = self.parts["average"] = MovingAverage(self.model, span)

    def averaged(self) -> AbstractContextManager[None]:
        """Meanwhile the model has the weights that are to be kept."""
        return self.average.in_place() if self.average else nullcontext()

    def step(self, x: Tensor, labels: Tensor, criterion: Callable[..., Tensor]) -> Tensor:
        """The loss stays on the device."""
        return self.accumulate([(x, labels, 1.0)], criterion)

    def accumulate(
        self, parts: Sequence[tuple[Tensor, Tensor, Tensor | float]], criterion: Callable[..., Tensor]
    ) -> Tensor:
        """One step for a batch that passes through the model in parts: (inputs, labels, share of the loss)."""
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
            self.average.update()
        return total

    def save(self, folder: Path, settings: Mapping[str, Any], progress: Mapping[str, Any]) -> None:
        """The random state needs no entry: each stretch between two saves seeds itself from its number."""
        states = {name: part.state_dict() for name, part in self.parts.items()}
        content = {"format": files.FORMAT, "settings": dict(settings), "states": states, "progress": dict(progress)}
        files.write_pth(folder / RESUME, content)

    def resume(self, folder: Path, settings: Mapping[str, Any], overwrite: bool) -> dict[str, Any] | None:
        """The progress that was saved, if any. `overwrite` gives up a state that is damaged or of other settings."""
        path = folder / RESUME
        if not path.exists():
            return None
        try:
            saved = files.read_pth(path, ["settings", "states", "progress"], "Pass --overwrite to start afresh.")
            runs.refuse_changes(path, saved["settings"], settings)
        except UserError:
            if overwrite:
                return None
            raise
        for name, part in self.parts.items():
            if saved["states"][name]:  # a scaler has no state where the run began without fp16
                part.load_state_dict(saved["states"][name])
        return saved["progress"]


def finite(value: Tensor) -> float:
    if not bool(value.isfinite()):
        raise Diverged
    return float(value)


def weights_on_host(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict()
    return {key: value.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, value in state.items()}
