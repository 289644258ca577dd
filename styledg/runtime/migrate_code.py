"""The setting `code` as release a6e2373 recorded it: a digest of source text, ours included.

That text has been rewritten since, so migrate_code.json keeps what the digests were taken from. `digests` are those of
the release's own methods and modes, and `texts` are the definitions on which a user's class could build.
"""

import ast
import copy
import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from styledg import hooks
from styledg.runtime import code_versions, files
from styledg.runtime.code_versions import PACKAGE, Definition


@cache
def _release() -> dict[str, Any]:
    return json.loads(Path(__file__).with_suffix(".json").read_bytes())


def code_version(saved: str, kind: Any = None) -> str:
    """As code_versions.version would have recorded it. A digest that fits nothing stays, and so counts as a change."""
    if not re.fullmatch("[0-9a-f]{16}", saved):
        return saved
    if saved in _release()["digests"]:
        return "revision 1"
    if isinstance(kind, type) and saved in (_old_digest(kind, parentheses) for parentheses in (False, True)):
        return code_versions.version(kind)
    return saved


def _old_digest(kind: type, parentheses: bool) -> str | None:
    """Of a user's class as it is now, on our definitions as they were. None if those have been edited since."""
    texts: dict[str, str] = {}
    by_user = set()
    for base in code_versions.class_and_bases(kind):
        ours = _old_definitions(base.file)
        defined = code_versions.definitions(base.file) | ours
        pending = [base.name]
        while pending:
            name = pending.pop()
            if name in defined and name not in texts:
                texts[name] = _unparse(defined[name], parentheses)
                pending += [node.id for node in ast.walk(defined[name]) if isinstance(node, ast.Name)]
                if name not in ours:
                    by_user.add(Definition(base.file, name))
    return files.digest(texts) if by_user.issuperset(code_versions.edited(kind)) else None


def _old_definitions(file: str) -> dict[str, ast.stmt]:
    path = Path(file).resolve()
    if path == Path(hooks.__file__).resolve():
        texts = _release()["texts"]["hooks"]
    elif path.parent == PACKAGE / "adapt":
        texts = _release()["texts"]["adapt"]
    else:
        texts = {}
    return {name: ast.parse(text).body[0] for name, text in texts.items()}


def _unparse(definition: ast.stmt, parentheses: bool) -> str:
    """Python 3.10 writes `(a, b) = pair`, and later ones write `a, b = pair`. This gives either, on any of them."""

    def spelt(target: ast.expr) -> ast.expr:
        if not isinstance(target, ast.Tuple):
            return target
        bare = ast.unparse(target)[1:-1]
        return ast.Name(f"({bare})" if parentheses else bare)

    definition = copy.deepcopy(definition)
    for node in ast.walk(definition):
        if isinstance(node, ast.Assign):
            node.targets = [spelt(target) for target in node.targets]
        elif isinstance(node, ast.For | ast.comprehension):
            node.target = spelt(node.target)
    return ast.unparse(definition)
