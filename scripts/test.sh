#!/usr/bin/env bash
# Installs into .venv and runs the tests. Arguments go to pytest: `-m slow` runs the rest, and `-m ''` all.
set -euo pipefail
source "$(dirname "$0")/setup.sh" test
inductor-mem build
pytest --numprocesses auto --maxprocesses 4 --dist loadgroup -m "not slow" "$@"
