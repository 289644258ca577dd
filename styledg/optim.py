"""A model with its optimiser: one training step, and what is saved along the way and at the end."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from styledg import banks, devices, files, hooks, migrate, runs
from styledg.errors import UserError
from styledg.hooks import STEM
from styledg.models import Backbone, within
from styledg.runs import Record
from styledg.settings import Settings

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
        self,
        model: Any,
        method: hooks.Method,
        optimizer: torch.optim.Optimizer,
        schedule: Any,
        precision: str,
        span: float = 0,
    ) -> None:
        """With a `span`, a moving average that starts at the first weights and forgets over so many steps is kept."""
        mean = get_ema_multi_avg_fn(1 - 1 / max(span, 1))
        self.average = AveragedModel(model, multi_avg_fn=mean, use_buffers=True) if span else None
        self.kept: Any = self.average.module if self.average else model  # what is validated and saved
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
        if self.average:
            self.parts["averaged"] = self.average
            self.average.update_parameters(model)

    def step(self, parts: Sequence[tuple[Tensor, Tensor, Tensor | float]], criterion: Callable[..., Tensor]) -> Tensor:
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
            self.average.update_parameters(self.model)
        return total

    def save(self, folder: Path, settings: Mapping[str, Any], progress: Mapping[str, Any]) -> None:
        """The random state needs no entry: each stretch between two saves seeds itself from its number."""
        states = {name: part.state_dict() for name, part in self.parts.items()}
        content = {"format": files.FORMAT, "settings": dict(settings), "states": states, "progress": dict(progress)}
        files.write_pth(folder / runs.RESUME, content)

    def resume(self, folder: Path, settings: Mapping[str, Any]) -> dict[str, Any] | None:
        """The progress that was saved, if any."""
        if not (path := folder / runs.RESUME).exists():
            return None
        saved = files.read_pth(path, ["settings", "states", "progress"], "Pass --overwrite to start afresh.")
        runs.refuse_changes(path, saved["settings"], settings)
        for name, state in migrate.saved_states(saved["states"]).items():
            if state and name in self.parts:  # a scaler has no state where the run began without fp16
                self.parts[name].load_state_dict(state)
        return saved["progress"]


def finite(value: Tensor) -> float:
    if not bool(value.isfinite()):
        raise Diverged
    return float(value)


def weights_on_host(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict()
    return {key: value.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, value in state.items()}


def parameter_groups(
    model: nn.Module, lr: float, head_lr_scale: float, layer_decay: float = 1.0, decay_norms: bool = True
) -> list[dict[str, Any]]:
    """The body's rate falls by `layer_decay` with each block below the last. The first group has the rate `lr`."""
    depths = _depths(model) if layer_decay != 1 else {}
    groups = defaultdict(list)
    for name, value in model.named_parameters():
        if value.requires_grad:
            spared = not decay_norms and (value.ndim < 2 or name.endswith(("_token", "pos_embed")))
            groups[name.startswith("fc."), depths.get(name, 0), spared].append(value)
    described = []
    for (head, depth, spared), values in sorted(groups.items()):
        group = {"params": values, "lr": lr * (head_lr_scale if head else layer_decay**depth)}
        described.append(group | {"weight_decay": 0.0} if spared else group)
    return described


def _depths(model: Any) -> dict[str, int]:
    """By parameter, the number of blocks above its own. The stem is one block."""
    model.need_maps("layer_decay", "Pass --set layer_decay=1.")
    names = [name for name, _ in model.named_parameters()]
    blocks = [model.family.parts[STEM], *([part] for stage in range(4) for part in model.family.parts[stage])]
    members = [own for block in blocks if (own := [name for name in names if within(name, block)])]
    return {name: depth for depth, own in enumerate(reversed(members)) for name in own}


def make_optimizer(
    kind: str,
    groups: list[dict[str, Any]],
    weight_decay: float,
    momentum: float,
    nesterov: bool = False,
    beta2: float = 0.999,
    eps: float = 1e-8,
    precision: str = "fp32",
) -> optim.Optimizer:
    """`momentum` is Adam's beta1. `precision` is the recipe's."""
    device = groups[0]["params"][0].device
    fused = device.type in ("cpu", "cuda")
    if kind == "sgd":
        # Fused SGD leaves its momentum uninitialised if the gradient scaler skips the first step, as it mostly does.
        fused &= devices.precision(precision, device, training=True) != "fp16"
        return optim.SGD(groups, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay, fused=fused)
    adam = optim.Adam if kind == "adam" else optim.AdamW
    return adam(groups, betas=(momentum, beta2), eps=eps, weight_decay=weight_decay, fused=fused)


BANK_MOMENTUM = 0.9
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
            kept = BANK_MOMENTUM * min(1.0, self.updates.get(source, 0) / WARM_UP)
            own = self.styles.setdefault(source, {})
            own[stage] = kept * own.get(stage, torch.zeros(())) + (1 - kept) * found[self.domains == source].mean(0)
            if stage == banks.STAGES[-1]:
                self.updates[source] = self.updates.get(source, 0) + 1

    def listed(self) -> list[list[Tensor]]:
        return [[own[stage] for stage in banks.STAGES] for _, own in sorted(self.styles.items())]

    def state_dict(self) -> dict[str, Any]:
        return {"styles": self.styles, "updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.styles, self.updates = state["styles"], state["updates"]


MARGIN = 0.3


def batch_hard(z: Tensor, labels: Tensor) -> Tensor:
    """Hermans et al. (2017), Eq. 5, as a mean. An image with no other class in its batch adds nothing."""
    distances = (z[:, None] - z[None]).square().sum(2).clamp_min(1e-12).sqrt()
    same = labels[:, None] == labels[None]
    farthest, nearest = torch.where(same, distances, 0).amax(1), torch.where(same, torch.inf, distances).amin(1)
    return (MARGIN + farthest - nearest).relu().mean()


@dataclass(eq=False)
class WithTriplets(hooks.Method):
    method: hooks.Method
    weight: float

    def attach(self, model: nn.Module, where: hooks.Sites | None = None) -> hooks.Method:
        self.method.attach(model, where)
        return self

    def remove(self) -> None:
        self.method.remove()

    def loss(self, model: nn.Module, x: Tensor, labels: Tensor, criterion: Callable[..., Tensor]) -> Tensor:
        seen: list[Tensor] = []

        def keep(head: nn.Module, inputs: tuple[Tensor]) -> None:
            if head.training and inputs[0].ndim == 2:  # not EnIn's pass for its mask
                seen.append(inputs[0])

        self.method.domains = self.domains
        with model.get_submodule("fc").register_forward_pre_hook(keep):
            loss = self.method.loss(model, x, labels, criterion)
        return loss + self.weight * batch_hard(seen[0].float(), labels)


def save_run(
    folder: Path, content: Record, settings: Settings, precision: str, device: torch.device, notes: Record
) -> Record:
    """Write model.pth, then train.json with the `notes`, which marks the training done."""
    (folder / "train.json").unlink(missing_ok=True)  # it must never describe other weights than those beside it
    files.write_pth(folder / "model.pth", {"format": files.FORMAT, **content, "config": settings})
    made = {"checkpoint": files.file_digest(folder / "model.pth"), "precision": precision, **devices.provenance(device)}
    files.write_json(folder / "train.json", record := {"format": files.FORMAT, "settings": settings, **made, **notes})
    (folder / runs.RESUME).unlink(missing_ok=True)
    return record
