"""A trained model at test time, and one batch through it: plain, restyled and perturbed, each computed once."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from styledg import hooks
from styledg.adapt.banks import Bank
from styledg.data.batches import varied
from styledg.models import LAST_STAGE, Classifier
from styledg.training.stage_cache import EMBEDDING, Output, embedding_of
from styledg.training.style_statistics import style_vector

Stored = Mapping[Any, Callable[[], Tensor]]  # by frozen.Output
Batch = tuple[Tensor, Stored]  # pixels, and what is known of them


@dataclass(frozen=True)
class Restyling:
    stages: tuple[int, ...]
    strength: float = 1.0
    averaged: bool = False  # the thesis's `average` bank

    @staticmethod
    def named(style: str, strength: float = 1.0) -> "Restyling":
        """Without stages, for what names no style."""
        stages = (
            tuple(map(int, style.split("_")[1:])) if re.fullmatch(r"single_[0-3]|selective(_[0-3]){2,4}", style) else ()
        )
        stages = (0, 1, 2, 3) if style == "average" else stages if list(stages) == sorted(set(stages)) else ()
        return Restyling(stages, strength, style == "average")

    def is_constant(self, model: Classifier) -> bool:
        """A fully restyled last stage pools to the source's mean, unless tokens are normalised or ride along."""
        return LAST_STAGE in self.stages and self.strength == 1 and model.family.pools_first

    def before(self, stage: int) -> "Restyling | None":
        """The part that has acted when `stage` starts: two modes share the network up to where it differs."""
        earlier = tuple(s for s in self.stages if s < stage)
        return Restyling(earlier, self.strength, self.averaged) if earlier else None


class Views:
    def __init__(self, model: Classifier, bank: Bank | None, pixels: Tensor, stored: Stored | None = None) -> None:
        """`pixels` are (B, H, W, 3) from 0 to 255. `stored` reads what frozen stages gave for them."""
        self.model, self.pixels, self._bank, self._stored = model, pixels, bank, stored or {}
        self._known: dict[Hashable, Any] = {}

    @property
    def x(self) -> Tensor:
        return self._once("input", lambda: self.model.normalise(self.pixels))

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

    def varied_features(self, view: str) -> Tensor:
        return self._once(embedding_of(view), lambda: Views(self.model, None, varied(self.pixels, view)).features())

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
        if how.is_constant(self.model):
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
