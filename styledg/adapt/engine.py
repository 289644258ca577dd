"""A trained model with its bank, ready for test time."""

from collections.abc import Hashable, Iterator, Mapping

from torch import Tensor

from styledg import models
from styledg.adapt.banks import Bank, assemble, exact_mean
from styledg.adapt.profiles import Profile
from styledg.adapt.views import Views
from styledg.data.pixel_cache import CachedImage, digest_of
from styledg.runtime import files
from styledg.runtime.store import OutputCache
from styledg.training.inference import Inference


class Engine(Inference):
    """A checkpoint with what is known of its sources. It turns batches of pixels into `Views`."""

    def __init__(
        self, checkpoint: models.Checkpoint, bank: Bank | None, precision: str, profile: Profile | None = None
    ) -> None:
        super().__init__(checkpoint, precision)
        self.bank = bank
        self.profile = profile

    def forward_pass(self, pixels: Tensor, cache: OutputCache | None) -> Views:
        return Views(self.folded, self.bank, pixels, cache)

    def origins(self) -> dict[Hashable, str]:
        """Restyled features depend on the whole network and on the bank."""
        origins = super().origins()
        styles = [*self.bank.mean, *self.bank.std] if self.bank else []
        origins[Bank] = files.digest([origins[models.LAST_STAGE], [digest_of(style.cpu().numpy()) for style in styles]])
        return origins

    def exact_bank(self, sources: Mapping[str, list[CachedImage]], validation: list[CachedImage]) -> Bank:
        """Of all four stages, for a job that needs a bank which its run folder does not hold."""

        def styles(images: list[CachedImage]) -> Iterator[list[Tensor]]:
            for batch in self.stream(images) if images else ():
                yield self.apply([lambda views: [views.style(stage).cpu() for stage in range(4)]], *batch)[0]

        return assemble({name: exact_mean(styles(images)) for name, images in sources.items()}, styles(validation))
