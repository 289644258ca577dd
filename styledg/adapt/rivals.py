"""Test-time methods of other papers, to compare with."""

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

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
