"""A run folder put to work on new images, from Python."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from styledg.adapt import modes
from styledg.data.decoding.images import Given
from styledg.data.listing import table_files
from styledg.data.listing.image_lists import new_images
from styledg.data.listing.table_rows import NO_GROUP
from styledg.runtime.errors import UserError, warn
from styledg.runtime.runs import Record
from styledg.site import site_files
from styledg.site.embed import Model, embed
from styledg.site.evidence import Evidence
from styledg.site.fit import Fitter, Policy
from styledg.site.fitted import Site
from styledg.site.labels import label_files, rounds
from styledg.site.labels.answers import OTHER, Labels, Sample
from styledg.site.labels.label_words import meaning
from styledg.site.labels.requirements import Requirement
from styledg.site.labels.sample import SAMPLE_SIZE, Sampler
from styledg.site.monitor import explain
from styledg.site.monitor.explain import Explanation
from styledg.site.output.prediction_files import rows_of
from styledg.site.site_files import open_run
from styledg.site.unlabelled.shares import Shares
from styledg.site.verdict import Verdict, assess, sampler_for

Images: TypeAlias = Given | Iterable[Given]  # one, several, a folder, or a table of paths and groups
Groups: TypeAlias = Iterable[Any] | None  # a patient's id or None for each image
GivenLabels: TypeAlias = Iterable[Any] | str | Path | None  # a class or None for each image, or files of labels


class Predictor:
    """`Predictor(run)(images)` gives probabilities, with a row for each image and a column for each of `classes`.

    An image is a path, bytes, an open file, a PIL image, an array or a tensor. A mode that adapts, such as auto, takes
    each call's images as one site. After `fit`, or with a `site` file, every image is answered on its own.

    Only `fit` changes a predictor, so several threads may use one at the same time.
    """

    def __init__(
        self,
        run: str | Path,
        mode: str | None = None,
        device: str | None = None,
        intensity: str | None = None,
        site: str | Path | None = None,
        precision: str = "auto",
    ) -> None:
        if mode and site:
            warn(f"the mode {mode} is not used, since the site file has its own")
        site_file = Path(site) if site else None
        # One attribute, so that a call never pairs a model with the site of another.
        self._state = open_run(Path(run), modes.parse(mode or "plain"), site_file, device, intensity, precision)
        self._fits_with_auto = not mode and not site
        self._intensity = self._state[0].preprocessing.intensity
        self.classes: list[str] = self._state[0].classes
        self.verdict: Verdict | None = None  # of the last fit

    @property
    def site(self) -> Site | None:
        return self._state[1]

    def __call__(self, images: Images) -> np.ndarray:
        site, evidence = self._answering(images, None)
        return site.rule(evidence.arrays).numpy()[np.argsort(evidence.positions)]

    def classify(self, images: Images, groups: Groups = None) -> list[Record]:
        """For each image, its `prediction`, `probs`, `uncertainty`, `unfamiliar`, `review` and the `reason` for that.

        With groups, each image gets the answer of its group.
        """
        site, evidence = self._answering(images, groups)
        answers = site.answer(evidence)
        if evidence.groups:
            answers = site.for_groups(answers, evidence)
        rows = rows_of(answers, evidence, Labels(), bounded=False)
        classified = []
        for row in np.argsort(evidence.positions):
            cells = rows[row]
            answer = {name: cells[name] for name in ("prediction", "confidence", "uncertainty", "reason")}
            answer |= {name: bool(cells[name]) for name in ("unfamiliar", "review")}
            classified.append(answer | {"probs": answers.probs[row].tolist()})
        return classified

    def sample(self, images: Images, size: int = SAMPLE_SIZE, groups: Groups = None, seed: int = 0) -> list[int]:
        """The places of random images to label. Passed as `sample` beside their labels, they measure the site.

        With groups, `size` groups are drawn, and all of their images are listed.
        """
        model, site = self._state if self.site else (self._fitting_model(), None)
        evidence, _ = _embedded(model, site, images, groups, cached=site is None)
        drawn = sampler_for(evidence, model.profile, site, seed).draw(size)
        return [evidence.positions[row] for unit in drawn for row in evidence.rows_of(unit)]

    def suggest(
        self, images: Images, labels: GivenLabels, size: int = rounds.ROUND, groups: Groups = None
    ) -> list[int]:
        """The places of the images whose labels would teach most. They are no random sample, and measure nothing."""
        model = self._fitting_model()
        evidence, root = _embedded(model, None, images, groups, cached=True)
        known = _as_labels(labels, (), root, sampler_for(evidence, model.profile))
        fitter = Fitter(evidence, model.profile, Policy(model.methods()[0]))
        return [evidence.positions[row] for row in rounds.most_instructive(fitter, known, size)]

    def fit(
        self,
        images: Images,
        labels: GivenLabels = None,
        *,
        sample: Sequence[int] | None = None,
        groups: Groups = None,
        class_shares: Shares = None,
        reject: float | None = None,
        max_error: float | None = None,
        sensitivity: tuple[str, float] | None = None,
        threshold: tuple[str, float] | None = None,
        require: Requirement | None = None,
        representative: bool = False,
        confidence: float = 0.95,
    ) -> "Predictor":
        """Adapt to a site once, with auto unless a mode was named. The options are predict.py's flags of those names.

        `verdict` then holds what was measured and certified.
        """
        model = self._fitting_model()
        model.need_fixed_form()
        site_mode, _ = model.methods()
        if class_shares is not None:
            site_mode.class_shares = class_shares
        if max_error and labels is None:
            raise UserError("max_error needs labels. Label the images of `sample`, and pass both.")
        policy = Policy(site_mode, reject, max_error, sensitivity, confidence, threshold, require or {})
        policy.check(model.classes)
        evidence, root = _embedded(model, None, images, groups, cached=True)
        known = _as_labels(labels, sample, root, sampler_for(evidence, model.profile), representative)
        site = Fitter(evidence, model.profile, policy).site(known)
        self.verdict = assess(site, evidence, known, model.profile)
        self._state = replace(model, preprocessing=site.preprocessing), self.verdict.to_serve(site)
        return self

    def assess(
        self,
        images: Images,
        labels: GivenLabels = None,
        *,
        sample: Sequence[int] | None = None,
        groups: Groups = None,
        representative: bool = False,
        confidence: float = 0.95,
    ) -> Verdict:
        """Whether these images differ from the fitted ones, and with labels how well the site does on them."""
        model, site = self._state
        if site is None:
            raise UserError("no site has been fitted. Call fit, whose result is in `verdict`, or pass a site file.")
        evidence, root = _embedded(model, site, images, groups, cached=False)
        known = _as_labels(labels, sample, root, sampler_for(evidence, model.profile, site), representative)
        return assess(site, evidence, known, model.profile, confidence=confidence, in_service=True)

    def drift(self, images: Images) -> Record:
        """Whether a window of recent images differs from the fitted ones, as in predict.py's record."""
        return self.assess(images).record()["drift"]

    def explain(self, image: Given) -> Explanation:
        """A heat map for one image's prediction, and the nearest training images."""
        model = self._state[0]
        model.need_fixed_form()
        (one,), _, _, _ = _listed(image, None)
        site, evidence = self._answering([one], None)
        return explain.explain(model, replace(site, preprocessing=evidence.preprocessing), one, evidence.names[0])

    def save(self, path: str | Path) -> None:
        model, site = self._state
        if site is None:
            raise UserError("nothing has been fitted. Call fit first.")
        site_files.save(site, Path(path), model.run)

    def _fitting_model(self) -> Model:
        """Without the range of deep pixels that an earlier site showed."""
        model = self._state[0]
        if self._fits_with_auto and model.mode.name != "auto":
            model = model.in_mode(modes.parse("auto"))
        return replace(model, preprocessing=replace(model.engine.checkpoint.preprocessing, intensity=self._intensity))

    def _answering(self, images: Images, groups: Groups) -> tuple[Site, Evidence]:
        """The fitted site, or one for these images alone."""
        model, site = self._state
        evidence, _ = _embedded(model, site, images, groups, cached=False)
        return site or Fitter(evidence, model.profile, Policy(model.methods()[0])).site(Labels()), evidence


def _listed(images: Any, groups: Groups) -> tuple[list[Any], list[str], Mapping[str, str], Path | None]:
    """The images, their names, the groups by name, and the folder that the names start from if there is one."""
    if isinstance(images, str | os.PathLike):
        path = Path(images)
        if path.is_dir() or path.suffix.lower() in table_files.SUFFIXES:
            listed = new_images(path, ())
            return listed.paths, listed.names, _by_name(groups, listed.names) or listed.groups, listed.root
    is_one = isinstance(images, str | os.PathLike | bytes | bytearray | Image.Image) or hasattr(images, "read")
    is_one = is_one or getattr(images, "ndim", None) in (2, 3)
    given = [image.read() if hasattr(image, "read") else image for image in ([images] if is_one else images)]
    names = [str(image) if isinstance(image, str | os.PathLike) else f"image {k}" for k, image in enumerate(given)]
    return given, names, _by_name(groups, names), None


def _is_missing(value: Any) -> bool:
    """None, and the marks with which pandas fills a gap."""
    return value is None or str(value) in ("nan", "<NA>")


def _by_name(groups: Groups, names: Sequence[str]) -> dict[str, str]:
    if groups is None:
        return {}
    listed = list(groups)
    if len(listed) != len(names):
        raise UserError(f"groups needs an entry for each of the {len(names)} images: None, or an id.")
    return {name: str(group) for name, group in zip(names, listed) if str(group).strip().casefold() not in NO_GROUP}


def _embedded(
    model: Model, site: Site | None, images: Images, groups: Groups, cached: bool
) -> tuple[Evidence, Path | None]:
    given, names, groups_by_name, root = _listed(images, groups)
    evidence = embed(model, given, names, groups_by_name, start=site.rule.start if site else None, cached=cached)
    for name, reason in evidence.unreadable.items():
        raise UserError(f"{name} is {reason}")
    return evidence, root


def _as_labels(
    given: GivenLabels, sample: Sequence[int] | None, root: Path | None, sampler: Sampler, representative: bool = False
) -> Labels:
    if representative and (given is None or sample is not None):
        raise UserError("representative says that the labelled images are the sample. Pass labels, and no `sample`.")
    if given is None:
        return Labels()
    evidence = sampler.evidence
    listed: list[Any] = [Path(given)] if isinstance(given, str | Path) else list(given)
    if listed and all(isinstance(table, Path) for table in listed):
        return label_files.read(listed, root or Path(), sampler, representative)
    if len(listed) != len(evidence):
        raise UserError(f"labels needs an entry for each of the {len(evidence)} images: None, or a class.")

    answers = {}
    for row, position in enumerate(evidence.positions):
        word = "" if _is_missing(listed[position]) else str(listed[position])
        if answer := meaning(word, evidence.classes, f"image {position}"):
            answers[row] = answer
    if answers and not set(answers.values()) & set(evidence.classes):
        raise UserError(
            f"labels has no class that the model knows. Take them from: {', '.join(evidence.classes[:40])}."
        )
    for lacking in sorted({answer for answer in answers.values() if answer.startswith(OTHER)}):
        warn(f"the model lacks {lacking.removeprefix(OTHER)}, whose images count as errors")
    entries = [label_files.Entry(row, answer) for row, answer in answers.items()]
    known = label_files.as_labels(entries, sampler, answers if sample is None else (), representative)
    return known if sample is None else replace(known, sample=_stated_sample(sample, sampler))


def _stated_sample(positions: Sequence[int], sampler: Sampler) -> Sample:
    evidence = sampler.evidence
    unit_at = dict(zip(evidence.positions, evidence.units.tolist()))
    if not set(positions) <= unit_at.keys():
        raise UserError(
            f"sample holds places among the images, from 0 to {len(evidence) - 1}. Pass what `sample` gave."
        )
    units = {unit_at[position] for position in positions}
    return Sample(sampler.in_order(units - sampler.learnt_units(units)), drawn_from=sampler.unit_count)
