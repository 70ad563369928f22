#!/usr/bin/env bash
# Runs the CUDA tests and the GPU benchmarks. Timeouts keep the total under 7.5 minutes.
# Uses $PYTHON, which needs a CUDA build of torch and the packages in docs/development.md.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

$python -c 'import torch; print(torch.__version__, torch.cuda.get_device_name())' || exit
scenarios=(cuda cuda-save)
$python -c 'import tensorizer' 2>/dev/null && scenarios+=(cuda-tensorizer)

status=0
timeout 100 $python -m pytest --quiet -m cuda tests/tensors || status=1
timeout 330 $python -m benchmarks --rounds 3 --lag-runs 1 "${scenarios[@]}" || status=1
exit $status
