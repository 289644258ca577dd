"""What stands behind each paper's tables and figures. run_all.py --paper runs these rows, and you may edit them.

The seeds are each preset's, in train.py's SEEDS. Both papers state their settings, so nothing is tuned.
"""

from typing import NamedTuple


class Row(NamedTuple):
    shown_in: str
    preset: str
    methods: list[str]
    modes: list[str]


INPER_MODES = ["plain", "hoper_unfiltered", "hoper"]  # its rows "- HoPer", "- HomeoScore" and "InPer"
# InPer's text names the ratios 1/4, which is the default, and 1/8. It gives no other value of its Figure 4.
OTHER_PATCH_RATIOS = 0.5, 0.125, 0.0625
TEST_BATCHES = 2, 8, 32, 128

PLANS = {
    "thesis": [
        Row("every table and figure", "thesis", ["baseline"], ["plain", "all"]),
        Row("the reference of its tables", "thesis", ["mixstyle"], ["plain"]),
    ],
    "inper": [
        Row("Table 1", "inper18", ["baseline", "mixup", "rsc", "mixstyle", "dsu"], ["plain"]),
        Row("Table 1, Figures 3, 4a and 4b", "inper18", ["enin"], INPER_MODES),
        Row("Table 2", "inper50", ["baseline", "rsc"], ["plain"]),
        Row("Table 2", "inper50", ["enin"], INPER_MODES),
        Row("Figure 4c", "inper18", [f"enin@patch_ratio={ratio}" for ratio in OTHER_PATCH_RATIOS], ["plain", "hoper"]),
        Row("Figure 4c", "inper18", ["enin"], [f"hoper@patch_ratio={ratio}" for ratio in OTHER_PATCH_RATIOS]),
        Row(
            "Figure 4d",
            "inper18",
            ["enin"],
            [f"{mode}@batch_size={size}" for mode in ("hoper", "t3a", "tent") for size in TEST_BATCHES],
        ),
    ],
}

DATA_SETS = {"thesis": ["PACS", "VLCS"], "inper": ["PACS", "OfficeHome"]}


def modes_by_preset(papers: list[str], in_place: str | None = None) -> dict[str, dict[str, list[str]]]:
    """By preset, each method's modes. With `in_place`, every row runs with that preset."""
    plan: dict[str, dict[str, list[str]]] = {}
    for row in (row for paper in papers for row in PLANS[paper]):
        by_method = plan.setdefault(in_place or row.preset, {})
        for method in row.methods:
            by_method[method] = list(dict.fromkeys([*by_method.get(method, []), *row.modes]))
    return plan
