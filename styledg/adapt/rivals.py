"""Test-time methods of other papers, to compare with."""

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from styledg import hooks, models
from styledg.adapt.engine import Engine
from styledg.adapt.protocol import Method, Outputs, host, prediction
from styledg.adapt.views import Views
from styledg.hooks import Positive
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
