#!/usr/bin/env bash
# Runs the tests on each supported torch, in .venv-VERSION: on the CPU and, under a CUDA build, on the simulated GPU.
# Arguments go to pytest; VERSIONS chooses other releases. One that cannot be installed is named, and left out.
set -uo pipefail
scripts=$(dirname "$0") failed=() missing=() tested=()
for version in ${VERSIONS:-2.11 2.12 2.13 2.14 2.15 2.16}; do
  echo "== torch $version"
  export TORCH="torch==$version.*" VENV="${VENV_PREFIX:-.venv-}$version"
  bash -ec 'source "$0" test' "$scripts/setup.sh" || { missing+=("$version"); continue; }
  tested+=("$version")
  "$scripts/test.sh" -m "not gpu and not cuda_build" "$@" || failed+=("$version")
  if (cd "$scripts/.." && "$VENV/bin/python" -c 'import torch; exit(torch.version.cuda is None)'); then
    CUDA_TORCH=$TORCH CUDA_VENV=$VENV "$scripts/test-cuda-build.sh" -m "gpu or cuda_build" "$@" || failed+=("$version (simulated)")
  else
    missing+=("the CUDA build of $version")
  fi
done
[ ${#missing[@]} = 0 ] || echo "Could not install: ${missing[*]}"
[ ${#failed[@]} = 0 ] || { echo "Failed on torch ${failed[*]}"; exit 1; }
[ ${#tested[@]} != 0 ]
