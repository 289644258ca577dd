"""The named data sets: what is published about them, and the demo set, which is built here."""

import tempfile
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from styledg.data.listing import demo_styles
from styledg.runtime.errors import UserError

# PACS's official validation lists, as RSC's repository keeps them, and the number of lines in each.
PACS_LISTS = (
    "https://raw.githubusercontent.com/DeLightCMU/RSC/8295dc7cecab11320ba8018363187dee956c7e87/"
    "Domain_Generalization/data/correct_txt_lists"
)
PACS_LIST_LINES = {"art_painting": 208, "cartoon": 237, "photo": 171, "sketch": 398}


@dataclass(frozen=True)
class Source:
    """Files of a Hugging Face data set repository, or an archive at a URL or path."""

    location: str
    pattern: str = ""  # the files to take from a repository; empty for an archive
    revision: str = "main"
    sha256: str | None = None  # for a source of one file
    lists: bool = False  # whether PACS_LISTS are fetched with it


@dataclass(frozen=True)
class Known:
    """What is published about a named data set."""

    name: str
    counts: dict[str, int]  # images per domain
    folders: tuple[str, ...] = ()  # other names of the top folder
    domain_aliases: dict[str, str] = field(default_factory=dict)  # by `plain_name`
    numbered_classes: tuple[str, ...] = ()  # for layouts that call the classes 0, 1, ...
    sources: tuple[Source, ...] = ()

    def domain(self, spelling: str) -> str | None:
        """Return the published name of the domain that is spelt so, or None if there is none."""
        names = {plain_name(name): name for name in self.counts}
        names.update(self.domain_aliases)
        return names.get(plain_name(spelling))


def plain_name(name: str) -> str:
    """Strip a name of what people spell differently: case, spaces, underscores and hyphens."""
    folded = unicodedata.normalize("NFC", name).casefold()
    return "".join(character for character in folded if character not in " _-")


def published_domain(known: Known | None, spelling: str) -> str:
    """Return a domain's published name if it has one, and otherwise the name as it is spelt."""
    if known is None:
        return spelling
    return known.domain(spelling) or spelling


DATASETS = {
    "pacs": Known(
        "PACS",
        {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929},
        folders=("kfold",),
        numbered_classes=("dog", "elephant", "giraffe", "guitar", "horse", "house", "person"),
        sources=(
            Source(
                "flwrlabs/pacs",
                "data/train-00000-of-00001.parquet",
                "394113073258ead631f617d2e13bb377c0715c4b",
                "4fc041ee92eec6043fe6e2859e8bdd138e5f958bc621afd153879812cbe65ff5",
                lists=True,
            ),
            Source("https://github.com/MachineLearning2020/Homework3-PACS/archive/d586a6c.zip", lists=True),
        ),
    ),
    "vlcs": Known(
        "VLCS",
        {"Caltech101": 1415, "LabelMe": 2656, "SUN09": 3282, "VOC2007": 3376},
        domain_aliases={"caltech": "Caltech101", "sun": "SUN09", "pascal": "VOC2007"},
        numbered_classes=("bird", "car", "chair", "dog", "person"),
        sources=(Source("PTeterwak/DomainBed_OOP", "all/VLCS.tar.gz"),),
    ),
    "officehome": Known(
        "OfficeHome",
        {"Art": 2427, "Clipart": 4365, "Product": 4439, "Real World": 4357},
        folders=("OfficeHomeDataset_10072016", "office_home_dg"),
        sources=(Source("flwrlabs/office-home", "data/*.parquet"),),
    ),
    "demo": Known("demo", {"chalk": 450, "ink": 449, "neon": 449, "weave": 449}),
}


def lookup(name: str) -> Known | None:
    return DATASETS.get(plain_name(name))


def recognise(domains: list[str]) -> Known | None:
    """Return the named data set that has exactly these domains, in any spelling."""
    for known in DATASETS.values():
        published = [known.domain(name) or "" for name in domains]
        if sorted(published) == sorted(known.counts):
            return known
    return None


def build_demo(folder: Path) -> None:
    """Draw the demo set beside `folder`, and give it that name once it is whole."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".demo-") as scratch:
        staged = Path(scratch) / "demo"
        demo_styles.draw_digits(staged)
        try:
            staged.rename(folder)
        except OSError:
            another_process_was_quicker = all((folder / style).is_dir() for style in demo_styles.STYLES)
            if not another_process_was_quicker:
                raise UserError(
                    f"{folder} is in the way of the demo set. Move it, or pass another --data-root."
                ) from None
