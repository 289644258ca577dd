"""Write shipped_code.txt again, after a change to one of our own methods or modes: python tests/released/record_code.py

Stored runs then still count as finished. If the change alters results, also raise the class's `revision`.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from styledg import adapt, hooks
    from styledg.runtime import code_versions

    kinds = [*hooks.METHODS.values(), hooks.FeatureMethod, hooks.EmbeddingMethod, *adapt.MODES.values()]
    lines = {code_versions.listing_line(definition) for kind in kinds for definition in code_versions.used_by(kind)}
    code_versions.SHIPPED_CODE.write_text("".join(f"{line}\n" for line in sorted(lines)))
