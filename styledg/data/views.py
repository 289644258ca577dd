"""Changed copies of an image, which a probe also learns from, and which `auto` may average with the image."""

import torch.nn.functional as F
from torch import Tensor

ZOOM = 0.65  # the share of each side that the zoomed view keeps
GREY_DEVIATION = 56.0  # the standard deviation of the grey view's pixels
BLUR = 4  # The blurred view averages squares with this side.


def _zoomed(x: Tensor) -> Tensor:
    height, width = x.shape[2:]
    top = round(height * (1 - ZOOM) / 2)
    left = round(width * (1 - ZOOM) / 2)
    centre = x[..., top : height - top, left : width - left]
    return F.interpolate(centre, x.shape[2:], mode="bilinear")


def _grey(x: Tensor) -> Tensor:
    """Take the colour out, and bring every image to the same brightness and contrast."""
    centred = x.mean(1, keepdim=True) - x.mean((1, 2, 3), keepdim=True)
    deviation = centred.square().mean((2, 3), keepdim=True).sqrt()
    grey = 127.5 + GREY_DEVIATION * centred / (deviation + 0.25)
    return grey.clamp(0, 255).expand_as(x)


def _blurred(x: Tensor) -> Tensor:
    return F.interpolate(F.avg_pool2d(x, BLUR), x.shape[2:], mode="bilinear")


# Two labs' images of one thing differ in scale, colour and sharpness. These take (B, 3, H, W) from 0 to 255.
VARIATIONS = {"zoomed": _zoomed, "grey": _grey, "blurred": _blurred}
AVERAGED = "zoomed"  # A head learns from all three, but only this one earns its pass at test time.


def varied(pixels: Tensor, view: str) -> Tensor:
    """Return pixels (B, H, W, 3) in one of VARIATIONS."""
    x = pixels.permute(0, 3, 1, 2).float()
    return VARIATIONS[view](x).permute(0, 2, 3, 1).contiguous()
