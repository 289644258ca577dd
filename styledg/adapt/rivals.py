"""Test-time methods of other papers, to compare with."""

import copy
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from styledg import hooks, models
from styledg.adapt.engine import Engine
from styledg.adapt.protocol import Method, Outputs, host, prediction
from styledg.adapt.views import Views
from styledg.hooks import NotNegative, Positive
from styledg.runtime import devices
from styledg.runtime.errors import UserError
from styledg.runtime.settings import Count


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
        self._admit(views)
        return super().__call__(views)

    def _admit(self, views: Views) -> None:
        """Add the batch to the supports, and keep each class's `capacity` supports of lowest entropy."""
        candidates = torch.cat([self.supports, views.features()])
        logits = views.model.head(candidates)
        surest_first = hooks.entropy(logits).argsort(stable=True)
        pseudo_labels = logits.argmax(1)[surest_first]
        membership = F.one_hot(pseudo_labels, logits.shape[1])  # (candidates, K)
        rank_in_class = (membership.cumsum(0) * membership).sum(1)  # It counts from 1.
        kept = rank_in_class <= self.capacity
        self.supports = candidates[surest_first][kept]
        self.membership = membership[kept].float()

    def frozen(self, views: Views) -> Tensor:
        features = views.features()
        with devices.autocast(features.device, "fp32"):
            class_totals = self.membership.T @ F.normalize(self.supports)  # (K, C)
            prototypes = F.normalize(class_totals)
            return (features @ prototypes.T).softmax(1)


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
        batch_size = len(x)
        if batch_size == 1:
            # Batch-norm refuses a single image on a 1 x 1 map. The same image twice has the same statistics.
            x = torch.cat([x, x])
        return self.model(x)[:batch_size]

    def __call__(self, views: Views) -> Outputs:
        logits = self.logits(views.x)
        return prediction(host(logits.softmax(1)))


def _norm_parameters(model: models.Backbone) -> list[nn.Parameter]:
    """The scale and shift of every norm layer."""
    parameters: list[nn.Parameter] = []
    for norm in model.norm_layers():
        parameters.extend(norm.parameters())
    return parameters


@dataclass
class Tent(BatchStatistics):
    """Wang et al. (2021): predict a batch, then take one Adam step on its entropy over the norms' scale and shift."""

    lr: Positive = 1e-3

    def check(self, model: models.Backbone, name: str) -> None:
        if not _norm_parameters(model):
            raise UserError(f"{model.name} has no batch, layer or group norm for {name} to train. Pass another --mode.")

    def start(self, engine: Engine) -> None:
        super().start(engine)
        parameters = _norm_parameters(self.model)
        for parameter in parameters:
            parameter.requires_grad_()
        self.optimizer = torch.optim.Adam(parameters, self.lr)
        self.scaler = devices.gradient_scaler(engine.device, engine.precision)

    def __call__(self, views: Views) -> Outputs:
        with torch.enable_grad():
            logits = self.logits(views.x)
            mean_entropy = hooks.entropy(logits).mean()
            loss = self.scaler.scale(mean_entropy)
        with devices.autocast(self.engine.device, "fp32"):
            self.optimizer.zero_grad()
            loss.backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        return prediction(host(logits.softmax(1)))


@dataclass
class ReliableEntropy(BatchStatistics):
    """What SAR and DeYO share: SGD on the norms below the last stage, and only for images of low entropy."""

    lr: Positive = 2.5e-4
    margin: Positive = 0.4  # of the largest possible entropy

    def parameters(self, model: models.Backbone) -> list[nn.Parameter]:
        norms = {id(parameter) for parameter in _norm_parameters(model)}
        last_stage = model.stage_parts(models.LAST_STAGE)
        named = model.named_parameters()
        return [value for name, value in named if id(value) in norms and not models.within(name, last_stage)]

    def check(self, model: models.Backbone, name: str) -> None:
        if not self.parameters(model):
            raise UserError(f"{model.name} has no norm below its last stage for {name} to train. Pass another --mode.")

    def start(self, engine: Engine) -> None:
        super().start(engine)
        self.learnt = [parameter.requires_grad_() for parameter in self.parameters(self.model)]
        self.optimizer = torch.optim.SGD(self.learnt, self.lr, momentum=0.9)
        self.largest_entropy = math.log(len(engine.classes))

    def find_gradients(self, loss: Tensor) -> None:
        with devices.autocast(self.engine.device, "fp32"):
            self.optimizer.zero_grad()
            loss.backward()


@dataclass
class SAR(ReliableEntropy):
    """Niu et al. (2023): a sharpness-aware step on the reliable images' entropy, and a reset if the model collapses."""

    radius: Positive = 0.05  # of the step up the gradient, at whose end the sharpness is measured
    reset_below: NotNegative = 0.029  # of the largest possible entropy; the paper's 0.2 for 1,000 classes

    def start(self, engine: Engine) -> None:
        super().start(engine)
        self.recent_entropy: float | None = None

    def __call__(self, views: Views) -> Outputs:
        with torch.enable_grad():
            logits = self.logits(views.x)
            entropy = hooks.entropy(logits)
            reliable = entropy < self.margin * self.largest_entropy
            if reliable.any():
                self.find_gradients(entropy[reliable].mean())
                self.step_from_above(views.x, reliable)
        if self.recent_entropy is not None and self.recent_entropy < self.reset_below * self.largest_entropy:
            self.start(self.engine)
        return prediction(host(logits.softmax(1)))

    def step_from_above(self, x: Tensor, reliable: Tensor) -> None:
        """Climb the gradient, and step from the old place by the gradient up there."""
        before = nn.utils.parameters_to_vector(self.learnt).detach()
        gradient = torch.cat([parameter.grad.flatten() for parameter in self.learnt])  # type: ignore[union-attr]
        nn.utils.vector_to_parameters(before + self.radius * F.normalize(gradient, dim=0), self.learnt)
        entropy = hooks.entropy(self.logits(x))[reliable]
        still_reliable = entropy[entropy < self.margin * self.largest_entropy]
        if len(still_reliable):
            self.find_gradients(still_reliable.mean())
        nn.utils.vector_to_parameters(before, self.learnt)
        if len(still_reliable):
            self.optimizer.step()
            now = float(still_reliable.detach().mean())
            self.recent_entropy = now if self.recent_entropy is None else 0.9 * self.recent_entropy + 0.1 * now


@dataclass
class DeYO(ReliableEntropy):
    """Lee et al. (2024): learn from the sure images whose prediction falls when their patches are shuffled."""

    margin: Positive = 0.5
    least_fall: NotNegative = 0.2  # in the predicted class's probability, which the paper calls PLPD
    weight_margin: Positive = 0.4  # of the largest possible entropy
    patches: Count = 4  # to a side

    def start(self, engine: Engine) -> None:
        super().start(engine)
        self.generator = torch.Generator().manual_seed(0)

    def shuffled(self, x: Tensor) -> Tensor:
        patch = tuple(math.ceil(side / self.patches) for side in x.shape[2:])
        divisible = tuple(self.patches * side for side in patch)
        tiles = F.unfold(F.interpolate(x, divisible, mode="bilinear"), patch, stride=patch)  # (B, pixels, patches)
        order = torch.rand(len(x), 1, self.patches**2, generator=self.generator).argsort(2).to(x.device)
        joined = F.fold(tiles.gather(2, order.expand_as(tiles)), divisible, patch, stride=patch)
        return F.interpolate(joined, x.shape[2:], mode="bilinear")

    def __call__(self, views: Views) -> Outputs:
        with torch.enable_grad():
            logits = self.logits(views.x)
            entropy = hooks.entropy(logits)
        probs = logits.softmax(1)
        sure = (entropy < self.margin * self.largest_entropy).nonzero()[:, 0]
        if len(sure):
            top = probs[sure].max(1, keepdim=True)
            fall = (top.values - self.logits(self.shuffled(views.x[sure])).softmax(1).gather(1, top.indices))[:, 0]
            weights = (self.weight_margin * self.largest_entropy - entropy[sure]).exp() + fall.exp()
            by_shape = fall > self.least_fall
            if by_shape.any():
                with torch.enable_grad():
                    self.find_gradients((weights * entropy[sure])[by_shape].mean())
                self.optimizer.step()
        return prediction(host(probs))


@dataclass
class LAME(Method):
    """Boudiaf et al. (2022): change no weight, but pull each prediction toward its neighbours' in the batch."""

    neighbours: Count = 5
    steps: Count = 100
    batch_size: Count = 64

    adapts = True

    def __call__(self, views: Views) -> Outputs:
        features = views.features()
        with devices.autocast(self.engine.device, "fp32"):
            directions = F.normalize(features)
            cosines = (directions @ directions.T).fill_diagonal_(-torch.inf)
            nearest = cosines.topk(min(self.neighbours, len(cosines) - 1), dim=1).indices
            affinity = torch.zeros_like(cosines).scatter(1, nearest, 1.0)
            probs = views.probs()
            own = (probs + 1e-10).log()
            for _ in range(self.steps):
                probs = (own + affinity @ probs).softmax(1)
        return prediction(host(probs))
