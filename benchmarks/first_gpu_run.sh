#!/bin/bash
# Everything for a first run on a GPU, also on a host without a network. docs/gpu.md says how.
#   first_gpu_run.sh --pack [pip's options]     with a network: fetches wheels into .whl/
#   first_gpu_run.sh [gpu_check.py's options]   on the host: installs, checks, times and tests
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
tools=(pytest hypothesis pexpect)

if [ "${1:-}" = --pack ]; then
  mapfile -t needs < <("$python" -c '
import tomllib
with open("pyproject.toml", "rb") as file:
    found = tomllib.load(file)
print(*found["project"]["dependencies"], *found["build-system"]["requires"], sep="\n")')
  exec "$python" -m pip download --only-binary :all: --dest .whl "${@:2}" "${needs[@]}" "${tools[@]}"
fi

# No step stops the later ones: time on a card is scarce, and each says something of its own.
status=0
step() {
  echo "===== $*"
  "$@" || { status=1; echo "===== FAILED: $*"; }
}
all() {
  step nvidia-smi
  if [ -d .whl ]; then
    step "$python" -m pip install --no-index --find-links .whl . "${tools[@]}"
  fi
  step "$python" -m pip list
  step "$python" benchmarks/gpu_check.py --log gpu_check.log "$@"
  step cat gpu_check.log
  step "$python" -m pytest -ra tests -k "gpu and not gpu-sim and not nvrtc and not simulator"
  return $status
}
all "$@" 2>&1 | tee first_gpu_run.log
