"""The file that keeps a fitted site, and the run that it belongs to."""

from dataclasses import asdict
from pathlib import Path

from styledg.data.images import Reading
from styledg.runtime import files, migrate_site, served_runs
from styledg.runtime.errors import UserError
from styledg.site.fitted import Site
from styledg.site.steps import STEPS, Rule

RULES = "rule", "second_reading"


def save(site: Site, path: Path, run: Path) -> None:
    fields = vars(site) | {"reading": asdict(site.reading)}
    del fields["served_otherwise"]  # That depends on the machine which opens the file.
    fields |= {name: rule.as_saved() for name in RULES if (rule := getattr(site, name))}
    content = {"format": files.SITE_FORMAT, "run": served_runs.digests(run), "site": fields}
    served_runs.mark_as_served(run)
    files.write_pth(path, content)


def load(path: Path, run: Path) -> tuple[Site, Path]:
    """The site, and the folder that has its model: `run`, or where that was kept when the run was trained again."""
    content = migrate_site.current(files.read_pth(path, ["site", "run"], "Pass a file that --save-site wrote."))
    folder = served_runs.find(run, content["run"])
    if folder is None:
        raise UserError(f"{path} was fitted with another run, bank or profile than {run}. Pass that, or fit it again.")
    fields = content["site"] | {"reading": Reading(**content["site"]["reading"])}
    for name in RULES:
        if fields.get(name):
            unknown = {step["kind"] for step in fields[name]["steps"].values()} - STEPS.keys()
            if unknown:
                raise UserError(
                    f"{path} has a step of the kind '{min(unknown)}', which is unknown here. Update styledg."
                )
            fields[name] = Rule.from_saved(fields[name])
    return Site(**fields), folder
