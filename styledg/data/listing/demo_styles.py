"""The demo set's pictures: scikit-learn's digits, drawn in four styles.

A style turns a stroke, (SIDE, SIDE) from 0 to 1, into a picture, (SIDE, SIDE, 3) from about 0 to 255.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

SIDE = 64
DIGIT_MAXIMUM = 16  # the value of a full pixel in scikit-learn's digits


def _paint(coverage: np.ndarray, colour: np.ndarray, background: np.ndarray) -> np.ndarray:
    opacity = coverage[..., None]
    return opacity * colour + (1 - opacity) * background


def _chalk(stroke: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    tint = rng.normal(0, 8, 3)
    grain = rng.normal(0, 7, (SIDE, SIDE, 1))
    board = np.array([40, 75, 55]) + tint + grain
    pressure = rng.uniform(0.45, 1, stroke.shape)
    return _paint(stroke * pressure, np.array([235, 235, 225]), board)


def _ink(stroke: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    sharp_stroke = np.clip(5 * (stroke - 0.4), 0, 1)
    paper = np.array([25, 40, 120]) + rng.normal(0, 12, 3)
    return _paint(sharp_stroke, np.array([250, 250, 255]), paper)


def _neon(stroke: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    tube = np.exp(-(((stroke - 0.55) / 0.22) ** 2))  # It is brightest along the stroke's edge.
    glow = np.maximum(tube, 0.6 * stroke)
    colour = rng.permutation([255, 60, rng.uniform(60, 255)])
    return _paint(glow, colour, np.full(3, 8))


def _weave(stroke: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    frequency = rng.uniform(0.7, 1.1)
    rows, columns = np.mgrid[:SIDE, :SIDE] * frequency
    threads = 18 * (np.sin(rows) + np.sin(columns))
    tint = rng.normal(0, 10, 3)
    cloth = np.array([165, 120, 85]) + tint + threads[..., None]
    return _paint(0.8 * stroke, np.array([255, 225, 150]), cloth)


STYLES: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "chalk": _chalk,
    "ink": _ink,
    "neon": _neon,
    "weave": _weave,
}


def _stroke(digit: np.ndarray) -> np.ndarray:
    small = Image.fromarray((digit / DIGIT_MAXIMUM).astype(np.float32))
    enlarged = small.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    return np.asarray(enlarged).clip(0, 1)


def draw_digits(folder: Path) -> None:
    """Deal the digits out to the styles, as <style>/<digit>/<index>.png. Each index is used once."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    rng = np.random.default_rng(0)
    styles = list(STYLES)
    for turn, index in enumerate(np.argsort(digits.target, kind="stable")):
        style = styles[turn % len(styles)]
        picture = STYLES[style](_stroke(digits.images[index]), rng)
        path = folder / style / str(digits.target[index]) / f"{index:04d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture.clip(0, 255).astype(np.uint8)).save(path, compress_level=1)
