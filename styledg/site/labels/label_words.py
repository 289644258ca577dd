"""What a person meant by the word in a column of labels."""

import difflib
import re
from collections.abc import Sequence

from styledg.data.listing.class_names import NO_CLASS_WORDS
from styledg.data.listing.table_files import spelling
from styledg.runtime.errors import UserError, some
from styledg.site.labels.answers import CANNOT_TELL, OTHER

EMPTY = {"", "na", "n/a", "#n/a", "#nv", "nan", "<na>", "null"}
NEAR_MISS = 0.72  # difflib's ratio, from which a word is taken for a misspelt class


def _letters(word: str) -> str:
    return re.sub(r"[\W_]", "", spelling(word))


def meaning(word: str, classes: Sequence[str], where: str) -> str | None:
    """A class, CANNOT_TELL, OTHER and a name, or None for an empty cell. A near miss is refused, never guessed."""
    if word in classes:
        return word
    for name in classes:
        if spelling(name) == spelling(word):
            return name
    if word.casefold() in EMPTY:
        return None
    if stated := re.fullmatch(r"other\s*(?::\s*(.*))?", word, re.IGNORECASE):
        return OTHER + (stated[1] or "unnamed")
    if not _letters(word) or _letters(word) in (*NO_CLASS_WORDS, "none"):
        return CANNOT_TELL
    meant = probably_meant(word, classes)
    if meant or len(_letters(word)) < 3 or _letters(word).isdigit() or _letters(word) in ("yes", "true", "false"):
        guess = f"Did you mean {' or '.join(meant[:3])}?" if meant else f"The classes are {some(list(classes), 12)}."
        raise UserError(
            f"{where} has the label '{word}', which is no class. {guess}\n"
            f"Write the class in full, '{CANNOT_TELL}', or '{OTHER}{word}' for a class that the model lacks."
        )
    return OTHER + word


def probably_meant(word: str, classes: Sequence[str]) -> list[str]:
    """The classes of which the word is an abbreviation, a misspelling, or a longer form such as 'benign?'."""
    letters = _letters(word)
    meant = []
    for name in classes:
        parts = re.findall(r"[^\W_]+", spelling(name))
        initials = "".join(part[0] for part in parts)
        whole = _letters(name)
        if whole.startswith(letters) or letters in (initials, *parts) or (len(whole) > 2 and whole in letters):
            meant.append(name)
    by_letters = {_letters(name): name for name in classes}
    misspelt = difflib.get_close_matches(letters, by_letters, n=1, cutoff=NEAR_MISS)
    return meant or [by_letters[match] for match in misspelt]
