"""The one protocol of the test-time modes, and the driver that runs them over a stream."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Annotated, ClassVar, Literal

import numpy as np
from torch import Tensor

from styledg import models
from styledg.adapt import metrics
from styledg.adapt.engine import Engine
from styledg.adapt.views import Batch, Views
from styledg.runtime.errors import UserError
from styledg.runtime.runs import Record

Outputs = dict[str, np.ndarray]  # a row for each image: "probs", "uncertainty", and whatever else is worth saving
Stage = Literal[0, 1, 2, 3]
Limit = Annotated[float | None, lambda value: value is None or value >= 0, "none, or a number from 0 up"]


def host(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy()


def prediction(probs: np.ndarray, **more: np.ndarray) -> Outputs:
    return {"probs": probs, "uncertainty": metrics.one_minus_top(probs), **more}


def check_finite(values: np.ndarray, mode: str) -> None:
    if not np.isfinite(values).all():
        raise UserError(f"{mode} gave values that are not finite. Try --precision fp32, or a lower lr.")


class Method:
    """Started afresh for a stream, called on its batches in turn, then finished. This base is the plain prediction."""

    needs_bank: ClassVar[bool] = False
    needs_maps: ClassVar[bool] = False
    needs_profile: ClassVar[bool] = False
    reads_views: ClassVar[bool] = False  # those that the checkpoint averages
    adapts: ClassVar[bool] = False  # an image's answer depends on the others of its site

    @property
    def deepest(self) -> int:
        """The last stage whose styles it reads in the bank."""
        return 0

    def check(self, model: models.Backbone, name: str) -> None:
        """Refuse a model on which the method has no meaning."""
        if self.needs_maps:
            model.need_maps(name, "Pass a --mode that needs none, such as plain, t3a or tent.")

    def start(self, engine: Engine) -> None:
        if engine.bank and self.deepest >= len(engine.bank.mean):
            raise UserError("this run's bank ends before stage 3. Run extract_stats.py with --last-stage --overwrite.")
        self.engine = engine
        self.notes: Record = {}  # saved with the result

    def __call__(self, views: Views) -> Outputs:
        return prediction(host(self.frozen(views)))

    def finish(self, outputs: Outputs) -> Outputs:
        """Gets all that the calls gave. A method that is fitted to a whole site classifies only here."""
        return outputs

    def frozen(self, views: Views) -> Tensor:
        """The probabilities by torch alone, with whatever has been adapted so far held fixed."""
        return views.probs()


def drive(engine: Engine, methods: Mapping[str, Method], batches: Iterable[Batch]) -> dict[str, Outputs]:
    """Each method's outputs in the order of the stream. They share one pass, and every common prefix of the network."""
    parts: dict[str, dict[str, list[np.ndarray]]] = {name: defaultdict(list) for name in methods}
    for method in methods.values():
        method.start(engine)
    for pixels, stored in batches:
        for name, outputs in zip(methods, engine.apply(list(methods.values()), pixels, stored)):
            for key, values in outputs.items():
                check_finite(values, name)
                parts[name][key].append(values)
    joined = {name: {key: np.concatenate(own.pop(key)) for key in list(own)} for name, own in parts.items()}
    return {name: methods[name].finish(outputs) for name, outputs in joined.items()}
