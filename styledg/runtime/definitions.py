"""The definitions in the source, their digests, and the others on which each of them depends.

A definition is a function, a method, a constant, a class without its methods, or the defaults of a class's fields. Its
name is written as in hooks:Restyler.__call__. Its digest is taken from the syntax tree, and is the same on every
supported Python. Comments, docstrings, layout, annotations, messages and the names of local variables have no say.
"""

import ast
import hashlib
import linecache
import os
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from torch import nn

import styledg

PACKAGE, CLONE = Path(styledg.__path__[0]).resolve(), Path(styledg.__path__[-1]).resolve()

# What only plans, stores or reports a result. A job records its settings and its chosen classes apart from its code.
WITHOUT_SAY = (
    "report.",
    "experiment.",
    *(f"runtime.{name}:" for name in "definitions errors jobs migrate runs served_runs settings store tracing".split()),
)
REGISTRIES = {"METHODS", "MODES", "FAMILIES"}

SCRIPT = "yours.script"
DEFAULTS = "defaults"  # in place of a method's name
TOP_LEVEL = "top level"  # the statements of a file that define nothing
CALLED_UNSEEN = ("forward", "backward", "__getitem__")  # PyTorch may compile these, or run them in a worker of its own
FIELDS_WITHOUT_EFFECT = {"annotation", "returns", "type_comment", "kind", "ctx"}


def _own_files() -> dict[str, str]:
    """By the module's name below styledg."""
    paths = {path.stem: path for path in CLONE.glob("*.py")}
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        paths[".".join(parts).removesuffix(".__init__")] = path
    return {name: str(path) for name, path in paths.items()}


_files = _own_files()
# The files are read now, so that an edit during a long job is not taken for the code that the job has run.
_sources = {file: Path(file).read_bytes() for file in _files.values()}
_scripts: list[str] = []  # the files of the module SCRIPT, of which a later one overrules an earlier
_own_modules = {file: name for name, file in _files.items()}


@cache
def own_module(file: str) -> str | None:
    return _own_modules.get(str(Path(file).resolve()))


@cache
def may_be_edited(file: str) -> bool:
    generated = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or "<"  # torch.compile sets it, and writes its code there
    is_library = "-packages" in file or file.startswith(("<", generated, sysconfig.get_path("stdlib")))
    return not is_library or ("styledg" in file and own_module(file) is not None)


def module_of(file: str) -> str:
    """A user's module is known by its name alone, so that their project may move. Scripts and cells have none."""
    name = own_module(file)
    if name is not None:
        return name
    stem = Path(file).stem
    if getattr(sys.modules.get(stem), "__file__", None) == file:
        return f"yours.{stem}"
    if file not in _scripts:
        _scripts.append(file)
    return SCRIPT


@dataclass
class Module:
    statements: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))  # by definition
    imports: dict[str, str] = field(default_factory=dict)  # for each local name, the dotted one that it stands for

    @cached_property
    def spans(self) -> list[tuple[int, int, str]]:
        """The first and the last line of each statement, and its definition."""
        return [
            (min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]), node.end_lineno, name)
            for name, statements in self.statements.items()
            for node in statements
        ]

    def add(self, node: ast.stmt) -> None:
        if isinstance(node, ast.ClassDef):
            self._add_class(node)
        elif isinstance(node, ast.FunctionDef):
            self.statements[node.name].append(node)
        elif not _is_idle(node):
            for name in self._changed_by(node):
                self.statements[name].append(node)

    def _add_class(self, node: ast.ClassDef) -> None:
        rest: list[ast.stmt] = []
        for member in node.body:
            if isinstance(member, ast.FunctionDef):
                self.statements[f"{node.name}.{member.name}"].append(member)
            elif isinstance(member, ast.AnnAssign) and "ClassVar" not in ast.unparse(member.annotation):
                has_fields = node.decorator_list or "NamedTuple" in map(ast.unparse, node.bases)
                (self.statements[f"{node.name}.{DEFAULTS}"] if has_fields else rest).append(member)
            else:
                rest.append(member)
        node.body = rest
        self.statements[node.name].append(node)

    def _changed_by(self, node: ast.stmt) -> list[str]:
        """The constants that a statement sets or changes."""
        targets = getattr(node, "targets", None) or [getattr(node, "target", None) or node]
        parts = [part for target in targets for part in ast.walk(target)]
        if REGISTRIES & {getattr(part, "id", None) or getattr(part, "attr", None) for part in parts}:
            return []
        names = [part for part in parts if isinstance(part, ast.Name)]
        assigned = [name.id for name in names if isinstance(name.ctx, ast.Store)]
        return assigned or [name.id for name in names[:1] if name.id in self.statements] or [TOP_LEVEL]


def _is_idle(node: Any) -> bool:
    """Whether a statement has no say in a result: a docstring, an import, a script's entry, or a plain message."""
    if isinstance(node, ast.If):
        return ast.unparse(node.test) in ("TYPE_CHECKING", "__name__ == '__main__'")
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        called = {ast.unparse(call.func) for call in ast.walk(node) if isinstance(call, ast.Call)}
        return called <= {"print", "warn", "len"}
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Import | ast.ImportFrom | ast.Pass)


@cache
def _parsed(source: str | bytes) -> Module:
    tree = ast.parse(source)
    module = Module()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                imported = alias.name if alias.asname else alias.name.partition(".")[0]
                module.imports[alias.asname or imported] = origin + imported
    for statement in tree.body:
        module.add(statement)
    return module


def _module_in(file: str) -> Module:
    return _parsed(_sources.get(file) or "".join(linecache.getlines(file)))


@cache
def _joined_scripts(count: int) -> Module:
    joined = Module()
    for module in map(_module_in, _scripts[:count]):
        classes = tuple(f"{name}." for name in module.statements)
        kept = {name: statements for name, statements in joined.statements.items() if not name.startswith(classes)}
        joined = Module(kept | module.statements, joined.imports | module.imports)
    return joined


def _module(name: str) -> Module | None:
    if name == SCRIPT:
        return _joined_scripts(len(_scripts))
    file = _files.get(name)
    if name.startswith("yours."):
        file = getattr(sys.modules.get(name.removeprefix("yours.")), "__file__", None)
    return _module_in(file) if file else None


def _statements(name: str) -> list[Any]:
    module_name, _, local_name = name.partition(":")
    module = _module(module_name)
    return module.statements.get(local_name, []) if module else []


def is_out_of_sight(name: str) -> bool:
    """Whether it is of the user's own files, and this process has not loaded it, as analyze.py never does."""
    module_name, _, local_name = name.partition(":")
    return module_name.startswith("yours.") and not _statements(f"{module_name}:{local_name.partition('.')[0]}")


def at_line(file: str, line: int) -> list[str]:
    """The innermost definition around a line, if there is one."""
    module_name = module_of(file)
    spans = _module_in(_files.get(module_name, file)).spans
    around = sorted((first, name) for first, last, name in spans if first <= line <= last)
    return [f"{module_name}:{name}" for _, name in around[-1:]]


def _resolve(module_name: str, dotted: str) -> str:
    """The definition that a dotted name means in a module. A library's name is only spelt out."""
    module = _module(module_name)
    first, dot, rest = dotted.partition(".")
    if module and first in module.statements:
        return f"{module_name}:{first}"
    if not module or first not in module.imports:
        return dotted
    whole = module.imports[first] + dot + rest
    parts = whole.split(".")
    if parts[0] not in ("styledg", "hooks"):
        file = getattr(sys.modules.get(parts[0]), "__file__", None)
        is_the_users = module_name.startswith("yours.") and parts[1:] and file and may_be_edited(file)
        return _resolve(f"yours.{parts[0]}", ".".join(parts[1:])) if is_the_users else whole
    parts = parts[parts[0] == "styledg" :]
    for count in reversed(range(1, len(parts))):
        if ".".join(parts[:count]) in _files:
            return _resolve(".".join(parts[:count]), ".".join(parts[count:]))
    return whole


def _dotted(node: Any) -> str | None:
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


@cache
def _read(module_name: str, statement: Any) -> tuple[str, frozenset[str]]:
    """A statement in a form that only an edit with an effect changes, and the names from outside it that it reads."""
    variables: dict[str, str] = {}
    if isinstance(statement, ast.FunctionDef):
        nodes = list(ast.walk(statement))
        variables = {node.arg: node.arg for node in nodes if isinstance(node, ast.arg)}
        assigned = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
        for node in sorted(assigned, key=lambda node: (node.lineno, node.col_offset)):
            variables.setdefault(node.id, str(len(variables)))
    names = set()

    def spell(node: Any) -> str:
        if isinstance(node, list):
            return " ".join(spell(item) for item in node if not _is_idle(item))
        if isinstance(node, ast.JoinedStr):  # Python 3.12 puts empty strings between an f-string's parts.
            return f"f({spell([part for part in node.values if getattr(part, 'value', None) != ''])})"
        if dotted := _dotted(node):
            first, dot, rest = dotted.partition(".")
            if first in variables:
                names.update([dotted] if first == "self" else [])
                return variables[first] + dot + rest
            names.add(_resolve(module_name, dotted))
            return f"{dotted}={_resolve(module_name, dotted)}"
        if isinstance(node, ast.Raise):
            return "raise"
        if not isinstance(node, ast.AST):
            return ascii(node)
        # Newer Pythons add fields, which stay empty in code that older ones can read.
        fields = {name: value for name, value in ast.iter_fields(node) if value not in (None, [])}
        spelt = {name: spell(value) for name, value in sorted(fields.items()) if name not in FIELDS_WITHOUT_EFFECT}
        return f"{type(node).__name__}({' '.join(f'{name}({text})' for name, text in spelt.items() if text)})"

    return spell(statement), frozenset(names)


def digest(name: str) -> str:
    spelt = [_read(name.partition(":")[0], statement)[0] for statement in _statements(name)]
    return hashlib.sha256(" ".join(spelt).encode()).hexdigest()[:12]


def _is_a(kind: type, name: str) -> bool:
    return any(isinstance(statement, kind) for statement in _statements(name))


def _decorators(name: str) -> list[str]:
    nodes = [node for statement in _statements(name) for node in getattr(statement, "decorator_list", [])]
    return [_resolve(name.partition(":")[0], _dotted(getattr(node, "func", node)) or "") for node in nodes]


def _is_memoised(name: str) -> bool:
    return any(decorator.endswith("cache") for decorator in _decorators(name))


def _lineage(name: str) -> list[str]:
    """A class and its bases, as far as they are no library's."""
    if not _is_a(ast.ClassDef, name):
        return []
    bases = [_resolve(name.partition(":")[0], _dotted(base) or "") for base in _statements(name)[0].bases]
    return [name, *(ancestor for base in bases if base != name for ancestor in _lineage(base))]


def _needs(name: str, unseen: bool) -> Iterator[tuple[str, bool]]:
    """What a definition depends on, and whether that may run without being traced. If it does, so may all it calls."""
    module_name, _, local_name = name.partition(":")
    class_name, _, method_name = local_name.partition(".")
    lineage = _lineage(f"{module_name}:{class_name}")
    unseen = unseen or not _is_a(ast.FunctionDef, name) or _is_memoised(name) or method_name in CALLED_UNSEEN
    yield from ((other, True) for other in [*lineage, *_decorators(name)])
    if not module_name.startswith("yours."):
        yield f"{module_name}:{TOP_LEVEL}", True
    for statement in _statements(name):
        for read in _read(module_name, statement)[1]:
            if read.startswith("self."):
                yield from ((f"{kind}.{read.split('.')[1]}", True) for kind in lineage if unseen)
            elif unseen or not _is_a(ast.FunctionDef, read) or _is_memoised(read):
                yield read, True
                if read not in lineage or _is_a(ast.FunctionDef, name):  # A base's defaults are its own settings.
                    yield from ((f"{kind}.{DEFAULTS}", True) for kind in _lineage(read))


def _overrides(found: set[str]) -> Iterator[str]:
    """The methods of these classes that Python or PyTorch may call, or that stand in the way of one that has run."""
    for lineage in filter(None, map(_lineage, found)):
        methods = []
        for kind in lineage:
            module_name, _, class_name = kind.partition(":")
            module = _module(module_name) or Module()
            methods += [f"{module_name}:{name}" for name in module.statements if name.startswith(f"{class_name}.")]
        called = {method.rpartition(".")[2] for method in found.intersection(methods)} - {DEFAULTS}
        for method in methods:
            name = method.rpartition(".")[2]
            if name in called or name.startswith("__") or name in CALLED_UNSEEN or hasattr(nn.Module, name):
                yield method


def with_dependencies(names: Iterable[str]) -> set[str]:
    """These definitions, and all others whose edit could change what they do when they run as they have."""
    visited: set[tuple[str, bool]] = set()
    found: set[str] = set()
    pending = {(name, False) for name in names}
    while pending:
        name, unseen = pending.pop()
        visited.add((name, unseen))
        if _statements(name) and not name.startswith(WITHOUT_SAY):
            found.add(name)
            pending |= set(_needs(name, unseen)) - visited
        if not pending:
            pending = {(method, False) for method in _overrides(found)} - visited
    return found
