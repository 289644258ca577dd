"""What models.Backbone has to be told of a kind of network."""

from collections.abc import Sequence

from torch import Tensor, nn

from styledg.data.batches import IMAGENET_MEAN, IMAGENET_STD
from styledg.runtime import devices
from styledg.runtime.errors import UserError


class Family:
    """Holds no weights: it puts its modules on `net` when it is made, and is handed `net` to use them.

    The defaults suit a network whose stages give (B, C, H, W) maps and whose embedding is their mean.
    """

    name: str
    width: int  # of the embedding
    parts: dict[int, list[str]]  # by stage, the names of its modules and bare parameters, in the order of use
    pooling: Sequence[str] = ()  # those that turn the last stage's output into the embedding
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    pools_first = True  # the embedding depends on the last map through its spatial mean alone
    foldable = False  # each batch-norm follows its convolution, and does nothing else
    uncut: str | None = None  # why there are no maps, if there are none

    def run(self, net: nn.Module, stage: int, x: Tensor) -> Tensor:
        for name in self.parts[stage]:
            x = net.get_submodule(name)(x)
        return x

    def to_map(self, x: Tensor) -> Tensor:
        return x

    def from_map(self, changed: Tensor, x: Tensor) -> Tensor:
        return changed

    def laid_out(self, x: Tensor) -> Tensor:
        """A stage's output that was read from disk, in the memory order that the stage gives."""
        return x.contiguous(memory_format=devices.layout(x.device)) if x.ndim == 4 else x

    def embed(self, net: nn.Module, x: Tensor) -> Tensor:
        return x.float().mean((2, 3))

    def embed_positions(self, net: nn.Module, x: Tensor) -> Tensor:
        """(B, width, h, w): the embedding that each position of the last map would have alone."""
        alone = x.permute(0, 2, 3, 1).flatten(0, 2)[..., None, None]
        return self.embed(net, alone).unflatten(0, (-1, *x.shape[2:])).permute(0, 3, 1, 2)

    def thinned(self, x: Tensor, share: float) -> Tensor:
        """A stage's output without a random `share` of each image's patch tokens."""
        raise UserError(f"{self.name} is no ViT, so it cannot train on some of its tokens. Pass --set token_drop=0.")

    def load(self, net: nn.Module, weights: str) -> dict[str, Tensor]:
        """Pretrained weights, strictly, or a fresh start for `none`. Returns those of their own head."""
        raise NotImplementedError

    def dilate(self, net: nn.Module, stage: int, dilation: int) -> None:
        raise UserError(f"{self.name} cannot be dilated, which DeepLab needs. Pass a ResNet as --backbone.")


# Name: (blocks per stage, width of stage 0, bottleneck blocks)
RESNETS = {
    "resnet18": ((2, 2, 2, 2), 64, False),
    "resnet34": ((3, 4, 6, 3), 64, False),
    "resnet50": ((3, 4, 6, 3), 64, True),
    "resnet101": ((3, 4, 23, 3), 64, True),
    "tiny": ((1, 1, 1, 1), 16, False),  # for the demo; no pretrained weights exist
}
