#!/usr/bin/env bash
# Tests grainmix.torch with real PyTorch, Transformers and TRL, on CPU. Arguments go to pytest.
#
# It installs them into .venv-torch, or into $GRAINMIX_TORCH_VENV, and downloads a chat model of
# 135M parameters from the Hugging Face hub.
set -euo pipefail
cd "$(dirname "$0")/.."
venv="${GRAINMIX_TORCH_VENV:-$PWD/.venv-torch}"
unset PYTHONDONTWRITEBYTECODE  # or each process that the tests start compiles all its imports

if [ ! -x "$venv/bin/uv" ]; then
  echo "Installing into $venv"
  "${PYTHON:-python3}" -m venv "$venv"
  # PyTorch comes through pip, whose configuration may choose a build for this machine.
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile torch==2.13.0 uv
fi
"$venv/bin/uv" pip install --quiet --python "$venv" --editable ".[trl,parquet]" \
  torch==2.13.0 transformers==5.27.1 accelerate==1.16.0 trl==1.20.0 pytest pytest-timeout hypothesis

export HF_HUB_DISABLE_TELEMETRY=1
exec "$venv/bin/python" -m pytest tests/torch --verbose --timeout 900 "$@"
