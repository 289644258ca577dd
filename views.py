"""One batch as the test-time methods see it: plain, restyled and perturbed, each computed once and on demand."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import hooks
from banks import Bank, style_vector
from loading.stage_cache import EMBEDDING, Output
from models import LAST_STAGE, Classifier

Stored = Mapping[Any, Callable[[], Tensor]]  # by stage_cache.Output


@dataclass(frozen=True)
class Restyling:
    stages: tuple[int, ...]
    strength: float = 1.0
    averaged: bool = False  # the thesis's `average` bank

    def before(self, stage: int) -> "Restyling | None":
        """The part that has acted when `stage` starts: two modes share the network up to where it differs."""
        earlier = tuple(s for s in self.stages if s < stage)
        return Restyling(earlier, self.strength, self.averaged) if earlier else None


class Views:
    def __init__(
        self, model: Classifier, bank: Bank | None, x: Tensor | Callable[[], Tensor], stored: Stored | None = None
    ) -> None:
        """`x` is the network's input, or makes it if it is needed. `stored` reads what frozen stages gave for it."""
        self.model, self._bank, self._stored = model, bank, stored or {}
        self._input = x if callable(x) else lambda: x
        self._known: dict[Hashable, Any] = {}

    @property
    def x(self) -> Tensor:
        return self._once("input", self._input)

    @property
    def bank(self) -> Bank:
        assert self._bank is not None, "this mode must say that it needs a bank"
        return self._bank

    def _once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = self._stored.get(key, compute)()
        return self._known[key]

    def output(self, stage: int) -> Tensor:
        """What a stage gives, in the shape of its family."""
        if stage == 0:
            return self._once(Output("map", 0), lambda: self.model.stages(self.x, last=0))
        return self._once(Output("map", stage), lambda: self.model.stages(self.output(stage - 1), stage, stage))

    def plain(self, stage: int) -> Tensor:
        """The map of a stage."""
        return self.model.to_map(self.output(stage))

    def style(self, stage: int) -> Tensor:
        """(B, 2, C): the map's mu and sigma."""
        return self._once(Output("style", stage), lambda: style_vector(self.plain(stage)))

    def features(self) -> Tensor:
        return self._once(EMBEDDING, lambda: self.model.embed(self.output(LAST_STAGE)))

    def probs(self, features: Tensor | None = None) -> Tensor:
        return self.model.head(self.features() if features is None else features).softmax(-1)

    def mask(self) -> Tensor:
        return hooks.entropy_mask(self.model.local_logits(self.output(LAST_STAGE)))

    def finish(self, x: Tensor, stage: int) -> Tensor:
        """The embedding, with `x` in place of the map of `stage`."""
        return self.model.embed(self.model.stages(self.model.from_map(x, self.output(stage)), stage + 1))

    def perturbed_features(self, stage: int, lam: float, patch_ratio: float) -> Tensor:
        """HoPer's g'."""
        return self._once(
            ("perturbed", stage, lam, patch_ratio),
            lambda: self.finish(hooks.causal_perturbation(self.plain(stage), self.mask(), lam, patch_ratio), stage),
        )

    def restyled_features(self, how: Restyling) -> Tensor:
        """(B, sources, C). Pooling a fully restyled last stage gives the source's mean, so that takes no pass."""
        embed, sources = self.model.embed, range(len(self.bank.domains))
        if LAST_STAGE in how.stages and how.strength == 1 and self.model.family.pools_first:
            return embed(self._bank_for(how).mean[LAST_STAGE][..., None, None]).expand(self.features().shape[0], -1, -1)
        return self._once(how, lambda: torch.stack([embed(self._after(LAST_STAGE, how, s)) for s in sources], 1))

    def _bank_for(self, how: Restyling) -> Bank:
        return self._once("averaged", self.bank.averaged) if how.averaged else self.bank

    def _output(self, stage: int, how: Restyling | None, source: int) -> Tensor:
        """The output of `stage` under restylings that all lie before it."""
        if how is None:
            return self.output(stage)
        run = self.model.stages
        return self._once((stage, how, source), lambda: run(self._after(stage - 1, how, source), stage, stage))

    def _after(self, stage: int, how: Restyling, source: int) -> Tensor:
        """What the next stage gets."""
        earlier = how.before(stage)
        x = self._output(stage, earlier, source)
        if stage not in how.stages:
            return x
        own = self.model.to_map(x)
        restyler = hooks.Restyler(own) if earlier else self._once(("restyler", stage), lambda: hooks.Restyler(own))
        bank = self._bank_for(how)
        return self.model.from_map(restyler(bank.mean[stage][source], bank.std[stage][source], how.strength), x)
