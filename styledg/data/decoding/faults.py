"""Frames that show nothing, as a failed camera or scanner gives them."""

import torch
from torch import Tensor

BLANK_SPAN = 8  # of 255, between the darkest and the brightest pixel
NOISE_CORRELATION = 0.15  # between neighbouring pixels; in any picture of a thing it is far higher


def is_blank(pixels: Tensor) -> Tensor:
    """(B,) bool, of pixels (B, H, W, 3) from 0 to 255."""
    grey = pixels.float().mean(3)
    return grey.amax((1, 2)) - grey.amin((1, 2)) <= BLANK_SPAN


def is_noise(pixels: Tensor) -> Tensor:
    """(B,) bool. Resizing makes neighbours alike, so this works best on pixels at their own size."""
    grey = pixels.float().mean(3)
    centred = grey - grey.mean((1, 2), keepdim=True)
    across = (centred[:, :, 1:] * centred[:, :, :-1]).mean((1, 2))
    down = (centred[:, 1:] * centred[:, :-1]).mean((1, 2))
    return torch.maximum(across.abs(), down.abs()) < NOISE_CORRELATION * centred.square().mean((1, 2))
