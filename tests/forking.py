"""Runs the scripts of any tree, each in a fresh fork of a process that has imported the libraries and none of ours.

It reads a line of JSON for each command, and answers with one: the exit status and what was printed.
"""

import json
import os
import runpy
import sys
import tempfile
import traceback

import scipy.optimize  # noqa: F401
import scipy.stats  # noqa: F401
import sklearn.metrics  # noqa: F401
import torch.utils.tensorboard  # noqa: F401
import torchvision  # noqa: F401


def run_script(argv, output):
    os.dup2(output.fileno(), 1)
    os.dup2(output.fileno(), 2)
    sys.argv = argv
    sys.path[0] = os.path.dirname(argv[0])  # noqa: PTH120
    status = 0
    try:
        runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as stop:
        print(stop.code)
        status = int(bool(stop.code))
    except BaseException:
        traceback.print_exc()
        status = 2
    print(f"site is loaded: {'styledg.site' in sys.modules}", flush=True)
    os._exit(status)


if __name__ == "__main__":
    for line in sys.stdin:
        with tempfile.TemporaryFile("w+") as output:
            if os.fork() == 0:
                run_script(json.loads(line), output)
            status = os.waitstatus_to_exitcode(os.wait()[1])
            output.seek(0)
            print(json.dumps([status, output.read()]), flush=True)
