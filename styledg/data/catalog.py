"""The named data sets: what is published about them, and the demo set, which is drawn here."""

import tempfile
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from styledg.runtime.errors import UserError


@dataclass(frozen=True)
class Source:
    """Files of a Hugging Face data set repository, or an archive at a URL."""

    location: str
    pattern: str = ""
    revision: str = "main"
    sha256: str | None = None  # of the one file
    lists: bool = False  # fetch PACS_LISTS with it


# The official validation lists, as RSC's repository keeps them, and their lines.
PACS_LISTS = (
    "https://raw.githubusercontent.com/DeLightCMU/RSC/8295dc7cecab11320ba8018363187dee956c7e87/"
    "Domain_Generalization/data/correct_txt_lists"
)
PACS_LIST_LINES = {"art_painting": 208, "cartoon": 237, "photo": 171, "sketch": 398}


@dataclass(frozen=True)
class Known:
    name: str
    counts: dict[str, int]  # images per domain
    folders: tuple[str, ...] = ()  # other names of the top folder
    domain_aliases: dict[str, str] = field(default_factory=dict)  # by `plain_name`
    numbered_classes: tuple[str, ...] = ()  # for layouts that call the classes 0, 1, ...
    sources: tuple[Source, ...] = ()

    def domain(self, spelling: str) -> str | None:
        names = {plain_name(name): name for name in self.counts} | self.domain_aliases
        return names.get(plain_name(spelling))


def plain_name(name: str) -> str:
    """A name without what people spell differently: case, spaces, underscores, hyphens."""
    return "".join(c for c in unicodedata.normalize("NFC", name).casefold() if c not in " _-")


DATASETS = {
    "pacs": Known(
        "PACS",
        {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929},
        folders=("kfold",),
        numbered_classes=("dog", "elephant", "giraffe", "guitar", "horse", "house", "person"),
        sources=(
            Source(
                "flwrlabs/pacs",
                "data/train-00000-of-00001.parquet",
                "394113073258ead631f617d2e13bb377c0715c4b",
                "4fc041ee92eec6043fe6e2859e8bdd138e5f958bc621afd153879812cbe65ff5",
                lists=True,
            ),
            Source("https://github.com/MachineLearning2020/Homework3-PACS/archive/d586a6c.zip", lists=True),
        ),
    ),
    "vlcs": Known(
        "VLCS",
        {"Caltech101": 1415, "LabelMe": 2656, "SUN09": 3282, "VOC2007": 3376},
        domain_aliases={"caltech": "Caltech101", "sun": "SUN09", "pascal": "VOC2007"},
        numbered_classes=("bird", "car", "chair", "dog", "person"),
        sources=(Source("PTeterwak/DomainBed_OOP", "all/VLCS.tar.gz"),),
    ),
    "officehome": Known(
        "OfficeHome",
        {"Art": 2427, "Clipart": 4365, "Product": 4439, "Real World": 4357},
        folders=("OfficeHomeDataset_10072016", "office_home_dg"),
        sources=(Source("flwrlabs/office-home", "data/*.parquet"),),
    ),
    "demo": Known("demo", {"chalk": 450, "ink": 449, "neon": 449, "weave": 449}),
}


def lookup(name: str) -> Known | None:
    return DATASETS.get(plain_name(name))


def recognise(domains: list[str]) -> Known | None:
    """The named data set that has exactly these domains, in any spelling."""
    for known in DATASETS.values():
        if sorted(known.domain(name) or "" for name in domains) == sorted(known.counts):
            return known
    return None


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


def build_demo(folder: Path) -> None:
    """scikit-learn's digits, dealt out to the styles. Files are named by the digit's index, which is used once."""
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
