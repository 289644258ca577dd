"""Optimisers, and the rate of each parameter."""

from collections import defaultdict
from typing import Any

from torch import nn, optim

from styledg.hooks import STEM
from styledg.models import within
from styledg.runtime import devices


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
