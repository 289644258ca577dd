"""The demo data set: scikit-learn's handwritten digits, dealt out to four domains and drawn in four styles."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from plumbing.errors import UserError

SIDE = 64


def _paint(stroke: np.ndarray, ink: np.ndarray, ground: np.ndarray) -> np.ndarray:
    return stroke[..., None] * ink + (1 - stroke[..., None]) * ground


def _chalk(stroke: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    board = np.array([40, 75, 55]) + rng.normal(0, 8, 3) + rng.normal(0, 7, (SIDE, SIDE, 1))
    return _paint(stroke * rng.uniform(0.45, 1, stroke.shape), np.array([235, 235, 225]), board)


def _ink(stroke: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    pen = np.clip(5 * (stroke - 0.4), 0, 1)
    return _paint(pen, np.array([250, 250, 255]), np.array([25, 40, 120]) + rng.normal(0, 12, 3))


def _neon(stroke: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    tube = np.exp(-(((stroke - 0.55) / 0.22) ** 2))
    return _paint(np.maximum(tube, 0.6 * stroke), rng.permutation([255, 60, rng.uniform(60, 255)]), np.full(3, 8))


def _weave(stroke: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    rows, columns = np.mgrid[:SIDE, :SIDE] * rng.uniform(0.7, 1.1)
    cloth = np.array([165, 120, 85]) + rng.normal(0, 10, 3) + 18 * (np.sin(rows) + np.sin(columns))[..., None]
    return _paint(0.8 * stroke, np.array([255, 225, 150]), cloth)


STYLES: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "chalk": _chalk,
    "ink": _ink,
    "neon": _neon,
    "weave": _weave,
}


def build(folder: Path) -> None:
    """Files are named by the digit's index in scikit-learn's set, and each index is used once."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    rng = np.random.default_rng(0)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".demo-") as scratch:
        staged = Path(scratch) / "demo"
        for turn, index in enumerate(np.argsort(digits.target, kind="stable")):
            style = list(STYLES)[turn % len(STYLES)]
            small = Image.fromarray((digits.images[index] / 16).astype(np.float32))
            stroke = np.asarray(small.resize((SIDE, SIDE), Image.Resampling.BICUBIC)).clip(0, 1)
            path = staged / style / str(digits.target[index]) / f"{index:04d}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(STYLES[style](stroke, rng).clip(0, 255).astype(np.uint8)).save(path, compress_level=1)
        try:
            staged.rename(folder)
        except OSError:
            if not all((folder / style).is_dir() for style in STYLES):  # else another process was quicker
                raise UserError(
                    f"{folder} is in the way of the demo set. Move it, or pass another --data-root."
                ) from None
