"""What a mode costs on its own, without any cache and without sharing the network with another mode."""

import time

from torch import Tensor, nn

from styledg.adapt.engine import Engine
from styledg.adapt.protocol import Method, drive
from styledg.runtime.runs import Record

IMAGES = 16  # from the start of the stream, in one batch


def measure(engine: Engine, method: Method, pixels: Tensor) -> Record:
    """For each image: the passes through the network, of which each of the four stages is a quarter, and the time."""
    passes = {"forward": 0.0, "backward": 0.0}

    def count_backward(gradient: Tensor) -> None:
        passes["backward"] += len(gradient) / 4

    def count(tap: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        passes["forward"] += len(output) / 4
        if output.requires_grad:
            output.register_hook(count_backward)

    taps = [tap for model in (engine.folded, engine.trained) for tap in model.taps[1:]]
    handles = [tap.register_forward_hook(count) for tap in taps]  # A mode's own copy of the model takes them along.
    start = time.perf_counter()
    try:
        drive(engine, {"the mode": method}, [(pixels, None)])
    finally:
        for handle in handles:
            handle.remove()
    totals = {
        "passes": passes["forward"],
        "backward_passes": passes["backward"],
        "seconds": time.perf_counter() - start,
    }
    return {name: total / len(pixels) for name, total in totals.items()}
