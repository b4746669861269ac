#!/usr/bin/env bash
# Runs the tests on each supported torch, in .venv-VERSION. Arguments go to pytest; VERSIONS chooses other releases.
set -uo pipefail
failed=()
for version in ${VERSIONS:-2.11 2.13 2.14 2.16}; do
  echo "== torch $version"
  TORCH="torch==$version.*" VENV="${VENV_PREFIX:-.venv-}$version" "$(dirname "$0")/test.sh" -m "" "$@" || failed+=("$version")
done
[ ${#failed[@]} = 0 ] || { echo "Failed on torch ${failed[*]}"; exit 1; }
