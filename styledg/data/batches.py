"""From cached pixels to network input: the order of an epoch, and batches on the device, augmented there."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.data.images import Size, sides
from styledg.data.pixel_cache import CachedImage, PixelReader, image_bytes
from styledg.runtime import devices

Item = TypeVar("Item")

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
CROP_ZOOM = 1.125  # Dassl's: 224 out of 252
ZOOM = 0.65  # the share of each side that the zoomed view keeps
GREY_DEVIATION = 56.0
BLUR = 4  # the blurred view has a pixel for so many
RESIDENT_SHARE = 1 / 3  # of the free GPU memory that images may take


class Batches:
    """uint8 images, kept on the GPU when they fit and read from the cache otherwise."""

    def __init__(self, images: Sequence[CachedImage], size: Size, device: torch.device) -> None:
        self.read, self.count, self.size, self.device = PixelReader(images, size), len(images), size, device
        self.resident: Tensor | None = None
        if (
            device.type == "cuda"
            and self.count * image_bytes(size) < RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]
        ):
            self.make_resident()

    def make_resident(self) -> None:
        resident = torch.empty((self.count, *sides(self.size), 3), dtype=torch.uint8, device=self.device)
        for pixels, indices in self(torch.arange(self.count), 256):
            resident[indices] = pixels
        self.resident = resident

    def __call__(self, order: Tensor, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """(pixels (B, H, W, 3), their indices (B,)) on the device. The last batch may be short."""
        for on_host, indices in zip(order.split(batch_size), order.to(self.device).split(batch_size)):
            if self.resident is not None:
                yield self.resident[indices], indices
            else:
                yield to_device(torch.from_numpy(self.read(on_host.tolist())), self.device), indices


def inference_batch_size(size: Size, device: torch.device, precision: str) -> int:
    """On a CPU, small batches keep the maps in cache."""
    at_224 = 64 if device.type != "cpu" else 8 if precision == "fp32" else 20
    return min(max(at_224 * image_bytes(224) // image_bytes(size), 1), 256)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@cache
def _scale_and_shift(device: torch.device, mean: tuple[float, ...], std: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    centre, spread = torch.tensor(mean, device=device), torch.tensor(std, device=device)
    return 1 / (255 * spread), -centre / spread


def normalise(pixels: Tensor, mean: tuple[float, ...] = IMAGENET_MEAN, std: tuple[float, ...] = IMAGENET_STD) -> Tensor:
    """(B, H, W, 3) uint8 to (B, 3, H, W) float32, in the device's layout."""
    tracing = torch.compiler.is_compiling()  # a tracer's tensors are fake, and must not be kept
    constants = _scale_and_shift.__wrapped__ if tracing else _scale_and_shift
    scale, shift = constants(pixels.device, mean, std)
    x = (pixels * scale).add_(shift).permute(0, 3, 1, 2)
    return x if devices.layout(x.device) == torch.channels_last else x.contiguous()


def augment(x: Tensor, flip: float, crop: float) -> Tensor:
    """Flip each image with probability `flip`; with probability `crop`, cut it out of an enlarged copy."""
    count, _, height, width = x.shape
    if crop:
        large = round(height * CROP_ZOOM), round(width * CROP_ZOOM)
        enlarged = F.interpolate(x, large, mode="bilinear").permute(0, 2, 3, 1)
        top, left = torch.randint(large[0] - height + 1, (2, count, 1), device=x.device)
        if width != height:
            left = torch.randint(large[1] - width + 1, (count, 1), device=x.device)
        rows, columns = top + torch.arange(height, device=x.device), left + torch.arange(width, device=x.device)
        cropped = enlarged[torch.arange(count, device=x.device)[:, None, None], rows[:, :, None], columns[:, None]]
        x = torch.where(torch.rand(count, 1, 1, 1, device=x.device) < crop, cropped.permute(0, 3, 1, 2), x)
    if flip:
        x = torch.where(torch.rand(count, 1, 1, 1, device=x.device) < flip, x.flip(3), x)
    return x.contiguous(memory_format=devices.layout(x.device))


def _zoomed(x: Tensor) -> Tensor:
    top, left = (round(side * (1 - ZOOM) / 2) for side in x.shape[2:])
    return F.interpolate(x[..., top : x.shape[2] - top, left : x.shape[3] - left], x.shape[2:], mode="bilinear")


def _grey(x: Tensor) -> Tensor:
    """At one brightness and contrast."""
    centred = x.mean(1, keepdim=True) - x.mean((1, 2, 3), keepdim=True)
    deviation = centred.square().mean((2, 3), keepdim=True).sqrt()
    return (127.5 + GREY_DEVIATION * centred / (deviation + 0.25)).clamp(0, 255).expand_as(x)


def _blurred(x: Tensor) -> Tensor:
    return F.interpolate(F.avg_pool2d(x, BLUR), x.shape[2:], mode="bilinear")


# What differs between two labs' images of one thing: scale, colour and sharpness. On (B, 3, H, W) from 0 to 255.
VARIATIONS = {"zoomed": _zoomed, "grey": _grey, "blurred": _blurred}


def varied(pixels: Tensor, view: str) -> Tensor:
    """(B, H, W, 3) as they are, flipped, or in one of VARIATIONS."""
    if view in VARIATIONS:
        return VARIATIONS[view](pixels.permute(0, 3, 1, 2).float()).permute(0, 2, 3, 1).contiguous()
    return pixels.flip(2) if view == "flipped" else pixels


PER_CLASS = 4  # images of one class that stand together


def _members(groups: Tensor) -> list[Tensor]:
    return list(groups.argsort(stable=True).split(groups.unique(return_counts=True)[1].tolist()))


def _drawn(members: Tensor, count: int) -> Tensor:
    """One shuffle after another, so that none repeats before all have had their turn."""
    return torch.cat([members[torch.randperm(len(members))] for _ in range(-(-count // len(members)))])[:count]


def by_domain(domains: Tensor) -> Tensor:
    """The sources take turns. An epoch keeps its length, so small ones repeat and large ones are cut short."""
    members = _members(domains)
    turns = -(-len(domains) // len(members))
    return torch.stack([_drawn(own, turns) for own in members], 1).flatten()[: len(domains)]


def by_class(labels: Tensor) -> Tensor:
    """Shuffled runs of one class, so that every image has positives in its batch (Hermans et al., 2017)."""
    drawn = [_drawn(own, -(-len(own) // PER_CLASS) * PER_CLASS) for own in _members(labels)]
    runs = torch.cat(drawn).view(-1, PER_CLASS)
    return runs[torch.randperm(len(runs))].flatten()[: len(labels)]


def epoch_order(kind: str, labels: Tensor, domains: Tensor) -> Tensor:
    if kind == "domains":
        return by_domain(domains)
    return by_class(labels.cpu()) if kind == "classes" else torch.randperm(len(labels))


def in_turns(items: Iterable[Item], group: Callable[[Item], Hashable]) -> list[Item]:
    """The first of each group, then the second of each, and so on, so that any start of the list is spread evenly."""
    turns: defaultdict[Hashable, Iterator[int]] = defaultdict(itertools.count)
    return sorted(items, key=lambda item: next(turns[group(item)]))
