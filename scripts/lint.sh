#!/usr/bin/env bash
set -euo pipefail
source "$(dirname "$0")/setup.sh" lint
ruff check .
ruff format --check .
mypy
lint-imports
find csrc tests/native benchmarks \( -name '*.h' -o -name '*.cpp' \) -exec clang-format --dry-run --Werror {} +
