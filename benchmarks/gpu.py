"""All that needs a GPU, in pieces of limited length: its tests, the speed benchmarks and full inper18 folds on PACS.

    python benchmarks/gpu.py --out runs/gpu                 # again and again, until it exits with 0
    python benchmarks/gpu.py --out runs/trial --rehearse    # the same steps in miniature, also on a CPU

Each piece goes on where the last one ended. It exits with 3 while steps are left, and with 1 if one failed.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from common import REPO, SOURCES, sample

PARTS = ("tests", "speed", "inper18")
METHODS = "baseline mixstyle enin"
MODES = "plain single_0 single_1 selective_0_1 hoper hoper_unfiltered t3a auto"
CHAIN = ("train", "extract_stats", "tta", "analyze")  # each needs the one before
UNFINISHED = 3
HAS_GPU = "import torch; exit(not torch.cuda.is_available())"

# By step: the script, its flags, and its flags in a rehearsal.
SPEED = {
    "epoch": ("epoch.py --preset inper18", "--images 640", "--images 14 --epochs 2"),
