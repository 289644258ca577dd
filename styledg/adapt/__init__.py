"""Test time: the modes of the two papers and their rivals, and the registry that names them.

A mode is a dataclass whose fields are its settings, and a line in MODES. No mode sees a label.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from styledg.adapt.hoper import T3A, HoPer, Prototypes, StyleHoPer, StyleT3A, UnfilteredHoPer, homeoscore
from styledg.adapt.protocol import Method, drive
from styledg.adapt.restyling import Nearest, StyleTTA
from styledg.adapt.rivals import LAME, SAR, BatchStatistics, DeYO, OriginalT3A, Tent
from styledg.adapt.views import Views
from styledg.hooks import Share

__all__ = ["MODES", "HoPer", "Method", "Prototypes", "Views", "drive", "homeoscore"]
__all__ += ["Share", "Tensor", "dataclass", "torch"]  # for a mode of your own, at the end of this file

# By the name that --mode takes, in the order of the report. "style" stands for any style, such as single_1.
# The modes that are fitted to a whole site add themselves, in site/unlabelled/auto.py.
MODES: dict[str, type[Method]] = {
    "plain": Method,
    "style": StyleTTA,
    "nearest": Nearest,
    "bn": BatchStatistics,
    "tent": Tent,
    "sar": SAR,
    "deyo": DeYO,
    "lame": LAME,
    "t3a": T3A,
    "t3a_original": OriginalT3A,
    "hoper_unfiltered": UnfilteredHoPer,
    "hoper": HoPer,
    "style+hoper": StyleHoPer,
    "style+t3a": StyleT3A,
}
