#!/usr/bin/env bash
# Runs every test marked `cuda`, and then the GPU benchmarks. One GPU is enough.
# `gpu.sh tests` or `gpu.sh benchmarks` runs only that part. Timeouts keep both under 9.5 minutes.
# Uses $PYTHON, which needs a CUDA build of torch and the packages in docs/development.md.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
part=${1:-all}
if [[ ! $part =~ ^(all|tests|benchmarks)$ ]]; then
    echo "usage: $0 [tests|benchmarks]" >&2
    exit 2
fi

$python -c 'import torch; print(torch.__version__, torch.cuda.get_device_name())' || exit
status=0
if [[ $part != benchmarks ]]; then
    # Only these files are collected, because the others import packages that need not be there.
    mapfile -t files < <(grep -rlE --include='test_*.py' 'mark\.cuda|tests\.support\.gpus' tests | sort)
    timeout 230 $python -m pytest --quiet --durations=5 -m cuda "${files[@]}" || status=1
fi
if [[ $part != tests ]]; then
    scenarios=(cuda cuda-save)
    $python -c 'import tensorizer' 2>/dev/null && scenarios+=(cuda-tensorizer)
    timeout 320 $python -m benchmarks --rounds 3 --lag-runs 1 "${scenarios[@]}" || status=1
fi
exit $status
