"""Writing all that predict.py and label.py end with."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from styledg.data.listing.image_lists import NewImages
from styledg.runtime import devices, files
from styledg.runtime.errors import some, warn
from styledg.site.embed import Model
from styledg.site.evidence import Evidence
from styledg.site.fitted import Answers, Site
from styledg.site.labels.answers import Labels
from styledg.site.monitor.explain import Explanation
from styledg.site.output import page, wording
from styledg.site.output.prediction_files import PredictionFiles
from styledg.site.verdict import Verdict


@dataclass(frozen=True)
class Outcome:
    site: Site
    evidence: Evidence
    labels: Labels
    answers: Answers
    verdict: Verdict
    site_file: Path | None = None  # that the site came from, or was saved in


def publish(
    outcome: Outcome,
    outputs: PredictionFiles,
    model: Model,
    listed: NewImages,
    seed: int,
    next_command: str,
    explanations: Sequence[Explanation] = (),
) -> str:
    """Write the tables, the record and the page, and return the verdict's text."""
    evidence = outcome.evidence
    said = f"{wording.text(outcome.verdict)}\n{next_command}"
    preprocessing = evidence.preprocessing
    inputs = {
        "checkpoint": files.file_digest(model.run / "model.pth"),
        "intensity": preprocessing.intensity or preprocessing.found,
    }
    inputs["site"] = files.file_digest(outcome.site_file) if outcome.site_file else None
    record = {
        **files.header(),
        "verdict": said,
        **outcome.verdict.record(),
        "unfamiliar": int(outcome.answers.unfamiliar.sum()) if model.profile else None,
        "mode": model.mode.name,
        **outcome.site.notes,
        "images": listed.title,
        "site_file": outcome.site_file and outcome.site_file.name,
        "folder_id": evidence.folder_id,
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "settings": model.mode.settings | inputs | {"seed": seed},
        "skipped": dict(evidence.unreadable),
        "passed_over": list(listed.passed_over),
        "precision": model.engine.precision,
        **devices.provenance(model.engine.device),
    }
    with outputs.together() as staged:
        rows, digests = staged.write_tables(outcome.site, evidence, outcome.answers, outcome.labels, listed.passed_over)
        marked = sum(row["review"] for row in rows) + len(evidence.unreadable)
        files.write_json(staged.record, record | digests | {"review": marked})
        page.write(staged.page, listed, outcome.site, evidence, outcome.verdict, rows, explanations)
    if evidence.unreadable:
        reasons = [f"{name} ({reason})" for name, reason in evidence.unreadable.items()]
        warn(f"skipped {len(reasons)} images: {some(reasons)}")
    print(f"Wrote {len(rows)} predictions to {outputs.csv}, {marked} marked for review")
    print(f"Page: {outputs.page}")
    return said
