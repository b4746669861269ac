#!/usr/bin/env bash
# Installs into .venv, trains a small transformer under the recorder, and prints the report.
set -euo pipefail
source "$(dirname "$0")/setup.sh" ""
inductor-mem run -o example.imem examples/train_transformer.py
inductor-mem report example.imem
