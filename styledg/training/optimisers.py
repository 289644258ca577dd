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
    """Group the trainable parameters by their rate and weight decay.

    The body's rate falls by `layer_decay` with each block below the last. The first group has the rate `lr`.
    """
    depths = _depths(model) if layer_decay != 1 else {}
    members = defaultdict(list)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        in_head = name.startswith("fc.")
        is_norm_bias_or_token = parameter.ndim < 2 or name.endswith(("_token", "pos_embed"))
        no_decay = is_norm_bias_or_token and not decay_norms
        members[in_head, depths.get(name, 0), no_decay].append(parameter)

    groups = []
    for (in_head, depth, no_decay), parameters in sorted(members.items()):
        scale = head_lr_scale if in_head else layer_decay**depth
        group: dict[str, Any] = {"params": parameters, "lr": lr * scale}
        if no_decay:
            group["weight_decay"] = 0.0
        groups.append(group)
    return groups


def _depths(model: Any) -> dict[str, int]:
    """Return for each parameter the number of blocks above its own. The stem is one block."""
    model.need_maps("layer_decay", "Pass --set layer_decay=1.")
    blocks = [model.family.parts[STEM]]
    for stage in range(4):
        blocks += [[part] for part in model.family.parts[stage]]

    names = [name for name, _ in model.named_parameters()]
    depths = {}
    depth = 0
    for block in reversed(blocks):
        in_block = [name for name in names if within(name, block)]
        for name in in_block:
            depths[name] = depth
        if in_block:  # a block without parameters does not count
            depth += 1
    return depths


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
    """Make SGD, Adam or AdamW. For the last two, `momentum` is beta1. `precision` is the recipe's setting."""
    device = groups[0]["params"][0].device
    fused = device.type in ("cpu", "cuda")
    if kind == "sgd":
        # Fused SGD leaves its momentum uninitialised if the gradient scaler skips the first step, as it mostly does.
        if devices.precision(precision, device) == "fp16":
            fused = False
        return optim.SGD(groups, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay, fused=fused)
    adam = optim.Adam if kind == "adam" else optim.AdamW
    return adam(groups, betas=(momentum, beta2), eps=eps, weight_decay=weight_decay, fused=fused)
