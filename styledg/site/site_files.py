"""The file that keeps a fitted site, and the run that it belongs to."""

from dataclasses import asdict, replace
from pathlib import Path

from styledg.adapt import modes
from styledg.data.decoding.preprocessing import Intensity, Preprocessing
from styledg.runtime import files, migrate, runs, served_runs
from styledg.runtime.errors import UserError
from styledg.runtime.settings import checked
from styledg.site.embed import Model
from styledg.site.fitted import Site
from styledg.site.steps import STEPS, Rule

RULES = "rule", "second_reading"


def save(site: Site, path: Path, run: Path) -> None:
    fields = vars(site) | {"preprocessing": asdict(site.preprocessing)}
    del fields["served_otherwise"]  # That depends on the machine which opens the file.
    fields |= {name: rule.as_saved() for name in RULES if (rule := getattr(site, name))}
    content = {**files.header(files.SITE_FORMAT), "run": served_runs.digests(run), "site": fields}
    served_runs.mark_as_served(run)
    files.write_pth(path, content)


def load(path: Path, run: Path) -> tuple[Site, Path]:
    """The site, and the folder that has its model: `run`, or where that was kept when the run was trained again."""
    content = migrate.site_file(files.read_pth(path, ["site", "run"], "Pass a file that --save-site wrote."))
    folder = served_runs.find(run, content["run"])
    if folder is None:
        raise UserError(f"{path} was fitted with another run, bank or profile than {run}. Pass that, or fit it again.")
    fields = content["site"] | {"preprocessing": Preprocessing(**content["site"]["preprocessing"])}
    for name in RULES:
        if fields.get(name):
            unknown = {step["kind"] for step in fields[name]["steps"].values()} - STEPS.keys()
            if unknown:
                raise UserError(
                    f"{path} has a step of the kind '{min(unknown)}', which is unknown here. Update styledg."
                )
            fields[name] = Rule.from_saved(fields[name])
    return Site(**fields), folder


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
        site, run = load(site_file, run)
        mode = modes.parse(site.mode)
    model = Model.open(run, mode, device, precision)
    preprocessing = site.preprocessing if site else model.preprocessing
    if intensity:
        preprocessing = replace(preprocessing, intensity=checked("intensity", intensity, Intensity, "the images"))
    if site:
        if preprocessing != site.preprocessing:  # Even the fitted folder then gives other pixels than were measured.
            site = replace(site, folder_id="")
        site = replace(site, preprocessing=preprocessing, served_otherwise=model.engine.precision != site.precision)
    return replace(model, preprocessing=preprocessing), site
