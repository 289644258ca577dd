"""Test-time methods. Each is made afresh for a stream, and called on its batches in turn.

A call takes the batch's `Views` and returns arrays with one row per image: "probs", "uncertainty", and whatever
else is worth saving. No method sees a label.
"""

import copy
import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import softmax
from torch import Tensor, nn
from tqdm import tqdm

import banks
import hooks
import metrics
import models
import modes
import recipes
from adaptation.evidence import Profile
from backbones import fused
from loading.batches import Batches, inference_batch_size
from loading.image_cache import CachedImage
from loading.new_images import stream_order as stream_order
from loading.stage_cache import StageCache, shared_outputs
from modes import Mode
from plumbing import devices
from plumbing.errors import UserError
from plumbing.records import Choice, ModeNotes
from prototypes import Prototypes, homeoscore, unit
from views import Restyling, Stored, Views

Outputs = dict[str, np.ndarray]
Stream = Callable[[], Iterable[Tensor]]  # gives the uint8 batches, from the start each time


class Engine:
    """A checkpoint and its bank, ready to be looked through."""

    def __init__(
        self, checkpoint: models.Checkpoint, bank: banks.Bank | None, precision: str, profile: Profile | None = None
    ) -> None:
        self.classes, self.profile = checkpoint.classes, profile
        self.trained, self.folded = checkpoint.model, models.for_inference(checkpoint.model)
        self.bank, self.device, self.image_size = bank, checkpoint.model.fc.weight.device, checkpoint.image_size
        self.precision = devices.precision(precision, self.device, training=False)
        if self.precision != "fp32":  # or autocast would cast the weights again for every pass
            for conv in (module for module in self.folded.modules() if isinstance(module, nn.Conv2d)):
                conv.to(devices.DTYPES[self.precision])
        elif self.device.type == "cpu" and self.folded.family.foldable:
            fused.fuse(self.folded)
        self.batch_size = inference_batch_size(self.image_size, self.device, self.precision)
        self.cached_up_to = checkpoint.cached_up_to

    def frozen_outputs(self, images: Sequence[CachedImage]) -> Callable[[Tensor], Stored]:
        """Fills the cache of the frozen stages, if the model shares one. The result reads it for rows of `images`."""
        if self.cached_up_to is None:
            return lambda rows: {}
        cache = StageCache(self.trained, images[0], self.image_size, self.precision)
        ready = cache.fill(shared_outputs(self.trained, self.cached_up_to), images)

        def stored(rows: Tensor) -> Stored:
            batch = [images[row] for row in rows.tolist()]
            return {output: partial(cache.read, output, batch) for output in ready}

        return stored

    def apply(
        self, methods: Sequence[Callable[[Views], Any]], pixels: Tensor, stored: Stored | None = None
    ) -> list[Any]:
        """All methods on one uint8 batch, sharing every common prefix of the network."""
        with torch.no_grad(), devices.autocast(self.device, self.precision):
            views = Views(self.folded, self.bank, partial(self.folded.normalise, pixels), stored)
            return [method(views) for method in methods]

    def sweep(
        self, look: Callable[[Views], Any], images: Sequence[CachedImage], order: Tensor, batch_size: int, name: str
    ) -> Iterator[Any]:
        """What `look` gives for each batch of cached images."""
        stored, batches = self.frozen_outputs(images), Batches(images, self.image_size, self.device)
        stream = zip(batches(order, batch_size), order.split(batch_size))
        for (pixels, _), rows in tqdm(stream, name, -(-len(order) // batch_size), leave=False, disable=None):
            yield self.apply([look], pixels, stored(rows))[0]


def host(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy()


def prediction(probs: np.ndarray, **more: np.ndarray) -> Outputs:
    return {"probs": probs, "uncertainty": metrics.one_minus_top(probs), **more}


def check_finite(probs: np.ndarray, mode: str) -> None:
    if not np.isfinite(probs).all():
        raise UserError(f"{mode} gave probabilities that are not finite. Try --precision fp32, or a lower lr.")


def is_constant(mode: Mode, model: models.Backbone) -> bool:
    """A fully restyled last stage pools to the source's mean, unless tokens are normalised or ride along."""
    return mode.constant and model.family.pools_first


def restyling(style: str, strength: float = 1.0) -> Restyling:
    return Restyling(modes.stages_of(style), strength, averaged=style == "average")


@dataclass
class Method:
    engine: Engine

    @classmethod
    def check(cls, model: models.Backbone, mode: Mode) -> None:
        """Refuse a model on which the mode has no meaning."""
        if mode.needs_bank or "stage" in mode.settings:
            model.need_maps(mode.name, "Pass a --mode that needs none, such as plain, t3a or tent.")

    def prepare(self, stream: Stream) -> ModeNotes:
        """Look ahead before the first call. What it returns is recorded with the result."""
        return {}

    def __call__(self, views: Views) -> Outputs:
        """This base is the plain prediction."""
        return prediction(host(views.probs()))

    def frozen(self, views: Views) -> Tensor:
        """For export: the probabilities by torch alone, with whatever has been adapted so far held fixed."""
        return views.probs()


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

    def frozen(self, views: Views) -> Tensor:
        restyled = views.probs(views.restyled_features(restyling(self.style, self.strength)))
        return torch.cat([views.probs()[:, None], restyled], 1).mean(1)


@dataclass
class Nearest(Method):
    """Park et al. (2023), thesis Eq. 6-7: restyle to the nearest source, but only an image that is far from all."""

    stage: int
    quantile: float
    strength: float

    def __call__(self, views: Views) -> Outputs:
        x, bank = views.plain(self.stage), views.bank
        distance, source = bank.distances(self.stage, views.style(self.stage)).min(1)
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

    def query(self, views: Views) -> Tensor:
        return views.features()

    def frozen(self, views: Views) -> Tensor:
        query = F.normalize(self.query(views), dim=1)
        return (query @ query.new_tensor(self.prototypes.directions).T).softmax(1)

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

    def query(self, views: Views) -> Tensor:
        return views.restyled_features(restyling(self.style, self.strength)).mean(1)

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

    @classmethod
    def check(cls, model: models.Backbone, mode: Mode) -> None:
        if not model.has_batch_norm():
            raise UserError(f"{model.name} has no batch-norm, so bn would equal plain. Pass --mode tent or plain.")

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
    """Wang et al. (2021): predict a batch, then take one Adam step on its entropy over the norms' scale and shift."""

    lr: float

    @classmethod
    def check(cls, model: models.Backbone, mode: Mode) -> None:
        if not any(list(norm.parameters()) for norm in model.norm_layers()):
            raise UserError(f"{model.name} has no batch, layer or group norm for tent to train. Pass another --mode.")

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
    """auto_v1: the first `probe` images choose a style mode, and give class prototypes if they cover every class.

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
        distance = views.bank.distances(self.stage, views.style(self.stage)).amin(1)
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


def _named(kind: modes.Kind) -> type[Method]:
    module, _, name = kind.method.rpartition(".")
    return globals()[name] if module == __name__ else getattr(importlib.import_module(module), name)


# By kind. A program may add its own, with settings in modes.SETTINGS; those of other modules load when first used.
METHODS = {name: _named(kind) for name, kind in modes.KINDS.items() if kind.method.startswith(f"{__name__}.")}


def method_class(mode: Mode) -> type[Method]:
    """Checked against the mode's settings."""
    found = METHODS.get(mode.kind) or _named(modes.KINDS[mode.kind])
    recipes.check_fit(found, {"engine": None, **mode.arguments}, f"the mode {mode.name}")
    return found


def build(mode: Mode, engine: Engine) -> Method:
    found = method_class(mode)
    found.check(engine.trained, mode)
    if found is HoPer and engine.trained.name in recipes.BACKBONES:
        recipes.review_mask(engine.image_size, "HoPer")
    return found(engine, **mode.arguments)
