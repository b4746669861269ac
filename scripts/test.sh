#!/usr/bin/env bash
# Installs into .venv and runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh" test
inductor-mem build
pytest --numprocesses auto --maxprocesses 4 --dist loadgroup "$@"
