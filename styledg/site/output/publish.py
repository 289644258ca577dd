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
    rows, digests = outputs.write_tables(outcome.site, evidence, outcome.answers, outcome.labels)
    said = f"{wording.text(outcome.verdict)}\n{next_command}"
    reading = evidence.reading
    inputs = {"checkpoint": files.file_digest(model.run / "model.pth"), "intensity": reading.intensity or reading.found}
    inputs["site"] = files.file_digest(outcome.site_file) if outcome.site_file else None
    marked = sum(row["review"] for row in rows) + len(evidence.unreadable)
    record = {
        **files.header(),
        "verdict": said,
        **outcome.verdict.record(),
        "review": marked,
        "unfamiliar": int(outcome.answers.unfamiliar.sum()) if model.profile else None,
        "mode": model.mode.name,
        **outcome.site.notes,
        **digests,
        "images": listed.title,
        "site_file": outcome.site_file and outcome.site_file.name,
        "folder_id": evidence.folder_id,
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "settings": model.mode.settings | inputs | {"seed": seed},
        "skipped": dict(evidence.unreadable),
        "passed_over": listed.passed_over,
        "precision": model.engine.precision,
        **devices.provenance(model.engine.device),
    }
    files.write_json(outputs.record, record)
    page.write(outputs.page, listed, outcome.site, evidence, outcome.verdict, rows, explanations)
    if evidence.unreadable:
        reasons = [f"{name} ({reason})" for name, reason in evidence.unreadable.items()]
        warn(f"skipped {len(reasons)} images: {some(reasons)}")
    print(f"Wrote {len(rows)} predictions to {outputs.csv}, {marked} marked for review")
    print(f"Page: {outputs.page}")
    return said
