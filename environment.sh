# shellcheck shell=bash
# Sourced by run_all.sh and run_tests.sh, which set HERE to the repository.

# use_python FILE...: sets PYTHON to the active Python if it has the packages that these requirements files name,
# else to .venv, which is made and filled on demand.
use_python() {
  local file
  PYTHON=${PYTHON:-$(command -v python || command -v python3)}
  if has_packages "$@"; then return; fi
  if ! { [ -x "$HERE/.venv/bin/pip" ] && is_recent "$HERE/.venv/bin/python"; }; then
    if ! is_recent "$PYTHON"; then
      echo "error: styledg needs Python 3.10.12 or newer, and $PYTHON is $("$PYTHON" --version 2>&1)." \
        "Install one, and put it before the command, as in: PYTHON=python3.12 bash $0" >&2
      exit 1
    fi
    "$PYTHON" -m venv --clear "$HERE/.venv"
  fi
  PYTHON=$HERE/.venv/bin/python
  for file; do
    has_packages "$file" || { echo "Installing $file into $HERE/.venv"; "$PYTHON" -m pip install -r "$file"; }
  done
}

is_recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 10, 12))'; }

has_packages() {
  "$PYTHON" -I - "$@" 2>/dev/null <<'END'
import re, sys
from importlib.metadata import version

def numbers(text):
    return [int(part) for part in re.findall(r"\d+", text)]

for file in sys.argv[1:]:
    for name, least in re.findall(r"^(\w[\w-]*)(?:>=(.*))?", open(file).read(), re.MULTILINE):
        assert numbers(version(name)) >= numbers(least)
END
}
