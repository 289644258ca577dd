"""The rules of docs/map.md, and the names that a release offered."""

import ast
import graphlib
import inspect
import json
import subprocess
import sys

import pytest
from support import REPO

import cli

SCRIPTS = {stage.replace("-", "_") for stage in cli.STAGES} - {"run_all"}
TOP = sorted(path.stem for path in REPO.glob("*.py"))
FOLDERS = [path.parent for path in REPO.glob("*/__init__.py")]
RELEASED = json.loads((REPO / "tests/released/392bacb.json").read_text())


def imports():
    """Of each module, also those inside functions."""
    paths = [*REPO.glob("*.py"), *(path for folder in FOLDERS for path in folder.glob("[!_]*.py"))]
    modules = {".".join(path.relative_to(REPO).with_suffix("").parts): path for path in paths}
    found = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                found[name] |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return {name: wanted & modules.keys() for name, wanted in found.items()}


def test_the_top_is_short_and_imports_run_one_way():
    graph = imports()
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
    assert len(TOP) <= 23 and not graph["hooks"]
    for name, wanted in graph.items():
        assert wanted & SCRIPTS == ({"train"} if name == "tune" else set()), name
        assert name in SCRIPTS or "flags" not in wanted, name


def check(owner, names):
    for name, released in names.items():
        value = getattr(owner, name)
        if isinstance(released, dict):
            check(value, released)
        elif released:
            now = [parameter for parameter in inspect.signature(value).parameters if parameter != "self"]
            assert now[: len(released.split())] == released.split(), name


@pytest.mark.parametrize("module", RELEASED)
def test_released_names_resolve_with_their_parameters(module):
    check(__import__(module), RELEASED[module])


def python(code, cwd):
    code = f"import sys; sys.path.append({str(REPO)!r}); {code}"
    return subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize("first", ["cli", "datasets", "hooks", "metrics", "prototypes"])
def test_an_old_name_is_the_moved_module_even_beside_a_folder_of_that_name(tmp_path, first):
    (tmp_path / "runs").mkdir()
    result = python(f"import {first}, runs, plumbing.runs; assert runs is plumbing.runs", tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_programs_own_module_keeps_its_name(tmp_path):
    (tmp_path / "report.py").write_text("print('mine')")
    assert python("import modes, report", tmp_path).stdout == "mine\n"
