"""Released names that have moved, so that a program written against a release keeps working."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

TOP = Path(__file__).resolve().parent.parent

# A released module, and the module that it is now.
MOVED = {
    **{name: f"plumbing.{name}" for name in "devices errors files jobs runs".split()},
    **{name: f"loading.{name}" for name in "batches catalog demo_data image_cache images".split()},
    **{name: f"reporting.{name}" for name in "accuracy_table claims collect figures render report".split()},
    **{name: f"reporting.{name}" for name in "significance tables".split()},
    "plots": "reporting.drawing",
    "learner": "optimisation.learner",
    "embeddings": "adaptation.embeddings",
    "deeplab": "segmentation.deeplab",
    "segment_data": "segmentation.label_maps",
    "segment_report": "segmentation.summary",
}
# A module that is still there, and those that took over some of its names.
SPLIT = {
    "flags": ["loading.selection", "plumbing.arguments", "recipes"],
    "segmentation": ["segmentation.fit_and_score"],
    "optimisation.learner": ["optimisation.optimisers"],
    "models": ["backbones.weights"],
}


def former_names(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module in SPLIT."""

    def look_up(name: str) -> Any:
        # A name that starts a submodule's import, or a probe for a dunder, must not load the others.
        if not name.startswith("_") and not (TOP / module / f"{name}.py").exists():
            for heir in map(importlib.import_module, SPLIT[module]):
                if name in vars(heir):
                    return vars(heir)[name]
        raise AttributeError(f"module '{module}' has no attribute '{name}'")

    return look_up


class _Finder:
    """Comes before Python's own, which would take a user's runs/ or images/ folder for a package."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in MOVED:
            return None
        ours = next((index for index, entry in enumerate(sys.path) if Path(entry).resolve() == TOP), len(sys.path))
        theirs = PathFinder.find_spec(name, sys.path[:ours])  # a program's own module of that name came first before
        return theirs if theirs and theirs.origin else ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


sys.meta_path.insert(0, _Finder())
