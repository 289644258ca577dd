"""A run folder put to work on new images, for predict.py and export.py."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import adapt
import banks
import models
import modes
from adaptation import evidence
from adaptation.evidence import Evidence
from adaptation.site_modes import SiteMethod
from loading.new_images import Stream
from modes import Mode
from plumbing import devices, runs
from plumbing.errors import UserError, warn
from plumbing.records import ModeNotes
from views import Views


@dataclass(frozen=True)
class Survey:
    """A site's readable images in the order of their stream."""

    evidence: Evidence
    probs: np.ndarray
    uncertainty: np.ndarray
    notes: ModeNotes


class Deployment:
    def __init__(self, run: Path, mode: Mode, device: str | None, precision: str, intensity: str | None = None) -> None:
        runs.need_model(run)
        self.run, self.mode, self.extract = run, mode, runs.extract_command(run)
        place = devices.pick(device)
        checkpoint = models.load_checkpoint(run / "model.pth", place)
        adapt.method_class(mode).check(checkpoint.model, mode)

        def optional(load: Callable[[], Any]) -> Any:
            """The verdict reads the bank and the profile in any mode."""
            try:
                return load()
            except UserError as error:
                if mode.needs_bank or "anchors" in mode.settings:
                    raise
                warn(f"{mode.name} can do without it, but {error}")

        banked = mode.needs_bank or (run / "bank.pth").exists()
        bank = optional(lambda: banks.load_if_any(run, place, self.extract, checkpoint.model)) if banked else None
        profile = optional(lambda: evidence.load(run, self.extract))
        if mode.kind == "style" and bank and len(bank.domains) == 1:
            warn(modes.ONE_SOURCE_NOTE)
        if adapt.is_constant(mode, checkpoint.model):
            warn(modes.CONSTANT_NOTE)
        self.engine = adapt.Engine(checkpoint, bank, precision, profile)
        self.reading = replace(checkpoint.reading, intensity=intensity or checkpoint.reading.intensity)
        self.method = adapt.build(mode, self.engine)

    def stream(self, folder: Path, seed: int, exclude: Sequence[str] = ()) -> Stream:
        return Stream(folder, self.engine.image_size, seed, self.reading, exclude)

    def batch_size(self, asked: int | None = None) -> int:
        return self.mode.settings.get("batch_size") or asked or self.engine.batch_size

    def survey_folder(self, stream: Stream, batch_size: int | None = None) -> Survey:
        size = self.batch_size(batch_size)
        if next(stream.batches(1, self.engine), None) is None:
            stream.review()
        found = self.survey(lambda: (pixels for _, pixels in stream.batches(size, self.engine)), len(stream.names))
        stream.review()
        return found

    def survey(self, batches: Callable[[], Iterable[Tensor]], count: int) -> Survey:
        """Adapts afresh. A mode that is fitted to the whole site needs just this one pass."""
        engine = self.engine
        method = self.method = adapt.method_class(self.mode)(engine, **self.mode.arguments)
        site = method if isinstance(method, SiteMethod) else None
        notes = ModeNotes() if site else method.prepare(batches)
        looks: list[Callable[[Views], Any]] = (
            [site.look] if site else [lambda views: evidence.look(views, engine.bank is not None, False), method]
        )
        seen, answers = [], []
        with tqdm(total=count, unit="image", leave=False, disable=None) as bar:
            for pixels in batches():
                looked, *answered = engine.apply(looks, pixels)
                adapt.check_finite(answered[0]["probs"] if answered else looked["plain"].numpy(), self.mode.name)
                seen.append(looked)
                answers += [{name: outputs[name] for name in ("probs", "uncertainty")} for outputs in answered]
                bar.update(len(pixels))
        whole = evidence.joined(seen)
        if site:
            notes, answers = site.fit(whole), [site.classify(whole)]
        probs, uncertainty = (np.concatenate([own[name] for own in answers]) for name in ("probs", "uncertainty"))
        return Survey(whole, probs, uncertainty, notes)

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
        rows = back.numpy()
        return Survey(evidence.rows(found.evidence, back), found.probs[rows], found.uncertainty[rows], found.notes)
