"""Parameter groups and the optimiser over them."""

from typing import Any

from torch import nn, optim


def parameter_groups(model: nn.Module, lr: float, head_lr_scale: float) -> list[dict[str, Any]]:
    trained = [(name, value) for name, value in model.named_parameters() if value.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [value for name, value in trained if not name.startswith("fc.")], "lr": lr},
        {"params": [value for name, value in trained if name.startswith("fc.")], "lr": lr * head_lr_scale},
    ]
    return [group for group in groups if group["params"]]


def make(
    kind: str,
    groups: list[dict[str, Any]],
    weight_decay: float,
    momentum: float,
    nesterov: bool = False,
    beta2: float = 0.999,
    eps: float = 1e-8,
) -> optim.Optimizer:
    """`momentum` is Adam's beta1."""
    fused = groups[0]["params"][0].device.type in ("cpu", "cuda")
    if kind == "sgd":
        return optim.SGD(groups, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay, fused=fused)
    adam = optim.Adam if kind == "adam" else optim.AdamW
    return adam(groups, betas=(momentum, beta2), eps=eps, weight_decay=weight_decay, fused=fused)
