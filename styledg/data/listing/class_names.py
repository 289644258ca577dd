"""Whether the names that a data set gives as its classes can be those."""

import re
import shlex
from collections.abc import Mapping, Sequence

from styledg.data.listing.catalog import plain_name
from styledg.runtime.errors import UserError, some

# What people write where they could not tell the class, in lower case and without spaces or marks.
NO_CLASS_WORDS = set(
    "cannottell canttell cannotsay cantsay unsure notsure uncertain unclear unknown dontknow donotknow idk skip "
    "skipped indeterminate undetermined inconclusive equivocal ambiguous unreadable illegible ungradable "
    "nondiagnostic notassessable tbd todo review maybe".split()
)


def check(domains: Mapping[str, Sequence[tuple[str, str]]]) -> None:
    """`domains` has each image's path and label. Many data sets have a folder `unknown`, which is a class to learn."""
    every = [sample for samples in domains.values() for sample in samples]
    sorted_so = {label for path, label in every if label.lower() == "unknown" and label in path.split("/")}
    _refuse_no_class({label for _, label in every} - sorted_so)
    classes_by_domain = {name: {label for _, label in samples} for name, samples in domains.items()}
    for name, classes in classes_by_domain.items():
        others = set().union(*(theirs for other, theirs in classes_by_domain.items() if other != name))
        _refuse_other_classes(name, classes, others)


def _refuse_no_class(classes: set[str]) -> None:
    """A -1 is a class where 1 is the only other, or where there are more negative ones."""
    minus_one = {name for name in classes if re.fullmatch(r"-1([.,]0+)?", name)}
    if len(classes) <= 2 or any(re.match(r"-\d", name) for name in classes - minus_one):
        minus_one = set()
    doubtful = minus_one | {name for name in classes if re.sub(r"[\W_]", "", name.casefold()) in NO_CLASS_WORDS}
    if doubtful:
        name = min(doubtful)
        raise UserError(
            f"some images are labelled '{name}', which usually says that their class is not known.\n"
            f"If so, pass --exclude {shlex.quote(name)}. If it is a class to learn, rename it, as in 'class {name}'."
        )


def _refuse_other_classes(domain: str, classes: set[str], others: set[str]) -> None:
    """A domain may not spell a class differently from the others, or share too few classes with them."""
    only_here = classes - others
    only_elsewhere = others - classes
    respelled = {plain_name(label) for label in only_here} & {plain_name(label) for label in only_elsewhere}
    if not respelled and 2 * len(classes & others) >= min(len(classes), len(others)):
        return
    message = (
        f"the class names of {domain} do not match the other domains'. Only in {domain}: {some(sorted(only_here))}; "
        f"only elsewhere: {some(sorted(only_elsewhere))}.\n"
    )
    if respelled or classes & others:
        raise UserError(message + "Give each class the same name in every domain.")
    raise UserError(
        f"{message}Which level holds the classes? If it is that of {domain}, move those folders into one for their "
        f"site. If it is that of {min(classes)}, move these up a level, or name them alike at every site."
    )
