"""One batch through a trained model: plain, restyled and perturbed, each computed once."""

import re
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from styledg import hooks
from styledg.adapt.banks import Bank
from styledg.models import LAST_STAGE, Classifier
from styledg.runtime.store import OutputCache
from styledg.training.inference import ForwardPass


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


class Views(ForwardPass):
    """Adds the papers' changed features to a batch's plain ones. Each is computed once, and kept for all modes."""

    def __init__(self, model: Classifier, bank: Bank | None, pixels: Tensor, cache: OutputCache | None = None) -> None:
        super().__init__(model, pixels, cache)
        self._bank = bank

    @property
    def bank(self) -> Bank:
        assert self._bank is not None, "this mode must say that it needs a bank"
        return self._bank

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

        return self._computed.once(("perturbed", stage, lam, patch_ratio), embed_perturbed)

    def restyled_features(self, how: Restyling) -> Tensor:
        """Thesis Eq. 16-17: the embeddings after restyling toward each source, (B, sources, C)."""
        if how.is_constant(self.model):
            # Pooling a fully restyled last stage gives the source's mean, so this takes no pass.
            source_means = self._bank_for(how).mean[LAST_STAGE]
            embeddings = self.model.embed(source_means[..., None, None])  # (sources, C)
            batch_size = self.features().shape[0]
            return embeddings.expand(batch_size, -1, -1)

        def embed_toward_each_source(views: Views) -> Tensor:
            embeddings = []
            for source in range(len(self.bank.domains)):
                last_output = views._output_after_restyling(LAST_STAGE, how, source)
                embeddings.append(self.model.embed(last_output))
            return torch.stack(embeddings, 1)

        return self._cached(str(how), Bank, embed_toward_each_source)

    def _bank_for(self, how: Restyling) -> Bank:
        if how.averaged:
            return self._computed.once("averaged", self.bank.averaged)
        return self.bank

    def _output_before_restyling(self, stage: int, earlier: Restyling | None, source: int) -> Tensor:
        """What `stage` gives when only the `earlier` stages are restyled toward `source`."""
        if earlier is None:
            return self.output(stage)

        def run_stage() -> Tensor:
            stage_input = self._output_after_restyling(stage - 1, earlier, source)
            return self.model.stages(stage_input, stage, stage)

        return self._computed.once((stage, earlier, source), run_stage)

    def _output_after_restyling(self, stage: int, how: Restyling, source: int) -> Tensor:
        """What the stage after `stage` gets when `how` restyles toward `source`."""
        earlier = how.before(stage)
        output = self._output_before_restyling(stage, earlier, source)
        if stage not in how.stages:
            return output
        feature_map = self.model.to_map(output)
        if earlier is None:
            # This is the plain map, whose statistics serve every source and mode.
            restyler = self._computed.once(("restyler", stage), partial(hooks.Restyler, feature_map))
        else:
            restyler = hooks.Restyler(feature_map)
        bank = self._bank_for(how)
        restyled = restyler(bank.mean[stage][source], bank.std[stage][source], how.strength)
        return self.model.from_map(restyled, output)
