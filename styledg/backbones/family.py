"""What models.Backbone has to be told of a kind of network."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from styledg.data.batches import IMAGENET_MEAN, IMAGENET_STD
from styledg.runtime.errors import UserError


class Family:
    """A kind of network. It holds no weights: it puts its modules on `net` when it is made.

    The defaults suit a network whose stages give (B, C, H, W) maps and whose embedding is their mean.
    """

    name: str
    width: int  # The length of the embedding.
    parts: dict[int, list[str]]  # For each stage, the names of its modules and bare parameters, in the order of use.
    pooling: Sequence[str] = ()  # The names of those that turn the last stage's output into the embedding.
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    bgr = False  # It takes the colours in OpenCV's order. `mean` and `std` are in the order that it takes.
    pools_first = True  # The embedding depends on the last map through its spatial mean alone.
    foldable = False  # Each batch-norm follows its convolution, and does nothing else.
    uncut: str | None = None  # If the network has no maps, this says why.

    def run(self, net: nn.Module, stage: int, x: Tensor) -> Tensor:
        """Run one stage."""
        for name in self.parts[stage]:
            x = net.get_submodule(name)(x)
        return x

    def to_map(self, x: Tensor) -> Tensor:
        """Show a stage's output as (B, C, H, W)."""
        if self.uncut:
            raise UserError(f"{self.name} has no feature maps: {self.uncut}. Pass another --backbone, method or mode.")
        return x

    def from_map(self, changed: Tensor, x: Tensor) -> Tensor:
        """Return the stage's output `x`, with `changed` in place of its map."""
        return changed

    def embed(self, net: nn.Module, x: Tensor) -> Tensor:
        """Turn the last stage's output into embeddings, (B, width)."""
        return x.float().mean((2, 3))

    def embed_positions(self, net: nn.Module, x: Tensor) -> Tensor:
        """The embedding that each position of the last map would have alone, (B, width, h, w)."""
        rows, columns = x.shape[2:]
        single_positions = x.permute(0, 2, 3, 1).flatten(0, 2)[..., None, None]  # (B * h * w, C, 1, 1)
        embeddings = self.embed(net, single_positions)
        return embeddings.unflatten(0, (-1, rows, columns)).permute(0, 3, 1, 2)

    def thinned(self, x: Tensor, share: float) -> Tensor:
        """A stage's output without a random `share` of each image's patch tokens."""
        raise UserError(f"{self.name} is no ViT, so it cannot train on some of its tokens. Pass --set token_drop=0.")

    def load(self, net: nn.Module, weights: str) -> dict[str, Tensor]:
        """Load pretrained weights strictly, or start afresh for `none`. Returns the head that came with them."""
        raise NotImplementedError

    def dilate(self, net: nn.Module, stage: int, dilation: int) -> None:
        """Trade a stage's stride for dilation, so that its map does not shrink."""
        raise UserError(f"{self.name} cannot be dilated, which DeepLab needs. Pass a ResNet as --backbone.")


class Uncut(Family):
    """A network whose stages we do not know. All of it is the last stage, which gives the embedding."""

    pools_first = False
    uncut = "styledg does not know where the stages of this network end"

    def embed(self, net: nn.Module, x: Tensor) -> Tensor:
        return x.float()


class ResNetShape(NamedTuple):
    depths: tuple[int, ...]  # The number of blocks in each stage.
    first_width: int  # That of stage 0. Each later stage doubles it.
    bottleneck: bool


RESNETS = {
    "resnet18": ResNetShape((2, 2, 2, 2), 64, bottleneck=False),
    "resnet34": ResNetShape((3, 4, 6, 3), 64, bottleneck=False),
    "resnet50": ResNetShape((3, 4, 6, 3), 64, bottleneck=True),
    "resnet101": ResNetShape((3, 4, 23, 3), 64, bottleneck=True),
    "tiny": ResNetShape((1, 1, 1, 1), 16, bottleneck=False),  # This is for the demo, and has no pretrained weights.
}
