#!/usr/bin/env bash
# The whole experiment: sets up Python, then runs run_all.py, which lists the methods and modes. See --help.
set -eo pipefail
HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
source "$HERE/environment.sh"
use_python "$HERE/requirements.txt"
exec "$PYTHON" "$HERE/run_all.py" "$@"
