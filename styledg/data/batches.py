"""From cached pixels to network input: the order of an epoch, and batches on the device, augmented there."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.data.decoding.preprocessing import Size, sides
from styledg.data.pixel_cache import CachedImage, PixelReader, image_bytes
from styledg.runtime import devices

Item = TypeVar("Item")

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
CROP_ZOOM = 1.125  # Dassl crops 224 pixels out of 252.
RESIDENT_SHARE = 1 / 3  # the share of the free GPU memory that images may take
PER_CLASS = 4  # how many images of one class stand together in `by_class`


class Batches:
    """uint8 images, kept on the GPU when they fit and read from the cache otherwise."""

    def __init__(self, images: Sequence[CachedImage], size: Size, device: torch.device) -> None:
        self.read = PixelReader(images, size)
        self.count = len(images)
        self.size = size
        self.device = device
        self.resident: Tensor | None = None  # all the images, if they are kept on the device
        if self._fits_on_gpu():
            self.make_resident()

    def _fits_on_gpu(self) -> bool:
        if self.device.type != "cuda":
            return False
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        return self.count * image_bytes(self.size) < RESIDENT_SHARE * free_bytes

    def make_resident(self) -> None:
        """Copy all the images to the device."""
        height, width = sides(self.size)
        resident = torch.empty((self.count, height, width, 3), dtype=torch.uint8, device=self.device)
        for pixels, indices in self(torch.arange(self.count), 256):
            resident[indices] = pixels
        self.resident = resident

    def __call__(self, order: Tensor, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield pixels (B, H, W, 3) and their indices (B,), both on the device. The last batch may be short."""
        host_batches = order.split(batch_size)
        device_batches = order.to(self.device).split(batch_size)
        for host_indices, indices in zip(host_batches, device_batches):
            if self.resident is not None:
                yield self.resident[indices], indices
            else:
                pixels = torch.from_numpy(self.read(host_indices.tolist()))
                yield to_device(pixels, self.device), indices


def inference_batch_size(size: Size, device: torch.device, precision: str) -> int:
    """Scale the batch size for 224 pixels to `size`. On a CPU, small batches keep the feature maps in cache."""
    if device.type != "cpu":
        batch_size_at_224 = 64
    elif precision == "fp32":
        batch_size_at_224 = 8
    else:
        batch_size_at_224 = 20
    scaled = batch_size_at_224 * image_bytes(224) // image_bytes(size)
    return min(max(scaled, 1), 256)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _scale_and_shift(device: torch.device, mean: tuple[float, ...], std: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    """Write (pixels / 255 - mean) / std as pixels * scale + shift."""
    channel_mean = torch.tensor(mean, device=device)
    channel_std = torch.tensor(std, device=device)
    scale = 1 / (255 * channel_std)
    shift = -channel_mean / channel_std
    return scale, shift


_cached_scale_and_shift = cache(_scale_and_shift)


def normalise(pixels: Tensor, mean: tuple[float, ...] = IMAGENET_MEAN, std: tuple[float, ...] = IMAGENET_STD) -> Tensor:
    """Turn (B, H, W, 3) uint8 into (B, 3, H, W) float32, in the device's layout."""
    if torch.compiler.is_compiling():  # A tracer's tensors are fake, and must not be kept.
        scale, shift = _scale_and_shift(pixels.device, mean, std)
    else:
        scale, shift = _cached_scale_and_shift(pixels.device, mean, std)
    x = (pixels * scale).add_(shift).permute(0, 3, 1, 2)
    if devices.layout(x.device) == torch.channels_last:
        return x
    return x.contiguous()


def _random_crops(x: Tensor) -> Tensor:
    """Enlarge each image of (B, 3, H, W), and cut its former size out of it at a random place."""
    count, _, height, width = x.shape
    large_height = round(height * CROP_ZOOM)
    large_width = round(width * CROP_ZOOM)
    enlarged = F.interpolate(x, (large_height, large_width), mode="bilinear").permute(0, 2, 3, 1)
    top, left = torch.randint(large_height - height + 1, (2, count, 1), device=x.device)
    if width != height:  # The one draw above serves both offsets only for a square.
        left = torch.randint(large_width - width + 1, (count, 1), device=x.device)
    images = torch.arange(count, device=x.device)  # (B,)
    rows = top + torch.arange(height, device=x.device)  # (B, H)
    columns = left + torch.arange(width, device=x.device)  # (B, W)
    cropped = enlarged[images[:, None, None], rows[:, :, None], columns[:, None]]  # (B, H, W, 3)
    return cropped.permute(0, 3, 1, 2)


def _replace_at_random(x: Tensor, replacement: Tensor, probability: float) -> Tensor:
    is_replaced = torch.rand(x.shape[0], 1, 1, 1, device=x.device) < probability
    return torch.where(is_replaced, replacement, x)


def augment(x: Tensor, flip: float, crop: float) -> Tensor:
    """Cut each image out of an enlarged copy with probability `crop`, and flip it with probability `flip`."""
    if crop:
        x = _replace_at_random(x, _random_crops(x), crop)
    if flip:
        x = _replace_at_random(x, x.flip(3), flip)
    return x.contiguous(memory_format=devices.layout(x.device))


def _members_by_group(groups: Tensor) -> list[Tensor]:
    """Return the indices of each group's members, given the group of each index."""
    _, sizes = groups.unique(return_counts=True)
    return list(groups.argsort(stable=True).split(sizes.tolist()))


def _draw(members: Tensor, count: int) -> Tensor:
    """Draw from one shuffle after another, so that no member repeats before all have had their turn."""
    rounds = math.ceil(count / len(members))
    shuffles = [members[torch.randperm(len(members))] for _ in range(rounds)]
    return torch.cat(shuffles)[:count]


def by_domain(domains: Tensor) -> Tensor:
    """Let the sources take turns. An epoch keeps its length, so small ones repeat and large ones are cut short."""
    members_by_domain = _members_by_group(domains)
    turns = math.ceil(len(domains) / len(members_by_domain))
    draws = [_draw(members, turns) for members in members_by_domain]
    return torch.stack(draws, 1).flatten()[: len(domains)]


def by_class(labels: Tensor) -> Tensor:
    """Shuffle short runs of one class, so that every image has positives in its batch (Hermans et al., 2017)."""
    draws = []
    for members in _members_by_group(labels):
        run_count = math.ceil(len(members) / PER_CLASS)
        draws.append(_draw(members, run_count * PER_CLASS))
    runs = torch.cat(draws).view(-1, PER_CLASS)
    shuffled = runs[torch.randperm(len(runs))]
    return shuffled.flatten()[: len(labels)]


def epoch_order(kind: str, labels: Tensor, domains: Tensor) -> Tensor:
    """Return the indices of one epoch's images. Any `kind` but domains and classes is a plain shuffle."""
    if kind == "domains":
        return by_domain(domains)
    if kind == "classes":
        return by_class(labels.cpu())
    return torch.randperm(len(labels))


def in_turns(items: Iterable[Item], group: Callable[[Item], Hashable]) -> list[Item]:
    """List the first of each group, then the second of each, and so on, so that any start is spread evenly."""
    turns_taken: Counter[Hashable] = Counter()
    with_turns = []
    for item in items:
        key = group(item)
        with_turns.append((turns_taken[key], item))
        turns_taken[key] += 1
    with_turns.sort(key=lambda pair: pair[0])
    return [item for _, item in with_turns]
