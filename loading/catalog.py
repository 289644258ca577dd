"""What is published about the named data sets: domains, counts, other spellings and sources."""

import unicodedata
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Source:
    """Files of a Hugging Face data set repository, or an archive at a URL."""

    location: str
    pattern: str = ""
    revision: str = "main"
    sha256: str | None = None  # of the one file
    lists: bool = False  # fetch PACS_LISTS with it


# The official validation lists, as RSC's repository keeps them, and their lines.
PACS_LISTS = (
    "https://raw.githubusercontent.com/DeLightCMU/RSC/8295dc7cecab11320ba8018363187dee956c7e87/"
    "Domain_Generalization/data/correct_txt_lists"
)
PACS_LIST_LINES = {"art_painting": 208, "cartoon": 237, "photo": 171, "sketch": 398}


@dataclass(frozen=True)
class Known:
    name: str
    counts: dict[str, int]  # images per domain
    folders: tuple[str, ...] = ()  # other names of the top folder
    domain_aliases: dict[str, str] = field(default_factory=dict)  # by `plain_name`
    numbered_classes: tuple[str, ...] = ()  # for layouts that call the classes 0, 1, ...
    sources: tuple[Source, ...] = ()

    def domain(self, spelling: str) -> str | None:
        names = {plain_name(name): name for name in self.counts} | self.domain_aliases
        return names.get(plain_name(spelling))


def plain_name(name: str) -> str:
    """A name without what people spell differently: case, spaces, underscores, hyphens."""
    return "".join(c for c in unicodedata.normalize("NFC", name).casefold() if c not in " _-")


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
    """The named data set that has exactly these domains, in any spelling."""
    for known in DATASETS.values():
        if sorted(known.domain(name) or "" for name in domains) == sorted(known.counts):
            return known
    return None
