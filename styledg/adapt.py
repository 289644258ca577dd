"""The test-time methods, their one protocol, and the driver that runs them over a stream.

A method is a dataclass whose fields are its settings, and a line in MODES. No method sees a label.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from styledg import devices, hooks, metrics, models
from styledg.errors import UserError
from styledg.hooks import NotNegative, Positive, Ratio, Share
from styledg.runs import Record
from styledg.settings import Count
from styledg.views import Batch, Engine, Restyling, Views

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


@dataclass
class Restyles(Method):
    """What the modes share whose name starts with a style, such as single_1."""

    strength: Share = 1.0  # 1: the source's statistics; 0: the image's own

    needs_bank = needs_maps = True
    style = ""  # from the name

    @property
    def how(self) -> Restyling:
        return Restyling.named(self.style, self.strength)

    @property
    def deepest(self) -> int:
        return max(self.how.stages)


@dataclass
class StyleTTA(Restyles):
    """Thesis section 3.6: the mean of the plain prediction and one restyled toward each source."""

    def __call__(self, views: Views) -> Outputs:
        restyled = host(views.probs(views.restyled_features(self.how)))  # (B, sources, K)
        sources = restyled.shape[1]
        outputs = prediction((restyled.sum(1) + host(views.probs())) / (sources + 1), source_probs=restyled)
        return outputs | {"uncertainty": metrics.summed_variance(restyled.swapaxes(0, 1))} if sources > 1 else outputs

    def frozen(self, views: Views) -> Tensor:
        return torch.cat([views.probs()[:, None], views.probs(views.restyled_features(self.how))], 1).mean(1)


@dataclass
class Nearest(Method):
    """Park et al. (2023), thesis Eq. 6-7: restyle to the nearest source, but only an image that is far from all."""

    strength: Share = 1.0
    stage: Stage = 1
    quantile: Share = 0.95  # an image is far if its style is farther than this share of source validation

    needs_bank = needs_maps = True

    @property
    def deepest(self) -> int:
        return self.stage

    def __call__(self, views: Views) -> Outputs:
        x, bank = views.plain(self.stage), views.bank
        distance, source = bank.distances(self.stage, views.style(self.stage)).min(1)
        far = distance > bank.far_beyond(self.stage, self.quantile)
        shifted = hooks.restyle(x, bank.mean[self.stage][source], bank.std[self.stage][source], self.strength)
        features = views.finish(torch.where(far[:, None, None, None], shifted, x), self.stage)
        return prediction(host(views.probs(features)), distance=host(distance), restyled=host(far) > 0)


def homeoscore(p: np.ndarray, perturbed: np.ndarray) -> np.ndarray:
    """InPer Eq. 9: the Euclidean distance between the two predictions of each image."""
    return np.linalg.norm(p - perturbed, axis=-1)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


class Prototypes:
    """The memory bank behind HoPer and T3A. Its size is fixed, however long the stream."""

    def __init__(self, head: np.ndarray, capacity: int) -> None:
        """Each class starts from its row of `head` (K, C), which is the first to go once the class is full."""
        self.capacity = capacity
        self.totals = unit(head.astype(np.float64))
        self.directions = self.totals.copy()  # of the class means, which is all that a cosine needs
        self.entries = [[(np.inf, row.copy())] for row in self.totals]  # per class: (entropy, unit vector)

    def predict(self, features: np.ndarray) -> np.ndarray:
        """InPer Eq. 11: the softmax of one image's cosines to the class means."""
        scores = np.exp(np.einsum("kc,c->k", self.directions, unit(features.astype(np.float64))))
        return scores / scores.sum()

    def admit(self, features: np.ndarray, label: int, entropy: float) -> None:
        """InPer Eq. 10, for an image that passed the filter. A full class gives up its entry of highest entropy."""
        entries = self.entries[label]
        entries.append((entropy, unit(features.astype(np.float64))))
        self.totals[label] += entries[-1][1]
        if len(entries) > self.capacity:
            worst = max(range(len(entries)), key=lambda index: (entries[index][0], index))
            self.totals[label] -= entries.pop(worst)[1]
        self.directions[label] = unit(self.totals[label])


@dataclass
class T3A(Method):
    """T3A on HoPer's bank: prototypes of plain features, with no filter. The other bank methods build on it."""

    capacity: Count = 100  # entries per class, those of lowest entropy
    entropy_limit: Limit = None  # InPer's beta, in nats: entries above it are not admitted

    adapts = True

    def start(self, engine: Engine) -> None:
        super().start(engine)
        self.prototypes = Prototypes(host(engine.trained.fc.weight), self.capacity)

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
class UnfilteredHoPer(T3A):
    """InPer section 3.3: prototypes of perturbed features. Every image is admitted."""

    stage: Stage = 0
    lam: Share = 0.5
    patch_ratio: Ratio = 0.25

    needs_maps = True

    def start(self, engine: Engine) -> None:
        super().start(engine)
        engine.trained.review_mask(engine.image_size, "HoPer")

    def stable(self, agreed: np.ndarray, score: np.ndarray) -> np.ndarray | bool:
        return True

    def __call__(self, views: Views) -> Outputs:
        perturbed = views.perturbed_features(self.stage, self.lam, self.patch_ratio)
        p, p_perturbed = host(views.probs()), host(views.probs(perturbed))
        stable = self.stable(p.argmax(1) == p_perturbed.argmax(1), score := homeoscore(p, p_perturbed))
        return self.classify(host(views.features()), host(perturbed), p_perturbed, stable) | {"homeoscore": score}


@dataclass
class HoPer(UnfilteredHoPer):
    threshold: NotNegative = 0.2  # on the HomeoScore: InPer's alpha

    def stable(self, agreed: np.ndarray, score: np.ndarray) -> np.ndarray:
        return agreed & (score < self.threshold)


@dataclass
class StyleT3A(T3A, Restyles):
    """Ours: prototypes of the mean restyled features, admitted when the plain and all restyled views agree."""

    def query(self, views: Views) -> Tensor:
        return views.restyled_features(self.how).mean(1)

    def stable(self, agreed: np.ndarray, score: np.ndarray) -> np.ndarray:
        return agreed

    def __call__(self, views: Views) -> Outputs:
        features = views.restyled_features(self.how)
        p, restyled, mean = host(views.probs()), host(views.probs(features)), host(features.mean(1))
        score = homeoscore(p, restyled.mean(1))
        stable = self.stable((restyled.argmax(2) == p.argmax(1)[:, None]).all(1), score)
        return self.classify(mean, mean, restyled.mean(1), stable) | {"homeoscore": score, "source_probs": restyled}


@dataclass
class StyleHoPer(StyleT3A):
    """Restyling stands in for HoPer's perturbation in the HomeoScore."""

    threshold: NotNegative = 0.2

    def stable(self, agreed: np.ndarray, score: np.ndarray) -> np.ndarray:
        return agreed & (score < self.threshold)


@dataclass
class OriginalT3A(Method):
    """Iwasawa and Matsuo (2021): a batch joins the supports before it is predicted, and the head's rows compete too."""

    capacity: Count = 100
    batch_size: Count = 64

    adapts = True

    def start(self, engine: Engine) -> None:
        super().start(engine)
        self.supports = engine.trained.fc.weight.detach()

    def __call__(self, views: Views) -> Outputs:
        logits = views.model.head(supports := torch.cat([self.supports, views.features()]))
        order = hooks.entropy(logits).argsort(stable=True)
        member = F.one_hot(logits.argmax(1)[order], logits.shape[1])
        kept = (member.cumsum(0) * member).sum(1) <= self.capacity
        self.supports, self.member = supports[order][kept], member[kept].float()
        return super().__call__(views)

    def frozen(self, views: Views) -> Tensor:
        features = views.features()
        with devices.autocast(features.device, "fp32"):
            return (features @ F.normalize(self.member.T @ F.normalize(self.supports)).T).softmax(1)


@dataclass
class BatchStatistics(Method):
    """Batch-norm with each test batch's own statistics, on a copy of the model."""

    batch_size: Count = 64

    adapts = True

    def check(self, model: models.Backbone, name: str) -> None:
        if not model.has_batch_norm():
            raise UserError(f"{model.name} has no batch-norm, so {name} would equal plain. Pass --mode tent or plain.")

    def start(self, engine: Engine) -> None:
        super().start(engine)
        self.model = copy.deepcopy(engine.trained).requires_grad_(False)
        self.model.use_batch_statistics()

    def logits(self, x: Tensor) -> Tensor:
        # One image twice has the statistics of one image, which batch-norm refuses on a 1 x 1 map.
        return self.model(x if len(x) > 1 else torch.cat([x, x]))[: len(x)]

    def __call__(self, views: Views) -> Outputs:
        return prediction(host(self.logits(views.x).softmax(1)))


@dataclass
class Tent(BatchStatistics):
    """Wang et al. (2021): predict a batch, then take one Adam step on its entropy over the norms' scale and shift."""

    lr: Positive = 1e-3

    def check(self, model: models.Backbone, name: str) -> None:
        if not any(list(norm.parameters()) for norm in model.norm_layers()):
            raise UserError(f"{model.name} has no batch, layer or group norm for {name} to train. Pass another --mode.")

    def start(self, engine: Engine) -> None:
        super().start(engine)
        parameters = [value.requires_grad_() for norm in self.model.norm_layers() for value in norm.parameters()]
        self.optimizer = torch.optim.Adam(parameters, self.lr)
        self.scaler = devices.gradient_scaler(engine.device, engine.precision)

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


# By the name that --mode takes, in the order of the report. "style" stands for any style. auto.py adds its own.
MODES: dict[str, type[Method]] = {
    "plain": Method,
    "style": StyleTTA,
    "nearest": Nearest,
    "bn": BatchStatistics,
    "tent": Tent,
    "t3a": T3A,
    "t3a_original": OriginalT3A,
    "hoper_unfiltered": UnfilteredHoPer,
    "hoper": HoPer,
    "style+hoper": StyleHoPer,
    "style+t3a": StyleT3A,
}
