"""A short code of a picture's fine detail. It knows a copy that was saved again, resized, flipped or turned.

Each bit is the side of a random plane on which the detail lies (Charikar, 2002), so the share of bits in which two
codes differ measures the angle between the two pictures' detail. The picture cannot be drawn again from its code.
"""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 48  # of the small copy whose detail is coded
BITS = 512
COPY_BELOW = 0.21  # the share of differing bits under which two pictures are copies: a correlation of 0.8
CHUNK = 256  # pictures that are compared with all others at once


@cache
def _planes() -> Tensor:
    """NumPy promises that RandomState's numbers never change, so stored codes stay comparable."""
    return torch.from_numpy(np.random.RandomState(0).standard_normal((SIDE * SIDE, BITS))).float()


def _detail(pixels: Tensor) -> Tensor:
    """(B, SIDE, SIDE): each point against its surroundings, at an even contrast, so that outlines do not decide."""

    def surroundings(values: Tensor) -> Tensor:
        return F.avg_pool2d(F.pad(values, [1, 1, 1, 1], mode="replicate"), 3, stride=1)

    grey = pixels.cpu().float().mean(3)[:, None]
    small = F.interpolate(grey, (SIDE, SIDE), mode="bilinear", antialias=True)
    fine = small - surroundings(small)
    return (fine / (surroundings(fine.square()).sqrt() + 0.5))[:, 0]


def _code(detail: Tensor) -> Tensor:
    return torch.from_numpy(np.packbits((detail.flatten(-2) @ _planes() > 0).numpy(), axis=-1))


def upright(pixels: Tensor) -> Tensor:
    """(B, BITS / 8) uint8, from pixels (B, H, W, 3)."""
    return _code(_detail(pixels))


def in_every_position(pixels: Tensor) -> Tensor:
    """(B, 8, BITS / 8): the upright code first, then those of the other quarter turns and of their mirror images."""
    detail = _detail(pixels)
    turns = [detail.rot90(quarters, (1, 2)) for quarters in range(4)]
    return _code(torch.stack([*turns, *(turn.flip(2) for turn in turns)], 1))


def _signs(codes: Tensor) -> Tensor:
    return torch.from_numpy(np.unpackbits(codes.numpy(), axis=-1)).float() * 2 - 1


def are_copies(pictures: Tensor, others: Tensor) -> Tensor:
    """(pictures, others) bool. `pictures` are coded in every position, and `others` upright."""
    other_signs = _signs(others).T
    agreement = [(_signs(chunk) @ other_signs).amax(1) for chunk in pictures.split(CHUNK)]
    return torch.cat(agreement) > BITS * (1 - 2 * COPY_BELOW)


def are_copies_in_pairs(pictures: Tensor, others: Tensor) -> Tensor:
    """(N,) bool, for as many of each."""
    return (_signs(pictures) * _signs(others)[:, None]).sum(2).amax(1) > BITS * (1 - 2 * COPY_BELOW)
