#!/usr/bin/env bash
# Runs the GPU tests and those of `predict` on the simulated GPU, under a CUDA build of torch. Needs no GPU.
# Arguments go to pytest: `-m 'gpu and slow'` runs the whole frameworks.
set -euo pipefail
source "$(dirname "$0")/setup-cuda-build.sh"
export OMP_NUM_THREADS=1
pytest --numprocesses 2 tests/runtime/test_compat.py tests/runtime/test_patches.py -m "not gpu"
pytest --simulate-gpu h100 --numprocesses auto --maxprocesses 4 -m "(gpu or cuda_build) and not slow" "$@"
