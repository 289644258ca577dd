"""Which code a training method or a test-time mode ran with, so that a user's edit makes its finished jobs stale.

A class that is as we shipped it is recorded as "revision N". We raise its attribute `revision` only when its results
change, so rewriting it for a reader leaves every stored run finished. shipped_code.txt lists the definitions that we
ship, and any other definition that the class uses adds its digest to the record.

A digest is taken from the syntax tree, and is the same on every supported Python. Comments, docstrings, layout, type
annotations and the names of local variables have no say in it.
"""

import ast
import copy
import hashlib
import inspect
import json
import linecache
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

PACKAGE = Path(__file__).resolve().parent.parent
SHIPPED_CODE = Path(__file__).with_name("shipped_code.txt")
FIELDS_WITHOUT_EFFECT = {"annotation", "returns", "type_comment", "kind", "ctx"}


class Definition(NamedTuple):
    """A class, function or constant at the top of a file."""

    file: str
    name: str


def version(kind: type) -> str:
    """What a job records as its setting `code`."""
    shipped = f"revision {getattr(kind, 'revision', 1)}"
    edits = sorted(digest_of(definition) for definition in edited(kind))
    if not edits:
        return shipped
    return f"{shipped} with edits {_short_digest(edits)}"


def edited(kind: type) -> list[Definition]:
    """The definitions behind a class that we did not ship as they now are."""
    return [definition for definition in used_by(kind) if listing_line(definition) not in _shipped_lines()]


def listing_line(definition: Definition) -> str:
    return f"{definition.name} {digest_of(definition)}"


@cache
def _shipped_lines() -> set[str]:
    return set(SHIPPED_CODE.read_text().splitlines())


def used_by(kind: type) -> set[Definition]:
    """A class, its bases, and all that they use from their own files or, in styledg, from their own folders."""
    found = set()
    pending = class_and_bases(kind)
    while pending:
        definition = pending.pop()
        if definition not in found and definition.name in definitions(definition.file):
            found.add(definition)
            pending.extend(_references(definition))
    return found


def class_and_bases(kind: type) -> list[Definition]:
    return [Definition(_file_of(base), base.__name__) for base in kind.__mro__[:-1]]


def _file_of(kind: type) -> str:
    """A class from a notebook or from runpy has no module, but its functions know their file."""
    if file := getattr(sys.modules.get(kind.__module__), "__file__", None):
        return file
    functions = filter(inspect.isfunction, vars(kind).values())
    return next((function.__code__.co_filename for function in functions), "")


def _tree(file: str) -> ast.Module:
    return _parse("".join(linecache.getlines(file)))


@cache
def _parse(source: str) -> ast.Module:
    """Without docstrings."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return tree


def definitions(file: str) -> dict[str, ast.stmt]:
    return _definitions(_tree(file))


@cache
def _definitions(tree: ast.Module) -> dict[str, ast.stmt]:
    found: dict[str, ast.stmt] = {}
    for node in tree.body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            names = target.elts if isinstance(target, ast.Tuple) else [target]
            found |= {name.id: node for name in names if isinstance(name, ast.Name)}
    return found


def _references(definition: Definition) -> Iterator[Definition]:
    """What each name in a definition may stand for."""
    imported = _imports_from_same_folder(definition.file)
    for node in _nodes(definitions(definition.file)[definition.name]):
        if isinstance(node, ast.Name):
            yield imported.get(node.id, Definition(definition.file, node.id))
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in imported:
            yield Definition(imported[node.value.id].file, node.attr)


@cache
def _imports_from_same_folder(file: str) -> dict[str, Definition]:
    """By the name that a file of styledg imports. A whole module is a definition without a name."""
    folder = Path(file).resolve().parent
    if folder.parent != PACKAGE:
        return {}
    imported = {}
    for node in _tree(file).body:
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[:2] == ["styledg", folder.name]:
            module = (node.module or "").split(".")[2:]
            for alias in node.names:
                if module:
                    imported[alias.name] = Definition(str(folder / f"{module[0]}.py"), alias.name)
                else:
                    imported[alias.name] = Definition(str(folder / f"{alias.name}.py"), "")
    return imported


def _fields(node: ast.AST) -> Iterator[tuple[str, Any]]:
    """Newer Pythons add fields, which stay empty in code that older ones can read."""
    for name, value in ast.iter_fields(node):
        if name not in FIELDS_WITHOUT_EFFECT and value is not None and value != []:
            yield name, value


def _nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Like ast.walk, but depth first and without annotations."""
    yield node
    for _, value in _fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield from _nodes(child)


def digest_of(definition: Definition) -> str:
    return _digest(_tree(definition.file), definition.name)


@cache
def _digest(tree: ast.Module, name: str) -> str:
    node = copy.deepcopy(_definitions(tree)[name])
    keywords = {keyword.arg for keyword in ast.walk(tree) if isinstance(keyword, ast.keyword)}
    for member in node.body if isinstance(node, ast.ClassDef) else [node]:
        if isinstance(member, ast.FunctionDef):
            _number_variables(member, keywords)
    return _short_digest(_as_lists(node))


def _number_variables(function: ast.FunctionDef, keywords: set[str | None]) -> None:
    """Rename its variables 0, 1, 2 ... in place. A parameter that some call passes by its name keeps that name."""
    numbers: dict[str, str] = {}
    for node in _nodes(function):
        if isinstance(node, ast.arg):
            numbers.setdefault(node.arg, node.arg if node.arg in keywords else str(len(numbers)))
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            numbers.setdefault(node.id, str(len(numbers)))
    for node in _nodes(function):
        if isinstance(node, ast.arg):
            node.arg = numbers[node.arg]
        elif isinstance(node, ast.Name):
            node.id = numbers.get(node.id, node.id)


def _as_lists(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_lists(item) for item in value]
    if isinstance(value, ast.JoinedStr):  # Python 3.12 puts empty strings between an f-string's parts
        return ["f-string", [_as_lists(part) for part in value.values if getattr(part, "value", None) != ""]]
    if isinstance(value, ast.AST):
        return [type(value).__name__, {name: _as_lists(field) for name, field in _fields(value)}]
    return ascii(value)


def _short_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def is_as_shipped(kind: type) -> bool:
    return kind.__module__.startswith("styledg.") and not edited(kind)
