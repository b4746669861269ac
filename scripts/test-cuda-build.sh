#!/usr/bin/env bash
# Runs the GPU tests and those of `predict` on the simulated GPU, under a CUDA build of torch. Needs no GPU.
# Arguments go to pytest: `-m 'gpu and slow'` runs the whole frameworks.
set -euo pipefail
TORCH="${CUDA_TORCH:-torch==2.14.1}" VENV="${CUDA_VENV:-.venv-cuda}"
source "$(dirname "$0")/setup.sh" test
pip install --quiet --disable-pip-version-check transformers==5.17.0 peft==0.21.0  # as in tests/fixtures/real_peaks.json
inductor-mem build
inductor-mem predict --output "$VENV/card.imem" -m inductor_mem.simulator.real_card >/dev/null  # builds it, once
pytest tests/runtime/test_compat.py tests/runtime/test_patches.py -m "not gpu"
OMP_NUM_THREADS=1 pytest --simulate-gpu h100 --numprocesses auto --maxprocesses 4 -m "(gpu or cuda_build) and not slow" "$@"
