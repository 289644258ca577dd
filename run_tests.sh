#!/usr/bin/env bash
# The test command; its arguments go to pytest. Tests on real data read $DATA_ROOT, and skip without it.
set -eo pipefail
HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
source "$HERE/environment.sh"
use_python "$HERE/requirements.txt" "$HERE/requirements-dev.txt"
if [ -d "$DATA_ROOT" ]; then DATA_ROOT=$(cd "$DATA_ROOT" && pwd); fi
cd "$HERE"
exec "$PYTHON" -m pytest -n auto --maxprocesses 4 --dist loadfile "$@"  # a file shares its trained runs
