"""The one protocol of the test-time modes, and the driver that runs them over a stream."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, ClassVar, Literal

import numpy as np
from torch import Tensor

from styledg import models
from styledg.adapt import metrics
from styledg.adapt.engine import Engine
from styledg.adapt.views import Views
from styledg.runtime import tracing
from styledg.runtime.errors import UserError
from styledg.runtime.runs import Record
from styledg.training.inference import Batch

# Arrays with a row for each image: "probs", "uncertainty", and whatever else is worth saving.
Outputs = dict[str, np.ndarray]
Stage = Literal[0, 1, 2, 3]
Limit = Annotated[float | None, lambda value: value is None or value >= 0, "none, or a number from 0 up"]


def host(tensor: Tensor) -> np.ndarray:
    """Bring a tensor to the host, as a float32 array."""
    return tensor.detach().float().cpu().numpy()


def prediction(probs: np.ndarray, **extras: np.ndarray) -> Outputs:
    """The outputs for these probabilities, with one minus the top probability as the uncertainty."""
    return {"probs": probs, "uncertainty": metrics.one_minus_top(probs), **extras}


def check_finite(values: np.ndarray, mode: str) -> None:
    if not np.isfinite(values).all():
        raise UserError(f"{mode} gave values that are not finite. Try --precision fp32, or a lower lr.")


class Method:
    """A test-time method. This base gives the plain prediction.

    It is started afresh for each stream, called on its batches in turn, and then finished.
    """

    needs_bank: ClassVar[bool] = False
    needs_maps: ClassVar[bool] = False
    needs_profile: ClassVar[bool] = False
    adapts: ClassVar[bool] = False  # An image's answer depends on the other images of its site.
    ranks_by_variance: ClassVar[bool] = False  # With several sources, its uncertainty is the variance over them.

    @property
    def deepest(self) -> int:
        """The last stage whose styles it reads in the bank."""
        return 0

    def check(self, model: models.Backbone, name: str) -> None:
        """Refuse a model on which the method has no meaning."""
        if self.needs_maps:
            model.need_maps(name, "Pass a --mode that needs none, such as plain, t3a or tent.")

    def start(self, engine: Engine) -> None:
        """Get ready for a new stream, and forget any earlier one."""
        if engine.bank and self.deepest >= len(engine.bank.mean):
            raise UserError("this run's bank ends before stage 3. Run extract_stats.py with --last-stage --overwrite.")
        self.engine = engine
        self.notes: Record = {}  # These are saved with the result.

    def __call__(self, views: Views) -> Outputs:
        """Answer one batch."""
        return prediction(host(self.frozen(views)))

    def finish(self, outputs: Outputs) -> Outputs:
        """Turn all batches' outputs into the result. A method that is fitted to a whole site classifies only here."""
        return outputs

    def frozen(self, views: Views) -> Tensor:
        """The probabilities by torch alone, with whatever has been adapted so far held fixed."""
        return views.probs()

    def variance(self, views: Views) -> Tensor | None:
        """(B,): how far its several predictions for an image differ, if it ranks uncertainty by that."""
        return None


class Traced(Method):
    """Keeps the code that one method runs apart from that of the others with which it shares a pass."""

    def __init__(self, make: Callable[[], Method]) -> None:
        self.trace: tracing.Trace = set()
        self.method: Method = tracing.run_in(self.trace, make)

    def start(self, engine: Engine) -> None:
        tracing.run_in(self.trace, self.method.start, engine)

    def __call__(self, views: Views) -> Outputs:
        return tracing.run_in(self.trace, self.method, views)

    def finish(self, outputs: Outputs) -> Outputs:
        return tracing.run_in(self.trace, self.method.finish, outputs)


def drive(engine: Engine, methods: Mapping[str, Method], batches: Iterable[Batch]) -> dict[str, Outputs]:
    """Run the methods over a stream, and return each one's outputs in the stream's order.

    They share one pass over the images, and whatever part of the network they have in common.
    """
    for method in methods.values():
        method.start(engine)

    collected: dict[str, dict[str, list[np.ndarray]]] = {name: defaultdict(list) for name in methods}
    for pixels, cache in batches:
        batch_outputs = engine.apply(list(methods.values()), pixels, cache)
        for name, outputs in zip(methods, batch_outputs):
            for key, values in outputs.items():
                check_finite(values, name)
                _collect(collected[name][key], values)

    joined = {name: _join_batches(collected[name]) for name in methods}
    return {name: method.finish(joined[name]) for name, method in methods.items()}


def _collect(blocks: list[np.ndarray], values: np.ndarray) -> None:
    """Keep few blocks. A small one for each batch would split the memory that the batch has freed, beyond reuse."""
    blocks.append(values)
    while len(blocks) > 1 and len(blocks[-1]) >= len(blocks[-2]):
        blocks[-2:] = [np.concatenate(blocks[-2:])]


def _join_batches(batches_by_key: dict[str, list[np.ndarray]]) -> Outputs:
    """Concatenate each key's batches. They are taken out of the dictionary one key at a time, to free their memory."""
    outputs = {}
    for key in list(batches_by_key):
        outputs[key] = np.concatenate(batches_by_key.pop(key))
    return outputs
