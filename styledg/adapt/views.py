"""One batch through a trained model: plain, restyled and perturbed, each computed once."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from styledg import hooks
from styledg.adapt.banks import Bank
from styledg.data.views import varied
from styledg.models import LAST_STAGE, Classifier
from styledg.runtime import tracing
from styledg.training.stage_cache import EMBEDDING, Output, embedding_of
from styledg.training.style_statistics import style_vector

Stored = Mapping[Any, Callable[[], Tensor]]  # For each cached stage_cache.Output, a function that reads it.
Batch = tuple[Tensor, Stored]  # Pixels, and what the cache holds for them.


@dataclass(frozen=True)
class Restyling:
    """Which stages are restyled, and how strongly."""

    stages: tuple[int, ...]
    strength: float = 1.0
    averaged: bool = False  # The styles come from the bank of the thesis's mode `average`.

    @staticmethod
    def named(style: str, strength: float = 1.0) -> "Restyling":
        """Read a name such as single_1, selective_0_2 or average. Any other name gives a restyling without stages."""
        if style == "average":
            return Restyling((0, 1, 2, 3), strength, averaged=True)
        if re.fullmatch(r"single_[0-3]|selective(_[0-3]){2,4}", style):
            stages = [int(digit) for digit in style.split("_")[1:]]
            is_rising = stages == sorted(set(stages))
            if is_rising:
                return Restyling(tuple(stages), strength)
        return Restyling((), strength)

    def is_constant(self, model: Classifier) -> bool:
        """Whether it gives every image the same embedding.

        A fully restyled last stage pools to the source's mean, unless the network normalises its tokens first or has
        a class token.
        """
        return LAST_STAGE in self.stages and self.strength == 1 and model.family.pools_first

    def before(self, stage: int) -> "Restyling | None":
        """The part that has acted when `stage` starts. Two modes share the network for as long as that is equal."""
        earlier_stages = tuple(earlier for earlier in self.stages if earlier < stage)
        if not earlier_stages:
            return None
        return Restyling(earlier_stages, self.strength, self.averaged)


class Views:
    """Hands out one batch's maps and features. Each is computed when it is first asked for, and kept for all modes."""

    def __init__(self, model: Classifier, bank: Bank | None, pixels: Tensor, stored: Stored | None = None) -> None:
        """`pixels` are (B, H, W, 3) from 0 to 255. `stored` reads what frozen stages gave for them."""
        self.model = model
        self.pixels = pixels
        self._bank = bank
        self._stored = stored or {}
        self._computed = tracing.Memo()

    @property
    def x(self) -> Tensor:
        """The network's input."""
        return self._once("input", lambda: self.model.normalise(self.pixels))

    @property
    def bank(self) -> Bank:
        assert self._bank is not None, "this mode must say that it needs a bank"
        return self._bank

    def _once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Return the value of `key`. The first time, read it from the cache of frozen stages, or else compute it."""
        return self._computed.once(key, self._stored.get(key, compute))

    def output(self, stage: int) -> Tensor:
        """What a stage gives, in the shape of its family."""

        def run_stage() -> Tensor:
            if stage == 0:
                return self.model.stages(self.x, last=0)
            return self.model.stages(self.output(stage - 1), stage, stage)

        return self._once(Output("map", stage), run_stage)

    def plain(self, stage: int) -> Tensor:
        """The map of a stage, (B, C, H, W)."""
        return self.model.to_map(self.output(stage))

    def style(self, stage: int) -> Tensor:
        """The mu and sigma of a stage's map, (B, 2, C)."""
        return self._once(Output("style", stage), lambda: style_vector(self.plain(stage)))

    def features(self) -> Tensor:
        """The plain embeddings, (B, C)."""
        return self._once(EMBEDDING, lambda: self.model.embed(self.output(LAST_STAGE)))

    def varied_features(self, view: str) -> Tensor:
        """The embeddings of the images in another view, such as grey or blurred."""

        def embed_view() -> Tensor:
            pixels = varied(self.pixels, view)
            return Views(self.model, None, pixels).features()

        return self._once(embedding_of(view), embed_view)

    def probs(self, features: Tensor | None = None) -> Tensor:
        """The head's probabilities for `features`, by default for the plain embeddings."""
        if features is None:
            features = self.features()
        return self.model.head(features).softmax(-1)

    def mask(self) -> Tensor:
        """InPer's entropy mask, (B, 1, h, w)."""
        logits = self.model.local_logits(self.output(LAST_STAGE))
        return hooks.entropy_mask(logits)

    def finish(self, x: Tensor, stage: int) -> Tensor:
        """Run the rest of the network with `x` in place of the map of `stage`, and return the embeddings."""
        changed_output = self.model.from_map(x, self.output(stage))
        last_output = self.model.stages(changed_output, stage + 1)
        return self.model.embed(last_output)

    def perturbed_features(self, stage: int, lam: float, patch_ratio: float) -> Tensor:
        """InPer's g'(x): the embeddings after HoPer's perturbation of `stage`."""

        def embed_perturbed() -> Tensor:
            perturbed = hooks.causal_perturbation(self.plain(stage), self.mask(), lam, patch_ratio)
            return self.finish(perturbed, stage)

        return self._once(("perturbed", stage, lam, patch_ratio), embed_perturbed)

    def restyled_features(self, how: Restyling) -> Tensor:
        """Thesis Eq. 16-17: the embeddings after restyling toward each source, (B, sources, C)."""
        if how.is_constant(self.model):
            # Pooling a fully restyled last stage gives the source's mean, so this takes no pass.
            source_means = self._bank_for(how).mean[LAST_STAGE]
            embeddings = self.model.embed(source_means[..., None, None])  # (sources, C)
            batch_size = self.features().shape[0]
            return embeddings.expand(batch_size, -1, -1)

        def embed_toward_each_source() -> Tensor:
            embeddings = []
            for source in range(len(self.bank.domains)):
                last_output = self._output_after_restyling(LAST_STAGE, how, source)
                embeddings.append(self.model.embed(last_output))
            return torch.stack(embeddings, 1)

        return self._once(how, embed_toward_each_source)

    def _bank_for(self, how: Restyling) -> Bank:
        if how.averaged:
            return self._once("averaged", self.bank.averaged)
        return self.bank

    def _output_before_restyling(self, stage: int, earlier: Restyling | None, source: int) -> Tensor:
        """What `stage` gives when only the `earlier` stages are restyled toward `source`."""
        if earlier is None:
            return self.output(stage)

        def run_stage() -> Tensor:
            stage_input = self._output_after_restyling(stage - 1, earlier, source)
            return self.model.stages(stage_input, stage, stage)

        return self._once((stage, earlier, source), run_stage)

    def _output_after_restyling(self, stage: int, how: Restyling, source: int) -> Tensor:
        """What the stage after `stage` gets when `how` restyles toward `source`."""
        earlier = how.before(stage)
        output = self._output_before_restyling(stage, earlier, source)
        if stage not in how.stages:
            return output
        feature_map = self.model.to_map(output)
        if earlier is None:
            # This is the plain map, whose statistics serve every source and mode.
            restyler = self._once(("restyler", stage), partial(hooks.Restyler, feature_map))
        else:
            restyler = hooks.Restyler(feature_map)
        bank = self._bank_for(how)
        restyled = restyler(bank.mean[stage][source], bank.std[stage][source], how.strength)
        return self.model.from_map(restyled, output)
