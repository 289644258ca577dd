"""Style-statistics methods for domain generalisation."""

from pathlib import Path
from typing import Any

# In a clone, the scripts and models.py, hooks.py and datasets.py stand one level up; a wheel has them in here. Either
# way they import as styledg.models and so on, so that datasets.py cannot shadow Hugging Face's package.
if not Path(__file__).with_name("hooks.py").exists():
    __path__.append(str(Path(__file__).parent.parent))


def __getattr__(name: str) -> Any:
    """On demand, since most stages do not need it."""
    if name == "Predictor":
        from styledg import predictor

        return predictor.Predictor
    raise AttributeError(f"module 'styledg' has no attribute '{name}'")
