#!/usr/bin/env bash
# Runs the GPU tests with the torch that is installed, and fails if they would all be skipped.
set -euo pipefail
cd "$(dirname "$0")/.."
python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "this torch sees no GPU")'
python -m inductor_mem build
INDUCTOR_MEM_TEST_EXHAUSTIVE=1 exec python -m pytest -m gpu "$@"
