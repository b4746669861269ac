#!/usr/bin/env bash
# For your own CI: records a script, and fails unless it succeeds and its CUDA graphs were replayed.
#
#   ci-cudagraphs.sh [check's flags --] (script.py | -m module) [args]
#
# On a runner with no GPU, set INDUCTOR_MEM_GPU to the card to simulate, such as h100. The script still runs to its end.
# Leaves the recording, report.txt and junit.xml in $INDUCTOR_MEM_RESULTS (default: inductor-mem-results).
set -uo pipefail

flags=()
if [[ ${1-} == --* ]]; then
  while (($#)) && [[ $1 != -- ]]; do flags+=("$1") && shift; done
  (($#)) && shift
fi
if (($# == 0)); then
  echo "usage: $0 [check's flags --] (script.py | -m module) [args]" >&2
  exit 2
fi

results=${INDUCTOR_MEM_RESULTS:-inductor-mem-results}
mkdir -p -- "$results" && rm -f -- "$results/junit.xml" "$results/report.txt" || exit 2
# A new folder, so that a job which records nothing is never judged by an earlier run.
recording=$(mktemp -d -- "$results/run-XXXXXX.imem") || exit 2

inductor_mem() { "${PYTHON:-python}" -m inductor_mem "$@"; }
if [[ -n ${INDUCTOR_MEM_GPU-} ]]; then how=(predict --gpu="$INDUCTOR_MEM_GPU" --steps=0); else how=(run); fi
inductor_mem "${how[@]}" --output="$recording" "$@"
job_status=$?
inductor_mem report --cudagraphs -- "$recording" | tee -- "$results/report.txt"
inductor_mem check --require-cudagraphs --junit="$results/junit.xml" ${flags[@]+"${flags[@]}"} -- "$recording"
check_status=$?
exit $((job_status ? job_status : check_status))
