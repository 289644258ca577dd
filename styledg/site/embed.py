"""The only step of a site that runs the network: from images to evidence."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from styledg import models
from styledg.adapt import banks, modes, profiles, protocol
from styledg.adapt.engine import Engine
from styledg.adapt.profiles import Profile
from styledg.adapt.protocol import Method, Outputs
from styledg.adapt.site_evidence import Look, look, styles
from styledg.adapt.views import Views
from styledg.data.audit import fingerprints
from styledg.data.decoding import deep_pixels, faults
from styledg.data.decoding.images import Given
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.data.streams import Stream
from styledg.runtime import devices, files, runs
from styledg.runtime.errors import UserError, warn
from styledg.site import embedding_cache
from styledg.site.evidence import Evidence
from styledg.site.monitor.familiarity import knn_similarity, knn_similarity_of_batch
from styledg.site.unlabelled.auto import SiteMode

FEW = 20  # images, which cannot show their site's range of deep pixels


@dataclass(frozen=True)
class Model:
    """A run folder, opened for new images in one mode. Using it changes nothing in it."""

    run: Path
    engine: Engine
    mode: modes.Mode
    preprocessing: Preprocessing

    @staticmethod
    def open(run: Path, mode: modes.Mode, device: str | None = None, precision: str = "auto") -> "Model":
        checkpoint = models.load_checkpoint(run / "model.pth", devices.pick(device))
        return Model(run, Engine(checkpoint, None, precision), mode, checkpoint.preprocessing).in_mode(mode)

    def in_mode(self, mode: modes.Mode) -> "Model":
        """With the bank and the profile. Every mode's verdict reads them, but only some modes cannot do without."""
        method = mode.method(self.engine.trained)
        if mode.is_constant(self.engine.trained):
            raise UserError(f"{mode.name} is for tta.py's table alone. {modes.CONSTANT_NOTE} Try single_1.")
        engine = copy.copy(self.engine)
        extract = runs.extract_command(self.run)
        try:
            engine.profile = profiles.load_profile(self.run, extract)
            if method.needs_bank or (self.run / "bank.pth").exists():
                engine.bank = banks.load(self.run, engine.device, extract)
        except UserError as error:
            if method.needs_bank or method.needs_profile:
                raise
            warn(f"{mode.name} can do without it, but {error}")
        method.start(engine)  # refuses settings that do not suit the run, before any image is read
        return replace(self, engine=engine, mode=mode)

    @property
    def classes(self) -> list[str]:
        return self.engine.classes

    @property
    def profile(self) -> Profile | None:
        return self.engine.profile

    def methods(self) -> tuple[SiteMode, Method | None]:
        """Fresh ones: what fits a rule to the evidence, and the mode of the papers that runs before it, if any."""
        method = self.mode.method(self.engine.trained)
        if isinstance(method, SiteMode):
            return method, None
        calibrating = SiteMode()
        calibrating.follows_a_mode = True
        return calibrating, method

    @property
    def start(self) -> str:
        """The name of the probabilities that the mode gives."""
        site_mode, method = self.methods()
        return self.mode.name if method else site_mode.start_name(self.engine)

    def need_fixed_form(self) -> None:
        _, method = self.methods()
        if method and method.adapts:
            raise UserError(f"{self.mode.name} changes with every image, so a site cannot keep it. Use the mode auto.")

    def stream(self, images: Sequence[Given], names: Sequence[str] = (), seed: int = 0, served: bool = False) -> Stream:
        """A few images cannot show their site's range of deep pixels, so they get the sources' if that holds them."""
        stream = Stream(images, names, self.engine.image_size, self.preprocessing, seed, served)
        shown = stream.preprocessing.found
        if self.preprocessing.found or self.preprocessing.intensity:
            return stream
        if shown and len(images) < FEW:
            usual = self._range_of_sources()
            if usual and deep_pixels.holds(usual, shown):
                stream.preprocessing = replace(stream.preprocessing, found=usual)
        elif not shown and any(isinstance(image, np.ndarray | Tensor) for image in images):
            # Arrays never show a range.
            stream.preprocessing = replace(stream.preprocessing, found=self._range_of_sources())
        return stream

    def _range_of_sources(self) -> str | None:
        if not (self.run / "train.json").exists():
            return None
        ranges = set(files.read_json(self.run / "train.json").get("intensity_by_domain", {}).values())
        return ranges.pop() if len(ranges) == 1 else None


def embed(
    model: Model,
    images: Sequence[Given],
    names: Sequence[str] = (),
    groups: Mapping[str, str] | None = None,
    *,
    seed: int = 0,
    batch_size: int | None = None,
    start: str | None = None,
    cached: bool = True,
    method: Method | None = None,
) -> Evidence:
    """Look at every image once. With `cached`, only images that no earlier call has seen pass through the network.

    `start` is that of a rule which is already fitted, and spares the passes that it does not read. A caller that wants
    a mode of the papers as it is after the last image passes its own `method`.
    """
    engine = model.engine
    method = method or model.methods()[1]
    stream = model.stream(images, names, seed, served=start is not None)
    start = start or model.start
    gathering = Look(start, partial(_beside_the_network, method))
    running: dict[str, Method] = {"the network": gathering}
    if method:
        running[start] = method
    size = model.mode.settings.get("batch_size") or batch_size or engine.batch_size
    room = embedding_cache.allowed_bytes() if cached else 0
    with engine.open_cache(embedding_cache.folder_for(model.run), room) if room else nullcontext() as cache:
        outputs = protocol.drive(engine, running, ((pixels, cache) for pixels in stream.batches(size)))
    arrays = gathering.arrays
    if method:
        arrays[start] = torch.from_numpy(outputs[start]["probs"])
    facts = [stream.facts[index] for index in stream.readable]
    arrays["empty"] |= torch.tensor([one.is_noise for one in facts])
    arrays["knn_similarity"] = knn_similarity(arrays["embedding"], model.profile)
    arrays["span"] = torch.tensor([one.span for one in facts])
    return Evidence(
        arrays,
        model.classes,
        model.mode.name if method else model.mode.name.partition("@")[0],  # a fitted rule has a site mode's settings
        start,
        names=[stream.names[index] for index in stream.readable],
        pixel_ids=[one.pixel_id for one in facts],
        groups=groups or {},
        positions=stream.readable,
        unreadable={stream.names[index]: reason for index, reason in sorted(stream.problems.items())},
        preprocessing=stream.preprocessing,
        precision=engine.precision,
        tags={stream.names[index]: one.tags for index, one in stream.facts.items() if any(one.tags)},
    )


def arrays_of_batch(model: Model, start: str, method: Method | None, views: Views) -> dict[str, Tensor]:
    """One batch's evidence by torch alone, for exports and explanations. A started `method` is held fixed."""
    arrays = look(model.engine, views, start) | styles(views)
    if method:
        arrays[start] = method.frozen(views)
        if (variance := method.variance(views)) is not None:
            arrays["variance"] = variance
    embeddings = arrays["embedding"]
    arrays["knn_similarity"] = (
        knn_similarity_of_batch(embeddings, model.profile) if model.profile else 0 * embeddings[:, 0]
    )
    arrays["empty"] = faults.is_blank(views.pixels) | faults.is_noise(views.pixels)
    return arrays


def _beside_the_network(method: Method | None, views: Views) -> Outputs:
    """What the pixels themselves show, the styles, and how far the predictions of a restyling mode differ."""
    pixels = views.pixels.cpu()
    with devices.autocast(pixels.device, "fp32"):
        outputs = {"fingerprint": fingerprints.in_every_position(pixels).numpy()}
    outputs["empty"] = faults.is_blank(pixels).numpy()
    outputs |= {name: protocol.host(values) for name, values in styles(views).items()}
    variance = method.variance(views) if method else None
    if variance is not None:
        outputs["variance"] = protocol.host(variance)
    return outputs
