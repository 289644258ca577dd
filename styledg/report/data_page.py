"""The page about a fold's sources. It opens with whether the validation figure can be believed."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import ImageDraw

from styledg.data.audit.grouping import Reason
from styledg.data.decoding.images import UnreadableImage
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.data.listing.layouts import Dataset
from styledg.report import render
from styledg.report.render import Picture, Table
from styledg.runtime import files
from styledg.runtime.errors import some
from styledg.runtime.runs import Record, TrainRecord

SHOWN = 7  # images in a row
MOST_CLASSES = 12  # of which examples are shown
MUCH_SHRINKING = 6
LEAKING_SHARE = 0.05  # of the validation images
FEWEST_OF_A_CLASS = 10  # images
FEWEST_OF_A_RARE_CLASS = 25  # which has under a quarter of the usual number
WIDE = 0.3  # an interval of the accuracy that says little
SIDES = "left", "top", "right", "bottom"


class Finding(NamedTuple):
    text: str
    doubt: str = ""  # why it makes the validation figure too high, if it does


def _checks(record: TrainRecord) -> Record:
    assert record["data_checks"]
    return record["data_checks"]


def groups_found(record: TrainRecord) -> list[str]:
    lines = []
    for reason, found in _checks(record)["groups"].items():
        groups = f"{found['groups']} group" + "s" * (found["groups"] > 1)
        lines.append(f"{found['images']} images form {groups}, because {Reason[reason].words}.")
    return lines


def _margin_finding(shortcut: Record, trim: str | None) -> Finding:
    seen = f"At {shortcut['site']}, a mark in the margin alone tells {shortcut['label']} from the other classes"
    seen += f" in {shortcut['accuracy']:.0%} of cases"
    shares = [float(share) for share in (trim or "0,0,0,0").split(",")]
    if any(cells and not share for cells, share in zip(shortcut["trim"], shares)):
        advice = "Unless the class really lies there, pass --set trim=auto."
        return Finding(f"{seen}, and the model may rely on it. {advice}", "a mark in the margin gives the class away")
    cut = ", ".join(f"{share:.0%} at the {side}" for side, share in zip(SIDES, shares) if share)
    return Finding(f"{seen}. Every image is trimmed ({cut}), also when the model predicts.")


def _site_findings(checks: Record) -> Iterator[Finding]:
    if checks["within_sites"]:
        yield Finding(
            "The site gives the class away, since the sites have very different shares of the classes. So the classes "
            "weigh the same within each site, in the fit and in the validation figure."
        )
    elif checks["site_gives_class_away"]:
        advice = "Pass --set balance=on to weigh the classes within each site."
        yield Finding(f"The site gives the class away. {advice}", "the site gives the class away")
    lone = [f"{label} ({site})" for label, site in checks["classes_of_one_site"].items()]
    if lone:
        yield Finding(
            f"These classes come from one site alone: {some(lone)}. Nothing can tell such a class from its site's "
            "look, so the model may have learnt the look. Add images of it from another site.",
            "a class comes from one site alone",
        )


def findings(record: TrainRecord) -> list[Finding]:
    checks = _checks(record)
    found = list(_site_findings(checks))
    if checks["crossing"] > LEAKING_SHARE * len(record["val_files"]):
        text = (
            f"{checks['crossing']} of the {len(record['val_files'])} validation images have a relative in training. "
            "Either the split is your own, or one slide or clip makes up much of a class, or nothing names the clips. "
            "Give each clip or patient a folder, or add unrelated images."
        )
        found.append(Finding(text, "validation images have relatives in training"))
    sizes = sum(map(Counter, checks["counts"].values()), Counter[str]())
    fewest = max(FEWEST_OF_A_CLASS, min(FEWEST_OF_A_RARE_CLASS, sizes.total() / len(sizes) / 4))
    rare = [f"{label} ({size})" for label, size in sizes.items() if size < fewest]
    if rare:
        text = f"These classes have too few images to be learnt or measured: {some(rare)}. Add images of them."
        found.append(Finding(text, "a class has too few images to be learnt or measured"))
    for shortcut in checks["shortcuts"]:
        if shortcut["kind"] == "margin":
            found.append(_margin_finding(shortcut, checks["trim"]))
            continue
        measure = "size" if shortcut["kind"] == "size" else "mean colour"
        text = (
            f"At {shortcut['site']}, an image's {measure} alone tells {shortcut['label']} from the other classes in "
            f"{shortcut['accuracy']:.0%} of cases. If that comes from how the images were collected, and not from "
            "what they show, the model will fail elsewhere."
        )
        found.append(Finding(text))
    if checks["shrinks_by"] >= MUCH_SHRINKING:
        text = (
            f"The images shrink {checks['shrinks_by']:.0f}-fold on their way into the network, so anything under about "
            f"{3 * checks['shrinks_by']:.0f} pixels across all but vanishes. If small things decide the class, cut the "
            "images into tiles or crop them to the object, or raise --image-size."
        )
        found.append(Finding(text))
    return found


def _doubts(record: TrainRecord) -> list[str]:
    return list(dict.fromkeys(finding.doubt for finding in findings(record) if finding.doubt))


def _interval(record: TrainRecord) -> tuple[float, float]:
    """Wilson's, at 95%."""
    count = _checks(record)["effective_validation"]
    accuracy = record["val_accuracy"] or 0.0
    centre = (count * accuracy + 1.92) / (count + 3.84)
    reach = 1.96 * (count * accuracy * (1 - accuracy) + 0.96) ** 0.5 / (count + 3.84)
    return max(0, centre - reach), min(1, centre + reach)


def verdict(record: TrainRecord) -> str:
    checks = _checks(record)
    figure = f"The validation figure of {record['val_accuracy']:.0%}"
    if _doubts(record):
        return f"{figure} cannot be believed: {', and '.join(_doubts(record))}."
    if not checks["searched"]:
        return f"{figure} follows the papers' protocol, which does not keep related images together."
    if "FRAME" in checks["groups"] and 2 * checks["groups"]["FRAME"]["images"] > len(record["train_files"]):
        return f"{figure} may be too high: most images are frames of unnamed clips, and looks do not find them all."
    low, high = _interval(record)
    within = f"The truth for new images of these sites is likely between {low:.0%} and {high:.0%}."
    if high - low > WIDE:
        worth = round(checks["effective_validation"])
        return f"{figure} is only a rough guide, since the number of unrelated images behind it is {worth}. {within}"
    if any(shortcut["kind"] != "margin" for shortcut in checks["shortcuts"]):
        return f"{figure} can be believed if the size or colour named here really belongs to the class. {within}"
    return f"{figure} can be believed, as far as these checks go. {within}"


def _counts_table(checks: Record, classes: list[str]) -> Table:
    sites = checks["counts"]
    rows: list[list[render.Cell]] = [[name, *(counts.get(name, 0) for counts in sites.values())] for name in classes]
    return Table("counts", "Images by class and site", ["class", *sites], rows)


class _Pictures:
    def __init__(self, dataset: Dataset, record: TrainRecord) -> None:
        self.root = dataset.root
        self.preprocessing = Preprocessing.of(record["settings"])
        self.labels = {}
        self.paths: dict[tuple[str, str], list[str]] = defaultdict(list)  # by site and class, shuffled
        used = {*record["train_files"], *record["val_files"]}
        for site, samples in dataset.domains.items():
            for path, label in sorted(samples, key=lambda sample: files.digest(sample.path)):
                self.labels[path] = label
                if path in used:
                    self.paths[site, label].append(path)

    def of(self, path: str, caption: str = "") -> Picture:
        return render.picture(self.root, path, caption or self.labels.get(path, ""), self.preprocessing)

    def with_margin(self, path: str) -> Picture:
        """With a frame around what the model is given."""
        try:
            image = self.preprocessing.picture(self.root / path)
        except UnreadableImage:
            return self.of(path)
        image.thumbnail(render.THUMBNAIL_SIZE)
        if self.preprocessing.trim:
            left, top, right, bottom = (float(share) for share in self.preprocessing.trim.split(","))
            box = left * image.width, top * image.height, (1 - right) * image.width - 1, (1 - bottom) * image.height - 1
            ImageDraw.Draw(image).rectangle(box, outline="orange", width=2)
        return Picture(path, self.labels[path], render.thumbnail(image))

    def for_shortcut(self, shortcut: Record) -> list[Picture]:
        """Images of the class, and then of the others at that site."""
        own = self.paths[shortcut["site"], shortcut["label"]]
        others = [paths for (site, _), paths in self.paths.items() if site == shortcut["site"] and paths is not own]
        in_turns = [paths[turn] for turn in range(SHOWN) for paths in others if turn < len(paths)]
        return [self.with_margin(path) for path in own[:SHOWN] + in_turns[:SHOWN]]

    def examples(self, label: str) -> list[Picture]:
        by_site = {site: paths for (site, own), paths in self.paths.items() if own == label}
        in_turns = [(paths[turn], site) for turn in range(SHOWN) for site, paths in by_site.items() if paths[turn:]]
        return [self.of(path, site) for path, site in in_turns[:SHOWN]]


def write(path: Path, dataset: Dataset, record: TrainRecord) -> None:
    checks = _checks(record)
    pictures = _Pictures(dataset, record)
    groups = {}
    for line, found in zip(groups_found(record), checks["groups"].values()):
        groups[line] = [[pictures.of(member) for member in members] for members in found["examples"]]
    doubtful = []
    for found in checks["doubtful"] or []:
        doubtful.append(pictures.of(found["path"], f"{found['label']}, but looks like {found['predicted']}"))
    shown_shortcuts = {}
    for shortcut in checks["shortcuts"]:
        title = f"The {shortcut['kind']} of {shortcut['label']} at {shortcut['site']}, and of the other classes"
        shown_shortcuts[title] = pictures.for_shortcut(shortcut)
    render.page(
        "data.html",
        path,
        title=f"The training data: {', '.join(record['sources'])}",
        verdict=verdict(record),
        is_doubted=bool(_doubts(record)),
        findings=[finding.text for finding in findings(record)],
        shortcuts=shown_shortcuts,
        counts=_counts_table(checks, record["classes"]),
        examples={label: pictures.examples(label) for label in record["classes"][:MOST_CLASSES]},
        groups=groups,
        conflict_count=len(checks["conflicts"]),
        conflicts=[[pictures.of(member) for member in members] for members in checks["conflicts"][:SHOWN]],
        doubtful=None if checks["doubtful"] is None else doubtful,
    )
