"""Opening a run for new images, with or without a site file."""

from dataclasses import replace
from pathlib import Path

from styledg.adapt import modes
from styledg.data.images import Intensity
from styledg.runtime import runs
from styledg.runtime.settings import checked
from styledg.site import site_files
from styledg.site.embed import Model
from styledg.site.fitted import Site


def open_run(
    run: Path,
    mode: modes.Mode,
    site_file: Path | None = None,
    device: str | None = None,
    intensity: str | None = None,
    precision: str = "auto",
) -> tuple[Model, Site | None]:
    """A site file brings its own mode, and its own way to read deep pixels unless `intensity` says otherwise."""
    runs.need_model(run)
    site = None
    if site_file:
        site, run = site_files.load(site_file, run)
        mode = modes.parse(site.mode)
    model = Model.open(run, mode, device, precision)
    reading = site.reading if site else model.reading
    if intensity:
        reading = replace(reading, intensity=checked("intensity", intensity, Intensity, "the images"))
    if site:
        site = replace(site, reading=reading, served_otherwise=model.engine.precision != site.precision)
    return replace(model, reading=reading), site
