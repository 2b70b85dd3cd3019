#!/usr/bin/env bash
# Usage: tools/gpu_check.sh STAGE [--limit SECONDS] [pytest's options]
# Runs one stage of the GPU tests from a checkout, with nothing installed or downloaded. See docs/cuda.md.
set -euo pipefail
cd "$(dirname "$0")/.."

export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export NBTENSOR_CACHE_DIR=${NBTENSOR_CACHE_DIR:-$PWD/build/kernels}

# Where no wheel holds libNVVM, numba-cuda needs to be told of a toolkit that does.
nvcc=$(readlink -f "$(command -v nvcc)" || true)
for toolkit in "${CUDA_HOME:-}" "${CUDA_PATH:-}" "${nvcc%/bin/nvcc}" /usr/local/cuda /usr/local/cuda-* /opt/cuda; do
    if [ -n "$toolkit" ] && compgen -G "$toolkit/nvvm/lib64/libnvvm.so*" >/dev/null; then
        export CUDA_HOME=$toolkit CUDA_PATH=$toolkit
        break
    fi
done

exec "${PYTHON:-python3}" -m tools.gpu_stages "$@"
