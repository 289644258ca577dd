"""A run folder put to work on new images: for Python, predict.py and export.py."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from styledg import models
from styledg.adapt import banks, modes, profiles, protocol
from styledg.adapt.engine import Engine
from styledg.adapt.views import Views
from styledg.data import deep_pixels
from styledg.data.images import Given, Intensity, Reading
from styledg.data.streams import Stream
from styledg.runtime import devices, files, runs
from styledg.runtime.errors import UserError, some, warn
from styledg.runtime.settings import checked
from styledg.site import auto, evidence, sites
from styledg.site.auto import Affine, Rule
from styledg.site.evidence import Evidence
from styledg.site.sites import Fit, Site

FEW = 20  # images


class Predictor:
    """`Predictor(run)(images)` gives probabilities, with a row for each image and a column for each of `classes`.

    Images are paths, PIL images, arrays or tensors. A mode that adapts, such as auto, takes each call's images as one
    site. After `fit`, or with a `site` file, every image is answered on its own.
    """

    def __init__(
        self,
        run: str | Path,
        mode: str | modes.Mode | None = None,
        device: str | None = None,
        intensity: str | None = None,
        site: str | Path | None = None,
        precision: str = "auto",
    ) -> None:
        runs.need_model(run := Path(run))
        self.run, place, extract = run, devices.pick(device), runs.extract_command(run)
        self.site: Site | None
        self.site, about = sites.load(Path(site), run) if site else (None, {})
        self.chosen, mode = mode is not None, about.get("mode", mode or "plain")
        self.mode = modes.parse(mode) if isinstance(mode, str) else mode
        checkpoint = models.load_checkpoint(run / "model.pth", place)
        self.method = self.mode.method(checkpoint.model)
        if self.mode.is_constant(checkpoint.model):
            raise UserError(f"{self.mode.name} is for tta.py's table alone. {modes.CONSTANT_NOTE} Try single_1.")
        bank, profile = None, None
        try:  # the verdict reads both in any mode
            profile = profiles.load_profile(run, extract)
            bank = banks.load(run, place, extract) if self.method.needs_bank or (run / "bank.pth").exists() else None
        except UserError as error:
            if self.method.needs_bank or self.method.needs_profile:
                raise
            warn(f"{self.mode.name} can do without it, but {error}")
        self.engine, self.classes = Engine(checkpoint, bank, precision, profile), checkpoint.classes
        intensity = checked("intensity", intensity, Intensity, "the images")
        self.reading = Reading(**about["reading"]) if site else checkpoint.reading
        self.reading = replace(self.reading, intensity=intensity or self.reading.intensity)
        self.method.start(self.engine)

    def stream(self, images: Sequence[Given], names: Sequence[str] = (), seed: int = 0) -> Stream:
        """A few images cannot show their site's range of deep pixels, so they get the sources' if that holds them."""
        stream = Stream(images, names, self.engine.image_size, self.reading, seed)
        if stream.reading.found and not self.reading.found and len(images) < FEW and (self.run / "train.json").exists():
            ranges = set(files.read_json(self.run / "train.json").get("intensity_by_domain", {}).values())
            if len(ranges) == 1 and deep_pixels.holds(usual := ranges.pop(), stream.reading.found):
                stream.reading = replace(stream.reading, found=usual)
        return stream

    def survey(self, stream: Stream, batch_size: int | None = None) -> tuple[Evidence, Rule, np.ndarray | None]:
        """In the stream's order: the evidence, the rule that gives calibrated probabilities, the mode's uncertainty."""
        looking = self.method if isinstance(self.method, auto.SiteMethod) else evidence.Look()
        if self.site and looking is self.method:  # nothing is fitted again
            looking = evidence.Look() if self.site.rule.start == "plain" else evidence.WholeLook()
        name = self.site.rule.start if self.site else self.mode.name
        methods = {"the network": looking} | ({} if isinstance(self.method, auto.SiteMethod) else {name: self.method})
        size = self.mode.settings.get("batch_size") or batch_size or self.engine.batch_size
        *_, found = protocol.drive(self.engine, methods, ((pixels, {}) for pixels in stream.batches(size))).values()
        seen = looking.seen | ({name: torch.from_numpy(found["probs"])} if name in methods else {})
        if isinstance(looking, auto.SiteMethod):
            return seen, looking.unshared, found["uncertainty"]
        rule = self.site.rule if self.site else self.calibrated()
        if self.method.adapts and not self.site:  # source validation cannot show what its probabilities are worth here
            rule = rule.then("calibration", auto.as_sure_as(replace(rule, start="plain")(seen), seen[name]))
        return seen, rule, found.get("uncertainty")

    def calibrated(self) -> Rule:
        """For a mode that has seen no site."""
        if isinstance(self.method, auto.SiteMethod):
            return self.method.calibrated(self.method.begins_with())
        return Rule(self.mode.name, {"calibration": Affine(self.engine.profile.power if self.engine.profile else 1.0)})

    def answers(self, site: Site, views: Views) -> dict[str, Tensor]:
        """By torch alone, for export."""
        if isinstance(self.method, auto.SiteMethod):
            seen = evidence.look(self.engine, views, site.rule.start)
        else:
            seen = evidence.look(self.engine, views) | {site.rule.start: self.method.frozen(views)}
        z, profile = seen["embedding"], self.engine.profile
        return site.answers(site.rule.at_once(seen), evidence.likeness_at_once(z, profile) if profile else 0 * z[:, 0])

    @property
    def shares(self) -> Tensor | None:
        return self.method.shares if isinstance(self.method, auto.SiteMethod) else None

    def _surveyed(self, images: Any) -> tuple[Stream, Evidence, Rule]:
        one = isinstance(images, str | os.PathLike | Image.Image) or getattr(images, "ndim", 4) < 4
        stream = self.stream([images] if one else list(images))
        seen, rule, _ = self.survey(stream)
        for index, reason in stream.problems.items():
            raise UserError(f"{stream.names[index]} is {reason}")
        return stream, seen, rule

    def __call__(self, images: Given | Iterable[Given]) -> np.ndarray:
        stream, seen, rule = self._surveyed(images)
        return (rule if self.site else rule.with_shares(seen, self.shares))(seen).numpy()[np.argsort(stream.order)]

    def classify(self, images: Given | Iterable[Given]) -> list[runs.Record]:
        """Each image's `prediction`, `unfamiliar` and `review` as predict.py gives them, by the site's thresholds."""
        stream, seen, rule = self._surveyed(images)
        own = evidence.familiarity(seen, self.engine.profile)
        site = self.site or Site(rule.with_shares(seen, self.shares), own.unfamiliar_below)
        site.need_single_images()
        answers = {key: found.tolist() for key, found in site.answers(site.rule(seen), own.likeness).items()}
        answers["prediction"] = [self.classes[k] for k in answers["prediction"]]
        return [{key: found[row] for key, found in answers.items()} for row in np.argsort(stream.order)]

    def fit(self, images: Iterable[Given], labels: Sequence[str | None] | None = None) -> "Predictor":
        """Adapt to a site once, with auto unless a mode was named. `labels` has a class or None for each image."""
        if not self.chosen and not self.site:
            device, precision = str(self.engine.device), self.engine.precision
            vars(self).update(vars(Predictor(self.run, "auto", device, self.reading.intensity, precision=precision)))
        self.need_fixed_form()
        self.site, self.reading = None, replace(self.reading, found=self.engine.checkpoint.reading.found)
        stream, seen, rule = self._surveyed(images)
        given = [None] * len(stream.names) if labels is None else list(labels)
        if len(given) != len(stream.names) or (any(given) and not set(given) & set(self.classes)):
            raise UserError(f"labels needs an entry for each of the {len(stream.names)} images: None, or a class.")
        if unknown := sorted(map(str, set(given) - {None, *self.classes})):
            warn(f"the model lacks {some(unknown)}, whose images cannot correct it")
        named = (given[index] for index in stream.order)
        known = {row: self.classes.index(name) for row, name in enumerate(named) if name in self.classes}
        self.site, self.reading = Fit(self.engine, seen, rule, sites.Wishes(self.shares), known).site(), stream.reading
        return self

    def need_fixed_form(self) -> None:
        if self.method.adapts and not isinstance(self.method, auto.SiteMethod):
            raise UserError(f"{self.mode.name} changes with every image, so a site cannot keep it. Use the mode auto.")

    def save(self, path: str | Path) -> None:
        if self.site is None:
            raise UserError("nothing has been fitted. Call fit first.")
        mode = self.mode.name.partition("@")[0] if self.method.adapts else self.mode.name  # the rule has its settings
        about = {"mode": mode, "run": sites.digests(self.run), "reading": vars(self.reading)}
        self.site.save(Path(path), about)
