"""Style-statistics methods for domain generalisation."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from styledg.runtime.errors import UserError as UserError
    from styledg.site.predictor import Predictor as Predictor

__version__ = "0.2.0"

ON_DEMAND = {"Predictor": "styledg.site.predictor", "UserError": "styledg.runtime.errors"}


def _join_the_clone(clone: Path) -> None:
    """Let the files at the top of a clone import as styledg.models and so on, as they do from a wheel.

    Under their bare names, datasets.py would shadow Hugging Face's package.
    """
    __path__.append(str(clone))
    # The manual's `import hooks` has to be this very module, or a method that is added there would be unknown here.
    bare = find_spec("hooks")
    if bare and bare.origin and Path(bare.origin).resolve() == (clone / "hooks.py").resolve():
        globals()["hooks"] = sys.modules["styledg.hooks"] = import_module("hooks")


if not Path(__file__).with_name("hooks.py").exists():
    _join_the_clone(Path(__file__).parent.parent)


def __getattr__(name: str) -> Any:
    """Most stages need no Predictor, and importing it takes a while."""
    if name in ON_DEMAND:
        return getattr(import_module(ON_DEMAND[name]), name)
    raise AttributeError(f"module 'styledg' has no attribute '{name}'")
