"""One self-contained page on a site's predictions: the verdict, the class counts, and the images worth a look."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from PIL import Image

from loading.images import UnreadableImage, decode
from plumbing import files
from plumbing.records import Verdict

SHOWN = 24  # images in a gallery
LISTED = 40  # classes
THUMBNAIL = 128
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white; max-width: 1000px; margin: 2em auto;
       padding: 0 1em; overflow-wrap: anywhere; }
td, th { padding: 0.15em 0.7em; text-align: right; } td:first-child, th:first-child { text-align: left; }
meter { width: 6em; }
.gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(136px, 1fr)); gap: 1em 0.5em; }
figure { margin: 0; font-size: 12px; } figure img { display: block; height: 128px; width: 128px; object-fit: contain; }
"""

Gallery = Sequence[tuple[str, str]]  # each image's path below the folder, and its caption


def thumbnail(image: Image.Image) -> str:
    """As an address that holds the picture."""
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(buffer := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _gallery(heading: str, images: Gallery, folder: Path, intensity: str | None) -> str:
    figures = []
    for name, caption in images[:SHOWN]:
        try:
            picture = f'<img alt="" src="{thumbnail(decode(folder / name, intensity)[0])}">'
        except UnreadableImage as reason:  # it has changed since it was classified
            picture = escape(str(reason))
        figures.append(f"<figure>{picture}<figcaption><b>{escape(caption)}</b><br>{escape(name)}</figcaption></figure>")
    part = f" ({SHOWN} of {len(images)})" if len(images) > SHOWN else ""
    return f'<h2>{heading}{part}</h2>\n<div class="gallery">{"".join(figures)}</div>' if images else ""


def _counts(verdict: Verdict) -> str:
    here, there = verdict["class_counts"], verdict["source_class_counts"]
    columns = {"predicted here": here} | ({"in training": there} if there else {})

    def cell(counts: Mapping[str, int], name: str) -> str:
        share = counts[name] / sum(counts.values())
        return f'<td>{counts[name]} ({share:.0%}) <meter value="{share:.3f}"></meter></td>'

    names = sorted(here, key=lambda name: -here[name])
    rows = [f"<tr><td>{escape(n)}</td>{''.join(cell(own, n) for own in columns.values())}</tr>" for n in names[:LISTED]]
    rest = f"<p>The JSON file lists the other {len(names) - LISTED} classes.</p>" if len(names) > LISTED else ""
    header = "".join(f"<th>{title}</th>" for title in ["class", *columns])
    return f"<h2>Classes</h2>\n<table><tr>{header}</tr>{''.join(rows)}</table>{rest}"


def write(path: Path, folder: Path, verdict: Verdict, galleries: Mapping[str, Gallery], intensity: str | None) -> None:
    title = escape(f"Predictions for {folder.absolute().name}")
    parts = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>{title}</title><style>{STYLE}</style>\n<h1>{title}</h1>",
        *(f"<p>{escape(line)}</p>" for line in verdict["verdict"].splitlines()),
        _counts(verdict),
        *(_gallery(heading, images, folder, intensity) for heading, images in galleries.items()),
    ]
    files.write_text(path, "\n".join(parts) + "\n</html>\n")
