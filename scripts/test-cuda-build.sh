#!/usr/bin/env bash
# Compiles the CUDA tracker against a CUDA build of torch, and runs the tests of torch's private names. Needs no GPU.
set -euo pipefail
TORCH="${CUDA_TORCH:-torch==2.14.1}" VENV="${CUDA_VENV:-.venv-cuda}"
source "$(dirname "$0")/setup.sh" ""
pip install --quiet --disable-pip-version-check expecttest pytest
python -c 'import sys, torch; sys.exit(None if torch.version.cuda else "this torch is no CUDA build")'
inductor-mem build
pytest tests/runtime/test_compat.py tests/runtime/test_patches.py tests/runtime/test_eager.py "$@"
