"""A run folder put to work on new images, for predict.py and export.py."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from styledg import adapt, banks, deep, devices, evidence, images, models, modes, runs
from styledg.cache import Stream
from styledg.errors import UserError, warn
from styledg.evidence import Evidence
from styledg.modes import Mode
from styledg.runs import Record
from styledg.settings import checked
from styledg.views import Engine


@dataclass(frozen=True)
class Survey:
    """A site's readable images in the order of their stream."""

    evidence: Evidence
    probs: np.ndarray
    uncertainty: np.ndarray
    notes: Record


class Deployment:
    def __init__(self, run: Path, mode: Mode, device: str | None, precision: str, intensity: str | None = None) -> None:
        runs.need_model(run)
        self.run, self.mode, self.extract = run, mode, runs.extract_command(run)
        place = devices.pick(device)
        checkpoint = models.load_checkpoint(run / "model.pth", place)
        self.method = mode.method(checkpoint.model)

        def optional(load: Callable[[], Any]) -> Any:
            """The verdict reads the bank and the profile in any mode."""
            try:
                return load()
            except UserError as error:
                if mode.kind.needs_bank or mode.kind.needs_profile:
                    raise
                warn(f"{mode.name} can do without it, but {error}")

        banked = mode.kind.needs_bank or (run / "bank.pth").exists()
        bank = optional(lambda: banks.load(run, place, self.extract)) if banked else None
        profile = optional(lambda: banks.load_profile(run, self.extract))
        if mode.kind is adapt.StyleTTA and bank and len(bank.domains) == 1:
            warn(modes.ONE_SOURCE_NOTE)
        if mode.is_constant(checkpoint.model):
            warn(modes.CONSTANT_NOTE)
        self.engine = Engine(checkpoint, bank, precision, profile)
        self.reading = replace(checkpoint.reading, intensity=intensity or checkpoint.reading.intensity)
        self.method.start(self.engine)

    def stream(self, folder: Path, seed: int, exclude: Sequence[str] = ()) -> Stream:
        return Stream(folder, self.engine.image_size, seed, self.reading, exclude)

    def batch_size(self, asked: int | None = None) -> int:
        return self.mode.settings.get("batch_size") or asked or self.engine.batch_size

    def survey_folder(self, stream: Stream, batch_size: int | None = None) -> Survey:
        size = self.batch_size(batch_size)
        if next(stream.batches(1, self.engine.device), None) is None:
            stream.review()
        found = self.survey(
            lambda: (pixels for _, pixels in stream.batches(size, self.engine.device)), len(stream.names)
        )
        stream.review()
        return found

    def survey(self, batches: Callable[[], Iterable[Tensor]], count: int) -> Survey:
        """Adapts afresh."""
        methods = {self.mode.name: self.method, "evidence": evidence.Look()}
        bar = tqdm(batches(), total=-(-count // self.batch_size()), leave=False, disable=None)
        found, seen = adapt.drive(self.engine, methods, ((pixels, {}) for pixels in bar)).values()
        return Survey(
            getattr(self.method, "seen", evidence.as_tensors(seen)),
            found["probs"],
            found["uncertainty"],
            self.method.notes,
        )

    def survey_pixels(self, pixels: Callable[[int], np.ndarray], count: int) -> Survey:
        """`pixels` gives one image by its number. They are shuffled, since lists are often sorted by class."""
        if not count:
            raise UserError("there are no images. Pass a list of paths or PIL images.")
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        chunks = order.split(self.batch_size())

        def batches() -> Iterable[Tensor]:
            stacks = (np.stack([pixels(index) for index in chunk.tolist()]) for chunk in chunks)
            return (torch.from_numpy(stack).to(self.engine.device) for stack in stacks)

        found, back = self.survey(batches, count), order.argsort()
        at = back.numpy()
        return Survey(evidence.rows(found.evidence, back), found.probs[at], found.uncertainty[at], found.notes)


class Predictor:
    """A run folder for use from Python: `Predictor(run)(["a.jpg", pil_image])` gives (images, classes) probabilities.

    A mode that adapts, such as auto, starts afresh at each call and takes its images as one site.
    """

    def __init__(
        self, run: str | Path, mode: str = "plain", device: str | None = None, intensity: str | None = None
    ) -> None:

        checked("intensity", intensity, images.Intensity, "the images")
        self._deployment = Deployment(Path(run), modes.parse(mode), device, "auto", intensity)
        self.classes = self._deployment.engine.classes

    def __call__(self, given: Iterable[str | Path | Image.Image] | str | Path | Image.Image) -> np.ndarray:
        listed = [given] if isinstance(given, str | os.PathLike | Image.Image) else list(given)
        reading, size, depths = self._deployment.reading, self._deployment.engine.image_size, {}

        def pixels(index: int) -> np.ndarray:
            one = listed[index]
            name = f"image {index}" if isinstance(one, Image.Image) else str(one)
            try:
                read: Any = images.as_shown if isinstance(one, Image.Image) else images.decode
                image, depth = read(one.copy() if isinstance(one, Image.Image) else Path(one), reading.intensity)
            except images.UnreadableImage as reason:
                raise UserError(f"{name} is {reason}") from None
            if depth:
                depths[name] = depth
            return reading.square(image, size)

        probs = self._deployment.survey_pixels(pixels, len(listed)).probs
        deep.review(depths, "this call")
        return probs
