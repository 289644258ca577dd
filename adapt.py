"""Test-time methods. Each is made afresh for a stream, and called on its batches in turn.

A call takes the batch's `Views` and returns arrays with one row per image: "probs", "uncertainty", and whatever
else is worth saving. No method sees a label.
"""

import copy
import importlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor, nn

import banks
import hooks
import metrics
import models
import modes
import recipes
from modes import Mode
from plumbing import devices, files
from plumbing.errors import UserError
from plumbing.records import Choice, ModeNotes
from prototypes import Prototypes, homeoscore, unit
from views import Restyling, Views

Outputs = dict[str, np.ndarray]
Stream = Callable[[], Iterable[Tensor]]  # gives the uint8 batches, from the start each time


class Engine:
    """A checkpoint and its bank, ready to be looked through."""

    def __init__(self, checkpoint: models.Checkpoint, bank: banks.Bank | None, precision: str) -> None:
        self.trained, self.folded = checkpoint.model, models.for_inference(checkpoint.model)
        self.bank, self.device, self.image_size = bank, checkpoint.model.fc.weight.device, checkpoint.image_size
        self.precision = devices.precision(precision, self.device, training=False)
        if self.precision != "fp32":  # or autocast would cast the weights again for every pass
            for conv in (module for module in self.folded.modules() if isinstance(module, nn.Conv2d)):
                conv.to(devices.DTYPES[self.precision])
        # On a CPU, small batches keep the maps in cache. The counts are for 224 px.
        at_224 = 64 if self.device.type != "cpu" else 8 if self.precision == "fp32" else 20
        self.batch_size = int(np.clip(at_224 * 224**2 // checkpoint.image_size**2, 1, 256))

    def apply(self, methods: Sequence[Callable[[Views], Any]], pixels: Tensor) -> list[Any]:
        """All methods on one uint8 batch, sharing every common prefix of the network."""
        with torch.no_grad(), devices.autocast(self.device, self.precision):
            views = Views(self.folded, self.bank, self.folded.normalise(pixels))
            return [method(views) for method in methods]


def host(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy()


def prediction(probs: np.ndarray, **more: np.ndarray) -> Outputs:
    return {"probs": probs, "uncertainty": metrics.one_minus_top(probs), **more}


def check_finite(probs: np.ndarray, mode: str) -> None:
    if not np.isfinite(probs).all():
        raise UserError(f"{mode} gave probabilities that are not finite. Try --precision fp32, or a lower lr.")


def restyling(style: str, strength: float = 1.0) -> Restyling:
    return Restyling(modes.stages_of(style), strength, averaged=style == "average")


@dataclass
class Method:
    engine: Engine

    def prepare(self, stream: Stream) -> ModeNotes:
        """Look ahead before the first call. What it returns is recorded with the result."""
        return {}

    def __call__(self, views: Views) -> Outputs:
        """This base is the plain prediction."""
        return prediction(host(views.probs()))


@dataclass
class StyleTTA(Method):
    """Thesis section 3.6: the mean of the plain prediction and one restyled toward each source."""

    style: str
    strength: float

    def __call__(self, views: Views) -> Outputs:
        restyled = host(views.probs(views.restyled_features(restyling(self.style, self.strength))))  # (B, sources, K)
        sources = restyled.shape[1]
        outputs = prediction((restyled.sum(1) + host(views.probs())) / (sources + 1), source_probs=restyled)
        return outputs | {"uncertainty": metrics.summed_variance(restyled.swapaxes(0, 1))} if sources > 1 else outputs


@dataclass
class Nearest(Method):
    """Park et al. (2023), thesis Eq. 6-7: restyle to the nearest source, but only an image that is far from all."""

    stage: int
    quantile: float
    strength: float

    def __call__(self, views: Views) -> Outputs:
        x, bank = views.plain(self.stage), views.bank
        distance, source = bank.distances(self.stage, banks.style_vector(x)).min(1)
        far = distance > bank.far_beyond(self.stage, self.quantile)
        shifted = hooks.restyle(x, bank.mean[self.stage][source], bank.std[self.stage][source], self.strength)
        features = views.finish(torch.where(far[:, None, None, None], shifted, x), self.stage)
        return prediction(host(views.probs(features)), distance=host(distance), restyled=host(far) > 0)


@dataclass
class T3A(Method):
    """Iwasawa and Matsuo (2021): prototypes of plain features, with no filter. The other bank methods build on it."""

    capacity: int
    entropy_limit: float | None

    def __post_init__(self) -> None:
        self.prototypes = Prototypes(host(self.engine.trained.fc.weight), self.capacity)

    def __call__(self, views: Views) -> Outputs:
        features = host(views.features())
        return self.classify(features, features, host(views.probs()))

    def classify(
        self, queries: np.ndarray, entries: np.ndarray, pseudo: np.ndarray, stable: np.ndarray | bool = True
    ) -> Outputs:
        """InPer Eq. 10 admits an image only after it is predicted; image by image, the batch size cannot matter."""
        labels, entropies = pseudo.argmax(1), metrics.entropy(pseudo)
        admitted = stable & (entropies <= (np.inf if self.entropy_limit is None else self.entropy_limit))
        probs = np.empty_like(pseudo)
        for image in range(len(queries)):
            probs[image] = self.prototypes.predict(queries[image])
            if admitted[image]:
                self.prototypes.admit(entries[image], labels[image], entropies[image])
        return prediction(probs, pseudo_label=labels, pseudo_entropy=entropies, admitted=admitted)


@dataclass
class HoPer(T3A):
    """InPer section 3.3: prototypes of perturbed features. Without a `threshold`, every image is admitted."""

    stage: int
    lam: float
    patch_ratio: float
    threshold: float | None = None

    def __call__(self, views: Views) -> Outputs:
        perturbed = views.perturbed_features(self.stage, self.lam, self.patch_ratio)
        p, p_perturbed = host(views.probs()), host(views.probs(perturbed))
        score = homeoscore(p, p_perturbed)
        stable = self.threshold is None or (p.argmax(1) == p_perturbed.argmax(1)) & (score < self.threshold)
        return self.classify(host(views.features()), host(perturbed), p_perturbed, stable) | {"homeoscore": score}


@dataclass
class StylePrototypes(T3A):
    """Ours: prototypes of the mean restyled features, admitted when the plain and all restyled views agree.

    With a `threshold` (+hoper), restyling also stands in for HoPer's perturbation in the HomeoScore.
    """

    style: str
    strength: float
    threshold: float | None = None

    def __call__(self, views: Views) -> Outputs:
        features = views.restyled_features(restyling(self.style, self.strength))
        p, restyled, mean = host(views.probs()), host(views.probs(features)), host(features.mean(1))
        score = homeoscore(p, restyled.mean(1))
        stable = (restyled.argmax(2) == p.argmax(1)[:, None]).all(1)
        if self.threshold is not None:
            stable &= score < self.threshold
        return self.classify(mean, mean, restyled.mean(1), stable) | {"homeoscore": score, "source_probs": restyled}


@dataclass
class BatchStatistics(Method):
    """Batch-norm with each test batch's own statistics, on a copy of the model."""

    def __post_init__(self) -> None:
        self.model = copy.deepcopy(self.engine.trained).requires_grad_(False)
        self.model.use_batch_statistics()
        self.norms = self.model.norm_layers()

    def logits(self, x: Tensor) -> Tensor:
        # One image twice has the statistics of one image, which batch-norm refuses on a 1 x 1 map.
        return self.model(x if len(x) > 1 else torch.cat([x, x]))[: len(x)]

    def __call__(self, views: Views) -> Outputs:
        return prediction(host(self.logits(views.x).softmax(1)))


@dataclass
class Tent(BatchStatistics):
    """Wang et al. (2021): predict a batch, then take one Adam step on its entropy over batch-norm's scale and shift."""

    lr: float

    def __post_init__(self) -> None:
        super().__post_init__()
        parameters = [parameter.requires_grad_() for norm in self.norms for parameter in norm.parameters()]
        self.optimizer = torch.optim.Adam(parameters, self.lr)
        self.scaler = devices.gradient_scaler(self.engine.device, self.engine.precision)

    def __call__(self, views: Views) -> Outputs:
        with torch.enable_grad():
            logits = self.logits(views.x)
            loss = self.scaler.scale(hooks.entropy(logits).mean())
        with devices.autocast(self.engine.device, "fp32"):
            self.optimizer.zero_grad()
            loss.backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        return prediction(host(logits.softmax(1)))


@dataclass
class Auto(Method):
    """Ours: the first `probe` images choose a style mode, and give class prototypes if they cover every class.

    After that each image is classified on its own, so the order and the batch size do not matter.
    """

    probe: int
    stage: int
    quantile: float
    far_share: float
    near: str
    far: str
    members: int
    sharpness: float

    def prepare(self, stream: Stream) -> ModeNotes:
        far = self._probe(stream, self._is_far)["far"]
        self.style = self.far if far.mean() > self.far_share else self.near
        seen = self._probe(stream, self._look)
        own = [seen["agreed"] & (seen["probs"].argmax(1) == k) for k in range(seen["probs"].shape[1])]
        counts = [int(rows.sum()) for rows in own]
        # A class with few members loses its images to the others, so a skewed or short stream gets no prototypes.
        covered = min(counts) >= self.members
        self.prototypes = unit(np.stack([seen["features"][rows].sum(0) for rows in own])) if covered else None
        reason = (
            f"{far.mean():.0%} of {len(far)} images lie far from every source's style (limit: {self.far_share:.0%}); "
            f"all views agree on {min(counts)} images of the rarest class (prototypes need {self.members})"
        )
        evidence: Choice = {"probed": len(far), "far_share": float(far.mean()), "agreed_by_class": counts}
        choice = f"{self.style} with prototypes" if covered else self.style
        return {"auto": {"choice": choice, "reason": reason, **evidence}}

    def _probe(self, stream: Stream, look: Callable[[Views], Outputs]) -> Outputs:
        parts, left = [], self.probe
        for pixels in stream():
            parts += self.engine.apply([look], pixels[:left])
            if (left := left - len(pixels)) <= 0:
                break
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

    def _is_far(self, views: Views) -> Outputs:
        distance = views.bank.distances(self.stage, banks.style_vector(views.plain(self.stage))).amin(1)
        return {"far": host(distance) > views.bank.far_beyond(self.stage, self.quantile)}

    def _look(self, views: Views) -> Outputs:
        features = torch.cat([views.features()[:, None], views.restyled_features(restyling(self.style))], 1)
        probs = host(views.probs(features))  # (B, 1 + sources, K)
        agreed = (probs.argmax(2) == probs[:, :1].argmax(2)).all(1)
        return {"features": unit(host(features.mean(1))), "probs": probs.mean(1), "agreed": agreed}

    def __call__(self, views: Views) -> Outputs:
        seen = self._look(views)
        if self.prototypes is None:
            return prediction(seen["probs"])
        return prediction(softmax(self.sharpness * np.einsum("bc,kc->bk", seen["features"], self.prototypes), axis=1))


def _named(kind: modes.Kind) -> Callable[..., Method]:
    module, _, name = kind.method.rpartition(".")
    return globals()[name] if module == __name__ else getattr(importlib.import_module(module), name)


# By kind. A program may add its own, with settings in modes.SETTINGS; those of other modules load when first used.
METHODS = {name: _named(kind) for name, kind in modes.KINDS.items() if kind.method.startswith(f"{__name__}.")}


def method_class(mode: Mode) -> Callable[..., Method]:
    """Checked against the mode's settings."""
    found = METHODS.get(mode.kind) or _named(modes.KINDS[mode.kind])
    recipes.check_fit(found, {"engine": None, **mode.arguments}, f"the mode {mode.name}")
    return found


def build(mode: Mode, engine: Engine) -> Method:
    found = method_class(mode)
    if found is HoPer:
        recipes.review_mask(engine.image_size, "HoPer")
    return found(engine, **mode.arguments)


def stream_order(contents: Sequence[str], seed: int) -> list[int]:
    """A shuffle by the files' digests and the seed: folder names are labels, so they get no say in the order."""
    return sorted(range(len(contents)), key=lambda index: files.digest([seed, contents[index]]))
