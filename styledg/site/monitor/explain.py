"""Why an image got its answer: the places that speak for it, and the training images that are most like it."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from styledg.adapt.profiles import log
from styledg.data.decoding.images import Given
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.report import render
from styledg.report.render import Picture
from styledg.runtime import files
from styledg.runtime.errors import warn
from styledg.site.embed import Model, arrays_of_batch
from styledg.site.fitted import Site

CELLS = 6  # to a side of the heat map
WINDOW = 2  # cells to a side of what is hidden at once
NEIGHBOURS = 4


class Neighbour(NamedTuple):
    name: str  # below the training data's folder
    label: str
    similarity: float  # the cosine of the embeddings
    path: Path | None  # None where the training data are not at hand


@dataclass(frozen=True)
class Explanation:
    name: str
    prediction: str
    probability: float
    pixels: np.ndarray  # (H, W, 3), as the model sees the image
    heat: np.ndarray  # (H, W): by how much the prediction's log odds fall when the surroundings of a pixel are hidden
    neighbours: list[Neighbour]


def explain(model: Model, site: Site, image: Given, name: str) -> Explanation:
    """By occlusion (Zeiler and Fergus, 2014). It asks the whole rule, so it suits every network, view and step."""
    engine = model.engine
    pixels = torch.tensor(site.preprocessing.square(site.preprocessing.picture(image), engine.image_size))
    windows = _windows(*pixels.shape[:2])
    mean_colour = pixels.float().mean((0, 1)).round().byte()
    variants = torch.cat([pixels[None], torch.where(windows[..., None], mean_colour, pixels)])
    _, method = model.methods()
    if method:
        method.start(engine)
    batches = []
    for batch in variants.split(engine.batch_size):
        (arrays,) = engine.apply([lambda views: arrays_of_batch(model, site.rule.start, method, views)], batch)
        batches.append({key: values.cpu() for key, values in arrays.items()})
    probs = torch.cat([site.rule(arrays) for arrays in batches])
    predicted = int(site.decide(probs[:1]))
    log_odds = log(probs[:, predicted]) - log(probs.index_fill(1, torch.tensor(predicted), 0).sum(1))
    falls = log_odds[0] - log_odds[1:]
    heat = (windows * falls[:, None, None]).sum(0) / windows.sum(0)
    neighbours = nearest_training_images(model, batches[0]["embedding"][0])
    return Explanation(
        name, model.classes[predicted], float(probs[0, predicted]), pixels.numpy(), heat.numpy(), neighbours
    )


def _windows(height: int, width: int) -> Tensor:
    """(windows, H, W) bool: squares that overlap by half."""
    starts = torch.arange(CELLS - WINDOW + 1)[:, None]
    rows, columns = (torch.arange(side) * CELLS // side - starts for side in (height, width))
    in_rows = (rows >= 0) & (rows < WINDOW)
    in_columns = (columns >= 0) & (columns < WINDOW)
    return (in_rows[:, None, :, None] & in_columns[None, :, None, :]).flatten(0, 1)


def training_folder(run: Path) -> Path | None:
    """Where the training images' names start from, if that is on this machine."""
    record = files.read_json(run / "train.json") if (run / "train.json").exists() else {}
    if not record.get("data_folder"):
        return None
    data = Path(record["data_folder"])
    return data.parent if data.is_file() else data if data.is_dir() else None


def nearest_training_images(model: Model, embedding: Tensor) -> list[Neighbour]:
    profile = model.profile
    if profile is None or profile.reference_names is None or profile.reference_labels is None:
        warn("this run's profile does not name its training images. extract_stats.py --overwrite adds them.")
        return []
    folder = training_folder(model.run)
    cosines = profile.directions @ F.normalize(embedding, dim=0)
    neighbours = []
    for row in cosines.argsort(descending=True)[:NEIGHBOURS].tolist():
        name = profile.reference_names[row]
        path = folder / name if folder and (folder / name).is_file() else None
        neighbours.append(Neighbour(name, model.classes[profile.reference_labels[row]], float(cosines[row]), path))
    return neighbours


def overlay(explanation: Explanation) -> Image.Image:
    """The image in grey, and in red where it speaks for the prediction."""
    image = Image.fromarray(explanation.pixels)
    heat = explanation.heat.clip(0) / max(float(explanation.heat.max()), 1e-6)
    coarse = Image.fromarray((170 * heat**2).astype(np.uint8)).resize((CELLS, CELLS), Image.Resampling.BOX)
    opacity = coarse.resize(image.size, Image.Resampling.BICUBIC)
    return Image.composite(Image.new("RGB", image.size, (230, 30, 20)), image.convert("L").convert("RGB"), opacity)


def pictures(explanation: Explanation, of_training: Preprocessing) -> list[Picture]:
    caption = f"{explanation.prediction} {explanation.probability:.0%}"
    shown = [
        Picture(explanation.name, caption, render.thumbnail(Image.fromarray(explanation.pixels))),
        Picture("", f"What speaks for {explanation.prediction}", render.thumbnail(overlay(explanation))),
    ]
    for neighbour in explanation.neighbours:
        caption = f"In training: {neighbour.label}"
        address = None
        if neighbour.path:
            address = render.picture(Path(), str(neighbour.path), caption, of_training).address
        shown.append(Picture(neighbour.name, caption, address))
    return shown
